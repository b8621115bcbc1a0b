#include "planner/search/moves.h"

#include <string.h>

void off_moves_init(off_moves *moves, const off_problem *problem, off_pool *pool) {
    moves->count = 0;
    OFF_TAKE(pool, moves->items, problem->gap_count);
    OFF_TAKE(pool, moves->tiers, problem->profile->step.buffer_count);
}

void off_moves_copy(off_moves *to, const off_moves *from, const off_problem *problem) {
    to->count = from->count;
    memcpy(to->items, from->items, (size_t)from->count * sizeof *to->items);
    memcpy(to->tiers, from->tiers, (size_t)problem->profile->step.buffer_count);
}

void off_moves_settle(off_moves *moves, const off_problem *problem) {
    int32_t kept = 0, version = -1, earlier_twin = -1, next_buffer = 0;
    for (int32_t m = 0; m < moves->count; m++) {
        off_move move = moves->items[m];
        if (move.gap < 0)
            continue;
        const off_gap *gap = &problem->gaps[move.gap];
        move.stores = gap->version >= 0 && gap->version != version;
        version = gap->version;
        move.twin = -1;
        if (gap->twin > move.gap) {
            earlier_twin = kept;
        } else if (gap->twin >= 0) {
            move.twin = earlier_twin;
            moves->items[earlier_twin].twin = kept;
        }
        for (; next_buffer < gap->buffer; next_buffer++)
            moves->tiers[next_buffer] = OFF_NO_TIER;
        next_buffer = gap->buffer + 1;
        moves->items[kept++] = move;
    }
    for (; next_buffer < problem->profile->step.buffer_count; next_buffer++)
        moves->tiers[next_buffer] = OFF_NO_TIER;
    moves->count = kept;
}

void off_moves_stretch(off_moves *moves, const off_problem *problem) {
    for (off_move *move = moves->items; move < moves->items + moves->count; move++) {
        move->store = problem->gaps[move->gap].store_from;
        move->release = 0;
        move->fetch = off_latest_fetch(&problem->gaps[move->gap]);
    }
}

int64_t off_moves_footprint(const off_moves *moves, const off_problem *problem, int64_t *bytes) {
    memset(bytes, 0, ((size_t)problem->tick_count + 1) * sizeof *bytes);
    for (const off_move *move = moves->items; move < moves->items + moves->count; move++) {
        const off_gap *gap = &problem->gaps[move->gap];
        off_steps_add(bytes, problem->tick_count, gap->first + move->release, move->fetch - move->release,
                      -off_gap_bytes(problem, gap));
    }
    off_steps_sum(bytes, problem->tick_count);
    int64_t peak_bytes = problem->setup_peak_bytes;
    for (int32_t t = 0; t < problem->tick_count; t++)
        peak_bytes = off_max(peak_bytes, bytes[t] += problem->full_bytes[t]);
    return peak_bytes;
}

int64_t off_moves_tier_bytes(const off_moves *moves, const off_problem *problem, off_tier tier, int64_t *scratch) {
    int32_t ticks = problem->tick_count, previous = -1;
    int64_t lasting_bytes = 0, passing_bytes = 0;
    memset(scratch, 0, ((size_t)ticks + 1) * sizeof *scratch);
    for (const off_move *move = moves->items; move < moves->items + moves->count; move++) {
        const off_gap *gap = &problem->gaps[move->gap];
        const off_buffer *buffer = &problem->profile->step.buffers[gap->buffer];
        if (gap->buffer == previous || moves->tiers[gap->buffer] != (int)tier)
            continue;
        previous = gap->buffer;
        int64_t home_bytes = off_home_bytes(buffer, tier);
        int32_t stored_at = gap->first + move->store;
        if (buffer->kind == OFFRT_ACTIVATION)
            off_steps_add(scratch, ticks, stored_at, buffer->span - off_wrap(stored_at - buffer->born, ticks),
                          home_bytes);
        else if (off_shares_home(buffer))
            off_steps_add(scratch, ticks, buffer->born, buffer->span, home_bytes);
        else
            lasting_bytes += home_bytes;
    }
    off_steps_sum(scratch, ticks);
    for (int32_t t = 0; t < ticks; t++)
        passing_bytes = off_max(passing_bytes, scratch[t]);
    return lasting_bytes + passing_bytes;
}

double off_moves_copy_s(const off_moves *moves, const off_problem *problem) {
    double seconds = 0;
    for (const off_move *move = moves->items; move < moves->items + moves->count; move++) {
        const off_gap *gap = &problem->gaps[move->gap];
        const off_link *link = &problem->profile->links[moves->tiers[gap->buffer]];
        if (move->stores)
            seconds += off_store_times(gap) * off_copy_s(link, OFF_OUT, off_gap_bytes(problem, gap));
        if (gap->fetched)
            seconds += gap->times * off_copy_s(link, OFF_IN, off_gap_bytes(problem, gap));
    }
    return seconds;
}

/* The tick of one of a move's actions, or -1 if it has none of that kind. */
static int32_t tick_of(const off_problem *problem, const off_move *move, off_action_kind kind) {
    const off_gap *gap = &problem->gaps[move->gap];
    const bool present[OFF_MOVE_ACTIONS] = {move->stores, gap->settles ? move->stores : !gap->unused, gap->fetched,
                                            gap->fetched};
    const int32_t offsets[OFF_MOVE_ACTIONS] = {move->store, move->release, move->fetch, gap->length};
    return present[kind] ? off_wrap(gap->first + offsets[kind], problem->tick_count) : -1;
}

/* Puts each action just before those of its tick that are already there. */
static void prepend(off_moves *moves, const off_problem *problem, off_script *script, const off_ranked *order,
                    off_action_kind kind) {
    for (int32_t i = moves->count - 1; i >= 0; i--) {
        off_move *move = &moves->items[order[i].item];
        int32_t tick = tick_of(problem, move, kind);
        if (tick < 0)
            continue;
        int32_t place = --script->first_action[tick];
        const off_gap *gap = &problem->gaps[move->gap];
        script->actions[place] = (off_action){gap->settles && kind == OFF_RELEASE ? OFF_WAIT : kind, gap->buffer};
        if (kind == OFF_STORE || kind == OFF_FETCH)
            move->action[kind == OFF_STORE ? OFF_OUT : OFF_IN] = place;
    }
}

void off_moves_script(off_moves *moves, const off_problem *problem, off_script *script, off_ranked *scratch) {
    script->tiers = moves->tiers;
    memset(script->first_action, 0, ((size_t)problem->tick_count + 1) * sizeof *script->first_action);
    for (const off_move *move = moves->items; move < moves->items + moves->count; move++)
        for (int kind = 0; kind < OFF_MOVE_ACTIONS; kind++) {
            int32_t tick = tick_of(problem, move, (off_action_kind)kind);
            if (tick >= 0)
                script->first_action[tick]++;
        }
    for (int32_t t = 1; t <= problem->tick_count; t++)
        script->first_action[t] += script->first_action[t - 1];
    for (int direction = OFF_IN; direction >= OFF_OUT; direction--) {
        for (int32_t m = 0; m < moves->count; m++)
            scratch[m] = (off_ranked){moves->items[m].rank[direction], m};
        off_sort_ranked(scratch, moves->count);
        prepend(moves, problem, script, scratch, direction == OFF_IN ? OFF_WAIT : OFF_RELEASE);
        prepend(moves, problem, script, scratch, direction == OFF_IN ? OFF_FETCH : OFF_STORE);
    }
}
