/* A plan as people read it. */
#include "base/size.h"
#include "planner/model/problem.h"
#include "planner/planner.h"
#include "plans/fields.h"

#include <ctype.h>
#include <string.h>

#define CHART_ROWS 7
#define CHART_COLUMNS 64

typedef struct traffic {
    int64_t bytes[OFF_DIRECTIONS];
    int64_t copies;
    int64_t recomputes, recomputed_bytes;
    double recompute_s;
    int64_t reuses, reused_bytes;
    double spared_s;
} traffic;

/* Sums for each kind of buffer, and then for all. */
#define ALL OFF_BUFFER_KINDS

static int64_t add_saturating(int64_t sum, int64_t bytes, int64_t times) {
    return bytes > (INT64_MAX - sum) / times ? INT64_MAX : sum + bytes * times;
}

static void count_reuse(const off_buffer *result, int32_t times, traffic *sum) {
    sum->reuses += times;
    sum->reused_bytes = add_saturating(sum->reused_bytes, result->size_bytes, times);
    sum->spared_s += result->recipe.compute_s * times;
}

static bool is_dropped(const off_plan *plan, int32_t b) {
    int32_t due = plan->step.buffers[b].born + plan->step.buffers[b].recipe.due_ticks;
    for (int32_t a = plan->first_action[due]; a < plan->first_action[due + 1]; a++)
        if (plan->actions[a].kind == OFF_RECOMPUTE && plan->actions[a].buffer == b)
            return true;
    return false;
}

static void sum_traffic(const off_plan *plan, traffic sums[ALL + 1]) {
    memset(sums, 0, (ALL + 1) * sizeof *sums);
    off_repeats repeats = off_plan_repeats(plan);
    for (int32_t b = 0; b < plan->step.buffer_count; b++)
        if (plan->step.buffers[b].recipe.by_script && !is_dropped(plan, b))
            count_reuse(&plan->step.buffers[b], off_rounds_in(&repeats, plan->step.buffers[b].born), &sums[ALL]);
    for (int32_t t = 0; t < plan->step.tick_count; t++)
        for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++) {
            off_action action = plan->actions[a];
            const off_buffer *buffer = &plan->step.buffers[action.buffer];
            int32_t rounds = off_rounds_in(&repeats, t);
            if (action.kind == OFF_RECOMPUTE && !buffer->recipe.by_script) {
                sums[ALL].recomputes += rounds;
                sums[ALL].recomputed_bytes = add_saturating(sums[ALL].recomputed_bytes, buffer->size_bytes, rounds);
                sums[ALL].recompute_s += buffer->recipe.compute_s * rounds;
            }
            traffic *both[2] = {&sums[buffer->kind], &sums[ALL]};
            for (int i = 0; i < 2 && (action.kind == OFF_STORE || action.kind == OFF_FETCH); i++) {
                int64_t *bytes = &both[i]->bytes[action.kind == OFF_STORE ? OFF_OUT : OFF_IN];
                *bytes = add_saturating(*bytes, buffer->size_bytes, rounds);
                both[i]->copies += rounds;
            }
        }
}

static int64_t early_bytes(const off_plan *plan) {
    int64_t bytes = 0;
    for (const off_buffer *b = plan->step.buffers; b < plan->step.buffers + plan->step.buffer_count; b++)
        bytes += (b->early_tick && b->kind == OFFRT_PARAMETER) || b->host_early_tick ? b->size_bytes : 0;
    return bytes;
}

offrt_status off_planner_print_json(const off_plan *plan, FILE *out, offrt_error *err) {
    traffic sums[ALL + 1];
    sum_traffic(plan, sums);
    json_t *figures = off_plan_figures(plan);
    bool made = json_object_set_new(figures, "stored_bytes", json_integer(sums[ALL].bytes[OFF_OUT])) == 0 &&
                json_object_set_new(figures, "fetched_bytes", json_integer(sums[ALL].bytes[OFF_IN])) == 0 &&
                json_object_set_new(figures, "recomputed_bytes", json_integer(sums[ALL].recomputed_bytes)) == 0 &&
                json_object_set_new(figures, "recompute_s", json_real(sums[ALL].recompute_s)) == 0 &&
                json_object_set_new(figures, "reused_bytes", json_integer(sums[ALL].reused_bytes)) == 0 &&
                json_object_set_new(figures, "early_bytes", json_integer(early_bytes(plan))) == 0;
    bool printed = made && json_dumpf(figures, out, OFF_PLAN_JSON_FLAGS | JSON_INDENT(2)) == 0 && fputc('\n', out) >= 0;
    json_decref(figures);
    if (!made)
        return off_no_memory(err);
    return printed ? OFFRT_OK
                   : off_fail(err, OFFRT_IO, "cannot print the plan's figures: the output is closed or full");
}

