#include "tests/testing.h"

#include "tests/runtime/trainer.h"

#include "base/numbers.h"
#include "planner/planner.h"
#include "tests/drygpu/control.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_RECORDED_PASSES 6

static const char *const layer_names[LAYERS] = {"a", "b", "c", "d", "e", "f"};
static const char *const weight_names[LAYERS] = {"a.w", "b.w", "c.w", "d.w", "e.w", "f.w"};

static uint32_t *take_block(trainer *t, int64_t size_bytes) {
    t->allocated_bytes += size_bytes;
    t->peak_bytes = off_max(t->peak_bytes, t->allocated_bytes);
    t->sampled_peak_bytes = off_max(t->sampled_peak_bytes, t->allocated_bytes);
    return t->cuda ? off_test_cuda_malloc(NULL, size_bytes) : malloc((size_t)size_bytes);
}

static void give_block(trainer *t, uint32_t **block, int64_t size_bytes) {
    if (!*block)
        return;
    t->allocated_bytes -= size_bytes;
    (t->cuda ? off_test_cuda_free : free)(*block);
    *block = NULL;
}

static unsigned inspect(void *user, void *tag) {
    (void)user;
    const tensor *x = tag;
    return (x->written ? OFFRT_WRITTEN : 0) | (x->pinned ? OFFRT_PINNED : 0);
}

static void hold(void *user, void *tag) {
    (void)user;
    tensor *x = tag;
    assert_false(x->held);
    x->held = true;
    x->written = false;
}

static void *allocate(void *user, void *tag) {
    tensor *x = tag;
    assert_true(x->held && !x->block && !x->aside);
    return x->aside = ((trainer *)user)->refuses_memory ? NULL : take_block(user, x->size_bytes);
}

static void move(void *user, void *tag, void *address, offrt_place place) {
    tensor *x = tag;
    assert_false(x->pinned || x->written);
    give_block(user, &x->block, x->size_bytes);
    x->data = address;
    x->host_only = place == OFFRT_HOST_ONLY;
    if (place == OFFRT_ON_DEVICE) {
        assert_ptr_equal(address, x->aside);
        x->block = x->aside;
        x->aside = NULL;
    }
}

static void drop(void *user, void *tag) {
    tensor *x = tag;
    assert_true(x->held);
    x->held = false;
    give_block(user, &x->aside, x->size_bytes);
}

static void mix(trainer *t, tensor *target, const tensor *source, bool fresh);

static bool discard(void *user, void *tag) {
    tensor *x = tag;
    assert_false(x->held);
    if (((trainer *)user)->refuses_drops)
        return false;
    give_block(user, &x->block, x->size_bytes);
    x->data = NULL;
    return true;
}

static void replay(trainer *t, tensor *x) {
    assert_non_null(x->source->block);
    uint32_t seed = t->seed;
    t->seed = x->seed;
    mix(t, x, x->source, true);
    t->seed = seed;
}

static void *recompute(void *user, void *tag) {
    tensor *x = tag;
    assert_null(x->block);
    if (((trainer *)user)->refuses_memory)
        return NULL;
    x->data = x->block = take_block(user, x->size_bytes);
    replay(user, x);
    return x->block;
}

static void memory(void *user, int64_t *used_bytes, int64_t *peak_bytes) {
    *used_bytes = ((trainer *)user)->allocated_bytes;
    *peak_bytes = ((trainer *)user)->peak_bytes;
}

static void warn(void *user, const char *message) {
    trainer *t = user;
    t->warning_count++;
    snprintf(t->warning, sizeof t->warning, "%s", message);
}

static void sample(void *user, off_memory_sample *out) {
    trainer *t = user;
    *out = (off_memory_sample){t->allocated_bytes, t->sampled_peak_bytes, 0};
    t->sampled_peak_bytes = t->allocated_bytes;
}

void trainer_init(trainer *t, bool cuda) {
    *t = (trainer){.cuda = cuda, .activation_bytes = TENSOR_BYTES, .passes = 1};
}

offrt_options trainer_options(trainer *t, const char *plan_path) {
    return (offrt_options){.struct_size = sizeof(offrt_options),
                           .plan_path = plan_path,
                           .user = t,
                           .inspect = inspect,
                           .hold = hold,
                           .allocate = allocate,
                           .move = move,
                           .drop = drop,
                           .memory = memory,
                           .warn = warn,
                           .discard = discard,
                           .recompute = recompute};
}

