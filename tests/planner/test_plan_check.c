/* Breaks the example plan in each way that the checker must notice. */
#include "tests/planner/files.h"
#include "tests/testing.h"

#include <stdlib.h>

#define STORE(b) "[\"store\", " #b "]"
#define RELEASE(b) "[\"release\", " #b "]"
#define FETCH(b) "[\"fetch\", " #b "]"
#define WAIT(b) "[\"wait\", " #b "]"
#define DROP(b) "[\"drop\", " #b "]"
#define RECOMPUTE(b) "[\"recompute\", " #b "]"
#define AND ", "
#define REPEAT(first, end)                                                                                             \
    "\"model\"", "\"repeat\": {\"first\": " #first ", \"end\": " #end ", \"count\": 3}, \"model\""

#define RECIPE(due_ticks, sources)                                                                                     \
    "\"recipe\": {\"lead_ticks\": 1, \"due_ticks\": " #due_ticks ", \"sources\": [" sources                            \
    "], \"scratch_bytes\": 512, \"compute_s\": 0.5, \"host_s\": 0.25}"
/* Activation 2 is dropped at tick 2 and recomputed from parameter 0 at tick 6, instead of being moved. */
#define RECOMPUTING                                                                                                    \
    "6, 6]], \"tier\": \"host\"", "6, 6]], " RECIPE(5, "0"), STORE(2), DROP(2), ", \"actions\": [" RELEASE(2) "]", "", \
        AND FETCH(2), "", WAIT(2), RECOMPUTE(2), "12582912", "4194304"
/* Activation 3 lives on to tick 6 too, where it is recomputed from activation 2. */
#define CHAINED                                                                                                        \
    RECOMPUTING, "\"span\": 2", "\"span\": 4", "[\"read\", 4, 4]]", "[\"read\", 6, 6]], " RECIPE(3, "2"),              \
        "\"growth_bytes\": 1048576", "\"growth_bytes\": 1048576, \"actions\": [" DROP(3) "]", "18874368", "22020608",  \
        "20971520", "22020608"
/* Parameter 0 and its gradient go to the host for interval 8. */
#define ON_HOST                                                                                                        \
    ", [\"write\", 8, 8]]}", "], \"host_tick\": 8, \"tier\": \"host\"}", ", [\"read\", 8, 8]]}",                       \
        "], \"host_tick\": 8, \"tier\": \"host\" }", WAIT(5), STORE(4) AND RELEASE(4) AND RELEASE(0) AND WAIT(5),      \
        STORE(5), STORE(5) AND FETCH(0) AND WAIT(0), "16777216", "99999999", "12582912", "20971520"

/* A NULL `fault` means that the edited plan must pass. */
static void check_edited(const char *fault, const char *const *edits) {
    off_plan plan;
    offrt_error err = {.message = "no fault"};
    write_edited_example(edits);
    offrt_status status = off_plan_read("edited.plan", &plan, &err);
    if (status == OFFRT_OK)
        status = off_plan_check(&plan, &err);
    off_plan_free(&plan);
    assert_contains(err.message, fault ? fault : "no fault");
    assert_int_equal(status != OFFRT_OK, fault != NULL);
}

#define assert_fault(fault, ...) check_edited((fault), (const char *[]){__VA_ARGS__, NULL})

static void example_passes(void **state) {
    (void)state;
    check_edited(NULL, (const char *[]){NULL});
}

static void buffers_must_be_resident_at_every_use(void **state) {
    (void)state;
    assert_fault("tick 6 (unpack 'a'): buffer 2 (activation 'a#0') is used while it is away", AND FETCH(2), "", WAIT(2),
                 "");
    assert_fault("is used before its fetch is waited for", WAIT(2), "");
    assert_fault("is released while in use", RELEASE(1) AND, "", RELEASE(2), RELEASE(2) AND RELEASE(1));
    assert_fault("has a tier and no transfers", "[\"read\", 4, 4]]", "[\"read\", 4, 4]], \"tier\": \"host\"");
}

static void stores_need_data_that_is_ready_and_new(void **state) {
    (void)state;
    assert_fault("is stored before its write has ended", STORE(2) AND, "", RELEASE(5), RELEASE(5) AND STORE(2));
    assert_fault("is written while it is being stored", "[\"write\", 1, 1]", "[\"write\", 1, 1], [\"write\", 2, 2]");
    assert_fault("is stored although it has not changed", RELEASE(1), STORE(1) AND RELEASE(1));
    assert_fault("is stored while it is away or in flight", STORE(5), STORE(5) AND STORE(5));
}

