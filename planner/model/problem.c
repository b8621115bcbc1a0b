#include "planner/model/problem.h"

#include "planner/model/grains.h"
#include "planner/model/host_cost.h"

#include <string.h>

bool off_has_tier(const off_profile *profile, off_tier tier) {
    const off_link *link = &profile->links[tier];
    if (!(link->bytes_per_s[OFF_OUT] > 0 && link->bytes_per_s[OFF_IN] > 0))
        return false;
    return tier == OFF_TIER_DISK || profile->step.device != OFF_DEVICE_CPU;
}

/* An early update on the host costs its main thread as much as one of so many tensors on the device. */
#define HOST_EARLY_TENSORS 4

static off_gap *add_gap(off_problem *problem, int32_t buffer, int32_t first, int32_t length) {
    off_gap *gap = &problem->gaps[problem->gap_count++];
    *gap = (off_gap){.buffer = buffer,
                     .first = off_wrap(first, problem->tick_count),
                     .length = length,
                     .version = -1,
                     .store_until = length,
                     .release_until = length - 1,
                     .fetch_from = 1,
                     .twin = -1,
                     .times = 1,
                     .ahead = OFF_ANY_DISTANCE};
    return gap;
}

/* The use from which a buffer's story is told: its birth, or else any write, so that versions stay in one piece. */
static int32_t opening_use(const off_buffer *buffer) {
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->born >= 0 ? buffer->uses[u].first == buffer->born : buffer->uses[u].writes)
            return u;
    return 0;
}

static void add_gaps(off_problem *problem, int32_t b) {
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    int32_t ticks = problem->tick_count, uses = buffer->use_count;
    if (!uses) {
        off_gap *gap = add_gap(problem, b, 0, ticks);
        gap->unused = true;
        gap->release_until = 0;
        return;
    }
    int32_t opening = opening_use(buffer), version = -1, written_at = 0;
    for (int32_t u = opening; u < opening + uses; u++) {
        const off_use *use = &buffer->uses[u % uses];
        int32_t first = use->last + 1 + u / uses * ticks;
        bool dies = buffer->born >= 0 && u == opening + uses - 1;
        int32_t end = dies ? buffer->born + buffer->span : buffer->uses[(u + 1) % uses].first + (u + 1) / uses * ticks;
        if (use->writes) {
            version = problem->version_count++;
            written_at = first;
        }
        if (end > first) {
            off_gap *gap = add_gap(problem, b, first, end - first);
            gap->after_use = u % uses;
            gap->fetched = !dies;
            gap->version = version;
            gap->store_from = version < 0 ? 0 : written_at - first;
        }
        if (buffer->early_tick && end % ticks == buffer->early_tick) {
            off_gap *gap = add_gap(problem, b, end, 0);
            gap->after_use = u % uses;
            gap->settles = gap->forced = true;
            gap->rule = OFF_GO;
            gap->version = version;
            gap->store_from = written_at - end;
            gap->release_until = 0;
        }
    }
}

/* The offset of a tick in a gap; more than the gap's length if the gap does not touch it. */
static int32_t offset_of(const off_problem *problem, const off_gap *gap, int32_t tick) {
    return off_wrap(tick - gap->first, problem->tick_count);
}

static void narrow(const off_problem *problem, off_gap *gap, int32_t tick, int32_t before, int32_t after) {
    gap->store_from -= offset_of(problem, gap, tick) - before;
    gap->first = tick - before;
    gap->store_until = gap->length = before + after;
    gap->release_until = gap->length - 1;
}

/* Cuts two gaps down to what they have in common around the two ends of the repeat. */
static void make_twins(off_problem *problem, off_repeat repeat, off_gap *entry, off_gap *exit, bool written) {
    int32_t at_entry = offset_of(problem, entry, repeat.first), at_exit = offset_of(problem, exit, repeat.end);
    int32_t before = (int32_t)off_min(at_entry, at_exit);
    int32_t after = (int32_t)off_min(entry->length - at_entry, exit->length - at_exit);
    narrow(problem, entry, repeat.first, before, after);
    narrow(problem, exit, repeat.end, before, after);
    if (written)
        entry->store_from = exit->store_from = (int32_t)off_max(entry->store_from, exit->store_from);
    entry->twin = (int32_t)(exit - problem->gaps);
    exit->twin = (int32_t)(entry - problem->gaps);
    entry->times = repeat.count;
}

