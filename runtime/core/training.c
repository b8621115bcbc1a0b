/* Follows a plan for training from tick to tick. The plan is advice: every action looks at the state that its buffer is
 * really in, so a step that strays loses speed and nothing else. */
#include "runtime/core/runtime.h"

#include "base/numbers.h"
#include "runtime/core/ranks.h"
#include "runtime/core/timeline.h"

#include <math.h>
#include <string.h>

/* As inputs grow, tensors pass the size from which they are buffers. The plan has them among the unmanaged bytes. */
#define TOLERATED_BYTES (256 * OFF_KIB)
#define NEAR_TICKS 64 /* about a block. What came back much sooner would only be shed again. */

static offrt_status leave_plan(offrt *rt, offrt_tick_kind kind, const char *label, offrt_error *err) {
    const off_tick *expected = &rt->plan.step.ticks[rt->schedule.next];
    /* The first step creates state, and DDP has not yet sorted its buckets. */
    bool creates_state = kind == OFFRT_TICK_OPERATION || expected->kind == OFFRT_TICK_OPERATION;
    if (rt->stats.steps || !(creates_state || kind == OFFRT_TICK_ACCUMULATE))
        off_note_departure(rt, off_cause_of(rt, kind, label, expected), label);
    rt->schedule.following = false;
    return off_settle_stores(rt, err);
}

/* The start of the plan's pass that corresponds to the script's, or of its last one. Sets the iteration. */
static int32_t current_pass_start(offrt *rt) {
    off_schedule *schedule = &rt->schedule;
    int32_t passes = rt->progress.passes, start = 0;
    for (size_t p = 0; p < schedule->pass_starts.count && passes >= 0; p++) {
        start = schedule->pass_starts.items[p];
        bool repeated = start >= rt->plan.repeat_first && start < rt->plan.repeat_end;
        schedule->iteration = repeated ? passes : 0;
        passes -= repeated ? rt->plan.repeat_count : 1;
    }
    return start;
}

static int32_t find_way_back(offrt *rt, offrt_tick_kind kind, const char *label) {
    const off_step *step = &rt->plan.step;
    if (kind != OFFRT_TICK_FORWARD && kind != OFFRT_TICK_UPDATE && kind != OFFRT_TICK_STEP)
        return OFF_NO_TICK;
    int32_t from = current_pass_start(rt);
    for (int32_t i = 0; i < step->tick_count; i++)
        if (off_tick_is(&step->ticks[(from + i) % step->tick_count], kind, label))
            return (from + i) % step->tick_count;
    return OFF_NO_TICK;
}

static int64_t scaled(const offrt *rt, int64_t bytes) {
    return (int64_t)((double)bytes * rt->schedule.scale);
}

/* What the guard keeps free for the interval of a planned tick, or with OFF_NO_TICK for any. */
static int64_t headroom_bytes(const offrt *rt, int32_t t) {
    int64_t growth_bytes = t == OFF_NO_TICK ? rt->schedule.largest_growth_bytes : rt->plan.step.ticks[t].growth_bytes;
    return scaled(rt, growth_bytes) + off_guard_shortfall_bytes(rt, t);
}

static offrt_status prefetch(offrt *rt, offrt_buffer *buffer, int32_t tick, offrt_error *err) {
    if (buffer->residency != OFF_AWAY)
        return OFFRT_OK;
    if (!off_guard_is_on(rt, tick) || off_guard_excess_bytes(rt, buffer->size_bytes + headroom_bytes(rt, tick)) <= 0)
        OFF_TRY(off_prefetch(rt, buffer, err));
    rt->schedule.behind |= buffer->residency == OFF_AWAY;
    return OFFRT_OK;
}

