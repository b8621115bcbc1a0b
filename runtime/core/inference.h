/* Runs a plan for inference. The script decides how often each cycle goes round and what comes next, so place.c looks
 * for each tick in the plan, and inference.c moves the weights from wherever they are to where the plan has them. */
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

bool off_place_open(off_schedule *schedule, const off_step *step);
/* Finds the tick, and expects its successor next. */
off_bearing off_place_find(offrt *rt, offrt_tick_kind kind, const char *label);
/* Ticks from the present one until the plan uses the slot: 0 if it does now, and the tick count if it never does. */
int32_t off_place_distance(const offrt *rt, int32_t slot);

/* inference.c */

/* Names in turn the parameters whose narrow copies the latest tick has begun to use, and then returns NULL. `cursor`
 * starts at 0. */
const char *off_next_cast_in_use(const offrt *rt, int32_t *cursor);

#endif
