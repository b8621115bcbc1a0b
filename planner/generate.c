/* From the user's options and a profile to a checked plan. */
#include "base/size.h"
#include "planner/planner.h"
#include "planner/policy/policy.h"
#include "planner/rewrite/casts.h"
#include "planner/rewrite/cycles.h"
#include "planner/rewrite/fold.h"
#include "planner/search/early_plan.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"
#define CAST_ROUNDS 4
#define MOST_CONFIRMATIONS 4

typedef struct limits {
    enum { BY_DEFAULT, IN_BYTES, AS_SHARE, AT_LEAST } form;
    int64_t value;      /* bytes, or millionths of the plain peak */
    int64_t host_bytes; /* -1 by default */
} limits;

/* Whatever its case and the spaces around it, as for a size. A shell script saved with CRLF leaves a CR at the end. */
static bool is_word(const char *text, const char *word) {
    text += strspn(text, SPACES);
    size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, SPACES)];
}

/* Digits with at most one point, whatever the locale, and then a percent sign. */
static bool parse_share(const char *text, int64_t *millionths) {
    double value = 0, unit = 0;
    for (text += strspn(text, SPACES); (*text >= '0' && *text <= '9') || (*text == '.' && unit == 0); text++)
        if (*text == '.')
            unit = 1;
        else
            value = unit == 0 ? value * 10 + (*text - '0') : value + (*text - '0') * (unit /= 10);
    *millionths = value <= 1000 ? (int64_t)(value * 1e4 + 0.5) : 0;
    return *millionths > 0 && is_word(text, "%");
}

static offrt_status parse_limits(const off_planner_options *options, limits *out, offrt_error *err) {
    const char *text = options->limit;
    *out = (limits){.host_bytes = -1};
    if (options->host_limit && off_parse_size(options->host_limit, &out->host_bytes, err))
        return off_fail(err, OFFRT_INVALID, "--host-limit: %.900s", err ? err->message : "");
    if (!text)
        return OFFRT_OK;
    out->form = is_word(text, "min") ? AT_LEAST : strchr(text, '%') ? AS_SHARE : IN_BYTES;
    if (out->form == AS_SHARE && !parse_share(text, &out->value))
        return off_fail(err, OFFRT_INVALID, "--limit: '%.100s' is not a share above 0 and up to 1000%%, such as 50%%",
                        text);
    if (out->form == IN_BYTES && off_parse_size(text, &out->value, err))
        return off_fail(err, OFFRT_INVALID, "--limit: %.900s; a share such as 50%% and 'min' work too",
                        err ? err->message : "");
    return OFFRT_OK;
}

static off_goal goal_for(limits wanted, const off_problem *problem) {
    int64_t free_bytes = problem->profile->device_free_bytes;
    /* A GPU is usually the script's alone; RAM is shared with everything else that runs. */
    int64_t headroom_bytes = free_bytes / (problem->profile->step.device == OFF_DEVICE_CUDA ? 25 : 10);
    const int64_t by_form[] = {free_bytes - headroom_bytes, wanted.value,
                               (int64_t)((double)problem->plain_peak_bytes * ((double)wanted.value / 1e6)),
                               OFF_LEAST_LIMIT};
    return (off_goal){.limit_bytes = by_form[wanted.form], .limit_given = wanted.form != BY_DEFAULT};
}

static void *duplicate(const void *items, size_t count, size_t item_bytes, bool *failed) {
    void *copy = calloc(count + 1, item_bytes);
    if (copy && count)
        memcpy(copy, items, count * item_bytes);
    *failed |= !copy;
    return copy;
}

static char *duplicate_text(const char *text, bool *failed) {
    return duplicate(text, strlen(text), 1, failed);
}

