/* Starting a script so that its Python loads offplan: _boot/sitecustomize.py is the other half. */
#ifndef CLI_LAUNCH_H
#define CLI_LAUNCH_H

#include "cli/call.h"
#include "cli/paths.h"

/* The values of the two variables that carry a launch. */
typedef struct cli_launch {
    char *search_path; /* PYTHONPATH */
    char *settings;    /* OFFPLAN_LAUNCH */
} cli_launch;

/* Paths may be relative, and `spill_dir` and `stats` NULL. The script's processes report to the file `trail_fd`, as
 * cli/trail.h describes. Ranks find each other by locks on the file `meeting_fd`. */
cli_exit cli_launch_recording(cli_launch *out, const char *output, int steps, int calls, bool run_on,
                              const char *spill_dir, char *const *script, int trail_fd, int meeting_fd);
cli_exit cli_launch_run(cli_launch *out, const char *plan, const char *spill_dir, const char *stats, bool strict);
/* `calls` is 0 for the default. */
cli_exit cli_launch_auto(cli_launch *out, const cli_call *call, int calls, int meeting_fd);

/* Refuses a script that cannot be started, or that would not load offplan. */
cli_exit cli_check_script(char *const *script);

/* Becomes the script. Returns only on failure. */
cli_exit cli_launch_exec(const cli_launch *launch, char *const *script);

void cli_launch_free(cli_launch *launch);

#endif
