/* Gives buffers their tiers, within each tier's capacity. A home that is shared counts for its buffer's whole life. */
#ifndef OFF_HOMES_H
#define OFF_HOMES_H

#include "planner/model/problem.h"

typedef struct off_homes {
    const off_problem *problem;
    int8_t *tiers;
    int64_t lasting_bytes[OFF_TIERS];
    off_curve passing[OFF_TIERS]; /* activations and gradients */
    bool ample[OFF_TIERS];        /* every buffer would fit, so nothing is counted */
} off_homes;

void off_homes_init(off_homes *homes, const off_problem *problem, off_pool *pool);
void off_homes_reset(off_homes *homes);

/* The buffer's tier; if it has none, the one it could get, trying `preferred` first; or OFF_NO_TIER. */
int off_homes_find(const off_homes *homes, int32_t buffer, off_tier preferred);

void off_homes_assign(off_homes *homes, int32_t buffer, off_tier tier);

/* Moves a buffer from the disk to the host tier, if there is room. */
void off_homes_promote(off_homes *homes, int32_t buffer);

/* The tiers that would take a buffer if they had room: a bit for each. */
unsigned off_tiers_for(const off_problem *problem, int32_t buffer);

/* How the user makes room in those. */
const char *off_room_remedy(unsigned tiers);

#endif
