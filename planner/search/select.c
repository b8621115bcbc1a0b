#include "planner/search/select.h"

#include "planner/model/host_cost.h"
#include "planner/search/booking.h"
#include "planner/search/homes.h"

#include <string.h>

/* Offsets between which a buffer would be away. */
typedef struct absence {
    int32_t from, until;
} absence;

struct off_selector {
    const off_problem *problem;
    const off_selection *selection;
    off_homes homes;
    off_booking lanes[OFF_TIERS][OFF_DIRECTIONS];
    off_curve footprint;
    bool booking;
    bool *goes;           /* for each gap */
    int32_t *store_span;  /* for each version, the intervals from its write to the end of its store; -1 with no store */
    int64_t *bytes;       /* for each tick */
    double *pressure;     /* for each tick, the summed need for relief before it */
    int32_t *over_before; /* for each tick of two steps, how many intervals before it are over the level */
    double *intervals_s;  /* for each tick, the time that there is for copies */
    off_ranked *order;
};

off_selector *off_selector_new(const off_problem *problem, off_pool *pool) {
    off_selector *s;
    if (!OFF_TAKE(pool, s, 1))
        return NULL;
    s->problem = problem;
    off_homes_init(&s->homes, problem, pool);
    off_curve_init(&s->footprint, problem->tick_count, pool);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        for (int direction = 0; direction < OFF_DIRECTIONS; direction++)
            off_booking_init(&s->lanes[tier][direction], problem->tick_count, direction == OFF_IN, pool);
    OFF_TAKE(pool, s->goes, problem->gap_count);
    OFF_TAKE(pool, s->store_span, problem->version_count);
    OFF_TAKE(pool, s->bytes, problem->tick_count);
    OFF_TAKE(pool, s->over_before, 2 * problem->tick_count);
    OFF_TAKE(pool, s->pressure, problem->tick_count);
    OFF_TAKE(pool, s->order, off_max(problem->gap_count, problem->profile->step.buffer_count));
    OFF_TAKE(pool, s->intervals_s, problem->tick_count);
    for (int32_t t = 0; s->intervals_s && t < problem->tick_count; t++) {
        const off_interval *interval = &problem->profile->intervals[t];
        s->intervals_s[t] = interval->compute_s > interval->host_s ? interval->compute_s : interval->host_s;
    }
    return s;
}

static int tier_for(const off_selector *s, int32_t buffer) {
    const int8_t *hints = s->selection->tier_hints;
    return off_homes_find(&s->homes, buffer,
                          hints && hints[buffer] != OFF_NO_TIER ? (off_tier)hints[buffer] : s->selection->preferred);
}

static off_rule hint_for(const off_selector *s, int32_t g) {
    return s->selection->hints ? (off_rule)s->selection->hints[g] : OFF_OPEN;
}

static double copy_s(const off_selector *s, const off_gap *gap, int tier, off_direction direction) {
    return off_copy_s(&s->problem->profile->links[tier], direction, off_gap_bytes(s->problem, gap));
}

static double booked_s(const off_selector *s, const off_gap *gap, int tier, off_direction direction) {
    return copy_s(s, gap, tier, direction) * off_tier_slowdown((off_tier)tier, s->selection->slowdown);
}

static bool needs_store(const off_selector *s, const off_gap *gap) {
    return gap->version >= 0 && s->store_span[gap->version] < 0;
}

static int32_t store_span(const off_selector *s, const off_gap *gap, int tier) {
    if (!needs_store(s, gap))
        return gap->version < 0 ? 0 : s->store_span[gap->version];
    return off_booking_span(&s->lanes[tier][OFF_OUT], gap->first + gap->store_from, booked_s(s, gap, tier, OFF_OUT));
}

static absence absence_of(const off_selector *s, const off_gap *gap, int tier) {
    absence away = {0, off_latest_fetch(gap)};
    if (!s->booking)
        return away;
    away.from = (int32_t)off_max(0, gap->store_from + store_span(s, gap, tier));
    if (gap->fetched && away.from < away.until) {
        int32_t span =
            off_booking_span(&s->lanes[tier][OFF_IN], gap->first + gap->length, booked_s(s, gap, tier, OFF_IN));
        away.until = (int32_t)off_min(away.until, gap->length - span);
    }
    away.until = (int32_t)off_max(away.until, away.from);
    return away;
}

static void send_one(off_selector *s, int32_t g, int tier) {
    const off_gap *gap = &s->problem->gaps[g];
    absence away = absence_of(s, gap, tier);
    off_curve_add(&s->footprint, gap->first + away.from, away.until - away.from, -off_gap_bytes(s->problem, gap));
    s->goes[g] = true;
    if (needs_store(s, gap)) {
        s->store_span[gap->version] = s->booking ? store_span(s, gap, tier) : 0;
        if (s->booking)
            off_booking_take(&s->lanes[tier][OFF_OUT], gap->first + gap->store_from, booked_s(s, gap, tier, OFF_OUT));
    }
    if (s->booking && gap->fetched)
        off_booking_take(&s->lanes[tier][OFF_IN], gap->first + gap->length, booked_s(s, gap, tier, OFF_IN));
}

