#include "planner/bound/coarse.h"

#include <math.h>
#include <string.h>

#define RANKS_PER_OCTAVE 16

/* Each interval's footprint with every gap gone. */
static void find_floor(const off_problem *problem, int64_t *bytes) {
    for (const off_gap *gap = problem->gaps; gap < problem->gaps + problem->gap_count; gap++)
        off_steps_add(bytes, problem->tick_count, gap->first, gap->length, -off_gap_bytes(problem, gap));
    off_steps_sum(bytes, problem->tick_count);
    for (int32_t t = 0; t < problem->tick_count; t++)
        bytes[t] += problem->full_bytes[t];
}

/* Each tick's share of the step: half by its compute, and half by the bytes whose gaps it ends or starts. */
static void weigh_ticks(const off_problem *problem, double *shares) {
    double all_bytes = 1, all_s = 1e-12;
    for (const off_gap *gap = problem->gaps; gap < problem->gaps + problem->gap_count; gap++) {
        double bytes = (double)off_gap_bytes(problem, gap);
        shares[off_wrap(gap->first - 1, problem->tick_count)] += bytes;
        shares[off_wrap(gap->first + gap->length, problem->tick_count)] += bytes;
        all_bytes += 2 * bytes;
    }
    for (int32_t t = 0; t < problem->tick_count; t++)
        all_s += problem->profile->intervals[t].compute_s;
    for (int32_t t = 0; t < problem->tick_count; t++)
        shares[t] = (shares[t] / all_bytes + problem->profile->intervals[t].compute_s / all_s) / 2;
}

/* Marks the fullest interval of each equal share of the step. No segment may straddle an end of the repeat. */
static void mark_probes(const off_problem *problem, int32_t wanted, const int64_t *floor_bytes, const double *shares,
                        int32_t *marks) {
    const int64_t *full_bytes = problem->full_bytes;
    int32_t fullest = 0, peak = 0, tightest = 0;
    double share = 0;
    for (int32_t t = 0; t < problem->tick_count; t++) {
        peak = full_bytes[t] > full_bytes[peak] ? t : peak;
        tightest = floor_bytes[t] > floor_bytes[tightest] ? t : tightest;
        fullest = full_bytes[t] + floor_bytes[t] > full_bytes[fullest] + floor_bytes[fullest] ? t : fullest;
        share += shares[t];
        if (share * wanted < 1 && problem->tick_count > wanted)
            continue;
        marks[fullest] = true;
        fullest = t + 1;
        share = 0;
    }
    marks[peak] = marks[tightest] = true;
    for (int32_t r = 0; r < problem->repeats.count; r++)
        marks[problem->repeats.items[r].first - 1] = marks[problem->repeats.items[r].end - 1] = true;
}

static bool choose_probes(off_coarse *c, int32_t wanted, const int64_t *floor_bytes, off_pool *pool) {
    int32_t ticks = c->problem->tick_count;
    double *shares;
    if (!OFF_TAKE(pool, shares, ticks))
        return false;
    weigh_ticks(c->problem, shares);
    mark_probes(c->problem, wanted, floor_bytes, shares, c->probe_after);
    for (int32_t t = 0; t <= ticks; t++) {
        bool marked = c->probe_after[t];
        c->probe_after[t] = c->probe_count;
        if (marked)
            c->probes[c->probe_count++] = t;
    }
    return true;
}

/* Counts on through earlier and later steps. */
static int32_t probe_after(const off_coarse *c, int32_t position) {
    int32_t tick = off_wrap(position, c->problem->tick_count);
    return c->probe_after[tick] + (position - tick) / c->problem->tick_count * c->probe_count;
}

/* A recipe runs no sooner than the first tick in its gap at which any recipe is due, and the script repeats no call
 * early. */
static bool mark_early_recipes(off_coarse *c, off_pool *pool) {
    const off_problem *problem = c->problem;
    int32_t *next_due;
    int64_t *windows;
    if (!OFF_TAKE(pool, next_due, problem->tick_count) || !OFF_TAKE(pool, windows, c->probe_count))
        return false;
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++)
        if (problem->recipe_gaps[b] >= 0 && !off_is_result(problem, b)) {
            const off_gap *gap = &problem->gaps[problem->recipe_gaps[b]];
            next_due[gap->first + gap->length] = gap->first + gap->length;
        }
    for (int32_t t = problem->tick_count - 1; t >= 0; t--)
        next_due[t] = next_due[t] ? t : next_due[t + 1];
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++)
        if (problem->recipe_gaps[b] >= 0 && !off_is_result(problem, b)) {
            const off_gap *gap = &problem->gaps[problem->recipe_gaps[b]];
            windows[c->probe_after[next_due[gap->first]]]++;
            windows[c->probe_after[gap->first + gap->length]]--;
        }
    off_steps_sum(windows, c->probe_count);
    for (int32_t k = 0; k < c->probe_count; k++)
        c->early_recipes[k] = windows[k] > 0 ? OFF_EARLY_FOR_FREE : OFF_NEVER_EARLY;
    return true;
}

