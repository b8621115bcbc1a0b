/* Says in the user's words why a step has left the plan. */
#include "runtime/core/runtime.h"

static const struct {
    const char *name, *sentence;
} causes[OFF_CAUSES] = {
    [OFF_LARGER_INPUTS] = {"larger inputs", "its inputs are larger"},
    [OFF_LARGER_TENSORS] = {"larger tensors", "it saves larger tensors for backward"},
    [OFF_MORE_MEMORY] = {"more memory", "it needs more memory, as for a longer text, so more weights are streamed"},
    [OFF_EVALUATION] = {"an evaluation", "it calls a model without gradients, as an evaluation does"},
    [OFF_OTHER_MODULES] = {"other modules", "it calls other modules, or skips some"},
    [OFF_OTHER_TENSORS] = {"other saved tensors", "it saves other tensors for backward"},
    [OFF_OTHER_BACKWARD] = {"another backward pass", "its backward pass takes another way"},
    [OFF_OTHER_PASSES] = {"another number of passes", "it has more or fewer passes before its update"},
    [OFF_OTHER_OPERATIONS] = {"other work on weights", "it does other things to weights or gradients outside modules"},
    [OFF_OTHER_UPDATE] = {"another update", "it updates other parameters"},
    [OFF_TRAINING] = {"training", "it trains, and the plan is for inference"},
    [OFF_RECORDED_ANEW] = {"being recorded", NULL},
};

const char *off_cause_name(off_cause cause) {
    return causes[cause].name;
}

void off_note_departure(offrt *rt, off_cause cause, const char *label) {
    rt->stats.departures[cause]++;
    rt->stats.steps_left += !rt->progress.left;
    rt->stats.steps_by_cause[cause] += !rt->progress.left;
    rt->progress.left = true;
    bool has_place = label && *label;
    if (causes[cause].sentence)
        off_warn(rt, OFF_WARN_LEFT,
                 "step %lld departs from the recording%s%.100s: %s. Results are unaffected, but such steps are slower; "
                 "the statistics count them",
                 (long long)rt->stats.steps + 1, has_place ? " at " : "", has_place ? label : "",
                 causes[cause].sentence);
}

static bool ends_passes(offrt_tick_kind kind) {
    return kind == OFFRT_TICK_UPDATE || kind == OFFRT_TICK_STEP;
}

static bool is_of_backward(offrt_tick_kind kind) {
    return kind == OFFRT_TICK_UNPACK || kind == OFFRT_TICK_ACCUMULATE || kind == OFFRT_TICK_GRADIENT;
}

off_cause off_cause_of(const offrt *rt, offrt_tick_kind kind, const char *label, const off_tick *expected) {
    offrt_tick_kind wanted = expected->kind;
    bool between_calls = wanted == OFFRT_TICK_FORWARD || wanted == OFFRT_TICK_OPERATION || ends_passes(wanted);
    if (kind == OFFRT_TICK_ENTER && (rt->input_bytes || between_calls))
        return OFF_EVALUATION;
    if (kind == OFFRT_TICK_FORWARD && rt->progress.passes && between_calls && wanted != OFFRT_TICK_FORWARD)
        return OFF_OTHER_PASSES;
    if (kind == OFFRT_TICK_OPERATION || wanted == OFFRT_TICK_OPERATION)
        return OFF_OTHER_OPERATIONS;
    if (ends_passes(kind) && wanted == OFFRT_TICK_FORWARD)
        return OFF_OTHER_PASSES;
    if (is_of_backward(kind) || is_of_backward(wanted))
        return OFF_OTHER_BACKWARD;
    if (ends_passes(kind) || ends_passes(wanted))
        return OFF_OTHER_UPDATE;
    bool saves_less = kind == OFFRT_TICK_EXIT && off_tick_is(expected, OFFRT_TICK_SAVE, label);
    return kind == OFFRT_TICK_SAVE || saves_less ? OFF_OTHER_TENSORS : OFF_OTHER_MODULES;
}
