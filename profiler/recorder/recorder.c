/* Logs ticks, births, deaths and uses as they happen. A frugal runtime keeps a buffer on the device only while it is
 * needed or cannot move, so what is on the device during an interval is what that interval uses. */
#include "profiler/recorder/recorder.h"

#include "base/numbers.h"
#include "profiler/links/calibrate.h"
#include "profiler/recorder/calls.h"
#include "profiler/recorder/timing.h"
#include "runtime/core/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A call that the warm-up has had this often tells a profile of training nothing more. */
#define KEPT_REPEATS 3
#define NO_CALL (-1)

typedef struct newborn {
    offrt_buffer *buffer;
    int32_t slot;
} newborn;

struct off_recorder {
    offrt *rt;
    off_sampler *sample;
    off_trace trace;
    off_timing timing;
    off_company company;
    bool out_of_memory; /* sticks, and fails the next call that can fail */

    OFF_ARRAY(newborn) newborns;    /* named since the last tick, and born at the next */
    OFF_ARRAY(int32_t) save_counts; /* by label: its save ticks in this step, which number its activations */
    OFF_ARRAY(offrt_buffer *) uses;
    int32_t discovery_cursor;
    size_t discovery_event;

    bool trains;
    off_calls calls;
    int32_t call_start, depth; /* the first tick of the latest outermost call, and the module calls under way */

    off_phase phase;
    bool interval_ended;                /* early, by a trial or a pause */
    int64_t start_bytes, managed_bytes; /* allocated, and in named buffers, when the interval began */
    int64_t base_bytes, setup_bytes;
};

#define PUSH(recorder, array, ...) ((recorder)->out_of_memory |= !OFF_PUSH(array, __VA_ARGS__))

static off_traced_step *current_step(off_recorder *recorder) {
    return &recorder->trace.steps.items[recorder->trace.steps.count - 1];
}

static off_stage stage(const off_recorder *recorder) {
    return (off_stage)off_min((int64_t)recorder->trace.steps.count - 1, OFF_STAGE_TIMED);
}

offrt_status off_recorder_open(offrt *rt, off_sampler *sample, bool script_profiles, off_recorder **out,
                               offrt_error *err) {
    off_recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder || !OFF_PUSH(recorder->trace.steps, (off_traced_step){0})) {
        free(recorder);
        return off_no_memory(err);
    }
    recorder->rt = rt;
    rt->has_recorder = true;
    recorder->sample = sample;
    off_timing_start(&recorder->timing, rt->device, script_profiles);
    recorder->phase = OFF_PHASE_OTHER;
    recorder->call_start = NO_CALL;
    *out = recorder;
    return OFFRT_OK;
}

static void log_event(off_recorder *recorder, off_event_kind kind, int32_t slot) {
    off_traced_step *step = current_step(recorder);
    int32_t interval = (int32_t)step->ticks.count - 1;
    if (interval < 0)
        return;
    size_t *last_use = &recorder->trace.slots.items[slot].last_use;
    off_event *last = *last_use < step->events.count ? &step->events.items[*last_use] : NULL;
    if ((kind == OFF_READ || kind == OFF_WRITE) && last && last->slot == slot && last->kind == kind &&
        last->last == interval - 1 && interval != recorder->call_start) {
        last->last = interval;
        return;
    }
    *last_use = step->events.count;
    PUSH(recorder, step->events, (off_event){kind, slot, interval, interval});
}

/* Its block differs from its home, so its latest use, which may have ended the step before, was a write. */
static void learn_write(void *learner, offrt_buffer *buffer) {
    const off_trace *trace = &((off_recorder *)learner)->trace;
    for (size_t back = 1; buffer->traced_slot != OFF_NO_SLOT && back <= 2 && back <= trace->steps.count; back++) {
        const off_traced_step *step = &trace->steps.items[trace->steps.count - back];
        for (size_t e = step->events.count; e-- > 0;) {
            off_event *event = &step->events.items[e];
            if (event->slot == buffer->traced_slot && (event->kind == OFF_READ || event->kind == OFF_WRITE)) {
                event->kind = OFF_WRITE;
                return;
            }
        }
    }
}

