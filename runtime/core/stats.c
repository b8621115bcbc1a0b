#include "runtime/core/runtime.h"

#include "base/numbers.h"
#include "runtime/core/timeline.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>

void off_warn(offrt *rt, off_warning warning, const char *format, ...) {
    if ((rt->stats.warned & warning) || !rt->client.warn)
        return;
    rt->stats.warned |= warning;
    char message[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    rt->client.warn(rt->client.user, message);
}

/* The first step has no start, and the second still finds its caches cold. */
#define UNTIMED_STEPS 2

void off_stats_end_step(offrt *rt) {
    off_stats *stats = &rt->stats;
    int64_t now_ns = off_now_ns();
    bool repeats = rt->progress.repeats;
    if (!repeats && ++stats->steps > UNTIMED_STEPS && !rt->progress.untimed) {
        rt->schedule.timed_steps++;
        rt->schedule.timed_ns += now_ns - stats->step_began_ns;
    }
    stats->step_began_ns = now_ns;
    rt->progress = (off_progress){.untimed = repeats};
}

int64_t off_stats_steps(const offrt *rt) {
    return rt->stats.steps + (rt->mode->step_is_open && rt->mode->step_is_open(rt));
}

static json_t *bytes_by_kind(const off_stats *stats, off_direction direction) {
    json_t *object = json_object();
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        json_object_set_new(object, off_buffer_kind_names[kind], json_integer(stats->moved_bytes[kind][direction]));
    return object;
}

static json_t *steps_by_cause(const off_stats *stats) {
    json_t *object = json_object();
    for (int cause = 0; cause < OFF_CAUSES; cause++)
        if (stats->steps_by_cause[cause])
            json_object_set_new(object, off_cause_name(cause), json_integer(stats->steps_by_cause[cause]));
    return object;
}

char *offrt_stats(offrt *rt) {
    const off_stats *stats = &rt->stats;
    off_stalls stalls = rt->device->ops->stalls(rt->device);
    int64_t timed_steps = rt->schedule.timed_steps;
    off_guard_used_bytes(rt);
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"device", json_string(off_device_names[rt->device->kind])},
        {"limit_bytes", json_integer(rt->plan.limit_bytes)},
        {"predicted_peak_bytes", json_integer(rt->plan.predicted_peak_bytes)},
        {"measured_peak_bytes", json_integer(stats->peak_bytes)},
        {"predicted_step_s", json_real(rt->plan.predicted_step_s)},
        {"measured_step_s",
         timed_steps > 0 ? json_real(off_seconds(rt->schedule.timed_ns) / (double)timed_steps) : json_null()},
        {"steps", json_integer(off_stats_steps(rt))},
        {"steps_off_plan", json_integer(stats->steps_left)},
        {"steps_off_plan_by_cause", steps_by_cause(stats)},
        {"stored_bytes", bytes_by_kind(stats, OFF_OUT)},
        {"fetched_bytes", bytes_by_kind(stats, OFF_IN)},
        {"recomputed_bytes", json_integer(stats->recomputed_bytes)},
        {"stalls", json_integer(stalls.count)},
        {"stall_s", json_real(stalls.seconds)},
        {"unplanned_stores", json_integer(stats->unplanned_store_count)},
        {"unplanned_fetches", json_integer(stats->unplanned_fetch_count)},
        {"buffers_shed", json_integer(stats->shed_count)},
        {"releases_refused", json_integer(stats->stayed_count)},
        {"allocations_short", json_integer(stats->lack_count)},
        {"host_bytes", json_integer(rt->homes[OFF_TIER_HOST].size_bytes)},
        {"disk_bytes", json_integer(rt->homes[OFF_TIER_DISK].size_bytes)},
        {"file_bytes", json_integer(rt->origin_bytes)},
    };
    json_t *object = json_object();
    int failures = 0;
    for (size_t i = 0; i < OFF_COUNT(fields); i++)
        failures += json_object_set_new(object, fields[i].key, fields[i].value) != 0;
    if (rt->mode->counts_jumps)
        failures += json_object_set_new(object, "jumps", json_integer(stats->jump_count)) != 0;
    if (rt->keeps_timeline)
        failures += json_object_set_new(object, "timeline", rt->timeline ? off_timeline_json(rt) : json_null()) != 0;
    size_t layout = rt->keeps_timeline ? JSON_COMPACT : JSON_INDENT(2);
    char *text = failures ? NULL : json_dumps(object, layout | JSON_REAL_PRECISION(6));
    json_decref(object);
    return text;
}
