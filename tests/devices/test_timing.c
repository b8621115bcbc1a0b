/* A GPU's intervals without CUPTI. The test driver's clock stands still while the host runs, so times are exact. */
#include "tests/devices/gpu_fixture.h"

#include "profiler/recorder/host_times.h"
#include "profiler/recorder/timing.h"

#include <cuda.h>

#define TICKS 40
#define STEPS 5
#define WAITING_TICK 7
#define KERNEL_S 0.004

static off_timing timing;
static off_traced_tick ticks[TICKS];

static int open_timing(void **state) {
    open_gpu(state);
    timing = (off_timing){0};
    off_timing_start(&timing, device, true);
    return 0;
}

static int close_timing(void **state) {
    off_timing_close(&timing);
    return close_gpu(state);
}

#define TIMING_TEST(name) cmocka_unit_test_setup_teardown(name, open_timing, close_timing)

static void launch(void *stream, double seconds) {
    off_test_cuda_launch(stream, NULL, 0, seconds, NULL, 0);
}

static void run_step(void (*interval)(int t)) {
    for (int t = 0; t < TICKS; t++) {
        ticks[t] = (off_traced_tick){.kind = OFFRT_TICK_ENTER, .label = t};
        launch(NULL, 1); /* the recording's own work */
        assert_ok(off_timing_begin(&timing, &ticks[t], OFF_TIMED, &err), err);
        interval(t);
        assert_ok(off_timing_end(&timing, &ticks[t], &err), err);
    }
    assert_ok(off_timing_collect(&timing, &(off_traced_step){.ticks = {ticks, TICKS, TICKS}}, &err), err);
}

static void compute(int t) {
    launch(NULL, t * KERNEL_S);
}

static void each_interval_gets_its_own_kernels(void **state) {
    (void)state;
    run_step(compute);
    for (int t = 0; t < TICKS; t++) {
        assert_float_equal(ticks[t].interval.compute_s, t * KERNEL_S, 1e-6);
        assert_false(ticks[t].blurred || ticks[t].interval.syncs);
    }
}

static void compute_on_two_streams(int t) {
    static void *other;
    if (t == 0)
        use_stream(other = off_test_cuda_create_stream(1));
    use_stream(NULL);
    launch(NULL, KERNEL_S);
    launch(other, 2 * KERNEL_S);
}

static void streams_that_overlap_count_once(void **state) {
    (void)state;
    run_step(compute_on_two_streams);
    for (int t = 0; t < TICKS; t++)
        assert_float_equal(ticks[t].interval.compute_s, 2 * KERNEL_S, 1e-6);
}

static void compute_begins_a_lap_only_after_its_lead(void **state) {
    (void)state;
    bool led, caught_up;
    int64_t before_ns = 0, after_ns = 0;
    assert_ok(device->ops->begin_lap(device, 1e-3, &led, &err), err);
    synchronize();
    device->ops->stamp(device, &before_ns);
    assert_ok(device->ops->begin_lap(device, 0.02, &led, &err), err);
    device->ops->stamp(device, &after_ns);
    assert_ok(device->ops->end_lap(device, &caught_up, &err), err);
    device->ops->read_stamps(device);
    assert_true(led && !caught_up);
    assert_in_range(after_ns - before_ns, 20000000, 22000000);
}

static void a_lead_that_is_still_queued_serves_again(void **state) {
    (void)state;
    bool led, caught_up;
    int64_t bytes = 0, syncs = 0;
    for (int lap = 0; lap < 8; lap++) {
        assert_ok(device->ops->begin_lap(device, 1e-3, &led, &err), err);
        assert_ok(device->ops->end_lap(device, &caught_up, &err), err);
        if (lap == 1)
            bytes = off_test_cuda_count("bytes_in"), syncs = off_test_cuda_count("host_syncs");
    }
    assert_int_equal(off_test_cuda_count("bytes_in"), bytes);
    assert_int_equal(off_test_cuda_count("host_syncs"), syncs);
}

static void wait_once(int t) {
    launch(NULL, KERNEL_S);
    if (t == WAITING_TICK)
        synchronize();
    launch(NULL, KERNEL_S);
}

static void a_wait_is_found_where_it_is(void **state) {
    (void)state;
    for (int step = 0; step < STEPS; step++) {
        run_step(wait_once);
        for (int t = 0; step > 0 && t < TICKS; t++) {
            assert_int_equal(ticks[t].interval.syncs, t == WAITING_TICK);
            assert_float_equal(ticks[t].interval.compute_s, 2 * KERNEL_S, 1e-6);
        }
    }
}

