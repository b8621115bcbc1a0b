#include "planner/search/host_plan.h"

#include "base/numbers.h"
#include "base/size.h"
#include "planner/rewrite/families.h"
#include "planner/rewrite/host_split.h"

#include <math.h>

/* Exact results are given up only for a step that is this much shorter. */
#define LEAST_GAIN 0.01
/* Spares double the host's state, which is worth only a step this much shorter. */
#define LEAST_EARLY_GAIN 0.03
/* Shares are whole sixteenths of the most that the host has room for. */
#define FINEST_PARTS 16

typedef struct choice {
    off_host_request request;
    off_split split;
    double most_share;            /* of the candidates, that the host has room for */
    uint64_t tried[FINEST_PARTS]; /* a hash of each set of slices so far */
    int tried_count;
    off_plan best;
    double best_share; /* 0 until there is a plan */
    double lower_bound_s;
} choice;

/* A slice's weights and gradients need homes, besides what it keeps outside the tier. An early one has spares
 * for all but its gradients. */
static void measure_room(choice *c) {
    double needed_bytes = 0;
    for (const off_slice *slice = c->split.slices; slice < c->split.slices + c->split.slice_count; slice++)
        needed_bytes += (double)((1 + off_is_early(&c->split, slice)) * (slice->kept_bytes + slice->weight_bytes) +
                                 slice->weight_bytes);
    c->most_share = fmin((double)c->request.host_limit_bytes / needed_bytes, 1);
}

/* Spreads the host's slices evenly among the device's, so that the link carries state for the next ones while the host
 * works. Returns a hash of the choice, or 0 if it is empty. */
static uint64_t choose_slices(off_split *split, double share) {
    uint64_t hash = 0;
    double owed_bytes = 0;
    for (int32_t s = 0; s < split->slice_count; s++) {
        off_slice *slice = &split->slices[s];
        slice->chosen = off_takes_share(share, slice->weight_bytes, &owed_bytes);
        if (slice->chosen)
            hash = (hash + (uint64_t)s + 1) * 0x100000001b3U;
    }
    return hash;
}

static bool is_new(choice *c, uint64_t hash) {
    for (int t = 0; t < c->tried_count; t++)
        if (c->tried[t] == hash)
            return false;
    c->tried[c->tried_count++] = hash;
    return hash != 0;
}

/* Limits differ only when the least was asked for. */
static bool is_better(const off_plan *plan, const off_plan *than, double gain) {
    if (plan->limit_bytes != than->limit_bytes)
        return plan->limit_bytes < than->limit_bytes;
    return plan->predicted_step_s < than->predicted_step_s * (1 - gain);
}

/* A share for which there is no plan is passed over. */
static offrt_status try_share(choice *c, double share, offrt_error *err) {
    if (share <= 0 || share > 1 || !is_new(c, choose_slices(&c->split, share * c->most_share)))
        return OFFRT_OK;
    OFF_TRY(off_split_apply(&c->split, err));
    if (c->split.host_state_bytes > off_min(c->request.host_limit_bytes, OFF_MAX_BYTES))
        return OFFRT_OK;
    off_plan plan;
    offrt_error fault;
    offrt_status status = c->request.once(c->request.context, &c->split.profile,
                                          c->request.host_limit_bytes - c->split.host_state_bytes, &plan, &fault);
    if (status != OFFRT_OK)
        return status == OFFRT_OVER_LIMIT ? OFFRT_OK : off_fail(err, status, "%s", fault.message);
    plan.host_state_bytes = c->split.host_state_bytes;
    plan.host_limit_bytes = c->request.host_limit_bytes;
    c->lower_bound_s = fmin(c->lower_bound_s, plan.lower_bound_s);
    if (c->best_share == 0 || is_better(&plan, &c->best, 0)) {
        off_plan loser = c->best;
        c->best = plan;
        c->best_share = share;
        plan = loser;
    }
    off_plan_free(&plan);
    return OFFRT_OK;
}

/* The step shortens as the host takes work off the link, until the host is the slower of the two. */
static offrt_status try_shares(choice *c, bool refused, offrt_error *err) {
    measure_room(c);
    OFF_TRY(try_share(c, 1, err));
    OFF_TRY(try_share(c, 0.5, err));
    for (int parts = 4; parts <= FINEST_PARTS; parts *= 2) {
        double middle = c->best_share;
        OFF_TRY(try_share(c, middle - 1.0 / parts, err));
        OFF_TRY(try_share(c, middle + 1.0 / parts, err));
    }
    /* A limit is refused only if no share meets it. Refusals need no search, and are quick. */
    for (int part = FINEST_PARTS - 1; part > 0 && c->best_share == 0 && refused; part--)
        OFF_TRY(try_share(c, (double)part / FINEST_PARTS, err));
    return OFFRT_OK;
}