/* Queues the buffer to be born at the next tick, under the identity `name` followed by `suffix`. */
static void announce(off_recorder *recorder, offrt_buffer *buffer, const char *name, const char *suffix) {
    off_trace *trace = &recorder->trace;
    char *key;
    int32_t slot = -1;
    if (asprintf(&key, "%d%s%s", (int)buffer->kind, name, suffix) >= 0) {
        slot = off_names_add(&trace->slot_keys, key);
        free(key);
    }
    if (slot == (int32_t)trace->slots.count)
        PUSH(recorder, trace->slots, (off_slot){.kind = buffer->kind, .name = trace->slot_keys.texts.items[slot] + 1});
    recorder->out_of_memory |= slot < 0;
    if (!recorder->out_of_memory)
        PUSH(recorder, recorder->newborns, (newborn){buffer, slot});
}

offrt_status off_recorder_name(off_recorder *recorder, offrt_buffer *buffer, const char *name, offrt_error *err) {
    announce(recorder, buffer, name, "");
    return recorder->out_of_memory ? off_no_memory(err) : OFFRT_OK;
}

/* The caller has logged the buffer's use of this interval. */
static void unbind(off_recorder *recorder, offrt_buffer *buffer) {
    if (!buffer || buffer->traced_slot == OFF_NO_SLOT)
        return;
    log_event(recorder, OFF_DIED, buffer->traced_slot);
    recorder->trace.slots.items[buffer->traced_slot].holder = NULL;
    buffer->traced_slot = OFF_NO_SLOT;
}

void off_recorder_forget(off_recorder *recorder, offrt_buffer *buffer) {
    for (size_t i = 0; i < recorder->newborns.count; i++)
        if (recorder->newborns.items[i].buffer == buffer)
            recorder->newborns.items[i].buffer = NULL;
    if (buffer->traced_slot != OFF_NO_SLOT && buffer->block)
        log_event(recorder, OFF_READ, buffer->traced_slot); /* Whether it was written no longer matters. */
    unbind(recorder, buffer);
}

void off_recorder_touch(off_recorder *recorder, const offrt_buffer *buffer) {
    if (buffer->traced_slot != OFF_NO_SLOT)
        log_event(recorder, OFF_TOUCHED, buffer->traced_slot);
}

static offrt_status end_interval(off_recorder *recorder, offrt_error *err) {
    offrt *rt = recorder->rt;
    off_traced_step *step = current_step(recorder);
    off_memory_sample memory = {0};
    if (recorder->interval_ended)
        return OFFRT_OK;
    if (!step->ticks.count) {
        rt->client.memory(rt->client.user, &memory.allocated_bytes, &recorder->setup_bytes);
        return OFFRT_OK;
    }
    off_traced_tick *tick = &step->ticks.items[step->ticks.count - 1];
    OFF_TRY(off_timing_end(&recorder->timing, tick, err));
    recorder->sample(rt->client.user, &memory);
    tick->unmanaged_bytes = off_max(memory.peak_bytes - recorder->managed_bytes, 0);
    tick->growth_bytes = off_max(memory.peak_bytes - recorder->start_bytes, 0);
    recorder->base_bytes = off_max(recorder->base_bytes, memory.base_bytes);
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        if (buffer->traced_slot != OFF_NO_SLOT)
            log_event(recorder, rt->client.inspect(rt->client.user, buffer->tag) & OFFRT_WRITTEN ? OFF_WRITE : OFF_READ,
                      buffer->traced_slot);
    }
    return OFFRT_OK;
}

offrt_status off_recorder_pause(off_recorder *recorder, offrt_error *err) {
    OFF_TRY(end_interval(recorder, err));
    recorder->interval_ended = current_step(recorder)->ticks.count > 0;
    return OFFRT_OK;
}

