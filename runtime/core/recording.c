/* Follows a recording, which has no plan. A buffer that is done with leaves the device or, as far as there is room,
 * lingers: the recorder then takes it to be away. */
#include "runtime/core/runtime.h"

/* What the recorder can learn of a buffer only from its leaving. */
static bool must_leave(const offrt_buffer *buffer, unsigned flags) {
    return buffer->hides_writes || (buffer->kind == OFFRT_ACTIVATION && (flags & OFFRT_EXPOSED));
}

static offrt_status let_linger(offrt *rt, offrt_error *err) {
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->present), *next; buffer; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        if (buffer->lingers || !off_is_idle(rt, buffer))
            continue;
        unsigned flags = rt->client.inspect(rt->client.user, buffer->tag);
        buffer->lingers = !(flags & OFFRT_PINNED) && !must_leave(buffer, flags);
        if (!(flags & OFFRT_PINNED) && !buffer->lingers) {
            OFF_TRY(off_store(rt, buffer, err));
            OFF_TRY(off_release(rt, buffer, err));
        }
    }
    return OFFRT_OK;
}

/* As after a fetch, only the writes from here on show. */
void off_end_lingering(offrt *rt, offrt_buffer *buffer) {
    buffer->lingers = false;
    if (buffer->residency != OFF_RESIDENT)
        return;
    unsigned flags = rt->client.inspect(rt->client.user, buffer->tag);
    buffer->home_current &= !(flags & OFFRT_WRITTEN);
    if ((flags & OFFRT_WRITTEN) && !(flags & OFFRT_PINNED)) {
        rt->client.hold(rt->client.user, buffer->tag);
        rt->client.drop(rt->client.user, buffer->tag);
    }
}

static offrt_status tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                         size_t use_count, offrt_error *err) {
    (void)kind, (void)label;
    if (rt->linger_bytes > 0)
        OFF_TRY(let_linger(rt, err));
    return off_guard_shed(rt, off_absent_bytes(uses, use_count), err);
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
