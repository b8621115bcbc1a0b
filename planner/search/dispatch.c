/* Links are first in, first out, so a copy that is issued too soon holds up a more urgent one. */
#include "planner/search/schedule.h"

typedef struct queue {
    off_ranked *items; /* a binary heap of deadlines */
    int32_t count;
} queue;

static void push(queue *q, off_ranked item) {
    int32_t at = q->count++;
    for (; at > 0 && off_ranked_before(item, q->items[(at - 1) / 2]); at = (at - 1) / 2)
        q->items[at] = q->items[(at - 1) / 2];
    q->items[at] = item;
}

static off_ranked pop(queue *q) {
    off_ranked top = q->items[0], last = q->items[--q->count];
    int32_t at = 0;
    for (int32_t child = 1; child < q->count; at = child, child = 2 * child + 1) {
        child += child + 1 < q->count && off_ranked_before(q->items[child + 1], q->items[child]);
        if (!off_ranked_before(q->items[child], last))
            break;
        q->items[at] = q->items[child];
    }
    q->items[at] = last;
    return top;
}

/* The offsets between which a copy may be issued. */
typedef struct window {
    int32_t from, until;
} window;

static window window_of(const off_gap *gap, const off_move *move, off_direction direction) {
    if (direction == OFF_OUT)
        return (window){gap->store_from, (int32_t)off_min(move->release, gap->store_until)};
    return (window){move->fetch, off_latest_fetch(gap)};
}

/* Lists the lane's copies by the tick at which they may first be issued. */
static int32_t list_arrivals(off_scheduler *s, off_tier tier, off_direction direction) {
    int32_t count = 0;
    for (int32_t m = 0; m < s->moves->count; m++) {
        const off_move *move = &s->moves->items[m];
        const off_gap *gap = &s->problem->gaps[move->gap];
        if (s->moves->tiers[gap->buffer] == (int)tier && off_move_copies(move, s->problem, direction))
            s->order[count++] =
                (off_ranked){off_wrap(gap->first + window_of(gap, move, direction).from, s->problem->tick_count), m};
    }
    off_sort_ranked(s->order, count);
    return count;
}

/* Plays two steps: what the second decides, with the first's backlog, overwrites what the first did. */
static void dispatch_lane(off_scheduler *s, off_tier tier, off_direction direction) {
    const off_problem *problem = s->problem;
    const double *times_s = direction == OFF_OUT ? s->timeline->arrival_s : s->timeline->freed_s;
    int32_t ticks = problem->tick_count, count = list_arrivals(s, tier, direction), next = 0, issued_at = 0, rank = 0;
    queue waiting = {s->heap, 0};
    double free_s = 0;
    for (int32_t position = 0; count && position < 2 * ticks; position++) {
        next = position == ticks ? 0 : next;
        for (; next < count && s->order[next].key == off_wrap(position, ticks); next++) {
            const off_move *move = &s->moves->items[s->order[next].item];
            window w = window_of(&problem->gaps[move->gap], move, direction);
            push(&waiting, (off_ranked){position + w.until - w.from, s->order[next].item});
        }
        if (!waiting.count)
            continue;
        double now_s = off_time_at(times_s, s->timeline->period_s, ticks, position);
        double then_s = off_time_at(times_s, s->timeline->period_s, ticks, position + 1);
        while (waiting.count && (free_s < then_s || waiting.items[0].key <= position)) {
            off_ranked job = pop(&waiting);
            off_move *move = &s->moves->items[job.item];
            const off_gap *gap = &problem->gaps[move->gap];
            window w = window_of(gap, move, direction);
            int32_t origin = (int32_t)job.key - w.until;
            issued_at = (int32_t)off_max(issued_at, origin + w.from);
            s->offsets[job.item] = issued_at - origin;
            move->rank[direction] = rank++;
            free_s = (free_s > now_s ? free_s : now_s) +
                     off_copy_s(&problem->profile->links[tier], direction, off_gap_bytes(problem, gap)) *
                         off_tier_slowdown(tier, s->slowdown);
            if (job.key <= position && free_s > then_s)
                free_s = then_s; /* Compute would wait for it. */
        }
    }
}

void off_dispatch(off_scheduler *scheduler, off_direction direction) {
    for (int tier = 0; tier < OFF_TIERS; tier++)
        dispatch_lane(scheduler, (off_tier)tier, direction);
    for (int32_t m = 0; m < scheduler->moves->count; m++) {
        off_move *move = &scheduler->moves->items[m];
        if (!off_move_copies(move, scheduler->problem, direction))
            continue;
        bool tied = move->twin >= 0 && (direction == OFF_IN || scheduler->moves->items[move->twin].stores);
        *(direction == OFF_OUT ? &move->store : &move->fetch) =
            (int32_t)off_min(scheduler->offsets[m], scheduler->offsets[tied ? move->twin : m]);
    }
}
