#include "runtime/core/timeline.h"

#include "base/numbers.h"

#include <stdlib.h>

#define MOST_ROWS (1 << 18) /* ticks and spans in a step; a longer step has no timeline */
#define MEMORY_SAMPLES(rt) ((rt)->device->kind == OFF_DEVICE_CUDA ? 64 : 256) /* PyTorch takes 100 us to give one */
#define STEPS_APART 16
/* Two of a GPU's events lie a few microseconds apart even with nothing between them. */
#define SHORTEST_WAIT_NS 20000

/* The device fills the times in later, and leaves any that it loses at 0. */
typedef struct tick_row {
    int32_t tick;
    int64_t at_ns, used_bytes;
} tick_row;

typedef struct span_row {
    uint8_t kind, tier;
    int32_t slot;
    int64_t ns[2];
} span_row;

typedef struct sheet {
    tick_row *ticks;
    span_row *spans;
    int32_t tick_count, span_count;
    int64_t step, end_ns; /* step counts from 1; 0 if the sheet is empty */
} sheet;

struct off_run_timeline {
    sheet sheets[2];
    sheet *kept, *open; /* `open` is NULL between recorded steps */
    int32_t most_ticks, most_spans;
    int64_t first_step, next_step, failures;
};

off_run_timeline *off_timeline_open(const off_plan *plan, int64_t past_steps) {
    const int32_t *first_action = plan->first_action;
    int64_t ticks = plan->step.tick_count;
    /* A span for each action, and room for every buffer to make one unplanned copy. */
    int64_t spans = (ticks ? first_action[ticks] : 0) + 2 * (int64_t)plan->step.buffer_count;
    off_repeats repeats = off_plan_repeats(plan);
    for (const off_repeat *r = repeats.items; r < repeats.items + repeats.count; r++) {
        ticks += (int64_t)(r->count - 1) * (r->end - r->first);
        spans += (int64_t)(r->count - 1) * (first_action[r->end] - first_action[r->first]);
    }
    bool fits = ticks > 0 && ticks + spans <= MOST_ROWS;
    off_run_timeline *timeline = calloc(1, sizeof *timeline);
    if (!timeline)
        return NULL;
    /* The next step joins the plan, and may create the optimizer's state. */
    timeline->kept = &timeline->sheets[0];
    timeline->first_step = timeline->next_step = fits ? past_steps + 2 : INT64_MAX;
    for (sheet *s = timeline->sheets; fits && s < timeline->sheets + 2; s++) {
        timeline->most_ticks = (int32_t)ticks;
        timeline->most_spans = (int32_t)spans;
        s->ticks = calloc((size_t)ticks, sizeof *s->ticks);
        s->spans = calloc((size_t)spans + 1, sizeof *s->spans);
        if (!s->ticks || !s->spans) {
            off_timeline_free(timeline);
            return NULL;
        }
    }
    return timeline;
}

offrt_status offrt_keep_timeline(offrt *rt, offrt_error *err) {
    rt->keeps_timeline = true;
    if (rt->timeline || rt->in_force == OFF_NO_PLAN)
        return OFFRT_OK;
    return (rt->timeline = off_timeline_open(&rt->plan, 0)) ? OFFRT_OK : off_no_memory(err);
}

/* Never the very next step, in which copies from this one still land. The pause varies, so that a script which leaves
 * the plan at regular times is caught on it. */
static void give_up(off_run_timeline *timeline) {
    timeline->next_step = timeline->open->step + 2 + timeline->failures++ % 2;
    timeline->open = NULL;
}

static void forget_stamps(offrt *rt, const sheet *s) {
    rt->device->ops->forget_stamps(rt->device, s->ticks, (size_t)s->tick_count * sizeof *s->ticks);
    rt->device->ops->forget_stamps(rt->device, s->spans, (size_t)s->span_count * sizeof *s->spans);
    rt->device->ops->forget_stamps(rt->device, &s->end_ns, sizeof s->end_ns);
}

void off_timeline_abandon(offrt *rt, const off_run_timeline *timeline) {
    for (int s = 0; timeline && s < 2; s++)
        forget_stamps(rt, &timeline->sheets[s]);
}

static void start_sheet(offrt *rt, int64_t step) {
    off_run_timeline *timeline = rt->timeline;
    sheet *s = timeline->open = &timeline->sheets[timeline->kept == timeline->sheets];
    forget_stamps(rt, s);
    *s = (sheet){.ticks = s->ticks, .spans = s->spans, .step = step};
}

/* The second step still finds its caches cold, so it only stands in until the fourth. */
static void keep_sheet(offrt *rt) {
    off_run_timeline *timeline = rt->timeline;
    sheet *s = timeline->kept = timeline->open;
    rt->device->ops->stamp(rt->device, &s->end_ns);
    timeline->next_step = s->step + (s->step == timeline->first_step ? 2 : STEPS_APART);
    timeline->open = NULL;
}

