/* The GPU's heap on the mock, which reports races on physical memory, whichever addresses reach it. */
#include "runtime/heap/cuda_heap.h"
#include "tests/devices/gpu_fixture.h"

#include <cuda.h>
#include <stdlib.h>

#define PAGE (2 * OFF_MIB)

static off_cuda_heap *heap;
static int64_t budget_bytes;

static int open_heap(void **state) {
    (void)state;
    off_test_cuda_reset(OFF_TEST_LATE, 0);
    budget_bytes = 8 * PAGE;
    assert_ok(off_cuda_heap_open(0, budget_bytes, &heap, &err), err);
    return 0;
}

static int close_heap(void **state) {
    (void)state;
    off_cuda_heap_close(heap);
    heap = NULL;
    assert_string_equal(off_test_cuda_violations(), "");
    assert_int_equal(off_test_cuda_count("objects"), 0);
    assert_int_equal(off_test_cuda_count("context_depth"), 0);
    return 0;
}

static void write_on(void *stream, void *block, int64_t size_bytes) {
    off_test_cuda_launch(stream, &(off_test_range){block, size_bytes, 1}, 1, 0, NULL, 0);
}

/* Work on it is still queued when it is returned. */
static char *take(void *stream, int pages) {
    void *block;
    assert_ok(off_cuda_heap_allocate(heap, pages * PAGE, budget_bytes, stream, &block, &err), err);
    write_on(stream, block, pages * PAGE);
    return block;
}

static void give(void *block) {
    assert_true(off_cuda_heap_free(heap, block));
}

/* Leaves every other page of the budget free, and the rest in `kept`. */
static void fragment(char *kept[4]) {
    char *blocks[8];
    for (size_t i = 0; i < OFF_COUNT(blocks); i++)
        blocks[i] = take(NULL, 1);
    for (size_t i = 0; i < 4; i++) {
        give(blocks[2 * i]);
        kept[i] = blocks[2 * i + 1];
    }
}

static void give_all(char *kept[4]) {
    for (int i = 0; i < 4; i++)
        give(kept[i]);
}

static void scattered_pages_make_one_block_without_a_wait_and_again_without_a_call(void **state) {
    (void)state;
    char *kept[4];
    fragment(kept);
    void *block;
    assert_int_equal(off_cuda_heap_allocate(heap, 2 * PAGE, OFF_MAP_NOTHING, NULL, &block, &err), OFFRT_NO_MEMORY);
    assert_int_equal(off_cuda_heap_lack(heap, 6 * PAGE, budget_bytes), 2 * PAGE);
    give(take(NULL, 4));
    int64_t maps = off_test_cuda_count("cuMemMap"), queries = off_test_cuda_count("cuMemGetInfo");
    budget_bytes += PAGE;
    give(take(NULL, 4));
    assert_int_equal(off_test_cuda_count("cuMemMap"), maps);
    assert_int_equal(off_test_cuda_count("cuMemGetInfo"), queries);
    assert_int_equal(off_test_cuda_count("host_syncs") + off_test_cuda_count("cuEventRecord"), 0);
    assert_int_equal(off_cuda_heap_measure(heap).held_bytes, 8 * PAGE);
    give_all(kept);
}

static void a_longer_block_maps_only_what_an_idle_view_lacks(void **state) {
    (void)state;
    char *kept[4];
    fragment(kept);
    char *view = take(NULL, 3);
    give(view);
    int64_t maps = off_test_cuda_count("cuMemMap");
    assert_ptr_equal(take(NULL, 4), view);
    assert_int_equal(off_test_cuda_count("cuMemMap"), maps + 1);
    give(view);
    give_all(kept);
}

static void it_keeps_to_the_budget_and_to_the_card(void **state) {
    (void)state;
    void *block;
    assert_fails(off_cuda_heap_allocate(heap, budget_bytes + 1, budget_bytes, NULL, &block, &err), OFFRT_NO_MEMORY,
                 "no room");
    assert_int_equal(off_cuda_heap_allocate(heap, OFF_TEST_DEVICE_BYTES, INT64_MAX, NULL, &block, &err),
                     OFFRT_NO_MEMORY);
    assert_int_equal(off_cuda_heap_allocate(heap, INT64_MAX, INT64_MAX, NULL, &block, &err), OFFRT_NO_MEMORY);
    assert_int_equal(off_cuda_heap_lack(heap, OFF_TEST_DEVICE_BYTES, INT64_MAX), OFF_TEST_CONTEXT_BYTES);
    assert_int_equal(off_cuda_heap_measure(heap).held_bytes, 0);
}

static void a_card_that_gives_less_than_it_said_is_made_up_for_by_a_view(void **state) {
    (void)state;
    char *kept[4];
    fragment(kept);
    budget_bytes *= 2;
    off_test_cuda_fail("cuMemCreate", 1, -1, CUDA_ERROR_OUT_OF_MEMORY);
    give(take(NULL, 5));
    give_all(kept);
}

