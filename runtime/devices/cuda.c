/* The CUDA device. A copy to or from the host tier is ordered by events alone:
 *
 *   start   The copy stream waits for all compute. So a block is read only after its last write, and a new block is
 *           written only after its previous owner's kernels. Compute has waited for every finished transfer, so the
 *           copy also follows the one that filled its home, or that last read it.
 *   finish  Compute waits for the copy. Only then may the client use the block or free it, since the allocator hands
 *           a freed block out again at once.
 *
 * A copy to or from the disk or pageable memory is staged. It has the same start, but a worker waits in place of a
 * stream, and the host in `finish`. */
#include "runtime/devices/backends.h"
#include "runtime/devices/cuda_lanes.h"
#include "runtime/devices/cuda_stalls.h"
#include "runtime/devices/cuda_stopwatch.h"
#include "runtime/devices/host_memory.h"
#include "runtime/devices/nvml.h"

#include <stdlib.h>

/* Finished transfers are pooled. */
typedef struct gpu_transfer {
    off_disk_job job;          /* its `copy` is set for both tiers */
    off_group *group;          /* NULL until it is queued. If it could not be, the job has the error. */
    struct gpu_transfer *next; /* among those held back, or the spares */
} gpu_transfer;

typedef struct gpu_device {
    off_device base;
    off_cuda cuda;
    off_marks marks;
    off_streams streams;
    off_lanes lanes;
    off_arena arena;
    off_staging staging;
    off_disk *disk;
    off_stall_meter meter;
    off_stamps stamps;
    off_stopwatch stopwatch;
    off_nvml *nvml;
    bool batching;
    gpu_transfer *first_held, *last_held, *spares;
} gpu_device;

/* Returns the result of `call`, made with the context current. */
#define RETURN_IN_CONTEXT(gpu, err, call)                                                                              \
    do {                                                                                                               \
        OFF_TRY(off_cuda_enter(&(gpu)->cuda, (err)));                                                                  \
        return off_cuda_leave(&(gpu)->cuda, (call));                                                                   \
    } while (0)

static gpu_device *gpu_of(off_device *device) {
    return (gpu_device *)device;
}

static offrt_status grow_disk(gpu_device *gpu, int64_t size_bytes, off_region *out, offrt_error *err) {
    OFF_TRY(off_staging_prepare(&gpu->staging, &gpu->arena, err));
    return off_disk_grow(gpu->disk, size_bytes, out, err);
}

static offrt_status start_staging(gpu_device *gpu, offrt_error *err) {
    OFF_TRY(off_staging_prepare(&gpu->staging, &gpu->arena, err));
    return off_disk_start(gpu->disk, err);
}

static offrt_status gpu_open_origin(off_device *device, off_origin *origin, off_region *out, offrt_error *err) {
    OFF_TRY(off_origin_open(origin, off_disk_spill(gpu_of(device)->disk), out, err));
    RETURN_IN_CONTEXT(gpu_of(device), err, start_staging(gpu_of(device), err));
}

static offrt_status grow_host(gpu_device *gpu, int64_t size_bytes, off_region *out, offrt_error *err) {
    OFF_TRY(off_arena_grow(&gpu->arena, size_bytes, out, err));
    return out->device_address ? OFFRT_OK : start_staging(gpu, err);
}

static offrt_status gpu_grow(off_device *device, off_tier tier, int64_t size_bytes, off_region *out, offrt_error *err) {
    gpu_device *gpu = gpu_of(device);
    OFF_TRY(off_check_growth(device, tier, size_bytes, err));
    if (tier == OFF_TIER_DISK)
        RETURN_IN_CONTEXT(gpu, err, grow_disk(gpu, size_bytes, out, err));
    RETURN_IN_CONTEXT(gpu, err, grow_host(gpu, size_bytes, out, err));
}

static offrt_status gpu_grow_pinned(off_device *device, int64_t size_bytes, off_region *out, offrt_error *err) {
    OFF_TRY(off_check_growth(device, OFF_TIER_HOST, size_bytes, err));
    RETURN_IN_CONTEXT(gpu_of(device), err, off_arena_grow_pinned(&gpu_of(device)->arena, size_bytes, out, err));
}

