#include "planner/rewrite/fold.h"

#include <string.h>

/* The middle passes: `count` of them, each `length` ticks long, from tick `first` up to `end`. */
typedef struct passes {
    int32_t first, length, count, end;
} passes;

static bool is_backward(offrt_tick_kind kind) {
    return kind == OFFRT_TICK_UNPACK || kind == OFFRT_TICK_ACCUMULATE || kind == OFFRT_TICK_GRADIENT;
}

static bool find_passes(const off_step *step, passes *p) {
    *p = (passes){.count = -1};
    bool after_backward = false;
    for (int32_t t = 0; t < step->tick_count; t++) {
        after_backward |= is_backward(step->ticks[t].kind);
        if (!after_backward || step->ticks[t].kind != OFFRT_TICK_FORWARD)
            continue;
        after_backward = false;
        if (++p->count == 0)
            p->first = t;
        else if (p->count == 1)
            p->length = t - p->first;
        else if (t - p->end != p->length)
            return false;
        p->end = t;
    }
    for (int32_t t = p->first + p->length; p->count >= 2 && t < p->end; t++) {
        const off_tick *tick = &step->ticks[t], *earlier = tick - p->length;
        if (tick->kind != earlier->kind || strcmp(tick->label, earlier->label) != 0)
            return false;
    }
    return p->count >= 2;
}

/* The part of a use that lies from `first` up to `end`, counted from `first`. Empty if first > last. */
static off_use clip(off_use use, int32_t first, int32_t end) {
    return (off_use){(int32_t)off_max(use.first, first) - first, (int32_t)off_min(use.last, end - 1) - first,
                     use.writes};
}

/* The first use that ends at or after a tick. */
static int32_t use_from(const off_buffer *buffer, int32_t tick) {
    int32_t low = 0;
    for (int32_t high = buffer->use_count; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (buffer->uses[middle].last < tick)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool used_within(const off_buffer *buffer, int32_t u, int32_t end) {
    return u < buffer->use_count && buffer->uses[u].first < end;
}

/* Whether `a` is used in the pass that starts at `a_first` as `b` is in the one at `b_first`. */
static bool same_uses(const off_buffer *a, int32_t a_first, const off_buffer *b, int32_t b_first, int32_t length) {
    int32_t u = use_from(a, a_first), v = use_from(b, b_first);
    for (; used_within(a, u, a_first + length) && used_within(b, v, b_first + length); u++, v++) {
        off_use left = clip(a->uses[u], a_first, a_first + length), right = clip(b->uses[v], b_first, b_first + length);
        if (left.first != right.first || left.last != right.last || left.writes != right.writes)
            return false;
    }
    return !used_within(a, u, a_first + length) && !used_within(b, v, b_first + length);
}

static bool born_within(const off_buffer *buffer, passes p) {
    return buffer->born >= p.first && buffer->born < p.end;
}

/* A buffer from outside the middle passes must be dead in all of them, or live through them and be used alike in each,
 * and then in the first and last pass too. */
static bool outsider_folds(const off_step *step, const off_buffer *buffer, passes p) {
    if (!off_buffer_alive(step, buffer, p.first))
        return true;
    if (buffer->born >= 0 && off_wrap(p.first - buffer->born, step->tick_count) + p.end - p.first >= buffer->span)
        return false;
    if (!used_within(buffer, use_from(buffer, p.first), p.end))
        return true;
    for (int32_t first = p.first + p.length; first < p.end; first += p.length)
        if (!same_uses(buffer, p.first, buffer, first, p.length))
            return false;
    return buffer->uses[0].first < p.first && buffer->uses[buffer->use_count - 1].last >= p.end;
}

/* Its gap over the host's update must be free to go, so it must not be tied to the repeat. */
static bool host_update_folds(const off_buffer *buffer, passes p) {
    bool stale = buffer->kind == OFFRT_GRADIENT;
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->uses[u].writes && buffer->uses[u].first < buffer->host_tick)
            stale = buffer->uses[u].first < p.end;
    int32_t last_pass = use_from(buffer, p.end);
    return buffer->host_tick >= p.end && !stale && used_within(buffer, last_pass, buffer->host_tick) &&
           used_within(buffer, use_from(buffer, p.first), p.end);
}

/* `born` has, for each tick of the middle passes, the activation born there or NULL. */
static bool buffers_fold(const off_step *step, passes p, const off_buffer **born) {
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        if ((buffer->updated_on_host && !host_update_folds(buffer, p)) ||
            (buffer->early_tick && buffer->early_tick < p.end))
            return false;
        if (!born_within(buffer, p)) {
            if (!outsider_folds(step, buffer, p))
                return false;
        } else if (buffer->kind != OFFRT_ACTIVATION || (buffer->born - p.first) % p.length + buffer->span > p.length) {
            return false;
        } else {
            born[buffer->born - p.first] = buffer;
        }
    }
    for (int32_t i = p.length; i < p.end - p.first; i++) {
        const off_buffer *model = born[i % p.length], *buffer = born[i];
        if (!model != !buffer)
            return false;
        if (model && buffer &&
            (model->span != buffer->span || !same_uses(model, model->born, buffer, buffer->born, model->span)))
            return false;
    }
    return true;
}

