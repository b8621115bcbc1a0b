/* Works out what a step needs with inputs of another size than any on record, from passes of two sizes that are.
 *
 * Memory is a sum of parts that are constant, linear or quadratic in the input. So between two sizes a straight line
 * lies above it, and beyond the larger one the growth between the two tells which power it follows. */
#include "profiler/recorder/trace.h"

#include "base/numbers.h"
#include "base/size.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Sizes this far apart show a power well, and ones closer than the second figure do not show it at all. */
#define GOOD_RATIO 1.5
#define LEAST_RATIO 1.1
#define MARGIN 1.02 /* for padding, which makes sizes rise in stairs */

enum { UNMANAGED, GROWTH, INPUT, SAVED, FIGURES };
enum { LOW, HIGH, ENDS };

/* A tick of a pass, whichever pass and step. For each end it has the most of each figure with up to that much input. */
typedef struct place {
    int64_t bytes[ENDS][FIGURES];
} place;

typedef struct model {
    int64_t ends[ENDS], wanted_bytes;
    off_names keys;
    OFF_ARRAY(place) places;
    int32_t *ordinals; /* by label and kind: how many such ticks the pass has had */
    size_t ordinal_count;
} model;

/* Goes through a step's ticks. Those before its first forward tick are its head, and go by the first pass's input. */
typedef struct walk {
    const off_traced_step *step;
    int32_t tick, first_forward;
    int64_t input_bytes;
} walk;

static walk begin_walk(const off_traced_step *step) {
    int32_t first = off_pass_start(step, 0);
    return (walk){step, -1, first, first == OFF_NO_MATCH ? 0 : step->ticks.items[first].input_bytes};
}

static bool starts_pass(const walk *w) {
    const off_traced_tick *tick = &w->step->ticks.items[w->tick];
    return w->tick == w->first_forward || (w->tick && tick->pass != tick[-1].pass);
}

static bool advance(walk *w) {
    if ((size_t)++w->tick == w->step->ticks.count)
        return false;
    if (starts_pass(w))
        w->input_bytes = w->step->ticks.items[w->tick].input_bytes;
    return true;
}

/* The input on record that is nearest to a size, on one side of it or equal. 0 if there is none. */
static int64_t nearest(const off_trace *trace, int64_t bytes, bool above) {
    int64_t best = 0;
    for (size_t s = OFF_STAGE_DISCOVERY; s + 1 < trace->steps.count; s++)
        for (walk w = begin_walk(&trace->steps.items[s]); advance(&w);)
            if (w.input_bytes && (above ? w.input_bytes >= bytes && (!best || w.input_bytes < best)
                                        : w.input_bytes <= bytes && w.input_bytes > best))
                best = w.input_bytes;
    return best;
}

static void choose_ends(const off_trace *trace, model *m) {
    int64_t least = nearest(trace, 0, true), most = nearest(trace, INT64_MAX, false), *ends = m->ends;
    if (m->wanted_bytes > most) {
        ends[LOW] = off_max(nearest(trace, (int64_t)((double)most / GOOD_RATIO), false), least);
        ends[HIGH] = most;
    } else if (m->wanted_bytes < least) {
        ends[LOW] = least;
        ends[HIGH] = nearest(trace, off_min((int64_t)((double)least * GOOD_RATIO), most), true);
    } else {
        ends[LOW] = nearest(trace, m->wanted_bytes, false);
        ends[HIGH] = nearest(trace, m->wanted_bytes, true);
    }
}

/* NULL if memory ran out. */
static place *place_of(model *m, const walk *w) {
    const off_traced_tick *tick = &w->step->ticks.items[w->tick];
    for (size_t i = 0; (!w->tick || starts_pass(w)) && i < m->ordinal_count; i++)
        m->ordinals[i] = 0;
    char key[64];
    snprintf(key, sizeof key, "%d %d %d %d", (int)tick->kind, tick->label, w->tick < w->first_forward,
             m->ordinals[(size_t)tick->label * OFF_TICK_KINDS + tick->kind]++);
    int32_t index = off_names_add(&m->keys, key);
    if (index < 0 || ((size_t)index == m->places.count && !OFF_PUSH(m->places, (place){0})))
        return NULL;
    return &m->places.items[index];
}

static bool take_step(model *m, const off_traced_step *step) {
    for (walk w = begin_walk(step); advance(&w);) {
        const off_traced_tick *tick = &step->ticks.items[w.tick];
        const int64_t bytes[FIGURES] = {tick->unmanaged_bytes, tick->growth_bytes, tick->input_bytes,
                                        tick->saved_bytes};
        place *at = place_of(m, &w);
        if (!at)
            return false;
        for (int end = 0; end < ENDS; end++)
            for (int f = 0; w.input_bytes <= m->ends[end] && f < FIGURES; f++)
                at->bytes[end][f] = off_max(at->bytes[end][f], bytes[f]);
    }
    return true;
}

