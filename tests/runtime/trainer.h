/* A client of the runtime without PyTorch: it "trains" a chain of layers whose kernels mix real data, so that one lost
 * write or stale read changes the final checksum. It runs on the CPU device, or on the test driver. */
#ifndef OFF_TEST_TRAINER_H
#define OFF_TEST_TRAINER_H

#include "profiler/recorder/recorder.h"
#include "runtime/core/runtime.h"

#define LAYERS 6
#define TENSOR_BYTES ((int64_t)64 << 10)

typedef struct tensor {
    uint32_t *data, *block, *aside; /* where it points, its device block, and a block that is being filled */
    int64_t size_bytes;
    offrt_buffer *buffer;
    bool written, pinned, held, host_only;
    struct tensor *source; /* with `seed`, an activation's recipe */
    uint32_t seed;
} tensor;

typedef struct trainer {
    bool cuda;
    bool refuses_memory;
    bool recomputes; /* activations have recipes, in chains of three, and the plan uses them all */
    bool refuses_drops;
    bool omits_exits;
    bool infers; /* a step is one call, which only reads the weights */
    int64_t activation_bytes;
    int passes; /* forward and backward passes in a step */
    offrt *rt;  /* NULL for a plain run */
    off_recorder *recorder;
    off_findings findings;
    tensor tensors[OFF_BUFFER_KINDS][LAYERS];
    uint32_t seed;
    int64_t allocated_bytes, peak_bytes, sampled_peak_bytes;
    int warning_count;
    char warning[1024];
    offrt_error err;
} trainer;

void trainer_init(trainer *t, bool cuda);
offrt_options trainer_options(trainer *t, const char *plan_path);

/* Creates the parameters. Open the runtime first, if there is to be one. */
void trainer_build(trainer *t);

/* Names every buffer that has a name, as after a change of plan. */
void trainer_name_all(trainer *t);

/* Each stops at the first tick that fails, with t->err filled in. */
offrt_status trainer_forward(trainer *t);
offrt_status trainer_backward(trainer *t);
offrt_status trainer_pass(trainer *t);
offrt_status trainer_update(trainer *t);
offrt_status trainer_step(trainer *t);
offrt_status trainer_evaluate(trainer *t);

/* Changes a tensor wherever it is, with no tick. */
void trainer_poke(trainer *t, tensor *target);

/* Closes the runtime, frees everything, and returns a checksum of the parameters and their state. */
uint64_t trainer_finish(trainer *t);

/* Opens a frugal runtime and its recorder. */
void trainer_start_recording(trainer *t);

/* Records a fresh trainer that is set up like `model`, and plans it. The caller frees the plan. */
void trainer_record(const trainer *model, off_profile *profile);
void trainer_plan(const trainer *model, const char *limit, const char *host_limit, const char *path, off_plan *plan);

#endif
