/* Keeps the runtime's plans, and puts one in force. All that can fail comes first, and leaves the earlier one as it
 * was.
 */
#include "runtime/core/runtime.h"

#include "runtime/core/timeline.h"

#include <stdlib.h>

static const off_mode *mode_of(const off_plan *plan) {
    return !plan->step.tick_count ? &off_recording : plan->step.inference ? &off_inference : &off_training;
}

static offrt_status shelve_fallback(off_shelved *next, offrt_error *err) {
    if (!(next->other = calloc(1, sizeof *next->other)))
        return off_no_memory(err);
    next->other->plan = *next->plan.fallback;
    *next->plan.fallback = (off_plan){.predicted_peak_bytes = next->other->plan.predicted_peak_bytes};
    return off_schedule_open(&next->other->schedule, &next->other->plan, err);
}

static offrt_status read_plan(const char *path, off_shelved *next, offrt_error *err) {
    if (!path)
        return off_fail(err, OFFRT_INVALID, "plan_path is required");
    OFF_TRY(off_plan_read(path, &next->plan, err));
    offrt_error fault;
    if (off_plan_check(&next->plan, &fault) != OFFRT_OK)
        return off_fail(err, fault.status, "%s: %s; generate the plan again", path, fault.message);
    OFF_TRY(off_schedule_open(&next->schedule, &next->plan, err));
    next->schedule.has_homes_in_files = off_plan_file_bytes(&next->plan) > 0;
    if (next->plan.fallback)
        OFF_TRY(shelve_fallback(next, err));
    const off_mode *mode = mode_of(&next->plan);
    return !mode->open || mode->open(&next->schedule, &next->plan.step) ? OFFRT_OK : off_no_memory(err);
}

/* A tier never shrinks, so the disk goes first: a failure there then leaves no memory pinned for nothing. */
static offrt_status reserve_tiers(offrt *rt, const off_plan *plan, offrt_error *err) {
    for (int tier = OFF_TIERS - 1; tier >= 0; tier--) {
        int64_t lacking_bytes = plan->tier_bytes[tier] - rt->homes[tier].size_bytes;
        if (lacking_bytes > 0)
            OFF_TRY(off_homes_grow(&rt->homes[tier], rt->device, tier, lacking_bytes, OFF_HOME_ALIGN, err));
    }
    return OFFRT_OK;
}

static bool has_weights_on_disk(const off_plan *plan) {
    for (int32_t b = 0; b < plan->step.buffer_count; b++) {
        offrt_buffer_kind kind = plan->step.buffers[b].kind;
        if (plan->tiers[b] == OFF_TIER_DISK && (kind == OFFRT_PARAMETER || kind == OFFRT_GRADIENT))
            return true;
    }
    return false;
}

static offrt_status prepare(offrt *rt, const char *path, off_shelved *next, offrt_error *err) {
    OFF_TRY(read_plan(path, next, err));
    off_device_kind kind = next->plan.step.device;
    if (!rt->device)
        OFF_TRY(off_device_open(kind, rt->client.gpu, rt->client.spill_dir, &rt->device, err));
    if (kind != rt->device->kind)
        return off_fail(err, OFFRT_MISMATCH, "%s is a plan for %s, but the run is on %s; record it on that device",
                        path, off_device_names[kind], off_device_names[rt->device->kind]);
    if (kind == OFF_DEVICE_CUDA && !rt->client.catches_accesses &&
        (has_weights_on_disk(&next->plan) || (next->other && has_weights_on_disk(&next->other->plan))))
        return off_fail(err, OFFRT_MISMATCH,
                        "%s puts parameters or gradients on the disk, and this client cannot keep kernels from them "
                        "there; generate it with a higher --host-limit",
                        path);
    OFF_TRY(reserve_tiers(rt, &next->plan, err));
    return next->other ? reserve_tiers(rt, &next->other->plan, err) : OFFRT_OK;
}

static void free_parts(off_shelved *shelved) {
    off_timeline_free(shelved->timeline);
    off_schedule_close(&shelved->schedule);
    off_plan_free(&shelved->plan);
}

static void free_shelved(off_shelved *shelved) {
    if (shelved->other)
        free_parts(shelved->other);
    free(shelved->other);
    free_parts(shelved);
    *shelved = (off_shelved){0};
}

offrt_status off_shelf_add(offrt *rt, const char *path, int32_t *number, offrt_error *err) {
    int32_t at = 0;
    while ((size_t)at < rt->shelf.count && (at == rt->in_force || rt->shelf.items[at].plan.step.tick_count))
        at++;
    if ((size_t)at == rt->shelf.count && !OFF_PUSH(rt->shelf, (off_shelved){0}))
        return off_no_memory(err);
    offrt_status status = prepare(rt, path, &rt->shelf.items[at], err);
    if (status != OFFRT_OK)
        free_shelved(&rt->shelf.items[at]);
    *number = at;
    rt->progress.untimed = true;
    return status;
}

