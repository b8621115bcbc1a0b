/* Completes what a policy has decided into the best plan that it can find under a limit. */
#ifndef OFF_SOLVE_H
#define OFF_SOLVE_H

#include "planner/bound/bound.h"
#include "planner/model/listener.h"
#include "planner/search/attempt.h"

typedef struct off_solver {
    const off_problem *problem;
    off_listener listener;
    double plain_step_s;
    double boundless_step_s; /* with room for everything, results included */
    off_attempt *best;
    off_goal goal;       /* of the latest call */
    off_verdict verdict; /* the same, if it asked for the least limit or a lower one */
    /* The linear program's latest solution. */
    float *shares;
    off_bound bound;
    int64_t bound_limit_bytes; /* the limit at which that bounds all plans, whatever their policy; or -1 */
    off_simulator *simulator;
    off_script script;
    bool *chosen;      /* scratch, an item for each buffer */
    off_ranked *order; /* the same */
    off_pool pool;
} off_solver;

/* Free the solver whatever the result. */
offrt_status off_solver_init(off_solver *solver, const off_problem *problem, off_listener listener, offrt_error *err);
void off_solver_free(off_solver *solver);

/* OFFRT_OVER_LIMIT gives the smallest limit that would do, and what forces it. */
offrt_status off_solve(off_solver *solver, off_goal goal, offrt_error *err);

/* Fills in a plan's limit, peak, tier sizes and predicted times from the latest solution, and leaves it in `script`. */
void off_solver_predict(off_solver *solver, off_plan *figures);

/* Then fills in its lower bound. */
offrt_status off_solver_bound(off_solver *solver, off_plan *figures, offrt_error *err);

#endif
