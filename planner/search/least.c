#include "planner/search/least.h"

#include "planner/search/homes.h"

#include <string.h>

#define AWAY OFF_NEEDS

static bool covers(const off_problem *problem, const off_gap *gap, int32_t until, int32_t tick) {
    return off_wrap(tick - gap->first, problem->tick_count) < until;
}

static off_need in_use(const off_buffer *buffer) {
    return buffer->kind == OFFRT_ACTIVATION ? OFF_NEED_ACTIVATIONS : OFF_NEED_WEIGHTS;
}

/* Why a gap that has no move stays. The variant also keeps some that no policy has asked it to. */
static off_need need_in_gap(const off_variant *variant, int32_t g, int32_t tick, bool open_may_go) {
    const off_problem *problem = &variant->problem;
    const off_gap *gap = &problem->gaps[g];
    if (gap->rule == OFF_REDO)
        return AWAY;
    if (!open_may_go || !covers(problem, gap, off_latest_fetch(gap), tick))
        return OFF_NEED_KEPT;
    if (gap->rule != OFF_STAY)
        return OFF_NEED_NO_ROOM;
    const off_gap *origin = variant->origins[g] < 0 ? NULL : &variant->original->gaps[variant->origins[g]];
    bool ruled = origin && (origin->rule == OFF_STAY || origin->ahead != OFF_ANY_DISTANCE);
    return ruled ? OFF_NEED_KEPT : in_use(&problem->profile->step.buffers[gap->buffer]);
}

/* `move` is the first move of this buffer or of a later one. */
static off_need need_of(const off_variant *variant, const off_moves *moves, const off_move *move, int32_t b,
                        int32_t tick, bool open_may_go) {
    const off_problem *problem = &variant->problem;
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    for (; move < moves->items + moves->count && problem->gaps[move->gap].buffer == b; move++) {
        const off_gap *gap = &problem->gaps[move->gap];
        if (covers(problem, gap, gap->length, tick))
            return covers(problem, gap, move->fetch, tick) ? AWAY : OFF_NEED_KEPT;
    }
    for (int32_t g = problem->first_gap[b]; g < problem->first_gap[b + 1]; g++)
        if (covers(problem, &problem->gaps[g], problem->gaps[g].length, tick))
            return need_in_gap(variant, g, tick, open_may_go);
    return buffer->size_bytes < OFF_MIN_BUFFER_BYTES ? OFF_NEED_FIXED : in_use(buffer);
}

static void add(off_share *share, const off_buffer *buffer) {
    share->bytes += buffer->size_bytes;
    if (!share->largest || share->largest->size_bytes < buffer->size_bytes)
        share->largest = buffer;
}

/* Some temporaries have a weight's size, whatever the batch. */
static void count_as_weight(off_least *least, const off_buffer *like) {
    if (least->needs[OFF_NEED_TEMPORARIES].bytes < like->size_bytes)
        return;
    least->needs[OFF_NEED_TEMPORARIES].bytes -= like->size_bytes;
    add(&least->needs[OFF_NEED_WEIGHTS], like);
}

/* A new gradient is unmanaged from its computation until it is born, or has been added to the old one. */
static bool is_arriving(const off_step *step, const off_buffer *buffer, int32_t tick) {
    for (int32_t t = tick; buffer->kind == OFFRT_GRADIENT && t <= tick + 1 && t < step->tick_count; t++)
        if (step->ticks[t].kind == OFFRT_TICK_ACCUMULATE && strcmp(step->ticks[t].label, buffer->name) == 0)
            return buffer->born != tick;
    return false;
}

