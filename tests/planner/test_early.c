/* Updates that run during backward. */
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

#define LIMIT "28GiB" /* for all weights and gradients, and a third of the state */

static off_profile profile;

static int set_up(void **state) {
    profile = checkpointed_profile(OFF_DEVICE_CUDA, 12, 1, 0);
    profile.links[OFF_TIER_DISK] = (off_link){0};
    set_link(&profile, OFF_TIER_HOST, 2.0 * OFF_GIB, 2.0 * OFF_GIB, 1);
    write_text("all.lua", "return {plan = function() offplan.search({early = 1}) end}");
    (void)state;
    return 0;
}

static int tear_down(void **state) {
    off_profile_free(&profile);
    (void)state;
    return 0;
}

static int32_t early_count(const off_plan *plan) {
    int32_t count = 0;
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        count += plan->step.buffers[b].early_tick && plan->step.buffers[b].kind == OFFRT_PARAMETER;
    return count;
}

static void early_updates_hide_the_state_and_keep_the_ordinary_plan_as_their_fallback(void **state) {
    (void)state;
    off_plan ordinary = must_plan(&profile, OPTIONS(.limit = LIMIT, SET("early=false")));
    off_plan plan = must_plan(&profile, OPTIONS(.limit = LIMIT));
    assert_true(!ordinary.fallback && !early_count(&ordinary) && early_count(&plan));
    assert_true(ordinary.predicted_stall_s > 3 && plan.predicted_stall_s < 1.1);
    assert_true(plan.fallback->predicted_step_s == ordinary.predicted_step_s);
    assert_true(plan.lower_bound_s <= plan.predicted_step_s && plan.plain_step_s == ordinary.plain_step_s);
    off_plan_free(&ordinary);
    off_plan_free(&plan);
}

static void nothing_is_early_where_the_state_fits(void **state) {
    (void)state;
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "100%"));
    assert_true(!plan.fallback && !early_count(&plan));
    off_plan_free(&plan);
}

static void second_homes_count_against_the_host_limit(void **state) {
    (void)state;
    off_plan all = must_plan(&profile, OPTIONS(.limit = LIMIT, .policy = "all.lua"));
    assert_true(early_count(&all) == 12 && all.tier_bytes[OFF_TIER_HOST] >= 48 * OFF_GIB);
    off_plan some = must_plan(&profile, OPTIONS(.limit = LIMIT, .host_limit = "32GiB"));
    assert_in_range(early_count(&some), 1, 8);
    assert_true(some.tier_bytes[OFF_TIER_HOST] <= 32 * OFF_GIB);
    off_plan_free(&all);
    off_plan_free(&some);
}

static void a_weight_that_is_used_after_its_gradient_is_not_early(void **state) {
    (void)state;
    off_buffer *weight = &profile.step.buffers[find_buffer(&profile.step, OFFRT_PARAMETER, "5")];
    weight->uses[1].last += 2;
    off_plan plan = must_plan(&profile, OPTIONS(.limit = LIMIT, .policy = "all.lua"));
    assert_int_equal(early_count(&plan), 11);
    assert_int_equal(plan.step.buffers[find_buffer(&plan.step, OFFRT_STATE, "5:moment")].early_tick, 0);
    off_plan_free(&plan);
}

static int32_t call_count(const off_plan *plan) {
    int32_t count = 0;
    for (int32_t t = 1; t < plan->step.tick_count; t++) {
        int32_t b = 0;
        while (b < plan->step.buffer_count && plan->step.buffers[b].early_tick != t)
            b++;
        count += b < plan->step.buffer_count;
    }
    return count;
}

/* A layer's weight and state take 2 GiB, so three are within a sixteenth of the limit. */
static void slices_share_calls_under_a_gpu_where_there_is_room(void **state) {
    (void)state;
    for (int32_t passes = 1; passes <= 5; passes += 4)
        for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
            off_profile_free(&profile);
            profile = checkpointed_profile(on_gpu ? OFF_DEVICE_CUDA : OFF_DEVICE_CPU, 12, passes, 0);
            set_link(&profile, on_gpu ? OFF_TIER_HOST : OFF_TIER_DISK, 1000.0 * OFF_GIB, 1000.0 * OFF_GIB, 1);
            off_plan plan = must_plan(&profile, OPTIONS(.limit = "100GiB", .policy = "all.lua"));
            assert_true(early_count(&plan) == 12 && (plan.repeat_count > 0) == (passes > 1));
            assert_int_equal(call_count(&plan), on_gpu ? 4 : 12);
            off_plan_free(&plan);
        }
}

