/* What a refusal, and `--limit min`, say of the smallest limit. */
#include "base/array.h"
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

enum { EMBED, BLOCK, HEAD, LOSS, LOSS_BACK, HEAD_BACK, BLOCK_BACK, ACCUMULATE, GRADIENT, UPDATE, STEP };
enum { WEIGHT, ITS_GRADIENT, ITS_STATE, SAVED };

static off_profile profile;
static char said[1100];

/* Three layers, of which 'embed' has a weight of 10 MiB, and 'block' saves 20 MiB. */
static void make_model(off_device_kind device) {
    off_profile_free(&profile);
    profile = new_profile(device);
    int32_t embed = add_module(&profile, 0, "embed"), block = add_module(&profile, 0, "block");
    int32_t head = add_module(&profile, 0, "head");
    const int32_t ticks[STEP][2] = {{OFFRT_TICK_ENTER, embed},    {OFFRT_TICK_SAVE, block},
                                    {OFFRT_TICK_ENTER, head},     {OFFRT_TICK_SAVE, 0},
                                    {OFFRT_TICK_UNPACK, 0},       {OFFRT_TICK_UNPACK, head},
                                    {OFFRT_TICK_UNPACK, block},   {OFFRT_TICK_ACCUMULATE, embed},
                                    {OFFRT_TICK_GRADIENT, embed}, {OFFRT_TICK_UPDATE, embed}};
    for (int t = 0; t < STEP; t++)
        add_tick(&profile, (offrt_tick_kind)ticks[t][0], ticks[t][1], 1);
    add_use(&profile, add_buffer(&profile, OFFRT_PARAMETER, "embed", 10 * OFF_MIB, -1), EMBED, EMBED, false);
    add_use(&profile, WEIGHT, UPDATE, UPDATE, true);
    add_use(&profile, add_buffer(&profile, OFFRT_GRADIENT, "embed", 10 * OFF_MIB, GRADIENT), GRADIENT, UPDATE, true);
    add_use(&profile, add_buffer(&profile, OFFRT_STATE, "embed:moments", 20 * OFF_MIB, -1), UPDATE, UPDATE, true);
    add_use(&profile, add_buffer(&profile, OFFRT_ACTIVATION, "block#0", 20 * OFF_MIB, BLOCK), BLOCK, BLOCK, true);
    add_use(&profile, SAVED, BLOCK_BACK, BLOCK_BACK, false);
    finish_profile(&profile);
}

static int set_up(void **state) {
    (void)state;
    make_model(OFF_DEVICE_CPU);
    return 0;
}

static int tear_down(void **state) {
    off_profile_free(&profile);
    return leave_scratch(state);
}

static void set_temporaries(int32_t tick, int64_t mebibytes) {
    profile.step.ticks[tick].unmanaged_bytes = profile.step.ticks[tick].growth_bytes = mebibytes * OFF_MIB;
}

static const char *refusal(off_planner_options options) {
    static offrt_error err;
    off_plan plan;
    assert_int_equal(off_planner_generate(&profile, &options, &plan, NULL, &err), OFFRT_OVER_LIMIT);
    return err.message;
}

static void assert_says(const char *part) {
    const char *message = refusal(OPTIONS(.limit = "1MiB"));
    assert_contains(message, part);
}

static void hear(void *context, const char *note) {
    (void)context;
    snprintf(said, sizeof said, "%s", note);
}

