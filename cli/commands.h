/* The commands, and the stages that `offplan auto` borrows from them. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "cli/call.h"
#include "cli/paths.h"
#include "planner/planner.h"

extern const cli_command cli_record_command, cli_report_command, cli_profile_trace_command;
extern const cli_command cli_generate_command, cli_show_command, cli_check_command, cli_run_command, cli_auto_command;
extern const cli_command cli_sweep_command, cli_page_command, cli_trace_command;

#define CLI_TRACE_ENDING ".trace.json"
#define CLI_TRACE_ADVICE "open it in Perfetto, at https://ui.perfetto.dev"
#define CLI_TIMELINE_ADVICE "that takes `offplan run --stats`, and three steps or more on the plan"

/* clang-format off */
#define CLI_CALLS_OPTION                                                                                               \
    { CLI_CALLS, "--calls", "N", "for inference: stop recording after N calls of models; default: at the script's end" }

#define CLI_SPILL_OPTION {CLI_SPILL_DIR, "--spill-dir", "DIR", "a folder on a fast disk for the spill file"}
#define CLI_MEASURED_OPTION {CLI_STATS, "--stats", "FILE.json", "what `offplan run --stats` measured under that plan"}
#define CLI_TRACE_OPTION \
    {CLI_OUTPUT, "-o", "FILE.json", "where the trace goes; default: beside the input, ending in " CLI_TRACE_ENDING}
#define CLI_LIMIT_OPTION \
    {CLI_LIMIT, "--limit", "LIMIT", "a size (20GiB), a share of the peak (50%) or min; default: what was free"}
#define CLI_POLICY_OPTIONS \
    {CLI_HOST_LIMIT, "--host-limit", "SIZE", "the most pinned host memory; default: 80% of what was available"}, \
    {CLI_POLICY, "--policy", "NAME|FILE.lua", "auto (the default), activations, layers, optimizer, recompute, or your own"}, \
    {CLI_SET, "--set", "KEY=VALUE", "an option of the policy; may be repeated"}, \
    {CLI_HOST_UPDATE, "--host-update", NULL, "allow updates on the host: close to the GPU's, but not bit-identical"}, \
    {CLI_MASTER_DTYPE, "--master-dtype", "NAME", "with it, the host's dtype for an optimizer without a kernel"}
#define CLI_GENERATE_OPTIONS \
    CLI_LIMIT_OPTION, \
    CLI_POLICY_OPTIONS, \
    {CLI_JSON, "--json", NULL, "print the plan's figures as JSON on standard output"}
#define CLI_RUN_OPTIONS \
    CLI_SPILL_OPTION, \
    {CLI_STATS, "--stats", "FILE.json", "write the run's statistics there when it ends"}, \
    {CLI_STRICT, "--strict", NULL, "going over the limit is an error, not a warning"}
/* clang-format on */

/* Leaves the default in `count` if the flag was not given. */
cli_exit cli_parse_count(const char *flag, const char *text, int most, int *count);

/* Each of these finds the mistakes in a later stage's options, before time goes into an earlier one. */
cli_exit cli_check_generate_options(const cli_call *call);
cli_exit cli_check_run_options(const cli_call *call);

/* The call's, with messages going to standard error. */
off_planner_options cli_planner_options(const cli_call *call);

/* Reports a failure of the planner. */
cli_exit cli_refuse(const offrt_error *err, bool wrong_call);

cli_exit cli_generate(const cli_call *call, const off_profile *profile, const char *plan_path);

/* Reports what off_plan_check found. */
cli_exit cli_refuse_plan(const char *plan_path, const offrt_error *fault);

/* Verifies a plan, by itself or, where `profile_path` is not NULL, against that profile too. */
cli_exit cli_check_plan(const char *plan_path, const char *profile_path);

#endif
