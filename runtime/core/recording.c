/* Follows a recording, which has no plan. A buffer that is done with leaves the device or, as far as there is room,
 * lingers: the recorder then takes it to be away. */
#include "runtime/core/runtime.h"

/* What the recorder can learn of a buffer only from its leaving. */
static bool must_leave(const offrt_buffer *buffer, unsigned flags) {
    return buffer->hides_writes || (buffer->kind == OFFRT_ACTIVATION && (flags & OFFRT_EXPOSED));
}

/* A GPU copies beside its compute at no cost, so there a store starts at once if the buffer is likely to leave. */
static offrt_status let_linger(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    unsigned flags = rt->client.inspect(rt->client.user, buffer->tag);
    if (flags & OFFRT_PINNED)
        return OFFRT_OK;
    bool is_stale = !buffer->home_current || (flags & OFFRT_WRITTEN), has_room = rt->linger_bytes > 0;
    bool goes_early = !has_room || buffer->kind == OFFRT_ACTIVATION || buffer->kind == OFFRT_STATE;
    buffer->lingers = !must_leave(buffer, flags) && (has_room || is_stale);
    bool is_checked = rt->witness.thorough && (buffer->kind == OFFRT_PARAMETER || buffer->kind == OFFRT_STATE);
    if (!buffer->lingers || is_checked || (rt->trail_bytes && is_stale && goes_early))
        OFF_TRY(off_store(rt, buffer, err));
    if (!rt->trail_bytes)
        OFF_TRY(off_settle(rt, buffer, err));
    return buffer->lingers ? OFFRT_OK : off_release(rt, buffer, err);
}

/* The oldest go first. */
static offrt_status shorten_trail(offrt *rt, offrt_error *err) {
    int64_t left_bytes = rt->trail_bytes;
    for (offrt_buffer *buffer = TAILQ_LAST(&rt->present, off_buffer_list), *next; buffer; buffer = next) {
        next = TAILQ_PREV(buffer, off_buffer_list, link);
        if (!buffer->lingers || !off_is_idle(rt, buffer) || (left_bytes -= buffer->size_bytes) >= 0)
            continue;
        OFF_TRY(off_store(rt, buffer, err));
        OFF_TRY(off_release(rt, buffer, err));
    }
    return OFFRT_OK;
}

/* As after a fetch, only the writes from here on show. */
offrt_status off_end_lingering(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    buffer->lingers = false;
    OFF_TRY(off_settle(rt, buffer, err));
    unsigned flags = rt->client.inspect(rt->client.user, buffer->tag);
    buffer->home_current &= !(flags & OFFRT_WRITTEN);
    if ((flags & OFFRT_WRITTEN) && !(flags & OFFRT_PINNED)) {
        rt->client.hold(rt->client.user, buffer->tag);
        rt->client.drop(rt->client.user, buffer->tag);
    }
    return OFFRT_OK;
}

static offrt_status tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                         size_t use_count, offrt_error *err) {
    (void)kind, (void)label;
    bool may_linger = rt->linger_bytes || rt->trail_bytes;
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->present), *next; may_linger && buffer; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        if (!buffer->lingers && off_is_idle(rt, buffer))
            OFF_TRY(let_linger(rt, buffer, err));
    }
    return may_linger && !rt->linger_bytes ? shorten_trail(rt, err)
                                           : off_guard_shed(rt, off_absent_bytes(uses, use_count), err);
}

static int64_t missing_bytes(offrt *rt, int64_t wanted_bytes) {
    return rt->linger_bytes > 0 ? off_guard_used_bytes(rt) + wanted_bytes - rt->linger_bytes : INT64_MAX;
}

static int64_t room_bytes(offrt *rt) {
    (void)rt;
    return INT64_MAX;
}

const off_mode off_recording = {
    .tick = tick, .missing_bytes = missing_bytes, .room_bytes = room_bytes, .rank = off_rank_by_kind};