static void the_logits_are_named_with_what_comes_next(void **state) {
    (void)state;
    profile.step.base_bytes = 300 * OFF_MIB;
    profile.step.slack_bytes = 16 * OFF_MIB;
    set_temporaries(LOSS_BACK, 2000);
    assert_string_equal(refusal(OPTIONS(.limit = "1GiB")),
                        "a limit of 1.00 GiB is too low: the smallest feasible one is 2.27 GiB (--limit 2.27GiB, or "
                        "--limit min).\n"
                        "It is set by the backward pass of the loss, which follows 'head':\n"
                        "   1.95 GiB  temporaries: the inputs, results and scratch space of operations\n"
                        "    300 MiB  the interpreter, libraries and whatever else is not a tensor\n"
                        "   16.0 MiB  the rest\n"
                        "To lower it, compute the logits and the loss in chunks, or use smaller batches with gradient "
                        "accumulation.\n"
                        "Next comes the optimizer's update of 'embed', with 356 MiB.");
    off_plan plan = must_plan(&profile, OPTIONS(.limit = "min", .explain_min = true, .message = hear));
    assert_contains(said, "the smallest limit is 2.27 GiB.\n");
    assert_string_equal(strchr(said, '\n'), strchr(refusal(OPTIONS(.limit = "1GiB")), '\n'));
    off_plan_free(&plan);
}

