#include "runtime/core/sleep.h"

#include "base/numbers.h"

#include <stdlib.h>

typedef OFF_ARRAY(offrt_buffer *) buffer_array;

/* The runtime's own lists change as buffers move. */
static offrt_status list_all(const offrt *rt, buffer_array *all, offrt_error *err) {
    const struct off_buffer_list *lists[] = {&rt->present, &rt->absent};
    for (size_t i = 0; i < OFF_COUNT(lists); i++)
        for (offrt_buffer *buffer = TAILQ_FIRST(lists[i]); buffer; buffer = TAILQ_NEXT(buffer, link))
            if (!OFF_PUSH(*all, buffer))
                return off_no_memory(err);
    return OFFRT_OK;
}

/* Adds room, all at once, for the homes that the plan has not reserved. They then take none from the plan's, and can
 * be kept, so that the next sleep skips what has not changed. Past the host limit they last only until the next step.
 */
static offrt_status reserve_homes(offrt *rt, const buffer_array *all, offrt_error *err) {
    off_tier tier = rt->device->kind == OFF_DEVICE_CPU ? OFF_TIER_DISK : OFF_TIER_HOST;
    int64_t wanted_bytes = rt->plan.tier_bytes[tier];
    for (size_t i = 0; i < all->count; i++) {
        const offrt_buffer *buffer = all->items[i];
        if (off_planned_tier(rt, buffer) == OFF_NO_TIER && (buffer->asleep || buffer->keeps_home))
            wanted_bytes += off_round_up(buffer->size_bytes, OFF_HOME_ALIGN);
    }
    if (tier == OFF_TIER_HOST && (wanted_bytes > rt->host_limit_bytes || rt->homes[tier].pinning_refused))
        return OFFRT_OK;
    if (wanted_bytes > rt->homes[tier].size_bytes)
        OFF_TRY(off_homes_grow(&rt->homes[tier], rt->device, tier, wanted_bytes - rt->homes[tier].size_bytes,
                               OFF_HOME_ALIGN, err));
    for (size_t i = 0; i < all->count; i++)
        all->items[i]->keeps_home |= all->items[i]->asleep;
    return OFFRT_OK;
}

/* Not as a batch, which would leave the link idle until the client had been asked about the last buffer. */
static offrt_status store_sleepers(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    for (size_t i = 0; i < count; i++)
        if (buffers[i]->asleep)
            OFF_TRY(off_store(rt, buffers[i], err));
    return OFFRT_OK;
}

offrt_status off_sleep_start(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    for (size_t i = 0; i < count; i++)
        buffers[i]->asleep = true;
    buffer_array all = {0};
    offrt_status status = list_all(rt, &all, err);
    if (status == OFFRT_OK)
        status = reserve_homes(rt, &all, err);
    free(all.items);
    return status == OFFRT_OK ? store_sleepers(rt, buffers, count, err) : status;
}

offrt_status off_sleep_finish(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    OFF_TRY(store_sleepers(rt, buffers, count, err));
    for (size_t i = 0; i < count; i++)
        if (buffers[i]->asleep)
            OFF_TRY(off_release(rt, buffers[i], err));
    return OFFRT_OK;
}

static offrt_status fetch_within(offrt *rt, offrt_buffer *buffer, int64_t *left_bytes, offrt_error *err) {
    if (buffer->residency != OFF_AWAY || buffer->size_bytes > *left_bytes)
        return OFFRT_OK;
    *left_bytes -= buffer->size_bytes;
    return off_fetch(rt, buffer, err);
}

offrt_status off_wake_start(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    int64_t left_bytes = rt->mode->room_bytes(rt);
    for (size_t i = 0; i < count; i++) {
        offrt_buffer *buffer = buffers[i];
        bool wanted = buffer->asleep && !buffer->was_away && (buffer->block || buffer->size_bytes <= left_bytes);
        if (wanted)
            OFF_TRY(fetch_within(rt, buffer, &left_bytes, err));
        buffer->asleep = wanted && !buffer->block; /* It is pinned at its home, so the next call tries again. */
    }
    return OFFRT_OK;
}

