#include "planner/rewrite/cycles.h"

#include "base/numbers.h"

#include <string.h>

#define LONGEST_PERIOD 512
/* A cycle is laid out as its first round, one that repeats, and its last. */
#define LEAST_ROUNDS 3
/* Shorter runs, such as the two passes of classifier-free guidance, may be part of a longer cycle. */
#define SURE_ROUNDS 5
/* A script with more stretches than this to a round keeps to no order that is worth following. */
#define MOST_STRETCHES 64

typedef struct finder {
    const int32_t *calls;
    int32_t call_count;
    off_stretch *loops; /* by the call at which each starts */
    bool *taken;        /* by call: it is in a loop */
} finder;

static bool same_calls(const int32_t *calls, int32_t a, int32_t b, int32_t count) {
    return memcmp(calls + a, calls + b, (size_t)count * sizeof *calls) == 0;
}

static bool is_free_round(const finder *f, int32_t at, int32_t model, int32_t period) {
    return at + period <= f->call_count && same_calls(f->calls, at, model, period) &&
           !memchr(f->taken + at, true, (size_t)period);
}

/* Takes every run of the calls at `model`, however short: the next prompt may end after a single token. */
static void take_runs(finder *f, int32_t model, int32_t period) {
    for (int32_t at = 0; at < f->call_count;) {
        int32_t first = at;
        for (; is_free_round(f, at, model, period); at += period)
            memset(f->taken + at, true, (size_t)period);
        if (at > first)
            f->loops[first] = (off_stretch){first, period, (at - first) / period, true};
        else
            at++;
    }
}

/* Shorter periods come first, so that of nested cycles it is the inner one that is found. */
static void find_loops(finder *f, int32_t least_rounds) {
    for (int32_t period = 1; period <= LONGEST_PERIOD && period * least_rounds <= f->call_count; period++)
        for (int32_t at = period, run = 0; at < f->call_count; at++) {
            bool repeats = !f->taken[at] && !f->taken[at - period] && f->calls[at] == f->calls[at - period];
            run = repeats ? run + 1 : 0;
            if (run == period * (least_rounds - 1)) {
                take_runs(f, at + 1 - run - period, period);
                run = 0;
            }
        }
}

/* Whatever their counts. */
static bool alike(const int32_t *calls, const off_stretch *a, const off_stretch *b, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (a[i].loops != b[i].loops || a[i].period != b[i].period ||
            !same_calls(calls, a[i].first, b[i].first, a[i].period))
            return false;
    return true;
}

static void keep_higher_counts(off_stretch *kept, const off_stretch *dropped, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        kept[i].count = (int32_t)off_max(kept[i].count, dropped[i].count);
}

/* The list has just grown by one. If it now ends in two like rounds with a loop in them, the second goes. */
static int32_t drop_second_round(const int32_t *calls, off_stretch *list, int32_t count) {
    bool has_loop = false;
    for (int32_t length = 1; length <= MOST_STRETCHES && 2 * length <= count; length++) {
        off_stretch *second = list + count - length;
        has_loop |= second->loops;
        if (has_loop && alike(calls, second - length, second, length)) {
            keep_higher_counts(second - length, second, length);
            return count - length;
        }
    }
    return count;
}

/* The step is a cycle itself, so an end that repeats the beginning is left out. */
static int32_t drop_wrap(const int32_t *calls, off_stretch *list, int32_t count) {
    for (int32_t period = 1; period < count && period <= LONGEST_PERIOD; period++)
        if (alike(calls, list, list + period, count - period)) {
            for (int32_t i = period; i < count; i++)
                keep_higher_counts(&list[i % period], &list[i], 1);
            return period;
        }
    return count;
}

static int32_t drop_duplicates(const int32_t *calls, off_stretch *list, int32_t count) {
    int32_t kept = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t earlier = 0;
        while (earlier < kept && !alike(calls, &list[earlier], &list[i], 1))
            earlier++;
        if (earlier == kept)
            list[kept++] = list[i];
        keep_higher_counts(&list[earlier], &list[i], 1);
    }
    return kept;
}

int32_t off_find_stretches(const int32_t *calls, int32_t call_count, off_stretch *stretches) {
    off_pool pool = {0};
    finder f = {.calls = calls, .call_count = call_count};
    int32_t count = -1;
    if (OFF_TAKE(&pool, f.loops, call_count) && OFF_TAKE(&pool, f.taken, call_count)) {
        find_loops(&f, SURE_ROUNDS);
        find_loops(&f, LEAST_ROUNDS);
        count = 0;
        for (int32_t at = 0; at < call_count;) {
            off_stretch next = stretches[count++] = f.taken[at] ? f.loops[at] : (off_stretch){at, 1, 1, false};
            at += next.period * next.count;
            count = drop_second_round(calls, stretches, count);
        }
        count = drop_wrap(calls, stretches, count);
        count = count > MOST_STRETCHES ? drop_duplicates(calls, stretches, count) : count;
    }
    off_pool_free(&pool);
    return count;
}

