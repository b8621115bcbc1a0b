#include "planner/model/pool.h"

#include <stdlib.h>
#include <string.h>

void *off_pool_take(off_pool *pool, size_t count, size_t item_bytes) {
    void *block = calloc(count + 1, item_bytes);
    if (block && OFF_PUSH(pool->blocks, block))
        return block;
    free(block);
    pool->failed = true;
    return NULL;
}

void off_pool_free(off_pool *pool) {
    for (size_t i = 0; i < pool->blocks.count; i++)
        free(pool->blocks.items[i]);
    free(pool->blocks.items);
    *pool = (off_pool){0};
}

#define SHORT_RUN 8

static void insert_each(off_ranked *items, int32_t count) {
    for (int32_t i = 1; i < count; i++) {
        off_ranked item = items[i];
        int32_t at = i;
        for (; at > 0 && off_ranked_before(item, items[at - 1]); at--)
            items[at] = items[at - 1];
        items[at] = item;
    }
}

static void merge_sort(off_ranked *items, int32_t count, off_ranked *spare) {
    int32_t half = count / 2;
    if (count <= SHORT_RUN) {
        insert_each(items, count);
        return;
    }
    merge_sort(items, half, spare);
    merge_sort(items + half, count - half, spare);
    if (!off_ranked_before(items[half], items[half - 1]))
        return;
    memcpy(spare, items, (size_t)half * sizeof *spare);
    for (int32_t left = 0, right = half, to = 0; left < half; to++)
        items[to] = right < count && off_ranked_before(items[right], spare[left]) ? items[right++] : spare[left++];
}

/* Sorting is much of the search's work, and qsort's calls make it several times slower. */
void off_sort_ranked(off_ranked *items, int32_t count) {
    off_ranked *spare = count > SHORT_RUN ? malloc((size_t)count / 2 * sizeof *spare) : NULL;
    if (spare)
        merge_sort(items, count, spare);
    else
        insert_each(items, count);
    free(spare);
}