static void send(off_selector *s, int32_t g, int tier) {
    const off_gap *gap = &s->problem->gaps[g];
    off_homes_assign(&s->homes, gap->buffer, (off_tier)tier);
    send_one(s, g, tier);
    if (gap->twin >= 0)
        send_one(s, gap->twin, tier);
}

/* A gap's cost for each byte, so that the gaps of large and of small buffers can be compared. */
static double cost_of(const off_selector *s, const off_gap *gap, int tier) {
    const off_selection *selection = s->selection;
    if (selection->by_home_size)
        return s->homes.tiers[gap->buffer] == OFF_NO_TIER ? 1 : 1e-6;
    double seconds = 1e-9, host_s = off_host_cost_s(&s->problem->profile->step, 2 * OFF_ACTION_HOST_S);
    if (needs_store(s, gap))
        seconds += off_store_times(gap) * (copy_s(s, gap, tier, OFF_OUT) + host_s);
    if (gap->fetched)
        seconds += gap->times * (copy_s(s, gap, tier, OFF_IN) + host_s);
    const off_buffer *buffer = &s->problem->profile->step.buffers[gap->buffer];
    return seconds * (buffer->kind == OFFRT_STATE ? 1 + selection->state_bias : 1) / (double)buffer->size_bytes;
}

/* The higher an interval is over the target, the more its relief is worth. */
static void sum_pressure(off_selector *s, int64_t target_bytes, int64_t level_bytes) {
    int32_t ticks = s->problem->tick_count;
    double most = (double)(off_curve_peak(&s->footprint) - target_bytes);
    off_curve_read(&s->footprint, s->bytes);
    for (int32_t t = 0; t < ticks; t++) {
        double share = (double)off_max(0, s->bytes[t] - target_bytes) / most;
        s->pressure[t + 1] = s->pressure[t] + share * share;
    }
    for (int32_t t = 0; t < 2 * ticks; t++)
        s->over_before[t + 1] = s->over_before[t] + (s->bytes[t < ticks ? t : t - ticks] > level_bytes);
}

static double relief_of(const off_selector *s, const off_gap *gap, absence away) {
    int32_t ticks = s->problem->tick_count;
    return off_time_at(s->pressure, s->pressure[ticks], ticks, gap->first + away.until) -
           off_time_at(s->pressure, s->pressure[ticks], ticks, gap->first + away.from);
}

static bool relieves(const off_selector *s, const off_gap *gap, absence away, int64_t level_bytes) {
    return away.from < away.until &&
           off_curve_max(&s->footprint, gap->first + away.from, away.until - away.from) > level_bytes;
}

/* Lists the open gaps that would bring some interval down towards the level, the best first. */
static int32_t rank_gaps(off_selector *s, int64_t target_bytes, int64_t level_bytes) {
    int64_t excess_bytes = off_curve_peak(&s->footprint) - target_bytes;
    int32_t count = 0;
    sum_pressure(s, target_bytes, level_bytes);
    for (int32_t g = 0; g < s->problem->gap_count; g++) {
        const off_gap *gap = &s->problem->gaps[g];
        if (s->goes[g] || gap->rule != OFF_OPEN || hint_for(s, g) == OFF_STAY ||
            s->over_before[gap->first + gap->length] == s->over_before[gap->first])
            continue;
        int tier = tier_for(s, gap->buffer);
        if (tier == OFF_NO_TIER)
            continue;
        double relief = relief_of(s, gap, absence_of(s, gap, tier)), cost = cost_of(s, gap, tier);
        if (gap->twin >= 0) {
            const off_gap *twin = &s->problem->gaps[gap->twin];
            relief += relief_of(s, twin, absence_of(s, twin, tier));
            cost += cost_of(s, twin, tier);
        }
        int64_t size_bytes = off_gap_bytes(s->problem, gap);
        double useful = (double)off_min(size_bytes, excess_bytes) / (double)size_bytes;
        if (relief > 0 || !s->booking) /* Further bookings would only leave it less time away. */
            s->order[count++] = (off_ranked){-relief * useful / cost, g};
    }
    off_sort_ranked(s->order, count);
    return count;
}

/* Brings the peak down a level at a time, ranking the gaps afresh for each, since every choice changes the others'
 * worth. The last levels are close together, so that little goes that need not. */
