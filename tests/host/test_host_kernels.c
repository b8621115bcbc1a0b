#include "base/array.h"
#include "tests/host/accuracy.h"
#include "tests/testing.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* Several pieces of work, and a tail. */
#define LARGE_COUNT 300007

static const off_update_rule adam = {
    .method = OFF_ADAM, .lr = 0.01, .gradient_scale = 1, .step = 1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};

static bool threads_refused;

int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
    return threads_refused ? 1 : __real_pthread_create(thread, attributes, start, argument);
}

static void judge_each_variant(const char *(*find_fault)(off_variant)) {
    for (off_variant variant = 0; variant < OFF_VARIANTS; variant++) {
        const char *fault = off_variant_runs_here(variant) ? find_fault(variant) : NULL;
        if (fault)
            fail_msg("%s fails at %s", off_variant_names[variant], fault);
    }
}

static void variants_follow_float64(void **state) {
    (void)state;
    judge_each_variant(fault_against_float64);
}

static void variants_give_the_same_bits(void **state) {
    (void)state;
    judge_each_variant(fault_against_scalar);
}

static void variants_round_to_nearest_even(void **state) {
    (void)state;
    judge_each_variant(fault_in_rounding);
}

static void masters_keep_small_steps_and_yield_to_edits(void **state) {
    (void)state;
    enum { COUNT = 35, ONE = 0x3F80, TWO = 0x4000 };
    uint16_t weights[COUNT], gradients[COUNT];
    float masters[COUNT];
    for (int i = 0; i < COUNT; i++) {
        weights[i] = gradients[i] = ONE;
        masters[i] = 77;
    }
    off_update_rule rule = {.method = OFF_SGD, .lr = -0x1p-12, .gradient_scale = 1, .step = 1};
    off_operands operands = {COUNT, OFF_BFLOAT16, OFF_BFLOAT16, weights, gradients, masters, NULL, NULL, NULL};
    for (int step = 1; step <= 32; step++) {
        assert_int_equal(off_host_update(&rule, &operands, off_best_variant(), 1, NULL), OFFRT_OK);
        for (int i = 0; step == 30 && i < COUNT; i += 2)
            weights[i] = TWO;
    }
    for (int i = 0; i < COUNT; i++) {
        assert_int_equal(weights[i], i % 2 ? ONE + 1 : TWO);
        assert_true(masters[i] == (i % 2 ? 1 + 32 * 0x1p-12f : 2 + 2 * 0x1p-12f));
    }
}

static void idle_moments_reach_zero(void **state) {
    (void)state;
    float weight = 1, gradient = 0, first = 1.2e-38f, second = 1.176e-38f;
    off_operands operands = {1, OFF_FLOAT32, OFF_FLOAT32, &weight, &gradient, NULL, &first, &second, NULL};
    assert_int_equal(off_host_update(&adam, &operands, off_best_variant(), 1, NULL), OFFRT_OK);
    assert_true(first == 0 && second == 0 && weight == 1);
}

/* Whether three steps on this many threads move every weight exactly as they move a single one. */
static bool large_update_is_right(int thread_count) {
    float *memory = calloc(4 * LARGE_COUNT, sizeof *memory), alone[4] = {0, 1, 0, 0};
    if (!memory)
        return false;
    off_operands large = {.count = LARGE_COUNT,
                          .weights = memory,
                          .gradients = memory + LARGE_COUNT,
                          .first_moments = memory + 2 * LARGE_COUNT,
                          .second_moments = memory + 3 * LARGE_COUNT};
    off_operands small = {1, OFF_FLOAT32, OFF_FLOAT32, &alone[0], &alone[1], NULL, &alone[2], &alone[3], NULL};
    for (int i = 0; i < LARGE_COUNT; i++)
        memory[LARGE_COUNT + i] = 1;
    bool right = true;
    for (int step = 0; step < 3; step++)
        right &= !off_host_update(&adam, &large, off_best_variant(), thread_count, NULL) &&
                 !off_host_update(&adam, &small, OFF_SCALAR, 1, NULL);
    for (int i = 0; i < LARGE_COUNT; i++)
        right &= memory[i] == alone[0];
    free(memory);
    return right && alone[0] < 0;
}

