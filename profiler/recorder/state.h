/* What the recorder's files share: recorder.c logs, resume.c stops and starts that, and finish.c makes profiles. */
#ifndef OFF_RECORDER_STATE_H
#define OFF_RECORDER_STATE_H

#include "profiler/recorder/calls.h"
#include "profiler/recorder/room.h"
#include "profiler/recorder/timing.h"
#include "runtime/core/runtime.h"

#define OFF_NO_CALL (-1)

typedef struct off_newborn {
    offrt_buffer *buffer;
    int32_t slot;
} off_newborn;

struct off_recorder {
    offrt *rt;
    off_sampler *sample;
    off_findings *findings;
    off_trace trace;
    off_timing timing;
    off_room room;
    bool out_of_memory; /* sticks, and fails the next call that can fail */

    bool suspended, hurries;
    bool joining;  /* no tick has come since it started or resumed, so the buffers that are named are not new */
    bool has_head; /* the step under way began before the suspension */

    OFF_ARRAY(off_newborn) newborns; /* named since the last tick, and born at the next */
    OFF_ARRAY(int32_t) save_counts;  /* by label: its save ticks in this step, which number its activations */
    OFF_ARRAY(offrt_buffer *) uses;
    int32_t discovery_cursor;
    size_t discovery_event;
    int32_t pass;
    bool in_backward;
    bool skims; /* the pass is not one of those that are studied */

    bool trains;
    off_calls calls;
    int32_t call_start, depth; /* the first tick of the latest outermost call, and the module calls under way */

    off_phase phase;
    bool interval_ended;                /* early, by a trial or a pause */
    int64_t start_bytes, managed_bytes; /* allocated, and in named buffers, when the interval began */
    int64_t freed_bytes;                /* of those, in buffers that lingered and have died since */
    int64_t base_bytes, slot_bytes, largest_bytes, plain_bytes;
};

static inline off_traced_step *off_current_step(off_recorder *recorder) {
    return &recorder->trace.steps.items[recorder->trace.steps.count - 1];
}

/* recorder.c */

offrt_status off_recorder_end_call(off_recorder *recorder, offrt_error *err);
/* Gives the number of a save tick with this label. */
int32_t off_recorder_count_save(off_recorder *recorder, int32_t label);

/* finish.c */

int64_t off_slack_bytes(off_device_kind device, int64_t growth_bytes, int64_t buffer_bytes, int64_t buffer_count);

#endif