static void a_stream_waits_only_for_the_one_whose_pages_it_gets(void **state) {
    (void)state;
    void *side = off_test_cuda_create_stream(true);
    char *mine = take(NULL, 3), *wall = take(NULL, 1), *theirs = take(side, 2);
    give(mine);
    give(theirs);
    char *again = take(NULL, 2); /* although the other hole fits better */
    assert_ptr_equal(again, mine);
    assert_int_equal(off_test_cuda_count("cuStreamWaitEvent"), 0);
    assert_ptr_equal(take(NULL, 2), theirs);
    assert_int_equal(off_test_cuda_count("cuStreamWaitEvent"), 1);
    give(again);
    give(wall);
    give(theirs);
}

static void a_stream_does_not_wait_for_what_the_other_began_after_freeing(void **state) {
    (void)state;
    void *side = off_test_cuda_create_stream(true);
    char *mine = take(NULL, 4), *theirs = take(side, 4);
    give(theirs);
    off_test_cuda_launch(side, NULL, 0, 1, NULL, 0);
    theirs = take(NULL, 4);
    off_test_cuda_run(NULL, NULL, 0);
    assert_int_equal(off_test_cuda_count("queued"), 1);
    give(mine);
    give(theirs);
}

static void a_stream_that_is_gone_costs_one_wait_for_the_device(void **state) {
    (void)state;
    give(take(off_test_cuda_create_stream(true), 8));
    off_test_cuda_fail("cuEventRecord", 0, 1, CUDA_ERROR_INVALID_HANDLE);
    char *first = take(NULL, 4), *second = take(NULL, 4);
    assert_int_equal(off_test_cuda_count("host_syncs"), 1);
    assert_int_equal(off_test_cuda_count("cuEventRecord"), 1);
    give(first);
    give(second);
}

static void trimming_returns_what_is_free_and_spares_a_view_in_use(void **state) {
    (void)state;
    char *kept[4];
    fragment(kept);
    char *view = take(NULL, 3);
    give_all(kept);
    assert_ok(off_cuda_heap_trim(heap, &err), err);
    assert_int_equal(off_test_cuda_count("device_bytes"), OFF_TEST_CONTEXT_BYTES + 3 * PAGE);
    write_on(NULL, view, 3 * PAGE);
    give(view);
}

static void what_is_not_a_block_is_not_freed(void **state) {
    (void)state;
    char *block = take(NULL, 2);
    assert_false(off_cuda_heap_free(heap, &block));
    assert_false(off_cuda_heap_free(heap, block + PAGE));
    assert_false(off_cuda_heap_free(heap, block + 100 * PAGE));
    give(block);
    assert_false(off_cuda_heap_free(heap, block));
    assert_int_equal(off_cuda_heap_measure(heap).used_bytes, 0);
}

static void it_makes_do_with_fewer_addresses(void **state) {
    close_heap(state);
    off_test_cuda_fail("cuMemAddressReserve", 0, 4, CUDA_ERROR_OUT_OF_MEMORY);
    assert_ok(off_cuda_heap_open(0, budget_bytes, &heap, &err), err);
    char *kept[4];
    fragment(kept);
    give(take(NULL, 4));
    give_all(kept);
}

/* Grows, stitches and changes streams. */
static offrt_status open_and_use(void) {
    void *blocks[4] = {NULL}, *side = off_test_cuda_create_stream(true);
    offrt_status status = off_cuda_heap_open(0, 0, &heap, &err);
    for (int i = 0; i < 4 && status == OFFRT_OK; i++) {
        if (i == 3) {
            give(blocks[0]);
            give(blocks[2]);
        }
        int64_t size_bytes = i < 3 ? PAGE : 2 * PAGE;
        status = off_cuda_heap_allocate(heap, size_bytes, 3 * PAGE, i < 3 ? NULL : side, &blocks[i], &err);
        if (status == OFFRT_OK)
            write_on(i < 3 ? NULL : side, blocks[i], size_bytes);
    }
    for (int i = 0; heap && i < 4; i++)
        off_cuda_heap_free(heap, blocks[i]);
    return status == OFFRT_OK ? off_cuda_heap_trim(heap, &err) : status;
}

static void a_failure_of_any_one_call_leaks_nothing_and_allows_no_race(void **state) {
    const char *functions[] = {"cuDeviceGetAttribute",
                               "cuMemGetAllocationGranularity",
                               "cuMemAddressReserve",
                               "cuMemCreate",
                               "cuMemMap",
                               "cuMemSetAccess",
                               "cuMemUnmap",
                               "cuEventCreate",
                               "cuEventRecord",
                               "cuStreamWaitEvent",
                               "cuCtxSynchronize"};
    close_heap(state);
    for (size_t i = 0; i < OFF_COUNT(functions); i++) {
        int skip = 0;
        for (bool struck = true; struck; skip++) {
            off_test_cuda_reset(OFF_TEST_LATE, 0);
            off_test_cuda_fail(functions[i], skip, 1, CUDA_ERROR_UNKNOWN);
            if (open_and_use() != OFFRT_OK)
                assert_contains(err.message, functions[i]);
            struck = off_test_cuda_count(functions[i]) > skip;
            off_test_cuda_fail(functions[i], 0, 0, 0);
            close_heap(state);
        }
        assert_true(skip > 1);
    }
}