static double ratio(double part, double whole) {
    return whole > 0 ? part / whole : 1;
}

static void print_host_updates(const off_plan *plan, FILE *out) {
    int64_t bytes = 0;
    for (const off_buffer *b = plan->step.buffers; b < plan->step.buffers + plan->step.buffer_count; b++)
        bytes += b->updated_on_host && b->kind == OFFRT_PARAMETER ? b->size_bytes : 0;
    if (bytes)
        fprintf(out, "Host updates    %s of parameters, with %s of state; close but not bit-identical\n",
                off_size(bytes).text, off_size(plan->host_state_bytes).text);
}

static void print_calls(const off_step *step, FILE *out) {
    int64_t calls = 0;
    for (int32_t t = 0; t < step->tick_count; t++)
        calls += step->ticks[t].kind == OFFRT_TICK_FORWARD ? off_rounds_in(&step->cycles, t) : 0;
    fprintf(out, "Inference       a step is %lld call%s", (long long)calls, calls == 1 ? "" : "s");
    if (step->cycles.count)
        fprintf(out, ", with %d cycle%s", step->cycles.count, step->cycles.count == 1 ? "" : "s");
    fputc('\n', out);
}

static void print_casts(const off_step *step, FILE *out) {
    int64_t wide_bytes = 0, narrow_bytes = 0;
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        wide_bytes += buffer->cast ? step->buffers[buffer->cast_of].size_bytes : 0;
        narrow_bytes += buffer->cast ? buffer->size_bytes : 0;
    }
    if (wide_bytes)
        fprintf(out, "Cast            %s of weights to %s; results are not exact\n", off_size(wide_bytes).text,
                off_size(narrow_bytes).text);
}

void off_planner_print_brief(const off_plan *plan, FILE *out) {
    traffic sums[ALL + 1];
    sum_traffic(plan, sums);
    if (plan->step.inference)
        print_calls(&plan->step, out);
    fprintf(out, "Predicted peak  %s, %.0f%% of the plain %s; the limit is %s\n",
            off_size(plan->predicted_peak_bytes).text,
            100 * ratio((double)plan->predicted_peak_bytes, (double)plan->plain_peak_bytes),
            off_size(plan->plain_peak_bytes).text, off_size_up(plan->limit_bytes).text);
    fprintf(out, "Predicted step  %.3g s, %.2f times the plain %.3g s; stalls %.3g s; lower bound %.3g s\n",
            plan->predicted_step_s, ratio(plan->predicted_step_s, plan->plain_step_s), plan->plain_step_s,
            plan->predicted_stall_s, plan->lower_bound_s);
    if (plan->fallback)
        fprintf(out, "Early updates   %s of parameters, during backward; a step without them takes %.3g s\n",
                off_size(early_bytes(plan)).text, plan->fallback->predicted_step_s);
    print_host_updates(plan, out);
    print_casts(&plan->step, out);
    if (sums[ALL].recomputes)
        fprintf(out, "Recomputed      %s in %lld activation%s, which takes %.3g s a step\n",
                off_size(sums[ALL].recomputed_bytes).text, (long long)sums[ALL].recomputes,
                sums[ALL].recomputes > 1 ? "s" : "", sums[ALL].recompute_s);
    if (sums[ALL].reuses)
        fprintf(out, "Reused          %s in %lld result%s of the script's checkpoints, which spares %.3g s a step\n",
                off_size(sums[ALL].reused_bytes).text, (long long)sums[ALL].reuses, sums[ALL].reuses > 1 ? "s" : "",
                sums[ALL].spared_s);
    int64_t file_bytes = off_plan_file_bytes(plan);
    if (!plan->tier_bytes[OFF_TIER_HOST] && !plan->tier_bytes[OFF_TIER_DISK] && !file_bytes) {
        fputs("Nothing moves.\n", out);
        return;
    }
    fprintf(out, "Each step       %s out and %s in", off_size(sums[ALL].bytes[OFF_OUT]).text,
            off_size(sums[ALL].bytes[OFF_IN]).text);
    if (plan->tier_bytes[OFF_TIER_HOST])
        fprintf(out, "; %s of pinned host memory", off_size(plan->tier_bytes[OFF_TIER_HOST]).text);
    if (plan->tier_bytes[OFF_TIER_DISK])
        fprintf(out, "; %s of disk", off_size(plan->tier_bytes[OFF_TIER_DISK]).text);
    if (file_bytes)
        fprintf(out, "; %s read from the weights' own files", off_size(file_bytes).text);
    fputc('\n', out);
}

