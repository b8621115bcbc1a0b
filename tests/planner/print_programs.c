/* usage: print_programs FIRST COUNT [TOLERANCE]
 * Plans random profiles, and prints each linear program with its result, and each note, as a line of JSON. */
#include "planner/bound/lp.h"
#include "tests/planner/plans.h"

#include <stdlib.h>

static unsigned long long seed;
static double given_tolerance;

offrt_status __real_off_lp_solve(off_lp *lp, double tolerance, off_lp_result *out, offrt_error *err);
offrt_status __wrap_off_lp_solve(off_lp *lp, double tolerance, off_lp_result *out, offrt_error *err);

offrt_status __wrap_off_lp_solve(off_lp *lp, double tolerance, off_lp_result *out, offrt_error *err) {
    OFF_TRY(__real_off_lp_solve(lp, given_tolerance > 0 ? given_tolerance : tolerance, out, err));
    printf("{\"seed\": %llu, \"tolerance\": %.17g, \"bound\": %.17g, \"rows\": [", seed, tolerance, out->bound);
    for (size_t i = 0; i < lp->rows.count; i++)
        printf("%s%.17g", i ? "," : "", lp->rows.items[i]);
    printf("], \"columns\": [");
    for (size_t j = 0; j < lp->columns.count; j++) {
        const off_lp_column *column = &lp->columns.items[j];
        printf("%s[%.17g,%.17g,%d]", j ? "," : "", column->cost, column->most, column->first);
    }
    printf("], \"entries\": [");
    for (size_t e = 0; e < lp->entries.count; e++)
        printf("%s[%d,%.17g]", e ? "," : "", lp->entries.items[e].row, lp->entries.items[e].value);
    printf("]}\n");
    return OFFRT_OK;
}

static void print_note(void *context, const char *line) {
    (void)context;
    printf("{\"note\": \"%s\"}\n", line);
}

/* At the smallest limit, and at one between that and the plain peak. */
static void plan_twice(off_profile profile) {
    char limit[32] = "min";
    for (int i = 0; i < 2; i++) {
        off_plan plan = must_plan(&profile, (off_planner_options){.limit = limit, .message = print_note});
        int64_t range_bytes = plan.plain_peak_bytes - plan.limit_bytes;
        snprintf(limit, sizeof limit, "%llu", plan.limit_bytes + range_bytes / 8 * (1 + seed % 5));
        off_plan_free(&plan);
    }
    off_profile_free(&profile);
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    given_tolerance = argc > 3 ? strtod(argv[3], NULL) : 0;
    seed = strtoull(argv[1], NULL, 10);
    for (unsigned long long end = seed + strtoull(argv[2], NULL, 10); seed < end; seed++)
        plan_twice(seed % 5 == 4 ? random_inference_profile(seed) : random_profile(seed));
    return 0;
}