/* Fetches what has been shed or has found no room, and the plan has on the device, shortly before it is needed. */
static offrt_status catch_up(offrt *rt, int32_t tick, offrt_error *err) {
    const off_schedule *schedule = &rt->schedule;
    int32_t end = schedule->first_use[off_min(tick + NEAR_TICKS, rt->plan.step.tick_count)];
    for (int32_t u = schedule->first_use[tick + 1]; u < end; u++) {
        offrt_buffer *buffer = schedule->holders[schedule->uses[u].slot];
        if (!buffer || buffer->residency != OFF_AWAY || schedule->away[buffer->slot])
            continue;
        OFF_TRY(prefetch(rt, buffer, tick, err));
        if (buffer->residency == OFF_AWAY)
            break;
    }
    return OFFRT_OK;
}

/* On the plan, whatever is needed last. */
static int64_t rank(const offrt *rt, const offrt_buffer *buffer, int32_t horizon) {
    const off_step *step = &rt->plan.step;
    if (!rt->schedule.following || buffer->slot == OFF_NO_SLOT || !step->buffers[buffer->slot].use_count)
        return OFF_MAX_TICKS + OFF_BUFFER_KINDS + off_rank_by_kind(rt, buffer, horizon);
    const off_buffer *planned = &step->buffers[buffer->slot];
    int32_t u = 0;
    while (u < planned->use_count && planned->uses[u].last < rt->schedule.next)
        u++;
    return u < planned->use_count ? planned->uses[u].first - rt->schedule.next
                                  : planned->uses->first + step->tick_count - rt->schedule.next;
}

/* Follows off_compute_away. */
static offrt_status bring_strays_back(offrt *rt, int32_t tick, offrt_error *err) {
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++) {
        offrt_buffer *buffer = rt->schedule.holders[slot];
        if (!buffer || rt->schedule.away[slot] || !off_buffer_alive(&rt->plan.step, &rt->plan.step.buffers[slot], tick))
            continue;
        /* A copy would keep its buffer alive beyond the death that the plan counts on. */
        if (off_buffer_awaits_use(&rt->plan.step, &rt->plan.step.buffers[slot], tick))
            OFF_TRY(prefetch(rt, buffer, tick, err));
        if (rt->plan.tiers[slot] == OFF_NO_TIER && buffer->residency == OFF_RESIDENT && !rt->schedule.wary &&
            !buffer->keeps_home)
            off_drop_home(rt, buffer); /* It has none in the plan, so it is taking another buffer's room. */
    }
    return OFFRT_OK;
}

/* The plan has no wait for a buffer that it never moves, and the client may leave out every tick that uses it. */
static offrt_status await_strays(offrt *rt, offrt_error *err) {
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++) {
        offrt_buffer *buffer = rt->schedule.holders[slot];
        if (buffer && buffer->residency == OFF_FETCHING && rt->plan.tiers[slot] == OFF_NO_TIER)
            OFF_TRY(off_need(rt, buffer, err));
    }
    return OFFRT_OK;
}

/* Whether the memory outside the plan's buffers leaves room for the plan's peak. */
static bool plan_fits(offrt *rt, int32_t t) {
    const off_step *step = &rt->plan.step;
    int64_t expected_bytes = step->base_bytes + step->ticks[t].unmanaged_bytes - step->ticks[t].growth_bytes;
    const offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        if (buffer->slot != OFF_NO_SLOT && off_buffer_alive(step, &step->buffers[buffer->slot], t))
            expected_bytes += off_min(buffer->size_bytes, step->buffers[buffer->slot].size_bytes);
    }
    for (int32_t slot = 0; slot < step->buffer_count; slot++)
        if (rt->schedule.unseen_bytes[slot] && off_buffer_alive(step, &step->buffers[slot], t))
            expected_bytes += rt->schedule.unseen_bytes[slot];
    return off_guard_excess_bytes(rt, rt->plan.predicted_peak_bytes - step->slack_bytes - expected_bytes) <= 0;
}

static void note_input(offrt *rt, int32_t t) {
    int64_t recorded_bytes = t == OFF_NO_TICK ? rt->schedule.largest_input_bytes : rt->plan.step.ticks[t].input_bytes;
    if (recorded_bytes > 0 && rt->input_bytes > recorded_bytes) {
        rt->schedule.scale = fmax(rt->schedule.scale, off_input_scale(rt, recorded_bytes));
        rt->schedule.wary = true;
        if (t != OFF_NO_TICK)
            off_note_departure(rt, OFF_LARGER_INPUTS, NULL);
    }
}

