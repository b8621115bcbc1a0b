#include "profiler/store/profile.h"

#include "base/array.h"
#include "base/size.h"

#include <stdlib.h>
#include <string.h>

/* Keeps every quotient in a simulation finite. */
#define MAX_BYTES_PER_S 1e18

const char *const off_phase_names[OFF_PHASES] = {"forward", "backward", "update", "other"};
const char *const off_host_way_names[OFF_HOST_WAYS] = {"kernel", "slice", "whole"};

/* False for NaN too. */
static bool within(double value, double least, double most) {
    return value >= least && value <= most;
}

static bool is_module(const off_profile *profile, int32_t index) {
    return index >= -1 && index < profile->module_count;
}

static offrt_status validate_header(const off_profile *profile, offrt_error *err) {
    if (!profile->device_name || !profile->clock || !profile->command || !profile->framework)
        return off_fail(err, OFFRT_INVALID, "the device's name, the clock, the command or the framework is missing");
    const int64_t free_bytes[] = {profile->device_free_bytes, profile->host_free_bytes, profile->disk_free_bytes};
    for (int i = 0; i < 3; i++)
        if (free_bytes[i] < 0)
            return off_fail(err, OFFRT_INVALID, "the free space of the device, the host or the disk is negative");
    if (profile->device_free_bytes > OFF_MAX_BYTES || profile->host_free_bytes > OFF_MAX_BYTES)
        return off_fail(err, OFFRT_INVALID, "the free memory of the device or the host is absurd");
    if (profile->timed_steps < 0)
        return off_fail(err, OFFRT_INVALID, "the number of timed steps is negative");
    if (profile->step.model_count < 0 || profile->step.model_count > OFF_MAX_BUFFERS)
        return off_fail(err, OFFRT_INVALID, "a model has at most %d parameters", OFF_MAX_BUFFERS);
    for (int32_t m = 0; m < profile->step.model_count; m++)
        if (!profile->step.model[m])
            return off_fail(err, OFFRT_INVALID, "parameter %d of the model has no description", m);
    return OFFRT_OK;
}

static offrt_status validate_modules(const off_profile *profile, offrt_error *err) {
    if (profile->module_count < 0 || profile->module_count > OFF_MAX_MODULES)
        return off_fail(err, OFFRT_INVALID, "a profile has at most %d modules", OFF_MAX_MODULES);
    for (int32_t m = 0; m < profile->module_count; m++) {
        const off_module *module = &profile->modules[m];
        if (!module->name || !module->class_name)
            return off_fail(err, OFFRT_INVALID, "module %d lacks a name or a class", m);
        if (module->parent < -1 || module->parent >= m)
            return off_fail(err, OFFRT_INVALID, "module %d ('%.200s') has a parent that does not come before it", m,
                            module->name);
    }
    for (int32_t b = 0; b < profile->step.buffer_count; b++)
        if (!is_module(profile, profile->buffer_modules[b]))
            return off_fail(err, OFFRT_INVALID, "buffer %d belongs to a module that is not listed", b);
    return OFFRT_OK;
}

static offrt_status validate_intervals(const off_profile *profile, offrt_error *err) {
    for (int32_t t = 0; t < profile->step.tick_count; t++) {
        const off_interval *interval = &profile->intervals[t];
        if (!within(interval->compute_s, 0, OFF_MAX_SECONDS) || !within(interval->host_s, 0, OFF_MAX_SECONDS))
            return off_fail(err, OFFRT_INVALID, "tick %d has a negative or absurd time", t);
        if ((unsigned)interval->phase >= OFF_PHASES)
            return off_fail(err, OFFRT_INVALID, "tick %d has an unknown phase", t);
        if (!is_module(profile, interval->module))
            return off_fail(err, OFFRT_INVALID, "tick %d belongs to a module that is not listed", t);
    }
    return OFFRT_OK;
}

static offrt_status validate_link(const off_profile *profile, off_tier tier, offrt_error *err) {
    const off_link *link = &profile->links[tier];
    int measured = 0;
    for (int d = 0; d < OFF_DIRECTIONS; d++) {
        if (!within(link->bytes_per_s[d], 0, MAX_BYTES_PER_S) ||
            !within(link->duplex_bytes_per_s[d], 0, MAX_BYTES_PER_S) ||
            !within(link->latency_s[d], 0, OFF_MAX_SECONDS) || !within(link->compute_s_per_byte[d], 0, 1))
            return off_fail(err, OFFRT_INVALID, "the link to the %s has a negative or absurd figure",
                            off_tier_names[tier]);
        measured += (link->bytes_per_s[d] >= 1) + (link->duplex_bytes_per_s[d] >= 1);
    }
    bool required = tier == (profile->step.device == OFF_DEVICE_CUDA ? OFF_TIER_HOST : OFF_TIER_DISK);
    bool claimed = link->bytes_per_s[OFF_OUT] > 0 || link->bytes_per_s[OFF_IN] > 0;
    if ((required || claimed) && measured < 2 * OFF_DIRECTIONS)
        return off_fail(err, OFFRT_INVALID, "the link to the %s lacks a speed", off_tier_names[tier]);
    return OFFRT_OK;
}

