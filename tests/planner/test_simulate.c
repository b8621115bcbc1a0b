/* Tiny cases whose times can be worked out by hand, and the data structures against naive ones. */
#include "planner/model/host_cost.h"
#include "planner/model/simulate.h"
#include "planner/search/booking.h"
#include "planner/search/variant.h"
#include "tests/planner/profiles.h"
#include "tests/testing.h"

#define assert_seconds(actual, expected) assert_float_equal((actual), (expected), 1e-5)

/* Three intervals of `compute_s` and an empty one, and two buffers of 1 GiB, which take 1 s to copy. */
static off_profile three_intervals(off_device_kind device, double compute_s) {
    off_profile profile = new_profile(device);
    for (int t = 0; t < 3; t++)
        add_tick(&profile, OFFRT_TICK_ENTER, 0, compute_s);
    add_buffer(&profile, OFFRT_STATE, "first", OFF_GIB, -1);
    add_buffer(&profile, OFFRT_STATE, "second", OFF_GIB, -1);
    finish_profile(&profile);
    return profile;
}

/* Starts the first `count` copies at tick 0, one for each buffer, and finishes them at tick 2. */
static off_timing play(const off_profile *profile, int8_t tier, int32_t count, off_action_kind first,
                       off_action_kind second) {
    off_action actions[4];
    for (int32_t b = 0; b < count; b++) {
        actions[b] = (off_action){b ? second : first, b};
        actions[count + b] = (off_action){actions[b].kind == OFF_STORE ? OFF_RELEASE : OFF_WAIT, b};
    }
    off_script script = {(int8_t[]){tier, tier}, actions, (int32_t[]){0, count, count, 2 * count, 2 * count}};
    off_problem problem;
    offrt_error err;
    assert_ok(off_problem_init(&problem, profile, (off_repeat){0}, 0, &err), err);
    off_timing timing = off_simulate(off_simulator_new(&problem, &problem.pool), &script, (off_conditions){8, 1, 1});
    off_problem_free(&problem);
    return timing;
}

static void copies_overlap_compute_and_queue_behind_each_other(void **state) {
    (void)state;
    off_profile profile = three_intervals(OFF_DEVICE_CPU, 0.75);
    assert_seconds(play(&profile, OFF_TIER_DISK, 1, OFF_FETCH, OFF_FETCH).step_s, 2.25);
    off_timing queued = play(&profile, OFF_TIER_DISK, 2, OFF_FETCH, OFF_FETCH);
    assert_seconds(queued.step_s, 2.75);
    assert_seconds(queued.stall_s, 0.5);
    profile.links[OFF_TIER_DISK].latency_s[OFF_IN] = 0.1;
    assert_seconds(play(&profile, OFF_TIER_DISK, 2, OFF_FETCH, OFF_FETCH).step_s, 2.95);
    off_profile_free(&profile);
}

static void duplex_rates_apply_only_while_both_directions_are_busy(void **state) {
    (void)state;
    off_profile profile = three_intervals(OFF_DEVICE_CPU, 0);
    set_link(&profile, OFF_TIER_DISK, OFF_GIB, 2 * OFF_GIB, 0.5);
    /* The fetch takes 1 s at half speed. By then half of the store is done, and the rest takes 0.5 s. */
    assert_seconds(play(&profile, OFF_TIER_DISK, 2, OFF_STORE, OFF_FETCH).step_s, 1.5);
    off_profile_free(&profile);
}

static void copies_steal_from_compute_but_not_from_stalls(void **state) {
    (void)state;
    for (int busy = 0; busy < 2; busy++) {
        off_profile profile = three_intervals(OFF_DEVICE_CPU, busy);
        profile.links[OFF_TIER_DISK].compute_s_per_byte[OFF_OUT] = 0.2 / OFF_GIB;
        assert_seconds(play(&profile, OFF_TIER_DISK, 1, OFF_STORE, OFF_STORE).step_s, busy ? 3.2 : 1);
        off_profile_free(&profile);
    }
}

static void only_the_disk_blocks_a_host_that_runs_ahead(void **state) {
    (void)state;
    off_profile profile = three_intervals(OFF_DEVICE_CUDA, 0.1);
    profile.intervals[2].host_s = 0.6;
    profile.intervals[3].syncs = true;
    /* The host launches the last interval's work during the wait, unless it has to wait too. */
    assert_float_equal(play(&profile, OFF_TIER_HOST, 1, OFF_FETCH, OFF_FETCH).step_s, 1.1, 1e-3);
    assert_float_equal(play(&profile, OFF_TIER_DISK, 1, OFF_FETCH, OFF_FETCH).step_s, 1.6, 1e-3);
    assert_seconds(play(&profile, OFF_TIER_HOST, 0, OFF_FETCH, OFF_FETCH).step_s, 0.6);
    off_profile_free(&profile);
}

static void a_plan_costs_a_host_that_sets_the_pace_its_ticks_actions_and_mappings(void **state) {
    (void)state;
    off_profile profile = three_intervals(OFF_DEVICE_CUDA, 0);
    profile.intervals[0].host_s = 5;
    double own_s = profile.step.tick_count * OFF_TICK_HOST_S + 2 * OFF_ACTION_HOST_S;
    profile.links[OFF_TIER_HOST].bytes_per_s[OFF_IN] = profile.links[OFF_TIER_HOST].duplex_bytes_per_s[OFF_IN] = 1e18;
    assert_seconds(play(&profile, OFF_TIER_HOST, 1, OFF_FETCH, OFF_FETCH).step_s, 5 + own_s);
    profile.step.ticks[1].growth_bytes = profile.step.ticks[1].unmanaged_bytes = OFF_GIB;
    assert_seconds(play(&profile, OFF_TIER_HOST, 1, OFF_FETCH, OFF_FETCH).step_s, 5 + own_s + OFF_MAP_S_PER_GIB);
    assert_seconds(play(&profile, OFF_TIER_HOST, 0, OFF_FETCH, OFF_FETCH).step_s, 5);
    off_profile_free(&profile);
}

