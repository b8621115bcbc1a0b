#include "planner/search/variant.h"

#include "planner/model/host_cost.h"

#include <stdlib.h>

/* A use of the variant, and the original's use that it is or that it follows. */
typedef struct traced_use {
    off_use use;
    int32_t origin;
} traced_use;

typedef struct builder {
    off_variant *variant;
    const off_step *step; /* the original's */
    const bool *chosen;
    int32_t *run_at;    /* for each chosen buffer, the original's tick at which its recipe runs, and later its own */
    int32_t *first_use; /* for each buffer, its place in `uses` */
    traced_use *uses;
    off_ranked *order; /* the chosen buffers, by birth */
    int32_t count;
} builder;

static int32_t real_tick(const off_variant *v, int32_t tick) {
    return v->first_tick[tick + 1] - 1;
}

/* A recipe runs when it is due, or when another that runs earlier reads its result. */
static void time_recipes(builder *b) {
    const off_problem *original = b->variant->original;
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        if (b->chosen[id]) {
            b->order[b->count++] = (off_ranked){b->step->buffers[id].born, id};
            b->run_at[id] = b->step->buffers[id].born + b->step->buffers[id].recipe.due_ticks;
        }
    off_sort_ranked(b->order, b->count);
    for (int32_t i = b->count - 1; i >= 0; i--) {
        int32_t tick = b->run_at[b->order[i].item];
        const off_recipe *recipe = &b->step->buffers[b->order[i].item].recipe;
        for (int32_t s = 0; s < recipe->source_count; s++) {
            int32_t source = recipe->sources[s];
            if (b->chosen[source] && tick > original->gaps[original->recipe_gaps[source]].first)
                b->run_at[source] = (int32_t)off_min(b->run_at[source], tick);
        }
        b->variant->first_tick[tick + 1]++;
    }
    for (int32_t t = 0; t < b->step->tick_count; t++)
        b->variant->first_tick[t + 1] += b->variant->first_tick[t] + 1;
}

/* Recipes that share a tick run in order of birth, so that each comes after its sources. */
static void lay_ticks(builder *b) {
    off_variant *v = b->variant;
    for (int32_t t = 0; t < b->step->tick_count; t++)
        for (int32_t own = v->first_tick[t]; own < v->first_tick[t + 1]; own++) {
            v->profile.step.ticks[own] = b->step->ticks[t];
            v->profile.intervals[own] = v->original->profile->intervals[t];
            v->recomputed[own] = -1;
        }
    for (int32_t i = 0, *next = b->first_use; i < b->count; i++) {
        int32_t id = b->order[i].item, t = b->run_at[id], own = v->first_tick[t] + next[t]++;
        const off_recipe *recipe = &b->step->buffers[id].recipe;
        off_tick *tick = &v->profile.step.ticks[own];
        tick->unmanaged_bytes = off_max(0, tick->unmanaged_bytes - tick->growth_bytes) + recipe->scratch_bytes;
        tick->growth_bytes = 0; /* The tick's temporaries are mapped once, in its own interval. */
        v->profile.intervals[own] = (off_interval){.compute_s = recipe->compute_s, .host_s = recipe->host_s};
        v->recomputed[own] = id;
        b->run_at[id] = own;
    }
}

static void count_uses(builder *b) {
    b->first_use[0] = 0;
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        b->first_use[id + 1] = b->step->buffers[id].use_count + b->chosen[id];
    for (int32_t i = 0; i < b->count; i++) {
        const off_recipe *recipe = &b->step->buffers[b->order[i].item].recipe;
        for (int32_t s = 0; s < recipe->source_count; s++)
            b->first_use[recipe->sources[s] + 1]++;
    }
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        b->first_use[id + 1] += b->first_use[id];
}

static void add_use(builder *b, int32_t id, off_use use, int32_t origin) {
    b->uses[b->first_use[id] + b->variant->profile.step.buffers[id].use_count++] = (traced_use){use, origin};
}

/* A buffer appears before the recipes of its first tick run, and dies before those of the tick after its last. */
static void copy_buffer(builder *b, int32_t id) {
    const off_variant *v = b->variant;
    const off_buffer *from = &b->step->buffers[id];
    off_buffer *to = &v->profile.step.buffers[id];
    int32_t ticks = b->step->tick_count, end = from->born + from->span;
    *to = (off_buffer){.kind = from->kind, .name = from->name, .size_bytes = from->size_bytes, .born = -1};
    to->span = v->first_tick[ticks];
    to->in_file = from->in_file;
    to->cast = from->cast;
    to->cast_of = from->cast_of;
    to->early_tick = from->early_tick ? real_tick(v, from->early_tick) : 0;
    to->updated_on_host = from->updated_on_host;
    to->host_early_tick = from->host_early_tick ? real_tick(v, from->host_early_tick) : 0;
    to->host_early_s = from->host_early_s;
    to->host_tick = from->updated_on_host ? real_tick(v, from->host_tick) : 0;
    if (from->born >= 0) {
        to->born = v->first_tick[from->born];
        to->span = (end > ticks ? to->span + v->first_tick[end - ticks] : v->first_tick[end]) - to->born;
    }
    for (int32_t u = 0; u < from->use_count; u++) {
        off_use use = from->uses[u];
        int32_t first = use.first == from->born ? to->born : real_tick(v, use.first);
        add_use(b, id, (off_use){first, real_tick(v, use.last), use.writes}, u);
    }
}

