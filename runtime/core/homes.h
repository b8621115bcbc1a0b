/* Hands out homes from the pieces of a tier. */
#ifndef OFF_HOMES_H
#define OFF_HOMES_H

#include "base/array.h"
#include "runtime/devices/device.h"

typedef struct off_home {
    off_region region;
    int64_t size_bytes; /* 0: no home */
    int32_t piece;      /* homes never span pieces, which are separate mappings */
} off_home;

typedef struct off_homes {
    OFF_ARRAY(off_home) holes; /* sorted by piece and address, and never adjacent */
    size_t taken_count;
    int32_t piece_count;
    int64_t size_bytes;
    bool pinning_refused; /* some piece of the host tier is pageable */
} off_homes;

/* What a home is for. Passing ones come from the top of the tier and the others from the bottom, so that neither
 * fragments the other's space, and pinned pieces go to those that last. */
enum { OFF_HOME_PASSING = 1, OFF_HOME_MAPPED = 2 /* the device's kernels must reach it */ };

/* Adds one piece if it can. If the driver will not pin so much at once, it adds smaller ones, each a multiple of
 * `grain_bytes` or the remainder, and then a pageable one for what is left. */
offrt_status off_homes_grow(off_homes *homes, off_device *device, off_tier tier, int64_t size_bytes,
                            int64_t grain_bytes, offrt_error *err);

bool off_homes_have_room(const off_homes *homes, int64_t size_bytes);

/* False if no hole is large enough. */
bool off_homes_take(off_homes *homes, int64_t size_bytes, unsigned needs, off_home *out);

/* Gives a home back and clears it. Cannot fail. */
void off_homes_give(off_homes *homes, off_home *home);

void off_homes_free(off_homes *homes);

#endif
