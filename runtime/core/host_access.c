#include "runtime/core/host_access.h"

/* So that one wait covers them all, although the plan may release each just in time. */
static offrt_status finish_stores_for_host(offrt *rt, offrt_error *err) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        bool planned = buffer->slot != OFF_NO_SLOT;
        if (buffer->residency == OFF_STORING && planned && rt->plan.step.buffers[buffer->slot].updated_on_host)
            OFF_TRY(off_settle(rt, buffer, err));
    }
    return OFFRT_OK;
}

/* On the plan the buffer is away already. Waiting for all compute covers every finished transfer, and kernels that the
 * script has launched on the home itself. Copies that nothing waits for yet carry on. */
offrt_status off_host_reach(offrt *rt, offrt_buffer *buffer, int64_t *fence, void **address, offrt_error *err) {
    OFF_TRY(off_release(rt, buffer, err));
    if (buffer->residency != OFF_AWAY)
        return OFFRT_OK;
    *address = buffer->home.region.address;
    if (buffer->finished_as <= *fence)
        return OFFRT_OK;
    OFF_TRY(finish_stores_for_host(rt, err));
    *fence = rt->finished_count;
    return rt->device->ops->synchronize(rt->device, err);
}

bool off_host_is_due(const offrt *rt, const offrt_buffer *gradient) {
    int32_t tick = rt->mode == &off_training ? off_planned_interval(rt) : OFF_NO_TICK;
    return tick > 0 && gradient->slot != OFF_NO_SLOT && rt->plan.step.buffers[gradient->slot].host_early_tick == tick;
}

void *off_current_home(const offrt_buffer *buffer) {
    const off_region *home = &buffer->home.region;
    bool is_current = buffer->residency == OFF_RESIDENT ? buffer->home_current : buffer->residency != OFF_DROPPED;
    return is_current && buffer->home.size_bytes && home->device_address ? home->address : NULL;
}

void off_change_home(offrt *rt, offrt_buffer *buffer, off_home *other) {
    off_home old = buffer->home;
    buffer->home = *other;
    *other = old;
    rt->client.move(rt->client.user, buffer->tag, buffer->home.region.device_address, OFFRT_AT_HOME);
}

const char *off_next_operation(const offrt *rt) {
    const off_tick *next = rt->schedule.following ? &rt->plan.step.ticks[rt->schedule.next] : NULL;
    return next && next->kind == OFFRT_TICK_OPERATION ? next->label : NULL;
}