static offrt_status begin_interval(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = current_step(recorder);
    off_traced_tick *tick = &step->ticks.items[step->ticks.count - 1];
    off_memory_sample memory = {0};
    recorder->interval_ended = false;
    recorder->managed_bytes = 0;
    const offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &recorder->rt->present, link) {
        recorder->managed_bytes += buffer->traced_slot != OFF_NO_SLOT ? buffer->size_bytes : 0;
        tick->activation_bytes +=
            buffer->traced_slot != OFF_NO_SLOT && buffer->kind == OFFRT_ACTIVATION ? buffer->size_bytes : 0;
    }
    recorder->sample(recorder->rt->client.user, &memory);
    recorder->start_bytes = memory.allocated_bytes;
    return off_timing_begin(&recorder->timing, tick, err);
}

unsigned off_recorder_wants(const off_recorder *recorder) {
    bool tries = recorder->trace.steps.count - 1 == OFF_STAGE_TIMED;
    return OFF_WANTS_OPERATIONS | OFF_WANTS_EVERY_TICK |
           (tries ? OFF_WANTS_TAPE | OFF_WANTS_CALLS | OFF_WANTS_RECIPE : 0);
}

offrt_status off_recorder_begin_trial(off_recorder *recorder, offrt_buffer *const *sources, size_t source_count,
                                      int32_t lead_ticks, offrt_error *err) {
    off_traced_step *step = current_step(recorder);
    int32_t born = (int32_t)step->ticks.count;
    if (!recorder->rt->fresh || lead_ticks < 1 || lead_ticks > born)
        return off_fail(err, OFFRT_INVALID, "a trial needs a new activation, and a recipe from within the step");
    OFF_TRY(end_interval(recorder, err));
    recorder->interval_ended = true;
    off_trial trial = {.slot = OFF_NO_SLOT,
                       .first = born - lead_ticks,
                       .born = born,
                       .first_source = recorder->trace.source_slots.count,
                       .source_count = source_count,
                       .size_bytes = recorder->rt->fresh->size_bytes};
    for (size_t s = 0; s < source_count; s++) {
        PUSH(recorder, recorder->trace.source_slots, sources[s]->traced_slot);
        OFF_TRY(off_need(recorder->rt, sources[s], err));
    }
    if (recorder->out_of_memory || !OFF_PUSH(step->trials, trial))
        return off_no_memory(err);
    off_memory_sample memory = {0};
    recorder->sample(recorder->rt->client.user, &memory);
    recorder->start_bytes = memory.allocated_bytes;
    return off_timing_begin_trial(&recorder->timing, &step->trials.items[step->trials.count - 1].timing, err);
}

/* The trial for the activation that is born at `tick`, if it is the latest. */
static off_trial *latest_trial(off_recorder *recorder, size_t tick) {
    off_traced_step *step = current_step(recorder);
    off_trial *trial = step->trials.count ? &step->trials.items[step->trials.count - 1] : NULL;
    return trial && (size_t)trial->born == tick ? trial : NULL;
}

offrt_status off_recorder_end_trial(off_recorder *recorder, offrt_error *err) {
    off_trial *trial = latest_trial(recorder, current_step(recorder)->ticks.count);
    if (!trial)
        return off_fail(err, OFFRT_INVALID, "no trial has begun");
    OFF_TRY(off_timing_end(&recorder->timing, &trial->timing, err));
    off_memory_sample memory = {0};
    recorder->sample(recorder->rt->client.user, &memory);
    trial->scratch_bytes = off_max(memory.peak_bytes - recorder->start_bytes - trial->size_bytes, 0);
    return OFFRT_OK;
}

void off_recorder_confirm_trial(off_recorder *recorder, const offrt_buffer *buffer) {
    off_traced_step *step = current_step(recorder);
    size_t index =
        buffer->traced_slot == OFF_NO_SLOT ? SIZE_MAX : recorder->trace.slots.items[buffer->traced_slot].trial;
    if (index < step->trials.count && step->trials.items[index].slot == buffer->traced_slot)
        step->trials.items[index].due = (int32_t)step->ticks.count;
}

static offrt_status end_step(off_recorder *recorder, offrt_error *err) {
    OFF_TRY(off_timing_collect(&recorder->timing, current_step(recorder), err));
    recorder->save_counts.count = 0;
    recorder->discovery_cursor = 0;
    recorder->discovery_event = 0;
    return OFF_PUSH(recorder->trace.steps, (off_traced_step){0}) ? OFFRT_OK : off_no_memory(err);
}

