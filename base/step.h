/* One step as ticks and buffers: what a profile measures and a plan schedules.
 *
 * Interval i runs from tick i to the next tick. The step is a cycle: the interval of the last tick, which is always
 * the one OFFRT_TICK_STEP, ends at tick 0 of the next step. */
#ifndef OFF_STEP_H
#define OFF_STEP_H

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OFF_BUFFER_KINDS 4
#define OFF_TICK_KINDS 10

/* Readers refuse files beyond these. */
#define OFF_MAX_TICKS 5000000
#define OFF_MAX_BUFFERS 2000000
#define OFF_MAX_CALLS 200000
#define OFF_MAX_REPEATS 16
#define OFF_MAX_SECONDS 1e7 /* keeps every sum and quotient in a simulation finite */

typedef enum off_device_kind { OFF_DEVICE_CPU, OFF_DEVICE_CUDA, OFF_DEVICE_KINDS } off_device_kind;

/* Where a buffer goes. The CPU device has only the disk. */
typedef enum off_tier { OFF_TIER_HOST, OFF_TIER_DISK, OFF_TIERS } off_tier;

typedef enum off_direction { OFF_OUT, OFF_IN, OFF_DIRECTIONS } off_direction;

/* A home takes its buffer's size rounded up to this, in either tier. */
#define OFF_HOME_ALIGN 4096

typedef struct off_tick {
    offrt_tick_kind kind;
    char *label;
    /* The most that the allocator holds in this interval besides the buffers alive at its start: temporaries, small
     * tensors, and buffers born at a later tick. */
    int64_t unmanaged_bytes;
    int64_t growth_bytes; /* how far the allocator's use rises within the interval above its level at the tick */
    int64_t input_bytes;  /* the size of an outermost module call's arguments; otherwise 0 */
} off_tick;

/* Whether a rank may do without a tick of this kind that others have, as when only the first one logs or evaluates. */
static inline bool off_tick_is_optional(offrt_tick_kind kind) {
    return kind == OFFRT_TICK_OPERATION || kind == OFFRT_TICK_ENTER || kind == OFFRT_TICK_EXIT;
}

/* The buffer must be on the device throughout the intervals first..last. Never wraps: first <= last. */
typedef struct off_use {
    int32_t first, last;
    bool writes; /* it may change in these intervals, so any copy made before they end is stale */
} off_use;

/* How an activation can be computed again from other buffers, instead of being kept or moved. It serves the one gap
 * that ends where backward first asks for the activation. All zero if there is none. */
typedef struct off_recipe {
    int32_t lead_ticks; /* its first operation runs in the interval born - lead_ticks; 1 or more */
    int32_t due_ticks;  /* that gap ends at the tick born + due_ticks, where a use starts. Neither wraps. */
    /* What it reads: distinct parameters, and activations born earlier. Each is alive from `born` to the due tick, and
     * keeps its values that long, whatever its uses say. They may have recipes themselves. May be empty. */
    int32_t *sources;
    int32_t source_count;
    int64_t scratch_bytes;    /* the most that it allocates at once, besides the activation */
    double compute_s, host_s; /* as for an interval */
    /* It is a result within one of the script's checkpoints. The script computes it again by itself, at the due tick,
     * unless a plan has kept it. So the plain run drops it. It has no sources, is the source of none, and dies there.
     * That interval holds nothing but the call, and in a profile has its time too. */
    bool by_script;
} off_recipe;

/* The dtypes in which a weight can travel. */
typedef enum off_cast {
    OFF_NO_CAST,
    OFF_CAST_BFLOAT16,
    OFF_CAST_FLOAT16,
    OFF_CAST_FLOAT8_E4M3FN,
    OFF_CAST_FLOAT8_E5M2,
    OFF_CASTS
} off_cast;

typedef struct off_buffer {
    offrt_buffer_kind kind;
    char *name; /* unique within its kind */
    int64_t size_bytes;
    /* A buffer that outlives steps has born == -1 and span == the tick count. Any other appears on the device, with no
     * copy anywhere, at tick `born`, and is alive for `span` intervals, which may wrap into the next step. Its first
     * use is a write that starts at `born`. An activation is born at a save tick, and no two at the same one. */
    int32_t born, span;
    off_use *uses; /* sorted, disjoint and within its life; none if the step never touches it */
    int32_t use_count;
    off_recipe recipe;
    /* A parameter that the step never writes, and that has come from a mapped file. On the disk that is its home. */
    bool in_file;
    /* Only in plans under CUDA, for a parameter and its gradient. In the interval `host_tick`, which none of its uses
     * covers, the buffer is away in the host tier with its store ended. The host then reads the gradient's home, and
     * writes the parameter's. */
    bool updated_on_host;
    int32_t host_tick;
    /* For such a gradient: the gradient tick that completes it, or 0. The host then works on it as soon as it has been
     * stored, for this long, and writes the new weights to a second home, which counts as the gradient's. `host_tick`
     * only commits the result. A plan's file does not have the time. */
    int32_t host_early_tick;
    double host_early_s;
    /* Only in plans, for a parameter and its state: the gradient tick at which its update runs, ahead of the script's
     * call, or 0. A write starts there. The old values stay in a second home until that call, so its home must be up to
     * date at that tick. */
    int32_t early_tick;
    /* Only in plans for inference: this is a narrow copy of the earlier buffer `cast_of`, which has no uses and stays
     * away. The client widens the copy for each use, within that interval's unmanaged bytes. */
    off_cast cast;
    int32_t cast_of;
} off_buffer;

