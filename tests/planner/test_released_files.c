/* version-1/ holds real recordings of examples/train_lm.py and, with recipes, of bench/train.py, and their plans, as
 * the first release wrote them. It also has those of a small pipeline and of two ranks. version-2/ has those of a small
 * checkpointed model with every move forced on: from the CPU device, and from the mock GPU with updates on the host.
 * Every later release must read them whole, so never replace them: a new format gets a new folder. The figures here
 * were read from the files with Python's sqlite3 and json. */
#include "base/array.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#define FOLDER OFF_SOURCE_DIR "/tests/planner/version-1/"
#define SECOND OFF_SOURCE_DIR "/tests/planner/version-2/"
#define STEM FOLDER "train_lm"

static void assert_recorded_ticks(const off_step *step) {
    int64_t letters = 0, unmanaged_bytes = 0, growth_bytes = 0, input_bytes = 0;
    assert_int_equal(step->tick_count, 132);
    for (const off_tick *tick = step->ticks; tick < step->ticks + step->tick_count; tick++) {
        letters += (int64_t)strlen(tick->label);
        unmanaged_bytes += tick->unmanaged_bytes;
        growth_bytes += tick->growth_bytes;
        input_bytes += tick->input_bytes;
    }
    assert_true(letters == 1603 && unmanaged_bytes == 774701056 && growth_bytes == 58851328 && input_bytes == 8192);
}

static void assert_recorded_buffers(const off_step *step) {
    int64_t letters = 0, size_bytes = 0, born = 0, span = 0, uses = 0, first = 0, last = 0, writes = 0;
    assert_int_equal(step->buffer_count, 49);
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        letters += (int64_t)strlen(buffer->name);
        size_bytes += buffer->size_bytes;
        born += buffer->born;
        span += buffer->span;
        for (int32_t u = 0; u < buffer->use_count; u++, uses++) {
            first += buffer->uses[u].first;
            last += buffer->uses[u].last;
            writes += buffer->uses[u].writes;
        }
    }
    assert_true(letters == 949 && size_bytes == 35127296 && born == 1376 && span == 4579);
    assert_true(uses == 103 && first == 8825 && last == 8973 && writes == 62);
}

static void assert_recorded_step(const off_step *step) {
    assert_int_equal(step->device, OFF_DEVICE_CPU);
    assert_true(step->base_bytes == 723660800 && step->slack_bytes == 16977920 && step->setup_bytes == 716079104);
    assert_int_equal(step->model_count, 22);
    assert_string_equal(step->model[1], "bytes.weight float32[256,256]");
    assert_recorded_ticks(step);
    assert_recorded_buffers(step);
}

static void assert_recorded_machine(const off_profile *profile) {
    const off_link *disk = &profile->links[OFF_TIER_DISK];
    assert_string_equal(profile->command, "python train_lm.py --layers 1 --width 256 --batch 8 --length 128");
    assert_string_equal(profile->device_name, "AMD EPYC");
    assert_string_equal(profile->clock, "monotonic clock");
    assert_string_equal(profile->framework, "PyTorch 2.16.0+cu132");
    assert_true(profile->timed_steps == 3 && profile->device_free_bytes == 22493851648 &&
                profile->host_free_bytes == 21753393152 && profile->disk_free_bytes == 72748429312);
    assert_true(
        disk->bytes_per_s[OFF_OUT] == 1638771398.7978897 && disk->duplex_bytes_per_s[OFF_IN] == 643090562.8456358 &&
        disk->latency_s[OFF_OUT] == 0.0002938311569496269 && disk->compute_s_per_byte[OFF_IN] == 9.908052700668562e-11);
}

