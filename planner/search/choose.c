#include "planner/search/choose.h"

#include "planner/model/host_cost.h"
#include "planner/search/neighbour.h"

#include <math.h>

/* A share that is less than this is the solver's noise. */
#define NEGLIGIBLE 0.02
#define SORTS 32

void off_choose_by_rule(const off_problem *problem, uint8_t grains, bool *chosen) {
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++)
        chosen[b] = off_must_recompute(problem, b) ||
                    ((problem->grains[b] & grains || off_is_result(problem, b)) && off_may_recompute(problem, b));
}

/* Recipes are of one sort if they take about as long for a byte. */
static int32_t sort_of(const off_buffer *buffer) {
    int exponent;
    frexp(buffer->recipe.compute_s / (double)buffer->size_bytes, &exponent);
    return off_wrap(exponent, SORTS);
}

/* The shares know nothing of the host, for which a small activation is dearer to recompute than to copy. */
static bool may_repay_host(const off_profile *profile, const off_buffer *buffer) {
    const off_link *link = &profile->links[OFF_TIER_HOST];
    return profile->step.device == OFF_DEVICE_CPU || link->bytes_per_s[OFF_IN] == 0 ||
           buffer->recipe.host_s + off_noting_host_s(&profile->step, &buffer->recipe) <
               off_copy_s(link, OFF_IN, buffer->size_bytes);
}

/* What one rounding gains or loses is carried over to the next of its sort, so that the sum over any stretch of layers
 * stays close to the shares'. */
void off_choose_by_share(const off_problem *problem, const float *shares, double threshold, bool *chosen,
                         off_ranked *scratch) {
    const off_step *step = &problem->profile->step;
    int32_t count = 0;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        chosen[b] = off_must_recompute(problem, b);
        if (off_may_recompute(problem, b) && shares[b] > NEGLIGIBLE &&
            may_repay_host(problem->profile, &step->buffers[b]))
            scratch[count++] = (off_ranked){step->buffers[b].born, b};
    }
    off_sort_ranked(scratch, count);
    double owed_bytes[SORTS] = {0};
    for (int32_t i = 0; i < count; i++) {
        int32_t b = scratch[i].item;
        double bytes = (double)step->buffers[b].size_bytes, *owed = &owed_bytes[sort_of(&step->buffers[b])];
        *owed += shares[b] * bytes;
        chosen[b] = shares[b] > 1 - NEGLIGIBLE || *owed >= threshold * bytes;
        *owed -= chosen[b] ? bytes : 0;
    }
}

/* Half of the runs start from the first or the last layer, where the best cut usually lies. */
void off_choose_neighbour(const off_problem *problem, uint64_t *random, bool *chosen) {
    const off_step *step = &problem->profile->step;
    int32_t count = 0, b = 0;
    for (int32_t id = 0; id < step->buffer_count; id++)
        count += off_may_recompute(problem, id);
    for (int32_t skip = (int32_t)(off_next_random(random) * count); !off_may_recompute(problem, b) || skip--;)
        b++;
    const off_buffer *model = &step->buffers[b];
    bool was = chosen[b];
    double scale = off_next_random(random);
    int32_t left = 1 + (int32_t)(scale * scale * scale * count / 8), stride = off_next_random(random) < 0.5 ? 1 : -1;
    if (off_next_random(random) < 0.5)
        b = stride > 0 ? 0 : step->buffer_count - 1;
    for (; b >= 0 && b < step->buffer_count && left; b += stride)
        if (off_may_recompute(problem, b) && chosen[b] == was && step->buffers[b].size_bytes == model->size_bytes &&
            step->buffers[b].recipe.source_count == model->recipe.source_count &&
            sort_of(&step->buffers[b]) == sort_of(model)) {
            chosen[b] = !was;
            left--;
        }
}

typedef struct chains {
    const off_step *step;
    int32_t *born_at;        /* for each tick, the chosen activation that is born there, plus 1 */
    int32_t *last_reader;    /* for each buffer, the latest birth of a chosen activation that it is a source of */
    int64_t *crossing_bytes; /* for each tick, the chosen sources that a cut after it would keep */
    int32_t *next_cut;       /* for each tick, the first cut at or after it */
} chains;

static void find_crossings(chains *c, const bool *chosen) {
    const off_step *step = c->step;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        for (int32_t s = 0; chosen[b] && s < buffer->recipe.source_count; s++)
            c->last_reader[buffer->recipe.sources[s]] =
                (int32_t)off_max(c->last_reader[buffer->recipe.sources[s]], buffer->born);
        if (chosen[b] && !buffer->recipe.by_script)
            c->born_at[buffer->born] = b + 1;
    }
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (chosen[b] && c->last_reader[b])
            off_steps_add(c->crossing_bytes, step->tick_count, step->buffers[b].born,
                          c->last_reader[b] - step->buffers[b].born, step->buffers[b].size_bytes);
    off_steps_sum(c->crossing_bytes, step->tick_count);
}

/* The cut after `first` that keeps the fewest bytes for those that it lets go. */
static int32_t best_cut(const chains *c, int32_t first, int64_t chain_bytes) {
    int32_t best = -1;
    double best_ratio = 0;
    int64_t bytes = 0;
    for (int32_t t = first; t < c->step->tick_count; t++) {
        if (!c->born_at[t])
            continue;
        bytes += c->step->buffers[c->born_at[t] - 1].size_bytes;
        if (best >= 0 && bytes > chain_bytes)
            return best;
        double ratio = (double)c->crossing_bytes[t] / (double)bytes;
        if (best < 0 || ratio <= best_ratio) {
            best = t;
            best_ratio = ratio;
        }
    }
    return c->step->tick_count - 1;
}

bool off_cut_chains(const off_problem *problem, int64_t chain_bytes, bool *chosen) {
    const off_step *step = &problem->profile->step;
    chains c = {.step = step};
    off_pool pool = {0};
    bool ready = OFF_TAKE(&pool, c.born_at, step->tick_count) && OFF_TAKE(&pool, c.last_reader, step->buffer_count) &&
                 OFF_TAKE(&pool, c.crossing_bytes, step->tick_count) && OFF_TAKE(&pool, c.next_cut, step->tick_count);
    if (ready)
        find_crossings(&c, chosen);
    for (int32_t t = 0; ready && t < step->tick_count;)
        for (int32_t cut = best_cut(&c, t, chain_bytes); t <= cut; t++)
            c.next_cut[t] = cut;
    for (int32_t b = 0; ready && b < step->buffer_count; b++)
        if (off_may_recompute(problem, b))
            chosen[b] &= c.last_reader[b] <= c.next_cut[step->buffers[b].born];
    off_pool_free(&pool);
    return ready;
}