static offrt_status gpu_use_stream(off_device *device, void *stream, offrt_error *err) {
    gpu_device *gpu = gpu_of(device);
    if (stream == gpu->streams.current) /* at nearly every tick */
        return OFFRT_OK;
    RETURN_IN_CONTEXT(gpu, err, off_streams_use(&gpu->streams, stream, err));
}

static bool is_staged(const gpu_transfer *transfer) {
    return !transfer->job.copy.home.device_address;
}

static void keep_as_spare(gpu_device *gpu, gpu_transfer *transfer) {
    if (transfer->group)
        off_lanes_leave(&gpu->lanes, transfer->group);
    transfer->next = gpu->spares;
    gpu->spares = transfer;
}

static void queue(gpu_device *gpu, gpu_transfer *transfer) {
    off_disk_job *job = &transfer->job;
    if (!is_staged(transfer)) {
        off_lanes_start_on_host(&gpu->lanes, &job->copy, &transfer->group, &job->error);
    } else if (off_lanes_start_on_disk(&gpu->lanes, &transfer->group, &job->error) == OFFRT_OK) {
        job->context = &transfer->group->staged;
        off_disk_submit(gpu->disk, job);
    }
}

/* Holding copies back lets their shared wait come last. An earlier one would miss the kernels of another thread, which
 * may have had a block that is allocated later in the batch. */
static offrt_status queue_held(gpu_device *gpu, offrt_error *err) {
    gpu_transfer *held = gpu->first_held;
    if (!held)
        return OFFRT_OK;
    gpu->first_held = NULL;
    offrt_error lost;
    bool entered = off_cuda_enter(&gpu->cuda, &lost) == OFFRT_OK;
    for (; held; held = held->next) {
        if (entered)
            queue(gpu, held);
        else
            held->job.error = lost;
    }
    return entered ? off_cuda_leave(&gpu->cuda, off_lanes_close(&gpu->lanes, err)) : OFFRT_OK;
}

/* Outside a batch the client may compute between any two calls. */
static offrt_status return_to_client(gpu_device *gpu, offrt_status status) {
    if (!gpu->batching)
        off_streams_forget_here(&gpu->streams);
    return status;
}

static offrt_status failure_to_queue(const gpu_transfer *transfer, offrt_error *err) {
    return off_fail(err, transfer->job.error.status, "%s", transfer->job.error.message);
}

static offrt_status gpu_start(off_device *device, const off_copy *copy, off_transfer **out, offrt_error *err) {
    gpu_device *gpu = gpu_of(device);
    OFF_TRY(off_check_copy(device, copy, err));
    gpu_transfer *transfer = gpu->spares ? gpu->spares : calloc(1, sizeof *transfer);
    if (!transfer)
        return off_no_memory(err);
    gpu->spares = transfer->next;
    transfer->job.copy = *copy;
    transfer->group = NULL;
    transfer->next = NULL;
    *(gpu->first_held ? &gpu->last_held->next : &gpu->first_held) = transfer;
    gpu->last_held = transfer;
    offrt_status status = gpu->batching ? OFFRT_OK : queue_held(gpu, err);
    if (!gpu->batching && !transfer->group)
        status = failure_to_queue(transfer, err);
    if (status == OFFRT_OK)
        *out = (off_transfer *)transfer;
    else
        keep_as_spare(gpu, transfer);
    return return_to_client(gpu, status);
}

static bool has_ended(gpu_device *gpu, const gpu_transfer *transfer) {
    if (is_staged(transfer))
        return off_disk_ended(gpu->disk, &transfer->job);
    return off_lanes_ended(&gpu->lanes, transfer->group);
}

/* These two give NULL if it cannot be had. */
static off_mark *mark_here_anew(gpu_device *gpu) {
    off_order_here_after_current(&gpu->streams, NULL);
    return gpu->streams.here.marks[0];
}

static off_mark *mark_here(gpu_device *gpu) {
    return gpu->streams.here.marks[0] ? gpu->streams.here.marks[0] : mark_here_anew(gpu);
}

