/* The database is built in memory and written as one image, so no journal or half-written file is ever seen. */
#include "base/file.h"
#include "base/size.h"
#include "profiler/store/schema.h"

#include <sqlite3.h>

/* After the first failure every further call does nothing. */
typedef struct writer {
    sqlite3 *db;
    int code;
    sqlite3_stmt *inserts[OFF_TABLES];
    int32_t row_counts[OFF_TABLES];
    int64_t checksums[OFF_TABLES];
} writer;

static void execute(writer *w, const char *sql) {
    if (w->code == SQLITE_OK)
        w->code = sql ? sqlite3_exec(w->db, sql, NULL, NULL, NULL) : SQLITE_NOMEM;
}

static void create_table(writer *w, off_table_id id) {
    const off_table *table = &off_tables[id];
    sqlite3_str *create = sqlite3_str_new(w->db), *insert = sqlite3_str_new(w->db);
    sqlite3_str_appendf(create, "CREATE TABLE %s (", table->name);
    sqlite3_str_appendf(insert, "INSERT INTO %s VALUES (", table->name);
    for (int c = 0; c < table->column_count; c++) {
        const char *after = c + 1 < table->column_count ? "," : ")";
        sqlite3_str_appendf(create, "\n  %s %s%s", table->columns[c].name, table->columns[c].declaration, after);
        sqlite3_str_appendf(insert, "?%s", after);
    }
    char *create_sql = sqlite3_str_finish(create), *insert_sql = sqlite3_str_finish(insert);
    execute(w, insert_sql ? create_sql : NULL);
    if (w->code == SQLITE_OK)
        w->code = sqlite3_prepare_v2(w->db, insert_sql, -1, &w->inserts[id], NULL);
    sqlite3_free(create_sql);
    sqlite3_free(insert_sql);
}

static int bind(sqlite3_stmt *statement, int position, const off_column *column, const off_row *row) {
    const void *field = (const char *)row + column->offset;
    if (column->type == OFF_COLUMN_TEXT)
        return sqlite3_bind_text(statement, position, *(char *const *)field, -1, SQLITE_STATIC);
    if (column->type == OFF_COLUMN_REAL)
        return sqlite3_bind_double(statement, position, *(const double *)field);
    int64_t value = off_row_integer(row, column);
    if (column->type == OFF_COLUMN_ENUM)
        return sqlite3_bind_text(statement, position, column->names[value], -1, SQLITE_STATIC);
    if (column->type == OFF_COLUMN_INDEX && value < 0)
        return sqlite3_bind_null(statement, position);
    return sqlite3_bind_int64(statement, position, value);
}

static void insert(writer *w, off_table_id id, const off_row *row) {
    const off_table *table = &off_tables[id];
    if (w->code == SQLITE_OK && ++w->row_counts[id] > table->max_rows)
        w->code = SQLITE_TOOBIG;
    for (int c = 0; w->code == SQLITE_OK && c < table->column_count; c++)
        w->code = bind(w->inserts[id], c + 1, &table->columns[c], row);
    if (w->code != SQLITE_OK)
        return;
    sqlite3_step(w->inserts[id]);
    w->code = sqlite3_reset(w->inserts[id]); /* returns the step's error */
    w->checksums[id] = off_row_checksum(w->checksums[id], table, row);
}

static void insert_links(writer *w, const off_profile *profile) {
    for (off_tier tier = 0; tier < OFF_TIERS; tier++) {
        const off_link *link = &profile->links[tier];
        for (off_direction d = 0; d < OFF_DIRECTIONS && link->bytes_per_s[d] > 0; d++)
            insert(w, OFF_TABLE_LINKS,
                   &(off_row){.link = {tier, d, link->bytes_per_s[d], link->duplex_bytes_per_s[d], link->latency_s[d],
                                       link->compute_s_per_byte[d]}});
    }
}

static void insert_buffer(writer *w, const off_profile *profile, int32_t b) {
    const off_buffer *buffer = &profile->step.buffers[b];
    insert(w, OFF_TABLE_BUFFERS, &(off_row){.buffer = {b, profile->buffer_modules[b], *buffer}});
    for (int32_t u = 0; u < buffer->use_count; u++)
        insert(w, OFF_TABLE_USES, &(off_row){.use = {b, buffer->uses[u]}});
    if (off_has_recipe(buffer))
        insert(w, OFF_TABLE_RECIPES, &(off_row){.recipe = {b, buffer->recipe}});
    if (buffer->recipe.by_script)
        insert(w, OFF_TABLE_RESULTS, &(off_row){.listed = {b}});
    if (buffer->in_file)
        insert(w, OFF_TABLE_IN_FILES, &(off_row){.listed = {b}});
    for (int32_t s = 0; s < buffer->recipe.source_count; s++)
        insert(w, OFF_TABLE_SOURCES, &(off_row){.source = {b, buffer->recipe.sources[s]}});
}