static offrt_status end_call(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = current_step(recorder);
    int32_t first = recorder->call_start;
    if (first == NO_CALL)
        return OFFRT_OK;
    recorder->call_start = NO_CALL;
    off_traced_step call = {.ticks = {.items = step->ticks.items + first, .count = step->ticks.count - (size_t)first}};
    OFF_TRY(off_timing_collect(&recorder->timing, &call, err));
    int32_t count = off_calls_add(&recorder->calls, &recorder->trace, step, first);
    if (count > KEPT_REPEATS) {
        step->ticks.count = (size_t)first;
        while (step->events.count && step->events.items[step->events.count - 1].first >= first)
            step->events.count--;
        recorder->save_counts.count = 0;
    }
    return count ? OFFRT_OK : off_no_memory(err);
}

void off_recorder_note_call(off_recorder *recorder, int64_t input_bytes) {
    if (recorder->call_start != NO_CALL)
        current_step(recorder)->ticks.items[recorder->call_start].new_input_bytes = input_bytes;
}

/* Nothing tells inference from an evaluation before the first step, except that the script ends without one. */
static offrt_status follow_calls(off_recorder *recorder, offrt_tick_kind kind, offrt_error *err) {
    bool enters = kind == OFFRT_TICK_FORWARD || kind == OFFRT_TICK_ENTER;
    if (!enters && kind != OFFRT_TICK_EXIT && kind != OFFRT_TICK_SAVE && kind != OFFRT_TICK_OPERATION) {
        recorder->trains = true;
        recorder->call_start = NO_CALL;
        off_calls_free(&recorder->calls);
    } else if (enters && (kind == OFFRT_TICK_FORWARD || recorder->depth <= 0)) {
        OFF_TRY(end_call(recorder, err));
        recorder->call_start = (int32_t)current_step(recorder)->ticks.count;
        recorder->depth = 0;
    }
    recorder->depth += enters - (kind == OFFRT_TICK_EXIT);
    return OFFRT_OK;
}

/* Every save tick takes a number, whatever it saves, so that names do not depend on sizes. */
static void number_activation(off_recorder *recorder, int32_t label) {
    while (!recorder->out_of_memory && recorder->save_counts.count <= (size_t)label)
        PUSH(recorder, recorder->save_counts, 0);
    if (recorder->out_of_memory)
        return;
    char suffix[16];
    snprintf(suffix, sizeof suffix, "#%d", recorder->save_counts.items[label]++);
    if (recorder->rt->fresh)
        announce(recorder, recorder->rt->fresh, recorder->trace.labels.texts.items[label], suffix);
}

static void displace_predecessors(off_recorder *recorder) {
    for (size_t i = 0; i < recorder->newborns.count; i++) {
        const newborn *born = &recorder->newborns.items[i];
        if (born->buffer) {
            unbind(recorder, born->buffer);
            unbind(recorder, recorder->trace.slots.items[born->slot].holder);
        }
    }
}

static void log_births(off_recorder *recorder) {
    for (size_t i = 0; i < recorder->newborns.count; i++) {
        offrt_buffer *buffer = recorder->newborns.items[i].buffer;
        off_slot *slot = &recorder->trace.slots.items[recorder->newborns.items[i].slot];
        if (!buffer || slot->holder || buffer->traced_slot != OFF_NO_SLOT)
            continue;
        buffer->traced_slot = recorder->newborns.items[i].slot;
        slot->holder = buffer;
        slot->size_bytes = off_max(slot->size_bytes, buffer->size_bytes);
        current_step(recorder)->saved_bytes += buffer->kind == OFFRT_ACTIVATION ? buffer->size_bytes : 0;
        log_event(recorder, OFF_BORN, buffer->traced_slot);
        off_trial *trial = latest_trial(recorder, current_step(recorder)->ticks.count - 1);
        if (trial && buffer == recorder->rt->fresh) {
            trial->slot = buffer->traced_slot;
            slot->trial = current_step(recorder)->trials.count - 1;
        }
    }
    recorder->newborns.count = 0;
}

