/* Says what keeps the smallest limit high and what would lower it, in the terms of the user's script. */
#ifndef OFF_REFUSE_H
#define OFF_REFUSE_H

#include "planner/search/least.h"

typedef struct off_verdict {
    int64_t least_bytes;
    bool by_policy; /* which leaves nothing to the search */
    bool unsteady;  /* the policy decides otherwise at a limit of `least_bytes`, and fails there too */
    char why[800];  /* lines, each after a newline; empty if there is no verdict */
} off_verdict;

off_verdict off_explain(const off_least *least, off_goal goal);

/* Fails with OFFRT_OVER_LIMIT, for a goal whose limit is below the verdict's. */
offrt_status off_refuse(const off_verdict *verdict, off_goal goal, offrt_error *err);

#endif
