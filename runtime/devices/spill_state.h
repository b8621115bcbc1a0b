/* What spill_file.c and spill_views.c share. */
#ifndef OFF_SPILL_STATE_H
#define OFF_SPILL_STATE_H

#include "base/array.h"
#include "runtime/devices/spill_file.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

typedef struct off_spill_mapping {
    char *address;
    size_t size_bytes;
    int64_t file_offset;
    bool is_window;
} off_spill_mapping;

struct off_spill {
    char folder[PATH_MAX];
    offrt_error unusable; /* why there is no folder */
    int fd;
    bool stacked; /* on overlayfs, where sync_file_range does not reach the real file */
    atomic_bool direct;
    atomic_int lost_errno; /* writing out dirty pages failed, so the disk may be stale anywhere */

    pthread_mutex_t lock; /* for what follows, and for creating the file */
    OFF_ARRAY(off_spill_mapping) mappings;
    int64_t size_bytes;
    int pending_stores;
    int copy_fd; /* what a forked child is to see, or -1 */
    bool copy_failed;

    LIST_ENTRY(off_spill) link;
};

void off_spill_list(off_spill *spill);
void off_spill_unlist(off_spill *spill);

#endif