static void lower_peak(off_selector *s, int64_t target_bytes) {
    int levels = s->selection->levels;
    double excess = (double)(off_curve_peak(&s->footprint) - target_bytes);
    for (int left = levels - 1; left >= 0 && off_curve_peak(&s->footprint) > target_bytes; left--) {
        double share = (double)left / levels;
        int64_t level_bytes = target_bytes + (int64_t)(excess * share * (0.5 + share / 2));
        int32_t count = off_curve_peak(&s->footprint) > level_bytes ? rank_gaps(s, target_bytes, level_bytes) : 0;
        for (int32_t i = 0; i < count && off_curve_peak(&s->footprint) > level_bytes; i++) {
            int32_t g = s->order[i].item;
            const off_gap *gap = &s->problem->gaps[g];
            int tier = s->goes[g] ? OFF_NO_TIER : tier_for(s, gap->buffer);
            if (tier != OFF_NO_TIER && relieves(s, gap, absence_of(s, gap, tier), level_bytes))
                send(s, g, tier);
        }
    }
}

/* Buffers that have a choice of tier come last, so that they do not take the place of those that have none. */
static int32_t send_demanded(off_selector *s) {
    const off_problem *problem = s->problem;
    for (int has_choice = 0; has_choice < 2; has_choice++)
        for (int32_t g = 0; g < problem->gap_count; g++) {
            int32_t b = problem->gaps[g].buffer;
            bool choice = problem->tier_rules[b] == OFF_NO_TIER && off_has_tier(problem->profile, OFF_TIER_DISK);
            if (problem->gaps[g].rule != OFF_GO || s->goes[g] || choice != has_choice)
                continue;
            int tier = tier_for(s, b);
            if (tier == OFF_NO_TIER)
                return b;
            send(s, g, tier);
        }
    return -1;
}

static void send_hinted(off_selector *s) {
    for (int32_t g = 0; g < s->problem->gap_count; g++) {
        const off_gap *gap = &s->problem->gaps[g];
        bool wanted = gap->rule == OFF_OPEN && hint_for(s, g) == OFF_GO && !s->goes[g];
        int tier = wanted ? tier_for(s, gap->buffer) : OFF_NO_TIER;
        if (tier != OFF_NO_TIER)
            send(s, g, tier);
    }
}

static void list_moves(const off_selector *s, off_moves *moves) {
    moves->count = 0;
    for (int32_t g = 0; g < s->problem->gap_count; g++)
        if (s->goes[g])
            moves->items[moves->count++] = (off_move){.gap = g};
    memcpy(moves->tiers, s->homes.tiers, (size_t)s->problem->profile->step.buffer_count);
    off_moves_settle(moves, s->problem);
    off_moves_stretch(moves, s->problem);
}

static void reset(off_selector *s, const off_selection *selection) {
    s->selection = selection;
    s->booking = selection->slowdown > 0;
    memset(s->goes, 0, (size_t)s->problem->gap_count * sizeof *s->goes);
    for (int32_t v = 0; v < s->problem->version_count; v++)
        s->store_span[v] = -1;
    for (int tier = 0; s->booking && tier < OFF_TIERS; tier++)
        for (int direction = 0; direction < OFF_DIRECTIONS; direction++)
            off_booking_reset(&s->lanes[tier][direction], s->intervals_s);
    off_homes_reset(&s->homes);
    off_curve_load(&s->footprint, s->problem->full_bytes);
}

int32_t off_select(off_selector *selector, const off_selection *selection, off_moves *moves) {
    off_selector *s = selector;
    reset(s, selection);
    int32_t homeless = send_demanded(s);
    send_hinted(s);
    if (s->booking) {
        lower_peak(s, selection->limit_bytes);
        list_moves(s, moves);
        off_moves_footprint(moves, s->problem, s->bytes);
        off_curve_load(&s->footprint, s->bytes);
        s->booking = false;
    }
    lower_peak(s, selection->limit_bytes - selection->headroom_bytes);
    list_moves(s, moves);
    return homeless;
}

void off_promote(off_selector *selector, off_moves *moves) {
    off_selector *s = selector;
    const off_problem *problem = s->problem;
    int32_t count = 0;
    off_homes_reset(&s->homes);
    for (const off_move *move = moves->items; move < moves->items + moves->count; move++) {
        const off_gap *gap = &problem->gaps[move->gap];
        if (!count || s->order[count - 1].item != gap->buffer)
            s->order[count++] = (off_ranked){0, gap->buffer};
        /* Among equals, the shorter gap has less time for a slow link. */
        s->order[count - 1].key -= gap->times * (move->stores + gap->fetched) - 0.5 * gap->length / problem->tick_count;
        off_homes_assign(&s->homes, gap->buffer, (off_tier)moves->tiers[gap->buffer]);
    }
    off_sort_ranked(s->order, count);
    for (int32_t i = 0; i < count; i++)
        off_homes_promote(&s->homes, s->order[i].item);
    memcpy(moves->tiers, s->homes.tiers, (size_t)problem->profile->step.buffer_count);
}