/* The one kernel: mixes `source`, if there is one, into `target`. */
static void mix(trainer *t, tensor *target, const tensor *source, bool fresh) {
    assert_false(target->host_only || (source && source->host_only));
    off_test_range ranges[] = {{target->data, target->size_bytes, 1},
                               {source ? source->data : NULL, source ? source->size_bytes : 0, 0}};
    if (t->cuda)
        off_test_cuda_run(NULL, ranges, source ? 2 : 1);
    size_t count = (size_t)target->size_bytes / 4, source_count = source ? (size_t)source->size_bytes / 4 : 0;
    for (size_t i = 0; i < count; i += 61)
        target->data[i] =
            (fresh ? 0 : target->data[i]) * 31 + ++t->seed + (source && i < source_count ? source->data[i] : 0);
    target->written = true;
}

static void name(trainer *t, const tensor *x, int layer) {
    if (t->recorder)
        assert_ok(off_recorder_name(t->recorder, x->buffer, weight_names[layer], &t->err), t->err);
    else
        assert_ok(offrt_name(t->rt, x->buffer, weight_names[layer], &t->err), t->err);
}

static tensor *create(trainer *t, offrt_buffer_kind kind, int layer, tensor *source) {
    tensor *x = &t->tensors[kind][layer];
    *x = (tensor){
        .size_bytes = kind == OFFRT_ACTIVATION ? t->activation_bytes : TENSOR_BYTES, .source = source, .seed = t->seed};
    x->data = x->block = take_block(t, x->size_bytes);
    mix(t, x, source, true);
    if (t->rt)
        assert_ok(offrt_add(t->rt, kind, x->block, x->size_bytes, x, &x->buffer, &t->err), t->err);
    if (t->rt && kind != OFFRT_ACTIVATION)
        name(t, x, layer);
    return x;
}

static void destroy(trainer *t, tensor *x) {
    if (x->buffer && t->recorder)
        off_recorder_forget(t->recorder, x->buffer);
    if (x->buffer)
        offrt_remove(t->rt, x->buffer);
    give_block(t, &x->block, x->size_bytes);
    *x = (tensor){0};
}

static offrt_status tick(trainer *t, offrt_tick_kind kind, const char *label, tensor *a, tensor *b, tensor *c) {
    tensor *used[] = {a, b, c};
    offrt_buffer *uses[OFF_COUNT(used)];
    size_t count = 0;
    if (kind == OFFRT_TICK_EXIT && t->omits_exits)
        return OFFRT_OK;
    for (size_t i = 0; i < OFF_COUNT(used); i++)
        if (used[i] && used[i]->buffer)
            uses[count++] = used[i]->buffer;
    if (t->recorder)
        return off_recorder_tick(t->recorder, kind, label, uses, count, &t->err);
    return t->rt ? offrt_tick(t->rt, kind, label, uses, count, &t->err) : OFFRT_OK;
}

static void offer_recipe(trainer *t, tensor *x) {
    if (!t->recorder) {
        assert_ok(offrt_set_recipe(t->rt, x->buffer, &x->source->buffer, 1, &t->err), t->err);
    } else if (off_recorder_wants(t->recorder) & OFF_WANTS_RECIPE) {
        assert_ok(off_recorder_begin_trial(t->recorder, &x->source->buffer, 1, 1, &t->err), t->err);
        tensor copy = *x;
        copy.block = NULL;
        recompute(t, &copy);
        assert_ok(off_recorder_end_trial(t->recorder, &t->err), t->err);
        give_block(t, &copy.block, copy.size_bytes);
    }
}

void trainer_build(trainer *t) {
    for (int layer = 0; layer < LAYERS; layer++) {
        tensor *weight = create(t, OFFRT_PARAMETER, layer, NULL);
        if (t->rt)
            assert_ok(offrt_make_room(t->rt, &weight->buffer, 1, &t->err), t->err);
    }
}

void trainer_name_all(trainer *t) {
    for (int kind = OFFRT_PARAMETER; kind < OFF_BUFFER_KINDS; kind++)
        for (int i = 0; i < LAYERS; i++)
            if (t->tensors[kind][i].buffer)
                name(t, &t->tensors[kind][i], i);
}

