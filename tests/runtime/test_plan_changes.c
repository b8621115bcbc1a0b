/* The trainer takes up a plan in mid-run: another one, its first after a recording, or its own after straying. */
#include "tests/testing.h"

#include "tests/runtime/pair.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static void plan_again(run *r, const char *limit, const char *host_limit) {
    trainer model;
    trainer_init(&model, r->planned.cuda);
    model.infers = r->planned.infers;
    off_plan_free(&r->plan);
    trainer_plan(&model, limit, host_limit, r->path, &r->plan);
}

static void replace_plan(run *r, const char *limit, const char *host_limit) {
    trainer *t = &r->planned;
    plan_again(r, limit, host_limit);
    int64_t placed_bytes = t->allocated_bytes, size_bytes[OFF_TIERS];
    for (int tier = 0; tier < OFF_TIERS; tier++)
        size_bytes[tier] = off_max(t->rt->homes[tier].size_bytes, r->plan.tier_bytes[tier]);
    assert_ok(offrt_set_plan(t->rt, r->path, &t->err), t->err);
    trainer_name_all(t);
    assert_true(t->allocated_bytes <= placed_bytes);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        assert_int_equal(t->rt->homes[tier].size_bytes, size_bytes[tier]);
}

static void a_new_plan_takes_over_between_steps(void **state) {
    static const char *const limits[] = {"50%", "min", "80%", "1G", "60%"};
    run *r = *state;
    for (int infers = 0; infers < 2; infers++) {
        off_plan_free(&r->plan);
        trainer_init(&r->planned, r->planned.cuda);
        r->planned.infers = infers;
        start(r, "100%", NULL, true);
        both(r, trainer_step, 2);
        for (size_t i = 0; i < OFF_COUNT(limits); i++) {
            replace_plan(r, limits[i], NULL);
            assert_takes_up_plan(r);
        }
        assert_int_equal(off_stats_steps(r->planned.rt), 2 + 2 * OFF_COUNT(limits));
        assert_same_results(r);
    }
}

static void a_recording_goes_on_under_a_plan(void **state) {
    run *r = *state;
    trainer *t = &r->planned;
    for (int infers = 0; infers < 2; infers++) {
        trainer_init(t, t->cuda);
        trainer_init(&r->plain, false);
        t->infers = r->plain.infers = infers;
        trainer_start_recording(t);
        assert_ok(offrt_keep_timeline(t->rt, &t->err), t->err);
        trainer_build(t);
        trainer_build(&r->plain);
        both(r, trainer_step, 2);
        assert_int_equal(offrt_set_plan(t->rt, r->path, &t->err), OFFRT_INVALID);
        assert_contains(t->err.message, "close its recorder");
        off_recorder_close(t->recorder);
        t->recorder = NULL;
        replace_plan(r, "60%", NULL);
        off_homes before[OFF_TIERS] = {t->rt->homes[0], t->rt->homes[1]};
        assert_takes_up_plan(r);
        for (int tier = 0; tier < OFF_TIERS; tier++)
            assert_int_equal(t->rt->homes[tier].size_bytes, before[tier].size_bytes);
        assert_within_limit(r);
        assert_same_results(r);
    }
}

static void homes_move_to_the_tiers_of_a_new_plan(void **state) {
    static const char *const host_limits[] = {"256K", NULL};
    run *r = *state;
    start(r, "75%", "128K", true);
    both(r, trainer_step, 2);
    for (size_t i = 0; i < OFF_COUNT(host_limits); i++) {
        replace_plan(r, i ? "min" : "65%", host_limits[i]);
        assert_takes_up_plan(r);
        assert_true(i || r->planned.rt->homes[OFF_TIER_HOST].size_bytes <= 256 << 10);
        for (int layer = 0; layer < LAYERS; layer++) {
            const offrt_buffer *buffer = r->planned.tensors[OFFRT_STATE][layer].buffer;
            assert_int_equal(buffer->home.size_bytes ? (int)buffer->home.region.tier : OFF_NO_TIER,
                             r->plan.tiers[buffer->slot]);
        }
    }
    assert_same_results(r);
}

static void dropped_activations_outlive_their_plan(void **state) {
    run *r = *state;
    start_recomputing(r);
    both(r, trainer_forward, 1);
    assert_true(r->planned.rt->dropped_count > 2);
    replace_plan(r, "40%", NULL);
    both(r, trainer_backward, 1);
    both(r, trainer_update, 1);
    r->planned.recomputes = r->plain.recomputes = false; /* The new plan does not know the recipes' reads. */
    assert_takes_up_plan(r);
    assert_same_results(r);
}

