#include "report/fates.h"

#include "report/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A wait for less than this share of the step is rounding. */
#define NOTABLE_STALL 1e-5

typedef struct facts {
    int32_t group;
    long number;
    off_reason reason;
    bool recomputed, relieves;
    double idle, trip_s, stall_s;
} facts;

typedef struct finder {
    const off_subject *subject;
    off_fates *fates;
    facts *facts;        /* by buffer */
    double *elapsed;     /* before each tick, over two steps, since gaps wrap */
    int32_t *over_limit; /* likewise: how many intervals would be over the limit without the plan */
} finder;

off_fate off_fate_of(off_reason reason) {
    return reason < OFF_MOVED_RESULT      ? OFF_KEPT
           : reason < OFF_RECOMPUTED_IDLE ? OFF_MOVED
           : reason < OFF_UPDATED_ON_HOST ? OFF_RECOMPUTED
                                          : OFF_ON_HOST;
}

static void sum_intervals(finder *f) {
    const off_subject *subject = f->subject;
    int32_t ticks = subject->after.step->tick_count;
    for (int32_t t = 0; t < 2 * ticks; t++) {
        f->elapsed[t + 1] =
            f->elapsed[t] + (subject->after.profile ? subject->after.profile->intervals[t % ticks].compute_s : 1);
        f->over_limit[t + 1] =
            f->over_limit[t] + (subject->after.unmoved_bytes[t % ticks] > subject->plan->limit_bytes);
    }
}

/* A gap that spans the repeat lasts through all its rounds. */
static void note_gap(const finder *f, int32_t first, int32_t length, facts *out) {
    const off_plan *plan = f->subject->plan;
    first = off_wrap(first, plan->step.tick_count);
    double idle = f->elapsed[first + length] - f->elapsed[first];
    off_repeats repeats = off_plan_repeats(plan);
    for (const off_repeat *r = repeats.items; r < repeats.items + repeats.count; r++)
        if (off_wrap(r->first - first, plan->step.tick_count) + r->end - r->first <= length)
            idle += (r->count - 1) * (f->elapsed[r->end] - f->elapsed[r->first]);
    out->idle = fmax(out->idle, idle);
    out->relieves |= f->over_limit[first + length] > f->over_limit[first];
}

/* Returns whether there is any. */
static bool note_gaps(const finder *f, const off_buffer *buffer, facts *out) {
    int32_t ticks = f->subject->after.step->tick_count;
    bool idles = !buffer->use_count;
    if (idles)
        note_gap(f, 0, ticks, out);
    for (int32_t u = 0; u < buffer->use_count; u++) {
        int32_t last = buffer->uses[u].last;
        int32_t length = off_wrap(buffer->uses[(u + 1) % buffer->use_count].first - last - 1, ticks);
        if (buffer->born >= 0)
            length = (int32_t)off_min(length, buffer->span - off_wrap(last - buffer->born, ticks) - 1);
        if (length > 0)
            note_gap(f, last + 1, length, out);
        idles |= length > 0;
    }
    return idles;
}

/* To the buffer's own tier, or else to the first that would take it. */
static double trip_s(const off_subject *subject, int32_t b) {
    const off_buffer *buffer = &subject->after.step->buffers[b];
    for (int tier = 0; subject->after.profile && tier < OFF_TIERS; tier++) {
        const off_link *link = &subject->after.profile->links[tier];
        if (off_has_tier(subject->after.profile, (off_tier)tier) && subject->plan->tiers[b] <= tier)
            return off_copy_s(link, OFF_OUT, buffer->size_bytes) + off_copy_s(link, OFF_IN, buffer->size_bytes);
    }
    return 0;
}

