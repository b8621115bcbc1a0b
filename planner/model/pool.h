/* Arrays that are allocated together, checked once and freed together; and sorting by a key. */
#ifndef OFF_POOL_H
#define OFF_POOL_H

#include "base/array.h"

#include <stdint.h>

typedef struct off_pool {
    OFF_ARRAY(void *) blocks;
    bool failed; /* some allocation has returned NULL */
} off_pool;

/* `count` zeroed items, and one to spare. */
void *off_pool_take(off_pool *pool, size_t count, size_t item_bytes);

#define OFF_TAKE(pool, pointer, count) ((pointer) = off_pool_take((pool), (size_t)(count), sizeof *(pointer)))

void off_pool_free(off_pool *pool);

typedef struct off_ranked {
    double key;
    int32_t item;
} off_ranked;

static inline bool off_ranked_before(off_ranked a, off_ranked b) {
    return a.key < b.key || (a.key == b.key && a.item < b.item);
}

/* By rising key, then by item, so that the order never depends on the C library. */
void off_sort_ranked(off_ranked *items, int32_t count);

#endif
