#include "planner/rewrite/host_split.h"
#include "tests/planner/plans.h"
#include "tests/profiler/sample.h"
#include "tests/testing.h"

#include <stdlib.h>

#define BLOCKS 6
#define SLOW 1e8
#define LIKE_THE_LINK 7e10
#define FAST 1e13

static char notes[2000];
static offrt_error err;

static void take_note(void *context, const char *line) {
    (void)context;
    snprintf(notes + strlen(notes), sizeof notes - strlen(notes), "%s\n", line);
}

/* So little compute that the step's time is the link's. */
static off_profile link_bound_profile(double bytes_per_s) {
    off_profile profile = sample_profile(OFF_DEVICE_CUDA, BLOCKS);
    add_sample_candidates(&profile, bytes_per_s);
    profile.links[OFF_TIER_HOST] = (off_link){.bytes_per_s = {25e9, 25e9}, .duplex_bytes_per_s = {25e9, 25e9}};
    for (int32_t t = 0; t < profile.step.tick_count; t++) {
        profile.intervals[t].compute_s = 1e-5;
        profile.intervals[t].host_s = 1e-6;
    }
    return profile;
}

static off_planner_options allowing(const char *limit) {
    *notes = '\0';
    return (off_planner_options){.limit = limit, .host_update = true, .message = take_note};
}

static int count_on_host(const off_plan *plan) {
    int count = 0;
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        count += plan->step.buffers[b].updated_on_host && plan->step.buffers[b].kind == OFFRT_PARAMETER;
    return count;
}

