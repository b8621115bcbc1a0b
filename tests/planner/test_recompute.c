#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

#define GRAIN(name, at) OPTIONS(.limit = (at), .policy = "recompute", SET("grain=" name))

static const llama small_llama = {4, 1024, 4096, 256, 2048, 1024, 8192, 1, false};
static off_profile profile;

static int set_up(void **state) {
    profile = llama_profile(small_llama, pcie4_gpu);
    profile.step.base_bytes = profile.step.setup_bytes = 0;
    return enter_scratch(state);
}

static int tear_down(void **state) {
    off_profile_free(&profile);
    return leave_scratch(state);
}

/* The place of the first such action, or -1. */
static int32_t find_action(const off_plan *plan, off_action_kind action, offrt_buffer_kind kind, const char *name) {
    int32_t b = find_buffer(&plan->step, kind, name);
    for (int32_t a = 0; a < plan->first_action[plan->step.tick_count]; a++)
        if (plan->actions[a].kind == action && plan->actions[a].buffer == b)
            return a;
    return -1;
}

static bool recomputes(const off_plan *plan, const char *name) {
    return find_action(plan, OFF_RECOMPUTE, OFFRT_ACTIVATION, name) >= 0;
}

/* Six intervals of 1 s with 2 GiB of temporaries in the fourth, and two activations of 1 GiB that take 4 s to copy. */
static off_profile two_activations(double recipe_s) {
    off_profile made = new_profile(OFF_DEVICE_CPU);
    for (int t = 0; t < 6; t++)
        add_tick(&made, OFFRT_TICK_SAVE, 0, 1);
    made.step.ticks[3].growth_bytes = made.step.ticks[3].unmanaged_bytes = 2 * OFF_GIB;
    for (int32_t b = 0; b < 2; b++) {
        add_buffer(&made, OFFRT_ACTIVATION, b ? "result" : "source", OFF_GIB, b);
        add_use(&made, b, b, b, true);
        add_use(&made, b, 5 - b, 5 - b, false);
    }
    add_recipe(&made, 1, (int32_t[]){0}, 1, recipe_s);
    set_link(&made, OFF_TIER_DISK, OFF_GIB / 4.0, OFF_GIB / 4.0, 1);
    finish_profile(&made);
    return made;
}

static void a_recipe_is_used_only_where_it_beats_the_link(void **state) {
    (void)state;
    /* Moving the source instead stalls for 2 s on the way out, and 3 s on the way in. */
    for (int dear = 0; dear < 2; dear++) {
        off_profile made = two_activations(dear ? 7 : 0.5);
        off_plan plan = must_plan(&made, OPTIONS(.limit = "3GiB"));
        assert_int_equal(recomputes(&plan, "result"), !dear);
        assert_float_equal(plan.predicted_step_s, dear ? 11 : 6.5, 1e-5);
        assert_in_range(plan.lower_bound_s * 100, dear ? 700 : 625, plan.predicted_step_s * 100);
        off_plan_free(&plan);
        off_profile_free(&made);
    }
}

static void a_source_that_is_away_comes_back_for_the_recipe(void **state) {
    (void)state;
    off_profile made = two_activations(0.5);
    off_plan plan = must_plan(&made, OPTIONS(.limit = "min"));
    int32_t wait = find_action(&plan, OFF_WAIT, OFFRT_ACTIVATION, "source");
    assert_int_equal(plan.limit_bytes, 2 * OFF_GIB);
    assert_in_range(wait, plan.first_action[4], find_action(&plan, OFF_RECOMPUTE, OFFRT_ACTIVATION, "result") - 1);
    assert_float_equal(plan.predicted_step_s, 6 + 2 + 4 + 0.5, 1e-5);
    off_plan_free(&plan);
    made.step.buffers[1].recipe.scratch_bytes = OFF_GIB;
    must_refuse(&made, GRAIN("all", "2GiB"), OFFRT_OVER_LIMIT, false, "It is set by recomputing 'result':");
    off_profile_free(&made);
}

