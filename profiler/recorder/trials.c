/* Turns the trials that the client confirmed, and the calls that the script repeated, into the profile's recipes. */
#include "profiler/recorder/trace.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

typedef struct context {
    const off_trace *trace;
    const off_traced_step *tried;
    const int32_t *buffer_ids; /* by slot */
    int32_t *matches;          /* by tick of the trials' step: the profile's tick, or OFF_NO_MATCH */
    off_step *step;
} context;

static bool follows_a_gap(const off_buffer *buffer, int32_t tick) {
    for (int32_t u = 1; u < buffer->use_count; u++)
        if (buffer->uses[u].first == tick)
            return buffer->uses[u - 1].last < tick - 1;
    return false;
}

static bool can_be_source(const off_step *step, const off_buffer *source, int32_t born, int32_t due) {
    if (source->kind == OFFRT_PARAMETER)
        return source->born < 0;
    return source->kind == OFFRT_ACTIVATION && !source->recipe.by_script && source->born < born &&
           off_buffer_alive(step, source, due);
}

/* The profile's step may differ from the one with the trials, in its ticks and in its lives. */
static bool fits(const context *c, const off_trial *trial) {
    if (!trial->due || (size_t)trial->due >= c->tried->ticks.count || c->buffer_ids[trial->slot] < 0)
        return false;
    const off_buffer *buffer = &c->step->buffers[c->buffer_ids[trial->slot]];
    int32_t first = c->matches[trial->first], born = c->matches[trial->born], due = c->matches[trial->due];
    bool fit = !off_has_recipe(buffer) && first != OFF_NO_MATCH && first < born && born == buffer->born && born < due &&
               follows_a_gap(buffer, due);
    for (size_t s = 0; fit && s < trial->source_count; s++) {
        int32_t slot = c->trace->source_slots.items[trial->first_source + s];
        int32_t source = slot < 0 ? -1 : c->buffer_ids[slot];
        fit = source >= 0 && can_be_source(c->step, &c->step->buffers[source], born, due);
    }
    return fit;
}

/* The profile has the largest sizes of any step, and the trial may have seen smaller ones. */
static bool add_recipe(const context *c, const off_trial *trial) {
    off_buffer *buffer = &c->step->buffers[c->buffer_ids[trial->slot]];
    double scale = (double)buffer->size_bytes / (double)trial->size_bytes;
    buffer->recipe = (off_recipe){.lead_ticks = buffer->born - c->matches[trial->first],
                                  .due_ticks = c->matches[trial->due] - buffer->born,
                                  .sources = calloc(trial->source_count + 1, sizeof(int32_t)),
                                  .source_count = (int32_t)trial->source_count,
                                  .scratch_bytes = (int64_t)((double)trial->scratch_bytes * scale),
                                  .compute_s = trial->timing.interval.compute_s * scale,
                                  .host_s = trial->timing.interval.host_s};
    for (size_t s = 0; buffer->recipe.sources && s < trial->source_count; s++)
        buffer->recipe.sources[s] = c->buffer_ids[c->trace->source_slots.items[trial->first_source + s]];
    return buffer->recipe.sources;
}

static bool take_trials(context c, const off_traced_step *reference) {
    bool ok = (c.matches = calloc(c.tried->ticks.count + 1, sizeof(int32_t)));
    int32_t cursor = 0;
    for (size_t t = 0; ok && t < c.tried->ticks.count; t++) {
        int32_t match = off_trace_align(reference, &cursor, &c.tried->ticks.items[t]);
        c.matches[t] = match == OFF_NO_MATCH ? match : off_rotated(match, c.step->tick_count);
    }
    for (size_t i = 0; ok && i < c.tried->trials.count; i++)
        ok = !fits(&c, &c.tried->trials.items[i]) || add_recipe(&c, &c.tried->trials.items[i]);
    free(c.matches);
    return ok;
}

