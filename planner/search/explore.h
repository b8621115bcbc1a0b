/* The search over what to recompute, with a search for transfers under each choice. */
#ifndef OFF_EXPLORE_H
#define OFF_EXPLORE_H

#include "planner/model/listener.h"
#include "planner/search/attempt.h"

/* Replaces *best, which comes from off_attempt_first, with the best attempt that it finds. `shares` are the linear
 * program's, or NULL if the policy has left no choice of recipes. */
offrt_status off_explore(off_attempt **best, const float *shares, off_listener listener, offrt_error *err);

#endif
