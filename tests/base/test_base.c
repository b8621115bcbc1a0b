#include "tests/testing.h"

#include "base/array.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/size.h"
#include "base/step.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void sizes_are_read_as_people_write_them(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t bytes;
    } cases[] = {{"123", 123},
                 {"20GiB", 20 * OFF_GIB},
                 {"20 gb", 20000000000},
                 {"1.5G", 1536 * OFF_MIB},
                 {" 4 kib ", 4 * 1024},
                 {"512Mi", 512 * OFF_MIB},
                 {"7B", 7},
                 {".5k", 512}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        int64_t bytes = 0;
        offrt_error err;
        assert_ok(off_parse_size(cases[i].text, &bytes, &err), err);
        assert_int_equal(bytes, cases[i].bytes);
    }
    assert_string_equal(off_size(1536 * OFF_MIB).text, "1.50 GiB");
}

static void mistyped_sizes_are_refused(void **state) {
    (void)state;
    static const char *const cases[] = {"", "G", "-1", "1,5G", "1.2.3", "20 GiBs", "1e9", "nan", "99999999T", "1 2"};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        int64_t bytes;
        offrt_error err;
        assert_int_equal(off_parse_size(cases[i], &bytes, &err), OFFRT_INVALID);
        assert_contains(err.message, cases[i]);
    }
}

static void a_size_that_is_rounded_up_reads_back_as_no_less(void **state) {
    (void)state;
    assert_string_equal(off_size_up(0).text, "0 B");
    assert_string_equal(off_size_up(1 << 30).text, "1.00 GiB");
    assert_string_equal(off_size_up((1 << 30) + 1).text, "1.01 GiB");
    assert_string_equal(off_size_up((1 << 30) - 1).text, "1.00 GiB");
    for (int64_t bytes = 1, again; bytes < OFF_MAX_BYTES; bytes += bytes / 997 + 1) {
        assert_int_equal(off_parse_size(off_size_up(bytes).text, &again, NULL), OFFRT_OK);
        assert_in_range(again, bytes, bytes + bytes / 100);
        assert_string_equal(off_size_up(again).text, off_size_up(bytes).text);
    }
}

static void a_file_is_replaced_whole_and_leaves_nothing_behind(void **state) {
    (void)state;
    char folder[] = "/tmp/offplan-test-XXXXXX", path[64], text[16] = "";
    offrt_error err;
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/file", folder);
    assert_ok(off_write_file(path, "the first", 9, &err), err);
    assert_ok(off_write_file(path, "second", 6, &err), err);
    FILE *file = fopen(path, "r");
    assert_non_null(fgets(text, sizeof text, file));
    fclose(file);
    assert_string_equal(text, "second");
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0);
    assert_int_equal(off_write_file(path, "", 0, &err), OFFRT_IO);
    assert_contains(err.message, path);
}

static void a_life_may_wrap_but_uses_stay_within_it(void **state) {
    (void)state;
    off_tick ticks[] = {{.kind = OFFRT_TICK_FORWARD, .label = ""},
                        {.kind = OFFRT_TICK_EXIT, .label = ""},
                        {.kind = OFFRT_TICK_GRADIENT, .label = "w"},
                        {.kind = OFFRT_TICK_STEP, .label = ""}};
    off_use uses[] = {{0, 0, false}, {2, 2, true}};
    off_buffer buffer = {
        .kind = OFFRT_GRADIENT, .name = "w", .size_bytes = 4096, .born = 2, .span = 3, .uses = uses, .use_count = 2};
    off_step step = {.ticks = ticks, .tick_count = 4, .buffers = &buffer, .buffer_count = 1};
    offrt_error err;
    assert_ok(off_step_validate(&step, &err), err);
    assert_false(off_buffer_alive(&step, &buffer, 1));
    uses[0].last = 1;
    assert_int_equal(off_step_validate(&step, &err), OFFRT_INVALID);
    assert_contains(err.message, "outside its life");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_people_write_them),
        cmocka_unit_test(mistyped_sizes_are_refused),
        cmocka_unit_test(a_size_that_is_rounded_up_reads_back_as_no_less),
        cmocka_unit_test(a_file_is_replaced_whole_and_leaves_nothing_behind),
        cmocka_unit_test(a_life_may_wrap_but_uses_stay_within_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
