#include "profiler/store/schema.h"

#include "base/array.h"

#include <string.h>

_Static_assert(sizeof(off_phase) == sizeof(int32_t), "enumerations are copied as int32_t");

#define COLUMN(name, type, field, declaration)                                                                         \
    { name, OFF_COLUMN_##type, offsetof(off_row, field), declaration, NULL, 0 }
#define ID(field) COLUMN("id", INT32, field, "INTEGER PRIMARY KEY")
#define INTEGER(name, type, field) COLUMN(name, type, field, "INTEGER NOT NULL")
#define REAL(name, field) COLUMN(name, REAL, field, "REAL NOT NULL")
#define TEXT(name, field) COLUMN(name, TEXT, field, "TEXT NOT NULL")
#define ENUM(name, field, names, count)                                                                                \
    { name, OFF_COLUMN_ENUM, offsetof(off_row, field), "TEXT NOT NULL", names, count }

static const char *const direction_names[OFF_DIRECTIONS] = {"out", "in"};
static const char *const summed_table_names[OFF_TABLE_CHECKSUMS] = {
    "profile", "links",           "model", "modules", "ticks",   "buffers",          "uses", "recipes",
    "sources", "host_candidates", "ranks", "calls",   "results", "early_candidates", "host", "in_files"};

static const off_column profile_columns[] = {
    ENUM("device", profile.step.device, off_device_names, OFF_DEVICE_KINDS),
    TEXT("device_name", profile.device_name),
    TEXT("clock", profile.clock),
    TEXT("command", profile.command),
    TEXT("framework", profile.framework),
    INTEGER("timed_steps", INT32, profile.timed_steps),
    INTEGER("base_bytes", INT64, profile.step.base_bytes),
    INTEGER("slack_bytes", INT64, profile.step.slack_bytes),
    INTEGER("setup_bytes", INT64, profile.step.setup_bytes),
    INTEGER("device_free_bytes", INT64, profile.device_free_bytes),
    INTEGER("host_free_bytes", INT64, profile.host_free_bytes),
    INTEGER("disk_free_bytes", INT64, profile.disk_free_bytes),
};

static const off_column link_columns[] = {
    ENUM("tier", link.tier, off_tier_names, OFF_TIERS),
    ENUM("direction", link.direction, direction_names, OFF_DIRECTIONS),
    REAL("bytes_per_s", link.bytes_per_s),
    REAL("duplex_bytes_per_s", link.duplex_bytes_per_s),
    REAL("latency_s", link.latency_s),
    REAL("compute_s_per_byte", link.compute_s_per_byte),
};

static const off_column model_columns[] = {
    ID(model.id),
    TEXT("parameter", model.line),
};

static const off_column module_columns[] = {
    ID(module.id),
    TEXT("name", module.is.name),
    TEXT("class", module.is.class_name),
    COLUMN("parent", INDEX, module.is.parent, "INTEGER REFERENCES modules"),
};

static const off_column tick_columns[] = {
    ID(tick.id),
    ENUM("kind", tick.is.kind, off_tick_kind_names, OFF_TICK_KINDS),
    TEXT("label", tick.is.label),
    ENUM("phase", tick.interval.phase, off_phase_names, OFF_PHASES),
    COLUMN("module", INDEX, tick.interval.module, "INTEGER REFERENCES modules"),
    REAL("compute_s", tick.interval.compute_s),
    REAL("host_s", tick.interval.host_s),
    INTEGER("syncs", BOOL, tick.interval.syncs),
    INTEGER("unmanaged_bytes", INT64, tick.is.unmanaged_bytes),
    INTEGER("growth_bytes", INT64, tick.is.growth_bytes),
    INTEGER("input_bytes", INT64, tick.is.input_bytes),
};

static const off_column buffer_columns[] = {
    ID(buffer.id),
    ENUM("kind", buffer.is.kind, off_buffer_kind_names, OFF_BUFFER_KINDS),
    TEXT("name", buffer.is.name),
    COLUMN("module", INDEX, buffer.module, "INTEGER REFERENCES modules"),
    INTEGER("size_bytes", INT64, buffer.is.size_bytes),
    COLUMN("born", INDEX, buffer.is.born, "INTEGER REFERENCES ticks"),
    INTEGER("span", INT32, buffer.is.span),
};

static const off_column use_columns[] = {
    COLUMN("buffer", INT32, use.buffer, "INTEGER NOT NULL REFERENCES buffers"),
    COLUMN("first_tick", INT32, use.is.first, "INTEGER NOT NULL REFERENCES ticks"),
    COLUMN("last_tick", INT32, use.is.last, "INTEGER NOT NULL REFERENCES ticks"),
    INTEGER("writes", BOOL, use.is.writes),
};

static const off_column recipe_columns[] = {
    COLUMN("buffer", INT32, recipe.buffer, "INTEGER PRIMARY KEY REFERENCES buffers"),
    INTEGER("lead_ticks", INT32, recipe.is.lead_ticks),
    INTEGER("due_ticks", INT32, recipe.is.due_ticks),
    INTEGER("scratch_bytes", INT64, recipe.is.scratch_bytes),
    REAL("compute_s", recipe.is.compute_s),
    REAL("host_s", recipe.is.host_s),
};

static const off_column source_columns[] = {
    COLUMN("buffer", INT32, source.buffer, "INTEGER NOT NULL REFERENCES recipes"),
    COLUMN("source", INT32, source.is, "INTEGER NOT NULL REFERENCES buffers"),
};

static const off_column candidate_columns[] = {
    COLUMN("buffer", INT32, candidate.buffer, "INTEGER PRIMARY KEY REFERENCES buffers"),
    COLUMN("tick", INT32, candidate.tick, "INTEGER NOT NULL REFERENCES ticks"),
    ENUM("way", candidate.way, off_host_way_names, OFF_HOST_WAYS),
    INTEGER("value_bytes", INT32, candidate.value_bytes),
    REAL("bytes_per_s", candidate.bytes_per_s),
    INTEGER("clipped", BOOL, candidate.clipped),
};

static const off_column rank_columns[] = {
    COLUMN("rank", INT32, rank.rank, "INTEGER PRIMARY KEY"),
    INTEGER("world_size", INT32, rank.world_size),
    INTEGER("local_ranks", INT32, rank.local_ranks),
    INTEGER("ticks", INT32, rank.tick_count),
    INTEGER("departs", BOOL, rank.departs),
    INTEGER("peak_bytes", INT64, rank.peak_bytes),
    INTEGER("activation_bytes", INT64, rank.kind_bytes[OFFRT_ACTIVATION]),
    INTEGER("parameter_bytes", INT64, rank.kind_bytes[OFFRT_PARAMETER]),
    INTEGER("gradient_bytes", INT64, rank.kind_bytes[OFFRT_GRADIENT]),
    INTEGER("state_bytes", INT64, rank.kind_bytes[OFFRT_STATE]),
    INTEGER("bucket_bytes", INT64, rank.bucket_bytes),
    INTEGER("gathered_bytes", INT64, rank.gathered_bytes),
    REAL("compute_s", rank.compute_s),
    REAL("out_bytes_per_s", rank.bytes_per_s[OFF_OUT]),
    REAL("in_bytes_per_s", rank.bytes_per_s[OFF_IN]),
};

static const off_column call_columns[] = {
    ID(call.id),
    COLUMN("tick", INT32, call.tick, "INTEGER NOT NULL REFERENCES ticks"),
};

static const off_column result_columns[] = {
    COLUMN("buffer", INT32, listed.buffer, "INTEGER PRIMARY KEY REFERENCES recipes"),
};

static const off_column early_columns[] = {
    COLUMN("buffer", INT32, candidate.buffer, "INTEGER PRIMARY KEY REFERENCES buffers"),
    COLUMN("tick", INT32, candidate.tick, "INTEGER NOT NULL REFERENCES ticks"),
    INTEGER("clipped", BOOL, candidate.clipped),
};

static const off_column host_columns[] = {
    REAL("python_s", profile.step.python_s),
};

static const off_column in_file_columns[] = {
    COLUMN("buffer", INT32, listed.buffer, "INTEGER PRIMARY KEY REFERENCES buffers"),
};

static const off_column checksum_columns[] = {
    ENUM("table_name", checksum.table, summed_table_names, OFF_TABLE_CHECKSUMS),
    INTEGER("checksum", INT64, checksum.value),
};

const off_table off_tables[OFF_TABLES] = {
    {"profile", profile_columns, OFF_COUNT(profile_columns), 1, false},
    {"links", link_columns, OFF_COUNT(link_columns), (OFF_TIERS * OFF_DIRECTIONS), false},
    {"model", model_columns, OFF_COUNT(model_columns), OFF_MAX_BUFFERS, false},
    {"modules", module_columns, OFF_COUNT(module_columns), OFF_MAX_MODULES, false},
    {"ticks", tick_columns, OFF_COUNT(tick_columns), OFF_MAX_TICKS, false},
    {"buffers", buffer_columns, OFF_COUNT(buffer_columns), OFF_MAX_BUFFERS, false},
    {"uses", use_columns, OFF_COUNT(use_columns), OFF_MAX_USES, false},
    {"recipes", recipe_columns, OFF_COUNT(recipe_columns), OFF_MAX_BUFFERS, true},
    {"sources", source_columns, OFF_COUNT(source_columns), OFF_MAX_SOURCES, true},
    {"host_candidates", candidate_columns, OFF_COUNT(candidate_columns), OFF_MAX_BUFFERS, true},
    {"ranks", rank_columns, OFF_COUNT(rank_columns), OFF_MAX_RANKS, true},
    {"calls", call_columns, OFF_COUNT(call_columns), OFF_MAX_CALLS, true},
    {"results", result_columns, OFF_COUNT(result_columns), OFF_MAX_BUFFERS, true},
    {"early_candidates", early_columns, OFF_COUNT(early_columns), OFF_MAX_BUFFERS, true},
    {"host", host_columns, OFF_COUNT(host_columns), 1, true},
    {"in_files", in_file_columns, OFF_COUNT(in_file_columns), OFF_MAX_BUFFERS, true},
    {"checksums", checksum_columns, OFF_COUNT(checksum_columns), OFF_TABLE_CHECKSUMS, false},
};

/* Running sums over births and deaths: joining every tick to every buffer would take minutes on a large model. */
const char off_views_sql[] =
    "CREATE VIEW memory AS\n"
    "WITH step(length) AS (SELECT count(*) FROM ticks),\n"
    "changes(tick, kind, bytes) AS (\n"
    "  SELECT id, NULL, 0 FROM ticks\n"
    "  UNION ALL SELECT coalesce(born, 0), kind, size_bytes FROM buffers\n"
    "  UNION ALL SELECT 0, kind, size_bytes FROM buffers, step WHERE born + span >= length\n"
    "  UNION ALL SELECT (born + span) % length, kind, -size_bytes FROM buffers, step WHERE born IS NOT NULL\n"
    "  UNION ALL SELECT born + 1, kind, -size_bytes FROM buffers JOIN results ON buffer = id\n"
    "  UNION ALL SELECT born + span - 1, kind, size_bytes FROM buffers JOIN results ON buffer = id),\n"
    "alive AS (\n"
    "  SELECT tick,\n"
    "    sum(sum(bytes * (kind IS 'activation'))) OVER running AS activation_bytes,\n"
    "    sum(sum(bytes * (kind IS 'parameter'))) OVER running AS parameter_bytes,\n"
    "    sum(sum(bytes * (kind IS 'gradient'))) OVER running AS gradient_bytes,\n"
    "    sum(sum(bytes * (kind IS 'state'))) OVER running AS state_bytes\n"
    "  FROM changes GROUP BY tick WINDOW running AS (ORDER BY tick))\n"
    "SELECT alive.*, unmanaged_bytes,\n"
    "  activation_bytes + parameter_bytes + gradient_bytes + state_bytes + unmanaged_bytes\n"
    "    + base_bytes + slack_bytes AS total_bytes\n"
    "FROM alive JOIN ticks ON ticks.id = tick, profile;";

int64_t off_row_integer(const off_row *row, const off_column *column) {
    const void *field = (const char *)row + column->offset;
    if (column->type == OFF_COLUMN_BOOL)
        return *(const bool *)field;
    if (column->type == OFF_COLUMN_INT64)
        return *(const int64_t *)field;
    int32_t value;
    memcpy(&value, field, sizeof value);
    return value;
}

/* A round of FNV-1a over a whole word. It catches accidents and edits; it is no signature. */
static uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word ^ 0xcbf29ce484222325U) * 0x100000001b3U;
    return sum ^ sum >> 32;
}

static uint64_t mix_text(uint64_t sum, const char *text) {
    for (; *text; text++)
        sum = mix(sum, (unsigned char)*text);
    return mix(sum, 0);
}

static uint64_t mix_real(uint64_t sum, double value) {
    uint64_t bits = 0;
    if (value != 0) /* SQLite drops the sign of a zero. */
        memcpy(&bits, &value, sizeof bits);
    return mix(sum, bits);
}

int64_t off_row_checksum(int64_t checksum, const off_table *table, const off_row *row) {
    uint64_t sum = (uint64_t)checksum;
    for (int c = 0; c < table->column_count; c++) {
        const off_column *column = &table->columns[c];
        const void *field = (const char *)row + column->offset;
        if (column->type == OFF_COLUMN_TEXT)
            sum = mix_text(sum, *(char *const *)field);
        else if (column->type == OFF_COLUMN_REAL)
            sum = mix_real(sum, *(const double *)field);
        else
            sum = mix(sum, (uint64_t)off_row_integer(row, column));
    }
    return (int64_t)sum;
}
