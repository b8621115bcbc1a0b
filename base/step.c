#include "base/step.h"

#include "base/size.h"

#include <stdlib.h>
#include <string.h>

const char *const off_buffer_kind_names[OFF_BUFFER_KINDS] = {"activation", "parameter", "gradient", "state"};
const char *const off_tick_kind_names[OFF_TICK_KINDS] = {"forward",    "enter",    "exit",   "save", "unpack",
                                                         "accumulate", "gradient", "update", "step", "operation"};
const char *const off_device_names[OFF_DEVICE_KINDS] = {"cpu", "cuda"};
const char *const off_tier_names[OFF_TIERS] = {"host", "disk"};
const char *const off_cast_names[OFF_CASTS] = {"none", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"};

/* The sum of all buffers stays below this, so no total over a step overflows. */
#define MAX_TOTAL_BYTES ((int64_t)1 << 54)

int off_name_index(const char *const *names, int count, const char *name) {
    for (int i = 0; name && i < count; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    return -1;
}

static int32_t age(const off_step *step, const off_buffer *buffer, int32_t interval) {
    return (interval - buffer->born + step->tick_count) % step->tick_count;
}

bool off_buffer_alive(const off_step *step, const off_buffer *buffer, int32_t interval) {
    return buffer->born < 0 || age(step, buffer, interval) < buffer->span;
}

bool off_buffer_awaits_use(const off_step *step, const off_buffer *buffer, int32_t interval) {
    bool awaits = buffer->born < 0;
    for (int32_t u = 0; !awaits && u < buffer->use_count; u++)
        awaits = age(step, buffer, buffer->uses[u].last) >= age(step, buffer, interval);
    return awaits;
}

off_repeats off_step_repeats(const off_step *step, off_repeat accumulation) {
    return accumulation.count ? (off_repeats){.items = {accumulation}, .count = 1} : step->cycles;
}

int32_t off_call_end(const off_step *step, int32_t tick) {
    int32_t end = tick + 1;
    while (end < step->tick_count - 1 && step->ticks[end].kind != OFFRT_TICK_FORWARD)
        end++;
    return end;
}

static bool is_size(int64_t bytes) {
    return bytes >= 0 && bytes <= OFF_MAX_BYTES;
}

static offrt_status validate_ticks(const off_step *step, offrt_error *err) {
    if (step->tick_count < 1 || step->tick_count > OFF_MAX_TICKS)
        return off_fail(err, OFFRT_INVALID, "a step has 1 to %d ticks, not %d", OFF_MAX_TICKS, step->tick_count);
    for (int32_t t = 0; t < step->tick_count; t++) {
        const off_tick *tick = &step->ticks[t];
        if ((unsigned)tick->kind >= OFF_TICK_KINDS || !tick->label)
            return off_fail(err, OFFRT_INVALID, "tick %d lacks a kind or a label", t);
        if ((tick->kind == OFFRT_TICK_STEP) != (t == step->tick_count - 1))
            return off_fail(err, OFFRT_INVALID, "tick %d: the last tick, and no other, must be of kind 'step'", t);
        if (!is_size(tick->unmanaged_bytes) || !is_size(tick->growth_bytes) || !is_size(tick->input_bytes))
            return off_fail(err, OFFRT_INVALID, "tick %d has a negative or absurd byte count", t);
    }
    return OFFRT_OK;
}

/* What is wrong with the buffer's uses, or NULL. */
static const char *fault_in_uses(const off_step *step, const off_buffer *buffer) {
    bool written_at_birth = buffer->born < 0;
    for (int32_t u = 0; u < buffer->use_count; u++) {
        const off_use *use = &buffer->uses[u];
        if (use->first < 0 || use->first > use->last || use->last >= step->tick_count)
            return "has a use outside the step";
        if (u > 0 && use->first <= buffer->uses[u - 1].last)
            return "has uses that overlap or are out of order";
        if (buffer->born >= 0 && age(step, buffer, use->first) + use->last - use->first >= buffer->span)
            return "is used outside its life";
        written_at_birth |= use->writes && use->first == buffer->born;
    }
    return written_at_birth ? NULL : "has no write that starts at its birth";
}

const off_use *off_use_in(const off_buffer *buffer, int32_t interval) {
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->uses[u].first <= interval && interval <= buffer->uses[u].last)
            return &buffer->uses[u];
    return NULL;
}

/* False for NaN too. */
static bool is_time(double seconds) {
    return seconds >= 0 && seconds <= OFF_MAX_SECONDS;
}

static bool is_blank(const off_recipe *recipe) {
    return !recipe->lead_ticks && !recipe->due_ticks && !recipe->source_count && !recipe->scratch_bytes &&
           recipe->compute_s == 0 && recipe->host_s == 0 && !recipe->by_script;
}

static const char *fault_in_recipe(const off_step *step, const off_buffer *buffer) {
    const off_recipe *recipe = &buffer->recipe;
    if (is_blank(recipe))
        return NULL;
    if (buffer->kind != OFFRT_ACTIVATION)
        return "has a recipe, which only an activation can have";
    if (recipe->lead_ticks < 1 || recipe->lead_ticks > buffer->born)
        return "has a recipe that does not start within the step and before its birth";
    bool within = recipe->due_ticks >= 1 && recipe->due_ticks < step->tick_count - buffer->born;
    const off_use *use = within ? off_use_in(buffer, buffer->born + recipe->due_ticks) : NULL;
    if (!use || use->first != buffer->born + recipe->due_ticks)
        return "has a recipe that is not due where a later use starts";
    if (recipe->source_count < 0 || !is_size(recipe->scratch_bytes) || !is_time(recipe->compute_s) ||
        !is_time(recipe->host_s))
        return "has a recipe with a negative or absurd figure";
    if (recipe->by_script && (recipe->source_count || buffer->use_count != 2 || buffer->uses->last != buffer->born ||
                              buffer->span != recipe->due_ticks + 1 || recipe->due_ticks < 2))
        return "is computed again by the script, but has sources, or uses besides its birth and its end";
    return NULL;
}

static const char *fault_in_early_update(const off_step *step, const off_buffer *buffer) {
    if (buffer->born >= 0 || buffer->updated_on_host ||
        (buffer->kind != OFFRT_PARAMETER && buffer->kind != OFFRT_STATE))
        return "is updated early, which is only for lasting parameters and state that the device updates";
    const off_use *use = off_use_in(buffer, buffer->early_tick);
    bool fits =
        use && use->writes && use->first == buffer->early_tick && step->ticks[use->first].kind == OFFRT_TICK_GRADIENT;
    return fits ? NULL : "is updated early, but not by a write that starts at a gradient tick";
}

bool off_is_frozen(const off_buffer *buffer) {
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->uses[u].writes)
            return false;
    return buffer->kind == OFFRT_PARAMETER && !buffer->updated_on_host;
}

