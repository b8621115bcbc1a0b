/* The training device and the tiers below it, behind one table of functions. Calls on one device never overlap, but
 * may come from any thread. */
#ifndef OFF_DEVICE_H
#define OFF_DEVICE_H

#include "base/link.h"
#include "base/step.h"

#include <stddef.h>

typedef struct off_origin off_origin;

/* A piece of a tier, or a home within one. Aligned to OFF_HOME_ALIGN, and valid until the device is closed. */
typedef struct off_region {
    off_tier tier;
    char *address;        /* for the host: pinned memory, or a shared mapping of the spill file */
    char *device_address; /* for the device's kernels; NULL if they cannot reach it (under a GPU: disk, pageable) */
    int64_t file_offset;  /* on the disk */
    off_origin *origin;   /* NULL, or the script's file that takes the spill file's place */
} off_region;

typedef struct off_copy {
    off_direction direction;
    void *block; /* device memory, at any alignment; nothing past size_bytes is touched */
    off_region home;
    int64_t size_bytes;
    /* NULL, or two numbers for the times at which the link begins and ends the copy. They are written like stamps. */
    int64_t *span_ns;
} off_copy;

typedef struct off_transfer off_transfer;
typedef struct off_sign off_sign;

typedef struct off_device_info {
    char name[128];
    int64_t free_bytes;      /* device memory that nobody uses now; on the CPU, available RAM */
    int64_t process_bytes;   /* device memory that this process uses now; on the CPU, its resident memory */
    int64_t disk_free_bytes; /* where the spill file is or would be */
} off_device_info;

typedef struct off_stalls {
    int64_t count;
    double seconds;
} off_stalls;

typedef struct off_lap {
    double device_s; /* from its beginning to its end, as compute reached them */
    double tail_s;   /* the part of that after the host had ended it */
} off_lap;

typedef struct off_device off_device;

typedef struct off_device_ops {
    /* Adds size_bytes, a multiple of OFF_HOME_ALIGN, to a tier. Where pinning is refused the host tier gives pageable
     * memory, with a NULL device_address. The spill file is created on first use. */
    offrt_status (*grow)(off_device *device, off_tier tier, int64_t size_bytes, off_region *out, offrt_error *err);

    /* The same for the host tier, but where pinning is refused it adds nothing, and the region's address is NULL.
     * NULL on the CPU. */
    offrt_status (*grow_pinned)(off_device *device, int64_t size_bytes, off_region *out, offrt_error *err);

    /* Makes a home of it. A copy out to that only compares, and fails with OFFRT_MISMATCH if the two differ. */
    offrt_status (*open_origin)(off_device *device, off_origin *origin, off_region *out, offrt_error *err);

    /* Names the stream on which the client now computes, allocates and frees. Until the first call, the default one.
     * "Compute" below means the work on every stream named so far, each of which must outlive the device. */
    offrt_status (*use_stream)(off_device *device, void *stream, offrt_error *err);

    /* Starts a copy, ordered after all compute issued so far and after every finished transfer. Copies in one direction
     * and tier start in the order of these calls. */
    offrt_status (*start)(off_device *device, const off_copy *copy, off_transfer **out, offrt_error *err);

    /* Orders all later compute after the copy, and frees the transfer whatever the result. Blocks the host only for
     * the disk and pageable memory. After a failure the copy's target holds garbage, but nothing touches it any more.
     */
    offrt_status (*finish)(off_device *device, off_transfer *transfer, offrt_error *err);

    /* Between these, a copy may be held back until the batch ends or a transfer is finished, so that several share
     * their ordering. It then follows any compute issued meanwhile too, and `finish` reports a failure to start it.
     * Times are exact only if the client computes nothing within a batch. Batches do not nest, and ending none is
     * harmless. */
    void (*begin_batch)(off_device *device);
    offrt_status (*end_batch)(off_device *device, offrt_error *err);

    /* Whether the copy has ended, well or badly. Never blocks. For measuring: no plan's action may depend on it. */
    bool (*ended)(off_device *device, off_transfer *transfer);

    /* Called before the client frees a block: orders each of its streams after the others, because the allocator hands
     * a freed block out again on one of them at once. Free with one stream. */
    offrt_status (*join)(off_device *device, offrt_error *err);

    /* Blocks the host until all compute, and with it every finished transfer, is complete. */
    offrt_status (*synchronize)(off_device *device, offrt_error *err);

    /* A sign is reached when all compute so far is complete, and every copy to the host tier that has been started.
     * Each must be awaited once, which blocks and frees it. That may be at any time, on any thread. NULL on the CPU. */
    offrt_status (*post_sign)(off_device *device, off_sign **out, offrt_error *err);
    offrt_status (*await_sign)(off_device *device, off_sign *sign, offrt_error *err);

    /* Drops the spill file's pages from this process and from the page cache, writing out those that changed. Unlike
     * the other functions it may be called at any time, from any thread. */
    void (*drop_pages)(off_device *device);
    /* The same for this process only, which needs no wait for the disk. */
    void (*unmap_pages)(off_device *device);

    /* The waits in `finish` that held compute up, so far. Never blocks, so a GPU's latest ones may be missing. */
    off_stalls (*stalls)(off_device *device);

    /* *when_ns gets the time, as of off_now_ns, at which compute reaches this point. Never blocks. The number is
     * written within this or a later call on the device, so it must stay valid until read_stamps or close. If the time
     * is lost, it is left as it was. */
    void (*stamp)(off_device *device, int64_t *when_ns);

    /* Fills in every stamp, and the span of every finished transfer, waiting for the device if need be. */
    void (*read_stamps)(off_device *device);

    /* Gives up the unread stamps whose numbers lie in this memory, so that it can be used again. Never blocks. */
    void (*forget_stamps)(off_device *device, const void *memory, size_t size_bytes);

    /* A stopwatch for the compute between the first two. NULL on the CPU.
     *
     * Compute begins the lap no sooner than `lead_s` from now. Where that is 0 or cannot be had, `led` is false, and
     * the host waits until compute is idle instead. Beginning again restarts the lap. */
    offrt_status (*begin_lap)(off_device *device, double lead_s, bool *led, offrt_error *err);
    /* Never blocks. Unless compute has `caught_up`, by beginning the lap already, none of the lap is the host's time.
     */
    offrt_status (*end_lap)(off_device *device, bool *caught_up, offrt_error *err);
    /* Waits for all compute, and gives the laps that ended since the last call. They are valid until the next lap. */
    offrt_status (*read_laps)(off_device *device, const off_lap **laps, size_t *count, offrt_error *err);

    offrt_status (*info)(off_device *device, off_device_info *out, offrt_error *err);

    /* Device memory of the runtime's own, for calibration. */
    offrt_status (*allocate)(off_device *device, int64_t size_bytes, void **block, offrt_error *err);
    void (*deallocate)(off_device *device, void *block, int64_t size_bytes);

    /* Frees everything. Every transfer must have been finished. */
    void (*close)(off_device *device);
} off_device_ops;

struct off_device {
    const off_device_ops *ops;
    off_device_kind kind;
};

/* `ordinal` picks the GPU. A NULL spill_dir means the first usable of $TMPDIR, /var/tmp, the working folder and /tmp.
 */
offrt_status off_device_open(off_device_kind kind, int ordinal, const char *spill_dir, off_device **out,
                             offrt_error *err);

/* RAM that this process could still take: MemAvailable, or less if a cgroup (v1 or v2) says so. */
int64_t off_host_available_bytes(void);

#endif
