/* What a plan adds to the host's time under a GPU, where a slow host leaves the device idle. docs/planner.md says how
 * the figures were found. On the CPU device they are lost in the kernels' own time. */
#ifndef OFF_HOST_COST_H
#define OFF_HOST_COST_H

#include "base/numbers.h"
#include "base/step.h"

#include <math.h>

#define OFF_TICK_HOST_S 8e-6
#define OFF_TAPE_HOST_S 6e-6 /* for each tick of a plan that recomputes anything */
#define OFF_ACTION_HOST_S 12e-6
#define OFF_DROP_HOST_S 50e-6
#define OFF_EARLY_HOST_S 70e-6   /* for each parameter and state that is updated early */
#define OFF_RESULT_HOST_S 150e-6 /* for following the calls around each result within a checkpoint */
/* A full heap has no hole for a temporary this large, and maps scattered chunks for it. */
#define OFF_MAPPED_GROWTH_BYTES (256 * OFF_MIB)
#define OFF_MAP_S_PER_GIB 2e-3
/* The figures above hold for a host with this `python_s`, which is also assumed where a profile has none. */
#define OFF_REFERENCE_PYTHON_S 230e-6

static inline double off_host_cost_s(const off_step *step, double seconds) {
    double scale = step->python_s > 0 ? step->python_s / OFF_REFERENCE_PYTHON_S : 1;
    return step->device == OFF_DEVICE_CUDA ? scale * seconds : 0;
}

/* What the search adds to a step's time. The host's work is a cost even while the GPU hides it: that takes a core from
 * the script's loaders, and a busier machine or a faster card shows it. Some is free: a quarter more than the script
 * has itself and a tenth of a second, or an eighth of the step. */
static inline double off_host_burden_s(double step_s, double host_s, double plain_host_s) {
    return 2 * fmax(host_s - fmax(step_s / 8, 1.25 * plain_host_s + 0.1), 0);
}

/* In the forward pass, for noting a recipe's calls and dropping its activation. The script's own repeats need neither.
 */
static inline double off_noting_host_s(const off_step *step, const off_recipe *recipe) {
    bool is_charged = step->device == OFF_DEVICE_CUDA && !recipe->by_script;
    return is_charged ? recipe->host_s / 2 + off_host_cost_s(step, OFF_DROP_HOST_S) : 0;
}

#endif
