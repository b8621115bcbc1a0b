#include "planner/policy/watchdog.h"

#include <setjmp.h>
#include <stddef.h>
#include <sys/time.h>

#define GRACE_PERIODS (OFF_WATCHDOG_PERIODS_PER_S / 4)

static off_watchdog *volatile running;
static sigjmp_buf way_out;

static void count_period(int number) {
    (void)number;
    off_watchdog *watchdog = running;
    if (!watchdog || watchdog->paused)
        return;
    if (--watchdog->periods_left == 0)
        watchdog->warn(watchdog->context);
    if (watchdog->periods_left <= -GRACE_PERIODS && !watchdog->shielded)
        siglongjmp(way_out, 1);
}

static bool finishes(off_watchdog *watchdog, void (*work)(void *), void *argument) {
    if (sigsetjmp(way_out, 1)) {
        running = NULL;
        return false;
    }
    running = watchdog;
    work(argument);
    running = NULL;
    return true;
}

/* Everything is put back afterwards: `offplan auto` goes on to become the script, which would inherit it. */
bool off_watchdog_run(off_watchdog *watchdog, void (*work)(void *argument), void *argument) {
    const struct timeval period = {.tv_usec = 1000000 / OFF_WATCHDOG_PERIODS_PER_S};
    struct sigaction action = {.sa_handler = count_period, .sa_flags = SA_RESTART}, old_action;
    struct itimerval old_timer;
    sigset_t ours, old_mask;
    sigemptyset(&action.sa_mask);
    sigemptyset(&ours);
    sigaddset(&ours, SIGPROF);
    sigaction(SIGPROF, &action, &old_action);
    sigprocmask(SIG_UNBLOCK, &ours, &old_mask);
    setitimer(ITIMER_PROF, &(struct itimerval){period, period}, &old_timer);
    bool finished = finishes(watchdog, work, argument);
    setitimer(ITIMER_PROF, &old_timer, NULL);
    sigprocmask(SIG_SETMASK, &old_mask, NULL);
    sigaction(SIGPROF, &old_action, NULL);
    return finished;
}
