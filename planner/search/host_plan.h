/* Chooses which parameters the host updates. docs/host-update.md explains how. */
#ifndef OFF_HOST_PLAN_H
#define OFF_HOST_PLAN_H

#include "planner/model/listener.h"
#include "plans/plan.h"
#include "profiler/store/profile.h"

/* Plans one profile, with this much room in the host tier. After a failure there is nothing to free, and after
 * OFFRT_OVER_LIMIT the plan has only the figures of the plain run. */
typedef offrt_status (*off_plan_once)(void *context, const off_profile *profile, int64_t host_limit_bytes,
                                      off_plan *out, offrt_error *err);

typedef struct off_host_request {
    off_plan_once once;
    void *context;
    int64_t host_limit_bytes;
    off_master master;
    bool wants_least; /* a lower limit, rather than a faster step */
    off_listener listener;
    const double *early_share; /* as off_early_plan takes it; `once` sets it */
} off_host_request;

/* Calls `once` on the profile itself, and then on a few with part of the update on the host. Gives the best plan. */
offrt_status off_host_plan(const off_profile *profile, off_host_request request, off_plan *out, offrt_error *err);

#endif
