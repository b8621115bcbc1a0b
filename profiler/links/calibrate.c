#include "profiler/links/calibrate.h"

#include "base/numbers.h"
#include "profiler/links/load.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW 4 /* copies in flight each way, each with a slot of the block to itself */
#define SLOTS (OFF_DIRECTIONS * WINDOW)
#define MAX_SLOT_BYTES (OFF_MAX_CALIBRATION_BYTES / (int64_t)SLOTS)
#define MIN_VOLUME_BYTES (8 * OFF_MIB)
#define MAX_VOLUME_BYTES OFF_GIB
#ifndef MAX_PASS_S
#define MAX_PASS_S 1.0 /* a slow link is measured for this long instead of over the whole volume */
#endif
#define SMALL_BYTES (16 * OFF_KIB)
#define SMALL_COPIES 128
#define TIMED_COPIES 128

typedef struct bench {
    off_device *device;
    off_company company;
    off_load *load; /* on the CPU device */
    char *block;
    int64_t slot_bytes;
    int64_t volume_bytes; /* of one pass */
    off_region region;
    int64_t home_count; /* homes in the region; at least SLOTS */
} bench;

/* A run of copies in one direction, round and round some of the homes. */
typedef struct flow {
    off_direction direction;
    int64_t copy_bytes, first_home, home_count;
    int64_t started, finished;
    off_transfer *in_flight[WINDOW];
    int64_t spans_ns[TIMED_COPIES][2]; /* of the first copies, over a GPU's link to the host */
} flow;

typedef struct pass {
    int64_t copies;
    double copy_s, lost_s; /* for one copy, and for all */
} pass;

static double seconds_since(int64_t start_ns) {
    return off_seconds(off_max(1, off_now_ns() - start_ns));
}

static int64_t start_together(const bench *on) {
    if (on->company.meet)
        on->company.meet(on->company.user);
    return off_now_ns();
}

/* Adjacent homes could go as one request, and a link's figures are those of single copies. */
static int64_t stride_bytes(const bench *on) {
    return on->slot_bytes + OFF_HOME_ALIGN;
}

static offrt_status start_next(const bench *on, flow *run, offrt_error *err) {
    int64_t slot = run->started % WINDOW;
    int64_t offset = (run->first_home + run->started % run->home_count) * stride_bytes(on);
    off_copy copy = {run->direction, on->block + (run->direction * WINDOW + slot) * on->slot_bytes, on->region,
                     run->copy_bytes, NULL};
    if (on->region.tier == OFF_TIER_HOST && run->started < TIMED_COPIES)
        copy.span_ns = run->spans_ns[run->started];
    copy.home.address += offset;
    copy.home.device_address = on->region.device_address ? on->region.device_address + offset : NULL;
    copy.home.file_offset += offset;
    OFF_TRY(on->device->ops->start(on->device, &copy, &run->in_flight[slot], err));
    run->started++;
    return OFFRT_OK;
}

static offrt_status finish_oldest(const bench *on, flow *run, offrt_error *err) {
    return on->device->ops->finish(on->device, run->in_flight[run->finished++ % WINDOW], err);
}

/* Leaves nothing in flight, and returns the first failure, starting with `status`. */
static offrt_status drain(const bench *on, flow *run, offrt_status status, offrt_error *err) {
    while (run->finished < run->started) {
        offrt_status finished = finish_oldest(on, run, status == OFFRT_OK ? err : NULL);
        status = status == OFFRT_OK ? finished : status;
    }
    offrt_status synchronized = on->device->ops->synchronize(on->device, status == OFFRT_OK ? err : NULL);
    return status == OFFRT_OK ? synchronized : status;
}

