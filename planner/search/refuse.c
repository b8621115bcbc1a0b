#include "planner/search/refuse.h"

#include "base/size.h"
#include "planner/search/homes.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define NAME_BYTES 44
#define MOST_NEEDS 4
#define MOST_REMEDIES 2
#define BARE_PROCESS_BYTES (400 * OFF_MIB) /* Python and PyTorch without CUDA take most of this by themselves */
#define SMALLER_PIECES "have that code work on smaller pieces, and free what it no longer needs"
#define OTHER_POLICY "let the planner choose, with --policy auto"

typedef struct phrase {
    char text[200];
} phrase;

__attribute__((format(printf, 1, 2))) static phrase say(const char *format, ...) {
    phrase out;
    va_list values;
    va_start(values, format);
    vsnprintf(out.text, sizeof out.text, format, values);
    va_end(values);
    return out;
}

/* The end of a long name tells most. */
static phrase brief(const char *name) {
    const char *start = name + off_max((int64_t)strlen(name) - NAME_BYTES, 0);
    while ((*start & 0xC0) == 0x80)
        start++;
    return say("%s%s", start > name ? "..." : "", start);
}

static phrase quoted(const char *name) {
    return say("'%s'", brief(name).text);
}

/* The interval's module, or -1 if that is a whole model. */
static int32_t layer_at(const off_profile *profile, int32_t tick) {
    int32_t module = profile->intervals[tick].module;
    return module >= 0 && profile->modules[module].parent >= 0 ? module : -1;
}

static bool in_passes(const off_profile *profile, int32_t tick) {
    return profile->intervals[tick].phase == OFF_PHASE_FORWARD || profile->intervals[tick].phase == OFF_PHASE_BACKWARD;
}

static bool holds(const off_profile *profile, int32_t outer, int32_t inner) {
    while (inner > outer)
        inner = profile->modules[inner].parent;
    return inner == outer;
}

/* The nearest layer of the same pass, towards the model's output or its input, that the tick is not within. Or -1. */
static int32_t neighbour(const off_profile *profile, int32_t tick, bool outwards) {
    off_phase phase = profile->intervals[tick].phase;
    int step = outwards == (phase == OFF_PHASE_FORWARD) ? 1 : -1;
    for (int32_t t = tick; t >= 0 && t < profile->step.tick_count && profile->intervals[t].phase == phase; t += step)
        if (!holds(profile, layer_at(profile, t), layer_at(profile, tick)))
            return layer_at(profile, t);
    return -1;
}

/* In the model's last layer or beyond it: where the logits and the loss are. */
static bool at_output(const off_profile *profile, int32_t tick) {
    return !profile->step.inference && neighbour(profile, tick, false) >= 0 && neighbour(profile, tick, true) < 0;
}

static phrase place_in_pass(const off_profile *profile, int32_t tick) {
    const char *pass = profile->intervals[tick].phase == OFF_PHASE_FORWARD ? "forward" : "backward";
    int32_t layer = layer_at(profile, tick), before = neighbour(profile, tick, false);
    if (at_output(profile, tick) && holds(profile, layer, before))
        return say("the %s pass of the loss, which follows %s", pass, quoted(profile->modules[before].name).text);
    if (layer >= 0)
        return say("the %s pass of %s (%s)", pass, quoted(profile->modules[layer].name).text,
                   brief(profile->modules[layer].class_name).text);
    if (before >= 0)
        return say("the %s pass of the code after %s", pass, quoted(profile->modules[before].name).text);
    return say("the model's %s pass", pass);
}

static phrase place_of(const off_profile *profile, off_moment moment) {
    if (moment.tick < 0)
        return say("building the model, before the first step");
    const off_tick *tick = &profile->step.ticks[moment.tick];
    if (moment.recomputed >= 0)
        return say("recomputing %s", quoted(profile->step.buffers[moment.recomputed].name).text);
    if (tick->kind == OFFRT_TICK_OPERATION)
        return say("work on %s outside the model, such as clipping or an update", quoted(tick->label).text);
    if (profile->intervals[moment.tick].phase == OFF_PHASE_UPDATE)
        return say("the optimizer's update of %s", quoted(tick->label).text);
    return in_passes(profile, moment.tick) ? place_in_pass(profile, moment.tick)
                                           : say("the script's code between steps");
}

