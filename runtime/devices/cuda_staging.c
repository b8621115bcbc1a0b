#include "runtime/devices/cuda_staging.h"

#include <string.h>

offrt_status off_staging_prepare(off_staging *staging, off_arena *arena, offrt_error *err) {
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        OFF_TRY(off_cuda_ensure_stream(staging->cuda, &staging->streams[way], err));
    for (int i = 0; i < OFF_DISK_WORKERS; i++)
        OFF_TRY(off_cuda_ensure_event(staging->cuda, &staging->copied[i], OFF_WORKER_EVENT_FLAGS, err));
    if (staging->buffers.address)
        return OFFRT_OK;
    return off_arena_grow(arena, OFF_DISK_WORKERS * OFF_DISK_CHUNK_BYTES, &staging->buffers, err);
}

void off_staging_free(off_staging *staging) {
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        off_cuda_destroy_stream(staging->cuda, staging->streams[way]);
    for (int i = 0; i < OFF_DISK_WORKERS; i++)
        off_cuda_destroy_event(staging->cuda, staging->copied[i]);
}

static offrt_status order_worker_after(const off_cuda *cuda, CUstream stream, CUevent event, offrt_error *err) {
    OFF_TRY(OFF_CUDA(cuda, err, cuEventRecord, event, stream));
    return OFF_CUDA(cuda, err, cuEventSynchronize, event);
}

/* The buffer holds the chunks as the file does. */
static char *place_of(const off_chunk *chunks, int index, char *buffer) {
    return buffer + (chunks[index].file_offset - chunks->file_offset);
}

static offrt_status copy_and_wait(const off_chunk *chunks, int count, char *buffer, offrt_error *err) {
    const off_staged_copy *copy = chunks->context;
    const off_cuda *cuda = copy->staging->cuda;
    CUstream stream = copy->staging->streams[chunks->direction];
    /* The worker waits, not the stream, where the wait would hold up the other workers' earlier chunks. */
    offrt_status status = OFF_CUDA(cuda, err, cuEventSynchronize, copy->ready);
    for (int i = 0; i < count && status == OFFRT_OK; i++)
        status = off_cuda_copy(cuda, chunks->direction, chunks[i].block, place_of(chunks, i, buffer),
                               chunks[i].size_bytes, stream, err);
    if (status == OFFRT_OK)
        status = order_worker_after(cuda, stream, copy->staging->copied[chunks->worker], err);
    if (status != OFFRT_OK) /* what is queued runs all the same, and must not outlive this call */
        OFF_CUDA(cuda, NULL, cuStreamSynchronize, stream);
    return status;
}

static offrt_status move_in_file(const off_chunk *chunks, int count, char *buffer, offrt_error *err) {
    if (chunks->pageable) {
        bool out = chunks->direction == OFF_OUT;
        memcpy(out ? chunks->pageable : buffer, out ? buffer : chunks->pageable, (size_t)chunks->size_bytes);
        return OFFRT_OK;
    }
    int64_t size_bytes = 0;
    for (int i = 0; i < count; i++)
        size_bytes += off_disk_pad(place_of(chunks, i, buffer), chunks[i].size_bytes);
    return off_spill_move(chunks->spill, chunks->direction, buffer, chunks->file_offset, size_bytes, err);
}

static offrt_status copy_in_context(const off_chunk *chunks, int count, char *buffer, offrt_error *err) {
    const off_cuda *cuda = ((const off_staged_copy *)chunks->context)->staging->cuda;
    OFF_TRY(off_cuda_enter(cuda, err));
    return off_cuda_leave(cuda, copy_and_wait(chunks, count, buffer, err));
}

/* In halves, since the pages of the file that hold a whole chunk would not fit. */
static offrt_status move_at_origin(const off_chunk *chunk, char *buffer, offrt_error *err) {
    bool compares = chunk->direction == OFF_OUT;
    for (int64_t done = 0; done < chunk->size_bytes; done += OFF_DISK_CHUNK_BYTES / 2) {
        off_chunk half = *chunk;
        half.block += done;
        half.file_offset += done;
        half.size_bytes = off_min(OFF_DISK_CHUNK_BYTES / 2, chunk->size_bytes - done);
        char *data;
        OFF_TRY(off_origin_read(half.origin, half.file_offset, half.size_bytes, compares, buffer, &data, err));
        OFF_TRY(copy_in_context(&half, 1, data, err));
        if (compares)
            OFF_TRY(off_origin_compare(half.origin, half.file_offset, half.size_bytes, data, err));
    }
    return OFFRT_OK;
}

offrt_status off_staging_move(const off_chunk *chunks, int count, offrt_error *err) {
    const off_staging *staging = ((const off_staged_copy *)chunks->context)->staging;
    char *buffer = staging->buffers.address + chunks->worker * OFF_DISK_CHUNK_BYTES;
    if (chunks->origin)
        return move_at_origin(chunks, buffer, err);
    if (chunks->direction == OFF_IN)
        OFF_TRY(move_in_file(chunks, count, buffer, err));
    OFF_TRY(copy_in_context(chunks, count, buffer, err));
    return chunks->direction == OFF_OUT ? move_in_file(chunks, count, buffer, err) : OFFRT_OK;
}