static void slices_do_not_wait_where_memory_is_short(void **state) {
    (void)state;
    for (int64_t room_gib = 6; room_gib <= 9; room_gib += 3) { /* Three slices need nine, with their gradients. */
        profile.step.base_bytes = (100 - room_gib) * OFF_GIB;
        off_plan plan = must_plan(&profile, OPTIONS(.limit = "100GiB", .policy = "all.lua"));
        assert_int_equal(call_count(&plan), 12);
        off_plan_free(&plan);
    }
}

static void a_shared_call_has_room_for_the_temporaries_of_all_its_slices(void **state) {
    (void)state;
    set_link(&profile, OFF_TIER_HOST, 1000.0 * OFF_GIB, 1000.0 * OFF_GIB, 1);
    for (int32_t c = 0; c < profile.early_count; c++) {
        off_tick *update = &profile.step.ticks[profile.early_candidates[c].tick];
        update->growth_bytes = update->unmanaged_bytes = 100 * OFF_MIB;
    }
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "100GiB", .policy = "all.lua"));
    int32_t tick = plan.step.buffers[find_buffer(&plan.step, OFFRT_PARAMETER, "11")].early_tick;
    assert_int_equal(plan.step.ticks[tick].unmanaged_bytes, 300 * OFF_MIB);
    off_plan_free(&plan);
}

static void assert_refused(const off_plan *plan, const char *cause) {
    offrt_error err;
    assert_int_not_equal(off_plan_check(plan, &err), OFFRT_OK);
    assert_contains(err.message, cause);
}

static void the_check_needs_the_old_values_at_home_and_a_sound_fallback(void **state) {
    (void)state;
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "100GiB", .policy = "all.lua"));
    plan.fallback->predicted_peak_bytes++;
    assert_refused(&plan, "in its fallback, predicted_peak_bytes");
    plan.fallback->limit_bytes++;
    assert_refused(&plan, "its fallback has early updates, or another device, limit or step");
    off_buffer *weight = &plan.step.buffers[find_buffer(&plan.step, OFFRT_PARAMETER, "11")];
    weight->uses[1].writes = true;
    assert_refused(&plan, "(parameter '11')");
    off_plan_free(&plan);
}

static void a_policy_gives_a_flag_or_a_share(void **state) {
    (void)state;
    write_text("half.lua", "return {plan = function() offplan.search({early = 0.5}) end}");
    off_plan plan = must_plan(&profile, OPTIONS(.limit = LIMIT, .policy = "half.lua"));
    assert_int_equal(early_count(&plan), 6);
    off_plan_free(&plan);
    write_text("bad.lua", "return {plan = function() offplan.search({early = 2}) end}");
    must_refuse(&profile, OPTIONS(.policy = "bad.lua"), OFFRT_INVALID, false, "early must be true, false or a share");
}

#define WITH_PROFILE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_PROFILE(early_updates_hide_the_state_and_keep_the_ordinary_plan_as_their_fallback),
        WITH_PROFILE(nothing_is_early_where_the_state_fits),
        WITH_PROFILE(second_homes_count_against_the_host_limit),
        WITH_PROFILE(a_weight_that_is_used_after_its_gradient_is_not_early),
        WITH_PROFILE(slices_share_calls_under_a_gpu_where_there_is_room),
        WITH_PROFILE(slices_do_not_wait_where_memory_is_short),
        WITH_PROFILE(a_shared_call_has_room_for_the_temporaries_of_all_its_slices),
        WITH_PROFILE(the_check_needs_the_old_values_at_home_and_a_sound_fallback),
        WITH_PROFILE(a_policy_gives_a_flag_or_a_share),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
