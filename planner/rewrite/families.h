/* What the rewrites of the update share. */
#ifndef OFF_FAMILIES_H
#define OFF_FAMILIES_H

#include "planner/model/pool.h"
#include "profiler/store/profile.h"

/* Gives each buffer the candidate that it is the parameter, gradient or state of, or -1. False if memory ran out. */
bool off_find_owners(const off_step *step, const off_candidate *candidates, int32_t count, int32_t *owners);

/* Takes those intervals out of a buffer's uses, which become the pool's and have room for one more. */
void off_cut_uses(off_buffer *buffer, int32_t first, int32_t last, off_pool *pool);

/* A profile with ticks, intervals and buffers of its own, and no candidates. False if the pool has failed. */
bool off_copy_for_rewrite(const off_profile *profile, off_pool *pool, off_profile *out);

/* Spreads a share of the slices evenly among the rest. `owed_bytes` starts at 0, and is passed on from each to the
 * next. */
static inline bool off_takes_share(double share, int64_t weight_bytes, double *owed_bytes) {
    *owed_bytes += share * (double)weight_bytes;
    bool takes = *owed_bytes >= (double)weight_bytes / 2;
    *owed_bytes -= takes ? (double)weight_bytes : 0;
    return takes;
}

#endif
