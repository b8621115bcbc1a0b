/* Parsing the command line of either program, with its help and its complaints. */
#ifndef CLI_CALL_H
#define CLI_CALL_H

#include "cli/message.h"

#include <stdbool.h>
#include <stddef.h>

typedef enum cli_option_id {
    CLI_END_OF_OPTIONS,
    CLI_OUTPUT,
    CLI_STEPS,
    CLI_CALLS,
    CLI_RUN_ON,
    CLI_LIMIT,
    CLI_HOST_LIMIT,
    CLI_POLICY,
    CLI_SET,
    CLI_HOST_UPDATE,
    CLI_MASTER_DTYPE,
    CLI_JSON,
    CLI_SPILL_DIR,
    CLI_STATS,
    CLI_PROFILE,
    CLI_STRICT,
    CLI_POINTS,
    CLI_HOST_LINK,
    CLI_DISK_LINK,
    CLI_OPTION_IDS
} cli_option_id;

typedef struct cli_option {
    cli_option_id id;
    const char *flag;
    const char *value; /* its name in the help, or NULL for a switch */
    const char *help;
} cli_option;

#define CLI_MAX_FILES 2
#define CLI_MAX_OPTIONS 16

typedef struct cli_call {
    const char *options[CLI_OPTION_IDS]; /* the last value given, the flag itself for a switch, or NULL */
    const char **settings;               /* every value of --set */
    size_t setting_count;
    const char *files[CLI_MAX_FILES];
    char **script; /* the words after "--", ending in NULL */
} cli_call;

typedef struct cli_command {
    const char *name;
    const char *summary;
    const char *details;              /* further lines of help, or NULL */
    const char *files[CLI_MAX_FILES]; /* as in the help; the second is optional */
    bool takes_script;
    cli_option options[CLI_MAX_OPTIONS];
    cli_exit (*run)(const cli_call *call);
} cli_command;

/* Runs the command that the arguments name. `commands` ends in NULL, as does `sibling_commands`, which the other
 * program has. */
cli_exit cli_main(const cli_command *const *commands, const char *sibling, const char *const *sibling_commands,
                  char **argv);

#endif
