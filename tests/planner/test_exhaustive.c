/* The bound and the search against every plan of small random problems. The plans are listed here, without the
 * planner's notion of gaps, and the plan checker says which are valid. `test_exhaustive FIRST COUNT ['*repeat']` tries
 * other seeds. */
#include "planner/bound/bound.h"
#include "planner/model/simulate.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <math.h>
#include <stdlib.h>

enum { BUFFERS = 3, MOST_TICKS = 14, MOST_FATES = 8192, MOST_PEAKS = 256 };
enum { WEIGHT, OUTER, INNER };

static uint64_t first_seed, seed_count;

typedef struct fate {
    uint8_t kinds[MOST_TICKS]; /* for each tick, a bit for each kind of action that the buffer has there */
    bool leaves;
} fate;

typedef struct enumeration {
    uint64_t seed;
    off_profile profile;
    off_repeat repeat;
    int64_t host_limit_bytes;
    off_problem problem;
    off_simulator *simulator;
    bool due[MOST_TICKS]; /* backward asks for an activation */
    fate fates[BUFFERS][MOST_FATES];
    int fate_counts[BUFFERS];
    /* The plan that is being tried. */
    int8_t tiers[BUFFERS];
    off_action actions[BUFFERS * MOST_TICKS * OFF_ACTION_KINDS];
    int32_t first_action[MOST_TICKS + 1];
    /* The fastest plan for each peak that some plan has. */
    int64_t peaks_bytes[MOST_PEAKS];
    double fastest_s[MOST_PEAKS];
    int peak_count;
} enumeration;

static int64_t random_bytes(uint64_t *random) {
    return (1 + random_below(random, 64)) * OFF_MIB;
}

static void add_random_tick(off_profile *profile, offrt_tick_kind kind, bool crowded, uint64_t *random) {
    int32_t t = add_tick(profile, kind, 0, random_below(random, 100) * 3e-4);
    off_tick *tick = &profile->step.ticks[t];
    tick->growth_bytes = tick->unmanaged_bytes = random_bytes(random) * (crowded ? 8 : 1) / 2;
}

/* Its recipe reads all earlier buffers up to `last_source`, with or without the weight. */
static void add_activation(off_profile *profile, int32_t born, int32_t due, int32_t last_source, uint64_t *random) {
    int32_t b = add_buffer(profile, OFFRT_ACTIVATION, profile->step.buffer_count == OUTER ? "outer" : "inner",
                           random_bytes(random), born);
    add_use(profile, b, born, born, true);
    add_use(profile, b, due, due, false);
    int32_t skipped = (int32_t)random_below(random, 2);
    add_recipe(profile, b, &(int32_t[]){WEIGHT, OUTER}[skipped], last_source + 1 - skipped,
               random_below(random, 100) * 3e-4);
    profile->step.buffers[b].recipe.scratch_bytes = random_bytes(random) / 8;
}

static void add_random_link(off_profile *profile, off_tier tier, uint64_t *random) {
    double out_bytes_per_s = 2e7 * (20 + random_below(random, 150)),
           in_bytes_per_s = 2e7 * (20 + random_below(random, 150));
    set_link(profile, tier, out_bytes_per_s, in_bytes_per_s, 0.4 + random_below(random, 61) / 100.0);
    for (int d = 0; profile->step.device == OFF_DEVICE_CPU && d < OFF_DIRECTIONS; d++)
        profile->links[tier].compute_s_per_byte[d] = random_below(random, 50) * 1e-12;
}

static void start_with_one_tier(enumeration *e, off_device_kind device, uint64_t *random) {
    e->profile = new_profile(device);
    e->profile.links[OFF_TIER_DISK] = (off_link){0};
    e->host_limit_bytes = OFF_GIB;
    add_random_link(&e->profile, device == OFF_DEVICE_CUDA ? OFF_TIER_HOST : OFF_TIER_DISK, random);
}