static void an_update_into_spares_gives_the_same_and_leaves_its_inputs(void **state) {
    (void)state;
    enum { WEIGHTS, MASTERS, FIRST, SECOND, ARRAYS };
    static float old[ARRAYS][LARGE_COUNT], spares[ARRAYS][LARGE_COUNT], in_place[ARRAYS][LARGE_COUNT];
    static float gradients[LARGE_COUNT];
    for (int i = 0; i < LARGE_COUNT; i++)
        gradients[i] = old[MASTERS][i] = old[FIRST][i] = old[SECOND][i] = (float)(i % 97);
    memset(old[WEIGHTS], 0x3f, LARGE_COUNT * sizeof(uint16_t));
    memcpy(in_place, old, sizeof old);
#define OVER(a, before)                                                                                                \
    &(off_operands){LARGE_COUNT,  OFF_BFLOAT16, OFF_FLOAT32, (a)[WEIGHTS], gradients,                                  \
                    (a)[MASTERS], (a)[FIRST],   (a)[SECOND], before}
    assert_int_equal(off_host_update(&adam, OVER(spares, OVER(old, NULL)), off_best_variant(), 3, NULL), OFFRT_OK);
    assert_memory_equal(old, in_place, sizeof old);
    assert_int_equal(off_host_update(&adam, OVER(in_place, NULL), off_best_variant(), 1, NULL), OFFRT_OK);
#undef OVER
    assert_memory_equal(spares, in_place, sizeof old);
}

static void works_where_no_thread_can_start(void **state) {
    (void)state;
    threads_refused = true;
    bool right = large_update_is_right(4);
    threads_refused = false;
    assert_true(right);
}

static void any_number_of_threads_updates_each_value_once(void **state) {
    (void)state;
    static const int counts[] = {0, 3, 2, 1000};
    for (size_t i = 0; i < OFF_COUNT(counts); i++)
        assert_true(large_update_is_right(counts[i]));
}

static void *update_on_thread(void *right) {
    *(bool *)right = large_update_is_right(3);
    return NULL;
}

static void callers_may_overlap(void **state) {
    (void)state;
    pthread_t thread;
    bool other_right = false;
    assert_int_equal(pthread_create(&thread, NULL, update_on_thread, &other_right), 0);
    bool right = large_update_is_right(3);
    pthread_join(thread, NULL);
    assert_true(right && other_right);
}

static void works_in_a_forked_child(void **state) {
    (void)state;
    assert_true(large_update_is_right(3));
    pid_t child = fork();
    if (child == 0) {
#ifdef __SANITIZE_THREAD__ /* It ends a child of a threaded process that starts threads. */
        threads_refused = true;
#endif
        _exit(!large_update_is_right(3));
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void refuse(off_update_rule rule, off_operands operands, off_variant variant, const char *cause) {
    offrt_error err;
    assert_int_equal(off_host_update(&rule, &operands, variant, 1, &err), OFFRT_INVALID);
    assert_contains(err.message, cause);
}

static void refuses_what_it_cannot_do(void **state) {
    (void)state;
    float x[4] = {0};
    off_operands whole = {1, OFF_FLOAT32, OFF_FLOAT32, &x[0], &x[1], NULL, &x[2], &x[3], NULL}, broken = whole;
    refuse(adam, whole, off_variant_runs_here(OFF_NEON) ? OFF_AVX2 : OFF_NEON, "this processor");
    refuse((off_update_rule){.method = OFF_ADAM}, whole, OFF_SCALAR, "step count");
    broken.second_moments = NULL;
    refuse(adam, broken, OFF_SCALAR, "moments");
    broken.weight_dtype = OFF_FLOAT16;
    refuse(adam, broken, OFF_SCALAR, "masters");
    broken.gradient_dtype = OFF_DTYPES;
    refuse(adam, broken, OFF_SCALAR, "dtypes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(variants_follow_float64),
        cmocka_unit_test(variants_give_the_same_bits),
        cmocka_unit_test(variants_round_to_nearest_even),
        cmocka_unit_test(masters_keep_small_steps_and_yield_to_edits),
        cmocka_unit_test(idle_moments_reach_zero),
        cmocka_unit_test(works_where_no_thread_can_start), /* before any has */
        cmocka_unit_test(any_number_of_threads_updates_each_value_once),
        cmocka_unit_test(an_update_into_spares_gives_the_same_and_leaves_its_inputs),
        cmocka_unit_test(callers_may_overlap),
        cmocka_unit_test(works_in_a_forked_child),
        cmocka_unit_test(refuses_what_it_cannot_do),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
