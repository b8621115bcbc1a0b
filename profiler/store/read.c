#include "base/array.h"
#include "profiler/store/image.h"
#include "profiler/store/schema.h"

#include <stdlib.h>
#include <string.h>

/* Functions here describe only the place and the cause. off_profile_read adds the file and the remedy. */
typedef struct reader {
    sqlite3 *db;
    off_profile *profile;
    const off_table *table;
    int32_t row_index;
    int64_t text_budget_bytes;      /* damaged rows can share their text, and so yield more than the file holds */
    size_t capacity, side_capacity; /* of the arrays that the current table fills */
    int32_t least_buffer;           /* that the next row of the current table may belong to */
    int64_t computed[OFF_TABLES], stored[OFF_TABLES];
} reader;

static offrt_status bad_value(const reader *r, const char *column, const char *fault, offrt_error *err) {
    return off_fail(err, OFFRT_INVALID, "table %s, row %d: %s %s", r->table->name, r->row_index + 1, column, fault);
}

static offrt_status bad_table(const reader *r, offrt_error *err) {
    if (sqlite3_errcode(r->db) == SQLITE_NOMEM)
        return off_no_memory(err);
    return off_fail(err, OFFRT_INVALID, "table %s: %.300s", r->table->name, sqlite3_errmsg(r->db));
}

static offrt_status read_text(reader *r, sqlite3_stmt *select, int c, void *field, offrt_error *err) {
    const off_column *column = &r->table->columns[c];
    if (sqlite3_column_type(select, c) != SQLITE_TEXT)
        return bad_value(r, column->name, "is not text", err);
    const char *text = (const char *)sqlite3_column_text(select, c);
    if (!text)
        return off_no_memory(err);
    if (column->type == OFF_COLUMN_ENUM) {
        int32_t index = off_name_index(column->names, column->name_count, text);
        memcpy(field, &index, sizeof index);
        return index < 0 ? bad_value(r, column->name, "has an unknown value", err) : OFFRT_OK;
    }
    if ((r->text_budget_bytes -= sqlite3_column_bytes(select, c)) < 0)
        return bad_value(r, column->name, "is longer than the file allows", err);
    return (*(char **)field = strdup(text)) ? OFFRT_OK : off_no_memory(err);
}

static offrt_status read_integer(reader *r, sqlite3_stmt *select, int c, void *field, offrt_error *err) {
    const off_column *column = &r->table->columns[c];
    int type = sqlite3_column_type(select, c);
    int64_t value = sqlite3_column_int64(select, c);
    if (column->type == OFF_COLUMN_INDEX && type == SQLITE_NULL)
        *(int32_t *)field = -1;
    else if (type != SQLITE_INTEGER)
        return bad_value(r, column->name, "is not an integer", err);
    else if (column->type == OFF_COLUMN_INT64)
        *(int64_t *)field = value;
    else if (value < 0 || value > (column->type == OFF_COLUMN_BOOL ? 1 : INT32_MAX))
        return bad_value(r, column->name, "is out of range", err);
    else if (column->type == OFF_COLUMN_BOOL)
        *(bool *)field = value;
    else
        *(int32_t *)field = (int32_t)value;
    if (strcmp(column->name, "id") == 0 && value != r->row_index)
        return bad_value(r, column->name, "is out of sequence", err);
    return OFFRT_OK;
}

static offrt_status read_row(reader *r, sqlite3_stmt *select, off_row *row, offrt_error *err) {
    for (int c = 0; c < r->table->column_count; c++) {
        const off_column *column = &r->table->columns[c];
        void *field = (char *)row + column->offset;
        if (column->type == OFF_COLUMN_TEXT || column->type == OFF_COLUMN_ENUM)
            OFF_TRY(read_text(r, select, c, field, err));
        else if (column->type != OFF_COLUMN_REAL)
            OFF_TRY(read_integer(r, select, c, field, err));
        else if (sqlite3_column_type(select, c) == SQLITE_FLOAT)
            *(double *)field = sqlite3_column_double(select, c);
        else
            return bad_value(r, column->name, "is not a number", err);
    }
    return OFFRT_OK;
}

static void free_texts(const off_table *table, off_row *row) {
    for (int c = 0; c < table->column_count; c++)
        if (table->columns[c].type == OFF_COLUMN_TEXT)
            free(*(char **)((char *)row + table->columns[c].offset));
}

/* Makes room for the current row in one of the profile's arrays. */
#define ROOM(r, array, capacity)                                                                                       \
    off_array_reserve(&(array), &(r)->capacity, (size_t)(r)->row_index + 1, sizeof *(array))

/* A buffer's rows are together, so one capacity serves the arrays of all buffers in turn. */
static offrt_status advance_to_buffer(reader *r, int32_t id, offrt_error *err) {
    if (id >= r->profile->step.buffer_count || id < r->least_buffer)
        return bad_value(r, "buffer", "is not listed, or is out of order", err);
    if (id > r->least_buffer)
        r->capacity = 0;
    r->least_buffer = id;
    return OFFRT_OK;
}