/* In each backward pass, early results count at the probe with the most bytes. */
static void charge_fullest(off_coarse *c, const int64_t *bytes) {
    for (int32_t k = 0, fullest = -1; k <= c->probe_count; k++) {
        if (k < c->probe_count && c->early_recipes[k]) {
            fullest = fullest < 0 || bytes[c->probes[k]] > bytes[c->probes[fullest]] ? k : fullest;
        } else if (fullest >= 0) {
            c->early_recipes[fullest] = OFF_EARLY_AT_A_COST;
            fullest = -1;
        }
    }
}

static double redo_s_per_byte(const off_problem *problem, int32_t b) {
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    return buffer->recipe.compute_s / (double)buffer->size_bytes;
}

static int32_t rank_of(double seconds) {
    int exponent;
    double fraction = frexp(seconds + 1e-30, &exponent);
    return (exponent + 200) * RANKS_PER_OCTAVE + (int32_t)(fraction * 2 * RANKS_PER_OCTAVE);
}

static void set_choices(const off_problem *problem, int32_t g, const off_goal *obeyed, off_span *span) {
    const off_gap *gap = &problem->gaps[g];
    off_rule rule = obeyed || gap->forced ? gap->rule : OFF_OPEN;
    rule =
        obeyed && problem->recipe_gaps[gap->buffer] == g && off_must_recompute(problem, gap->buffer) ? OFF_REDO : rule;
    int demanded = obeyed || gap->forced ? (int)problem->tier_rules[gap->buffer] : OFF_NO_TIER;
    for (int tier = 0; tier < OFF_TIERS && (rule == OFF_OPEN || rule == OFF_GO); tier++)
        if (off_has_tier(problem->profile, (off_tier)tier) && (demanded == OFF_NO_TIER || demanded == tier))
            span->tiers |= 1 << tier;
    bool allowed = !obeyed || rule == OFF_REDO || (obeyed->may_recompute && off_may_recompute(problem, gap->buffer));
    if (problem->recipe_gaps[gap->buffer] == g && allowed)
        span->redo_rank = rank_of(redo_s_per_byte(problem, gap->buffer));
    span->must_go = rule == OFF_GO || rule == OFF_REDO;
}

/* A part of a gap, between two offsets. */
typedef struct part {
    int32_t from, to;
    bool stored_for_free, fetched;
} part;

static void add_span(off_coarse *c, int32_t g, part p, const off_goal *obeyed) {
    const off_problem *problem = c->problem;
    const off_gap *gap = &problem->gaps[g];
    int32_t first = probe_after(c, gap->first + p.from);
    off_span span = {.first = off_wrap(first, c->probe_count),
                     .count = probe_after(c, gap->first + p.to) - first,
                     .stored = gap->version >= 0 && !p.stored_for_free,
                     .fetched = p.fetched};
    span.home_count = p.stored_for_free ? 0 : span.count;
    set_choices(problem, g, obeyed, &span);
    if (!span.count || (!span.tiers && !span.redo_rank))
        return;
    int32_t last = c->span_count - 1;
    if (last >= 0 && span.stored && c->spans[last].stored &&
        problem->gaps[c->span_gaps[last]].version == gap->version) {
        span.early_count = off_wrap(span.first - c->spans[last].first, c->probe_count);
        c->items[c->item_count - 1].count++;
    } else {
        if (span.stored)
            span.early_count = (int32_t)off_min(first - probe_after(c, gap->first + gap->store_from), c->probe_count);
        c->items[c->item_count++] = (off_item){.first = c->span_count, .count = 1};
    }
    c->span_gaps[c->span_count] = g;
    c->spans[c->span_count++] = span;
}

/* How many times a repeat starts or ends between the write and the gap. */
static int borders_since_write(const off_problem *problem, const off_gap *gap) {
    int count = 0;
    for (const off_repeat *r = problem->repeats.items; r < problem->repeats.items + problem->repeats.count; r++)
        count += (off_wrap(gap->first - r->first, problem->tick_count) < -gap->store_from) +
                 (off_wrap(gap->first - r->end, problem->tick_count) < -gap->store_from);
    return count;
}

