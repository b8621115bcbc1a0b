/* One buffer's moves between its device block and its home.
 *
 * The script keeps running while a copy is in flight, and may write to the source. So the buffer is repointed only
 * after the copy has ended and the client has confirmed that nothing was written since it began. */
#include "runtime/core/runtime.h"

#include "base/numbers.h"
#include "base/size.h"
#include "runtime/core/timeline.h"
#include "runtime/devices/origin.h"

/* Off the plan a tier grows by at least this much at a time. */
#define GROWTH_BYTES (64 * OFF_MIB)

static unsigned inspect(offrt *rt, offrt_buffer *buffer) {
    return rt->client.inspect(rt->client.user, buffer->tag);
}

/* What kernels may touch at any time needs a home that the device can reach. */
static bool needs_mapping(const offrt *rt, const offrt_buffer *buffer, unsigned flags) {
    if (buffer->kind != OFFRT_PARAMETER && buffer->kind != OFFRT_GRADIENT)
        return flags & OFFRT_EXPOSED;
    const off_buffer *planned = buffer->slot == OFF_NO_SLOT ? NULL : &rt->plan.step.buffers[buffer->slot];
    return (flags & OFFRT_EXPOSED) || !rt->client.catches_accesses ||
           (planned && (planned->early_tick || planned->updated_on_host));
}

/* The guard, or an earlier plan, may have given the room that is reserved for a buffer to others. Those that are on the
 * device give it back: at no cost if their homes are stale, and otherwise only if the tier cannot grow. */
static void drop_spare_homes(offrt *rt, off_tier tier, bool current_too) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        bool spare = buffer->residency == OFF_RESIDENT && buffer->home.region.tier == tier && !buffer->keeps_home &&
                     !buffer->home.region.origin && off_planned_tier(rt, buffer) != (int)tier;
        if (spare && (!buffer->home_current || (current_too && buffer->slot != OFF_NO_SLOT)))
            off_drop_home(rt, buffer);
    }
}

static offrt_status find_home_in(offrt *rt, offrt_buffer *buffer, off_tier tier, bool mapped, offrt_error *err) {
    off_homes *homes = &rt->homes[tier];
    unsigned needs = (buffer->kind == OFFRT_ACTIVATION ? OFF_HOME_PASSING : 0) | (mapped ? OFF_HOME_MAPPED : 0);
    if (off_homes_take(homes, buffer->size_bytes, needs, &buffer->home))
        return OFFRT_OK;
    int64_t least_bytes = off_round_up(buffer->size_bytes, OFF_HOME_ALIGN);
    int64_t room_bytes = tier == OFF_TIER_HOST ? rt->host_limit_bytes - homes->size_bytes : OFF_MAX_BYTES;
    bool is_full = room_bytes < least_bytes || (mapped && homes->pinning_refused);
    if (off_planned_tier(rt, buffer) == (int)tier)
        drop_spare_homes(rt, tier, is_full);
    if (off_homes_take(homes, buffer->size_bytes, needs, &buffer->home) || is_full)
        return OFFRT_OK;
    int64_t piece_bytes = off_max(GROWTH_BYTES / least_bytes, 1) * least_bytes;
    OFF_TRY(off_homes_grow(homes, rt->device, tier, piece_bytes <= room_bytes ? piece_bytes : least_bytes, least_bytes,
                           err));
    bool taken = off_homes_take(homes, buffer->size_bytes, needs, &buffer->home);
    return taken || (mapped && homes->pinning_refused) ? OFFRT_OK : off_no_memory(err);
}

static bool may_use_origin(const offrt_buffer *buffer, unsigned flags) {
    return buffer->origin && !(flags & OFF_ADDRESSED) && !off_origin_is_spent(buffer->origin);
}

/* The file that it came from, if it may and that can be mapped, and otherwise the spill file. */
static offrt_status find_home_on_disk(offrt *rt, offrt_buffer *buffer, unsigned flags, offrt_error *err) {
    off_region region;
    if (!may_use_origin(buffer, flags) || rt->device->ops->open_origin(rt->device, buffer->origin, &region, NULL))
        return find_home_in(rt, buffer, OFF_TIER_DISK, false, err);
    buffer->home = (off_home){.region = region, .size_bytes = buffer->size_bytes};
    rt->origin_bytes += buffer->size_bytes;
    return OFFRT_OK;
}