/* `low` is 0 where the smaller pass had no such tick, or saved a tensor there that was too small to count. */
static double estimate(const model *m, double low, double high) {
    double from = (double)m->ends[LOW], to = (double)m->ends[HIGH], wanted = (double)m->wanted_bytes;
    bool shows_power = to >= LEAST_RATIO * from;
    if (wanted == to || (low == high && (shows_power || wanted < to)))
        return high;
    double power = !shows_power ? 2 : low > 0 ? log(high / low) / log(to / from) : 1;
    if (wanted > to)
        return MARGIN * high * pow(wanted / to, fmin(fmax(power, 1), 2));
    low = low > 0 ? low : high * from / to;
    if (wanted < from)
        return shows_power && power * MARGIN >= 1 ? fmin(MARGIN * low * wanted / from, low) : low;
    return fmin(MARGIN * (low + (high - low) * (wanted - from) / (to - from)), high);
}

/* Without evidence, the merged figure grows with the input. */
static int64_t resized(const model *m, const place *at, int figure, int64_t merged_bytes) {
    double high = (double)at->bytes[HIGH][figure], growth = fmax((double)m->wanted_bytes / (double)m->ends[HIGH], 1);
    double bytes = high > 0 ? estimate(m, (double)at->bytes[LOW][figure], high) : (double)merged_bytes * growth;
    return (int64_t)fmin(ceil(bytes), (double)OFF_MAX_BYTES);
}

static void resize_activation(const model *m, const place *at, off_buffer *buffer) {
    int64_t size_bytes = resized(m, at, SAVED, buffer->size_bytes);
    double scale = (double)size_bytes / (double)buffer->size_bytes;
    buffer->size_bytes = size_bytes;
    buffer->recipe.compute_s *= scale;
    buffer->recipe.scratch_bytes = (int64_t)((double)buffer->recipe.scratch_bytes * scale);
}

/* The head comes before the step's size is known, and holds the outputs of the step before, so it never shrinks. */
static bool apply(model *m, const off_traced_step *reference, bool beyond, off_buffer *const *born,
                  off_profile *profile) {
    double time_scale = 1;
    for (walk w = begin_walk(reference); advance(&w);) {
        const place *at = place_of(m, &w);
        if (!at)
            return false;
        if (starts_pass(&w) && w.input_bytes) /* Another model's pass may have the same input at every size. */
            time_scale = (double)resized(m, at, INPUT, w.input_bytes) / (double)w.input_bytes;
        bool in_head = w.tick < w.first_forward;
        if (in_head && !beyond)
            continue;
        int32_t t = off_rotated(w.tick, profile->step.tick_count);
        off_tick *tick = &profile->step.ticks[t];
        tick->unmanaged_bytes = resized(m, at, UNMANAGED, tick->unmanaged_bytes);
        tick->growth_bytes = resized(m, at, GROWTH, tick->growth_bytes);
        tick->input_bytes = starts_pass(&w) ? m->wanted_bytes : resized(m, at, INPUT, tick->input_bytes);
        if (born[t])
            resize_activation(m, at, born[t]);
        if (profile->intervals[t].phase <= OFF_PHASE_BACKWARD)
            profile->intervals[t].compute_s *= time_scale;
    }
    return true;
}

offrt_status off_trace_resize(const off_trace *trace, const off_traced_step *reference, int64_t input_bytes,
                              off_profile *profile, offrt_error *err) {
    off_step *step = &profile->step;
    model m = {.wanted_bytes = input_bytes, .ordinal_count = trace->labels.texts.count * OFF_TICK_KINDS};
    choose_ends(trace, &m);
    if (!m.ends[HIGH])
        return OFFRT_OK;
    m.ordinals = calloc(m.ordinal_count, sizeof *m.ordinals);
    off_buffer **born = calloc((size_t)step->tick_count, sizeof *born);
    bool ok = m.ordinals && born;
    for (off_buffer *buffer = step->buffers; ok && buffer < step->buffers + step->buffer_count; buffer++)
        if (buffer->kind == OFFRT_ACTIVATION)
            born[buffer->born] = buffer;
    for (size_t s = OFF_STAGE_DISCOVERY; ok && s + 1 < trace->steps.count; s++)
        ok = take_step(&m, &trace->steps.items[s]);
    ok = ok && apply(&m, reference, input_bytes > m.ends[HIGH], born, profile);
    free(born);
    free(m.ordinals);
    free(m.places.items);
    off_names_free(&m.keys);
    return ok ? OFFRT_OK : off_no_memory(err);
}
