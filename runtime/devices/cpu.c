/* The CPU device. Compute is synchronous, so there is nothing to order: only the disk tier. */
#include "base/size.h"
#include "runtime/devices/backends.h"
#include "runtime/devices/disk_tier.h"
#include "runtime/devices/host_memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Each worker's. They count against the user's limit, but only the pages that a copy has needed are resident. */
#define BOUNCE_BYTES OFF_DISK_RUN_BYTES

typedef struct cpu_device {
    off_device base;
    off_disk *disk;
    char *bounce;
    off_stalls stalls;
} cpu_device;

static cpu_device *cpu_of(off_device *device) {
    return (cpu_device *)device;
}

/* How much of a chunk direct I/O can take from the block itself. The rest goes through the worker's bounce buffer. */
static int64_t direct_bytes(const off_chunk *chunk) {
    return (uintptr_t)chunk->block % OFF_HOME_ALIGN ? 0 : chunk->size_bytes / OFF_HOME_ALIGN * OFF_HOME_ALIGN;
}

static char *bounce_of(const off_chunk *chunk) {
    return (char *)chunk->context + chunk->worker * BOUNCE_BYTES;
}

/* Returns the size of the request. */
static int64_t fill_bounce(const off_chunk *chunk, char *bounce, int64_t offset, int64_t size_bytes) {
    if (chunk->direction == OFF_OUT)
        memcpy(bounce, chunk->block + offset, size_bytes);
    return off_disk_pad(bounce, size_bytes);
}

static offrt_status move_chunk(const off_chunk *chunk, offrt_error *err) {
    int64_t done = direct_bytes(chunk);
    if (done > 0)
        OFF_TRY(off_spill_move(chunk->spill, chunk->direction, chunk->block, chunk->file_offset, done, err));
    char *bounce = bounce_of(chunk);
    for (; done < chunk->size_bytes; done += BOUNCE_BYTES) {
        int64_t piece_bytes = off_min(BOUNCE_BYTES, chunk->size_bytes - done);
        int64_t padded_bytes = fill_bounce(chunk, bounce, done, piece_bytes);
        OFF_TRY(off_spill_move(chunk->spill, chunk->direction, bounce, chunk->file_offset + done, padded_bytes, err));
        if (chunk->direction == OFF_IN)
            memcpy(chunk->block + done, bounce, piece_bytes);
    }
    return OFFRT_OK;
}

static offrt_status move_run(const off_chunk *chunks, int count, offrt_error *err) {
    struct iovec parts[2 * OFF_DISK_RUN_JOBS] = {0}, *next = parts;
    char *bounce = bounce_of(chunks);
    for (const off_chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        int64_t direct = direct_bytes(chunk), bounced = fill_bounce(chunk, bounce, direct, chunk->size_bytes - direct);
        if (direct > 0)
            *next++ = (struct iovec){chunk->block, direct};
        if (bounced > 0)
            *next++ = (struct iovec){bounce, bounced};
        bounce += bounced;
    }
    OFF_TRY(
        off_spill_move_parts(chunks->spill, chunks->direction, parts, (int)(next - parts), chunks->file_offset, err));
    bounce = bounce_of(chunks);
    for (const off_chunk *chunk = chunks; chunk < chunks + count && chunk->direction == OFF_IN; chunk++) {
        int64_t direct = direct_bytes(chunk);
        memcpy(chunk->block + direct, bounce, chunk->size_bytes - direct);
        bounce += off_round_up(chunk->size_bytes - direct, OFF_HOME_ALIGN);
    }
    return OFFRT_OK;
}

static offrt_status move_at_origin(const off_chunk *chunk, offrt_error *err) {
    const int64_t most_bytes = BOUNCE_BYTES - OFF_ORIGIN_GRAIN_BYTES;
    bool compares = chunk->direction == OFF_OUT;
    for (int64_t done = 0; done < chunk->size_bytes; done += most_bytes) {
        int64_t offset = chunk->file_offset + done, size_bytes = off_min(most_bytes, chunk->size_bytes - done);
        char *data;
        OFF_TRY(off_origin_read(chunk->origin, offset, size_bytes, compares, bounce_of(chunk), &data, err));
        if (compares)
            OFF_TRY(off_origin_compare(chunk->origin, offset, size_bytes, chunk->block + done, err));
        else
            memcpy(chunk->block + done, data, size_bytes);
    }
    return OFFRT_OK;
}

static offrt_status move_chunks(const off_chunk *chunks, int count, offrt_error *err) {
    if (chunks->origin)
        return move_at_origin(chunks, err);
    return count == 1 ? move_chunk(chunks, err) : move_run(chunks, count, err);
}

static offrt_status cpu_grow(off_device *device, off_tier tier, int64_t size_bytes, off_region *out, offrt_error *err) {
    OFF_TRY(off_check_growth(device, tier, size_bytes, err));
    OFF_TRY(off_disk_grow(cpu_of(device)->disk, size_bytes, out, err));
    out->device_address = out->address;
    return OFFRT_OK;
}

static offrt_status cpu_open_origin(off_device *device, off_origin *origin, off_region *out, offrt_error *err) {
    OFF_TRY(off_disk_start(cpu_of(device)->disk, err));
    OFF_TRY(off_origin_open(origin, off_disk_spill(cpu_of(device)->disk), out, err));
    out->device_address = out->address;
    return OFFRT_OK;
}