static void version_1_profile_opens_whole_and_can_be_planned(void **state) {
    (void)state;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(STEM ".db", &profile, &err), err);
    assert_recorded_step(&profile.step);
    assert_recorded_machine(&profile);
    int64_t letters = 0, parents = 0, owners = 0, tick_modules = 0, backward_ticks = 0;
    double compute_s = 0;
    for (int32_t m = 0; m < profile.module_count; m++) {
        letters += (int64_t)(strlen(profile.modules[m].name) + strlen(profile.modules[m].class_name));
        parents += profile.modules[m].parent;
    }
    for (int32_t b = 0; b < profile.step.buffer_count; b++)
        owners += profile.buffer_modules[b];
    for (int32_t t = 0; t < profile.step.tick_count; t++) {
        tick_modules += profile.intervals[t].module;
        backward_ticks += profile.intervals[t].phase == OFF_PHASE_BACKWARD;
        compute_s += profile.intervals[t].compute_s;
    }
    assert_true(profile.module_count == 14 && letters == 258 && parents == 25 && owners == 336);
    assert_true(tick_modules == 791 && backward_ticks == 58);
    assert_float_equal(compute_s, 0.345879179, 1e-7);
    off_plan plan = must_plan(&profile, (off_planner_options){.limit = "98%"});
    assert_int_equal(plan.plain_peak_bytes, 779321344);
    off_plan_free(&plan);
    off_profile_free(&profile);
}

static void version_1_plan_opens_whole_and_fits_its_profile(void **state) {
    (void)state;
    static const int64_t acted_bytes[OFF_ACTION_KINDS] = {27394048, 28704768, 26607616, 26607616};
    off_plan plan;
    off_profile profile;
    offrt_error err;
    assert_ok(off_plan_read(STEM ".plan", &plan, &err), err);
    assert_recorded_step(&plan.step);
    assert_string_equal(plan.policy, "auto");
    assert_true(plan.limit_bytes == 758218752 && plan.host_limit_bytes == 17402714520 &&
                plan.predicted_peak_bytes == 758218752 && plan.plain_peak_bytes == 779321344 &&
                plan.tier_bytes[OFF_TIER_DISK] == 27394048);
    assert_true(plan.predicted_step_s == 0.360415396 && plan.predicted_stall_s == 0.00842565568 &&
                plan.plain_step_s == 0.345879179 && plan.lower_bound_s == 0.351311703);
    for (int kind = 0; kind < OFF_ACTION_KINDS; kind++)
        assert_int_equal(bytes_acted_on(&plan, (off_action_kind)kind, ANY_KIND), acted_bytes[kind]);
    assert_ok(off_profile_read(STEM ".db", &profile, &err), err);
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    off_profile_free(&profile);
    off_plan_free(&plan);
}

static void assert_recorded_recipes(const off_step *step) {
    int64_t ids = 0, lead_ticks = 0, due_ticks = 0, scratch_bytes = 0, source_count = 0, sources = 0;
    double compute_s = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_recipe *recipe = &step->buffers[b].recipe;
        ids += off_has_recipe(&step->buffers[b]) ? b : 0;
        lead_ticks += recipe->lead_ticks;
        due_ticks += recipe->due_ticks;
        scratch_bytes += recipe->scratch_bytes;
        compute_s += recipe->compute_s;
        for (int32_t s = 0; s < recipe->source_count; s++, source_count++)
            sources += recipe->sources[s];
    }
    assert_true(ids == 340 && lead_ticks == 108 && due_ticks == 1469 && scratch_bytes == 524288);
    assert_true(source_count == 29 && sources == 435);
    assert_float_equal(compute_s, 0.047056029, 1e-7);
}

static void version_1_recipes_open_whole_and_their_plan_runs_them(void **state) {
    (void)state;
    off_plan plan;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(FOLDER "recipes.db", &profile, &err), err);
    assert_ok(off_plan_read(FOLDER "recipes.plan", &plan, &err), err);
    assert_recorded_recipes(&profile.step);
    assert_recorded_recipes(&plan.step);
    assert_int_equal(bytes_acted_on(&plan, OFF_DROP, ANY_KIND), 3840 * OFF_KIB);
    assert_int_equal(bytes_acted_on(&plan, OFF_RECOMPUTE, ANY_KIND), 3840 * OFF_KIB);
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    off_profile_free(&profile);
    off_plan_free(&plan);
}