static void count_buffers(off_least *least, const off_variant *variant, const off_moves *moves, int32_t tick,
                          bool open_may_go) {
    const off_problem *problem = &variant->problem;
    const off_step *step = &problem->profile->step, *original = &least->problem->profile->step;
    const off_move *move = moves->items;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &original->buffers[b];
        while (move < moves->items + moves->count && problem->gaps[move->gap].buffer < b)
            move++;
        if (least->worst.recomputed < 0 && is_arriving(original, buffer, least->worst.tick))
            count_as_weight(least, buffer);
        bool alive = off_buffer_alive(step, &step->buffers[b], tick);
        off_need need = alive ? need_of(variant, moves, move, b, tick, open_may_go) : AWAY;
        if (need == AWAY)
            continue;
        add(&least->needs[need], buffer);
        if (need == OFF_NEED_WEIGHTS && buffer->cast)
            count_as_weight(least, &original->buffers[buffer->cast_of]);
        if (need == OFF_NEED_NO_ROOM)
            least->roomless_tiers |= off_tiers_for(problem, b);
    }
}

static void count_unmanaged(off_least *least, int64_t unmanaged_bytes) {
    const off_profile *profile = least->problem->profile;
    int64_t fixed_bytes = unmanaged_bytes, bucket_bytes = 0;
    for (const off_tick *tick = profile->step.ticks; tick < profile->step.ticks + profile->step.tick_count; tick++)
        fixed_bytes = off_min(fixed_bytes, off_max(tick->unmanaged_bytes - tick->growth_bytes, 0));
    for (int32_t r = 0; r < profile->rank_count; r++)
        bucket_bytes = off_max(bucket_bytes, off_min(profile->ranks[r].bucket_bytes, fixed_bytes));
    least->needs[OFF_NEED_TEMPORARIES].bytes = unmanaged_bytes - fixed_bytes;
    least->needs[OFF_NEED_FIXED].bytes = fixed_bytes - bucket_bytes;
    least->needs[OFF_NEED_BUCKETS].bytes = bucket_bytes;
}

/* Forward and backward are one stage, since the same remedies lower both. The set-up is the last. */
static int stage_of(const off_problem *problem, int32_t tick) {
    off_phase phase = problem->profile->intervals[tick].phase;
    return (int)(phase == OFF_PHASE_BACKWARD ? OFF_PHASE_FORWARD : phase);
}

off_least off_find_least(const off_variant *variant, off_search *search, bool open_may_go) {
    const off_problem *problem = variant->original;
    const off_step *step = &problem->profile->step;
    const int64_t *bytes = search->scheduler.bytes;
    off_moves_footprint(&search->leanest, search->problem, search->scheduler.bytes);
    off_moment fullest[OFF_PHASES + 1] = {[OFF_PHASES] = {problem->setup_peak_bytes, -1, -1}};
    int32_t own_ticks[OFF_PHASES] = {0};
    for (int32_t t = 0; t < problem->tick_count; t++)
        for (int32_t own = variant->first_tick[t], stage = stage_of(problem, t); own < variant->first_tick[t + 1];
             own++)
            if (bytes[own] > fullest[stage].bytes) {
                fullest[stage] = (off_moment){bytes[own], t, variant->recomputed[own]};
                own_ticks[stage] = own;
            }
    off_least least = {.problem = problem, .worst = {0, -1, -1}};
    for (const off_moment *moment = fullest; moment <= fullest + OFF_PHASES; moment++)
        if (moment->bytes > least.worst.bytes) {
            least.next = least.worst;
            least.worst = *moment;
        } else if (moment->bytes > least.next.bytes) {
            least.next = *moment;
        }
    least.needs[OFF_NEED_SLACK].bytes = step->slack_bytes;
    if (least.worst.tick < 0) {
        least.needs[OFF_NEED_BASE].bytes = off_min(step->base_bytes, step->setup_bytes);
        least.needs[OFF_NEED_SETUP].bytes = step->setup_bytes - least.needs[OFF_NEED_BASE].bytes;
        return least;
    }
    int32_t own = own_ticks[stage_of(problem, least.worst.tick)];
    least.needs[OFF_NEED_BASE].bytes = step->base_bytes;
    count_unmanaged(&least, variant->profile.step.ticks[own].unmanaged_bytes);
    count_buffers(&least, variant, &search->leanest, own, open_may_go);
    return least;
}
