#include "report/measured.h"

#include "base/size.h"
#include "plans/outline.h"

#include <math.h>
#include <stdio.h>

#define MOST_NS (OFF_MAX_SECONDS * 1e9)
/* The statistics round times to six digits. */
#define SAME_TIME 1e-5
#define MOST_ROWS (1 << 20) /* a run keeps a quarter of that */

/* Each reader gives NULL, or the key at fault. Whole numbers may be written as reals, as other tools rewrite them. */

static bool read_number(const json_t *value, double least, double most, double *out) {
    *out = json_number_value(value);
    return json_is_number(value) && *out >= least && *out <= most;
}

static bool read_whole(const json_t *value, int64_t least, int64_t most, int64_t *out) {
    double number;
    bool valid = read_number(value, (double)least, (double)most, &number) && number == floor(number);
    *out = valid ? (int64_t)number : 0;
    return valid;
}

static bool read_time(const json_t *value, double least_s, double most_s, double *out_s) {
    bool valid = read_number(value, 0, MOST_NS, out_s);
    *out_s *= 1e-9;
    return valid && *out_s >= least_s && *out_s <= most_s;
}

static int read_name(const json_t *value, const char *const *names, int count) {
    return json_is_string(value) ? off_name_index(names, count, json_string_value(value)) : -1;
}

static bool read_visit(const json_t *row, double least_s, double most_s, off_visit *out) {
    int64_t tick;
    *out = (off_visit){0};
    if (!read_whole(json_array_get(row, 0), 0, OFF_MAX_TICKS, &tick))
        return false;
    out->tick = (int32_t)tick;
    return read_time(json_array_get(row, 1), least_s, most_s, &out->at_s) &&
           (json_array_size(row) < 3 || read_whole(json_array_get(row, 2), 0, OFF_MAX_BYTES, &out->used_bytes));
}

static bool read_span(const json_t *row, off_span *out) {
    int kind = read_name(json_array_get(row, 0), off_action_names, OFF_ACTION_KINDS);
    int tier = kind == OFF_RECOMPUTE ? OFF_TIER_HOST : read_name(json_array_get(row, 4), off_tier_names, OFF_TIERS);
    int64_t buffer;
    if (kind < 0 || kind == OFF_RELEASE || kind == OFF_DROP || tier < 0 ||
        !read_whole(json_array_get(row, 1), -1, OFF_MAX_BUFFERS, &buffer))
        return false;
    *out = (off_span){.kind = (off_action_kind)kind, .buffer = (int32_t)buffer, .tier = (off_tier)tier};
    return read_time(json_array_get(row, 2), 0, INFINITY, &out->start_s) &&
           read_time(json_array_get(row, 3), out->start_s, INFINITY, &out->end_s);
}

static const char *read_timeline(const json_t *timeline, off_measured *out) {
    int clock = read_name(json_object_get(timeline, "clock"), (const char *const[]){"host", "gpu"}, 2);
    out->gpu_clock = clock == 1;
    out->course.timed = true;
    if (clock < 0)
        return "timeline.clock";
    if (!read_whole(json_object_get(timeline, "step"), 1, OFF_MAX_BYTES, &out->course_step))
        return "timeline.step";
    return read_time(json_object_get(timeline, "step_ns"), 0, INFINITY, &out->course.step_s) ? NULL
                                                                                             : "timeline.step_ns";
}

static const char *read_figures(const json_t *top, off_measured *out) {
    const struct {
        const char *key;
        int64_t *value;
    } wholes[] = {{"measured_peak_bytes", &out->peak_bytes},
                  {"limit_bytes", &out->limit_bytes},
                  {"predicted_peak_bytes", &out->predicted_peak_bytes},
                  {"steps", &out->steps},
                  {"steps_off_plan", &out->steps_off_plan}};
    for (size_t w = 0; w < OFF_COUNT(wholes); w++)
        if (!read_whole(json_object_get(top, wholes[w].key), 0, OFF_MAX_BYTES, wholes[w].value))
            return wholes[w].key;
    const json_t *rank = json_object_get(top, "rank");
    if (rank && !read_whole(json_object_get(top, "world_size"), 1, INT32_MAX, &out->world_size))
        return "world_size";
    if (rank && !read_whole(rank, 0, out->world_size - 1, &out->rank))
        return "rank";
    if (!read_number(json_object_get(top, "predicted_step_s"), 0, INFINITY, &out->predicted_step_s))
        return "predicted_step_s";
    const json_t *step = json_object_get(top, "measured_step_s");
    return json_is_null(step) || read_number(step, 0, OFF_MAX_SECONDS, &out->step_s) ? NULL : "measured_step_s";
}

static offrt_status wrong(const off_scanner *s, const char *key) {
    return off_fail(s->err, OFFRT_INVALID, "%s: '%s' is missing or wrong; %s", s->path, key, s->remedy);
}

