/* Activations that are dropped and computed again. The client holds each recipe; here are only its sources. */
#include "runtime/core/runtime.h"

#include "base/size.h"
#include "runtime/core/timeline.h"

#include <stdlib.h>
#include <string.h>

static void forget_recipe(offrt_buffer *buffer) {
    for (size_t s = 0; s < buffer->sources.count; s++)
        buffer->sources.items[s]->dependents--;
    free(buffer->sources.items);
    memset(&buffer->sources, 0, sizeof buffer->sources);
    buffer->has_recipe = false;
}

offrt_status offrt_set_recipe(offrt *rt, offrt_buffer *buffer, offrt_buffer *const *sources, size_t source_count,
                              offrt_error *err) {
    if (!rt->client.discard || !rt->client.recompute)
        return off_fail(err, OFFRT_INVALID, "recipes need the callbacks discard and recompute");
    if (!buffer || buffer != rt->fresh)
        return off_fail(err, OFFRT_INVALID, "a recipe is for the activation that was added last, before its save tick");
    forget_recipe(buffer);
    for (size_t s = 0; s < source_count; s++) {
        if (sources[s] == buffer || !OFF_PUSH(buffer->sources, sources[s])) {
            forget_recipe(buffer);
            return sources[s] == buffer ? off_fail(err, OFFRT_INVALID, "an activation cannot be its own source")
                                        : off_no_memory(err);
        }
        sources[s]->dependents++;
    }
    buffer->has_recipe = true;
    return OFFRT_OK;
}

static void unlist(struct off_buffer_list *list, offrt_buffer *source) {
    for (offrt_buffer *buffer = TAILQ_FIRST(list); buffer && source->dependents; buffer = TAILQ_NEXT(buffer, link))
        for (size_t s = buffer->sources.count; s-- > 0;)
            if (buffer->sources.items[s] == source) {
                buffer->sources.items[s] = buffer->sources.items[--buffer->sources.count];
                source->dependents--;
            }
}

void off_recipe_remove(offrt *rt, offrt_buffer *buffer) {
    rt->dropped_count -= buffer->residency == OFF_DROPPED;
    forget_recipe(buffer);
    unlist(&rt->absent, buffer);
    unlist(&rt->present, buffer);
}

offrt_status off_drop(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    if (buffer->residency == OFF_RESIDENT && buffer->has_recipe) {
        OFF_TRY(rt->device->ops->join(rt->device, err));
        if (rt->client.discard(rt->client.user, buffer->tag)) {
            off_drop_home(rt, buffer);
            off_set_block(rt, buffer, NULL);
            buffer->residency = OFF_DROPPED;
            rt->dropped_count++;
        }
    }
    return off_release(rt, buffer, err);
}

/* Off the plan each recipe of a chain makes room for itself, perhaps by storing what the one before has made. */
static offrt_status gather_sources(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    const off_schedule *schedule = &rt->schedule;
    int64_t wanted_bytes = buffer->size_bytes + off_absent_bytes(buffer->sources.items, buffer->sources.count);
    int64_t scratch_bytes = buffer->slot == OFF_NO_SLOT ? schedule->largest_growth_bytes
                                                        : rt->plan.step.buffers[buffer->slot].recipe.scratch_bytes;
    if (!schedule->following || schedule->wary)
        OFF_TRY(off_guard_shed(rt, wanted_bytes + (int64_t)((double)scratch_bytes * schedule->scale), err));
    for (size_t s = 0; s < buffer->sources.count; s++)
        OFF_TRY(off_need(rt, buffer->sources.items[s], err));
    return OFFRT_OK;
}

/* None of its sources is dropped. */
static offrt_status run_recipe(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    off_lend(buffer->sources.items, buffer->sources.count, true);
    offrt_status status = gather_sources(rt, buffer, err);
    off_lend(buffer->sources.items, buffer->sources.count, false);
    OFF_TRY(status);
    OFF_TRY(rt->device->ops->end_batch(rt->device, err)); /* So that its copies run meanwhile. */
    OFF_TRY(rt->device->ops->join(rt->device, err));      /* Its sources may have been made on another stream. */
    int64_t *span_ns = off_timeline_begin(rt, buffer, OFF_RECOMPUTE);
    void *block = rt->client.recompute(rt->client.user, buffer->tag);
    off_timeline_end(rt, span_ns);
    if (!block)
        return off_fail(err, OFFRT_NO_MEMORY,
                        "the device has no room to recompute an activation of %s; make a plan with a lower limit",
                        off_size(buffer->size_bytes).text);
    off_set_block(rt, buffer, block);
    buffer->residency = OFF_RESIDENT;
    rt->dropped_count--;
    rt->stats.recomputed_bytes += buffer->size_bytes;
    forget_recipe(buffer);
    return rt->device->ops->join(rt->device, err); /* It may be read on another. */
}

static offrt_buffer *dropped_source(const offrt_buffer *buffer) {
    for (size_t s = 0; s < buffer->sources.count; s++)
        if (buffer->sources.items[s]->residency == OFF_DROPPED)
            return buffer->sources.items[s];
    return NULL;
}

/* A chain of recipes can be as long as the network, so it is walked without recursion. */
offrt_status off_recompute(offrt *rt, offrt_buffer *buffer, offrt_error *err) {
    for (buffer->waiter = NULL; buffer;) {
        offrt_buffer *source = dropped_source(buffer);
        if (source)
            source->waiter = buffer;
        else
            OFF_TRY(run_recipe(rt, buffer, err));
        buffer = source ? source : buffer->waiter;
    }
    return OFFRT_OK;
}

static bool is_stray(const offrt *rt, const offrt_buffer *buffer, int32_t tick) {
    const off_step *step = &rt->plan.step;
    return buffer->residency == OFF_DROPPED && (tick == OFF_NO_TICK || buffer->slot == OFF_NO_SLOT ||
                                                !off_buffer_alive(step, &step->buffers[buffer->slot], tick));
}

offrt_status off_recompute_strays(offrt *rt, int32_t tick, offrt_error *err) {
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->absent); buffer && rt->dropped_count;) {
        bool stray = is_stray(rt, buffer, tick);
        rt->schedule.wary |= stray;
        if (stray)
            OFF_TRY(off_recompute(rt, buffer, err));
        buffer = stray ? TAILQ_FIRST(&rt->absent) : TAILQ_NEXT(buffer, link); /* That rearranges the list. */
    }
    return OFFRT_OK;
}
