/* The host tier under a driver that pins only so much. */
#include "runtime/core/homes.h"
#include "runtime/devices/disk_tier.h"
#include "tests/devices/gpu_fixture.h"

#include <cuda.h>

#define TIER_BYTES (1000 * OFF_MIB)
#define HOME_BYTES (25 * OFF_MIB)

static const off_device_ops *real_ops;
static int64_t most_at_once_bytes, most_in_all_bytes;

static void refuse_if_over(int64_t size_bytes) {
    if (size_bytes > most_at_once_bytes || size_bytes + off_test_cuda_count("pinned_bytes") > most_in_all_bytes)
        off_test_cuda_fail("cuMemHostRegister", 0, 1, CUDA_ERROR_OUT_OF_MEMORY);
}

static offrt_status grow_within(off_device *self, off_tier tier, int64_t size_bytes, off_region *out, offrt_error *e) {
    refuse_if_over(size_bytes);
    return real_ops->grow(self, tier, size_bytes, out, e);
}

static offrt_status grow_pinned_within(off_device *self, int64_t size_bytes, off_region *out, offrt_error *e) {
    refuse_if_over(size_bytes);
    return real_ops->grow_pinned(self, size_bytes, out, e);
}

static off_homes grow_under(int64_t at_once_bytes, int64_t in_all_bytes, int64_t grain_bytes) {
    static off_device_ops ops;
    ops = *(real_ops = device->ops);
    ops.grow = grow_within;
    ops.grow_pinned = grow_pinned_within;
    device->ops = &ops;
    most_at_once_bytes = at_once_bytes;
    most_in_all_bytes = in_all_bytes;
    off_homes homes = {0};
    assert_ok(off_homes_grow(&homes, device, OFF_TIER_HOST, TIER_BYTES, grain_bytes, &err), err);
    assert_int_equal(homes.size_bytes, TIER_BYTES);
    return homes;
}

static int take_all(off_homes *homes, unsigned needs) {
    int count = 0;
    for (off_home home; off_homes_take(homes, HOME_BYTES, needs, &home); count++)
        assert_true(home.region.device_address || !(needs & OFF_HOME_MAPPED));
    return count;
}

static void a_tier_that_can_be_pinned_at_once_is_one_piece(void **state) {
    (void)state;
    off_homes homes = grow_under(TIER_BYTES, TIER_BYTES, OFF_HOME_ALIGN);
    assert_int_equal(off_test_cuda_count("cuMemHostRegister"), 1);
    off_homes_free(&homes);
}

static void a_ceiling_on_each_call_gives_pinned_pieces_that_waste_nothing(void **state) {
    (void)state;
    off_homes homes = grow_under(130 * OFF_MIB, TIER_BYTES, HOME_BYTES);
    assert_int_equal(off_test_cuda_count("pinned_bytes"), TIER_BYTES);
    assert_false(homes.pinning_refused);
    assert_int_equal(take_all(&homes, OFF_HOME_MAPPED), TIER_BYTES / HOME_BYTES);
    off_homes_free(&homes);
}

static void a_ceiling_on_the_total_leaves_the_rest_pageable_for_those_that_can_do_with_it(void **state) {
    (void)state;
    off_homes homes = grow_under(TIER_BYTES, 400 * OFF_MIB, OFF_HOME_ALIGN);
    assert_int_equal(off_test_cuda_count("pinned_bytes"), 375 * OFF_MIB + OFF_DISK_WORKERS * OFF_DISK_CHUNK_BYTES);
    assert_true(homes.pinning_refused);
    assert_int_equal(take_all(&homes, OFF_HOME_MAPPED | OFF_HOME_PASSING), 375 * OFF_MIB / HOME_BYTES);
    assert_int_equal(take_all(&homes, 0), 625 * OFF_MIB / HOME_BYTES);
    off_homes_free(&homes);
}

static void a_home_too_large_to_pin_is_not_split(void **state) {
    (void)state;
    off_homes homes = grow_under(TIER_BYTES / 2, TIER_BYTES, TIER_BYTES);
    off_home home;
    assert_false(off_homes_take(&homes, TIER_BYTES, OFF_HOME_MAPPED, &home));
    assert_true(off_homes_take(&homes, TIER_BYTES, 0, &home));
    off_homes_free(&homes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        GPU_TEST(a_tier_that_can_be_pinned_at_once_is_one_piece),
        GPU_TEST(a_ceiling_on_each_call_gives_pinned_pieces_that_waste_nothing),
        GPU_TEST(a_ceiling_on_the_total_leaves_the_rest_pageable_for_those_that_can_do_with_it),
        GPU_TEST(a_home_too_large_to_pin_is_not_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
