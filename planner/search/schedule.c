/* Each direction in turn gives up the room that the last simulation showed it does not need, and the other takes all
 * that there is. Every state on the way meets the limit. */
#include "planner/search/schedule.h"

#include <string.h>

#define YIELDING_PASSES 6

void off_scheduler_init(off_scheduler *scheduler, const off_problem *problem, off_pool *pool) {
    *scheduler = (off_scheduler){.problem = problem, .simulator = off_simulator_new(problem, pool)};
    scheduler->timeline = scheduler->simulator ? off_simulator_timeline(scheduler->simulator) : NULL;
    off_curve_init(&scheduler->footprint, problem->tick_count, pool);
    OFF_TAKE(pool, scheduler->script.actions, OFF_MOVE_ACTIONS * problem->gap_count);
    OFF_TAKE(pool, scheduler->script.first_action, problem->tick_count);
    OFF_TAKE(pool, scheduler->bytes, problem->tick_count);
    OFF_TAKE(pool, scheduler->late_run, problem->tick_count);
    OFF_TAKE(pool, scheduler->order, 2 * problem->gap_count);
    OFF_TAKE(pool, scheduler->heap, 2 * problem->gap_count);
    OFF_TAKE(pool, scheduler->offsets, problem->gap_count);
}

off_timing off_play(off_scheduler *scheduler, off_moves *moves, off_conditions conditions) {
    off_moves_script(moves, scheduler->problem, &scheduler->script, scheduler->order);
    return off_simulate(scheduler->simulator, &scheduler->script, conditions);
}

static void load_footprint(off_scheduler *s) {
    off_moves_footprint(s->moves, s->problem, s->bytes);
    off_curve_load(&s->footprint, s->bytes);
}

/* For how many of the `length` intervals from offset `start` there is room to keep the buffer, in its twin gap too. */
static int32_t room_for(const off_scheduler *s, const off_gap *gap, int32_t start, int32_t length, bool from_end) {
    int64_t ceiling = s->limit_bytes - off_gap_bytes(s->problem, gap);
    int32_t run = off_curve_run(&s->footprint, gap->first + start, length, ceiling, from_end);
    if (gap->twin < 0)
        return run;
    int32_t twin_start = s->problem->gaps[gap->twin].first + start;
    return (int32_t)off_min(run, off_curve_run(&s->footprint, twin_start, length, ceiling, from_end));
}

static void occupy(off_scheduler *s, const off_gap *gap, int32_t start, int32_t length) {
    off_curve_add(&s->footprint, gap->first + start, length, off_gap_bytes(s->problem, gap));
    if (gap->twin >= 0)
        off_curve_add(&s->footprint, s->problem->gaps[gap->twin].first + start, length, off_gap_bytes(s->problem, gap));
}

static void release_later(off_scheduler *s, off_move *move, int32_t until) {
    const off_gap *gap = &s->problem->gaps[move->gap];
    int32_t wanted = (int32_t)off_min(off_min(until, gap->release_until), move->fetch - 1) - move->release;
    int32_t gained = wanted > 0 ? room_for(s, gap, move->release, wanted, false) : 0;
    occupy(s, gap, move->release, gained);
    move->release += gained;
    if (move->twin >= 0)
        s->moves->items[move->twin].release = move->release;
}

static void fetch_sooner(off_scheduler *s, off_move *move, int32_t from) {
    const off_gap *gap = &s->problem->gaps[move->gap];
    int32_t wanted = move->fetch - (int32_t)off_max(off_max(from, off_earliest_fetch(gap)), move->release + 1);
    int32_t gained = wanted > 0 ? room_for(s, gap, move->fetch - wanted, wanted, true) : 0;
    move->fetch -= gained;
    occupy(s, gap, move->fetch, gained);
    if (move->twin >= 0)
        s->moves->items[move->twin].fetch = move->fetch;
}

/* The offset at which a gap meets the turn of the step, going forward from its start or back from its end. */
static int32_t turn_of(const off_gap *gap, off_direction direction, int32_t ticks) {
    return direction == OFF_OUT || gap->first + gap->length > ticks ? ticks - gap->first : -gap->first;
}

/* Hands out the room: to the stores that can start last, or to the fetches that are due first. Beyond the turn of the
 * step a move competes with the neighbouring step's, so it stops there and gets a second, later turn. */
