/* The spill file: private, unlinked, preallocated, and mapped as well as read and written directly. Every function but
 * close is thread-safe. */
#ifndef OFF_SPILL_FILE_H
#define OFF_SPILL_FILE_H

#include "runtime/devices/device.h"

#include <sys/uio.h>

typedef struct off_spill off_spill;

/* Settles on a folder. The file is created, and an unusable folder reported, by the first off_spill_grow. */
offrt_status off_spill_open(const char *folder, off_spill **out, offrt_error *err);
void off_spill_close(off_spill *spill);

offrt_status off_spill_grow(off_spill *spill, int64_t size_bytes, off_region *out, offrt_error *err);

/* Writes (OFF_OUT) or reads (OFF_IN) past the page cache. `data`, offset and size are multiples of OFF_HOME_ALIGN. */
offrt_status off_spill_move(off_spill *spill, off_direction direction, char *data, int64_t file_offset,
                            int64_t size_bytes, offrt_error *err);

/* The same for parts that are adjacent in the file, in one attempt. After a failure, move each by itself. */
offrt_status off_spill_move_parts(off_spill *spill, off_direction direction, const struct iovec *parts, int count,
                                  int64_t file_offset, offrt_error *err);

/* These enclose every write. They nest, and the first is for the thread that runs the script. */
void off_spill_begin_store(off_spill *spill);
void off_spill_end_store(off_spill *spill);

/* Returns whether the file exists. */
bool off_spill_unmap_pages(off_spill *spill);
void off_spill_drop_pages(off_spill *spill);

/* spill_views.c. These find the spill file by an address in one of its mappings. */

/* Maps a home a second time, over the memory at `at` or, if that is NULL, anywhere. NULL, with errno set, if it fails.
 */
char *off_spill_open_window(const char *home, int64_t size_bytes, char *at);
/* Without `unmaps`, the caller puts something else in its place. */
void off_spill_close_window(char *window, bool unmaps);
/* Unmaps these pages from this process, if they are a spill file's. */
void off_spill_unmap_range(char *address, int64_t size_bytes);
bool off_spill_is_window(const char *address);
bool off_spill_has_room_for_window(void);

/* A forked child sees the file as it changes, and its own writes are private. After this call, and until the copies
 * are forgotten, it sees instead a file that has nothing but what was so copied. After a failure it can read nothing.
 */
offrt_status off_spill_copy_for_child(const char *address, int64_t size_bytes, offrt_error *err);
void off_spill_forget_copies(void);

/* 0 if the folder is unusable. */
int64_t off_spill_free_bytes(const off_spill *spill);

#endif
