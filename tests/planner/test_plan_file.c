#include "base/array.h"
#include "base/file.h"
#include "tests/planner/files.h"
#include "tests/testing.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void assert_reads_as_example(const char *path) {
    off_plan plan;
    offrt_error err;
    assert_ok(off_plan_read(path, &plan, &err), err);
    char *written = plan_text(&plan), *example = read_text(EXAMPLE_PLAN);
    assert_string_equal(written, example);
    free(written);
    free(example);
    off_plan_free(&plan);
}

static void assert_refused(const char *path, const char *cause) {
    off_plan plan;
    offrt_error err;
    assert_int_not_equal(off_plan_read(path, &plan, &err), OFFRT_OK);
    assert_contains(err.message, path);
    assert_contains(err.message, cause);
    assert_null(plan.step.ticks);
}

static void example_is_read_in_full_and_written_back_unchanged(void **state) {
    (void)state;
    off_plan plan;
    offrt_error err;
    assert_ok(off_plan_read(EXAMPLE_PLAN, &plan, &err), err);
    assert_int_equal(plan.step.buffers[0].born, -1);
    assert_int_equal(plan.step.buffers[0].span, 10);
    assert_true(plan.step.buffers[0].uses[1].writes);
    assert_int_equal(plan.tiers[0], OFF_NO_TIER);
    assert_int_equal(plan.tiers[5], OFF_TIER_DISK);
    assert_int_equal(plan.actions[plan.first_action[5] + 1].kind, OFF_FETCH);
    assert_int_equal(plan.tier_bytes[OFF_TIER_DISK], 4194304);
    off_plan_free(&plan);
    assert_reads_as_example(EXAMPLE_PLAN);
}

static void byte_order_mark_crlf_and_reformatting_change_nothing(void **state) {
    (void)state;
    static const size_t styles[] = {JSON_COMPACT, JSON_INDENT(4) | JSON_SORT_KEYS};
    json_t *tree = json_load_file(EXAMPLE_PLAN, 0, NULL);
    for (size_t i = 0; i < OFF_COUNT(styles); i++) {
        char *text = json_dumps(tree, styles[i]);
        FILE *file = fopen("restyled.plan", "wb");
        fputs("\xEF\xBB\xBF", file);
        for (const char *c = text; *c; c++)
            fprintf(file, *c == '\n' ? "\r%c" : "%c", *c);
        fclose(file);
        free(text);
        assert_reads_as_example("restyled.plan");
    }
    json_decref(tree);
}

static void whole_numbers_may_be_written_as_reals(void **state) {
    (void)state;
    write_edited_example((const char *[]){"\"version\": 2", "\"version\": 2.0", "20971520", "2.097152e+7", "\"id\": 3",
                                          "\"id\": 3.0", NULL});
    assert_reads_as_example("edited.plan");
}

static void a_fault_in_a_long_line_has_a_column(void **state) {
    (void)state;
    char text[300];
    snprintf(text, sizeof text, "{\"format\": \"offplan\",%*s\"version\": 0}", 200, "");
    write_text("line.plan", text);
    assert_refused("line.plan", "line.plan:1:233: 'version' must be");
}

static void every_truncation_is_reported_as_one(void **state) {
    (void)state;
    char *text = read_text(EXAMPLE_PLAN);
    write_text("cut.plan", text);
    for (off_t length = (off_t)strlen(text) - 2; length > 0; length--) {
        assert_int_equal(truncate("cut.plan", length), 0);
        assert_refused("cut.plan", "truncated");
    }
    free(text);
}

