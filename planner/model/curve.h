/* Bytes in each interval of the step, with changes and queries over ranges in logarithmic time. A range starts at any
 * position, taken modulo the tick count, and may wrap into the next step. */
#ifndef OFF_CURVE_H
#define OFF_CURVE_H

#include "planner/model/pool.h"

typedef struct off_curve {
    int32_t count, leaves;
    /* A binary tree with its root at 1. A node's `most` includes what is added at it and below, but not above. */
    int64_t *most, *added;
} off_curve;

static inline int32_t off_wrap(int32_t position, int32_t count) {
    while (position < 0)
        position += count;
    while (position >= count)
        position -= count;
    return position;
}

void off_curve_init(off_curve *curve, int32_t count, off_pool *pool);

/* NULL means all zero. */
void off_curve_load(off_curve *curve, const int64_t *values);
void off_curve_read(const off_curve *curve, int64_t *values);

void off_curve_add(off_curve *curve, int32_t start, int32_t length, int64_t bytes);
int64_t off_curve_max(const off_curve *curve, int32_t start, int32_t length);

static inline int64_t off_curve_peak(const off_curve *curve) {
    return curve->most[1];
}

/* How many intervals in a row, from the range's start or back from its end, hold no more than `ceiling`. */
int32_t off_curve_run(const off_curve *curve, int32_t start, int32_t length, int64_t ceiling, bool from_end);

/* Where many ranges come at once: note each in `steps`, which starts as count + 1 zeros, and then sum them. */
void off_steps_add(int64_t *steps, int32_t count, int32_t start, int32_t length, int64_t bytes);
void off_steps_sum(int64_t *steps, int32_t count);

#endif