/* Ends a line with text from the file, cut between two characters and unable to steer the terminal. */
static void end_line(const char *text, size_t most_bytes, FILE *out) {
    size_t length = strnlen(text, most_bytes);
    while (length > 0 && (text[length] & 0xC0) == 0x80)
        length--;
    for (size_t i = 0; i < length; i++)
        fputc(iscntrl((unsigned char)text[i]) ? ' ' : text[i], out);
    fputc('\n', out);
}

static void print_kind(const off_plan *plan, int kind, const traffic *sum, FILE *out) {
    int32_t count = 0, moved = 0;
    int64_t bytes = 0, moved_bytes = 0;
    const off_buffer *largest = NULL;
    for (int32_t b = 0; b < plan->step.buffer_count; b++) {
        const off_buffer *buffer = &plan->step.buffers[b];
        if ((int)buffer->kind != kind)
            continue;
        count++;
        bytes += buffer->size_bytes;
        if (plan->tiers[b] == OFF_NO_TIER)
            continue;
        moved++;
        moved_bytes += buffer->size_bytes;
        largest = largest && largest->size_bytes >= buffer->size_bytes ? largest : buffer;
    }
    fprintf(out, "%-10s %7d %9s %7d %9s %9s %9s  ", off_buffer_kind_names[kind], count, off_size(bytes).text, moved,
            off_size(moved_bytes).text, off_size(sum->bytes[OFF_OUT]).text, off_size(sum->bytes[OFF_IN]).text);
    end_line(largest ? largest->name : "-", 28, out);
}

/* Each release, drop, fetch and recompute counts until its buffer dies or the step ends. */
static void subtract_absences(const off_plan *plan, bool *away, int64_t *steps) {
    const off_step *step = &plan->step;
    int32_t ticks = step->tick_count;
    for (int32_t b = 0; b < step->buffer_count; b++)
        away[b] = plan->tiers[b] != OFF_NO_TIER;
    for (int32_t t = 0; t < ticks; t++)
        for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++) {
            off_action action = plan->actions[a];
            const off_buffer *buffer = &step->buffers[action.buffer];
            int32_t left = buffer->born < 0 ? ticks - t : buffer->span - off_wrap(t - buffer->born, ticks);
            away[action.buffer] = action.kind == OFF_RELEASE || action.kind == OFF_DROP;
            if (action.kind != OFF_STORE && action.kind != OFF_WAIT)
                off_steps_add(steps, ticks, t, left, away[action.buffer] ? -buffer->size_bytes : buffer->size_bytes);
        }
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (away[b] && step->buffers[b].born < 0) /* Away at the end of the step, and so at its start. */
            off_steps_add(steps, ticks, 0, ticks, -step->buffers[b].size_bytes);
}

/* An operation can occur in any phase, so it goes with the tick before it. */
static char phase_letter(const off_step *step, int32_t tick) {
    while (tick > 0 && step->ticks[tick].kind == OFFRT_TICK_OPERATION)
        tick--;
    offrt_tick_kind kind = step->ticks[tick].kind == OFFRT_TICK_OPERATION ? OFFRT_TICK_FORWARD : step->ticks[tick].kind;
    return "fbu"[(kind > OFFRT_TICK_SAVE) + (kind > OFFRT_TICK_GRADIENT)];
}

