#include "planner/model/curve.h"

#include "base/numbers.h"

#define NOTHING (INT64_MIN / 2)

void off_curve_init(off_curve *curve, int32_t count, off_pool *pool) {
    *curve = (off_curve){.count = count, .leaves = 1};
    while (curve->leaves < count)
        curve->leaves *= 2;
    OFF_TAKE(pool, curve->most, 2 * curve->leaves);
    OFF_TAKE(pool, curve->added, 2 * curve->leaves);
}

static void refresh(off_curve *curve, int32_t node) {
    curve->most[node] = off_max(curve->most[2 * node], curve->most[2 * node + 1]) + curve->added[node];
}

void off_curve_load(off_curve *curve, const int64_t *values) {
    for (int32_t i = 0; i < curve->leaves; i++)
        curve->most[curve->leaves + i] = curve->added[curve->leaves + i] = i >= curve->count ? NOTHING
                                                                           : values          ? values[i]
                                                                                             : 0;
    for (int32_t node = curve->leaves - 1; node >= 1; node--) {
        curve->added[node] = 0;
        refresh(curve, node);
    }
}

static void read_node(const off_curve *curve, int32_t node, int64_t above, int64_t *values) {
    if (node < curve->leaves) {
        read_node(curve, 2 * node, above + curve->added[node], values);
        read_node(curve, 2 * node + 1, above + curve->added[node], values);
    } else if (node - curve->leaves < curve->count) {
        values[node - curve->leaves] = above + curve->most[node];
    }
}

void off_curve_read(const off_curve *curve, int64_t *values) {
    read_node(curve, 1, 0, values);
}

static void add_at(off_curve *curve, int32_t node, int64_t bytes) {
    curve->most[node] += bytes;
    curve->added[node] += bytes;
}

static void add_between(off_curve *curve, int32_t first, int32_t end, int64_t bytes) {
    if (first >= end)
        return;
    first += curve->leaves;
    end += curve->leaves;
    for (int32_t low = first, high = end; low < high; low /= 2, high /= 2) {
        if (low & 1)
            add_at(curve, low++, bytes);
        if (high & 1)
            add_at(curve, --high, bytes);
    }
    for (int32_t low = first / 2, high = (end - 1) / 2; low >= 1; low /= 2, high /= 2) {
        refresh(curve, low);
        refresh(curve, high);
    }
}

void off_curve_add(off_curve *curve, int32_t start, int32_t length, int64_t bytes) {
    start = off_wrap(start, curve->count);
    add_between(curve, start, (int32_t)off_min(start + length, curve->count), bytes);
    add_between(curve, 0, start + length - curve->count, bytes);
}

/* Climbs from both ends, keeping the most seen on each side relative to the node reached. */
static int64_t max_between(const off_curve *curve, int32_t first, int32_t end) {
    if (first >= end)
        return NOTHING;
    int32_t low = first + curve->leaves, high = end - 1 + curve->leaves;
    int64_t left = curve->most[low], right = curve->most[high];
    while (low > 1) {
        if (low / 2 != high / 2) {
            left = low & 1 ? left : off_max(left, curve->most[low + 1]);
            right = high & 1 ? off_max(right, curve->most[high - 1]) : right;
        }
        left += curve->added[low /= 2];
        right += curve->added[high /= 2];
    }
    return off_max(left, right);
}

int64_t off_curve_max(const off_curve *curve, int32_t start, int32_t length) {
    start = off_wrap(start, curve->count);
    if (start + length <= curve->count)
        return max_between(curve, start, start + length);
    return off_max(max_between(curve, start, curve->count), max_between(curve, 0, start + length - curve->count));
}

typedef struct query {
    int32_t first, end;
    bool from_end;
} query;

/* The first or last interval of the query that is above `ceiling`, under a node that covers `width` from `low`. */
static int32_t find_above(const off_curve *curve, const query *q, int32_t node, int32_t low, int32_t width,
                          int64_t ceiling) {
    if (low >= q->end || low + width <= q->first || curve->most[node] <= ceiling)
        return -1;
    if (width == 1)
        return low;
    int32_t half = width / 2, side = q->from_end;
    ceiling -= curve->added[node];
    int32_t found = find_above(curve, q, 2 * node + side, low + side * half, half, ceiling);
    return found >= 0 ? found : find_above(curve, q, 2 * node + !side, low + !side * half, half, ceiling);
}

int32_t off_curve_run(const off_curve *curve, int32_t start, int32_t length, int64_t ceiling, bool from_end) {
    start = off_wrap(start, curve->count);
    query parts[2] = {{start, (int32_t)off_min(start + length, curve->count), from_end},
                      {0, start + length - curve->count, from_end}};
    for (int i = 0; i < 2; i++) {
        int part = from_end ? 1 - i : i;
        int32_t found = find_above(curve, &parts[part], 1, 0, curve->leaves, ceiling);
        int32_t offset = found + part * curve->count - start;
        if (found >= 0)
            return from_end ? length - 1 - offset : offset;
    }
    return length;
}

void off_steps_add(int64_t *steps, int32_t count, int32_t start, int32_t length, int64_t bytes) {
    start = off_wrap(start, count);
    bool wraps = start + length > count;
    steps[0] += wraps ? bytes : 0;
    steps[start] += bytes;
    steps[start + length - (wraps ? count : 0)] -= bytes;
}

void off_steps_sum(int64_t *steps, int32_t count) {
    for (int32_t t = 1; t < count; t++)
        steps[t] += steps[t - 1];
}
