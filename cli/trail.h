/* What a recorded script's processes tell us, as lines that they append to one file. _boot/sitecustomize.py writes
 * "python", "torch" and "training" as a process gets that far, and _session/launcher.py the rest. */
#ifndef CLI_TRAIL_H
#define CLI_TRAIL_H

#include <stdbool.h>

/* What follows `start` in the last line that begins with it, or NULL. It lasts until the next call. */
const char *cli_trail_find(int fd, const char *start);

/* Whether a process asks for the command to be ended. If so, gives how long to wait for one that is still busy. */
bool cli_trail_asks_to_stop(int fd, double *patience_s);

/* A process holds a lock from the end of its recording until it has come to rest or has ended. */
bool cli_trail_is_busy(int fd);

#endif