static void bind_activation(offrt *rt, offrt_buffer *buffer, int32_t t) {
    int32_t slot = rt->schedule.activation_at[t];
    off_schedule_bind(rt, buffer, slot);
    int64_t planned_bytes = slot == OFF_NO_SLOT ? 0 : rt->plan.step.buffers[slot].size_bytes;
    if (buffer->size_bytes <= planned_bytes)
        return;
    rt->schedule.wary = true;
    if (planned_bytes) {
        double ratio = (double)buffer->size_bytes / (double)planned_bytes;
        rt->schedule.scale = fmax(rt->schedule.scale, fmin(ratio, OFF_MAX_SCALE));
    }
    if (planned_bytes || buffer->size_bytes > TOLERATED_BYTES)
        off_note_departure(rt, OFF_LARGER_TENSORS, rt->plan.step.ticks[t].label);
}

static offrt_status run_action(offrt *rt, const off_action *action, int32_t t, offrt_error *err) {
    offrt_buffer *buffer = rt->schedule.holders[action->buffer];
    rt->schedule.away[action->buffer] = action->kind == OFF_RELEASE || action->kind == OFF_DROP;
    if (!buffer)
        return OFFRT_OK;
    switch (action->kind) {
    case OFF_STORE:
        return off_store(rt, buffer, err);
    case OFF_RELEASE:
    case OFF_DROP:
        if (buffer->used_until < rt->clock)
            OFF_TRY((action->kind == OFF_DROP ? off_drop : off_release)(rt, buffer, err));
        if (buffer->block && !(rt->client.inspect(rt->client.user, buffer->tag) & OFF_DEAD)) {
            rt->stats.stayed_count++;
            rt->schedule.wary = true;
        }
        return OFFRT_OK;
    case OFF_FETCH:
        return prefetch(rt, buffer, t, err);
    case OFF_RECOMPUTE:
        return off_need(rt, buffer, err);
    default:
        return buffer->residency == OFF_FETCHING ? off_need(rt, buffer, err) : OFFRT_OK;
    }
}

/* As one batch, so that a tick's small copies share their driver calls. */
static offrt_status run_actions(offrt *rt, int32_t t, offrt_error *err) {
    offrt_status status = OFFRT_OK;
    rt->device->ops->begin_batch(rt->device);
    for (int32_t a = rt->plan.first_action[t]; status == OFFRT_OK && a < rt->plan.first_action[t + 1]; a++)
        status = run_action(rt, &rt->plan.actions[a], t, err);
    offrt_status ended = rt->device->ops->end_batch(rt->device, status == OFFRT_OK ? err : NULL);
    return status == OFFRT_OK ? ended : status;
}

/* Brings in what the plan says is used from this tick on, which it has normally done itself. */
static offrt_status serve_planned_uses(offrt *rt, int32_t t, int64_t wanted_bytes, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    const off_use_start *first = &schedule->uses[schedule->first_use[t]];
    const off_use_start *end = &schedule->uses[schedule->first_use[t + 1]];
    for (const off_use_start *use = first; use < end; use++) {
        offrt_buffer *buffer = schedule->holders[use->slot];
        if (!buffer)
            continue;
        buffer->used_until = rt->clock + use->extra_ticks;
        wanted_bytes += buffer->block ? 0 : buffer->size_bytes;
    }
    if (off_guard_is_on(rt, t))
        OFF_TRY(off_guard_shed(rt, wanted_bytes + headroom_bytes(rt, t), err));
    for (const off_use_start *use = first; use < end; use++) {
        offrt_buffer *buffer = schedule->holders[use->slot];
        if (buffer)
            OFF_TRY(off_need(rt, buffer, err));
        if (buffer && use->writes)
            OFF_TRY(off_expect_write(rt, buffer, err));
    }
    return OFFRT_OK;
}

