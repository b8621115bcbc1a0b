/* A small linear program: the least cost of x >= 0 with A x = b. It is built a column at a time. */
#ifndef OFF_LP_H
#define OFF_LP_H

#include "base/error.h"
#include "planner/model/pool.h"

typedef struct off_lp_entry {
    int32_t row;
    double value;
} off_lp_entry;

typedef struct off_lp_column {
    int32_t first, end; /* its entries */
    double cost;
    double most; /* no constraint, but a promise: some best solution is no higher */
    double x;    /* in the solution */
} off_lp_column;

/* Starts as all zero. */
typedef struct off_lp {
    OFF_ARRAY(double) rows; /* b */
    OFF_ARRAY(off_lp_column) columns;
    OFF_ARRAY(off_lp_entry) entries;
    bool failed; /* memory ran out while it was built */
} off_lp;

/* Both return the number of what they add. */
int32_t off_lp_add_row(off_lp *lp, double value);
int32_t off_lp_add_column(off_lp *lp, double cost, double most);

/* Adds to the latest column's coefficient in a row. */
void off_lp_put(off_lp *lp, int32_t row, double value);

typedef struct off_lp_result {
    double bound; /* no solution costs less, however well the solver has converged */
    double error; /* how far the solver's own solution is from that, plus how far it misses the rows */
} off_lp_result;

/* Fills in each column's `x`. Stops once the error is below `tolerance`, or when it can get no further. */
offrt_status off_lp_solve(off_lp *lp, double tolerance, off_lp_result *out, offrt_error *err);

void off_lp_free(off_lp *lp);

#endif
