/* Read leases. Whoever opens a leased file for writing, in any process, waits until the lease has been given up, or
 * for /proc/sys/fs/lease-break-time. Calls must not overlap. */
#ifndef OFF_LEASES_H
#define OFF_LEASES_H

#include <stdbool.h>

typedef enum off_lease {
    OFF_NO_LEASE, /* It takes the file's owner, and a file system that has them. */
    OFF_LEASED,
    OFF_BEING_WRITTEN
} off_lease;

/* `on_writer` is always the same. It runs on a thread of its own, whenever some lease may be wanted back. */
off_lease off_lease_take(int fd, void (*on_writer)(void));
bool off_lease_is_wanted(int fd);
void off_lease_give_up(int fd);

#endif
