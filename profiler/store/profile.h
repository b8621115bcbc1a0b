/* A profile in memory, and its SQLite file. docs/profile-format.md gives the schema. */
#ifndef OFF_PROFILE_H
#define OFF_PROFILE_H

#include "base/link.h"
#include "base/step.h"

#define OFF_PROFILE_VERSION 2

/* No profile goes beyond these, or the limits in step.h. */
#define OFF_MAX_PROFILE_BYTES ((int64_t)1 << 30)
#define OFF_MAX_TEXT_BYTES (4 << 20)
#define OFF_MAX_MODULES 2000000
#define OFF_MAX_USES 20000000
#define OFF_MAX_SOURCES 20000000
#define OFF_MAX_RANKS 4096 /* on one node */

typedef enum off_phase {
    OFF_PHASE_FORWARD,
    OFF_PHASE_BACKWARD,
    OFF_PHASE_UPDATE,
    OFF_PHASE_OTHER,
    OFF_PHASES
} off_phase;

extern const char *const off_phase_names[OFF_PHASES];

/* Names are paths such as "blocks.0.mlp". The model itself is ""; further roots are "Class#2" and so on. */
typedef struct off_module {
    char *name;
    char *class_name;
    int32_t parent; /* an earlier module, or -1 */
} off_module;

/* What happens between a tick and the next, leaving out the recording's own transfers. */
typedef struct off_interval {
    double compute_s; /* the device is busy */
    double host_s;    /* under CUDA, the host runs Python and launches work, not counting its waits; on the CPU, 0 */
    bool syncs;       /* under CUDA, the host waits for the device here */
    off_phase phase;
    int32_t module; /* the module that the interval belongs to, or -1 */
} off_interval;

/* How the host would update a parameter: with a kernel, or with the script's optimizer on copies of one slice of the
 * parameters or of all. In the last case the operation ticks that follow the update's tick belong to it. */
typedef enum off_host_way { OFF_BY_KERNEL, OFF_BY_SLICE, OFF_BY_WHOLE, OFF_HOST_WAYS } off_host_way;

extern const char *const off_host_way_names[OFF_HOST_WAYS];

/* A parameter that the host could update, or that could be updated early. Those that share a tick do so together or not
 * at all. The way and its figures are only for the host. */
typedef struct off_candidate {
    int32_t buffer;
    int32_t tick; /* of kind OFFRT_TICK_UPDATE */
    off_host_way way;
    int32_t value_bytes; /* of one of its values: 2, 4 or 8 */
    double bytes_per_s;  /* the host's speed, in terms of what a single pass would read and write */
    bool clipped;        /* the last operation on its gradient before the update multiplies that by a number */
} off_candidate;

/* What one rank of a data-parallel job recorded. */
typedef struct off_rank {
    int32_t rank, world_size;
    int32_t local_ranks; /* how many shared its node */
    int32_t tick_count;
    bool departs;       /* its step has ticks that the profile lacks, or lacks some that it must have */
    int64_t peak_bytes; /* with nothing offloaded */
    int64_t kind_bytes[OFF_BUFFER_KINDS]; /* the most alive at any tick */
    int64_t bucket_bytes, gathered_bytes; /* DDP's and FSDP's, at most. They are among the unmanaged bytes. */
    double compute_s;                     /* of a step, waits for other ranks included */
    double bytes_per_s[OFF_DIRECTIONS];   /* of the nearest tier's link, with all local ranks copying */
} off_rank;

typedef struct off_profile {
    off_step step;
    off_interval *intervals; /* one for each tick */
    int32_t *buffer_modules; /* for each buffer, the module that saves or owns it, or -1 */
    off_module *modules;
    int32_t module_count;
    off_link links[OFF_TIERS];
    off_candidate *candidates; /* only under CUDA; in the order of their buffers */
    int32_t candidate_count;
    off_candidate *early_candidates; /* in the same order */
    int32_t early_count;
    /* None for a single process. Otherwise the rest describes one rank that needs as much as any of these, and the free
     * memory and disk are its share of the node's. */
    off_rank *ranks;
    int32_t rank_count;

    int64_t device_free_bytes; /* what the process could have used: the GPU's free memory, or available RAM */
    int64_t host_free_bytes;   /* available RAM, cgroups included */
    int64_t disk_free_bytes;   /* where the spill file was */
    int32_t timed_steps;
    char *device_name; /* "NVIDIA H100", or the processor's name */
    char *clock;       /* where compute_s comes from, in words */
    char *command;
    char *framework; /* "PyTorch 2.11.0" */
} off_profile;

/* How many processes share the node. A rank that plans for itself has only its own row. */
static inline int32_t off_profile_sharers(const off_profile *profile) {
    int32_t told = profile->rank_count ? profile->ranks->local_ranks : 1;
    return told > profile->rank_count ? told : profile->rank_count;
}

/* Replaces `path` all at once. The profile must be valid. */
offrt_status off_profile_write(const off_profile *profile, const char *path, offrt_error *err);

/* Reads and validates. On failure there is nothing to free. */
offrt_status off_profile_read(const char *path, off_profile *out, offrt_error *err);

/* off_step_validate, and: indices in range, times and speeds finite and not negative, the device's links present. */
offrt_status off_profile_validate(const off_profile *profile, offrt_error *err);

/* The largest footprint within the step when nothing is offloaded. */
typedef struct off_peak {
    int32_t tick;
    int64_t step_bytes;
    int64_t run_bytes;                         /* step_bytes, or the set-up's peak if that is more */
    int64_t kind_bytes[OFF_BUFFER_KINDS];      /* the buffers alive at that tick */
    int64_t kind_most_bytes[OFF_BUFFER_KINDS]; /* the most alive at any tick */
} off_peak;

offrt_status off_profile_peak(const off_profile *profile, off_peak *out, offrt_error *err);

/* Frees what the profile points to, all of which comes from malloc. Accepts a partly filled profile. */
void off_profile_free(off_profile *profile);

#endif
