/* A first limit to try. */
#ifndef CLI_ADVICE_H
#define CLI_ADVICE_H

#include "profiler/store/profile.h"

/* A value of --limit for which the planner makes a plan of this profile, or NULL with the reason in `err`. */
const char *cli_advise_limit(const off_profile *profile, offrt_error *err);

#endif