static void insert_profile(writer *w, const off_profile *profile) {
    const off_step *step = &profile->step;
    insert(w, OFF_TABLE_PROFILE, &(off_row){.profile = *profile});
    insert_links(w, profile);
    if (step->python_s > 0)
        insert(w, OFF_TABLE_HOST, &(off_row){.profile = *profile});
    for (int32_t m = 0; m < step->model_count; m++)
        insert(w, OFF_TABLE_MODEL, &(off_row){.model = {m, step->model[m]}});
    for (int32_t m = 0; m < profile->module_count; m++)
        insert(w, OFF_TABLE_MODULES, &(off_row){.module = {m, profile->modules[m]}});
    for (int32_t t = 0; t < step->tick_count; t++)
        insert(w, OFF_TABLE_TICKS, &(off_row){.tick = {t, step->ticks[t], profile->intervals[t]}});
    for (int32_t b = 0; b < step->buffer_count; b++)
        insert_buffer(w, profile, b);
    for (int32_t c = 0; c < profile->early_count; c++)
        insert(w, OFF_TABLE_EARLY, &(off_row){.candidate = profile->early_candidates[c]});
    for (int32_t c = 0; c < profile->candidate_count; c++)
        insert(w, OFF_TABLE_CANDIDATES, &(off_row){.candidate = profile->candidates[c]});
    for (int32_t r = 0; r < profile->rank_count; r++)
        insert(w, OFF_TABLE_RANKS, &(off_row){.rank = profile->ranks[r]});
    for (int32_t c = 0; c < step->call_count; c++)
        insert(w, OFF_TABLE_CALLS, &(off_row){.call = {c, step->calls[c]}});
    for (off_table_id id = 0; id < OFF_TABLE_CHECKSUMS; id++)
        insert(w, OFF_TABLE_CHECKSUMS, &(off_row){.checksum = {id, w->checksums[id]}});
}

static void build(writer *w, const off_profile *profile) {
    sqlite3_limit(w->db, SQLITE_LIMIT_LENGTH, OFF_MAX_TEXT_BYTES);
    char *begin = sqlite3_mprintf("PRAGMA application_id = %d; PRAGMA user_version = %d; BEGIN", OFF_APPLICATION_ID,
                                  OFF_PROFILE_VERSION);
    execute(w, begin);
    sqlite3_free(begin);
    for (off_table_id id = 0; id < OFF_TABLES; id++)
        create_table(w, id);
    execute(w, off_views_sql);
    insert_profile(w, profile);
    for (off_table_id id = 0; id < OFF_TABLES; id++)
        sqlite3_finalize(w->inserts[id]);
    execute(w, "CREATE INDEX uses_by_buffer ON uses (buffer); COMMIT");
}

offrt_status off_profile_write(const off_profile *profile, const char *path, offrt_error *err) {
    offrt_error fault;
    if (off_profile_validate(profile, &fault) != OFFRT_OK)
        return off_fail(err, fault.status, "cannot write %s: the profile is invalid: %s", path, fault.message);
    for (int32_t b = 0; b < profile->step.buffer_count; b++)
        if (profile->step.buffers[b].updated_on_host)
            return off_fail(err, OFFRT_INVALID, "cannot write %s: only a plan can update buffer %d on the host", path,
                            b);
    writer w = {0};
    w.code = sqlite3_open(":memory:", &w.db);
    if (w.code == SQLITE_OK)
        build(&w, profile);
    sqlite3_int64 size_bytes = 0;
    unsigned char *image = w.code == SQLITE_OK ? sqlite3_serialize(w.db, "main", &size_bytes, 0) : NULL;
    sqlite3_close(w.db);

    offrt_status status;
    if (w.code == SQLITE_TOOBIG || size_bytes > OFF_MAX_PROFILE_BYTES)
        status = off_fail(err, OFFRT_INVALID,
                          "cannot write %s: the step is too large for a profile; record fewer passes in a step", path);
    else if (w.code != SQLITE_OK && w.code != SQLITE_NOMEM)
        status = off_fail(err, OFFRT_IO, "cannot write %s: SQLite reports: %s", path, sqlite3_errstr(w.code));
    else
        status = image ? off_write_file(path, image, (size_t)size_bytes, err) : off_no_memory(err);
    sqlite3_free(image);
    return status;
}
