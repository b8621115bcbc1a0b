/* Fills in a plan from its file, a value at a time, so that reading takes no more memory than the plan itself. */
#include "base/array.h"
#include "base/size.h"
#include "plans/fields.h"
#include "plans/take.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct reader {
    off_scanner *s;
    off_plan *plan;
    size_t action_capacity;
    off_extent model, buffers, ticks, cycles;
} reader;

typedef offrt_status read_item(reader *r, off_extent item, int32_t index, void *into);

static offrt_status read_list(reader *r, off_extent list, read_item *read_one, void *into) {
    off_extent item = {0};
    for (int32_t i = 0; i < list.count; i++) {
        OFF_TRY(off_outline_next(r->s, list, &item));
        OFF_TRY(read_one(r, item, i, into));
    }
    return OFFRT_OK;
}

static offrt_status take_bytes_if_any(reader *r, off_outline *object, const char *key, int64_t *out) {
    return off_outline_find(object, key) ? off_take_integer(r->s, object, key, 0, OFF_MAX_BYTES, out) : OFFRT_OK;
}

static offrt_status open_numbered(reader *r, off_extent item, int32_t index, off_outline *object) {
    int64_t id = -1;
    if (item.first == '{') {
        OFF_TRY(off_outline_object(r->s, item.at, object));
        OFF_TRY(off_take_integer(r->s, object, "id", 0, INT32_MAX, &id));
    }
    return id == index ? OFFRT_OK : off_scan_fail(r->s, "an object with the id %d must come next", index);
}

static offrt_status read_model_line(reader *r, off_extent item, int32_t index, void *lines) {
    return off_to_text(r->s, item, "model", (char **)lines + index);
}

static offrt_status read_use(reader *r, off_extent item, int32_t index, void *uses) {
    static const char *const accesses[] = {"read", "write"};
    off_extent parts[3];
    int access;
    int64_t first, last, end = r->plan->step.tick_count - 1;
    OFF_TRY(off_to_tuple(r->s, item, "a use must be [\"read\" or \"write\", first, last]", 3, parts));
    OFF_TRY(off_to_name(r->s, parts[0], "kind of use", accesses, 2, &access));
    OFF_TRY(off_to_integer(r->s, parts[1], "first", 0, end, &first));
    OFF_TRY(off_to_integer(r->s, parts[2], "last", first, end, &last));
    ((off_use *)uses)[index] = (off_use){(int32_t)first, (int32_t)last, access == 1};
    return OFFRT_OK;
}

static offrt_status take_uses(reader *r, off_outline *object, off_buffer *buffer) {
    off_extent uses;
    OFF_TRY(off_take_list(r->s, object, "uses", 0, r->plan->step.tick_count, &uses));
    buffer->use_count = uses.count;
    buffer->uses = calloc((size_t)uses.count + 1, sizeof *buffer->uses);
    return buffer->uses ? read_list(r, uses, read_use, buffer->uses) : off_no_memory(r->s->err);
}

static offrt_status read_source(reader *r, off_extent item, int32_t index, void *sources) {
    int64_t id;
    OFF_TRY(off_to_integer(r->s, item, "source", 0, r->plan->step.buffer_count - 1, &id));
    ((int32_t *)sources)[index] = (int32_t)id;
    return OFFRT_OK;
}

static offrt_status take_sources(reader *r, off_outline *object, off_recipe *recipe) {
    off_extent sources;
    OFF_TRY(off_take_list(r->s, object, "sources", 0, r->plan->step.buffer_count, &sources));
    recipe->source_count = sources.count;
    recipe->sources = calloc((size_t)sources.count + 1, sizeof *recipe->sources);
    return recipe->sources ? read_list(r, sources, read_source, recipe->sources) : off_no_memory(r->s->err);
}

static offrt_status take_recipe(reader *r, off_outline *parent, off_recipe *recipe) {
    off_outline object;
    OFF_TRY(off_take_object(r->s, parent, "recipe", &object));
    OFF_TRY(off_take_index(r->s, &object, "lead_ticks", 1, r->plan->step.tick_count, &recipe->lead_ticks));
    OFF_TRY(off_take_index(r->s, &object, "due_ticks", 1, r->plan->step.tick_count, &recipe->due_ticks));
    OFF_TRY(take_sources(r, &object, recipe));
    OFF_TRY(off_take_integer(r->s, &object, "scratch_bytes", 0, OFF_MAX_BYTES, &recipe->scratch_bytes));
    OFF_TRY(off_take_seconds(r->s, &object, "compute_s", &recipe->compute_s));
    OFF_TRY(off_take_seconds(r->s, &object, "host_s", &recipe->host_s));
    if (off_outline_find(&object, "by_script"))
        OFF_TRY(off_take_flag(r->s, &object, "by_script", &recipe->by_script));
    return off_no_other_keys(r->s, &object);
}

