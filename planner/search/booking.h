/* The time that is still free on one lane of a link in each interval. Stores book forward from the write, and fetches
 * backward from the use. */
#ifndef OFF_BOOKING_H
#define OFF_BOOKING_H

#include "planner/model/curve.h"

typedef struct off_booking {
    int32_t count, top_bit;
    bool backward;
    int64_t *free_ns; /* in the order of booking */
    int64_t *sums_ns; /* a Fenwick tree over them */
    int64_t total_ns;
} off_booking;

void off_booking_init(off_booking *booking, int32_t count, bool backward, off_pool *pool);

/* Frees all the time. */
void off_booking_reset(off_booking *booking, const double *intervals_s);

/* How many intervals a copy would span from `tick`; more than there are if it does not fit. */
int32_t off_booking_span(const off_booking *booking, int32_t tick, double seconds);

/* Books as much of the copy as fits. */
void off_booking_take(off_booking *booking, int32_t tick, double seconds);

#endif