offrt_status trainer_forward(trainer *t) {
    tensor *weights = t->tensors[OFFRT_PARAMETER], *saved = t->tensors[OFFRT_ACTIVATION];
    if (t->rt)
        offrt_set_input(t->rt, t->activation_bytes);
    OFF_TRY(tick(t, OFFRT_TICK_FORWARD, "", NULL, NULL, NULL));
    for (int i = 0; i < LAYERS; i++) {
        tensor *source = t->recomputes && i % 3 ? &saved[i - 1] : &weights[i];
        OFF_TRY(tick(t, OFFRT_TICK_ENTER, layer_names[i], source, NULL, NULL));
        create(t, OFFRT_ACTIVATION, i, source);
        if (t->recomputes && t->rt)
            offer_recipe(t, &saved[i]);
        OFF_TRY(tick(t, OFFRT_TICK_SAVE, layer_names[i], &saved[i], NULL, NULL));
        OFF_TRY(tick(t, OFFRT_TICK_EXIT, layer_names[i], NULL, NULL, NULL));
    }
    return OFFRT_OK;
}

offrt_status trainer_backward(trainer *t) {
    tensor *weights = t->tensors[OFFRT_PARAMETER], *saved = t->tensors[OFFRT_ACTIVATION];
    tensor *gradients = t->tensors[OFFRT_GRADIENT];
    for (int i = LAYERS - 1; i >= 0; i--) {
        if (t->recorder)
            off_recorder_confirm_trial(t->recorder, saved[i].buffer);
        OFF_TRY(tick(t, OFFRT_TICK_UNPACK, layer_names[i], &saved[i], &weights[i], NULL));
        mix(t, &saved[i], &weights[i], false);
        OFF_TRY(tick(t, OFFRT_TICK_ACCUMULATE, weight_names[i], &saved[i], &gradients[i], NULL));
        if (gradients[i].data)
            mix(t, &gradients[i], &saved[i], false);
        else
            create(t, OFFRT_GRADIENT, i, &saved[i]);
        destroy(t, &saved[i]);
        OFF_TRY(tick(t, OFFRT_TICK_GRADIENT, weight_names[i], &gradients[i], NULL, NULL));
    }
    return OFFRT_OK;
}

offrt_status trainer_pass(trainer *t) {
    OFF_TRY(trainer_forward(t));
    return trainer_backward(t);
}

offrt_status trainer_update(trainer *t) {
    tensor *weights = t->tensors[OFFRT_PARAMETER], *gradients = t->tensors[OFFRT_GRADIENT];
    tensor *state = t->tensors[OFFRT_STATE];
    for (int i = 0; i < LAYERS; i++) {
        OFF_TRY(tick(t, OFFRT_TICK_UPDATE, weight_names[i], &weights[i], &gradients[i], &state[i]));
        if (!state[i].data)
            create(t, OFFRT_STATE, i, NULL);
        mix(t, &state[i], &gradients[i], false);
        mix(t, &weights[i], &state[i], false);
    }
    OFF_TRY(tick(t, OFFRT_TICK_STEP, "", NULL, NULL, NULL));
    for (int i = 0; i < LAYERS; i++)
        destroy(t, &gradients[i]);
    return OFFRT_OK;
}

/* What it reads goes into the seed, and so into the checksum. */
static offrt_status infer(trainer *t) {
    OFF_TRY(tick(t, OFFRT_TICK_FORWARD, "", NULL, NULL, NULL));
    for (int i = 0; i < LAYERS; i++) {
        tensor *weight = &t->tensors[OFFRT_PARAMETER][i];
        OFF_TRY(tick(t, OFFRT_TICK_ENTER, layer_names[i], weight, NULL, NULL));
        if (t->cuda)
            off_test_cuda_run(NULL, &(off_test_range){weight->data, weight->size_bytes, 0}, 1);
        t->seed += weight->data[61];
        OFF_TRY(tick(t, OFFRT_TICK_EXIT, layer_names[i], NULL, NULL, NULL));
    }
    return tick(t, OFFRT_TICK_EXIT, "", NULL, NULL, NULL);
}

offrt_status trainer_step(trainer *t) {
    if (t->infers)
        return infer(t);
    for (int pass = 0; pass < t->passes; pass++)
        OFF_TRY(trainer_pass(t));
    return trainer_update(t);
}

