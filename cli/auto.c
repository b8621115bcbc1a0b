#include "cli/commands.h"
#include "cli/launch.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

static cli_exit check_outputs(const cli_call *call) {
    static const cli_option_id outputs[] = {CLI_OUTPUT, CLI_PROFILE, CLI_STATS};
    const char *const *options = call->options;
    if (options[CLI_PROFILE])
        CLI_TRY(cli_check_output(options[CLI_PROFILE], options[CLI_POLICY], call->script));
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++)
        for (size_t j = 0; j < i; j++)
            if (options[outputs[i]] && options[outputs[j]] && strcmp(options[outputs[i]], options[outputs[j]]) == 0)
                return cli_wrong_call("%s is named for two files; choose another path for one", options[outputs[i]]);
    return CLI_OK;
}

/* The script's own process records and plans. Ranks meet by locks on a file, which stays open across the exec. */
static cli_exit automatic(const cli_call *call) {
    int calls = 0;
    CLI_TRY(cli_parse_count("--calls", call->options[CLI_CALLS], OFF_MAX_CALLS, &calls));
    CLI_TRY(cli_check_generate_options(call));
    CLI_TRY(cli_check_run_options(call));
    CLI_TRY(check_outputs(call));
    int meeting_fd = memfd_create("offprof-meeting", 0);
    if (meeting_fd < 0)
        return cli_fail("cannot start %s: %s", *call->script, strerror(errno));
    cli_launch launch;
    CLI_TRY(cli_launch_auto(&launch, call, calls, meeting_fd));
    cli_exit status = cli_launch_exec(&launch, call->script);
    cli_launch_free(&launch);
    return status;
}

const cli_command cli_auto_command = {
    .name = "auto",
    .summary = "Run a script within a limit: record its first steps, plan, and go on",
    .details = "The script runs once, and keeps its standard streams, signals and exit status.\n",
    .takes_script = true,
    .options = {CLI_GENERATE_OPTIONS,
                {CLI_OUTPUT, "-o", "FILE.plan", "keep the plan there"},
                {CLI_PROFILE, "--profile", "FILE.db", "keep the profile there"},
                {CLI_CALLS, "--calls", "N", "for inference: plan after N calls of a model; default: 8"},
                CLI_RUN_OPTIONS},
    .run = automatic,
};
