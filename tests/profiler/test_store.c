#include "base/array.h"
#include "base/file.h"
#include "base/numbers.h"
#include "tests/profiler/sample.h"
#include "tests/testing.h"

#include <math.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char path[] = "sample.db"; /* in a folder of the test's own */
static char folder[] = "store-XXXXXX";
static offrt_error err;

static int enter_folder(void **state) {
    (void)state;
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int leave_folder(void **state) {
    (void)state;
    unlink(path);
    return chdir("..") || rmdir(folder);
}

static off_profile full_sample(void) {
    off_profile profile = sample_profile(OFF_DEVICE_CUDA, 3);
    add_sample_recipes(&profile);
    add_sample_candidates(&profile, 5e10);
    return profile;
}

static void write_sample(void) {
    off_profile profile = full_sample();
    assert_ok(off_profile_write(&profile, path, &err), err);
    off_profile_free(&profile);
}

static void edit(const char *sql) {
    sqlite3 *db;
    assert_int_equal(sqlite3_open(path, &db), SQLITE_OK);
    if (sqlite3_exec(db, sql, NULL, NULL, NULL) != SQLITE_OK)
        fail_msg("%s: %s", sql, sqlite3_errmsg(db));
    sqlite3_close(db);
}

static void assert_refused(const char *name, const char *cause) {
    off_profile profile;
    assert_int_not_equal(off_profile_read(name, &profile, &err), OFFRT_OK);
    assert_contains(err.message, name);
    assert_contains(err.message, cause);
    assert_contains(err.message, "offprof record");
}

static void assert_same_recipe(const off_recipe *a, const off_recipe *b) {
    assert_true(a->lead_ticks == b->lead_ticks && a->due_ticks == b->due_ticks && a->source_count == b->source_count &&
                a->scratch_bytes == b->scratch_bytes && a->compute_s == b->compute_s && a->host_s == b->host_s);
    for (int32_t s = 0; s < a->source_count; s++)
        assert_int_equal(a->sources[s], b->sources[s]);
}

static void assert_same_buffer(const off_buffer *a, const off_buffer *b) {
    assert_same_recipe(&a->recipe, &b->recipe);
    assert_string_equal(a->name, b->name);
    assert_true(a->kind == b->kind && a->size_bytes == b->size_bytes && a->born == b->born && a->span == b->span);
    assert_int_equal(a->use_count, b->use_count);
    for (int32_t u = 0; u < a->use_count; u++)
        assert_true(a->uses[u].first == b->uses[u].first && a->uses[u].last == b->uses[u].last &&
                    a->uses[u].writes == b->uses[u].writes);
}

static void assert_same_step(const off_step *a, const off_step *b) {
    assert_true(a->device == b->device && a->base_bytes == b->base_bytes && a->slack_bytes == b->slack_bytes &&
                a->setup_bytes == b->setup_bytes);
    assert_true(a->tick_count == b->tick_count && a->buffer_count == b->buffer_count &&
                a->model_count == b->model_count);
    for (int32_t t = 0; t < a->tick_count; t++) {
        const off_tick *x = &a->ticks[t], *y = &b->ticks[t];
        assert_string_equal(x->label, y->label);
        assert_true(x->kind == y->kind && x->unmanaged_bytes == y->unmanaged_bytes &&
                    x->growth_bytes == y->growth_bytes && x->input_bytes == y->input_bytes);
    }
    for (int32_t i = 0; i < a->buffer_count; i++)
        assert_same_buffer(&a->buffers[i], &b->buffers[i]);
    for (int32_t m = 0; m < a->model_count; m++)
        assert_string_equal(a->model[m], b->model[m]);
}

static void assert_same(const off_profile *a, const off_profile *b) {
    assert_same_step(&a->step, &b->step);
    for (int32_t t = 0; t < a->step.tick_count; t++) {
        const off_interval *x = &a->intervals[t], *y = &b->intervals[t];
        assert_true(x->compute_s == y->compute_s && x->host_s == y->host_s && x->syncs == y->syncs &&
                    x->phase == y->phase && x->module == y->module);
    }
    assert_memory_equal(a->buffer_modules, b->buffer_modules, a->step.buffer_count * sizeof(int32_t));
    assert_int_equal(a->candidate_count, b->candidate_count);
    for (int32_t c = 0; c < a->candidate_count; c++) {
        const off_candidate *x = &a->candidates[c], *y = &b->candidates[c];
        assert_true(x->buffer == y->buffer && x->tick == y->tick && x->way == y->way &&
                    x->value_bytes == y->value_bytes && x->bytes_per_s == y->bytes_per_s && x->clipped == y->clipped);
    }
    assert_int_equal(a->module_count, b->module_count);
    for (int32_t m = 0; m < a->module_count; m++) {
        assert_string_equal(a->modules[m].name, b->modules[m].name);
        assert_string_equal(a->modules[m].class_name, b->modules[m].class_name);
        assert_int_equal(a->modules[m].parent, b->modules[m].parent);
    }
    for (int i = 0; i < OFF_TIERS * OFF_DIRECTIONS; i++) {
        const off_link *x = &a->links[i / 2], *y = &b->links[i / 2];
        int d = i % 2;
        assert_true(x->bytes_per_s[d] == y->bytes_per_s[d] && x->duplex_bytes_per_s[d] == y->duplex_bytes_per_s[d] &&
                    x->latency_s[d] == y->latency_s[d] && x->compute_s_per_byte[d] == y->compute_s_per_byte[d]);
    }
    assert_true(a->device_free_bytes == b->device_free_bytes && a->host_free_bytes == b->host_free_bytes &&
                a->disk_free_bytes == b->disk_free_bytes && a->timed_steps == b->timed_steps);
    assert_string_equal(a->device_name, b->device_name);
    assert_string_equal(a->clock, b->clock);
    assert_string_equal(a->command, b->command);
    assert_string_equal(a->framework, b->framework);
}

static void assert_is_sample(const off_profile *profile) {
    off_profile sample = full_sample();
    assert_same(&sample, profile);
    off_profile_free(&sample);
}

static void assert_file_is_sample(void) {
    off_profile profile;
    assert_ok(off_profile_read(path, &profile, &err), err);
    assert_is_sample(&profile);
    off_profile_free(&profile);
}

static void profile_comes_back_the_same_under_any_name(void **state) {
    (void)state;
    static const char *const names[] = {"file:a.db?mode=memory", ":memory:", "caf\xe9 'x'.db"};
    for (size_t n = 0; n < OFF_COUNT(names); n++) {
        off_profile written = sample_profile((off_device_kind)(n % 2), 40), read;
        written.modules[2].name[0] = '\xff';
        assert_ok(off_profile_write(&written, names[n], &err), err);
        assert_ok(off_profile_read(names[n], &read, &err), err);
        assert_same(&written, &read);
        assert_int_equal(unlink(names[n]), 0);
        off_profile_free(&written);
        off_profile_free(&read);
    }
}

static void peak_counts_what_is_alive(void **state) {
    (void)state;
    off_profile profile = sample_profile(OFF_DEVICE_CPU, 3);
    off_peak peak;
    assert_ok(off_profile_peak(&profile, &peak, &err), err);
    assert_int_equal(peak.tick, 3);
    assert_int_equal(peak.run_bytes, (111 + 3 * 28) * OFF_MIB);
    assert_int_equal(peak.kind_bytes[OFFRT_GRADIENT], 0);
    assert_int_equal(peak.kind_most_bytes[OFFRT_GRADIENT], 12 * OFF_MIB);

    profile.step.ticks[0].unmanaged_bytes = 500 * OFF_MIB; /* where the last step's gradients are still alive */
    profile.step.setup_bytes = OFF_GIB;
    assert_ok(off_profile_peak(&profile, &peak, &err), err);
    assert_int_equal(peak.step_bytes, (610 + 3 * 16) * OFF_MIB);
    assert_int_equal(peak.run_bytes, OFF_GIB + 10 * OFF_MIB);
    off_profile_free(&profile);
}

static void invalid_profile_leaves_the_old_file(void **state) {
    (void)state;
    write_sample();
    off_profile profile = sample_profile(OFF_DEVICE_CPU, 2);
    profile.intervals[4].compute_s = NAN;
    assert_int_equal(off_profile_write(&profile, path, &err), OFFRT_INVALID);
    assert_contains(err.message, "tick 4 has a negative or absurd time");
    off_profile_free(&profile);
    profile = sample_profile(OFF_DEVICE_CUDA, 2);
    for (int32_t b = 0; b < 4; b += 3) { /* the first block's weight and gradient */
        profile.step.buffers[b].updated_on_host = true;
        profile.step.buffers[b].host_tick = profile.step.tick_count - 1;
    }
    assert_int_equal(off_profile_write(&profile, path, &err), OFFRT_INVALID);
    assert_contains(err.message, "only a plan can update buffer 0 on the host");
    off_profile_free(&profile);
    assert_file_is_sample();
}

static void other_files_are_refused(void **state) {
    (void)state;
    assert_refused("missing.db", "No such file");
    assert_refused("..", "folder");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_refused("pipe", "not a regular file");
    assert_int_equal(unlink("pipe"), 0);
    assert_ok(off_write_file(path, "{}", 2, &err), err);
    assert_refused(path, "looks like a plan");
    assert_int_equal(truncate(path, 0), 0);
    assert_refused(path, "is empty");
    edit("CREATE TABLE ticks (id)");
    assert_refused(path, "another program's");
}

static void truncated_and_oversized_files_are_refused(void **state) {
    (void)state;
    write_sample();
    assert_int_equal(truncate(path, OFF_MAX_PROFILE_BYTES + 1), 0);
    assert_refused(path, "no profile exceeds 1.00 GiB");
    assert_int_equal(truncate(path, 8192), 0);
    assert_refused(path, "cut short at byte 8192");
    assert_int_equal(truncate(path, 50), 0);
    assert_refused(path, "cut short at byte 50");
}

static void edits_are_refused_with_their_place(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"PRAGMA user_version = 3", "format version 3, and this offplan reads up to version 2; upgrade"},
        {"UPDATE ticks SET compute_s = 0.5 WHERE id = 2", "table ticks does not match its checksum"},
        {"UPDATE links SET bytes_per_s = 2 * bytes_per_s", "table links does not match its checksum"},
        {"UPDATE modules SET class = 'Other' WHERE id = 3", "table modules does not match its checksum"},
        {"DELETE FROM uses WHERE rowid = 1", "table uses does not match its checksum"},
        {"DELETE FROM checksums", "table profile does not match its checksum"},
        {"DELETE FROM ticks WHERE id = 5", "table ticks, row 6: id is out of sequence"},
        {"DELETE FROM profile", "the command or the framework is missing"},
        {"DELETE FROM links WHERE tier = 'host'", "the link to the host lacks a speed"},
        {"DELETE FROM links WHERE tier = 'disk' AND direction = 'in'", "the link to the disk lacks a speed"},
        {"INSERT INTO profile SELECT * FROM profile", "table profile has more rows than the 1 allowed"},
        {"UPDATE ticks SET kind = 'nap' WHERE id = 1", "table ticks, row 2: kind has an unknown value"},
        {"UPDATE ticks SET host_s = 'soon'", "row 1: host_s is not a number"},
        {"UPDATE ticks SET host_s = 1e999", "tick 0 has a negative or absurd time"},
        {"UPDATE ticks SET label = x'00'", "row 1: label is not text"},
        {"UPDATE ticks SET module = 5 WHERE id = 7", "tick 7 belongs to a module that is not listed"},
        {"UPDATE buffers SET module = 5 WHERE id = 7", "buffer 7 belongs to a module that is not listed"},
        {"UPDATE buffers SET size_bytes = 1.5", "size_bytes is not an integer"},
        {"UPDATE buffers SET span = 1 << 32", "span is out of range"},
        {"UPDATE modules SET parent = id", "module 0 ('') has a parent that does not come before it"},
        {"UPDATE uses SET buffer = 12 WHERE buffer = 11", "buffer is not listed"},
        {"UPDATE uses SET buffer = 0 WHERE buffer = 2", "out of order"},
        {"UPDATE uses SET last_tick = 99", "has a use outside the step"},
        {"UPDATE model SET parameter = hex(zeroblob(3000000))", "table model: string or blob too big"},
        {"DROP TABLE sources", "table sources does not match its checksum"},
        {"DROP TABLE sources; DROP TABLE recipes", "table recipes does not match its checksum"},
        {"DELETE FROM recipes WHERE buffer = 6", "table sources, row 1: buffer has no recipe"},
        {"UPDATE recipes SET buffer = 12 WHERE buffer = 10", "table recipes, row 2: buffer is not listed"},
        {"UPDATE recipes SET compute_s = 0.5", "table recipes does not match its checksum"},
        {"UPDATE recipes SET compute_s = -1", "buffer 6 (activation 'blocks.1#0') has a recipe with a negative"},
        {"UPDATE recipes SET scratch_bytes = 1 << 60", "has a recipe with a negative or absurd figure"},
        {"UPDATE recipes SET lead_ticks = 0", "has a recipe that does not start"},
        {"UPDATE recipes SET due_ticks = 2147483647", "has a recipe that is not due"},
        {"UPDATE sources SET source = 12", "has a source that is not listed"},
        {"UPDATE sources SET buffer = 6 WHERE rowid = 4",
         "table sources, row 4: buffer is not listed, or is out of order"},
        {"DROP TABLE host_candidates", "table host_candidates does not match its checksum"},
        {"UPDATE host_candidates SET buffer = buffer + 1", "host candidate 0 is no parameter"},
        {"UPDATE host_candidates SET tick = 0", "is not at an update tick"},
        {"UPDATE host_candidates SET value_bytes = 0", "an absurd figure"},
        {"UPDATE host_candidates SET bytes_per_s = 0", "an absurd figure"},
        {"UPDATE profile SET device = 'cpu'", "is on a device other than CUDA"},
        {"DROP TABLE uses", "no such table: uses"},
        {"ALTER TABLE ticks DROP COLUMN syncs", "no such column: syncs"},
        {"ALTER TABLE model ADD COLUMN slow AS (zeroblob(1000000))", "table model has a generated column"},
        {"DROP TABLE model; CREATE VIEW model AS WITH RECURSIVE endless(id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM "
         "endless) SELECT id, '' AS parameter FROM endless WHERE id < 0",
         "damaged: table model: "},
    };
    for (size_t c = 0; c < OFF_COUNT(cases); c++) {
        write_sample();
        edit(cases[c][0]);
        assert_refused(path, cases[c][1]);
    }
}

