#include "runtime/devices/leases.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

/* It goes to the listener's thread alone, which has it blocked. Anywhere else it would be ignored. */
#define NOTICE SIGURG

static struct {
    pid_t process, thread; /* A forked child has none until it starts its own. */
    sem_t started;
    void (*on_writer)(void);
} listener;

static void *listen_for_writers(void *unused) {
    sigset_t notice;
    sigemptyset(&notice);
    sigaddset(&notice, NOTICE);
    pthread_setname_np(pthread_self(), "offplan-lease");
    listener.thread = gettid();
    sem_post(&listener.started);
    for (;;)
        if (sigwaitinfo(&notice, NULL) == NOTICE)
            listener.on_writer();
    return unused;
}

static bool start_listener(void (*on_writer)(void)) {
    if (listener.process == getpid())
        return true;
    listener.on_writer = on_writer;
    sem_init(&listener.started, 0, 0);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, listen_for_writers, NULL) == 0;
    while (started && sem_wait(&listener.started) != 0)
        continue;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_detach(thread);
        listener.process = getpid();
    }
    return started;
}

off_lease off_lease_take(int fd, void (*on_writer)(void)) {
    if (!start_listener(on_writer) || fcntl(fd, F_SETSIG, NOTICE) != 0 ||
        fcntl(fd, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, listener.thread}) != 0)
        return OFF_NO_LEASE;
    return fcntl(fd, F_SETLEASE, F_RDLCK) == 0 ? OFF_LEASED : errno == EAGAIN ? OFF_BEING_WRITTEN : OFF_NO_LEASE;
}

bool off_lease_is_wanted(int fd) {
    return fcntl(fd, F_GETLEASE) != F_RDLCK;
}

void off_lease_give_up(int fd) {
    fcntl(fd, F_SETLEASE, F_UNLCK);
}
