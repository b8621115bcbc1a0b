/* Rewrites a step of inference so that some weights travel in a smaller dtype. The rest of the planner then plans it as
 * any other: a narrow copy takes over each such weight's uses, and widening it adds time and temporary memory to them.
 */
#ifndef OFF_CASTS_H
#define OFF_CASTS_H

#include "planner/model/pool.h"
#include "plans/plan.h"
#include "profiler/store/profile.h"

/* For each buffer, the size of one of its values if it is a weight of floats that can be cast, and otherwise 0. NULL if
 * memory ran out. */
const uint8_t *off_float_sizes(const off_step *step, off_pool *pool);

int off_cast_bytes(off_cast cast);

/* `casts` has an item for each buffer. One that does not make its buffer smaller is passed over. The result borrows
 * from the profile and the pool. */
offrt_status off_apply_casts(const off_profile *profile, const off_cast *casts, off_pool *pool, off_profile *out,
                             offrt_error *err);

/* Makes the step that a plan for inference was made from: this profile's calls laid out, with the plan's casts. */
offrt_status off_inference_as_planned(const off_plan *plan, const off_profile *profile, off_pool *pool,
                                      off_profile *out, offrt_error *err);

#endif
