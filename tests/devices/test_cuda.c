/* The CUDA device's ordering. delete_waits.py checks that these tests miss no wait. */
#include "runtime/devices/cuda_lanes.h"
#include "runtime/devices/cuda_stalls.h"
#include "tests/devices/gpu_fixture.h"

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define SIZE 10000

/* Writes a block on one stream, evicts it, fetches it into a block that has just been freed, and reads it. */
static void evict_and_fetch(off_region home, int64_t size_bytes, void *writer, void *reader) {
    static int seed;
    char *block = off_test_cuda_malloc(writer, size_bytes);
    use_stream(writer);
    launch_fill(writer, block, size_bytes, ++seed);
    use_stream(reader);
    copy(OFF_OUT, block, home, size_bytes);
    off_test_cuda_free(block);
    block = off_test_cuda_malloc(writer, size_bytes);
    copy(OFF_IN, block, home, size_bytes);
    launch_check(reader, block, size_bytes, seed);
    assert_ok(device->ops->join(device, &err), err);
    off_test_cuda_free(block);
}

static void the_host_tier_never_blocks_the_host(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    evict_and_fetch(home, SIZE, NULL, NULL);
    evict_and_fetch(home, SIZE, NULL, NULL);
    assert_int_equal(off_test_cuda_count("host_syncs"), 0);
    assert_int_equal(off_test_cuda_count("queued"), 12);
    assert_int_equal(off_test_cuda_count("bytes_out"), 2 * SIZE);
}

static void the_disk_tier_is_staged_in_chunks_by_its_workers(void **state) {
    (void)state;
    const int64_t size = OFF_DISK_CHUNK_BYTES + SIZE;
    off_region home = grow(OFF_TIER_DISK, size);
    assert_null(home.device_address);
    evict_and_fetch(home, size, NULL, NULL);
    assert_int_equal(off_test_cuda_count("cuMemcpyDtoHAsync"), 2);
    assert_int_equal(off_test_cuda_count("thread_syncs"), 0);
}

static void copies_are_ordered_against_every_stream(void **state) {
    (void)state;
    void *one = off_test_cuda_create_stream(true), *other = off_test_cuda_create_stream(true);
    for (off_tier tier = 0; tier < OFF_TIERS; tier++) {
        off_region home = grow(tier, SIZE);
        evict_and_fetch(home, SIZE, one, other);
        evict_and_fetch(home, SIZE, other, CU_STREAM_LEGACY);
        evict_and_fetch(home, SIZE, NULL, one);
    }
}

static void a_block_is_reused_only_after_its_readers_on_other_streams(void **state) {
    (void)state;
    void *reader = off_test_cuda_create_stream(true);
    char *block = off_test_cuda_malloc(NULL, SIZE);
    launch_fill(NULL, block, SIZE, 1);
    use_stream(reader);
    launch_check(reader, block, SIZE, 1);
    use_stream(NULL);
    assert_ok(device->ops->join(device, &err), err);
    off_test_cuda_free(block);
}

static void a_stream_named_late_follows_the_finished_transfers(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    char *block = off_test_cuda_malloc(NULL, SIZE);
    fill(home.address, SIZE, 1);
    copy(OFF_IN, block, home, SIZE);
    void *late = off_test_cuda_create_stream(true);
    use_stream(late);
    launch_check(late, block, SIZE, 1);
}

static void a_home_is_overwritten_only_after_its_fetch_and_its_readers(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    char *first = off_test_cuda_malloc(NULL, SIZE), *second = off_test_cuda_malloc(NULL, SIZE);
    fill(home.address, SIZE, 1);
    launch_fill(NULL, second, SIZE, 2);
    copy(OFF_IN, first, home, SIZE);
    launch_check(NULL, home.device_address, SIZE, 1);
    copy(OFF_OUT, second, home, SIZE);
    launch_check(NULL, first, SIZE, 1);
    launch_check(NULL, home.device_address, SIZE, 2); /* still queued when the device is closed */
}

