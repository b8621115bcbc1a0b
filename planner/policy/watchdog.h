/* Bounds the processor time of code that cannot be asked to stop, such as one call into Lua's library. */
#ifndef OFF_WATCHDOG_H
#define OFF_WATCHDOG_H

#include <signal.h>
#include <stdbool.h>

#define OFF_WATCHDOG_PERIODS_PER_S 20

typedef struct off_watchdog {
    volatile sig_atomic_t periods_left; /* carries over from one run to the next */
    volatile sig_atomic_t paused;       /* while set, time does not count */
    volatile sig_atomic_t shielded;     /* while set, the work is not cut short: set it around malloc and stdio */
    void (*warn)(void *context);        /* called from a signal handler when the time is up */
    void *context;
} off_watchdog;

/* Runs `work`. If it goes on for a quarter of a second after the warning it is left by a jump, in the middle of
 * whatever it was doing, and the result is false. Borrows the process's SIGPROF timer meanwhile, so the process must
 * have one thread.
 */
bool off_watchdog_run(off_watchdog *watchdog, void (*work)(void *argument), void *argument);

#endif
