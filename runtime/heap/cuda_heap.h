/* Device memory for an allocator that frees often, within a budget and without waiting for the GPU.
 *
 * cudaFree waits for the device, and so does unmapping. This heap does neither as blocks come and go: it keeps the
 * memory that it has, orders a block's next user after its last by events, and gets round fragmentation by mapping
 * scattered free chunks a second time, side by side (heap_pages.h). Calls on one heap must not overlap. */
#ifndef OFF_CUDA_HEAP_H
#define OFF_CUDA_HEAP_H

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

/* A budget under which a block gets only a place that is mapped already. */
#define OFF_MAP_NOTHING INT64_MIN

typedef struct off_cuda_heap off_cuda_heap;

typedef struct off_cuda_heap_usage {
    int64_t chunk_bytes;  /* the unit in which it takes memory from the driver */
    int64_t held_bytes;   /* from the driver */
    int64_t used_bytes;   /* in blocks */
    int64_t stitch_count; /* views made or extended */
} off_cuda_heap_usage;

/* `expected_bytes` sets the size of its chunks. */
offrt_status off_cuda_heap_open(int ordinal, int64_t expected_bytes, off_cuda_heap **out, offrt_error *err);

bool off_cuda_heap_holds(const off_cuda_heap *heap, const void *address);
/* Of the block that starts there, or 0. */
int64_t off_cuda_heap_size_of(const off_cuda_heap *heap, const void *address);

/* How much would have to be freed for a block of this size, if it may hold `budget_bytes` and the card agrees. */
int64_t off_cuda_heap_lack(off_cuda_heap *heap, int64_t size_bytes, int64_t budget_bytes);

/* A block for work on `stream`. OFFRT_NO_MEMORY if it would take the heap over the budget, or the card is full. */
offrt_status off_cuda_heap_allocate(off_cuda_heap *heap, int64_t size_bytes, int64_t budget_bytes, void *stream,
                                    void **block, offrt_error *err);
/* Work on its stream may still be using it, but none on any other. False if the heap has no such block. */
bool off_cuda_heap_free(off_cuda_heap *heap, void *block);

/* Returns every free chunk to the driver, which waits for the GPU if there is one. */
offrt_status off_cuda_heap_trim(off_cuda_heap *heap, offrt_error *err);

/* Lets another GPU's kernels reach the heap. */
offrt_status off_cuda_heap_admit(off_cuda_heap *heap, int ordinal, offrt_error *err);

off_cuda_heap_usage off_cuda_heap_measure(const off_cuda_heap *heap);

/* Every block must have been freed. Accepts NULL. */
void off_cuda_heap_close(off_cuda_heap *heap);

#endif
