#include "planner/bound/normal.h"

#include <stdlib.h>
#include <string.h>

/* Which rows share a column, or a neighbour that has been eliminated. */
typedef struct graph {
    int32_t words;
    uint64_t *bits;
    int32_t *degree; /* -1 once a neighbour has gone, until it is counted again */
    int32_t eliminated;
    OFF_ARRAY(int32_t) patterns; /* of each eliminated row: itself, and its neighbours at the time */
} graph;

static uint64_t *neighbours(const graph *g, int32_t row) {
    return g->bits + (size_t)row * (size_t)g->words;
}

static uint64_t bit(int32_t row) {
    return (uint64_t)1 << (row % 64);
}

static void connect_rows(graph *g, const off_lp *lp) {
    const off_lp_entry *entries = lp->entries.items;
    for (const off_lp_column *c = lp->columns.items; c < lp->columns.items + lp->columns.count; c++)
        for (int32_t e = c->first; e < c->end; e++)
            for (int32_t f = c->first; f < c->end; f++)
                neighbours(g, entries[e].row)[entries[f].row / 64] |= bit(entries[f].row);
}

static bool eliminate(off_normal *n, graph *g, int32_t row) {
    uint64_t *own = neighbours(g, row);
    own[row / 64] &= ~bit(row);
    n->place[row] = g->eliminated++;
    bool pushed = OFF_PUSH(g->patterns, row);
    for (int32_t w = 0; w < g->words; w++)
        for (uint64_t left = own[w]; pushed && left; left &= left - 1) {
            int32_t other = 64 * w + __builtin_ctzll(left);
            uint64_t *theirs = neighbours(g, other);
            for (int32_t v = 0; v < g->words; v++)
                theirs[v] |= own[v];
            theirs[row / 64] &= ~bit(row);
            g->degree[other] = -1;
            pushed = OFF_PUSH(g->patterns, other);
        }
    n->first[g->eliminated] = (int32_t)g->patterns.count;
    return pushed;
}

static int32_t count_degrees(const off_normal *n, graph *g) {
    int32_t least = INT32_MAX;
    for (int32_t row = 0; row < n->size; row++) {
        if (n->place[row] >= 0)
            continue;
        if (g->degree[row] < 0) {
            g->degree[row] = 0;
            for (const uint64_t *word = neighbours(g, row); word < neighbours(g, row + 1); word++)
                g->degree[row] += *word ? __builtin_popcountll(*word) : 0;
        }
        least = g->degree[row] < least ? g->degree[row] : least;
    }
    return least;
}

/* Each round takes rows that have nearly the fewest neighbours, which keeps L sparse. */
static bool order_rows(off_normal *n, graph *g) {
    for (int32_t row = 0; row < n->size; row++)
        n->place[row] = g->degree[row] = -1;
    while (g->eliminated < n->size) {
        int32_t least = count_degrees(n, g);
        for (int32_t row = 0; row < n->size; row++)
            if (n->place[row] < 0 && g->degree[row] >= 0 && g->degree[row] <= least + least / 8 + 1 &&
                !eliminate(n, g, row))
                return false;
    }
    return true;
}