static void auto_beats_both_transfers_alone_and_checkpointing(void **state) {
    (void)state;
    off_plan blocks = must_plan(&profile, GRAIN("blocks", "55%"));
    off_plan copying = must_plan(&profile, OPTIONS(.limit = "55%", SET("recompute=false")));
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "55%"));
    assert_int_equal(bytes_acted_on(&copying, OFF_RECOMPUTE, ANY_KIND), 0);
    assert_true(bytes_acted_on(&plan, OFF_RECOMPUTE, ANY_KIND) > 0 && bytes_acted_on(&plan, OFF_FETCH, ANY_KIND) > 0);
    assert_true(plan.predicted_step_s < 0.95 * blocks.predicted_step_s);
    assert_true(plan.predicted_step_s < 0.7 * copying.predicted_step_s);
    assert_true(plan.predicted_step_s < 1.05 * plan.lower_bound_s);
    assert_true(copying.lower_bound_s == plan.lower_bound_s && blocks.lower_bound_s == plan.lower_bound_s);
    off_plan_free(&blocks);
    off_plan_free(&copying);
    off_plan_free(&plan);
}

static void each_grain_recomputes_its_own_activations(void **state) {
    (void)state;
    static const char *const names[] = {"layers.1.norm2.result0", "layers.1.silu.result0", "layers.1.gate.result0",
                                        "layers.1.down.result0"};
    off_plan plans[] = {must_plan(&profile, GRAIN("cheap", NULL)), must_plan(&profile, GRAIN("blocks", NULL)),
                        must_plan(&profile, GRAIN("all", NULL))};
    for (int p = 0; p < 3; p++) {
        for (int n = 0; n < 4; n++)
            assert_int_equal(recomputes(&plans[p], names[n]), n < p + 2);
        assert_int_equal(bytes_acted_on(&plans[p], OFF_FETCH, ANY_KIND), 0);
        off_plan_free(&plans[p]);
    }
    must_refuse(&profile, GRAIN("fine", NULL), OFFRT_INVALID, false, "grain must be cheap, blocks or all");
}

static void a_chain_through_the_whole_model_is_stored_again(void **state) {
    (void)state;
    const char *name = "layers.0.gate.result0";
    off_plan plan = must_plan(&profile, GRAIN("all", "min"));
    assert_true(plan.limit_bytes < plan.plain_peak_bytes / 4);
    assert_in_range(find_action(&plan, OFF_RECOMPUTE, OFFRT_ACTIVATION, name), 0,
                    find_action(&plan, OFF_STORE, OFFRT_ACTIVATION, name));
    assert_true(plan.tiers[find_buffer(&plan.step, OFFRT_ACTIVATION, name)] == OFF_TIER_HOST);
    off_plan_free(&plan);
}

static void recomputing_lowers_the_least_limit_where_no_tier_has_room(void **state) {
    (void)state;
    off_plan copying = must_plan(&profile, OPTIONS(.limit = "min", .host_limit = "0", SET("recompute=false")));
    off_planner_options checkpointing = GRAIN("blocks", "min");
    checkpointing.host_limit = "0";
    off_plan blocks = must_plan(&profile, checkpointing),
             plan = must_plan(&profile, OPTIONS(.limit = "min", .host_limit = "0"));
    assert_int_equal(copying.limit_bytes, copying.plain_peak_bytes);
    assert_true(plan.limit_bytes <= blocks.limit_bytes && blocks.limit_bytes < plan.plain_peak_bytes / 10 * 6);
    off_plan_free(&copying);
    off_plan_free(&blocks);
    off_plan_free(&plan);
}

static off_planner_options with_body(const char *body) {
    char text[1000];
    snprintf(text, sizeof text, "return {plan = function(profile)\n%s\nend}", body);
    write_text("mine.lua", text);
    return OPTIONS(.limit = "3GiB", .policy = "mine.lua");
}

