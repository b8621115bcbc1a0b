/* The sweeper, over a device whose disk hangs until it is let go. */
#include "runtime/heap/sweeper.h"

#include "base/numbers.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#define HOME_BYTES (16 * OFF_MIB)
#define PATIENCE_MS 60000

static char *home;
static atomic_int unmaps, drops, released;

static bool reaches(const atomic_int *count, int least) {
    for (int ms = 0; *count < least && ms < PATIENCE_MS; ms++)
        usleep(1000);
    return *count >= least;
}

static void unmap_pages(off_device *device) {
    (void)device;
    madvise(home, HOME_BYTES, MADV_DONTNEED);
    unmaps++;
}

static void drop_pages(off_device *device) {
    (void)device;
    drops++;
    while (!released)
        usleep(1000);
}

static bool touching_is_noticed(void) {
    int before = unmaps;
    for (int ms = 0; unmaps == before && ms < PATIENCE_MS; ms += 20) {
        madvise(home, HOME_BYTES, MADV_DONTNEED); /* The sweeper may have taken it for a library at its start. */
        usleep(10000);
        memset(home, 1, HOME_BYTES);
        usleep(10000);
    }
    return unmaps > before;
}

static void pages_are_unmapped_while_a_flush_waits_for_the_disk(void **state) {
    (void)state;
    home = mmap(NULL, HOME_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(home, MAP_FAILED);
    static const off_device_ops ops = {.drop_pages = drop_pages, .unmap_pages = unmap_pages};
    static off_device device = {.ops = &ops};
    off_sweeper *sweeper;
    assert_int_equal(off_sweeper_start(&device, &sweeper, NULL), OFFRT_OK);
    off_sweeper_alert(sweeper);
    assert_true(touching_is_noticed() && reaches(&drops, 1));
    assert_true(touching_is_noticed() && touching_is_noticed());
    assert_int_equal(drops, 1);
    released = 1;
    assert_true(reaches(&drops, 2));
    off_sweeper_stop(sweeper);
    munmap(home, HOME_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(pages_are_unmapped_while_a_flush_waits_for_the_disk)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
