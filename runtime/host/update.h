/* Adam, AdamW and SGD on the host, in one pass over memory. Every variant and thread count gives the same bits. */
#ifndef OFF_HOST_UPDATE_H
#define OFF_HOST_UPDATE_H

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum off_dtype { OFF_FLOAT32, OFF_BFLOAT16, OFF_FLOAT16, OFF_DTYPES } off_dtype;

typedef enum off_method { OFF_ADAM, OFF_SGD, OFF_METHODS } off_method;

/* PyTorch's options, under its names where it has one. */
typedef struct off_update_rule {
    off_method method;
    double lr, weight_decay;
    bool decoupled_weight_decay, maximize;
    double gradient_scale; /* multiplies each gradient first: a clip, or the inverse of a loss scale */
    int64_t step;          /* this one, counted from 1. SGD asks only whether it is the first */
    double beta1, beta2, eps;
    double momentum, dampening;
    bool nesterov;
} off_update_rule;

/* One parameter: arrays of `count` values that do not overlap, each aligned to its type. */
typedef struct off_operands {
    int64_t count;
    off_dtype weight_dtype, gradient_dtype;
    void *weights;
    void *gradients; /* left scaled, as PyTorch's fused optimizers leave them; only read if the scale is 1 */
    /* Only for 16-bit weights. A master that does not round to its weight is stale, and the weight takes its place. So
     * masters may start with any values, and never undo what someone else wrote to the weights. */
    float *masters;
    float *first_moments;  /* Adam's average, or SGD's buffer if it has momentum */
    float *second_moments; /* only for Adam */
    /* If not NULL, its weights, masters and moments are only read, and the arrays above get what they would become. */
    const struct off_operands *before;
} off_operands;

/* In rising order of preference. */
typedef enum off_variant { OFF_SCALAR, OFF_NEON, OFF_AVX2, OFF_AVX512, OFF_VARIANTS } off_variant;

extern const char *const off_variant_names[OFF_VARIANTS];

bool off_variant_runs_here(off_variant variant);
off_variant off_best_variant(void);

/* Uses up to `thread_count` threads, the caller's included. On failure nothing has changed. */
offrt_status off_host_update(const off_update_rule *rule, const off_operands *operands, off_variant variant,
                             int thread_count, offrt_error *err);

/* Times AdamW on arrays too large for the caches. The speed counts each byte that is read and each that is written. */
offrt_status off_host_calibrate(int thread_count, double *bytes_per_s, offrt_error *err);

#endif