static offrt_status take_cast(reader *r, off_outline *parent, off_buffer *buffer) {
    off_outline object;
    int dtype;
    OFF_TRY(off_take_object(r->s, parent, "cast", &object));
    OFF_TRY(off_take_index(r->s, &object, "of", 0, r->plan->step.buffer_count - 1, &buffer->cast_of));
    OFF_TRY(off_take_name(r->s, &object, "dtype", off_cast_names + 1, OFF_CASTS - 1, &dtype));
    buffer->cast = (off_cast)(dtype + 1);
    return off_no_other_keys(r->s, &object);
}

static offrt_status read_buffer(reader *r, off_extent item, int32_t index, void *buffers) {
    off_buffer *buffer = (off_buffer *)buffers + index;
    off_outline object;
    int32_t tick_count = r->plan->step.tick_count;
    int kind, tier = OFF_NO_TIER;
    OFF_TRY(open_numbered(r, item, index, &object));
    OFF_TRY(off_take_name(r->s, &object, "kind", off_buffer_kind_names, OFF_BUFFER_KINDS, &kind));
    *buffer = (off_buffer){.kind = (offrt_buffer_kind)kind, .born = -1, .span = tick_count};
    OFF_TRY(off_take_text(r->s, &object, "name", &buffer->name));
    OFF_TRY(off_take_integer(r->s, &object, "size_bytes", 1, OFF_MAX_BYTES, &buffer->size_bytes));
    if (off_outline_find(&object, "born") || off_outline_find(&object, "span")) {
        OFF_TRY(off_take_index(r->s, &object, "born", 0, tick_count - 1, &buffer->born));
        OFF_TRY(off_take_index(r->s, &object, "span", 1, tick_count, &buffer->span));
    }
    OFF_TRY(take_uses(r, &object, buffer));
    if (off_outline_find(&object, "recipe"))
        OFF_TRY(take_recipe(r, &object, &buffer->recipe));
    if (off_outline_find(&object, "cast"))
        OFF_TRY(take_cast(r, &object, buffer));
    buffer->updated_on_host = off_outline_find(&object, "host_tick") != NULL;
    if (buffer->updated_on_host)
        OFF_TRY(off_take_index(r->s, &object, "host_tick", 0, tick_count - 1, &buffer->host_tick));
    if (off_outline_find(&object, "host_early_tick"))
        OFF_TRY(off_take_index(r->s, &object, "host_early_tick", 1, tick_count - 1, &buffer->host_early_tick));
    if (off_outline_find(&object, "early_tick"))
        OFF_TRY(off_take_index(r->s, &object, "early_tick", 1, tick_count - 1, &buffer->early_tick));
    if (off_outline_find(&object, "in_file"))
        OFF_TRY(off_take_flag(r->s, &object, "in_file", &buffer->in_file));
    if (off_outline_find(&object, "tier"))
        OFF_TRY(off_take_name(r->s, &object, "tier", off_tier_names, OFF_TIERS, &tier));
    r->plan->tiers[index] = (int8_t)tier;
    return off_no_other_keys(r->s, &object);
}

static offrt_status read_action(reader *r, off_extent item, int32_t index, void *first_action) {
    off_extent parts[2];
    int kind;
    int64_t buffer;
    OFF_TRY(off_to_tuple(r->s, item, "an action must be [its name, a buffer's id]", 2, parts));
    OFF_TRY(off_to_name(r->s, parts[0], "action", off_action_names, OFF_ACTION_KINDS, &kind));
    OFF_TRY(off_to_integer(r->s, parts[1], "buffer", 0, r->plan->step.buffer_count - 1, &buffer));
    size_t at = (size_t) * (int32_t *)first_action + (size_t)index;
    if (!off_array_reserve(&r->plan->actions, &r->action_capacity, at + 1, sizeof *r->plan->actions))
        return off_no_memory(r->s->err);
    r->plan->actions[at] = (off_action){(off_action_kind)kind, (int32_t)buffer};
    return OFFRT_OK;
}

static offrt_status read_tick(reader *r, off_extent item, int32_t index, void *ticks) {
    off_tick *tick = (off_tick *)ticks + index;
    int32_t *first_action = &r->plan->first_action[index];
    off_outline object;
    off_extent actions = {0};
    int kind;
    OFF_TRY(open_numbered(r, item, index, &object));
    OFF_TRY(off_take_name(r->s, &object, "kind", off_tick_kind_names, OFF_TICK_KINDS, &kind));
    tick->kind = (offrt_tick_kind)kind;
    OFF_TRY(off_take_text(r->s, &object, "label", &tick->label));
    OFF_TRY(take_bytes_if_any(r, &object, "unmanaged_bytes", &tick->unmanaged_bytes));
    OFF_TRY(take_bytes_if_any(r, &object, "growth_bytes", &tick->growth_bytes));
    OFF_TRY(take_bytes_if_any(r, &object, "input_bytes", &tick->input_bytes));
    if (off_outline_find(&object, "actions"))
        OFF_TRY(off_take_list(r->s, &object, "actions", 0, INT32_MAX - *first_action, &actions));
    OFF_TRY(read_list(r, actions, read_action, first_action));
    first_action[1] = *first_action + actions.count;
    return off_no_other_keys(r->s, &object);
}

