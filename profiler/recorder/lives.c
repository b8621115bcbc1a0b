/* Turns the recorded events into buffers with lives and uses. */
#include "profiler/recorder/trace.h"

#include "base/numbers.h"
#include "runtime/core/runtime.h"

#include <stdlib.h>
#include <string.h>

typedef struct life {
    const off_traced_step *source; /* the step whose events describe it; NULL if none mentions it */
    int32_t born;                  /* as a tick of the profile, or -1 */
    bool ends;
    OFF_ARRAY(off_use) uses;
    OFF_ARRAY(int32_t) deaths;
} life;

typedef struct merger {
    const off_trace *trace;
    const off_traced_step *reference;
    int32_t tick_count;
    life *lives;     /* by slot */
    bool *has_birth; /* by tick of the profile: an activation is born there */
} merger;

/* `first` and `last` count the reference's ticks, of which the first is the profile's last. */
static bool add_use(life *buffer, int32_t first, int32_t last, bool writes, int32_t tick_count) {
    if (first == 0 && !OFF_PUSH(buffer->uses, (off_use){tick_count - 1, tick_count - 1, writes}))
        return false;
    return last == 0 || OFF_PUSH(buffer->uses, (off_use){first == 0 ? 0 : first - 1, last - 1, writes});
}

/* The reference describes every buffer that it mentions. Another step adds only activations that were too small to
 * count in the reference. */
static bool claims(merger *m, const off_traced_step *step, const off_event *event, int32_t tick) {
    life *buffer = &m->lives[event->slot];
    bool birth = event->kind == OFF_BORN && m->trace->slots.items[event->slot].kind == OFFRT_ACTIVATION;
    if (!buffer->source &&
        (step == m->reference || (birth && !m->has_birth[tick] && !m->trace->slots.items[event->slot].is_result)))
        buffer->source = step;
    m->has_birth[tick] |= birth && buffer->source == step;
    return buffer->source == step;
}

static bool take_events(merger *m, const off_traced_step *step, const int32_t *matches) {
    for (size_t e = 0; e < step->events.count; e++) {
        const off_event *event = &step->events.items[e];
        int32_t first = matches[event->first], last = matches[event->last];
        if (first == OFF_NO_MATCH || last == OFF_NO_MATCH || event->kind == OFF_TOUCHED)
            continue;
        int32_t tick = off_rotated(first, m->tick_count);
        life *buffer = &m->lives[event->slot];
        if (!claims(m, step, event, tick))
            continue;
        if (event->kind == OFF_BORN && buffer->born < 0)
            buffer->born = tick;
        if (event->kind == OFF_BORN || event->kind == OFF_DIED)
            buffer->ends = event->kind == OFF_DIED;
        if (event->kind == OFF_DIED ? !OFF_PUSH(buffer->deaths, tick)
                                    : !add_use(buffer, first, last, event->kind != OFF_READ, m->tick_count))
            return false;
    }
    return true;
}

static bool take_step(merger *m, const off_traced_step *step) {
    int32_t *matches = calloc(step->ticks.count + 1, sizeof *matches), cursor = 0;
    for (size_t t = 0; matches && t < step->ticks.count; t++)
        matches[t] = off_trace_align(m->reference, &cursor, &step->ticks.items[t]);
    bool taken = matches && take_events(m, step, matches);
    free(matches);
    return taken;
}

static int by_first(const void *left, const void *right) {
    const off_use *a = left, *b = right;
    return a->first != b->first ? a->first - b->first : a->last - b->last;
}

/* Sorts the uses and makes them disjoint. Overlaps come only from the one-interval write that marks a birth, and that
 * write keeps a use to itself, as the step model wants. */
static int32_t tidy_uses(off_use *uses, size_t count) {
    int32_t kept = 0;
    if (count)
        qsort(uses, count, sizeof *uses, by_first);
    for (size_t u = 0; u < count; u++) {
        off_use use = uses[u];
        if (kept && use.first <= uses[kept - 1].last) {
            uses[kept - 1].writes |= use.writes && use.last <= uses[kept - 1].last;
            use.first = uses[kept - 1].last + 1;
        }
        if (use.first <= use.last)
            uses[kept++] = use;
    }
    return kept;
}