/* Even after a failure nothing in the copy points into the original. */
static void copy_step(const off_step *from, off_step *to, bool *failed) {
    *to = *from;
    to->ticks = duplicate(from->ticks, (size_t)from->tick_count, sizeof *to->ticks, failed);
    to->buffers = duplicate(from->buffers, (size_t)from->buffer_count, sizeof *to->buffers, failed);
    to->model = duplicate(from->model, (size_t)from->model_count, sizeof *to->model, failed);
    for (int32_t t = 0; to->ticks && t < to->tick_count; t++)
        to->ticks[t].label = duplicate_text(from->ticks[t].label, failed);
    for (int32_t m = 0; to->model && m < to->model_count; m++)
        to->model[m] = duplicate_text(from->model[m], failed);
    for (int32_t b = 0; to->buffers && b < to->buffer_count; b++) {
        const off_buffer *buffer = &from->buffers[b];
        to->buffers[b].name = duplicate_text(buffer->name, failed);
        to->buffers[b].uses = duplicate(buffer->uses, (size_t)buffer->use_count, sizeof *buffer->uses, failed);
        to->buffers[b].recipe.sources =
            off_has_recipe(buffer)
                ? duplicate(buffer->recipe.sources, (size_t)buffer->recipe.source_count, sizeof(int32_t), failed)
                : NULL;
    }
}

static offrt_status assemble(off_solver *solver, const char *policy, off_plan *plan, offrt_error *err) {
    const off_problem *problem = solver->problem;
    const off_script *script = &solver->script;
    size_t ticks = (size_t)problem->tick_count;
    bool failed = false;
    off_solver_predict(solver, plan);
    copy_step(&problem->profile->step, &plan->step, &failed);
    plan->tiers = duplicate(script->tiers, (size_t)plan->step.buffer_count, sizeof *plan->tiers, &failed);
    plan->first_action = duplicate(script->first_action, ticks + 1, sizeof *plan->first_action, &failed);
    plan->actions = duplicate(script->actions, (size_t)script->first_action[ticks], sizeof *plan->actions, &failed);
    plan->policy = duplicate_text(policy, &failed);
    plan->repeat_first = problem->accumulation.first;
    plan->repeat_end = problem->accumulation.end;
    plan->repeat_count = problem->accumulation.count;
    if (failed)
        return off_no_memory(err);
    OFF_TRY(off_solver_bound(solver, plan, err));
    offrt_error fault;
    offrt_status status = off_plan_check(plan, &fault);
    if (status)
        return off_fail(err, status, "the generated plan fails its check: %.800s; please report this with the profile",
                        fault.message);
    return OFFRT_OK;
}

/* One call of off_planner_generate, which plans several profiles if the host may update parameters. */
typedef struct request {
    off_listener listener;
    limits wanted;
    off_master master;
    off_policy *policy;
    /* For inference: the casts so far, for each of the profile's own buffers, and whether the latest plan added any. */
    off_cast *casts;
    bool casts_grew;
    bool host_update;
    double early_share; /* what the policy has asked for */
    const off_profile *recorded;
    off_goal goal;       /* of the latest profile */
    off_verdict verdict; /* the lowest of those profiles that stand as alternatives */
    bool unsteady;       /* the smallest limit may depend on the limit that was asked for */
} request;

static offrt_status allow_casts(off_problem *problem, offrt_error *err) {
    const off_step *step = &problem->profile->step;
    problem->float_sizes = off_float_sizes(step, &problem->pool);
    OFF_TAKE(&problem->pool, problem->casts, step->buffer_count);
    return problem->float_sizes && problem->casts ? OFFRT_OK : off_no_memory(err);
}

/* Copies come after the profile's own buffers, and cannot be cast. */
static void note_casts(request *r, const off_problem *problem, const off_plan *plan) {
    r->casts_grew = false;
    for (int32_t b = 0; b < plan->step.buffer_count && !plan->step.buffers[b].cast; b++)
        if (problem->casts[b] && plan->tiers[b] != OFF_NO_TIER) {
            r->casts[b] = problem->casts[b];
            r->casts_grew = true;
        }
}

/* A share is of the first profile's peak. */
static offrt_status run_policy(request *r, off_problem *problem, off_solver *solver, offrt_error *err) {
    r->goal = goal_for(r->wanted, problem);
    r->goal.host_could_update = r->host_update ? NULL : r->recorded;
    if (r->wanted.form == AS_SHARE)
        r->wanted = (limits){IN_BYTES, r->goal.limit_bytes, r->wanted.host_bytes};
    offrt_status status = off_policy_run(r->policy, problem, solver, r->goal, err);
    r->early_share = off_policy_early_share(r->policy);
    if (*solver->verdict.why && (!*r->verdict.why || solver->verdict.least_bytes < r->verdict.least_bytes))
        r->verdict = solver->verdict;
    r->unsteady |= !off_policy_is_built_in(r->policy);
    for (int32_t b = 0; problem->casts && b < problem->profile->step.buffer_count; b++)
        r->unsteady |= problem->casts[b] != OFF_NO_CAST;
    return status;
}

