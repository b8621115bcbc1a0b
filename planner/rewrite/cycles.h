/* Inference: finds the cycles in the calls that a script made, and lays out one step that has them all. */
#ifndef OFF_CYCLES_H
#define OFF_CYCLES_H

#include "planner/model/pool.h"
#include "profiler/store/profile.h"

/* The calls from `first` up to `first + period`, made `count` times in a row. */
typedef struct off_stretch {
    int32_t first, period, count;
    bool loops; /* otherwise it is one call, made once */
} off_stretch;

/* Finds the stretches of one round of the script, in which each different call occurs. `calls` are equal where the
 * numbers are. `stretches` has room for one for each call. Returns their number, or -1 if memory ran out. */
int32_t off_find_stretches(const int32_t *calls, int32_t call_count, off_stretch *stretches);

/* Makes the step that is planned for a profile of inference. It borrows from that profile and from the pool. */
offrt_status off_lay_out_calls(const off_profile *profile, off_pool *pool, off_profile *out, offrt_error *err);

#endif
