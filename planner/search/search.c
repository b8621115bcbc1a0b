/* No one rule suits every model and link, so the search tries several, and lets the simulator judge them. */
#include "planner/search/search.h"

#include "base/size.h"
#include "planner/model/host_cost.h"
#include "planner/search/homes.h"
#include "planner/search/neighbour.h"

#include <math.h>
#include <string.h>

/* Links vary from run to run, so a plan is also judged on slow ones; and of two equal plans, the one that copies less
 * wins. */
#define SLOW_LINKS 2.0
#define SLOW_SHARE 0.01
#define COPY_SHARE 0.0002

#define YIELDING_EFFORT 3
#define LEVELS 12
#define SPARING_OPENINGS 2
#define SPARING_COST 0.02
#define PARTLY_SPARING_COST 0.005

typedef struct opening {
    double booking_slowdown; /* 0: no booking */
    double headroom;         /* in typical buffers */
    /* State streams both ways at once during the update, which booking cannot see. That is a gain on a link whose
     * directions are independent, and a loss on one where they are not. */
    double state_bias;
    double slowdown; /* for the scheduler */
    off_tier preferred;
} opening;

/* The most dependable come first. */
static const opening openings[OFF_OPENINGS] = {
    {1.2, 1, 0, 1, OFF_TIER_HOST}, {0.7, 1, -0.8, 1, OFF_TIER_HOST}, {2, 1, 0, 2, OFF_TIER_HOST},
    {1, 1, 0, 1, OFF_TIER_DISK},   {0, 1, -0.8, 1, OFF_TIER_HOST},   {4, 1, 0, 2, OFF_TIER_HOST},
    {0, 1, 3, 1.5, OFF_TIER_HOST}, {0, 2, 0, 1, OFF_TIER_DISK},      {2.5, 1, 3, 1.5, OFF_TIER_HOST},
    {0, 0, 0, 1, OFF_TIER_HOST},   {0, 6, 0, 1, OFF_TIER_HOST},
};

static double typical_bytes(const off_problem *problem) {
    double sum = 1, squares = 0;
    for (const off_gap *gap = problem->gaps; gap < problem->gaps + problem->gap_count; gap++) {
        double bytes = gap->rule == OFF_OPEN || gap->rule == OFF_GO ? (double)off_gap_bytes(problem, gap) : 0;
        sum += bytes;
        squares += bytes * bytes;
    }
    return squares / sum;
}

void off_search_init(off_search *search, const off_problem *problem, off_pool *pool) {
    *search = (off_search){.problem = problem,
                           .selector = off_selector_new(problem, pool),
                           .best_score = INFINITY,
                           .best_step_s = INFINITY,
                           .typical_bytes = typical_bytes(problem)};
    off_scheduler_init(&search->scheduler, problem, pool);
    off_moves_init(&search->best, problem, pool);
    off_moves_init(&search->trial, problem, pool);
    off_moves_init(&search->leanest, problem, pool);
    OFF_TAKE(pool, search->hints, problem->gap_count);
}

static int64_t peak_of(off_search *s, const off_moves *moves) {
    return off_moves_footprint(moves, s->problem, s->scheduler.bytes);
}

int64_t off_search_ideal_peak(off_search *search) {
    off_search *s = search;
    const off_problem *problem = s->problem;
    s->trial.count = 0;
    for (int32_t g = 0; g < problem->gap_count; g++)
        if (problem->gaps[g].rule == OFF_OPEN || problem->gaps[g].rule == OFF_GO)
            s->trial.items[s->trial.count++] = (off_move){.gap = g};
    off_moves_stretch(&s->trial, problem);
    return peak_of(s, &s->trial);
}

