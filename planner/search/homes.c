#include "planner/search/homes.h"

#include <string.h>

void off_homes_init(off_homes *homes, const off_problem *problem, off_pool *pool) {
    const off_step *step = &problem->profile->step;
    homes->problem = problem;
    OFF_TAKE(pool, homes->tiers, step->buffer_count);
    for (int tier = 0; tier < OFF_TIERS; tier++) {
        int64_t all_bytes = 0;
        for (int32_t b = 0; b < step->buffer_count; b++)
            all_bytes += off_home_bytes(&step->buffers[b], (off_tier)tier);
        homes->ample[tier] = all_bytes <= problem->capacity_bytes[tier];
        off_curve_init(&homes->passing[tier], homes->ample[tier] ? 1 : step->tick_count, pool);
    }
}

void off_homes_reset(off_homes *homes) {
    memset(homes->tiers, OFF_NO_TIER, (size_t)homes->problem->profile->step.buffer_count);
    for (int tier = 0; tier < OFF_TIERS; tier++) {
        homes->lasting_bytes[tier] = 0;
        off_curve_load(&homes->passing[tier], NULL);
    }
}

unsigned off_tiers_for(const off_problem *problem, int32_t buffer) {
    unsigned tiers = 0;
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (off_has_tier(problem->profile, (off_tier)tier) &&
            (problem->tier_rules[buffer] == OFF_NO_TIER || problem->tier_rules[buffer] == tier))
            tiers |= 1U << tier;
    return tiers;
}

const char *off_room_remedy(unsigned tiers) {
    static const char *const remedies[] = {
        "record again with a --spill-dir on a disk", "raise --host-limit",
        "record again with more free space in the --spill-dir",
        "raise --host-limit, or record again with more free space in the --spill-dir"};
    return remedies[tiers];
}

static bool fits(const off_homes *homes, int32_t b, off_tier tier) {
    const off_problem *problem = homes->problem;
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    if (!(off_tiers_for(problem, b) & 1U << tier))
        return false;
    int64_t left_bytes = problem->capacity_bytes[tier] - homes->lasting_bytes[tier] - off_home_bytes(buffer, tier);
    if (homes->ample[tier] || off_curve_peak(&homes->passing[tier]) <= left_bytes)
        return true;
    return off_shares_home(buffer) && off_curve_max(&homes->passing[tier], buffer->born, buffer->span) <= left_bytes;
}

int off_homes_find(const off_homes *homes, int32_t buffer, off_tier preferred) {
    if (homes->tiers[buffer] != OFF_NO_TIER)
        return homes->tiers[buffer];
    off_tier other = preferred == OFF_TIER_HOST ? OFF_TIER_DISK : OFF_TIER_HOST;
    return fits(homes, buffer, preferred) ? (int)preferred : fits(homes, buffer, other) ? (int)other : OFF_NO_TIER;
}

static void count(off_homes *homes, int32_t b, off_tier tier, int sign) {
    const off_buffer *buffer = &homes->problem->profile->step.buffers[b];
    if (homes->ample[tier])
        return;
    if (off_shares_home(buffer))
        off_curve_add(&homes->passing[tier], buffer->born, buffer->span, sign * off_home_bytes(buffer, tier));
    else
        homes->lasting_bytes[tier] += sign * off_home_bytes(buffer, tier);
}

void off_homes_assign(off_homes *homes, int32_t buffer, off_tier tier) {
    if (homes->tiers[buffer] != OFF_NO_TIER)
        return;
    homes->tiers[buffer] = (int8_t)tier;
    count(homes, buffer, tier, 1);
}

void off_homes_promote(off_homes *homes, int32_t buffer) {
    if (homes->tiers[buffer] != OFF_TIER_DISK || !fits(homes, buffer, OFF_TIER_HOST))
        return;
    count(homes, buffer, OFF_TIER_DISK, -1);
    count(homes, buffer, OFF_TIER_HOST, 1);
    homes->tiers[buffer] = OFF_TIER_HOST;
}
