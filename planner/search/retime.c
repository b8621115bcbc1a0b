/* Moves copies and releases as far as the latest simulation shows that they can go without delaying anything. */
#include "planner/search/schedule.h"

#include <math.h>
#include <string.h>

#define ROUNDING_S 1e-9

static double time_at(const off_scheduler *s, const double *times_s, int32_t position) {
    return off_time_at(times_s, s->timeline->period_s, s->problem->tick_count, position);
}

/* The first offset from `low` to `high` at which the releases end no sooner than `time_s`, or high + 1. */
static int32_t first_offset_at(const off_scheduler *s, const off_gap *gap, int32_t low, int32_t high, double time_s) {
    for (high++; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (time_at(s, s->timeline->freed_s, gap->first + middle) >= time_s)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

void off_release_promptly(off_scheduler *scheduler) {
    off_scheduler *s = scheduler;
    for (int32_t m = 0; m < s->moves->count; m++) {
        const off_move *move = &s->moves->items[m];
        const off_gap *gap = &s->problem->gaps[move->gap];
        s->offsets[m] = 0;
        if (!move->stores)
            continue;
        double landed_s =
            time_at(s, s->timeline->arrival_s, gap->first + move->store) + s->timeline->landed_s[move->action[OFF_OUT]];
        s->offsets[m] =
            first_offset_at(s, gap, (int32_t)off_max(0, move->store), move->release - 1, landed_s - ROUNDING_S);
    }
    for (int32_t m = 0; m < s->moves->count; m++) {
        off_move *move = &s->moves->items[m];
        move->release = (int32_t)off_max(s->offsets[m], s->offsets[move->twin >= 0 ? move->twin : m]);
    }
}

/* A store or a fetch: the offsets at which it is issued and at which it could be at the latest, and its times. */
typedef struct copy {
    int32_t issued, latest;
    double due_s, lasts_s;
} copy;

static copy copy_of(const off_scheduler *s, const off_move *move, off_direction direction) {
    const off_gap *gap = &s->problem->gaps[move->gap];
    if (direction == OFF_IN)
        return (copy){move->fetch, off_latest_fetch(gap), time_at(s, s->timeline->resume_s, gap->first + gap->length),
                      s->timeline->copy_s[move->action[OFF_IN]]};
    off_tier tier = (off_tier)s->moves->tiers[gap->buffer];
    const off_link *link = &s->problem->profile->links[tier];
    double duplex_s = off_copy_s(link, OFF_OUT, off_gap_bytes(s->problem, gap)) / off_duplex_pace(link, OFF_OUT);
    return (copy){move->store, (int32_t)off_min(move->release, gap->store_until),
                  time_at(s, s->timeline->arrival_s, gap->first + move->release),
                  duplex_s * off_tier_slowdown(tier, s->slowdown)};
}

/* Lists one direction's copies in `order`, and puts in `offsets` the last one from which each, and those behind it on
 * its link, would be on time. Goes backward through two steps, the later one only for its backlog. */
static int32_t find_latest_starts(off_scheduler *s, off_direction direction) {
    int32_t count = 0, ticks = s->problem->tick_count;
    for (int32_t m = 0; m < s->moves->count; m++)
        if (off_move_copies(&s->moves->items[m], s->problem, direction))
            s->order[count++] = (off_ranked){-s->moves->items[m].action[direction], m};
    off_sort_ranked(s->order, count);
    double busy_from_s[OFF_TIERS] = {INFINITY, INFINITY};
    for (int lap = 1; lap >= 0; lap--)
        for (int32_t i = 0; i < count; i++) {
            const off_move *move = &s->moves->items[s->order[i].item];
            const off_gap *gap = &s->problem->gaps[move->gap];
            copy c = copy_of(s, move, direction);
            int steps_later = lap + (gap->first + c.issued < 0) - (gap->first + c.issued >= ticks);
            double shift_s = steps_later * s->timeline->period_s, *start_s = &busy_from_s[s->moves->tiers[gap->buffer]];
            *start_s = (c.due_s + shift_s < *start_s ? c.due_s + shift_s : *start_s) - c.lasts_s;
            if (lap == 0)
                s->offsets[s->order[i].item] =
                    first_offset_at(s, gap, c.issued + 1, c.latest, *start_s - shift_s + ROUNDING_S) - 1;
        }
    return count;
}

void off_fetch_just_in_time(off_scheduler *scheduler) {
    off_scheduler *s = scheduler;
    for (int32_t i = 0, count = find_latest_starts(s, OFF_IN); i < count; i++) {
        int32_t m = s->order[i].item;
        off_move *move = &s->moves->items[m];
        move->fetch = (int32_t)off_min(s->offsets[m], s->offsets[move->twin >= 0 ? move->twin : m]);
    }
}

void off_note_late_fetches(off_scheduler *scheduler) {
    off_scheduler *s = scheduler;
    int32_t ticks = s->problem->tick_count;
    memset(s->bytes, 0, ((size_t)ticks + 1) * sizeof *s->bytes);
    for (const off_move *move = s->moves->items; move < s->moves->items + s->moves->count; move++) {
        const off_gap *gap = &s->problem->gaps[move->gap];
        int32_t use = off_wrap(gap->first + gap->length, ticks);
        if (gap->fetched && s->timeline->resume_s[use] > s->timeline->freed_s[use])
            off_steps_add(s->bytes, ticks, gap->first + move->fetch, gap->length - move->fetch + 1, 1);
    }
    off_steps_sum(s->bytes, ticks);
    for (int32_t position = 2 * ticks - 1, run = 0; position >= 0; position--) {
        int32_t t = off_wrap(position, ticks);
        run = s->late_run[t] = s->late_run[t] || s->bytes[t] ? run + 1 : 0;
    }
}

void off_defer_stores(off_scheduler *scheduler) {
    off_scheduler *s = scheduler;
    off_moves_script(s->moves, s->problem, &s->script, s->order);
    for (int32_t i = 0, count = find_latest_starts(s, OFF_OUT); i < count; i++) {
        off_move *move = &s->moves->items[s->order[i].item];
        int32_t tick = off_wrap(s->problem->gaps[move->gap].first + move->store, s->problem->tick_count);
        if (move->twin < 0)
            move->store = (int32_t)off_min(move->store + s->late_run[tick], s->offsets[s->order[i].item]);
    }
}
