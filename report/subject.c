#include "report/subject.h"

#include <string.h>

const char *const off_part_names[OFF_PARTS] = {"activations",     "parameters",  "gradients",
                                               "optimizer state", "temporaries", "base and slack"};

const char *off_task_name(int task) {
    return task == OFF_HOST_UPDATE ? "update on the host" : off_phase_names[task];
}

static bool leaves(off_action_kind kind) {
    return kind == OFF_RELEASE || kind == OFF_DROP;
}

/* Each departure and return counts until its buffer dies or the step ends. */
static void subtract_absences(const off_plan *plan, bool *away, off_side *side) {
    const off_step *step = &plan->step;
    int32_t ticks = step->tick_count;
    for (int32_t b = 0; b < step->buffer_count; b++)
        away[b] = plan->tiers[b] != OFF_NO_TIER;
    for (int32_t t = 0; t < ticks; t++)
        for (const off_action *action = plan->actions + plan->first_action[t];
             action < plan->actions + plan->first_action[t + 1]; action++) {
            const off_buffer *buffer = &step->buffers[action->buffer];
            int32_t left = buffer->born < 0 ? ticks - t : buffer->span - off_wrap(t - buffer->born, ticks);
            away[action->buffer] = leaves(action->kind);
            if (action->kind != OFF_STORE && action->kind != OFF_WAIT)
                off_steps_add(side->bytes[buffer->kind], ticks, t, left,
                              leaves(action->kind) ? -buffer->size_bytes : buffer->size_bytes);
        }
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (away[b] && step->buffers[b].born < 0) /* Away at the end of the step, and so at its start. */
            off_steps_add(side->bytes[step->buffers[b].kind], ticks, 0, ticks, -step->buffers[b].size_bytes);
}

static void sum_footprints(off_side *side, int64_t *totals) {
    for (int32_t t = 0; t < side->step->tick_count; t++) {
        side->bytes[OFF_TEMPORARIES][t] = side->step->ticks[t].unmanaged_bytes;
        side->bytes[OFF_BASE][t] = side->step->base_bytes + side->step->slack_bytes;
        for (int part = 0; part < OFF_PARTS; part++)
            totals[t] += side->bytes[part][t];
    }
}

/* `plan` is NULL if nothing moves. */
static void count_bytes(off_side *side, const off_plan *plan, bool is_plain, bool *away, int64_t *totals) {
    const off_step *step = side->step;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        memset(side->bytes[kind], 0, ((size_t)step->tick_count + 1) * sizeof(int64_t));
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++)
        off_steps_add(side->bytes[buffer->kind], step->tick_count, buffer->born, buffer->span, buffer->size_bytes);
    for (const off_buffer *buffer = step->buffers; is_plain && buffer < step->buffers + step->buffer_count; buffer++)
        off_steps_add(side->bytes[buffer->kind], step->tick_count, buffer->born + 1, off_plain_absence(buffer),
                      -buffer->size_bytes);
    if (plan)
        subtract_absences(plan, away, side);
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        off_steps_sum(side->bytes[kind], step->tick_count);
    sum_footprints(side, totals);
}

/* A plan has no phases, but its ticks give them away. An operation can occur in any. */
static int phase_from(offrt_tick_kind kind, int before) {
    if (kind == OFFRT_TICK_OPERATION)
        return before;
    return kind <= OFFRT_TICK_SAVE       ? OFF_PHASE_FORWARD
           : kind <= OFFRT_TICK_GRADIENT ? OFF_PHASE_BACKWARD
           : kind == OFFRT_TICK_UPDATE   ? OFF_PHASE_UPDATE
                                         : OFF_PHASE_OTHER;
}

static void find_tasks(off_side *side) {
    const off_step *step = side->step;
    for (int32_t t = 0; t < step->tick_count; t++)
        side->tasks[t] = (uint8_t)(side->profile ? (int)side->profile->intervals[t].phase
                                                 : phase_from(step->ticks[t].kind, side->tasks[t ? t - 1 : 0]));
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++)
        if (buffer->updated_on_host)
            side->tasks[buffer->host_tick] = OFF_HOST_UPDATE;
}

static offrt_status fill_side(off_subject *subject, off_side *side, offrt_error *err) {
    const off_plan *followed = side == &subject->after ? subject->plan : NULL;
    int32_t ticks = side->step->tick_count;
    bool *away;
    OFF_TAKE(&subject->pool, away, side->step->buffer_count);
    OFF_TAKE(&subject->pool, side->tasks, ticks);
    OFF_TAKE(&subject->pool, side->total_bytes, ticks);
    OFF_TAKE(&subject->pool, side->unmoved_bytes, ticks);
    for (int part = 0; part < OFF_PARTS; part++)
        OFF_TAKE(&subject->pool, side->bytes[part], ticks);
    if (subject->pool.failed)
        return off_no_memory(err);
    count_bytes(side, NULL, !followed, away, side->unmoved_bytes);
    count_bytes(side, followed, !followed, away, side->total_bytes);
    find_tasks(side);
    return side->profile ? off_course_simulate(side->profile, followed, &side->course, err)
                         : off_course_count(subject->plan, followed != NULL, &side->course, err);
}

static offrt_status see_as_planned(off_subject *subject, const off_profile *profile, offrt_error *err) {
    OFF_TRY(off_split_as_planned(&subject->split, subject->plan, profile, err));
    subject->after.profile = &subject->split.profile;
    if (!subject->plan->repeat_count)
        return OFFRT_OK;
    subject->after.profile = &subject->folded.profile;
    return off_fold(&subject->split.profile, &subject->folded, err);
}

offrt_status off_subject_init(off_subject *subject, const off_plan *plan, const off_profile *profile,
                              const off_measured *measured, offrt_error *err) {
    *subject = (off_subject){.plan = plan,
                             .measured = measured,
                             .before = {.step = profile ? &profile->step : &plan->step, .profile = profile}};
    OFF_TRY(fill_side(subject, &subject->before, err));
    if (!plan)
        return OFFRT_OK;
    subject->after.step = &plan->step;
    if (profile)
        OFF_TRY(see_as_planned(subject, profile, err));
    return fill_side(subject, &subject->after, err);
}

void off_subject_free(off_subject *subject) {
    off_course_free(&subject->before.course);
    off_course_free(&subject->after.course);
    off_folded_free(&subject->folded);
    off_split_free(&subject->split);
    off_pool_free(&subject->pool);
}

void off_sum_actions(const off_plan *plan, int64_t bytes[OFF_ACTION_KINDS]) {
    double sums[OFF_ACTION_KINDS] = {0}; /* Millions of rounds could overflow an integer. */
    off_repeats repeats = off_plan_repeats(plan);
    for (int32_t t = 0; t < plan->step.tick_count; t++) {
        double rounds = off_rounds_in(&repeats, t);
        for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++) {
            const off_buffer *buffer = &plan->step.buffers[plan->actions[a].buffer];
            bool is_scripts_own = buffer->recipe.by_script && plan->actions[a].kind >= OFF_DROP;
            sums[plan->actions[a].kind] += is_scripts_own ? 0 : rounds * (double)buffer->size_bytes;
        }
    }
    for (int kind = 0; kind < OFF_ACTION_KINDS; kind++)
        bytes[kind] = sums[kind] < (double)INT64_MAX ? (int64_t)sums[kind] : INT64_MAX;
}