static offrt_status keep_use(reader *r, const off_row *row, offrt_error *err) {
    OFF_TRY(advance_to_buffer(r, row->use.buffer, err));
    off_buffer *buffer = &r->profile->step.buffers[row->use.buffer];
    if (!off_array_reserve(&buffer->uses, &r->capacity, (size_t)buffer->use_count + 1, sizeof *buffer->uses))
        return off_no_memory(err);
    buffer->uses[buffer->use_count++] = row->use.is;
    return OFFRT_OK;
}

static offrt_status keep_recipe(reader *r, const off_row *row, offrt_error *err) {
    OFF_TRY(advance_to_buffer(r, row->recipe.buffer, err));
    r->profile->step.buffers[r->least_buffer++].recipe = row->recipe.is;
    return OFFRT_OK;
}

static offrt_status keep_source(reader *r, const off_row *row, offrt_error *err) {
    OFF_TRY(advance_to_buffer(r, row->source.buffer, err));
    off_buffer *buffer = &r->profile->step.buffers[row->source.buffer];
    off_recipe *recipe = &buffer->recipe;
    if (!off_has_recipe(buffer))
        return bad_value(r, "buffer", "has no recipe", err);
    if (!off_array_reserve(&recipe->sources, &r->capacity, (size_t)recipe->source_count + 1, sizeof *recipe->sources))
        return off_no_memory(err);
    recipe->sources[recipe->source_count++] = row->source.is;
    return OFFRT_OK;
}

static void keep_link(off_link *link, const off_row *row) {
    link->bytes_per_s[row->link.direction] = row->link.bytes_per_s;
    link->duplex_bytes_per_s[row->link.direction] = row->link.duplex_bytes_per_s;
    link->latency_s[row->link.direction] = row->link.latency_s;
    link->compute_s_per_byte[row->link.direction] = row->link.compute_s_per_byte;
}

/* Moves a row, with its texts, into the profile. */
static offrt_status keep_row(reader *r, off_table_id id, const off_row *row, offrt_error *err) {
    off_profile *profile = r->profile;
    off_step *step = &profile->step;
    switch (id) {
    case OFF_TABLE_PROFILE:
        *profile = row->profile;
        return OFFRT_OK;
    case OFF_TABLE_HOST:
        step->python_s = row->profile.step.python_s;
        return OFFRT_OK;
    case OFF_TABLE_LINKS:
        keep_link(&profile->links[row->link.tier], row);
        return OFFRT_OK;
    case OFF_TABLE_MODEL:
        if (!ROOM(r, step->model, capacity))
            return off_no_memory(err);
        step->model[step->model_count++] = row->model.line;
        return OFFRT_OK;
    case OFF_TABLE_MODULES:
        if (!ROOM(r, profile->modules, capacity))
            return off_no_memory(err);
        profile->modules[profile->module_count++] = row->module.is;
        return OFFRT_OK;
    case OFF_TABLE_TICKS:
        if (!ROOM(r, step->ticks, capacity) || !ROOM(r, profile->intervals, side_capacity))
            return off_no_memory(err);
        profile->intervals[step->tick_count] = row->tick.interval;
        step->ticks[step->tick_count++] = row->tick.is;
        return OFFRT_OK;
    case OFF_TABLE_BUFFERS:
        if (!ROOM(r, step->buffers, capacity) || !ROOM(r, profile->buffer_modules, side_capacity))
            return off_no_memory(err);
        profile->buffer_modules[step->buffer_count] = row->buffer.module;
        step->buffers[step->buffer_count++] = row->buffer.is;
        return OFFRT_OK;
    case OFF_TABLE_USES:
        return keep_use(r, row, err);
    case OFF_TABLE_RECIPES:
        return keep_recipe(r, row, err);
    case OFF_TABLE_SOURCES:
        return keep_source(r, row, err);
    case OFF_TABLE_RESULTS:
        OFF_TRY(advance_to_buffer(r, row->listed.buffer, err));
        step->buffers[r->least_buffer++].recipe.by_script = true;
        return OFFRT_OK;
    case OFF_TABLE_IN_FILES:
        OFF_TRY(advance_to_buffer(r, row->listed.buffer, err));
        step->buffers[r->least_buffer++].in_file = true;
        return OFFRT_OK;
    case OFF_TABLE_EARLY:
        if (!ROOM(r, profile->early_candidates, capacity))
            return off_no_memory(err);
        profile->early_candidates[profile->early_count++] = row->candidate;
        return OFFRT_OK;
    case OFF_TABLE_CANDIDATES:
        if (!ROOM(r, profile->candidates, capacity))
            return off_no_memory(err);
        profile->candidates[profile->candidate_count++] = row->candidate;
        return OFFRT_OK;
    case OFF_TABLE_RANKS:
        if (!ROOM(r, profile->ranks, capacity))
            return off_no_memory(err);
        profile->ranks[profile->rank_count++] = row->rank;
        return OFFRT_OK;
    case OFF_TABLE_CALLS:
        if (!ROOM(r, step->calls, capacity))
            return off_no_memory(err);
        step->calls[step->call_count++] = row->call.tick;
        step->inference = true;
        return OFFRT_OK;
    default:
        r->stored[row->checksum.table] = row->checksum.value;
        return OFFRT_OK;
    }
}