static void the_host_may_read_a_home_after_synchronising(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    char *block = off_test_cuda_malloc(NULL, SIZE);
    launch_fill(NULL, block, SIZE, 1);
    copy(OFF_OUT, block, home, SIZE);
    synchronize();
    off_test_cuda_host_access(home.address, SIZE, false);
    assert_true(is_filled(home.address, SIZE, 1));
}

static void pass_a_sign(void) {
    off_sign *sign;
    assert_ok(device->ops->post_sign(device, &sign, &err), err);
    assert_ok(device->ops->await_sign(device, sign, &err), err);
}

static void the_host_may_read_a_home_after_a_sign(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    char *block = off_test_cuda_malloc(NULL, SIZE);
    launch_fill(NULL, block, SIZE, 1);
    off_transfer *store = start(OFF_OUT, block, home, SIZE);
    pass_a_sign();
    off_test_cuda_host_access(home.address, SIZE, false);
    assert_true(is_filled(home.address, SIZE, 1));
    assert_ok(device->ops->finish(device, store, &err), err);
    launch_fill(NULL, home.device_address, SIZE, 2);
    pass_a_sign();
    off_test_cuda_host_access(home.address, SIZE, false);
    assert_true(is_filled(home.address, SIZE, 2));
}

static void own_memory_is_freed_only_after_its_copies(void **state) {
    (void)state;
    copy(OFF_IN, allocate(SIZE), grow(OFF_TIER_HOST, SIZE), SIZE);
    assert_int_equal(off_test_cuda_count("queued"), 1);
}

static void compute_for(double seconds) {
    off_test_cuda_launch(NULL, NULL, 0, seconds, NULL, 0);
}

static void copies_overlap_compute_and_each_other_and_only_the_rest_is_a_stall(void **state) {
    (void)state;
    const int64_t size = (int64_t)(0.001 * OFF_TEST_BYTES_PER_S);
    off_region homes[] = {grow(OFF_TIER_HOST, size), grow(OFF_TIER_HOST, size)};
    char *blocks[] = {allocate(size), allocate(size)};
    const double compute_s[] = {0.002, 0.00025};
    for (size_t i = 0; i < OFF_COUNT(compute_s); i++) {
        off_transfer *out = start(OFF_OUT, blocks[0], homes[0], size), *in = start(OFF_IN, blocks[1], homes[1], size);
        compute_for(compute_s[i]);
        finish(out);
        finish(in);
    }
    assert_int_equal(device->ops->stalls(device).count, 0); /* not known yet */
    assert_int_equal(off_test_cuda_count("host_syncs"), 0);
    synchronize();
    off_stalls stalls = device->ops->stalls(device);
    assert_int_equal(stalls.count, 1);
    assert_float_equal(stalls.seconds, 0.00075, 1e-7);
}

static void stamps_and_spans_tell_when_the_gpu_got_there(void **state) {
    (void)state;
    const int64_t size = (int64_t)(0.0001 * OFF_TEST_BYTES_PER_S);
    off_copy timed = {OFF_OUT, allocate(size), grow(OFF_TIER_HOST, size), size, NULL};
    for (int round = 0; round < 2; round++) {
        int64_t first_ns = 0, span_ns[2] = {0}, last_ns = 0, syncs = off_test_cuda_count("host_syncs");
        off_transfer *transfer;
        timed.span_ns = span_ns;
        device->ops->stamp(device, &first_ns);
        compute_for(0.002);
        assert_ok(device->ops->start(device, &timed, &transfer, &err), err);
        compute_for(1000); /* A float holds so many milliseconds only to 60 microseconds. */
        finish(transfer);
        device->ops->stamp(device, &last_ns);
        assert_int_equal(off_test_cuda_count("host_syncs"), syncs);
        int64_t before_ns = off_now_ns();
        device->ops->read_stamps(device);
        assert_in_range(last_ns, before_ns, off_now_ns());
        assert_in_range(span_ns[0] - first_ns, 1999000, 2001000);
        assert_in_range(span_ns[1] - span_ns[0], 99000, 101000);
    }
}