/* This stall too is timed on the GPU, which has queued work to do during part of the host's wait. */
static offrt_status wait_for_disk(gpu_device *gpu, gpu_transfer *transfer, offrt_error *err) {
    off_mark *before = NULL;
    if (!has_ended(gpu, transfer))
        off_hold_mark(&gpu->marks, &before, mark_here_anew(gpu));
    offrt_status status = off_disk_wait(gpu->disk, &transfer->job, err);
    if (before)
        off_stall_add(&gpu->meter, before, mark_here_anew(gpu));
    off_hold_mark(&gpu->marks, &before, NULL);
    return status;
}

static offrt_status wait_for(gpu_device *gpu, gpu_transfer *transfer, offrt_error *err) {
    if (is_staged(transfer))
        return wait_for_disk(gpu, transfer, err);
    off_stall_add(&gpu->meter, mark_here(gpu), transfer->group->copied);
    return off_order_compute_after_group(&gpu->lanes, transfer->group, err);
}

static offrt_status finish(gpu_device *gpu, gpu_transfer *transfer, offrt_error *err) {
    if (!is_staged(transfer) && off_is_awaited(transfer->group))
        return OFFRT_OK;
    offrt_status status = off_cuda_enter(&gpu->cuda, err);
    if (status == OFFRT_OK)
        return off_cuda_leave(&gpu->cuda, wait_for(gpu, transfer, err));
    if (is_staged(transfer)) /* the context is lost, but the workers still have the job */
        off_disk_wait(gpu->disk, &transfer->job, NULL);
    return status;
}

/* Copies that were held back go first, or they would wait for this one too. */
static offrt_status gpu_finish(off_device *device, off_transfer *handle, offrt_error *err) {
    gpu_device *gpu = gpu_of(device);
    gpu_transfer *transfer = (gpu_transfer *)handle;
    offrt_status queued = queue_held(gpu, err);
    offrt_status status = transfer->group ? finish(gpu, transfer, err) : failure_to_queue(transfer, err);
    keep_as_spare(gpu, transfer);
    return return_to_client(gpu, status == OFFRT_OK ? queued : status);
}

static void gpu_begin_batch(off_device *device) {
    gpu_of(device)->batching = true;
}

static offrt_status gpu_end_batch(off_device *device, offrt_error *err) {
    gpu_of(device)->batching = false;
    return return_to_client(gpu_of(device), queue_held(gpu_of(device), err));
}

static bool gpu_ended(off_device *device, off_transfer *handle) {
    gpu_device *gpu = gpu_of(device);
    const gpu_transfer *transfer = (gpu_transfer *)handle;
    queue_held(gpu, NULL);
    if (!transfer->group || off_cuda_enter(&gpu->cuda, NULL) != OFFRT_OK)
        return true;
    bool ended = has_ended(gpu, transfer);
    off_cuda_leave(&gpu->cuda, OFFRT_OK);
    return ended;
}

static offrt_status gpu_join(off_device *device, offrt_error *err) {
    gpu_device *gpu = gpu_of(device);
    if (gpu->streams.compute.count == 1)
        return OFFRT_OK;
    RETURN_IN_CONTEXT(gpu, err, off_order_compute_after_compute(&gpu->streams, err));
}

static offrt_status gpu_synchronize(off_device *device, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_order_host_after_compute(&gpu_of(device)->streams, err));
}

static offrt_status gpu_post_sign(off_device *device, off_sign **out, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_lanes_post_sign(&gpu_of(device)->lanes, out, err));
}

static offrt_status gpu_await_sign(off_device *device, off_sign *sign, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_lanes_await_sign(&gpu_of(device)->lanes, sign, err));
}

static void gpu_drop_pages(off_device *device) {
    off_spill_drop_pages(off_disk_spill(gpu_of(device)->disk));
}

static void gpu_unmap_pages(off_device *device) {
    off_spill_unmap_pages(off_disk_spill(gpu_of(device)->disk));
}

static off_stalls gpu_stalls(off_device *device) {
    gpu_device *gpu = gpu_of(device);
    if (off_cuda_enter(&gpu->cuda, NULL) == OFFRT_OK) {
        off_stall_collect(&gpu->meter);
        off_cuda_leave(&gpu->cuda, OFFRT_OK);
    }
    return gpu->meter.total;
}

