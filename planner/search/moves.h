/* A candidate plan: the gaps that go, and when. */
#ifndef OFF_MOVES_H
#define OFF_MOVES_H

#include "planner/model/simulate.h"

/* The buffer is away from offset `release` up to offset `fetch`, which is the gap's length if no use follows. */
typedef struct off_move {
    int32_t gap;
    int32_t twin; /* a move, or -1 */
    bool stores;  /* it is the first of its version to go, and so carries the store */
    int32_t store, release, fetch;
    int32_t rank[OFF_DIRECTIONS];   /* orders the stores, and the fetches, that share a tick */
    int32_t action[OFF_DIRECTIONS]; /* where they are in the latest script */
} off_move;

typedef struct off_moves {
    off_move *items; /* by gap */
    int32_t count;
    int8_t *tiers; /* for each buffer */
} off_moves;

static inline bool off_move_copies(const off_move *move, const off_problem *problem, off_direction direction) {
    return direction == OFF_OUT ? move->stores : problem->gaps[move->gap].fetched;
}

void off_moves_init(off_moves *moves, const off_problem *problem, off_pool *pool);
void off_moves_copy(off_moves *to, const off_moves *from, const off_problem *problem);

/* Drops the moves whose gap is -1, and brings `twin`, `stores` and the tiers up to date. */
void off_moves_settle(off_moves *moves, const off_problem *problem);

/* Makes every buffer stay away for as long as its gap allows. */
void off_moves_stretch(off_moves *moves, const off_problem *problem);

/* Fills in each interval's footprint (tick_count + 1 items) and returns the peak of the run. */
int64_t off_moves_footprint(const off_moves *moves, const off_problem *problem, int64_t *bytes);

/* The size of a tier. `scratch` has tick_count + 1 items. */
int64_t off_moves_tier_bytes(const off_moves *moves, const off_problem *problem, off_tier tier, int64_t *scratch);

/* How long the links work in a step, each copy taken alone. */
double off_moves_copy_s(const off_moves *moves, const off_problem *problem);

/* Lists the actions. A tick stores, releases, fetches and waits, in that order, so that copies start before it blocks
 * and memory is free before it is taken. `scratch` has an item for each move. */
void off_moves_script(off_moves *moves, const off_problem *problem, off_script *script, off_ranked *scratch);

#endif