static void a_weight_that_no_tick_uses_comes_back_within_a_step(void **state) {
    run *r = *state;
    trainer *t = &r->planned;
    start(r, "min", NULL, true);
    both(r, trainer_step, 2);
    plan_again(r, "1G", NULL);
    const off_step *step = &r->plan.step;
    for (off_buffer *b = step->buffers; b < step->buffers + step->buffer_count; b++)
        b->use_count = b->kind == OFFRT_PARAMETER ? 0 : b->use_count;
    assert_ok(off_plan_write(&r->plan, r->path, &t->err), t->err);
    assert_ok(offrt_set_plan(t->rt, r->path, &t->err), t->err);
    trainer_name_all(t);
    for (const off_tick *at = step->ticks; at < step->ticks + step->tick_count; at++)
        assert_ok(offrt_tick(t->rt, at->kind, at->label, NULL, 0, &t->err), t->err);
    for (int layer = 0; layer < LAYERS; layer++)
        assert_non_null(t->tensors[OFFRT_PARAMETER][layer].block);
    assert_same_results(r);
}

static void a_lower_limit_is_enforced_below_the_earlier_peak(void **state) {
    run *r = *state;
    start(r, "100%", NULL, true);
    both(r, trainer_step, 2);
    replace_plan(r, "min", NULL);
    assert_takes_up_plan(r);
    int64_t earlier_peak_bytes = r->planned.peak_bytes;
    r->planned.allocated_bytes += r->plan.limit_bytes + 1;
    assert_int_equal(trainer_step(&r->planned), OFFRT_OVER_LIMIT);
    assert_int_equal(r->planned.peak_bytes, earlier_peak_bytes);
    r->planned.allocated_bytes -= r->plan.limit_bytes + 1;
    trainer_finish(&r->planned);
    trainer_finish(&r->plain);
}

static void strays_that_only_wait_to_die_stay_away(void **state) {
    run *r = *state;
    trainer *t = &r->planned;
    start(r, "1G", NULL, false);
    both(r, trainer_step, 1);
    both(r, trainer_pass, 1);
    assert_ok(offrt_tick(t->rt, OFFRT_TICK_ENTER, "unknown", NULL, 0, &t->err), t->err);
    assert_ok(off_evict(t->rt, INT64_MAX, 0, &t->err), t->err);
    assert_ok(offrt_tick(t->rt, OFFRT_TICK_STEP, "", NULL, 0, &t->err), t->err);
    for (int layer = 0; layer < LAYERS; layer++) {
        assert_non_null(t->tensors[OFFRT_PARAMETER][layer].aside);
        assert_null(t->tensors[OFFRT_GRADIENT][layer].aside);
    }
    both(r, trainer_update, 1);
    assert_same_results(r);
}

static void a_refused_plan_leaves_the_old_one_in_force(void **state) {
    run *r = *state;
    trainer *t = &r->planned;
    start(r, "80%", NULL, true);
    both(r, trainer_step, 2);
    int64_t limit_bytes = r->plan.limit_bytes;
    assert_int_equal(offrt_set_plan(t->rt, NULL, &t->err), OFFRT_INVALID);
    assert_int_equal(truncate(r->path, 100), 0);
    assert_int_equal(offrt_set_plan(t->rt, r->path, &t->err), OFFRT_INVALID);
    assert_contains(t->err.message, r->path);

    t->cuda = true;
    plan_again(r, "min", NULL);
    t->cuda = false;
    assert_int_equal(offrt_set_plan(t->rt, r->path, &t->err), OFFRT_MISMATCH);
    assert_contains(t->err.message, "is a plan for cuda, but the run is on cpu");

    plan_again(r, "min", NULL);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){(rlim_t)t->rt->homes[OFF_TIER_DISK].size_bytes, usual.rlim_max});
    offrt_status status = offrt_set_plan(t->rt, r->path, &t->err);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, OFFRT_IO);

    assert_true(t->rt->schedule.following);
    assert_follows_plan(r, 2);
    assert_int_equal(t->rt->plan.limit_bytes, limit_bytes);
    assert_same_results(r);
}

static void the_timeline_starts_again_with_a_new_plan(void **state) {
    run *r = *state;
    start(r, "60%", NULL, true);
    assert_ok(offrt_keep_timeline(r->planned.rt, &r->planned.err), r->planned.err);
    both(r, trainer_step, 4); /* The fourth is being noted when the plan changes. */
    replace_plan(r, "min", NULL);
    char *before = offrt_stats(r->planned.rt);
    both(r, trainer_step, 3);
    char *after = offrt_stats(r->planned.rt);
    assert_contains(before, "\"timeline\":null");
    assert_contains(after, "\"timeline\":{\"step\":6,");
    free(before);
    free(after);
    assert_same_results(r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_new_plan_takes_over_between_steps),
        ON_BOTH(a_recording_goes_on_under_a_plan),
        ON_BOTH(dropped_activations_outlive_their_plan),
        ON_BOTH(the_timeline_starts_again_with_a_new_plan),
        ON(with_late_copies, homes_move_to_the_tiers_of_a_new_plan),
        ON(with_late_copies, a_lower_limit_is_enforced_below_the_earlier_peak),
        ON(with_late_copies, strays_that_only_wait_to_die_stay_away),
        ON(on_cpu, a_refused_plan_leaves_the_old_one_in_force),
        ON(with_late_copies, a_weight_that_no_tick_uses_comes_back_within_a_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
