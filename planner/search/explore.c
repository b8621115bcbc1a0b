/* How much it tries depends on the size of the problem, never on the clock. */
#include "planner/search/explore.h"

#include "planner/model/grains.h"
#include "planner/search/choose.h"
#include "planner/search/neighbour.h"

#include <math.h>

/* What the transfers of one choice are worth in a problem of `size` ticks and gaps, in schedules of the quick kind. */
#define EFFORT(size) (110000 / (size) + 500000000 / ((size) * (size)))
#define MOST_EFFORT 300
#define LEAST_EFFORT 2

/* A choice whose first openings are this much slower than the best is not searched further. */
#define HOPELESS 1.05

/* From this size on planning takes a second or more, and tells how far it has got. */
#define SLOW_SIZE 25000

/* A choice to start from: a rounding of the program's shares, with its chains cut. */
typedef struct seed {
    double threshold;
    double chains; /* so many of the longest chain fit within the limit; 0: as in the best seed so far */
} seed;

/* Some length of chain is between one block and two, where the cuts fall on the blocks' inputs. */
static const seed seeds[] = {{0.5, 4},  {0.5, 9},   {0.5, 2.7}, {0.5, 6}, {0.5, 13},
                             {0.5, 20}, {0.5, 1.5}, {0.1, 0},   {0.9, 0}};

static const uint8_t grains[] = {OFF_CHEAP, OFF_INNER};

typedef struct explorer {
    const off_problem *problem;
    off_listener listener;
    off_attempt *best;
    int64_t limit_bytes, effort;
    int first_openings;
    int64_t trials;
    double fastest_s;                                         /* of those trials */
    uint64_t tried[OFF_COUNT(seeds) + OFF_COUNT(grains) + 1]; /* a hash of each choice */
    int tried_count;
    bool *chosen;
    off_ranked *order;
} explorer;

static int64_t size_of(const off_problem *problem) {
    return problem->tick_count + problem->gap_count;
}

static void note_trial(explorer *e, const off_attempt *a) {
    if (size_of(e->problem) < SLOW_SIZE)
        return;
    e->fastest_s = e->trials ? fmin(e->fastest_s, a->search.best_step_s) : a->search.best_step_s;
    off_note(e->listener, "planning %d buffers: trial %lld, the best step so far takes %.4g s",
             e->problem->profile->step.buffer_count, (long long)++e->trials, e->fastest_s);
}

static void open_transfers(explorer *e, off_attempt *a) {
    for (int opening = 0; opening < e->first_openings; opening++) {
        off_search_open(&a->search, opening);
        note_trial(e, a);
    }
}

/* The result depends only on the choice, so a policy that demands the same choice gets the same plan. */
static void finish_transfers(explorer *e, off_attempt *a) {
    uint64_t random = 0;
    for (int opening = e->first_openings; a->search.effort < e->effort; opening++) {
        if (opening < 2 * OFF_OPENINGS)
            off_search_open(&a->search, opening);
        else if (a->search.best_step_s < INFINITY)
            off_search_vary(&a->search, &random);
        else
            return;
        note_trial(e, a);
    }
}

static double cost_of(const off_attempt *a) {
    return a->search.best_step_s + a->search.best_burden_s;
}

static bool is_faster(const off_attempt *a, const off_attempt *than) {
    if (!than)
        return true;
    return fabs(cost_of(a) / cost_of(than) - 1) < 1e-9 ? a->search.best_score < than->search.best_score
                                                       : cost_of(a) < cost_of(than);
}

/* Searches on if that might beat the best, and then keeps the better. */
static void contend(explorer *e, off_attempt *a) {
    if (!e->best || cost_of(a) <= cost_of(e->best) * HOPELESS)
        finish_transfers(e, a);
    off_attempt_keep(&e->best, a, is_faster(a, e->best));
}

static bool is_new(explorer *e, const bool *chosen) {
    uint64_t hash = 0;
    for (int32_t b = 0; b < e->problem->profile->step.buffer_count; b++)
        hash = chosen[b] ? (hash ^ (hash >> 29) ^ (uint64_t)(b + 1)) * 0x9E3779B97F4A7C15U : hash;
    for (int i = 0; i < e->tried_count; i++)
        if (e->tried[i] == hash)
            return false;
    e->tried[e->tried_count++] = hash;
    return true;
}

/* Whether the compute alone, recipes included, leaves a chance of beating the best. */
static bool has_a_chance(const explorer *e, const off_attempt *a) {
    return !e->best || off_compute_s(&a->variant.problem) <= cost_of(e->best);
}