static offrt_status cpu_already_ordered(off_device *device, offrt_error *err) {
    (void)device;
    (void)err;
    return OFFRT_OK;
}

static void cpu_nothing_to_do(off_device *device) {
    (void)device;
}

static offrt_status cpu_use_stream(off_device *device, void *stream, offrt_error *err) {
    (void)stream;
    return cpu_already_ordered(device, err);
}

static offrt_status cpu_start(off_device *device, const off_copy *copy, off_transfer **out, offrt_error *err) {
    OFF_TRY(off_check_copy(device, copy, err));
    off_disk_job *job = malloc(sizeof *job);
    if (!job)
        return off_no_memory(err);
    job->copy = *copy;
    job->context = cpu_of(device)->bounce;
    off_disk_submit(cpu_of(device)->disk, job);
    *out = (off_transfer *)job;
    return OFFRT_OK;
}

static offrt_status cpu_finish(off_device *device, off_transfer *transfer, offrt_error *err) {
    cpu_device *cpu = cpu_of(device);
    off_disk_job *job = (off_disk_job *)transfer;
    int64_t start_ns = off_now_ns();
    bool stalled = !off_disk_ended(cpu->disk, job);
    offrt_status status = off_disk_wait(cpu->disk, job, err);
    if (stalled) {
        cpu->stalls.count++;
        cpu->stalls.seconds += off_seconds(off_now_ns() - start_ns);
    }
    free(job);
    return status;
}

static bool cpu_ended(off_device *device, off_transfer *transfer) {
    return off_disk_ended(cpu_of(device)->disk, (off_disk_job *)transfer);
}

static void cpu_drop_pages(off_device *device) {
    off_spill_drop_pages(off_disk_spill(cpu_of(device)->disk));
}

static void cpu_unmap_pages(off_device *device) {
    off_spill_unmap_pages(off_disk_spill(cpu_of(device)->disk));
    off_origins_page_out(off_disk_spill(cpu_of(device)->disk));
}

static off_stalls cpu_stalls(off_device *device) {
    return cpu_of(device)->stalls;
}

static void cpu_stamp(off_device *device, int64_t *when_ns) {
    (void)device;
    *when_ns = off_now_ns();
}

static void cpu_forget_stamps(off_device *device, const void *memory, size_t size_bytes) {
    (void)device, (void)memory, (void)size_bytes;
}

static offrt_status cpu_info(off_device *device, off_device_info *out, offrt_error *err) {
    *out = (off_device_info){
        .free_bytes = off_host_available_bytes(),
        .process_bytes = off_host_resident_bytes(),
        .disk_free_bytes = off_spill_free_bytes(off_disk_spill(cpu_of(device)->disk)),
    };
    if (out->process_bytes < 0)
        return off_fail(err, OFFRT_IO, "cannot read this process's memory use from /proc/self/status; mount /proc");
    off_host_processor_name(out->name, sizeof out->name);
    return OFFRT_OK;
}

static offrt_status cpu_allocate(off_device *device, int64_t size_bytes, void **block, offrt_error *err) {
    (void)device;
    *block = off_host_map(size_bytes);
    if (!*block)
        return off_fail(err, OFFRT_NO_MEMORY, "cannot allocate %s of memory", off_size(size_bytes).text);
    /* Huge pages, like PyTorch's large blocks: they are much cheaper to pin for direct I/O. */
    madvise(*block, size_bytes, MADV_HUGEPAGE);
    return OFFRT_OK;
}

static void cpu_deallocate(off_device *device, void *block, int64_t size_bytes) {
    (void)device;
    munmap(block, size_bytes);
}

static void cpu_close(off_device *device) {
    cpu_device *cpu = cpu_of(device);
    if (cpu->disk)
        off_disk_close(cpu->disk);
    if (cpu->bounce)
        munmap(cpu->bounce, OFF_DISK_WORKERS * BOUNCE_BYTES);
    free(cpu);
}

static const off_device_ops cpu_ops = {
    .grow = cpu_grow,
    .open_origin = cpu_open_origin,
    .use_stream = cpu_use_stream,
    .start = cpu_start,
    .finish = cpu_finish,
    .begin_batch = cpu_nothing_to_do,
    .end_batch = cpu_already_ordered,
    .ended = cpu_ended,
    .join = cpu_already_ordered,
    .synchronize = cpu_already_ordered,
    .drop_pages = cpu_drop_pages,
    .unmap_pages = cpu_unmap_pages,
    .stalls = cpu_stalls,
    .stamp = cpu_stamp,
    .read_stamps = cpu_nothing_to_do,
    .forget_stamps = cpu_forget_stamps,
    .info = cpu_info,
    .allocate = cpu_allocate,
    .deallocate = cpu_deallocate,
    .close = cpu_close,
};

offrt_status off_cpu_open(const char *spill_dir, off_device **out, offrt_error *err) {
    cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return off_no_memory(err);
    cpu->base = (off_device){&cpu_ops, OFF_DEVICE_CPU};
    cpu->bounce = off_host_map(OFF_DISK_WORKERS * BOUNCE_BYTES);
    offrt_status status = cpu->bounce ? off_disk_open(spill_dir, move_chunks, &cpu->disk, err) : off_no_memory(err);
    if (status != OFFRT_OK) {
        cpu_close(&cpu->base);
        return status;
    }
    madvise(cpu->bounce, OFF_DISK_WORKERS * BOUNCE_BYTES, MADV_NOHUGEPAGE);
    *out = &cpu->base;
    return OFFRT_OK;
}