static void add_discovered_uses(off_recorder *recorder, const off_traced_tick *tick) {
    const off_traced_step *discovery = &recorder->trace.steps.items[OFF_STAGE_DISCOVERY];
    int32_t match = off_trace_align(discovery, &recorder->discovery_cursor, tick);
    for (; recorder->discovery_event < discovery->events.count; recorder->discovery_event++) {
        const off_event *event = &discovery->events.items[recorder->discovery_event];
        offrt_buffer *holder = recorder->trace.slots.items[event->slot].holder;
        if (event->first > match)
            break;
        if (event->first == match && event->kind == OFF_TOUCHED && holder)
            PUSH(recorder, recorder->uses, holder);
    }
}

static off_phase phase_after(offrt_tick_kind kind, off_phase before) {
    switch (kind) {
    case OFFRT_TICK_FORWARD:
        return OFF_PHASE_FORWARD;
    case OFFRT_TICK_UNPACK:
    case OFFRT_TICK_ACCUMULATE:
    case OFFRT_TICK_GRADIENT:
        return OFF_PHASE_BACKWARD;
    case OFFRT_TICK_UPDATE:
        return OFF_PHASE_UPDATE;
    case OFFRT_TICK_OPERATION:
        return before == OFF_PHASE_BACKWARD ? OFF_PHASE_UPDATE : before;
    case OFFRT_TICK_STEP:
        return OFF_PHASE_OTHER;
    default:
        return before;
    }
}

offrt_status off_recorder_tick(off_recorder *recorder, offrt_tick_kind kind, const char *label,
                               offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    off_witness *witness = &recorder->rt->witness;
    witness->learn = witness->matches ? learn_write : NULL; /* Not before, since a runtime for sleep never ticks. */
    witness->learner = recorder;
    recorder->phase = phase_after(kind, recorder->phase);
    off_traced_tick tick = {.kind = kind,
                            .label = off_names_add(&recorder->trace.labels, label),
                            .input_bytes = recorder->rt->input_bytes,
                            .interval.phase = recorder->phase};
    if (tick.label < 0)
        return off_no_memory(err);
    OFF_TRY(end_interval(recorder, err));
    if (!recorder->trains)
        OFF_TRY(follow_calls(recorder, kind, err));
    if (kind == OFFRT_TICK_SAVE)
        number_activation(recorder, tick.label);
    displace_predecessors(recorder);
    if (kind == OFFRT_TICK_STEP)
        OFF_TRY(end_step(recorder, err));
    off_traced_step *step = current_step(recorder);
    if (step->ticks.count >= OFF_MAX_TICKS)
        return off_fail(err, OFFRT_INVALID,
                        "no step ended within %d ticks; record a script that updates its model sooner", OFF_MAX_TICKS);
    if (!OFF_PUSH(step->ticks, tick))
        return off_no_memory(err);
    log_births(recorder);

    recorder->uses.count = 0;
    for (size_t u = 0; u < use_count; u++)
        PUSH(recorder, recorder->uses, uses[u]);
    if (stage(recorder) == OFF_STAGE_TIMED)
        add_discovered_uses(recorder, &tick);
    if (recorder->out_of_memory)
        return off_no_memory(err);
    offrt_status status = offrt_tick(recorder->rt, kind, label, recorder->uses.items, recorder->uses.count, err);
    OFF_TRY(begin_interval(recorder, status == OFFRT_OK ? err : NULL));
    return status;
}

/* On the CPU the heap rounds each buffer up to a page, and the base differs a little from run to run. On a GPU, free
 * memory that shares a chunk or a segment with a live block cannot serve a large one. That matters only up to the size
 * of the largest, and grows with the number of blocks; docs/gpu.md has the measurements. */
