/* Makes a profile of what has been recorded. */
#include "profiler/recorder/state.h"

#include "base/numbers.h"

/* On the CPU the heap rounds each buffer up to a page, and the base differs a little from run to run. On a GPU, free
 * memory that shares a chunk or a segment with a live block cannot serve a large one. That matters only up to the size
 * of the largest, and grows with the number of blocks; docs/gpu.md has the measurements. */
int64_t off_slack_bytes(off_device_kind device, int64_t growth_bytes, int64_t buffer_bytes, int64_t buffer_count) {
    if (device == OFF_DEVICE_CPU)
        return 16 * OFF_MIB + buffer_count * OFF_HOME_ALIGN;
    return 128 * OFF_MIB + off_min(growth_bytes, off_min(off_max(buffer_bytes / 19, 512 * OFF_MIB), 1536 * OFF_MIB));
}

typedef struct extent {
    int64_t growth_bytes, buffer_bytes, largest_bytes;
} extent;

static extent extent_of(const off_step *step) {
    extent of = {.largest_bytes = OFF_MIB};
    for (int32_t t = 0; t < step->tick_count; t++)
        of.growth_bytes = off_max(of.growth_bytes, step->ticks[t].growth_bytes);
    for (int32_t b = 0; b < step->buffer_count; b++) {
        of.buffer_bytes += step->buffers[b].size_bytes;
        of.largest_bytes = off_max(of.largest_bytes, step->buffers[b].size_bytes);
    }
    return of;
}

/* A sample has the most since the one before, which may be long ago. */
static int64_t present_base_bytes(const off_recorder *recorder) {
    off_memory_sample memory = {0};
    for (int i = 0; i < 2; i++)
        recorder->sample(recorder->rt->client.user, &memory);
    return memory.base_bytes;
}

/* The recording's own homes are free again when a plan runs. */
static offrt_status describe_machine(offrt *rt, off_company company, off_profile *profile, offrt_error *err) {
    off_device_info info;
    OFF_TRY(rt->device->ops->info(rt->device, &info, err));
    int64_t sharers = 1 + company.other_count;
    profile->device_free_bytes =
        info.free_bytes / (rt->device->kind == OFF_DEVICE_CPU ? sharers : 1) + info.process_bytes;
    profile->host_free_bytes = off_host_available_bytes() / sharers + rt->homes[OFF_TIER_HOST].size_bytes;
    profile->disk_free_bytes = info.disk_free_bytes / sharers + rt->homes[OFF_TIER_DISK].size_bytes;
    return (profile->device_name = strdup(info.name)) ? OFFRT_OK : off_no_memory(err);
}

/* Ranks meet to measure, so they must not decide differently. */
static offrt_status describe_links(off_recorder *recorder, off_profile_request request, extent of, off_profile *profile,
                                   offrt_error *err) {
    off_findings *findings = recorder->findings;
    off_peak peak;
    OFF_TRY(off_profile_peak(profile, &peak, err));
    bool spares_disk = request.may_spare_disk && recorder->rt->device->kind == OFF_DEVICE_CUDA &&
                       !request.company.other_count && peak.run_bytes < profile->host_free_bytes / 2;
    int tier_count = spares_disk ? OFF_TIER_DISK : OFF_TIERS;
    if (findings->tier_count < tier_count)
        OFF_TRY(off_calibrate_with(request.company, recorder->rt->device, tier_count, of.buffer_bytes, of.largest_bytes,
                                   findings->links, err));
    findings->tier_count = (int)off_max(findings->tier_count, tier_count);
    memcpy(profile->links, findings->links, sizeof profile->links);
    return OFFRT_OK;
}

offrt_status off_recorder_finish(off_recorder *recorder, off_profile_request request, off_profile *profile,
                                 offrt_error *err) {
    offrt *rt = recorder->rt;
    off_step *step = &profile->step;
    step->device = rt->device->kind;
    OFF_TRY(off_recorder_suspend(recorder, err));
    if (recorder->out_of_memory || !(profile->clock = strdup(recorder->timing.clock)))
        return off_no_memory(err);
    OFF_TRY(recorder->calls.order.count ? off_calls_merge(&recorder->calls, &recorder->trace, profile, err)
                                        : off_trace_merge(&recorder->trace, request.input_bytes, profile, err));
    extent of = extent_of(step);
    step->base_bytes = off_max(recorder->base_bytes, present_base_bytes(recorder));
    step->setup_bytes = recorder->findings->setup_bytes;
    step->slack_bytes = off_slack_bytes(step->device, of.growth_bytes, of.buffer_bytes, step->buffer_count);
    OFF_TRY(describe_machine(rt, request.company, profile, err));
    OFF_TRY(describe_links(recorder, request, of, profile, err));
    return off_profile_validate(profile, err);
}