static int by_value(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* The median by the GPU's own clock, or `otherwise_s`. The window lasts about a millisecond on that link, so the host's
 * clock would count every moment for which a busy machine keeps this thread from running. */
static double usual_copy_s(const bench *on, const flow *run, double otherwise_s) {
    int64_t lengths_ns[TIMED_COPIES];
    size_t count = 0;
    on->device->ops->read_stamps(on->device);
    for (int i = 0; i < TIMED_COPIES; i++)
        if (run->spans_ns[i][0] && run->spans_ns[i][1] > run->spans_ns[i][0])
            lengths_ns[count++] = run->spans_ns[i][1] - run->spans_ns[i][0];
    qsort(lengths_ns, count, sizeof *lengths_ns, by_value);
    return count ? off_seconds(lengths_ns[count / 2]) : otherwise_s;
}

static offrt_status run_alone(const bench *on, off_direction direction, int64_t copy_bytes, int64_t copies, pass *out,
                              offrt_error *err) {
    flow run = {.direction = direction, .copy_bytes = copy_bytes, .home_count = on->home_count};
    int64_t start_ns = start_together(on);
    double lost_before_s = off_load_lost_s(on->load);
    offrt_status status = OFFRT_OK;
    while (status == OFFRT_OK && run.started < copies && (run.started < SLOTS || seconds_since(start_ns) < MAX_PASS_S))
        status = run.started - run.finished < WINDOW ? start_next(on, &run, err) : finish_oldest(on, &run, err);
    status = drain(on, &run, status, err);
    double mean_s = seconds_since(start_ns) / (double)off_max(run.started, 1);
    double lost_s = off_load_lost_s(on->load) - lost_before_s;
    *out = (pass){run.started, usual_copy_s(on, &run, mean_s), lost_s};
    return status;
}

/* Keeps the window full without ever waiting, which would tie this direction to the pace of the other. */
static offrt_status top_up(const bench *on, flow *run, int64_t start_ns, double *bytes_per_s, offrt_error *err) {
    if (run->finished < run->started && on->device->ops->ended(on->device, run->in_flight[run->finished % WINDOW])) {
        OFF_TRY(finish_oldest(on, run, err));
        *bytes_per_s = (double)(run->finished * run->copy_bytes) / seconds_since(start_ns);
    }
    while (run->started - run->finished < WINDOW)
        OFF_TRY(start_next(on, run, err));
    return OFFRT_OK;
}

static offrt_status measure_duplex(const bench *on, off_link *link, offrt_error *err) {
    int64_t half = on->home_count / 2, copies = on->volume_bytes / on->slot_bytes / 2;
    flow runs[OFF_DIRECTIONS] = {
        {.direction = OFF_OUT, .copy_bytes = on->slot_bytes, .home_count = half},
        {.direction = OFF_IN, .copy_bytes = on->slot_bytes, .first_home = half, .home_count = half},
    };
    int64_t start_ns = start_together(on);
    offrt_status status = OFFRT_OK;
    for (int64_t least = 0; status == OFFRT_OK && least < copies;) {
        for (int way = 0; way < OFF_DIRECTIONS && status == OFFRT_OK; way++)
            status = top_up(on, &runs[way], start_ns, &link->duplex_bytes_per_s[way], err);
        least = off_min(runs[OFF_OUT].finished, runs[OFF_IN].finished);
        if (least >= WINDOW && seconds_since(start_ns) > MAX_PASS_S)
            break;
        if (on->region.tier == OFF_TIER_DISK)
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL); /* the workers may need this core */
    }
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        status = drain(on, &runs[way], status, err);
    for (int way = 0; way < OFF_DIRECTIONS; way++) {
        double copy_s = usual_copy_s(on, &runs[way], 0);
        double bytes_per_s = copy_s > 0 ? (double)on->slot_bytes / copy_s : link->duplex_bytes_per_s[way];
        link->duplex_bytes_per_s[way] = fmin(bytes_per_s, link->bytes_per_s[way]);
    }
    return status;
}

static offrt_status measure_direction(const bench *on, off_direction way, off_link *link, offrt_error *err) {
    pass large, small;
    OFF_TRY(run_alone(on, way, on->slot_bytes, on->volume_bytes / on->slot_bytes, &large, err));
    OFF_TRY(run_alone(on, way, SMALL_BYTES, SMALL_COPIES, &small, err));
    double large_bytes = (double)(large.copies * on->slot_bytes);
    link->bytes_per_s[way] = (double)on->slot_bytes / large.copy_s;
    link->latency_s[way] = fmax(0, small.copy_s - SMALL_BYTES / link->bytes_per_s[way]);
    /* Compute threads meet at barriers, so the time that a copy takes from one of them is lost to all. */
    link->compute_s_per_byte[way] = fmax(0, large.lost_s) / large_bytes;
    return OFFRT_OK;
}