static int32_t folded_tick(passes p, int32_t tick) {
    return tick < p.first ? tick
           : tick < p.end ? p.first + (tick - p.first) % p.length
                          : tick - (p.count - 1) * p.length;
}

static void fold_ticks(const off_profile *profile, passes p, off_profile *out) {
    for (int32_t t = 0; t < profile->step.tick_count; t++) {
        const off_tick *from = &profile->step.ticks[t];
        off_tick *tick = &out->step.ticks[folded_tick(p, t)];
        off_interval *interval = &out->intervals[folded_tick(p, t)], measured = profile->intervals[t];
        int rounds = t >= p.first && t < p.end ? p.count : 1;
        *tick =
            (off_tick){from->kind, from->label, off_max(tick->unmanaged_bytes, from->unmanaged_bytes),
                       off_max(tick->growth_bytes, from->growth_bytes), off_max(tick->input_bytes, from->input_bytes)};
        *interval = (off_interval){interval->compute_s + measured.compute_s / rounds,
                                   interval->host_s + measured.host_s / rounds, interval->syncs || measured.syncs,
                                   measured.phase, measured.module};
    }
}

/* Keeps the uses before, in and after the first of the middle passes, cut at their boundaries. */
static void fold_uses(const off_step *step, const off_buffer *from, passes p, off_buffer *to) {
    const int32_t parts[3][2] = {{0, p.first}, {p.first, p.first + p.length}, {p.end, step->tick_count}};
    for (int part = 0; part < 3; part++) {
        int32_t first = parts[part][0], end = parts[part][1], shift = folded_tick(p, first);
        for (int32_t u = use_from(from, first); used_within(from, u, end); u++) {
            off_use use = clip(from->uses[u], first, end);
            to->uses[to->use_count++] = (off_use){use.first + shift, use.last + shift, use.writes};
        }
    }
}

static void fold_buffers(const off_profile *profile, passes p, const off_buffer **born, off_use *uses, int32_t *ids,
                         off_profile *out) {
    const off_step *step = &profile->step;
    out->step.buffer_count = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *from = &step->buffers[b];
        ids[b] = -1;
        if (born_within(from, p) && from->born >= p.first + p.length)
            continue;
        out->buffer_modules[out->step.buffer_count] = profile->buffer_modules[b];
        off_buffer *to = &out->step.buffers[out->step.buffer_count++];
        ids[b] = out->step.buffer_count - 1;
        *to = (off_buffer){.kind = from->kind,
                           .name = from->name,
                           .size_bytes = from->size_bytes,
                           .born = folded_tick(p, from->born),
                           .span = from->span,
                           .uses = uses,
                           .in_file = from->in_file,
                           .early_tick = folded_tick(p, from->early_tick),
                           .updated_on_host = from->updated_on_host,
                           .host_tick = folded_tick(p, from->host_tick),
                           .host_early_tick = folded_tick(p, from->host_early_tick),
                           .host_early_s = from->host_early_s};
        fold_uses(step, from, p, to);
        uses += to->use_count;
        if (born_within(from, p))
            for (int32_t i = from->born - p.first; i < p.end - p.first; i += p.length)
                to->size_bytes = off_max(to->size_bytes, born[i]->size_bytes);
        else if (off_buffer_alive(step, from, p.first))
            to->span -= (p.count - 1) * p.length;
    }
}

