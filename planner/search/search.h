/* Looks for the best moves in a problem whose recomputes are settled. Each call is one trial, and keeps the best. */
#ifndef OFF_SEARCH_H
#define OFF_SEARCH_H

#include "planner/search/schedule.h"
#include "planner/search/select.h"
#include "planner/search/variant.h"

#define OFF_OPENINGS 11

typedef struct off_search {
    const off_problem *problem;
    off_scheduler scheduler;
    off_selector *selector;
    off_moves best, trial;
    off_moves leanest; /* the moves with the lowest peak, once they have been looked for */
    bool has_leanest;
    double best_score;                 /* infinite until a trial has met the limit */
    double best_step_s, best_burden_s; /* as off_host_burden_s */
    off_manner best_manner;
    int8_t *hints;
    double typical_bytes; /* the size of the buffer that an average idle byte belongs to */
    int64_t effort;       /* spent so far, in schedules of the quick kind */
    int64_t limit_bytes;  /* set it before the first trial */
} off_search;

void off_search_init(off_search *search, const off_problem *problem, off_pool *pool);

/* The peak with every gap gone that may go, whatever the tiers can hold. */
int64_t off_search_ideal_peak(off_search *search);

/* Finds `leanest`, which does not depend on the limit, so any limit from its peak up can fall back on it. Leaves its
 * footprints in the scheduler's `bytes`. Fails if the tiers cannot hold what the policy demands. */
offrt_status off_search_least(off_search *search, bool open_may_go, int64_t *least_bytes, offrt_error *err);

/* Schedules only what the policy demands. Needs `leanest`. */
void off_search_follow(off_search *search, int64_t least_bytes, bool limit_given);

/* Chooses greedily, by one of OFF_OPENINGS rules; as many again have stores yield. */
void off_search_open(off_search *search, int opening);

/* Starts from the best moves of a search in which slightly different activations are recomputed. */
void off_search_adopt(off_search *search, const off_search *other);

/* Comes last. Leaves this much of the limit unused, if that makes the step at most 2% longer. Failing that, it does so
 * wherever the copies have no need of it, for at most 0.5%. */
void off_search_spare(off_search *search, int64_t spare_bytes);

/* Varies the best moves, which must exist. */
void off_search_vary(off_search *search, uint64_t *random);

#endif
