/* Reading a file takes no memory in proportion to its size, beyond the plan that it holds. */
#include "base/array.h"
#include "report/measured.h"
#include "tests/planner/files.h"
#include "tests/testing.h"

#include <jansson.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#define FILLING_BYTES (2 << 20)

static size_t held_bytes, most_held_bytes;

static void *counting_malloc(size_t size_bytes) {
    void *block = malloc(size_bytes);
    held_bytes += malloc_usable_size(block);
    most_held_bytes = held_bytes > most_held_bytes ? held_bytes : most_held_bytes;
    return block;
}

static void counting_free(void *block) {
    held_bytes -= malloc_usable_size(block);
    free(block);
}

/* Writes the example as "large.plan", with `before`, megabytes of `unit` and `after` in place of `old`. */
static void write_filled(const char *old, const char *before, const char *unit, const char *after) {
    char *text = read_text(EXAMPLE_PLAN);
    const char *at = strstr(text, old);
    FILE *file = fopen("large.plan", "w");
    assert_true(at && file);
    fprintf(file, "%.*s%s", (int)(at - text), text, before);
    for (size_t i = 0; i < FILLING_BYTES / strlen(unit); i++)
        fputs(unit, file);
    fprintf(file, "%s%s", after, at + strlen(old));
    fclose(file);
    free(text);
}

static void no_value_is_decoded_whole_only_to_be_refused(void **state) {
    (void)state;
    static const char *const cases[][5] = {
        {"\"model\"", "\"data\": {\"rows\": [", "{},", "{}]}, \"model\"", "the key 'data' is unknown"},
        {"\"ticks\": [", "\"ticks\": [[", "0,", "0],", "an object with the id 0"},
        {"[\"read\", 2, 4]", "", "[],", "[]", "'uses' must be a list of 0 to 10 items"},
        {"[\"fetch\", 1]", "", "[],", "[]", "an action must be"},
        {"[\"fetch\", 1]", "[\"fetch\", [", "0,", "0]]", "'buffer' must be a whole number"},
        {"\"a#0\"", "[", "0,", "0]", "'name' must be a string"},
        {"cuda", "", "x", "", "is no known device"},
        {"\"model\"", "\"", "x", "\"", "a key is longer"},
        {"0.125", "", "1", "", "must be a number of seconds"},
        {"0.125", "", "[", "", "nested more than"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        off_plan plan;
        offrt_error err;
        write_filled(cases[i][0], cases[i][1], cases[i][2], cases[i][3]);
        most_held_bytes = 0;
        assert_int_equal(off_plan_read("large.plan", &plan, &err), OFFRT_INVALID);
        assert_contains(err.message, cases[i][4]);
        assert_in_range(most_held_bytes, 1, 4096);
    }
}

static void nor_is_one_in_a_file_that_is_taken_for_statistics(void **state) {
    (void)state;
    off_measured measured;
    offrt_error err;
    write_filled("\"model\"", "\"data\": [", "{},", "{}], \"model\"");
    most_held_bytes = 0;
    assert_int_equal(off_measured_read("large.plan", &measured, &err), OFFRT_INVALID);
    assert_contains(err.message, "'measured_peak_bytes' is missing");
    assert_in_range(most_held_bytes, 1, 65536);
}

static void long_lists_and_names_are_read_in_full(void **state) {
    (void)state;
    static const char action[] = "[\"wait\",                   2],";
    off_plan plan;
    offrt_error err;
    write_filled("[\"fetch\", 1]", "", action, "[\"fetch\", 1]");
    most_held_bytes = 0;
    assert_ok(off_plan_read("large.plan", &plan, &err), err);
    assert_in_range(most_held_bytes, 1, 4096);
    assert_int_equal(plan.actions[FILLING_BYTES / strlen(action) - 1].kind, OFF_WAIT);
    assert_int_equal(plan.actions[FILLING_BYTES / strlen(action)].kind, OFF_FETCH);
    off_plan_free(&plan);
    write_filled("a#0", "", "\\\"", "");
    assert_ok(off_plan_read("large.plan", &plan, &err), err);
    assert_int_equal(strspn(plan.step.buffers[2].name, "\""), FILLING_BYTES / 2);
    off_plan_free(&plan);
}

static long status_kib(const char *key) {
    char *status = NULL;
    size_t capacity = 0;
    FILE *file = fopen("/proc/self/status", "r");
    assert_true(file && getdelim(&status, &capacity, '\0', file) > 0);
    long kib = strtol(strstr(status, key) + strlen(key), NULL, 10);
    fclose(file);
    free(status);
    return kib;
}

/* It runs first, while the peak is still low. */
static void the_text_is_not_held(void **state) {
    (void)state;
    off_plan plan;
    offrt_error err;
    assert_ok(off_plan_read(EXAMPLE_PLAN, &plan, &err), err);
    off_plan_free(&plan);
    write_filled("\"model\"", "", "        ", "\"model\"");
    long before_kib = status_kib("VmHWM:");
    assert_ok(off_plan_read("large.plan", &plan, &err), err);
    assert_true(status_kib("VmHWM:") - before_kib < FILLING_BYTES / 1024 / 2);
    off_plan_free(&plan);
}

static void a_plan_that_is_freed_leaves_nothing_resident(void **state) {
    (void)state;
#ifdef __SANITIZE_ADDRESS__
    skip(); /* It has an allocator of its own. */
#endif
    off_plan plan;
    offrt_error err;
    char *text = read_text(EXAMPLE_PLAN);
    FILE *file = fopen("long.plan", "w");
    assert_non_null(file);
    fprintf(file, "%.*s\"buffers\": [], \"ticks\": [", (int)(strstr(text, "\"buffers\"") - text), text);
    for (int t = 0; t <= 20000; t++)
        fprintf(file, "{\"id\": %d, \"kind\": \"%s\", \"label\": \"%060d\"}%s", t, t < 20000 ? "enter" : "step", t,
                t < 20000 ? ",\n" : "]}");
    fclose(file);
    free(text);
    malloc_trim(0);
    long before_kib = status_kib("RssAnon:");
    assert_ok(off_plan_read("long.plan", &plan, &err), err);
    assert_in_range(status_kib("RssAnon:") - before_kib, 2000, 3000);
    off_plan_free(&plan);
    assert_true(status_kib("RssAnon:") - before_kib < 500);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_text_is_not_held),
        cmocka_unit_test(no_value_is_decoded_whole_only_to_be_refused),
        cmocka_unit_test(nor_is_one_in_a_file_that_is_taken_for_statistics),
        cmocka_unit_test(long_lists_and_names_are_read_in_full),
        cmocka_unit_test(a_plan_that_is_freed_leaves_nothing_resident),
    };
    json_set_alloc_funcs(counting_malloc, counting_free);
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
