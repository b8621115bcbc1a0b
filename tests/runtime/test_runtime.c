/* Records the trainer, plans it and runs the plan. Every case runs on the CPU device and on the test driver. */
#include "tests/testing.h"

#include "tests/runtime/pair.h"

#include "base/numbers.h"
#include "runtime/core/inference.h"
#include "runtime/core/ranks.h"
#include "tests/drygpu/control.h"

#include <stdlib.h>

#define STEPS 4

static void a_planned_run_is_exact_and_peaks_as_predicted(void **state) {
    static const char *const limits[] = {"min", "40%", "70%"};
    run *r = *state;
    for (size_t i = 0; i < OFF_COUNT(limits); i++) {
        off_plan_free(&r->plan);
        trainer_init(&r->planned, r->planned.cuda);
        start(r, limits[i], NULL, true);
        both(r, trainer_step, 2);
        int64_t syncs = off_test_cuda_count("host_syncs");
        assert_follows_plan(r, STEPS);
        assert_int_equal(off_test_cuda_count("host_syncs"), syncs);
        assert_int_equal(r->planned.peak_bytes, r->plan.predicted_peak_bytes);
        assert_int_equal(r->planned.warning_count, 0);
        assert_within_limit(r);
        assert_same_results(r);
    }
}

static void the_tiers_are_the_size_that_the_plan_says(void **state) {
    run *r = *state;
    start(r, "50%", NULL, true);
    both(r, trainer_step, STEPS);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        assert_int_equal(r->planned.rt->homes[tier].size_bytes, r->plan.tier_bytes[tier]);
    assert_int_equal(off_test_cuda_count("pinned_bytes"), r->plan.tier_bytes[OFF_TIER_HOST]);
    assert_same_results(r);
}

static void an_empty_plan_moves_nothing(void **state) {
    run *r = *state;
    start(r, "1G", NULL, true);
    both(r, trainer_step, STEPS);
    both(r, trainer_evaluate, 1);
    assert_int_equal(r->planned.rt->homes[OFF_TIER_HOST].size_bytes + r->planned.rt->homes[OFF_TIER_DISK].size_bytes,
                     0);
    assert_same_results(r);
}

static void a_small_host_limit_sends_the_rest_to_disk(void **state) {
    run *r = *state;
    start(r, "75%", "128K", true);
    both(r, trainer_step, STEPS);
    assert_true(r->plan.tier_bytes[OFF_TIER_DISK] > 0);
    assert_in_range(r->planned.rt->homes[OFF_TIER_HOST].size_bytes, 0, 128 << 10);
    assert_within_limit(r);
    assert_same_results(r);
}

/* These writes race with copies on purpose: the runtime must notice, and throw those copies away. So neither
 * ThreadSanitizer nor the test driver has a say on them. */
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void) {
    return "race:trainer_poke\n";
}

static offrt_status poke_everything(trainer *t) {
    for (int kind = OFFRT_PARAMETER; kind < OFF_BUFFER_KINDS; kind++)
        for (int i = 0; i < LAYERS; i++)
            if (t->tensors[kind][i].data)
                trainer_poke(t, &t->tensors[kind][i]);
    return OFFRT_OK;
}

static void no_write_is_lost_wherever_the_buffer_is(void **state) {
    run *r = *state;
    start(r, "40%", NULL, true);
    unsigned seen = 0;
    for (int phase = 0; phase < 2 * STEPS; phase++) {
        both(r, phase % 2 ? trainer_update : trainer_pass, 1);
        for (int kind = OFFRT_PARAMETER; kind < OFF_BUFFER_KINDS; kind++)
            for (int i = 0; i < LAYERS; i++)
                if (r->planned.tensors[kind][i].buffer)
                    seen |= 1U << r->planned.tensors[kind][i].buffer->residency;
        both(r, poke_everything, 1);
    }
    assert_int_equal(seen, 1 << OFF_RESIDENT | 1 << OFF_STORING | 1 << OFF_AWAY | 1 << OFF_FETCHING);
    assert_within_limit(r);
    assert_int_equal(trainer_finish(&r->planned), trainer_finish(&r->plain));
}

static void a_departure_is_reported_once_and_the_plan_resumes(void **state) {
    run *r = *state;
    start(r, "40%", NULL, true);
    for (int i = 0; i < 2; i++) {
        both(r, trainer_step, 2);
        both(r, trainer_evaluate, 1);
    }
    both(r, trainer_step, 2);
    assert_follows_plan(r, 2);
    assert_int_equal(r->planned.rt->stats.steps_left, 2);
    assert_int_equal(r->planned.warning_count, 1);
    assert_contains(r->planned.warning, "step 3 departs from the recording at a: it calls a model without gradients");
    assert_within_limit(r);
    assert_same_results(r);
}

