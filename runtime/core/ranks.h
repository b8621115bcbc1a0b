/* What a rank of a data-parallel job asks of its runtime, beyond what a single process does. */
#ifndef OFF_CORE_RANKS_H
#define OFF_CORE_RANKS_H

#include "runtime/core/runtime.h"

/* A plan for training has the ticks of the busiest rank. From now on, under any such plan, offrt_tick first carries out
 * those that this rank has left out, in time that it would otherwise spend waiting for that one. */
void off_follow_busiest_rank(offrt *rt);
/* Does that once, for the tick that comes next. Not under a plan for inference. */
offrt_status off_catch_up(offrt *rt, offrt_tick_kind kind, const char *label, offrt_error *err);

/* Between ticks: brings the buffers to the device, and leaves `room_bytes` free under the limit besides. */
offrt_status off_bring_in(offrt *rt, offrt_buffer *const *buffers, size_t count, int64_t room_bytes, offrt_error *err);

/* Cuts a recording's host limit to this rank's share of the node. A plan's limit is a share already. */
void off_share_host(offrt *rt, int local_ranks);

#endif