static void without_pinned_memory_the_host_waits_instead(void **state) {
    (void)state;
    off_test_cuda_fail("cuMemHostRegister", 0, -1, CUDA_ERROR_OUT_OF_MEMORY);
    for (int step = 0; step < STEPS; step++)
        run_step(compute);
    assert_int_equal(off_test_cuda_count("bytes_in"), 0);
    assert_float_equal(ticks[3].interval.compute_s, 3 * KERNEL_S, 1e-6);
    assert_true(ticks[3].blurred && !ticks[3].interval.syncs);
}

/* A visit in which the host needs `host_s` of its own, and then perhaps waits. */
static bool visit(off_lead *lead, double host_s, bool waits) {
    double lead_s = off_lead_wanted_s(lead);
    bool caught_up = waits || host_s >= lead_s;
    off_lead_learn(lead, lead_s > 0, caught_up, waits && lead_s > host_s ? lead_s : host_s);
    return caught_up;
}

static void a_slow_or_noisy_host_gets_a_longer_lead_and_is_not_taken_to_wait(void **state) {
    (void)state;
    off_lead slow = {0}, noisy = {0};
    visit(&slow, 3, false);
    visit(&slow, 0.05, false);
    assert_false(visit(&slow, 0.05, false) || off_lead_shows_waits(&slow));
    for (int step = 0; step < 2 * STEPS; step++) {
        assert_int_equal(visit(&noisy, step % 2 ? 0.01 : 1e-4, false), step % 2);
        assert_false(off_lead_shows_waits(&noisy));
    }
}

static void the_lead_before_a_wait_stays_short_and_out_of_the_hosts_time(void **state) {
    (void)state;
    off_lead lead = {0};
    for (int step = 0; step < 100; step++) {
        visit(&lead, 0.002, true);
        assert_true(off_lead_wanted_s(&lead) < 0.02);
    }
    assert_true(off_lead_shows_waits(&lead));
    assert_float_equal(lead.bare_s, 0.002, 1e-9);
}

static off_traced_tick timed_us(offrt_tick_kind kind, double compute_us, double host_us) {
    return (off_traced_tick){.kind = kind, .interval = {.compute_s = compute_us * 1e-6, .host_s = host_us * 1e-6}};
}

static void assert_settled_us(off_traced_tick *step, size_t count, const double *host_us) {
    off_host_times_settle(step, count);
    for (size_t t = 0; t < count; t++)
        assert_float_equal(step[t].interval.host_s * 1e6, host_us[t], 1e-3);
}

static void what_an_empty_interval_takes_is_no_part_of_a_plain_run(void **state) {
    (void)state;
    off_traced_tick step[] = {timed_us(OFFRT_TICK_SAVE, 0, 60), timed_us(OFFRT_TICK_SAVE, 0, 140),
                              timed_us(OFFRT_TICK_SAVE, 5, 800), timed_us(OFFRT_TICK_STEP, 0, 50000)};
    /* 4 times 100, out of the 2000 that are within reach. Loading the batch stays. */
    assert_settled_us(step, OFF_COUNT(step), (double[]){48, 112, 640, 49800});
}

static void slices_hold_the_gpu_up_only_with_work_of_the_scripts(void **state) {
    (void)state;
    off_traced_tick step[] = {timed_us(OFFRT_TICK_UPDATE, 80, 400), timed_us(OFFRT_TICK_UPDATE, 80, 50),
                              timed_us(OFFRT_TICK_OPERATION, 80, 9000), timed_us(OFFRT_TICK_ENTER, 80, 400)};
    assert_settled_us(step, OFF_COUNT(step), (double[]){80, 50, 8000, 400});
}

static void work_before_a_wait_overlaps_the_gpus_queue(void **state) {
    (void)state;
    off_traced_tick step[] = {timed_us(OFFRT_TICK_STEP, 5, 900), timed_us(OFFRT_TICK_ENTER, 5, 10),
                              timed_us(OFFRT_TICK_EXIT, 5, 20)};
    step[0].interval.syncs = true;
    step[0].early_s = 700e-6;
    assert_settled_us(step, OFF_COUNT(step), (double[]){200, 10, 720});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TIMING_TEST(each_interval_gets_its_own_kernels),
        TIMING_TEST(streams_that_overlap_count_once),
        GPU_TEST(compute_begins_a_lap_only_after_its_lead),
        GPU_TEST(a_lead_that_is_still_queued_serves_again),
        TIMING_TEST(a_wait_is_found_where_it_is),
        TIMING_TEST(without_pinned_memory_the_host_waits_instead),
        cmocka_unit_test(a_slow_or_noisy_host_gets_a_longer_lead_and_is_not_taken_to_wait),
        cmocka_unit_test(what_an_empty_interval_takes_is_no_part_of_a_plain_run),
        cmocka_unit_test(slices_hold_the_gpu_up_only_with_work_of_the_scripts),
        cmocka_unit_test(work_before_a_wait_overlaps_the_gpus_queue),
        cmocka_unit_test(the_lead_before_a_wait_stays_short_and_out_of_the_hosts_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