static void repeated_passes_loop_and_may_change_in_number(void **state) {
    static const int passes[] = {2, 9, 1, 6, 6};
    run *r = *state;
    r->planned.passes = 6;
    start(r, "40%", NULL, true);
    assert_int_equal(r->plan.repeat_count, 4);
    both(r, trainer_step, 2);
    assert_follows_plan(r, 2);
    for (size_t i = 0; i < OFF_COUNT(passes); i++) {
        r->planned.passes = r->plain.passes = passes[i];
        both(r, trainer_step, 1);
    }
    assert_int_equal(r->planned.rt->stats.steps_left, 3);
    assert_follows_plan(r, 1);
    assert_within_limit(r);
    assert_same_results(r);
}

static void smaller_inputs_stay_on_the_plan_and_larger_ones_shed_first(void **state) {
    run *r = *state;
    start(r, "60%", NULL, true);
    both(r, trainer_step, 2);
    r->planned.activation_bytes = r->plain.activation_bytes = TENSOR_BYTES / 2 + 100;
    assert_follows_plan(r, 1);
    r->planned.activation_bytes = r->plain.activation_bytes = 2 * TENSOR_BYTES;
    both(r, trainer_step, 2);
    assert_contains(r->planned.warning, "its inputs are larger");
    assert_within_limit(r);
    assert_same_results(r);
}

static void going_over_the_limit_warns_or_if_strict_fails(void **state) {
    run *r = *state;
    for (int strict = 0; strict < 2; strict++) {
        off_plan_free(&r->plan);
        trainer_init(&r->planned, r->planned.cuda);
        start(r, "min", NULL, strict);
        both(r, trainer_step, 1);
        r->planned.activation_bytes = 8 * TENSOR_BYTES;
        assert_int_equal(trainer_step(&r->planned), strict ? OFFRT_OVER_LIMIT : OFFRT_OK);
        assert_contains(strict ? r->planned.err.message : r->planned.warning, "over the limit");
        trainer_finish(&r->planned);
        trainer_finish(&r->plain);
    }
}

static void a_pinned_buffer_stays_and_others_make_room(void **state) {
    run *r = *state;
    start(r, "40%", NULL, true);
    both(r, trainer_step, 2);
    for (int i = 0; i < LAYERS; i += LAYERS - 1)
        r->planned.tensors[OFFRT_PARAMETER][i].pinned = true; /* `move` asserts that these never move. */
    both(r, trainer_step, STEPS);
    assert_within_limit(r);
    assert_same_results(r);
}

static void a_failed_allocation_loses_nothing(void **state) {
    run *r = *state;
    start(r, "min", NULL, false);
    both(r, trainer_step, 2);
    r->planned.refuses_memory = true;
    assert_int_equal(trainer_evaluate(&r->planned), OFFRT_NO_MEMORY);
    assert_contains(r->planned.err.message, "lower limit");
    r->planned.refuses_memory = false;
    both(r, trainer_step, 2);
    assert_same_results(r);
}

static void refused_pinning_keeps_weights_on_the_gpu(void **state) {
    run *r = *state;
    trainer_plan(&r->planned, "40%", NULL, r->path, &r->plan);
    off_test_cuda_fail("cuMemHostRegister", 0, -1, 2);
    r->plain = r->planned;
    r->plain.cuda = false;
    offrt_options options = trainer_options(&r->planned, r->path);
    assert_ok(offrt_open(&options, &r->planned.rt, &r->planned.err), r->planned.err);
    trainer_build(&r->planned);
    trainer_build(&r->plain);
    both(r, trainer_step, STEPS); /* `mix` asserts that no kernel is given memory that it cannot reach. */
    assert_true(r->planned.rt->stats.warned & OFF_WARN_PAGEABLE);
    assert_true(r->planned.peak_bytes < r->plain.peak_bytes);
    assert_same_results(r);
}

static void a_client_that_catches_no_access_is_refused_weights_on_the_disk(void **state) {
    run *r = *state;
    trainer_plan(&r->planned, "min", "0", r->path, &r->plan);
    offrt_options options = trainer_options(&r->planned, r->path);
    offrt *rt;
    assert_int_equal(offrt_open(&options, &rt, &r->planned.err), OFFRT_MISMATCH);
    assert_contains(r->planned.err.message, "higher --host-limit");
}

