/* The tables of a profile, described once for the writer and the reader. */
#ifndef OFF_SCHEMA_H
#define OFF_SCHEMA_H

#include "profiler/store/profile.h"

#include <stddef.h>

#define OFF_APPLICATION_ID 0x4f464650 /* "OFFP" */

typedef enum off_column_type {
    OFF_COLUMN_BOOL,
    OFF_COLUMN_INT32,
    OFF_COLUMN_INDEX, /* an int32_t whose -1 is stored as NULL */
    OFF_COLUMN_INT64,
    OFF_COLUMN_REAL,
    OFF_COLUMN_TEXT,
    OFF_COLUMN_ENUM /* stored by name */
} off_column_type;

typedef struct off_column {
    const char *name;
    off_column_type type;
    int offset;              /* within an off_row */
    const char *declaration; /* SQL that follows the name */
    const char *const *names;
    int name_count;
} off_column;

typedef struct off_table {
    const char *name;
    const off_column *columns;
    int column_count;
    int32_t max_rows;
    bool optional; /* a file without it reads as if it had no rows */
} off_table;

/* In the order of reading: a table refers only to earlier ones. */
typedef enum off_table_id {
    OFF_TABLE_PROFILE,
    OFF_TABLE_LINKS,
    OFF_TABLE_MODEL,
    OFF_TABLE_MODULES,
    OFF_TABLE_TICKS,
    OFF_TABLE_BUFFERS,
    OFF_TABLE_USES,
    OFF_TABLE_RECIPES,
    OFF_TABLE_SOURCES,
    OFF_TABLE_CANDIDATES,
    OFF_TABLE_RANKS,
    OFF_TABLE_CALLS,
    OFF_TABLE_RESULTS,
    OFF_TABLE_EARLY,
    OFF_TABLE_HOST,
    OFF_TABLE_IN_FILES,
    OFF_TABLE_CHECKSUMS,
    OFF_TABLES
} off_table_id;

extern const off_table off_tables[OFF_TABLES];

/* Views for people. The reader never runs them. */
extern const char off_views_sql[];

/* One row of any table. */
typedef union off_row {
    off_profile profile; /* its scalars and texts only */
    struct {
        off_tier tier;
        off_direction direction;
        double bytes_per_s, duplex_bytes_per_s, latency_s, compute_s_per_byte;
    } link;
    struct {
        int32_t id;
        char *line;
    } model;
    struct {
        int32_t id;
        off_module is;
    } module;
    struct {
        int32_t id;
        off_tick is;
        off_interval interval;
    } tick;
    struct {
        int32_t id, module;
        off_buffer is;
    } buffer;
    struct {
        int32_t buffer;
        off_use is;
    } use;
    struct {
        int32_t buffer;
        off_recipe is;
    } recipe;
    struct {
        int32_t buffer, is;
    } source;
    struct {
        int32_t buffer;
    } listed; /* of a table that only lists buffers */
    off_candidate candidate;
    off_rank rank;
    struct {
        int32_t id, tick;
    } call;
    struct {
        off_table_id table;
        int64_t value;
    } checksum;
} off_row;

/* The value of any column but a text or a real. */
int64_t off_row_integer(const off_row *row, const off_column *column);

/* Extends a table's checksum, which starts at 0, by a row. It covers values, not pages, so VACUUM keeps it. */
int64_t off_row_checksum(int64_t checksum, const off_table *table, const off_row *row);

#endif
