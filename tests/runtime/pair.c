#include "tests/testing.h"

#include "tests/runtime/pair.h"

#include "base/numbers.h"
#include "tests/drygpu/control.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int set_up(void **state, bool cuda, off_test_schedule schedule) {
    static uint64_t seed;
    run *r = *state = calloc(1, sizeof *r);
    off_test_cuda_reset(schedule, ++seed);
    trainer_init(&r->planned, cuda);
    snprintf(r->path, sizeof r->path, "/tmp/offplan-test-%d.plan", (int)getpid());
    return 0;
}

int on_cpu(void **state) {
    return set_up(state, false, OFF_TEST_LATE);
}

int with_late_copies(void **state) {
    return set_up(state, true, OFF_TEST_LATE);
}

int with_random_copies(void **state) {
    return set_up(state, true, OFF_TEST_RANDOM);
}

int tear_down(void **state) {
    run *r = *state;
    off_plan_free(&r->plan);
    unlink(r->path);
    free(r);
    return 0;
}

void start(run *r, const char *limit, const char *host_limit, bool strict) {
    trainer_plan(&r->planned, limit, host_limit, r->path, &r->plan);
    r->plain = r->planned;
    r->plain.cuda = false;
    offrt_options options = trainer_options(&r->planned, r->path);
    options.strict = strict;
    options.catches_accesses = true; /* `mix` asserts that there is none to catch. */
    assert_ok(offrt_open(&options, &r->planned.rt, &r->planned.err), r->planned.err);
    trainer_build(&r->planned);
    trainer_build(&r->plain);
}

void both(run *r, offrt_status (*work)(trainer *), int times) {
    for (int i = 0; i < times; i++) {
        assert_ok(work(&r->planned), r->planned.err);
        assert_ok(work(&r->plain), r->plain.err);
    }
}

void assert_same_results(run *r) {
    assert_int_equal(trainer_finish(&r->planned), trainer_finish(&r->plain));
    assert_string_equal(off_test_cuda_violations(), "");
}

void assert_within_limit(const run *r) {
    assert_in_range(r->planned.peak_bytes, 1, r->plan.limit_bytes);
    assert_true(r->plain.peak_bytes > r->plan.limit_bytes);
}

void assert_follows_plan(run *r, int steps) {
    off_stats before = r->planned.rt->stats;
    both(r, trainer_step, steps);
    const off_stats *after = &r->planned.rt->stats;
    assert_int_equal(after->steps_left, before.steps_left);
    assert_int_equal(after->shed_count, before.shed_count);
    assert_int_equal(after->unplanned_fetch_count, before.unplanned_fetch_count);
    assert_int_equal(after->unplanned_store_count, before.unplanned_store_count);
}

void start_recomputing(run *r) {
    r->planned.recomputes = true;
    start(r, "min", NULL, true);
    both(r, trainer_step, 2);
}

static int64_t moved_bytes(const run *r, off_direction direction) {
    int64_t bytes = 0;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        bytes += r->planned.rt->stats.moved_bytes[kind][direction];
    return bytes;
}

void assert_takes_up_plan(run *r) {
    int64_t steps_left = r->planned.rt->stats.steps_left, earlier_peak_bytes = r->planned.peak_bytes;
    int64_t placed_bytes = r->planned.sampled_peak_bytes = r->planned.allocated_bytes;
    both(r, trainer_step, 1);
    assert_in_range(r->planned.sampled_peak_bytes, 1, off_max(placed_bytes, r->plan.limit_bytes));
    int64_t expected_bytes[OFF_DIRECTIONS] = {moved_bytes(r, OFF_OUT), moved_bytes(r, OFF_IN)};
    for (int32_t a = 0; a < r->plan.first_action[r->plan.step.tick_count]; a++) {
        off_action action = r->plan.actions[a];
        if (action.kind == OFF_STORE || action.kind == OFF_FETCH)
            expected_bytes[action.kind == OFF_STORE ? OFF_OUT : OFF_IN] += TENSOR_BYTES;
    }
    r->planned.sampled_peak_bytes = 0;
    assert_follows_plan(r, 1);
    assert_int_equal(moved_bytes(r, OFF_OUT), expected_bytes[OFF_OUT]);
    assert_int_equal(moved_bytes(r, OFF_IN), expected_bytes[OFF_IN]);
    assert_in_range(r->planned.sampled_peak_bytes, 0, r->plan.predicted_peak_bytes);
    assert_int_equal(r->planned.rt->stats.steps_left, steps_left);
    assert_true(r->planned.rt->stats.peak_bytes >= earlier_peak_bytes);
    assert_int_equal(r->planned.warning_count, 0);
}
