/* The profiles of a data-parallel job's ranks, and the one profile that stands for them all. */
#ifndef OFF_RANKS_H
#define OFF_RANKS_H

#include "profiler/store/profile.h"

/* Makes a finished profile that of one rank. The caller has filled in what a profile cannot tell about it: its number,
 * the job's and the node's size, and the sizes of buckets and gathered weights. */
offrt_status off_ranks_describe(off_profile *profile, off_rank rank, offrt_error *err);

/* Merges the profiles of single ranks, which are in the order of their numbers. The result has the ticks of the rank
 * with the most, and room for what any rank needs at each. It is taken out of `profiles`, all of which the caller frees
 * whatever the result. */
offrt_status off_ranks_merge(off_profile *profiles, int32_t count, off_profile *out, offrt_error *err);

#endif