/* A call of the profile, and the tick at which the new step has it. */
typedef struct placed_call {
    int32_t first, end, to;
} placed_call;

typedef struct layout {
    const off_profile *profile;
    placed_call *calls;
    int32_t call_count;
    int64_t tick_count;
    off_repeats cycles;
} layout;

static void place_round(layout *l, off_stretch stretch) {
    const off_step *step = &l->profile->step;
    for (int32_t c = stretch.first; c < stretch.first + stretch.period && l->tick_count < OFF_MAX_TICKS; c++) {
        placed_call call = {step->calls[c], off_call_end(step, step->calls[c]), (int32_t)l->tick_count};
        l->calls[l->call_count++] = call;
        l->tick_count += call.end - call.first;
    }
}

/* The first round takes over from what came before, and the last makes way for what follows. A loop that is the whole
 * step needs neither. */
static void place_stretch(layout *l, off_stretch stretch, bool alone) {
    place_round(l, stretch);
    if (alone || stretch.count < LEAST_ROUNDS || l->cycles.count == OFF_MAX_REPEATS)
        return;
    int32_t first = (int32_t)l->tick_count;
    place_round(l, stretch);
    l->cycles.items[l->cycles.count++] = (off_repeat){first, (int32_t)l->tick_count, stretch.count - 2};
    place_round(l, stretch);
}

static void copy_ticks(const layout *l, off_profile *out) {
    const off_profile *from = l->profile;
    for (const placed_call *call = l->calls; call < l->calls + l->call_count; call++) {
        size_t count = (size_t)(call->end - call->first);
        memcpy(out->step.ticks + call->to, from->step.ticks + call->first, count * sizeof(off_tick));
        memcpy(out->intervals + call->to, from->intervals + call->first, count * sizeof(off_interval));
    }
    out->step.ticks[out->step.tick_count - 1] = from->step.ticks[from->step.tick_count - 1];
    out->intervals[out->step.tick_count - 1] = from->intervals[from->step.tick_count - 1];
}

/* Counts the buffer's uses in the new step, and lists them unless `uses` is NULL. */
static int32_t place_uses(const layout *l, const off_buffer *buffer, off_use *uses) {
    int32_t count = 0;
    for (const placed_call *call = l->calls; call < l->calls + l->call_count; call++)
        for (int32_t u = 0; u < buffer->use_count; u++) {
            int32_t first = (int32_t)off_max(buffer->uses[u].first, call->first);
            int32_t last = (int32_t)off_min(buffer->uses[u].last, call->end - 1), shift = call->to - call->first;
            if (first <= last && uses)
                uses[count] = (off_use){first + shift, last + shift, false};
            count += first <= last;
        }
    return count;
}

static offrt_status copy_buffers(const layout *l, off_pool *pool, off_step *out, offrt_error *err) {
    for (int32_t b = 0; b < out->buffer_count; b++) {
        const off_buffer *from = &l->profile->step.buffers[b];
        off_buffer *to = &out->buffers[b];
        *to = *from;
        to->span = out->tick_count;
        if (!OFF_TAKE(pool, to->uses, place_uses(l, from, NULL)))
            return off_no_memory(err);
        to->use_count = place_uses(l, from, to->uses);
    }
    return OFFRT_OK;
}

offrt_status off_lay_out_calls(const off_profile *profile, off_pool *pool, off_profile *out, offrt_error *err) {
    const off_step *step = &profile->step;
    layout l = {.profile = profile};
    off_stretch *stretches;
    OFF_TAKE(pool, stretches, step->call_count);
    OFF_TAKE(pool, l.calls, LEAST_ROUNDS * step->call_count);
    int32_t count = pool->failed ? -1 : off_find_stretches(step->calls, step->call_count, stretches);
    if (count < 0)
        return off_no_memory(err);
    for (int32_t s = 0; s < count; s++)
        place_stretch(&l, stretches[s], count == 1);
    if (!l.tick_count || l.tick_count >= OFF_MAX_TICKS)
        return off_fail(err, OFFRT_INVALID,
                        "the script's calls cannot be laid out in a step of 1 to %d ticks; record fewer of them",
                        OFF_MAX_TICKS);
    *out = *profile;
    out->step.tick_count = (int32_t)l.tick_count + 1;
    out->step.cycles = l.cycles;
    out->step.calls = NULL;
    out->step.call_count = 0;
    OFF_TAKE(pool, out->step.ticks, out->step.tick_count);
    OFF_TAKE(pool, out->intervals, out->step.tick_count);
    OFF_TAKE(pool, out->step.buffers, step->buffer_count);
    if (pool->failed)
        return off_no_memory(err);
    copy_ticks(&l, out);
    return copy_buffers(&l, pool, &out->step, err);
}
