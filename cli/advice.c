#include "cli/advice.h"

#include "planner/planner.h"

/* Each is tried, since a refusal takes little time. Much of a small job's peak is Python and PyTorch themselves. */
const char *cli_advise_limit(const off_profile *profile, offrt_error *err) {
    static const char *const limits[] = {"50%", "60%", "70%", "80%", "90%", "min"};
    const size_t count = sizeof limits / sizeof *limits;
    for (size_t i = profile->step.inference ? count - 1 : 0; i < count; i++) {
        off_plan plan;
        if (off_planner_generate(profile, &(off_planner_options){.limit = limits[i]}, &plan, NULL, err) == OFFRT_OK) {
            off_plan_free(&plan);
            return limits[i];
        }
    }
    return NULL;
}
