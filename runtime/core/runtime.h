/* The runtime's state, shared by its parts:
 *
 *   runtime.c     the public functions, and the list of buffers
 *   shelf.c       keeps plans, and puts one in force
 *   plan_index.c  indexes the plan for running
 *   recording.c   follows a recording; this and the next two each fill in an off_mode
 *   training.c    follows a plan for training
 *   inference.c   follows a plan for inference
 *   schedule.c    what the last two share
 *   departures.c  says why a step has left the plan
 *   guard.c       keeps the limit when the plan alone does not
 *   evict.c       chooses the buffers that make way
 *   residency.c   moves one buffer
 *   writes.c      finds the writes that the client has not seen
 *   recipes.c     drops an activation, and has it computed again
 *   early.c       keeps a buffer's old values while its update runs early
 *   sleep.c       moves buffers when the client asks, between ticks
 *   ranks.c       serves a rank of a data-parallel job
 *   timeline.c    notes when things happen in a step
 *   stats.c       statistics and warnings */
#ifndef OFF_RUNTIME_H
#define OFF_RUNTIME_H

#include "offrt.h"

#include "base/names.h"
#include "plans/plan.h"
#include "runtime/core/homes.h"

#include <string.h>
#include <sys/queue.h>

#define OFF_NO_SLOT (-1)
#define OFF_NO_TICK (-1)
/* Inputs may be this many times larger than recorded before the estimate of their cost stops growing. */
#define OFF_MAX_SCALE 1000.0

typedef enum off_residency {
    OFF_RESIDENT, /* points at its block */
    OFF_STORING,  /* points at its block, which is being copied out */
    OFF_AWAY,     /* points at its home, and has no block */
    OFF_FETCHING, /* points at its home, which is being copied into a block */
    OFF_DROPPED   /* has neither block nor home, only its recipe */
} off_residency;

struct offrt_buffer {
    offrt_buffer_kind kind;
    int64_t size_bytes;
    void *tag;
    int32_t slot, traced_slot; /* its numbers among the plan's buffers and among the recorder's */

    off_residency residency;
    void *block;
    off_home home;
    off_origin *origin;     /* the file that a parameter seems to have come from, which may be its home; or NULL */
    bool home_current;      /* the home equals the block, unless the client reports a write */
    off_transfer *transfer; /* while storing or fetching */
    int64_t finished_as;    /* the runtime's `finished_count` after its latest transfer */
    int64_t used_until;     /* the last tick, counted since the start, in whose interval it must stay */
    TAILQ_ENTRY(offrt_buffer) link;

    bool hides_writes; /* a recording has found a write that the client did not report */
    bool lingers;      /* a recording is done with it, and leaves it on the device only because there is room */

    bool asleep;     /* the client has asked for it to be away */
    bool was_away;   /* when the latest pause began */
    bool keeps_home; /* a sleep has added room for its home to the plan's */

    bool has_recipe;
    bool lent; /* a recipe is about to read it, or a call in a pause */
    OFF_ARRAY(offrt_buffer *) sources;
    int32_t dependents;   /* how often it is among others' sources */
    offrt_buffer *waiter; /* while a chain is recomputed: the one that comes after it */
};

TAILQ_HEAD(off_buffer_list, offrt_buffer);

typedef struct off_use_start {
    int32_t slot;
    int32_t extra_ticks;
    bool writes; /* other than by the buffer's birth or its early update */
} off_use_start;

/* What the client should go to the expense of doing until its next tick. */
enum {
    OFF_WANTS_OPERATIONS = 1,  /* report operations outside modules, until its next tick of another kind */
    OFF_WANTS_TAPE = 2,        /* be ready to note its operations in a forward pass that starts now */
    OFF_WANTS_CALLS = 4,       /* note its operations, because a recipe will need them */
    OFF_WANTS_RECIPE = 8,      /* give a recipe for the activation that the next tick saves */
    OFF_WANTS_EVERY_TICK = 16, /* report the silent ticks too, because the guard may have work there */
    OFF_WANTS_RESULT = 32,     /* keep the result of a checkpoint's call, as the activation that the next tick saves */
    OFF_WANTS_PROOF = 64       /* find out whether such calls give the same bits when the script repeats them */
};

