/* What updates on the host ask of the runtime. */
#ifndef OFF_HOST_ACCESS_H
#define OFF_HOST_ACCESS_H

#include "runtime/core/runtime.h"

/* Sends a buffer home, waits until the device has done with it, and gives the home's address, unless it must stay.
 * `fence` is the count of finished transfers at the last such wait, or -1 if kernels may have had homes since. */
offrt_status off_host_reach(offrt *rt, offrt_buffer *buffer, int64_t *fence, void **address, offrt_error *err);

/* Whether the plan has the host start on this gradient now. */
bool off_host_is_due(const offrt *rt, const offrt_buffer *gradient);

/* For a buffer that is unwritten: a pinned home that has its values once the copies so far have ended, or NULL. */
void *off_current_home(const offrt_buffer *buffer);

/* A buffer that is away moves to `other`, which is left with its old home. Kernels that are queued keep to that. */
void off_change_home(offrt *rt, offrt_buffer *buffer, off_home *other);

/* The label of the tick that the plan expects next, or NULL if that is no operation. */
const char *off_next_operation(const offrt *rt);

#endif