static offrt_status read_rows(reader *r, off_table_id id, sqlite3_stmt *select, offrt_error *err) {
    int code;
    r->capacity = r->side_capacity = 0;
    r->least_buffer = 0;
    for (r->row_index = 0; (code = sqlite3_step(select)) == SQLITE_ROW; r->row_index++) {
        if (r->row_index == r->table->max_rows)
            return off_fail(err, OFFRT_INVALID, "table %s has more rows than the %d allowed", r->table->name,
                            r->table->max_rows);
        off_row row;
        memset(&row, 0, sizeof row);
        offrt_status status = read_row(r, select, &row, err);
        if (status == OFFRT_OK)
            status = keep_row(r, id, &row, err);
        if (status != OFFRT_OK) {
            free_texts(r->table, &row);
            return status;
        }
        r->computed[id] = off_row_checksum(r->computed[id], r->table, &row);
    }
    return code == SQLITE_DONE ? OFFRT_OK : bad_table(r, err);
}

/* A generated column would run the file's own expressions once for every row. */
static int stop_at_generated_column(void *unused, int count, char **values, char **names) {
    (void)unused;
    (void)names;
    return strcmp(values[count - 1], "0") != 0; /* table_xinfo's last column is `hidden` */
}

static offrt_status check_columns(reader *r, offrt_error *err) {
    char sql[64];
    sqlite3_snprintf(sizeof sql, sql, "PRAGMA table_xinfo(%s)", r->table->name);
    int code = sqlite3_exec(r->db, sql, stop_at_generated_column, NULL, NULL);
    if (code == SQLITE_ABORT)
        return off_fail(err, OFFRT_INVALID, "table %s has a generated column", r->table->name);
    return code == SQLITE_OK ? OFFRT_OK : bad_table(r, err);
}

/* A table that has been dropped is still missed, by its checksum. */
static bool is_left_out(const reader *r) {
    char sql[96];
    sqlite3_stmt *select = NULL;
    sqlite3_snprintf(sizeof sql, sql, "SELECT 1 FROM sqlite_master WHERE name = %Q", r->table->name);
    bool absent = sqlite3_prepare_v2(r->db, sql, -1, &select, NULL) == SQLITE_OK && sqlite3_step(select) == SQLITE_DONE;
    sqlite3_finalize(select);
    return absent;
}

static offrt_status read_table(reader *r, off_table_id id, offrt_error *err) {
    r->table = &off_tables[id];
    if (r->table->optional && is_left_out(r))
        return OFFRT_OK;
    sqlite3_str *query = sqlite3_str_new(r->db);
    for (int c = 0; c < r->table->column_count; c++)
        sqlite3_str_appendf(query, "%s %s", c ? "," : "SELECT", r->table->columns[c].name);
    sqlite3_str_appendf(query, " FROM %s NOT INDEXED", r->table->name); /* in the order stored, with no sorting */
    char *sql = sqlite3_str_finish(query);
    if (!sql)
        return off_no_memory(err);
    sqlite3_stmt *select = NULL;
    offrt_status status =
        sqlite3_prepare_v2(r->db, sql, -1, &select, NULL) == SQLITE_OK ? check_columns(r, err) : bad_table(r, err);
    if (status == OFFRT_OK)
        status = read_rows(r, id, select, err);
    sqlite3_finalize(select);
    sqlite3_free(sql);
    return status;
}

static offrt_status read_profile(reader *r, offrt_error *err) {
    for (off_table_id id = 0; id < OFF_TABLES; id++)
        OFF_TRY(read_table(r, id, err));
    OFF_TRY(off_profile_validate(r->profile, err)); /* first, because it can name the row */
    for (off_table_id id = 0; id < OFF_TABLE_CHECKSUMS; id++)
        if (r->computed[id] != r->stored[id])
            return off_fail(err, OFFRT_INVALID, "table %s does not match its checksum", off_tables[id].name);
    return OFFRT_OK;
}

offrt_status off_profile_read(const char *path, off_profile *out, offrt_error *err) {
    memset(out, 0, sizeof *out);
    reader r = {.profile = out};
    OFF_TRY(off_image_open(path, &r.db, &r.text_budget_bytes, err));
    offrt_error fault;
    offrt_status status = read_profile(&r, &fault);
    sqlite3_close(r.db);
    if (status == OFFRT_OK)
        return OFFRT_OK;
    off_profile_free(out);
    if (status == OFFRT_NO_MEMORY)
        return off_fail(err, status, "out of host memory while reading %s", path);
    return off_fail(err, status, "%s was edited or damaged: %s; %s", path, fault.message, OFF_RECORD_AGAIN);
}