/* What its home takes of a tier. */
static inline int64_t off_home_bytes(const off_buffer *buffer, off_tier tier) {
    if (buffer->in_file && tier == OFF_TIER_DISK)
        return 0;
    return (buffer->size_bytes + OFF_HOME_ALIGN - 1) / OFF_HOME_ALIGN * OFF_HOME_ALIGN *
           (buffer->early_tick || buffer->host_early_tick ? 2 : 1);
}

/* Whether its home is there only while it lives, and serves others for the rest of the step. */
static inline bool off_shares_home(const off_buffer *buffer) {
    return buffer->kind == OFFRT_ACTIVATION ||
           (buffer->kind == OFFRT_GRADIENT && buffer->born >= 0 && !buffer->updated_on_host);
}

/* Whether it may be `in_file`. */
bool off_is_frozen(const off_buffer *buffer);

static inline bool off_has_recipe(const off_buffer *buffer) {
    return buffer->recipe.due_ticks > 0;
}

/* How long a result that the script computes again is gone in a plain run, from the tick after its birth. */
static inline int32_t off_plain_absence(const off_buffer *buffer) {
    return buffer->recipe.by_script ? buffer->recipe.due_ticks - 1 : 0;
}

/* The ticks from `first` up to `end` run `count` times in a row. All zero if nothing repeats. */
typedef struct off_repeat {
    int32_t first, end, count;
} off_repeat;

/* In order, and with ticks between them. */
typedef struct off_repeats {
    off_repeat items[OFF_MAX_REPEATS];
    int32_t count;
} off_repeats;

/* The one that holds the tick, or NULL. */
static inline const off_repeat *off_repeat_at(const off_repeats *repeats, int32_t tick) {
    for (int32_t r = 0; r < repeats->count; r++)
        if (tick >= repeats->items[r].first && tick < repeats->items[r].end)
            return &repeats->items[r];
    return NULL;
}

/* How often a step runs the tick. */
static inline int32_t off_rounds_in(const off_repeats *repeats, int32_t tick) {
    const off_repeat *repeat = off_repeat_at(repeats, tick);
    return repeat ? repeat->count : 1;
}

typedef struct off_step {
    off_device_kind device;
    off_tick *ticks;
    int32_t tick_count;
    off_buffer *buffers;
    int32_t buffer_count;
    /* Identifies the model: one line for each parameter, such as "head.weight float32[2048,512]". */
    char **model;
    int32_t model_count;
    /* An interval's footprint is base + slack + unmanaged + the buffers on the device. The peak of a run is the
     * largest footprint, or setup + slack if that is more. */
    int64_t base_bytes;  /* outside the allocator: interpreter and libraries on the CPU, the context on a GPU */
    int64_t slack_bytes; /* allowance for fragmentation and for noise in the base */
    int64_t setup_bytes; /* the peak before the first step, with everything offloaded */
    /* Only in a profile: how long the host takes for a fixed piece of Python, or 0 if that is not known. */
    double python_s;

    /* A step of inference has no backward pass, and its buffers are parameters that it only reads. It is a row of
     * calls, each from one forward tick up to the next or to the step tick. */
    bool inference;
    /* In a profile, which has each different call once: the first ticks of the calls that the script made, in order. */
    int32_t *calls;
    int32_t call_count;
    /* In a plan: runs of whole calls that repeat. */
    off_repeats cycles;
} off_step;

/* The step's cycles, or else `accumulation`, the repeated pass of a training step, if there is one. */
off_repeats off_step_repeats(const off_step *step, off_repeat accumulation);

/* The tick after the call that holds `tick`. */
int32_t off_call_end(const off_step *step, int32_t tick);

/* Names as they appear in files and messages, indexed by the enumerations. */
extern const char *const off_buffer_kind_names[OFF_BUFFER_KINDS];
extern const char *const off_tick_kind_names[OFF_TICK_KINDS];
extern const char *const off_device_names[OFF_DEVICE_KINDS];
extern const char *const off_tier_names[OFF_TIERS];
extern const char *const off_cast_names[OFF_CASTS];

/* The index of `name` in one of those tables, or -1. */
int off_name_index(const char *const *names, int count, const char *name);

/* NULL if there is none. */
const off_use *off_use_in(const off_buffer *buffer, int32_t interval);

bool off_buffer_alive(const off_step *step, const off_buffer *buffer, int32_t interval);
/* It outlives steps, or is used in this interval or a later one of its life. */
bool off_buffer_awaits_use(const off_step *step, const off_buffer *buffer, int32_t interval);

/* Checks every rule stated in this header, so that code behind a reader need not. */
offrt_status off_step_validate(const off_step *step, offrt_error *err);

/* Frees what the step points to, all of which comes from malloc, and zeroes it. Accepts a partly filled step. */
void off_step_free(off_step *step);

#endif
