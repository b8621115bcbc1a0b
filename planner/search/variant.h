/* The problem that is left once it is known which activations are recomputed. Each recompute becomes an interval of its
 * own, just before the tick that needs it, which reads the sources and writes the activation. So the search for
 * transfers fetches sources in time, and may store a result again, without knowing of recipes. */
#ifndef OFF_VARIANT_H
#define OFF_VARIANT_H

#include "planner/model/simulate.h"

/* Must not move. Its buffers have the numbers of the original's. */
typedef struct off_variant {
    const off_problem *original;
    off_profile profile;
    off_problem problem;
    int32_t *first_tick; /* for each of the original's ticks, the first of those that stand for it */
    int32_t *recomputed; /* for each tick, the activation that its interval recomputes, or -1 */
    int32_t *dropped_at; /* for each buffer, the tick of its drop, or 0 */
    int32_t *origins;    /* for each gap, the original's gap that it is a part of, or -1 */
    off_pool pool;
} off_variant;

/* `chosen` has an item for each buffer, true only where a gap has a recipe. Free the variant whatever the result. */
offrt_status off_variant_init(off_variant *variant, const off_problem *original, const bool *chosen, offrt_error *err);
void off_variant_free(off_variant *variant);

/* The original's tick at which one of the variant's takes place. */
int32_t off_variant_origin(const off_variant *variant, int32_t tick);

/* Turns a script for the variant into one for the original, adding the drops and recomputes. `scratch` has an item for
 * each buffer. */
void off_variant_flatten(const off_variant *variant, const off_script *from, off_script *to, off_ranked *scratch);

#endif
