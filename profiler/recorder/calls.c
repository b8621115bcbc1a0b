#include "profiler/recorder/calls.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

/* Where the data decides which modules run, as in a mixture of experts, hardly two calls are the same. */
#define MOST_VARIANTS 4
#define MOST_DIFFERENT 4096

/* One call as the trace has it, without its save ticks: whether gradients are recorded makes no difference to a plan.
 */
typedef struct instance {
    off_call call;
    int32_t *tick_of; /* for each of its traced ticks */
    bool slowed;      /* by the search for its uses */
} instance;

static void free_call(off_call *call) {
    free(call->ticks.items);
    free(call->uses.items);
}

/* Saved activations get no buffers, so those that are on the device count as temporaries. */
static bool take_ticks(instance *in, const off_traced_step *step, int32_t first) {
    for (size_t t = (size_t)first; t < step->ticks.count; t++) {
        const off_traced_tick *from = &step->ticks.items[t];
        int64_t peak_bytes = from->unmanaged_bytes + from->activation_bytes;
        int64_t held_bytes = off_max(peak_bytes - from->growth_bytes, 0);
        off_call_tick tick = {.kind = t == (size_t)first ? OFFRT_TICK_FORWARD : from->kind,
                              .label = from->label,
                              .held_bytes = held_bytes,
                              .input_bytes = from->new_input_bytes};
        if (tick.kind != OFFRT_TICK_SAVE && !OFF_PUSH(in->call.ticks, tick))
            return false;
        off_call_tick *to = &in->call.ticks.items[in->call.ticks.count - 1];
        in->tick_of[t - (size_t)first] = (int32_t)in->call.ticks.count - 1;
        to->growth_bytes = off_max(to->growth_bytes, peak_bytes - to->held_bytes);
        to->syncs |= from->interval.syncs;
        to->compute_s[0] += (float)from->interval.compute_s;
        to->host_s[0] += (float)from->interval.host_s;
    }
    return true;
}

static bool take_uses(instance *in, const off_trace *trace, const off_traced_step *step, int32_t first) {
    for (size_t e = step->events.count; e > 0 && step->events.items[e - 1].first >= first; e--) {
        const off_event *event = &step->events.items[e - 1];
        if (event->kind == OFF_BORN || event->kind == OFF_DIED ||
            trace->slots.items[event->slot].kind != OFFRT_PARAMETER)
            continue;
        in->slowed |= event->kind == OFF_TOUCHED;
        for (int32_t t = in->tick_of[event->first - first]; t <= in->tick_of[event->last - first]; t++)
            if (!OFF_PUSH(in->call.uses, (off_call_use){event->slot, t}))
                return false;
    }
    return true;
}

static bool same_tick(const off_call_tick *a, const off_call_tick *b) {
    return a->kind == b->kind && a->label == b->label;
}

static bool same_ticks(const off_call *a, const off_call *b) {
    bool same = a->ticks.count == b->ticks.count;
    for (size_t t = 0; same && t < a->ticks.count; t++)
        same = same_tick(&a->ticks.items[t], &b->ticks.items[t]);
    return same;
}

/* The known call that stands for this one, or NULL if it is to be a new one. */
static off_call *find_call(const off_calls *calls, const off_call *call) {
    off_call *commonest = NULL;
    int variants = 0;
    for (size_t c = 0; c < calls->different.count; c++) {
        off_call *known = &calls->different.items[c];
        if (!same_tick(known->ticks.items, call->ticks.items))
            continue;
        if (same_ticks(known, call))
            return known;
        variants++;
        commonest = commonest && commonest->count >= known->count ? commonest : known;
    }
    return variants < MOST_VARIANTS ? NULL : commonest;
}

static void merge_memory(off_call *known, const off_call *call) {
    size_t cursor = 0;
    for (const off_call_tick *from = call->ticks.items; from < call->ticks.items + call->ticks.count; from++) {
        size_t t = cursor;
        while (t < known->ticks.count && !same_tick(&known->ticks.items[t], from))
            t++;
        cursor = t < known->ticks.count ? t + 1 : cursor;
        off_call_tick *to = &known->ticks.items[cursor - 1]; /* The first ticks are the same. */
        to->held_bytes = off_max(to->held_bytes, from->held_bytes);
        to->growth_bytes = off_max(to->growth_bytes, from->growth_bytes);
        to->input_bytes = off_max(to->input_bytes, from->input_bytes);
    }
}