/* Outlines an object, and gives `read` its small values. Any other is left in the file, and stands there as false. */
static offrt_status read_object(off_scanner *s, size_t at, const char *(*read)(const json_t *, off_measured *),
                                off_outline *outline, off_measured *out) {
    OFF_TRY(off_outline_object(s, at, outline));
    json_t *object = json_object(), *value;
    offrt_status status = OFFRT_OK;
    for (const off_member *m = outline->members; !status && m < outline->members + outline->count; m++) {
        status = off_scan_decode(s, m->value, OFF_SMALL_VALUE_BYTES, &value);
        if (!status && json_object_set_new_nocheck(object, m->key, value ? value : json_false()) != 0)
            status = off_no_memory(s->err);
    }
    const char *fault = status ? NULL : read(object, out);
    json_decref(object);
    return fault ? wrong(s, fault) : status;
}

static bool add_visit(const json_t *row, off_course *course) {
    off_visit *visit = &course->visits.items[course->visits.count];
    return read_visit(row, course->visits.count++ ? visit[-1].at_s : 0, course->step_s, visit);
}

static bool add_span(const json_t *row, off_course *course) {
    return read_span(row, &course->spans.items[course->spans.count++]);
}

static offrt_status read_rows(off_scanner *s, off_extent list, const char *key,
                              bool (*add)(const json_t *, off_course *), off_course *course) {
    off_extent item = {0};
    for (int32_t i = 0; i < list.count; i++) {
        json_t *row;
        OFF_TRY(off_outline_next(s, list, &item));
        OFF_TRY(off_scan_decode(s, item, OFF_SMALL_VALUE_BYTES, &row));
        bool valid = add(row, course);
        json_decref(row);
        if (!valid)
            return wrong(s, key);
    }
    return OFFRT_OK;
}

static offrt_status read_course(off_scanner *s, off_outline *timeline, off_course *course) {
    const off_member *ticks = off_outline_find(timeline, "ticks"), *spans = off_outline_find(timeline, "spans");
    if (!ticks || !ticks->value.count || ticks->value.count > MOST_ROWS)
        return wrong(s, "timeline.ticks");
    if (!spans || spans->value.first != '[' || spans->value.count > MOST_ROWS)
        return wrong(s, "timeline.spans");
    if (!off_array_reserve(&course->visits.items, &course->visits.capacity, (size_t)ticks->value.count,
                           sizeof(off_visit)) ||
        !off_array_reserve(&course->spans.items, &course->spans.capacity, (size_t)spans->value.count + 1,
                           sizeof(off_span)))
        return off_no_memory(s->err);
    OFF_TRY(read_rows(s, ticks->value, "timeline.ticks", add_visit, course));
    return read_rows(s, spans->value, "timeline.spans", add_span, course);
}

static offrt_status read_file(off_scanner *s, off_measured *out) {
    off_outline outline;
    OFF_TRY(read_object(s, s->at, read_figures, &outline, out));
    bool ends = off_scan_peek(s) == EOF;
    s->mark = s->at;
    if (!ends)
        return off_scan_fail(s, "text follows the end of the statistics");
    const off_member *timeline = off_outline_find(&outline, "timeline");
    if (!timeline || timeline->value.first == 'n') /* null */
        return OFFRT_OK;
    if (timeline->value.first != '{')
        return wrong(s, "timeline");
    OFF_TRY(read_object(s, timeline->value.at, read_timeline, &outline, out));
    return read_course(s, &outline, &out->course);
}

offrt_status off_measured_read(const char *path, off_measured *out, offrt_error *err) {
    *out = (off_measured){0};
    off_scanner scanner = {.path = path, .remedy = "give the file that `offplan run --stats` wrote", .err = err};
    offrt_status status = off_scan_open(&scanner);
    if (!status && off_scan_peek(&scanner) != '{')
        status = off_fail(err, OFFRT_INVALID, "%s is not a JSON object in UTF-8; %s", path, scanner.remedy);
    if (!status)
        status = read_file(&scanner, out);
    off_scan_close(&scanner);
    if (status)
        off_course_free(&out->course);
    return status;
}

offrt_status off_measured_check(const off_measured *measured, const off_plan *plan, offrt_error *err) {
    if (measured->limit_bytes != plan->limit_bytes || measured->predicted_peak_bytes != plan->predicted_peak_bytes ||
        fabs(measured->predicted_step_s - plan->predicted_step_s) > SAME_TIME * plan->predicted_step_s)
        return off_fail(err, OFFRT_MISMATCH,
                        "the run followed another plan, with a limit of %lld bytes, a peak of %lld and a step of %g s, "
                        "where this one has %lld, %lld and %g s",
                        (long long)measured->limit_bytes, (long long)measured->predicted_peak_bytes,
                        measured->predicted_step_s, (long long)plan->limit_bytes, (long long)plan->predicted_peak_bytes,
                        plan->predicted_step_s);
    const off_course *course = &measured->course;
    bool known = true;
    for (size_t v = 0; v < course->visits.count; v++)
        known &= course->visits.items[v].tick < plan->step.tick_count;
    for (size_t s = 0; s < course->spans.count; s++)
        known &= course->spans.items[s].buffer < plan->step.buffer_count;
    return known ? OFFRT_OK : off_fail(err, OFFRT_MISMATCH, "the run has ticks or buffers that this plan lacks");
}
