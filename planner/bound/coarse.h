/* A problem as seen from a few of its intervals, the probes. Segment k runs from the end of probe k - 1 to the start of
 * probe k. Gaps that look the same from the probes are merged, so the result is small however large the problem. */
#ifndef OFF_COARSE_H
#define OFF_COARSE_H

#include "planner/model/problem.h"

/* A gap, or a part of one, that covers some probe. Has no padding, so that spans can be compared as bytes. */
typedef struct off_span {
    int32_t first, count; /* the probes that it covers, which may wrap */
    int32_t early_count; /* how many before those its store may overlap, back to the write or the version's last span */
    int32_t stored, fetched;
    int32_t tiers;      /* a bit for each that it may go to */
    int32_t must_go;    /* or be recomputed */
    int32_t home_count; /* at how many probes from `first` its home counts against its tier */
    int32_t redo_rank;  /* its recipe's time for each byte, on a logarithmic scale; 0 if it may not be recomputed */
} off_span;

/* The spans of one version of a buffer, which share a store. */
typedef struct off_item {
    int32_t first, count;
    int32_t leader; /* the item that stands for all that have the same spans */
    /* Of a leader: the sum of their sizes, and the least time that any takes to recompute a byte. */
    double bytes, redo_s_per_byte;
} off_item;

/* Whether recipes that are due after a probe may run before it, and if so whether their results count there. They
 * always should, but each probe where they do makes the linear program larger. */
typedef enum off_early { OFF_NEVER_EARLY, OFF_EARLY_FOR_FREE, OFF_EARLY_AT_A_COST } off_early;

typedef struct off_coarse {
    const off_problem *problem;
    int32_t *probes;
    int32_t probe_count;
    int32_t *probe_after;  /* for each tick, the first probe at or after it, which is probe_count beyond the last */
    int8_t *early_recipes; /* an off_early for each probe */
    off_span *spans;
    int32_t *span_gaps;
    off_item *items;
    int32_t span_count, item_count;
    int32_t leading_spans;
} off_coarse;

/* Takes about `probe_count` probes. With `obeyed`, only what the policy allows is in the spans. False if memory ran
 * out. */
bool off_coarsen(off_coarse *coarse, const off_problem *problem, int32_t probe_count, const off_goal *obeyed,
                 off_pool *pool);

#endif
