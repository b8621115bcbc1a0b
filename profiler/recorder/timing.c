#include "profiler/recorder/timing.h"

#include "base/numbers.h"
#include "profiler/recorder/host_times.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TRIAL_MARGIN_S 0.001
#define BUSY_TAIL_S 0.001
#define SLOW_S 0.002

void off_timing_start(off_timing *timing, off_device *device, bool script_profiles) {
    timing->device = device;
    timing->skips = true; /* Work may be under way. */
    if (script_profiles)
        off_describe(&timing->refusal, OFFRT_DEVICE, "the script runs a profiler of its own");
    else if (device->kind == OFF_DEVICE_CUDA && off_collector_open(&timing->collector, &timing->refusal) != OFFRT_OK)
        timing->collector = NULL;
}

static offrt_status begin(off_timing *timing, off_traced_tick *tick, off_lead *lead, double lead_s, offrt_error *err) {
    off_device *device = timing->device;
    offrt_status status = device->ops->begin_lap(device, timing->collector ? 0 : lead_s, &tick->led, err);
    timing->lead = status == OFFRT_OK ? lead : NULL;
    tick->begin_ns = tick->end_ns = off_now_ns();
    return status;
}

offrt_status off_timing_begin(off_timing *timing, off_traced_tick *tick, off_care care, offrt_error *err) {
    tick->begin_ns = tick->end_ns = off_now_ns();
    if (timing->device->kind == OFF_DEVICE_CPU)
        return OFFRT_OK;
    off_lead *lead = off_leads_find(&timing->leads, tick);
    if (!lead)
        return off_no_memory(err);
    bool was_ahead = timing->skips;
    timing->lead = lead;
    tick->untimed = timing->skips = care == OFF_UNTIMED || (care == OFF_TIMED_IF_SLOW && lead->host_s < SLOW_S);
    if (timing->skips)
        return OFFRT_OK;
    if (was_ahead)
        OFF_TRY(timing->device->ops->synchronize(timing->device, err));
    return begin(timing, tick, lead, off_lead_wanted_s(lead), err);
}

/* A recipe is tried only once, so it gets a wider margin. It never waits for the GPU. */
offrt_status off_timing_begin_trial(off_timing *timing, off_traced_tick *trial, offrt_error *err) {
    trial->begin_ns = trial->end_ns = off_now_ns();
    if (timing->device->kind == OFF_DEVICE_CPU)
        return OFFRT_OK;
    timing->trial_lead.misses = 0;
    return begin(timing, trial, &timing->trial_lead, off_lead_wanted_s(&timing->trial_lead) + TRIAL_MARGIN_S, err);
}

offrt_status off_timing_end(off_timing *timing, off_traced_tick *tick, offrt_error *err) {
    tick->end_ns = off_now_ns();
    double wall_s = off_seconds(tick->end_ns - tick->begin_ns);
    if (timing->device->kind == OFF_DEVICE_CPU) {
        tick->interval.compute_s = wall_s;
        return OFFRT_OK;
    }
    off_lead *lead = timing->lead;
    timing->lead = NULL;
    if (lead && tick->untimed)
        off_lead_guess(lead, wall_s);
    if (!lead || tick->untimed)
        return OFFRT_OK;
    bool caught_up;
    OFF_TRY(timing->device->ops->end_lap(timing->device, &caught_up, err));
    tick->lap = ++timing->ended_laps;
    if (timing->collector) /* Its join relies on work ending before the next interval begins. */
        OFF_TRY(timing->device->ops->synchronize(timing->device, err));
    off_lead_learn(lead, tick->led, caught_up, wall_s);
    tick->blurred = caught_up || !tick->led;
    tick->interval.syncs = off_lead_shows_waits(lead);
    tick->interval.host_s = tick->interval.syncs ? lead->bare_s : wall_s;
    return OFFRT_OK;
}

/* After a lead, the lap has only the host's time that follows the wait; a visit without one shows the rest. Events
 * cannot tell the GPU's work from the host's there. The whole lap goes to the one that was busy at its end, so that the
 * interval has its true length. */