static void advance(offrt *rt, int32_t t) {
    off_schedule *schedule = &rt->schedule;
    schedule->next = t + 1;
    if (schedule->next == rt->plan.repeat_end) {
        if (++schedule->iteration < rt->plan.repeat_count)
            schedule->next = rt->plan.repeat_first;
        else
            schedule->iteration = 0;
    }
    schedule->next %= rt->plan.step.tick_count;
}

static offrt_status follow(offrt *rt, int32_t t, offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    const off_plan *plan = &rt->plan;
    offrt_tick_kind kind = plan->step.ticks[t].kind;
    bool rejoining = !schedule->following;
    bool tidies = rejoining || kind == OFFRT_TICK_STEP || (kind == OFFRT_TICK_FORWARD && schedule->disturbed);
    schedule->disturbed &= !tidies;
    if (schedule->activation_at[t] != OFF_NO_SLOT) {
        schedule->unseen_bytes[schedule->activation_at[t]] = 0;
        schedule->away[schedule->activation_at[t]] = false;
    }
    if (rt->fresh && kind == OFFRT_TICK_SAVE)
        bind_activation(rt, rt->fresh, t);
    schedule->wary |= rejoining;
    if (rejoining || (tidies && kind == OFFRT_TICK_FORWARD))
        OFF_TRY(off_send_strays_away(rt, t, err));
    if (kind == OFFRT_TICK_UPDATE) /* Otherwise the client would have to keep the old weights for them. */
        OFF_TRY(off_recompute_strays(rt, t, err));
    if (plan->first_action[t] < plan->first_action[t + 1])
        OFF_TRY(run_actions(rt, t, err));
    if (kind == OFFRT_TICK_STEP && !rejoining) {
        OFF_TRY(off_send_strays_away(rt, t, err));
        OFF_TRY(await_strays(rt, err));
    }
    if (tidies || kind == OFFRT_TICK_FORWARD)
        schedule->wary = schedule->scale > 1 || !plan_fits(rt, t) || (tidies && off_strays_lack_homes(rt));
    schedule->behind &= !tidies;
    if (tidies)
        OFF_TRY(bring_strays_back(rt, t, err));
    int64_t unplanned_bytes = off_absent_bytes(uses, use_count);
    schedule->wary |= unplanned_bytes > 0; /* The ticks are as recorded, but they use more. */
    OFF_TRY(serve_planned_uses(rt, t, unplanned_bytes, err));
    if (schedule->behind)
        OFF_TRY(catch_up(rt, t, err));
    schedule->following = true;
    advance(rt, t);
    return OFFRT_OK;
}

/* Passes over the silent ticks that the client has left out before this one. */
static void skip_silence(offrt *rt, offrt_tick_kind kind, const char *label) {
    off_schedule *schedule = &rt->schedule;
    while (schedule->following && schedule->silent[schedule->next] &&
           !off_tick_is(&rt->plan.step.ticks[schedule->next], kind, label)) {
        off_starts_pass(rt->plan.step.ticks[schedule->next].kind, &rt->progress.in_backward);
        advance(rt, schedule->next);
        rt->clock++;
    }
}

bool off_schedule_expects(const offrt *rt, offrt_tick_kind kind, const char *label) {
    if (rt->mode != &off_training || !rt->schedule.following)
        return false;
    int32_t t = rt->schedule.next;
    while (rt->schedule.silent[t] && !off_tick_is(&rt->plan.step.ticks[t], kind, label))
        t++;
    return off_tick_is(&rt->plan.step.ticks[t], kind, label);
}

static offrt_status approach(offrt *rt, offrt_tick_kind kind, const char *label, offrt_error *err) {
    if (rt->follows_busiest_rank)
        OFF_TRY(off_catch_up(rt, kind, label, err));
    skip_silence(rt, kind, label);
    return OFFRT_OK;
}

