#include "planner/search/booking.h"

#include "base/numbers.h"

/* Bounded, so that no sum overflows whatever a profile claims. */
static int64_t to_ns(double seconds) {
    return seconds < 1e3 ? (int64_t)(seconds * 1e9) + 1 : (int64_t)1e12;
}

void off_booking_init(off_booking *booking, int32_t count, bool backward, off_pool *pool) {
    *booking = (off_booking){.count = count, .top_bit = 1, .backward = backward};
    while (booking->top_bit * 2 <= count)
        booking->top_bit *= 2;
    OFF_TAKE(pool, booking->free_ns, count);
    OFF_TAKE(pool, booking->sums_ns, count);
}

void off_booking_reset(off_booking *booking, const double *intervals_s) {
    booking->total_ns = 0;
    for (int32_t i = 0; i < booking->count; i++) {
        booking->free_ns[i] = to_ns(intervals_s[booking->backward ? booking->count - 1 - i : i]);
        booking->total_ns += booking->sums_ns[i + 1] = booking->free_ns[i];
    }
    for (int32_t node = 1; node <= booking->count; node++)
        if (node + (node & -node) <= booking->count)
            booking->sums_ns[node + (node & -node)] += booking->sums_ns[node];
}

static int32_t slot_at(const off_booking *booking, int32_t tick) {
    return off_wrap(booking->backward ? -tick : tick, booking->count);
}

/* The slot in which the free time from `slot` on adds up to `ns`, counted on past the last. There must be that much. */
static int32_t slot_reached(const off_booking *booking, int32_t slot, int64_t ns) {
    for (int32_t node = slot; node > 0; node &= node - 1)
        ns += booking->sums_ns[node];
    bool wraps = ns > booking->total_ns;
    ns -= wraps ? booking->total_ns : 0;
    int32_t reached = 0;
    for (int32_t bit = booking->top_bit; bit; bit /= 2)
        if (reached + bit <= booking->count && booking->sums_ns[reached + bit] < ns)
            ns -= booking->sums_ns[reached += bit];
    return reached + (wraps ? booking->count : 0);
}

int32_t off_booking_span(const off_booking *booking, int32_t tick, double seconds) {
    int32_t slot = slot_at(booking, tick);
    if (to_ns(seconds) > booking->total_ns)
        return booking->count + 1;
    if (to_ns(seconds) <= booking->free_ns[slot])
        return 1;
    return slot_reached(booking, slot, to_ns(seconds)) - slot + 1;
}

void off_booking_take(off_booking *booking, int32_t tick, double seconds) {
    int32_t slot = slot_at(booking, tick);
    for (int64_t left_ns = off_min(to_ns(seconds), booking->total_ns); left_ns > 0;) {
        slot = off_wrap(slot_reached(booking, slot, 1), booking->count);
        int64_t taken_ns = off_min(left_ns, booking->free_ns[slot]);
        booking->free_ns[slot] -= taken_ns;
        booking->total_ns -= taken_ns;
        left_ns -= taken_ns;
        for (int32_t node = slot + 1; node <= booking->count; node += node & -node)
            booking->sums_ns[node] -= taken_ns;
    }
}
