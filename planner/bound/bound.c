/* Bytes that leave join a queue, and stay in memory until a link has carried them. Bytes that return wait in another
 * from when they are carried until they are due. A segment lasts as long as its compute, its recipes and its stalls. */
#include "planner/bound/bound.h"

#include "planner/bound/coarse.h"
#include "planner/bound/lp.h"
#include "planner/model/simulate.h"

#include <string.h>

#define LEAST_PROBES 4
#define MOST_SPANS 3000
/* A solve has converged if its error is at most this share of the step. */
#define MOST_ERROR 1e-3

/* A probe's rows for one tier. A link's two rows bound each direction's time, with the other's weighted in. */
enum {
    OUT_QUEUE,
    IN_QUEUE,
    EARLY_LEAF,
    EARLY_NODE,
    RESTORE,
    SEGMENT_LINK,
    PROBE_LINK = SEGMENT_LINK + 2,
    TIER_ROWS = PROBE_LINK + 2
};

typedef struct program {
    const off_problem *problem;
    off_coarse coarse;
    off_lp lp;
    int32_t probes;
    /* The units, which make a segment's time and bytes about 1. */
    double unit_s, unit_bytes;
    double compute_s, all_bytes, longest; /* the last two in units: of all buffers, and of the slowest sensible step */
    int tiers[OFF_TIERS], tier_count;
    /* The first row of each kind, or -1. The rows of the memory and of a tier's capacity hold differences from the one
     * before, so that a range of probes takes two entries. */
    int32_t memory, work, theft, capacity[OFF_TIERS], tier_rows[OFF_TIERS];
    int32_t *recompute_columns; /* for each span of a leading item, or -1 */
} program;

static double smaller(double a, double b) {
    return a < b ? a : b;
}

/* A segment of the repeat stands for the mean of its rounds. */
static double rounds_of(const program *p, int32_t k) {
    return off_rounds_at(p->problem, p->coarse.probes[off_wrap(k, p->probes)]);
}

static int32_t row(const program *p, int tier, int kind, int32_t k) {
    return p->tier_rows[tier] + off_wrap(k, p->probes) * TIER_ROWS + kind;
}

static void put(program *p, int32_t at, double value) {
    if (at >= 0)
        off_lp_put(&p->lp, at, value);
}

static void add_slack(program *p, int32_t at, double most) {
    off_lp_add_column(&p->lp, 0, most);
    put(p, at, 1);
}

/* The latest column takes this much of the memory, or of a tier, at `count` probes from `first`. */
static void take(program *p, int32_t rows, int32_t first, int32_t count, double amount) {
    int32_t end = first + count;
    if (rows < 0)
        return;
    put(p, rows + first, amount);
    if (end > p->probes)
        put(p, rows, amount);
    if (end != p->probes)
        put(p, rows + off_wrap(end, p->probes), -amount);
}

static void choose_units(program *p) {
    const off_problem *problem = p->problem;
    const off_profile *profile = problem->profile;
    double extra_s = 0, bytes = 1;
    p->compute_s = off_compute_s(problem);
    for (const off_buffer *b = profile->step.buffers; b < profile->step.buffers + profile->step.buffer_count; b++) {
        bytes += (double)b->size_bytes;
        extra_s += b->recipe.compute_s * off_rounds_at(problem, b->born);
    }
    for (const off_gap *gap = problem->gaps; gap < problem->gaps + problem->gap_count; gap++) {
        int64_t times = off_max(off_rounds_at(problem, gap->first),
                                off_rounds_at(problem, off_wrap(gap->first + gap->length, problem->tick_count)));
        for (int i = 0; i < p->tier_count * OFF_DIRECTIONS; i++)
            extra_s += (double)times * off_copy_s(&profile->links[p->tiers[i / 2]], i % 2, off_gap_bytes(problem, gap));
    }
    p->unit_s = (p->compute_s + extra_s / 1000 + 1e-9) / p->probes;
    p->unit_bytes = bytes / p->probes;
    p->all_bytes = p->probes;
    p->longest = (p->compute_s + 2 * extra_s) / p->unit_s;
}

static double segment_s(const program *p, int32_t k) {
    int32_t ticks = p->problem->tick_count, end = p->coarse.probes[k];
    double seconds = 0;
    for (int32_t t = k ? p->coarse.probes[k - 1] + 1 : p->coarse.probes[p->probes - 1] + 1 - ticks; t < end; t++)
        seconds += p->problem->profile->intervals[off_wrap(t, ticks)].compute_s;
    return seconds;
}