/* The place in a plan for inference. */
typedef struct off_place {
    off_names labels;         /* of the plan's ticks */
    int32_t tick, call_start; /* the latest tick that was found, and the first of its call */
    int32_t step_calls;       /* that this step has begun */
    int32_t cycle, rounds;    /* the cycle under way or -1, and the rounds that it has begun after its first */
    int32_t expected_rounds[OFF_MAX_REPEATS]; /* before each cycle's last */
    int64_t window_bytes;                     /* of uses, by which those are fetched ahead */
    int64_t surplus_bytes, measured_at;       /* unmanaged memory beyond the plan's, as of that tick of the clock */
} off_place;

/* Room that an allocation has lacked. For a while the guard keeps it free in all intervals that need about as much. */
typedef struct off_shortfall {
    int64_t size_bytes, least_unmanaged_bytes;
    int64_t until_step, patience_steps; /* the patience doubles each time, so a recurring lack soon stays covered */
} off_shortfall;

/* The plan, indexed for running, and the place in it. */
typedef struct off_schedule {
    off_names names[OFF_BUFFER_KINDS];
    OFF_ARRAY(int32_t) slots_by_name[OFF_BUFFER_KINDS];
    offrt_buffer **holders; /* by slot */
    bool *away;             /* by slot: where the plan has it; in inference, only scratch space */
    bool *restless;         /* by slot: the profile saw it written outside an update */
    int32_t *activation_at; /* by tick: the slot of the activation born there */
    off_use_start *uses;    /* by tick, through first_use */
    int32_t *first_use;
    uint8_t *wants; /* by tick: what is wanted until it comes */
    bool *silent;   /* by tick: the plan has no use for any of this kind and label, so the client may leave it out */
    bool *quiet;    /* by tick: a save or an unpack that only concerns buffers which the plan leaves alone */
    int64_t *unseen_bytes; /* by slot: the size of an activation that was saved at such a tick, and never added */
    OFF_ARRAY(int32_t) pass_starts;
    int64_t largest_growth_bytes, largest_input_bytes, largest_buffer_bytes;
    bool has_operations, has_recipes, saves_in_backward, has_homes_in_files;

    bool following;    /* the run is on the plan */
    bool wary;         /* it needs more memory than the plan expects */
    bool disturbed;    /* buffers have moved between ticks, and are put back when a pass or a step ends */
    bool behind;       /* buffers that the plan has on the device are away, and are fetched a little ahead */
    int32_t next;      /* the tick that is expected next */
    int32_t iteration; /* of the repeated ticks */
    double scale;      /* how much larger than recorded this pass is; at least 1 */
    off_shortfall shortfall;
    off_place place;
    int64_t timed_steps, timed_ns;
} off_schedule;

/* Where the script is in its step, whichever plan is in force. */
typedef struct off_progress {
    int32_t passes; /* forward and backward passes that it has completed */
    bool in_backward;
    bool left;    /* it has been counted as leaving the plan */
    bool untimed; /* its time says nothing about the plan */
    bool repeats; /* the next step tick is the previous one again, for a new plan or recorder */
} off_progress;

typedef enum off_cause {
    OFF_LARGER_INPUTS,
    OFF_LARGER_TENSORS,
    OFF_MORE_MEMORY, /* the last that is about sizes */
    OFF_EVALUATION,
    OFF_OTHER_MODULES,
    OFF_OTHER_TENSORS,
    OFF_OTHER_BACKWARD,
    OFF_OTHER_PASSES,
    OFF_OTHER_OPERATIONS,
    OFF_OTHER_UPDATE,
    OFF_TRAINING,
    OFF_RECORDED_ANEW,
    OFF_CAUSES
} off_cause;

typedef enum off_warning { OFF_WARN_LEFT = 1, OFF_WARN_OVER = 2, OFF_WARN_PAGEABLE = 4 } off_warning;

