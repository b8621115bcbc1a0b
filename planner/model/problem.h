/* The question that the planner answers: for each gap between two uses of a buffer, does it stay, go, or get
 * recomputed? */
#ifndef OFF_PROBLEM_H
#define OFF_PROBLEM_H

#include "base/numbers.h"
#include "planner/model/curve.h"
#include "plans/plan.h"
#include "profiler/store/profile.h"

/* Smaller buffers cost more in calls than they save in memory. */
#define OFF_MIN_BUFFER_BYTES (64 * OFF_KIB)

/* What the policy has said about a gap. */
typedef enum off_rule { OFF_OPEN, OFF_STAY, OFF_GO, OFF_REDO } off_rule;

#define OFF_ANY_DISTANCE (-1)

/* A gap that goes has at most a store, a release, a fetch and a wait. */
#define OFF_MOVE_ACTIONS (OFF_WAIT + 1)

/* The buffer is idle for `length` intervals from tick `first`. Offsets count ticks from `first`. */
typedef struct off_gap {
    int32_t buffer;
    int32_t first, length;
    int32_t after_use;
    bool forced;  /* it goes whatever the policy says: the host updates the buffer in it, or a cast stands in for it */
    bool settles; /* It has no length, and lies at an early tick. It only sees to it that the home is up to date. */
    bool fetched; /* a use follows; otherwise the buffer dies, or is never used */
    bool unused;  /* the step never touches the buffer, which goes without any action */
    /* Gaps between the same two writes share one store, and are adjacent. -1: the home never goes stale. */
    int32_t version;
    int32_t store_from, store_until; /* the offsets at which that store may start; store_from <= 0 */
    int32_t release_until;           /* the last offset for the release */
    int32_t fetch_from;              /* the first offset for the fetch */
    /* The gaps that cross the two ends of a repeat are twins, with the same actions at the same offsets. Or -1. */
    int32_t twin;
    int32_t times; /* how often it occurs in a step */

    off_rule rule;
    bool copies_only; /* the policy forbids recomputing */
    int32_t ahead;    /* the policy's distance in ticks from the fetch to the use, or OFF_ANY_DISTANCE */
} off_gap;

typedef struct off_problem {
    const off_profile *profile;          /* The script's repeats of calls take no time here, since they are recipes. */
    const off_interval *plain_intervals; /* Here they do. */
    off_repeat accumulation;
    off_repeats repeats; /* that, or the step's cycles */
    int32_t tick_count;
    double script_host_s; /* for which the host is busy in a plain step */
    bool has_results;
    bool recomputes; /* some of its intervals are recipes */
    off_gap *gaps;   /* by buffer */
    int32_t gap_count, version_count;
    int32_t *first_gap;                    /* buffer b's gaps run from first_gap[b] up to first_gap[b + 1] */
    int32_t *recipe_gaps;                  /* for each buffer, the gap that its recipe serves, or -1 */
    uint8_t *grains;                       /* for each buffer, the off_grain bits of its recipe */
    int32_t most_actions;                  /* in any plan that the planner makes */
    int32_t *first_update, *updates;       /* the buffers that the host updates at each tick, laid out as gaps are */
    int32_t *early_counts;                 /* of the buffers that are updated early at each tick */
    int64_t *full_bytes;                   /* each interval's footprint with nothing moved or dropped */
    int64_t *plain_bytes;                  /* and in a plain run, which keeps no results */
    bool keeps_activations, drops_results; /* The policy has forbidden the search to recompute, or to reuse. */
    int64_t plain_peak_bytes, setup_peak_bytes;
    int64_t capacity_bytes[OFF_TIERS];
    int8_t *tier_rules; /* for each buffer, the tier that the policy demands, or OFF_NO_TIER */
    /* For inference, and for each buffer: as off_float_sizes, and the cast that the policy asks for if it is offloaded.
     */
    const uint8_t *float_sizes;
    off_cast *casts;
    off_pool pool;
} off_problem;

#define OFF_LEAST_LIMIT (-1)

typedef struct off_goal {
    int64_t limit_bytes; /* or OFF_LEAST_LIMIT */
    bool limit_given;    /* by the user, who then wants the speed that it allows */
    bool open_may_go;    /* otherwise only what the policy demands goes */
    double early_share;  /* of the update, that is to run early; negative if the search chooses */
    bool may_recompute;  /* The search chooses among the recipes that the policy has left open. */
    /* For a refusal to suggest --host-update: the profile as recorded, or NULL if the user has given that already. */
    const off_profile *host_could_update;
} off_goal;

/* The profile must outlive the problem. Free the problem whatever the result. */
offrt_status off_problem_init(off_problem *problem, const off_profile *profile, off_repeat accumulation,
                              int64_t host_limit_bytes, offrt_error *err);
void off_problem_free(off_problem *problem);

/* For how long its intervals keep the device busy in a step. */
double off_compute_s(const off_problem *problem);

/* Whether the device has this tier, and its link has been measured. */
bool off_has_tier(const off_profile *profile, off_tier tier);

static inline int64_t off_gap_bytes(const off_problem *problem, const off_gap *gap) {
    return problem->profile->step.buffers[gap->buffer].size_bytes;
}

static inline int32_t off_rounds_at(const off_problem *problem, int32_t tick) {
    return off_rounds_in(&problem->repeats, tick);
}

/* Whether it is a result within one of the script's checkpoints. */
static inline bool off_is_result(const off_problem *problem, int32_t buffer) {
    return problem->profile->step.buffers[buffer].recipe.by_script;
}

static inline bool off_recipe_is_open(const off_problem *problem, int32_t buffer) {
    int32_t g = problem->recipe_gaps[buffer];
    return g >= 0 && problem->gaps[g].rule == OFF_OPEN && !problem->gaps[g].copies_only;
}

/* Whether the search chooses if a buffer is recomputed. */
static inline bool off_may_recompute(const off_problem *problem, int32_t buffer) {
    return off_recipe_is_open(problem, buffer) &&
           !(off_is_result(problem, buffer) ? problem->drops_results : problem->keeps_activations);
}

static inline bool off_must_recompute(const off_problem *problem, int32_t buffer) {
    int32_t g = problem->recipe_gaps[buffer];
    return (g >= 0 && problem->gaps[g].rule == OFF_REDO) ||
           (problem->drops_results && off_is_result(problem, buffer) && off_recipe_is_open(problem, buffer));
}

static inline int32_t off_latest_fetch(const off_gap *gap) {
    return gap->fetched && gap->ahead > 0 ? (int32_t)off_max(gap->length - gap->ahead, gap->fetch_from) : gap->length;
}

static inline int32_t off_earliest_fetch(const off_gap *gap) {
    return gap->fetched && gap->ahead == OFF_ANY_DISTANCE ? gap->fetch_from : off_latest_fetch(gap);
}

/* A store that must precede the repeat runs once, however often its gap occurs. */
static inline int32_t off_store_times(const off_gap *gap) {
    return gap->store_until < gap->length ? 1 : gap->times;
}

/* One copy with the link to itself. */
static inline double off_copy_s(const off_link *link, off_direction direction, int64_t bytes) {
    return link->latency_s[direction] + (double)bytes / link->bytes_per_s[direction];
}

#endif
