#include "runtime/devices/cuda_lanes.h"

#include <stdlib.h>

offrt_status off_lanes_init(off_lanes *lanes, offrt_error *err) {
    for (off_lane *lane = lanes->host; lane < lanes->host + OFF_DIRECTIONS; lane++)
        for (size_t i = 0; i < OFF_COUNT(lane->streams); i++)
            OFF_TRY(off_cuda_ensure_stream(lanes->cuda, &lane->streams[i], err));
    return OFFRT_OK;
}

void off_lanes_free(off_lanes *lanes) {
    for (off_group *next; lanes->spares; lanes->spares = next) {
        next = lanes->spares->next_spare;
        off_cuda_destroy_event(lanes->cuda, lanes->spares->staged.ready);
        free(lanes->spares);
    }
    for (off_lane *lane = lanes->host; lane < lanes->host + OFF_DIRECTIONS; lane++) {
        for (size_t i = 0; i < OFF_COUNT(lane->streams); i++)
            off_cuda_destroy_stream(lanes->cuda, lane->streams[i]);
        off_hold_mark(lanes->marks, &lane->end, NULL);
        off_hold_mark(lanes->marks, &lane->opened, NULL);
        free(lane->timed.items);
    }
}

static off_group *new_group(off_lanes *lanes) {
    off_group *group = lanes->spares ? lanes->spares : calloc(1, sizeof *group);
    if (group) {
        lanes->spares = group->next_spare;
        *group = (off_group){.staged = group->staged};
    }
    return group;
}

void off_lanes_leave(off_lanes *lanes, off_group *group) {
    if (--group->users > 0)
        return;
    off_hold_mark(lanes->marks, &group->copied, NULL);
    group->next_spare = lanes->spares;
    lanes->spares = group;
}

/* After a failure, what is queued runs all the same. It must be over before anyone frees its blocks. */
static offrt_status drain_if_failed(const off_lanes *lanes, off_lane *lane, offrt_status status) {
    if (status == OFFRT_OK)
        return OFFRT_OK;
    OFF_CUDA(lanes->cuda, NULL, cuStreamSynchronize, lane->streams[0]);
    lane->awaited_count = lane->group_count;
    lane->open = NULL;
    return status;
}

static offrt_status mark_end(const off_lanes *lanes, off_lane *lane, offrt_error *err) {
    return lane->end ? OFFRT_OK : off_order_mark_after(lanes->marks, &lane->end, lane->streams[0], err);
}

/* A group runs from when both the lane and its blocks are ready. Its copies share that time by their sizes. */
static void stamp_copies(const off_lanes *lanes, const off_lane *lane) {
    off_stamp stamp = {.point = {{lanes->ready, lane->opened}}, .toward = lane->end};
    for (size_t i = 0; i < 2 * lane->timed.count; i++) {
        const off_timed_copy *copy = &lane->timed.items[i / 2];
        stamp.when_ns = &copy->span_ns[i % 2];
        stamp.share = (double)(i % 2 ? copy->end_byte : copy->first_byte) / (double)off_max(lane->open->size_bytes, 1);
        off_stamps_add(lanes->stamps, stamp);
    }
}

static offrt_status close_group(const off_lanes *lanes, off_lane *lane, offrt_error *err) {
    if (!lane->open)
        return OFFRT_OK;
    OFF_TRY(drain_if_failed(lanes, lane, mark_end(lanes, lane, err)));
    off_hold_mark(lanes->marks, &lane->open->copied, lane->end);
    stamp_copies(lanes, lane);
    lane->open = NULL;
    return OFFRT_OK;
}

offrt_status off_lanes_close(off_lanes *lanes, offrt_error *err) {
    lanes->open_on_disk = NULL;
    lanes->host[OFF_OUT].follows_compute = lanes->host[OFF_IN].follows_compute = false;
    offrt_status out = close_group(lanes, &lanes->host[OFF_OUT], err);
    offrt_status in = close_group(lanes, &lanes->host[OFF_IN], out == OFFRT_OK ? err : NULL);
    off_hold_mark(lanes->marks, &lanes->ready, NULL);
    return out == OFFRT_OK ? in : out;
}

static offrt_status change_turns(const off_lanes *lanes, off_lane *lane, offrt_error *err) {
    CUstream next = lane->streams[1];
    OFF_TRY(mark_end(lanes, lane, err));
    OFF_TRY(OFF_CUDA(lanes->cuda, err, cuStreamWaitEvent, next, lane->end->event, 0));
    lane->streams[1] = lane->streams[0];
    lane->streams[0] = next;
    lane->turn_bytes = 0;
    return OFFRT_OK;
}

static offrt_status follow_compute(off_lanes *lanes, off_lane *lane, offrt_error *err) {
    if (!lanes->ready) {
        OFF_TRY(off_order_here_after_current(lanes->streams, err));
        off_hold_mark(lanes->marks, &lanes->ready, lanes->streams->here.marks[0]);
    }
    OFF_TRY(OFF_CUDA(lanes->cuda, err, cuStreamWaitEvent, lane->streams[0], lanes->ready->event, 0));
    OFF_TRY(off_order_stream_after_others(lanes->streams, lane->streams[0], err));
    lane->follows_compute = true;
    return OFFRT_OK;
}