/* Two nested activations, and a weight that is idle between them. */
static void add_one_pass(off_profile *profile, uint64_t *random) {
    for (int32_t t = 0; t < 7; t++)
        add_random_tick(profile,
                        t == 0       ? OFFRT_TICK_FORWARD
                        : t <= INNER ? OFFRT_TICK_SAVE
                                     : OFFRT_TICK_UNPACK,
                        t == 3 || t == 4, random);
    add_buffer(profile, OFFRT_PARAMETER, "weight", random_bytes(random), -1);
    add_use(profile, WEIGHT, 0, 1, false);
    add_use(profile, WEIGHT, 6, 7, random_below(random, 2));
    add_activation(profile, 1, 6, WEIGHT, random);
    add_activation(profile, 2, 5, OUTER, random);
}

static void with_one_tier(enumeration *e, uint64_t *random) {
    start_with_one_tier(e, (off_device_kind)(e->seed % 2), random);
    add_one_pass(&e->profile, random);
}

/* The host tier holds the weight, and perhaps one activation or both. */
static void with_two_tiers(enumeration *e, uint64_t *random) {
    start_with_one_tier(e, OFF_DEVICE_CUDA, random);
    add_random_link(&e->profile, OFF_TIER_DISK, random);
    add_one_pass(&e->profile, random);
    e->host_limit_bytes = e->profile.step.buffers[WEIGHT].size_bytes + random_bytes(random) * (int64_t)(e->seed % 3);
}

/* Three passes of four ticks, of which the middle one repeats, and an update. A pass reads or writes the weight once,
 * at the same place as the others or not; now and then the middle one leaves it alone. */
static void with_a_repeat(enumeration *e, uint64_t *random) {
    static const offrt_tick_kind kinds[] = {OFFRT_TICK_FORWARD, OFFRT_TICK_SAVE, OFFRT_TICK_EXIT, OFFRT_TICK_UNPACK};
    off_profile *profile = &e->profile;
    start_with_one_tier(e, (off_device_kind)(e->seed % 2), random);
    e->repeat = (off_repeat){4, 8, 2 + (int32_t)random_below(random, 7)};
    uint32_t crowded_passes = 1 + random_below(random, 7);
    double middle_scale = random_below(random, 2) ? 1 : 0.2;
    for (int32_t t = 0; t < 13; t++) {
        add_random_tick(profile, t < 12 ? kinds[t % 4] : OFFRT_TICK_UPDATE,
                        crowded_passes & 1 << t / 4 && random_below(random, 2), random);
        profile->intervals[t].compute_s *= t / 4 == 1 ? middle_scale : 1;
    }
    add_buffer(profile, OFFRT_PARAMETER, "weight", 2 * random_bytes(random), -1);
    bool alike = random_below(random, 2), skips = !random_below(random, 6);
    for (int32_t first = 0, offset = 0, writes = 0; first < 12; first += skips ? 8 : 4) {
        offset = first && alike ? offset : (int32_t)random_below(random, 4);
        writes = first && alike ? writes : !random_below(random, 3);
        add_use(profile, WEIGHT, first + offset, first + offset, writes);
    }
    add_use(profile, WEIGHT, 12, 13, random_below(random, 2));
    int32_t first = random_below(random, 2) ? 0 : 4;
    add_activation(profile, first + 1, first + 3, WEIGHT, random);
    add_activation(profile, first + 5, first + 7, WEIGHT, random);
}

static fate with(const enumeration *e, fate f, off_action_kind kind, int32_t tick) {
    if (tick >= 0)
        f.kinds[tick % e->profile.step.tick_count] |= 1 << kind;
    f.leaves |= kind == OFF_RELEASE;
    return f;
}

/* Adds every way to go on from `f` after a buffer's use `u`, with `left` stretches of idleness still to decide. To wait
 * before the use helps only where a recipe may run. */
