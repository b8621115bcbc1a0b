/* Finds the script's place in a plan for inference. Which place it takes depends only on the ticks so far. */
#include "runtime/core/inference.h"

#include "base/numbers.h"

#include <string.h>

#define NO_CYCLE (-1)
#define MOST_WINDOW_BYTES (256 * OFF_MIB)

bool off_place_open(off_schedule *schedule, const off_step *step) {
    off_place *place = &schedule->place;
    *place = (off_place){.tick = step->tick_count - 1, .cycle = NO_CYCLE};
    for (int32_t c = 0; c < step->cycles.count; c++)
        place->expected_rounds[c] = step->cycles.items[c].count;
    int64_t weight_bytes = 0;
    for (int32_t b = 0; b < step->buffer_count; b++)
        weight_bytes += step->buffers[b].use_count ? step->buffers[b].size_bytes : 0;
    place->window_bytes = off_min(weight_bytes / 8, MOST_WINDOW_BYTES);
    for (int32_t t = 0; t < step->tick_count - 1; t++)
        if (off_names_add(&place->labels, step->ticks[t].label) < 0)
            return false;
    return true;
}

int32_t off_place_distance(const offrt *rt, int32_t slot) {
    const off_buffer *buffer = &rt->plan.step.buffers[slot];
    int32_t now = rt->schedule.place.tick, tick_count = rt->plan.step.tick_count, low = 0;
    if (!buffer->use_count)
        return tick_count;
    for (int32_t high = buffer->use_count; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (buffer->uses[middle].last < now)
            low = middle + 1;
        else
            high = middle;
    }
    return low < buffer->use_count ? (int32_t)off_max(buffer->uses[low].first - now, 0)
                                   : buffer->uses[0].first + tick_count - now;
}

/* The tick itself, or the first after it that the client could not have left out before this one. */
static int32_t past_silence(const offrt *rt, int32_t t, offrt_tick_kind kind, const char *label) {
    while (rt->schedule.silent[t] && !off_tick_is(&rt->plan.step.ticks[t], kind, label))
        t++;
    return t;
}

/* The first such tick among `count` from tick `from` on, round the step. */
static off_bearing search(const offrt *rt, int32_t from, int32_t count, offrt_tick_kind kind, const char *label) {
    const off_step *step = &rt->plan.step;
    for (int32_t i = from; i < from + count; i++)
        if (off_tick_is(&step->ticks[i % step->tick_count], kind, label))
            return (off_bearing){i % step->tick_count, true, i >= step->tick_count};
    return (off_bearing){OFF_NO_TICK, true, false};
}

/* A module that the recording saw inside a call may be called on its own, and the other way round. */
static off_bearing search_everywhere(const offrt *rt, offrt_tick_kind kind, const char *label) {
    int32_t from = rt->schedule.next, count = rt->plan.step.tick_count;
    off_bearing found = search(rt, from, count, kind, label);
    if (found.tick == OFF_NO_TICK && kind != OFFRT_TICK_EXIT && kind != OFFRT_TICK_OPERATION)
        found = search(rt, from, count, kind == OFFRT_TICK_ENTER ? OFFRT_TICK_FORWARD : OFFRT_TICK_ENTER, label);
    return found;
}

static int32_t last_round_end(const off_repeat *cycle) {
    return cycle->end + (cycle->end - cycle->first);
}

/* A cycle's last round makes way for what follows, so it is taken only when the count says that it is due. */
static off_bearing find_call(const offrt *rt, const char *label) {
    const off_step *step = &rt->plan.step;
    const off_place *place = &rt->schedule.place;
    const off_repeat *cycle = place->cycle == NO_CYCLE ? NULL : &step->cycles.items[place->cycle];
    int32_t t = past_silence(rt, rt->schedule.next, OFFRT_TICK_FORWARD, label);
    int32_t call_end = rt->schedule.next ? off_call_end(step, place->tick) : 0;
    bool complete = t == call_end, wraps = call_end == step->tick_count - 1;
    bool goes_round = cycle && off_tick_is(&step->ticks[cycle->first], OFFRT_TICK_FORWARD, label);
    if (goes_round && call_end == cycle->end && place->rounds != place->expected_rounds[place->cycle])
        return (off_bearing){cycle->first, !complete, false};
    if (off_tick_is(&step->ticks[wraps ? 0 : call_end], OFFRT_TICK_FORWARD, label))
        return (off_bearing){wraps ? 0 : call_end, !complete, wraps};
    if (goes_round && call_end == last_round_end(cycle))
        return (off_bearing){cycle->first, true, false};
    return search_everywhere(rt, OFFRT_TICK_FORWARD, label);
}