/* While a model is loaded, its weights have no names. Those from files then leave the pinned room to the rest. */
static bool belongs_on_disk(const offrt *rt, const offrt_buffer *buffer) {
    return buffer->slot == OFF_NO_SLOT ? buffer->origin && rt->schedule.has_homes_in_files
                                       : off_planned_tier(rt, buffer) == OFF_TIER_DISK;
}

/* Leaves the buffer without a home if no tier can take it. */
static offrt_status find_home(offrt *rt, offrt_buffer *buffer, unsigned flags, offrt_error *err) {
    if (rt->device->kind == OFF_DEVICE_CPU)
        return find_home_on_disk(rt, buffer, flags, err);
    bool mapped = needs_mapping(rt, buffer, flags);
    if (mapped || !belongs_on_disk(rt, buffer))
        OFF_TRY(find_home_in(rt, buffer, OFF_TIER_HOST, mapped, err));
    if (rt->homes[OFF_TIER_HOST].pinning_refused)
        off_warn(rt, OFF_WARN_PAGEABLE,
                 "the system refused to pin host memory, so copies are slower, and some tensors may have to stay on "
                 "the GPU; lower the host limit or raise the limit on locked memory");
    rt->host_was_short |= !buffer->home.size_bytes && off_planned_tier(rt, buffer) == OFF_TIER_HOST;
    if (buffer->home.size_bytes || mapped)
        return OFFRT_OK;
    return find_home_on_disk(rt, buffer, flags, err);
}

offrt_status off_find_second_home(offrt *rt, const offrt_buffer *buffer, off_home *out, offrt_error *err) {
    offrt_buffer like = {.kind = buffer->kind, .size_bytes = buffer->size_bytes, .slot = buffer->slot};
    OFF_TRY(find_home_in(rt, &like, OFF_TIER_HOST, true, err));
    *out = like.home;
    return OFFRT_OK;
}

void off_drop_home(offrt *rt, offrt_buffer *buffer) {
    if (buffer->home.region.origin) {
        rt->origin_bytes -= buffer->size_bytes;
        buffer->home = (off_home){0};
    } else if (buffer->home.size_bytes) {
        off_homes_give(&rt->homes[buffer->home.region.tier], &buffer->home);
    }
    buffer->home_current = false;
}

void off_drop_origin(offrt *rt, offrt_buffer *buffer) {
    if (buffer->home.region.origin)
        off_drop_home(rt, buffer);
    off_origin_free(buffer->origin);
    buffer->origin = NULL;
}

void off_set_block(offrt *rt, offrt_buffer *buffer, void *block) {
    struct off_buffer_list *from = block ? &rt->absent : &rt->present, *to = block ? &rt->present : &rt->absent;
    TAILQ_REMOVE(from, buffer, link);
    TAILQ_INSERT_TAIL(to, buffer, link);
    rt->present_bytes += block ? buffer->size_bytes : -buffer->size_bytes;
    buffer->block = block;
    buffer->lingers = false;
}

int64_t off_absent_bytes(offrt_buffer *const *buffers, size_t count) {
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += buffers[i]->block ? 0 : buffers[i]->size_bytes;
    return bytes;
}

static offrt_status start_copy(offrt *rt, offrt_buffer *buffer, off_direction direction, offrt_error *err) {
    off_copy copy = {
        .direction = direction, .block = buffer->block, .home = buffer->home.region, .size_bytes = buffer->size_bytes};
    copy.span_ns = off_timeline_copy(rt, buffer, direction);
    OFF_TRY(rt->device->ops->start(rt->device, &copy, &buffer->transfer, err));
    rt->stats.moved_bytes[buffer->kind][direction] += buffer->size_bytes;
    return OFFRT_OK;
}

static offrt_status finish_copy(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (!buffer->transfer)
        return OFFRT_OK;
    int64_t *span_ns = off_timeline_begin(rt, buffer, OFF_WAIT);
    offrt_status status = rt->device->ops->finish(rt->device, buffer->transfer, err);
    buffer->transfer = NULL;
    buffer->finished_as = ++rt->finished_count;
    off_timeline_end(rt, span_ns);
    return status;
}