typedef struct off_stats {
    int64_t moved_bytes[OFF_BUFFER_KINDS][OFF_DIRECTIONS];
    int64_t steps, steps_left, jump_count;
    int64_t steps_by_cause[OFF_CAUSES]; /* a step counts under its first */
    int64_t departures[OFF_CAUSES];
    int64_t recomputed_bytes;
    int64_t shed_count, unplanned_fetch_count, unplanned_store_count, stayed_count, lack_count;
    int64_t step_began_ns;
    int64_t peak_bytes;                        /* of the whole run */
    int64_t limited_peak_bytes;                /* what the limit in force answers for */
    int64_t excused_peak_bytes, excused_until; /* from before the plan was replaced; a tick of the clock */
    unsigned warned;
} off_stats;

typedef struct off_run_timeline off_run_timeline;

/* A plan with all that belongs to it. While it is in force those parts are the runtime's, and zero here. */
typedef struct off_shelved {
    off_plan plan;
    off_schedule schedule;
    off_run_timeline *timeline;
    struct off_shelved *other; /* its fallback, or while that is in force the plan itself; or NULL */
} off_shelved;

#define OFF_NO_PLAN (-1)

/* From `inspect`, with OFFRT_PINNED: its memory has been freed, and the client is about to remove it. */
#define OFF_DEAD (1U << 16)

/* From `inspect`: its address must stay the same wherever it is, which only a home in the spill file allows. */
#define OFF_ADDRESSED (1U << 17)

/* What a client may offer besides its options. */
typedef struct off_witness {
    /* As `allocate`, for a fetch that can wait: NULL if the limit leaves no room now. */
    void *(*allocate_if_room)(void *user, void *tag);
    /* Makes the client act as if it had seen a write. */
    void (*will_write)(void *user, void *tag);
    /* Returns a block that is kept aside until `drop`, or NULL. */
    void *(*scratch)(void *user, void *tag, int64_t size_bytes);
    /* Whether that block begins with this part of the buffer's. */
    bool (*matches)(void *user, void *tag, int64_t offset, int64_t size_bytes);
    /* If it is set, no home is trusted before it has been compared, and this hears of each one that differs. */
    void (*learn)(void *learner, offrt_buffer *buffer);
    void *learner;
    bool thorough; /* parameters and state are stored and compared after each use, even if they stay */
} off_witness;

#define OFF_STAYS INT64_MIN

/* All that differs between recording, training and inference. */
typedef struct off_mode {
    /* Moves buffers for a tick. The clock has advanced, and the caller brings in any of `uses` that is still away. */
    offrt_status (*tick)(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                         size_t use_count, offrt_error *err);
    /* How much the guard must shed before `wanted_bytes` are allocated. */
    int64_t (*missing_bytes)(offrt *rt, int64_t wanted_bytes);
    /* How much may come to the device between ticks. */
    int64_t (*room_bytes)(offrt *rt);
    /* Of the idle buffers, the highest is shed first. OFF_STAYS for one known to be needed within `horizon` ticks. */
    int64_t (*rank)(const offrt *rt, const offrt_buffer *buffer, int32_t horizon);

    /* The rest is optional. */

    /* Completes a new schedule. False if memory ran out. */
    bool (*open)(off_schedule *schedule, const off_step *step);
    void (*note_name)(offrt *rt, const offrt_buffer *buffer);
    /* Deals with the ticks that the client has left out before this one. */
    offrt_status (*approach)(offrt *rt, offrt_tick_kind kind, const char *label, offrt_error *err);
    /* For off_schedule_pass_quietly, off_schedule_may_overlap and off_planned_interval. */
    bool (*pass_quietly)(offrt *rt, offrt_tick_kind kind, const char *label, int64_t fresh_bytes);
    bool (*may_overlap)(const offrt *rt, offrt_tick_kind kind, const char *label, int32_t open_ticks);
    int32_t (*interval)(const offrt *rt);
    /* Where a step ends only when the next begins: whether one has begun. */
    bool (*step_is_open)(const offrt *rt);
    bool counts_jumps;
} off_mode;

