/* The bound and the search against every plan of small random problems. The plans are listed here, without the
 * planner's notion of gaps, and the plan checker says which are valid. `test_exhaustive FIRST COUNT` tries other seeds.
 */
#include "planner/model/simulate.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <math.h>
#include <stdlib.h>

enum { BUFFERS = 3, TICKS = 8, MOST_FATES = 64, MOST_PEAKS = 128 };
enum { WEIGHT, OUTER, INNER };

/* Where backward starts to ask for activations, and so where recipes may start to run. */
#define FIRST_DUE 5

static uint64_t first_seed = 0, seed_count = 10;

/* The tick of each of a buffer's actions, or -1. */
typedef struct fate {
    int32_t ticks[OFF_ACTION_KINDS];
} fate;

typedef struct enumeration {
    off_profile profile;
    off_simulator *simulator;
    fate fates[BUFFERS][MOST_FATES];
    int fate_counts[BUFFERS];
    /* The fastest plan for each peak that some plan has. */
    int64_t peaks_bytes[MOST_PEAKS];
    double fastest_s[MOST_PEAKS];
    int peak_count;
} enumeration;

static int64_t random_bytes(uint64_t *random) {
    return (1 + random_below(random, 64)) * OFF_MIB;
}

static void add_buffers(off_profile *profile, uint64_t *random) {
    add_buffer(profile, OFFRT_PARAMETER, "weight", random_bytes(random), -1);
    add_use(profile, WEIGHT, 0, 1, false);
    add_use(profile, WEIGHT, 6, 7, random_below(random, 2));
    for (int32_t b = OUTER; b <= INNER; b++) {
        int32_t due = FIRST_DUE + (b == OUTER);
        add_buffer(profile, OFFRT_ACTIVATION, b == OUTER ? "outer" : "inner", random_bytes(random), b);
        add_use(profile, b, b, b, true);
        add_use(profile, b, due, due, false);
        int32_t skipped = (int32_t)random_below(random, 2);
        add_recipe(profile, b, &(int32_t[]){WEIGHT, OUTER}[skipped], b - skipped, random_below(random, 100) * 3e-4);
        profile->step.buffers[b].recipe.scratch_bytes = random_bytes(random) / 8;
    }
}

static off_profile small_profile(uint64_t seed) {
    uint64_t random = (seed + 1) * 0x9E3779B97F4A7C15U;
    off_profile profile = new_profile((off_device_kind)(seed % 2));
    off_tier tier = seed % 2 ? OFF_TIER_HOST : OFF_TIER_DISK;
    for (int32_t t = 0; t < TICKS - 1; t++) {
        add_tick(&profile,
                 t == 0       ? OFFRT_TICK_FORWARD
                 : t <= INNER ? OFFRT_TICK_SAVE
                              : OFFRT_TICK_UNPACK,
                 0, random_below(&random, 100) * 3e-4);
        off_tick *tick = &profile.step.ticks[t];
        tick->growth_bytes = tick->unmanaged_bytes = random_bytes(&random) * (t == 3 || t == 4 ? 8 : 1) / 2;
    }
    add_buffers(&profile, &random);
    profile.links[OFF_TIER_DISK] = (off_link){0};
    set_link(&profile, tier, 2e7 * (20 + random_below(&random, 150)), 2e7 * (20 + random_below(&random, 150)),
             0.4 + random_below(&random, 61) / 100.0);
    for (int d = 0; tier == OFF_TIER_DISK && d < OFF_DIRECTIONS; d++)
        profile.links[tier].compute_s_per_byte[d] = random_below(&random, 50) * 1e-12;
    finish_profile(&profile);
    return profile;
}

/* The buffer is idle from tick `first`, and next used at `due`. */
static int list_fates(fate *fates, int32_t first, int32_t due, bool stale, bool has_recipe) {
    int count = 0;
    fates[count++] = (fate){{-1, -1, -1, -1, -1, -1}};
    for (int32_t release = first; release < due; release++)
        for (int32_t store = first; store <= (stale ? release : first); store++)
            for (int32_t fetch = release + 1; fetch <= due; fetch++)
                for (int32_t wait = (int32_t)off_max(fetch, FIRST_DUE); wait <= due; wait++)
                    fates[count++] = (fate){{stale ? store : -1, release, fetch, wait, -1, -1}};
    for (int32_t tick = FIRST_DUE; has_recipe && tick <= due; tick++)
        fates[count++] = (fate){{-1, -1, -1, -1, first, tick}};
    return count;
}

/* With no figures filled in, a valid plan fails only the last check, which tells its peak. 0 if it is not valid. */
static int64_t peak_of(const off_plan *plan) {
    static const char clue[] = "but the actions give ";
    offrt_error err;
    assert_int_not_equal(off_plan_check(plan, &err), OFFRT_OK);
    const char *found = strstr(err.message, clue);
    return found ? strtoll(found + strlen(clue), NULL, 10) : 0;
}

static void note_plan(enumeration *e, int64_t peak_bytes, double step_s) {
    int p = 0;
    while (p < e->peak_count && e->peaks_bytes[p] != peak_bytes)
        p++;
    assert_true(p < MOST_PEAKS);
    e->fastest_s[p] = p == e->peak_count ? step_s : fmin(step_s, e->fastest_s[p]);
    e->peaks_bytes[p] = peak_bytes;
    e->peak_count += p == e->peak_count;
}

