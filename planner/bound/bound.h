/* The problem with buffers that may move, or be recomputed, in fractions: a linear program. Its least step time bounds
 * that of every plan, and its solution tells the search where to look. docs/planner.md has the argument. */
#ifndef OFF_BOUND_H
#define OFF_BOUND_H

#include "planner/model/problem.h"

/* With `obeyed` it keeps to what the policy has said; otherwise the bound holds whatever the policy. `shares` gets, for
 * each buffer, how much of it is recomputed. Counts only the device's compute and the links, so the plain step is a
 * bound too, and may be higher. */
offrt_status off_lower_bound(const off_problem *problem, int64_t limit_bytes, const off_goal *obeyed, double *bound_s,
                             float *shares, offrt_error *err);

#endif
