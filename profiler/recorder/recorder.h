/* Records steps of a script that runs on a frugal runtime, and turns them into a profile.
 *
 * The first step warms up. In the second the client reports every buffer that an operation touches. The rest are timed,
 * with those buffers brought in beforehand, and in the first of them the client tries its recipes.
 *
 * A script that ends before any backward pass or update has been one long warm-up, and gives a profile of inference. */
#ifndef OFF_RECORDER_H
#define OFF_RECORDER_H

#include "offrt.h"

#include "profiler/links/calibrate.h"
#include "profiler/store/profile.h"

typedef struct off_recorder off_recorder;

typedef enum off_stage { OFF_STAGE_WARM_UP, OFF_STAGE_DISCOVERY, OFF_STAGE_TIMED } off_stage;

typedef struct off_memory_sample {
    int64_t allocated_bytes; /* what the allocator has handed out */
    int64_t peak_bytes;      /* the most of that since the previous sample */
    int64_t base_bytes;      /* the most outside the allocator since the previous sample */
} off_memory_sample;

/* Gets the runtime's `user` pointer. */
typedef void off_sampler(void *user, off_memory_sample *out);

/* `rt` comes from off_runtime_open_frugal, has a `memory` callback, and outlives the recorder. CUPTI is left alone if
 * the script has a profiler running. */
offrt_status off_recorder_open(offrt *rt, off_sampler *sample, bool script_profiles, off_recorder **out,
                               offrt_error *err);

/* These two stand in for offrt_name and offrt_tick. */
offrt_status off_recorder_name(off_recorder *recorder, offrt_buffer *buffer, const char *name, offrt_error *err);
offrt_status off_recorder_tick(off_recorder *recorder, offrt_tick_kind kind, const char *label,
                               offrt_buffer *const *uses, size_t use_count, offrt_error *err);

/* As off_schedule_wants. */
unsigned off_recorder_wants(const off_recorder *recorder);

/* Between these two the client runs a recipe for the activation that it has just added, which is timed apart from the
 * intervals. The recipe's first operation came `lead_ticks` before the save tick, which must follow at once. */
offrt_status off_recorder_begin_trial(off_recorder *recorder, offrt_buffer *const *sources, size_t source_count,
                                      int32_t lead_ticks, offrt_error *err);
offrt_status off_recorder_end_trial(off_recorder *recorder, offrt_error *err);

/* Comes before the tick at which backward first asks for the activation, if its trial gave the same bits, and neither
 * it nor a source has changed since. Only then does the profile get the recipe. */
void off_recorder_confirm_trial(off_recorder *recorder, const offrt_buffer *buffer);

/* Leaves out of the profile whatever happens until the next tick. */
offrt_status off_recorder_pause(off_recorder *recorder, offrt_error *err);

/* Follows the first tick of an outermost call, with the size of its inputs as a profile of inference has it. */
void off_recorder_note_call(off_recorder *recorder, int64_t input_bytes);

/* Comes before offrt_remove. */
void off_recorder_forget(off_recorder *recorder, offrt_buffer *buffer);

/* Notes that the current interval touches the buffer. */
void off_recorder_touch(off_recorder *recorder, const offrt_buffer *buffer);

/* Names the other processes that will calibrate the same links. */
void off_recorder_set_company(off_recorder *recorder, off_company company);

/* Completes a profile in which the caller has put the modules, the model, the command and the framework: merges the
 * finished steps, of which one must be timed, or else the calls of a script that never trained, and calibrates the
 * links. The caller frees it, even after a failure. */
offrt_status off_recorder_finish(off_recorder *recorder, off_profile *profile, offrt_error *err);

/* The runtime may then go on under a plan, by offrt_set_plan. */
void off_recorder_close(off_recorder *recorder);

#endif
