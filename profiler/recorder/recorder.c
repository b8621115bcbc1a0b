/* Logs ticks, births, deaths and uses as they happen. Without a plan a buffer stays on the device only while it is
 * needed, cannot move or lingers, so the others that are there during an interval are what that interval uses. */
#include "profiler/recorder/state.h"

#include "base/numbers.h"
#include "profiler/links/calibrate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A call that the warm-up has had this often tells a profile of training nothing more. */
#define KEPT_REPEATS 3
/* Even where nothing is known, this share of a GPU's limit may hold buffers that are on their way out. An allocation
 * there can shed. */
#define TRAILS_IN_LIMIT 16

#define PUSH(recorder, array, ...) ((recorder)->out_of_memory |= !OFF_PUSH(array, __VA_ARGS__))

static off_stage stage(const off_recorder *recorder) {
    return (off_stage)off_min((int64_t)recorder->trace.steps.count - 1, OFF_STAGE_TIMED);
}

offrt_status off_recorder_open(offrt *rt, off_sampler *sample, off_findings *findings, off_recorder **out,
                               offrt_error *err) {
    off_recorder *recorder = malloc(sizeof *recorder);
    if (recorder)
        *recorder = (off_recorder){.rt = rt,
                                   .sample = sample,
                                   .findings = findings,
                                   .suspended = true,
                                   .phase = OFF_PHASE_OTHER,
                                   .call_start = OFF_NO_CALL};
    if (!recorder || !OFF_PUSH(recorder->trace.steps, (off_traced_step){0})) {
        free(recorder);
        return off_no_memory(err);
    }
    *out = recorder;
    return OFFRT_OK;
}