/* A copy of nothing is one slice too, so that it is ordered like any other. */
static offrt_status queue_slices(off_lanes *lanes, off_lane *lane, const off_copy *copy, offrt_error *err) {
    for (int64_t done = 0; done == 0 || done < copy->size_bytes; done += OFF_TURN_BYTES) {
        int64_t slice_bytes = off_min(copy->size_bytes - done, OFF_TURN_BYTES);
        if (lane->turn_bytes + slice_bytes > OFF_TURN_BYTES)
            OFF_TRY(change_turns(lanes, lane, err));
        lane->turn_bytes += slice_bytes;
        off_hold_mark(lanes->marks, &lane->end, NULL);
        if (!lane->follows_compute)
            OFF_TRY(follow_compute(lanes, lane, err));
        OFF_TRY(off_cuda_copy(lanes->cuda, copy->direction, (char *)copy->block + done, copy->home.address + done,
                              slice_bytes, lane->streams[0], err));
    }
    return OFFRT_OK;
}

static bool open_group(off_lanes *lanes, off_lane *lane) {
    if (!(lane->open = new_group(lanes)))
        return false;
    lane->open->lane = lane;
    lane->open->number = lane->group_count++;
    lane->timed.count = 0;
    off_hold_mark(lanes->marks, &lane->opened, lane->end);
    return true;
}

offrt_status off_lanes_start_on_host(off_lanes *lanes, const off_copy *copy, off_group **out, offrt_error *err) {
    off_lane *lane = &lanes->host[copy->direction];
    if (lane->open && lane->open->size_bytes + copy->size_bytes > OFF_GROUP_BYTES)
        OFF_TRY(close_group(lanes, lane, err));
    if (!lane->open && !open_group(lanes, lane))
        return off_no_memory(err);
    off_group *group = lane->open;
    group->users++;
    group->size_bytes += copy->size_bytes;
    if (copy->span_ns) /* Without the memory, its times are lost. */
        (void)OFF_PUSH(lane->timed,
                       (off_timed_copy){copy->span_ns, group->size_bytes - copy->size_bytes, group->size_bytes});
    offrt_status status = drain_if_failed(lanes, lane, queue_slices(lanes, lane, copy, err));
    if (status == OFFRT_OK)
        *out = group;
    else
        off_lanes_leave(lanes, group);
    return status;
}

static offrt_status record_ready(off_lanes *lanes, off_group *group, offrt_error *err) {
    OFF_TRY(off_cuda_ensure_event(lanes->cuda, &group->staged.ready, OFF_WORKER_EVENT_FLAGS, err));
    group->staged.staging = lanes->staging;
    return off_order_event_after_compute(lanes->streams, group->staged.ready, err);
}

offrt_status off_lanes_start_on_disk(off_lanes *lanes, off_group **out, offrt_error *err) {
    off_group *group = lanes->open_on_disk ? lanes->open_on_disk : new_group(lanes);
    if (!group)
        return off_no_memory(err);
    group->users++;
    offrt_status status = lanes->open_on_disk ? OFFRT_OK : record_ready(lanes, group, err);
    if (status != OFFRT_OK) {
        off_lanes_leave(lanes, group);
        return status;
    }
    *out = lanes->open_on_disk = group;
    return OFFRT_OK;
}

bool off_lanes_ended(const off_lanes *lanes, const off_group *group) {
    return !group->copied || lanes->cuda->call_cuEventQuery(group->copied->event) != CUDA_ERROR_NOT_READY;
}

offrt_status off_order_compute_after_group(off_lanes *lanes, off_group *group, offrt_error *err) {
    group->lane->awaited_count = group->number + 1;
    offrt_status status = off_order_compute_after_event(lanes->streams, group->copied->event, err);
    if (status != OFFRT_OK) /* the client is about to free the block regardless */
        OFF_CUDA(lanes->cuda, NULL, cuEventSynchronize, group->copied->event);
    off_hold_mark(lanes->marks, &lanes->streams->here.marks[1 + (group->lane - lanes->host)], group->copied);
    return status;
}

struct off_sign {
    CUevent computed, stored;
};

static void free_sign(const off_lanes *lanes, off_sign *sign) {
    off_cuda_destroy_event(lanes->cuda, sign->computed);
    off_cuda_destroy_event(lanes->cuda, sign->stored);
    free(sign);
}

static offrt_status record_sign(off_lanes *lanes, off_sign *sign, offrt_error *err) {
    OFF_TRY(off_cuda_ensure_event(lanes->cuda, &sign->computed, OFF_WORKER_EVENT_FLAGS, err));
    OFF_TRY(off_cuda_ensure_event(lanes->cuda, &sign->stored, OFF_WORKER_EVENT_FLAGS, err));
    OFF_TRY(off_order_event_after_compute(lanes->streams, sign->computed, err));
    return OFF_CUDA(lanes->cuda, err, cuEventRecord, sign->stored, lanes->host[OFF_OUT].streams[0]);
}

offrt_status off_lanes_post_sign(off_lanes *lanes, off_sign **out, offrt_error *err) {
    off_sign *sign = calloc(1, sizeof *sign);
    if (!sign)
        return off_no_memory(err);
    offrt_status status = record_sign(lanes, sign, err);
    if (status)
        free_sign(lanes, sign);
    else
        *out = sign;
    return status;
}

offrt_status off_lanes_await_sign(const off_lanes *lanes, off_sign *sign, offrt_error *err) {
    offrt_status status = OFF_CUDA(lanes->cuda, err, cuEventSynchronize, sign->computed);
    if (!status)
        status = OFF_CUDA(lanes->cuda, err, cuEventSynchronize, sign->stored);
    free_sign(lanes, sign);
    return status;
}
