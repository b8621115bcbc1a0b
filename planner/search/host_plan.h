/* Chooses which parameters the host updates. docs/host-update.md explains how. */
#ifndef OFF_HOST_PLAN_H
#define OFF_HOST_PLAN_H

#include "planner/planner.h"

/* Plans one profile, with this much room in the host tier. On failure there is nothing to free. */
typedef offrt_status off_plan_once(void *context, const off_profile *profile, int64_t host_limit_bytes, off_plan *out,
                                   offrt_error *err);

/* Checks host_update and master_dtype. Any failure is a wrong call. */
offrt_status off_host_check_options(const off_planner_options *options, offrt_error *err);

/* Calls `once` on the profile itself and then, if the options allow it, on a few with part of the update on the host.
 * Gives the best of the plans. The options must have passed their check. */
offrt_status off_host_plan(const off_profile *profile, const off_planner_options *options, int64_t host_limit_bytes,
                           off_plan_once *once, void *context, off_plan *out, offrt_error *err);

#endif