static int64_t slack_bytes(const off_step *step) {
    if (step->device == OFF_DEVICE_CPU)
        return 16 * OFF_MIB + (int64_t)step->buffer_count * OFF_HOME_ALIGN;
    int64_t growth_bytes = 0, buffer_bytes = 0;
    for (int32_t t = 0; t < step->tick_count; t++)
        growth_bytes = off_max(growth_bytes, step->ticks[t].growth_bytes);
    for (int32_t b = 0; b < step->buffer_count; b++)
        buffer_bytes += step->buffers[b].size_bytes;
    return 128 * OFF_MIB + off_min(growth_bytes, off_min(off_max(buffer_bytes / 19, 512 * OFF_MIB), 1536 * OFF_MIB));
}

void off_recorder_set_company(off_recorder *recorder, off_company company) {
    recorder->company = company;
}

static offrt_status describe_machine(off_device *device, off_company company, off_profile *profile, offrt_error *err) {
    int64_t volume_bytes = 0, block_bytes = OFF_MIB;
    for (int32_t b = 0; b < profile->step.buffer_count; b++) {
        volume_bytes += profile->step.buffers[b].size_bytes;
        block_bytes = off_max(block_bytes, profile->step.buffers[b].size_bytes);
    }
    off_device_info info;
    OFF_TRY(device->ops->info(device, &info, err));
    int64_t sharers = 1 + company.other_count;
    profile->device_free_bytes = info.free_bytes / (device->kind == OFF_DEVICE_CPU ? sharers : 1) + info.process_bytes;
    profile->host_free_bytes = off_host_available_bytes() / sharers;
    profile->disk_free_bytes = info.disk_free_bytes / sharers;
    profile->device_name = strdup(info.name);
    if (!profile->device_name)
        return off_no_memory(err);
    return off_calibrate_with(company, device, volume_bytes, block_bytes, profile->links, err);
}

/* What follows the last call is the script's ending, whose memory counts but whose time does not. */
static offrt_status end_last_call(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = current_step(recorder);
    OFF_TRY(off_recorder_pause(recorder, err));
    off_traced_tick *last = &step->ticks.items[step->ticks.count - 1];
    last->interval.compute_s = last->interval.host_s = 0;
    last->end_ns = last->begin_ns;
    return end_call(recorder, err);
}

offrt_status off_recorder_finish(off_recorder *recorder, off_profile *profile, offrt_error *err) {
    offrt *rt = recorder->rt;
    profile->step.device = rt->device->kind;
    if (recorder->call_start != NO_CALL)
        OFF_TRY(end_last_call(recorder, err));
    profile->clock = off_timing_stop(&recorder->timing);
    if (!profile->clock || recorder->out_of_memory)
        return off_no_memory(err);
    OFF_TRY(recorder->calls.order.count ? off_calls_merge(&recorder->calls, &recorder->trace, profile, err)
                                        : off_trace_merge(&recorder->trace, profile, err));
    profile->step.base_bytes = recorder->base_bytes;
    profile->step.setup_bytes = recorder->setup_bytes;
    profile->step.slack_bytes = slack_bytes(&profile->step);
    OFF_TRY(describe_machine(rt->device, recorder->company, profile, err));
    /* The recording's own homes are free again when a plan runs. */
    profile->host_free_bytes += rt->homes[OFF_TIER_HOST].size_bytes;
    profile->disk_free_bytes += rt->homes[OFF_TIER_DISK].size_bytes;
    return off_profile_validate(profile, err);
}

void off_recorder_close(off_recorder *recorder) {
    if (!recorder)
        return;
    off_trace *trace = &recorder->trace;
    recorder->rt->witness.learn = NULL;
    recorder->rt->has_recorder = false;
    off_timing_close(&recorder->timing);
    for (size_t s = 0; s < trace->steps.count; s++) {
        free(trace->steps.items[s].ticks.items);
        free(trace->steps.items[s].events.items);
        free(trace->steps.items[s].trials.items);
    }
    free(trace->steps.items);
    free(trace->slots.items);
    free(trace->source_slots.items);
    off_names_free(&trace->slot_keys);
    off_names_free(&trace->labels);
    off_calls_free(&recorder->calls);
    free(recorder->newborns.items);
    free(recorder->save_counts.items);
    free(recorder->uses.items);
    free(recorder);
}
