/* Running a script as a child that gets our signals, while we stay alive to tidy up after it. */
#ifndef CLI_CHILD_H
#define CLI_CHILD_H

#include "cli/launch.h"

#include <signal.h>
#include <sys/types.h>

typedef struct cli_child {
    pid_t pid;
    int wait_status;  /* 0 if we ended it */
    int interruption; /* the last signal that asked us to stop, or 0 */
    sigset_t held, old_mask;
    struct sigaction old_child_action;
} cli_child;

/* Runs the script until it ends or its trail asks us to end it. No process of it is left, unless it was to `run_on` and
 * has done so undisturbed. Signals are held back from here until cli_child_release, which must follow whatever the
 * result. */
cli_exit cli_child_run(cli_child *child, const cli_launch *launch, char *const *script, int trail_fd, bool run_on);

/* If we were interrupted, dies of that signal, so that a calling shell stops too. */
void cli_child_release(const cli_child *child);

#endif
