/* An update that runs early works on a stand-in for each buffer. That takes over the block and the place in the plan,
 * and the buffer itself keeps its old values at its home. */
#ifndef OFF_CORE_EARLY_H
#define OFF_CORE_EARLY_H

#include "runtime/core/runtime.h"

/* The next parameter that the plan updates at the latest tick, or NULL. `at` starts at 0. */
offrt_buffer *off_next_early(const offrt *rt, int32_t *at);

/* Sends a buffer away although the latest tick uses it, if it has a home that the device can reach. */
offrt_status off_step_aside(offrt *rt, offrt_buffer *buffer, offrt_error *err);

/* Gives `to` the place that `from` has in the plan, if any. */
void off_pass_place(offrt *rt, offrt_buffer *from, offrt_buffer *to);

#endif