static offrt_status foreign(off_scanner *s) {
    bool profile = true;
    for (size_t i = 0; i < strlen("SQLite"); i++)
        profile &= off_scan_byte(s, i) == "SQLite"[i];
    return off_fail(s->err, OFFRT_INVALID, "%s is %s; make a plan with `offplan generate`", s->path,
                    profile         ? "a database, perhaps a profile, and not a plan"
                    : s->size_bytes ? "not a plan, which is a JSON object with \"format\": \"" OFF_PLAN_FORMAT "\""
                                    : "empty");
}

static offrt_status open_top(off_scanner *s, off_outline *top) {
    for (size_t i = 0; s->size_bytes >= 4 && i < 4; i++)
        if (off_scan_byte(s, i) == '\0')
            return off_fail(s->err, OFFRT_INVALID,
                            "%s is binary or UTF-16; save it as UTF-8, or make a plan with `offplan generate`",
                            s->path);
    if (off_scan_peek(s) != '{')
        return foreign(s);
    OFF_TRY(off_outline_object(s, s->at, top));
    int format;
    if (off_take_name(s, top, "format", (const char *const[]){OFF_PLAN_FORMAT}, 1, &format))
        return foreign(s);
    bool ends = off_scan_peek(s) == EOF;
    s->mark = s->at;
    return ends ? OFFRT_OK : off_scan_fail(s, "text follows the end of the plan");
}

static offrt_status take_version(off_scanner *s, off_outline *top) {
    int32_t version;
    OFF_TRY(off_take_index(s, top, "version", 1, INT32_MAX, &version));
    if (version > OFF_PLAN_VERSION)
        return off_fail(s->err, OFFRT_INVALID,
                        "%s is a plan of version %d, and this offplan reads up to version %d; upgrade offplan, or %s",
                        s->path, version, OFF_PLAN_VERSION, s->remedy);
    return OFFRT_OK;
}

static offrt_status take_figures(reader *r, off_outline *top) {
    char *plan = (char *)r->plan;
    int device;
    OFF_TRY(off_take_name(r->s, top, "device", off_device_names, OFF_DEVICE_KINDS, &device));
    r->plan->step.device = (off_device_kind)device;
    OFF_TRY(off_take_text(r->s, top, "policy", &r->plan->policy));
    /* Sums of sizes, such as the plain peak, may pass the bound on one size. */
    for (const off_plan_field *f = off_plan_byte_fields; f < off_plan_byte_fields + OFF_PLAN_BYTE_FIELDS; f++)
        OFF_TRY(off_take_integer(r->s, top, f->key, 0, OFF_MAX_BYTES << 9, (int64_t *)(plan + f->offset)));
    for (const off_plan_field *f = off_plan_time_fields; f < off_plan_time_fields + OFF_PLAN_TIME_FIELDS; f++)
        OFF_TRY(off_take_seconds(r->s, top, f->key, (double *)(plan + f->offset)));
    return off_outline_find(top, "compute_s") ? off_take_seconds(r->s, top, "compute_s", &r->plan->compute_s)
                                              : OFFRT_OK;
}

static offrt_status read_repeat(reader *r, off_extent value, const char *what, off_repeat *repeat) {
    int32_t tick_count = r->plan->step.tick_count;
    off_outline object;
    OFF_TRY(off_to_object(r->s, value, what, &object));
    OFF_TRY(off_take_index(r->s, &object, "first", 0, tick_count - 2, &repeat->first));
    OFF_TRY(off_take_index(r->s, &object, "end", repeat->first + 1, tick_count - 1, &repeat->end));
    OFF_TRY(off_take_index(r->s, &object, "count", 1, OFF_MAX_TICKS, &repeat->count));
    return off_no_other_keys(r->s, &object);
}

static offrt_status read_cycle(reader *r, off_extent item, int32_t index, void *cycles) {
    return read_repeat(r, item, "cycle", (off_repeat *)cycles + index);
}

static offrt_status take_repeat(reader *r, off_outline *top) {
    off_plan *plan = r->plan;
    off_extent value;
    off_repeat repeat;
    OFF_TRY(off_take(r->s, top, "repeat", &value));
    if (plan->step.inference)
        return off_scan_fail(r->s, "a plan for inference has 'cycles' instead of 'repeat'");
    OFF_TRY(read_repeat(r, value, "repeat", &repeat));
    plan->repeat_first = repeat.first;
    plan->repeat_end = repeat.end;
    plan->repeat_count = repeat.count;
    return OFFRT_OK;
}