/* At worst compute stands still for as long as copies run. */
static void cap_lost_compute(off_link *link) {
    double pace = 0;
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        pace += link->duplex_bytes_per_s[way] / link->bytes_per_s[way];
    for (int way = 0; way < OFF_DIRECTIONS; way++)
        link->compute_s_per_byte[way] = fmin(link->compute_s_per_byte[way], 1 / link->bytes_per_s[way] / fmax(1, pace));
}

/* Memory is as fast in one place as in another. A disk is crossed widely, to get past its caches. */
static offrt_status add_homes(bench *on, off_tier tier, offrt_error *err) {
    on->home_count = SLOTS;
    if (tier == OFF_TIER_DISK) {
        off_device_info info;
        OFF_TRY(on->device->ops->info(on->device, &info, err));
        on->home_count = off_max(SLOTS, off_min(on->volume_bytes, info.disk_free_bytes / 4) / stride_bytes(on));
    }
    OFF_TRY(on->device->ops->grow(on->device, tier, on->home_count * stride_bytes(on), &on->region, err));
    /* A plan overwrites its homes. The first write has a cost of its own, and unwritten extents are read for free. */
    pass first;
    OFF_TRY(run_alone(on, OFF_OUT, on->slot_bytes, on->home_count, &first, err));
    on->home_count = first.copies;
    return OFFRT_OK;
}

static offrt_status measure_tier(bench *on, off_tier tier, off_link *out, offrt_error *err) {
    off_link link = {0};
    OFF_TRY(add_homes(on, tier, err));
    OFF_TRY(measure_direction(on, OFF_OUT, &link, err));
    OFF_TRY(measure_direction(on, OFF_IN, &link, err));
    OFF_TRY(measure_duplex(on, &link, err));
    cap_lost_compute(&link);
    *out = link;
    return OFFRT_OK;
}

/* Some disks compress or skip zeros, which they cannot do to tensors. */
static void fill_with_noise(uint64_t *words, int64_t count) {
    uint64_t state = 1;
    for (int64_t i = 0; i < count; i++)
        words[i] = state = state * 6364136223846793005U + 1442695040888963407U;
}

static offrt_status measure_tiers(bench *on, int tier_count, off_link links[OFF_TIERS], offrt_error *err) {
    if (on->device->kind == OFF_DEVICE_CPU) {
        fill_with_noise((uint64_t *)on->block, SLOTS * on->slot_bytes / (int64_t)sizeof(uint64_t));
        if (!(on->load = off_load_start()))
            return off_no_memory(err);
        offrt_status status = measure_tier(on, OFF_TIER_DISK, &links[OFF_TIER_DISK], err);
        off_load_stop(on->load);
        return status;
    }
    OFF_TRY(on->device->ops->synchronize(on->device, err));
    OFF_TRY(measure_tier(on, OFF_TIER_HOST, &links[OFF_TIER_HOST], err));
    offrt_status status =
        tier_count > OFF_TIER_DISK ? measure_tier(on, OFF_TIER_DISK, &links[OFF_TIER_DISK], err) : OFFRT_OK;
    return status == OFFRT_IO || status == OFFRT_NO_MEMORY ? OFFRT_OK : status;
}

offrt_status off_calibrate(off_device *device, int64_t volume_bytes, int64_t block_bytes, off_link links[OFF_TIERS],
                           offrt_error *err) {
    return off_calibrate_with((off_company){0}, device, OFF_TIERS, volume_bytes, block_bytes, links, err);
}

offrt_status off_calibrate_with(off_company company, off_device *device, int tier_count, int64_t volume_bytes,
                                int64_t block_bytes, off_link links[OFF_TIERS], offrt_error *err) {
    memset(links, 0, OFF_TIERS * sizeof *links);
    bench on = {.device = device,
                .company = company,
                .volume_bytes = off_max(MIN_VOLUME_BYTES, off_min(volume_bytes, MAX_VOLUME_BYTES))};
    int64_t usable_bytes = off_min(off_max(block_bytes, OFF_MIB), on.volume_bytes);
    on.slot_bytes = off_min(usable_bytes / SLOTS, MAX_SLOT_BYTES) / OFF_HOME_ALIGN * OFF_HOME_ALIGN;
    void *block;
    OFF_TRY(device->ops->allocate(device, SLOTS * on.slot_bytes, &block, err));
    on.block = block;
    offrt_status status = measure_tiers(&on, tier_count, links, err);
    device->ops->deallocate(device, block, SLOTS * on.slot_bytes);
    return status;
}
