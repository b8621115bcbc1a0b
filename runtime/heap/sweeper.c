#include "runtime/heap/sweeper.h"

#include "base/numbers.h"
#include "runtime/heap/heap.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* What can be paged in during one period must fit in a plan's slack. */
#define IDLE_PERIOD_NS 2000000
/* Until there is a home, all that is left to do is to shrink the heap's cache as the rest of the process grows. */
#define DORMANT_PERIOD_NS 10000000
#define BUSY_PERIOD_NS 300000
#define BUSY_PERIODS 200
#define TOLERATED_BYTES OFF_MIB
#define THREADS 2

struct off_sweeper {
    off_device *device;
    pthread_t threads[THREADS];
    int started;
    sem_t wake_flusher;
    atomic_bool stop, alert, unflushed;
};

static void *sweep(void *argument) {
    off_sweeper *sweeper = argument;
    int64_t libraries_bytes = off_heap_measure().mapped_bytes;
    for (int busy = 0; !atomic_load(&sweeper->stop); busy -= busy > 0) {
        long period_ns = !atomic_load(&sweeper->alert) ? DORMANT_PERIOD_NS : busy ? BUSY_PERIOD_NS : IDLE_PERIOD_NS;
        nanosleep(&(struct timespec){.tv_nsec = period_ns}, NULL);
        int64_t mapped_bytes = off_heap_measure().mapped_bytes;
        if (mapped_bytes > libraries_bytes + TOLERATED_BYTES) {
            sweeper->device->ops->unmap_pages(sweeper->device);
            libraries_bytes = off_heap_measure().mapped_bytes;
            if (!atomic_exchange(&sweeper->unflushed, true))
                sem_post(&sweeper->wake_flusher);
            busy = BUSY_PERIODS;
        }
        libraries_bytes = off_min(libraries_bytes, mapped_bytes);
    }
    return NULL;
}

static void *flush(void *argument) {
    off_sweeper *sweeper = argument;
    while (!atomic_load(&sweeper->stop))
        if (sem_wait(&sweeper->wake_flusher) == 0 && atomic_exchange(&sweeper->unflushed, false))
            sweeper->device->ops->drop_pages(sweeper->device);
    return NULL;
}

offrt_status off_sweeper_start(off_device *device, off_sweeper **out, offrt_error *err) {
    off_sweeper *sweeper = calloc(1, sizeof *sweeper);
    if (!sweeper)
        return off_no_memory(err);
    sweeper->device = device;
    sem_init(&sweeper->wake_flusher, 0, 0);
    sigset_t all, before; /* The script's signals are for the script's threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int problem = 0;
    while (!problem && sweeper->started < THREADS) {
        problem = pthread_create(&sweeper->threads[sweeper->started], NULL, sweeper->started ? sweep : flush, sweeper);
        sweeper->started += !problem;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (problem) {
        off_sweeper_stop(sweeper);
        return off_fail(err, OFFRT_NO_MEMORY, "cannot start a thread: %s", strerror(problem));
    }
    *out = sweeper;
    return OFFRT_OK;
}

void off_sweeper_alert(off_sweeper *sweeper) {
    if (sweeper)
        atomic_store_explicit(&sweeper->alert, true, memory_order_relaxed);
}

void off_sweeper_stop(off_sweeper *sweeper) {
    if (!sweeper)
        return;
    atomic_store(&sweeper->stop, true);
    sem_post(&sweeper->wake_flusher);
    while (sweeper->started)
        pthread_join(sweeper->threads[--sweeper->started], NULL);
    sem_destroy(&sweeper->wake_flusher);
    free(sweeper);
}