extern const off_mode off_recording, off_training, off_inference;

struct offrt {
    const off_mode *mode;
    offrt_options client;
    off_witness witness;
    off_device *device;
    bool has_recorder;
    off_plan plan;
    off_schedule schedule;
    OFF_ARRAY(off_shelved) shelf;
    int32_t in_force;   /* on the shelf, or OFF_NO_PLAN */
    off_shelved *other; /* of that one */
    bool falls_back;
    bool visits; /* that one is for calls between the steps of training, so it counts no steps of its own */
    bool follows_busiest_rank, keeps_timeline;
    off_progress progress;
    /* Without a plan, idle buffers stay while the memory in use is below the first figure. Where that is 0, the second
     * says how much may stay for its stores to end. */
    int64_t linger_bytes, trail_bytes;

    off_homes homes[OFF_TIERS];
    int64_t origin_bytes; /* of the homes that are the script's files */
    int64_t host_limit_bytes;
    bool host_was_short; /* of room for a home that the plan has there */

    struct off_buffer_list present; /* buffers that have a block, least recently used first */
    struct off_buffer_list absent;
    int64_t present_bytes, dropped_count;
    int64_t finished_count; /* of transfers */
    offrt_buffer *fresh;    /* the activation added since the last tick */
    int64_t input_bytes;    /* for the next tick */
    int64_t clock;          /* ticks since the start */
    off_stats stats;
    off_run_timeline *timeline; /* NULL unless it was asked for */
};

/* runtime.c */

/* A runtime for recording. options->plan_path is not used. */
offrt_status off_runtime_open_frugal(const offrt_options *options, off_device_kind device, offrt **out,
                                     offrt_error *err);

/* Ends every store, which would keep its buffer's memory past a death that no plan foresees any more. */
offrt_status off_settle_stores(offrt *rt, offrt_error *err);
/* Ends every transfer, leaving each buffer where it points. */
offrt_status off_runtime_drain(offrt *rt, offrt_error *err);

/* shelf.c */

/* Reads and checks a plan, and reserves its tiers. Gives its number on the shelf. */
offrt_status off_shelf_add(offrt *rt, const char *path, int32_t *number, offrt_error *err);
/* As offrt_set_plan, at any point where no activation is waiting for a backward pass. OFF_NO_PLAN serves every tick on
 * demand, as a recorder needs it. */
offrt_status off_shelf_use(offrt *rt, int32_t number, bool visits, offrt_error *err);
/* Puts the fallback of the plan in force in its place, or the plan back. */
offrt_status off_shelf_fall_back(offrt *rt, bool wanted, offrt_error *err);
/* Not the one in force. Its number may be given out again. */
offrt_status off_shelf_remove(offrt *rt, int32_t number, offrt_error *err);
/* After the device has closed. */
void off_shelf_free(offrt *rt);

/* departures.c */

/* Counts the step as off the plan, and warns the first time. `label` is that of a tick, or NULL. */
void off_note_departure(offrt *rt, off_cause cause, const char *label);
/* Of a tick that came in place of the one that a plan for training expected. */
off_cause off_cause_of(const offrt *rt, offrt_tick_kind kind, const char *label, const off_tick *expected);
/* A few words, for a count of steps. */
const char *off_cause_name(off_cause cause);

/* recording.c */

/* Comes when a buffer that lingers is needed again. */
offrt_status off_end_lingering(offrt *rt, offrt_buffer *buffer, offrt_error *err);

/* plan_index.c */

offrt_status off_schedule_open(off_schedule *schedule, const off_plan *plan, offrt_error *err);
/* Forgets the place in the plan. */
void off_schedule_rewind(off_schedule *schedule, const off_step *step);
void off_schedule_close(off_schedule *schedule);
/* Given each tick in turn, says whether it starts a further pass of the step, as gradient accumulation has. */
bool off_starts_pass(offrt_tick_kind kind, bool *in_backward);

