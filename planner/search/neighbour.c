#include "planner/search/neighbour.h"

#include <string.h>

/* SplitMix64. */
double off_next_random(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15U;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
    return (double)((z ^ (z >> 31)) >> 11) / 9007199254740992.0;
}

/* Such as "a parameter's second gap". */
static int32_t sort_of(const off_problem *problem, int32_t g) {
    int32_t b = problem->gaps[g].buffer;
    return (g - problem->first_gap[b]) * OFF_BUFFER_KINDS + (int32_t)problem->profile->step.buffers[b].kind;
}

/* -1 if no gap has that hint. */
static int32_t pick_gap(const off_problem *problem, const int8_t *hints, off_rule hint, uint64_t *random) {
    int32_t count = 0;
    for (int32_t g = 0; g < problem->gap_count; g++)
        count += hints[g] == (int)hint;
    int32_t skip = (int32_t)(off_next_random(random) * count);
    for (int32_t g = 0; g < problem->gap_count; g++)
        if (hints[g] == (int)hint && skip-- == 0)
            return g;
    return -1;
}

/* Half of the runs start from the first or the last layer, where the best cut usually lies. */
static void change_run(const off_problem *problem, int8_t *hints, off_rule from, off_rule to, int64_t bytes,
                       uint64_t *random) {
    int32_t g = pick_gap(problem, hints, from, random);
    if (g < 0)
        return;
    int32_t sort = sort_of(problem, g), stride = off_next_random(random) < 0.5 ? 1 : -1;
    if (off_next_random(random) < 0.5)
        g = stride > 0 ? 0 : problem->gap_count - 1;
    for (; g >= 0 && g < problem->gap_count && bytes > 0; g += stride) {
        const off_gap *gap = &problem->gaps[g];
        if (hints[g] != (int)from || sort_of(problem, g) != sort)
            continue;
        hints[g] = hints[gap->twin >= 0 ? gap->twin : g] = (int8_t)to;
        bytes -= off_gap_bytes(problem, gap);
    }
}

void off_hint_neighbour(const off_problem *problem, const off_moves *moves, int64_t most_bytes, uint64_t *random,
                        int8_t *hints) {
    memset(hints, OFF_OPEN, (size_t)problem->gap_count);
    for (int32_t m = 0; m < moves->count; m++)
        hints[moves->items[m].gap] = OFF_GO;
    double change = off_next_random(random), scale = off_next_random(random);
    int64_t bytes = 1 + (int64_t)(scale * scale * scale * (double)most_bytes);
    if (change < 0.75)
        change_run(problem, hints, OFF_GO, OFF_STAY, bytes, random);
    if (change > 0.25)
        change_run(problem, hints, OFF_OPEN, OFF_GO, bytes, random);
}