static void a_policy_sees_demands_and_forbids_recipes(void **state) {
    (void)state;
    off_profile made = two_activations(0.5);
    off_plan demanded = must_plan(
        &made,
        with_body("local source, result = table.unpack(profile.buffers)\n"
                  "local recipe = result.recipe\n"
                  "assert(not source.recipe and recipe.sources[1] == source and #recipe.sources == 1)\n"
                  "assert(recipe.compute_s == 0.5 and recipe.cheap and not recipe.inner and recipe.gap.next_use == 5)\n"
                  "offplan.recompute(recipe.gap)"));
    off_plan forbidden =
        must_plan(&made, with_body("offplan.allow(profile.buffers[2], {recompute = false}) offplan.search()"));
    assert_true(recomputes(&demanded, "result"));
    assert_false(recomputes(&forbidden, "result"));
    must_refuse(&made, with_body("offplan.recompute(profile.buffers[1])"), OFFRT_INVALID, false,
                "mine.lua:2: activation 'source' has no recipe");
    must_refuse(&made, with_body("offplan.search({recompute = 0})"), OFFRT_INVALID, false, "must be true or false");
    must_refuse(&made, with_body("offplan.search({tier = 'disk'})"), OFFRT_INVALID, false,
                "its fields are early, recompute, reuse");
    off_plan_free(&demanded);
    off_plan_free(&forbidden);
    off_profile_free(&made);
}

static void recipes_fold_with_accumulation_unless_the_passes_differ(void **state) {
    (void)state;
    off_profile made = llama_profile((llama){1, 1024, 4096, 256, 2048, 1024, 8192, 5, false}, pcie4_gpu);
    made.step.buffers[find_buffer(&made.step, OFFRT_ACTIVATION, "layers.0.up.result3")].recipe.source_count = 1;
    off_plan plan = must_plan(&made, GRAIN("blocks", "min"));
    const off_buffer *gate = &plan.step.buffers[find_buffer(&plan.step, OFFRT_ACTIVATION, "layers.0.gate.result4")];
    assert_int_equal(plan.repeat_count, 3);
    assert_string_equal(plan.step.buffers[gate->recipe.sources[0]].name, "layers.0.norm2.result4");
    assert_true(recomputes(&plan, "layers.0.gate.result1") && recomputes(&plan, "layers.0.up.result4"));
    assert_false(recomputes(&plan, "layers.0.up.result1"));
    assert_true(plan.lower_bound_s > plan.plain_step_s && plan.lower_bound_s <= plan.predicted_step_s);
    off_plan_free(&plan);
    off_profile_free(&made);
}

static void a_plan_needs_the_recipes_that_it_runs(void **state) {
    (void)state;
    off_profile made = two_activations(0.5);
    off_plan plan = must_plan(&made, OPTIONS(.limit = "3GiB")), plain = must_plan(&made, OPTIONS(.limit = "100%"));
    offrt_error err;
    char *shown = printed_by(off_planner_show, &plan), *json = printed_by(off_planner_print_json, &plan);
    assert_contains(shown, "Recomputed      1.00 GiB in 1 activation, which takes 0.5 s");
    assert_contains(json, "\"recomputed_bytes\": 1073741824");
    made.step.buffers[1].recipe.source_count = 0;
    assert_ok(off_planner_check(&plain, &made, &err), err);
    assert_int_equal(off_planner_check(&plan, &made, &err), OFFRT_MISMATCH);
    assert_contains(err.message, "recomputes activation 'result', which has another recipe");
    free(shown);
    free(json);
    off_plan_free(&plan);
    off_plan_free(&plain);
    off_profile_free(&made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_recipe_is_used_only_where_it_beats_the_link),
        cmocka_unit_test(a_source_that_is_away_comes_back_for_the_recipe),
        cmocka_unit_test(auto_beats_both_transfers_alone_and_checkpointing),
        cmocka_unit_test(each_grain_recomputes_its_own_activations),
        cmocka_unit_test(a_chain_through_the_whole_model_is_stored_again),
        cmocka_unit_test(recomputing_lowers_the_least_limit_where_no_tier_has_room),
        cmocka_unit_test(a_policy_sees_demands_and_forbids_recipes),
        cmocka_unit_test(recipes_fold_with_accumulation_unless_the_passes_differ),
        cmocka_unit_test(a_plan_needs_the_recipes_that_it_runs),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
