#include "runtime/core/runtime.h"

#include "base/numbers.h"
#include "base/size.h"
#include "runtime/devices/origin.h"

#include <stdlib.h>
#include <string.h>

static offrt_status create(const offrt_options *options, offrt **out, offrt_error *err) {
    if (!options || options->struct_size != sizeof *options)
        return off_fail(err, OFFRT_INVALID,
                        "struct_size must be sizeof(offrt_options), from a header no newer than this library");
    if (!options->inspect || !options->hold || !options->allocate || !options->move || !options->drop)
        return off_fail(err, OFFRT_INVALID, "the callbacks inspect, hold, allocate, move and drop are required");
    offrt *rt = calloc(1, sizeof *rt);
    if (!rt)
        return off_no_memory(err);
    rt->client = *options;
    rt->mode = &off_recording;
    rt->in_force = OFF_NO_PLAN;
    TAILQ_INIT(&rt->present);
    TAILQ_INIT(&rt->absent);
    *out = rt;
    return OFFRT_OK;
}

static offrt_status deliver(offrt *rt, offrt_status status, offrt **out) {
    if (status != OFFRT_OK)
        offrt_close(rt);
    *out = status == OFFRT_OK ? rt : NULL;
    return status;
}

offrt_status offrt_open(const offrt_options *options, offrt **out, offrt_error *err) {
    offrt *rt;
    OFF_TRY(create(options, &rt, err));
    return deliver(rt, offrt_set_plan(rt, options->plan_path, err), out);
}

offrt_status off_runtime_open_frugal(const offrt_options *options, off_device_kind device, offrt **out,
                                     offrt_error *err) {
    offrt *rt;
    OFF_TRY(create(options, &rt, err));
    rt->host_limit_bytes = off_host_available_bytes() / 5 * 4;
    return deliver(rt, off_device_open(device, options->gpu, options->spill_dir, &rt->device, err), out);
}

offrt_status offrt_add(offrt *rt, offrt_buffer_kind kind, void *block, int64_t size_bytes, void *tag,
                       offrt_buffer **out, offrt_error *err) {
    if ((unsigned)kind >= OFF_BUFFER_KINDS || !block || size_bytes < 1 || size_bytes > OFF_MAX_BYTES)
        return off_fail(err, OFFRT_INVALID, "a buffer needs a kind, an address and a positive size");
    offrt_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return off_no_memory(err);
    *buffer = (offrt_buffer){.kind = kind,
                             .size_bytes = size_bytes,
                             .tag = tag,
                             .slot = OFF_NO_SLOT,
                             .traced_slot = OFF_NO_SLOT,
                             .block = block,
                             .origin = kind == OFFRT_PARAMETER ? off_origin_claim(block, size_bytes) : NULL,
                             .used_until = -1};
    TAILQ_INSERT_TAIL(&rt->present, buffer, link);
    rt->present_bytes += size_bytes;
    if (kind == OFFRT_ACTIVATION)
        rt->fresh = buffer;
    *out = buffer;
    return OFFRT_OK;
}

offrt_status offrt_name(offrt *rt, offrt_buffer *buffer, const char *name, offrt_error *err) {
    if (buffer->kind == OFFRT_ACTIVATION || !name)
        return off_fail(err, OFFRT_INVALID, "only parameters, gradients and state have names");
    int32_t index = off_names_find(&rt->schedule.names[buffer->kind], name);
    off_schedule_bind(rt, buffer, index < 0 ? OFF_NO_SLOT : rt->schedule.slots_by_name[buffer->kind].items[index]);
    if (rt->mode->note_name)
        rt->mode->note_name(rt, buffer);
    return OFFRT_OK;
}

void offrt_remove(offrt *rt, offrt_buffer *buffer) {
    off_settle(rt, buffer, NULL); /* Nobody wants the result of the copy any more. */
    off_drop_home(rt, buffer);
    off_drop_origin(rt, buffer);
    off_recipe_remove(rt, buffer);
    off_schedule_bind(rt, buffer, OFF_NO_SLOT);
    struct off_buffer_list *list = buffer->block ? &rt->present : &rt->absent;
    TAILQ_REMOVE(list, buffer, link);
    rt->present_bytes -= buffer->block ? buffer->size_bytes : 0;
    if (rt->fresh == buffer)
        rt->fresh = NULL;
    free(buffer);
}

static void protect(offrt *rt, offrt_buffer *const *buffers, size_t count) {
    for (size_t i = 0; i < count; i++)
        buffers[i]->used_until = off_max(buffers[i]->used_until, rt->clock);
}

static offrt_status bring_in(offrt *rt, offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    for (size_t u = 0; u < use_count; u++) {
        rt->stats.unplanned_fetch_count += uses[u]->residency == OFF_AWAY;
        OFF_TRY(off_fetch(rt, uses[u], err));
    }
    for (size_t u = 0; u < use_count; u++)
        OFF_TRY(off_need(rt, uses[u], err));
    return OFFRT_OK;
}