static void a_readers_own_additions_are_harmless(void **state) {
    (void)state;
    write_sample();
    edit("CREATE TABLE notes AS SELECT * FROM memory; CREATE INDEX by_size ON buffers (size_bytes); ANALYZE; VACUUM;"
         "PRAGMA journal_mode = WAL");
    assert_file_is_sample();
}

static void damage_is_refused_or_changes_nothing(void **state) {
    (void)state;
    static unsigned char image[1 << 16];
    write_sample();
    edit("PRAGMA page_size = 512; VACUUM"); /* Small pages leave few unused bytes. */
    FILE *file = fopen(path, "r+b");
    size_t size_bytes = fread(image, 1, sizeof image, file);
    int refused = 0;
    for (size_t at = 0; at < size_bytes; at += 5) {
        unsigned char damaged = image[at] ^ 1U << at % 8;
        assert_int_equal(pwrite(fileno(file), &damaged, 1, (off_t)at), 1);
        off_profile profile;
        if (off_profile_read(path, &profile, &err) == OFFRT_OK)
            assert_is_sample(&profile);
        else
            refused++;
        off_profile_free(&profile);
        assert_int_equal(pwrite(fileno(file), &image[at], 1, (off_t)at), 1);
    }
    fclose(file);
    assert_in_range(refused, 100, size_bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(profile_comes_back_the_same_under_any_name),
        cmocka_unit_test(peak_counts_what_is_alive),
        cmocka_unit_test(invalid_profile_leaves_the_old_file),
        cmocka_unit_test(other_files_are_refused),
        cmocka_unit_test(truncated_and_oversized_files_are_refused),
        cmocka_unit_test(edits_are_refused_with_their_place),
        cmocka_unit_test(a_readers_own_additions_are_harmless),
        cmocka_unit_test(damage_is_refused_or_changes_nothing),
    };
    return cmocka_run_group_tests(tests, enter_folder, leave_folder);
}
