/* Chooses the gaps that go: greedily, by the relief that each gives for the link time that it takes. */
#ifndef OFF_SELECT_H
#define OFF_SELECT_H

#include "planner/search/moves.h"

typedef struct off_selection {
    int64_t limit_bytes;
    /* If positive, a first stage books every copy on links slowed down by this much, counts a buffer as away only
     * between its two copies, and so chooses what can go without a stall. */
    double slowdown;
    /* The second stage counts a buffer as away for its whole gap, and aims this far below the limit. */
    int64_t headroom_bytes;
    off_tier preferred;
    bool by_home_size; /* the cost of a gap is the space it takes in a tier, not link time */
    double state_bias; /* added to the factor of 1 on the cost of optimizer state's gaps */
    int levels;        /* the peak comes down in this many steps; 0 takes only what the policy demands */
    /* If not NULL, an off_rule for each gap that the policy has left open, and each buffer's preferred tier. */
    const int8_t *hints, *tier_hints;
} off_selection;

typedef struct off_selector off_selector;

off_selector *off_selector_new(const off_problem *problem, off_pool *pool);

/* Fills `moves`, stretched; they miss the limit if the gaps or the tiers run out. Returns a buffer that the policy
 * sends away and no tier has room for, or -1. */
int32_t off_select(off_selector *selector, const off_selection *selection, off_moves *moves);

/* Moves what fits from the disk to the host tier, the buffers that are copied most often first. */
void off_promote(off_selector *selector, off_moves *moves);

#endif