static void add_tier_rows(program *p, int tier) {
    p->tier_rows[tier] = (int32_t)p->lp.rows.count;
    for (int32_t k = 0; k < p->probes; k++) {
        double before_s = segment_s(p, k), within_s = p->problem->profile->intervals[p->coarse.probes[k]].compute_s;
        for (int kind = 0; kind < TIER_ROWS; kind++)
            off_lp_add_row(&p->lp, (kind >= PROBE_LINK ? within_s : kind >= SEGMENT_LINK ? before_s : 0) / p->unit_s);
    }
    const off_step *step = &p->problem->profile->step;
    double capacity = (double)p->problem->capacity_bytes[tier] / p->unit_bytes;
    for (int32_t b = 0; tier == OFF_TIER_DISK && b < step->buffer_count; b++)
        capacity += step->buffers[b].in_file ? (double)step->buffers[b].size_bytes / p->unit_bytes : 0;
    p->capacity[tier] = capacity < p->all_bytes ? (int32_t)p->lp.rows.count : -1;
    for (int32_t k = 0; p->capacity[tier] >= 0 && k < p->probes; k++)
        off_lp_add_row(&p->lp, k ? 0 : capacity);
    for (int32_t k = 0; p->capacity[tier] >= 0 && k < p->probes; k++) {
        off_lp_add_column(&p->lp, 0, capacity + p->all_bytes);
        take(p, p->capacity[tier], k, 1, 1);
    }
}

static void add_rows(program *p, int64_t limit_bytes) {
    for (int64_t k = 0, before = 0; k < p->probes; k++) {
        int64_t room_bytes =
            off_min(limit_bytes - p->problem->full_bytes[p->coarse.probes[k]], (int64_t)(p->all_bytes * p->unit_bytes));
        off_lp_add_row(&p->lp, (double)(room_bytes - before) / p->unit_bytes);
        before = room_bytes;
    }
    p->work = (int32_t)p->lp.rows.count;
    for (int32_t k = 0; k < p->probes; k++)
        off_lp_add_row(&p->lp, 0);
    p->theft = -1;
    for (int i = 0; i < p->tier_count; i++) {
        const double *stolen = p->problem->profile->links[p->tiers[i]].compute_s_per_byte;
        add_tier_rows(p, p->tiers[i]);
        if (p->theft < 0 && stolen[OFF_OUT] + stolen[OFF_IN] > 0) {
            p->theft = off_lp_add_row(&p->lp, 0);
            add_slack(p, p->theft, p->longest);
        }
    }
}

/* Time beyond the compute of a segment or of a probe, in which every link works. */
static void add_delay(program *p, int32_t k, int slot) {
    off_lp_add_column(&p->lp, rounds_of(p, k), p->longest);
    for (int i = 0; i < p->tier_count * OFF_DIRECTIONS; i++)
        put(p, row(p, p->tiers[i / 2], slot + i % 2, k), -1);
    put(p, slot == SEGMENT_LINK ? p->work + k : -1, -1);
    put(p, p->theft, -rounds_of(p, k));
}

static void add_probe(program *p, int32_t k) {
    add_delay(p, k, SEGMENT_LINK);
    add_delay(p, k, PROBE_LINK);
    add_slack(p, p->work + k, p->longest);
    if (p->coarse.early_recipes[k] == OFF_EARLY_FOR_FREE) {
        add_slack(p, p->work + k, p->longest);
        put(p, p->work + off_wrap(k + 1, p->probes), -1);
    }
    off_lp_add_column(&p->lp, 0, 2 * p->all_bytes);
    take(p, p->memory, k, 1, 1);
}

/* A column of bytes that a link carries. A copied second takes from compute, or falls in a stall that all lanes share.
 */
