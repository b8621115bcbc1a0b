/* Rewrites a profile so that some slices of the update run as soon as their gradients are ready. It keeps its ticks and
 * buffers. Only their uses and the work move, and the rest of the planner plans it as any other. */
#ifndef OFF_EARLY_H
#define OFF_EARLY_H

#include "planner/model/pool.h"
#include "plans/plan.h"
#include "profiler/store/profile.h"

/* The candidates at one update tick. */
typedef struct off_early_slice {
    int32_t gradient_tick; /* the last of theirs, or of a slice that they wait for; 0 if they cannot be early */
    int64_t bytes;         /* of parameters and state */
    bool clipped, chosen;
} off_early_slice;

/* Borrows from the profile that it was made from. */
typedef struct off_early {
    const off_profile *original;
    off_early_slice *slices; /* for each tick */
    int32_t *slice_of;       /* for each buffer, the update tick of the candidate that it belongs to, or 0 */
    int64_t bytes;           /* of the slices that are possible */
} off_early;

/* The last gradient tick before `update_tick` that is within a use of the gradient, or 0. */
int32_t off_last_gradient_tick(const off_step *step, const off_buffer *gradient, int32_t update_tick);

/* Finds the slices, with none chosen. */
offrt_status off_early_init(off_early *early, const off_profile *profile, off_pool *pool, offrt_error *err);

/* Has chosen slices wait for one another, up to so many bytes together, so that one call of the optimizer serves them.
 * `*joined` says whether any do. */
offrt_status off_early_join(off_early *early, int64_t most_bytes, off_pool *pool, bool *joined, offrt_error *err);

/* Makes the profile in which the chosen slices are early. */
offrt_status off_early_apply(const off_early *early, off_pool *pool, off_profile *out, offrt_error *err);

/* All of that, with the plan's choices. */
offrt_status off_early_as_planned(const off_plan *plan, const off_profile *profile, off_pool *pool, off_profile *out,
                                  offrt_error *err);

#endif
