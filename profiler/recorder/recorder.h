/* Records steps of a script while its runtime has no plan in force, and turns them into profiles.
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

/* What the recorders of one runtime find out once. It starts as zero. */
typedef struct off_findings {
    int64_t setup_bytes;
    int tier_count; /* of the links that have been measured */
    off_link links[OFF_TIERS];
} off_findings;

/* `rt` has a `memory` callback. It and `findings` outlive the recorder, which starts suspended. */
offrt_status off_recorder_open(offrt *rt, off_sampler *sample, off_findings *findings, off_recorder **out,
                               offrt_error *err);

/* Starts or goes on, while no plan is in force and no other recorder is at work. The client then names every buffer
 * again. CUPTI is left alone if the script has a profiler running.
 *
 * One that has seen training goes on just before a forward tick that begins a pass, and the step counts as a whole one.
 */
offrt_status off_recorder_resume(off_recorder *recorder, bool script_profiles, offrt_error *err);
/* False if the steps on record have no such pass. */
bool off_recorder_can_resume(const off_recorder *recorder);

/* Between two calls of a script that has not trained. Otherwise the step under way is dropped from its first call on.
 */
offrt_status off_recorder_suspend(off_recorder *recorder, offrt_error *err);

/* Lets idle buffers stay on the device as far as this limit allows. With 0, as at first, none does. */
void off_recorder_set_room(off_recorder *recorder, int64_t limit_bytes);

/* The script is known to train, and is to lose little time: a GPU's first two steps are hardly timed. Events then tell
 * less well where the host waits. */
void off_recorder_hurry(off_recorder *recorder);

typedef struct off_recorded {
    int32_t steps;
    int64_t plain_bytes; /* the peak so far, had nothing been offloaded */
} off_recorded;

off_recorded off_recorder_summary(const off_recorder *recorder);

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

/* Follows a save tick that added no activation: within a checkpoint, the script has just made a result that it does
 * not keep. Gives a number for the next function, or -1. */
int32_t off_recorder_note_result(off_recorder *recorder, int64_t size_bytes);
/* Follows an unpack tick whose interval holds nothing but the script's repeat of that call. Once its result has not
 * been `the_same`, the profile lacks it. */
void off_recorder_note_repeat(off_recorder *recorder, int32_t number, bool the_same);

/* Leaves out of the profile whatever happens until the next tick. */
offrt_status off_recorder_pause(off_recorder *recorder, offrt_error *err);

/* Follows the first tick of an outermost call, with the size of its inputs as a profile of inference has it. */
void off_recorder_note_call(off_recorder *recorder, int64_t input_bytes);

/* Comes before offrt_remove. */
void off_recorder_forget(off_recorder *recorder, offrt_buffer *buffer);

/* Notes that the current interval touches the buffer. */
void off_recorder_touch(off_recorder *recorder, const offrt_buffer *buffer);

typedef struct off_profile_request {
    off_company company; /* the other processes that will calibrate the same links */
    int64_t input_bytes; /* of each pass of training; 0 for the largest on record */
    bool may_spare_disk; /* under a GPU, that link is left zero if the host has ample room */
} off_profile_request;

/* Suspends, and completes a profile in which the caller has put the modules, the model, the command and the framework:
 * merges the finished steps, of which one must be timed, or else the calls of a script that never trained, and
 * calibrates the links unless that has been done. The caller frees it, even after a failure. */
offrt_status off_recorder_finish(off_recorder *recorder, off_profile_request request, off_profile *profile,
                                 offrt_error *err);

/* Accepts NULL. */
void off_recorder_close(off_recorder *recorder);

#endif
