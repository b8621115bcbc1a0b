/* The disk tier: a queue each way, served in chunks by worker threads of its own. The device supplies the function that
 * moves one chunk. Under a GPU they also carry the copies to and from pageable memory. */
#ifndef OFF_DISK_TIER_H
#define OFF_DISK_TIER_H

#include "base/numbers.h"
#include "runtime/devices/origin.h"

#define OFF_DISK_DEPTH 4 /* requests in flight each way */
#define OFF_DISK_WORKERS (OFF_DIRECTIONS * OFF_DISK_DEPTH)
#define OFF_DISK_CHUNK_BYTES (4 * OFF_MIB)

/* Small jobs that wait in a row, with one context and adjacent homes, form a run that goes as one request. */
#define OFF_DISK_RUN_BYTES (512 * OFF_KIB) /* of homes */
#define OFF_DISK_RUN_JOBS 16

/* The caller fills in `copy` and `context`, and keeps the job in place until off_disk_wait returns. */
typedef struct off_disk_job {
    off_copy copy;
    void *context;
    struct off_disk_job *next;
    int64_t claimed_bytes; /* handed to workers */
    int64_t settled_bytes; /* moved, failed or given up */
    int64_t began_ns, ended_ns;
    offrt_error error;
} off_disk_job;

typedef struct off_chunk {
    off_spill *spill;
    int worker; /* below OFF_DISK_WORKERS */
    void *context;
    off_direction direction;
    char *block;
    int64_t file_offset; /* a multiple of OFF_HOME_ALIGN */
    char *pageable;      /* NULL, or the memory that takes the file's place */
    off_origin *origin;  /* NULL, or what file_offset counts in */
    int64_t size_bytes;
} off_chunk;

/* Runs on a worker, for one chunk or for a run in the order of the file. Whatever its result, nothing touches the
 * blocks after it returns. If a run fails with OFFRT_IO, each of its chunks is tried alone. */
typedef offrt_status (*off_chunk_mover)(const off_chunk *chunks, int count, offrt_error *err);

typedef struct off_disk off_disk;

offrt_status off_disk_open(const char *folder, off_chunk_mover move, off_disk **out, offrt_error *err);
void off_disk_close(off_disk *disk);
off_spill *off_disk_spill(const off_disk *disk);

/* The first call of either starts the workers. */
offrt_status off_disk_start(off_disk *disk, offrt_error *err);
offrt_status off_disk_grow(off_disk *disk, int64_t size_bytes, off_region *out, offrt_error *err);

void off_disk_submit(off_disk *disk, off_disk_job *job);
bool off_disk_ended(off_disk *disk, const off_disk_job *job);

/* Blocks until no worker has the job any more, and fills in the copy's span. */
offrt_status off_disk_wait(off_disk *disk, off_disk_job *job, offrt_error *err);

/* Zeroes the rest of the last page of `size_bytes` in an aligned buffer, and returns the size with it. */
int64_t off_disk_pad(char *buffer, int64_t size_bytes);

#endif