/* A store within the repeat would run again with nothing new to copy. */
static void store_before_repeat(const off_problem *problem, off_repeat repeat, off_gap *gap) {
    int32_t at = off_wrap(repeat.first - gap->first - gap->store_from, problem->tick_count) + gap->store_from;
    if (gap->version >= 0 && at <= gap->length)
        gap->store_until = at - 1;
}

/* One gap may span several repeats. */
static void span_repeat(const off_problem *problem, off_repeat repeat, off_gap *gap) {
    int32_t before = offset_of(problem, gap, repeat.first);
    gap->release_until = (int32_t)off_min(gap->release_until, before - 1);
    gap->fetch_from = (int32_t)off_max(gap->fetch_from, before + repeat.end - repeat.first);
}

static bool version_spans(const off_buffer *buffer, const off_gap *gap, int32_t tick, int32_t tick_count) {
    int32_t start = gap->first + gap->store_from, distance = off_wrap(tick - start, tick_count);
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->uses[u].writes && off_wrap(buffer->uses[u].first - start, tick_count) < distance)
            return false;
    return true;
}

/* Makes sure that a buffer which lives through the repeat is in the same place at both its ends. A gap that cannot be
 * used is given no length. */
static void tie_gaps(off_problem *problem, off_repeat repeat, const off_buffer *buffer, off_gap *gaps,
                     const off_gap *end) {
    bool written = false;
    for (int32_t u = 0; u < buffer->use_count; u++)
        written |= buffer->uses[u].writes && buffer->uses[u].first < repeat.end && buffer->uses[u].last >= repeat.first;
    off_gap *entry = NULL, *exit = NULL;
    for (off_gap *gap = gaps; gap < end; gap++) {
        entry = offset_of(problem, gap, repeat.first) <= gap->length ? gap : entry;
        exit = offset_of(problem, gap, repeat.end) <= gap->length ? gap : exit;
    }
    if (entry && entry == exit)
        span_repeat(problem, repeat, entry);
    else if (entry && exit)
        make_twins(problem, repeat, entry, exit, written);
    for (off_gap *gap = gaps; gap < end; gap++) {
        if (!written)
            store_before_repeat(problem, repeat, gap);
        if (gap == entry || gap == exit)
            gap->length = entry && exit ? gap->length : 0;
        else if (written && (version_spans(buffer, gap, repeat.first, problem->tick_count) ||
                             version_spans(buffer, gap, repeat.end, problem->tick_count)))
            gap->length = 0; /* Its store would have to come from a different place in each round. */
    }
}

static bool usable(const off_gap *gap) {
    return (gap->length > 0 || gap->settles) && gap->release_until >= 0 && gap->store_until >= gap->store_from;
}

static void drop_unusable_gaps(off_problem *problem, int32_t first) {
    int32_t kept = first, earlier_twin = -1;
    for (int32_t g = first; g < problem->gap_count; g++) {
        off_gap gap = problem->gaps[g];
        if (!usable(&gap) && gap.twin > g)
            problem->gaps[gap.twin].length = 0;
        if (!usable(&gap) || (gap.twin > g && !usable(&problem->gaps[gap.twin])))
            continue;
        if (gap.twin > g) {
            earlier_twin = kept;
        } else if (gap.twin >= 0) {
            gap.twin = earlier_twin;
            problem->gaps[earlier_twin].twin = kept;
        }
        problem->gaps[kept++] = gap;
    }
    problem->gap_count = kept;
}