static void restoring_brings_everything_back(void **state) {
    run *r = *state;
    start(r, "min", NULL, false);
    both(r, trainer_step, 2);
    assert_ok(offrt_restore(r->planned.rt, &r->planned.err), r->planned.err);
    assert_int_equal(r->planned.allocated_bytes, r->plain.allocated_bytes);
    char *stats = offrt_stats(r->planned.rt);
    assert_contains(stats, "\"steps\": 2,");
    free(stats);
    assert_same_results(r);
}

static void chains_of_recipes_are_exact_and_peak_as_predicted(void **state) {
    run *r = *state;
    start_recomputing(r);
    int64_t before_bytes = r->planned.rt->stats.recomputed_bytes;
    assert_follows_plan(r, STEPS);
    assert_true(r->planned.rt->stats.recomputed_bytes - before_bytes >= STEPS * (LAYERS - 1) * TENSOR_BYTES);
    assert_int_equal(r->planned.peak_bytes, r->plan.predicted_peak_bytes);
    assert_within_limit(r);
    assert_same_results(r);
}

static void what_cannot_be_dropped_is_copied(void **state) {
    run *r = *state;
    start_recomputing(r);
    int64_t before_bytes = r->planned.rt->stats.recomputed_bytes;
    r->planned.refuses_drops = true;
    both(r, trainer_step, 2);
    assert_int_equal(r->planned.rt->stats.recomputed_bytes, before_bytes);
    assert_within_limit(r);
    assert_same_results(r);
}

static void off_the_plan_chains_are_recomputed_within_the_limit(void **state) {
    run *r = *state;
    start_recomputing(r);
    both(r, trainer_forward, 1);
    assert_true(r->planned.rt->dropped_count > 2);
    both(r, trainer_evaluate, 1);
    both(r, trainer_backward, 1);
    both(r, trainer_update, 1);
    assert_int_equal(r->planned.rt->stats.steps_left, 1);
    assert_within_limit(r);
    assert_same_results(r);
}

static void restoring_recomputes_once_there_is_memory(void **state) {
    run *r = *state;
    r->planned.recomputes = true;
    start(r, "min", NULL, false);
    both(r, trainer_forward, 1);
    r->planned.refuses_memory = true;
    assert_int_equal(offrt_restore(r->planned.rt, &r->planned.err), OFFRT_NO_MEMORY);
    r->planned.refuses_memory = false;
    assert_ok(offrt_restore(r->planned.rt, &r->planned.err), r->planned.err);
    for (int i = 0; i < LAYERS; i++)
        assert_non_null(r->planned.tensors[OFFRT_ACTIVATION][i].block);
    both(r, trainer_backward, 1);
    both(r, trainer_update, 1);
    both(r, trainer_forward, 1); /* Sources are removed before the buffers that were dropped. */
    assert_same_results(r);
}

static void idle_ticks_may_be_left_out(void **state) {
    run *r = *state;
    start(r, "100%", NULL, true);
    both(r, trainer_step, 2);
    r->planned.omits_exits = true;
    assert_follows_plan(r, 2);
    assert_same_results(r);
}

static void a_rank_carries_out_the_ticks_that_it_leaves_out(void **state) {
    run *r = *state;
    start(r, "min", NULL, true);
    both(r, trainer_step, 2);
    r->planned.omits_exits = true;
    both(r, trainer_step, 1);
    assert_int_equal(r->planned.rt->stats.steps_left, 1);
    off_follow_busiest_rank(r->planned.rt);
    both(r, trainer_step, 1);
    assert_follows_plan(r, 2);
    assert_int_equal(r->planned.rt->stats.steps_left, 1);
    assert_within_limit(r);
    assert_same_results(r);
}

static void buffers_are_brought_in_between_ticks_with_room_to_spare(void **state) {
    run *r = *state;
    start(r, "40%", NULL, true);
    both(r, trainer_step, 2);
    tensor *state_of = r->planned.tensors[OFFRT_STATE];
    offrt_buffer *wanted[] = {state_of[1].buffer, state_of[2].buffer};
    int64_t room_bytes = r->plan.limit_bytes - 4 * TENSOR_BYTES;
    assert_true(off_absent_bytes(wanted, 2) > 0);
    assert_ok(off_bring_in(r->planned.rt, wanted, 2, room_bytes, &r->planned.err), r->planned.err);
    assert_true(state_of[1].block && state_of[2].block);
    assert_in_range(r->planned.allocated_bytes, 1, 4 * TENSOR_BYTES);
    both(r, trainer_step, 2);
    assert_within_limit(r);
    assert_same_results(r);
}

