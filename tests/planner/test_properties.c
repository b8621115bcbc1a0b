/* What must hold for every plan, over seeded random profiles. `test_properties FIRST COUNT` tries other seeds. */
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

static uint64_t first_seed = 0, seed_count = 15, seed;

#define require(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            fail_msg("seed %llu: %s", (unsigned long long)seed, #condition);                                           \
    } while (0)

static const char *const random_policy =
    "return {plan = function(profile)\n"
    "  math.randomseed(#profile.ticks, #profile.buffers)\n"
    "  local verbs = {offplan.keep, offplan.offload, offplan.allow, offplan.allow}\n"
    "  for _, buffer in ipairs(profile.buffers) do\n"
    "    for _, gap in ipairs(buffer.gaps) do\n"
    "      verbs[math.random(4)](gap, {ahead = math.random(3) == 1 and math.random(0, 6) or nil})\n"
    "    end\n"
    "    if buffer.recipe and math.random(2) == 1 then offplan.recompute(buffer) end\n"
    "  end\n"
    "  for _, result in ipairs(profile.results) do verbs[math.random(4)](result) end\n"
    "  offplan.search({early = math.random()})\n"
    "end}";

static void require_sound(const off_plan *plan, const off_profile *profile) {
    offrt_error err;
    if (off_planner_check(plan, profile, &err))
        fail_msg("seed %llu: %s", (unsigned long long)seed, err.message);
    require(plan->tier_bytes[OFF_TIER_DISK] <= profile->disk_free_bytes);
    require(plan->plain_step_s <= plan->lower_bound_s || profile->early_count); /* Those have results too. */
    require(plan->lower_bound_s <= plan->predicted_step_s * (1 + 1e-9));
}

static void require_reproducible(const off_plan *plan, const off_profile *profile, off_planner_options options) {
    off_plan again = must_plan(profile, options), reread;
    offrt_error err;
    char *text = plan_text(plan);
    assert_ok(off_plan_read("written.plan", &reread, &err), err);
    assert_ok(off_planner_check(&reread, profile, &err), err);
    char *text_again = plan_text(&again), *text_reread = plan_text(&reread);
    require(strcmp(text, text_again) == 0 && strcmp(text, text_reread) == 0);
    free(text);
    free(text_again);
    free(text_reread);
    off_plan_free(&again);
    off_plan_free(&reread);
}

static off_profile draw_profile(void) {
    uint64_t random = seed;
    if (seed % 3 < 2)
        return random_profile(seed);
    off_device_kind device = (off_device_kind)random_below(&random, 2);
    int32_t layers = 2 + (int32_t)random_below(&random, 6);
    return checkpointed_profile(device, layers, 1 + (int32_t)random_below(&random, 6), seed);
}

/* Returns the plan's repeat count, or -1 if the tiers cannot hold what the policy demands. */
static int32_t try_seed(const char *policy) {
    off_profile profile = draw_profile();
    off_planner_options options = {.limit = "min", .policy = policy};
    off_plan least, plan;
    offrt_error err;
    if (off_planner_generate(&profile, &options, &least, NULL, &err)) {
        if (strcmp(policy, "auto") == 0 || !strstr(err.message, "no tier has room"))
            fail_msg("seed %llu: %s", (unsigned long long)seed, err.message);
        off_profile_free(&profile);
        return -1;
    }
    require_sound(&least, &profile);
    char limit[32];
    options.limit = limit;
    snprintf(limit, sizeof limit, "%lld", (long long)least.limit_bytes - 1);
    int64_t excess_bytes = suggested_bytes(&profile, options) - least.limit_bytes;
    require(excess_bytes >= 0 && excess_bytes <= least.limit_bytes / 100);
    snprintf(limit, sizeof limit, "%lld",
             (long long)least.limit_bytes +
                 (long long)(least.plain_peak_bytes - least.limit_bytes) / 10 * (int)(seed % 12));
    if (off_planner_generate(&profile, &options, &plan, NULL, &err))
        fail_msg("seed %llu: %s", (unsigned long long)seed, err.message);
    require_sound(&plan, &profile);
    require_reproducible(&plan, &profile, options);
    int32_t repeat_count = plan.repeat_count;
    off_plan_free(&least);
    off_plan_free(&plan);
    off_profile_free(&profile);
    return repeat_count;
}

static void plans_are_sound_feasible_and_reproducible(void **state) {
    uint64_t planned = 0, folded = 0;
    write_text("random.lua", random_policy);
    for (seed = first_seed; seed < first_seed + seed_count; seed++) {
        int32_t repeat_count = try_seed(*state);
        planned += repeat_count >= 0;
        folded += repeat_count > 0;
    }
    first_seed += seed_count; /* Each policy gets profiles of its own. */
    assert_true(planned >= seed_count / 2);
    assert_true(folded >= seed_count / 10);
}

#define FOR_POLICY(name)                                                                                               \
    { "plans_of_" name, plans_are_sound_feasible_and_reproducible, NULL, NULL, name }

int main(int argc, char **argv) {
    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    const struct CMUnitTest tests[] = {FOR_POLICY("auto"),      FOR_POLICY("activations"), FOR_POLICY("layers"),
                                       FOR_POLICY("optimizer"), FOR_POLICY("recompute"),   FOR_POLICY("random.lua")};
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
