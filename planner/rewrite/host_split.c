#include "planner/rewrite/host_split.h"

#include "base/names.h"
#include "base/numbers.h"
#include "planner/rewrite/casts.h"
#include "planner/rewrite/early.h"
#include "planner/rewrite/families.h"

#define NONE (-1)
#define KERNEL_VALUE_BYTES 4
/* What a slice's small parameters, which the device still updates, may allocate there. */
#define SMALL_GROWTH_BYTES OFF_MIB

/* The kernel's time in backward, to its time in place. Writing to spares alone takes up to half as long again, since
 * the processor reads them first, and backward and the copies then want cores and memory too. */
#define EARLY_SLOWDOWN 2.25

/* What belongs to one candidate. */
typedef struct family {
    int32_t gradient;
    int64_t state_bytes;
} family;

/* Leaves each buffer's candidate in `owners`. */
static bool find_families(const off_profile *profile, int32_t *owners, family *families) {
    const off_step *step = &profile->step;
    if (!off_find_owners(step, profile->candidates, profile->candidate_count, owners))
        return false;
    for (int32_t c = 0; c < profile->candidate_count; c++)
        families[c].gradient = NONE;
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (owners[b] != NONE && step->buffers[b].kind == OFFRT_GRADIENT)
            families[owners[b]].gradient = b;
        else if (owners[b] != NONE && step->buffers[b].kind == OFFRT_STATE)
            families[owners[b]].state_bytes += step->buffers[b].size_bytes;
    return true;
}

static void add_costs(off_slice *slice, const off_candidate *candidate, int64_t weight_bytes, int64_t state_bytes,
                      off_master master) {
    static const int64_t master_value_bytes[OFF_MASTERS] = {0, 4, 8};
    int64_t wanted_bytes = candidate->way == OFF_BY_KERNEL ? KERNEL_VALUE_BYTES : master_value_bytes[master];
    int64_t widening = off_max(wanted_bytes / candidate->value_bytes, 1);
    int64_t kept_bytes = widening * state_bytes + (widening > 1 ? widening * weight_bytes : 0);
    /* The gradient is read. All else is read and written. */
    slice->host_s += (double)(2 * kept_bytes + 3 * weight_bytes) / candidate->bytes_per_s;
    slice->weight_bytes += weight_bytes;
    slice->kept_bytes += kept_bytes;
    if (candidate->way != OFF_BY_KERNEL) /* A copy of the gradient, and of the weight unless it has a master. */
        slice->passing_bytes += (widening > 1 ? widening : 2) * weight_bytes;
}

/* A buffer that is born in the update is born on the device. */
static bool can_leave(const off_step *step, const off_slice *slice, int32_t parameter, int32_t gradient) {
    if (gradient == NONE || step->buffers[parameter].born >= 0)
        return false;
    const off_buffer *buffer = &step->buffers[gradient];
    return off_buffer_alive(step, buffer, slice->first) && (buffer->born < slice->first || buffer->born > slice->last);
}

static off_clip clip_of(const off_step *step, const off_candidate *candidate, const off_buffer *gradient) {
    const off_use *latest = NULL;
    for (int32_t u = 0; u < gradient->use_count && gradient->uses[u].first < candidate->tick; u++)
        latest = &gradient->uses[u];
    int32_t tick = latest ? (int32_t)off_min(latest->last, candidate->tick - 1) : 0;
    if (!latest || !latest->writes || tick == gradient->born || step->ticks[tick].kind != OFFRT_TICK_OPERATION)
        return (off_clip){0};
    return (off_clip){tick, 2 * (double)gradient->size_bytes / candidate->bytes_per_s};
}

/* Fills in a slice for every tick. One that is not to be offered has no weights, or a `first` of NONE. */
static void gather(off_split *split, const family *families, off_master master) {
    const off_profile *profile = split->original;
    const off_step *step = &profile->step;
    for (int32_t c = 0; c < profile->candidate_count; c++) {
        const off_candidate *candidate = &profile->candidates[c];
        off_slice *slice = &split->slices[candidate->tick];
        if (!slice->weight_bytes) {
            slice->first = slice->last = candidate->tick;
            slice->may_be_early = true;
            while (candidate->way == OFF_BY_WHOLE && step->ticks[slice->last + 1].kind == OFFRT_TICK_OPERATION)
                slice->last++;
        }
        add_costs(slice, candidate, step->buffers[candidate->buffer].size_bytes, families[c].state_bytes, master);
        if (slice->first != NONE && !can_leave(step, slice, candidate->buffer, families[c].gradient))
            slice->first = NONE;
        slice->may_be_early &=
            slice->first != NONE && candidate->way == OFF_BY_KERNEL && split->early_ticks[families[c].gradient];
        if (slice->first != NONE && candidate->clipped)
            split->clips[families[c].gradient] = clip_of(step, candidate, &step->buffers[families[c].gradient]);
    }
}

