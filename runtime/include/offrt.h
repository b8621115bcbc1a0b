/* liboffrt executes an offloading plan.
 *
 * The client owns the buffers and does the computing. It tells the runtime which buffers exist, and calls offrt_tick at
 * the points of the training step. The runtime decides what moves and when, makes the copies, and calls back to have
 * device blocks allocated and buffers repointed.
 *
 * A buffer that is away points at its home, a mapping of pinned memory or of the spill file, so it can still be read
 * and written, only more slowly. A client that departs from the plan therefore stays correct.
 *
 * Calls on one runtime must not overlap, and may come from any thread. Callbacks run on the caller's thread and must
 * not call the runtime. No function exits or prints. After a failure every buffer still holds its data, and the runtime
 * may be used further. `err` may be NULL. */
#ifndef OFFRT_H
#define OFFRT_H

#include "offrt_types.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OFFRT_API __attribute__((visibility("default")))

typedef struct offrt offrt;
typedef struct offrt_buffer offrt_buffer;

typedef enum offrt_place {
    OFFRT_ON_DEVICE, /* the block that `allocate` returned */
    OFFRT_AT_HOME,   /* a home that the device can read and write */
    OFFRT_HOST_ONLY  /* a home that only the host can reach; never used for what is exposed */
} offrt_place;

/* Flags that `inspect` returns. */
enum {
    OFFRT_WRITTEN = 1, /* it may have changed since the last `hold` or `move`; when in doubt, say so */
    OFFRT_PINNED = 2,  /* it must stay at its address for now */
    OFFRT_EXPOSED = 4  /* kernels may touch it at any time, as is assumed of weights and gradients unless caught */
};

/* `tag` is the pointer that was given to offrt_add. */
typedef struct offrt_options {
    size_t struct_size;    /* sizeof(offrt_options) */
    const char *plan_path; /* the plan also says whether the device is the CPU or a GPU */
    const char *spill_dir; /* NULL: $TMPDIR, /var/tmp or the working folder, whichever is first on a disk */
    int gpu;               /* the CUDA device's ordinal */
    bool strict;           /* going over the limit is an error instead of a warning */
    /* The client sees to it that no kernel gets a parameter or a gradient that is OFFRT_HOST_ONLY. Under a GPU they may
     * then go to the disk or to pageable memory; otherwise a plan that has any on the disk is refused. */
    bool catches_accesses;

    void *user; /* passed to every callback */
    unsigned (*inspect)(void *user, void *tag);
    /* A copy starts: forget earlier writes, and keep the buffer's memory alive until `drop`. */
    void (*hold)(void *user, void *tag);
    /* Returns a new device block for a held buffer, and keeps it aside. NULL if there is no memory. */
    void *(*allocate)(void *user, void *tag);
    /* Points the buffer at `address`, frees the device block that it leaves, if any, and forgets earlier writes. */
    void (*move)(void *user, void *tag, void *address, offrt_place place);
    /* The copy is over: free any block that is still kept aside. */
    void (*drop)(void *user, void *tag);
    /* Optional. What counts against the limit now, without cached blocks, and the highest it has been, with them. */
    void (*memory)(void *user, int64_t *used_bytes, int64_t *peak_bytes);
    /* Optional. Each kind of warning is given once. */
    void (*warn)(void *user, const char *message);
    /* Optional, for offrt_set_recipe. Frees an activation's block with no copy made, unless it has changed since its
     * recipe was set or anything could touch it before the next tick that uses it. Returns whether it did. */
    bool (*discard)(void *user, void *tag);
    /* Gives a discarded activation a new block, runs its recipe, and returns the block. NULL if there is no memory. */
    void *(*recompute)(void *user, void *tag);
} offrt_options;

/* Reads and checks the plan, opens the device, and reserves the plan's pinned arena and spill file. */
OFFRT_API offrt_status offrt_open(const offrt_options *options, offrt **out, offrt_error *err);

