/* Streams weights by a plan for inference.
 *
 * After a jump, or when a key-value cache has outgrown the plan, weights are away that the plan has on the device. The
 * run is then `behind`: it fetches those too, a little ahead of their uses, and makes room from the weights that are
 * needed last. So it slows by degrees, and is back on the plan as soon as the memory allows. */
#include "runtime/core/inference.h"

#include "base/numbers.h"
#include "runtime/core/timeline.h"

/* Asking the client for its memory takes tens of microseconds, and a cache grows slowly. */
#define TICKS_BETWEEN_MEASURES 32
/* A cache grows by copying one layer's part at a time, which needs room for that part twice. */
#define CACHE_PARTS 8

static void measure(offrt *rt, int32_t t) {
    const off_step *step = &rt->plan.step;
    int64_t planned_bytes = step->base_bytes + off_max(step->ticks[t].unmanaged_bytes - step->ticks[t].growth_bytes, 0);
    int64_t surplus_bytes = off_max(off_guard_used_bytes(rt) - rt->present_bytes - planned_bytes, 0);
    rt->schedule.place.surplus_bytes = surplus_bytes + surplus_bytes / CACHE_PARTS;
    rt->schedule.place.measured_at = rt->clock;
}

/* What the script holds, or is about to, beyond the plan's figures. As for the guard, half the slack covers noise. */
static int64_t unplanned_bytes(const offrt *rt, int64_t growth_bytes) {
    return rt->schedule.place.surplus_bytes + (int64_t)((double)growth_bytes * (rt->schedule.scale - 1)) -
           rt->plan.step.slack_bytes / 2;
}

/* By how much the present interval would exceed the limit with `wanted_bytes` more. */
static int64_t excess_bytes(const offrt *rt, int64_t wanted_bytes) {
    const off_step *step = &rt->plan.step;
    const off_tick *tick = &step->ticks[rt->schedule.place.tick];
    return step->base_bytes + step->slack_bytes + tick->unmanaged_bytes + unplanned_bytes(rt, tick->growth_bytes) +
           rt->present_bytes + wanted_bytes - rt->plan.limit_bytes;
}

/* What is left for buffers that the plan does not know. */
static int64_t spare_bytes(const offrt *rt) {
    return rt->plan.limit_bytes - rt->plan.predicted_peak_bytes -
           unplanned_bytes(rt, rt->schedule.largest_growth_bytes);
}

static offrt_status make_room(offrt *rt, int64_t wanted_bytes, int32_t horizon, offrt_error *err) {
    int64_t missing_bytes = excess_bytes(rt, wanted_bytes);
    if (missing_bytes <= 0)
        return OFFRT_OK;
    OFF_TRY(off_evict(rt, missing_bytes, rt->plan.step.tick_count, err));
    missing_bytes = excess_bytes(rt, wanted_bytes);
    if (missing_bytes > 0 && spare_bytes(rt) < 0)
        off_note_departure(rt, OFF_MORE_MEMORY, NULL);
    return off_evict(rt, missing_bytes, horizon, err);
}

/* Nothing gives way that is needed sooner. */
static offrt_status prefetch(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (!buffer || buffer->residency != OFF_AWAY)
        return OFFRT_OK;
    OFF_TRY(make_room(rt, buffer->size_bytes, off_place_distance(rt, buffer->slot), err));
    if (excess_bytes(rt, buffer->size_bytes) <= 0)
        OFF_TRY(off_prefetch(rt, buffer, err));
    rt->schedule.behind |= !buffer->block;
    return OFFRT_OK;
}

/* Ticks ahead to the furthest use for which this tick starts a fetch. */
static int32_t planned_lead(const offrt *rt, int32_t t) {
    int32_t lead = 0;
    for (int32_t a = rt->plan.first_action[t]; a < rt->plan.first_action[t + 1]; a++)
        if (rt->plan.actions[a].kind == OFF_FETCH)
            lead = (int32_t)off_max(lead, off_place_distance(rt, rt->plan.actions[a].buffer));
    return lead;
}

/* Fetches in order of use, since the link serves in turn. Where memory is short, fetching far ahead would only have
 * each weight drive out the one before it. */
static offrt_status catch_up(offrt *rt, int32_t t, offrt_error *err) {
    const off_schedule *schedule = &rt->schedule;
    int32_t tick_count = rt->plan.step.tick_count, lead = spare_bytes(rt) < 0 ? 0 : planned_lead(rt, t);
    int64_t ahead_bytes = 0;
    for (int32_t i = 1; i < tick_count && (i <= lead || ahead_bytes <= schedule->place.window_bytes); i++) {
        int32_t tick = (t + i) % tick_count;
        for (int32_t u = schedule->first_use[tick]; u < schedule->first_use[tick + 1]; u++) {
            int32_t slot = schedule->uses[u].slot;
            ahead_bytes += rt->plan.step.buffers[slot].size_bytes;
            if (schedule->away[slot] || !schedule->holders[slot])
                continue;
            OFF_TRY(prefetch(rt, schedule->holders[slot], err));
            if (!schedule->holders[slot]->block)
                return OFFRT_OK;
        }
    }
    return OFFRT_OK;
}

