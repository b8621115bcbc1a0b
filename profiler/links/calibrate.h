/* Measures the links with the same code that a planned run copies with. */
#ifndef OFF_CALIBRATE_H
#define OFF_CALIBRATE_H

#include "runtime/devices/device.h"

/* The most device memory that a measurement takes, whatever it is allowed. */
#define OFF_MAX_CALIBRATION_BYTES (INT64_C(128) << 20)

/* Measures every tier of the device, which it grows for the purpose. `volume_bytes`, the size of what a plan might
 * move, scales how much is copied. It takes at most `block_bytes` of device memory (1 MiB at least), and a few seconds.
 * Under a GPU a disk that cannot be used leaves that link zero. */
offrt_status off_calibrate(off_device *device, int64_t volume_bytes, int64_t block_bytes, off_link links[OFF_TIERS],
                           offrt_error *err);

/* The other processes that share the links. `meet` returns once each of them has called it as often. */
typedef struct off_company {
    void (*meet)(void *user); /* NULL: there are none */
    void *user;
    int32_t other_count;
} off_company;

/* The same, starting each pass together with the others, so that the figures are this process's share. Under a GPU
 * it measures only the first `tier_count` tiers. */
offrt_status off_calibrate_with(off_company company, off_device *device, int tier_count, int64_t volume_bytes,
                                int64_t block_bytes, off_link links[OFF_TIERS], offrt_error *err);

#endif