static void log_event(off_recorder *recorder, off_event_kind kind, int32_t slot) {
    off_traced_step *step = off_current_step(recorder);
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
    if (buffer->traced_slot != OFF_NO_SLOT)
        trace->slots.items[buffer->traced_slot].hides_writes = true;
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

/* The slot of the identity `name` followed by `suffix`. It is valid unless memory has run out. */
static int32_t slot_for(off_recorder *recorder, offrt_buffer_kind kind, const char *name, const char *suffix) {
    off_trace *trace = &recorder->trace;
    char *key;
    int32_t slot = -1;
    if (asprintf(&key, "%d%s%s", (int)kind, name, suffix) >= 0) {
        slot = off_names_add(&trace->slot_keys, key);
        free(key);
    }
    if (slot == (int32_t)trace->slots.count)
        PUSH(recorder, trace->slots, (off_slot){.kind = kind, .name = trace->slot_keys.texts.items[slot] + 1});
    recorder->out_of_memory |= slot < 0;
    return slot;
}

/* Queues the buffer to be born at the next tick. */
static void announce(off_recorder *recorder, offrt_buffer *buffer, const char *name, const char *suffix) {
    int32_t slot = slot_for(recorder, buffer->kind, name, suffix);
    if (!recorder->out_of_memory)
        PUSH(recorder, recorder->newborns, (off_newborn){buffer, slot});
}

int32_t off_recorder_note_result(off_recorder *recorder, int64_t size_bytes) {
    off_traced_step *step = off_current_step(recorder);
    off_traced_tick *tick = step->ticks.count ? &step->ticks.items[step->ticks.count - 1] : NULL;
    if (!tick || tick->kind != OFFRT_TICK_SAVE || tick->saved_bytes || recorder->out_of_memory)
        return -1;
    char suffix[32];
    snprintf(suffix, sizeof suffix, "#%d", recorder->save_counts.items[tick->label] - 1);
    int32_t number = slot_for(recorder, OFFRT_ACTIVATION, recorder->trace.labels.texts.items[tick->label], suffix);
    if (recorder->out_of_memory)
        return -1;
    off_slot *slot = &recorder->trace.slots.items[number];
    slot->is_result = true;
    slot->size_bytes = off_max(slot->size_bytes, size_bytes);
    step->saved_bytes += tick->saved_bytes = size_bytes;
    log_event(recorder, OFF_BORN, number);
    return number;
}

void off_recorder_note_repeat(off_recorder *recorder, int32_t number, bool the_same) {
    if ((size_t)number >= recorder->trace.slots.count || !recorder->trace.slots.items[number].is_result)
        return;
    recorder->trace.slots.items[number].is_unfit |= !the_same;
    log_event(recorder, OFF_READ, number);
    log_event(recorder, OFF_DIED, number);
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
    if (buffer->traced_slot != OFF_NO_SLOT && buffer->lingers)
        recorder->freed_bytes += buffer->size_bytes;
    else if (buffer->traced_slot != OFF_NO_SLOT && buffer->block)
        log_event(recorder, OFF_READ, buffer->traced_slot); /* Whether it was written no longer matters. */
    unbind(recorder, buffer);
}

void off_recorder_touch(off_recorder *recorder, const offrt_buffer *buffer) {
    if (buffer->traced_slot != OFF_NO_SLOT)
        log_event(recorder, OFF_TOUCHED, buffer->traced_slot);
}

/* A buffer that lingered and died may have made room for temporaries, which a plan cannot count on. */
static void measure_interval(off_recorder *recorder, off_traced_tick *tick) {
    offrt *rt = recorder->rt;
    off_memory_sample memory = {0};
    recorder->sample(rt->client.user, &memory);
    int64_t peak_bytes = off_max(memory.peak_bytes, memory.allocated_bytes + recorder->freed_bytes);
    tick->unmanaged_bytes = off_max(peak_bytes - recorder->managed_bytes, 0);
    tick->growth_bytes = off_max(peak_bytes - recorder->start_bytes, 0);
    recorder->base_bytes = off_max(recorder->base_bytes, memory.base_bytes);
    recorder->room.growth_bytes = off_max(recorder->room.growth_bytes, tick->growth_bytes);
    int64_t plain_bytes = memory.base_bytes + memory.peak_bytes;
    for (const offrt_buffer *buffer = TAILQ_FIRST(&rt->absent); buffer; buffer = TAILQ_NEXT(buffer, link))
        plain_bytes += buffer->size_bytes;
    recorder->plain_bytes = off_max(recorder->plain_bytes, plain_bytes);
}

/* A new activation counts as written for as long as it stays. The client knows better only in the passes in which it
 * tries recipes, and passes must come out alike. */
static bool is_written(off_recorder *recorder, const offrt_buffer *buffer) {
    const off_traced_step *step = off_current_step(recorder);
    size_t index = recorder->trace.slots.items[buffer->traced_slot].last_use;
    const off_event *last = index < step->events.count ? &step->events.items[index] : NULL;
    if (buffer->kind == OFFRT_ACTIVATION && last && last->slot == buffer->traced_slot &&
        (last->kind == OFF_BORN || last->kind == OFF_WRITE) && (size_t)last->last + 2 >= step->ticks.count)
        return true;
    return recorder->rt->client.inspect(recorder->rt->client.user, buffer->tag) & OFFRT_WRITTEN;
}

static offrt_status end_interval(off_recorder *recorder, offrt_error *err) {
    offrt *rt = recorder->rt;
    off_traced_step *step = off_current_step(recorder);
    if (recorder->interval_ended)
        return OFFRT_OK;
    if (!step->ticks.count) {
        if (!recorder->findings->setup_bytes)
            rt->client.memory(rt->client.user, &(int64_t){0}, &recorder->findings->setup_bytes);
        return OFFRT_OK;
    }
    off_traced_tick *tick = &step->ticks.items[step->ticks.count - 1];
    OFF_TRY(off_timing_end(&recorder->timing, tick, err));
    measure_interval(recorder, tick);
    offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &rt->present, link) {
        if (buffer->traced_slot != OFF_NO_SLOT && !buffer->lingers)
            log_event(recorder, is_written(recorder, buffer) ? OFF_WRITE : OFF_READ, buffer->traced_slot);
    }
    return OFFRT_OK;
}

offrt_status off_recorder_pause(off_recorder *recorder, offrt_error *err) {
    OFF_TRY(end_interval(recorder, err));
    recorder->interval_ended = off_current_step(recorder)->ticks.count > 0;
    return OFFRT_OK;
}

static offrt_status begin_interval(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = off_current_step(recorder);
    off_traced_tick *tick = &step->ticks.items[step->ticks.count - 1];
    off_memory_sample memory = {0};
    recorder->interval_ended = false;
    recorder->managed_bytes = recorder->freed_bytes = 0;
    const offrt_buffer *buffer;
    TAILQ_FOREACH(buffer, &recorder->rt->present, link) {
        recorder->managed_bytes += buffer->traced_slot != OFF_NO_SLOT ? buffer->size_bytes : 0;
        if (buffer->traced_slot != OFF_NO_SLOT && buffer->kind == OFFRT_ACTIVATION && !buffer->lingers)
            tick->activation_bytes += buffer->size_bytes;
    }
    recorder->sample(recorder->rt->client.user, &memory);
    recorder->start_bytes = memory.allocated_bytes;
    static const off_care hurried[] = {
        [OFF_STAGE_WARM_UP] = OFF_UNTIMED, [OFF_STAGE_DISCOVERY] = OFF_TIMED_IF_SLOW, [OFF_STAGE_TIMED] = OFF_TIMED};
    off_care care = recorder->skims ? OFF_UNTIMED : recorder->hurries ? hurried[stage(recorder)] : OFF_TIMED;
    return off_timing_begin(&recorder->timing, tick, care, err);
}