/* The first call finds its caches cold, so any later one replaces it, as a warm one does a slowed one. */
static void merge_times(off_call *known, const instance *in) {
    if (known->warm && in->slowed)
        return;
    int32_t earlier = known->warm ? known->sample_count : 0, sample = earlier % OFF_CALL_SAMPLES;
    known->sample_count = earlier + 1;
    known->warm = !in->slowed;
    for (size_t t = 0; t < known->ticks.count; t++) {
        off_call_tick *to = &known->ticks.items[t];
        to->compute_s[sample] = in->call.ticks.items[t].compute_s[0];
        to->host_s[sample] = in->call.ticks.items[t].host_s[0];
        to->syncs = in->call.ticks.items[t].syncs;
    }
}

static int by_slot(const void *left, const void *right) {
    const off_call_use *a = left, *b = right;
    return a->slot != b->slot ? a->slot - b->slot : a->tick - b->tick;
}

static void tidy_uses(off_call *call) {
    size_t kept = 0;
    if (call->uses.count)
        qsort(call->uses.items, call->uses.count, sizeof *call->uses.items, by_slot);
    for (size_t u = 0; u < call->uses.count; u++)
        if (!kept || by_slot(&call->uses.items[kept - 1], &call->uses.items[u]) != 0)
            call->uses.items[kept++] = call->uses.items[u];
    call->uses.count = kept;
}

static bool merge(off_call *known, const instance *in) {
    merge_memory(known, &in->call);
    if (!same_ticks(known, &in->call))
        return true;
    merge_times(known, in);
    for (size_t u = 0; u < in->call.uses.count; u++)
        if (!OFF_PUSH(known->uses, in->call.uses.items[u]))
            return false;
    return true;
}

/* Takes over the instance's call if it is a new one. */
static int32_t file_call(off_calls *calls, instance *in) {
    off_call *known = find_call(calls, &in->call);
    if (!known && calls->different.count == MOST_DIFFERENT)
        return INT32_MAX;
    if (known ? !merge(known, in) : !OFF_PUSH(calls->different, in->call))
        return 0;
    if (!known) {
        known = &calls->different.items[calls->different.count - 1];
        known->sample_count = 1;
        in->call = (off_call){0};
    }
    tidy_uses(known);
    if (calls->order.count < OFF_MAX_CALLS && !OFF_PUSH(calls->order, (int32_t)(known - calls->different.items)))
        return 0;
    return known->count += known->count < INT32_MAX;
}

int32_t off_calls_add(off_calls *calls, const off_trace *trace, const off_traced_step *step, int32_t first) {
    instance in = {.tick_of = calloc(step->ticks.count - (size_t)first, sizeof *in.tick_of)};
    bool taken =
        in.tick_of && take_ticks(&in, step, first) && in.call.ticks.count && take_uses(&in, trace, step, first);
    int32_t count = taken ? file_call(calls, &in) : 0;
    free_call(&in.call);
    free(in.tick_of);
    return count;
}

static double median_s(const float *samples, int32_t count) {
    double values[OFF_CALL_SAMPLES];
    size_t kept = (size_t)off_min(count, OFF_CALL_SAMPLES);
    for (size_t s = 0; s < kept; s++)
        values[s] = samples[s];
    return off_median(values, kept);
}

/* What is held and what is added may have peaked in different calls: with the longest cache, and with a prompt. */
static bool write_ticks(const off_call *call, const off_trace *trace, off_profile *profile) {
    off_step *step = &profile->step;
    for (const off_call_tick *from = call->ticks.items; from < call->ticks.items + call->ticks.count; from++) {
        char *label = strdup(trace->labels.texts.items[from->label]);
        profile->intervals[step->tick_count] =
            (off_interval){.compute_s = median_s(from->compute_s, call->sample_count),
                           .host_s = median_s(from->host_s, call->sample_count),
                           .syncs = from->syncs,
                           .phase = OFF_PHASE_FORWARD};
        step->ticks[step->tick_count++] =
            (off_tick){from->kind, label, from->held_bytes + from->growth_bytes, from->growth_bytes, from->input_bytes};
        if (!label)
            return false;
    }
    return true;
}

