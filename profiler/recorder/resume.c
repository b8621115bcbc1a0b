/* Stops a recording while plans are in force, and starts it again. */
#include "profiler/recorder/state.h"

/* What follows the last call is the script's ending, whose memory counts but whose time does not. */
static offrt_status end_last_call(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = off_current_step(recorder);
    off_traced_tick *last = &step->ticks.items[step->ticks.count - 1];
    last->interval.compute_s = last->interval.host_s = 0;
    last->end_ns = last->begin_ns;
    return off_recorder_end_call(recorder, err);
}

/* Keeps what came before the step's first call. */
static offrt_status end_step_early(off_recorder *recorder, offrt_error *err) {
    off_traced_step *step = off_current_step(recorder);
    int32_t count = 0;
    while ((size_t)count < step->ticks.count && step->ticks.items[count].kind != OFFRT_TICK_FORWARD &&
           step->ticks.items[count].kind != OFFRT_TICK_ENTER)
        count++;
    offrt_status status = off_timing_collect(&recorder->timing, step, err);
    off_cut_step(step, count);
    return status;
}

offrt_status off_recorder_suspend(off_recorder *recorder, offrt_error *err) {
    if (recorder->suspended)
        return OFFRT_OK;
    offrt_status status = off_recorder_pause(recorder, err);
    if (status == OFFRT_OK && off_current_step(recorder)->ticks.count)
        status = recorder->call_start != OFF_NO_CALL ? end_last_call(recorder, err) : end_step_early(recorder, err);
    off_timing_stop(&recorder->timing);
    for (size_t s = 0; s < recorder->trace.slots.count; s++) {
        off_slot *slot = &recorder->trace.slots.items[s];
        slot->had_origin = off_slot_has_origin(slot);
        slot->was_held |= slot->holder != NULL;
        if (slot->holder)
            slot->holder->traced_slot = OFF_NO_SLOT;
        slot->holder = NULL;
    }
    recorder->newborns.count = 0;
    recorder->suspended = true;
    recorder->rt->has_recorder = recorder->rt->witness.thorough = false;
    recorder->rt->linger_bytes = recorder->rt->trail_bytes = 0;
    recorder->rt->witness.learn = NULL;
    return status;
}

static const off_traced_step *latest_step(const off_recorder *recorder) {
    size_t count = recorder->trace.steps.count;
    return count > OFF_STAGE_TIMED + 1 ? &recorder->trace.steps.items[count - 2] : NULL;
}

/* The pass that the next forward tick begins. */
static int32_t coming_pass(const offrt *rt) {
    return rt->progress.passes + rt->progress.in_backward;
}

bool off_recorder_can_resume(const off_recorder *recorder) {
    const off_traced_step *latest = latest_step(recorder);
    int32_t pass = coming_pass(recorder->rt);
    return !recorder->trains || (latest ? off_pass_start(latest, pass) != OFF_NO_MATCH : pass == 0);
}

/* Once a step has been timed, the latest stands in for all that this one has done so far. */
static bool rejoin_step(off_recorder *recorder) {
    off_traced_step *step = off_current_step(recorder);
    const off_traced_step *latest = latest_step(recorder);
    int32_t pass = coming_pass(recorder->rt);
    recorder->has_head = !latest;
    if (latest) {
        off_cut_step(step, 0);
        if (!off_copy_beginning(latest, off_pass_start(latest, pass), step))
            return false;
        step->tries = true;
    }
    recorder->in_backward = pass > 0;
    recorder->pass = pass - recorder->in_backward;
    recorder->save_counts.count = 0;
    for (size_t t = 0; t < step->ticks.count; t++)
        if (step->ticks.items[t].kind == OFFRT_TICK_SAVE)
            off_recorder_count_save(recorder, step->ticks.items[t].label);
    recorder->discovery_cursor = 0;
    recorder->discovery_event = 0;
    return true;
}

offrt_status off_recorder_resume(off_recorder *recorder, bool script_profiles, offrt_error *err) {
    offrt *rt = recorder->rt;
    if (rt->has_recorder || rt->in_force != OFF_NO_PLAN || !off_recorder_can_resume(recorder))
        return off_fail(err, OFFRT_INVALID, "a recording cannot start here");
    if (recorder->trains && !rejoin_step(recorder))
        return off_no_memory(err);
    off_timing_start(&recorder->timing, rt->device, script_profiles);
    off_room_begin_round(&recorder->room);
    recorder->suspended = false;
    recorder->depth = 0;
    recorder->joining = rt->has_recorder = true;
    return OFFRT_OK;
}

void off_recorder_set_room(off_recorder *recorder, int64_t limit_bytes) {
    recorder->room.limit_bytes = limit_bytes;
}

void off_recorder_hurry(off_recorder *recorder) {
    recorder->hurries = true;
}

off_recorded off_recorder_summary(const off_recorder *recorder) {
    return (off_recorded){(int32_t)recorder->trace.steps.count - 1, recorder->plain_bytes};
}
