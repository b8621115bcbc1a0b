#include "plans/plan.h"

#include "plans/fields.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#define TICKS_WORTH_A_TRIM 1000

const char *const off_action_names[OFF_ACTION_KINDS] = {"store", "release", "fetch", "wait", "drop", "recompute"};
const char *const off_master_names[OFF_MASTERS] = {"none", "float32", "float64"};

const off_plan_field off_plan_byte_fields[OFF_PLAN_BYTE_FIELDS] = {
    {"limit_bytes", offsetof(off_plan, limit_bytes)},
    {"host_limit_bytes", offsetof(off_plan, host_limit_bytes)},
    {"predicted_peak_bytes", offsetof(off_plan, predicted_peak_bytes)},
    {"plain_peak_bytes", offsetof(off_plan, plain_peak_bytes)},
    {"host_bytes", offsetof(off_plan, tier_bytes[OFF_TIER_HOST])},
    {"disk_bytes", offsetof(off_plan, tier_bytes[OFF_TIER_DISK])},
    {"base_bytes", offsetof(off_plan, step.base_bytes)},
    {"slack_bytes", offsetof(off_plan, step.slack_bytes)},
    {"setup_bytes", offsetof(off_plan, step.setup_bytes)},
};

const off_plan_field off_plan_time_fields[OFF_PLAN_TIME_FIELDS] = {
    {"predicted_step_s", offsetof(off_plan, predicted_step_s)},
    {"predicted_stall_s", offsetof(off_plan, predicted_stall_s)},
    {"plain_step_s", offsetof(off_plan, plain_step_s)},
    {"lower_bound_s", offsetof(off_plan, lower_bound_s)},
};

void off_plan_free(off_plan *plan) { // NOLINT(misc-no-recursion): a fallback has none
    bool large = plan->step.tick_count >= TICKS_WORTH_A_TRIM;
    off_step_free(&plan->step);
    free(plan->tiers);
    free(plan->actions);
    free(plan->first_action);
    free(plan->policy);
    if (plan->fallback)
        off_plan_free(plan->fallback);
    free(plan->fallback);
    memset(plan, 0, sizeof *plan);
    /* Its many small blocks would stay resident, and count against the limit of the process that read it. */
    if (large)
        malloc_trim(0);
}