/* Leaves in *out the attempt at `chosen` after its first openings, or NULL if there is no need for one. */
static offrt_status start(explorer *e, off_attempt **out, offrt_error *err) {
    *out = NULL;
    if (!is_new(e, e->chosen))
        return OFFRT_OK;
    offrt_status status = off_attempt_open(e->problem, e->chosen, e->limit_bytes, out, err);
    if (!status && has_a_chance(e, *out)) {
        open_transfers(e, *out);
        return OFFRT_OK;
    }
    off_attempt_close(*out);
    *out = NULL;
    return status;
}

/* Leaves the most promising seed in *leader. */
static offrt_status try_seeds(explorer *e, const float *shares, off_attempt **leader, offrt_error *err) {
    const off_step *step = &e->problem->profile->step;
    double usable_bytes = (double)(e->limit_bytes - step->base_bytes - step->slack_bytes),
           best_chains = seeds[0].chains;
    for (size_t i = 0; i < OFF_COUNT(seeds) && (e->tried_count - 1) * e->first_openings <= e->effort; i++) {
        double chains = seeds[i].chains > 0 ? seeds[i].chains : best_chains;
        off_attempt *a;
        off_choose_by_share(e->problem, shares, seeds[i].threshold, e->chosen, e->order);
        if (!off_cut_chains(e->problem, (int64_t)(usable_bytes / chains), e->chosen))
            return off_no_memory(err);
        OFF_TRY(start(e, &a, err));
        bool better = a && is_faster(a, *leader);
        best_chains = better ? chains : best_chains;
        off_attempt_keep(leader, a, better);
    }
    return OFFRT_OK;
}

/* So that the search is never slower than the policies that recompute just these. */
static offrt_status try_grains(explorer *e, offrt_error *err) {
    for (size_t i = 0; i < OFF_COUNT(grains); i++) {
        off_attempt *a;
        off_choose_by_rule(e->problem, grains[i], e->chosen);
        OFF_TRY(start(e, &a, err));
        if (a)
            contend(e, a);
    }
    return OFFRT_OK;
}

/* Changes what the best attempt recomputes, a little at a time. Each trial also has a variant to build. */
static offrt_status vary_recipes(explorer *e, offrt_error *err) {
    uint64_t random = 0;
    for (int64_t trial = 0; trial < e->effort / 4 && e->best->search.best_step_s < INFINITY; trial++) {
        for (int32_t b = 0; b < e->problem->profile->step.buffer_count; b++)
            e->chosen[b] = e->best->chosen[b];
        for (int changes = off_next_random(&random) < 0.3 ? 2 : 1; changes; changes--)
            off_choose_neighbour(e->problem, &random, e->chosen);
        off_attempt *a;
        offrt_status status = off_attempt_open(e->problem, e->chosen, e->limit_bytes, &a, err);
        if (!status && has_a_chance(e, a))
            off_search_adopt(&a->search, &e->best->search);
        off_attempt_keep(&e->best, a, !status && is_faster(a, e->best));
        OFF_TRY(status);
    }
    return OFFRT_OK;
}

/* The first attempt contends after the seeds, which usually show it to be hopeless. */
static offrt_status choose_recipes(explorer *e, off_attempt *first, const float *shares, offrt_error *err) {
    off_attempt *leader = NULL;
    is_new(e, first->chosen);
    offrt_status status = try_seeds(e, shares, &leader, err);
    bool leads = leader && is_faster(leader, first);
    contend(e, leads ? leader : first);
    if (leader)
        contend(e, leads ? first : leader);
    OFF_TRY(status);
    OFF_TRY(try_grains(e, err));
    return vary_recipes(e, err);
}

offrt_status off_explore(off_attempt **best, const float *shares, off_listener listener, offrt_error *err) {
    off_attempt *first = *best;
    explorer e = {.problem = first->variant.original, .listener = listener, .limit_bytes = first->search.limit_bytes};
    off_pool pool = {0};
    int64_t useful = 12 * OFF_OPENINGS + e.problem->gap_count, size = size_of(e.problem);
    e.effort = off_max(LEAST_EFFORT, off_min(off_min(MOST_EFFORT, useful), EFFORT(size)));
    e.first_openings = (int)off_min(1 + e.effort / 25, 5);
    offrt_status status = OFFRT_OK;
    if (OFF_TAKE(&pool, e.chosen, e.problem->profile->step.buffer_count) &&
        OFF_TAKE(&pool, e.order, e.problem->profile->step.buffer_count)) {
        open_transfers(&e, first);
        if (shares)
            status = choose_recipes(&e, first, shares, err);
        else
            contend(&e, first);
        *best = e.best;
    }
    status = pool.failed ? off_no_memory(err) : status;
    off_pool_free(&pool);
    return status;
}
