/* When things happened in a recent step that followed the plan: the key "timeline" of the statistics, which
 * docs/reports.md describes. Its memory is fixed when it opens. Only some steps are recorded, because on a GPU each
 * tick takes an event, and each sample of memory a call to the client. */
#ifndef OFF_TIMELINE_H
#define OFF_TIMELINE_H

#include "runtime/core/runtime.h"

#include <jansson.h>

/* For a plan that comes into force after `past_steps`. NULL if memory ran out. */
off_run_timeline *off_timeline_open(const off_plan *plan, int64_t past_steps);

/* Unless rt->timeline is recording this step, these four do nothing, and those that return times return NULL. */

/* Compute has reached this tick of the plan, or OFF_NO_TICK. */
void off_timeline_tick(offrt *rt, int32_t tick);
/* For the `span_ns` of a copy that is about to start. */
int64_t *off_timeline_copy(offrt *rt, const offrt_buffer *buffer, off_direction direction);
/* Around an OFF_WAIT for the buffer's transfer, or an OFF_RECOMPUTE. */
int64_t *off_timeline_begin(offrt *rt, const offrt_buffer *buffer, off_action_kind kind);
void off_timeline_end(offrt *rt, int64_t *span_ns);

/* JSON's null until a step is complete; NULL if memory ran out. Waits for the device. */
json_t *off_timeline_json(offrt *rt);

/* Keeps the device from writing any more times into it. No transfer may be under way. Accepts NULL. */
void off_timeline_abandon(offrt *rt, const off_run_timeline *timeline);
/* Only after that, or after the device has closed. Accepts NULL. */
void off_timeline_free(off_run_timeline *timeline);

#endif