static off_reason reason_for(const finder *f, int32_t b, bool idles) {
    const off_buffer *buffer = &f->subject->after.step->buffers[b];
    const facts *known = &f->facts[b];
    if (buffer->updated_on_host)
        return OFF_UPDATED_ON_HOST;
    if (buffer->recipe.by_script)
        return known->recomputed                           ? OFF_RECOMPUTED_BY_SCRIPT
               : f->subject->plan->tiers[b] == OFF_NO_TIER ? OFF_KEPT_RESULT
                                                           : OFF_MOVED_RESULT;
    if (known->recomputed)
        return OFF_RECOMPUTED_IDLE;
    if (f->subject->plan->tiers[b] != OFF_NO_TIER) {
        bool stalls = known->stall_s > NOTABLE_STALL * f->subject->after.course.step_s;
        return !buffer->use_count ? OFF_MOVED_UNUSED : stalls ? OFF_MOVED_STALLS : OFF_MOVED_IDLE;
    }
    if (buffer->size_bytes < OFF_MIN_BUFFER_BYTES)
        return OFF_KEPT_SMALL;
    if (!idles || !known->relieves)
        return idles ? OFF_KEPT_NO_RELIEF : OFF_KEPT_BUSY;
    return known->idle < known->trip_s ? OFF_KEPT_SHORT_GAP : OFF_KEPT_ROOM;
}

static void gather_facts(finder *f) {
    const off_course *course = &f->subject->after.course;
    sum_intervals(f);
    for (size_t s = 0; s < course->spans.count; s++) {
        const off_span *span = &course->spans.items[s];
        f->facts[span->buffer].recomputed |= span->kind == OFF_RECOMPUTE;
        f->facts[span->buffer].stall_s += span->kind == OFF_WAIT ? span->end_s - span->start_s : 0;
    }
    for (int32_t b = 0; b < f->subject->after.step->buffer_count; b++) {
        bool idles = note_gaps(f, &f->subject->after.step->buffers[b], &f->facts[b]);
        f->facts[b].trip_s = trip_s(f->subject, b);
        f->facts[b].reason = reason_for(f, b, idles);
    }
}

/* -1 if memory ran out. */
static int32_t group_of(off_fates *fates, const char *name, size_t length, const char *class_name, long *number) {
    char *pattern = off_name_pattern(name, length, number), key[16 + OFF_TEXT_BYTES];
    int32_t known = pattern ? off_names_add(&fates->patterns, pattern) : -1;
    free(pattern);
    snprintf(key, sizeof key, "%d %s", known, class_name);
    int32_t group = known < 0 ? -1 : off_names_add(&fates->keys, key);
    if (group == (int32_t)fates->groups.count &&
        !OFF_PUSH(fates->groups,
                  (off_fate_group){.pattern = fates->patterns.texts.items[known], .class_name = class_name}))
        return -1;
    return group;
}

/* Without a profile, the names tell: "MODULE#0", "MODULE.weight" and "MODULE.weight:exp_avg". */
static int32_t group_of_buffer(const finder *f, int32_t b, long *number) {
    const off_profile *profile = f->subject->after.profile;
    if (profile && profile->buffer_modules[b] >= 0) {
        const off_module *module = &profile->modules[profile->buffer_modules[b]];
        return group_of(f->fates, module->name, strlen(module->name), module->class_name, number);
    }
    const off_buffer *buffer = &f->subject->after.step->buffers[b];
    const char *end = strrchr(buffer->name, buffer->kind == OFFRT_ACTIVATION ? '#' : '.');
    return group_of(f->fates, buffer->name, end ? (size_t)(end - buffer->name) : 0, "", number);
}

/* Groups are numbered as first seen, so the modules go first to give them the model's order. */
static bool form_groups(finder *f) {
    const off_profile *profile = f->subject->after.profile;
    for (int32_t m = 0; profile && m < profile->module_count; m++) {
        const off_module *module = &profile->modules[m];
        if (group_of(f->fates, module->name, strlen(module->name), module->class_name, NULL) < 0)
            return false;
    }
    for (int32_t b = 0; b < f->subject->after.step->buffer_count; b++) {
        if ((f->facts[b].group = group_of_buffer(f, b, &f->facts[b].number)) < 0)
            return false;
        f->fates->groups.items[f->facts[b].group].total_bytes += f->subject->after.step->buffers[b].size_bytes;
    }
    return true;
}

