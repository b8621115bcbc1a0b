/* Chooses the slices of the update that run early. */
#ifndef OFF_EARLY_PLAN_H
#define OFF_EARLY_PLAN_H

#include "planner/search/host_plan.h"

/* Gets the plan without early updates. If one with them is faster, or `share` demands it, that takes its place, with it
 * as the fallback. `once` plans for the same limit. */
offrt_status off_early_plan(const off_profile *profile, off_plan_once once, void *context, double share, off_plan *plan,
                            offrt_error *err);

#endif