static void releases_need_a_current_home(void **state) {
    (void)state;
    assert_fault("buffer 2 (activation 'a#0') is released although its home is stale", STORE(2) AND, "");
    assert_fault("buffer 5 (state 'a.weight:momentum_buffer') is released although its home is stale", STORE(5), "");
    assert_fault("is released although its home is stale", "[\"read\", 2, 4]", "[\"write\", 2, 4]");
    assert_fault("is released while it is away", RELEASE(2), RELEASE(2) AND RELEASE(2));
}

static void fetches_and_waits_come_in_pairs(void **state) {
    (void)state;
    assert_fault("is fetched although it is not away", RELEASE(1) AND, "");
    assert_fault("is waited for without a fetch", WAIT(5), WAIT(5) AND WAIT(5));
}

static void dead_buffers_have_no_transfers(void **state) {
    (void)state;
    assert_fault("has an action while it is dead", FETCH(5), FETCH(5) AND RELEASE(2));
    assert_fault("dies with a transfer in flight", "[\"read\", 8, 8]]", "[\"read\", 8, 8]], \"tier\": \"host\"",
                 STORE(5), STORE(5) AND STORE(4));
    const char *wait = WAIT(2);
    assert_fault("dies with a transfer in flight", ", [\"read\", 6, 6]", "", wait, "");
}

static void limits_and_predictions_must_hold(void **state) {
    (void)state;
    assert_fault(NULL, "20971520", "18874368");
    assert_fault("tick 4 (unpack 'b') needs 18.0 MiB, which is 1 B over the limit", "20971520", "18874367");
    assert_fault("set-up needs", "5242880", "20971521");
    assert_fault("predicted_peak_bytes is 18874369, but the actions give 18874368", "18874368", "18874369");
    assert_fault("host_bytes is 4194304, but the homes take 12582912", "12582912", "4194304");
    assert_fault("disk_bytes is 0", "\"disk_bytes\": 4194304", "\"disk_bytes\": 0");
    assert_fault("over the host limit", "16777216", "12582911");
}

static void a_fetch_must_not_overshoot_before_the_release_that_follows(void **state) {
    (void)state;
    const char *tick = "{\"id\": 5, \"kind\": \"unpack\",", *busier = "{\"id\": 5, \"kind\": \"unpack\", "
                                                                      "\"unmanaged_bytes\": 4194304,";
    assert_fault(NULL, tick, busier);
    assert_fault("tick 5 (unpack 'b') needs 21.0 MiB", tick, busier, RELEASE(1) AND FETCH(2), FETCH(2) AND RELEASE(1));
}

static void tiers_must_suit_the_device(void **state) {
    (void)state;
    assert_fault("the host tier, which the CPU device lacks", "cuda", "cpu");
    assert_fault("only for a parameter that the step never writes", "\"tier\": \"disk\"",
                 "\"tier\": \"disk\", \"in_file\": true");
    assert_fault("has transfers but no tier", ", \"tier\": \"disk\"", "");
}

static void a_repeat_must_end_as_it_began(void **state) {
    (void)state;
    assert_fault(NULL, REPEAT(3, 6), STORE(2) AND, "", RELEASE(2), "", AND FETCH(2), "", WAIT(2), "",
                 "[\"read\", 6, 6]], \"tier\": \"host\"", "[\"read\", 6, 6]]", RELEASE(1), "", FETCH(5),
                 RELEASE(1) AND FETCH(5), "20971520", "27262976", "18874368", "27262976", "12582912", "4194304");
    assert_fault("is not in the same place before and after the repeat", REPEAT(3, 5));
    assert_fault("is born within the repeat and outlives it", REPEAT(3, 4), RELEASE(2), "", "20971520", "99999999");
    /* The second round would store what the first has stored already. */
    assert_fault("is stored while it is away or in flight", REPEAT(2, 3), AND WAIT(1), "", RELEASE(5),
                 RELEASE(5) AND WAIT(1));
}

static void recipes_and_host_updates_are_written_as_they_were_read(void **state) {
    (void)state;
    off_plan plan;
    offrt_error err;
    const char *path = OFF_SOURCE_DIR "/tests/fuzz/corpus/plan/chain-and-host-update";
    assert_ok(off_plan_read(path, &plan, &err), err);
    assert_ok(off_plan_check(&plan, &err), err);
    const off_recipe *recipe = &plan.step.buffers[3].recipe;
    assert_true(recipe->lead_ticks == 1 && recipe->due_ticks == 3 && recipe->scratch_bytes == 512);
    assert_true(recipe->source_count == 1 && recipe->sources[0] == 2 && recipe->host_s == 0.25);
    assert_true(plan.step.buffers[4].updated_on_host && plan.step.buffers[4].host_tick == 8);
    char *written = plan_text(&plan), *read = read_text(path);
    assert_string_equal(written, read);
    free(written);
    free(read);
    off_plan_free(&plan);
}