static void list_fates(enumeration *e, int32_t b, int32_t u, int32_t left, bool stale, fate f) {
    const off_buffer *buffer = &e->profile.step.buffers[b];
    if (!left) {
        assert_true(e->fate_counts[b] < MOST_FATES);
        e->fates[b][e->fate_counts[b]++] = f;
        return;
    }
    int32_t ticks = e->profile.step.tick_count, next = (u + 1) % buffer->use_count;
    int32_t first = buffer->uses[u].last + 1, end = buffer->uses[next].first + (next ? 0 : ticks);
    stale |= buffer->uses[u].writes;
    list_fates(e, b, next, left - 1, stale, f);
    for (int32_t store = first; stale && !buffer->uses[next].writes && b == WEIGHT && store <= end; store++)
        list_fates(e, b, next, left - 1, false, with(e, f, OFF_STORE, store));
    for (int32_t release = first; release < end; release++)
        for (int32_t store = stale ? first : -1; store <= (stale ? release : -1); store++)
            for (int32_t fetch = release + 1; fetch <= end; fetch++) {
                fate away = with(e, with(e, with(e, f, OFF_STORE, store), OFF_RELEASE, release), OFF_FETCH, fetch);
                for (int32_t wait = fetch; wait <= end; wait++)
                    if (wait == end || e->due[wait % ticks])
                        list_fates(e, b, next, left - 1, false, with(e, away, OFF_WAIT, wait));
            }
    for (int32_t tick = first; off_has_recipe(buffer) && tick <= end; tick++)
        if (e->due[tick])
            list_fates(e, b, next, left - 1, true, with(e, with(e, f, OFF_DROP, first), OFF_RECOMPUTE, tick));
}

/* Copies that share a tick start in the order `order`; recipes run in order of birth. */
static void lay_actions(enumeration *e, const fate *const *fates, const int32_t *order) {
    static const off_action_kind kinds[] = {OFF_DROP, OFF_STORE, OFF_RELEASE, OFF_FETCH, OFF_WAIT, OFF_RECOMPUTE};
    for (int32_t t = 0, count = 0; t < e->profile.step.tick_count; e->first_action[++t] = count) {
        int present = fates[WEIGHT]->kinds[t] | fates[OUTER]->kinds[t] | fates[INNER]->kinds[t];
        for (int k = 0; k < OFF_ACTION_KINDS; k++)
            for (int32_t i = 0; present & 1 << kinds[k] && i < BUFFERS; i++) {
                int32_t b = kinds[k] == OFF_RECOMPUTE ? i : order[i];
                if (fates[b]->kinds[t] & 1 << kinds[k])
                    e->actions[count++] = (off_action){kinds[k], b};
            }
    }
}

/* `on_disk` has a bit for each buffer. False if the device does not allow that. With two tiers all homes are in use at
 * once. */
static bool give_tiers(enumeration *e, const fate *const *fates, int on_disk) {
    int64_t host_bytes = 0;
    for (int b = 0; b < BUFFERS; b++) {
        const off_buffer *buffer = &e->profile.step.buffers[b];
        e->tiers[b] = (int8_t)(!fates[b]->leaves ? OFF_NO_TIER : on_disk & 1 << b ? OFF_TIER_DISK : OFF_TIER_HOST);
        if (e->tiers[b] == OFF_NO_TIER ? on_disk & 1 << b : !off_has_tier(&e->profile, (off_tier)e->tiers[b]))
            return false;
        host_bytes += e->tiers[b] == OFF_TIER_HOST ? buffer->size_bytes : 0;
    }
    return host_bytes <= e->host_limit_bytes;
}

