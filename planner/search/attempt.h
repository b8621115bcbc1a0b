/* One choice of what to recompute, and the search for its transfers. */
#ifndef OFF_ATTEMPT_H
#define OFF_ATTEMPT_H

#include "planner/search/refuse.h"

typedef struct off_attempt {
    off_variant variant;
    off_search search;
    bool *chosen; /* for each buffer */
} off_attempt;

/* Close it whatever the result. */
offrt_status off_attempt_open(const off_problem *problem, const bool *chosen, int64_t limit_bytes, off_attempt **out,
                              offrt_error *err);

/* Accepts NULL. */
void off_attempt_close(off_attempt *attempt);

/* Leaves one of the two in *best, and closes the other. */
void off_attempt_keep(off_attempt **best, off_attempt *attempt, bool better);

/* Opens the attempt that every search can fall back on: its leanest moves meet the limit, and have the peak
 * *least_bytes. Settles the goal: the least limit becomes bytes, and nothing open goes where all fits and no result
 * could be reused. Fills in the verdict if the least limit is asked for, or the limit is below it, which is
 * OFFRT_OVER_LIMIT. Close the attempt whatever the result. */
offrt_status off_attempt_first(const off_problem *problem, off_goal *goal, bool *scratch, off_attempt **out,
                               int64_t *least_bytes, off_verdict *verdict, offrt_error *err);

#endif