static void fit_to_repeat(off_problem *problem, off_repeat repeat, int32_t b) {
    const off_step *step = &problem->profile->step;
    const off_buffer *buffer = &step->buffers[b];
    off_gap *gaps = &problem->gaps[problem->first_gap[b]], *end = &problem->gaps[problem->gap_count];
    if (!buffer->use_count)
        return;
    for (off_gap *gap = gaps; gap < end; gap++)
        if (gap->first >= repeat.first && gap->first < repeat.end)
            gap->times = offset_of(problem, gap, repeat.end) < gap->length ? 1 : repeat.count;
    if (off_buffer_alive(step, buffer, repeat.first) && (buffer->born < repeat.first || buffer->born >= repeat.end))
        tie_gaps(problem, repeat, buffer, gaps, end);
    drop_unusable_gaps(problem, problem->first_gap[b]);
}

static int32_t find_recipe_gap(const off_problem *problem, int32_t b) {
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    for (int32_t g = problem->first_gap[b]; off_has_recipe(buffer) && g < problem->gap_count; g++) {
        const off_gap *gap = &problem->gaps[g];
        if (gap->fetched && gap->twin < 0 && gap->first + gap->length == buffer->born + buffer->recipe.due_ticks)
            return g;
    }
    return -1;
}

static void send_to_host(off_problem *problem, int32_t b) {
    int32_t tick = problem->profile->step.buffers[b].host_tick;
    problem->tier_rules[b] = OFF_TIER_HOST;
    problem->first_update[tick]++;
    for (off_gap *gap = problem->gaps + problem->first_gap[b]; gap < problem->gaps + problem->gap_count; gap++) {
        int32_t offset = offset_of(problem, gap, tick);
        if (offset >= gap->length)
            continue;
        gap->forced = true;
        gap->rule = OFF_GO;
        gap->release_until = (int32_t)off_min(gap->release_until, offset);
        gap->fetch_from = offset + 1;
    }
}

static void keep_away(off_problem *problem, int32_t b) {
    for (int32_t g = problem->first_gap[b]; g < problem->first_gap[b + 1]; g++) {
        problem->gaps[g].forced = true;
        problem->gaps[g].rule = OFF_GO;
    }
}

static void list_updates(off_problem *problem) {
    const off_step *step = &problem->profile->step;
    for (int32_t t = 0; t < step->tick_count; t++)
        problem->first_update[t + 1] += problem->first_update[t];
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (step->buffers[b].updated_on_host)
            problem->updates[--problem->first_update[step->buffers[b].host_tick]] = b;
}

static void add_buffer(off_problem *problem, int32_t b) {
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    if (buffer->size_bytes >= OFF_MIN_BUFFER_BYTES || buffer->updated_on_host || buffer->early_tick ||
        buffer->recipe.by_script)
        add_gaps(problem, b);
    for (int32_t r = 0; r < problem->repeats.count; r++)
        fit_to_repeat(problem, problem->repeats.items[r], b);
    problem->first_gap[b + 1] = problem->gap_count;
    problem->recipe_gaps[b] = find_recipe_gap(problem, b);
    problem->early_counts[buffer->early_tick] += buffer->early_tick > 0;
    problem->early_counts[buffer->host_early_tick] += buffer->host_early_tick ? HOST_EARLY_TENSORS : 0;
    bool needs_mapping = buffer->early_tick && problem->profile->step.device == OFF_DEVICE_CUDA;
    problem->tier_rules[b] = needs_mapping ? OFF_TIER_HOST : OFF_NO_TIER;
    if (buffer->updated_on_host)
        send_to_host(problem, b);
    if (buffer->cast)
        keep_away(problem, buffer->cast_of);
}

static void sum_footprints(off_problem *problem) {
    const off_step *step = &problem->profile->step;
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        off_steps_add(problem->full_bytes, step->tick_count, buffer->born, buffer->span, buffer->size_bytes);
        if (buffer->recipe.by_script)
            off_steps_add(problem->plain_bytes, step->tick_count, buffer->born + 1, off_plain_absence(buffer),
                          -buffer->size_bytes);
    }
    off_steps_sum(problem->full_bytes, step->tick_count);
    off_steps_sum(problem->plain_bytes, step->tick_count);
    problem->plain_peak_bytes = problem->setup_peak_bytes = step->setup_bytes + step->slack_bytes;
    for (int32_t t = 0; t < step->tick_count; t++) {
        problem->full_bytes[t] += step->base_bytes + step->slack_bytes + step->ticks[t].unmanaged_bytes;
        problem->plain_bytes[t] += problem->full_bytes[t];
        problem->plain_peak_bytes = off_max(problem->plain_peak_bytes, problem->plain_bytes[t]);
    }
}