static void a_recipe_must_fit_its_step(void **state) {
    (void)state;
    assert_fault("only an activation can have", "8, 8]]}", "8, 8]], " RECIPE(1, "") "}");
    assert_fault("does not start within the step", RECOMPUTING, "\"lead_ticks\": 1", "\"lead_ticks\": 2");
    assert_fault("is not due where a later use starts", RECOMPUTING, "\"due_ticks\": 5", "\"due_ticks\": 4");
    assert_fault("is not due where a later use starts", RECOMPUTING, "[\"read\", 6, 6]", "[\"read\", 5, 6]");
    assert_fault("is not due where a later use starts", RECOMPUTING, "\"due_ticks\": 5", "\"due_ticks\": 10");
    assert_fault("negative or absurd figure", RECOMPUTING, "0.25", "1e300");
    assert_fault("the key 'host_s' is missing", RECOMPUTING, "host_s", "gpu_s");
    assert_fault("the key 'cost' is unknown", RECOMPUTING, "\"host_s\"", "\"cost\": 1, \"host_s\"");
    assert_fault("'recipe' must be an object", "8, 8]]}", "8, 8]], \"recipe\": 1}");
}

static void sources_are_parameters_and_earlier_activations_that_live_long_enough(void **state) {
    (void)state;
    assert_fault(NULL, RECOMPUTING, "[0]", "[]");
    assert_fault("'sources' must be a list", RECOMPUTING, "[0]", "0");
    assert_fault("'source' must be a whole number from 0 to 5", RECOMPUTING, "[0]", "[6]");
    assert_fault("has the same source twice", RECOMPUTING, "[0]", "[0, 1, 0]");
    assert_fault("neither a parameter nor an earlier activation", RECOMPUTING, "[0]", "[2]");
    assert_fault("neither a parameter nor an earlier activation", RECOMPUTING, "[0]", "[3]");
    assert_fault("neither a parameter nor an earlier activation", RECOMPUTING, "[0]", "[5]");
    assert_fault("does not live until its recipe is due", "\"span\": 2", "\"span\": 5", "[\"read\", 4, 4]]",
                 "[\"read\", 7, 7]], " RECIPE(4, "2"));
}

static void only_what_a_recipe_can_bring_back_is_dropped(void **state) {
    (void)state;
    assert_fault(NULL, RECOMPUTING);
    assert_fault("is dropped although it has no recipe", RELEASE(2), DROP(2));
    assert_fault("is dropped while it is away", RECOMPUTING, DROP(2), DROP(2) AND DROP(2));
    assert_fault("is dropped while in use", RECOMPUTING, "[\"write\", 1, 1]", "[\"write\", 1, 2]");
    assert_fault("outside the gap that its recipe serves", RECOMPUTING, "1, 1]", "1, 1], [\"read\", 4, 4]");
    assert_fault("outside the gap that its recipe serves", RECOMPUTING, "\"span\": 6", "\"span\": 7", FETCH(5),
                 DROP(2));
    assert_fault("is used before it is recomputed", RECOMPUTING, RECOMPUTE(2), "");
    assert_fault("is recomputed although it was not dropped", RECOMPUTING, RECOMPUTE(2), RECOMPUTE(2) AND RECOMPUTE(2));
    assert_fault("has a tier and no transfers", RECOMPUTING, "0.25}", "0.25}, \"tier\": \"host\"");
}

static void a_recomputed_activation_has_no_copy_at_home(void **state) {
    (void)state;
#define HOMED RECOMPUTING, "0.25}", "0.25}, \"tier\": \"host\"", "\"host_bytes\": 4194304", "\"host_bytes\": 12582912"
#define ROUND_TRIP STORE(2) AND RELEASE(2) AND FETCH(2) AND WAIT(2)
    assert_fault(NULL, HOMED, DROP(2), ROUND_TRIP AND DROP(2), RECOMPUTE(2), RECOMPUTE(2) AND ROUND_TRIP);
    assert_fault("its home is stale", HOMED, DROP(2), ROUND_TRIP AND DROP(2), RECOMPUTE(2),
                 RECOMPUTE(2) AND RELEASE(2));
    assert_fault("is fetched although it was dropped", HOMED, RECOMPUTE(2), FETCH(2) AND WAIT(2));
    assert_fault("is dropped while it is away or in flight", HOMED, DROP(2), STORE(2) AND DROP(2));
}