static phrase name_of(const off_least *least, off_need need) {
    static const char *const names[OFF_NEEDS] = {
        [OFF_NEED_BASE] = "the interpreter, libraries and whatever else is not a tensor",
        [OFF_NEED_SLACK] = "a margin for fragmentation and noise",
        [OFF_NEED_SETUP] = "what the script holds at once while it creates or loads weights and data",
        [OFF_NEED_TEMPORARIES] = "temporaries: the inputs, results and scratch space of operations",
        [OFF_NEED_FIXED] = "tensors that cannot move: small ones, module buffers and the script's own",
        [OFF_NEED_BUCKETS] = "DDP's buckets, which cannot move",
        [OFF_NEED_ACTIVATIONS] = "saved activations in use",
        [OFF_NEED_WEIGHTS] = "weights, gradients and state in use",
        [OFF_NEED_KEPT] = "kept by the policy",
        [OFF_NEED_NO_ROOM] = "tensors with no room to go to"};
    const off_buffer *largest = least->needs[need].largest;
    if (need == OFF_NEED_BASE && least->problem->profile->step.device == OFF_DEVICE_CUDA)
        return say("the GPU's context and libraries");
    if (!largest || need == OFF_NEED_FIXED || *largest->name == '#') /* "#0", saved outside any layer, says nothing. */
        return say("%s", names[need]);
    if (largest->size_bytes == least->needs[need].bytes)
        return say("%s: %s %s", names[need], off_buffer_kind_names[largest->kind], quoted(largest->name).text);
    return say("%s, such as %s %s", names[need], off_buffer_kind_names[largest->kind], quoted(largest->name).text);
}

/* The parameter that a buffer is, or is the gradient, state or cast of: "a.weight" for "a.weight:exp_avg". */
static phrase parameter_of(const off_profile *profile, const off_buffer *buffer) {
    const off_step *step = &profile->step;
    size_t length = strcspn(buffer->name, ":");
    for (const off_buffer *b = step->buffers; b < step->buffers + step->buffer_count; b++)
        if (b->kind == OFFRT_PARAMETER && strncmp(b->name, buffer->name, length) == 0 && !b->name[length])
            return quoted(b->name);
    int32_t module = profile->buffer_modules[buffer - step->buffers];
    return quoted(module >= 0 ? profile->modules[module].name : buffer->name);
}

static bool is_candidate(const off_profile *profile, const char *name) {
    for (int32_t c = 0; profile && c < profile->candidate_count; c++)
        if (strcmp(profile->step.buffers[profile->candidates[c].buffer].name, name) == 0)
            return true;
    return false;
}

static phrase for_weights(const off_least *least, off_goal goal) {
    const off_profile *profile = least->problem->profile;
    const off_share *weights = &least->needs[OFF_NEED_WEIGHTS];
    const off_tick *tick = &profile->step.ticks[least->worst.tick];
    if (tick->kind == OFFRT_TICK_UPDATE && is_candidate(goal.host_could_update, tick->label))
        return say("add --host-update, for results that are close but not bit-identical");
    if (!weights->largest)
        return say(SMALLER_PIECES);
    phrase name = parameter_of(profile, weights->largest);
    if (profile->intervals[least->worst.tick].phase == OFF_PHASE_UPDATE)
        return say("split or freeze %s%s", name.text,
                   tick->kind == OFFRT_TICK_UPDATE ? ", or use an optimizer with less state" : "");
    if (weights->largest->size_bytes < weights->bytes / 8)
        return say(
            "use fewer weights in one call: split the largest modules, and compile with Inductor or block by block");
    return say("split %s among several modules, or give it a smaller dtype", name.text);
}

static phrase for_temporaries(const off_least *least, off_goal goal, off_need need) {
    const off_profile *profile = least->problem->profile;
    int32_t tick = least->worst.tick;
    if (profile->intervals[tick].phase == OFF_PHASE_UPDATE)
        return for_weights(least, goal);
    if (!in_passes(profile, tick) || profile->step.ticks[tick].kind == OFFRT_TICK_OPERATION)
        return say(SMALLER_PIECES);
    for (int32_t r = 0; need == OFF_NEED_TEMPORARIES && r < profile->rank_count; r++)
        if (profile->ranks[r].gathered_bytes > least->needs[need].bytes / 2)
            return say("apply fully_shard to smaller modules, so that fewer weights are gathered at once");
    if (profile->step.inference)
        return say("use a smaller batch or shorter inputs");
    if (at_output(profile, tick) && least->worst.recomputed < 0)
        return say("compute the logits and the loss in chunks, or use smaller batches with gradient accumulation");
    return say("use smaller batches with gradient accumulation, or shorter sequences");
}