static const char *fault_in_candidate(const off_step *step, const off_candidate *candidate, int32_t least_buffer,
                                      bool for_host) {
    if (for_host && step->device != OFF_DEVICE_CUDA)
        return "is on a device other than CUDA";
    if (candidate->buffer < least_buffer || candidate->buffer >= step->buffer_count ||
        step->buffers[candidate->buffer].kind != OFFRT_PARAMETER)
        return "is no parameter, or is out of order";
    if (candidate->tick < 0 || candidate->tick >= step->tick_count ||
        step->ticks[candidate->tick].kind != OFFRT_TICK_UPDATE)
        return "is not at an update tick";
    bool sized = candidate->value_bytes == 2 || candidate->value_bytes == 4 || candidate->value_bytes == 8;
    if (for_host &&
        ((unsigned)candidate->way >= OFF_HOST_WAYS || !sized || !within(candidate->bytes_per_s, 1, MAX_BYTES_PER_S)))
        return "has an unknown way or an absurd figure";
    return NULL;
}

static offrt_status validate_candidates(const off_step *step, const off_candidate *candidates, int32_t count,
                                        bool for_host, offrt_error *err) {
    for (int32_t c = 0; c < count; c++) {
        const char *fault = fault_in_candidate(step, &candidates[c], c ? candidates[c - 1].buffer + 1 : 0, for_host);
        if (fault)
            return off_fail(err, OFFRT_INVALID, "%s candidate %d %s", for_host ? "host" : "early", c, fault);
    }
    return OFFRT_OK;
}

static bool is_sound(const off_rank *rank) {
    const int64_t sizes[] = {rank->peak_bytes, rank->bucket_bytes, rank->gathered_bytes};
    bool sound = within(rank->compute_s, 0, OFF_MAX_SECONDS * OFF_MAX_TICKS);
    for (size_t i = 0; i < OFF_COUNT(sizes); i++)
        sound &= sizes[i] >= 0;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        sound &= rank->kind_bytes[kind] >= 0;
    for (int d = 0; d < OFF_DIRECTIONS; d++)
        sound &= within(rank->bytes_per_s[d], 0, MAX_BYTES_PER_S);
    return sound && rank->tick_count > 0 && rank->local_ranks > 0 && rank->local_ranks <= rank->world_size;
}

static offrt_status validate_ranks(const off_profile *profile, offrt_error *err) {
    for (int32_t r = 0; r < profile->rank_count; r++) {
        const off_rank *rank = &profile->ranks[r];
        if (rank->rank < (r ? rank[-1].rank + 1 : 0) || rank->rank >= rank->world_size)
            return off_fail(err, OFFRT_INVALID, "rank %d is out of order, or beyond the job's size", rank->rank);
        if (!is_sound(rank))
            return off_fail(err, OFFRT_INVALID, "rank %d has a negative or absurd figure", rank->rank);
    }
    return OFFRT_OK;
}

offrt_status off_profile_validate(const off_profile *profile, offrt_error *err) {
    OFF_TRY(off_step_validate(&profile->step, err));
    OFF_TRY(validate_header(profile, err));
    if (!within(profile->step.python_s, 0, 1))
        return off_fail(err, OFFRT_INVALID, "the host's python_s is negative or absurd");
    OFF_TRY(validate_modules(profile, err));
    OFF_TRY(validate_intervals(profile, err));
    OFF_TRY(validate_candidates(&profile->step, profile->candidates, profile->candidate_count, true, err));
    OFF_TRY(validate_candidates(&profile->step, profile->early_candidates, profile->early_count, false, err));
    OFF_TRY(validate_ranks(profile, err));
    OFF_TRY(validate_link(profile, OFF_TIER_HOST, err));
    return validate_link(profile, OFF_TIER_DISK, err);
}

void off_profile_free(off_profile *profile) {
    off_step_free(&profile->step);
    for (int32_t m = 0; profile->modules && m < profile->module_count; m++) {
        free(profile->modules[m].name);
        free(profile->modules[m].class_name);
    }
    free(profile->intervals);
    free(profile->buffer_modules);
    free(profile->modules);
    free(profile->candidates);
    free(profile->early_candidates);
    free(profile->ranks);
    free(profile->device_name);
    free(profile->clock);
    free(profile->command);
    free(profile->framework);
    memset(profile, 0, sizeof *profile);
}