static offrt_status plan_profile(void *context, const off_profile *profile, int64_t host_bytes, off_plan *out,
                                 offrt_error *err) {
    request *r = context;
    off_folded folded;
    off_problem problem = {0};
    off_solver solver = {0};
    *out = (off_plan){0};
    offrt_status status = off_fold(profile, &folded, err);
    if (!status)
        status = off_problem_init(&problem, &folded.profile, folded.repeat, host_bytes, err);
    if (!status && r->casts)
        status = allow_casts(&problem, err);
    if (!status)
        status = off_solver_init(&solver, &problem, r->listener, err);
    if (!status)
        status = run_policy(r, &problem, &solver, err);
    if (!status)
        status = assemble(&solver, off_policy_label(r->policy), out, err);
    if (status) {
        off_plan_free(out);
        *out = (off_plan){.plain_peak_bytes = problem.plain_peak_bytes, .plain_step_s = solver.plain_step_s};
    } else if (r->casts) {
        note_casts(r, &problem, out);
    }
    off_solver_free(&solver);
    off_problem_free(&problem);
    off_folded_free(&folded);
    return status;
}

/* Only the first plan has a say in the limit and in a refusal. */
static offrt_status plan_training(void *context, const off_profile *profile, int64_t host_bytes, off_plan *out,
                                  offrt_error *err) {
    OFF_TRY(plan_profile(context, profile, host_bytes, out, err));
    request again = *(request *)context;
    again.wanted = (limits){IN_BYTES, out->limit_bytes, host_bytes};
    offrt_status status = off_early_plan(profile, plan_profile, &again, again.early_share, out, err);
    if (status)
        off_plan_free(out);
    return status;
}

/* Replaces the plan with one for the casts so far. The plain run is the same for both. */
static offrt_status plan_casts(request *r, const off_profile *profile, int64_t host_bytes, off_plan *plan,
                               offrt_error *err) {
    off_pool pool = {0};
    off_profile narrowed;
    int64_t plain_peak_bytes = plan->plain_peak_bytes;
    double plain_step_s = plan->plain_step_s;
    off_plan_free(plan);
    r->verdict = (off_verdict){0};
    offrt_status status = off_apply_casts(profile, r->casts, &pool, &narrowed, err);
    if (!status)
        status = plan_profile(r, &narrowed, host_bytes, plan, err);
    plan->plain_peak_bytes = plain_peak_bytes;
    plan->plain_step_s = plain_step_s;
    off_pool_free(&pool);
    return status;
}

/* Only weights that a plan offloads are cast. That changes what is best offloaded, so it is planned again. */
static offrt_status plan_inference(request *r, const off_profile *profile, int64_t host_bytes, off_plan *out,
                                   offrt_error *err) {
    off_pool pool = {0};
    off_profile laid_out;
    offrt_status status = OFF_TAKE(&pool, r->casts, profile->step.buffer_count)
                              ? off_lay_out_calls(profile, &pool, &laid_out, err)
                              : off_no_memory(err);
    if (!status)
        status = plan_profile(r, &laid_out, host_bytes, out, err);
    bool inexact = r->casts_grew;
    for (int round = 0; !status && r->casts_grew && round < CAST_ROUNDS; round++)
        status = plan_casts(r, &laid_out, host_bytes, out, err);
    if (!status && inexact)
        off_note(r->listener, "the policy casts offloaded weights to a smaller dtype; results will not be exact");
    off_pool_free(&pool);
    return status;
}

static offrt_status parse_master(const off_planner_options *options, off_master *out, offrt_error *err) {
    if (!options->master_dtype)
        return OFFRT_OK;
    if (!options->host_update)
        return off_fail(err, OFFRT_INVALID, "--master-dtype is for updates on the host; add --host-update");
    int index = off_name_index(off_master_names, OFF_MASTERS, options->master_dtype);
    if (index < 0)
        return off_fail(err, OFFRT_INVALID, "--master-dtype: '%.100s' is not float32, float64 or none",
                        options->master_dtype);
    *out = (off_master)index;
    return OFFRT_OK;
}