static void take_out_repeated_calls(off_problem *problem) {
    const off_step *step = &problem->profile->step;
    off_profile *own = NULL;
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        if (!buffer->recipe.by_script)
            continue;
        if (!own) {
            if (!OFF_TAKE(&problem->pool, own, 1))
                return;
            *own = *problem->profile;
            if (!OFF_TAKE(&problem->pool, own->intervals, step->tick_count))
                return;
            memcpy(own->intervals, problem->plain_intervals, (size_t)step->tick_count * sizeof *own->intervals);
            problem->profile = own;
            problem->has_results = true;
        }
        off_interval *interval = &own->intervals[buffer->born + buffer->recipe.due_ticks];
        interval->compute_s = 0;
        interval->host_s += off_host_cost_s(step, OFF_RESULT_HOST_S);
    }
}

offrt_status off_problem_init(off_problem *problem, const off_profile *profile, off_repeat accumulation,
                              int64_t host_limit_bytes, offrt_error *err) {
    const off_step *step = &profile->step;
    *problem = (off_problem){.profile = profile,
                             .plain_intervals = profile->intervals,
                             .accumulation = accumulation,
                             .repeats = off_step_repeats(step, accumulation),
                             .tick_count = step->tick_count};
    problem->capacity_bytes[OFF_TIER_HOST] = host_limit_bytes;
    problem->capacity_bytes[OFF_TIER_DISK] = profile->disk_free_bytes;
    size_t most_gaps = 0, recipe_uses = 0;
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++) {
        most_gaps += (size_t)buffer->use_count + 1;
        recipe_uses += (size_t)buffer->recipe.source_count + (off_has_recipe(buffer) ? 2 : 0);
    }
    if (most_gaps + recipe_uses > INT32_MAX / 16)
        return off_fail(err, OFFRT_INVALID, "the step has %zu uses, too many to plan; record a shorter one", most_gaps);
    OFF_TAKE(&problem->pool, problem->gaps, most_gaps);
    OFF_TAKE(&problem->pool, problem->first_gap, step->buffer_count);
    OFF_TAKE(&problem->pool, problem->recipe_gaps, step->buffer_count);
    OFF_TAKE(&problem->pool, problem->grains, step->buffer_count);
    OFF_TAKE(&problem->pool, problem->first_update, step->tick_count);
    OFF_TAKE(&problem->pool, problem->updates, step->buffer_count);
    OFF_TAKE(&problem->pool, problem->plain_bytes, step->tick_count);
    OFF_TAKE(&problem->pool, problem->early_counts, step->tick_count);
    OFF_TAKE(&problem->pool, problem->full_bytes, step->tick_count);
    OFF_TAKE(&problem->pool, problem->tier_rules, step->buffer_count);
    take_out_repeated_calls(problem);
    if (problem->pool.failed)
        return off_no_memory(err);
    for (int32_t b = 0; b < step->buffer_count; b++)
        add_buffer(problem, b);
    problem->most_actions = OFF_MOVE_ACTIONS * (int32_t)(most_gaps + recipe_uses);
    for (int32_t t = 0; t < step->tick_count; t++)
        problem->script_host_s += profile->intervals[t].host_s * off_rounds_at(problem, t);
    list_updates(problem);
    sum_footprints(problem);
    return !recipe_uses || off_find_grains(problem) ? OFFRT_OK : off_no_memory(err);
}

void off_problem_free(off_problem *problem) {
    off_pool_free(&problem->pool);
}

double off_compute_s(const off_problem *problem) {
    double compute_s = 0;
    for (int32_t t = 0; t < problem->tick_count; t++)
        compute_s += problem->profile->intervals[t].compute_s * off_rounds_at(problem, t);
    return compute_s;
}
