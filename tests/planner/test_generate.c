#include "base/array.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <jansson.h>
#include <stdlib.h>

#define LIMIT(text) ((off_planner_options){.limit = (text)})

static const transformer tiny_gpu = {OFF_DEVICE_CUDA, 3, 1024, 4096, 2048, 1, 1e13, false, false};

/* Seven intervals of 1 s, with 1 GiB of temporaries in the middle one, and a buffer that is written in the first and
 * read in the last. */
static off_profile one_hump(double link_bytes_per_s) {
    off_profile profile = new_profile(OFF_DEVICE_CPU);
    for (int t = 0; t < 7; t++)
        add_tick(&profile, OFFRT_TICK_SAVE, 0, 1);
    profile.step.ticks[3].unmanaged_bytes = OFF_GIB;
    int32_t b = add_buffer(&profile, OFFRT_ACTIVATION, "saved", OFF_GIB, 0);
    add_use(&profile, b, 0, 0, true);
    add_use(&profile, b, 6, 6, false);
    set_link(&profile, OFF_TIER_DISK, link_bytes_per_s, link_bytes_per_s, 1);
    return profile;
}

static void copies_start_early_and_memory_is_given_up_only_where_needed(void **state) {
    (void)state;
    static const off_action_kind kinds[] = {OFF_STORE, OFF_RELEASE, OFF_FETCH, OFF_WAIT};
    static const int32_t ticks[] = {1, 3, 4, 6};
    for (int slow = 0; slow < 2; slow++) {
        off_profile profile = one_hump(slow ? OFF_GIB / 5.0 : OFF_GIB);
        finish_profile(&profile);
        off_plan plan = must_plan(&profile, LIMIT("50%"));
        assert_int_equal(plan.first_action[8], 4);
        for (int i = 0; i < 4; i++)
            assert_int_equal(plan.actions[plan.first_action[ticks[i]]].kind, kinds[i]);
        assert_float_equal(plan.predicted_step_s, slow ? 13 : 7, 1e-5);
        assert_float_equal(plan.lower_bound_s, slow ? 13 : 7, 1e-5);
        off_plan_free(&plan);
        off_profile_free(&profile);
    }
}

/* The hump takes the whole limit, so the spare room cannot be had throughout. */
static void a_gpus_heap_keeps_spare_room_until_a_fetch_is_due(void **state) {
    (void)state;
    for (int spares = 0; spares < 2; spares++) {
        off_profile profile = new_profile(OFF_DEVICE_CUDA);
        for (int t = 0; t < 12; t++)
            add_tick(&profile, OFFRT_TICK_SAVE, 0, 1);
        profile.step.slack_bytes = spares * OFF_GIB;
        profile.step.ticks[3].unmanaged_bytes = OFF_GIB;
        int32_t b = add_buffer(&profile, OFFRT_ACTIVATION, "saved", OFF_GIB, 0), fetched_at = 0;
        add_use(&profile, b, 0, 0, true);
        add_use(&profile, b, 11, 11, false);
        finish_profile(&profile);
        off_plan plan = must_plan(&profile, LIMIT(spares ? "2GiB" : "1GiB"));
        for (int32_t t = 0; t < plan.step.tick_count; t++)
            for (int32_t a = plan.first_action[t]; a < plan.first_action[t + 1]; a++)
                fetched_at = plan.actions[a].kind == OFF_FETCH ? t : fetched_at;
        assert_in_range(fetched_at, spares ? 9 : 4, spares ? 10 : 4);
        assert_true(plan.predicted_step_s < 12.06);
        off_plan_free(&plan);
        off_profile_free(&profile);
    }
}

static void unused_buffers_go_first_and_tiny_ones_never(void **state) {
    (void)state;
    off_profile profile = one_hump(OFF_GIB);
    int32_t unused = add_buffer(&profile, OFFRT_PARAMETER, "unused", OFF_GIB, -1);
    int32_t tiny = add_buffer(&profile, OFFRT_PARAMETER, "tiny", 64 * OFF_KIB - 1, -1);
    finish_profile(&profile);
    off_plan roomy = must_plan(&profile, LIMIT("2.5GiB")), least = must_plan(&profile, LIMIT("min"));
    assert_int_equal(roomy.tiers[unused], OFF_TIER_DISK);
    assert_int_equal(roomy.first_action[8], 0);
    assert_int_equal(least.tiers[tiny], OFF_NO_TIER);
    assert_int_equal(least.limit_bytes, OFF_GIB + 64 * OFF_KIB - 1);
    off_plan_free(&roomy);
    off_plan_free(&least);
    off_profile_free(&profile);
}

