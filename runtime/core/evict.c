/* Chooses the buffers that make way when room is short, by the ranks that the mode gives them. */
#include "runtime/core/runtime.h"

#include <stdlib.h>

typedef struct candidate {
    offrt_buffer *buffer;
    int64_t rank, tie; /* the highest goes first */
} candidate;

typedef OFF_ARRAY(candidate) candidates;

int64_t off_rank_by_kind(const offrt *rt, const offrt_buffer *buffer, int32_t horizon) {
    static const int64_t ranks[] = {[OFFRT_STATE] = 3, [OFFRT_ACTIVATION] = 2, [OFFRT_GRADIENT] = 1};
    (void)rt, (void)horizon;
    return ranks[buffer->kind];
}

/* A pass visits parameters in turn, so of equal ones those that it has just left go first. Of anything else the oldest
 * go, since backward takes activations in reverse. */
static bool list_candidates(const offrt *rt, int32_t horizon, candidates *list) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        int64_t rank = off_is_idle(rt, buffer) ? rt->mode->rank(rt, buffer, horizon) : OFF_STAYS;
        int64_t place = (int64_t)list->count;
        if (rank != OFF_STAYS &&
            !OFF_PUSH(*list, (candidate){buffer, rank, buffer->kind == OFFRT_PARAMETER ? place : -place}))
            return false;
    }
    return true;
}

static bool goes_before(const candidate *a, const candidate *b) {
    return a->rank != b->rank ? a->rank > b->rank : a->tie > b->tie;
}

static void sift_down(candidate *heap, size_t count, size_t at) {
    candidate moving = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && goes_before(&heap[child + 1], &heap[child]);
        if (!goes_before(&heap[child], &moving))
            break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

/* Off the plan this runs at most ticks, for a few buffers among thousands, so it takes them from a heap instead of
 * sorting all. Returns how many it has put at the end of the list, where the last goes first. */
static size_t choose(offrt *rt, candidates *list, int64_t missing_bytes) {
    size_t left = list->count, chosen = 0;
    for (size_t at = left / 2; at-- > 0;)
        sift_down(list->items, left, at);
    while (left && missing_bytes > 0) {
        candidate top = list->items[0];
        list->items[0] = list->items[--left];
        sift_down(list->items, left, 0);
        if (top.buffer->residency != OFF_FETCHING &&
            (rt->client.inspect(rt->client.user, top.buffer->tag) & OFFRT_PINNED))
            continue;
        missing_bytes -= top.buffer->size_bytes;
        list->items[list->count - ++chosen] = top;
    }
    return chosen;
}

offrt_status off_evict(offrt *rt, int64_t missing_bytes, int32_t horizon, offrt_error *err) {
    if (missing_bytes <= 0)
        return OFFRT_OK;
    candidates list = {0};
    offrt_status status = list_candidates(rt, horizon, &list) ? OFFRT_OK : off_no_memory(err);
    size_t count = status == OFFRT_OK ? choose(rt, &list, missing_bytes) : 0;
    for (size_t i = 1; status == OFFRT_OK && i <= count; i++)
        status = off_store(rt, list.items[list.count - i].buffer, err);
    for (size_t i = 1; status == OFFRT_OK && i <= count; i++) {
        offrt_buffer *buffer = list.items[list.count - i].buffer;
        rt->schedule.behind |= buffer->slot != OFF_NO_SLOT;
        status = off_release(rt, buffer, err);
    }
    rt->stats.shed_count += (int64_t)count;
    free(list.items);
    return status;
}
