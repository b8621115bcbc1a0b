#include "tests/devices/fixture.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

off_device *device;
offrt_error err;

static struct {
    void *address;
    int64_t size_bytes;
} blocks[16];
static size_t block_count;

int open_cpu(void **state) {
    (void)state;
    assert_ok(off_device_open(OFF_DEVICE_CPU, 0, NULL, &device, &err), err);
    return 0;
}

int close_device(void **state) {
    (void)state;
    io_reset();
    for (; block_count > 0; block_count--)
        device->ops->deallocate(device, blocks[block_count - 1].address, blocks[block_count - 1].size_bytes);
    if (device)
        device->ops->close(device);
    device = NULL;
    return 0;
}

off_region grow(off_tier tier, int64_t size_bytes) {
    off_region region;
    assert_ok(device->ops->grow(device, tier, off_round_up(size_bytes, OFF_HOME_ALIGN), &region, &err), err);
    return region;
}

off_region home_at(off_region region, int64_t offset) {
    return (off_region){region.tier, region.address + offset,
                        region.device_address ? region.device_address + offset : NULL, region.file_offset + offset,
                        NULL};
}

char *allocate(int64_t size_bytes) {
    assert_true(block_count < OFF_COUNT(blocks));
    assert_ok(device->ops->allocate(device, size_bytes, &blocks[block_count].address, &err), err);
    blocks[block_count].size_bytes = size_bytes;
    return blocks[block_count++].address;
}

off_transfer *start(off_direction direction, void *block, off_region home, int64_t size_bytes) {
    off_transfer *transfer;
    assert_ok(device->ops->start(device, &(off_copy){direction, block, home, size_bytes, NULL}, &transfer, &err), err);
    return transfer;
}

void finish(off_transfer *transfer) {
    assert_ok(device->ops->finish(device, transfer, &err), err);
}

void copy(off_direction direction, void *block, off_region home, int64_t size_bytes) {
    finish(start(direction, block, home, size_bytes));
}

offrt_status try_copy(off_direction direction, void *block, off_region home, int64_t size_bytes) {
    off_transfer *transfer;
    OFF_TRY(device->ops->start(device, &(off_copy){direction, block, home, size_bytes, NULL}, &transfer, &err));
    return device->ops->finish(device, transfer, &err);
}

static uint64_t word_at(int64_t offset, int64_t seed) {
    uint64_t word = ((uint64_t)seed << 40 | (uint64_t)offset) * 0x9E3779B97F4A7C15U;
    return word ^ word >> 32;
}

void fill(void *data, int64_t size_bytes, int64_t seed) {
    int64_t offset = 0;
    for (; offset + 8 <= size_bytes; offset += 8)
        memcpy((char *)data + offset, &(uint64_t){word_at(offset, seed)}, 8);
    memcpy((char *)data + offset, &(uint64_t){word_at(offset, seed)}, size_bytes - offset);
}

bool is_filled(const void *data, int64_t size_bytes, int64_t seed) {
    int64_t offset = 0;
    for (uint64_t word; offset + 8 <= size_bytes; offset += 8) {
        memcpy(&word, (const char *)data + offset, 8);
        if (word != word_at(offset, seed))
            return false;
    }
    return memcmp((const char *)data + offset, &(uint64_t){word_at(offset, seed)}, size_bytes - offset) == 0;
}

int64_t cached_bytes(off_region region, int64_t size_bytes) {
    int64_t page_bytes = sysconf(_SC_PAGESIZE), count = size_bytes / page_bytes, cached = 0;
    unsigned char *pages = test_malloc(count);
    assert_int_equal(mincore(region.address, count * page_bytes, pages), 0);
    for (int64_t i = 0; i < count; i++)
        cached += pages[i] & 1;
    test_free(pages);
    return cached * page_bytes;
}

bool holds_in_child(bool (*check)(void *), void *argument) {
    pid_t child = fork();
    if (child == 0)
        _exit(check(argument) ? 0 : 1);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status == 0;
}