/* The search plays a variant, in which recipes are intervals. The plan is then predicted from its actions. */
static void the_search_and_the_prediction_agree_on_a_recipes_host_time(void **state) {
    (void)state;
    off_profile profile = new_profile(OFF_DEVICE_CUDA);
    for (int t = 0; t < 4; t++)
        add_tick(&profile, t == 0 ? OFFRT_TICK_FORWARD : t < 3 ? OFFRT_TICK_SAVE : OFFRT_TICK_UNPACK, 0, 1);
    profile.step.ticks[3].growth_bytes = profile.step.ticks[3].unmanaged_bytes = OFF_GIB;
    add_buffer(&profile, OFFRT_ACTIVATION, "saved", OFF_GIB, 1);
    add_use(&profile, 0, 1, 1, true);
    add_use(&profile, 0, 3, 3, false);
    add_recipe(&profile, 0, NULL, 0, 0.5);
    finish_profile(&profile);
    off_problem problem;
    off_variant variant;
    offrt_error err;
    assert_ok(off_problem_init(&problem, &profile, (off_repeat){0}, 0, &err), err);
    assert_ok(off_variant_init(&variant, &problem, (bool[]){true}, &err), err);
    off_script empty = {(int8_t[]){OFF_NO_TIER}, NULL, (int32_t[7]){0}},
               flat = {NULL, (off_action[2]){0}, (int32_t[6]){0}};
    off_variant_flatten(&variant, &empty, &flat, (off_ranked[1]){0});
    off_conditions conditions = {4, 1, 1};
    off_timing searched = off_simulate(off_simulator_new(&variant.problem, &problem.pool), &empty, conditions);
    off_timing predicted = off_simulate(off_simulator_new(&problem, &problem.pool), &flat, conditions);
    double host_s = 6 * (OFF_TICK_HOST_S + OFF_TAPE_HOST_S) + OFF_DROP_HOST_S + OFF_MAP_S_PER_GIB;
    assert_float_equal(predicted.host_s, host_s, 1e-8);
    assert_float_equal(searched.host_s, host_s, 1e-8);
    assert_seconds(searched.step_s, predicted.step_s);
    off_variant_free(&variant);
    off_problem_free(&problem);
    off_profile_free(&profile);
}

static void compare_range(const off_curve *curve, const int64_t *values, int32_t start, int32_t length,
                          int64_t ceiling) {
    int64_t most = INT64_MIN;
    int32_t forward = length, backward = length;
    for (int32_t i = 0; i < length; i++) {
        int64_t value = values[(start + i) % curve->count];
        most = off_max(most, value);
        forward = value > ceiling && forward == length ? i : forward;
        backward = value > ceiling ? length - 1 - i : backward;
    }
    assert_int_equal(off_curve_max(curve, start, length), most);
    assert_int_equal(off_curve_run(curve, start, length, ceiling, false), forward);
    assert_int_equal(off_curve_run(curve, start, length, ceiling, true), backward);
}

static void curve_agrees_with_a_plain_array(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int32_t count = 1; count <= 40; count++) {
        off_pool pool = {0};
        off_curve curve;
        int64_t values[40] = {0}, read[40] = {0};
        off_curve_init(&curve, count, &pool);
        off_curve_load(&curve, NULL);
        for (int round = 0; round < 200; round++) {
            int32_t start = (int32_t)random_below(&random, 2 * count),
                    length = 1 + (int32_t)random_below(&random, count);
            int64_t bytes = (int64_t)random_below(&random, 21) - 10;
            compare_range(&curve, values, start, length, values[0] + bytes);
            off_curve_add(&curve, start, length, bytes);
            for (int32_t i = 0; i < length; i++)
                values[(start + i) % count] += bytes;
        }
        off_curve_read(&curve, read);
        assert_memory_equal(read, values, sizeof values);
        off_pool_free(&pool);
    }
}

static void bookings_fill_free_time_from_either_end(void **state) {
    (void)state;
    off_pool pool = {0};
    off_booking out, in;
    off_booking_init(&out, 4, false, &pool);
    off_booking_init(&in, 4, true, &pool);
    off_booking_reset(&out, (double[]){1, 2, 3, 4});
    off_booking_reset(&in, (double[]){1, 2, 3, 4});
    assert_int_equal(off_booking_span(&out, 1, 2.5), 2);
    assert_int_equal(off_booking_span(&in, 1, 5.5), 3);
    off_booking_take(&out, 3, 4.5);
    assert_int_equal(off_booking_span(&out, 3, 1), 3);
    assert_true(off_booking_span(&out, 0, 6) > 4);
    off_pool_free(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copies_overlap_compute_and_queue_behind_each_other),
        cmocka_unit_test(duplex_rates_apply_only_while_both_directions_are_busy),
        cmocka_unit_test(copies_steal_from_compute_but_not_from_stalls),
        cmocka_unit_test(a_plan_costs_a_host_that_sets_the_pace_its_ticks_actions_and_mappings),
        cmocka_unit_test(the_search_and_the_prediction_agree_on_a_recipes_host_time),
        cmocka_unit_test(only_the_disk_blocks_a_host_that_runs_ahead),
        cmocka_unit_test(curve_agrees_with_a_plain_array),
        cmocka_unit_test(bookings_fill_free_time_from_either_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