static offrt_status release(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (!buffer || !buffer->block)
        return OFFRT_OK;
    if (buffer->used_until < rt->clock)
        OFF_TRY(off_release(rt, buffer, err));
    rt->stats.stayed_count += buffer->block != NULL;
    return OFFRT_OK;
}

static offrt_status run_releases(offrt *rt, int32_t t, offrt_error *err) {
    for (int32_t a = rt->plan.first_action[t]; a < rt->plan.first_action[t + 1]; a++) {
        off_action action = rt->plan.actions[a];
        rt->schedule.away[action.buffer] = action.kind == OFF_RELEASE;
        if (action.kind == OFF_RELEASE)
            OFF_TRY(release(rt, rt->schedule.holders[action.buffer], err));
    }
    return OFFRT_OK;
}

static offrt_status run_fetches(offrt *rt, int32_t t, offrt_error *err) {
    if (rt->schedule.behind)
        OFF_TRY(catch_up(rt, t, err));
    for (int32_t a = rt->plan.first_action[t]; a < rt->plan.first_action[t + 1]; a++)
        if (rt->plan.actions[a].kind == OFF_FETCH)
            OFF_TRY(prefetch(rt, rt->schedule.holders[rt->plan.actions[a].buffer], err));
    return OFFRT_OK;
}

typedef offrt_status mover(offrt *rt, offrt_buffer *buffer, offrt_error *err);

static offrt_status fetch_at_once(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency != OFF_AWAY)
        return OFFRT_OK;
    OFF_TRY(make_room(rt, buffer->size_bytes, 0, err));
    return off_fetch(rt, buffer, err);
}

/* After a jump a use may be under way that started at an earlier tick. */
static offrt_status move_used(offrt *rt, int32_t t, bool jumped, mover *move, offrt_error *err) {
    const off_schedule *schedule = &rt->schedule;
    for (int32_t u = schedule->first_use[t]; u < schedule->first_use[t + 1]; u++)
        if (schedule->holders[schedule->uses[u].slot])
            OFF_TRY(move(rt, schedule->holders[schedule->uses[u].slot], err));
    for (int32_t slot = 0; jumped && slot < rt->plan.step.buffer_count; slot++)
        if (schedule->holders[slot] && off_place_distance(rt, slot) == 0)
            OFF_TRY(move(rt, schedule->holders[slot], err));
    return OFFRT_OK;
}

/* The client's own uses are normally the plan's. */
static offrt_status start_copies(offrt *rt, int32_t t, bool jumped, offrt_buffer *const *uses, size_t use_count,
                                 offrt_error *err) {
    OFF_TRY(run_releases(rt, t, err));
    OFF_TRY(make_room(rt, 0, 0, err));
    OFF_TRY(move_used(rt, t, jumped, fetch_at_once, err));
    for (size_t u = 0; u < use_count; u++) {
        rt->stats.unplanned_fetch_count += uses[u]->residency == OFF_AWAY;
        OFF_TRY(fetch_at_once(rt, uses[u], err));
    }
    return run_fetches(rt, t, err);
}

/* Models that have not been called yet have no slots, and keep only the room that the plan leaves. */
static offrt_status take_stock(offrt *rt, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    int64_t unknown_bytes = rt->present_bytes;
    schedule->behind = false;
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++) {
        const offrt_buffer *buffer = schedule->holders[slot];
        bool used = rt->plan.step.buffers[slot].use_count;
        unknown_bytes -= buffer && buffer->block ? buffer->size_bytes : 0;
        schedule->behind |= buffer && !buffer->block && used && !schedule->away[slot];
    }
    return off_evict(rt, off_min(unknown_bytes, unknown_bytes - spare_bytes(rt)), rt->plan.step.tick_count, err);
}

static offrt_status follow(offrt *rt, int32_t t, bool jumped, offrt_buffer *const *uses, size_t use_count,
                           offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    bool new_call = rt->plan.step.ticks[t].kind == OFFRT_TICK_FORWARD;
    schedule->following = false;
    if (jumped)
        OFF_TRY(off_send_strays_away(rt, t, err));
    if (jumped || new_call || schedule->scale > 1 || rt->clock - schedule->place.measured_at >= TICKS_BETWEEN_MEASURES)
        measure(rt, t);
    if (jumped || new_call)
        OFF_TRY(take_stock(rt, err));
    rt->device->ops->begin_batch(rt->device);
    offrt_status status = start_copies(rt, t, jumped, uses, use_count, err);
    offrt_status ended = rt->device->ops->end_batch(rt->device, status == OFFRT_OK ? err : NULL);
    OFF_TRY(status == OFFRT_OK ? ended : status);
    OFF_TRY(move_used(rt, t, jumped, off_need, err));
    schedule->wary = schedule->behind || spare_bytes(rt) < 0;
    schedule->following = true;
    return OFFRT_OK;
}