static int by_start(const void *left, const void *right) {
    const traced_use *a = left, *b = right;
    return a->use.first != b->use.first ? a->use.first - b->use.first : b->origin - a->origin;
}

/* Sorts a buffer's uses, and leaves out the reads that fall within another use. */
static void settle_uses(builder *b, int32_t id, off_use *plain) {
    off_buffer *buffer = &b->variant->profile.step.buffers[id];
    traced_use *uses = &b->uses[b->first_use[id]];
    int32_t kept = 0, origin = b->step->buffers[id].use_count - 1;
    if (buffer->use_count > origin + 1)
        qsort(uses, (size_t)buffer->use_count, sizeof *uses, by_start);
    for (int32_t u = 0; u < buffer->use_count; u++) {
        if (kept && uses[u].use.first <= plain[kept - 1].last)
            continue;
        if (b->chosen[id] && uses[u].use.first == b->run_at[id])
            b->variant->dropped_at[id] = plain[kept - 1].last + 1;
        origin = uses[u].origin < 0 ? origin : uses[u].origin;
        plain[kept] = uses[u].use;
        uses[kept++].origin = origin;
    }
    buffer->uses = plain;
    buffer->use_count = kept;
}

static void lay_buffers(builder *b, off_use *plain) {
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        copy_buffer(b, id);
    for (int32_t i = 0; i < b->count; i++) {
        int32_t id = b->order[i].item, tick = b->run_at[id];
        const off_recipe *recipe = &b->step->buffers[id].recipe;
        add_use(b, id, (off_use){tick, tick, true}, -1);
        for (int32_t s = 0; s < recipe->source_count; s++)
            add_use(b, recipe->sources[s], (off_use){tick, tick, false}, -1);
    }
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        settle_uses(b, id, plain + b->first_use[id]);
}

static int32_t origin_of(const builder *b, const off_gap *gap) {
    const off_problem *original = b->variant->original;
    int32_t use = gap->unused ? 0 : b->uses[b->first_use[gap->buffer] + gap->after_use].origin;
    for (int32_t g = original->first_gap[gap->buffer]; g < original->first_gap[gap->buffer + 1]; g++)
        if (original->gaps[g].unused || original->gaps[g].after_use == use)
            return g;
    return -1;
}

/* The policy's distance counts the original's ticks, and holds for the fetch at the end of the original's gap. */
static int32_t distance_for(const off_variant *v, const off_gap *origin, const off_gap *gap) {
    int32_t ticks = v->original->tick_count, use = off_wrap(origin->first + origin->length, ticks);
    if (origin->ahead < 0 || off_wrap(gap->first + gap->length, v->problem.tick_count) != real_tick(v, use))
        return OFF_ANY_DISTANCE;
    return off_wrap(real_tick(v, use) - real_tick(v, off_wrap(use - origin->ahead, ticks)), v->problem.tick_count);
}

static void inherit_rule(const builder *b, off_gap *gap, const off_gap *origin) {
    if (b->chosen[gap->buffer] && gap->first == b->variant->dropped_at[gap->buffer] &&
        gap->first < b->run_at[gap->buffer]) {
        gap->rule = OFF_REDO;
    } else if (!origin) {
        gap->rule = OFF_STAY;
    } else if (!origin->forced && origin->rule != OFF_REDO) {
        gap->ahead = distance_for(b->variant, origin, gap);
        gap->rule = gap->fetched && gap->ahead >= gap->length ? OFF_STAY : origin->rule;
    }
}

static void inherit_rules(const builder *b) {
    off_variant *v = b->variant;
    off_gap *gaps = v->problem.gaps;
    for (int32_t g = 0; g < v->problem.gap_count; g++) {
        v->origins[g] = origin_of(b, &gaps[g]);
        if (!gaps[g].forced)
            inherit_rule(b, &gaps[g], v->origins[g] < 0 ? NULL : &v->original->gaps[v->origins[g]]);
        off_gap *twin = gaps[g].twin >= 0 && gaps[g].twin < g ? &gaps[gaps[g].twin] : NULL;
        if (twin && (twin->rule != gaps[g].rule || twin->ahead != gaps[g].ahead))
            twin->rule = gaps[g].rule = OFF_STAY;
    }
    for (int32_t id = 0; id < b->step->buffer_count; id++)
        v->problem.tier_rules[id] = v->original->tier_rules[id];
}