void off_timeline_tick(offrt *rt, int32_t tick) {
    off_run_timeline *timeline = rt->timeline;
    if (!timeline)
        return;
    int64_t step = rt->stats.steps + 1;
    if (timeline->open && timeline->open->step < step)
        keep_sheet(rt);
    if (!timeline->open && tick == 0 && step >= timeline->next_step)
        start_sheet(rt, step);
    sheet *s = timeline->open;
    if (!s)
        return;
    if (tick == OFF_NO_TICK || s->tick_count == timeline->most_ticks) {
        give_up(timeline);
        return;
    }
    tick_row *row = &s->ticks[s->tick_count];
    *row = (tick_row){.tick = tick};
    rt->device->ops->stamp(rt->device, &row->at_ns);
    if (s->tick_count++ % (1 + (timeline->most_ticks - 1) / MEMORY_SAMPLES(rt)) == 0)
        row->used_bytes = off_guard_used_bytes(rt);
}

static int64_t *add_span(offrt *rt, const offrt_buffer *buffer, off_action_kind kind) {
    sheet *s = rt->timeline->open;
    if (s->span_count == rt->timeline->most_spans) {
        give_up(rt->timeline);
        return NULL;
    }
    span_row *row = &s->spans[s->span_count++];
    *row = (span_row){.kind = (uint8_t)kind, .tier = (uint8_t)buffer->home.region.tier, .slot = buffer->slot};
    return row->ns;
}

static bool is_open(const offrt *rt) {
    return rt->timeline && rt->timeline->open;
}

int64_t *off_timeline_copy(offrt *rt, const offrt_buffer *buffer, off_direction direction) {
    return is_open(rt) ? add_span(rt, buffer, direction == OFF_OUT ? OFF_STORE : OFF_FETCH) : NULL;
}

int64_t *off_timeline_begin(offrt *rt, const offrt_buffer *buffer, off_action_kind kind) {
    if (!is_open(rt))
        return NULL;
    int64_t *span_ns = add_span(rt, buffer, kind);
    if (span_ns)
        rt->device->ops->stamp(rt->device, &span_ns[0]);
    return span_ns;
}

void off_timeline_end(offrt *rt, int64_t *span_ns) {
    if (span_ns)
        rt->device->ops->stamp(rt->device, &span_ns[1]);
}

/* Each of these frees its list, and returns NULL, if memory runs out. */

static json_t *append(json_t *list, json_t *row) {
    if (json_array_append_new(list, row) == 0)
        return list;
    json_decref(list);
    return NULL;
}

/* Ticks on different streams of a GPU may be reached out of order. */
static json_t *list_ticks(const sheet *s, int64_t start_ns) {
    json_t *list = json_array();
    json_int_t at_ns = 0;
    for (const tick_row *row = s->ticks; list && row < s->ticks + s->tick_count; row++) {
        if (!row->at_ns)
            continue;
        at_ns = off_max(at_ns, off_min(row->at_ns, s->end_ns) - start_ns);
        list = append(list, row->used_bytes ? json_pack("[iII]", row->tick, at_ns, (json_int_t)row->used_bytes)
                                            : json_pack("[iI]", row->tick, at_ns));
    }
    return list;
}

static json_t *list_spans(const sheet *s, int64_t start_ns) {
    json_t *list = json_array();
    for (const span_row *row = s->spans; list && row < s->spans + s->span_count; row++) {
        if (!row->ns[0] || row->ns[1] - row->ns[0] < (row->kind == OFF_WAIT ? SHORTEST_WAIT_NS : 0))
            continue;
        json_int_t from_ns = off_max(row->ns[0] - start_ns, 0), to_ns = off_max(row->ns[1] - start_ns, 0);
        const char *name = off_action_names[row->kind];
        list = append(list, row->kind == OFF_RECOMPUTE
                                ? json_pack("[siII]", name, row->slot, from_ns, to_ns)
                                : json_pack("[siIIs]", name, row->slot, from_ns, to_ns, off_tier_names[row->tier]));
    }
    return list;
}

json_t *off_timeline_json(offrt *rt) {
    const sheet *s = rt->timeline->kept;
    rt->device->ops->read_stamps(rt->device);
    int64_t start_ns = s->step ? s->ticks[0].at_ns : 0;
    if (!start_ns || s->end_ns < start_ns)
        return json_null();
    return json_pack("{sIsssIsoso}", "step", (json_int_t)s->step, "clock",
                     rt->device->kind == OFF_DEVICE_CUDA ? "gpu" : "host", "step_ns",
                     (json_int_t)(s->end_ns - start_ns), "ticks", list_ticks(s, start_ns), "spans",
                     list_spans(s, start_ns));
}

void off_timeline_free(off_run_timeline *timeline) {
    for (int s = 0; timeline && s < 2; s++) {
        free(timeline->sheets[s].ticks);
        free(timeline->sheets[s].spans);
    }
    free(timeline);
}