/* With no figures filled in, a valid plan fails only the last check, which tells its peak. 0 if it is not valid. */
static int64_t peak_of(enumeration *e) {
    static const char clue[] = "but the actions give ";
    offrt_error err;
    off_plan plan = {.step = e->profile.step,
                     .tiers = e->tiers,
                     .actions = e->actions,
                     .first_action = e->first_action,
                     .repeat_first = e->repeat.first,
                     .repeat_end = e->repeat.end,
                     .repeat_count = e->repeat.count,
                     .limit_bytes = INT64_MAX};
    assert_int_not_equal(off_plan_check(&plan, &err), OFFRT_OK);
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

/* The order matters only if two copies share a tick and a direction. */
static bool has_ties(const fate *const *fates) {
    for (int i = 0; i < BUFFERS * MOST_TICKS; i++)
        if (fates[i % BUFFERS]->kinds[i / BUFFERS] & fates[(i + 1) % BUFFERS]->kinds[i / BUFFERS] &
            (1 << OFF_STORE | 1 << OFF_FETCH))
            return true;
    return false;
}

/* Neither the order nor the tiers change the peak. */
static void try_fates(enumeration *e, const fate *const *fates) {
    static const int32_t orders[][BUFFERS] = {{0, 1, 2}, {2, 1, 0}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}};
    off_script script = {e->tiers, e->actions, e->first_action};
    /* Activations of different passes never share a tick. */
    size_t order_count = !has_ties(fates) ? 1 : e->repeat.count ? 2 : OFF_COUNT(orders);
    int64_t peak_bytes = 0;
    for (size_t o = 0; o < order_count; o++) {
        lay_actions(e, fates, orders[o]);
        for (int on_disk = 0; on_disk < 1 << BUFFERS; on_disk++) {
            if (!give_tiers(e, fates, on_disk))
                continue;
            peak_bytes = peak_bytes ? peak_bytes : peak_of(e);
            if (!peak_bytes)
                return;
            note_plan(e, peak_bytes, off_simulate(e->simulator, &script, (off_conditions){4, INT32_MAX, 1}).step_s);
        }
    }
}

static void enumerate(enumeration *e) {
    const off_buffer *buffers = e->profile.step.buffers;
    offrt_error err;
    assert_ok(off_problem_init(&e->problem, &e->profile, e->repeat, e->host_limit_bytes, &err), err);
    e->simulator = off_simulator_new(&e->problem, &e->problem.pool);
    e->due[buffers[OUTER].uses[1].first] = e->due[buffers[INNER].uses[1].first] = true;
    int total = 1;
    for (int32_t b = 0; b < BUFFERS; b++) {
        int32_t u = 0;
        while (u + 1 < buffers[b].use_count && !buffers[b].uses[u].writes)
            u++;
        list_fates(e, b, u, buffers[b].use_count - (b != WEIGHT), false, (fate){0});
        total *= e->fate_counts[b];
    }
    for (int number = 0; number < total; number++) {
        const fate *fates[BUFFERS];
        for (int b = 0, rest = number; b < BUFFERS; rest /= e->fate_counts[b++])
            fates[b] = &e->fates[b][rest % e->fate_counts[b]];
        try_fates(e, fates);
    }
}

static bool is_on_frontier(const enumeration *e, int p) {
    for (int q = 0; q < e->peak_count; q++)
        if (e->peaks_bytes[q] < e->peaks_bytes[p] && e->fastest_s[q] <= e->fastest_s[p] * (1 + 1e-9))
            return false;
    return true;
}

typedef struct family {
    void (*make)(enumeration *e, uint64_t *random);
    uint8_t seeds[10];
    uint64_t seed_count;
    /* Over the limits at which some plan is faster than all that take less memory. Times are ratios to that plan. */
    int limits, best_found, recomputing;
    double worst_search, search_sum, bound_sum, sparse_sum;
} family;

/* The bound as a share of the best plan. */
static double bound_at(const enumeration *e, int p, int32_t probes) {
    off_bound bound;
    float shares[BUFFERS];
    offrt_error err;
    assert_ok(off_lower_bound(&e->problem, e->peaks_bytes[p], probes, NULL, &bound, shares, &err), err);
    if (bound.step_s > e->fastest_s[p] * (1 + 1e-6) || !bound.converged)
        fail_msg("seed %llu, limit %lld, %d probes: the best plan takes %f s, and the bound is %f s%s",
                 (unsigned long long)e->seed, (long long)e->peaks_bytes[p], probes, e->fastest_s[p], bound.step_s,
                 bound.converged ? "" : ", unconverged");
    return bound.step_s / e->fastest_s[p];
}