static void subtract_drops(const builder *b, int64_t *steps) {
    off_problem *problem = &b->variant->problem;
    for (int32_t i = 0; i < b->count; i++) {
        int32_t id = b->order[i].item, first = b->variant->dropped_at[id];
        off_steps_add(steps, problem->tick_count, first, b->run_at[id] - first, b->step->buffers[id].size_bytes);
    }
    off_steps_sum(steps, problem->tick_count);
    problem->plain_peak_bytes = problem->setup_peak_bytes;
    for (int32_t t = 0; t < problem->tick_count; t++)
        problem->plain_peak_bytes = off_max(problem->plain_peak_bytes, problem->full_bytes[t] -= steps[t]);
}

static offrt_status build(builder *b, off_pool *scratch, offrt_error *err) {
    off_variant *v = b->variant;
    off_repeat repeat = v->original->accumulation;
    off_use *plain;
    int64_t *steps;
    time_recipes(b);
    int32_t ticks = v->profile.step.tick_count = v->first_tick[b->step->tick_count];
    OFF_TAKE(&v->pool, v->profile.step.ticks, ticks);
    OFF_TAKE(&v->pool, v->profile.intervals, ticks);
    OFF_TAKE(&v->pool, v->recomputed, ticks);
    if (v->pool.failed)
        return off_no_memory(err);
    lay_ticks(b);
    count_uses(b);
    if (!OFF_TAKE(scratch, b->uses, b->first_use[b->step->buffer_count]) || !OFF_TAKE(scratch, steps, ticks) ||
        !OFF_TAKE(&v->pool, plain, b->first_use[b->step->buffer_count]))
        return off_no_memory(err);
    lay_buffers(b, plain);
    for (const off_ranked *next = b->order; next < b->order + b->count; next++)
        v->profile.intervals[v->dropped_at[next->item]].host_s +=
            off_noting_host_s(b->step, &b->step->buffers[next->item].recipe);
    repeat = (off_repeat){v->first_tick[repeat.first], v->first_tick[repeat.end], repeat.count};
    OFF_TRY(off_problem_init(&v->problem, &v->profile, repeat, v->original->capacity_bytes[OFF_TIER_HOST], err));
    if (!OFF_TAKE(&v->pool, v->origins, v->problem.gap_count))
        return off_no_memory(err);
    for (int32_t i = 0; i < b->count; i++)
        v->problem.recomputes |= !off_is_result(v->original, b->order[i].item);
    v->problem.has_results = v->original->has_results;
    v->problem.script_host_s = v->original->script_host_s;
    inherit_rules(b);
    subtract_drops(b, steps);
    return OFFRT_OK;
}

offrt_status off_variant_init(off_variant *variant, const off_problem *original, const bool *chosen, offrt_error *err) {
    const off_step *step = &original->profile->step;
    *variant = (off_variant){.original = original, .profile = *original->profile};
    builder b = {.variant = variant, .step = step, .chosen = chosen};
    off_pool scratch = {0};
    OFF_TAKE(&scratch, b.run_at, step->buffer_count);
    OFF_TAKE(&scratch, b.order, step->buffer_count);
    OFF_TAKE(&scratch, b.first_use, off_max(step->buffer_count, step->tick_count));
    OFF_TAKE(&variant->pool, variant->first_tick, step->tick_count);
    OFF_TAKE(&variant->pool, variant->dropped_at, step->buffer_count);
    OFF_TAKE(&variant->pool, variant->profile.step.buffers, step->buffer_count);
    offrt_status status = scratch.failed || variant->pool.failed ? off_no_memory(err) : build(&b, &scratch, err);
    off_pool_free(&scratch);
    return status;
}

void off_variant_free(off_variant *variant) {
    off_problem_free(&variant->problem);
    off_pool_free(&variant->pool);
}

int32_t off_variant_origin(const off_variant *variant, int32_t tick) {
    int32_t origin = 0;
    while (variant->first_tick[origin + 1] <= tick)
        origin++;
    return origin;
}

void off_variant_flatten(const off_variant *variant, const off_script *from, off_script *to, off_ranked *scratch) {
    const off_variant *v = variant;
    int32_t drops = 0, count = 0;
    for (int32_t b = 0; b < v->profile.step.buffer_count; b++)
        if (v->dropped_at[b])
            scratch[drops++] = (off_ranked){v->dropped_at[b], b};
    off_sort_ranked(scratch, drops);
    const off_ranked *drop = scratch;
    to->tiers = from->tiers;
    for (int32_t t = 0; t < v->original->tick_count; t++) {
        for (int32_t own = v->first_tick[t]; own < v->first_tick[t + 1]; own++) {
            for (; drop < scratch + drops && drop->key == own; drop++)
                to->actions[count++] = (off_action){OFF_DROP, drop->item};
            for (int32_t a = from->first_action[own]; a < from->first_action[own + 1]; a++)
                to->actions[count++] = from->actions[a];
            if (v->recomputed[own] >= 0)
                to->actions[count++] = (off_action){OFF_RECOMPUTE, v->recomputed[own]};
        }
        to->first_action[t + 1] = count;
    }
}
