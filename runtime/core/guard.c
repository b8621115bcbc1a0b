/* Keeps the limit when the plan alone does not: off the plan, with larger inputs, and before the first step. */
#include "runtime/core/runtime.h"

#include "base/numbers.h"
#include "base/size.h"

#include <stdio.h>

#define FIRST_PATIENCE_STEPS 8

int64_t off_guard_used_bytes(offrt *rt) {
    int64_t used_bytes = rt->plan.step.base_bytes + rt->present_bytes, peak_bytes = used_bytes;
    if (rt->client.memory)
        rt->client.memory(rt->client.user, &used_bytes, &peak_bytes);
    off_stats *stats = &rt->stats;
    stats->peak_bytes = off_max(stats->peak_bytes, peak_bytes);
    /* The client's peak never falls, so it hides any lower one. What it has in use is an estimate from above. */
    if (peak_bytes > stats->excused_peak_bytes)
        stats->limited_peak_bytes = off_max(stats->limited_peak_bytes, peak_bytes);
    else if (rt->clock > stats->excused_until)
        stats->limited_peak_bytes = off_max(stats->limited_peak_bytes, off_min(used_bytes, peak_bytes));
    return used_bytes;
}

/* The first tick under the next plan still finds the memory as this one has left it. */
void off_guard_excuse_peak(offrt *rt) {
    off_stats *stats = &rt->stats;
    off_guard_used_bytes(rt);
    stats->excused_peak_bytes = stats->peak_bytes;
    stats->excused_until = rt->clock + 1;
    if (rt->in_force == OFF_NO_PLAN || stats->limited_peak_bytes <= rt->plan.limit_bytes)
        stats->limited_peak_bytes = 0;
}

int64_t off_guard_excess_bytes(offrt *rt, int64_t wanted_bytes) {
    /* A plan leaves the whole slack free. Asking for half keeps noise in the base from setting the guard off. */
    return off_guard_used_bytes(rt) + wanted_bytes + rt->plan.step.slack_bytes / 2 - rt->plan.limit_bytes;
}

int64_t off_guard_room_bytes(offrt *rt) {
    return -off_guard_excess_bytes(rt, 0);
}

int64_t off_guard_shortfall_bytes(const offrt *rt, int32_t tick) {
    const off_shortfall *shortfall = &rt->schedule.shortfall;
    bool applies =
        shortfall->size_bytes && rt->stats.steps <= shortfall->until_step &&
        (tick == OFF_NO_TICK || rt->plan.step.ticks[tick].unmanaged_bytes >= shortfall->least_unmanaged_bytes);
    return applies ? rt->plan.step.slack_bytes / 2 + shortfall->size_bytes : 0;
}

/* A lack varies from step to step with the layout of the device's memory, so the margin is wider than it. */
void off_guard_note_lack(offrt *rt, int64_t lack_bytes) {
    off_shortfall *shortfall = &rt->schedule.shortfall;
    const off_step *step = &rt->plan.step;
    if (!off_guard_shortfall_bytes(rt, OFF_NO_TICK)) {
        /* A new plan's first step finds the memory as a recording or a fallback has left it, which says nothing of
         * later steps. */
        bool is_new = (rt->progress.untimed && rt->stats.steps) || (rt->other && rt->stats.steps == 1);
        bool is_first = is_new && rt->mode == &off_training && !shortfall->size_bytes;
        int64_t patience_steps = is_first ? 0 : off_max(2 * shortfall->patience_steps, FIRST_PATIENCE_STEPS);
        *shortfall = (off_shortfall){0, INT64_MAX, rt->stats.steps + patience_steps, patience_steps};
    }
    int32_t interval = off_planned_interval(rt);
    int64_t unmanaged_bytes = interval == OFF_NO_TICK ? 0 : step->ticks[interval].unmanaged_bytes;
    shortfall->least_unmanaged_bytes = off_min(shortfall->least_unmanaged_bytes, unmanaged_bytes / 2);
    shortfall->size_bytes = off_max(shortfall->size_bytes, lack_bytes + step->slack_bytes / 8) + lack_bytes / 2;
    rt->schedule.behind = true;
    rt->stats.lack_count++;
}

int64_t off_guard_idle_bytes(const offrt *rt) {
    int64_t bytes = 0;
    const offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        bytes += off_is_idle(rt, buffer) ? buffer->size_bytes : 0;
    }
    return bytes;
}

/* The latest fetches are needed last, and so are the oldest activations. */
offrt_status off_guard_relieve(offrt *rt, int64_t lack_bytes, offrt_error *err) {
    int64_t target_bytes = rt->present_bytes - lack_bytes;
    offrt_buffer *buffer, *next;
    off_guard_note_lack(rt, lack_bytes);
    for (buffer = TAILQ_LAST(&rt->present, off_buffer_list); buffer && rt->present_bytes > target_bytes;
         buffer = next) {
        next = TAILQ_PREV(buffer, off_buffer_list, link);
        if (buffer->residency == OFF_FETCHING)
            OFF_TRY(off_settle(rt, buffer, err));
    }
    for (buffer = TAILQ_FIRST(&rt->present); buffer && rt->present_bytes > target_bytes; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        if (buffer->kind != OFFRT_ACTIVATION || !off_is_idle(rt, buffer) ||
            (rt->client.inspect(rt->client.user, buffer->tag) & (OFFRT_PINNED | OFFRT_EXPOSED)))
            continue;
        OFF_TRY(off_release(rt, buffer, err));
        rt->stats.shed_count++;
    }
    return OFFRT_OK;
}

offrt_status off_guard_shed(offrt *rt, int64_t wanted_bytes, offrt_error *err) {
    OFF_TRY(off_evict(rt, rt->mode->missing_bytes(rt, wanted_bytes), 0, err));
    return off_guard_check_peak(rt, err);
}

void off_lend(offrt_buffer *const *buffers, size_t count, bool lent) {
    for (size_t i = 0; i < count; i++)
        buffers[i]->lent = lent;
}

offrt_status off_guard_shed_for(offrt *rt, offrt_buffer *const *kept, size_t kept_count, int64_t wanted_bytes,
                                offrt_error *err) {
    off_lend(kept, kept_count, true);
    offrt_status status = off_guard_shed(rt, wanted_bytes, err);
    off_lend(kept, kept_count, false);
    return status;
}

offrt_status off_guard_check_peak(offrt *rt, offrt_error *err) {
    if (rt->in_force == OFF_NO_PLAN || rt->stats.limited_peak_bytes <= rt->plan.limit_bytes ||
        (rt->stats.warned & OFF_WARN_OVER))
        return OFFRT_OK;
    char message[256];
    snprintf(message, sizeof message,
             "memory peaked at %s, over the limit of %s: the script needs more than it did when it was recorded; "
             "record it again with its largest inputs, or raise the limit",
             off_size(rt->stats.limited_peak_bytes).text, off_size(rt->plan.limit_bytes).text);
    if (!rt->client.strict) {
        off_warn(rt, OFF_WARN_OVER, "%s", message);
        return OFFRT_OK;
    }
    rt->stats.warned |= OFF_WARN_OVER; /* A peak never falls; a script that catches the error must be able to save. */
    return off_fail(err, OFFRT_OVER_LIMIT, "%s", message);
}