static bool merge_small_groups(finder *f) {
    off_fates *fates = f->fates;
    int32_t count = (int32_t)fates->groups.count;
    off_ranked *by_size;
    if (!OFF_TAKE(&fates->pool, by_size, count) || !OFF_PUSH(fates->groups, (off_fate_group){.class_name = ""}))
        return false;
    off_fate_group *groups = fates->groups.items;
    for (int32_t g = 0; g < count; g++)
        by_size[g] = (off_ranked){-(double)groups[g].total_bytes, g};
    off_sort_ranked(by_size, count);
    for (int32_t rank = OFF_MOST_GROUPS; rank < count; rank++) {
        groups[count].total_bytes += groups[by_size[rank].item].total_bytes;
        groups[by_size[rank].item].total_bytes = 0;
    }
    for (facts *known = f->facts; known < f->facts + f->subject->after.step->buffer_count; known++)
        if (!groups[known->group].total_bytes) {
            known->group = count;
            known->number = -1;
        }
    return true;
}

static void widen(off_range *range, double value, bool first) {
    *range = first ? (off_range){value, value} : (off_range){fmin(range->least, value), fmax(range->most, value)};
}

static void add_to_row(const finder *f, int32_t b, off_fate_row *row) {
    const off_buffer *buffer = &f->subject->after.step->buffers[b];
    const facts *known = &f->facts[b];
    widen(&row->idle, known->idle, !row->count);
    widen(&row->trip_s, known->trip_s, !row->count);
    if (off_has_recipe(buffer))
        widen(&row->recipe_s, buffer->recipe.compute_s, !row->recipe_count++);
    if (buffer->updated_on_host && f->subject->after.profile)
        widen(&row->host_s, f->subject->after.profile->intervals[buffer->host_tick].host_s, !row->count);
    if (f->subject->plan->tiers[b] != OFF_NO_TIER)
        row->tiers[f->subject->plan->tiers[b]] = true;
    row->count++;
    row->bytes += buffer->size_bytes;
    row->stall_s += known->stall_s;
    f->fates->groups.items[row->group].bytes[off_fate_of(row->reason)] += buffer->size_bytes;
}

static bool form_rows(const finder *f) {
    const off_step *step = f->subject->after.step;
    off_ranked *order;
    if (!OFF_TAKE(&f->fates->pool, order, step->buffer_count))
        return false;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        double place = (double)f->facts[b].group * OFF_BUFFER_KINDS + step->buffers[b].kind;
        order[b] = (off_ranked){place * OFF_REASONS + f->facts[b].reason, b};
    }
    off_sort_ranked(order, step->buffer_count);
    for (off_ranked *first = order, *next = order; first < order + step->buffer_count; first = next) {
        const facts *known = &f->facts[first->item];
        off_fate_row row = {
            .group = known->group, .kind = step->buffers[first->item].kind, .reason = known->reason, .numbers = first};
        for (double key = first->key; next < order + step->buffer_count && next->key == key; next++) {
            add_to_row(f, next->item, &row);
            next->key = (double)f->facts[next->item].number;
        }
        off_sort_ranked(first, row.count);
        if (!OFF_PUSH(f->fates->rows, row))
            return false;
    }
    return true;
}

bool off_fates_find(const off_subject *subject, off_fates *out) {
    *out = (off_fates){0};
    finder f = {.subject = subject, .fates = out};
    OFF_TAKE(&out->pool, f.facts, subject->after.step->buffer_count);
    OFF_TAKE(&out->pool, f.elapsed, 2 * subject->after.step->tick_count);
    OFF_TAKE(&out->pool, f.over_limit, 2 * subject->after.step->tick_count);
    if (out->pool.failed)
        return false;
    gather_facts(&f);
    return form_groups(&f) && merge_small_groups(&f) && form_rows(&f);
}

void off_fates_free(off_fates *fates) {
    free(fates->groups.items);
    free(fates->rows.items);
    off_names_free(&fates->patterns);
    off_names_free(&fates->keys);
    off_pool_free(&fates->pool);
}
