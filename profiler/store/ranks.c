/* Collectives keep ranks in step, so the slowest one sets the pace, and one plan for the most demanding serves all. */
#include "profiler/store/ranks.h"

#include "base/names.h"
#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

offrt_status off_ranks_describe(off_profile *profile, off_rank rank, offrt_error *err) {
    off_peak peak;
    OFF_TRY(off_profile_peak(profile, &peak, err));
    const off_link *link = &profile->links[profile->step.device == OFF_DEVICE_CUDA ? OFF_TIER_HOST : OFF_TIER_DISK];
    rank.tick_count = profile->step.tick_count;
    rank.peak_bytes = peak.run_bytes;
    memcpy(rank.kind_bytes, peak.kind_most_bytes, sizeof rank.kind_bytes);
    memcpy(rank.bytes_per_s, link->bytes_per_s, sizeof rank.bytes_per_s);
    for (int32_t t = 0; t < profile->step.tick_count; t++)
        rank.compute_s += profile->intervals[t].compute_s;
    if (!(profile->ranks = malloc(sizeof rank)))
        return off_no_memory(err);
    profile->ranks[0] = rank;
    profile->rank_count = 1;
    return OFFRT_OK;
}

/* Folds one rank's profile into the merged one. */
typedef struct merger {
    off_profile *into;
    off_profile *from;
    int32_t *places;  /* by tick of `from`: the merged tick that it is, or in whose interval it falls */
    bool strays;      /* some tick of `from` is not among the merged ones */
    int32_t *born_at; /* by merged tick: the activation that is born there, or -1 */
    off_names names[OFF_BUFFER_KINDS];
    int32_t *by_name[OFF_BUFFER_KINDS];
} merger;

/* As a run finds its place: past optional ticks, or past any for one that starts a pass, a slice or a step. */
static int32_t find_tick(const off_step *step, int32_t first, const off_tick *tick) {
    bool rejoins = tick->kind == OFFRT_TICK_FORWARD || tick->kind == OFFRT_TICK_UPDATE || tick->kind == OFFRT_TICK_STEP;
    for (int32_t t = first; t < step->tick_count; t++) {
        if (step->ticks[t].kind == tick->kind && strcmp(step->ticks[t].label, tick->label) == 0)
            return t;
        if (!rejoins && !off_tick_is_optional(step->ticks[t].kind))
            break;
    }
    return -1;
}

static void align_ticks(merger *m) {
    const off_step *step = &m->into->step;
    int32_t next = 0;
    for (int32_t t = 0; t < m->from->step.tick_count; t++) {
        int32_t match = find_tick(step, next, &m->from->step.ticks[t]);
        for (int32_t passed = next; passed < match; passed++)
            m->strays |= !off_tick_is_optional(step->ticks[passed].kind);
        m->strays |= match < 0 && m->from->step.ticks[t].kind != OFFRT_TICK_OPERATION;
        next = match < 0 ? next : match + 1;
        m->places[t] = (next + step->tick_count - 1) % step->tick_count;
    }
}

/* An interval's time includes its waits for other ranks, which their recordings' own copies have held up. The rank
 * that came last did not wait, so the shortest time is the true one. */
static void merge_times(off_interval *into, const off_interval *from) {
    into->compute_s = fmin(into->compute_s, from->compute_s);
    into->host_s = fmin(into->host_s, from->host_s);
    into->syncs |= from->syncs;
}

static void merge_ticks(const merger *m) {
    int32_t count = m->into->step.tick_count, own_count = m->from->step.tick_count;
    for (int32_t t = 0; t < own_count; t++) {
        const off_tick *from = &m->from->step.ticks[t];
        int32_t first = m->places[t], length = (m->places[(t + 1) % own_count] - first + count) % count;
        for (int32_t i = 0; i < off_max(length, 1); i++) {
            off_tick *into = &m->into->step.ticks[(first + i) % count];
            into->unmanaged_bytes = off_max(into->unmanaged_bytes, from->unmanaged_bytes);
            into->growth_bytes = off_max(into->growth_bytes, from->growth_bytes);
        }
        m->into->step.ticks[first].input_bytes = off_max(m->into->step.ticks[first].input_bytes, from->input_bytes);
        if (length == 1 && !m->strays)
            merge_times(&m->into->intervals[first], &m->from->intervals[t]);
    }
}