/* The best share is another if the host works during backward, so the search starts afresh. */
static offrt_status try_early_shares(choice *c, offrt_error *err) {
    bool is_possible = false, is_forced = *c->request.early_share > 0;
    for (int32_t s = 0; s < c->split.slice_count; s++)
        is_possible |= c->split.slices[s].may_be_early;
    if (!is_possible || *c->request.early_share == 0 || c->best_share == 0)
        return OFFRT_OK;
    off_plan late = c->best;
    double late_share = c->best_share;
    c->best = (off_plan){0};
    c->best_share = 0;
    c->tried_count = 0;
    c->split.early = true;
    offrt_status status = try_shares(c, false, err);
    bool wins = c->best_share > 0 &&
                (is_forced ? c->best.limit_bytes <= late.limit_bytes : is_better(&c->best, &late, LEAST_EARLY_GAIN));
    off_plan_free(wins ? &late : &c->best);
    if (!wins) {
        c->best = late;
        c->best_share = late_share;
    }
    return status;
}

static void announce(const off_plan *plan, off_listener listener) {
    int64_t weight_bytes = 0;
    int count = 0;
    for (const off_buffer *buffer = plan->step.buffers; buffer < plan->step.buffers + plan->step.buffer_count; buffer++)
        if (buffer->updated_on_host && buffer->kind == OFFRT_PARAMETER) {
            weight_bytes += buffer->size_bytes;
            count++;
        }
    off_note(listener,
             "the host updates %d parameter%s (%s), with %s of state; results will be close but not bit-identical",
             count, count == 1 ? "" : "s", off_size(weight_bytes).text, off_size(plan->host_state_bytes).text);
}

/* Replaces `plan`, the one without host updates, which may have only its plain figures. The plain run is the same for
 * both. */
static void adopt_best(choice *c, off_plan *plan) {
    c->best.plain_peak_bytes = plan->plain_peak_bytes;
    c->best.plain_step_s = plan->plain_step_s;
    c->best.lower_bound_s = c->lower_bound_s;
    c->best.master = c->request.master;
    off_plan_free(plan);
    *plan = c->best;
    c->best = (off_plan){0};
    announce(plan, c->request.listener);
}

/* `status` and `err` come from the plan without host updates, and stand unless there is a better one. */
static offrt_status improve(choice *c, offrt_status status, off_plan *plan, offrt_error *err) {
    if (!c->split.slice_count) {
        off_note(c->request.listener,
                 "--host-update has no effect: the recording found no parameter that the host could update");
        return status;
    }
    if (!status && !c->request.wants_least && plan->predicted_step_s * (1 - LEAST_GAIN) <= plan->compute_s) {
        off_note(c->request.listener,
                 "nothing is updated on the host, since this limit costs no time; results will be exact");
        return OFFRT_OK;
    }
    c->lower_bound_s = status ? INFINITY : plan->lower_bound_s;
    OFF_TRY(try_shares(c, status != OFFRT_OK, err));
    OFF_TRY(try_early_shares(c, err));
    if (c->best_share > 0 && (status || is_better(&c->best, plan, LEAST_GAIN))) {
        adopt_best(c, plan);
        return OFFRT_OK;
    }
    if (!status)
        off_note(c->request.listener, "nothing is updated on the host, since %s; results will be exact",
                 c->best_share > 0 ? "that would not be faster at this limit" : "the host limit leaves no room for it");
    return status;
}

offrt_status off_host_plan(const off_profile *profile, off_host_request request, off_plan *out, offrt_error *err) {
    offrt_status status = request.once(request.context, profile, request.host_limit_bytes, out, err);
    if (status && status != OFFRT_OVER_LIMIT)
        return status;
    choice c = {.request = request};
    offrt_status ready = off_split_init(&c.split, profile, request.master, err);
    status = ready ? ready : improve(&c, status, out, err);
    if (status)
        off_plan_free(out);
    off_plan_free(&c.best);
    off_split_free(&c.split);
    return status;
}
