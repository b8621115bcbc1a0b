/* From a profile to a plan: what the commands call. docs/planner.md explains the search.
 * Only for a process with one thread: the time cap on policies borrows its SIGPROF timer. */
#ifndef OFF_PLANNER_H
#define OFF_PLANNER_H

#include "plans/plan.h"
#include "profiler/store/profile.h"

#include <stdio.h>

/* What the user asked for, as typed. All zero means every default. */
typedef struct off_planner_options {
    /* Bytes, a size, a share of the unconstrained peak ("50%") or "min". NULL: the device's free memory less some
     * headroom. */
    const char *limit;
    /* The most pinned host memory, as a size. NULL: 80% of what was available. The disk is bounded by its free space.
     */
    const char *host_limit;
    /* A built-in policy's name, or the path of a file, which ends in ".lua" or holds a slash. NULL: "auto". */
    const char *policy;
    const char *const *settings; /* "KEY=VALUE" */
    size_t setting_count;
    /* Lets the planner update parameters on the host, which is close to the device's result but not bit-identical. */
    bool host_update;
    /* With host_update, the dtype of the host's master weights for an optimizer that has no kernel. NULL: the model's.
     */
    const char *master_dtype;
    /* Under the limit "min", adds a note on what keeps it high and what would lower it. */
    bool explain_min;
    /* Gets each note, and whatever the policy prints, without a final newline. May be NULL. */
    void (*message)(void *context, const char *line);
    void *context;
} off_planner_options;

/* Tries the options without a profile, so that a mistake shows before a recording. Same errors as below. */
offrt_status off_planner_check_options(const off_planner_options *options, bool *wrong_call, offrt_error *err);

/* Plans a valid profile. The plan has passed off_plan_check; free it with off_plan_free. On failure there is nothing to
 * free, and *wrong_call (the pointer may be NULL) says whether the options were at fault: a limit that does not parse,
 * an unknown policy, an unknown key or a bad value. A limit that cannot be kept is OFFRT_OVER_LIMIT, and is no wrong
 * call; a limit that its message suggests can be kept. */
offrt_status off_planner_generate(const off_profile *profile, const off_planner_options *options, off_plan *out,
                                  bool *wrong_call, offrt_error *err);

/* off_plan_check, and that the plan covers this profile's step, which it may have folded. Otherwise OFFRT_MISMATCH,
 * naming the first difference. */
offrt_status off_planner_check(const off_plan *plan, const off_profile *profile, offrt_error *err);

/* Prints the plan's figures as one JSON object and a newline. */
offrt_status off_planner_print_json(const off_plan *plan, FILE *out, offrt_error *err);

/* Prints a few lines: peak, step time, and bytes moved and recomputed, against the plain run. */
void off_planner_print_brief(const off_plan *plan, FILE *out);

/* Explains a well-formed plan in a screenful. One that fails off_plan_check gets its figures, and then that error. */
offrt_status off_planner_show(const off_plan *plan, FILE *out, offrt_error *err);

#endif