static const char *fault_in_update(const off_step *step, const off_buffer *buffer) {
    if (buffer->in_file && !off_is_frozen(buffer))
        return "is in a file, which is only for a parameter that the step never writes";
    if (buffer->host_early_tick &&
        !(buffer->updated_on_host && buffer->kind == OFFRT_GRADIENT && buffer->host_early_tick < buffer->host_tick &&
          step->ticks[buffer->host_early_tick].kind == OFFRT_TICK_GRADIENT))
        return "is read early by the host, which is only for a gradient of its own, from a gradient tick before its "
               "update";
    if (buffer->early_tick)
        return fault_in_early_update(step, buffer);
    if (!buffer->updated_on_host)
        return NULL;
    if (step->device != OFF_DEVICE_CUDA || (buffer->kind != OFFRT_PARAMETER && buffer->kind != OFFRT_GRADIENT))
        return "is updated on the host, which is only for parameters and gradients under CUDA";
    if (buffer->host_tick < 0 || buffer->host_tick >= step->tick_count ||
        !off_buffer_alive(step, buffer, buffer->host_tick))
        return "is updated on the host outside its life";
    return off_use_in(buffer, buffer->host_tick) ? "is updated on the host while the device uses it" : NULL;
}

static const char *fault_for_inference(const off_step *step, const off_buffer *buffer) {
    if (!step->inference)
        return buffer->cast ? "is cast, which is only for inference" : NULL;
    bool written = buffer->born >= 0 || buffer->updated_on_host;
    for (int32_t u = 0; u < buffer->use_count; u++)
        written |= buffer->uses[u].writes;
    if (buffer->kind != OFFRT_PARAMETER || written)
        return "is not a parameter that is only read, as all buffers of inference are";
    if (!buffer->cast)
        return NULL;
    if ((unsigned)buffer->cast >= OFF_CASTS || buffer->cast_of < 0 || buffer->cast_of >= buffer - step->buffers)
        return "is not the cast of an earlier buffer to a known dtype";
    const off_buffer *original = &step->buffers[buffer->cast_of];
    return original->use_count || original->cast ? "is the cast of a buffer that is used, or is a cast itself" : NULL;
}

