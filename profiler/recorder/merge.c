/* Merges the recorded steps: the ticks of the most typical one, the largest sizes of all, and median times. */
#include "profiler/recorder/trace.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

static bool same_tick(const off_traced_tick *a, const off_traced_tick *b) {
    return a->kind == b->kind && a->label == b->label;
}

static bool is_minor(const off_traced_tick *tick) {
    return tick->kind == OFFRT_TICK_SAVE || tick->kind == OFFRT_TICK_UNPACK;
}

/* Operators save a different number of tensors under a dispatch mode or for other shapes, so a save or unpack tick is
 * looked for only among its neighbours. Any other tick pulls the two steps back into line. */
int32_t off_trace_align(const off_traced_step *step, int32_t *cursor, const off_traced_tick *tick) {
    for (int32_t t = *cursor; t < (int32_t)step->ticks.count; t++) {
        if (same_tick(&step->ticks.items[t], tick)) {
            *cursor = t + 1;
            return t;
        }
        if (is_minor(tick) && !is_minor(&step->ticks.items[t]))
            break;
    }
    return OFF_NO_MATCH;
}

static bool same_ticks(const off_traced_step *a, const off_traced_step *b) {
    bool same = a->ticks.count == b->ticks.count;
    for (size_t t = 0; same && t < a->ticks.count; t++)
        same = same_tick(&a->ticks.items[t], &b->ticks.items[t]);
    return same;
}

