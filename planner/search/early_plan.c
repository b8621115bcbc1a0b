#include "planner/search/early_plan.h"

#include "planner/model/problem.h"
#include "planner/rewrite/early.h"
#include "planner/rewrite/families.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Second homes, and a step that is slower when the script defeats them, are worth only a step this much shorter. */
#define LEAST_GAIN 0.03

typedef struct choice {
    off_plan_once once;
    void *context;
    const off_plan *ordinary;
    off_early early;
    off_plan best;
    double lower_bound_s;
} choice;

/* A share for which there is no plan is passed over. */
static offrt_status try_share(choice *c, double share, offrt_error *err) {
    double owed_bytes = 0;
    bool any = false;
    for (int32_t t = 0; t < c->early.original->step.tick_count; t++) {
        off_early_slice *slice = &c->early.slices[t];
        any |= slice->chosen = slice->gradient_tick && off_takes_share(share, slice->bytes, &owed_bytes);
    }
    off_pool pool = {0};
    off_profile profile;
    off_plan plan = {0};
    offrt_error fault;
    offrt_status status = any ? off_early_apply(&c->early, &pool, &profile, &fault) : OFFRT_OVER_LIMIT;
    if (!status)
        status = c->once(c->context, &profile, c->ordinary->host_limit_bytes, &plan, &fault);
    off_pool_free(&pool);
    if (status)
        return status == OFFRT_OVER_LIMIT ? OFFRT_OK : off_fail(err, status, "%s", fault.message);
    if (getenv("DBG"))
        fprintf(stderr, "share %.2f: %.3f bound %.3f\n", share, plan.predicted_step_s, plan.lower_bound_s);
    c->lower_bound_s = fmin(c->lower_bound_s, plan.lower_bound_s);
    if (!c->best.step.tick_count || plan.predicted_step_s < c->best.predicted_step_s) {
        off_plan loser = c->best;
        c->best = plan;
        plan = loser;
    }
    off_plan_free(&plan);
    return OFFRT_OK;
}

static offrt_status try_shares(choice *c, offrt_error *err) {
    for (int i = 8; i > 0; i--)
        OFF_TRY(try_share(c, i / 8.0, err));
    return OFFRT_OK;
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
    if (!profile->early_count || share == 0)
        return OFFRT_OK;
    off_pool pool = {0};
    choice c = {.once = once, .context = context, .ordinary = plan, .lower_bound_s = plan->lower_bound_s};
    offrt_status status = off_early_init(&c.early, profile, &pool, err);
    if (!status)
        status = is_open ? try_shares(&c, err) : try_share(&c, share, err);
    if (!status && c.best.step.tick_count &&
        (!is_open || c.best.predicted_step_s < (1 - LEAST_GAIN) * plan->predicted_step_s))
        status = adopt_best(&c, plan, err);
    plan->lower_bound_s = c.lower_bound_s;
    off_plan_free(&c.best);
    off_pool_free(&pool);
    return status;
}
