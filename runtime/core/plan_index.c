/* Indexes a plan by tick and by name, once, so that a tick costs next to nothing. */
#include "runtime/core/runtime.h"

#include "base/numbers.h"

#include <stdlib.h>

static bool index_buffers(off_schedule *schedule, const off_step *step) {
    for (int32_t t = 0; t < step->tick_count; t++)
        schedule->activation_at[t] = OFF_NO_SLOT;
    for (int32_t slot = 0; slot < step->buffer_count; slot++) {
        const off_buffer *buffer = &step->buffers[slot];
        schedule->largest_buffer_bytes = off_max(schedule->largest_buffer_bytes, buffer->size_bytes);
        if (buffer->kind == OFFRT_ACTIVATION)
            schedule->activation_at[buffer->born] = slot;
        else if (off_names_add(&schedule->names[buffer->kind], buffer->name) < 0 ||
                 !OFF_PUSH(schedule->slots_by_name[buffer->kind], slot))
            return false;
    }
    return true;
}

/* A counting sort of all uses by their first tick. */
static bool index_uses(off_schedule *schedule, const off_step *step) {
    for (int32_t slot = 0; slot < step->buffer_count; slot++)
        for (int32_t u = 0; u < step->buffers[slot].use_count; u++)
            schedule->first_use[step->buffers[slot].uses[u].first]++;
    for (int32_t t = 0; t < step->tick_count; t++)
        schedule->first_use[t + 1] += schedule->first_use[t];
    schedule->uses = calloc((size_t)schedule->first_use[step->tick_count] + 1, sizeof *schedule->uses);
    if (!schedule->uses)
        return false;
    for (int32_t slot = step->buffer_count - 1; slot >= 0; slot--)
        for (int32_t u = 0; u < step->buffers[slot].use_count; u++) {
            const off_use *use = &step->buffers[slot].uses[u];
            const off_buffer *buffer = &step->buffers[slot];
            bool writes =
                use->writes && use->first != buffer->born && !(buffer->early_tick && use->first == buffer->early_tick);
            schedule->uses[--schedule->first_use[use->first]] = (off_use_start){slot, use->last - use->first, writes};
        }
    return true;
}

/* An update's writes are no guide to other ticks, and the client knows what it gives to an optimizer. */
static void index_restless(off_schedule *schedule, const off_step *step) {
    bool updating = false;
    for (int32_t t = 0; t < step->tick_count; t++) {
        offrt_tick_kind kind = step->ticks[t].kind;
        updating = kind == OFFRT_TICK_UPDATE || (updating && kind == OFFRT_TICK_OPERATION);
        for (int32_t u = schedule->first_use[t]; !updating && u < schedule->first_use[t + 1]; u++)
            schedule->restless[schedule->uses[u].slot] |= schedule->uses[u].writes;
    }
}

static bool index_ticks(off_schedule *schedule, const off_step *step) {
    bool in_backward = false;
    if (!OFF_PUSH(schedule->pass_starts, 0))
        return false;
    for (int32_t t = 0; t < step->tick_count; t++) {
        const off_tick *tick = &step->ticks[t];
        schedule->largest_growth_bytes = off_max(schedule->largest_growth_bytes, tick->growth_bytes);
        schedule->largest_input_bytes = off_max(schedule->largest_input_bytes, tick->input_bytes);
        schedule->has_operations |= tick->kind == OFFRT_TICK_OPERATION;
        schedule->saves_in_backward |= tick->kind == OFFRT_TICK_SAVE && in_backward;
        if (off_starts_pass(tick->kind, &in_backward) && !OFF_PUSH(schedule->pass_starts, t))
            return false;
    }
    return true;
}

/* Only kinds of tick that introduce no buffer can be silent. */
static bool is_idle(const off_schedule *schedule, const off_plan *plan, int32_t t) {
    offrt_tick_kind kind = plan->step.ticks[t].kind;
    bool idle = (kind == OFFRT_TICK_ENTER || kind == OFFRT_TICK_EXIT || kind == OFFRT_TICK_ACCUMULATE) &&
                plan->first_action[t] == plan->first_action[t + 1];
    for (int32_t u = schedule->first_use[t]; idle && u < schedule->first_use[t + 1]; u++)
        idle = kind != OFFRT_TICK_ENTER && plan->tiers[schedule->uses[u].slot] == OFF_NO_TIER;
    return idle;
}

static bool index_silence(off_schedule *schedule, const off_plan *plan) {
    const off_step *step = &plan->step;
    off_names busy[OFF_TICK_KINDS] = {0};
    bool ok = true;
    for (int32_t t = 0; ok && t < step->tick_count; t++)
        ok = is_idle(schedule, plan, t) || off_names_add(&busy[step->ticks[t].kind], step->ticks[t].label) >= 0;
    for (int32_t t = 0; ok && t < step->tick_count; t++)
        schedule->silent[t] = off_names_find(&busy[step->ticks[t].kind], step->ticks[t].label) < 0;
    for (int kind = 0; kind < OFF_TICK_KINDS; kind++)
        off_names_free(&busy[kind]);
    return ok;
}