static void foreign_files_are_named_as_such(void **state) {
    (void)state;
    offrt_error err;
    static const char *const cases[][2] = {{"", "is empty"},
                                           {"SQLite format 3", "perhaps a profile"},
                                           {"import torch", "is not a plan"},
                                           {"[1]", "is not a plan"},
                                           {"{}", "is not a plan"},
                                           {"{\"format\": \"other\", \"version\": 1}", "is not a plan"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        write_text("foreign.plan", cases[i][0]);
        assert_refused("foreign.plan", cases[i][1]);
    }
    assert_int_equal(truncate("foreign.plan", 5 << 20), 0);
    assert_refused("foreign.plan", "is not a plan");
    assert_ok(off_write_file("foreign.plan", "\xFF\xFE{\0}\0", 6, &err), err);
    assert_refused("foreign.plan", "UTF-16; save it as UTF-8");
    assert_refused("absent.plan", "No such file");
    assert_refused(OFF_SOURCE_DIR, "Is a directory");
    assert_int_equal(truncate("foreign.plan", (off_t)3 << 30), 0);
    assert_refused("foreign.plan", "is over 1.00 GiB");
}

static void bad_edits_are_refused_with_their_line(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"\"version\": 2", "\"later\": [1], \"version\": 3", "version 3, and this offplan reads up to version 2"},
        {"\"slack_bytes\": 0,", "\"slack_bytes\": 0, \"slak\": 1,", ":13: the key 'slak' is unknown"},
        {"\"slack_bytes\": 0,", "", "the key 'slack_bytes' is missing"},
        {"\"slack_bytes\": 0,", "\"slack_bytes\": 0, \"slack_bytes\": 0,", ":13: the key 'slack_bytes' appears twice"},
        {"\"slack_bytes\": 0", "\"slack_bytes\": -1", ":13: 'slack_bytes' must be a whole number from 0"},
        {"\"slack_bytes\": 0,", "\"slack_bytes\": 0", ":14: this is not valid JSON"},
        {"\"slack_bytes\": 0", "\"slack_bytes\": 0.5", ":13: 'slack_bytes' must be a whole number from 0"},
        {"0.125", "\"fast\"", ":15: 'predicted_step_s' must be a number of seconds"},
        {"cuda", "tpu", ":4: 'tpu' is no known device"},
        {"\"tier\": \"disk\"", "\"teir\": \"disk\"", ":29:126: the key 'teir' is unknown"},
        {"\"born\": 7, ", "", ":28: the key 'born' is missing"},
        {"[\"read\", 2, 4]", "[\"read\", 2, 10]", ":25: 'last' must be a whole number from 2 to 9"},
        {"[\"read\", 2, 4]", "[2, 4]", ":25: a use must be"},
        {"[\"read\", 6, 6]", "[\"read\", 7, 7]", "buffer 2 (activation 'a#0') is used outside its life"},
        {"{\"id\": 4, \"kind\": \"unpack\"", "{\"id\": 5, \"kind\": \"unpack\"", ":36: an object with the id 4"},
        {"[\"fetch\", 1]", "[\"fetch\", 6]", ":32: 'buffer' must be a whole number from 0 to 5"},
        {"[\"fetch\", 1]", "[\"evict\", 1]", ":32: 'evict' is no known action"},
        {"\"model\"", "\"repeat\": {\"first\": 3, \"end\": 3, \"count\": 2}, \"model\"", "'end' must be"},
        {"\"tier\": \"disk\"}", "\"tier\": \"disk\"", ":30: this is not valid JSON: '}' expected"},
        {"\"a#0\"", "\"a#0", ":26: this is not valid JSON"},
        {"\"a#0\"", "\"a\\q\"", ":26: this is not valid JSON: invalid escape"},
        {"\"born\": 7", "\"born\": 07", ":28: this is not valid JSON"},
        {"\"born\": 7", "\"born\": 7, \"b\\u006frn\": 7", ":28: the key 'born' appears twice"},
        {"]\n}", "]\n} {}", ":43: text follows the end"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        write_edited_example((const char *[]){cases[i][0], cases[i][1], NULL});
        assert_refused("edited.plan", cases[i][2]);
    }
}

static void odd_names_survive_and_invalid_ones_leave_the_old_file(void **state) {
    (void)state;
    off_plan plan, again;
    offrt_error err;
    assert_ok(off_plan_read(EXAMPLE_PLAN, &plan, &err), err);
    memcpy(plan.step.buffers[0].name, "\"\\\n]},\xC3\xA9", 8);
    assert_ok(off_plan_write(&plan, "names.plan", &err), err);
    plan.step.buffers[1].name[0] = '\xFF';
    assert_int_equal(off_plan_write(&plan, "names.plan", &err), OFFRT_INVALID);
    assert_contains(err.message, "not UTF-8");
    assert_ok(off_plan_read("names.plan", &again, &err), err);
    assert_string_equal(again.step.buffers[0].name, plan.step.buffers[0].name);
    off_plan_free(&plan);
    off_plan_free(&again);
}

static void assert_keys_listed(json_t *object, json_t *schema) {
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach(object, key, value) {
        if (!json_object_get(json_object_get(schema, "properties"), key))
            fail_msg("the schema lacks '%s'", key);
    }
    json_array_foreach(json_object_get(schema, "required"), index, value) {
        assert_non_null(json_object_get(object, json_string_value(value)));
    }
}

static void assert_schema_lists_keys_of(const char *path) {
    json_t *plan = json_load_file(path, 0, NULL), *element;
    json_t *schema = json_load_file(OFF_SOURCE_DIR "/plans/plan.schema.json", 0, NULL);
    size_t index;
    assert_non_null(schema);
    assert_keys_listed(plan, schema);
    json_array_foreach(json_object_get(plan, "buffers"), index, element) {
        assert_keys_listed(element, json_object_get(json_object_get(schema, "$defs"), "buffer"));
        if (json_object_get(element, "recipe"))
            assert_keys_listed(json_object_get(element, "recipe"),
                               json_object_get(json_object_get(schema, "$defs"), "recipe"));
    }
    json_array_foreach(json_object_get(plan, "ticks"), index, element) {
        assert_keys_listed(element, json_object_get(json_object_get(schema, "$defs"), "tick"));
    }
    json_decref(plan);
    json_decref(schema);
}

static void schema_lists_the_keys_that_plans_have(void **state) {
    (void)state;
    assert_schema_lists_keys_of(EXAMPLE_PLAN);
    assert_schema_lists_keys_of(OFF_SOURCE_DIR "/tests/fuzz/corpus/plan/chain-and-host-update");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(example_is_read_in_full_and_written_back_unchanged),
        cmocka_unit_test(byte_order_mark_crlf_and_reformatting_change_nothing),
        cmocka_unit_test(whole_numbers_may_be_written_as_reals),
        cmocka_unit_test(a_fault_in_a_long_line_has_a_column),
        cmocka_unit_test(every_truncation_is_reported_as_one),
        cmocka_unit_test(foreign_files_are_named_as_such),
        cmocka_unit_test(bad_edits_are_refused_with_their_line),
        cmocka_unit_test(odd_names_survive_and_invalid_ones_leave_the_old_file),
        cmocka_unit_test(schema_lists_the_keys_that_plans_have),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
