/* Puts a plan in force. All that can fail comes first, and leaves the earlier plan as it was. */
#include "runtime/core/runtime.h"

#include "runtime/core/timeline.h"

typedef struct loaded_plan {
    off_plan plan;
    off_schedule schedule;
    off_run_timeline *timeline;
} loaded_plan;

static const off_mode *mode_of(const off_plan *plan) {
    return plan->step.inference ? &off_inference : &off_training;
}

static offrt_status read_plan(const char *path, loaded_plan *next, offrt_error *err) {
    if (!path)
        return off_fail(err, OFFRT_INVALID, "plan_path is required");
    OFF_TRY(off_plan_read(path, &next->plan, err));
    offrt_error fault;
    if (off_plan_check(&next->plan, &fault) != OFFRT_OK)
        return off_fail(err, fault.status, "%s: %s; generate the plan again", path, fault.message);
    OFF_TRY(off_schedule_open(&next->schedule, &next->plan, err));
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

/* Only the old plan or the recorder knew of writes that the client cannot see, so no block is taken to equal its home.
 */
static void forget_slots(offrt *rt) {
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        buffer->slot = OFF_NO_SLOT;
        buffer->used_until = -1;
        buffer->home_current = false;
    }
    TAILQ_FOREACH(buffer, &rt->absent, link) {
        buffer->slot = OFF_NO_SLOT;
        buffer->used_until = -1;
    }
}

static offrt_status retire(offrt *rt, loaded_plan *next, offrt_error *err) {
    OFF_TRY(off_runtime_drain(rt, err));
    if (rt->timeline && !(next->timeline = off_timeline_open(&next->plan, off_stats_steps(rt))))
        return off_no_memory(err);
    off_timeline_abandon(rt);
    off_guard_excuse_peak(rt);
    rt->stats.steps = off_stats_steps(rt);
    forget_slots(rt);
    return OFFRT_OK;
}

static offrt_status prepare(offrt *rt, const char *path, loaded_plan *next, offrt_error *err) {
    OFF_TRY(read_plan(path, next, err));
    off_device_kind kind = next->plan.step.device;
    if (!rt->device) {
        OFF_TRY(off_device_open(kind, rt->client.gpu, rt->client.spill_dir, &rt->device, err));
        return reserve_tiers(rt, &next->plan, err);
    }
    if (kind != rt->device->kind)
        return off_fail(err, OFFRT_MISMATCH, "%s is a plan for %s, but the run is on %s; record it on that device",
                        path, off_device_names[kind], off_device_names[rt->device->kind]);
    OFF_TRY(reserve_tiers(rt, &next->plan, err));
    return retire(rt, next, err);
}

offrt_status offrt_set_plan(offrt *rt, const char *plan_path, offrt_error *err) {
    if (rt->has_recorder)
        return off_fail(err, OFFRT_INVALID, "a recording is under way; close its recorder before setting a plan");
    loaded_plan next = {0}, unused;
    offrt_status status = prepare(rt, plan_path, &next, err);
    if (status == OFFRT_OK) {
        unused = (loaded_plan){rt->plan, rt->schedule, rt->timeline};
        rt->plan = next.plan;
        rt->schedule = next.schedule;
        rt->timeline = next.timeline;
        rt->mode = mode_of(&rt->plan);
        rt->host_limit_bytes = rt->plan.host_limit_bytes - rt->plan.host_state_bytes;
    } else {
        unused = next;
    }
    off_timeline_free(unused.timeline);
    off_schedule_close(&unused.schedule);
    off_plan_free(&unused.plan);
    return status;
}
