/* Parts of a traced step stand in for others: an early pass for the later ones, and the beginning of one step for that
 * of a step whose recording starts late. */
#include "profiler/recorder/trace.h"

#include "base/numbers.h"

int32_t off_pass_start(const off_traced_step *step, int32_t pass) {
    for (size_t t = 0; t < step->ticks.count; t++)
        if (step->ticks.items[t].pass == pass && step->ticks.items[t].kind == OFFRT_TICK_FORWARD)
            return (int32_t)t;
    return OFF_NO_MATCH;
}

void off_time_like_earlier_pass(off_traced_step *step, size_t first) {
    off_traced_tick *ticks = step->ticks.items;
    int32_t start = off_pass_start(step, OFF_STUDIED_PASSES - 1), cursor = start;
    off_traced_step model = {.ticks = {ticks, (size_t)off_max(off_pass_start(step, OFF_STUDIED_PASSES), 0)}};
    double scale = 1;
    for (size_t t = off_max((int64_t)first, 1); start != OFF_NO_MATCH && t < step->ticks.count; t++) {
        if (ticks[t].pass != ticks[t - 1].pass) {
            cursor = start;
            scale = ticks[start].input_bytes ? (double)ticks[t].input_bytes / (double)ticks[start].input_bytes : 1;
        }
        int32_t match = ticks[t].untimed ? off_trace_align(&model, &cursor, &ticks[t]) : OFF_NO_MATCH;
        if (match == OFF_NO_MATCH)
            continue;
        ticks[t].interval = ticks[match].interval;
        ticks[t].interval.compute_s *= scale;
        ticks[t].early_s = ticks[match].early_s;
        ticks[t].blurred = ticks[match].blurred;
    }
}

void off_cut_step(off_traced_step *step, int32_t tick_count) {
    while (step->ticks.count > (size_t)tick_count)
        step->saved_bytes -= step->ticks.items[--step->ticks.count].saved_bytes;
    while (step->events.count && step->events.items[step->events.count - 1].first >= tick_count)
        step->events.count--;
    for (size_t e = 0; e < step->events.count; e++)
        step->events.items[e].last = (int32_t)off_min(step->events.items[e].last, tick_count - 1);
    while (step->trials.count && step->trials.items[step->trials.count - 1].born >= tick_count)
        step->trials.count--;
    step->collected = (size_t)off_min((int64_t)step->collected, tick_count);
}

bool off_copy_beginning(const off_traced_step *from, int32_t tick_count, off_traced_step *to) {
    for (int32_t t = 0; t < tick_count; t++) {
        if (!OFF_PUSH(to->ticks, from->ticks.items[t]))
            return false;
        to->saved_bytes += from->ticks.items[t].saved_bytes;
    }
    for (size_t e = 0; e < from->events.count && from->events.items[e].first < tick_count; e++)
        if (!OFF_PUSH(to->events, from->events.items[e]))
            return false;
    to->collected = (size_t)tick_count;
    off_cut_step(to, tick_count);
    return true;
}