/* Copies that share a tick start in the order `order`; recipes run in order of birth. */
static void try_plan(enumeration *e, const fate *const *fates, const int32_t *order, int64_t *peak_bytes) {
    static const off_action_kind kinds[] = {OFF_DROP, OFF_STORE, OFF_RELEASE, OFF_FETCH, OFF_WAIT, OFF_RECOMPUTE};
    off_action actions[BUFFERS * OFF_ACTION_KINDS];
    int32_t first_action[TICKS + 1] = {0}, count = 0;
    int8_t tiers[BUFFERS], tier = e->profile.step.device == OFF_DEVICE_CPU ? OFF_TIER_DISK : OFF_TIER_HOST;
    for (int32_t t = 0; t < TICKS; first_action[++t] = count)
        for (int i = 0; i < OFF_ACTION_KINDS * BUFFERS; i++) {
            off_action_kind kind = kinds[i / BUFFERS];
            int32_t b = kind == OFF_RECOMPUTE ? i % BUFFERS : order[i % BUFFERS];
            if (fates[b]->ticks[kind] == t)
                actions[count++] = (off_action){kind, b};
        }
    for (int b = 0; b < BUFFERS; b++)
        tiers[b] = (int8_t)(fates[b]->ticks[OFF_RELEASE] < 0 ? OFF_NO_TIER : tier);
    if (*peak_bytes < 0)
        *peak_bytes = peak_of(&(off_plan){.step = e->profile.step,
                                          .tiers = tiers,
                                          .actions = actions,
                                          .first_action = first_action,
                                          .limit_bytes = INT64_MAX});
    if (*peak_bytes)
        note_plan(
            e, *peak_bytes,
            off_simulate(e->simulator, &(off_script){tiers, actions, first_action}, (off_conditions){4, 1, 1}).step_s);
}

/* The order matters only if two copies share a tick and a direction. */
static bool has_ties(const fate *const *fates) {
    for (int i = 0; i < 2 * BUFFERS; i++) {
        off_action_kind kind = i % 2 ? OFF_STORE : OFF_FETCH;
        int32_t tick = fates[i / 2]->ticks[kind];
        if (tick >= 0 && tick == fates[(i / 2 + 1) % BUFFERS]->ticks[kind])
            return true;
    }
    return false;
}

static void enumerate(enumeration *e) {
    static const int32_t orders[][BUFFERS] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    off_problem problem;
    offrt_error err;
    assert_ok(off_problem_init(&problem, &e->profile, (off_repeat){0}, 0, &err), err);
    e->simulator = off_simulator_new(&problem, &problem.pool);
    int total = 1;
    for (int b = 0; b < BUFFERS; b++) {
        const off_use *uses = e->profile.step.buffers[b].uses;
        total *= e->fate_counts[b] =
            list_fates(e->fates[b], uses[0].last + 1, uses[1].first, b != WEIGHT || uses[1].writes, b != WEIGHT);
    }
    for (int number = 0; number < total; number++) {
        const fate *fates[BUFFERS];
        for (int b = 0, rest = number; b < BUFFERS; rest /= e->fate_counts[b++])
            fates[b] = &e->fates[b][rest % e->fate_counts[b]];
        int64_t peak_bytes = -1;
        for (size_t o = 0; o < (has_ties(fates) ? OFF_COUNT(orders) : 1) && peak_bytes; o++)
            try_plan(e, fates, orders[o], &peak_bytes);
    }
    off_problem_free(&problem);
}

static bool is_on_frontier(const enumeration *e, int p) {
    for (int q = 0; q < e->peak_count; q++)
        if (e->peaks_bytes[q] < e->peaks_bytes[p] && e->fastest_s[q] <= e->fastest_s[p] * (1 + 1e-9))
            return false;
    return true;
}

typedef struct tally {
    int limits, best_found, recomputing;
    double worst_search, search_sum, bound_sum; /* as ratios to the best plan */
} tally;

static void compare_at(const enumeration *e, int p, uint64_t seed, tally *t) {
    char limit[32];
    snprintf(limit, sizeof limit, "%lld", (long long)e->peaks_bytes[p]);
    off_plan plan = must_plan(&e->profile, (off_planner_options){.limit = limit});
    double best_s = fmin(e->fastest_s[p], plan.predicted_step_s), search = plan.predicted_step_s / best_s;
    if (plan.lower_bound_s > best_s * (1 + 1e-6))
        fail_msg("seed %llu, limit %s: a plan of %f s beats the bound of %f s", (unsigned long long)seed, limit, best_s,
                 plan.lower_bound_s);
    t->limits++;
    t->best_found += search < 1.001;
    t->recomputing += bytes_acted_on(&plan, OFF_RECOMPUTE, ANY_KIND) > 0;
    t->worst_search = fmax(t->worst_search, search);
    t->search_sum += search;
    t->bound_sum += plan.lower_bound_s / best_s;
    off_plan_free(&plan);
}

static void no_plan_beats_the_bound_and_few_beat_the_search(void **state) {
    (void)state;
    tally t = {0};
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        enumeration e = {.profile = small_profile(seed)};
        enumerate(&e);
        for (int p = 0; p < e.peak_count; p++)
            if (is_on_frontier(&e, p))
                compare_at(&e, p, seed, &t);
        off_profile_free(&e.profile);
    }
    print_message("%d limits: the search finds the best plan at %d, is %.2f%% slower on average and %.1f%% at worst; "
                  "the bound is %.1f%% below it on average\n",
                  t.limits, t.best_found, 100 * (t.search_sum / t.limits - 1), 100 * (t.worst_search - 1),
                  100 * (1 - t.bound_sum / t.limits));
    assert_true(t.limits >= 3 * (int)seed_count && t.recomputing >= t.limits / 5);
    assert_true(t.best_found >= t.limits * 9 / 10 && t.search_sum < 1.01 * t.limits);
    assert_true(t.bound_sum > 0.9 * t.limits);
}

int main(int argc, char **argv) {
    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_plan_beats_the_bound_and_few_beat_the_search)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
