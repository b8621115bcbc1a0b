/* Byte sizes as people write and read them. */
#ifndef OFF_SIZE_H
#define OFF_SIZE_H

#include "base/error.h"

#include <stdint.h>

/* No size in any file or argument exceeds this (64 TiB), so sums over a step cannot overflow. */
#define OFF_MAX_BYTES ((int64_t)1 << 46)

/* Reads "1048576", "20GiB", "20 gb" or "1.5G". kB, MB, GB and TB are decimal; KiB or K and so on are binary. */
offrt_status off_parse_size(const char *text, int64_t *bytes, offrt_error *err);

typedef struct off_size_text {
    char text[24];
} off_size_text;

/* "1.50 GiB". Use as an argument: printf("%s", off_size(n).text). */
off_size_text off_size(int64_t bytes);

/* The same, rounded up: off_parse_size reads it as `bytes` or more. For a limit that the user may type. */
off_size_text off_size_up(int64_t bytes);

#endif