offrt_status off_settle(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency != OFF_STORING && buffer->residency != OFF_FETCHING)
        return OFFRT_OK;
    offrt_status status = finish_copy(rt, buffer, err);
    if (buffer->residency == OFF_STORING) {
        buffer->home_current = status == OFFRT_OK;
        if (buffer->home.region.origin && (status == OFFRT_MISMATCH || status == OFFRT_IO)) {
            off_drop_origin(rt, buffer); /* The guess was wrong, or has become so. */
            status = OFFRT_OK;
        }
        /* A script that reallocates a storage takes the block from under the copy, which was spoilt in any case. */
        if (status == OFFRT_IO && (inspect(rt, buffer) & OFFRT_PINNED))
            status = OFFRT_OK;
        buffer->residency = OFF_RESIDENT;
    } else {
        off_set_block(rt, buffer, NULL);
        buffer->residency = OFF_AWAY;
    }
    rt->client.drop(rt->client.user, buffer->tag);
    return status;
}

/* A home in another tier than the plan's, as an earlier plan leaves it, is given up when it has to be written anyway. A
 * frozen weight's never has, and it got that home before the plan knew its name. So it leaves the disk when the host
 * tier has room, and the host tier when that has lacked some. */
static bool home_suits(const offrt *rt, const offrt_buffer *buffer, unsigned flags) {
    if (buffer->home.region.origin && !may_use_origin(buffer, flags))
        return false;
    if (needs_mapping(rt, buffer, flags))
        return buffer->home.region.device_address;
    int tier = off_planned_tier(rt, buffer);
    if (tier == OFF_NO_TIER || tier == (int)buffer->home.region.tier)
        return true;
    if (!buffer->home_current || buffer->kind != OFFRT_PARAMETER)
        return buffer->home_current;
    return tier == OFF_TIER_HOST ? !off_homes_have_room(&rt->homes[tier], buffer->size_bytes) : !rt->host_was_short;
}

/* The script may have loaded it anew. */
static void renew_origin(offrt *rt, offrt_buffer *buffer) {
    off_origin *origin = off_origin_claim(buffer->block, buffer->size_bytes);
    if (!origin)
        return;
    off_drop_origin(rt, buffer);
    off_drop_home(rt, buffer);
    buffer->origin = origin;
}

/* Starts a store of a resident buffer, unless it is pinned or its home is current. */
static offrt_status start_store(offrt *rt, offrt_buffer *buffer, unsigned flags, offrt_error *err) {
    if (flags & OFFRT_WRITTEN)
        buffer->home_current = false;
    if (buffer->kind == OFFRT_PARAMETER && !buffer->home_current)
        renew_origin(rt, buffer);
    if (!home_suits(rt, buffer, flags))
        off_drop_home(rt, buffer);
    if (buffer->home_current || (flags & OFFRT_PINNED))
        return OFFRT_OK;
    if (!buffer->home.size_bytes)
        OFF_TRY(find_home(rt, buffer, flags, err));
    if (!buffer->home.size_bytes)
        return OFFRT_OK;
    rt->client.hold(rt->client.user, buffer->tag);
    offrt_status status = start_copy(rt, buffer, OFF_OUT, err);
    if (status == OFFRT_OK)
        buffer->residency = OFF_STORING;
    else
        rt->client.drop(rt->client.user, buffer->tag);
    return status;
}

offrt_status off_store(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency != OFF_RESIDENT && buffer->residency != OFF_STORING)
        return OFFRT_OK;
    unsigned flags = inspect(rt, buffer);
    if (buffer->residency == OFF_STORING) {
        if (!(flags & OFFRT_WRITTEN))
            return OFFRT_OK;
        OFF_TRY(off_settle(rt, buffer, err));
    } else if (rt->witness.learn && buffer->home_current && !(flags & (OFFRT_WRITTEN | OFFRT_PINNED))) {
        OFF_TRY(off_compare_with_home(rt, buffer, err));
    }
    return start_store(rt, buffer, flags, err);
}

