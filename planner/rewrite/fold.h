/* Gradient accumulation: folds the passes between the first and the last into one that repeats. */
#ifndef OFF_FOLD_H
#define OFF_FOLD_H

#include "planner/model/problem.h"

/* Borrows its strings and modules from the profile that it was made from. */
typedef struct off_folded {
    off_profile profile;
    off_repeat repeat;
    off_pool pool;
} off_folded;

/* Where folding is not valid the result is the same profile, with no repeat. Free it whatever the result. */
offrt_status off_fold(const off_profile *profile, off_folded *out, offrt_error *err);
void off_folded_free(off_folded *folded);

#endif