static void *find_no_room(void *user, void *tag) {
    (void)user, (void)tag;
    return NULL;
}

static void *allocate_only_what_is_due(void *user, void *tag) {
    trainer *t = user;
    assert_int_equal(off_place_distance(t->rt, ((tensor *)tag)->buffer->slot), 0);
    return trainer_options(t, NULL).allocate(user, tag);
}

static void inference_fetches_ahead_only_into_free_room(void **state) {
    run *r = *state;
    r->planned.infers = true;
    start(r, "70%", NULL, true);
    both(r, trainer_step, 2);
    offrt *rt = r->planned.rt;
    rt->witness.allocate_if_room = find_no_room;
    rt->client.allocate = allocate_only_what_is_due;
    both(r, trainer_step, 2);
    assert_true(rt->stats.lack_count > 0);
    rt->witness.allocate_if_room = trainer_options(&r->planned, NULL).allocate;
    assert_takes_up_plan(r);
    assert_within_limit(r);
    assert_same_results(r);
}

static void wrong_calls_are_named(void **state) {
    run *r = *state;
    offrt_error *err = &r->planned.err;
    offrt *rt;
    offrt_options options = trainer_options(&r->planned, "/nonexistent/train.plan");
    assert_int_not_equal(offrt_open(&options, &rt, err), OFFRT_OK);
    assert_contains(err->message, "/nonexistent/train.plan");
    options.move = NULL;
    assert_int_equal(offrt_open(&options, &rt, err), OFFRT_INVALID);
    assert_contains(err->message, "callbacks");
    start(r, "50%", NULL, false);
    assert_int_equal(offrt_check_model(r->planned.rt, (const char *[]){"w float32[3]"}, 1, err), OFFRT_MISMATCH);
    assert_contains(err->message, "it has nothing where the script has w float32[3]");
    offrt_buffer *weight = r->planned.tensors[OFFRT_PARAMETER][0].buffer;
    assert_int_equal(offrt_set_recipe(r->planned.rt, weight, NULL, 0, err), OFFRT_INVALID);
    assert_contains(err->message, "the activation that was added last");
    assert_int_equal(offrt_tick(r->planned.rt, OFF_TICK_KINDS, "", NULL, 0, err), OFFRT_INVALID);
    assert_same_results(r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        EVERYWHERE(a_planned_run_is_exact_and_peaks_as_predicted),
        EVERYWHERE(the_tiers_are_the_size_that_the_plan_says),
        EVERYWHERE(an_empty_plan_moves_nothing),
        EVERYWHERE(a_small_host_limit_sends_the_rest_to_disk),
        EVERYWHERE(no_write_is_lost_wherever_the_buffer_is),
        EVERYWHERE(a_departure_is_reported_once_and_the_plan_resumes),
        EVERYWHERE(repeated_passes_loop_and_may_change_in_number),
        EVERYWHERE(smaller_inputs_stay_on_the_plan_and_larger_ones_shed_first),
        EVERYWHERE(going_over_the_limit_warns_or_if_strict_fails),
        EVERYWHERE(a_pinned_buffer_stays_and_others_make_room),
        EVERYWHERE(a_failed_allocation_loses_nothing),
        EVERYWHERE(restoring_brings_everything_back),
        EVERYWHERE(chains_of_recipes_are_exact_and_peak_as_predicted),
        EVERYWHERE(what_cannot_be_dropped_is_copied),
        EVERYWHERE(off_the_plan_chains_are_recomputed_within_the_limit),
        EVERYWHERE(restoring_recomputes_once_there_is_memory),
        ON(with_random_copies, inference_fetches_ahead_only_into_free_room),
        ON(on_cpu, idle_ticks_may_be_left_out),
        ON(on_cpu, a_rank_carries_out_the_ticks_that_it_leaves_out),
        ON(with_late_copies, buffers_are_brought_in_between_ticks_with_room_to_spare),
        ON(with_late_copies, refused_pinning_keeps_weights_on_the_gpu),
        ON(with_late_copies, a_client_that_catches_no_access_is_refused_weights_on_the_disk),
        ON(on_cpu, wrong_calls_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