unsigned off_recorder_wants(const off_recorder *recorder) {
    bool tries = recorder->trace.steps.items[recorder->trace.steps.count - 1].tries && !recorder->skims;
    return OFF_WANTS_OPERATIONS | OFF_WANTS_EVERY_TICK | (stage(recorder) == OFF_STAGE_WARM_UP ? OFF_WANTS_PROOF : 0) |
           (tries ? OFF_WANTS_TAPE | OFF_WANTS_CALLS | OFF_WANTS_RECIPE : 0);
}

static offrt_status make_room_for_trial(offrt *rt, offrt_buffer *const *sources, size_t count, offrt_error *err) {
    rt->fresh->used_until = rt->clock;
    return rt->linger_bytes
               ? off_guard_shed_for(rt, sources, count, off_absent_bytes(sources, count) + rt->fresh->size_bytes, err)
               : OFFRT_OK;
}

offrt_status off_recorder_begin_trial(off_recorder *recorder, offrt_buffer *const *sources, size_t source_count,
                                      int32_t lead_ticks, offrt_error *err) {
    off_traced_step *step = off_current_step(recorder);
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
    OFF_TRY(make_room_for_trial(recorder->rt, sources, source_count, err));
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
    off_traced_step *step = off_current_step(recorder);
    off_trial *trial = step->trials.count ? &step->trials.items[step->trials.count - 1] : NULL;
    return trial && (size_t)trial->born == tick ? trial : NULL;
}

offrt_status off_recorder_end_trial(off_recorder *recorder, offrt_error *err) {
    off_trial *trial = latest_trial(recorder, off_current_step(recorder)->ticks.count);
    if (!trial)
        return off_fail(err, OFFRT_INVALID, "no trial has begun");
    OFF_TRY(off_timing_end(&recorder->timing, &trial->timing, err));
    off_memory_sample memory = {0};
    recorder->sample(recorder->rt->client.user, &memory);
    trial->scratch_bytes = off_max(memory.peak_bytes - recorder->start_bytes - trial->size_bytes, 0);
    return OFFRT_OK;
}

void off_recorder_confirm_trial(off_recorder *recorder, const offrt_buffer *buffer) {
    off_traced_step *step = off_current_step(recorder);
    size_t index =
        buffer->traced_slot == OFF_NO_SLOT ? SIZE_MAX : recorder->trace.slots.items[buffer->traced_slot].trial;
    if (index < step->trials.count && step->trials.items[index].slot == buffer->traced_slot)
        step->trials.items[index].due = (int32_t)step->ticks.count;
}

static offrt_status end_step(off_recorder *recorder, offrt_error *err) {
    OFF_TRY(off_timing_collect(&recorder->timing, off_current_step(recorder), err));
    recorder->save_counts.count = 0;
    recorder->discovery_cursor = 0;
    recorder->discovery_event = 0;
    off_traced_step next = {.tries = recorder->trace.steps.count == OFF_STAGE_TIMED};
    return OFF_PUSH(recorder->trace.steps, next) ? OFFRT_OK : off_no_memory(err);
}

offrt_status off_recorder_end_call(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = off_current_step(recorder);
    int32_t first = recorder->call_start;
    if (first == OFF_NO_CALL)
        return OFFRT_OK;
    recorder->call_start = OFF_NO_CALL;
    off_traced_step call = {.ticks = {.items = step->ticks.items + first, .count = step->ticks.count - (size_t)first}};
    OFF_TRY(off_timing_collect(&recorder->timing, &call, err));
    int32_t count = off_calls_add(&recorder->calls, &recorder->trace, step, first);
    if (count > KEPT_REPEATS) {
        off_cut_step(step, first);
        recorder->save_counts.count = 0;
    }
    step->collected = step->ticks.count;
    return count ? OFFRT_OK : off_no_memory(err);
}

void off_recorder_note_call(off_recorder *recorder, int64_t input_bytes) {
    if (recorder->call_start != OFF_NO_CALL)
        off_current_step(recorder)->ticks.items[recorder->call_start].new_input_bytes = input_bytes;
}