static bool index_buffers(merger *m) {
    const off_step *step = &m->into->step;
    for (int32_t t = 0; t < step->tick_count; t++)
        m->born_at[t] = -1;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        if (!(m->by_name[kind] = calloc((size_t)step->buffer_count + 1, sizeof(int32_t))))
            return false;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        int32_t index = off_names_add(&m->names[buffer->kind], buffer->name);
        if (index < 0)
            return false;
        m->by_name[buffer->kind][index] = b;
        if (buffer->kind == OFFRT_ACTIVATION)
            m->born_at[buffer->born] = b;
    }
    return true;
}

static int32_t find_buffer(const merger *m, const off_buffer *buffer) {
    if (buffer->kind == OFFRT_ACTIVATION && !m->strays && m->born_at[m->places[buffer->born]] >= 0)
        return m->born_at[m->places[buffer->born]];
    int32_t index = off_names_find(&m->names[buffer->kind], buffer->name);
    return index < 0 ? -1 : m->by_name[buffer->kind][index];
}

static int32_t find_module(const merger *m, int32_t module) {
    for (int32_t other = 0; module >= 0 && other < m->into->module_count; other++)
        if (strcmp(m->into->modules[other].name, m->from->modules[module].name) == 0)
            return other;
    return -1;
}

/* Takes over a buffer that was too small to count on the ranks so far. The arrays have room for it. */
static void take_buffer(const merger *m, int32_t b) {
    off_step *step = &m->into->step;
    off_buffer *from = &m->from->step.buffers[b], buffer = *from;
    int32_t own_count = m->from->step.tick_count;
    buffer.recipe = (off_recipe){0};
    from->name = NULL;
    from->uses = NULL;
    for (int32_t u = 0; u < buffer.use_count; u++)
        buffer.uses[u] =
            (off_use){m->places[buffer.uses[u].first], m->places[buffer.uses[u].last], buffer.uses[u].writes};
    buffer.born = from->born < 0 ? -1 : m->places[from->born];
    buffer.span = step->tick_count;
    if (from->span < own_count)
        buffer.span =
            (m->places[(from->born + from->span - 1) % own_count] - buffer.born + step->tick_count) % step->tick_count +
            1;
    m->into->buffer_modules[step->buffer_count] = find_module(m, m->from->buffer_modules[b]);
    step->buffers[step->buffer_count++] = buffer;
}

static bool merge_buffers(const merger *m) {
    off_profile *into = m->into;
    size_t count = (size_t)into->step.buffer_count, most = count + (size_t)m->from->step.buffer_count;
    if (!off_array_reserve(&into->step.buffers, &(size_t){count}, most, sizeof *into->step.buffers) ||
        !off_array_reserve(&into->buffer_modules, &(size_t){count}, most, sizeof *into->buffer_modules))
        return false;
    for (int32_t b = 0; b < m->from->step.buffer_count; b++) {
        const off_buffer *buffer = &m->from->step.buffers[b];
        int32_t known = find_buffer(m, buffer);
        if (known >= 0)
            into->step.buffers[known].size_bytes = off_max(into->step.buffers[known].size_bytes, buffer->size_bytes);
        else if (!m->strays && !buffer->recipe.by_script) /* The guard will see to the others. */
            take_buffer(m, b);
    }
    return true;
}