/* Copies that were held back go first, since their mark serves here too. */
static void gpu_stamp(off_device *device, int64_t *when_ns) {
    gpu_device *gpu = gpu_of(device);
    queue_held(gpu, NULL);
    if (!gpu->streams.here.marks[0] && off_cuda_enter(&gpu->cuda, NULL) == OFFRT_OK) {
        mark_here(gpu);
        off_cuda_leave(&gpu->cuda, OFFRT_OK);
    }
    off_stamps_add(&gpu->stamps, (off_stamp){.when_ns = when_ns, .point = gpu->streams.here});
    return_to_client(gpu, OFFRT_OK);
}

static void gpu_read_stamps(off_device *device) {
    gpu_device *gpu = gpu_of(device);
    if (off_cuda_enter(&gpu->cuda, NULL) == OFFRT_OK) {
        off_stamps_read(&gpu->stamps);
        off_cuda_leave(&gpu->cuda, OFFRT_OK);
    }
    off_stamps_forget(&gpu->stamps, NULL, SIZE_MAX);
}

static void gpu_forget_stamps(off_device *device, const void *memory, size_t size_bytes) {
    off_stamps_forget(&gpu_of(device)->stamps, memory, size_bytes);
}

static offrt_status gpu_begin_lap(off_device *device, double lead_s, bool *led, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_stopwatch_begin(&gpu_of(device)->stopwatch, lead_s, led, err));
}

static offrt_status gpu_end_lap(off_device *device, bool *caught_up, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_stopwatch_end(&gpu_of(device)->stopwatch, caught_up, err));
}

static offrt_status gpu_read_laps(off_device *device, const off_lap **laps, size_t *count, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, off_stopwatch_read(&gpu_of(device)->stopwatch, laps, count, err));
}

static offrt_status describe(gpu_device *gpu, off_device_info *out, offrt_error *err) {
    size_t free_bytes = 0, total_bytes = 0;
    OFF_TRY(OFF_CUDA(&gpu->cuda, err, cuDeviceGetName, out->name, sizeof out->name, gpu->cuda.device));
    OFF_TRY(OFF_CUDA(&gpu->cuda, err, cuMemGetInfo, &free_bytes, &total_bytes));
    int64_t own_bytes = off_nvml_process_bytes(gpu->nvml);
    out->free_bytes = (int64_t)free_bytes;
    out->process_bytes = own_bytes >= 0 ? own_bytes : (int64_t)(total_bytes - free_bytes);
    out->disk_free_bytes = off_spill_free_bytes(off_disk_spill(gpu->disk));
    return OFFRT_OK;
}

static offrt_status gpu_info(off_device *device, off_device_info *out, offrt_error *err) {
    RETURN_IN_CONTEXT(gpu_of(device), err, describe(gpu_of(device), out, err));
}

static offrt_status gpu_allocate(off_device *device, int64_t size_bytes, void **block, offrt_error *err) {
    const off_cuda *cuda = &gpu_of(device)->cuda;
    CUdeviceptr address = 0;
    OFF_TRY(off_cuda_enter(cuda, err));
    offrt_status status = OFF_CUDA(cuda, err, cuMemAlloc, &address, size_bytes);
    *block = (void *)address;
    return off_cuda_leave(cuda, status);
}

static void gpu_deallocate(off_device *device, void *block, int64_t size_bytes) {
    (void)size_bytes;
    gpu_device *gpu = gpu_of(device);
    if (off_cuda_enter(&gpu->cuda, NULL) != OFFRT_OK)
        return;
    off_order_host_after_compute(&gpu->streams, NULL);
    gpu->cuda.call_cuMemFree((CUdeviceptr)block);
    off_cuda_leave(&gpu->cuda, OFFRT_OK);
}