/* Nothing tells inference from an evaluation before the first step, except that the script ends without one. */
static offrt_status follow_calls(off_recorder *recorder, offrt_tick_kind kind, offrt_error *err) {
    bool enters = kind == OFFRT_TICK_FORWARD || kind == OFFRT_TICK_ENTER;
    if (!enters && kind != OFFRT_TICK_EXIT && kind != OFFRT_TICK_SAVE && kind != OFFRT_TICK_OPERATION) {
        recorder->trains = true;
        recorder->call_start = OFF_NO_CALL;
        off_calls_free(&recorder->calls);
    } else if (enters && (kind == OFFRT_TICK_FORWARD || recorder->depth <= 0)) {
        OFF_TRY(off_recorder_end_call(recorder, err));
        off_room_begin_round(&recorder->room);
        recorder->call_start = (int32_t)off_current_step(recorder)->ticks.count;
        recorder->depth = 0;
    }
    recorder->depth += enters - (kind == OFFRT_TICK_EXIT);
    return OFFRT_OK;
}

int32_t off_recorder_count_save(off_recorder *recorder, int32_t label) {
    while (!recorder->out_of_memory && recorder->save_counts.count <= (size_t)label)
        PUSH(recorder, recorder->save_counts, 0);
    return recorder->out_of_memory ? 0 : recorder->save_counts.items[label]++;
}

/* Every save tick takes a number, whatever it saves, so that names do not depend on sizes. */
static void number_activation(off_recorder *recorder, int32_t label) {
    char suffix[16];
    snprintf(suffix, sizeof suffix, "#%d", off_recorder_count_save(recorder, label));
    if (recorder->rt->fresh)
        announce(recorder, recorder->rt->fresh, recorder->trace.labels.texts.items[label], suffix);
}

static void displace_predecessors(off_recorder *recorder) {
    for (size_t i = 0; i < recorder->newborns.count; i++) {
        const off_newborn *born = &recorder->newborns.items[i];
        if (born->buffer) {
            unbind(recorder, born->buffer);
            unbind(recorder, recorder->trace.slots.items[born->slot].holder);
        }
    }
}

static void log_births(off_recorder *recorder) {
    off_traced_step *step = off_current_step(recorder);
    for (size_t i = 0; i < recorder->newborns.count; i++) {
        offrt_buffer *buffer = recorder->newborns.items[i].buffer;
        off_slot *slot = &recorder->trace.slots.items[recorder->newborns.items[i].slot];
        if (!buffer || slot->holder || buffer->traced_slot != OFF_NO_SLOT)
            continue;
        buffer->traced_slot = recorder->newborns.items[i].slot;
        slot->holder = buffer;
        buffer->hides_writes |= slot->hides_writes;
        recorder->slot_bytes += off_max(buffer->size_bytes - slot->size_bytes, 0);
        slot->size_bytes = off_max(slot->size_bytes, buffer->size_bytes);
        recorder->largest_bytes = off_max(recorder->largest_bytes, buffer->size_bytes);
        if (buffer->kind == OFFRT_ACTIVATION)
            step->saved_bytes += step->ticks.items[step->ticks.count - 1].saved_bytes = buffer->size_bytes;
        if (buffer->kind == OFFRT_ACTIVATION || !recorder->joining)
            log_event(recorder, OFF_BORN, buffer->traced_slot);
        off_trial *trial = latest_trial(recorder, step->ticks.count - 1);
        if (trial && buffer == recorder->rt->fresh) {
            trial->slot = buffer->traced_slot;
            slot->trial = step->trials.count - 1;
        }
    }
    recorder->newborns.count = 0;
}

/* Comes before the first tick after a suspension is logged, in place of the deaths that went unseen meanwhile. */
static void log_missing(off_recorder *recorder) {
    off_slot *slots = recorder->trace.slots.items;
    for (size_t i = 0; i < recorder->newborns.count; i++)
        slots[recorder->newborns.items[i].slot].was_held &= !recorder->newborns.items[i].buffer;
    for (size_t s = 0; s < recorder->trace.slots.count; s++) {
        if (slots[s].was_held && recorder->has_head)
            log_event(recorder, OFF_DIED, (int32_t)s);
        slots[s].was_held = false;
    }
}

