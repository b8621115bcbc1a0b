/* Made-up profiles: literal ones, transformers, and seeded random ones. Free them with off_profile_free. */
#ifndef OFF_TEST_PROFILES_H
#define OFF_TEST_PROFILES_H

#include "base/numbers.h"
#include "profiler/store/profile.h"

/* An empty step with ample tiers, links of 1 GiB/s and one module, the model. */
off_profile new_profile(off_device_kind device);
void set_link(off_profile *profile, off_tier tier, double out_bytes_per_s, double in_bytes_per_s, double duplex_share);
int32_t add_module(off_profile *profile, int32_t parent, const char *name);
int32_t add_tick(off_profile *profile, offrt_tick_kind kind, int32_t module, double compute_s);

/* A buffer born at a tick lives to the end of its last use, and any other for ever. Add uses in order. */
int32_t add_buffer(off_profile *profile, offrt_buffer_kind kind, const char *name, int64_t size_bytes, int32_t born);
void add_use(off_profile *profile, int32_t buffer, int32_t first, int32_t last, bool writes);

/* Gives an activation a recipe that is due at its next use after `born`, and starts one tick before its birth. */
void add_recipe(off_profile *profile, int32_t buffer, const int32_t *sources, int32_t source_count, double compute_s);

/* Adds the step tick, and validates. */
void finish_profile(off_profile *profile);

typedef struct transformer {
    off_device_kind device;
    int layers, width, vocabulary, tokens, passes;
    double flops_per_s;
    bool frozen; /* only the head trains */
    bool clips;  /* a pass over all gradients precedes the update */
} transformer;

/* The CPU has a disk of 2 GB/s in and 1 GB/s out; a GPU has that, and a host link of 25 GB/s. */
off_profile transformer_profile(transformer shape);

/* 14 layers on a CPU, with a plain peak of about 3.4 GiB. */
extern const transformer small_gpt;

/* A decoder with gated MLPs and grouped-query attention, in bf16 with two fp32 moments, on a GPU with no disk tier. */
typedef struct llama {
    int layers, width, hidden, key_width, vocabulary, sequence, tokens, passes;
    bool tied; /* the head shares the embedding's weight */
} llama;

typedef struct card {
    double flops_per_s, memory_bytes_per_s, link_bytes_per_s; /* as achieved, not as advertised */
} card;

extern const llama llama_1b, llama_8b, llama_70b;
extern const card pcie4_gpu, pcie5_gpu;

/* Every activation but the embedding's output has a recipe. */
off_profile llama_profile(llama shape, card machine);

uint32_t random_below(uint64_t *state, uint32_t bound);

/* Any shape that a profile may have: wrapping lives, unused and frozen buffers, accumulation, scarce tiers. */
off_profile random_profile(uint64_t seed);

/* Layers that are each checkpointed, with one result, and whose updates could run early. Every interval that computes
 * takes 1 s, every buffer has 1 GiB, and there is one of state for each weight. With a seed, all of that varies. */
off_profile checkpointed_profile(off_device_kind device, int32_t layers, int32_t passes, uint64_t seed);

/* A few models, some of which are called many times in a row. */
off_profile random_inference_profile(uint64_t seed);

#endif
