#include "cli/commands.h"
#include "cli/launch.h"

#include <sys/stat.h>

cli_exit cli_check_run_options(const cli_call *call) {
    CLI_TRY(cli_check_script(call->script));
    CLI_TRY(cli_check_spill_dir(call->options[CLI_SPILL_DIR]));
    return call->options[CLI_STATS] ? cli_check_output(call->options[CLI_STATS], call->files[0], call->script) : CLI_OK;
}

static cli_exit launch_script(const cli_call *call, const char *plan_path) {
    cli_launch launch;
    CLI_TRY(cli_launch_run(&launch, plan_path, call->options[CLI_SPILL_DIR], call->options[CLI_STATS],
                           call->options[CLI_STRICT] != NULL));
    cli_exit status = cli_launch_exec(&launch, call->script);
    cli_launch_free(&launch);
    return status;
}

static cli_exit run(const cli_call *call) {
    CLI_TRY(cli_check_run_options(call));
    struct stat file;
    if (stat(call->files[0], &file) == 0 && S_ISFIFO(file.st_mode))
        return cli_fail("%s is a pipe, and the script must read the plan again; save it to a file", call->files[0]);
    CLI_TRY(cli_check_plan(call->files[0], NULL));
    return launch_script(call, call->files[0]);
}

const cli_command cli_run_command = {
    .name = "run",
    .summary = "Run a training script under a plan",
    .details = "The script keeps its standard streams, signals and exit status.\n",
    .files = {"FILE.plan"},
    .takes_script = true,
    .options = {CLI_RUN_OPTIONS},
    .run = run,
};