static void take_room(off_scheduler *s, off_direction direction) {
    int32_t ticks = s->problem->tick_count, count = 0;
    for (int32_t m = 0; m < s->moves->count; m++) {
        const off_move *move = &s->moves->items[m];
        const off_gap *gap = &s->problem->gaps[move->gap];
        double key = direction == OFF_IN ? gap->length - turn_of(gap, direction, ticks)
                     : move->stores      ? -(gap->first + gap->store_from)
                                         : 3 * ticks - gap->first;
        s->order[count++] = (off_ranked){key, 2 * m};
        if (gap->first + gap->length > ticks)
            s->order[count++] = (off_ranked){key + ticks, 2 * m + 1};
    }
    off_sort_ranked(s->order, count);
    load_footprint(s);
    for (int32_t i = 0; i < count; i++) {
        off_move *move = &s->moves->items[s->order[i].item / 2];
        const off_gap *gap = &s->problem->gaps[move->gap];
        bool second_turn = s->order[i].item & 1;
        if (direction == OFF_OUT)
            release_later(s, move, second_turn ? gap->length : turn_of(gap, direction, ticks));
        else
            fetch_sooner(s, move, second_turn ? 0 : turn_of(gap, direction, ticks));
    }
    off_dispatch(s, direction);
}

/* Takes back all the room that one direction holds. */
static void stretch(off_scheduler *s, off_direction direction) {
    for (off_move *move = s->moves->items; move < s->moves->items + s->moves->count; move++)
        if (direction == OFF_OUT)
            move->release = 0;
        else
            move->fetch = off_latest_fetch(&s->problem->gaps[move->gap]);
}

void off_prune(off_scheduler *scheduler, off_moves *moves, int64_t ceiling_bytes) {
    off_scheduler *s = scheduler;
    int32_t count = 0;
    s->moves = moves;
    s->limit_bytes = ceiling_bytes;
    load_footprint(s);
    for (int32_t m = 0; m < moves->count; m++) {
        const off_move *move = &moves->items[m];
        const off_gap *gap = &s->problem->gaps[move->gap];
        double copies = gap->times * (move->stores + gap->fetched) + 0.01;
        if (gap->rule == OFF_OPEN && move->twin < m)
            s->order[count++] = (off_ranked){(move->fetch - move->release) / copies, m};
    }
    off_sort_ranked(s->order, count);
    for (int32_t i = 0; i < count; i++) {
        off_move *move = &moves->items[s->order[i].item];
        const off_gap *gap = &s->problem->gaps[move->gap];
        int32_t length = move->fetch - move->release;
        if (room_for(s, gap, move->release, length, false) < length)
            continue;
        occupy(s, gap, move->release, length);
        move->gap = -1;
        if (move->twin >= 0)
            moves->items[move->twin].gap = -1;
    }
    off_moves_settle(moves, s->problem);
}

/* A first timeline, with no stalls, on which the stores take the room that they would need to cause none. */
static void start_without_stalls(off_scheduler *s) {
    off_moves none = {.items = s->moves->items, .tiers = s->moves->tiers};
    off_moves_stretch(s->moves, s->problem);
    off_play(s, &none, (off_conditions){1, 1, 1});
    take_room(s, OFF_OUT);
    off_moves_script(s->moves, s->problem, &s->script, s->order);
    for (int32_t a = 0; a < s->script.first_action[s->problem->tick_count]; a++)
        if (s->script.actions[a].kind == OFF_FETCH)
            s->script.actions[a].kind = OFF_WAIT; /* Nothing is in flight, so it takes no time. */
    off_simulate(s->simulator, &s->script, (off_conditions){2, 1, s->slowdown});
}

static void hand_room_to(off_scheduler *s, off_direction taker) {
    if (taker == OFF_IN)
        off_release_promptly(s);
    else
        off_fetch_just_in_time(s);
    stretch(s, taker);
    take_room(s, taker);
    if (taker == OFF_OUT)
        off_defer_stores(s);
    off_play(s, s->moves, (off_conditions){2, 1, s->slowdown});
}

void off_schedule(off_scheduler *scheduler, off_moves *moves, int64_t limit_bytes, off_manner manner) {
    off_scheduler *s = scheduler;
    s->moves = moves;
    s->limit_bytes = limit_bytes;
    s->slowdown = manner.slowdown;
    memset(s->late_run, 0, (size_t)s->problem->tick_count * sizeof *s->late_run);
    start_without_stalls(s);
    for (int pass = 0; pass < (manner.stores_yield ? YIELDING_PASSES : 1); pass++) {
        hand_room_to(s, pass % 2 ? OFF_OUT : OFF_IN);
        if (manner.stores_yield)
            off_note_late_fetches(s);
    }
    off_fetch_just_in_time(s);
    off_release_promptly(s);
    off_prune(s, moves, limit_bytes);
    /* What is left is slack against slow links. */
    s->limit_bytes -= manner.spare_bytes;
    take_room(s, OFF_IN);
    take_room(s, OFF_OUT);
    if (manner.stores_yield)
        off_defer_stores(s);
}