static offrt_status leave(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    const off_region *home = &buffer->home.region;
    OFF_TRY(rt->device->ops->join(rt->device, err));
    if (home->device_address)
        rt->client.move(rt->client.user, buffer->tag, home->device_address, OFFRT_AT_HOME);
    else
        rt->client.move(rt->client.user, buffer->tag, home->address, OFFRT_HOST_ONLY);
    off_set_block(rt, buffer, NULL);
    buffer->residency = OFF_AWAY;
    return OFFRT_OK;
}

offrt_status off_release(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    /* The second round follows a store that nobody had started. If even that one was written over, another thread is
     * at work on the buffer, and it stays. A comparison with its origin may take one more. */
    for (int round = 0, rounds = 2; round < rounds; round++) {
        rounds += buffer->residency == OFF_STORING && buffer->home.region.origin && rounds == 2;
        OFF_TRY(off_settle(rt, buffer, err));
        if (!buffer->block)
            return OFFRT_OK;
        unsigned flags = inspect(rt, buffer);
        if (flags & OFFRT_PINNED)
            break;
        OFF_TRY(start_store(rt, buffer, flags, err));
        if (buffer->home_current)
            return leave(rt, buffer, err);
        rt->stats.unplanned_store_count += buffer->residency == OFF_STORING;
    }
    return OFFRT_OK;
}

static offrt_status fetch(offrt *rt, offrt_buffer *buffer, bool optional, offrt_error *err) {
    if (buffer->residency != OFF_AWAY || (inspect(rt, buffer) & OFFRT_PINNED))
        return OFFRT_OK;
    rt->client.hold(rt->client.user, buffer->tag);
    void *block = (optional ? rt->witness.allocate_if_room : rt->client.allocate)(rt->client.user, buffer->tag);
    if (!block) {
        rt->client.drop(rt->client.user, buffer->tag);
        if (optional) {
            off_guard_note_lack(rt, buffer->size_bytes);
            return OFFRT_OK;
        }
        return off_fail(err, OFFRT_NO_MEMORY,
                        "the device has no room to bring back %s of %s data; make a plan with a lower limit",
                        off_size(buffer->size_bytes).text, off_buffer_kind_names[buffer->kind]);
    }
    off_set_block(rt, buffer, block);
    buffer->residency = OFF_FETCHING;
    offrt_status status = start_copy(rt, buffer, OFF_IN, err);
    if (status != OFFRT_OK)
        off_settle(rt, buffer, NULL);
    return status;
}

offrt_status off_fetch(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    return fetch(rt, buffer, false, err);
}

offrt_status off_prefetch(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    return fetch(rt, buffer, rt->witness.allocate_if_room, err);
}

/* Ends a fetch, and repoints the buffer if the copy is still good. */
static offrt_status arrive(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    offrt_status status = finish_copy(rt, buffer, err);
    if (status == OFFRT_OK && !(inspect(rt, buffer) & (OFFRT_WRITTEN | OFFRT_PINNED))) {
        rt->client.move(rt->client.user, buffer->tag, buffer->block, OFFRT_ON_DEVICE);
        rt->client.drop(rt->client.user, buffer->tag);
        buffer->residency = OFF_RESIDENT;
        buffer->home_current = true;
        if (!rt->schedule.following)
            off_doubt_home(rt, buffer);
    } else {
        off_settle(rt, buffer, NULL);
    }
    return status;
}

offrt_status off_need(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency == OFF_DROPPED)
        return off_recompute(rt, buffer, err);
    if (buffer->residency == OFF_FETCHING)
        OFF_TRY(arrive(rt, buffer, err));
    if (buffer->residency == OFF_AWAY) {
        OFF_TRY(off_fetch(rt, buffer, err));
        if (buffer->residency == OFF_AWAY)
            return OFFRT_OK;
        rt->stats.unplanned_fetch_count++;
        return arrive(rt, buffer, err);
    }
    if (buffer->lingers)
        OFF_TRY(off_end_lingering(rt, buffer, err));
    TAILQ_REMOVE(&rt->present, buffer, link);
    TAILQ_INSERT_TAIL(&rt->present, buffer, link);
    return OFFRT_OK;
}