static const char *fault_in_buffer(const off_step *step, const off_buffer *buffer) {
    if (buffer->size_bytes < 1 || !is_size(buffer->size_bytes))
        return "has an impossible size";
    if (buffer->born < -1 || buffer->born >= step->tick_count || buffer->span < 1 || buffer->span > step->tick_count ||
        (buffer->born < 0 && buffer->span != step->tick_count))
        return "has a life that does not fit the step";
    if (buffer->kind == OFFRT_ACTIVATION && (buffer->born < 0 || step->ticks[buffer->born].kind != OFFRT_TICK_SAVE))
        return "is not born at a save tick";
    const char *fault = fault_in_uses(step, buffer);
    fault = fault ? fault : fault_in_recipe(step, buffer);
    fault = fault ? fault : fault_for_inference(step, buffer);
    return fault ? fault : fault_in_update(step, buffer);
}

static offrt_status bad_buffer(const off_step *step, const off_buffer *buffer, const char *fault, offrt_error *err) {
    return off_fail(err, OFFRT_INVALID, "buffer %d (%s '%s') %s", (int)(buffer - step->buffers),
                    off_buffer_kind_names[buffer->kind], buffer->name, fault);
}

/* `readers` holds, for each buffer, the last one whose recipe was seen to read it. */
static const char *fault_in_source(const off_step *step, const off_buffer *buffer, int32_t id,
                                   const off_buffer **readers) {
    if (id < 0 || id >= step->buffer_count)
        return "has a source that is not listed";
    const off_buffer *source = &step->buffers[id];
    if (readers[id] == buffer)
        return "has the same source twice";
    readers[id] = buffer;
    if (source->kind != OFFRT_PARAMETER && (source->kind != OFFRT_ACTIVATION || source->born >= buffer->born))
        return "has a source that is neither a parameter nor an earlier activation";
    if (source->recipe.by_script)
        return "has a source that the script computes again";
    if (source->born >= 0 && age(step, source, buffer->born) + buffer->recipe.due_ticks >= source->span)
        return "has a source that does not live until its recipe is due";
    return NULL;
}

static offrt_status validate_sources(const off_step *step, offrt_error *err) {
    const off_buffer **readers = calloc((size_t)step->buffer_count + 1, sizeof *readers);
    offrt_status status = readers ? OFFRT_OK : off_no_memory(err);
    for (int32_t b = 0; readers && !status && b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        for (int32_t s = 0; !status && s < buffer->recipe.source_count; s++) {
            const char *fault = fault_in_source(step, buffer, buffer->recipe.sources[s], readers);
            if (fault)
                status = bad_buffer(step, buffer, fault, err);
        }
    }
    free(readers);
    return status;
}

static int by_name(const void *left, const void *right) {
    const off_buffer *a = *(const off_buffer *const *)left, *b = *(const off_buffer *const *)right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->name, b->name);
}

/* A parameter and its gradient have one name, and go to the host together. `sorted` is in the order of by_name. */
static offrt_status validate_host_pairs(const off_step *step, const off_buffer *const *sorted, offrt_error *err) {
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        if (!buffer->updated_on_host)
            continue;
        const off_buffer *key = &(off_buffer){
            .kind = buffer->kind == OFFRT_PARAMETER ? OFFRT_GRADIENT : OFFRT_PARAMETER, .name = buffer->name};
        const off_buffer *const *other = bsearch(&key, sorted, (size_t)step->buffer_count, sizeof *sorted, by_name);
        if (!other || !(*other)->updated_on_host || (*other)->host_tick != buffer->host_tick)
            return bad_buffer(step, buffer, "is updated on the host without its gradient or parameter at that tick",
                              err);
    }
    return OFFRT_OK;
}

static offrt_status validate_identities(const off_step *step, offrt_error *err) {
    const off_buffer **sorted = calloc((size_t)step->buffer_count + 1, sizeof *sorted);
    bool *births = calloc((size_t)step->tick_count, sizeof *births);
    offrt_status status = sorted && births ? OFFRT_OK : off_no_memory(err);
    for (int32_t b = 0; !status && b < step->buffer_count; b++) {
        const off_buffer *buffer = sorted[b] = &step->buffers[b];
        if (buffer->kind != OFFRT_ACTIVATION)
            continue;
        if (births[buffer->born])
            status = off_fail(err, OFFRT_INVALID, "two activations are born at tick %d", buffer->born);
        births[buffer->born] = true;
    }
    if (!status)
        qsort(sorted, (size_t)step->buffer_count, sizeof *sorted, by_name);
    for (int32_t b = 1; !status && b < step->buffer_count; b++)
        if (by_name(&sorted[b - 1], &sorted[b]) == 0)
            status = off_fail(err, OFFRT_INVALID, "%s '%s' is listed twice", off_buffer_kind_names[sorted[b]->kind],
                              sorted[b]->name);
    if (!status)
        status = validate_host_pairs(step, sorted, err);
    free(sorted);
    free(births);
    return status;
}

