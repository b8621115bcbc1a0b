#include "planner/rewrite/early.h"

#include "base/names.h"
#include "base/numbers.h"
#include "planner/rewrite/families.h"

int32_t off_last_gradient_tick(const off_step *step, const off_buffer *gradient, int32_t update_tick) {
    int32_t found = 0;
    for (int32_t u = 0; u < gradient->use_count; u++)
        for (int32_t t = gradient->uses[u].first; t <= gradient->uses[u].last && t < update_tick; t++)
            found = step->ticks[t].kind == OFFRT_TICK_GRADIENT ? t : found;
    return found;
}

/* A gradient must live until the update. Nothing may write to the others before it, or use them once it has run. */
static bool can_be_early(const off_step *step, const off_buffer *buffer, int32_t gradient_tick, int32_t update_tick) {
    if (buffer->kind == OFFRT_GRADIENT)
        return off_buffer_alive(step, buffer, gradient_tick) && off_buffer_alive(step, buffer, update_tick);
    for (int32_t u = 0; u < buffer->use_count; u++) {
        const off_use *use = &buffer->uses[u];
        if (use->first < update_tick && (use->writes || use->last > gradient_tick))
            return false;
    }
    return buffer->born < 0;
}

static void rule_out(off_early *early) {
    const off_step *step = &early->original->step;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        off_early_slice *slice = &early->slices[early->slice_of[b]];
        if (!can_be_early(step, buffer, slice->gradient_tick, early->slice_of[b]))
            slice->gradient_tick = 0;
        for (int32_t s = 0; s < buffer->recipe.source_count; s++) {
            slice = &early->slices[early->slice_of[buffer->recipe.sources[s]]];
            if (buffer->born + buffer->recipe.due_ticks > slice->gradient_tick)
                slice->gradient_tick = 0;
        }
    }
}

offrt_status off_early_init(off_early *early, const off_profile *profile, off_pool *pool, offrt_error *err) {
    const off_step *step = &profile->step;
    *early = (off_early){.original = profile};
    if (!OFF_TAKE(pool, early->slices, step->tick_count) || !OFF_TAKE(pool, early->slice_of, step->buffer_count) ||
        !off_find_owners(step, profile->early_candidates, profile->early_count, early->slice_of))
        return off_no_memory(err);
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_candidate *owner = early->slice_of[b] < 0 ? NULL : &profile->early_candidates[early->slice_of[b]];
        const off_buffer *buffer = &step->buffers[b];
        early->slice_of[b] = owner ? owner->tick : 0;
        off_early_slice *slice = &early->slices[early->slice_of[b]];
        if (owner && buffer->kind == OFFRT_GRADIENT) {
            slice->gradient_tick =
                (int32_t)off_max(slice->gradient_tick, off_last_gradient_tick(step, buffer, owner->tick));
            slice->clipped |= owner->clipped;
        } else if (owner) {
            slice->bytes += buffer->size_bytes;
        }
    }
    rule_out(early);
    for (int32_t t = 0; t < step->tick_count; t++)
        early->bytes += early->slices[t].gradient_tick ? early->slices[t].bytes : 0;
    return OFFRT_OK;
}

offrt_status off_early_join(off_early *early, int64_t most_bytes, off_pool *pool, bool *joined, offrt_error *err) {
    off_ranked *order;
    int32_t count = 0, ticks = early->original->step.tick_count, last_tick = 0;
    if (!OFF_TAKE(pool, order, ticks))
        return off_no_memory(err);
    for (int32_t t = 0; t < ticks; t++)
        if (early->slices[t].chosen)
            order[count++] = (off_ranked){-early->slices[t].gradient_tick, t};
    off_sort_ranked(order, count);
    int64_t bytes = 0;
    *joined = false;
    for (int32_t i = 0; i < count; i++) {
        off_early_slice *slice = &early->slices[order[i].item];
        bool waits = last_tick && last_tick < order[i].item && bytes + slice->bytes <= most_bytes;
        *joined |= waits;
        bytes = (waits ? bytes : 0) + slice->bytes;
        last_tick = slice->gradient_tick = waits ? last_tick : slice->gradient_tick;
    }
    return OFFRT_OK;
}

/* `shared_bytes` are the temporaries of the slices in the same call. */
static void move_work(const off_early_slice *slice, int32_t update_tick, int64_t *shared_bytes, off_profile *out) {
    off_tick *tick = &out->step.ticks[slice->gradient_tick];
    off_interval *from = &out->intervals[update_tick], *to = &out->intervals[slice->gradient_tick];
    *shared_bytes += out->step.ticks[update_tick].growth_bytes;
    int64_t more_bytes = off_max(*shared_bytes - tick->growth_bytes, 0);
    tick->growth_bytes += more_bytes;
    tick->unmanaged_bytes += more_bytes;
    to->compute_s += from->compute_s;
    to->host_s += from->host_s;
    from->compute_s = from->host_s = 0;
}

