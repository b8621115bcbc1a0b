/* Ways to choose the activations that are recomputed. `chosen` has an item for each buffer, and always keeps to what
 * the policy has said. */
#ifndef OFF_CHOOSE_H
#define OFF_CHOOSE_H

#include "planner/model/problem.h"

/* What the policy demands, and of what it allows the recipes that have one of these off_grain bits. */
void off_choose_by_rule(const off_problem *problem, uint8_t grains, bool *chosen);

/* Rounds each buffer's share to 0 or 1. A `threshold` of 0.5 rounds to the nearest, and a lower one takes more.
 * `scratch` has an item for each buffer. */
void off_choose_by_share(const off_problem *problem, const float *shares, double threshold, bool *chosen,
                         off_ranked *scratch);

/* Changes the choice for a run of activations that are alike, as those of neighbouring layers are. */
void off_choose_neighbour(const off_problem *problem, uint64_t *random, bool *chosen);

/* A chain of recipes brings all its activations back at once. This cuts chains to about `chain_bytes`, as checkpointing
 * cuts a network into segments, by taking the sources at each cut out of the choice. False if memory ran out. */
bool off_cut_chains(const off_problem *problem, int64_t chain_bytes, bool *chosen);

#endif