typedef struct held {
    void *block, *stream;
    int64_t size_bytes;
} held;

/* The heap has room exactly when it says that it lacks none. */
static void take_or_give(held *one, void *stream, int64_t size_bytes) {
    if (one->block) {
        write_on(one->stream, one->block, one->size_bytes);
        give(one->block);
        one->block = NULL;
        return;
    }
    bool lacks = off_cuda_heap_lack(heap, size_bytes, budget_bytes) > 0;
    *one = (held){NULL, stream, size_bytes};
    assert_int_equal(off_cuda_heap_allocate(heap, size_bytes, budget_bytes, stream, &one->block, &err),
                     lacks ? OFFRT_NO_MEMORY : OFFRT_OK);
    if (one->block)
        write_on(stream, one->block, size_bytes);
}

/* With few addresses, so that views run out. */
static void random_blocks_on_several_streams_never_race_or_exceed_the_budget(void **state) {
    int64_t recycled = 0;
    for (unsigned seed = 0; seed < 6; seed++) {
        close_heap(state);
        off_test_cuda_reset(seed % 3, seed);
        off_test_cuda_fail("cuMemAddressReserve", 0, 4, CUDA_ERROR_OUT_OF_MEMORY);
        assert_ok(off_cuda_heap_open(0, budget_bytes = 100 * PAGE, &heap, &err), err);
        void *streams[] = {NULL, off_test_cuda_create_stream(true), off_test_cuda_create_stream(true)};
        held blocks[16] = {0};
        unsigned random = seed;
        for (int round = 1; round <= 1000; round++) {
            held *one = &blocks[rand_r(&random) % OFF_COUNT(blocks)];
            void *stream = streams[rand_r(&random) % OFF_COUNT(streams)];
            take_or_give(one, stream, 1 + rand_r(&random) % (30 * PAGE));
            if (round == 100)
                assert_ok(off_cuda_heap_trim(heap, &err), err);
            assert_in_range(off_test_cuda_count("device_bytes") - OFF_TEST_CONTEXT_BYTES, 0, budget_bytes);
        }
        recycled += off_test_cuda_count("cuCtxSynchronize") > 1;
        for (size_t i = 0; i < OFF_COUNT(blocks); i++)
            off_cuda_heap_free(heap, blocks[i].block);
    }
    assert_true(recycled > 0);
}

static int64_t maps_in_step(unsigned random) {
    int64_t before = off_test_cuda_count("cuMemMap");
    held blocks[12] = {0};
    for (int round = 0; round < 80; round++) {
        held *one = &blocks[rand_r(&random) % OFF_COUNT(blocks)];
        take_or_give(one, NULL, 1 + rand_r(&random) % (30 * PAGE));
    }
    for (size_t i = 0; i < OFF_COUNT(blocks); i++)
        off_cuda_heap_free(heap, blocks[i].block);
    return off_test_cuda_count("cuMemMap") - before;
}

static void repeated_steps_that_free_their_blocks_stop_mapping(void **state) {
    for (unsigned seed = 0; seed < 8; seed++) {
        close_heap(state);
        assert_ok(off_cuda_heap_open(0, budget_bytes = 100 * PAGE, &heap, &err), err);
        for (int step = 0; step < 3; step++)
            maps_in_step(seed);
        assert_true(off_cuda_heap_measure(heap).stitch_count > 0);
        assert_int_equal(maps_in_step(seed), 0);
    }
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, open_heap, close_heap)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(scattered_pages_make_one_block_without_a_wait_and_again_without_a_call),
        CASE(a_longer_block_maps_only_what_an_idle_view_lacks),
        CASE(it_keeps_to_the_budget_and_to_the_card),
        CASE(a_card_that_gives_less_than_it_said_is_made_up_for_by_a_view),
        CASE(a_stream_waits_only_for_the_one_whose_pages_it_gets),
        CASE(a_stream_does_not_wait_for_what_the_other_began_after_freeing),
        CASE(a_stream_that_is_gone_costs_one_wait_for_the_device),
        CASE(trimming_returns_what_is_free_and_spares_a_view_in_use),
        CASE(what_is_not_a_block_is_not_freed),
        CASE(it_makes_do_with_fewer_addresses),
        CASE(a_failure_of_any_one_call_leaks_nothing_and_allows_no_race),
        CASE(random_blocks_on_several_streams_never_race_or_exceed_the_budget),
        CASE(repeated_steps_that_free_their_blocks_stop_mapping),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
