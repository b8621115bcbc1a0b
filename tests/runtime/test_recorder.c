#include "tests/testing.h"

#include "tests/runtime/trainer.h"

#include "base/numbers.h"
#include "profiler/recorder/trace.h"

static const off_buffer *find(const off_step *step, offrt_buffer_kind kind, const char *name) {
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (step->buffers[b].kind == kind && strcmp(step->buffers[b].name, name) == 0)
            return &step->buffers[b];
    fail_msg("no %s '%s'", off_buffer_kind_names[kind], name);
    return step->buffers;
}

static void assert_tick(const off_step *step, int32_t t, offrt_tick_kind kind, const char *label) {
    assert_int_equal(step->ticks[t].kind, kind);
    assert_string_equal(step->ticks[t].label, label);
}

static void the_profile_has_true_lives_uses_and_writes(void **state) {
    (void)state;
    trainer model;
    off_profile profile;
    trainer_init(&model, false);
    trainer_record(&model, &profile);
    const off_step *step = &profile.step;
    assert_int_equal(step->buffer_count, OFF_BUFFER_KINDS * LAYERS);
    assert_int_equal(step->tick_count, 2 + 7 * LAYERS);
    assert_int_equal(profile.timed_steps, 2);

    const off_buffer *weight = find(step, OFFRT_PARAMETER, "b.w");
    assert_int_equal(weight->born, -1);
    assert_int_equal(weight->use_count, 3);
    assert_tick(step, weight->uses[0].first, OFFRT_TICK_ENTER, "b");
    assert_tick(step, weight->uses[1].first, OFFRT_TICK_UNPACK, "b");
    assert_tick(step, weight->uses[2].first, OFFRT_TICK_UPDATE, "b.w");
    assert_true(!weight->uses[0].writes && !weight->uses[1].writes && weight->uses[2].writes);

    const off_buffer *saved = find(step, OFFRT_ACTIVATION, "b#0"), *gradient = find(step, OFFRT_GRADIENT, "b.w");
    assert_tick(step, saved->born, OFFRT_TICK_SAVE, "b");
    assert_tick(step, saved->born + saved->span - 1, OFFRT_TICK_ACCUMULATE, "b.w");
    assert_tick(step, gradient->born, OFFRT_TICK_GRADIENT, "b.w");
    assert_tick(step, gradient->born + gradient->span - 1, OFFRT_TICK_STEP, "");

    /* A buffer is unmanaged until the tick at which it is born. State is not, though the first update creates it. */
    assert_int_equal(step->ticks[saved->born - 1].unmanaged_bytes, TENSOR_BYTES);
    assert_int_equal(step->ticks[saved->born].unmanaged_bytes, 0);
    assert_int_equal(step->ticks[weight->uses[2].first].unmanaged_bytes, 0);
    assert_int_equal(profile.intervals[weight->uses[1].first].phase, OFF_PHASE_BACKWARD);
    off_profile_free(&profile);
}

static void finish(trainer *t, int64_t input_bytes, off_profile *profile) {
    *profile = (off_profile){.command = strdup("trainer"), .framework = strdup("none")};
    off_profile_request request = {.input_bytes = input_bytes};
    assert_ok(off_recorder_finish(t->recorder, request, profile, &t->err), t->err);
}

static void start_recording(trainer *t, int passes, int64_t limit_bytes) {
    trainer_init(t, false);
    t->passes = passes;
    t->recomputes = true;
    trainer_start_recording(t);
    off_recorder_set_room(t->recorder, limit_bytes);
    trainer_build(t);
    for (int step = 0; step < 3; step++)
        assert_ok(trainer_step(t), t->err);
}

