/* Orders a GPU's copies against its compute, and queues those of the host tier in a lane each way.
 *
 * The copies up to an off_lanes_close share one wait for compute, so their blocks must all be ready before the first.
 * Small ones form a group, which also shares one mark for its end. Compute's wait for a group covers the lane's earlier
 * ones. Every function but off_lanes_leave needs the context to be current.
 *
 * A copy engine serves one direction, ignores priorities, and stays with a stream for as long as that has a copy ready.
 * So the script's next batch, or its `.item()`, would wait for our whole queue. A lane is therefore two streams that
 * take turns, and at each change the engine looks elsewhere. A kernel between copies does that too, but it must wait
 * for room beside the script's kernels, which leaves the link idle. */
#ifndef OFF_CUDA_LANES_H
#define OFF_CUDA_LANES_H

#include "base/numbers.h"
#include "runtime/devices/cuda_staging.h"
#include "runtime/devices/cuda_stamps.h"
#include "runtime/devices/cuda_streams.h"

/* The first copy of a group is seen to end only with the last, so it must not be long before it. */
#define OFF_GROUP_BYTES (2 * OFF_MIB)
/* The most in one turn: about a millisecond of a PCIe 4 link, against some microseconds for the change. */
#define OFF_TURN_BYTES (32 * OFF_MIB)

/* Unused groups are pooled. */
typedef struct off_group {
    off_staged_copy staged; /* disk tier */
    struct off_lane *lane;  /* host tier, as is the rest */
    int64_t number;         /* among the lane's groups */
    off_mark *copied;       /* set when the group is closed, unless the host has waited for it after a failure */
    int64_t size_bytes;
    int users;
    struct off_group *next_spare;
} off_group;

typedef struct off_timed_copy {
    int64_t *span_ns;
    int64_t first_byte, end_byte; /* within its group */
} off_timed_copy;

typedef struct off_lane {
    CUstream streams[2]; /* the first has the turn */
    int64_t turn_bytes;
    off_mark *end; /* NULL if anything has been queued since it was set */
    bool follows_compute;
    int64_t group_count, awaited_count;

    off_group *open;  /* which the next copy may join */
    off_mark *opened; /* the lane's end before it */
    OFF_ARRAY(off_timed_copy) timed;
} off_lane;

typedef struct off_lanes {
    const off_cuda *cuda;
    off_marks *marks;
    off_streams *streams;
    off_stamps *stamps;
    const off_staging *staging;
    off_lane host[OFF_DIRECTIONS];
    off_mark *ready; /* where the current stream was at the first copy since the last close */
    off_group *open_on_disk;
    off_group *spares;
} off_lanes;

offrt_status off_lanes_init(off_lanes *lanes, offrt_error *err);
void off_lanes_free(off_lanes *lanes);

/* Each gives the copy's group, for off_lanes_leave. The second queues nothing: it gives what the workers wait for. */
offrt_status off_lanes_start_on_host(off_lanes *lanes, const off_copy *copy, off_group **out, offrt_error *err);
offrt_status off_lanes_start_on_disk(off_lanes *lanes, off_group **out, offrt_error *err);

/* Closes the open groups, so that their marks can be used and later copies wait for compute anew. */
offrt_status off_lanes_close(off_lanes *lanes, offrt_error *err);

/* For a closed group of the host tier. */
bool off_lanes_ended(const off_lanes *lanes, const off_group *group);
offrt_status off_order_compute_after_group(off_lanes *lanes, off_group *group, offrt_error *err);
static inline bool off_is_awaited(const off_group *group) {
    return group->number < group->lane->awaited_count;
}

void off_lanes_leave(off_lanes *lanes, off_group *group);

/* As in device.h. Not within a batch. */
offrt_status off_lanes_post_sign(off_lanes *lanes, off_sign **out, offrt_error *err);
offrt_status off_lanes_await_sign(const off_lanes *lanes, off_sign *sign, offrt_error *err);

#endif
