/* Finds the ticks for a set of moves. The memory that the moves free beyond the limit is room, which goes to buffers
 * that wait for their store and to buffers that are fetched ahead. */
#ifndef OFF_SCHEDULE_H
#define OFF_SCHEDULE_H

#include "planner/search/moves.h"

typedef struct off_scheduler {
    const off_problem *problem;
    off_simulator *simulator;
    const off_timeline *timeline;
    off_script script;
    off_curve footprint;
    int64_t *bytes;    /* scratch, an item for each tick */
    off_ranked *order; /* scratch, two items for each gap */
    off_ranked *heap;  /* the same */
    int32_t *offsets;  /* scratch, an item for each gap */
    /* Of the current call. */
    off_moves *moves;
    int32_t *late_run; /* for each tick, how many in a row from it have had a late fetch in flight */
    int64_t limit_bytes;
    double slowdown;
} off_scheduler;

void off_scheduler_init(off_scheduler *scheduler, const off_problem *problem, off_pool *pool);

typedef struct off_manner {
    double slowdown; /* plan for links that are this much slower than measured */
    /* Where a link is slower in both directions at once, stores that can wait stay out of the way of late fetches.
     * This takes about three times as long to schedule. */
    bool stores_yield;
    int64_t spare_bytes; /* of the limit, which only a copy that would otherwise be late may use */
} off_manner;

/* Times moves that meet the limit when stretched, and drops those that turn out to be needless. */
void off_schedule(off_scheduler *scheduler, off_moves *moves, int64_t limit_bytes, off_manner manner);

/* Drops the open moves without which the footprint stays under `ceiling_bytes`, the dearest for their length first. */
void off_prune(off_scheduler *scheduler, off_moves *moves, int64_t ceiling_bytes);

/* Simulates the moves, leaving their script and their timeline in the scheduler. */
off_timing off_play(off_scheduler *scheduler, off_moves *moves, off_conditions conditions);

/* The rest are steps of off_schedule, on its moves and the latest timeline. */

/* Puts one direction's copies in the order in which a link that always serves the earliest deadline would start them
 * on the latest timeline, and issues each as soon as that order allows. */
void off_dispatch(off_scheduler *scheduler, off_direction direction);

/* Releases each buffer at the first tick after its store has landed. */
void off_release_promptly(off_scheduler *scheduler);

/* Starts each fetch at the last tick from which no wait ends any later. */
void off_fetch_just_in_time(off_scheduler *scheduler);

/* Adds to `late_run` the ticks at which a fetch that compute had to wait for was in flight. */
void off_note_late_fetches(off_scheduler *scheduler);

/* Puts off the stores at those ticks, as far as their releases allow. */
void off_defer_stores(off_scheduler *scheduler);

#endif
