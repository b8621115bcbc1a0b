#include "planner/rewrite/casts.h"

#include "base/names.h"
#include "planner/model/problem.h"
#include "planner/rewrite/cycles.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of the widened weight. A recording does not measure it; these are on the slow side for a plain copy. */
static const double widening_bytes_per_s[OFF_DEVICE_KINDS] = {[OFF_DEVICE_CPU] = 8e9, [OFF_DEVICE_CUDA] = 500e9};

int off_cast_bytes(off_cast cast) {
    return cast == OFF_CAST_BFLOAT16 || cast == OFF_CAST_FLOAT16 ? 2 : 1;
}

/* From the part of a model's line that follows the name, such as "float32[2048,512]". */
static uint8_t float_size(const char *description) {
    static const struct {
        const char *start;
        uint8_t bytes;
    } floats[] = {{"float64[", 8}, {"float32[", 4}, {"float16[", 2}, {"bfloat16[", 2}};
    for (size_t f = 0; f < OFF_COUNT(floats); f++)
        if (strncmp(description, floats[f].start, strlen(floats[f].start)) == 0)
            return floats[f].bytes;
    return 0;
}

static bool note_float_size(const off_step *step, const off_names *buffers, const char *line, uint8_t *sizes) {
    const char *space = strrchr(line, ' ');
    char *name = space ? strndup(line, (size_t)(space - line)) : NULL;
    if (!name)
        return !space;
    int32_t b = off_names_find(buffers, name);
    free(name);
    if (b >= 0 && step->buffers[b].use_count && step->buffers[b].size_bytes >= OFF_MIN_BUFFER_BYTES)
        sizes[b] = float_size(space + 1);
    return true;
}

const uint8_t *off_float_sizes(const off_step *step, off_pool *pool) {
    off_names buffers = {0};
    uint8_t *sizes;
    bool ok = OFF_TAKE(pool, sizes, step->buffer_count);
    for (int32_t b = 0; ok && b < step->buffer_count; b++)
        ok = off_names_add(&buffers, step->buffers[b].name) >= 0;
    for (int32_t m = 0; ok && m < step->model_count; m++)
        ok = note_float_size(step, &buffers, step->model[m], sizes);
    off_names_free(&buffers);
    return ok ? sizes : NULL;
}

/* The copy has a use for each interval, since it is widened anew at each tick. */
static bool take_over_uses(off_buffer *wide, off_buffer *narrow, off_pool *pool, off_profile *profile) {
    int32_t intervals = 0;
    for (int32_t u = 0; u < wide->use_count; u++)
        intervals += wide->uses[u].last - wide->uses[u].first + 1;
    if (!OFF_TAKE(pool, narrow->uses, intervals))
        return false;
    for (int32_t u = 0; u < wide->use_count; u++)
        for (int32_t t = wide->uses[u].first; t <= wide->uses[u].last; t++) {
            narrow->uses[narrow->use_count++] = (off_use){t, t, false};
            profile->step.ticks[t].unmanaged_bytes += wide->size_bytes;
            profile->step.ticks[t].growth_bytes += wide->size_bytes;
            profile->intervals[t].compute_s += (double)wide->size_bytes / widening_bytes_per_s[profile->step.device];
        }
    wide->use_count = 0;
    return true;
}

static bool add_copy(int32_t b, off_cast cast, int wide_bytes, off_pool *pool, off_profile *profile) {
    off_step *step = &profile->step;
    off_buffer *wide = &step->buffers[b], *narrow = &step->buffers[step->buffer_count];
    profile->buffer_modules[step->buffer_count++] = profile->buffer_modules[b];
    *narrow = (off_buffer){.kind = OFFRT_PARAMETER,
                           .size_bytes = wide->size_bytes / wide_bytes * off_cast_bytes(cast),
                           .born = -1,
                           .span = step->tick_count,
                           .cast = cast,
                           .cast_of = b};
    size_t name_bytes = strlen(wide->name) + strlen(off_cast_names[cast]) + sizeof ":";
    if (!OFF_TAKE(pool, narrow->name, name_bytes))
        return false;
    snprintf(narrow->name, name_bytes, "%s:%s", wide->name, off_cast_names[cast]);
    return take_over_uses(wide, narrow, pool, profile);
}

offrt_status off_apply_casts(const off_profile *profile, const off_cast *casts, off_pool *pool, off_profile *out,
                             offrt_error *err) {
    const off_step *step = &profile->step;
    size_t ticks = (size_t)step->tick_count, buffers = (size_t)step->buffer_count;
    const uint8_t *sizes = off_float_sizes(step, pool);
    *out = *profile;
    OFF_TAKE(pool, out->step.ticks, ticks);
    OFF_TAKE(pool, out->intervals, ticks);
    OFF_TAKE(pool, out->step.buffers, 2 * buffers);
    OFF_TAKE(pool, out->buffer_modules, 2 * buffers);
    if (!sizes || pool->failed)
        return off_no_memory(err);
    memcpy(out->step.ticks, step->ticks, ticks * sizeof *step->ticks);
    memcpy(out->intervals, profile->intervals, ticks * sizeof *profile->intervals);
    for (int32_t b = 0; b < step->buffer_count; b++) {
        out->step.buffers[b] = step->buffers[b];
        out->buffer_modules[b] = profile->buffer_modules[b];
        if (casts[b] && off_cast_bytes(casts[b]) < sizes[b] && !add_copy(b, casts[b], sizes[b], pool, out))
            return off_no_memory(err);
    }
    return off_step_validate(&out->step, err);
}

offrt_status off_inference_as_planned(const off_plan *plan, const off_profile *profile, off_pool *pool,
                                      off_profile *out, offrt_error *err) {
    off_profile laid_out;
    off_cast *casts;
    OFF_TRY(off_lay_out_calls(profile, pool, &laid_out, err));
    if (!OFF_TAKE(pool, casts, profile->step.buffer_count))
        return off_no_memory(err);
    for (const off_buffer *b = plan->step.buffers; b < plan->step.buffers + plan->step.buffer_count; b++)
        if (b->cast && b->cast_of < profile->step.buffer_count)
            casts[b->cast_of] = b->cast;
    return off_apply_casts(&laid_out, casts, pool, out, err);
}
