#include "runtime/core/homes.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

/* Smaller pieces would lose too much at their ends. */
#define LEAST_PIECE_BYTES (64 * OFF_MIB)

/* Every taken home can split a piece once more, so this much room means that giving one back never allocates. */
static bool reserve_holes(off_homes *homes) {
    return off_array_reserve(&homes->holes.items, &homes->holes.capacity,
                             homes->taken_count + (size_t)homes->piece_count + 1, sizeof(off_home));
}

static void advance(off_region *region, int64_t bytes) {
    region->address += bytes;
    region->file_offset += bytes;
    if (region->device_address)
        region->device_address += bytes;
}

static void remove_hole(off_homes *homes, size_t index) {
    off_home *hole = &homes->holes.items[index];
    memmove(hole, hole + 1, (--homes->holes.count - index) * sizeof *hole);
}

static void add_piece(off_homes *homes, off_region region, int64_t size_bytes) {
    homes->holes.items[homes->holes.count++] = (off_home){region, size_bytes, homes->piece_count++};
    homes->size_bytes += size_bytes;
    homes->pinning_refused |= region.tier == OFF_TIER_HOST && !region.device_address;
}

/* Halves the size of a piece at each refusal, which may be of that size or of the total. */
static offrt_status grow_pinned(off_homes *homes, off_device *device, int64_t *left_bytes, int64_t grain_bytes,
                                offrt_error *err) {
    for (int64_t piece_bytes = *left_bytes; *left_bytes > 0; piece_bytes = off_min(piece_bytes, *left_bytes)) {
        off_region region;
        if (!reserve_holes(homes))
            return off_no_memory(err);
        OFF_TRY(device->ops->grow_pinned(device, piece_bytes, &region, err));
        if (region.address) {
            add_piece(homes, region, piece_bytes);
            *left_bytes -= piece_bytes;
        } else if (piece_bytes > grain_bytes && piece_bytes >= 2 * LEAST_PIECE_BYTES) {
            piece_bytes = off_round_up(piece_bytes / 2, grain_bytes);
        } else {
            break;
        }
    }
    return OFFRT_OK;
}

offrt_status off_homes_grow(off_homes *homes, off_device *device, off_tier tier, int64_t size_bytes,
                            int64_t grain_bytes, offrt_error *err) {
    int64_t left_bytes = off_round_up(size_bytes, OFF_HOME_ALIGN);
    if (tier == OFF_TIER_HOST && device->ops->grow_pinned && !homes->pinning_refused)
        OFF_TRY(grow_pinned(homes, device, &left_bytes, grain_bytes, err));
    if (!left_bytes)
        return OFFRT_OK;
    off_region region;
    if (!reserve_holes(homes))
        return off_no_memory(err);
    OFF_TRY(device->ops->grow(device, tier, left_bytes, &region, err));
    add_piece(homes, region, left_bytes);
    return OFFRT_OK;
}

bool off_homes_have_room(const off_homes *homes, int64_t size_bytes) {
    for (size_t i = 0; i < homes->holes.count; i++)
        if (homes->holes.items[i].size_bytes >= size_bytes)
            return true;
    return false;
}

bool off_homes_take(off_homes *homes, int64_t size_bytes, unsigned needs, off_home *out) {
    bool short_lived = needs & OFF_HOME_PASSING;
    size_bytes = off_round_up(size_bytes, OFF_HOME_ALIGN);
    if (!reserve_holes(homes))
        return false;
    for (size_t i = 0; i < homes->holes.count; i++) {
        size_t index = short_lived ? homes->holes.count - 1 - i : i;
        off_home *hole = &homes->holes.items[index];
        if (hole->size_bytes < size_bytes || ((needs & OFF_HOME_MAPPED) && !hole->region.device_address))
            continue;
        *out = *hole;
        out->size_bytes = size_bytes;
        hole->size_bytes -= size_bytes;
        if (short_lived)
            advance(&out->region, hole->size_bytes);
        else
            advance(&hole->region, size_bytes);
        if (!hole->size_bytes)
            remove_hole(homes, index);
        homes->taken_count++;
        return true;
    }
    return false;
}

static bool precedes(const off_home *a, const off_home *b) {
    return a->piece != b->piece ? a->piece < b->piece : a->region.address < b->region.address;
}

static void merge_with_next(off_homes *homes, size_t index) {
    off_home *hole = &homes->holes.items[index];
    if (index + 1 < homes->holes.count && hole[1].piece == hole->piece &&
        hole->region.address + hole->size_bytes == hole[1].region.address) {
        hole->size_bytes += hole[1].size_bytes;
        remove_hole(homes, index + 1);
    }
}

void off_homes_give(off_homes *homes, off_home *home) {
    size_t index = 0;
    while (index < homes->holes.count && precedes(&homes->holes.items[index], home))
        index++;
    off_home *hole = &homes->holes.items[index];
    memmove(hole + 1, hole, (homes->holes.count++ - index) * sizeof *hole);
    *hole = *home;
    merge_with_next(homes, index);
    if (index > 0)
        merge_with_next(homes, index - 1);
    homes->taken_count--;
    memset(home, 0, sizeof *home);
}

void off_homes_free(off_homes *homes) {
    free(homes->holes.items);
    memset(homes, 0, sizeof *homes);
}