static void add_copy(program *p, int tier, off_direction d, int32_t k, int slot) {
    const off_link *link = &p->problem->profile->links[tier];
    double time = p->unit_bytes / link->bytes_per_s[d] / p->unit_s;
    off_lp_add_column(&p->lp, 0, smaller(p->longest / time, p->all_bytes * p->probes));
    put(p, row(p, tier, slot + (int)d, k), time);
    put(p, row(p, tier, slot + !d, k), time * smaller(1, (1 - off_duplex_pace(link, !d)) / off_duplex_pace(link, d)));
    double stall_share = p->tier_count > 1 ? 0.5 / p->tier_count
                                           : smaller(1, 1 / (off_duplex_pace(link, d) + off_duplex_pace(link, !d)));
    put(p, p->theft, time * rounds_of(p, k) * smaller(link->compute_s_per_byte[d] * link->bytes_per_s[d], stall_share));
}

/* What is queued at probe k passes on to segment `next`. */
static void add_backlog(program *p, int tier, off_direction d, int32_t k, int32_t next, double leaves, double arrives) {
    int queue = d == OFF_OUT ? OUT_QUEUE : IN_QUEUE;
    off_lp_add_column(&p->lp, 0, p->all_bytes);
    take(p, p->memory, k, 1, leaves);
    put(p, row(p, tier, queue, k), -leaves);
    put(p, row(p, tier, queue, next), arrives);
    take(p, p->capacity[tier], k, 1, d == OFF_OUT ? -leaves : 0);
}

static bool borders_repeat(const program *p, int32_t k) {
    return rounds_of(p, k) != rounds_of(p, k + 1);
}

/* One round of the repeat takes over from the first pass and one hands over to the last. The others follow each other.
 */
static void add_backlogs(program *p, int tier, off_direction d, int32_t k) {
    double here = rounds_of(p, k), next = rounds_of(p, k + 1);
    add_backlog(p, tier, d, k, k + 1, here > next ? 1 / here : 1, next > here ? 1 / next : 1);
    const off_repeat *left = off_repeat_at(&p->problem->repeats, p->coarse.probes[off_wrap(k, p->probes)]);
    if (left && here > next)
        add_backlog(p, tier, d, k, p->coarse.probe_after[left->first], 1, 1);
}

/* Stores that end before their gap starts take no memory. They draw on a range of segments through a binary tree, whose
 * node n has the children 2 n and 2 n + 1, and whose leaves are the nodes from the number of probes on. */
static int32_t early_row(const program *p, int tier, int32_t node) {
    return node < p->probes ? row(p, tier, EARLY_NODE, node) : row(p, tier, EARLY_LEAF, node - p->probes);
}

static void add_link(program *p, int tier, int32_t k) {
    for (int slot = SEGMENT_LINK; slot <= PROBE_LINK; slot += 2) {
        add_copy(p, tier, OFF_OUT, k, slot);
        put(p, row(p, tier, EARLY_LEAF, k), -1);
        add_copy(p, tier, OFF_OUT, k, slot);
        put(p, row(p, tier, OUT_QUEUE, k), -1);
        /* What leaves during a probe is there at its start, and what comes in is there at its end. */
        take(p, p->memory, k, 1, slot == PROBE_LINK);
        take(p, p->capacity[tier], k, 1, -(slot == PROBE_LINK));
        add_copy(p, tier, OFF_IN, k, slot);
        bool waits = slot == PROBE_LINK && !borders_repeat(p, k);
        put(p, row(p, tier, IN_QUEUE, k + waits), 1);
        take(p, p->memory, k, 1, waits);
        for (int d = 0; d < OFF_DIRECTIONS; d++)
            add_slack(p, row(p, tier, slot + d, k), 2 * p->longest);
    }
    for (int d = 0; d < OFF_DIRECTIONS; d++)
        add_backlogs(p, tier, (off_direction)d, k);
    add_slack(p, row(p, tier, EARLY_NODE, k), 0);
    add_slack(p, row(p, tier, EARLY_LEAF, k), 0);
    for (int32_t child = 2 * k; k && child < 2 * k + 2; child++) {
        add_slack(p, early_row(p, tier, child), p->all_bytes * p->probes);
        put(p, early_row(p, tier, k), -1);
    }
}

static void draw_on(program *p, int tier, int32_t node, int32_t supply, double size) {
    add_slack(p, early_row(p, tier, node), size);
    put(p, supply, -1);
}

static void add_early_stores(program *p, int tier, int32_t first, int32_t end, int32_t supply, double size) {
    for (int32_t low = first + p->probes, high = end + p->probes; low < high; low /= 2, high /= 2) {
        if (low & 1)
            draw_on(p, tier, low++, supply, size);
        if (high & 1)
            draw_on(p, tier, --high, supply, size);
    }
}