static void add_discovered_uses(off_recorder *recorder, const off_traced_tick *tick, bool new_pass) {
    const off_traced_step *discovery = &recorder->trace.steps.items[OFF_STAGE_DISCOVERY];
    for (int32_t pass = (int32_t)off_min(tick->pass, OFF_STUDIED_PASSES - 1); new_pass && pass >= 0; pass--) {
        recorder->discovery_cursor = (int32_t)off_max(off_pass_start(discovery, pass), 0);
        recorder->discovery_event = 0;
        new_pass = !recorder->discovery_cursor;
    }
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

/* Returns whether the tick starts a further pass. */
static bool follow_passes(off_recorder *recorder, offrt_tick_kind kind) {
    bool new_pass = off_starts_pass(kind, &recorder->in_backward);
    recorder->pass = kind == OFFRT_TICK_STEP ? 0 : recorder->pass + new_pass;
    recorder->phase = phase_after(kind, recorder->phase);
    recorder->skims = recorder->pass >= OFF_STUDIED_PASSES && recorder->phase <= OFF_PHASE_BACKWARD;
    if (new_pass || kind == OFFRT_TICK_STEP)
        off_room_begin_round(&recorder->room);
    return new_pass;
}

static offrt_status move_buffers(off_recorder *recorder, const off_traced_tick *tick, const char *label,
                                 offrt_error *err) {
    offrt *rt = recorder->rt;
    /* Not before, since a runtime for sleep never ticks. */
    rt->witness.learn = rt->witness.matches ? learn_write : NULL;
    rt->witness.learner = recorder;
    rt->witness.thorough = stage(recorder) == OFF_STAGE_TIMED ||
                           (stage(recorder) == OFF_STAGE_DISCOVERY && recorder->phase == OFF_PHASE_UPDATE);
    int64_t slack_bytes = off_slack_bytes(rt->device->kind, recorder->room.growth_bytes, recorder->slot_bytes,
                                          (int64_t)recorder->trace.slots.count);
    recorder->room.final_bytes =
        recorder->findings->tier_count ? 0 : off_min(recorder->largest_bytes, OFF_MAX_CALIBRATION_BYTES);
    rt->linger_bytes = off_room_for(&recorder->room, tick, slack_bytes);
    rt->trail_bytes = rt->device->kind == OFF_DEVICE_CUDA ? recorder->room.limit_bytes / TRAILS_IN_LIMIT : 0;
    return offrt_tick(rt, tick->kind, label, recorder->uses.items, recorder->uses.count, err);
}

offrt_status off_recorder_tick(off_recorder *recorder, offrt_tick_kind kind, const char *label,
                               offrt_buffer *const *uses, size_t use_count, offrt_error *err) {
    bool new_pass = follow_passes(recorder, kind);
    off_traced_tick tick = {.kind = kind,
                            .label = off_names_add(&recorder->trace.labels, label),
                            .input_bytes = recorder->rt->input_bytes,
                            .pass = recorder->pass,
                            .interval.phase = recorder->phase};
    if (tick.label < 0)
        return off_no_memory(err);
    OFF_TRY(end_interval(recorder, err));
    if (recorder->joining)
        log_missing(recorder);
    if (!recorder->trains)
        OFF_TRY(follow_calls(recorder, kind, err));
    if (kind == OFFRT_TICK_SAVE)
        number_activation(recorder, tick.label);
    displace_predecessors(recorder);
    if (kind == OFFRT_TICK_STEP)
        OFF_TRY(end_step(recorder, err));
    off_traced_step *step = off_current_step(recorder);
    if (step->ticks.count >= OFF_MAX_TICKS)
        return off_fail(err, OFFRT_INVALID,
                        "no step ended within %d ticks; record a script that updates its model sooner", OFF_MAX_TICKS);
    if (!OFF_PUSH(step->ticks, tick))
        return off_no_memory(err);
    log_births(recorder);
    recorder->joining = false;

    recorder->uses.count = 0;
    for (size_t u = 0; u < use_count; u++)
        PUSH(recorder, recorder->uses, uses[u]);
    if (stage(recorder) == OFF_STAGE_TIMED)
        add_discovered_uses(recorder, &tick, new_pass);
    if (recorder->out_of_memory)
        return off_no_memory(err);
    offrt_status status = move_buffers(recorder, &tick, label, err);
    OFF_TRY(begin_interval(recorder, status == OFFRT_OK ? err : NULL));
    return status;
}

void off_recorder_close(off_recorder *recorder) {
    if (!recorder)
        return;
    off_trace *trace = &recorder->trace;
    off_recorder_suspend(recorder, NULL);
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
    free(recorder->room.sightings.items);
    free(recorder);
}
