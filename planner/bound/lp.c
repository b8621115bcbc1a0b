/* Mehrotra's interior-point method. Where several solutions are equally good it ends in the middle of them, which
 * spreads a choice evenly over layers that are alike. */
#include "planner/bound/normal.h"

#include <math.h>
#include <stdlib.h>

#define MOST_ITERATIONS 60

int32_t off_lp_add_row(off_lp *lp, double value) {
    lp->failed |= !OFF_PUSH(lp->rows, value);
    return (int32_t)lp->rows.count - 1;
}

int32_t off_lp_add_column(off_lp *lp, double cost, double most) {
    int32_t first = (int32_t)lp->entries.count;
    lp->failed |= !OFF_PUSH(lp->columns, (off_lp_column){first, first, cost, most, 0});
    return (int32_t)lp->columns.count - 1;
}

void off_lp_put(off_lp *lp, int32_t row, double value) {
    if (lp->failed || value == 0)
        return;
    off_lp_column *column = &lp->columns.items[lp->columns.count - 1];
    for (int32_t e = column->first; e < column->end; e++)
        if (lp->entries.items[e].row == row) {
            lp->entries.items[e].value += value;
            return;
        }
    lp->failed = !OFF_PUSH(lp->entries, (off_lp_entry){row, value});
    column->end++;
}

void off_lp_free(off_lp *lp) {
    free(lp->rows.items);
    free(lp->columns.items);
    free(lp->entries.items);
    *lp = (off_lp){0};
}

/* y prices the rows, and z is what each column costs beyond the price of its entries. */
typedef struct point {
    double *x, *y, *z;
} point;

typedef struct solver {
    off_lp *lp;
    int32_t rows, columns;
    off_normal normal;
    point at, step;
    double *row_error, *column_error; /* b - A x, and c - A' y - z */
    double *weights;                  /* x / z */
    double *aims;                     /* the wanted change in x z, over z */
    double cost, bound, infeasibility, error;
} solver;

static double price_of(const off_lp *lp, int32_t j, const double *y) {
    double sum = 0;
    for (int32_t e = lp->columns.items[j].first; e < lp->columns.items[j].end; e++)
        sum += lp->entries.items[e].value * y[lp->entries.items[e].row];
    return sum;
}

static void add_column_to(const off_lp *lp, int32_t j, double times, double *vector) {
    for (int32_t e = lp->columns.items[j].first; e < lp->columns.items[j].end; e++)
        vector[lp->entries.items[e].row] += times * lp->entries.items[e].value;
}

/* Any prices give a bound: b'y, less all that the columns which cost less than their price could gain. */
static void measure(solver *s) {
    double bound = 0, magnitude = 0;
    s->cost = s->infeasibility = 0;
    for (int32_t i = 0; i < s->rows; i++) {
        s->row_error[i] = s->lp->rows.items[i];
        bound += s->row_error[i] * s->at.y[i];
        magnitude += fabs(s->row_error[i] * s->at.y[i]) + fabs(s->at.y[i]);
    }
    for (int32_t j = 0; j < s->columns; j++) {
        const off_lp_column *column = &s->lp->columns.items[j];
        double reduced = column->cost - price_of(s->lp, j, s->at.y);
        bound += reduced < 0 ? reduced * column->most : 0;
        s->column_error[j] = reduced - s->at.z[j];
        s->cost += column->cost * s->at.x[j];
        add_column_to(s->lp, j, -s->at.x[j], s->row_error);
    }
    for (int32_t i = 0; i < s->rows; i++)
        s->infeasibility += fabs(s->row_error[i]);
    bound -= 1e-13 * magnitude; /* for rounding */
    s->bound = bound > s->bound ? bound : s->bound;
}

static void find_step(solver *s) {
    for (int32_t i = 0; i < s->rows; i++)
        s->step.y[i] = s->row_error[i];
    for (int32_t j = 0; j < s->columns; j++)
        add_column_to(s->lp, j, s->weights[j] * s->column_error[j] - s->aims[j], s->step.y);
    off_normal_solve(&s->normal, s->step.y);
    for (int32_t j = 0; j < s->columns; j++) {
        s->step.z[j] = s->column_error[j] - price_of(s->lp, j, s->step.y);
        s->step.x[j] = s->aims[j] - s->weights[j] * s->step.z[j];
    }
}