/* A row that says: what goes in this span has been stored, in it or before it. Its slack is stored for later spans. */
static void add_stores(program *p, int tier, const off_span *span, int32_t supply, double size) {
    int32_t from = span->first - span->early_count;
    add_slack(p, row(p, tier, OUT_QUEUE, span->first), size);
    put(p, supply, -1);
    add_early_stores(p, tier, (int32_t)off_max(from, 0), span->first, supply, size);
    add_early_stores(p, tier, from + p->probes, p->probes, supply, size);
}

static void add_going(program *p, int tier, const off_span *span, int32_t whole, double size) {
    off_lp_add_column(&p->lp, 0, size);
    put(p, whole, 1);
    take(p, p->memory, span->first, span->count, -1);
    put(p, span->fetched ? row(p, tier, IN_QUEUE, span->first + span->count) : -1, -1);
}

/* The latest column's recipes run in segment k, or earlier where that is free. */
static void charge_work(program *p, const off_item *item, int32_t k) {
    double time = item->redo_s_per_byte * p->unit_bytes / p->unit_s;
    put(p, p->work + off_wrap(k, p->probes), time);
    put(p, p->theft, time * rounds_of(p, k));
}

static bool may_run_early(const program *p, const off_span *span, int32_t offset) {
    return span->redo_rank && p->coarse.early_recipes[off_wrap(span->first + offset, p->probes)] == OFF_EARLY_AT_A_COST;
}

/* Results that are recomputed before probe k and stored again. */
static void add_restore_row(program *p, int tier, int32_t k) {
    off_span span = {.first = k};
    while (span.early_count < k && p->coarse.early_recipes[k - span.early_count - 1] == OFF_EARLY_FOR_FREE)
        span.early_count++;
    add_slack(p, row(p, tier, RESTORE, k), 0);
    if (p->coarse.early_recipes[k] == OFF_EARLY_AT_A_COST)
        add_stores(p, tier, &span, row(p, tier, RESTORE, k), p->all_bytes);
}

static void add_restores(program *p, const off_item *item, int tier, off_span span, int32_t whole, int32_t later) {
    for (int32_t offset = 0; offset < span.count; offset++)
        if (may_run_early(p, &span, offset)) {
            add_going(p, tier, &span, whole, item->bytes / p->unit_bytes);
            charge_work(p, item, span.first + offset);
            put(p, row(p, tier, RESTORE, span.first + offset), 1);
            put(p, later, -1);
        }
}

static void add_moves(program *p, const off_item *item, int tier, int32_t first_whole) {
    const off_span *spans = &p->coarse.spans[item->first];
    double size = item->bytes / p->unit_bytes;
    bool direct = item->count == 1 && !spans->early_count;
    int32_t first_supply = (int32_t)p->lp.rows.count;
    for (int32_t s = 0; !direct && s < item->count; s++)
        off_lp_add_row(&p->lp, 0);
    for (int32_t s = 0; s < item->count; s++) {
        int32_t supply = first_supply + s, later = !direct && s + 1 < item->count ? supply + 1 : -1;
        if (spans[s].tiers & 1 << tier) {
            add_going(p, tier, &spans[s], first_whole + s, size);
            take(p, p->capacity[tier], spans[s].first, spans[s].home_count, 1);
            put(p, !direct ? supply : spans->stored ? row(p, tier, OUT_QUEUE, spans->first) : -1, 1);
            put(p, later, -1);
            add_restores(p, item, tier, spans[s], first_whole + s, later);
        }
        if (direct)
            return;
        add_slack(p, supply, size);
        put(p, later, -1);
        add_stores(p, tier, &spans[s], supply, size);
    }
}

/* Returns the column of recipes that run when they are due. The results of the others stay from then on. */
static int32_t add_recompute(program *p, const off_item *item, const off_span *span, int32_t whole) {
    int32_t column = -1;
    for (int32_t offset = 1; offset <= span->count; offset++) {
        if (offset < span->count && !may_run_early(p, span, offset))
            continue;
        column = off_lp_add_column(&p->lp, 0, item->bytes / p->unit_bytes);
        put(p, whole, 1);
        take(p, p->memory, span->first, offset, -1);
        charge_work(p, item, span->first + offset);
    }
    return column;
}