offrt_status off_search_least(off_search *search, bool open_may_go, int64_t *least_bytes, offrt_error *err) {
    off_search *s = search;
    off_selection selection = {.limit_bytes = off_search_ideal_peak(s),
                               .preferred = OFF_TIER_DISK,
                               .by_home_size = true,
                               .levels = 2 * LEVELS};
    /* Usually the tiers hold everything, and there is nothing to choose. */
    memset(s->hints, open_may_go ? OFF_GO : OFF_OPEN, (size_t)s->problem->gap_count);
    int32_t homeless =
        off_select(s->selector, &(off_selection){.preferred = OFF_TIER_DISK, .hints = s->hints}, &s->leanest);
    if (open_may_go && peak_of(s, &s->leanest) > selection.limit_bytes)
        homeless = off_select(s->selector, &selection, &s->leanest);
    *least_bytes = peak_of(s, &s->leanest);
    s->has_leanest = homeless < 0;
    if (homeless < 0)
        return OFFRT_OK;
    const off_buffer *buffer = &s->problem->profile->step.buffers[homeless];
    return off_fail(err, OFFRT_OVER_LIMIT,
                    "the policy offloads %s '%.200s' (%s), for which no tier has room; offload less, or %s",
                    off_buffer_kind_names[buffer->kind], buffer->name, off_size(buffer->size_bytes).text,
                    off_room_remedy(off_tiers_for(s->problem, homeless)));
}

/* Schedules the trial's moves, and keeps them if they are the best so far. */
static void judge(off_search *s, int64_t limit_bytes, off_manner manner) {
    off_promote(s->selector, &s->trial);
    off_schedule(&s->scheduler, &s->trial, limit_bytes, manner);
    s->effort += manner.stores_yield ? YIELDING_EFFORT - 1 : 0;
    off_timing timing = off_play(&s->scheduler, &s->trial, (off_conditions){2, 2, 1});
    double step_s = timing.step_s, burden_s = s->problem->profile->step.device == OFF_DEVICE_CUDA
                                                  ? off_host_burden_s(step_s, timing.host_s, s->problem->script_host_s)
                                                  : 0;
    if (step_s + burden_s >= s->best_score)
        return;
    double slow_s =
        off_simulate(s->scheduler.simulator, &s->scheduler.script, (off_conditions){2, 2, SLOW_LINKS}).step_s;
    double score =
        step_s + burden_s + SLOW_SHARE * (slow_s - step_s) + COPY_SHARE * off_moves_copy_s(&s->trial, s->problem);
    if (score < s->best_score) {
        s->best_score = score;
        s->best_step_s = step_s;
        s->best_burden_s = burden_s;
        s->best_manner = manner;
        off_moves_copy(&s->best, &s->trial, s->problem);
    }
}

static bool select_trial(off_search *s, const off_selection *selection) {
    s->effort++;
    return off_select(s->selector, selection, &s->trial) < 0 && peak_of(s, &s->trial) <= selection->limit_bytes;
}

void off_search_open(off_search *search, int number) {
    off_search *s = search;
    const opening *how = &openings[number % OFF_OPENINGS];
    off_selection selection = {.limit_bytes = s->limit_bytes,
                               .slowdown = how->booking_slowdown,
                               .headroom_bytes = (int64_t)(how->headroom * s->typical_bytes),
                               .preferred = how->preferred,
                               .state_bias = how->state_bias,
                               .levels = LEVELS};
    bool selected = select_trial(s, &selection);
    if (!selected && (!s->has_leanest || peak_of(s, &s->leanest) > s->limit_bytes))
        return;
    if (!selected)
        off_moves_copy(&s->trial, &s->leanest, s->problem);
    if (!selected || how->booking_slowdown == 0)
        off_prune(&s->scheduler, &s->trial, s->limit_bytes - selection.headroom_bytes);
    judge(s, s->limit_bytes, (off_manner){how->slowdown, number >= OFF_OPENINGS, 0});
}

static void try_hints(off_search *s, const int8_t *tier_hints, double headroom, off_manner manner) {
    off_selection selection = {.limit_bytes = s->limit_bytes,
                               .headroom_bytes = (int64_t)(headroom * s->typical_bytes),
                               .levels = LEVELS / 4,
                               .hints = s->hints,
                               .tier_hints = tier_hints};
    if (select_trial(s, &selection))
        judge(s, s->limit_bytes, manner);
}

