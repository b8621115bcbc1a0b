#include "report/course.h"

#include "planner/model/simulate.h"

#include <stdlib.h>

/* Enough for the queues to settle. The last lap lets the copies of the one before it land. */
#define LAPS 8
#define WATCHED_LAP (LAPS - 1)

typedef struct watcher {
    const off_script *script;
    off_course *course;
    int lap; /* from 1 */
    double start_s;
    bool failed;
} watcher;

static off_span span_of(const int8_t *tiers, off_action action, double start_s, double end_s) {
    off_action_kind kind = action.kind == OFF_RELEASE ? OFF_WAIT : action.kind;
    off_tier tier = tiers[action.buffer] == OFF_TIER_DISK ? OFF_TIER_DISK : OFF_TIER_HOST;
    return (off_span){kind, action.buffer, tier, start_s, end_s};
}

static void watch_tick(watcher *w, int32_t tick, double at_s) {
    w->lap += tick == 0;
    if (tick == 0 && w->lap == WATCHED_LAP)
        w->start_s = at_s;
    if (tick == 0 && w->lap == WATCHED_LAP + 1)
        w->course->step_s = at_s - w->start_s;
    if (w->lap == WATCHED_LAP)
        w->failed |= !OFF_PUSH(w->course->visits, (off_visit){.tick = tick, .at_s = at_s - w->start_s});
}

static void watch(void *context, int32_t tick, int32_t action, double start_s, double end_s) {
    watcher *w = context;
    if (action < 0) {
        watch_tick(w, tick, start_s);
        return;
    }
    off_span span = span_of(w->script->tiers, w->script->actions[action], start_s - w->start_s, end_s - w->start_s);
    bool within = w->lap == WATCHED_LAP || (w->lap > WATCHED_LAP && span.start_s < w->course->step_s);
    if (within && span.start_s >= 0 && (end_s > start_s || span.kind == OFF_RECOMPUTE))
        w->failed |= !OFF_PUSH(w->course->spans, span);
}

static offrt_status play(off_problem *problem, off_script script, off_course *out, offrt_error *err) {
    /* The simulator has room for a few actions to a gap, and a plan written by hand may have more. */
    if (script.first_action)
        problem->most_actions = (int32_t)off_max(problem->most_actions, script.first_action[problem->tick_count]);
    off_simulator *simulator = off_simulator_new(problem, &problem->pool);
    if (problem->pool.failed)
        return off_no_memory(err);
    watcher w = {.script = &script, .course = out};
    off_simulator_observe(simulator, watch, &w);
    off_simulate(simulator, &script, (off_conditions){.laps = LAPS, .rounds = INT32_MAX, .slowdown = 1});
    return w.failed ? off_no_memory(err) : OFFRT_OK;
}

static offrt_status check_links(const off_profile *profile, const off_plan *plan, offrt_error *err) {
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        if (plan->tiers[b] != OFF_NO_TIER && !off_has_tier(profile, (off_tier)plan->tiers[b]))
            return off_fail(
                err, OFFRT_MISMATCH,
                "the plan uses the %s, whose speed the profile lacks; give the profile that it was made from",
                off_tier_names[plan->tiers[b]]);
    return OFFRT_OK;
}

offrt_status off_course_simulate(const off_profile *profile, const off_plan *plan, off_course *out, offrt_error *err) {
    *out = (off_course){.timed = true};
    off_repeat repeat = {0};
    off_script script = {0};
    if (plan) {
        OFF_TRY(check_links(profile, plan, err));
        repeat = (off_repeat){plan->repeat_first, plan->repeat_end, plan->repeat_count};
        script = (off_script){.tiers = plan->tiers, .actions = plan->actions, .first_action = plan->first_action};
    }
    off_problem problem;
    offrt_status status = off_problem_init(&problem, profile, repeat, 0, err);
    if (!status)
        status = play(&problem, script, out, err);
    off_problem_free(&problem);
    return status;
}

offrt_status off_course_count(const off_plan *plan, bool follow, off_course *out, offrt_error *err) {
    *out = (off_course){.step_s = plan->step.tick_count};
    for (int32_t t = 0; t < plan->step.tick_count; t++) {
        if (!OFF_PUSH(out->visits, (off_visit){.tick = t, .at_s = t}))
            return off_no_memory(err);
        for (int32_t a = plan->first_action[t]; follow && a < plan->first_action[t + 1]; a++) {
            off_span span = span_of(plan->tiers, plan->actions[a], t, t);
            if ((off_span_is_copy(&span) || span.kind == OFF_RECOMPUTE) && !OFF_PUSH(out->spans, span))
                return off_no_memory(err);
        }
    }
    return OFFRT_OK;
}

double off_course_total_s(const off_course *course, off_action_kind kind, int tier) {
    double total_s = 0;
    for (size_t s = 0; s < course->spans.count; s++) {
        const off_span *span = &course->spans.items[s];
        if (span->kind == kind && (tier == OFF_NO_TIER || (int)span->tier == tier))
            total_s += span->end_s - span->start_s;
    }
    return total_s;
}

void off_course_free(off_course *course) {
    free(course->visits.items);
    free(course->spans.items);
    *course = (off_course){0};
}