static void room_and_late_passes_change_no_use_or_recipe(void **state) {
    (void)state;
    enum { PASSES = OFF_STUDIED_PASSES + 2 };
    off_profile profiles[2];
    int64_t fetched_bytes[2];
    uint64_t sums[2];
    for (int roomy = 0; roomy < 2; roomy++) {
        trainer t;
        start_recording(&t, PASSES, roomy * OFF_GIB);
        finish(&t, 0, &profiles[roomy]);
        fetched_bytes[roomy] = t.rt->stats.moved_bytes[OFFRT_PARAMETER][OFF_IN];
        sums[roomy] = trainer_finish(&t);
    }
    assert_int_equal(sums[1], sums[0]);
    assert_in_range(fetched_bytes[1], 1, fetched_bytes[0] / 4);
    int recipes = 0;
    for (int32_t b = 0; b < profiles[0].step.buffer_count; b++) {
        const off_buffer *frugal = &profiles[0].step.buffers[b], *roomy = &profiles[1].step.buffers[b];
        assert_int_equal(roomy->use_count, frugal->use_count);
        for (const off_use *x = frugal->uses, *y = roomy->uses; x < frugal->uses + frugal->use_count; x++, y++)
            assert_true(x->first == y->first && x->last == y->last && x->writes == y->writes);
        recipes += off_has_recipe(roomy);
    }
    assert_int_equal(recipes, PASSES * LAYERS);
    off_profile_free(&profiles[0]);
    off_profile_free(&profiles[1]);
}

static void a_pass_of_another_size_gives_profiles_for_any(void **state) {
    (void)state;
    trainer t;
    start_recording(&t, 2, 0);
    off_recorder *recorder = t.recorder;
    assert_ok(off_recorder_suspend(recorder, &t.err), t.err);
    t.recorder = NULL;
    assert_ok(trainer_pass(&t), t.err);
    assert_ok(off_recorder_resume(t.recorder = recorder, false, &t.err), t.err);
    trainer_name_all(&t);
    t.activation_bytes = 4 * TENSOR_BYTES;
    assert_ok(trainer_pass(&t), t.err);
    assert_ok(trainer_update(&t), t.err);

    for (int64_t input_bytes = TENSOR_BYTES / 2; input_bytes <= 8 * TENSOR_BYTES; input_bytes *= 2) {
        off_profile profile;
        finish(&t, input_bytes, &profile);
        assert_int_equal(profile.step.buffer_count, (OFF_BUFFER_KINDS + 1) * LAYERS);
        for (const off_buffer *b = profile.step.buffers; b < profile.step.buffers + profile.step.buffer_count; b++) {
            int64_t true_bytes = b->kind == OFFRT_ACTIVATION ? input_bytes : TENSOR_BYTES;
            assert_in_range(b->size_bytes, true_bytes, true_bytes + true_bytes / 25);
            assert_int_equal(b->born < 0, b->kind == OFFRT_PARAMETER || b->kind == OFFRT_STATE);
        }
        off_profile_free(&profile);
    }
    trainer_finish(&t);
}

static void steps_align_across_extra_and_missing_ticks(void **state) {
    (void)state;
    const off_traced_tick enter = {.kind = OFFRT_TICK_ENTER}, save = {.kind = OFFRT_TICK_SAVE},
                          exit = {.kind = OFFRT_TICK_EXIT}, stranger = {.kind = OFFRT_TICK_ENTER, .label = 7};
    off_traced_tick ticks[] = {enter, save, exit, enter, save, save, exit};
    off_traced_step step = {.ticks = {ticks, OFF_COUNT(ticks), OFF_COUNT(ticks)}};
    const off_traced_tick other[] = {enter, save, save, stranger, exit, enter, save, exit};
    const int32_t expected[] = {0, 1, OFF_NO_MATCH, OFF_NO_MATCH, 2, 3, 4, 6};
    int32_t cursor = 0;
    for (size_t t = 0; t < OFF_COUNT(other); t++)
        assert_int_equal(off_trace_align(&step, &cursor, &other[t]), expected[t]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_profile_has_true_lives_uses_and_writes),
        cmocka_unit_test(room_and_late_passes_change_no_use_or_recipe),
        cmocka_unit_test(a_pass_of_another_size_gives_profiles_for_any),
        cmocka_unit_test(steps_align_across_extra_and_missing_ticks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