static void add_item(program *p, const off_item *item) {
    int32_t first_whole = (int32_t)p->lp.rows.count, tiers = 0;
    double size = item->bytes / p->unit_bytes;
    for (int32_t s = 0; s < item->count; s++) {
        const off_span *span = &p->coarse.spans[item->first + s];
        int32_t whole = off_lp_add_row(&p->lp, size);
        p->recompute_columns[item->first + s] = span->redo_rank ? add_recompute(p, item, span, whole) : -1;
        if (!span->must_go)
            add_slack(p, whole, size);
        tiers |= span->tiers;
    }
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (tiers & 1 << tier)
            add_moves(p, item, tier, first_whole);
}

static void build(program *p, int64_t limit_bytes) {
    p->probes = p->coarse.probe_count;
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (off_has_tier(p->problem->profile, (off_tier)tier))
            p->tiers[p->tier_count++] = tier;
    choose_units(p);
    add_rows(p, limit_bytes);
    for (int32_t k = 0; k < p->probes; k++) {
        add_probe(p, k);
        for (int i = 0; i < p->tier_count; i++) {
            add_link(p, p->tiers[i], k);
            add_restore_row(p, p->tiers[i], k);
        }
    }
    for (int32_t i = 0; i < p->coarse.item_count; i++)
        if (p->coarse.items[i].leader == i)
            add_item(p, &p->coarse.items[i]);
}

static void read_shares(const program *p, float *shares) {
    const off_coarse *c = &p->coarse;
    memset(shares, 0, (size_t)p->problem->profile->step.buffer_count * sizeof *shares);
    for (const off_item *item = c->items; item < c->items + c->item_count; item++)
        for (int32_t s = 0; s < item->count; s++) {
            const off_item *leader = &c->items[item->leader];
            int32_t column = p->recompute_columns[leader->first + s];
            if (column >= 0)
                shares[p->problem->gaps[c->span_gaps[item->first + s]].buffer] =
                    (float)smaller(1, p->lp.columns.items[column].x * p->unit_bytes / leader->bytes);
        }
}

/* Fewer probes merge more gaps. */
static bool coarsen_enough(program *p, int32_t probes, const off_goal *obeyed, off_pool *pool) {
    for (;; probes /= 2) {
        if (!off_coarsen(&p->coarse, p->problem, probes, obeyed, pool))
            return false;
        if (p->coarse.leading_spans <= MOST_SPANS || probes < 2 * LEAST_PROBES)
            return OFF_TAKE(pool, p->recompute_columns, p->coarse.span_count) != NULL;
        off_pool_free(pool);
    }
}

static offrt_status solve(const off_problem *problem, int64_t limit_bytes, int32_t probes, const off_goal *obeyed,
                          off_bound *out, float *shares, offrt_error *err) {
    program p = {.problem = problem};
    off_pool pool = {0};
    off_lp_result delay;
    offrt_status status = coarsen_enough(&p, probes, obeyed, &pool) ? OFFRT_OK : off_no_memory(err);
    if (!status) {
        build(&p, limit_bytes);
        status = off_lp_solve(&p.lp, p.probes * (p.probes == problem->tick_count ? 1e-8 : 1e-4), &delay, err);
    }
    if (!status) {
        out->step_s = p.compute_s + (delay.bound > 0 ? smaller(delay.bound, p.longest) * p.unit_s : 0);
        out->converged = delay.error * p.unit_s <= MOST_ERROR * (out->step_s + p.unit_s);
        read_shares(&p, shares);
    }
    off_lp_free(&p.lp);
    off_pool_free(&pool);
    return status;
}

/* The search's gaps are narrowed so that its plans are the same in every round. Other plans need not keep to them. */
offrt_status off_lower_bound(const off_problem *problem, int64_t limit_bytes, int32_t probes, const off_goal *obeyed,
                             off_bound *out, float *shares, offrt_error *err) {
    if (obeyed || !problem->repeats.count)
        return solve(problem, limit_bytes, probes, obeyed, out, shares, err);
    off_profile once = *problem->profile;
    off_problem untied;
    once.step.cycles.count = 0;
    offrt_status status =
        off_problem_init(&untied, &once, (off_repeat){0}, problem->capacity_bytes[OFF_TIER_HOST], err);
    untied.repeats = problem->repeats;
    if (!status)
        status = solve(&untied, limit_bytes, probes, NULL, out, shares, err);
    off_problem_free(&untied);
    return status;
}