static void a_recipe_needs_its_sources_and_its_scratch(void **state) {
    (void)state;
    const char *fault = "buffer 1 (parameter 'b.weight') is read by a recipe while";
    assert_fault(fault, RECOMPUTING, "[0]", "[1]");
    assert_fault(fault, RECOMPUTING, "[0]", "[1]", RECOMPUTE(2), FETCH(1) AND RECOMPUTE(2) AND WAIT(1) AND RELEASE(1));
    assert_fault(NULL, RECOMPUTING, "[0]", "[1]", RECOMPUTE(2), FETCH(1) AND WAIT(1) AND RECOMPUTE(2) AND RELEASE(1));
    assert_fault(NULL, CHAINED, RECOMPUTE(2), RECOMPUTE(2) AND RECOMPUTE(3));
    assert_fault("buffer 2 (activation 'a#0') is read by a recipe", CHAINED, RECOMPUTE(2),
                 RECOMPUTE(3) AND RECOMPUTE(2));
    assert_fault("tick 6 (unpack 'a') needs 20.0 MiB, which is 1 B over", RECOMPUTING, ": 512,", ": 7340033,");
}

static void a_host_update_finds_both_buffers_at_home(void **state) {
    (void)state;
    assert_fault(NULL, ON_HOST);
    assert_fault("buffer 4 (gradient 'a.weight') is updated on the host while it is not away", ON_HOST, RELEASE(4) AND,
                 "");
    assert_fault("buffer 0 (parameter 'a.weight') is updated on the host while it is not away", ON_HOST, AND FETCH(0),
                 "", RELEASE(0), RELEASE(0) AND FETCH(0));
    assert_fault(NULL, ON_HOST, "\"base_bytes", "\"master_dtype\": \"float64\", \"host_state_bytes\": 9, \"base_bytes");
    assert_fault("of state on the host are over the host limit", ON_HOST, "\"base_bytes",
                 "\"host_state_bytes\": 99999998, \"base_bytes");
    assert_fault("'int8' is no known master_dtype", "\"base_bytes", "\"master_dtype\": \"int8\", \"base_bytes");
    assert_fault("has no home there", ON_HOST, "8, \"tier\": \"host\"", "8");
    assert_fault("only for parameters and gradients under CUDA", ON_HOST, "cuda", "cpu");
    assert_fault("only for parameters and gradients under CUDA", "\"tier\": \"disk\"", "\"host_tick\": 0");
    assert_fault("while the device uses it", ON_HOST, "\"host_tick\": 8", "\"host_tick\": 1");
    assert_fault("is updated on the host outside its life", ON_HOST, "8, \"tier\": \"host\" }", "6 }");
    assert_fault("without its gradient or parameter", ON_HOST, "\"host_tick\": 8", "\"host_tick\": 9");
    assert_fault("without its gradient or parameter", ON_HOST, "\"host_tick\": 8, ", "");
    assert_fault("without its gradient or parameter", "2, 4]],", "2, 4]], \"host_tick\": 8,");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(example_passes),
        cmocka_unit_test(buffers_must_be_resident_at_every_use),
        cmocka_unit_test(stores_need_data_that_is_ready_and_new),
        cmocka_unit_test(releases_need_a_current_home),
        cmocka_unit_test(fetches_and_waits_come_in_pairs),
        cmocka_unit_test(dead_buffers_have_no_transfers),
        cmocka_unit_test(limits_and_predictions_must_hold),
        cmocka_unit_test(a_fetch_must_not_overshoot_before_the_release_that_follows),
        cmocka_unit_test(tiers_must_suit_the_device),
        cmocka_unit_test(a_repeat_must_end_as_it_began),
        cmocka_unit_test(recipes_and_host_updates_are_written_as_they_were_read),
        cmocka_unit_test(a_recipe_must_fit_its_step),
        cmocka_unit_test(sources_are_parameters_and_earlier_activations_that_live_long_enough),
        cmocka_unit_test(only_what_a_recipe_can_bring_back_is_dropped),
        cmocka_unit_test(a_recomputed_activation_has_no_copy_at_home),
        cmocka_unit_test(a_recipe_needs_its_sources_and_its_scratch),
        cmocka_unit_test(a_host_update_finds_both_buffers_at_home),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