offrt_status trainer_evaluate(trainer *t) {
    for (int i = 0; i < LAYERS; i++) {
        tensor *weight = &t->tensors[OFFRT_PARAMETER][i];
        OFF_TRY(tick(t, OFFRT_TICK_ENTER, layer_names[i], weight, NULL, NULL));
        assert_non_null(weight->block);
        OFF_TRY(tick(t, OFFRT_TICK_EXIT, layer_names[i], NULL, NULL, NULL));
    }
    return OFFRT_OK;
}

void trainer_poke(trainer *t, tensor *target) {
    mix(t, target, NULL, false);
}

uint64_t trainer_finish(trainer *t) {
    uint64_t sum = t->seed;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        for (int i = 0; i < LAYERS; i++) {
            tensor *x = &t->tensors[kind][i];
            bool counts = x->data && (kind == OFFRT_PARAMETER || kind == OFFRT_STATE);
            if (counts && t->cuda && !x->host_only)
                off_test_cuda_run(NULL, &(off_test_range){x->data, x->size_bytes, 0}, 1);
            for (int64_t word = 0; counts && word < x->size_bytes / 4; word += 61)
                sum = sum * 1099511628211U + x->data[word];
            destroy(t, x);
        }
    off_recorder_close(t->recorder);
    offrt_close(t->rt);
    assert_int_equal(t->allocated_bytes, 0);
    return sum;
}

void trainer_start_recording(trainer *t) {
    offrt_options options = trainer_options(t, NULL);
    assert_ok(off_runtime_open_frugal(&options, t->cuda ? OFF_DEVICE_CUDA : OFF_DEVICE_CPU, &t->rt, &t->err), t->err);
    assert_ok(off_recorder_open(t->rt, sample, &t->findings, &t->recorder, &t->err), t->err);
    assert_ok(off_recorder_resume(t->recorder, false, &t->err), t->err);
}

void trainer_record(const trainer *model, off_profile *profile) {
    trainer t = *model;
    trainer_start_recording(&t);
    trainer_build(&t);
    for (int step = 0; step < 4; step++)
        assert_ok(trainer_step(&t), t.err);
    *profile = (off_profile){.command = strdup("trainer"), .framework = strdup("none")};
    assert_ok(off_recorder_finish(t.recorder, (off_profile_request){0}, profile, &t.err), t.err);
    trainer_finish(&t);
}

void trainer_plan(const trainer *model, const char *limit, const char *host_limit, const char *path, off_plan *plan) {
    static off_profile recorded[2][2][MAX_RECORDED_PASSES + 1]; /* Calibration is slow under the sanitizers. */
    assert_in_range(model->passes, 1, MAX_RECORDED_PASSES);
    off_profile *profile = &recorded[model->cuda][model->recomputes][model->infers ? 0 : model->passes];
    offrt_error err;
    if (!profile->step.ticks)
        trainer_record(model, profile);
    /* The trainer has no noise to allow for, and fixed times make the plan the same on every machine. */
    profile->step.slack_bytes = 0;
    for (int32_t t = 0; t < profile->step.tick_count; t++) {
        profile->intervals[t].compute_s = 1e-3;
        profile->intervals[t].host_s = 0;
    }
    for (int tier = model->cuda ? OFF_TIER_HOST : OFF_TIER_DISK; tier < OFF_TIERS; tier++) {
        double rate = tier == OFF_TIER_HOST ? 1e9 : 2e8;
        profile->links[tier] = (off_link){.bytes_per_s = {rate, rate}, .duplex_bytes_per_s = {rate, rate}};
    }
    for (off_buffer *b = profile->step.buffers; b < profile->step.buffers + profile->step.buffer_count; b++) {
        b->recipe.compute_s = off_has_recipe(b) ? 1e-3 : 0;
        b->recipe.host_s = 0;
    }
    off_planner_options options = {.limit = limit,
                                   .host_limit = host_limit,
                                   .policy = model->recomputes ? "recompute" : NULL,
                                   .settings = (const char *[]){"grain=all"},
                                   .setting_count = model->recomputes};
    assert_ok(off_planner_generate(profile, &options, plan, NULL, &err), err);
    assert_ok(off_plan_write(plan, path, &err), err);
}