offrt_status offrt_tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses, size_t use_count,
                        offrt_error *err) {
    if ((unsigned)kind >= OFF_TICK_KINDS || !label)
        return off_fail(err, OFFRT_INVALID, "a tick needs a kind and a label");
    if (rt->mode->approach)
        OFF_TRY(rt->mode->approach(rt, kind, label, err));
    rt->clock++;
    if (off_starts_pass(kind, &rt->progress.in_backward)) {
        rt->progress.passes++;
        rt->schedule.scale = 1;
    }
    protect(rt, uses, use_count);
    protect(rt, &rt->fresh, rt->fresh != NULL);
    offrt_status status = rt->mode->tick(rt, kind, label, uses, use_count, err);
    rt->fresh = NULL;
    rt->input_bytes = 0;
    if (kind == OFFRT_TICK_STEP)
        off_stats_end_step(rt);
    if (status == OFFRT_OK)
        status = bring_in(rt, uses, use_count, err);
    return status == OFFRT_OK ? off_guard_check_peak(rt, err) : status;
}

void offrt_set_input(offrt *rt, int64_t input_bytes) {
    rt->input_bytes = input_bytes;
}

offrt_status offrt_set_stream(offrt *rt, void *stream, offrt_error *err) {
    return rt->device->ops->use_stream(rt->device, stream, err);
}

offrt_status offrt_make_room(offrt *rt, offrt_buffer *const *keep, size_t keep_count, offrt_error *err) {
    if (off_planned_interval(rt) == OFF_NO_TICK)
        rt->clock++; /* What was kept last time may go now. */
    protect(rt, keep, keep_count);
    /* Loading a weight takes its source too, which is up to eight times as large if the loader quantises it, and the
     * temporaries of that. */
    int64_t largest_bytes = rt->schedule.largest_buffer_bytes;
    int64_t recorded_bytes = off_min(rt->plan.step.setup_bytes - rt->plan.step.base_bytes, 32 * largest_bytes);
    return off_guard_shed(rt, off_max(2 * largest_bytes, recorded_bytes), err);
}

offrt_status offrt_check_model(const offrt *rt, const char *const *lines, size_t line_count, offrt_error *err) {
    const off_step *step = &rt->plan.step;
    for (size_t i = 0; i < line_count || i < (size_t)step->model_count; i++) {
        const char *found = i < line_count ? lines[i] : "nothing";
        const char *planned = i < (size_t)step->model_count ? step->model[i] : "nothing";
        if (strcmp(found, planned) != 0)
            return off_fail(err, OFFRT_MISMATCH,
                            "the plan is for another model: as parameter %zu it has %.300s where the script has "
                            "%.300s; record this script and generate a plan for it",
                            i + 1, planned, found);
    }
    return OFFRT_OK;
}

offrt_status off_settle_stores(offrt *rt, offrt_error *err) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        if (buffer->residency == OFF_STORING)
            OFF_TRY(off_settle(rt, buffer, err));
        buffer->used_until = off_min(buffer->used_until, rt->clock);
        off_doubt_home(rt, buffer);
    }
    return OFFRT_OK;
}

offrt_status off_runtime_drain(offrt *rt, offrt_error *err) {
    rt->schedule.following = false;
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->present), *next; buffer; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        OFF_TRY(off_settle(rt, buffer, err));
    }
    return OFFRT_OK;
}

offrt_status offrt_restore(offrt *rt, offrt_error *err) {
    OFF_TRY(off_runtime_drain(rt, err));
    OFF_TRY(off_recompute_strays(rt, OFF_NO_TICK, err)); /* It may shed other buffers, so it comes first. */
    for (offrt_buffer *buffer = TAILQ_FIRST(&rt->absent), *next; buffer; buffer = next) {
        next = TAILQ_NEXT(buffer, link);
        OFF_TRY(off_need(rt, buffer, err));
    }
    return TAILQ_EMPTY(&rt->absent)
               ? OFFRT_OK
               : off_fail(err, OFFRT_CLIENT, "a buffer cannot return to the device while its address is in use");
}

void offrt_close(offrt *rt) {
    if (!rt)
        return;
    while (!TAILQ_EMPTY(&rt->present))
        offrt_remove(rt, TAILQ_FIRST(&rt->present)); // NOLINT(clang-analyzer-unix.Malloc): it unlinks before it frees
    while (!TAILQ_EMPTY(&rt->absent))
        offrt_remove(rt, TAILQ_FIRST(&rt->absent)); // NOLINT(clang-analyzer-unix.Malloc)
    if (rt->device) {
        rt->device->ops->synchronize(rt->device, NULL); /* Kernels may still be reading homes. */
        rt->device->ops->close(rt->device);
    }
    for (int tier = 0; tier < OFF_TIERS; tier++)
        off_homes_free(&rt->homes[tier]);
    off_shelf_free(rt);
    free(rt);
}
