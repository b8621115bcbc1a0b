/* Homes that a GPU cannot reach: each disk worker carries its chunk through a pinned buffer of its own. */
#ifndef OFF_CUDA_STAGING_H
#define OFF_CUDA_STAGING_H

#include "runtime/devices/cuda_arena.h"
#include "runtime/devices/disk_tier.h"

/* For events that a worker waits for: it sleeps instead of spinning. */
#define OFF_WORKER_EVENT_FLAGS (CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)

typedef struct off_staging {
    const off_cuda *cuda;
    off_region buffers;
    CUstream streams[OFF_DIRECTIONS]; /* apart from the host tier's, so that neither queues behind the other's waits */
    CUevent copied[OFF_DISK_WORKERS];
} off_staging;

/* The context of a disk job. */
typedef struct off_staged_copy {
    const off_staging *staging;
    CUevent ready; /* the block may be touched once this is complete */
} off_staged_copy;

/* Creates whatever is missing. These two need the context to be current. */
offrt_status off_staging_prepare(off_staging *staging, off_arena *arena, offrt_error *err);
void off_staging_free(off_staging *staging);

/* An off_chunk_mover. */
offrt_status off_staging_move(const off_chunk *chunks, int count, offrt_error *err);

#endif
