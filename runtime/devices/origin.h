/* An origin is a range of one of the script's files that serves as a weight's home, with no copy made.
 *
 * That a block came from there is only a guess, from the copies that were seen. The first store proves it, by comparing
 * instead of writing, and takes checksums. Every later read is checked against those, so a file that has changed gives
 * an error. The descriptor stays open, so one that has been replaced or deleted gives the old data.
 *
 * Where the system gives a lease on the file, a writer first waits until the weights have moved to the spill file.
 *
 * The home's address is a private mapping of the range. Nothing is ever written to the file. Every function is
 * thread-safe. */
#ifndef OFF_ORIGIN_H
#define OFF_ORIGIN_H

#include "base/numbers.h"
#include "runtime/devices/spill_file.h"

/* A read starts at a multiple of this, and ends at another or at the origin's end. */
#define OFF_ORIGIN_GRAIN_BYTES (128 * OFF_KIB)
/* How much larger than the read its buffer must be, since direct I/O takes whole pages of the file. */
#define OFF_ORIGIN_MARGIN_BYTES (2 * OFF_HOME_ALIGN)

/* origin_notes.c */

/* A block has been filled from the host's memory, or from another block. The source must still be mapped. */
void off_note_copy(const void *block, const void *source, int64_t size_bytes, bool from_host);
void off_note_read(const void *block, int64_t size_bytes, const char *path, int64_t file_offset);
/* NULL unless the block seems to have come from a file since it was last claimed. */
off_origin *off_origin_claim(const void *block, int64_t size_bytes);
void off_forget_copy_notes(void);

/* origin.c */

/* Copies a part of a file's mapping into a block, past the page cache, and notes that. False if it cannot. */
bool off_origin_fill(char *block, char *source, int64_t size_bytes);

/* Accepts NULL. Nothing may point at its address any more. */
void off_origin_free(off_origin *origin);

/* Maps it, unless that has been done or the file is open for writing. The region's file_offset counts from the origin's
 * start. */
offrt_status off_origin_open(off_origin *origin, off_spill *spill, off_region *out, offrt_error *err);

/* Reads into an aligned buffer, and gives the place of the data there. With `learns` it takes the checksums anew. */
offrt_status off_origin_read(off_origin *origin, int64_t offset, int64_t size_bytes, bool learns, char *buffer,
                             char **data, offrt_error *err);
/* OFFRT_MISMATCH unless the data is what was learnt. */
offrt_status off_origin_compare(const off_origin *origin, int64_t offset, int64_t size_bytes, const char *data,
                                offrt_error *err);

/* Whether it may have been written to. It is a valid home still, but one to give up. */
bool off_origin_is_spent(const off_origin *origin);

bool off_origins_exist(void);
/* Comes before this process writes to a file: moves every origin in it to the spill file, however long that takes. */
offrt_status off_origins_leave(const char *path, offrt_error *err);

/* The rest find an open origin by an address in it, and do nothing if there is none. */

bool off_origin_holds(const void *address);
/* As off_origin_read, into any memory. */
offrt_status off_origin_copy(const char *address, int64_t size_bytes, char *target, offrt_error *err);
/* Comes before a write, which would otherwise take RAM: puts a copy in the spill file behind the same addresses. */
offrt_status off_origin_move_to_spill(const void *address, offrt_error *err);
/* Asks the kernel to take the pages that have been touched out of memory, for all of one spill file's origins. */
void off_origins_page_out(const off_spill *spill);

#endif