offrt_status off_wake_finish(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    for (size_t i = 0; i < count; i++) {
        offrt_buffer *buffer = buffers[i];
        if (buffer->asleep || !buffer->transfer)
            continue;
        offrt_status status = (buffer->residency == OFF_FETCHING ? off_need : off_settle)(rt, buffer, err);
        buffer->asleep = !buffer->block;
        OFF_TRY(status);
    }
    return OFFRT_OK;
}

void off_pause_begin(offrt *rt) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        buffer->was_away = false;
    }
    TAILQ_FOREACH(buffer, &rt->absent, link) {
        buffer->was_away = true;
    }
    rt->stats.step_began_ns -= off_now_ns(); /* The pause's end adds it back. */
}

static offrt_status bring_in_awake(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err) {
    for (size_t i = 0; i < count; i++)
        if (!buffers[i]->asleep)
            OFF_TRY(off_fetch(rt, buffers[i], err));
    return off_wake_finish(rt, buffers, count, err);
}

offrt_status off_pause_serve(offrt *rt, offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    int64_t wanted_bytes = 0;
    for (size_t u = 0; u < use_count; u++)
        wanted_bytes += uses[u]->asleep || uses[u]->block ? 0 : uses[u]->size_bytes;
    if (wanted_bytes)
        OFF_TRY(off_guard_shed_for(rt, uses, use_count, wanted_bytes + rt->schedule.largest_growth_bytes, err));
    return bring_in_awake(rt, uses, use_count, err);
}

/* Weights that the plan does not know, such as a generation engine's, stay as far as it leaves room for them. */
static offrt_status send_back(offrt *rt, const buffer_array *all, offrt_error *err) {
    int64_t spare_bytes = rt->plan.limit_bytes - rt->plan.predicted_peak_bytes;
    for (size_t i = 0; i < all->count; i++) {
        offrt_buffer *buffer = all->items[i];
        if (!buffer->block || buffer->lent || buffer->kind == OFFRT_ACTIVATION)
            continue;
        if (buffer->slot == OFF_NO_SLOT && buffer->size_bytes <= spare_bytes)
            spare_bytes -= buffer->size_bytes;
        else if (buffer->slot == OFF_NO_SLOT || buffer->was_away)
            OFF_TRY(off_release(rt, buffer, err));
    }
    return OFFRT_OK;
}

static offrt_status bring_back(offrt *rt, const buffer_array *all, offrt_error *err) {
    int64_t left_bytes = rt->mode->room_bytes(rt);
    for (size_t i = 0; i < all->count; i++) {
        offrt_buffer *buffer = all->items[i];
        if (buffer->was_away || buffer->slot == OFF_NO_SLOT)
            continue;
        OFF_TRY(fetch_within(rt, buffer, &left_bytes, err));
        rt->schedule.following &= buffer->block != NULL; /* If not, the run rejoins the plan under the guard. */
    }
    return OFFRT_OK;
}

static offrt_status restore(offrt *rt, const buffer_array *all, offrt_buffer *const *needed, size_t needed_count,
                            offrt_error *err) {
    for (size_t i = 0; i < all->count; i++)
        all->items[i]->asleep = false;
    off_lend(needed, needed_count, true);
    offrt_status status = rt->schedule.following ? send_back(rt, all, err) : OFFRT_OK;
    off_lend(needed, needed_count, false);
    OFF_TRY(status);
    OFF_TRY(bring_in_awake(rt, needed, needed_count, err));
    return rt->schedule.following ? bring_back(rt, all, err) : OFFRT_OK;
}

offrt_status off_pause_end(offrt *rt, offrt_buffer *const *needed, size_t needed_count, offrt_error *err) {
    buffer_array all = {0};
    offrt_status status = list_all(rt, &all, err);
    if (status == OFFRT_OK)
        status = restore(rt, &all, needed, needed_count, err);
    free(all.items);
    rt->schedule.following &= status == OFFRT_OK;
    rt->stats.step_began_ns += off_now_ns();
    return status;
}