/* The buffer of the first middle pass that stands for a source; any other stands for itself. */
static const off_buffer *model_of(const off_step *step, passes p, const off_buffer **born, int32_t id) {
    const off_buffer *buffer = &step->buffers[id];
    return born_within(buffer, p) ? born[(buffer->born - p.first) % p.length] : buffer;
}

/* A source from outside must already be tied to the repeat by a use of its own. */
static bool same_recipe(const off_step *step, passes p, const off_buffer **born, const off_recipe *model,
                        const off_recipe *recipe) {
    bool same = model->due_ticks == recipe->due_ticks && model->source_count == recipe->source_count &&
                model->by_script == recipe->by_script;
    for (int32_t s = 0; same && s < model->source_count; s++) {
        const off_buffer *source = &step->buffers[model->sources[s]];
        same = source == model_of(step, p, born, recipe->sources[s]) &&
               used_within(source, use_from(source, p.first), p.end);
    }
    return same;
}

/* The recipe that stands for a buffer's in all middle passes; none if they differ, or if it is due beyond them. */
static off_recipe shared_recipe(const off_step *step, passes p, const off_buffer **born, const off_buffer *buffer) {
    off_recipe shared = buffer->recipe;
    if (!born_within(buffer, p))
        return buffer->born < p.first && buffer->born + shared.due_ticks >= p.first ? (off_recipe){0} : shared;
    shared.compute_s = shared.host_s = 0;
    for (int32_t i = buffer->born - p.first; i < p.end - p.first; i += p.length) {
        const off_recipe *recipe = &born[i]->recipe;
        if (!same_recipe(step, p, born, &buffer->recipe, recipe))
            return (off_recipe){0};
        shared.scratch_bytes = off_max(shared.scratch_bytes, recipe->scratch_bytes);
        shared.compute_s += recipe->compute_s / p.count;
        shared.host_s += recipe->host_s / p.count;
    }
    return shared;
}

static void fold_recipes(const off_step *step, passes p, const off_buffer **born, const int32_t *ids, int32_t *sources,
                         off_step *out) {
    for (int32_t b = 0; b < step->buffer_count; b++) {
        if (ids[b] < 0 || !off_has_recipe(&step->buffers[b]))
            continue;
        off_buffer *to = &out->buffers[ids[b]];
        to->recipe = shared_recipe(step, p, born, &step->buffers[b]);
        to->recipe.lead_ticks = (int32_t)off_min(to->recipe.lead_ticks, to->born);
        for (int32_t s = 0; s < to->recipe.source_count; s++)
            sources[s] = ids[to->recipe.sources[s]];
        to->recipe.sources = sources;
        sources += to->recipe.source_count;
    }
}

offrt_status off_fold(const off_profile *profile, off_folded *out, offrt_error *err) {
    const off_step *step = &profile->step;
    *out = (off_folded){.profile = *profile};
    passes p;
    const off_buffer **born;
    if (!find_passes(step, &p))
        return OFFRT_OK;
    if (!OFF_TAKE(&out->pool, born, p.end - p.first))
        return off_no_memory(err);
    if (!buffers_fold(step, p, born))
        return OFFRT_OK;
    off_profile *folded = &out->profile;
    size_t most_uses = 0, most_sources = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        most_uses += (size_t)step->buffers[b].use_count + 2;
        most_sources += (size_t)step->buffers[b].recipe.source_count;
    }
    off_use *uses;
    int32_t *ids, *sources;
    OFF_TAKE(&out->pool, ids, step->buffer_count);
    OFF_TAKE(&out->pool, sources, most_sources);
    folded->step.tick_count -= (p.count - 1) * p.length;
    OFF_TAKE(&out->pool, uses, most_uses);
    OFF_TAKE(&out->pool, folded->step.ticks, folded->step.tick_count);
    OFF_TAKE(&out->pool, folded->intervals, folded->step.tick_count);
    OFF_TAKE(&out->pool, folded->step.buffers, step->buffer_count);
    OFF_TAKE(&out->pool, folded->buffer_modules, step->buffer_count);
    if (out->pool.failed)
        return off_no_memory(err);
    fold_ticks(profile, p, folded);
    fold_buffers(profile, p, born, uses, ids, folded);
    fold_recipes(step, p, born, ids, sources, &folded->step);
    out->repeat = (off_repeat){p.first, p.first + p.length, p.count};
    return OFFRT_OK;
}

void off_folded_free(off_folded *folded) {
    off_pool_free(&folded->pool);
}
