/* Solves the normal equations of a linear program, A D A' y = r, by a sparse L D L' factorisation. */
#ifndef OFF_NORMAL_H
#define OFF_NORMAL_H

#include "planner/bound/lp.h"

typedef struct off_normal {
    const off_lp *lp;
    int32_t size;
    int32_t *place; /* of each row, in the order of elimination */
    /* L by columns, each of which starts with its pivot. */
    int32_t *first, *below;
    double *values;
    int32_t *targets; /* for each pair of entries in a column of A, where their product goes */
    int32_t *cursor, *waiting, *next;
    double *work;
} off_normal;

/* Takes memory in proportion to the square of the number of rows, in bits. False if it ran out. */
bool off_normal_init(off_normal *normal, const off_lp *lp, off_pool *pool);

/* `weights` is D, with an item for each column. */
void off_normal_factor(off_normal *normal, const double *weights);

/* Turns r into y. */
void off_normal_solve(const off_normal *normal, double *vector);

#endif
