/* The smallest feasible limit, and what it consists of. */
#ifndef OFF_LEAST_H
#define OFF_LEAST_H

#include "planner/search/search.h"

typedef enum off_need {
    OFF_NEED_BASE,
    OFF_NEED_SLACK,
    OFF_NEED_SETUP,       /* what the script holds before its first step */
    OFF_NEED_TEMPORARIES, /* unmanaged memory that comes and goes */
    OFF_NEED_FIXED,       /* unmanaged memory that is there all step, and buffers too small to move */
    OFF_NEED_BUCKETS,     /* DDP's */
    OFF_NEED_ACTIVATIONS, /* in use */
    OFF_NEED_WEIGHTS,     /* parameters, gradients and state in use */
    OFF_NEED_KEPT,        /* by the policy */
    OFF_NEED_NO_ROOM,     /* in any tier */
    OFF_NEEDS
} off_need;

typedef struct off_share {
    int64_t bytes;
    const off_buffer *largest; /* NULL if it has no buffer */
} off_share;

/* A point of the run, and the memory that it takes with all gone that can go. */
typedef struct off_moment {
    int64_t bytes;
    int32_t tick;       /* of the original problem; -1 for the set-up */
    int32_t recomputed; /* the activation whose recipe runs there, or -1 */
} off_moment;

/* Borrows from the variant. */
typedef struct off_least {
    const off_problem *problem; /* the original */
    off_moment worst;
    off_moment next; /* the fullest in another stage: set-up, forward and backward, the update, or the rest */
    off_share needs[OFF_NEEDS]; /* they add up to the worst moment's bytes */
    unsigned roomless_tiers;    /* as off_tiers_for, of all that has no room */
} off_least;

/* From the search's leanest moves. */
off_least off_find_least(const off_variant *variant, off_search *search, bool open_may_go);

#endif