/* A copy at a gap's end within a repeat is made in every round, which a plan avoids by using only the part of the gap
 * outside it. So the gap is cut at the repeat's border, and only its last part needs a fetch. A store in flight at a
 * border shares its time among the rounds through the queue of such a part. Where there is none, it is not counted. */
static void add_spans(off_coarse *c, int32_t b, const off_goal *obeyed) {
    const off_problem *problem = c->problem;
    for (int32_t g = problem->first_gap[b], cuts = 0; g < problem->first_gap[b + 1]; g++) {
        const off_gap *gap = &problem->gaps[g];
        int32_t end = off_wrap(gap->first + gap->length, problem->tick_count);
        const off_repeat *left = off_repeat_at(&problem->repeats, gap->first),
                         *entered = off_repeat_at(&problem->repeats, end);
        cuts = g > 0 && gap[-1].version == gap->version ? cuts : 0;
        part p = {.stored_for_free = borders_since_write(problem, gap) > cuts};
        if (left && gap->version >= 0 && left->end - gap->first < gap->length) {
            p.to = left->end - gap->first;
            add_span(c, g, p, obeyed);
            p.from = p.to;
            cuts++;
        }
        if (entered && end - entered->first < gap->length) {
            p.to = gap->length - (end - entered->first);
            add_span(c, g, p, obeyed);
            p.from = p.to;
            cuts++;
        }
        p.to = gap->length;
        p.fetched = gap->fetched;
        add_span(c, g, p, obeyed);
    }
}

static double hash_of(const off_coarse *c, const off_item *item) {
    const unsigned char *bytes = (const unsigned char *)&c->spans[item->first];
    uint64_t hash = 0;
    for (size_t i = 0; i < (size_t)item->count * sizeof *c->spans; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, bytes + i, sizeof word);
        hash = (hash ^ (hash >> 29) ^ word) * 0x9E3779B97F4A7C15U;
    }
    return (double)(hash >> 11);
}

static void join(off_coarse *c, off_item *item, int32_t leader_index) {
    off_item *leader = &c->items[leader_index];
    item->leader = leader_index;
    leader->bytes += (double)off_gap_bytes(c->problem, &c->problem->gaps[c->span_gaps[item->first]]);
    double seconds = redo_s_per_byte(c->problem, c->problem->gaps[c->span_gaps[item->first]].buffer);
    if (item == leader || seconds < leader->redo_s_per_byte)
        leader->redo_s_per_byte = seconds;
    c->leading_spans += item == leader ? item->count : 0;
}

static void merge_items(off_coarse *c, off_ranked *order) {
    for (int32_t i = 0; i < c->item_count; i++)
        order[i] = (off_ranked){hash_of(c, &c->items[i]), i};
    off_sort_ranked(order, c->item_count);
    for (int32_t i = 0, leader = order[0].item; i < c->item_count; i++) {
        off_item *item = &c->items[order[i].item];
        if (item->count != c->items[leader].count || memcmp(&c->spans[item->first], &c->spans[c->items[leader].first],
                                                            (size_t)item->count * sizeof *c->spans) != 0)
            leader = order[i].item;
        join(c, item, leader);
    }
}

bool off_coarsen(off_coarse *coarse, const off_problem *problem, int32_t probe_count, const off_goal *obeyed,
                 off_pool *pool) {
    off_coarse *c = coarse;
    off_ranked *order;
    int64_t *floor_bytes;
    int32_t most_spans = problem->gap_count * (problem->repeats.count ? 3 : 1);
    *c = (off_coarse){.problem = problem};
    OFF_TAKE(pool, c->probes, problem->tick_count);
    OFF_TAKE(pool, c->probe_after, problem->tick_count);
    OFF_TAKE(pool, c->early_recipes, problem->tick_count);
    OFF_TAKE(pool, c->spans, most_spans);
    OFF_TAKE(pool, c->span_gaps, most_spans);
    OFF_TAKE(pool, c->items, most_spans);
    OFF_TAKE(pool, order, most_spans);
    if (!OFF_TAKE(pool, floor_bytes, problem->tick_count) || pool->failed)
        return false;
    find_floor(problem, floor_bytes);
    if (!choose_probes(c, probe_count, floor_bytes, pool) || !mark_early_recipes(c, pool))
        return false;
    charge_fullest(c, problem->full_bytes);
    charge_fullest(c, floor_bytes);
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++) {
        int32_t first = c->span_count;
        add_spans(c, b, obeyed);
        /* Only an activation's home is given up. Several spans would each count the same one. */
        if (c->span_count == first + 1 && problem->profile->step.buffers[b].kind != OFFRT_ACTIVATION)
            c->spans[first].home_count = c->probe_count;
    }
    merge_items(c, order);
    return true;
}
