#include "runtime/core/early.h"

offrt_buffer *off_next_early(const offrt *rt, int32_t *at) {
    const off_schedule *schedule = &rt->schedule;
    int32_t t = rt->mode == &off_training ? off_planned_interval(rt) : OFF_NO_TICK;
    while (t > 0 && schedule->first_use[t] + *at < schedule->first_use[t + 1]) {
        int32_t slot = schedule->uses[schedule->first_use[t] + (*at)++].slot;
        const off_buffer *planned = &rt->plan.step.buffers[slot];
        if (planned->early_tick == t && planned->kind == OFFRT_PARAMETER && schedule->holders[slot])
            return schedule->holders[slot];
    }
    return NULL;
}

offrt_status off_step_aside(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    OFF_TRY(off_store(rt, buffer, err));
    return buffer->home.size_bytes && buffer->home.region.device_address ? off_release(rt, buffer, err) : OFFRT_OK;
}

void off_pass_place(offrt *rt, offrt_buffer *from, offrt_buffer *to) {
    int32_t slot = from->slot;
    to->used_until = from->used_until;
    to->hides_writes = from->hides_writes;
    off_schedule_bind(rt, from, OFF_NO_SLOT);
    if (slot != OFF_NO_SLOT)
        off_schedule_bind(rt, to, slot);
}