static void merge_link(off_link *into, const off_link *from) {
    for (int d = 0; d < OFF_DIRECTIONS; d++) {
        into->bytes_per_s[d] = fmin(into->bytes_per_s[d], from->bytes_per_s[d]);
        into->duplex_bytes_per_s[d] = fmin(into->duplex_bytes_per_s[d], from->duplex_bytes_per_s[d]);
        into->latency_s[d] = fmax(into->latency_s[d], from->latency_s[d]);
        into->compute_s_per_byte[d] = fmax(into->compute_s_per_byte[d], from->compute_s_per_byte[d]);
    }
}

static void merge_machine(off_profile *into, const off_profile *from) {
    into->step.base_bytes = off_max(into->step.base_bytes, from->step.base_bytes);
    into->step.slack_bytes = off_max(into->step.slack_bytes, from->step.slack_bytes);
    into->step.setup_bytes = off_max(into->step.setup_bytes, from->step.setup_bytes);
    into->device_free_bytes = off_min(into->device_free_bytes, from->device_free_bytes);
    into->host_free_bytes = off_min(into->host_free_bytes, from->host_free_bytes);
    into->disk_free_bytes = off_min(into->disk_free_bytes, from->disk_free_bytes);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        merge_link(&into->links[tier], &from->links[tier]);
}

static offrt_status check_alike(const off_profile *a, const off_profile *b, offrt_error *err) {
    int32_t first = a->ranks->rank, second = b->ranks->rank;
    if (a->step.device != b->step.device)
        return off_fail(err, OFFRT_MISMATCH, "rank %d trains on %s and rank %d on %s, and one plan cannot serve both",
                        first, off_device_names[a->step.device], second, off_device_names[b->step.device]);
    for (int32_t i = 0; i < a->step.model_count || i < b->step.model_count; i++) {
        const char *one = i < a->step.model_count ? a->step.model[i] : "nothing";
        const char *other = i < b->step.model_count ? b->step.model[i] : "nothing";
        if (strcmp(one, other) != 0)
            return off_fail(err, OFFRT_MISMATCH,
                            "the ranks train different models: as parameter %d, rank %d has %.300s and rank %d has "
                            "%.300s; one plan serves only ranks that train the same model, as with DDP and FSDP2, and "
                            "not FSDP1's use_orig_params",
                            i + 1, first, one, second, other);
    }
    return OFFRT_OK;
}

static bool merge_rank(off_profile *into, off_profile *from, off_rank *rank) {
    merger m = {.into = into,
                .from = from,
                .places = calloc((size_t)from->step.tick_count, sizeof *m.places),
                .born_at = calloc((size_t)into->step.tick_count, sizeof *m.born_at)};
    bool ok = m.places && m.born_at && index_buffers(&m);
    if (ok) {
        align_ticks(&m);
        merge_ticks(&m);
        merge_machine(into, from);
        ok = merge_buffers(&m);
        rank->departs = m.strays;
    }
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++) {
        off_names_free(&m.names[kind]);
        free(m.by_name[kind]);
    }
    free(m.places);
    free(m.born_at);
    return ok;
}

offrt_status off_ranks_merge(off_profile *profiles, int32_t count, off_profile *out, offrt_error *err) {
    off_profile *longest = profiles;
    for (int32_t r = 0; r < count; r++) {
        if (profiles[r].rank_count != 1)
            return off_fail(err, OFFRT_INVALID, "only the profiles of single ranks can be merged");
        OFF_TRY(check_alike(profiles, &profiles[r], err));
        longest = profiles[r].step.tick_count > longest->step.tick_count ? &profiles[r] : longest;
    }
    off_rank *ranks = calloc((size_t)count + 1, sizeof *ranks);
    bool ok = ranks;
    for (int32_t r = 0; ok && r < count; r++) {
        ranks[r] = *profiles[r].ranks;
        ok = &profiles[r] == longest || merge_rank(longest, &profiles[r], &ranks[r]);
    }
    free(longest->ranks);
    longest->ranks = ranks;
    longest->rank_count = ok ? count : 0;
    OFF_TRY(ok ? off_profile_validate(longest, err) : off_no_memory(err));
    *out = *longest;
    *longest = (off_profile){0};
    return OFFRT_OK;
}
