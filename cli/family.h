/* All the processes that a command has started. We are their reaper, so none can leave, not even by a new session. */
#ifndef CLI_FAMILY_H
#define CLI_FAMILY_H

#include "base/array.h"

#include <stdint.h>
#include <sys/types.h>

typedef OFF_ARRAY(pid_t) cli_pids;

typedef struct cli_family {
    cli_pids outsiders; /* the children that we were started with, such as the tee of `> >(tee log)` */
} cli_family;

/* Comes before the command starts. */
void cli_family_open(cli_family *family);

/* Reaps those that have ended. */
bool cli_family_is_alive(const cli_family *family);

/* A shell wrapper dies of a signal without passing it on, so this passes it to the children that it has left. */
void cli_family_signal_orphans(const cli_family *family, int number);

/* What the living have written so far, to anything. */
int64_t cli_family_written_bytes(const cli_family *family);

/* Kills them all, so that none runs any more code, and waits. Their shared memory goes with them. */
void cli_family_kill(const cli_family *family);

void cli_family_close(cli_family *family);

#endif