/* From its birth to the last thing that happens to it. The instance born in this step may die in the next, in which
 * case the death on record is that of its predecessor. */
static int32_t span_of(const life *buffer, const off_buffer *out, int32_t tick_count) {
    int32_t span = 1;
    bool death_wraps = false;
    for (size_t d = 0; d < buffer->deaths.count; d++) {
        int32_t death = buffer->deaths.items[d];
        span = (int32_t)off_max(span, (death - out->born + tick_count) % tick_count + 1);
        death_wraps |= death < out->born || death == tick_count - 1;
    }
    for (int32_t u = 0; u < out->use_count; u++) {
        const off_use *use = &out->uses[u];
        span = (int32_t)off_max(span, (use->first - out->born + tick_count) % tick_count + use->last - use->first + 1);
    }
    return out->born < 0 || !(buffer->ends || death_wraps) ? tick_count : (int32_t)off_min(span, tick_count);
}

bool off_slot_has_origin(const off_slot *slot) {
    return slot->holder ? slot->holder->origin != NULL : slot->had_origin;
}

static bool emit(const off_slot *slot, life *buffer, off_step *step) {
    bool exists = slot->kind == OFFRT_ACTIVATION ? buffer->born >= 0 : buffer->source || slot->holder || slot->was_held;
    const off_use *uses = buffer->uses.items;
    if (!exists || (slot->is_result && (slot->is_unfit || buffer->uses.count != 2 || uses[0].first != buffer->born ||
                                        uses[1].first <= buffer->born + 1)))
        return true;
    off_buffer *out = &step->buffers[step->buffer_count++];
    *out = (off_buffer){.kind = slot->kind,
                        .name = strdup(slot->name),
                        .size_bytes = slot->size_bytes,
                        .born = buffer->born,
                        .uses = buffer->uses.items,
                        .use_count = tidy_uses(buffer->uses.items, buffer->uses.count)};
    buffer->uses.items = NULL;
    out->span = span_of(buffer, out, step->tick_count);
    out->in_file = off_slot_has_origin(slot) && off_is_frozen(out);
    if (slot->is_result)
        out->recipe = (off_recipe){.lead_ticks = 1, .due_ticks = out->span - 1, .by_script = true};
    return out->name;
}

offrt_status off_trace_merge_buffers(const off_trace *trace, const off_traced_step *reference, off_step *step,
                                     offrt_error *err) {
    size_t slot_count = trace->slots.count;
    merger m = {trace, reference, step->tick_count, calloc(slot_count + 1, sizeof(life)),
                calloc((size_t)step->tick_count, sizeof(bool))};
    step->buffers = calloc(slot_count + 1, sizeof *step->buffers);
    int32_t *buffer_ids = calloc(slot_count + 1, sizeof *buffer_ids);
    bool ok = m.lives && m.has_birth && step->buffers && buffer_ids;
    for (size_t slot = 0; ok && slot < slot_count; slot++)
        m.lives[slot].born = -1;
    ok = ok && take_step(&m, reference);
    for (size_t s = 0; ok && s + 1 < trace->steps.count; s++)
        ok = &trace->steps.items[s] == reference || take_step(&m, &trace->steps.items[s]);
    for (size_t slot = 0; m.lives && slot < slot_count; slot++) {
        int32_t id = step->buffer_count;
        ok = ok && emit(&trace->slots.items[slot], &m.lives[slot], step);
        if (ok)
            buffer_ids[slot] = id < step->buffer_count ? id : -1;
        free(m.lives[slot].uses.items);
        free(m.lives[slot].deaths.items);
    }
    free(m.lives);
    free(m.has_birth);
    offrt_status status = ok ? off_trace_merge_trials(trace, reference, buffer_ids, step, err) : off_no_memory(err);
    free(buffer_ids);
    return status;
}
