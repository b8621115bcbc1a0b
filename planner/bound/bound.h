/* The problem with buffers that may move, or be recomputed, in fractions: a linear program. Its least step time bounds
 * that of every plan, and its solution tells the search where to look. docs/planner.md has the argument. */
#ifndef OFF_BOUND_H
#define OFF_BOUND_H

#include "planner/model/problem.h"

#define OFF_PROBES 96

typedef struct off_bound {
    double step_s;  /* counts only the device's compute and the links, so the plain step may be higher */
    bool converged; /* otherwise it holds too, but may be well below the program's optimum */
} off_bound;

/* Looks at memory in about `probes` intervals. With `obeyed` it keeps to what the policy has said; otherwise the bound
 * holds whatever the policy. `shares` gets, for each buffer, how much of it is recomputed. */
offrt_status off_lower_bound(const off_problem *problem, int64_t limit_bytes, int32_t probes, const off_goal *obeyed,
                             off_bound *out, float *shares, offrt_error *err);

#endif