/* schedule.c */

/* Gives `slot`, which may be OFF_NO_SLOT, to the buffer and takes it from its earlier holder. */
void off_schedule_bind(offrt *rt, offrt_buffer *buffer, int32_t slot);
static inline bool off_tick_is(const off_tick *tick, offrt_tick_kind kind, const char *label) {
    return tick->kind == kind && strcmp(tick->label, label) == 0;
}
/* How many times as much memory as recorded the call that starts now may need, going by its inputs. At least 1. */
double off_input_scale(const offrt *rt, int64_t recorded_bytes);
/* The tier that the plan has reserved for the buffer, or OFF_NO_TIER. */
static inline int off_planned_tier(const offrt *rt, const offrt_buffer *buffer) {
    return buffer->slot != OFF_NO_SLOT ? rt->plan.tiers[buffer->slot] : OFF_NO_TIER;
}
/* Works out `away` for the time after the tick's actions. */
void off_compute_away(offrt *rt, int32_t tick);
/* Does that, and moves away what the plan has away then. */
offrt_status off_send_strays_away(offrt *rt, int32_t tick, offrt_error *err);
/* Follows that. At the host limit, the room for a home may be taken until its holder has come back. */
bool off_strays_lack_homes(const offrt *rt);
unsigned off_schedule_wants(const offrt *rt);

/* training.c */

/* Whether the run is on a plan for training which has this tick next. */
bool off_schedule_expects(const offrt *rt, offrt_tick_kind kind, const char *label);
/* Stands in for a quiet tick while the run needs no guard, and otherwise returns false. The client then need not add
 * the activation of `fresh_bytes` that it saves there, until the guard is on. */
static inline bool off_schedule_pass_quietly(offrt *rt, offrt_tick_kind kind, const char *label, int64_t fresh_bytes) {
    return rt->mode->pass_quietly && rt->mode->pass_quietly(rt, kind, label, fresh_bytes);
}
/* The client has just added those activations. */
offrt_status off_schedule_guard_unseen(offrt *rt, offrt_error *err);
/* Whether this tick may come before the work of the latest `open_ticks`, whose buffers the latest has all used: the
 * plan leaves those alone at it, and has room for all the intervals' temporaries at once. */
static inline bool off_schedule_may_overlap(const offrt *rt, offrt_tick_kind kind, const char *label,
                                            int32_t open_ticks) {
    return rt->mode->may_overlap && rt->mode->may_overlap(rt, kind, label, open_ticks);
}
/* The interval that the run is in while its clock counts the plan's ticks, and otherwise OFF_NO_TICK. */
static inline int32_t off_planned_interval(const offrt *rt) {
    return rt->mode->interval ? rt->mode->interval(rt) : OFF_NO_TICK;
}

/* evict.c */

static inline bool off_is_idle(const offrt *rt, const offrt_buffer *buffer) {
    return !buffer->lent && buffer->used_until < rt->clock;
}
/* Moves idle buffers away in the order of their ranks, until `missing_bytes` have gone or none is left. */
offrt_status off_evict(offrt *rt, int64_t missing_bytes, int32_t horizon, offrt_error *err);
/* Where the next uses are not known: state, then activations, gradients and parameters. */
int64_t off_rank_by_kind(const offrt *rt, const offrt_buffer *buffer, int32_t horizon);

/* guard.c */

/* What counts against the limit now. Also updates the measured peak. */
int64_t off_guard_used_bytes(offrt *rt);
/* By how much the limit would be exceeded if `wanted_bytes` were allocated. */
int64_t off_guard_excess_bytes(offrt *rt, int64_t wanted_bytes);
int64_t off_guard_room_bytes(offrt *rt);
/* Moves buffers that are not in use away until `wanted_bytes` fit or none is left. Without a plan, moves them all. */
offrt_status off_guard_shed(offrt *rt, int64_t wanted_bytes, offrt_error *err);
/* The same, sparing `kept` too. A tick would protect them until the clock moves, and this only for the call. */
offrt_status off_guard_shed_for(offrt *rt, offrt_buffer *const *kept, size_t kept_count, int64_t wanted_bytes,
                                offrt_error *err);