static const off_traced_step *choose_reference(const off_traced_step *timed, size_t count) {
    const off_traced_step *best = timed;
    size_t most_votes = 0;
    for (size_t i = 0; i < count; i++) {
        size_t votes = 0;
        for (size_t j = 0; j < count; j++)
            votes += same_ticks(&timed[i], &timed[j]);
        if (votes > most_votes || (votes == most_votes && timed[i].saved_bytes >= best->saved_bytes)) {
            best = &timed[i];
            most_votes = votes;
        }
    }
    return best;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double off_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* Blurred times count only where there are no others. `scratch` has room for two numbers from each step. */
static void merge_interval(const off_traced_step *const *steps, size_t count, bool from_first, int32_t t,
                           double *scratch, off_interval *out) {
    double *compute_s = scratch, *host_s = scratch + count;
    size_t sharp_count = 0, taken = 0, sync_count = 0;
    for (size_t s = 0; s < count; s++)
        sharp_count += !steps[s]->ticks.items[t].blurred;
    for (size_t s = 0; s < count; s++) {
        const off_traced_tick *tick = &steps[s]->ticks.items[t];
        if (tick->blurred && sharp_count)
            continue;
        compute_s[taken] = tick->interval.compute_s;
        host_s[taken++] = tick->interval.host_s;
        sync_count += tick->interval.syncs;
    }
    /* The first step notes its calls, which slows the host, and a median of two would not hide that on the CPU. */
    size_t first = taken >= 2 && from_first && !(steps[0]->ticks.items[t].blurred && sharp_count);
    size_t first_compute = taken == 2 ? first : 0;
    out->compute_s = off_median(compute_s + first_compute, taken - first_compute);
    /* Whatever else runs on the machine only adds to the host's time, so of two middle values the lower counts. */
    qsort(host_s + first, taken - first, sizeof *host_s, by_value);
    out->host_s = host_s[first + (taken - first - 1) / 2];
    out->syncs = 2 * sync_count >= taken;
}

/* Times come from the steps that are just like the reference, in size too. */
static offrt_status merge_times(const off_traced_step *timed, size_t count, const off_traced_step *reference,
                                off_profile *profile, offrt_error *err) {
    const off_traced_step **alike = calloc(count, sizeof *alike);
    double *scratch = calloc(2 * count, sizeof *scratch);
    bool ready = alike && scratch;
    size_t alike_count = 0;
    for (size_t s = 0; ready && s < count; s++)
        if (timed[s].saved_bytes == reference->saved_bytes && same_ticks(&timed[s], reference))
            alike[alike_count++] = &timed[s];
    for (int32_t t = 0; alike_count && t < profile->step.tick_count; t++)
        merge_interval(alike, alike_count, alike[0]->tries, t, scratch,
                       &profile->intervals[off_rotated(t, profile->step.tick_count)]);
    profile->timed_steps = (int32_t)alike_count;
    free(alike);
    free(scratch);
    return ready ? OFFRT_OK : off_no_memory(err);
}

static void merge_memory(const off_traced_step *traced, bool warm_up, const off_traced_step *reference,
                         off_step *step) {
    int32_t cursor = 0;
    for (size_t t = 0; t < traced->ticks.count; t++) {
        const off_traced_tick *from = &traced->ticks.items[t];
        int32_t match = off_trace_align(reference, &cursor, from);
        /* The first update creates the optimizer's state, which every later one has among its buffers. */
        if (match == OFF_NO_MATCH || (warm_up && from->interval.phase == OFF_PHASE_UPDATE))
            continue;
        off_tick *tick = &step->ticks[off_rotated(match, step->tick_count)];
        tick->unmanaged_bytes = off_max(tick->unmanaged_bytes, from->unmanaged_bytes);
        tick->growth_bytes = off_max(tick->growth_bytes, from->growth_bytes);
        tick->input_bytes = off_max(tick->input_bytes, from->input_bytes);
    }
}

/* The module that a label or a buffer's name is, or lies within: "a.b" for "a.b.weight:exp_avg". */
static int32_t module_of(const off_names *modules, const char *name) {
    char path[1024];
    *stpncpy(path, name, sizeof path - 1) = '\0';
    for (;;) {
        int32_t module = off_names_find(modules, path);
        if (module >= 0 || !*path)
            return module;
        char *dot = strrchr(path, '.');
        *(dot ? dot : path) = '\0';
    }
}

offrt_status off_attribute_to_modules(off_profile *profile, offrt_error *err) {
    const off_step *step = &profile->step;
    off_names modules = {0};
    profile->buffer_modules = calloc((size_t)step->buffer_count + 1, sizeof *profile->buffer_modules);
    bool ready = profile->buffer_modules;
    for (int32_t m = 0; ready && m < profile->module_count; m++)
        ready = off_names_add(&modules, profile->modules[m].name) >= 0;
    for (int32_t t = 0; ready && t < step->tick_count; t++) {
        int32_t module = step->ticks[t].kind == OFFRT_TICK_STEP ? -1 : module_of(&modules, step->ticks[t].label);
        bool leaves = step->ticks[t].kind == OFFRT_TICK_EXIT && module >= 0;
        profile->intervals[t].module = leaves ? profile->modules[module].parent : module;
    }
    for (int32_t b = 0; ready && b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        profile->buffer_modules[b] =
            module_of(&modules, buffer->kind == OFFRT_ACTIVATION ? step->ticks[buffer->born].label : buffer->name);
    }
    off_names_free(&modules);
    return ready ? OFFRT_OK : off_no_memory(err);
}

static offrt_status copy_ticks(const off_trace *trace, const off_traced_step *reference, off_profile *profile,
                               offrt_error *err) {
    off_step *step = &profile->step;
    step->ticks = calloc(reference->ticks.count, sizeof *step->ticks);
    profile->intervals = calloc(reference->ticks.count, sizeof *profile->intervals);
    if (!step->ticks || !profile->intervals)
        return off_no_memory(err);
    step->tick_count = (int32_t)reference->ticks.count;
    for (int32_t t = 0; t < step->tick_count; t++) {
        const off_traced_tick *from = &reference->ticks.items[t];
        int32_t to = off_rotated(t, step->tick_count);
        step->ticks[to] = (off_tick){.kind = from->kind, .label = strdup(trace->labels.texts.items[from->label])};
        profile->intervals[to] = from->interval;
        if (!step->ticks[to].label)
            return off_no_memory(err);
    }
    return OFFRT_OK;
}

offrt_status off_trace_merge(const off_trace *trace, int64_t input_bytes, off_profile *profile, offrt_error *err) {
    size_t finished = trace->steps.count - 1;
    if (finished <= OFF_STAGE_TIMED)
        return off_fail(err, OFFRT_INVALID, "the script took %zu optimizer steps, and a recording needs %d", finished,
                        OFF_STAGE_TIMED + 1);
    const off_traced_step *timed = &trace->steps.items[OFF_STAGE_TIMED];
    const off_traced_step *reference = choose_reference(timed, finished - OFF_STAGE_TIMED);
    OFF_TRY(copy_ticks(trace, reference, profile, err));
    OFF_TRY(merge_times(timed, finished - OFF_STAGE_TIMED, reference, profile, err));
    for (size_t s = 0; s < finished; s++)
        merge_memory(&trace->steps.items[s], s == OFF_STAGE_WARM_UP, reference, &profile->step);
    OFF_TRY(off_trace_merge_buffers(trace, reference, &profile->step, err));
    if (input_bytes)
        OFF_TRY(off_trace_resize(trace, reference, input_bytes, profile, err));
    off_settle_results(profile);
    return off_attribute_to_modules(profile, err);
}