static bool pass_quietly(offrt *rt, offrt_tick_kind kind, const char *label, int64_t fresh_bytes) {
    off_schedule *schedule = &rt->schedule;
    if (!schedule->following || rt->fresh)
        return false;
    skip_silence(rt, kind, label);
    int32_t t = schedule->next, slot = schedule->activation_at[t];
    if (!schedule->quiet[t] || off_guard_is_on(rt, t) || !off_tick_is(&rt->plan.step.ticks[t], kind, label))
        return false;
    if (slot == OFF_NO_SLOT ? fresh_bytes > 0
                            : fresh_bytes > rt->plan.step.buffers[slot].size_bytes || schedule->holders[slot])
        return false;
    if (slot != OFF_NO_SLOT)
        schedule->unseen_bytes[slot] = fresh_bytes;
    off_starts_pass(kind, &rt->progress.in_backward);
    advance(rt, t);
    rt->clock++;
    return true;
}

static bool may_overlap(const offrt *rt, offrt_tick_kind kind, const char *label, int32_t open_ticks) {
    const off_schedule *schedule = &rt->schedule;
    const off_plan *plan = &rt->plan;
    int32_t t = schedule->next;
    /* The first step creates state, which is no buffer until its work is done. */
    if (!schedule->following || off_guard_is_on(rt, t) || !rt->stats.steps || t < open_ticks ||
        !off_tick_is(&plan->step.ticks[t], kind, label))
        return false;
    int64_t bytes = plan->step.base_bytes + plan->step.slack_bytes + plan->step.ticks[t].unmanaged_bytes;
    for (int32_t open = t - open_ticks; open < t; open++)
        bytes += plan->step.ticks[open].growth_bytes;
    for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++) {
        const offrt_buffer *buffer = schedule->holders[plan->actions[a].buffer];
        if (plan->actions[a].kind == OFF_RECOMPUTE || (buffer && buffer->used_until >= rt->clock))
            return false;
        bytes += buffer && plan->actions[a].kind == OFF_FETCH ? buffer->size_bytes : 0;
    }
    return bytes + rt->present_bytes <= plan->predicted_peak_bytes;
}

offrt_status off_schedule_guard_unseen(offrt *rt, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    rt->fresh = NULL;
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++)
        schedule->unseen_bytes[slot] = 0;
    return off_guard_shed(rt, scaled(rt, schedule->largest_growth_bytes), err);
}

static offrt_status run_tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                             size_t use_count, offrt_error *err) {
    off_schedule *schedule = &rt->schedule;
    if (kind == OFFRT_TICK_UPDATE || kind == OFFRT_TICK_STEP)
        schedule->scale = 1;
    if (schedule->following && !off_tick_is(&rt->plan.step.ticks[schedule->next], kind, label))
        OFF_TRY(leave_plan(rt, kind, label, err));
    int32_t t = schedule->following ? schedule->next : find_way_back(rt, kind, label);
    if (t != OFF_NO_TICK && !schedule->following)
        schedule->scale = 1;
    note_input(rt, t);
    off_timeline_tick(rt, schedule->following && !rt->progress.left ? t : OFF_NO_TICK);

    offrt_status status;
    if (t == OFF_NO_TICK)
        status = off_guard_shed(rt, off_absent_bytes(uses, use_count) + headroom_bytes(rt, t), err);
    else if ((status = follow(rt, t, uses, use_count, err)) != OFFRT_OK)
        schedule->following = false;
    return status;
}

/* One that appears when the plan does not expect it, as state does in the first step, takes unplanned room. */
static void note_name(offrt *rt, const offrt_buffer *buffer) {
    int32_t next = rt->schedule.next;
    while (rt->schedule.silent[next])
        next++;
    rt->schedule.wary |= buffer->slot == OFF_NO_SLOT || rt->plan.step.buffers[buffer->slot].born != next;
}

static int32_t interval(const offrt *rt) {
    int32_t tick_count = rt->plan.step.tick_count;
    return rt->schedule.following ? (rt->schedule.next + tick_count - 1) % tick_count : OFF_NO_TICK;
}

const off_mode off_training = {.tick = run_tick,
                               .missing_bytes = off_guard_excess_bytes,
                               .room_bytes = off_guard_room_bytes,
                               .rank = rank,
                               .note_name = note_name,
                               .approach = approach,
                               .pass_quietly = pass_quietly,
                               .may_overlap = may_overlap,
                               .interval = interval};
