#include "base/numbers.h"
#include "profiler/store/profile.h"

#include <stdlib.h>
#include <string.h>

typedef int64_t kind_bytes[OFF_BUFFER_KINDS];

/* changes[t] is what is alive at tick t less what was alive at the tick before. */
static void add_life(const off_step *step, const off_buffer *buffer, kind_bytes *changes) {
    int32_t born = buffer->born < 0 ? 0 : buffer->born;
    changes[born][buffer->kind] += buffer->size_bytes;
    changes[(born + buffer->span) % step->tick_count][buffer->kind] -= buffer->size_bytes;
    if (born + buffer->span >= step->tick_count)
        changes[0][buffer->kind] += buffer->size_bytes;
    if (buffer->recipe.by_script) {
        changes[born + 1][buffer->kind] -= buffer->size_bytes;
        changes[born + 1 + off_plain_absence(buffer)][buffer->kind] += buffer->size_bytes;
    }
}

offrt_status off_profile_peak(const off_profile *profile, off_peak *out, offrt_error *err) {
    const off_step *step = &profile->step;
    kind_bytes *changes = calloc((size_t)step->tick_count, sizeof *changes), alive = {0};
    if (!changes)
        return off_no_memory(err);
    for (int32_t b = 0; b < step->buffer_count; b++)
        add_life(step, &step->buffers[b], changes);
    *out = (off_peak){0};
    for (int32_t t = 0; t < step->tick_count; t++) {
        int64_t footprint_bytes = step->base_bytes + step->slack_bytes + step->ticks[t].unmanaged_bytes;
        for (int k = 0; k < OFF_BUFFER_KINDS; k++) {
            alive[k] += changes[t][k];
            footprint_bytes += alive[k];
            out->kind_most_bytes[k] = off_max(out->kind_most_bytes[k], alive[k]);
        }
        if (footprint_bytes > out->step_bytes) {
            out->tick = t;
            out->step_bytes = footprint_bytes;
            memcpy(out->kind_bytes, alive, sizeof alive);
        }
    }
    out->run_bytes = off_max(out->step_bytes, step->setup_bytes + step->slack_bytes);
    free(changes);
    return OFFRT_OK;
}