offrt_status off_split_init(off_split *split, const off_profile *profile, off_master master, offrt_error *err) {
    const off_step *step = &profile->step;
    *split = (off_split){.original = profile, .profile = *profile};
    family *families;
    int32_t *slice_at;
    OFF_TAKE(&split->pool, families, profile->candidate_count);
    OFF_TAKE(&split->pool, slice_at, step->tick_count);
    OFF_TAKE(&split->pool, split->slices, step->tick_count);
    OFF_TAKE(&split->pool, split->slice_of, step->buffer_count);
    OFF_TAKE(&split->pool, split->clips, step->buffer_count);
    OFF_TAKE(&split->pool, split->early_ticks, step->buffer_count);
    if (split->pool.failed || !find_families(profile, split->slice_of, families))
        return off_no_memory(err);
    off_early early;
    OFF_TRY(off_early_init(&early, profile, &split->pool, err));
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (step->buffers[b].kind == OFFRT_GRADIENT && early.slices[early.slice_of[b]].gradient_tick)
            split->early_ticks[b] = off_last_gradient_tick(step, &step->buffers[b], early.slice_of[b]);
    gather(split, families, master);
    for (int32_t t = 0; t < step->tick_count; t++) {
        off_slice slice = split->slices[t];
        slice_at[t] = slice.weight_bytes && slice.first != NONE ? split->slice_count++ : NONE;
        if (slice_at[t] != NONE)
            split->slices[slice_at[t]] = slice;
    }
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (split->slice_of[b] != NONE)
            split->slice_of[b] = slice_at[profile->candidates[split->slice_of[b]].tick];
    return OFFRT_OK;
}

static const off_slice *chosen_slice(const off_split *split, int32_t b) {
    return split->slice_of[b] != NONE && split->slices[split->slice_of[b]].chosen ? &split->slices[split->slice_of[b]]
                                                                                  : NULL;
}

/* Unless it is early, the host first waits for the device, which may still be using the homes. */
static void rewrite_intervals(const off_slice *slice, bool is_early, off_profile *out) {
    const off_tick *start = &out->step.ticks[slice->first];
    int64_t level_bytes = off_max(start->unmanaged_bytes - start->growth_bytes, 0);
    for (int32_t t = slice->first; t <= slice->last; t++) {
        off_tick *tick = &out->step.ticks[t];
        tick->growth_bytes = off_min(tick->growth_bytes, SMALL_GROWTH_BYTES);
        tick->unmanaged_bytes = off_min(tick->unmanaged_bytes, level_bytes + tick->growth_bytes);
        out->intervals[t].compute_s = 0;
    }
    if (!is_early) {
        out->intervals[slice->first].host_s += slice->host_s;
        out->intervals[slice->first].syncs = true;
    }
}

static void send_to_host(off_split *split, off_buffer *buffer, const off_slice *slice, int32_t b) {
    off_clip clip = split->clips[b];
    bool is_early = off_is_early(split, slice) && buffer->kind == OFFRT_GRADIENT;
    if (is_early) {
        buffer->host_early_tick = split->early_ticks[b];
        buffer->host_early_s =
            EARLY_SLOWDOWN * slice->host_s * (double)buffer->size_bytes / (double)slice->weight_bytes;
    }
    off_cut_uses(buffer, slice->first, slice->last, &split->profile_pool);
    buffer->updated_on_host = true;
    buffer->host_tick = slice->first;
    if (clip.host_s > 0) {
        off_cut_uses(buffer, clip.tick, clip.tick, &split->profile_pool);
        split->profile.intervals[clip.tick].host_s += is_early ? 0 : clip.host_s;
        split->profile.intervals[clip.tick].syncs = true;
    }
}