static bool starts_call(const off_step *step, int32_t tick) {
    return tick >= 0 && tick < step->tick_count && step->ticks[tick].kind == OFFRT_TICK_FORWARD;
}

static offrt_status validate_calls(const off_step *step, offrt_error *err) {
    if (!step->inference && (step->call_count || step->cycles.count))
        return off_fail(err, OFFRT_INVALID, "only a step of inference has calls and cycles");
    for (int32_t t = 0; step->inference && t < step->tick_count; t++) {
        offrt_tick_kind kind = step->ticks[t].kind;
        bool follows = kind == OFFRT_TICK_ENTER || kind == OFFRT_TICK_EXIT || kind == OFFRT_TICK_OPERATION ||
                       kind == OFFRT_TICK_STEP;
        if (kind != OFFRT_TICK_FORWARD && (t == 0 || !follows))
            return off_fail(err, OFFRT_INVALID, "tick %d of a step of inference cannot be of kind '%s'", t,
                            off_tick_kind_names[kind]);
    }
    if (step->call_count < 0 || step->call_count > OFF_MAX_CALLS || (unsigned)step->cycles.count > OFF_MAX_REPEATS)
        return off_fail(err, OFFRT_INVALID, "a step has at most %d calls and %d cycles", OFF_MAX_CALLS,
                        OFF_MAX_REPEATS);
    for (int32_t c = 0; c < step->call_count; c++)
        if (!starts_call(step, step->calls[c]))
            return off_fail(err, OFFRT_INVALID, "call %d does not start at a forward tick", c);
    for (int32_t c = 0; c < step->cycles.count; c++) {
        const off_repeat *cycle = &step->cycles.items[c];
        if (!starts_call(step, cycle->first) || !starts_call(step, cycle->end) || cycle->first >= cycle->end ||
            cycle->first <= (c ? cycle[-1].end : 0) || cycle->count < 1 || cycle->count > OFF_MAX_TICKS)
            return off_fail(err, OFFRT_INVALID, "cycle %d is not a run of calls with other calls on both sides", c);
    }
    return OFFRT_OK;
}

offrt_status off_step_validate(const off_step *step, offrt_error *err) {
    if ((unsigned)step->device >= OFF_DEVICE_KINDS)
        return off_fail(err, OFFRT_INVALID, "the device is unknown");
    if (!is_size(step->base_bytes) || !is_size(step->slack_bytes) || !is_size(step->setup_bytes))
        return off_fail(err, OFFRT_INVALID, "the base, slack or setup size is negative or absurd");
    OFF_TRY(validate_ticks(step, err));
    OFF_TRY(validate_calls(step, err));
    if (step->buffer_count < 0 || step->buffer_count > OFF_MAX_BUFFERS)
        return off_fail(err, OFFRT_INVALID, "a step has at most %d buffers", OFF_MAX_BUFFERS);
    int64_t total_bytes = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        if ((unsigned)buffer->kind >= OFF_BUFFER_KINDS || !buffer->name)
            return off_fail(err, OFFRT_INVALID, "buffer %d lacks a kind or a name", b);
        const char *fault = fault_in_buffer(step, buffer);
        if (!fault && (total_bytes += buffer->size_bytes) > MAX_TOTAL_BYTES)
            fault = "takes the sum of all sizes out of range";
        if (fault)
            return bad_buffer(step, buffer, fault, err);
    }
    OFF_TRY(validate_sources(step, err));
    return validate_identities(step, err);
}

void off_step_free(off_step *step) {
    for (int32_t t = 0; step->ticks && t < step->tick_count; t++)
        free(step->ticks[t].label);
    for (int32_t b = 0; step->buffers && b < step->buffer_count; b++) {
        free(step->buffers[b].name);
        free(step->buffers[b].uses);
        free(step->buffers[b].recipe.sources);
    }
    for (int32_t m = 0; step->model && m < step->model_count; m++)
        free(step->model[m]);
    free(step->ticks);
    free(step->buffers);
    free(step->model);
    free(step->calls);
    memset(step, 0, sizeof *step);
}