/* The only place that reads the options' text. Close the request's policy whatever the result. */
static offrt_status read_options(const off_planner_options *options, request *r, bool *wrong_call, offrt_error *err) {
    bool ignored;
    wrong_call = wrong_call ? wrong_call : &ignored;
    *r = (request){
        .listener = {options->message, options->context}, .master = OFF_NO_MASTER, .host_update = options->host_update};
    *wrong_call = parse_limits(options, &r->wanted, err) || parse_master(options, &r->master, err);
    if (*wrong_call)
        return OFFRT_INVALID;
    return off_policy_open(options->policy ? options->policy : "auto", options->settings, options->setting_count,
                           r->listener, &r->policy, wrong_call, err);
}

offrt_status off_planner_check_options(const off_planner_options *options, bool *wrong_call, offrt_error *err) {
    request r;
    offrt_status status = read_options(options, &r, wrong_call, err);
    off_policy_close(r.policy);
    return status;
}

static offrt_status plan_request(request *r, const off_profile *profile, off_plan *out, offrt_error *err) {
    bool on_cpu = profile->step.device == OFF_DEVICE_CPU, inference = profile->step.inference;
    int64_t local_ranks = off_profile_sharers(profile); /* The free memory is one rank's already. */
    int64_t host_bytes =
        r->wanted.host_bytes >= 0 ? r->wanted.host_bytes / local_ranks : profile->host_free_bytes / 5 * 4;
    if (r->wanted.host_bytes >= 0 && on_cpu)
        off_note(r->listener, "--host-limit has no effect on the CPU, where --limit bounds the memory");
    if (r->host_update && (inference || on_cpu))
        off_note(r->listener, "--host-update has no effect on %s",
                 inference ? "inference, which updates nothing"
                           : "the CPU, where every update is on the host already, and exact");
    if (inference)
        return plan_inference(r, profile, host_bytes, out, err);
    if (!r->host_update || on_cpu)
        return plan_training(r, profile, host_bytes, out, err);
    off_host_request shares = {plan_training,  r, host_bytes, r->master, r->wanted.form == AT_LEAST, r->listener,
                               &r->early_share};
    return off_host_plan(profile, shares, out, err);
}

static offrt_status generate(const off_profile *profile, const off_planner_options *options, request *r, off_plan *out,
                             bool *wrong_call, offrt_error *err) {
    *out = (off_plan){0};
    offrt_status status = read_options(options, r, wrong_call, err);
    r->recorded = profile;
    if (!status)
        status = plan_request(r, profile, out, err);
    off_policy_close(r->policy);
    return status;
}

/* A policy may decide otherwise under another limit, and casts follow the limit. So this tries the limit that would be
 * suggested, and goes up from there until one works. */
static off_verdict confirm(const off_profile *profile, off_planner_options options, off_verdict verdict) {
    off_verdict latest = verdict;
    options.message = NULL;
    for (int round = 0; round < MOST_CONFIRMATIONS && *latest.why; round++) {
        off_size_text limit = off_size_up(latest.least_bytes);
        request r;
        off_plan plan;
        offrt_error err;
        options.limit = limit.text;
        offrt_status status = generate(profile, &options, &r, &plan, NULL, &err);
        off_plan_free(&plan);
        if (!status)
            return latest;
        latest = status == OFFRT_OVER_LIMIT ? r.verdict : (off_verdict){0};
    }
    verdict.unsteady = true;
    return verdict;
}

offrt_status off_planner_generate(const off_profile *profile, const off_planner_options *options, off_plan *out,
                                  bool *wrong_call, offrt_error *err) {
    request r;
    offrt_status status = generate(profile, options, &r, out, wrong_call, err);
    if (status == OFFRT_OVER_LIMIT && *r.verdict.why) {
        off_verdict verdict = r.unsteady ? confirm(profile, *options, r.verdict) : r.verdict;
        return off_refuse(&verdict, r.goal, err);
    }
    if (!status && options->explain_min && r.wanted.form == AT_LEAST)
        off_note(r.listener, "the smallest limit%s is %s.%s", r.verdict.by_policy ? " under this policy" : "",
                 off_size_up(out->limit_bytes).text, r.verdict.why);
    return status;
}
