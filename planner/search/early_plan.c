#include "planner/search/early_plan.h"

#include "planner/model/problem.h"
#include "planner/rewrite/early.h"
#include "planner/rewrite/families.h"

#include <math.h>
#include <stdlib.h>

/* Second homes, and a step that is slower when the script defeats them, are worth only a step this much shorter. */
#define LEAST_GAIN 0.03
#define HOME_GROWTH (4.0 / 3)
/* Under a GPU each call of the optimizer costs the host more than its tensors do. So slices share calls, up to this
 * share of the limit, if that lengthens the step by no more than this. */
#define JOINED_SHARE (1.0 / 16)
#define JOINING_COST 0.01

typedef struct choice {
    off_plan_once once;
    void *context;
    const off_plan *ordinary;
    off_early early;
    off_plan best;
    double best_share, lower_bound_s;
} choice;

static double cost_of(const off_plan *plan) {
    return plan->step.tick_count ? plan->predicted_step_s + plan->burden_s : INFINITY;
}

/* False if it comes to no slice. */
static bool choose(choice *c, double share) {
    double owed_bytes = 0;
    bool any = false;
    for (int32_t t = 0; t < c->early.original->step.tick_count; t++) {
        off_early_slice *slice = &c->early.slices[t];
        any |= slice->chosen = slice->gradient_tick && off_takes_share(share, slice->bytes, &owed_bytes);
    }
    return any;
}

/* The plan for the chosen slices becomes the best if it costs less than `most_s`. There may be none. */
static offrt_status try_chosen(choice *c, double most_s, offrt_error *err) {
    off_pool pool = {0};
    off_profile profile;
    off_plan plan = {0};
    offrt_error fault;
    offrt_status status = off_early_apply(&c->early, &pool, &profile, &fault);
    if (!status)
        status = c->once(c->context, &profile, c->ordinary->host_limit_bytes, &plan, &fault);
    off_pool_free(&pool);
    if (status)
        return status == OFFRT_OVER_LIMIT ? OFFRT_OK : off_fail(err, status, "%s", fault.message);
    c->lower_bound_s = fmin(c->lower_bound_s, plan.lower_bound_s);
    if (cost_of(&plan) < most_s) {
        off_plan loser = c->best;
        c->best = plan;
        plan = loser;
    }
    off_plan_free(&plan);
    return OFFRT_OK;
}

static offrt_status try_share(choice *c, double share, offrt_error *err) {
    double before_s = cost_of(&c->best);
    if (choose(c, share))
        OFF_TRY(try_chosen(c, before_s, err));
    c->best_share = cost_of(&c->best) < before_s ? share : c->best_share;
    return OFFRT_OK;
}

static offrt_status try_joined(choice *c, off_pool *pool, offrt_error *err) {
    bool joined = false;
    if (c->ordinary->step.device == OFF_DEVICE_CUDA && choose(c, c->best_share))
        OFF_TRY(
            off_early_join(&c->early, (int64_t)(JOINED_SHARE * (double)c->ordinary->limit_bytes), pool, &joined, err));
    return joined ? try_chosen(c, (1 + JOINING_COST) * cost_of(&c->best), err) : OFFRT_OK;
}

/* An early slice needs a second home for its state, and two for its weights, which may have had none. */
static double most_share(const choice *c) {
    const off_plan *plan = c->ordinary;
    double room_bytes = (double)(plan->host_limit_bytes - plan->tier_bytes[OFF_TIER_HOST]);
    return plan->step.device == OFF_DEVICE_CPU ? 1 : fmin(room_bytes / (HOME_GROWTH * (double)c->early.bytes + 1), 1);
}

/* More early slices hide more of the update, until the link is full. They also store more weights. */
static offrt_status try_shares(choice *c, offrt_error *err) {
    static const double shares[] = {1, 0.625, 0.375};
    for (size_t i = 0; i < OFF_COUNT(shares); i++) {
        double before_s = cost_of(&c->best);
        OFF_TRY(try_share(c, shares[i] * most_share(c), err));
        if (c->best.step.tick_count &&
            (cost_of(&c->best) == before_s || c->best.predicted_step_s * (1 - LEAST_GAIN) <= c->best.lower_bound_s))
            break;
    }
    return OFFRT_OK;
}

/* Early updates only fill the waits for state. */
static bool may_gain(const off_plan *plan) {
    bool moves_state = false;
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        moves_state |= plan->step.buffers[b].kind == OFFRT_STATE && plan->tiers[b] != OFF_NO_TIER;
    return moves_state && plan->predicted_stall_s > LEAST_GAIN * plan->predicted_step_s;
}

/* The plain run is the same for both. */
static offrt_status adopt_best(choice *c, off_plan *plan, offrt_error *err) {
    if (!(c->best.fallback = malloc(sizeof *plan)))
        return off_no_memory(err);
    *c->best.fallback = *plan;
    c->best.plain_peak_bytes = plan->plain_peak_bytes;
    c->best.plain_step_s = plan->plain_step_s;
    *plan = c->best;
    c->best = (off_plan){0};
    return OFFRT_OK;
}

offrt_status off_early_plan(const off_profile *profile, off_plan_once once, void *context, double share, off_plan *plan,
                            offrt_error *err) {
    bool is_open = share < 0;
    if (!profile->early_count || share == 0 || (is_open && !may_gain(plan)))
        return OFFRT_OK;
    off_pool pool = {0};
    choice c = {.once = once, .context = context, .ordinary = plan, .lower_bound_s = plan->lower_bound_s};
    offrt_status status = off_early_init(&c.early, profile, &pool, err);
    if (!status)
        status = is_open ? try_shares(&c, err) : try_share(&c, share, err);
    bool wins = c.best.step.tick_count && (!is_open || cost_of(&c.best) < (1 - LEAST_GAIN) * cost_of(plan));
    if (!status && wins)
        status = try_joined(&c, &pool, err);
    if (!status && wins)
        status = adopt_best(&c, plan, err);
    plan->lower_bound_s = c.lower_bound_s;
    off_plan_free(&c.best);
    off_pool_free(&pool);
    return status;
}
