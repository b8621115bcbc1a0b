/* Runs a policy written in Lua. docs/policies.md gives what it can see and call. */
#ifndef OFF_POLICY_H
#define OFF_POLICY_H

#include "planner/search/solve.h"

typedef struct off_policy off_policy;

/* Loads a built-in policy or a file, and applies the settings. Close it whatever the result; the name must outlive it.
 */
offrt_status off_policy_open(const char *name, const char *const *settings, size_t setting_count, off_listener listener,
                             off_policy **out, bool *wrong_call, offrt_error *err);

/* Its name and settings. */
const char *off_policy_label(const off_policy *policy);

/* What its latest search has asked for, as in off_goal. */
double off_policy_early_share(const off_policy *policy);

bool off_policy_is_built_in(const off_policy *policy);

/* Leaves the plan that the policy arrives at in the solver. */
offrt_status off_policy_run(off_policy *policy, off_problem *problem, off_solver *solver, off_goal goal,
                            offrt_error *err);

/* Accepts NULL. */
void off_policy_close(off_policy *policy);

#endif
