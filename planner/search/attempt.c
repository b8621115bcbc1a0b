#include "planner/search/attempt.h"

#include "planner/model/grains.h"
#include "planner/search/choose.h"

#include <stdlib.h>
#include <string.h>

offrt_status off_attempt_open(const off_problem *problem, const bool *chosen, int64_t limit_bytes, off_attempt **out,
                              offrt_error *err) {
    int32_t buffers = problem->profile->step.buffer_count;
    off_attempt *a = *out = calloc(1, sizeof *a);
    if (!a)
        return off_no_memory(err);
    OFF_TRY(off_variant_init(&a->variant, problem, chosen, err));
    off_search_init(&a->search, &a->variant.problem, &a->variant.pool);
    if (!OFF_TAKE(&a->variant.pool, a->chosen, buffers) || a->variant.pool.failed)
        return off_no_memory(err);
    memcpy(a->chosen, chosen, (size_t)buffers * sizeof *chosen);
    a->search.limit_bytes = limit_bytes;
    return OFFRT_OK;
}

void off_attempt_close(off_attempt *attempt) {
    if (attempt)
        off_variant_free(&attempt->variant);
    free(attempt);
}

void off_attempt_keep(off_attempt **best, off_attempt *attempt, bool better) {
    off_attempt_close(better ? *best : attempt);
    *best = better ? attempt : *best;
}

static bool is_leaner(off_search *search, int64_t *least_bytes) {
    int64_t peak_bytes;
    if (off_search_ideal_peak(search) >= *least_bytes || off_search_least(search, true, &peak_bytes, NULL) ||
        peak_bytes >= *least_bytes)
        return false;
    *least_bytes = peak_bytes;
    return true;
}

static offrt_status try_leaner(const off_problem *problem, const bool *chosen, off_attempt **best, int64_t *least_bytes,
                               offrt_error *err) {
    off_attempt *a;
    offrt_status status = off_attempt_open(problem, chosen, 0, &a, err);
    off_attempt_keep(best, a, !status && is_leaner(&a->search, least_bytes));
    return status;
}

/* Where the tiers are too small, recomputing lowers the least limit. Short chains keep many sources, and long ones
 * bring much back at once, so this tries the grains and then chains of all lengths. */
static offrt_status lower_least(const off_problem *problem, bool *chosen, off_attempt **best, int64_t *least_bytes,
                                offrt_error *err) {
    int64_t ideal_bytes = off_search_ideal_peak(&(*best)->search), all_bytes = 0, count = 0;
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++) {
        bool is_choice = off_may_recompute(problem, b) && !off_is_result(problem, b);
        count += is_choice;
        all_bytes += is_choice ? problem->profile->step.buffers[b].size_bytes : 0;
    }
    for (uint8_t grain = OFF_CHEAP; count && grain <= OFF_INNER && *least_bytes > ideal_bytes; grain *= 2) {
        off_choose_by_rule(problem, grain, chosen);
        OFF_TRY(try_leaner(problem, chosen, best, least_bytes, err));
    }
    for (int64_t bytes = all_bytes; count && bytes >= all_bytes / count && *least_bytes > ideal_bytes;
         bytes = bytes * 2 / 3) {
        off_choose_by_rule(problem, OFF_ANY_RECIPE, chosen);
        OFF_TRY(off_cut_chains(problem, bytes, chosen) ? try_leaner(problem, chosen, best, least_bytes, err)
                                                       : off_no_memory(err));
    }
    return OFFRT_OK;
}

static bool may_reuse(const off_problem *problem) {
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++)
        if (off_is_result(problem, b) && off_may_recompute(problem, b))
            return true;
    return false;
}

offrt_status off_attempt_first(const off_problem *problem, off_goal *goal, bool *scratch, off_attempt **out,
                               int64_t *least_bytes, off_verdict *verdict, offrt_error *err) {
    off_choose_by_rule(problem, 0, scratch);
    OFF_TRY(off_attempt_open(problem, scratch, 0, out, err));
    bool open_may_go =
        goal->open_may_go && (goal->limit_bytes < (*out)->variant.problem.plain_peak_bytes || may_reuse(problem));
    OFF_TRY(off_search_least(&(*out)->search, open_may_go, least_bytes, err));
    if (goal->limit_bytes < *least_bytes && goal->may_recompute)
        OFF_TRY(lower_least(problem, scratch, out, least_bytes, err));
    off_search *search = &(*out)->search;
    if (goal->limit_bytes < *least_bytes) {
        off_least least = off_find_least(&(*out)->variant, search, goal->open_may_go);
        *verdict = off_explain(&least, *goal);
        if (goal->limit_bytes != OFF_LEAST_LIMIT)
            return off_refuse(verdict, *goal, err);
        goal->limit_bytes = *least_bytes;
    }
    search->limit_bytes = goal->limit_bytes;
    goal->open_may_go = open_may_go;
    return OFFRT_OK;
}