static void a_fast_host_shortens_the_step_at_the_same_limit(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    off_plan exact = must_plan(&profile, (off_planner_options){.limit = "55%"});
    off_plan plan = must_plan(&profile, allowing("55%"));
    assert_int_equal(count_on_host(&exact), 0);
    assert_true(count_on_host(&plan) > BLOCKS / 2);
    assert_int_equal(plan.host_state_bytes, count_on_host(&plan) * 8 * OFF_MIB);
    assert_true(plan.predicted_step_s < 0.99 * exact.predicted_step_s && plan.lower_bound_s <= plan.predicted_step_s);
    assert_true(plan.limit_bytes == exact.limit_bytes && plan.host_limit_bytes == exact.host_limit_bytes);
    assert_true(plan.plain_peak_bytes == exact.plain_peak_bytes && plan.plain_step_s == exact.plain_step_s);
    assert_contains(notes, "close but not bit-identical");
    off_plan_free(&exact);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void a_host_as_fast_as_the_link_shares_the_work(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(LIKE_THE_LINK);
    off_plan plan = must_plan(&profile, allowing("55%"));
    assert_in_range(count_on_host(&plan), 2, BLOCKS - 2);
    int in_first_half = 0;
    for (int32_t b = 0; b < plan.step.buffer_count; b++)
        in_first_half += plan.step.buffers[b].updated_on_host && plan.step.buffers[b].kind == OFFRT_PARAMETER &&
                         plan.step.buffers[b].host_tick < plan.step.tick_count - 1 - BLOCKS / 2;
    assert_true(abs(2 * in_first_half - count_on_host(&plan)) <= 1);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void the_host_works_during_backward_where_it_has_room_for_spares(void **state) {
    (void)state;
    off_profile profile = checkpointed_profile(OFF_DEVICE_CUDA, 12, 1, 0);
    set_link(&profile, OFF_TIER_HOST, 1.0 * OFF_GIB, 1.0 * OFF_GIB, 1);
    profile.links[OFF_TIER_DISK] = (off_link){0};
    profile.candidates = calloc((size_t)profile.early_count, sizeof *profile.candidates);
    assert_non_null(profile.candidates);
    for (off_candidate *c = profile.candidates; profile.candidate_count < profile.early_count; c++) {
        *c = profile.early_candidates[profile.candidate_count++];
        c->way = OFF_BY_KERNEL;
        c->value_bytes = 4;
        c->bytes_per_s = 1e10;
    }
    off_plan late = must_plan(&profile, OPTIONS(.limit = "16GiB", .host_update = true, SET("early=false")));
    off_plan early = must_plan(&profile, OPTIONS(.limit = "16GiB", .host_update = true));
    assert_true(early.predicted_step_s < 0.97 * late.predicted_step_s && count_on_host(&early) && !early.fallback);
    assert_true(early.host_state_bytes / count_on_host(&early) == 2 * late.host_state_bytes / count_on_host(&late));
    assert_true(early.host_state_bytes + early.tier_bytes[OFF_TIER_HOST] <= early.host_limit_bytes);
    off_plan_free(&late);
    off_plan_free(&early);
    off_profile_free(&profile);
}

static void assert_stays_exact(off_profile profile, off_planner_options options, const char *reason) {
    off_plan plan = must_plan(&profile, options);
    assert_true(count_on_host(&plan) == 0 && plan.host_state_bytes == 0 && plan.master == OFF_NO_MASTER);
    assert_contains(notes, reason);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void without_a_gain_the_plan_is_exact_and_says_why(void **state) {
    (void)state;
    assert_stays_exact(link_bound_profile(SLOW), allowing("55%"), "would not be faster");
    assert_stays_exact(link_bound_profile(FAST), allowing("100%"), "costs no time");
    assert_stays_exact(sample_profile(OFF_DEVICE_CUDA, 2), allowing("100%"), "found no parameter");
    assert_stays_exact(sample_profile(OFF_DEVICE_CPU, 2), allowing("100%"), "no effect on the CPU");
    off_planner_options cramped = allowing("80%");
    cramped.host_limit = "1MiB";
    assert_stays_exact(link_bound_profile(FAST), cramped, "leaves no room");
}

static void state_on_the_host_counts_against_its_limit(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    off_planner_options options = allowing("150MiB");
    options.host_limit = "64MiB";
    for (int32_t b = 0; b < profile.step.buffer_count; b++)
        profile.step.buffers[b].size_bytes /= profile.step.buffers[b].kind == OFFRT_ACTIVATION ? 16 : 1;
    off_plan plan = must_plan(&profile, options);
    assert_in_range(count_on_host(&plan), 1, BLOCKS - 1);
    assert_true(plan.host_limit_bytes == 64 * OFF_MIB);
    assert_true(plan.host_state_bytes + plan.tier_bytes[OFF_TIER_HOST] <= 64 * OFF_MIB);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void the_host_makes_a_lower_limit_possible(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(SLOW);
    for (int32_t b = 0; b < profile.step.buffer_count; b++)
        profile.step.buffers[b].size_bytes *= profile.step.buffers[b].kind == OFFRT_STATE ? 8 : 1;
    must_refuse(&profile, (off_planner_options){.limit = "150MiB"}, OFFRT_OVER_LIMIT, false, "add --host-update");
    off_plan plan = must_plan(&profile, allowing("150MiB")), least = must_plan(&profile, allowing("min"));
    off_plan roomy = must_plan(&profile, (off_planner_options){.limit = "100%"});
    assert_int_equal(count_on_host(&plan), BLOCKS);
    assert_true(least.limit_bytes <= 150 * OFF_MIB);
    assert_true(plan.plain_peak_bytes == roomy.plain_peak_bytes && plan.plain_step_s == roomy.plain_step_s);
    must_refuse(&profile, allowing("1MiB"), OFFRT_OVER_LIMIT, false, "1.00 MiB");
    assert_true(suggested_bytes(&profile, allowing("1MiB")) <= least.limit_bytes + OFF_MIB);
    off_plan_free(&plan);
    off_plan_free(&least);
    off_plan_free(&roomy);
    off_profile_free(&profile);
}

static void recipes_keep_their_sources(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    add_sample_recipes(&profile);
    off_split split;
    assert_ok(off_split_init(&split, &profile, OFF_NO_MASTER, &err), err);
    split.slices[0].chosen = split.slices[1].chosen = true;
    assert_ok(off_split_apply(&split, &err), err);
    assert_ok(off_profile_validate(&split.profile, &err), err);
    const off_step *step = &split.profile.step;
    const int32_t *sources = step->buffers[find_buffer(step, OFFRT_ACTIVATION, "blocks.2#0")].recipe.sources;
    assert_int_equal(step->buffer_count, profile.step.buffer_count - 2);
    assert_string_equal(step->buffers[sources[0]].name, "blocks.1#0");
    assert_string_equal(step->buffers[sources[1]].name, "blocks.2.weight");
    off_split_free(&split);
    off_profile_free(&profile);
}

/* For one weight of 4 MiB with 8 MiB of state. */
static int64_t host_mib(off_host_way way, int32_t value_bytes, off_master master) {
    off_profile profile = link_bound_profile(FAST);
    profile.candidates[0].way = way;
    profile.candidates[0].value_bytes = value_bytes;
    off_split split;
    assert_ok(off_split_init(&split, &profile, master, &err), err);
    split.slices[0].chosen = true;
    assert_ok(off_split_apply(&split, &err), err);
    int64_t mib = split.host_state_bytes / OFF_MIB;
    off_split_free(&split);
    off_profile_free(&profile);
    return mib;
}

static void host_memory_follows_the_dtypes(void **state) {
    (void)state;
    assert_int_equal(host_mib(OFF_BY_KERNEL, 4, OFF_MASTER_FLOAT64), 8);
    assert_int_equal(host_mib(OFF_BY_KERNEL, 2, OFF_NO_MASTER), 16 + 8);
    assert_int_equal(host_mib(OFF_BY_SLICE, 2, OFF_NO_MASTER), 8 + 4 + 4);
    assert_int_equal(host_mib(OFF_BY_SLICE, 2, OFF_MASTER_FLOAT32), 16 + 8 + 8);
    assert_int_equal(host_mib(OFF_BY_WHOLE, 8, OFF_MASTER_FLOAT32), 8 + 4 + 4);
}

static void a_gradient_that_appears_in_the_update_keeps_its_slice_on_the_device(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    off_buffer *gradient = &profile.step.buffers[find_buffer(&profile.step, OFFRT_GRADIENT, "blocks.0.weight")];
    gradient->born = profile.candidates[0].tick;
    gradient->span = gradient->use_count = 1;
    gradient->uses[0] = (off_use){gradient->born, gradient->born, true};
    off_split split;
    assert_ok(off_split_init(&split, &profile, OFF_NO_MASTER, &err), err);
    assert_true(split.slice_count == BLOCKS - 1 && split.slice_of[0] == -1);
    off_split_free(&split);
    off_profile_free(&profile);
}

static void the_host_clips_its_own_gradients(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    off_buffer *gradient = &profile.step.buffers[find_buffer(&profile.step, OFFRT_GRADIENT, "blocks.1.weight")];
    int32_t clip_tick = profile.candidates[0].tick;
    profile.step.ticks[clip_tick].kind = OFFRT_TICK_OPERATION;
    profile.candidates[0] = profile.candidates[1];
    profile.candidate_count = 1;
    gradient->uses[1] = (off_use){clip_tick, clip_tick + 1, true};
    for (int clipped = 0; clipped <= 1; clipped++) {
        off_split split;
        profile.candidates[0].clipped = clipped;
        assert_ok(off_split_init(&split, &profile, OFF_NO_MASTER, &err), err);
        split.slices[0].chosen = true;
        assert_ok(off_split_apply(&split, &err), err);
        const off_step *step = &split.profile.step;
        assert_int_equal(step->buffers[find_buffer(step, OFFRT_GRADIENT, "blocks.1.weight")].use_count, 2 - clipped);
        assert_int_equal(split.profile.intervals[clip_tick].syncs, clipped);
        off_split_free(&split);
    }
    off_profile_free(&profile);
}

static void wrong_options_are_wrong_calls(void **state) {
    (void)state;
    off_profile profile = link_bound_profile(FAST);
    must_refuse(&profile, (off_planner_options){.master_dtype = "float32"}, OFFRT_INVALID, true, "add --host-update");
    must_refuse(&profile, (off_planner_options){.host_update = true, .master_dtype = "fp32"}, OFFRT_INVALID, true,
                "'fp32' is not float32");
    off_profile_free(&profile);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fast_host_shortens_the_step_at_the_same_limit),
        cmocka_unit_test(a_host_as_fast_as_the_link_shares_the_work),
        cmocka_unit_test(the_host_works_during_backward_where_it_has_room_for_spares),
        cmocka_unit_test(without_a_gain_the_plan_is_exact_and_says_why),
        cmocka_unit_test(state_on_the_host_counts_against_its_limit),
        cmocka_unit_test(the_host_makes_a_lower_limit_possible),
        cmocka_unit_test(recipes_keep_their_sources),
        cmocka_unit_test(host_memory_follows_the_dtypes),
        cmocka_unit_test(a_gradient_that_appears_in_the_update_keeps_its_slice_on_the_device),
        cmocka_unit_test(the_host_clips_its_own_gradients),
        cmocka_unit_test(wrong_options_are_wrong_calls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
