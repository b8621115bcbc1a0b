/* The two customary sets of activations to recompute. Policies see them, and the search tries both. */
#ifndef OFF_GRAINS_H
#define OFF_GRAINS_H

#include "planner/model/problem.h"

typedef enum off_grain {
    /* Norms and activation functions: the recipe reads no weight matrix, and takes no longer for each byte than recipes
     * do on average. */
    OFF_CHEAP = 1,
    /* What checkpointing every block recomputes: all that a block both computes and saves, unless another block reads
     * it. A block is an outermost module whose name ends in a number. */
    OFF_INNER = 2,
    OFF_ANY_RECIPE = 4
} off_grain;

/* Fills in the problem's `grains`. False if memory ran out. */
bool off_find_grains(off_problem *problem);

#endif
