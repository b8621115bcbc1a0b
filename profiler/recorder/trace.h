/* The raw record of some steps, and how it becomes one step of a profile. */
#ifndef OFF_TRACE_H
#define OFF_TRACE_H

#include "base/names.h"
#include "profiler/recorder/recorder.h"

#define OFF_NO_MATCH (-1)
/* Of a step's passes, the later ones are only logged. Their times, uses and recipes are taken from the last of these.
 */
#define OFF_STUDIED_PASSES 3

typedef struct off_traced_tick {
    offrt_tick_kind kind;
    int32_t label; /* in the trace's labels */
    int64_t unmanaged_bytes, growth_bytes, input_bytes;
    int64_t new_input_bytes;  /* without masks and caches */
    int64_t activation_bytes; /* on the device when its interval began */
    int64_t saved_bytes;      /* of the activation that is born at it */
    int32_t pass;             /* within its step, from 0 */
    bool untimed;
    int64_t begin_ns, end_ns; /* of its interval, on the host */
    int64_t lap;              /* its number on a GPU's stopwatch, from 1; 0 until it has ended */
    bool blurred;             /* the GPU caught up with the host, so the two times cannot be told apart exactly */
    bool led;                 /* the host began ahead of the GPU */
    int32_t place;            /* among the leads */
    double early_s;           /* the part of host_s before the script's first wait for the GPU */
    off_interval interval;
} off_traced_tick;

typedef enum off_event_kind { OFF_BORN, OFF_DIED, OFF_READ, OFF_WRITE, OFF_TOUCHED } off_event_kind;

typedef struct off_event {
    off_event_kind kind;
    int32_t slot;
    int32_t first, last; /* intervals */
} off_event;

/* A recipe that the client ran as its activation was saved. */
typedef struct off_trial {
    int32_t slot;
    int32_t first, born, due;          /* ticks of its step; `due` is 0 until the client confirms it */
    size_t first_source, source_count; /* in the trace's source_slots */
    int64_t size_bytes, scratch_bytes;
    off_traced_tick timing;
} off_trial;

/* A traced step *starts* with the step tick that ended the one before (the warm-up has none), so that it is complete as
 * soon as the next step tick arrives. */
typedef struct off_traced_step {
    OFF_ARRAY(off_traced_tick) ticks;
    OFF_ARRAY(off_event) events; /* sorted by `first` */
    OFF_ARRAY(off_trial) trials; /* sorted by `born` */
    int64_t saved_bytes;
    size_t collected; /* this many ticks have their times */
    bool tries;       /* the client tries its recipes */
} off_traced_step;

/* A slot is a buffer's identity across steps: its kind and name. */
typedef struct off_slot {
    offrt_buffer_kind kind;
    const char *name;
    int64_t size_bytes; /* the largest seen */
    offrt_buffer *holder;
    bool was_held, had_origin; /* when the recording was suspended */
    bool hides_writes;
    bool is_result, is_unfit; /* of a checkpoint's call, and one that gave other bits when it was repeated */
    size_t last_use;          /* the index of its latest read or write in the current step's events, or a stale one */
    size_t trial;             /* the index of its trial in the current step, or a stale one */
} off_slot;

/* Whether its buffer seems to have come from a file. */
bool off_slot_has_origin(const off_slot *slot);

typedef struct off_trace {
    OFF_ARRAY(off_traced_step) steps; /* the last one is under way */
    OFF_ARRAY(off_slot) slots;
    OFF_ARRAY(int32_t) source_slots;
    off_names slot_keys;
    off_names labels;
} off_trace;

/* Given the ticks of another step one by one, finds each one's counterpart in `step`, from `*cursor` on. */
int32_t off_trace_align(const off_traced_step *step, int32_t *cursor, const off_traced_tick *tick);

/* Fills in the profile's ticks, intervals and buffers. Its modules are already there. `input_bytes` is as for
 * off_trace_resize, or 0 for the largest sizes on record. */
offrt_status off_trace_merge(const off_trace *trace, int64_t input_bytes, off_profile *profile, offrt_error *err);

/* passes.c */

/* The first forward tick of that pass, or OFF_NO_MATCH. */
int32_t off_pass_start(const off_traced_step *step, int32_t pass);
/* Gives each untimed tick, from `first` on, the times of its counterpart in the last pass that was studied. */
void off_time_like_earlier_pass(off_traced_step *step, size_t first);
/* Makes an empty step like the first `tick_count` ticks of another. False if memory ran out. */
bool off_copy_beginning(const off_traced_step *from, int32_t tick_count, off_traced_step *to);
/* Drops the ticks from `tick_count` on. */
void off_cut_step(off_traced_step *step, int32_t tick_count);

/* sizes.c */

/* Makes a merged profile that of a step whose passes all have this much input. */
offrt_status off_trace_resize(const off_trace *trace, const off_traced_step *reference, int64_t input_bytes,
                              off_profile *profile, offrt_error *err);

/* Parts of the merge. `reference` is the step that gives the profile its ticks. */
offrt_status off_trace_merge_buffers(const off_trace *trace, const off_traced_step *reference, off_step *step,
                                     offrt_error *err);
/* `buffer_ids` gives each slot's buffer in the step, or -1. */
offrt_status off_trace_merge_trials(const off_trace *trace, const off_traced_step *reference, const int32_t *buffer_ids,
                                    off_step *step, offrt_error *err);

/* Gives each result the time of the interval in which the script repeats its call, and takes over the memory. */
void off_settle_results(off_profile *profile);

/* Finds the module of each interval and buffer. */
offrt_status off_attribute_to_modules(off_profile *profile, offrt_error *err);
/* Sorts the values, of which there is at least one. */
double off_median(double *values, size_t count);

/* A profile's step ends with the step tick, where a traced one starts with it. */
static inline int32_t off_rotated(int32_t traced_tick, int32_t tick_count) {
    return (traced_tick + tick_count - 1) % tick_count;
}

#endif
