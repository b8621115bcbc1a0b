/* Finds where the values of a JSON file lie, through a small window, and leaves their decoding to Jansson. The file's
 * text, let alone a tree of it, would take too much from a training process that is short of memory. */
#ifndef OFF_SCAN_H
#define OFF_SCAN_H

#include "base/error.h"

#include <jansson.h>
#include <stdbool.h>

#define OFF_MAX_PLAN_BYTES ((size_t)1 << 30)
#define OFF_SMALL_VALUE_BYTES 1024 /* ample for a key, a number or a known name */

typedef struct off_scanner {
    const char *path;
    const char *remedy; /* ends every message */
    offrt_error *err;
    int fd;
    int read_errno; /* of a read that failed, and so made the file seem to end */
    size_t size_bytes;
    size_t at;   /* the next byte */
    size_t mark; /* where a fault would be reported */
    size_t window_at, window_bytes;
    unsigned char window[16 << 10];
} off_scanner;

typedef struct off_extent {
    size_t at, end;
    int first;     /* its first character, which tells its type */
    int32_t count; /* of a list's items */
} off_extent;

/* Set `path`, `remedy` and `err` first. Skips a byte order mark. Close the scanner whatever the result. */
offrt_status off_scan_open(off_scanner *scanner);
void off_scan_close(off_scanner *scanner);

/* The byte at an offset, or EOF. */
int off_scan_byte(off_scanner *scanner, size_t at);

/* The next character that is not white space, or EOF. */
int off_scan_peek(off_scanner *scanner);

/* Consumes `expected` if it is next. */
bool off_scan_accept(off_scanner *scanner, char expected);

offrt_status off_scan_expect(off_scanner *scanner, char expected);

/* Passes over a key and its colon. */
offrt_status off_scan_key(off_scanner *scanner, off_extent *key);

/* Passes over a value and checks its structure. Numbers and strings are checked only when they are decoded. */
offrt_status off_scan_value(off_scanner *scanner, off_extent *value);

/* Marks a value, and decodes it. One that is longer than `most_bytes` gives NULL. */
offrt_status off_scan_decode(off_scanner *scanner, off_extent value, size_t most_bytes, json_t **out);

/* Describes a fault at `mark`, with the file, the line and the remedy. */
void off_scan_describe(off_scanner *scanner, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define off_scan_fail(scanner, ...)                                                                                    \
    (off_scan_describe((scanner), __VA_ARGS__), (scanner)->read_errno ? OFFRT_IO : OFFRT_INVALID)

#endif
