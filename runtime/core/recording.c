/* Follows a recording. With no plan and no limit, nothing stays on the device between its uses. */
#include "runtime/core/runtime.h"

static offrt_status tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                         size_t use_count, offrt_error *err) {
    (void)kind, (void)label, (void)uses, (void)use_count;
    return off_guard_shed(rt, 0, err);
}

static int64_t everything(offrt *rt, int64_t wanted_bytes) {
    (void)rt, (void)wanted_bytes;
    return INT64_MAX;
}

static int64_t room_bytes(offrt *rt) {
    (void)rt;
    return INT64_MAX;
}

const off_mode off_recording = {
    .tick = tick, .missing_bytes = everything, .room_bytes = room_bytes, .rank = off_rank_by_kind};