/* Carries on past errors: after one, or as the process exits, the host's memory is all that is left to free. */
static void free_resources(gpu_device *gpu) {
    bool entered = off_cuda_enter(&gpu->cuda, NULL) == OFFRT_OK;
    if (entered) /* kernels may still be reading homes through the mapping */
        off_order_host_after_compute(&gpu->streams, NULL);
    for (gpu_transfer *next; gpu->spares; gpu->spares = next) {
        next = gpu->spares->next;
        free(gpu->spares);
    }
    off_lanes_free(&gpu->lanes);
    off_stamps_free(&gpu->stamps);
    off_stopwatch_free(&gpu->stopwatch);
    off_stall_meter_free(&gpu->meter);
    off_staging_free(&gpu->staging);
    off_arena_free(&gpu->arena);
    off_streams_free(&gpu->streams);
    off_marks_free(&gpu->marks);
    if (entered)
        off_cuda_leave(&gpu->cuda, OFFRT_OK);
}

static void gpu_close(off_device *device) {
    gpu_device *gpu = gpu_of(device);
    if (gpu->disk)
        off_disk_close(gpu->disk);
    if (gpu->cuda.context)
        free_resources(gpu);
    off_nvml_close(gpu->nvml);
    off_cuda_disconnect(&gpu->cuda);
    free(gpu);
}

static const off_device_ops gpu_ops = {
    .grow = gpu_grow,
    .grow_pinned = gpu_grow_pinned,
    .open_origin = gpu_open_origin,
    .use_stream = gpu_use_stream,
    .start = gpu_start,
    .finish = gpu_finish,
    .begin_batch = gpu_begin_batch,
    .end_batch = gpu_end_batch,
    .ended = gpu_ended,
    .join = gpu_join,
    .synchronize = gpu_synchronize,
    .post_sign = gpu_post_sign,
    .await_sign = gpu_await_sign,
    .drop_pages = gpu_drop_pages,
    .unmap_pages = gpu_unmap_pages,
    .stalls = gpu_stalls,
    .stamp = gpu_stamp,
    .read_stamps = gpu_read_stamps,
    .forget_stamps = gpu_forget_stamps,
    .begin_lap = gpu_begin_lap,
    .end_lap = gpu_end_lap,
    .read_laps = gpu_read_laps,
    .info = gpu_info,
    .allocate = gpu_allocate,
    .deallocate = gpu_deallocate,
    .close = gpu_close,
};

static offrt_status create_streams(gpu_device *gpu, offrt_error *err) {
    OFF_TRY(off_lanes_init(&gpu->lanes, err));
    return off_streams_init(&gpu->streams, err);
}

static offrt_status set_up(gpu_device *gpu, int ordinal, const char *spill_dir, offrt_error *err) {
    OFF_TRY(off_cuda_connect(&gpu->cuda, ordinal, err));
    char bus_id[32];
    if (gpu->cuda.call_cuDeviceGetPCIBusId(bus_id, sizeof bus_id, gpu->cuda.device) == CUDA_SUCCESS) {
        gpu->nvml = off_nvml_open(bus_id);
        gpu->arena.node = off_host_node_of_device("", bus_id);
    }
    OFF_TRY(off_disk_open(spill_dir, off_staging_move, &gpu->disk, err));
    RETURN_IN_CONTEXT(gpu, err, create_streams(gpu, err));
}

offrt_status off_cuda_open(int ordinal, const char *spill_dir, off_device **out, offrt_error *err) {
    gpu_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return off_no_memory(err);
    gpu->base = (off_device){&gpu_ops, OFF_DEVICE_CUDA};
    gpu->marks.cuda = gpu->streams.cuda = gpu->arena.cuda = gpu->staging.cuda = gpu->lanes.cuda = &gpu->cuda;
    gpu->streams.marks = gpu->meter.marks = gpu->stamps.marks = gpu->lanes.marks = &gpu->marks;
    gpu->lanes.streams = &gpu->streams;
    gpu->lanes.stamps = &gpu->stamps;
    gpu->lanes.staging = &gpu->staging;
    gpu->stopwatch = (off_stopwatch){.cuda = &gpu->cuda, .streams = &gpu->streams, .arena = &gpu->arena};
    gpu->arena.node = -1;
    offrt_status status = set_up(gpu, ordinal, spill_dir, err);
    if (status == OFFRT_OK)
        *out = &gpu->base;
    else
        gpu_close(&gpu->base);
    return status;
}
