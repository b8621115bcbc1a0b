/* On the CPU, the pages of a home that the script touches count as resident until they are dropped, and a script can
 * touch a whole model between two ticks. One thread watches for that and unmaps them. Another takes them out of the
 * page cache, so that the first never waits for the disk. Neither moves a buffer or changes a value. */
#ifndef OFF_SWEEPER_H
#define OFF_SWEEPER_H

#include "runtime/devices/device.h"

typedef struct off_sweeper off_sweeper;

offrt_status off_sweeper_start(off_device *device, off_sweeper **out, offrt_error *err);

/* Says that there are homes. Accepts NULL. */
void off_sweeper_alert(off_sweeper *sweeper);

/* Accepts NULL. */
void off_sweeper_stop(off_sweeper *sweeper);

#endif