/* The activation that a later pass saves `shift` ticks after this one, or -1. `born` has the one born at each tick. */
static int32_t counterpart(const off_step *step, const int32_t *born, int32_t id, int32_t shift) {
    const off_buffer *buffer = &step->buffers[id];
    int32_t t = buffer->born + shift;
    if (buffer->kind != OFFRT_ACTIVATION)
        return id;
    return t < step->tick_count && strcmp(step->ticks[t].label, step->ticks[buffer->born].label) == 0 ? born[t] : -1;
}

static bool repeat_recipe(off_step *step, const int32_t *born, int32_t id, int32_t shift) {
    off_recipe recipe = step->buffers[id].recipe;
    int32_t other = counterpart(step, born, id, shift);
    off_buffer *buffer = other < 0 || !recipe.due_ticks || recipe.by_script ? NULL : &step->buffers[other];
    bool fit = buffer && !off_has_recipe(buffer) && follows_a_gap(buffer, buffer->born + recipe.due_ticks);
    int32_t *sources = fit ? calloc((size_t)recipe.source_count + 1, sizeof *sources) : NULL;
    if (fit && !sources)
        return false;
    for (int32_t s = 0; fit && s < recipe.source_count; s++) {
        sources[s] = counterpart(step, born, recipe.sources[s], shift);
        fit = sources[s] >= 0 &&
              can_be_source(step, &step->buffers[sources[s]], buffer->born, buffer->born + recipe.due_ticks);
    }
    recipe.sources = sources;
    if (fit)
        buffer->recipe = recipe;
    else
        free(sources);
    return true;
}

/* The passes that were not studied get the recipes of the last one that was. */
static bool repeat_recipes(const off_traced_step *reference, off_step *step) {
    int32_t first = off_pass_start(reference, OFF_STUDIED_PASSES - 1);
    int32_t end = off_pass_start(reference, OFF_STUDIED_PASSES);
    int32_t *born = malloc((size_t)step->tick_count * sizeof *born);
    bool ok = born;
    for (int32_t t = 0; ok && t < step->tick_count; t++)
        born[t] = -1;
    for (int32_t b = 0; ok && b < step->buffer_count; b++)
        if (step->buffers[b].kind == OFFRT_ACTIVATION)
            born[step->buffers[b].born] = b;
    for (int32_t start = end; ok && end != OFF_NO_MATCH && start < step->tick_count; start++) {
        if (reference->ticks.items[start].pass == reference->ticks.items[start - 1].pass)
            continue;
        for (int32_t t = off_rotated(first, step->tick_count); ok && t < off_rotated(end, step->tick_count); t++)
            ok = born[t] < 0 || repeat_recipe(step, born, born[t], start - first);
    }
    free(born);
    return ok;
}

/* Of several trials for one activation, the latest counts. */
offrt_status off_trace_merge_trials(const off_trace *trace, const off_traced_step *reference, const int32_t *buffer_ids,
                                    off_step *step, offrt_error *err) {
    bool ok = true;
    for (size_t s = trace->steps.count - 1; ok && s-- > OFF_STAGE_TIMED;)
        ok = take_trials((context){trace, &trace->steps.items[s], buffer_ids, NULL, step}, reference);
    return ok && repeat_recipes(reference, step) ? OFFRT_OK : off_no_memory(err);
}

void off_settle_results(off_profile *profile) {
    const off_step *step = &profile->step;
    for (off_buffer *result = step->buffers; result < step->buffers + step->buffer_count; result++) {
        if (!result->recipe.by_script)
            continue;
        int32_t due = result->born + result->recipe.due_ticks;
        off_tick *tick = &step->ticks[due];
        result->recipe.compute_s = profile->intervals[due].compute_s;
        result->recipe.scratch_bytes = off_max(tick->growth_bytes - result->size_bytes, 0);
        tick->unmanaged_bytes = off_max(tick->unmanaged_bytes - tick->growth_bytes, 0);
        tick->growth_bytes = 0;
    }
}