void off_lend(offrt_buffer *const *buffers, size_t count, bool lent);
/* How much a planned interval must have free, besides its growth, to make up for a lack. Mostly 0. */
int64_t off_guard_shortfall_bytes(const offrt *rt, int32_t tick);
/* Whether the guard has work at a planned tick. */
static inline bool off_guard_is_on(const offrt *rt, int32_t tick) {
    return rt->schedule.wary || (rt->schedule.behind && rt->mode == &off_training) ||
           (rt->schedule.shortfall.size_bytes && off_guard_shortfall_bytes(rt, tick));
}
/* An allocation has found no room. */
void off_guard_note_lack(offrt *rt, int64_t lack_bytes);
/* An allocation between two ticks lacks this much, and the operation that makes it may hold the address of anything
 * that the script can reach. So this gives up only fetches, and activations that nothing but autograd holds. */
offrt_status off_guard_relieve(offrt *rt, int64_t lack_bytes, offrt_error *err);
/* What could leave at the next tick, unless the client has pinned it. */
int64_t off_guard_idle_bytes(const offrt *rt);
/* The plan is about to be replaced, and the next one does not answer for the peak so far. */
void off_guard_excuse_peak(offrt *rt);
/* Warns, or fails if strict, once the measured peak is over the limit. */
offrt_status off_guard_check_peak(offrt *rt, offrt_error *err);

/* residency.c. Each does whatever is needed from the state that the buffer is in, which may be nothing. A buffer that
 * the client has pinned, or for which no tier has room, stays where it is. */

offrt_status off_store(offrt *rt, offrt_buffer *buffer, offrt_error *err);
offrt_status off_release(offrt *rt, offrt_buffer *buffer, offrt_error *err);
offrt_status off_fetch(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* The same, unless the device has no room now. */
offrt_status off_prefetch(offrt *rt, offrt_buffer *buffer, offrt_error *err);
offrt_status off_need(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* Ends a transfer without repointing the buffer: a store stays resident, and a fetch stays away. */
offrt_status off_settle(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* A pinned one, for the caller to give back. It is empty if there is no room. */
offrt_status off_find_second_home(offrt *rt, const offrt_buffer *buffer, off_home *out, offrt_error *err);
void off_drop_home(offrt *rt, offrt_buffer *buffer);
/* Not while it points there. */
void off_drop_origin(offrt *rt, offrt_buffer *buffer);
void off_set_block(offrt *rt, offrt_buffer *buffer, void *block);
/* The total size of those that have no block. */
int64_t off_absent_bytes(offrt_buffer *const *buffers, size_t count);

/* writes.c */

/* The profile saw a write in the use that starts now. */
offrt_status off_expect_write(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* For a buffer that is on the device off the plan, where nothing says when the profile's writes come. */
void off_doubt_home(offrt *rt, offrt_buffer *buffer);
/* Finds out whether the home of a resident buffer really is current. */
offrt_status off_compare_with_home(offrt *rt, offrt_buffer *buffer, offrt_error *err);

/* recipes.c */

/* Frees the block without a copy if the client agrees, and otherwise releases the buffer. */
offrt_status off_drop(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* Brings a dropped buffer back, after any of its sources that are dropped too. */
offrt_status off_recompute(offrt *rt, offrt_buffer *buffer, offrt_error *err);
/* Does that for every dropped buffer that the plan takes to be dead at `tick`, or with OFF_NO_TICK for all. */
offrt_status off_recompute_strays(offrt *rt, int32_t tick, offrt_error *err);
/* Takes a buffer that is being removed out of every recipe. */
void off_recipe_remove(offrt *rt, offrt_buffer *buffer);

/* stats.c */

void off_stats_end_step(offrt *rt);
/* With a step of inference that has begun, since that ends only when the next begins. */
int64_t off_stats_steps(const offrt *rt);
void off_warn(offrt *rt, off_warning warning, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
