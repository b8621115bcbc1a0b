#include "planner/rewrite/cycles.h"
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdio.h>
#include <stdlib.h>

/* Each letter is a call. In the result a loop is written as (ab)3. */
static void assert_stretches(const char *script, const char *expected) {
    int32_t calls[64], count = (int32_t)strlen(script);
    off_stretch stretches[64];
    char text[256] = "";
    for (int32_t c = 0; c < count; c++)
        calls[c] = (unsigned char)script[c];
    for (int32_t s = 0, found = off_find_stretches(calls, count, stretches); s < found; s++)
        snprintf(text + strlen(text), sizeof text - strlen(text), stretches[s].loops ? "(%.*s)%d" : "%.*s",
                 stretches[s].period, script + stretches[s].first, stretches[s].count);
    assert_string_equal(text, expected);
}

static void loops_are_found_among_single_calls(void **state) {
    (void)state;
    assert_stretches("e", "e");
    assert_stretches("ttttttt", "(t)7");
    assert_stretches("eddddddv", "e(d)6v");
    assert_stretches("eucucucucv", "e(uc)4v");
    assert_stretches("eddddddrrrrrv", "e(d)6(r)5v");
}

static void a_script_that_starts_again_is_one_round_with_the_highest_counts(void **state) {
    (void)state;
    assert_stretches("edddddvedddddddv", "e(d)7v");
    assert_stretches("ptttttptptttttt", "p(t)6");
    assert_stretches("edddddvedd", "e(d)5v");
}

static void assert_round_trip(const off_plan *plan) {
    off_plan again;
    offrt_error err;
    char *text = plan_text(plan);
    write_text("inference.plan", text);
    assert_ok(off_plan_read("inference.plan", &again, &err), err);
    char *text_again = plan_text(&again);
    assert_string_equal(text_again, text);
    free(text);
    free(text_again);
    off_plan_free(&again);
}

static void random_scripts_get_sound_plans_that_never_store(void **state) {
    (void)state;
    int64_t cycles = 0, fetched_bytes = 0;
    for (uint64_t seed = 0; seed < 40; seed++) {
        off_profile profile = random_inference_profile(seed);
        off_plan least = must_plan(&profile, (off_planner_options){.limit = "min"});
        char limit[32];
        snprintf(limit, sizeof limit, "%lld", (long long)(least.limit_bytes + least.plain_peak_bytes) / 2);
        off_plan plan = must_plan(&profile, (off_planner_options){.limit = limit});
        assert_int_equal(bytes_acted_on(&plan, OFF_STORE, ANY_KIND) + bytes_acted_on(&least, OFF_STORE, ANY_KIND), 0);
        assert_true(plan.lower_bound_s <= plan.predicted_step_s * (1 + 1e-6));
        assert_round_trip(&plan);
        cycles += plan.step.cycles.count;
        fetched_bytes += bytes_acted_on(&plan, OFF_FETCH, ANY_KIND);
        off_plan_free(&least);
        off_plan_free(&plan);
        off_profile_free(&profile);
    }
    assert_true(cycles > 10 && fetched_bytes > 0);
}

static void a_cast_halves_what_is_fetched_and_is_refused_for_training(void **state) {
    (void)state;
    off_planner_options cast = {.limit = "min", .settings = (const char *[]){"cast=bfloat16"}, .setting_count = 1};
    off_profile profile = random_inference_profile(3), training = tiny_profile();
    off_plan exact = must_plan(&profile, (off_planner_options){.limit = "min"}), narrow = must_plan(&profile, cast);
    assert_true(bytes_acted_on(&narrow, OFF_FETCH, ANY_KIND) > 0);
    assert_true(bytes_acted_on(&narrow, OFF_FETCH, ANY_KIND) * 3 < bytes_acted_on(&exact, OFF_FETCH, ANY_KIND) * 2);
    assert_round_trip(&narrow);
    must_refuse(&training, cast, OFFRT_INVALID, false, "only for inference");
    off_plan_free(&exact);
    off_plan_free(&narrow);
    off_profile_free(&profile);
    off_profile_free(&training);
}

/* The wide copy of a cast weight raises the smallest limit, which the first round of planning cannot know. */
static void the_limit_that_is_suggested_allows_for_casts(void **state) {
    (void)state;
    off_planner_options cast = {.limit = "1", .settings = (const char *[]){"cast=bfloat16"}, .setting_count = 1};
    off_profile profile = random_inference_profile(3);
    assert_true(suggested_bytes(&profile, cast) > suggested_bytes(&profile, (off_planner_options){.limit = "1"}));
    off_profile_free(&profile);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loops_are_found_among_single_calls),
        cmocka_unit_test(a_script_that_starts_again_is_one_round_with_the_highest_counts),
        cmocka_unit_test(random_scripts_get_sound_plans_that_never_store),
        cmocka_unit_test(a_cast_halves_what_is_fetched_and_is_refused_for_training),
        cmocka_unit_test(the_limit_that_is_suggested_allows_for_casts),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
