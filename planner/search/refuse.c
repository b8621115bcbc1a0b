/* Says what forces the smallest feasible limit. */
#include "base/size.h"
#include "planner/search/search.h"

#include <stdio.h>
#include <string.h>

typedef enum reason { IN_USE, KEPT, NO_ROOM, TOO_SMALL, AWAY } reason;

typedef struct group {
    int64_t bytes;
    int32_t count;
    const off_buffer *largest;
} group;

static bool covers(const off_problem *problem, const off_gap *gap, int32_t until, int32_t tick) {
    return off_wrap(tick - gap->first, problem->tick_count) < until;
}

/* `move` is the first move of this buffer or of a later one. */
static reason reason_for(const off_problem *problem, const off_moves *moves, const off_move *move, int32_t b,
                         int32_t tick, bool open_may_go) {
    if (problem->profile->step.buffers[b].size_bytes < OFF_MIN_BUFFER_BYTES)
        return TOO_SMALL;
    for (; move < moves->items + moves->count && problem->gaps[move->gap].buffer == b; move++)
        if (covers(problem, &problem->gaps[move->gap], problem->gaps[move->gap].length, tick))
            return covers(problem, &problem->gaps[move->gap], move->fetch, tick) ? AWAY : KEPT;
    for (const off_gap *gap = problem->gaps + problem->first_gap[b]; gap < problem->gaps + problem->first_gap[b + 1];
         gap++)
        if (covers(problem, gap, gap->length, tick) && gap->rule == OFF_REDO)
            return AWAY;
        else if (covers(problem, gap, gap->length, tick))
            return gap->rule == OFF_STAY || !open_may_go || !covers(problem, gap, off_latest_fetch(gap), tick)
                       ? KEPT
                       : NO_ROOM;
    return IN_USE;
}

static void describe_buffers(const off_problem *problem, const off_moves *moves, int32_t tick, bool open_may_go,
                             char *text, size_t size) {
    static const char *const wording[AWAY] = {"in use", "kept by the policy",
                                              "with no room in a tier (raise --host-limit or free disk space)",
                                              "too small to move"};
    const off_step *step = &problem->profile->step;
    group groups[AWAY + 1] = {{0}};
    const off_move *move = moves->items;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        while (move < moves->items + moves->count && problem->gaps[move->gap].buffer < b)
            move++;
        if (!off_buffer_alive(step, buffer, tick))
            continue;
        group *g = &groups[reason_for(problem, moves, move, b, tick, open_may_go)];
        g->bytes += buffer->size_bytes;
        g->count++;
        g->largest = g->largest && g->largest->size_bytes >= buffer->size_bytes ? g->largest : buffer;
    }
    for (int r = 0; r < AWAY; r++) {
        const group *g = &groups[r];
        size_t used = strlen(text);
        if (g->largest)
            snprintf(text + used, size - used, "\n  %10s  %d buffer%s %s: %s '%.60s'%s", off_size(g->bytes).text,
                     g->count, g->count > 1 ? "s" : "", wording[r], off_buffer_kind_names[g->largest->kind],
                     g->largest->name, g->count > 1 ? " and others" : "");
    }
}

offrt_status off_refuse(const off_variant *variant, const off_moves *leanest, const int64_t *bytes, off_goal goal,
                        offrt_error *err) {
    const off_problem *problem = &variant->problem;
    const off_step *step = &problem->profile->step;
    int32_t worst = 0;
    for (int32_t t = 1; t < problem->tick_count; t++)
        worst = bytes[t] > bytes[worst] ? t : worst;
    int64_t least_bytes = off_max(bytes[worst], problem->setup_peak_bytes);
    int32_t redone = variant->recomputed[worst];
    char cause[800];
    if (least_bytes > bytes[worst]) {
        snprintf(cause, sizeof cause, "The script takes that much to set itself up, before its first step");
    } else {
        snprintf(
            cause, sizeof cause,
            "Tick %d (%s '%.60s') needs%s%.60s%s:\n  %10s  outside the allocator, with slack\n  %10s  unmanaged: "
            "temporaries and small tensors",
            off_variant_origin(variant, worst), off_tick_kind_names[step->ticks[worst].kind], step->ticks[worst].label,
            redone < 0 ? "" : ", to recompute '", redone < 0 ? "" : step->buffers[redone].name, redone < 0 ? "" : "'",
            off_size(step->base_bytes + step->slack_bytes).text, off_size(step->ticks[worst].unmanaged_bytes).text);
        describe_buffers(problem, leanest, worst, goal.open_may_go, cause, sizeof cause);
    }
    return off_fail(err, OFFRT_OVER_LIMIT, "a limit of %s is too low: %s %s (--limit %lld, or --limit min). %s",
                    off_size(goal.limit_bytes).text,
                    goal.open_may_go ? "the smallest feasible one is" : "this policy reaches a peak of",
                    off_size(least_bytes).text, (long long)least_bytes, cause);
}
