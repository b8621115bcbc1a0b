#include "cli/commands.h"
#include "cli/paths.h"
#include "cli/quote.h"
#include "planner/planner.h"

#include <string.h>

static void pass_on(void *context, const char *line) {
    (void)context;
    cli_say("%s", line);
}

off_planner_options cli_planner_options(const cli_call *call) {
    return (off_planner_options){.limit = call->options[CLI_LIMIT],
                                 .host_limit = call->options[CLI_HOST_LIMIT],
                                 .policy = call->options[CLI_POLICY],
                                 .settings = call->settings,
                                 .setting_count = call->setting_count,
                                 .host_update = call->options[CLI_HOST_UPDATE] != NULL,
                                 .master_dtype = call->options[CLI_MASTER_DTYPE],
                                 .message = pass_on};
}

cli_exit cli_refuse(const offrt_error *err, bool wrong_call) {
    cli_say("%s", err->message);
    return wrong_call ? CLI_WRONG_CALL : CLI_FAILED;
}

cli_exit cli_check_generate_options(const cli_call *call) {
    off_planner_options options = cli_planner_options(call);
    options.message = NULL; /* The policy will say it all again. */
    offrt_error err;
    bool wrong_call = false;
    if (off_planner_check_options(&options, &wrong_call, &err) != OFFRT_OK)
        return cli_refuse(&err, wrong_call);
    const char *output = call->options[CLI_OUTPUT];
    if (output && options.policy)
        CLI_TRY(cli_check_output(output, options.policy, NULL));
    return output ? cli_check_output(output, call->files[0], call->script) : CLI_OK;
}

cli_exit cli_generate(const cli_call *call, const off_profile *profile, const char *plan_path) {
    off_planner_options options = cli_planner_options(call);
    options.explain_min = true;
    off_plan plan;
    offrt_error err;
    bool wrong_call = false;
    if (off_planner_generate(profile, &options, &plan, &wrong_call, &err) != OFFRT_OK)
        return cli_refuse(&err, wrong_call);
    offrt_status status = off_plan_write(&plan, plan_path, &err);
    if (status == OFFRT_OK)
        off_planner_print_brief(&plan, stderr);
    if (status == OFFRT_OK && profile->rank_count)
        cli_say("these figures are for each rank, with %d to a node", off_profile_sharers(profile));
    if (status == OFFRT_OK && call->options[CLI_JSON])
        status = off_planner_print_json(&plan, stdout, &err);
    off_plan_free(&plan);
    return status == OFFRT_OK ? CLI_OK : cli_refuse(&err, false);
}

static cli_exit generate(const cli_call *call) {
    cli_path output;
    CLI_TRY(cli_check_generate_options(call));
    CLI_TRY(cli_choose_output(call, call->files[0], ".plan", &output));
    off_profile profile;
    offrt_error err;
    if (off_profile_read(call->files[0], &profile, &err) != OFFRT_OK)
        return cli_refuse(&err, false);
    cli_exit status = cli_generate(call, &profile, output.text);
    if (status == CLI_OK) {
        bool brief = strlen(profile.command) <= 200 && !strpbrk(profile.command, "\n\r\033");
        cli_say("wrote %s; next: offplan run %s -- %s", output.text, cli_quote(output.text).text,
                brief ? profile.command : "COMMAND");
    }
    off_profile_free(&profile);
    return status;
}

const cli_command cli_generate_command = {
    .name = "generate",
    .summary = "Make a plan from a profile",
    .files = {"FILE.db"},
    .options = {CLI_GENERATE_OPTIONS,
                {CLI_OUTPUT, "-o", "FILE.plan", "where the plan goes; default: beside the profile, ending in .plan"}},
    .run = generate,
};
