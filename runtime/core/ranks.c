#include "runtime/core/ranks.h"

#include "base/numbers.h"

void off_follow_busiest_rank(offrt *rt) {
    rt->follows_busiest_rank = true;
}

static int32_t tick_after(const offrt *rt, int32_t t) {
    bool repeats = t + 1 == rt->plan.repeat_end && rt->schedule.iteration + 1 < rt->plan.repeat_count;
    return repeats ? rt->plan.repeat_first : (t + 1) % rt->plan.step.tick_count;
}

/* How many ticks of the plan this rank has done without, if the one that it reports follows them. Otherwise 0. */
static int32_t count_left_out(const offrt *rt, offrt_tick_kind kind, const char *label) {
    int32_t count = 0, last_heard = 0;
    for (int32_t t = rt->schedule.next; count < rt->plan.step.tick_count; t = tick_after(rt, t)) {
        const off_tick *tick = &rt->plan.step.ticks[t];
        if (off_tick_is(tick, kind, label))
            return last_heard;
        if (!rt->schedule.silent[t] && !off_tick_is_optional(tick->kind))
            break;
        count++;
        last_heard = rt->schedule.silent[t] ? last_heard : count;
    }
    return 0;
}

offrt_status off_catch_up(offrt *rt, offrt_tick_kind kind, const char *label, offrt_error *err) {
    /* Another tick would come between a new activation and the save that identifies it. */
    if (!rt->schedule.following || rt->fresh)
        return OFFRT_OK;
    int64_t input_bytes = rt->input_bytes;
    rt->input_bytes = 0;
    for (int32_t count = count_left_out(rt, kind, label); count > 0; count--) {
        const off_tick *tick = &rt->plan.step.ticks[rt->schedule.next];
        OFF_TRY(offrt_tick(rt, tick->kind, tick->label, NULL, 0, err));
    }
    rt->input_bytes = input_bytes;
    return OFFRT_OK;
}

offrt_status off_bring_in(offrt *rt, offrt_buffer *const *buffers, size_t count, int64_t room_bytes, offrt_error *err) {
    offrt_status status = off_guard_shed_for(rt, buffers, count, room_bytes + off_absent_bytes(buffers, count), err);
    for (size_t i = 0; status == OFFRT_OK && i < count; i++)
        status = off_need(rt, buffers[i], err);
    rt->schedule.wary = rt->schedule.disturbed = true;
    return status;
}

void off_share_host(offrt *rt, int local_ranks) {
    rt->host_limit_bytes /= off_max(local_ranks, 1);
}
