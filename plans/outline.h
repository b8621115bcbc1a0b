/* One level of a JSON object or list: where its values lie, in whatever order a formatter has put them. The memory that
 * this takes does not depend on what they hold. */
#ifndef OFF_OUTLINE_H
#define OFF_OUTLINE_H

#include "plans/scan.h"

#define OFF_MOST_KEYS 128

typedef struct off_member {
    char key[64]; /* a longer one is cut, and so unknown */
    off_extent value;
    bool taken;
} off_member;

typedef struct off_outline {
    size_t at;
    int count;
    off_member members[OFF_MOST_KEYS];
} off_outline;

/* Outlines the object that starts at `at`, and leaves the scanner after it. */
offrt_status off_outline_object(off_scanner *scanner, size_t at, off_outline *out);

/* NULL if the object lacks the key. */
off_member *off_outline_find(off_outline *object, const char *key);

/* Finds the item of `list` that follows *item, or the first if that is all zero. */
offrt_status off_outline_next(off_scanner *scanner, off_extent list, off_extent *item);

#endif