static void print_chart(const off_plan *plan, const int64_t *plain_bytes, const int64_t *away_bytes, FILE *out) {
    const off_step *step = &plan->step;
    int64_t plain[CHART_COLUMNS] = {0}, planned[CHART_COLUMNS] = {0}, top_bytes = 1;
    char phases[CHART_COLUMNS + 1] = {0};
    for (int column = 0; column < CHART_COLUMNS; column++) {
        int32_t first = step->tick_count * column / CHART_COLUMNS;
        for (int32_t t = first; t == first || t < step->tick_count * (column + 1) / CHART_COLUMNS; t++) {
            int64_t bytes = step->base_bytes + step->slack_bytes + step->ticks[t].unmanaged_bytes + plain_bytes[t];
            plain[column] = off_max(plain[column], bytes);
            planned[column] = off_max(planned[column], bytes + away_bytes[t]);
            top_bytes = off_max(top_bytes, off_max(bytes, planned[column]));
        }
        phases[column] = phase_letter(step, first);
    }
    fputs("\nMemory by tick: # under the plan, . without it\n", out);
    for (int row = CHART_ROWS; row > 0; row--) {
        int64_t row_bytes = top_bytes / CHART_ROWS, level_bytes = row_bytes * row - row_bytes / 2;
        fprintf(out, "%10s |", off_size(row_bytes * row).text);
        for (int column = 0; column < CHART_COLUMNS; column++)
            fputc(planned[column] >= level_bytes ? '#' : plain[column] >= level_bytes ? '.' : ' ', out);
        fputs("|\n", out);
    }
    fprintf(out, "%10s  %s\n%10s  (forward, backward, update)\n", "", phases, "");
}

static offrt_status print_memory(const off_plan *plan, FILE *out, offrt_error *err) {
    const off_step *step = &plan->step;
    off_pool pool = {0};
    int64_t *plain_bytes, *away_bytes;
    bool *away;
    OFF_TAKE(&pool, plain_bytes, step->tick_count);
    OFF_TAKE(&pool, away_bytes, step->tick_count);
    OFF_TAKE(&pool, away, step->buffer_count);
    offrt_status status = pool.failed ? off_no_memory(err) : OFFRT_OK;
    if (!status) {
        for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
            off_steps_add(plain_bytes, step->tick_count, buffer->born, buffer->span, buffer->size_bytes);
            off_steps_add(plain_bytes, step->tick_count, buffer->born + 1, off_plain_absence(buffer),
                          -buffer->size_bytes);
            off_steps_add(away_bytes, step->tick_count, buffer->born + 1, off_plain_absence(buffer),
                          buffer->size_bytes);
        }
        subtract_absences(plan, away, away_bytes);
        off_steps_sum(plain_bytes, step->tick_count);
        off_steps_sum(away_bytes, step->tick_count);
        print_chart(plan, plain_bytes, away_bytes, out);
    }
    off_pool_free(&pool);
    return status;
}

offrt_status off_planner_show(const off_plan *plan, FILE *out, offrt_error *err) {
    traffic sums[ALL + 1];
    sum_traffic(plan, sums);
    fputs("Policy          ", out);
    end_line(plan->policy, 80, out);
    fprintf(out, "Step            %d ticks and %lld copies on %s", plan->step.tick_count, (long long)sums[ALL].copies,
            off_device_names[plan->step.device]);
    off_repeats repeats = off_plan_repeats(plan);
    for (const off_repeat *repeat = repeats.items; repeat < repeats.items + repeats.count; repeat++)
        fprintf(out, "; ticks %d to %d run %d times", repeat->first, repeat->end - 1, repeat->count);
    fputc('\n', out);
    off_planner_print_brief(plan, out);
    fprintf(out, "\n%-10s %7s %9s %7s %9s %9s %9s  %s\n", "Kind", "Buffers", "Size", "Moved", "Size", "Out", "In",
            "Largest moved");
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        print_kind(plan, kind, &sums[kind], out);
    OFF_TRY(off_plan_check(plan, err));
    return print_memory(plan, out, err);
}
