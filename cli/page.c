/* `offplan report`. */
#include "report/page.h"
#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "cli/runs.h"
#include "cli/sweep.h"
#include "report/text.h"

#include <stdlib.h>

/* Above this a sweep takes minutes, so it has to be asked for. */
#define MOST_BUFFERS_TO_SWEEP 30000

typedef struct request {
    const cli_call *call;
    cli_sweep_options sweeping;
    cli_inputs inputs;
    cli_runs runs;
    cli_path output;
} request;

static cli_exit refuse_idle_options(const request *r) {
    for (const cli_option *option = cli_page_command.options; option->id; option++) {
        if (!r->call->options[option->id] || option->id == CLI_STATS || option->id == CLI_OUTPUT)
            continue;
        if (!r->inputs.profile_path && (option->id != CLI_POINTS || r->sweeping.points))
            return cli_wrong_call("%s needs the profile; give it too", option->flag);
        if (r->inputs.plan_path &&
            (option->id == CLI_LIMIT || option->id == CLI_HOST_LINK || option->id == CLI_DISK_LINK))
            return cli_wrong_call("%s calls for a new plan; give the profile without %s", option->flag,
                                  r->inputs.plan_path);
    }
    return CLI_OK;
}

/* Plans are deterministic, so a run's limit and the same options give the plan that it followed. */
static cli_exit make_plan(request *r) {
    off_planner_options options = cli_planner_options(r->call);
    char limit[24];
    snprintf(limit, sizeof limit, "%lld", (long long)r->inputs.measured.limit_bytes);
    if (!options.limit && r->inputs.stats_path)
        options.limit = limit;
    CLI_TRY(cli_suppose_links(&r->sweeping, &r->inputs.profile));
    offrt_error err;
    bool wrong_call = false;
    if (off_planner_generate(&r->inputs.profile, &options, &r->inputs.plan, &wrong_call, &err) != OFFRT_OK)
        return cli_refuse(&err, wrong_call);
    if (!options.limit)
        cli_say("with no plan and no --limit, the page is for the memory that was free during the recording");
    return CLI_OK;
}

/* Where the call does not say otherwise, the sweep has the plan's allowances. */
static cli_exit sweep_around_plan(const request *r, off_sweep *out) {
    const off_plan *plan = &r->inputs.plan;
    off_planner_options options = cli_planner_options(r->call);
    char host_limit[24];
    snprintf(host_limit, sizeof host_limit, "%lld",
             (long long)plan->host_limit_bytes * off_profile_sharers(&r->inputs.profile));
    if (!options.host_limit && plan->step.device == OFF_DEVICE_CUDA)
        options.host_limit = host_limit;
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        options.host_update |= plan->step.buffers[b].updated_on_host;
    if (!options.master_dtype && options.host_update && plan->master != OFF_NO_MASTER)
        options.master_dtype = off_master_names[plan->master];
    return cli_sweep(&r->inputs.profile, &options, r->sweeping.points, out);
}

static bool wants_sweep(const request *r) {
    if (!r->inputs.profile_path)
        return false;
    if (r->call->options[CLI_POINTS] || r->inputs.plan.step.buffer_count <= MOST_BUFFERS_TO_SWEEP)
        return r->sweeping.points > 0;
    cli_say("leaving out the sweep, which takes a while for %d buffers; --points 10 adds it",
            r->inputs.plan.step.buffer_count);
    return false;
}

/* NULL if the links are as measured. */
static const char *describe_links(const cli_sweep_options *options, char *text, size_t size) {
    int length = 0;
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (options->bytes_per_s[tier] > 0)
            length += snprintf(text + length, size - (size_t)length, "%s the %s link carried %.3g GB/s",
                               length ? " and" : "What if", off_tier_names[tier], options->bytes_per_s[tier] / 1e9);
    snprintf(text + length, size - (size_t)length, "? The figures assume that, and not the measured speed.");
    return length ? text : NULL;
}

static cli_exit write_page(request *r) {
    cli_inputs *inputs = &r->inputs;
    CLI_TRY(cli_inputs_read(inputs));
    if (!inputs->plan_path)
        CLI_TRY(make_plan(r));
    CLI_TRY(cli_inputs_join(inputs));
    CLI_TRY(cli_runs_read(inputs, &r->runs));
    off_sweep sweep;
    char note[OFF_TEXT_BYTES];
    off_page page = {.title = cli_base_name(inputs->plan_path ? inputs->plan_path : inputs->profile_path),
                     .note = describe_links(&r->sweeping, note, sizeof note),
                     .subject = &inputs->subject,
                     .sweep = wants_sweep(r) ? &sweep : NULL,
                     .ranks = r->runs.items,
                     .rank_count = r->runs.count};
    if (page.sweep)
        CLI_TRY(sweep_around_plan(r, &sweep));
    offrt_error err;
    if (off_page_write(&page, r->output.text, &err) != OFFRT_OK)
        return cli_fail("%s", err.message);
    if (!inputs->profile_path)
        cli_say("a plan holds no times; give the profile too for the predicted lanes, the sweep and fuller reasons");
    if (inputs->stats_path && !inputs->measured.course.visits.count)
        cli_say("%s has no timeline, so the page has only its totals; " CLI_TIMELINE_ADVICE, inputs->stats_path);
    cli_say("wrote %s", r->output.text);
    return CLI_OK;
}

static cli_exit report(const cli_call *call) {
    request r = {.call = call};
    CLI_TRY(cli_read_sweep_options(call, 0, &r.sweeping));
    CLI_TRY(cli_inputs_sort(call, ".html", &r.inputs, &r.output));
    CLI_TRY(refuse_idle_options(&r));
    cli_exit status = write_page(&r);
    free(r.runs.items);
    cli_inputs_free(&r.inputs);
    return status;
}

const cli_command cli_page_command = {
    .name = "report",
    .summary = "Show a plan's work as one HTML page",
    .details = "The files may come in either order, or alone. A profile alone is planned as by `generate`; a plan\n"
               "alone gives a page without times. The planner's options also apply to the page's sweep.\n",
    .files = {"FILE.plan", "FILE.db"},
    .options = {CLI_MEASURED_OPTION,
                {CLI_OUTPUT, "-o", "FILE.html", "where the page goes; default: beside the input, ending in .html"},
                {CLI_POINTS, "--points", "N", "sweep at each Nth of the peak, or not at all with 0; default: 10"},
                CLI_LIMIT_OPTION,
                CLI_LINK_OPTIONS,
                CLI_POLICY_OPTIONS},
    .run = report,
};