static void take_lap(off_timing *timing, off_traced_tick *tick, const off_lap *lap) {
    off_interval *interval = &tick->interval;
    interval->compute_s = lap->device_s;
    if (!interval->syncs)
        return;
    off_lead *lead = &timing->leads.by_place.items[tick->place];
    if (tick->led)
        lead->led_s = lap->device_s;
    double length_s = lead->led_s > 0 ? fmin(lead->led_s, lap->device_s) : lap->device_s;
    bool device_bound = lap->tail_s > BUSY_TAIL_S;
    double late_s = fmax(0, length_s - (device_bound ? lap->tail_s : 0));
    interval->compute_s = device_bound ? length_s : fmin(lap->tail_s, length_s);
    tick->early_s = fmax(0, interval->host_s - late_s);
    interval->host_s = tick->early_s + late_s;
}

static offrt_status take_laps(off_timing *timing, off_traced_tick *const *timed, size_t count, offrt_error *err) {
    const off_lap *laps;
    size_t lap_count;
    OFF_TRY(timing->device->ops->read_laps(timing->device, &laps, &lap_count, err));
    int64_t first_lap = timing->ended_laps - (int64_t)lap_count + 1;
    for (size_t i = 0; i < count; i++)
        if (timed[i]->lap >= first_lap && timed[i]->end_ns > timed[i]->begin_ns)
            take_lap(timing, timed[i], &laps[timed[i]->lap - first_lap]);
    return OFFRT_OK;
}

static offrt_status attribute(off_timing *timing, off_traced_tick *const *timed, size_t count, offrt_error *err) {
    off_span *spans = calloc(count + 1, sizeof *spans);
    if (!spans)
        return off_no_memory(err);
    for (size_t i = 0; i < count; i++)
        spans[i] = (off_span){.begin_ns = timed[i]->begin_ns, .end_ns = timed[i]->end_ns};
    if (off_collector_attribute(timing->collector, spans, count, &timing->summary, &timing->refusal) != OFFRT_OK) {
        off_collector_close(timing->collector);
        timing->collector = NULL;
    }
    for (size_t i = 0; timing->collector && i < count; i++) {
        off_interval *interval = &timed[i]->interval;
        if (!spans[i].incomplete)
            interval->compute_s = spans[i].device_s;
        timed[i]->blurred = spans[i].incomplete;
        interval->host_s = fmax(0, off_seconds(spans[i].end_ns - spans[i].begin_ns) - spans[i].wait_s);
        interval->syncs = spans[i].syncs;
        timed[i]->early_s = fmin(spans[i].early_s, interval->host_s);
    }
    free(spans);
    return OFFRT_OK;
}

offrt_status off_timing_collect(off_timing *timing, off_traced_step *step, offrt_error *err) {
    if (timing->device->kind == OFF_DEVICE_CPU)
        return OFFRT_OK;
    off_traced_tick **timed = calloc(step->ticks.count + step->trials.count + 1, sizeof *timed);
    if (!timed)
        return off_no_memory(err);
    size_t count = 0, first = step->collected;
    for (size_t t = first, trial = 0; t < step->ticks.count; t++) {
        for (; trial < step->trials.count && (size_t)step->trials.items[trial].born <= t; trial++)
            timed[count++] = &step->trials.items[trial].timing;
        if (!step->ticks.items[t].untimed)
            timed[count++] = &step->ticks.items[t];
    }
    offrt_status status = take_laps(timing, timed, count, err);
    if (status == OFFRT_OK && timing->collector)
        status = attribute(timing, timed, count, err);
    free(timed);
    off_time_like_earlier_pass(step, first);
    off_host_times_settle(step->ticks.items + first, step->ticks.count - first);
    step->collected = step->ticks.count;
    return status;
}

void off_timing_stop(off_timing *timing) {
    char *text = timing->clock;
    size_t size = sizeof timing->clock;
    if (timing->device->kind == OFF_DEVICE_CPU)
        snprintf(text, size, "monotonic clock");
    else if (!timing->collector)
        snprintf(text, size, "CUDA events, without CUPTI: %s", timing->refusal.message);
    else if (timing->summary.dropped_records)
        snprintf(text, size, "CUPTI activity records (%lld lost; CUDA events stand in for them)",
                 (long long)timing->summary.dropped_records);
    else
        snprintf(text, size, "CUPTI activity records");
    off_collector_close(timing->collector);
    timing->collector = NULL;
}

void off_timing_close(off_timing *timing) {
    off_collector_close(timing->collector);
    off_leads_free(&timing->leads);
}
