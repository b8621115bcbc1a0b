/* Rewrites a profile so that the host updates some of its parameters. The rest of the planner then plans it as any
 * other: those parameters have no state and no uses in the update, and must be away while the host works on them. */
#ifndef OFF_HOST_SPLIT_H
#define OFF_HOST_SPLIT_H

#include "planner/model/pool.h"
#include "plans/plan.h"
#include "profiler/store/profile.h"

/* The candidates at one update tick. */
typedef struct off_slice {
    int32_t first, last; /* its intervals */
    double host_s;
    int64_t weight_bytes;
    int64_t kept_bytes, passing_bytes; /* host memory outside the tier: for good, and while it is being updated */
    bool may_be_early, chosen;
} off_slice;

/* The multiplication that ends a gradient's clipping, which the host does on the home. */
typedef struct off_clip {
    int32_t tick;
    double host_s; /* 0 if there is none */
} off_clip;

/* Borrows from the profile that it was made from. */
typedef struct off_split {
    const off_profile *original;
    off_slice *slices; /* by tick */
    int32_t slice_count;
    int32_t *slice_of;    /* for each buffer, the slice that it is a parameter, gradient or state of, or -1 */
    off_clip *clips;      /* for each buffer */
    int32_t *early_ticks; /* for each gradient, the tick from which the host could work on it, or 0 */
    bool early;           /* the chosen slices that may be early are */
    off_pool pool;

    /* The result of off_split_apply. */
    off_profile profile;
    int64_t host_state_bytes;
    off_pool profile_pool;
} off_split;

/* Finds the slices, with none chosen. Free the split whatever the result. */
offrt_status off_split_init(off_split *split, const off_profile *profile, off_master master, offrt_error *err);

static inline bool off_is_early(const off_split *split, const off_slice *slice) {
    return split->early && slice->may_be_early;
}

/* Makes the profile in which the chosen slices are on the host. */
offrt_status off_split_apply(off_split *split, offrt_error *err);

/* Both of those, with the plan's choice: split->profile is then what the plan was made from, before any folding. For a
 * plan that updates nothing on the host, that is the profile itself, or with its early updates, or for inference its
 * calls as the plan lays them out. Free the split whatever the result. */
offrt_status off_split_as_planned(off_split *split, const off_plan *plan, const off_profile *profile, offrt_error *err);

void off_split_free(off_split *split);

#endif