static void nothing_moves_where_everything_fits(void **state) {
    (void)state;
    off_profile profile = tiny_profile();
    profile.device_free_bytes = profile.host_free_bytes = 10 * OFF_GIB;
    off_plan exact = must_plan(&profile, LIMIT("100%")), unlimited = must_plan(&profile, LIMIT(NULL));
    assert_int_equal(exact.limit_bytes, exact.plain_peak_bytes);
    assert_int_equal(exact.first_action[exact.step.tick_count] + exact.tier_bytes[OFF_TIER_DISK], 0);
    assert_true(exact.predicted_step_s == exact.plain_step_s);
    assert_int_equal(unlimited.limit_bytes, 9 * OFF_GIB);
    assert_int_equal(unlimited.host_limit_bytes, 8 * OFF_GIB);
    off_plan_free(&exact);
    off_plan_free(&unlimited);
    off_profile_free(&profile);
}

static void half_the_memory_costs_a_small_gpt_no_stall(void **state) {
    (void)state;
    off_profile profile = transformer_profile(small_gpt);
    off_plan plan = must_plan(&profile, LIMIT("50%"));
    assert_true(plan.predicted_stall_s < 0.005 * plan.plain_step_s);
    assert_true(plan.predicted_step_s < 1.01 * plan.lower_bound_s);
    assert_true(bytes_acted_on(&plan, OFF_FETCH, ANY_KIND) < (plan.plain_peak_bytes - plan.limit_bytes) / 10 * 11);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void stores_that_can_wait_give_way_on_a_link_that_is_slow_in_duplex(void **state) {
    (void)state;
    /* After tick 4 one buffer must come in, in just the 2 s that there are. The other is written at tick 4, but need
     * not be away until the next step. */
    off_profile profile = new_profile(OFF_DEVICE_CPU);
    for (int t = 0; t < 12; t++)
        add_tick(&profile, OFFRT_TICK_UPDATE, 0, 1);
    profile.step.ticks[4].unmanaged_bytes = 3 * OFF_GIB;
    add_use(&profile, add_buffer(&profile, OFFRT_PARAMETER, "frozen", 2 * OFF_GIB, -1), 7, 7, false);
    add_use(&profile, add_buffer(&profile, OFFRT_STATE, "state", OFF_GIB, -1), 4, 4, true);
    profile.step.ticks[1].unmanaged_bytes = 4 * OFF_GIB;
    set_link(&profile, OFF_TIER_DISK, OFF_GIB, OFF_GIB, 0.25);
    finish_profile(&profile);
    off_plan plan = must_plan(&profile, LIMIT("4GiB"));
    assert_float_equal(plan.predicted_stall_s, 0, 1e-6);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void frozen_weights_are_fetched_but_never_stored(void **state) {
    (void)state;
    transformer shape = tiny_gpu;
    shape.frozen = true;
    off_profile profile = transformer_profile(shape);
    off_plan plan = must_plan(&profile, LIMIT("min"));
    int64_t head_bytes = profile.step.buffers[find_buffer(&profile.step, OFFRT_PARAMETER, "head.weight")].size_bytes;
    assert_true(bytes_acted_on(&plan, OFF_FETCH, OFFRT_PARAMETER) > 5 * head_bytes);
    assert_true(bytes_acted_on(&plan, OFF_STORE, OFFRT_PARAMETER) <= head_bytes);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void weights_from_files_need_neither_host_memory_nor_disk_space(void **state) {
    (void)state;
    transformer shape = tiny_gpu;
    shape.frozen = true;
    off_profile profile = transformer_profile(shape);
    profile.disk_free_bytes = 0;
    off_planner_options options = {.limit = "min", .host_limit = "0"};
    off_plan stuck = must_plan(&profile, options);
    for (off_buffer *buffer = profile.step.buffers; buffer < profile.step.buffers + profile.step.buffer_count; buffer++)
        buffer->in_file = off_is_frozen(buffer);
    off_plan plan = must_plan(&profile, options), roomy = must_plan(&profile, LIMIT("min"));
    assert_true(off_plan_file_bytes(&plan) > 0 && plan.limit_bytes < stuck.limit_bytes);
    assert_int_equal(plan.tier_bytes[OFF_TIER_HOST] + plan.tier_bytes[OFF_TIER_DISK], 0);
    assert_int_equal(off_plan_file_bytes(&roomy), 0);
    off_plan_free(&stuck);
    off_plan_free(&plan);
    off_plan_free(&roomy);
    off_profile_free(&profile);
}

static void gradients_take_the_homes_that_activations_have_left(void **state) {
    (void)state;
    off_profile profile = transformer_profile(tiny_gpu);
    off_plan plan = must_plan(&profile, LIMIT("min"));
    int64_t bytes[OFF_BUFFER_KINDS] = {0};
    for (int32_t b = 0; b < plan.step.buffer_count; b++)
        bytes[plan.step.buffers[b].kind] += plan.tiers[b] == OFF_TIER_HOST ? plan.step.buffers[b].size_bytes : 0;
    int64_t passing_bytes = plan.tier_bytes[OFF_TIER_HOST] - bytes[OFFRT_PARAMETER] - bytes[OFFRT_STATE];
    int64_t lesser_bytes = off_min(bytes[OFFRT_ACTIVATION], bytes[OFFRT_GRADIENT]);
    assert_true(lesser_bytes > 0);
    assert_true(passing_bytes <= bytes[OFFRT_ACTIVATION] + bytes[OFFRT_GRADIENT] - lesser_bytes / 2);
    plan.shares_homes = false; /* As a plan from before, it would need more. */
    offrt_error err;
    assert_int_equal(off_plan_check(&plan, &err), OFFRT_INVALID);
    assert_contains(err.message, "but the homes take");
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void what_the_host_cannot_hold_goes_to_the_disk(void **state) {
    (void)state;
    off_profile profile = transformer_profile(tiny_gpu);
    off_plan roomy = must_plan(&profile, LIMIT("65%"));
    off_plan scarce = must_plan(&profile, (off_planner_options){.limit = "65%", .host_limit = "300MiB"});
    assert_int_equal(roomy.tier_bytes[OFF_TIER_DISK], 0);
    assert_in_range(scarce.tier_bytes[OFF_TIER_HOST], 250 * OFF_MIB, 300 * OFF_MIB);
    assert_true(scarce.tier_bytes[OFF_TIER_DISK] > 0);
    profile.disk_free_bytes = 0;
    must_refuse(&profile, (off_planner_options){.limit = "65%", .host_limit = "300MiB"}, OFFRT_OVER_LIMIT, false,
                "To lower it, raise --host-limit");
    off_plan_free(&roomy);
    off_plan_free(&scarce);
    off_profile_free(&profile);
}

static void spaces_around_any_limit_are_ignored(void **state) {
    (void)state;
    static const char *const limits[] = {" 50 % ", "50%\r", " MIN\r", "\t1.5 G\r"};
    offrt_error err;
    for (size_t i = 0; i < OFF_COUNT(limits); i++)
        assert_ok(off_planner_check_options(&LIMIT(limits[i]), NULL, &err), err);
}

static void bad_limits_are_wrong_calls(void **state) {
    (void)state;
    static const char *const limits[] = {"",       "lots", "-1",    "%",       "0%",  "5%%",
                                         "1.2.3%", "1e9%", "2000%", "minimum", "0.5", "1.000"};
    off_profile profile = tiny_profile();
    for (size_t i = 0; i < OFF_COUNT(limits); i++)
        must_refuse(&profile, LIMIT(limits[i]), OFFRT_INVALID, true, "--limit: '");
    must_refuse(&profile, (off_planner_options){.host_limit = "50%"}, OFFRT_INVALID, true, "--host-limit: '50%'");
    bool wrong_call = false;
    assert_int_equal(off_planner_check_options(&LIMIT("lots"), &wrong_call, NULL), OFFRT_INVALID);
    assert_true(wrong_call);
    assert_int_equal(off_planner_check_options(&LIMIT(" 12.5 %"), &wrong_call, NULL), OFFRT_OK);
    assert_false(wrong_call);
    off_profile_free(&profile);
}

static void accumulation_is_stored_once_with_the_largest_sizes(void **state) {
    (void)state;
    transformer shape = {OFF_DEVICE_CUDA, 1, 1024, 4096, 2048, 7, 1e13, false, false};
    off_profile profile = transformer_profile(shape);
    profile.step.buffers[find_buffer(&profile.step, OFFRT_ACTIVATION, "head.saved8")].size_bytes = 9 * OFF_MIB;
    off_plan plan = must_plan(&profile, LIMIT("min"));
    int32_t pass_ticks = plan.repeat_end - plan.repeat_first;
    assert_int_equal(plan.repeat_count, 5);
    assert_int_equal(plan.step.tick_count + 4 * pass_ticks, profile.step.tick_count);
    assert_int_equal(plan.step.buffers[find_buffer(&plan.step, OFFRT_ACTIVATION, "head.saved2")].size_bytes,
                     9 * OFF_MIB);
    double compute_s = 0;
    for (int32_t t = 0; t < profile.step.tick_count; t++)
        compute_s += profile.intervals[t].compute_s;
    assert_float_equal(plan.plain_step_s / compute_s, 1, 0.01);
    /* One pass that differs keeps them all apart. */
    profile.step.ticks[3 * pass_ticks + 1].label[0] = '?';
    off_plan unrolled = must_plan(&profile, LIMIT("min"));
    assert_int_equal(unrolled.repeat_count, 0);
    assert_int_equal(unrolled.limit_bytes, plan.limit_bytes);
    assert_true(plan.predicted_step_s < 1.05 * unrolled.predicted_step_s);
    off_plan_free(&plan);
    off_plan_free(&unrolled);
    off_profile_free(&profile);
}

static void assert_mismatch(const off_plan *plan, const off_profile *profile, const char *cause) {
    offrt_error err;
    assert_int_equal(off_planner_check(plan, profile, &err), OFFRT_MISMATCH);
    assert_contains(err.message, cause);
}

static void another_profile_is_told_by_its_first_difference(void **state) {
    (void)state;
    off_profile profile = tiny_profile();
    off_plan plan = must_plan(&profile, LIMIT("80%"));
    offrt_error err;
    profile.step.buffers[3].size_bytes--;
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    profile.step.base_bytes += 100 * OFF_MIB;
    assert_mismatch(&plan, &profile, "over the limit");
    profile.step.buffers[2].uses[0].writes = true;
    assert_mismatch(&plan, &profile, "buffer 2 (parameter 'blocks.0.out.weight') has other uses");
    profile.step.buffers[1].size_bytes++;
    assert_mismatch(&plan, &profile, "buffer 1 (parameter 'blocks.0.qkv.weight') is larger");
    profile.step.ticks[1].label[0] = 'E';
    assert_mismatch(&plan, &profile, "tick 1 is enter 'embed', not enter 'Embed'");
    profile.step.model[0][0] = 'E';
    assert_mismatch(&plan, &profile, "embed.weight where the profile's has Embed.weight");
    profile.step.device = OFF_DEVICE_CUDA;
    assert_mismatch(&plan, &profile, "its device is cpu, not cuda");
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void reports_give_the_plans_figures_in_a_screenful(void **state) {
    (void)state;
    off_profile profile = tiny_profile();
    off_plan plan = must_plan(&profile, LIMIT("128MiB"));
    char *shown = printed_by(off_planner_show, &plan), *json = printed_by(off_planner_print_json, &plan);
    assert_contains(shown, "the limit is 128 MiB");
    assert_contains(shown, "###|");
    /* The chart has seven rows, each shown from its middle up. */
    int64_t rows_over = 0;
    for (const char *row = strchr(shown, '|'); row; row = strchr(strchr(row, '\n'), '|'))
        rows_over += !memchr(row, '#', 64);
    assert_int_equal(rows_over, 7 - (14 * plan.predicted_peak_bytes / plan.plain_peak_bytes + 1) / 2);
    int lines = 0;
    for (const char *line = shown; *line; line += strcspn(line, "\n") + 1, lines++)
        assert_in_range(strcspn(line, "\n"), 0, 100);
    assert_in_range(lines, 10, 24);
    json_t *figures = json_loads(json, 0, NULL);
    assert_int_equal(json_integer_value(json_object_get(figures, "limit_bytes")), 128 * OFF_MIB);
    assert_int_equal(json_integer_value(json_object_get(figures, "stored_bytes")),
                     bytes_acted_on(&plan, OFF_STORE, ANY_KIND));
    assert_float_equal(json_real_value(json_object_get(figures, "lower_bound_s")), plan.lower_bound_s, 1e-6);
    json_decref(figures);
    free(shown);
    free(json);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void what_the_host_updates_is_away_then_whatever_the_limit(void **state) {
    (void)state;
    off_profile profile = new_profile(OFF_DEVICE_CUDA);
    for (int t = 0; t < 3; t++)
        add_tick(&profile, OFFRT_TICK_ACCUMULATE, 0, t < 2 ? 0.25 : 0);
    profile.intervals[2].host_s = 2;
    profile.links[OFF_TIER_DISK] = (off_link){0};
    add_use(&profile, add_buffer(&profile, OFFRT_PARAMETER, "weight", OFF_GIB, -1), 0, 0, false);
    add_use(&profile, add_buffer(&profile, OFFRT_GRADIENT, "weight", OFF_GIB, 0), 0, 0, true);
    profile.step.buffers[1].span = 3;
    finish_profile(&profile);
    for (int b = 0; b < 2; b++) {
        profile.step.buffers[b].updated_on_host = true;
        profile.step.buffers[b].host_tick = 2;
    }
    off_plan plan;
    offrt_error err;
    assert_ok(off_planner_generate(&profile, &LIMIT("200%"), &plan, NULL, &err), err);
    assert_int_equal(plan.tier_bytes[OFF_TIER_HOST], 2 * OFF_GIB);
    /* The first interval, the gradient's store, the host's work and the weight's fetch follow each other. */
    assert_float_equal(plan.predicted_step_s, 0.25 + 1 + 2 + 1, 1e-3);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void count_progress(void *context, const char *line) {
    *(int *)context += strstr(line, "the best step so far") != NULL;
}

static void ten_thousand_buffers_plan_near_the_bound(void **state) {
    (void)state;
    off_profile profile =
        transformer_profile((transformer){OFF_DEVICE_CUDA, 420, 1024, 32000, 8192, 1, 1e14, false, false});
    int lines = 0;
    off_plan plan =
        must_plan(&profile, (off_planner_options){.limit = "50%", .message = count_progress, .context = &lines});
    assert_true(plan.step.buffer_count > 10000 && lines > 1);
    assert_true(plan.predicted_step_s < 1.15 * plan.lower_bound_s);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copies_start_early_and_memory_is_given_up_only_where_needed),
        cmocka_unit_test(a_gpus_heap_keeps_spare_room_until_a_fetch_is_due),
        cmocka_unit_test(unused_buffers_go_first_and_tiny_ones_never),
        cmocka_unit_test(nothing_moves_where_everything_fits),
        cmocka_unit_test(half_the_memory_costs_a_small_gpt_no_stall),
        cmocka_unit_test(stores_that_can_wait_give_way_on_a_link_that_is_slow_in_duplex),
        cmocka_unit_test(frozen_weights_are_fetched_but_never_stored),
        cmocka_unit_test(weights_from_files_need_neither_host_memory_nor_disk_space),
        cmocka_unit_test(gradients_take_the_homes_that_activations_have_left),
        cmocka_unit_test(what_the_host_cannot_hold_goes_to_the_disk),
        cmocka_unit_test(spaces_around_any_limit_are_ignored),
        cmocka_unit_test(bad_limits_are_wrong_calls),
        cmocka_unit_test(accumulation_is_stored_once_with_the_largest_sizes),
        cmocka_unit_test(another_profile_is_told_by_its_first_difference),
        cmocka_unit_test(reports_give_the_plans_figures_in_a_screenful),
        cmocka_unit_test(what_the_host_updates_is_away_then_whatever_the_limit),
        cmocka_unit_test(ten_thousand_buffers_plan_near_the_bound),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
