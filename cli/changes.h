/* Names the files that changed while a command ran, in the working folder and at the paths among its words. */
#ifndef CLI_CHANGES_H
#define CLI_CHANGES_H

#include "base/names.h"

#include <sys/stat.h>

typedef struct cli_file_state {
    ino_t inode;
    int64_t size_bytes, changed_ns;
} cli_file_state;

/* The regular files as they were at one time. Taking it is limited in time, so in a huge tree it is partial. */
typedef struct cli_snapshot {
    off_names paths;
    OFF_ARRAY(cli_file_state) states; /* by the number of the path */
    int64_t taken_ns;                 /* on the clock of files */
    bool partial;
} cli_snapshot;

void cli_snapshot_take(cli_snapshot *out, char *const *script);

/* Says what has changed since, apart from our own output and the files whose paths start with `draft`. */
void cli_say_changes(const cli_snapshot *before, char *const *script, const char *draft);

void cli_snapshot_free(cli_snapshot *snapshot);

#endif