/* Replaces the plan, after a step tick or between two calls of inference. The new one is read and checked first, and
 * must be for the same kind of device; after any failure the old one is still in force.
 *
 * Buffers stay where they are, with their homes and recipes, but lose their names: call offrt_name again for each. The
 * tiers grow by what they lack for the new plan, and never shrink. The next step moves the buffers to where that plan
 * has them, within its limit, and does not count as a departure; the steps after it are as planned.
 *
 * The statistics go on, with the new plan's limit and predictions, and a timeline starts again. A peak that was reached
 * before this call does not count as going over the new limit. */
OFFRT_API offrt_status offrt_set_plan(offrt *rt, const char *plan_path, offrt_error *err);

/* Introduces a buffer that is on the device. An activation is identified by the save tick that follows. */
OFFRT_API offrt_status offrt_add(offrt *rt, offrt_buffer_kind kind, void *block, int64_t size_bytes, void *tag,
                                 offrt_buffer **out, offrt_error *err);

/* Identifies any other buffer by its name in the plan, which an earlier holder of that name loses. A buffer that the
 * plan does not know moves only when memory is short. */
OFFRT_API offrt_status offrt_name(offrt *rt, offrt_buffer *buffer, const char *name, offrt_error *err);

/* Says that the activation just added can be computed again from `sources`, which will be on the device when
 * `recompute` is called. The client must keep their present values until then, even of one that it changes or removes.
 * Where the plan drops an activation that has no recipe, it is copied out instead. */
OFFRT_API offrt_status offrt_set_recipe(offrt *rt, offrt_buffer *buffer, offrt_buffer *const *sources,
                                        size_t source_count, offrt_error *err);

/* Forgets a buffer, after ending any copy of it. Its home is reused, so nothing may point there any more. */
OFFRT_API void offrt_remove(offrt *rt, offrt_buffer *buffer);

/* Runs the plan's actions for this point of the step. On return `uses`, and whatever the plan says is used before the
 * next tick, are on the device. A tick that the plan does not expect is served on demand, within the limit; the plan
 * resumes at the next forward, update or step tick. An enter, exit or accumulate tick may be left out if no tick of its
 * kind and label has an action or starts a use.
 *
 * Under a plan for inference every outermost call starts with a forward tick, the calls may come in any order and
 * number, and there are no step ticks. A buffer that such a plan lists as a cast is the client's to make and widen. */
OFFRT_API offrt_status offrt_tick(offrt *rt, offrt_tick_kind kind, const char *label, offrt_buffer *const *uses,
                                  size_t use_count, offrt_error *err);

/* Gives the size of the inputs of the call that the next tick starts. If they are larger than recorded, the runtime
 * makes room ahead of the need. */
OFFRT_API void offrt_set_input(offrt *rt, int64_t input_bytes);

/* Names the CUstream on which the client computes, allocates and frees from now on. At first, the default stream. */
OFFRT_API offrt_status offrt_set_stream(offrt *rt, void *stream, offrt_error *err);

/* Between ticks, as when a model is being built: moves buffers other than `keep` away until there is room for the
 * plan's largest buffer twice over. */
OFFRT_API offrt_status offrt_make_room(offrt *rt, offrt_buffer *const *keep, size_t keep_count, offrt_error *err);

/* Compares the model with the one in the plan, line by line, and names the first difference. */
OFFRT_API offrt_status offrt_check_model(const offrt *rt, const char *const *lines, size_t line_count,
                                         offrt_error *err);

/* From now on, notes when things happen in some of the steps. The statistics gain a timeline of the latest, for
 * `offplan report` and `offplan trace`, and offrt_stats waits for the device. */
OFFRT_API offrt_status offrt_keep_timeline(offrt *rt, offrt_error *err);

/* The run's statistics as a JSON object, which the caller frees with free(). NULL if memory ran out. */
OFFRT_API char *offrt_stats(offrt *rt);

/* Brings every buffer back to the device, whatever the limit. One that is pinned at its home stays there, and
 * makes it fail with OFFRT_CLIENT. */
OFFRT_API offrt_status offrt_restore(offrt *rt, offrt_error *err);

/* Removes all buffers and frees the runtime. Buffers that are away lose their data. Accepts NULL. */
OFFRT_API void offrt_close(offrt *rt);

#ifdef __cplusplus
}
#endif

#endif
