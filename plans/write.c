/* The plan file, one line for each figure, buffer and tick. */
#include "base/file.h"
#include "plans/fields.h"
#include "plans/scan.h"

#include <stdio.h>
#include <stdlib.h>

/* These three take over `value`. On failure they drop the container too and return NULL, so that calls can chain. */
static json_t *with_key(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *with_item(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *with_nonzero(json_t *object, const char *key, int64_t value) {
    return value ? with_key(object, key, json_integer(value)) : object;
}

json_t *off_plan_figures(const off_plan *plan) {
    json_t *object =
        json_pack("{ss ss}", "device", off_device_names[plan->step.device], "policy", plan->policy ? plan->policy : "");
    for (int f = 0; f < OFF_PLAN_BYTE_FIELDS; f++) {
        const off_plan_field *field = &off_plan_byte_fields[f];
        object = with_key(object, field->key, json_integer(*(const int64_t *)((const char *)plan + field->offset)));
    }
    for (int f = 0; f < OFF_PLAN_TIME_FIELDS; f++) {
        const off_plan_field *field = &off_plan_time_fields[f];
        object = with_key(object, field->key, json_real(*(const double *)((const char *)plan + field->offset)));
    }
    if (plan->compute_s > 0)
        object = with_key(object, "compute_s", json_real(plan->compute_s));
    if (plan->step.inference)
        object = with_key(object, "inference", json_true());
    if (plan->shares_homes)
        object = with_key(object, "shares_homes", json_true());
    object = with_nonzero(object, "host_state_bytes", plan->host_state_bytes);
    return plan->master ? with_key(object, "master_dtype", json_string(off_master_names[plan->master])) : object;
}

static json_t *model_line(const off_plan *plan, int32_t m) {
    return json_string(plan->step.model[m]);
}

static json_t *recipe_object(const off_recipe *recipe) {
    json_t *sources = json_array();
    for (int32_t s = 0; s < recipe->source_count; s++)
        sources = with_item(sources, json_integer(recipe->sources[s]));
    json_t *object = json_pack("{si si so sI sf sf}", "lead_ticks", recipe->lead_ticks, "due_ticks", recipe->due_ticks,
                               "sources", sources, "scratch_bytes", (json_int_t)recipe->scratch_bytes, "compute_s",
                               recipe->compute_s, "host_s", recipe->host_s);
    return recipe->by_script ? with_key(object, "by_script", json_true()) : object;
}

static json_t *buffer_line(const off_plan *plan, int32_t b) {
    const off_buffer *buffer = &plan->step.buffers[b];
    json_t *line = json_pack("{si ss ss sI}", "id", b, "kind", off_buffer_kind_names[buffer->kind], "name",
                             buffer->name, "size_bytes", (json_int_t)buffer->size_bytes);
    if (buffer->born >= 0)
        line = with_key(with_key(line, "born", json_integer(buffer->born)), "span", json_integer(buffer->span));
    json_t *uses = json_array();
    for (const off_use *use = buffer->uses; use && use < buffer->uses + buffer->use_count; use++)
        uses = with_item(uses, json_pack("[sii]", use->writes ? "write" : "read", use->first, use->last));
    line = with_key(line, "uses", uses);
    if (off_has_recipe(buffer))
        line = with_key(line, "recipe", recipe_object(&buffer->recipe));
    if (buffer->cast)
        line =
            with_key(line, "cast", json_pack("{si ss}", "of", buffer->cast_of, "dtype", off_cast_names[buffer->cast]));
    if (buffer->updated_on_host)
        line = with_key(line, "host_tick", json_integer(buffer->host_tick));
    line = with_nonzero(line, "host_early_tick", buffer->host_early_tick);
    line = with_nonzero(line, "early_tick", buffer->early_tick);
    if (buffer->in_file)
        line = with_key(line, "in_file", json_true());
    if (plan->tiers[b] != OFF_NO_TIER)
        line = with_key(line, "tier", json_string(off_tier_names[plan->tiers[b]]));
    return line;
}

static json_t *tick_line(const off_plan *plan, int32_t t) {
    const off_tick *tick = &plan->step.ticks[t];
    json_t *line = json_pack("{si ss ss}", "id", t, "kind", off_tick_kind_names[tick->kind], "label", tick->label);
    line = with_nonzero(line, "unmanaged_bytes", tick->unmanaged_bytes);
    line = with_nonzero(line, "growth_bytes", tick->growth_bytes);
    line = with_nonzero(line, "input_bytes", tick->input_bytes);
    if (plan->first_action[t] == plan->first_action[t + 1])
        return line;
    json_t *actions = json_array();
    for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++)
        actions =
            with_item(actions, json_pack("[si]", off_action_names[plan->actions[a].kind], plan->actions[a].buffer));
    return with_key(line, "actions", actions);
}

static json_t *repeat_object(off_repeat repeat) {
    return json_pack("{si si si}", "first", repeat.first, "end", repeat.end, "count", repeat.count);
}

static json_t *cycle_list(const off_repeats *cycles) {
    json_t *list = json_array();
    for (int32_t c = 0; c < cycles->count; c++)
        list = with_item(list, repeat_object(cycles->items[c]));
    return list;
}

static bool print_figures(const off_plan *plan, const char *separator, FILE *out) {
    json_t *figures = off_plan_figures(plan), *value;
    if (plan->repeat_count)
        figures = with_key(figures, "repeat", repeat_object(off_plan_repeats(plan).items[0]));
    if (plan->step.cycles.count)
        figures = with_key(figures, "cycles", cycle_list(&plan->step.cycles));
    bool printed = figures != NULL;
    const char *key;
    json_object_foreach(figures, key, value) {
        fprintf(out, "%s\n  \"%s\": ", separator, key);
        separator = ",";
        printed = printed && json_dumpf(value, out, OFF_PLAN_JSON_FLAGS) == 0;
    }
    json_decref(figures);
    return printed;
}

static bool print_list(const off_plan *plan, const char *key, int32_t count,
                       json_t *(*make_line)(const off_plan *, int32_t), FILE *out) {
    bool printed = true;
    fprintf(out, ",\n  \"%s\": [", key);
    for (int32_t i = 0; printed && i < count; i++) {
        json_t *line = make_line(plan, i);
        fputs(i ? ",\n    " : "\n    ", out);
        printed = line && json_dumpf(line, out, OFF_PLAN_JSON_FLAGS) == 0;
        json_decref(line);
    }
    fputs(count ? "\n  ]" : "]", out);
    return printed;
}

static bool print_plan(const off_plan *plan, const char *opening, FILE *out) {
    return print_figures(plan, opening, out) && print_list(plan, "model", plan->step.model_count, model_line, out) &&
           print_list(plan, "buffers", plan->step.buffer_count, buffer_line, out) &&
           print_list(plan, "ticks", plan->step.tick_count, tick_line, out);
}

offrt_status off_plan_write(const off_plan *plan, const char *path, offrt_error *err) {
    char *text = NULL;
    size_t size_bytes = 0;
    FILE *out = open_memstream(&text, &size_bytes);
    if (!out)
        return off_no_memory(err);
    fprintf(out, "{\n  \"format\": \"%s\",\n  \"version\": %d", OFF_PLAN_FORMAT, OFF_PLAN_VERSION);
    bool encoded =
        print_plan(plan, ",", out) && (!plan->fallback || print_plan(plan->fallback, ",\n  \"fallback\": {", out));
    fputs(plan->fallback ? "\n  }\n}\n" : "\n}\n", out);
    bool complete = !ferror(out);
    offrt_status status;
    if (fclose(out) != 0 || !complete)
        status = off_no_memory(err);
    else if (!encoded)
        status = off_fail(err, OFFRT_INVALID, "cannot write %s: a name in the plan is not UTF-8; rename it", path);
    else if (size_bytes > OFF_MAX_PLAN_BYTES)
        status = off_fail(err, OFFRT_INVALID,
                          "cannot write %s: the step is too large for a plan; record fewer passes in a step", path);
    else
        status = off_write_file(path, text, size_bytes, err);
    free(text);
    return status;
}
