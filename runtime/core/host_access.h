/* What updates on the host ask of the runtime. */
#ifndef OFF_HOST_ACCESS_H
#define OFF_HOST_ACCESS_H

#include "runtime/core/runtime.h"

/* Sends a buffer home, waits until the device has done with it, and gives the home's address, unless it must stay.
 * `fence` is the count of finished transfers at the last such wait, or -1 if kernels may have had homes since. */
offrt_status off_host_reach(offrt *rt, offrt_buffer *buffer, int64_t *fence, void **address, offrt_error *err);

/* The label of the tick that the plan expects next, or NULL if that is no operation. */
const char *off_next_operation(const offrt *rt);

#endif