static void add_use(off_buffer *buffer, off_use use, off_pool *pool) {
    off_cut_uses(buffer, use.first, use.last, pool);
    int32_t at = pool->failed ? 0 : buffer->use_count++;
    for (; at > 0 && buffer->uses[at - 1].first > use.first; at--)
        buffer->uses[at] = buffer->uses[at - 1];
    if (!pool->failed)
        buffer->uses[at] = use;
}

/* Clipping's last operation is left out, once the host has seen that its factor is 1. */
static void cut_clipping(off_buffer *gradient, int32_t after, int32_t before, off_profile *out, off_pool *pool) {
    for (int32_t u = gradient->use_count - 1; u >= 0 && !pool->failed; u--) {
        int32_t tick = (int32_t)off_min(gradient->uses[u].last, before - 1);
        if (gradient->uses[u].writes && tick >= gradient->uses[u].first && tick > after &&
            out->step.ticks[tick].kind == OFFRT_TICK_OPERATION) {
            off_cut_uses(gradient, tick, tick, pool);
            out->intervals[tick].syncs = true;
            return;
        }
    }
}

static void move_uses(const off_early_slice *slice, int32_t update_tick, off_buffer *buffer, off_profile *out,
                      off_pool *pool) {
    bool is_gradient = buffer->kind == OFFRT_GRADIENT;
    off_cut_uses(buffer, update_tick, update_tick, pool);
    if (is_gradient && slice->clipped)
        cut_clipping(buffer, slice->gradient_tick, update_tick, out, pool);
    if (!pool->failed && !(is_gradient && off_use_in(buffer, slice->gradient_tick)))
        add_use(buffer, (off_use){slice->gradient_tick, slice->gradient_tick, !is_gradient}, pool);
    buffer->early_tick = is_gradient ? 0 : slice->gradient_tick;
}

offrt_status off_early_apply(const off_early *early, off_pool *pool, off_profile *out, offrt_error *err) {
    int64_t *shared_bytes;
    if (!off_copy_for_rewrite(early->original, pool, out) || !OFF_TAKE(pool, shared_bytes, out->step.tick_count))
        return off_no_memory(err);
    for (int32_t t = 0; t < out->step.tick_count; t++)
        if (early->slices[t].chosen)
            move_work(&early->slices[t], t, &shared_bytes[early->slices[t].gradient_tick], out);
    for (int32_t b = 0; b < out->step.buffer_count && !pool->failed; b++)
        if (early->slices[early->slice_of[b]].chosen)
            move_uses(&early->slices[early->slice_of[b]], early->slice_of[b], &out->step.buffers[b], out, pool);
    return pool->failed ? off_no_memory(err) : OFFRT_OK;
}

/* Ticks are counted from the end, which a plan's folded passes all come before. */
static void follow_plan(const off_plan *plan, const off_buffer *planned, off_early *early, int32_t update_tick) {
    const off_step *step = &early->original->step;
    off_early_slice *slice = &early->slices[update_tick];
    int32_t tick = step->tick_count - (plan->step.tick_count - planned->early_tick);
    slice->chosen = slice->gradient_tick;
    if (slice->chosen && tick > slice->gradient_tick && tick < update_tick)
        slice->gradient_tick = tick;
}

offrt_status off_early_as_planned(const off_plan *plan, const off_profile *profile, off_pool *pool, off_profile *out,
                                  offrt_error *err) {
    off_early early;
    off_names names = {0};
    int32_t *planned; /* by name */
    offrt_status status = OFF_TAKE(pool, planned, plan->step.buffer_count) ? off_early_init(&early, profile, pool, err)
                                                                           : off_no_memory(err);
    for (int32_t b = 0; !status && b < plan->step.buffer_count; b++) {
        if (!plan->step.buffers[b].early_tick || plan->step.buffers[b].kind != OFFRT_PARAMETER)
            continue;
        int32_t name = off_names_add(&names, plan->step.buffers[b].name);
        if (name < 0)
            status = off_no_memory(err);
        else
            planned[name] = b;
    }
    for (int32_t c = 0; !status && c < profile->early_count; c++) {
        int32_t name = off_names_find(&names, profile->step.buffers[profile->early_candidates[c].buffer].name);
        if (name >= 0)
            follow_plan(plan, &plan->step.buffers[planned[name]], &early, profile->early_candidates[c].tick);
    }
    off_names_free(&names);
    return status ? status : off_early_apply(&early, pool, out, err);
}
