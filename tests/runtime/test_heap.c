#include "tests/testing.h"

#include "base/array.h"
#include "base/numbers.h"
#include "runtime/heap/heap.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

static void *take(int64_t size_bytes) {
    void *block = NULL;
    return off_heap_memalign(&block, 64, (size_t)size_bytes) == 0 ? block : NULL;
}

static bool is_mapped(void *block) {
    return msync(block, 1, MS_ASYNC) == 0;
}

static void large_blocks_are_counted_aligned_and_reused(void **state) {
    (void)state;
    off_heap_set_target(OFF_GIB << 10, 1);
    off_heap_reset_peaks();
    void *small = take(OFF_HEAP_MIN_BYTES - 1), *large = take(3 * OFF_MIB);
    assert_int_equal((uintptr_t)large % (2 * OFF_MIB), 0);
    assert_int_equal(off_heap_measure().allocated_bytes, 3 * OFF_MIB);
    off_heap_free(small);
    off_heap_free(large);
    off_heap_free(NULL);
    assert_int_equal(off_heap_measure().allocated_bytes, 0);
    assert_int_equal(off_heap_measure().peak_allocated_bytes, 3 * OFF_MIB);
    assert_true(is_mapped(large));
    assert_ptr_equal(take(3 * OFF_MIB), large);
    off_heap_free(large);
}

static void the_cache_keeps_only_what_the_target_has_room_for(void **state) {
    (void)state;
    int64_t base_bytes = OFF_GIB << 10; /* More than the real one, so that it is the one that counts. */
    off_heap_set_target(base_bytes + 5 * OFF_MIB, base_bytes);
    void *blocks[] = {take(2 * OFF_MIB), take(2 * OFF_MIB), take(2 * OFF_MIB)};
    for (size_t i = 0; i < OFF_COUNT(blocks); i++)
        off_heap_free(blocks[i]);
    assert_true(!is_mapped(blocks[0]) && is_mapped(blocks[1]) && is_mapped(blocks[2]));
}

static int64_t count_of(const char *block, int64_t size_bytes, char value) {
    int64_t count = 0;
    for (int64_t i = 0; i < size_bytes; i += 4096)
        count += block[i] == value ? 4096 : 0;
    return count;
}

/* Fresh pages are zero, so the contents show where each page came from. */
static void a_full_heap_makes_other_sizes_from_its_cached_pages(void **state) {
    (void)state;
    int64_t base_bytes = OFF_GIB << 10;
    off_heap_release();
    off_heap_set_target(base_bytes + 9 * OFF_MIB, base_bytes);
    int64_t sizes[] = {4 * OFF_MIB, 4 * OFF_MIB, OFF_MIB};
    char *blocks[OFF_COUNT(sizes)];
    for (size_t i = 0; i < OFF_COUNT(sizes); i++)
        blocks[i] = memset(take(sizes[i]), 1, (size_t)sizes[i]);
    for (size_t i = 0; i < OFF_COUNT(sizes); i++)
        off_heap_free(blocks[i]);
    char *large = take(6 * OFF_MIB + OFF_MIB / 2), *rest = take(2 * OFF_MIB + OFF_MIB / 2);
    assert_int_equal((uintptr_t)large % (2 * OFF_MIB) + (uintptr_t)rest % (2 * OFF_MIB), 0);
    assert_int_equal(count_of(large, 6 * OFF_MIB + OFF_MIB / 2, 1), 6 * OFF_MIB + OFF_MIB / 2);
    memset(large, 2, 6 * OFF_MIB + OFF_MIB / 2);
    assert_int_equal(count_of(rest, 2 * OFF_MIB + OFF_MIB / 2, 1), 2 * OFF_MIB + OFF_MIB / 2);
    off_heap_free(large);
    off_heap_free(rest);
    off_heap_release();
    assert_true(!is_mapped(large) && !is_mapped(large + 6 * OFF_MIB) && !is_mapped(rest));
}

static void page_aligned_blocks_of_malloc_go_back_to_it(void **state) {
    (void)state;
    void *foreign;
    assert_int_equal(posix_memalign(&foreign, 4096, OFF_MIB), 0);
    off_heap_free(foreign); /* LeakSanitizer sees whether it was freed. */
    assert_int_equal(off_heap_measure().allocated_bytes, 0);
}

static void *churn(void *mark) {
    unsigned seed = (unsigned)(uintptr_t)mark;
    for (int round = 0; round < 2000; round++) {
        void **block = take(OFF_HEAP_MIN_BYTES * (1 + rand_r(&seed) % 4));
        *block = mark;
        sched_yield();
        if (*block != mark)
            return NULL;
        off_heap_free(block);
    }
    return mark;
}

static void threads_never_share_a_block(void **state) {
    (void)state;
    pthread_t threads[3];
    for (uintptr_t i = 0; i < OFF_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, churn, (void *)(i + 1)), 0);
    for (size_t i = 0; i < OFF_COUNT(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    assert_int_equal(off_heap_measure().allocated_bytes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(large_blocks_are_counted_aligned_and_reused),
        cmocka_unit_test(the_cache_keeps_only_what_the_target_has_room_for),
        cmocka_unit_test(a_full_heap_makes_other_sizes_from_its_cached_pages),
        cmocka_unit_test(page_aligned_blocks_of_malloc_go_back_to_it),
        cmocka_unit_test(threads_never_share_a_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