/* Nothing runs between the step tick and the next, so its actions lose nothing by waiting for that one. */
static offrt_status end_step(offrt *rt, off_bearing bearing, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    int32_t last = rt->plan.step.tick_count - 1;
    bool in_order = schedule->following && !bearing.jumps;
    offrt_status status = OFFRT_OK;
    off_timeline_tick(rt, in_order && !rt->progress.left ? last : OFF_NO_TICK);
    if (in_order) {
        schedule->place.tick = last;
        status = follow(rt, last, false, NULL, 0, err);
        schedule->place.tick = bearing.tick;
    }
    if (!rt->visits)
        off_stats_end_step(rt);
    return status;
}

/* Tensors that are saved for a backward pass have no place in the plan, and are the first to go when room is short. */
static offrt_status serve_on_demand(offrt *rt, offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    const off_schedule *schedule = &rt->schedule;
    int64_t growth_bytes =
        schedule->following ? rt->plan.step.ticks[schedule->place.tick].growth_bytes : schedule->largest_growth_bytes;
    return off_guard_shed(rt, off_absent_bytes(uses, use_count) + (int64_t)((double)growth_bytes * schedule->scale),
                          err);
}

static bool is_of_calls(offrt_tick_kind kind) {
    return kind == OFFRT_TICK_FORWARD || kind == OFFRT_TICK_ENTER || kind == OFFRT_TICK_EXIT ||
           kind == OFFRT_TICK_OPERATION;
}

static offrt_status run_tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                             size_t use_count, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    if (!is_of_calls(kind)) {
        if (kind != OFFRT_TICK_SAVE) {
            off_note_departure(rt, OFF_TRAINING, NULL);
            schedule->following = false;
        }
        return serve_on_demand(rt, uses, use_count, err);
    }
    bool begun = schedule->place.step_calls > 0;
    off_bearing bearing = off_place_find(rt, kind, label);
    rt->stats.jump_count += begun && bearing.jumps && bearing.tick != OFF_NO_TICK;
    if (bearing.ends_step)
        OFF_TRY(end_step(rt, bearing, err));
    if (kind == OFFRT_TICK_FORWARD) {
        const off_tick *planned = bearing.tick == OFF_NO_TICK ? NULL : &rt->plan.step.ticks[bearing.tick];
        bool has_input = planned && planned->input_bytes;
        schedule->scale = off_input_scale(rt, has_input ? planned->input_bytes : schedule->largest_input_bytes);
    }
    bool jumped = bearing.jumps || !schedule->following;
    off_timeline_tick(rt, jumped || rt->progress.left ? OFF_NO_TICK : bearing.tick);
    if (bearing.tick != OFF_NO_TICK)
        return follow(rt, bearing.tick, jumped, uses, use_count, err);
    schedule->following = false;
    off_note_departure(rt, kind == OFFRT_TICK_OPERATION ? OFF_OTHER_OPERATIONS : OFF_OTHER_MODULES, label);
    return serve_on_demand(rt, uses, use_count, err);
}

static int64_t guard_missing_bytes(offrt *rt, int64_t wanted_bytes) {
    return off_guard_excess_bytes(rt, wanted_bytes + off_guard_shortfall_bytes(rt, OFF_NO_TICK));
}

/* What is needed furthest ahead goes first. Giving up a fetch wastes the link's time, so that comes last. */
static int64_t rank(const offrt *rt, const offrt_buffer *buffer, int32_t horizon) {
    int64_t never = rt->plan.step.tick_count;
    int64_t distance = buffer->kind != OFFRT_PARAMETER ? never + 2
                       : buffer->slot == OFF_NO_SLOT   ? never + 1
                                                       : off_place_distance(rt, buffer->slot);
    bool arriving = buffer->residency == OFF_FETCHING;
    if (distance <= horizon || (arriving && horizon))
        return OFF_STAYS;
    return arriving ? distance - never : distance;
}

/* A pipeline's models are named as each is first called. */
static void note_name(offrt *rt, const offrt_buffer *buffer) {
    (void)buffer;
    rt->schedule.following = false;
}

static bool step_is_open(const offrt *rt) {
    return !rt->visits && (rt->schedule.place.step_calls || rt->progress.left);
}

const off_mode off_inference = {.tick = run_tick,
                                .missing_bytes = guard_missing_bytes,
                                .room_bytes = off_guard_room_bytes,
                                .rank = rank,
                                .open = off_place_open,
                                .note_name = note_name,
                                .step_is_open = step_is_open,
                                .counts_jumps = true};

const char *off_next_cast_in_use(const offrt *rt, int32_t *cursor) {
    const off_schedule *schedule = &rt->schedule;
    if (!schedule->following)
        return NULL;
    const int32_t *first_use = &schedule->first_use[schedule->place.tick];
    while (first_use[0] + *cursor < first_use[1]) {
        const off_buffer *buffer = &rt->plan.step.buffers[schedule->uses[first_use[0] + (*cursor)++].slot];
        if (buffer->cast)
            return rt->plan.step.buffers[buffer->cast_of].name;
    }
    return NULL;
}