static bool write_step_tick(off_profile *profile) {
    off_step *step = &profile->step;
    off_tick *tick = &step->ticks[step->tick_count];
    *tick = (off_tick){.kind = OFFRT_TICK_STEP,
                       .label = strdup(""),
                       .unmanaged_bytes = step->ticks[0].unmanaged_bytes - step->ticks[0].growth_bytes};
    profile->intervals[step->tick_count++].phase = OFF_PHASE_OTHER;
    return tick->label;
}

/* `cursors` has, for each call, the first of its uses that belongs to no earlier slot. */
static bool write_uses(const off_calls *calls, int32_t slot, const int32_t *starts, size_t *cursors, off_buffer *out) {
    OFF_ARRAY(off_use) uses = {0};
    bool ok = true;
    for (size_t c = 0; c < calls->different.count; c++) {
        const off_call *call = &calls->different.items[c];
        for (; ok && cursors[c] < call->uses.count && call->uses.items[cursors[c]].slot == slot; cursors[c]++) {
            int32_t tick = starts[c] + call->uses.items[cursors[c]].tick;
            if (uses.count && uses.items[uses.count - 1].last == tick - 1)
                uses.items[uses.count - 1].last = tick;
            else
                ok = OFF_PUSH(uses, (off_use){tick, tick, false});
        }
    }
    out->uses = uses.items;
    out->use_count = (int32_t)uses.count;
    return ok;
}

static bool write_buffers(const off_calls *calls, const off_trace *trace, const int32_t *starts, off_step *step) {
    size_t *cursors = calloc(calls->different.count + 1, sizeof *cursors);
    step->buffers = calloc(trace->slots.count + 1, sizeof *step->buffers);
    bool ok = cursors && step->buffers;
    for (size_t s = 0; ok && s < trace->slots.count; s++) {
        const off_slot *slot = &trace->slots.items[s];
        if (slot->kind != OFFRT_PARAMETER || !slot->size_bytes)
            continue;
        off_buffer *buffer = &step->buffers[step->buffer_count++];
        *buffer = (off_buffer){.kind = OFFRT_PARAMETER,
                               .name = strdup(slot->name),
                               .size_bytes = slot->size_bytes,
                               .born = -1,
                               .span = step->tick_count,
                               .in_file = off_slot_has_origin(slot)};
        ok = buffer->name && write_uses(calls, (int32_t)s, starts, cursors, buffer);
    }
    free(cursors);
    return ok;
}

offrt_status off_calls_merge(const off_calls *calls, const off_trace *trace, off_profile *profile, offrt_error *err) {
    off_step *step = &profile->step;
    size_t tick_count = 1;
    for (size_t c = 0; c < calls->different.count; c++)
        tick_count += calls->different.items[c].ticks.count;
    int32_t *starts = calloc(calls->different.count + 1, sizeof *starts);
    step->inference = true;
    step->ticks = calloc(tick_count, sizeof *step->ticks);
    step->calls = calloc(calls->order.count, sizeof *step->calls);
    profile->intervals = calloc(tick_count, sizeof *profile->intervals);
    bool ok = starts && step->ticks && step->calls && profile->intervals;
    for (size_t c = 0; ok && c < calls->different.count; c++) {
        starts[c] = step->tick_count;
        ok = write_ticks(&calls->different.items[c], trace, profile);
    }
    for (size_t c = 0; ok && c < calls->order.count; c++)
        step->calls[step->call_count++] = starts[calls->order.items[c]];
    ok = ok && write_step_tick(profile) && write_buffers(calls, trace, starts, step);
    free(starts);
    profile->timed_steps = step->call_count;
    return ok ? off_attribute_to_modules(profile, err) : off_no_memory(err);
}

void off_calls_free(off_calls *calls) {
    for (size_t c = 0; c < calls->different.count; c++)
        free_call(&calls->different.items[c]);
    free(calls->different.items);
    free(calls->order.items);
    *calls = (off_calls){0};
}
