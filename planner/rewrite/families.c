#include "planner/rewrite/families.h"

#include "base/names.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

/* The candidate that a gradient of the same name, or state named "NAME:KEY", belongs to. */
static int32_t owner_of(const off_names *names, const off_buffer *buffer, bool *failed) {
    if (buffer->kind != OFFRT_STATE)
        return buffer->kind == OFFRT_ACTIVATION ? -1 : off_names_find(names, buffer->name);
    const char *colon = strrchr(buffer->name, ':');
    char *name = colon ? strndup(buffer->name, (size_t)(colon - buffer->name)) : NULL;
    int32_t owner = name ? off_names_find(names, name) : -1;
    *failed |= colon && !name;
    free(name);
    return owner;
}

bool off_find_owners(const off_step *step, const off_candidate *candidates, int32_t count, int32_t *owners) {
    off_names names = {0};
    bool failed = false;
    for (int32_t c = 0; c < count; c++)
        failed |= off_names_add(&names, step->buffers[candidates[c].buffer].name) < 0;
    for (int32_t b = 0; !failed && b < step->buffer_count; b++)
        owners[b] = owner_of(&names, &step->buffers[b], &failed);
    off_names_free(&names);
    return !failed;
}

void off_cut_uses(off_buffer *buffer, int32_t first, int32_t last, off_pool *pool) {
    const off_use *uses = buffer->uses;
    int32_t count = buffer->use_count;
    buffer->use_count = 0;
    if (!OFF_TAKE(pool, buffer->uses, count + 2))
        return;
    for (int32_t u = 0; u < count; u++) {
        off_use before = uses[u], after = uses[u];
        before.last = (int32_t)off_min(before.last, first - 1);
        after.first = (int32_t)off_max(after.first, last + 1);
        if (before.first <= before.last)
            buffer->uses[buffer->use_count++] = before;
        if (after.first <= after.last)
            buffer->uses[buffer->use_count++] = after;
    }
}

bool off_copy_for_rewrite(const off_profile *profile, off_pool *pool, off_profile *out) {
    size_t tick_count = (size_t)profile->step.tick_count, buffer_count = (size_t)profile->step.buffer_count;
    *out = *profile;
    out->candidate_count = out->early_count = 0;
    OFF_TAKE(pool, out->step.ticks, tick_count);
    OFF_TAKE(pool, out->intervals, tick_count);
    OFF_TAKE(pool, out->step.buffers, buffer_count);
    if (pool->failed)
        return false;
    memcpy(out->step.ticks, profile->step.ticks, tick_count * sizeof *out->step.ticks);
    memcpy(out->intervals, profile->intervals, tick_count * sizeof *out->intervals);
    for (size_t b = 0; b < buffer_count; b++)
        out->step.buffers[b] = profile->step.buffers[b];
    return true;
}
