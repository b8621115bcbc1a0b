/* Results within the script's checkpoints. Of four layers, the last has none, since its repeat follows at once. */
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

static off_profile profile;

static int set_up(void **state) {
    profile = checkpointed_profile(OFF_DEVICE_CPU, 4, 1, 0);
    profile.early_count = 0;
    return enter_scratch(state);
}

static int tear_down(void **state) {
    off_profile_free(&profile);
    return leave_scratch(state);
}

static void assert_plan(off_planner_options options, double step_s, int64_t dropped_bytes) {
    off_plan plan = must_plan(&profile, options);
    assert_float_equal(plan.plain_step_s, 12, 1e-6);
    assert_float_equal(plan.predicted_step_s, step_s, 1e-6);
    assert_float_equal(plan.compute_s, step_s, 1e-6);
    assert_float_equal(plan.lower_bound_s, 9, 1e-6);
    assert_int_equal(plan.plain_peak_bytes, 12 * OFF_GIB);
    assert_int_equal(bytes_acted_on(&plan, OFF_DROP, ANY_KIND), dropped_bytes);
    off_plan_free(&plan);
}

static void a_plan_with_room_beats_the_plain_run(void **state) {
    (void)state;
    assert_plan(OPTIONS(.limit = "100%"), 9, 0);
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "100%"));
    char *shown = printed_by(off_planner_show, &plan), *figures = printed_by(off_planner_print_json, &plan);
    assert_contains(shown,
                    "Reused          3.00 GiB in 3 results of the script's checkpoints, which spares 3 s a step");
    assert_contains(figures, "\"reused_bytes\": 3221225472");
    free(shown);
    free(figures);
    off_plan_free(&plan);
}

static void results_are_left_to_the_script_unless_a_policy_wants_them(void **state) {
    (void)state;
    assert_plan(OPTIONS(.limit = "100%", SET("reuse=false")), 12, 3 * OFF_GIB);
    write_text("none.lua", "return {plan = function() end}");
    assert_plan(OPTIONS(.limit = "100%", .policy = "none.lua"), 12, 3 * OFF_GIB);
    write_text("one.lua", "return {plan = function(profile)\n"
                          "  assert(#profile.results == 3 and #profile.buffers == 12)\n"
                          "  assert(profile.results[2].recipe.compute_s == 1 and not profile.results[2].recipe.cheap)\n"
                          "  offplan.keep(profile.results[2])\n"
                          "end}");
    assert_plan(OPTIONS(.limit = "100%", .policy = "one.lua"), 11, 2 * OFF_GIB);
}

static void a_result_is_dropped_where_the_link_is_slower_than_its_call(void **state) {
    (void)state;
    off_profile slow = checkpointed_profile(OFF_DEVICE_CPU, 4, 1, 0);
    slow.early_count = 0;
    slow.step.ticks[7].unmanaged_bytes = 10 * OFF_GIB;
    for (int fast = 0; fast < 2; fast++) {
        set_link(&slow, OFF_TIER_DISK, fast ? 1e12 : 1e8, fast ? 1e12 : 1e8, 1);
        off_plan plan = must_plan(&slow, OPTIONS(.limit = "100%"));
        assert_int_equal(bytes_acted_on(&plan, OFF_DROP, ANY_KIND), fast ? 0 : 3 * OFF_GIB);
        off_plan_free(&plan);
    }
    off_profile_free(&slow);
}

static void the_check_refuses_a_result_that_is_recomputed_sooner_than_the_script_does(void **state) {
    (void)state;
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "100%", SET("reuse=false")));
    const off_buffer *result = &plan.step.buffers[find_buffer(&plan.step, OFFRT_ACTIVATION, "0#0")];
    plan.first_action[result->born + result->recipe.due_ticks]++;
    offrt_error err;
    assert_int_equal(off_plan_check(&plan, &err), OFFRT_INVALID);
    assert_contains(err.message, "is recomputed before the script does that");
    off_plan_free(&plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plan_with_room_beats_the_plain_run),
        cmocka_unit_test(results_are_left_to_the_script_unless_a_policy_wants_them),
        cmocka_unit_test(a_result_is_dropped_where_the_link_is_slower_than_its_call),
        cmocka_unit_test(the_check_refuses_a_result_that_is_recomputed_sooner_than_the_script_does),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
