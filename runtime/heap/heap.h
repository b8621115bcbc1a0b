/* A caching allocator for PyTorch's large CPU tensors: the CPU's counterpart of the CUDA caching allocator.
 *
 * malloc either keeps freed blocks, which then count against the limit in amounts that nobody can predict, or returns
 * them and pays for fresh pages every time. This heap knows exactly what is allocated, caches only what the limit has
 * room for, and aligns blocks to pages, so that direct I/O needs no copy. There is one in a process. */
#ifndef OFF_HEAP_H
#define OFF_HEAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Smaller blocks come from malloc. It is also the size from which tensors are worth moving. */
#define OFF_HEAP_MIN_BYTES 65536

/* Replacements for posix_memalign and free. off_heap_free takes blocks of either. */
int off_heap_memalign(void **out, size_t alignment, size_t size_bytes);
void off_heap_free(void *block);

/* Whether an allocated block starts there. */
bool off_heap_holds(void *block);
/* The caller has mapped something else over an allocated block, and unmaps that itself. Accepts NULL. */
void off_heap_disown(void *block);
/* Puts a block's contents at addresses that the caller has mapped, and that become a block of the heap. True if it was
 * one itself, which is then gone; any other is only copied. */
bool off_heap_relocate(void *block, int64_t size_bytes, void *to);

/* The cache is kept small enough for the process to stay within `target_bytes`, assuming that at least `base_bytes`
 * lie outside the heap. Either is 0 if it is not known, and then the heap also never holds more than was once allocated
 * at the same time. */
void off_heap_set_target(int64_t target_bytes, int64_t base_bytes);

/* Empties the cache, and forgets how much was once allocated. */
void off_heap_release(void);

typedef struct off_heap_usage {
    int64_t allocated_bytes;
    int64_t base_bytes;   /* resident outside the heap */
    int64_t mapped_bytes; /* the part of the base that is mapped from files */
    int64_t peak_allocated_bytes, peak_base_bytes;
} off_heap_usage;

/* Looks at the process's memory, and trims the cache if the base has grown. */
off_heap_usage off_heap_measure(void);

/* Restarts the two peaks of off_heap_usage. The kernel's counters are never reset. */
void off_heap_reset_peaks(void);

/* The process's peak resident memory, as the kernel counts it. */
int64_t off_resident_peak_bytes(void);

#endif
