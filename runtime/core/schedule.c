/* What running a plan for training and one for inference have in common. */
#include "runtime/core/runtime.h"

#include <math.h>

void off_schedule_bind(offrt *rt, offrt_buffer *buffer, int32_t slot) {
    off_schedule *schedule = &rt->schedule;
    if (buffer->slot != OFF_NO_SLOT)
        schedule->holders[buffer->slot] = NULL;
    buffer->slot = slot;
    if (slot == OFF_NO_SLOT)
        return;
    if (schedule->holders[slot]) {
        schedule->holders[slot]->slot = OFF_NO_SLOT;
        schedule->wary = true; /* The plan counts on that one being gone. */
    }
    schedule->holders[slot] = buffer;
}

void off_compute_away(offrt *rt, int32_t tick) {
    const off_plan *plan = &rt->plan;
    const off_schedule *schedule = &rt->schedule;
    for (int32_t slot = 0; slot < plan->step.buffer_count; slot++)
        schedule->away[slot] = plan->tiers[slot] != OFF_NO_TIER;
    for (int32_t i = 1; i <= plan->step.tick_count; i++) {
        int32_t t = (tick + i) % plan->step.tick_count;
        for (int32_t u = schedule->first_use[t]; u < schedule->first_use[t + 1]; u++)
            schedule->away[schedule->uses[u].slot] = false;
        for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++)
            schedule->away[plan->actions[a].buffer] =
                plan->actions[a].kind == OFF_RELEASE || plan->actions[a].kind == OFF_DROP;
    }
}

static bool should_go(const offrt *rt, int32_t slot) {
    const offrt_buffer *buffer = rt->schedule.holders[slot];
    return buffer && rt->schedule.away[slot] && buffer->residency != OFF_AWAY && buffer->used_until < rt->clock;
}

offrt_status off_send_strays_away(offrt *rt, int32_t tick, offrt_error *err) {
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->present), *next; buffer; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        if (buffer->slot == OFF_NO_SLOT) /* No action will end its transfer, which holds its memory. */
            OFF_TRY(off_settle(rt, buffer, err));
    }
    off_compute_away(rt, tick);
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++)
        if (should_go(rt, slot))
            OFF_TRY(off_store(rt, rt->schedule.holders[slot], err));
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++)
        if (should_go(rt, slot))
            OFF_TRY(off_release(rt, rt->schedule.holders[slot], err));
    return OFFRT_OK;
}

bool off_strays_lack_homes(const offrt *rt) {
    for (int32_t slot = 0; slot < rt->plan.step.buffer_count; slot++)
        if (should_go(rt, slot) && rt->schedule.holders[slot]->block && !rt->schedule.holders[slot]->home.size_bytes)
            return true;
    return false;
}

/* Attention's scores grow with the square of the input. */
double off_input_scale(const offrt *rt, int64_t recorded_bytes) {
    double ratio = recorded_bytes > 0 ? (double)rt->input_bytes / (double)recorded_bytes : 1;
    return ratio > 1 ? fmin(ratio * ratio, OFF_MAX_SCALE) : 1;
}

unsigned off_schedule_wants(const offrt *rt) {
    const off_schedule *schedule = &rt->schedule;
    if (schedule->following)
        return (schedule->wants[schedule->next] & ~(schedule->scale > 1 ? OFF_WANTS_RESULT : 0)) |
               (off_guard_is_on(rt, schedule->next) ? OFF_WANTS_EVERY_TICK : 0);
    return OFF_WANTS_EVERY_TICK | (schedule->has_operations ? OFF_WANTS_OPERATIONS : 0);
}
