#include "planner/model/grains.h"

#include <string.h>

static bool reads_a_matrix(const off_step *step, const off_recipe *recipe) {
    for (int32_t s = 0; s < recipe->source_count; s++) {
        const off_buffer *source = &step->buffers[recipe->sources[s]];
        if (source->kind == OFFRT_PARAMETER && source->size_bytes >= OFF_MIN_BUFFER_BYTES)
            return true;
    }
    return false;
}

static bool has_own_recipe(const off_problem *problem, int32_t b) {
    return problem->recipe_gaps[b] >= 0 && !off_is_result(problem, b);
}

static void mark_cheap(off_problem *problem) {
    const off_step *step = &problem->profile->step;
    double bytes = 0, seconds = 0;
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (has_own_recipe(problem, b)) {
            problem->grains[b] = OFF_ANY_RECIPE;
            bytes += (double)step->buffers[b].size_bytes;
            seconds += step->buffers[b].recipe.compute_s;
        }
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        if (has_own_recipe(problem, b) && !reads_a_matrix(step, &buffer->recipe) &&
            buffer->recipe.compute_s * bytes <= seconds * (double)buffer->size_bytes)
            problem->grains[b] |= OFF_CHEAP;
    }
}

static bool ends_in_a_number(const char *name) {
    const char *last = strrchr(name, '.') ? strrchr(name, '.') + 1 : name;
    return *last && !last[strspn(last, "0123456789")];
}

/* Numbers each unbroken run of ticks within one block, from 1. Ticks outside blocks get 0. */
static void number_visits(const off_profile *profile, int32_t *blocks, int32_t *visits) {
    for (int32_t m = 0; m < profile->module_count; m++) {
        int32_t parent = profile->modules[m].parent;
        blocks[m] = parent >= 0 && blocks[parent]                ? blocks[parent]
                    : ends_in_a_number(profile->modules[m].name) ? m + 1
                                                                 : 0;
    }
    for (int32_t t = 0, before = 0, count = 0; t < profile->step.tick_count; t++) {
        int32_t module = profile->intervals[t].module, block = module < 0 ? 0 : blocks[module];
        count += block != before;
        visits[t] = block ? count : 0;
        before = block;
    }
}

static void mark_inner(off_problem *problem, const int32_t *visits) {
    const off_step *step = &problem->profile->step;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        if (has_own_recipe(problem, b) && visits[buffer->born] &&
            visits[buffer->born] == visits[buffer->born - buffer->recipe.lead_ticks])
            problem->grains[b] |= OFF_INNER;
    }
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++)
        for (int32_t s = 0; s < buffer->recipe.source_count; s++) {
            int32_t source = buffer->recipe.sources[s], visit = visits[buffer->born - buffer->recipe.lead_ticks];
            if (problem->grains[source] & OFF_INNER && visit && visit != visits[step->buffers[source].born])
                problem->grains[source] &= (uint8_t)~OFF_INNER;
        }
}

bool off_find_grains(off_problem *problem) {
    off_pool pool = {0};
    int32_t *blocks, *visits;
    bool ready =
        OFF_TAKE(&pool, blocks, problem->profile->module_count) && OFF_TAKE(&pool, visits, problem->tick_count);
    if (ready) {
        number_visits(problem->profile, blocks, visits);
        mark_cheap(problem);
        mark_inner(problem, visits);
    }
    off_pool_free(&pool);
    return ready;
}
