/* Small changes to a set of moves, as hints for the selector. Layers are alike, so a change takes a run of gaps of one
 * sort: some of those that go now stay, some that stay now go, or both. */
#ifndef OFF_NEIGHBOUR_H
#define OFF_NEIGHBOUR_H

#include "planner/search/moves.h"

/* The next number of a fixed sequence, in [0, 1). */
double off_next_random(uint64_t *state);

/* Fills in an off_rule for each gap. About `most_bytes` change, at most. */
void off_hint_neighbour(const off_problem *problem, const off_moves *moves, int64_t most_bytes, uint64_t *random,
                        int8_t *hints);

#endif