/* A buffer whose gaps are cut differently is left to the selector. */
void off_search_adopt(off_search *search, const off_search *other) {
    const int32_t *ours = search->problem->first_gap, *theirs = other->problem->first_gap;
    memset(search->hints, OFF_OPEN, (size_t)search->problem->gap_count);
    for (const off_move *move = other->best.items; move < other->best.items + other->best.count; move++) {
        int32_t b = other->problem->gaps[move->gap].buffer;
        if (ours[b + 1] - ours[b] == theirs[b + 1] - theirs[b])
            search->hints[ours[b] + move->gap - theirs[b]] = OFF_GO;
    }
    try_hints(search, other->best.tiers, 0, other->best_manner);
}

void off_search_spare(off_search *search, int64_t spare_bytes) {
    off_search *s = search, before = *search;
    if (!s->best.count || peak_of(s, &s->best) <= s->limit_bytes - spare_bytes)
        return;
    off_moves_copy(&s->leanest, &s->best, s->problem);
    s->has_leanest = false;
    s->best_score = s->best_step_s = INFINITY;
    s->limit_bytes -= spare_bytes;
    off_search_adopt(s, s);
    for (int number = 0; number < SPARING_OPENINGS; number++)
        off_search_open(s, number);
    s->limit_bytes += spare_bytes;
    if (s->best_step_s <= before.best_step_s * (1 + SPARING_COST))
        return;
    s->best_score = s->best_step_s = INFINITY;
    off_moves_copy(&s->trial, &s->leanest, s->problem);
    judge(s, s->limit_bytes, (off_manner){before.best_manner.slowdown, before.best_manner.stores_yield, spare_bytes});
    if (s->best_step_s <= before.best_step_s * (1 + PARTLY_SPARING_COST))
        return;
    off_moves_copy(&s->best, &s->leanest, s->problem);
    s->best_score = before.best_score;
    s->best_step_s = before.best_step_s;
    s->best_burden_s = before.best_burden_s;
}

void off_search_vary(off_search *search, uint64_t *random) {
    off_search *s = search;
    off_hint_neighbour(s->problem, &s->best, off_max(0, s->problem->plain_peak_bytes - s->limit_bytes) / 2, random,
                       s->hints);
    double headroom = off_next_random(random) < 0.5;
    off_manner manner = s->best_manner;
    if (off_next_random(random) < 0.4)
        manner.slowdown = 1 + off_next_random(random) * (SLOW_LINKS - 1);
    manner.stores_yield ^= off_next_random(random) < 0.1;
    try_hints(s, s->best.tiers, headroom, manner);
}

static void schedule_demands(off_search *s, int64_t limit_bytes) {
    off_selection demanded = {.limit_bytes = limit_bytes};
    for (int variant = 0; variant < 3; variant++) {
        if (!select_trial(s, &demanded))
            off_moves_copy(&s->trial, &s->leanest, s->problem);
        judge(s, limit_bytes, (off_manner){variant == 1 ? SLOW_LINKS : 1, variant == 2, 0});
    }
}

/* Such a policy is there to save memory, so it takes only a little room for transfers in flight; and more only if the
 * user has offered it and it buys speed. */
void off_search_follow(off_search *search, int64_t least_bytes, bool limit_given) {
    off_search *s = search;
    double sum = 1, squares = 0;
    for (int32_t m = 0; m < s->leanest.count; m++) {
        double bytes = (double)off_gap_bytes(s->problem, &s->problem->gaps[s->leanest.items[m].gap]);
        sum += bytes;
        squares += bytes * bytes;
    }
    int64_t lean_bytes = off_min(s->limit_bytes, least_bytes + (int64_t)(4 * squares / sum));
    off_moves_copy(&s->best, &s->leanest, s->problem);
    if (!s->leanest.count)
        return;
    schedule_demands(s, lean_bytes);
    s->best_score *= 0.99;
    if (limit_given && lean_bytes < s->limit_bytes)
        schedule_demands(s, s->limit_bytes);
}