static void each_place_has_its_name_and_its_remedy(void **state) {
    (void)state;
    static const struct {
        int32_t tick;
        const char *place, *remedy;
    } cases[] = {{BLOCK, "by the forward pass of 'block' (Module):", "To lower it, use smaller batches"},
                 {HEAD, "by the forward pass of 'head' (Module):", "the loss in chunks"},
                 {LOSS, "by the forward pass of the loss, which follows 'head':", "the loss in chunks"},
                 {BLOCK_BACK, "by the backward pass of 'block' (Module):", "To lower it, use smaller batches"},
                 {UPDATE, "by the optimizer's update of 'embed':", "freeze 'embed', or use an optimizer with less"},
                 {STEP, "by the script's code between steps:", "smaller pieces"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        set_temporaries(cases[i].tick, 500);
        assert_says(cases[i].place);
        assert_says(cases[i].remedy);
        set_temporaries(cases[i].tick, 0);
    }
    profile.step.setup_bytes = OFF_GIB;
    assert_says("by building the model, before the first step:\n   1.00 GiB  what the script holds");
    assert_says("load a checkpoint a shard at a time");
}

static void a_loss_within_a_wrapper_is_still_the_loss(void **state) {
    (void)state;
    profile.modules[3].parent = profile.intervals[LOSS].module = 2;
    set_temporaries(LOSS, 500);
    assert_says("by the forward pass of the loss, which follows 'head':");
}

static void a_smaller_batch_is_not_offered_for_a_weights_gradient(void **state) {
    (void)state;
    profile.step.buffers[ITS_GRADIENT].size_bytes = 500 * OFF_MIB;
    set_temporaries(ACCUMULATE, 560);
    assert_says("500 MiB  weights, gradients and state in use: gradient 'embed'\n   60.0 MiB  temporaries");
    assert_says("To lower it, split 'embed' among several modules, or give it a smaller dtype.\nNext");
}

static void memory_that_never_leaves_is_told_from_temporaries(void **state) {
    (void)state;
    for (int t = 0; t <= STEP; t++)
        profile.step.ticks[t].unmanaged_bytes = 900 * OFF_MIB;
    profile.step.ticks[BLOCK].unmanaged_bytes += 100 * OFF_MIB;
    assert_says("900 MiB  tensors that cannot move");
    assert_says("100 MiB  temporaries");
    assert_says("To lower it, free, or load as needed, any tensors");
    profile.ranks = calloc(profile.rank_count = 1, sizeof *profile.ranks);
    assert_non_null(profile.ranks);
    profile.ranks->bucket_bytes = 800 * OFF_MIB;
    assert_says("800 MiB  DDP's buckets");
    assert_says("To lower it, shard the model with FSDP2");
}

static void the_base_has_a_remedy_only_on_the_cpu(void **state) {
    (void)state;
    profile.step.base_bytes = 4 * OFF_GIB;
    assert_says("To lower it, import less");
    profile.step.base_bytes = 250 * OFF_MIB;
    assert_says("To lower it, split or freeze");
    make_model(OFF_DEVICE_CUDA);
    profile.step.base_bytes = 4 * OFF_GIB;
    assert_says("4.00 GiB  the GPU's context");
    assert_says("No change to the script or the options would lower it much.");
}

static void only_a_tier_that_would_help_is_offered(void **state) {
    (void)state;
    set_temporaries(HEAD, 30);
    profile.disk_free_bytes = 0;
    assert_says("50.0 MiB  tensors with no room to go to");
    assert_says("To lower it, record again with more free space in the --spill-dir.");
    make_model(OFF_DEVICE_CUDA);
    set_temporaries(HEAD, 30);
    profile.links[OFF_TIER_DISK] = (off_link){0};
    profile.host_free_bytes = 0;
    assert_says("To lower it, raise --host-limit.");
}

static void the_policy_is_blamed_for_what_it_keeps(void **state) {
    (void)state;
    set_temporaries(HEAD, 25);
    const char *message = refusal(OPTIONS(.limit = "1MiB", .policy = "optimizer"));
    assert_contains(message, "30.0 MiB  kept by the policy, such as activation 'block#0'");
    assert_contains(message, "To lower it, let the planner choose, with --policy auto.");
}

static void a_near_miss_and_the_default_limit_are_worded_apart(void **state) {
    (void)state;
    const char *message = refusal(OPTIONS(.limit = "41943039"));
    assert_contains(message, "a limit of 41943039 bytes is too low: the smallest feasible one is 40.0 MiB");
    profile.device_free_bytes = 10 * OFF_MIB;
    message = refusal(OPTIONS(.limit = NULL));
    assert_contains(message, "the default limit of 9.00 MiB");
    profile.step.base_bytes = 1;
    assert_int_equal(suggested_bytes(&profile, OPTIONS(.limit = "40MiB")), 401 * OFF_MIB / 10 + 1);
}

static void a_policy_that_looks_at_the_limit_is_tried_at_the_one_suggested(void **state) {
    (void)state;
    set_temporaries(HEAD, 50);
    write_text("mine.lua", "return {plan = function(profile)\n"
                           "  if profile.limit_bytes > 1 << 20 then offplan.keep(profile.buffers[3]) end\n"
                           "  offplan.search() end}");
    assert_int_equal(suggested_bytes(&profile, OPTIONS(.limit = "1MiB", .policy = "mine.lua")), 70 * OFF_MIB);
    write_text("mine.lua", "return {plan = function(profile) assert(profile.limit_bytes == 1 << 20) end}");
    const char *message = refusal(OPTIONS(.limit = "1MiB", .policy = "mine.lua"));
    assert_contains(message, "but fails at that limit too");
    assert_null(strstr(message, "(--limit"));
}

static void long_names_are_cut_between_characters(void **state) {
    (void)state;
    char *name = calloc(2002, 1), *end = name;
    assert_non_null(name);
    for (int i = 0; i < 1000; i++)
        end = stpcpy(end, "\xC3\xA9");
    *end = 'z';
    free(profile.modules[2].name);
    profile.modules[2].name = name;
    set_temporaries(BLOCK, 500);
    assert_says("pass of '...\xC3\xA9");
    assert_says("\xC3\xA9z' (Module):");
    assert_says("\nNext comes");
}

#define TEST(name) cmocka_unit_test_setup(name, set_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_logits_are_named_with_what_comes_next),
        TEST(each_place_has_its_name_and_its_remedy),
        TEST(a_loss_within_a_wrapper_is_still_the_loss),
        TEST(a_smaller_batch_is_not_offered_for_a_weights_gradient),
        TEST(memory_that_never_leaves_is_told_from_temporaries),
        TEST(the_base_has_a_remedy_only_on_the_cpu),
        TEST(only_a_tier_that_would_help_is_offered),
        TEST(the_policy_is_blamed_for_what_it_keeps),
        TEST(a_near_miss_and_the_default_limit_are_worded_apart),
        TEST(a_policy_that_looks_at_the_limit_is_tried_at_the_one_suggested),
        TEST(long_names_are_cut_between_characters),
    };
    return cmocka_run_group_tests(tests, enter_scratch, tear_down);
}