static offrt_status take_inference(reader *r, off_outline *top) {
    OFF_TRY(off_take_flag(r->s, top, "inference", &r->plan->step.inference));
    if (off_outline_find(top, "cycles"))
        OFF_TRY(off_take_list(r->s, top, "cycles", 0, OFF_MAX_REPEATS, &r->cycles));
    r->plan->step.cycles.count = r->cycles.count;
    return OFFRT_OK;
}

static offrt_status take_host_update(reader *r, off_outline *top) {
    int master = OFF_NO_MASTER;
    if (off_outline_find(top, "master_dtype"))
        OFF_TRY(off_take_name(r->s, top, "master_dtype", off_master_names, OFF_MASTERS, &master));
    r->plan->master = master;
    return take_bytes_if_any(r, top, "host_state_bytes", &r->plan->host_state_bytes);
}

static offrt_status read_top(reader *r, off_outline *top) {
    off_step *step = &r->plan->step;
    OFF_TRY(take_figures(r, top));
    OFF_TRY(off_take_list(r->s, top, "model", 0, OFF_MAX_BUFFERS, &r->model));
    OFF_TRY(off_take_list(r->s, top, "buffers", 0, OFF_MAX_BUFFERS, &r->buffers));
    OFF_TRY(off_take_list(r->s, top, "ticks", 1, OFF_MAX_TICKS, &r->ticks));
    step->model_count = r->model.count;
    step->buffer_count = r->buffers.count;
    step->tick_count = r->ticks.count;
    if (off_outline_find(top, "inference"))
        OFF_TRY(take_inference(r, top));
    if (off_outline_find(top, "shares_homes"))
        OFF_TRY(off_take_flag(r->s, top, "shares_homes", &r->plan->shares_homes));
    if (off_outline_find(top, "repeat"))
        OFF_TRY(take_repeat(r, top));
    OFF_TRY(take_host_update(r, top));
    return off_no_other_keys(r->s, top);
}

static offrt_status read_plan(reader *r, off_outline *top) {
    off_plan *plan = r->plan;
    off_step *step = &plan->step;
    OFF_TRY(read_top(r, top));
    step->model = calloc((size_t)step->model_count + 1, sizeof *step->model);
    step->buffers = calloc((size_t)step->buffer_count + 1, sizeof *step->buffers);
    step->ticks = calloc((size_t)step->tick_count + 1, sizeof *step->ticks);
    plan->tiers = calloc((size_t)step->buffer_count + 1, sizeof *plan->tiers);
    plan->first_action = calloc((size_t)step->tick_count + 1, sizeof *plan->first_action);
    if (!step->model || !step->buffers || !step->ticks || !plan->tiers || !plan->first_action ||
        !off_array_reserve(&plan->actions, &r->action_capacity, 1, sizeof *plan->actions))
        return off_no_memory(r->s->err);
    OFF_TRY(read_list(r, r->cycles, read_cycle, step->cycles.items));
    OFF_TRY(read_list(r, r->model, read_model_line, step->model));
    OFF_TRY(read_list(r, r->buffers, read_buffer, step->buffers));
    OFF_TRY(read_list(r, r->ticks, read_tick, step->ticks));
    offrt_error fault;
    offrt_status status = off_step_validate(step, &fault);
    return status ? off_fail(r->s->err, status, "%s: %s; %s", r->s->path, fault.message, r->s->remedy) : OFFRT_OK;
}

static offrt_status read_file(off_scanner *s, off_plan *plan) {
    off_outline top;
    off_extent fallback = {0};
    OFF_TRY(open_top(s, &top));
    OFF_TRY(take_version(s, &top));
    if (off_outline_find(&top, "fallback"))
        OFF_TRY(off_take(s, &top, "fallback", &fallback));
    OFF_TRY(read_plan(&(reader){.s = s, .plan = plan}, &top));
    if (!fallback.first)
        return OFFRT_OK;
    if (!(plan->fallback = calloc(1, sizeof *plan->fallback)))
        return off_no_memory(s->err);
    OFF_TRY(off_to_object(s, fallback, "fallback", &top));
    return read_plan(&(reader){.s = s, .plan = plan->fallback}, &top);
}

offrt_status off_plan_read(const char *path, off_plan *out, offrt_error *err) {
    *out = (off_plan){0};
    off_scanner scanner = {.path = path, .remedy = "make the plan again with `offplan generate`", .err = err};
    offrt_status status = off_scan_open(&scanner);
    if (!status)
        status = read_file(&scanner, out);
    off_scan_close(&scanner);
    if (status)
        off_plan_free(out);
    return status;
}