static void index_wants(off_schedule *schedule, const off_plan *plan) {
    const off_step *step = &plan->step;
    unsigned always = 0;
    for (int32_t t = 0; t < step->tick_count; t++)
        schedule->wants[t] = schedule->activation_at[t] == OFF_NO_SLOT ? 0 : OFF_WANTS_RESULT;
    for (int32_t a = 0; a < plan->first_action[step->tick_count]; a++) {
        const off_buffer *buffer = &step->buffers[plan->actions[a].buffer];
        if (plan->actions[a].kind != OFF_DROP)
            continue;
        schedule->wants[buffer->born] &= ~OFF_WANTS_RESULT;
        if (buffer->recipe.by_script)
            continue;
        always = OFF_WANTS_TAPE;
        schedule->has_recipes = true;
        schedule->wants[buffer->born] |= OFF_WANTS_RECIPE;
        for (int32_t lead = 0; lead < buffer->recipe.lead_ticks; lead++)
            schedule->wants[buffer->born - lead] |= OFF_WANTS_CALLS;
    }
    for (int32_t t = step->tick_count - 1; t >= 0; t--) {
        schedule->wants[t] |= always | (step->ticks[t].kind == OFFRT_TICK_OPERATION ? OFF_WANTS_OPERATIONS : 0);
        if (schedule->silent[t]) /* The last tick never is. */
            schedule->wants[t] |= schedule->wants[t + 1];
    }
}

/* Follows index_wants. */
static bool index_quiet(off_schedule *schedule, const off_plan *plan) {
    const off_step *step = &plan->step;
    bool *involved = calloc((size_t)step->buffer_count + 1, sizeof *involved);
    if (!involved)
        return false;
    for (int32_t a = 0; a < plan->first_action[step->tick_count]; a++) {
        const off_recipe *recipe = &step->buffers[plan->actions[a].buffer].recipe;
        involved[plan->actions[a].buffer] = true;
        for (int32_t s = 0; plan->actions[a].kind == OFF_DROP && s < recipe->source_count; s++)
            involved[recipe->sources[s]] = true;
    }
    for (int32_t t = 0; t < step->tick_count; t++) {
        int32_t born = schedule->activation_at[t];
        bool quiet = (step->ticks[t].kind == OFFRT_TICK_SAVE || step->ticks[t].kind == OFFRT_TICK_UNPACK) &&
                     plan->first_action[t] == plan->first_action[t + 1] && (born == OFF_NO_SLOT || !involved[born]) &&
                     !(schedule->wants[t] & (OFF_WANTS_CALLS | OFF_WANTS_RECIPE));
        for (int32_t u = schedule->first_use[t]; u < schedule->first_use[t + 1]; u++)
            quiet &= !involved[schedule->uses[u].slot];
        schedule->quiet[t] = quiet;
    }
    free(involved);
    return true;
}

bool off_starts_pass(offrt_tick_kind kind, bool *in_backward) {
    bool starts = kind == OFFRT_TICK_FORWARD && *in_backward;
    if (kind == OFFRT_TICK_UNPACK || kind == OFFRT_TICK_ACCUMULATE || kind == OFFRT_TICK_GRADIENT)
        *in_backward = true;
    else if (kind == OFFRT_TICK_FORWARD || kind == OFFRT_TICK_STEP)
        *in_backward = false;
    return starts;
}

offrt_status off_schedule_open(off_schedule *schedule, const off_plan *plan, offrt_error *err) {
    const off_step *step = &plan->step;
    size_t slot_count = (size_t)step->buffer_count + 1, tick_count = (size_t)step->tick_count + 1;
    schedule->scale = 1;
    schedule->holders = calloc(slot_count, sizeof *schedule->holders);
    schedule->away = calloc(slot_count, sizeof *schedule->away);
    schedule->restless = calloc(slot_count, sizeof *schedule->restless);
    schedule->activation_at = calloc(tick_count, sizeof *schedule->activation_at);
    schedule->first_use = calloc(tick_count, sizeof *schedule->first_use);
    schedule->wants = calloc(tick_count, sizeof *schedule->wants);
    schedule->silent = calloc(tick_count, sizeof *schedule->silent);
    schedule->quiet = calloc(tick_count, sizeof *schedule->quiet);
    schedule->unseen_bytes = calloc(slot_count, sizeof *schedule->unseen_bytes);
    bool ready = schedule->quiet && schedule->unseen_bytes && schedule->silent && schedule->wants &&
                 schedule->holders && schedule->away && schedule->restless && schedule->activation_at &&
                 schedule->first_use && index_buffers(schedule, step) && index_uses(schedule, step) &&
                 index_ticks(schedule, step) && index_silence(schedule, plan);
    if (!ready)
        return off_no_memory(err);
    index_wants(schedule, plan);
    index_restless(schedule, step);
    return index_quiet(schedule, plan) ? OFFRT_OK : off_no_memory(err);
}

void off_schedule_rewind(off_schedule *schedule, const off_step *step) {
    for (int32_t slot = 0; slot < step->buffer_count; slot++)
        schedule->unseen_bytes[slot] = 0;
    schedule->following = false;
    schedule->scale = 1;
    schedule->next = schedule->iteration = 0;
    schedule->place.tick = step->tick_count - 1;
    schedule->place.step_calls = schedule->place.call_start = 0;
}

void off_schedule_close(off_schedule *schedule) {
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++) {
        off_names_free(&schedule->names[kind]);
        free(schedule->slots_by_name[kind].items);
    }
    off_names_free(&schedule->place.labels);
    free(schedule->holders);
    free(schedule->away);
    free(schedule->restless);
    free(schedule->activation_at);
    free(schedule->uses);
    free(schedule->first_use);
    free(schedule->wants);
    free(schedule->silent);
    free(schedule->quiet);
    free(schedule->unseen_bytes);
    free(schedule->pass_starts.items);
}