static void version_1_inference_opens_with_its_calls_cycles_and_casts(void **state) {
    (void)state;
    static const int32_t calls[] = {0, 6, 6, 6, 6, 6, 6, 16};
    off_plan plan;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(FOLDER "pipeline.db", &profile, &err), err);
    assert_ok(off_plan_read(FOLDER "pipeline.plan", &plan, &err), err);
    assert_true(profile.step.inference && profile.step.call_count == OFF_COUNT(calls));
    assert_memory_equal(profile.step.calls, calls, sizeof calls);
    assert_true(plan.step.inference && plan.step.cycles.count == 1 && plan.step.buffer_count == 16);
    assert_memory_equal(plan.step.cycles.items, (&(off_repeat){16, 26, 4}), sizeof(off_repeat));
    for (int32_t b = 8; b < plan.step.buffer_count; b++)
        assert_true(plan.step.buffers[b].cast == OFF_CAST_BFLOAT16 && plan.step.buffers[b].cast_of == b - 8);
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    off_profile_free(&profile);
    off_plan_free(&plan);
}

static void version_1_ranks_open_whole(void **state) {
    (void)state;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(FOLDER "ranks.db", &profile, &err), err);
    assert_int_equal(profile.rank_count, 2);
    const off_rank *second = &profile.ranks[1];
    assert_true(second->rank == 1 && second->world_size == 2 && second->local_ranks == 2 && !second->departs);
    assert_true(second->tick_count == 138 && second->peak_bytes == 382607360 && second->bucket_bytes == 1090048);
    assert_true(second->kind_bytes[OFFRT_ACTIVATION] == 327680 && second->kind_bytes[OFFRT_STATE] == 2097152);
    assert_true(second->compute_s == 0.039420226999999995 && second->bytes_per_s[OFF_IN] == 1346715171.4416897);
    off_profile_free(&profile);
}

static void assert_new_moves(const off_step *step, int64_t early_ticks, int64_t host_early_ticks) {
    int64_t results = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        results += step->buffers[b].recipe.by_script;
        early_ticks -= step->buffers[b].early_tick;
        host_early_ticks -= step->buffers[b].host_early_tick;
    }
    assert_true(results == 4 && early_ticks == 0 && host_early_ticks == 0);
}

static void version_2_opens_with_its_results_and_early_updates(void **state) {
    (void)state;
    off_plan plan;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(SECOND "moves.db", &profile, &err), err);
    assert_ok(off_plan_read(SECOND "moves.plan", &plan, &err), err);
    assert_new_moves(&profile.step, 0, 0);
    assert_new_moves(&plan.step, 804, 0);
    int64_t buffers = 0, ticks = 0, clipped = 0;
    for (const off_candidate *c = profile.early_candidates; c < profile.early_candidates + profile.early_count; c++) {
        buffers += c->buffer;
        ticks += c->tick;
        clipped += c->clipped;
    }
    assert_true(buffers == 6 && ticks == 280 && clipped == 4 && profile.step.python_s == 0.00010470699999132194);
    assert_true(plan.compute_s == 0.010554615 && plan.fallback && plan.fallback->predicted_step_s == 0.0110365152);
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    off_profile_free(&profile);
    off_plan_free(&plan);
}

static void version_2_opens_with_early_updates_on_the_host(void **state) {
    (void)state;
    off_plan plan;
    off_profile profile;
    offrt_error err;
    assert_ok(off_profile_read(SECOND "host.db", &profile, &err), err);
    assert_ok(off_plan_read(SECOND "host.plan", &plan, &err), err);
    assert_new_moves(&plan.step, 0, 240);
    assert_int_equal(plan.host_state_bytes, 4 * OFF_MIB);
    assert_ok(off_planner_check(&plan, &profile, &err), err);
    off_profile_free(&profile);
    off_plan_free(&plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_1_profile_opens_whole_and_can_be_planned),
        cmocka_unit_test(version_1_plan_opens_whole_and_fits_its_profile),
        cmocka_unit_test(version_1_recipes_open_whole_and_their_plan_runs_them),
        cmocka_unit_test(version_1_inference_opens_with_its_calls_cycles_and_casts),
        cmocka_unit_test(version_1_ranks_open_whole),
        cmocka_unit_test(version_2_opens_with_its_results_and_early_updates),
        cmocka_unit_test(version_2_opens_with_early_updates_on_the_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