/* The share of a step, up to all of it, that goes `reach` of the way to the nearest zero. */
static double step_share(const double *values, const double *steps, int32_t count, double reach) {
    double share = 1 / reach;
    for (int32_t j = 0; j < count; j++)
        share = values[j] + share * steps[j] < 0 ? -values[j] / steps[j] : share;
    return share * reach;
}

/* The mean of x z after these shares of the step. */
static double mean_product(const solver *s, double primal, double dual) {
    double sum = 0;
    for (int32_t j = 0; j < s->columns; j++)
        sum += (s->at.x[j] + primal * s->step.x[j]) * (s->at.z[j] + dual * s->step.z[j]);
    return sum / s->columns;
}

/* A first step aims straight at x z = 0. How far it gets says how close to aim, and corrects the second. */
static void iterate(solver *s) {
    for (int32_t j = 0; j < s->columns; j++) {
        s->weights[j] = s->at.x[j] / s->at.z[j];
        s->aims[j] = -s->at.x[j];
    }
    off_normal_factor(&s->normal, s->weights);
    find_step(s);
    double now = mean_product(s, 0, 0);
    double left =
        mean_product(s, step_share(s->at.x, s->step.x, s->columns, 1), step_share(s->at.z, s->step.z, s->columns, 1)) /
        now;
    for (int32_t j = 0; j < s->columns; j++)
        s->aims[j] += (left * left * left * now - s->step.x[j] * s->step.z[j]) / s->at.z[j];
    find_step(s);
    double primal = step_share(s->at.x, s->step.x, s->columns, 0.99);
    double dual = step_share(s->at.z, s->step.z, s->columns, 0.99);
    for (int32_t j = 0; j < s->columns; j++) {
        s->at.x[j] += primal * s->step.x[j];
        s->at.z[j] += dual * s->step.z[j];
    }
    for (int32_t i = 0; i < s->rows; i++)
        s->at.y[i] += dual * s->step.y[i];
}

static void converge(solver *s, double tolerance) {
    for (int32_t j = 0; j < s->columns; j++) {
        s->at.x[j] = 1 + sqrt(s->lp->columns.items[j].most) / 4;
        s->at.z[j] = 1 + s->lp->columns.items[j].cost;
    }
    for (int i = 0; i < MOST_ITERATIONS; i++, iterate(s)) {
        measure(s);
        if (!isfinite(s->cost + s->infeasibility))
            return;
        for (int32_t j = 0; j < s->columns; j++)
            s->lp->columns.items[j].x = s->at.x[j];
        s->error = fabs(s->cost - s->bound) + s->infeasibility;
        if (s->error < tolerance || mean_product(s, 0, 0) * s->columns < tolerance / 100)
            return;
    }
}

offrt_status off_lp_solve(off_lp *lp, double tolerance, off_lp_result *out, offrt_error *err) {
    solver s = {.lp = lp,
                .rows = (int32_t)lp->rows.count,
                .columns = (int32_t)lp->columns.count,
                .bound = -INFINITY,
                .error = INFINITY};
    off_pool pool = {0};
    double **by_row[] = {&s.at.y, &s.step.y, &s.row_error};
    double **by_column[] = {&s.at.x, &s.at.z, &s.step.x, &s.step.z, &s.column_error, &s.weights, &s.aims};
    for (size_t i = 0; i < OFF_COUNT(by_row); i++)
        OFF_TAKE(&pool, *by_row[i], s.rows);
    for (size_t i = 0; i < OFF_COUNT(by_column); i++)
        OFF_TAKE(&pool, *by_column[i], s.columns);
    bool ready = !lp->failed && off_normal_init(&s.normal, lp, &pool);
    if (ready)
        converge(&s, tolerance);
    *out = (off_lp_result){s.bound, s.error};
    off_pool_free(&pool);
    return ready ? OFFRT_OK : off_no_memory(err);
}
