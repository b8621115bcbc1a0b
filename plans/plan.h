/* A plan in memory, its JSON file and its checker. docs/plan-format.md gives the format. */
#ifndef OFF_PLAN_H
#define OFF_PLAN_H

#include "base/step.h"

#include <stddef.h>

#define OFF_PLAN_VERSION 2

/* A tick's actions run in order, before its interval starts and after any buffer born at that tick has appeared. */
typedef enum off_action_kind {
    OFF_STORE,   /* start copying to the home; the buffer stays on the device, and may be read but not written */
    OFF_RELEASE, /* wait for any store, and free the device block; the home must be up to date */
    OFF_FETCH,   /* allocate a device block and start copying from the home */
    /* Wait for the fetch: the buffer is usable from here on. At its early tick, also for its store. */
    OFF_WAIT,
    /* Free the block of an activation that has a recipe, with no copy made. Only in the gap that the recipe serves. */
    OFF_DROP,
    /* Allocate a block for a dropped activation and run its recipe, on the compute stream. Its sources must be usable
     * now, and may be released by the next action. Meanwhile the footprint is base + slack + the tick's unmanaged bytes
     * less its growth (at least 0) + the buffers on the device, this one included, + the recipe's scratch. Afterwards
     * it is as if just written: it has no copy at home, and may be stored at once. */
    OFF_RECOMPUTE,
    OFF_ACTION_KINDS
} off_action_kind;

extern const char *const off_action_names[OFF_ACTION_KINDS];

typedef struct off_action {
    off_action_kind kind;
    int32_t buffer;
} off_action;

#define OFF_NO_TIER (-1)

/* The dtype of the host's weights under an optimizer that has no kernel, where that is wider than their own. */
typedef enum off_master { OFF_NO_MASTER, OFF_MASTER_FLOAT32, OFF_MASTER_FLOAT64, OFF_MASTERS } off_master;

extern const char *const off_master_names[OFF_MASTERS];

typedef struct off_plan {
    off_step step;
    int8_t *tiers; /* for each buffer, the off_tier of its home, or OFF_NO_TIER if it is never copied */
    /* Tick t's actions are actions[first_action[t]] up to actions[first_action[t + 1]]. They form a cycle: transfers
     * may be in flight, and buffers away, as one step turns into the next. */
    off_action *actions;
    int32_t *first_action;
    /* Gradient accumulation: the ticks from repeat_first up to repeat_end run repeat_count times in a row. Every buffer
     * is in the same place before both ticks, and none born within them lives past them. No repeat: all three are 0. */
    int32_t repeat_first, repeat_end, repeat_count;

    int64_t limit_bytes;
    int64_t host_limit_bytes;
    /* The size of each tier: the homes of all its parameters, gradients and state, plus the most that activations'
     * homes take at once, each from its store until it dies. With `shares_homes`, gradients count with the activations,
     * each for its life. */
    int64_t tier_bytes[OFF_TIERS];
    bool shares_homes;
    /* What updates on the host keep there, outside the tier: state and master weights. It counts against the limit. */
    int64_t host_state_bytes;
    off_master master;

    int64_t predicted_peak_bytes;
    int64_t plain_peak_bytes;
    double predicted_step_s;
    double predicted_stall_s;
    double plain_step_s;
    double lower_bound_s;
    double compute_s; /* for which the device is busy; 0 if the plan does not say */
    double burden_s;  /* Not in the file: what the search has added to the step for the work of the host. */
    char *policy;     /* its name and settings, for people */
    /* With early updates: the plan for the same ticks and limits without any, for while the script defeats them. */
    struct off_plan *fallback;
} off_plan;

/* The higher of its own and its fallback's. */
static inline int64_t off_plan_peak_bytes(const off_plan *plan) {
    int64_t other_bytes = plan->fallback ? plan->fallback->predicted_peak_bytes : 0;
    return other_bytes > plan->predicted_peak_bytes ? other_bytes : plan->predicted_peak_bytes;
}

/* The size of the weights whose homes are the files that they came from. */
static inline int64_t off_plan_file_bytes(const off_plan *plan) {
    int64_t bytes = 0;
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        bytes +=
            plan->step.buffers[b].in_file && plan->tiers[b] == OFF_TIER_DISK ? plan->step.buffers[b].size_bytes : 0;
    return bytes;
}

/* Its repeat, or its step's cycles. What is said of the repeat above holds for each. */
static inline off_repeats off_plan_repeats(const off_plan *plan) {
    return off_step_repeats(&plan->step, (off_repeat){plan->repeat_first, plan->repeat_end, plan->repeat_count});
}

/* Reads a plan and checks that it is well formed: a valid step, indices in range. On failure nothing is left to free.
 */
offrt_status off_plan_read(const char *path, off_plan *out, offrt_error *err);

/* Replaces `path` all at once. Equal plans give equal bytes. */
offrt_status off_plan_write(const off_plan *plan, const char *path, offrt_error *err);

/* Verifies a well-formed plan by replaying it: residency at every use, every limit, and the order of transfers. */
offrt_status off_plan_check(const off_plan *plan, offrt_error *err);

/* Frees what the plan points to, all of which comes from malloc. Accepts a partly filled plan. */
void off_plan_free(off_plan *plan);

#endif