/* Another call of the same module, which goes on from the same point as the script does: a prompt's pass may have parts
 * that a token's lacks. */
static off_bearing find_variant(const offrt *rt, offrt_tick_kind kind, const char *label) {
    const off_step *step = &rt->plan.step;
    int32_t start = rt->schedule.place.call_start, offset = rt->schedule.next - start;
    for (int32_t i = start + 1; i < start + step->tick_count; i++) {
        int32_t other = i % step->tick_count;
        if (!off_tick_is(&step->ticks[other], OFFRT_TICK_FORWARD, step->ticks[start].label) ||
            other + offset >= off_call_end(step, other))
            continue;
        int32_t t = past_silence(rt, other + offset, kind, label);
        if (off_tick_is(&step->ticks[t], kind, label))
            return (off_bearing){t, true, i >= step->tick_count && rt->schedule.place.step_calls > 1};
    }
    return (off_bearing){OFF_NO_TICK, true, false};
}

static off_bearing find_within_call(const offrt *rt, offrt_tick_kind kind, const char *label) {
    int32_t next = rt->schedule.next, t = past_silence(rt, next, kind, label);
    if (off_tick_is(&rt->plan.step.ticks[t], kind, label))
        return (off_bearing){t, false, false};
    int32_t start = rt->schedule.place.call_start, end = off_call_end(&rt->plan.step, start);
    off_bearing found = find_variant(rt, kind, label);
    if (found.tick == OFF_NO_TICK) /* It has skipped layers. */
        found = search(rt, next, end - next, kind, label);
    if (found.tick == OFF_NO_TICK) /* It runs some again. */
        found = search(rt, start, next - start, kind, label);
    return found.tick == OFF_NO_TICK ? search_everywhere(rt, kind, label) : found;
}

/* The next visit to a cycle is expected to take as many rounds as the latest. */
static void count_rounds(off_place *place, const off_step *step, bool ends_step) {
    const off_repeat *cycle = place->cycle == NO_CYCLE ? NULL : &step->cycles.items[place->cycle];
    int32_t t = place->call_start;
    if (cycle && (ends_step || t < cycle->first || t >= last_round_end(cycle))) {
        place->expected_rounds[place->cycle] = place->rounds - 1;
        place->cycle = NO_CYCLE;
        cycle = NULL;
    }
    if (!cycle && (cycle = off_repeat_at(&step->cycles, t))) {
        place->cycle = (int32_t)(cycle - step->cycles.items);
        place->rounds = 0;
    }
    place->rounds += cycle && (t == cycle->first || t == cycle->end);
}

off_bearing off_place_find(offrt *rt, offrt_tick_kind kind, const char *label) {
    off_place *place = &rt->schedule.place;
    const off_step *step = &rt->plan.step;
    if (off_names_find(&place->labels, label) < 0)
        return (off_bearing){OFF_NO_TICK, true, false};
    bool starts_call = kind == OFFRT_TICK_FORWARD;
    off_bearing found = starts_call ? find_call(rt, label) : find_within_call(rt, kind, label);
    if (found.tick == OFF_NO_TICK)
        return found;
    place->tick = found.tick;
    rt->schedule.next = found.tick + 1;
    if (starts_call || found.jumps) {
        int32_t before = place->call_start;
        for (place->call_start = found.tick; step->ticks[place->call_start].kind != OFFRT_TICK_FORWARD;)
            place->call_start--;
        place->step_calls = found.ends_step ? 1 : place->step_calls + starts_call;
        if (starts_call || place->call_start != before)
            count_rounds(place, step, found.ends_step);
    }
    return found;
}