static void renumber_sources(off_recipe *recipe, const int32_t *new_ids, off_pool *pool) {
    const int32_t *sources = recipe->sources;
    if (!recipe->source_count || !OFF_TAKE(pool, recipe->sources, recipe->source_count))
        return;
    for (int32_t s = 0; s < recipe->source_count; s++)
        recipe->sources[s] = new_ids[sources[s]];
}

static void rewrite_buffers(off_split *split, int32_t *new_ids) {
    const off_profile *profile = split->original;
    off_step *out = &split->profile.step;
    out->buffer_count = 0;
    for (int32_t b = 0; b < profile->step.buffer_count; b++) {
        const off_slice *slice = chosen_slice(split, b);
        if (slice && profile->step.buffers[b].kind == OFFRT_STATE)
            continue;
        new_ids[b] = out->buffer_count++;
        split->profile.buffer_modules[new_ids[b]] = profile->buffer_modules[b];
        off_buffer *buffer = &out->buffers[new_ids[b]];
        *buffer = profile->step.buffers[b];
        if (slice)
            send_to_host(split, buffer, slice, b);
    }
    for (int32_t b = 0; b < out->buffer_count; b++)
        renumber_sources(&out->buffers[b].recipe, new_ids, &split->profile_pool);
}

offrt_status off_split_apply(off_split *split, offrt_error *err) {
    const off_profile *profile = split->original;
    off_profile *out = &split->profile;
    off_pool *pool = &split->profile_pool;
    int32_t *new_ids;
    off_pool_free(pool);
    *pool = (off_pool){0};
    if (!off_copy_for_rewrite(profile, pool, out) || !OFF_TAKE(pool, out->buffer_modules, profile->step.buffer_count) ||
        !OFF_TAKE(pool, new_ids, profile->step.buffer_count))
        return off_no_memory(err);
    int64_t kept_bytes = 0, passing_bytes = 0;
    for (const off_slice *slice = split->slices; slice < split->slices + split->slice_count; slice++)
        if (slice->chosen) {
            rewrite_intervals(slice, off_is_early(split, slice), out);
            kept_bytes += (1 + off_is_early(split, slice)) * slice->kept_bytes;
            passing_bytes = off_max(passing_bytes, slice->passing_bytes);
        }
    split->host_state_bytes = kept_bytes + passing_bytes;
    rewrite_buffers(split, new_ids);
    return pool->failed ? off_no_memory(err) : OFFRT_OK;
}

static offrt_status choose_as_planned(off_split *split, const off_names *planned, offrt_error *err) {
    const off_step *step = &split->original->step;
    size_t found = 0;
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (step->buffers[b].kind == OFFRT_PARAMETER && split->slice_of[b] != NONE &&
            off_names_find(planned, step->buffers[b].name) >= 0) {
            split->slices[split->slice_of[b]].chosen = true;
            found++;
        }
    if (found < planned->texts.count)
        return off_fail(err, OFFRT_MISMATCH,
                        "the plan is not for this profile: it updates %zu parameters on the host, and the profile "
                        "allows that for only %zu of them; generate it from this profile",
                        planned->texts.count, found);
    return off_split_apply(split, err);
}

offrt_status off_split_as_planned(off_split *split, const off_plan *plan, const off_profile *profile,
                                  offrt_error *err) {
    *split = (off_split){.original = profile, .profile = *profile};
    if (profile->step.inference)
        return off_inference_as_planned(plan, profile, &split->profile_pool, &split->profile, err);
    if (plan->fallback)
        return off_early_as_planned(plan, profile, &split->profile_pool, &split->profile, err);
    off_names planned = {0};
    offrt_status status = OFFRT_OK;
    for (int32_t b = 0; !status && b < plan->step.buffer_count; b++)
        if (plan->step.buffers[b].updated_on_host && off_names_add(&planned, plan->step.buffers[b].name) < 0)
            status = off_no_memory(err);
    if (!status && planned.texts.count) {
        status = off_split_init(split, profile, plan->master, err);
        for (int32_t b = 0; b < plan->step.buffer_count; b++)
            split->early |= plan->step.buffers[b].host_early_tick != 0;
        status = status ? status : choose_as_planned(split, &planned, err);
    }
    off_names_free(&planned);
    return status;
}

void off_split_free(off_split *split) {
    off_pool_free(&split->pool);
    off_pool_free(&split->profile_pool);
}