/* Only the old plan or the recorder knew of writes that the client cannot see. */
static void forget_slots(offrt *rt) {
    struct off_buffer_list *lists[] = {&rt->present, &rt->absent};
    for (size_t i = 0; i < OFF_COUNT(lists); i++)
        for (offrt_buffer *buffer = TAILQ_FIRST(lists[i]); buffer; buffer = TAILQ_NEXT(buffer, link)) {
            if (buffer->block)
                off_doubt_home(rt, buffer);
            buffer->home_current &= !buffer->block || rt->in_force != OFF_NO_PLAN;
            off_schedule_bind(rt, buffer, OFF_NO_SLOT);
            buffer->used_until = -1;
            buffer->lingers = false;
        }
}

/* A store holds its buffer's memory. Fetches go on, since another plan mostly wants the same ones. */
static offrt_status retire(offrt *rt, int32_t next, offrt_error *err) {
    OFF_TRY(next == OFF_NO_PLAN ? off_runtime_drain(rt, err) : off_settle_stores(rt, err));
    off_timeline_tick(rt, OFF_NO_TICK);
    off_guard_excuse_peak(rt);
    if (off_stats_steps(rt) > rt->stats.steps) {
        rt->stats.steps++;
        rt->progress.left = false;
    }
    forget_slots(rt);
    off_schedule_rewind(&rt->schedule, &rt->plan.step);
    return OFFRT_OK;
}

static void trade(offrt *rt, off_shelved *with) {
    off_shelved next = *with;
    *with = (off_shelved){rt->plan, rt->schedule, rt->timeline, next.other};
    rt->plan = next.plan;
    rt->schedule = next.schedule;
    rt->timeline = next.timeline;
}

static void exchange(offrt *rt, int32_t number) {
    if (number == OFF_NO_PLAN)
        return;
    if (rt->falls_back)
        trade(rt, rt->other);
    rt->falls_back = false;
    off_shelved *shelved = &rt->shelf.items[number], *other = rt->other;
    rt->other = shelved->other; // NOLINT(clang-analyzer-core.NullDereference): it has been added
    shelved->other = other;
    trade(rt, shelved);
}

offrt_status off_shelf_fall_back(offrt *rt, bool wanted, offrt_error *err) {
    if (!rt->other || wanted == rt->falls_back)
        return OFFRT_OK;
    if (rt->timeline && !rt->other->timeline &&
        !(rt->other->timeline = off_timeline_open(&rt->other->plan, off_stats_steps(rt))))
        return off_no_memory(err);
    OFF_TRY(retire(rt, rt->in_force, err));
    trade(rt, rt->other);
    rt->falls_back = wanted;
    return OFFRT_OK;
}

offrt_status off_shelf_use(offrt *rt, int32_t number, bool visits, offrt_error *err) {
    if (rt->has_recorder)
        return off_fail(err, OFFRT_INVALID, "a recording is under way; close its recorder before setting a plan");
    off_shelved *next = number == OFF_NO_PLAN || number == rt->in_force ? NULL : &rt->shelf.items[number];
    if (next && rt->keeps_timeline && !visits && !next->timeline &&
        !(next->timeline = off_timeline_open(&next->plan, off_stats_steps(rt))))
        return off_no_memory(err);
    if (rt->clock || rt->in_force != OFF_NO_PLAN)
        OFF_TRY(retire(rt, number, err));
    exchange(rt, rt->in_force);
    exchange(rt, number);
    rt->in_force = number;
    rt->visits = visits;
    rt->mode = mode_of(&rt->plan);
    rt->progress.untimed |= rt->mode != &off_training;
    if (number != OFF_NO_PLAN)
        rt->host_limit_bytes = rt->plan.host_limit_bytes - rt->plan.host_state_bytes;
    return OFFRT_OK;
}

/* A copy that is under way may still report to its timeline. */
offrt_status off_shelf_remove(offrt *rt, int32_t number, offrt_error *err) {
    off_shelved *shelved = &rt->shelf.items[number];
    OFF_TRY(off_runtime_drain(rt, err));
    off_timeline_abandon(rt, shelved->timeline);
    off_timeline_abandon(rt, shelved->other ? shelved->other->timeline : NULL);
    free_shelved(shelved);
    return OFFRT_OK;
}

void off_shelf_free(offrt *rt) {
    exchange(rt, rt->in_force);
    for (size_t i = 0; i < rt->shelf.count; i++)
        free_shelved(&rt->shelf.items[i]);
    free(rt->shelf.items);
}

offrt_status offrt_set_plan(offrt *rt, const char *plan_path, offrt_error *err) {
    int32_t old = rt->in_force, next;
    if (rt->has_recorder)
        return off_shelf_use(rt, old, false, err);
    OFF_TRY(off_shelf_add(rt, plan_path, &next, err));
    offrt_status status = off_runtime_drain(rt, err);
    if (status == OFFRT_OK)
        status = off_shelf_use(rt, next, false, err);
    if (status != OFFRT_OK)
        free_shelved(&rt->shelf.items[next]);
    return status != OFFRT_OK || old == OFF_NO_PLAN ? status : off_shelf_remove(rt, old, err);
}
