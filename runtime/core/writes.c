/* Writes that the client may not have seen. Its report is one witness; the plan and the home itself are two more. */
#include "runtime/core/runtime.h"

#include "base/numbers.h"

/* The most that a comparison brings to the device at once. On a GPU each piece costs a wait. */
static const int64_t piece_bytes[OFF_DEVICE_KINDS] = {[OFF_DEVICE_CPU] = 2 * OFF_MIB, [OFF_DEVICE_CUDA] = 32 * OFF_MIB};

offrt_status off_expect_write(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency == OFF_STORING)
        OFF_TRY(off_settle(rt, buffer, err));
    if (buffer->residency != OFF_RESIDENT)
        return OFFRT_OK;
    buffer->home_current = false;
    off_drop_origin(rt, buffer);
    if (rt->witness.will_write && buffer->kind != OFFRT_ACTIVATION)
        rt->witness.will_write(rt->client.user, buffer->tag);
    return OFFRT_OK;
}

void off_doubt_home(offrt *rt, offrt_buffer *buffer) {
    if (buffer->slot != OFF_NO_SLOT ? rt->schedule.restless[buffer->slot] || buffer->hides_writes
                                    : buffer->hides_writes && !rt->witness.learn)
        buffer->home_current = false;
}

static offrt_status read_home(offrt *rt, const offrt_buffer *buffer, int64_t offset, off_copy copy, offrt_error *err) {
    copy.home = buffer->home.region;
    copy.home.address += offset;
    copy.home.device_address += copy.home.device_address ? offset : 0;
    copy.home.file_offset += offset;
    off_transfer *transfer;
    OFF_TRY(rt->device->ops->start(rt->device, &copy, &transfer, err));
    return rt->device->ops->finish(rt->device, transfer, err);
}

offrt_status off_compare_with_home(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    const off_witness *witness = &rt->witness;
    int64_t most_bytes = off_min(buffer->size_bytes, piece_bytes[rt->device->kind]);
    void *scratch = witness->scratch(rt->client.user, buffer->tag, most_bytes);
    offrt_status status = OFFRT_OK;
    bool same = scratch; /* Without room to look, it is stored. */
    for (int64_t offset = 0; same && offset < buffer->size_bytes; offset += most_bytes) {
        int64_t size_bytes = off_min(most_bytes, buffer->size_bytes - offset);
        status = read_home(rt, buffer, offset,
                           (off_copy){.direction = OFF_IN, .block = scratch, .size_bytes = size_bytes}, err);
        same = status == OFFRT_OK && witness->matches(rt->client.user, buffer->tag, offset, size_bytes);
    }
    rt->client.drop(rt->client.user, buffer->tag);
    buffer->home_current = same;
    if (!same && scratch && status == OFFRT_OK) {
        buffer->hides_writes = true;
        witness->will_write(rt->client.user, buffer->tag);
        witness->learn(witness->learner, buffer);
    }
    return status;
}
