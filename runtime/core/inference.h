/* Runs a plan for inference. The script decides how often each cycle goes round and what comes next, so place.c looks
 * for each tick in the plan, and stream.c moves the weights from wherever they are to where the plan has them there. */
#ifndef OFF_INFERENCE_H
#define OFF_INFERENCE_H

#include "runtime/core/runtime.h"

/* Where a tick of the script is in the plan. */
typedef struct off_bearing {
    int32_t tick;   /* or OFF_NO_TICK */
    bool jumps;     /* the plan's actions do not lead there from the previous tick */
    bool ends_step; /* the way there passes the step tick, which the client does not report */
} off_bearing;

/* place.c */

bool off_place_open(off_place *place, const off_step *step);
/* Finds the tick, and expects its successor next. */
off_bearing off_place_find(offrt *rt, offrt_tick_kind kind, const char *label);
/* Ticks from the present one until the plan uses the slot: 0 if it does now, and the tick count if it never does. */
int32_t off_place_distance(const offrt *rt, int32_t slot);

/* stream.c */

offrt_status off_stream_tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                             size_t use_count, offrt_error *err);

/* Names in turn the parameters whose narrow copies the latest tick has begun to use, and then returns NULL. `cursor`
 * starts at 0. */
const char *off_next_cast_in_use(const offrt *rt, int32_t *cursor);

/* evict.c */

/* Moves buffers away until `missing_bytes` have gone or none is left. Those that are needed furthest ahead go first,
 * and none that the plan uses within `horizon` ticks. */
offrt_status off_evict(offrt *rt, int64_t missing_bytes, int32_t horizon, offrt_error *err);

#endif