static int by_value(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static int32_t target_of(const off_normal *n, int32_t row, int32_t other) {
    int32_t a = n->place[row], b = n->place[other], column = a < b ? a : b, low = n->first[column];
    for (int32_t high = n->first[column + 1] - 1; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (n->below[middle] < a + b - column)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool lay_out(off_normal *n, const graph *g, off_pool *pool) {
    const off_lp_column *columns = n->lp->columns.items, *end = columns + n->lp->columns.count;
    size_t pairs = 0;
    for (const off_lp_column *c = columns; c < end; c++)
        pairs += (size_t)(c->end - c->first) * (size_t)(c->end - c->first + 1) / 2;
    if (!OFF_TAKE(pool, n->below, g->patterns.count) || !OFF_TAKE(pool, n->values, g->patterns.count) ||
        !OFF_TAKE(pool, n->targets, pairs))
        return false;
    for (size_t p = 0; p < g->patterns.count; p++)
        n->below[p] = n->place[g->patterns.items[p]];
    for (int32_t j = 0; j < n->size; j++)
        qsort(n->below + n->first[j], (size_t)(n->first[j + 1] - n->first[j]), sizeof *n->below, by_value);
    int32_t *target = n->targets;
    for (const off_lp_column *c = columns; c < end; c++)
        for (int32_t e = c->first; e < c->end; e++)
            for (int32_t f = c->first; f <= e; f++)
                *target++ = target_of(n, n->lp->entries.items[e].row, n->lp->entries.items[f].row);
    return true;
}

bool off_normal_init(off_normal *normal, const off_lp *lp, off_pool *pool) {
    int32_t size = (int32_t)lp->rows.count;
    graph g = {.words = size / 64 + 1};
    *normal = (off_normal){.lp = lp, .size = size};
    OFF_TAKE(pool, g.bits, (size_t)size * (size_t)g.words);
    OFF_TAKE(pool, g.degree, size);
    OFF_TAKE(pool, normal->place, size);
    OFF_TAKE(pool, normal->first, size);
    OFF_TAKE(pool, normal->cursor, size);
    OFF_TAKE(pool, normal->waiting, size);
    OFF_TAKE(pool, normal->next, size);
    OFF_TAKE(pool, normal->work, size);
    if (pool->failed)
        return false;
    connect_rows(&g, lp);
    bool done = order_rows(normal, &g) && lay_out(normal, &g, pool);
    free(g.patterns.items);
    return done;
}

static void multiply(off_normal *n, const double *weights) {
    const off_lp_entry *entries = n->lp->entries.items;
    const int32_t *target = n->targets;
    memset(n->values, 0, (size_t)n->first[n->size] * sizeof *n->values);
    for (size_t j = 0; j < n->lp->columns.count; j++) {
        const off_lp_column *c = &n->lp->columns.items[j];
        for (int32_t e = c->first; e < c->end; e++)
            for (int32_t f = c->first; f <= e; f++)
                n->values[*target++] += weights[j] * entries[e].value * entries[f].value;
    }
}

/* Has a finished column wait for the next one that it changes. */
static void advance(off_normal *n, int32_t column, int32_t position) {
    if (position == n->first[column + 1])
        return;
    n->cursor[column] = position;
    n->next[column] = n->waiting[n->below[position]];
    n->waiting[n->below[position]] = column;
}

static void subtract_earlier_columns(off_normal *n, int32_t j) {
    const int32_t *below = n->below;
    const double *values = n->values;
    double *restrict work = n->work;
    for (int32_t k = n->waiting[j], next; k >= 0; k = next) {
        double factor = values[n->cursor[k]] * values[n->first[k]];
        for (int32_t p = n->cursor[k], end = n->first[k + 1]; p < end; p++)
            work[below[p]] -= factor * values[p];
        next = n->next[k];
        advance(n, k, n->cursor[k] + 1);
    }
}

void off_normal_factor(off_normal *normal, const double *weights) {
    off_normal *n = normal;
    multiply(n, weights);
    memset(n->waiting, -1, (size_t)n->size * sizeof *n->waiting);
    for (int32_t j = 0; j < n->size; j++) {
        int32_t top = n->first[j];
        for (int32_t p = top; p < n->first[j + 1]; p++)
            n->work[n->below[p]] = n->values[p];
        subtract_earlier_columns(n, j);
        /* A pivot that has cancelled out belongs to a row that the others imply, and a huge one leaves it out. */
        double pivot = n->values[top] = n->work[j] > 1e-14 * n->values[top] ? n->work[j] : 1e64;
        for (int32_t p = top + 1; p < n->first[j + 1]; p++)
            n->values[p] = n->work[n->below[p]] / pivot;
        advance(n, j, top + 1);
    }
}

void off_normal_solve(const off_normal *normal, double *vector) {
    const off_normal *n = normal;
    double *work = n->work;
    for (int32_t row = 0; row < n->size; row++)
        work[n->place[row]] = vector[row];
    for (int32_t j = 0; j < n->size; j++) {
        double known = work[j];
        for (int32_t p = n->first[j] + 1; p < n->first[j + 1]; p++)
            work[n->below[p]] -= n->values[p] * known;
    }
    for (int32_t j = n->size - 1; j >= 0; j--) {
        double sum = work[j] / n->values[n->first[j]];
        for (int32_t p = n->first[j] + 1; p < n->first[j + 1]; p++)
            sum -= n->values[p] * work[n->below[p]];
        work[j] = sum;
    }
    for (int32_t row = 0; row < n->size; row++)
        vector[row] = work[n->place[row]];
}