static void search_at(const enumeration *e, int p, family *f) {
    char limit[32];
    snprintf(limit, sizeof limit, "%lld", (long long)e->peaks_bytes[p]);
    off_plan plan = must_plan(&e->profile, (off_planner_options){.limit = limit});
    assert_true(plan.lower_bound_s <= fmin(e->fastest_s[p], plan.predicted_step_s) * (1 + 1e-6));
    double search = fmax(1, plan.predicted_step_s / e->fastest_s[p]);
    f->best_found += search < 1.001;
    f->recomputing += bytes_acted_on(&plan, OFF_RECOMPUTE, ANY_KIND) > 0;
    f->worst_search = fmax(f->worst_search, search);
    f->search_sum += search;
    off_plan_free(&plan);
}

static void try_seed(family *f, uint64_t seed) {
    static enumeration e;
    uint64_t random = (seed + 1) * 0x9E3779B97F4A7C15U;
    memset(&e, 0, sizeof e);
    e.seed = seed;
    f->make(&e, &random);
    finish_profile(&e.profile);
    enumerate(&e);
    for (int p = 0; p < e.peak_count; p++) {
        if (!is_on_frontier(&e, p))
            continue;
        f->limits++;
        double dense = bound_at(&e, p, OFF_PROBES), sparse = bound_at(&e, p, 1 + f->limits % 5);
        assert_true(sparse <= dense * 1.001); /* Fewer probes only leave constraints out. */
        f->bound_sum += dense;
        f->sparse_sum += sparse;
        if (f->make == with_one_tier)
            search_at(&e, p, f);
    }
    off_problem_free(&e.problem);
    off_profile_free(&e.profile);
}

static void no_plan_beats_the_bound(void **state) {
    family *f = *state;
    uint64_t count = seed_count ? seed_count : f->seed_count;
    for (uint64_t i = 0; i < count; i++)
        try_seed(f, seed_count ? first_seed + i : f->seeds[i]);
    print_message("%d limits: the bound is %.1f%% below the best plan on average, and %.1f%% with few probes\n",
                  f->limits, 100 * (1 - f->bound_sum / f->limits), 100 * (1 - f->sparse_sum / f->limits));
    assert_true(f->limits >= 2 * (int)count && f->bound_sum > 0.7 * f->limits && f->sparse_sum < f->bound_sum);
}

static void no_plan_beats_the_bound_and_few_beat_the_search(void **state) {
    const family *f = *state;
    no_plan_beats_the_bound(state);
    print_message("the search finds the best plan at %d, is %.2f%% slower on average and %.1f%% at worst\n",
                  f->best_found, 100 * (f->search_sum / f->limits - 1), 100 * (f->worst_search - 1));
    assert_true(f->recomputing >= f->limits / 5 && f->bound_sum > 0.9 * f->limits);
    assert_true(f->best_found >= f->limits * 9 / 10 && f->search_sum < 1.01 * f->limits);
}

int main(int argc, char **argv) {
    if (argc == 4)
        cmocka_set_test_filter(argv[3]);
    if (argc >= 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    family one_tier = {.make = with_one_tier, .seeds = {0, 1, 2, 3, 4, 5, 6, 7}, .seed_count = 8};
    family two_tiers = {.make = with_two_tiers, .seeds = {0, 1}, .seed_count = 2};
    /* The best plans of the last two use only the part of a gap that is after the repeat, and before it. */
    family repeat = {.make = with_a_repeat, .seeds = {0, 4, 5, 7, 13, 95}, .seed_count = 6};
    const struct CMUnitTest tests[] = {
        {"no_plan_beats_the_bound_and_few_beat_the_search", no_plan_beats_the_bound_and_few_beat_the_search, NULL, NULL,
         &one_tier},
        {"no_plan_beats_the_bound_with_two_tiers", no_plan_beats_the_bound, NULL, NULL, &two_tiers},
        {"no_plan_beats_the_bound_with_a_repeat", no_plan_beats_the_bound, NULL, NULL, &repeat}};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