/* Empty where there is none. */
static phrase remedy_for(const off_least *least, off_goal goal, off_need need) {
    bool cuda = least->problem->profile->step.device == OFF_DEVICE_CUDA;
    int32_t recomputed = least->worst.recomputed;
    switch (need) {
    case OFF_NEED_BASE:
        if (cuda || least->needs[need].bytes <= BARE_PROCESS_BYTES)
            return say("%s", "");
        return say("import less, read data as it is needed, or install PyTorch without CUDA if it has that");
    case OFF_NEED_SETUP:
        return say("%s",
                   cuda ? "load checkpoints and data with map_location='cpu', and build the model in its final dtype"
                        : "load a checkpoint a shard at a time, and build the model in its final dtype");
    case OFF_NEED_TEMPORARIES:
    case OFF_NEED_ACTIVATIONS:
        if (recomputed >= 0 && off_must_recompute(least->problem, recomputed))
            return say(OTHER_POLICY);
        return for_temporaries(least, goal, need);
    case OFF_NEED_FIXED:
        return say("%s tensors that the script only keeps, such as a data set or a copy of the model",
                   cuda ? "move to the CPU any" : "free, or load as needed, any");
    case OFF_NEED_BUCKETS:
        return say("shard the model with FSDP2 instead");
    case OFF_NEED_WEIGHTS:
        return for_weights(least, goal);
    case OFF_NEED_KEPT:
        return say(OTHER_POLICY);
    case OFF_NEED_NO_ROOM:
        return say("%s", off_room_remedy(least->roomless_tiers));
    default:
        return say("%s", "");
    }
}

/* A line that does not fit is left out. */
static void add_line(off_verdict *verdict, const char *start, const char *line) {
    size_t used = strlen(verdict->why);
    if (used + strlen(start) + strlen(line) + 1 < sizeof verdict->why)
        snprintf(verdict->why + used, sizeof verdict->why - used, "\n%s%s", start, line);
}

static void list_needs(const off_least *least, const off_ranked *order, off_verdict *verdict) {
    int64_t rest_bytes = least->worst.bytes;
    for (int i = 0; i < MOST_NEEDS && least->needs[order[i].item].bytes > least->worst.bytes / 100; i++) {
        off_need need = (off_need)order[i].item;
        add_line(verdict, say("  %9s  ", off_size(least->needs[need].bytes).text).text, name_of(least, need).text);
        rest_bytes -= least->needs[need].bytes;
    }
    if (rest_bytes)
        add_line(verdict, say("  %9s  ", off_size(rest_bytes).text).text, "the rest");
}

/* For the largest needs that have one, as far as they are worth the trouble. */
static void list_remedies(const off_least *least, off_goal goal, const off_ranked *order, off_verdict *verdict) {
    int count = 0;
    for (int i = 0; i < MOST_NEEDS && count < MOST_REMEDIES; i++) {
        off_need need = (off_need)order[i].item;
        if (least->needs[need].bytes <= least->worst.bytes / (count ? 5 : 20))
            break;
        phrase remedy = remedy_for(least, goal, need);
        if (*remedy.text && !strstr(verdict->why, remedy.text))
            add_line(verdict, count++ ? "Or " : "To lower it, ", say("%s.", remedy.text).text);
    }
    if (!count)
        add_line(verdict, "", "No change to the script or the options would lower it much.");
}

off_verdict off_explain(const off_least *least, off_goal goal) {
    const off_profile *profile = least->problem->profile;
    off_verdict verdict = {.least_bytes = least->worst.bytes, .by_policy = !goal.open_may_go};
    off_ranked order[OFF_NEEDS];
    for (int need = 0; need < OFF_NEEDS; need++)
        order[need] = (off_ranked){-(double)least->needs[need].bytes, need};
    off_sort_ranked(order, OFF_NEEDS);
    add_line(&verdict, "It is set by ", say("%s:", place_of(profile, least->worst).text).text);
    list_needs(least, order, &verdict);
    list_remedies(least, goal, order, &verdict);
    if (least->next.bytes)
        add_line(&verdict, "Next comes ",
                 say("%s, with %s.", place_of(profile, least->next).text, off_size_up(least->next.bytes).text).text);
    return verdict;
}

offrt_status off_refuse(const off_verdict *verdict, off_goal goal, offrt_error *err) {
    off_size_text least = off_size_up(verdict->least_bytes), given = off_size(goal.limit_bytes);
    phrase amount =
        strcmp(given.text, least.text) ? say("%s", given.text) : say("%lld bytes", (long long)goal.limit_bytes);
    phrase limit = goal.limit_given ? say("a limit of %s", amount.text)
                                    : say("the default limit of %s, from the memory that was free,", amount.text);
    if (verdict->unsteady)
        return off_fail(err, OFFRT_OVER_LIMIT,
                        "%s is too low: this policy then needs %s, but fails at that limit too.%s", limit.text,
                        least.text, verdict->why);
    int digits = (int)strcspn(least.text, " ");
    return off_fail(err, OFFRT_OVER_LIMIT, "%s is too low: %s %s (--limit %.*s%s, or --limit min).%s", limit.text,
                    verdict->by_policy ? "this policy reaches a peak of" : "the smallest feasible one is", least.text,
                    digits, least.text, least.text + digits + 1, verdict->why);
}
