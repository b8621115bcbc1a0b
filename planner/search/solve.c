#include "planner/search/solve.h"

#include "planner/search/explore.h"

static off_timing play_in_full(off_solver *s, const off_script *script) {
    int laps = s->problem->tick_count + s->problem->gap_count < 100000 ? 12 : 4;
    return off_simulate(s->simulator, script, (off_conditions){laps, INT32_MAX, 1});
}

offrt_status off_solver_init(off_solver *solver, const off_problem *problem, off_listener listener, offrt_error *err) {
    *solver = (off_solver){.problem = problem, .listener = listener, .bound_limit_bytes = -1};
    solver->simulator = off_simulator_new(problem, &solver->pool);
    OFF_TAKE(&solver->pool, solver->script.actions, problem->most_actions);
    OFF_TAKE(&solver->pool, solver->script.first_action, problem->tick_count);
    OFF_TAKE(&solver->pool, solver->chosen, problem->profile->step.buffer_count);
    OFF_TAKE(&solver->pool, solver->order, problem->profile->step.buffer_count);
    OFF_TAKE(&solver->pool, solver->shares, problem->profile->step.buffer_count);
    if (solver->pool.failed)
        return off_no_memory(err);
    solver->plain_step_s = play_in_full(solver, &(off_script){0}).step_s;
    solver->boundless_step_s = play_in_full(solver, &solver->script).step_s; /* The script is still empty. */
    return OFFRT_OK;
}

void off_solver_free(off_solver *solver) {
    off_attempt_close(solver->best);
    off_pool_free(&solver->pool);
}

static bool has_choice_of_recipes(const off_solver *s) {
    for (int32_t b = 0; s->goal.may_recompute && b < s->problem->profile->step.buffer_count; b++)
        if (off_may_recompute(s->problem, b))
            return true;
    return false;
}

static bool is_free_of_rules(const off_solver *s) {
    const off_problem *problem = s->problem;
    for (const off_gap *gap = problem->gaps; gap < problem->gaps + problem->gap_count; gap++) {
        bool has_recipe = problem->recipe_gaps[gap->buffer] == gap - problem->gaps;
        if (!gap->forced && (gap->rule != OFF_OPEN ||
                             (problem->tier_rules[gap->buffer] != OFF_NO_TIER &&
                              !problem->profile->step.buffers[gap->buffer].early_tick) ||
                             (has_recipe && (!off_may_recompute(problem, gap->buffer) || !s->goal.may_recompute))))
            return false;
    }
    return true;
}

static offrt_status relax(off_solver *s, offrt_error *err) {
    bool unruled = is_free_of_rules(s);
    if (unruled && s->bound_limit_bytes == s->goal.limit_bytes)
        return OFFRT_OK;
    s->bound_limit_bytes = unruled ? s->goal.limit_bytes : -1;
    return off_lower_bound(s->problem, s->goal.limit_bytes, OFF_PROBES, unruled ? NULL : &s->goal, &s->bound, s->shares,
                           err);
}

offrt_status off_solve(off_solver *solver, off_goal goal, offrt_error *err) {
    off_solver *s = solver;
    int64_t least_bytes;
    s->goal = goal;
    s->verdict = (off_verdict){0};
    off_attempt_close(s->best);
    OFF_TRY(off_attempt_first(s->problem, &s->goal, s->chosen, &s->best, &least_bytes, &s->verdict, err));
    if (!s->goal.open_may_go) {
        off_search_follow(&s->best->search, least_bytes, goal.limit_given);
        return OFFRT_OK;
    }
    bool guided = has_choice_of_recipes(s);
    if (guided)
        OFF_TRY(relax(s, err));
    OFF_TRY(off_explore(&s->best, guided ? s->shares : NULL, s->listener, err));
    /* A GPU's heap that is kept full has no large holes, and maps scattered chunks anew for each large block. */
    const off_step *step = &s->problem->profile->step;
    if (step->device == OFF_DEVICE_CUDA)
        off_search_spare(&s->best->search, step->slack_bytes);
    return OFFRT_OK;
}

offrt_status off_solver_bound(off_solver *solver, off_plan *figures, offrt_error *err) {
    off_solver *s = solver;
    figures->lower_bound_s = s->boundless_step_s;
    if (figures->predicted_step_s <= s->boundless_step_s)
        return OFFRT_OK;
    if (s->bound_limit_bytes != figures->limit_bytes)
        OFF_TRY(off_lower_bound(s->problem, figures->limit_bytes, OFF_PROBES, NULL, &s->bound, s->shares, err));
    s->bound_limit_bytes = figures->limit_bytes;
    if (s->bound.step_s > s->boundless_step_s)
        figures->lower_bound_s = s->bound.step_s;
    if (!s->bound.converged)
        off_note(s->listener, "the lower bound's linear program did not converge; the plan is valid and the bound "
                              "holds, but it may be far below the best plan");
    return OFFRT_OK;
}

void off_solver_predict(off_solver *solver, off_plan *figures) {
    off_solver *s = solver;
    off_search *search = &s->best->search;
    off_scheduler *scheduler = &search->scheduler;
    const off_problem *problem = s->problem;
    off_moves_script(&search->best, search->problem, &scheduler->script, scheduler->order);
    off_variant_flatten(&s->best->variant, &scheduler->script, &s->script, s->order);
    off_timing timing = play_in_full(s, &s->script);
    figures->plain_step_s = s->plain_step_s;
    figures->predicted_step_s = timing.step_s;
    figures->predicted_stall_s = timing.stall_s;
    figures->burden_s = search->best_burden_s;
    figures->compute_s = off_compute_s(search->problem);
    figures->limit_bytes = search->limit_bytes;
    figures->host_limit_bytes = problem->capacity_bytes[OFF_TIER_HOST];
    figures->plain_peak_bytes = problem->plain_peak_bytes;
    figures->predicted_peak_bytes = off_moves_footprint(&search->best, search->problem, scheduler->bytes);
    figures->shares_homes = true;
    for (int tier = 0; tier < OFF_TIERS; tier++)
        figures->tier_bytes[tier] =
            off_moves_tier_bytes(&search->best, search->problem, (off_tier)tier, scheduler->bytes);
}