enum { ROW = 8 };

/* Evicts or fetches a row of blocks in one batch. */
static void start_row(off_direction way, char *blocks, off_region homes, int64_t size_bytes, off_transfer **out) {
    device->ops->begin_batch(device);
    for (int i = 0; i < ROW; i++)
        out[i] = start(way, blocks + i * size_bytes, home_at(homes, i * size_bytes), size_bytes);
}

static void finish_row(off_transfer **transfers) {
    for (int i = ROW; i-- > 0;)
        finish(transfers[i]);
}

static void copies_in_a_batch_share_their_waits_and_small_ones_their_events(void **state) {
    (void)state;
    const int64_t size = OFF_GROUP_BYTES / (ROW / 2);
    off_region homes = grow(OFF_TIER_HOST, ROW * size);
    char *blocks = allocate(ROW * size);
    off_transfer *transfers[ROW];
    start_row(OFF_OUT, blocks, homes, size, transfers);
    assert_ok(device->ops->end_batch(device, &err), err);
    assert_int_equal(off_test_cuda_count("cuEventRecord"), 1 + 2);
    finish_row(transfers);
    assert_int_equal(off_test_cuda_count("cuStreamWaitEvent"), 1 + 1);
}

static int64_t driver_calls(void) {
    const char *names[] = {"cuEventRecord",      "cuStreamWaitEvent", "cuEventQuery",     "cuEventElapsedTime",
                           "cuEventSynchronize", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"};
    int64_t total = 0;
    for (size_t i = 0; i < OFF_COUNT(names); i++)
        total += off_test_cuda_count(names[i]);
    return total;
}

/* Starts a row of copies of a millisecond each at one tick, and waits for them at the next. Gives the driver calls. */
static int64_t two_ticks(int64_t (*copies_ns)[2], int64_t (*waits_ns)[2]) {
    const int64_t size = (int64_t)(0.001 * OFF_TEST_BYTES_PER_S), stride = off_round_up(size, OFF_HOME_ALIGN);
    off_region homes = grow(OFF_TIER_HOST, ROW * stride);
    char *blocks = allocate(ROW * size);
    off_transfer *transfers[ROW];
    int64_t before = driver_calls();
    device->ops->begin_batch(device);
    for (int i = 0; i < ROW; i++) {
        off_copy one = {i % 2, blocks + i * size, home_at(homes, i * stride), size, copies_ns ? copies_ns[i] : NULL};
        assert_ok(device->ops->start(device, &one, &transfers[i], &err), err);
    }
    assert_ok(device->ops->end_batch(device, &err), err);
    compute_for(0.0005);
    device->ops->begin_batch(device);
    for (int i = 0; i < ROW; i++) {
        if (waits_ns)
            device->ops->stamp(device, &waits_ns[i][0]);
        finish(transfers[i]);
        if (waits_ns)
            device->ops->stamp(device, &waits_ns[i][1]);
    }
    assert_ok(device->ops->end_batch(device, &err), err);
    return driver_calls() - before;
}

static void timing_copies_and_waits_takes_no_driver_call(void **state) {
    (void)state;
    int64_t copies_ns[ROW][2] = {0}, waits_ns[ROW][2] = {0};
    const int groups = ROW / 2, marks_on_compute = 2;
    assert_int_equal(two_ticks(NULL, NULL), ROW + 2 * groups + marks_on_compute + OFF_DIRECTIONS);
    reopen_gpu(OFF_TEST_LATE, 0);
    assert_int_equal(two_ticks(copies_ns, waits_ns), ROW + 2 * groups + marks_on_compute + OFF_DIRECTIONS);
    device->ops->read_stamps(device);
    const double stalls_ms[ROW] = {1.5, 0, 0, 0, 2, 0, 0, 0};
    for (int i = 0; i < ROW; i++) {
        int earlier_in_lane = i / 2;
        assert_float_equal((double)(copies_ns[i][0] - copies_ns[0][0]) * 1e-6, earlier_in_lane, 1e-3);
        assert_float_equal((double)(copies_ns[i][1] - copies_ns[i][0]) * 1e-6, 1, 1e-3);
        assert_float_equal((double)(waits_ns[i][1] - waits_ns[i][0]) * 1e-6, stalls_ms[i], 1e-3);
    }
    off_stalls stalls = device->ops->stalls(device);
    assert_int_equal(stalls.count, 2);
    assert_float_equal(stalls.seconds, 0.0035, 1e-6);
}

static void a_wait_covers_the_earlier_copies_of_its_lane(void **state) {
    (void)state;
    off_transfer *transfers[ROW];
    off_region homes = grow(OFF_TIER_HOST, ROW * OFF_HOME_ALIGN);
    char *blocks = allocate(ROW * OFF_HOME_ALIGN);
    fill(homes.address, OFF_HOME_ALIGN, 1);
    for (int i = 0; i < ROW; i++)
        transfers[i] = start(OFF_IN, blocks + i * OFF_HOME_ALIGN, home_at(homes, i * OFF_HOME_ALIGN), OFF_HOME_ALIGN);
    finish_row(transfers);
    assert_int_equal(off_test_cuda_count("cuStreamWaitEvent"), ROW + 1);
    launch_check(NULL, blocks, OFF_HOME_ALIGN, 1);
}

static void a_copy_larger_than_a_turn_is_awaited_whole(void **state) {
    (void)state;
    const int64_t size = OFF_TURN_BYTES + SIZE;
    char *block = allocate(size);
    copy(OFF_IN, block, grow(OFF_TIER_HOST, size), size);
    off_test_cuda_launch(NULL, &(off_test_range){block, size, 0}, 1, 0, NULL, 0);
}

static void a_context_that_is_current_is_not_pushed(void **state) {
    (void)state;
    CUcontext context;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    assert_int_equal(cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
    assert_int_equal(cuCtxPushCurrent(context), CUDA_SUCCESS);
    int64_t pushes = off_test_cuda_count("cuCtxPushCurrent");
    evict_and_fetch(home, SIZE, NULL, NULL);
    assert_int_equal(off_test_cuda_count("cuCtxPushCurrent"), pushes);
    assert_int_equal(cuCtxPopCurrent(&context), CUDA_SUCCESS);
    assert_int_equal(cuDevicePrimaryCtxRelease(0), CUDA_SUCCESS);
}

static void a_batch_that_fails_to_end_leaves_no_copy_running(void **state) {
    (void)state;
    off_transfer *transfers[ROW];
    start_row(OFF_IN, allocate(ROW * OFF_HOME_ALIGN), grow(OFF_TIER_HOST, ROW * OFF_HOME_ALIGN), OFF_HOME_ALIGN,
              transfers);
    off_test_cuda_fail("cuEventRecord", 1, 1, CUDA_ERROR_UNKNOWN);
    assert_fails(device->ops->end_batch(device, &err), OFFRT_DEVICE, "cuEventRecord");
    assert_int_equal(off_test_cuda_count("queued"), 0);
    assert_true(device->ops->ended(device, transfers[0]));
    finish_row(transfers);
}

static void a_copy_that_cannot_start_in_a_batch_fails_alone_when_it_is_finished(void **state) {
    (void)state;
    off_transfer *transfers[ROW];
    char *blocks = allocate(ROW * OFF_HOME_ALIGN);
    off_region homes = grow(OFF_TIER_HOST, ROW * OFF_HOME_ALIGN);
    fill(homes.address, OFF_HOME_ALIGN, 1);
    start_row(OFF_IN, blocks, homes, OFF_HOME_ALIGN, transfers);
    off_test_cuda_fail("cuMemcpyHtoDAsync", 3, 1, CUDA_ERROR_UNKNOWN);
    assert_ok(device->ops->end_batch(device, &err), err);
    for (int i = 0; i < ROW; i++)
        assert_int_equal(device->ops->finish(device, transfers[i], &err), i == 3 ? OFFRT_DEVICE : OFFRT_OK);
    assert_contains(err.message, "cuMemcpyHtoDAsync");
    launch_check(NULL, blocks, OFF_HOME_ALIGN, 1);
}

/* A transfer whose end cannot be recorded or awaited must not go on using the block. */
static void a_copy_is_over_when_its_failure_is_reported(void **state) {
    (void)state;
    const struct {
        const char *function;
        off_tier tier;
        int skip;
    } faults[] = {{"cuEventRecord", OFF_TIER_HOST, 1},
                  {"cuStreamWaitEvent", OFF_TIER_HOST, 1},
                  {"cuEventSynchronize", OFF_TIER_DISK, 1}};
    for (size_t i = 0; i < OFF_COUNT(faults); i++) {
        off_region home = grow(faults[i].tier, SIZE);
        char *block = off_test_cuda_malloc(NULL, SIZE);
        off_test_cuda_fail(faults[i].function, faults[i].skip, 1, CUDA_ERROR_UNKNOWN);
        assert_fails(try_copy(OFF_IN, block, home, SIZE), OFFRT_DEVICE, faults[i].function);
        assert_int_equal(off_test_cuda_count("bytes_in"), (i + 1) * SIZE);
        off_test_cuda_free(block);
    }
}

static atomic_bool read_began;

static void read_slowly(off_direction direction, const void *data, int64_t size_bytes, int64_t offset) {
    (void)direction, (void)data, (void)size_bytes, (void)offset;
    usleep(50000);
    read_began = true;
}

static void a_lost_context_still_waits_for_the_disk_workers(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_DISK, SIZE);
    io_observe(read_slowly);
    off_transfer *transfer = start(OFF_IN, off_test_cuda_malloc(NULL, SIZE), home, SIZE);
    off_test_cuda_fail("cuCtxPushCurrent", 0, -1, CUDA_ERROR_INVALID_CONTEXT);
    assert_fails(device->ops->finish(device, transfer, &err), OFFRT_DEVICE, "cuCtxPushCurrent");
    assert_true(read_began);
    off_test_cuda_fail("cuCtxPushCurrent", 0, 0, 0);
}

/* A client that keeps several buffers moving at random, on several streams. */
typedef struct buffer {
    off_region home;
    char *block; /* NULL while evicted */
    off_transfer *transfer;
    off_direction direction;
    int64_t seed;
} buffer;

typedef struct client {
    buffer buffers[8];
    void *streams[3];
    unsigned random;
} client;

static void end_transfer(buffer *moving) {
    finish(moving->transfer);
    moving->transfer = NULL;
    if (moving->direction == OFF_OUT) {
        assert_ok(device->ops->join(device, &err), err);
        off_test_cuda_free(moving->block);
        moving->block = NULL;
    }
}

static void advance(client *self) {
    buffer *chosen = &self->buffers[rand_r(&self->random) % OFF_COUNT(self->buffers)];
    void *stream = self->streams[rand_r(&self->random) % OFF_COUNT(self->streams)];
    int batch = rand_r(&self->random) % 8;
    if (batch == 0)
        device->ops->begin_batch(device);
    else if (batch == 1)
        assert_ok(device->ops->end_batch(device, &err), err);
    use_stream(stream);
    if (chosen->transfer) {
        end_transfer(chosen);
        return;
    }
    chosen->direction = chosen->block ? OFF_OUT : OFF_IN;
    if (chosen->block) {
        launch_check(stream, chosen->block, SIZE, chosen->seed);
        launch_fill(stream, chosen->block, SIZE, chosen->seed = rand_r(&self->random) % 100000);
    } else {
        chosen->block = off_test_cuda_malloc(stream, SIZE);
    }
    chosen->transfer = start(chosen->direction, chosen->block, chosen->home, SIZE);
}

static void *advance_a_while(void *self) {
    for (int i = 0; i < 40; i++)
        advance(self);
    return NULL;
}

static void random_traffic_from_several_threads_is_exact_under_every_schedule(void **state) {
    (void)state;
    for (unsigned seed = 0; seed < 12; seed++) {
        reopen_gpu(seed % 3, seed);
        client self = {.streams = {NULL, off_test_cuda_create_stream(true), off_test_cuda_create_stream(seed % 2 == 1)},
                       .random = seed};
        for (size_t i = 0; i < OFF_COUNT(self.buffers); i++) {
            self.buffers[i].home = grow(i < seed % 4 ? OFF_TIER_DISK : OFF_TIER_HOST, SIZE);
            fill(self.buffers[i].home.address, SIZE, 0);
        }
        for (int round = 0; round < 3; round++) {
            pthread_t autograd; /* which has no current context */
            advance_a_while(&self);
            assert_int_equal(pthread_create(&autograd, NULL, advance_a_while, &self), 0);
            pthread_join(autograd, NULL);
        }
        for (size_t i = 0; i < OFF_COUNT(self.buffers); i++)
            if (self.buffers[i].transfer)
                end_transfer(&self.buffers[i]);
        assert_true(off_test_cuda_count("bytes_out") > 0);
    }
}

static void events_are_pooled(void **state) {
    (void)state;
    off_region home = grow(OFF_TIER_HOST, SIZE);
    int64_t created[2];
    for (size_t pass = 0; pass < OFF_COUNT(created); pass++) {
        for (int step = 0; step < OFF_WAITS_AT_ONCE; step++) {
            evict_and_fetch(home, SIZE, NULL, NULL);
            synchronize();
        }
        created[pass] = off_test_cuda_count("cuEventCreate");
    }
    assert_int_equal(created[1], created[0]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        GPU_TEST(the_host_tier_never_blocks_the_host),
        GPU_TEST(the_disk_tier_is_staged_in_chunks_by_its_workers),
        GPU_TEST(copies_are_ordered_against_every_stream),
        GPU_TEST(a_block_is_reused_only_after_its_readers_on_other_streams),
        GPU_TEST(a_stream_named_late_follows_the_finished_transfers),
        GPU_TEST(a_home_is_overwritten_only_after_its_fetch_and_its_readers),
        GPU_TEST(the_host_may_read_a_home_after_synchronising),
        GPU_TEST(the_host_may_read_a_home_after_a_sign),
        GPU_TEST(own_memory_is_freed_only_after_its_copies),
        GPU_TEST(copies_overlap_compute_and_each_other_and_only_the_rest_is_a_stall),
        GPU_TEST(stamps_and_spans_tell_when_the_gpu_got_there),
        GPU_TEST(copies_in_a_batch_share_their_waits_and_small_ones_their_events),
        GPU_TEST(timing_copies_and_waits_takes_no_driver_call),
        GPU_TEST(a_wait_covers_the_earlier_copies_of_its_lane),
        GPU_TEST(a_copy_larger_than_a_turn_is_awaited_whole),
        GPU_TEST(a_context_that_is_current_is_not_pushed),
        GPU_TEST(a_batch_that_fails_to_end_leaves_no_copy_running),
        GPU_TEST(a_copy_that_cannot_start_in_a_batch_fails_alone_when_it_is_finished),
        GPU_TEST(a_copy_is_over_when_its_failure_is_reported),
        GPU_TEST(a_lost_context_still_waits_for_the_disk_workers),
        GPU_TEST(random_traffic_from_several_threads_is_exact_under_every_schedule),
        GPU_TEST(events_are_pooled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
