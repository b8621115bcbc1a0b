/* Checks a plan against a profile, which may come from a later recording of the same script. */
#include "base/size.h"
#include "planner/planner.h"
#include "planner/rewrite/fold.h"
#include "planner/rewrite/host_split.h"

#include <string.h>

#define MISMATCH(err, format, ...)                                                                                     \
    off_fail((err), OFFRT_MISMATCH, "the plan is not for this profile: " format "; generate it from this profile",     \
             __VA_ARGS__)

static offrt_status compare_models(const off_step *planned, const off_step *seen, offrt_error *err) {
    if (planned->device != seen->device)
        return MISMATCH(err, "its device is %s, not %s", off_device_names[planned->device],
                        off_device_names[seen->device]);
    if (planned->inference != seen->inference)
        return MISMATCH(err, "it is for %s",
                        planned->inference ? "inference, not training" : "training, not inference");
    for (int32_t m = 0; m < off_max(planned->model_count, seen->model_count); m++) {
        const char *left = m < planned->model_count ? planned->model[m] : "nothing";
        const char *right = m < seen->model_count ? seen->model[m] : "nothing";
        if (strcmp(left, right) != 0)
            return MISMATCH(err, "its model has %.200s where the profile's has %.200s", left, right);
    }
    return OFFRT_OK;
}

/* Only the last tick is of kind `step`, so steps of different lengths differ before either runs out. */
static offrt_status compare_ticks(const off_step *planned, const off_step *seen, offrt_error *err) {
    for (int32_t t = 0; t < planned->tick_count; t++) {
        const off_tick *left = &planned->ticks[t], *right = &seen->ticks[t];
        if (left->kind != right->kind || strcmp(left->label, right->label) != 0)
            return MISMATCH(err, "its tick %d is %s '%.200s', not %s '%.200s'", t, off_tick_kind_names[left->kind],
                            left->label, off_tick_kind_names[right->kind], right->label);
    }
    return OFFRT_OK;
}

static const char *difference(const off_buffer *planned, const off_buffer *seen) {
    if (planned->kind != seen->kind || strcmp(planned->name, seen->name) != 0)
        return "is another buffer";
    if (planned->size_bytes < seen->size_bytes)
        return "is larger";
    if (planned->born != seen->born || planned->span != seen->span)
        return "has another life";
    if (planned->early_tick != seen->early_tick || planned->host_early_tick != seen->host_early_tick ||
        planned->updated_on_host != seen->updated_on_host ||
        (seen->updated_on_host && planned->host_tick != seen->host_tick))
        return "is updated elsewhere";
    bool same = planned->use_count == seen->use_count;
    for (int32_t u = 0; same && u < seen->use_count; u++)
        same = planned->uses[u].first == seen->uses[u].first && planned->uses[u].last == seen->uses[u].last &&
               planned->uses[u].writes == seen->uses[u].writes;
    return same ? NULL : "has other uses";
}

/* A recipe that the plan does not run may differ. */
static offrt_status compare_recipes(const off_plan *plan, const off_step *seen, offrt_error *err) {
    for (int32_t a = 0; a < plan->first_action[seen->tick_count]; a++) {
        int32_t b = plan->actions[a].buffer;
        const off_recipe *left = &plan->step.buffers[b].recipe, *right = &seen->buffers[b].recipe;
        bool same = left->lead_ticks == right->lead_ticks && left->due_ticks == right->due_ticks &&
                    left->source_count == right->source_count && left->by_script == right->by_script;
        for (int32_t s = 0; same && s < left->source_count; s++)
            same = left->sources[s] == right->sources[s];
        if (plan->actions[a].kind == OFF_RECOMPUTE && !same)
            return MISMATCH(err, "it recomputes activation '%.200s', which has %s recipe in the profile",
                            seen->buffers[b].name, right->due_ticks ? "another" : "no");
    }
    return OFFRT_OK;
}

static offrt_status compare_buffers(const off_step *planned, const off_step *seen, offrt_error *err) {
    for (int32_t b = 0; b < off_min(planned->buffer_count, seen->buffer_count); b++) {
        const char *fault = difference(&planned->buffers[b], &seen->buffers[b]);
        if (fault)
            return MISMATCH(err, "its buffer %d (%s '%.200s') %s in the profile", b,
                            off_buffer_kind_names[planned->buffers[b].kind], planned->buffers[b].name, fault);
    }
    if (planned->buffer_count != seen->buffer_count)
        return MISMATCH(err, "it has %d buffers, not %d", planned->buffer_count, seen->buffer_count);
    return OFFRT_OK;
}

static offrt_status compare(const off_plan *plan, const off_step *seen, int32_t rounds, offrt_error *err) {
    OFF_TRY(compare_models(&plan->step, seen, err));
    OFF_TRY(compare_ticks(&plan->step, seen, err));
    if (rounds != plan->repeat_count)
        return MISMATCH(err, "its middle pass repeats %d times, not %d", plan->repeat_count, rounds);
    if (memcmp(&plan->step.cycles, &seen->cycles, sizeof seen->cycles) != 0)
        return MISMATCH(err, "its %s have other bounds or counts", "cycles");
    OFF_TRY(compare_buffers(&plan->step, seen, err));
    OFF_TRY(compare_recipes(plan, seen, err));
    /* With the profile's sizes the plan's predictions may be a little off, but its limit must hold. */
    off_plan resized = *plan;
    offrt_error fault;
    resized.step = *seen;
    offrt_status status = off_plan_check(&resized, &fault);
    if (status == OFFRT_OVER_LIMIT)
        return MISMATCH(err, "with the profile's sizes, %.800s", fault.message);
    return status == OFFRT_NO_MEMORY ? off_no_memory(err) : OFFRT_OK;
}

static offrt_status compare_folded(const off_plan *plan, const off_profile *profile, offrt_error *err) {
    if (!plan->repeat_count)
        return compare(plan, &profile->step, 0, err);
    off_folded folded;
    offrt_status status = off_fold(profile, &folded, err);
    if (!status)
        status = compare(plan, &folded.profile.step, folded.repeat.count, err);
    off_folded_free(&folded);
    return status;
}

offrt_status off_planner_check(const off_plan *plan, const off_profile *profile, offrt_error *err) {
    OFF_TRY(off_plan_check(plan, err));
    off_split split;
    offrt_status status = off_split_as_planned(&split, plan, profile, err);
    if (!status)
        status = compare_folded(plan, &split.profile, err);
    off_split_free(&split);
    return status || !plan->fallback ? status : compare_folded(plan->fallback, profile, err);
}
