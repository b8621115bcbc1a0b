/* Where the blocks of a GPU's heap go. A layout has a letter for each page: free, used, or in a chunk that is absent.
 */
#include "runtime/heap/heap_pages.h"
#include "tests/testing.h"

#include <stdlib.h>

enum { SIZE = 4, CHUNKS = 20, SLOTS = 100 };

static off_pages pages;
static int32_t stitched[CHUNKS];
static off_stitch stitch = {.chunks = stitched};

static int close_pages(void **state) {
    (void)state;
    off_pages_close(&pages);
    return 0;
}

/* Chunks are parted by spaces. */
static void lay_out(const char *layout) {
    off_pages_close(&pages);
    assert_true(off_pages_open(&pages, SIZE, CHUNKS, SLOTS));
    for (int32_t page = 0; *layout; layout++) {
        if (*layout != ' ' && *layout != '-' && page % SIZE == 0)
            off_pages_set_present(&pages, page / SIZE, true);
        if (*layout == '#')
            off_pages_take(&pages, page, 1);
        page += *layout != ' ';
    }
}

/* Returns the first page of the block. */
static int32_t make_view(void) {
    if (!off_pages_find_slots(&pages, &stitch))
        return OFF_NO_PAGE;
    for (int32_t i = 0; i < stitch.count; i++)
        if (!pages.chunks[stitched[i]].present)
            off_pages_set_present(&pages, stitched[i], true);
    return off_pages_show(&pages, &stitch);
}

static void a_block_takes_the_smallest_hole_that_fits(void **state) {
    (void)state;
    lay_out("...# ##.. ..#. .###");
    assert_int_equal(off_pages_find_hole(&pages, 2), 11);
    assert_int_equal(off_pages_find_hole(&pages, 3), 0);
    assert_int_equal(off_pages_find_hole(&pages, 4), 6);
    assert_int_equal(off_pages_find_hole(&pages, 5), OFF_NO_PAGE);
}

static void a_hole_may_span_words_and_reach_the_last_page(void **state) {
    (void)state;
    lay_out("");
    for (int32_t chunk = 0; chunk < CHUNKS; chunk++) {
        off_pages_set_present(&pages, chunk, true);
        assert_int_equal(off_pages_find_hole(&pages, (chunk + 1) * SIZE), 0);
        assert_int_equal(off_pages_find_hole(&pages, (chunk + 1) * SIZE + 1), OFF_NO_PAGE);
    }
}

static void a_block_leaves_whole_chunks_whole(void **state) {
    (void)state;
    lay_out(".... #... ..## .... ..##");
    assert_int_equal(off_pages_find_hole(&pages, 4), 5);
    off_pages_take(&pages, 5, 5);
    assert_int_equal(off_pages_find_hole(&pages, 2), 16);
}

static void a_block_of_whole_chunks_starts_at_a_border(void **state) {
    (void)state;
    lay_out("##.. .... .... ..##");
    assert_int_equal(off_pages_find_hole(&pages, 8), 4);
}

static void growth_continues_a_free_end_and_fills_gaps_first(void **state) {
    (void)state;
    lay_out("##.. ---- .### ###.");
    assert_int_equal(off_pages_find_growth(&pages, 7, 1), 2);
    assert_int_equal(off_pages_find_growth(&pages, 8, 1), OFF_NO_PAGE);
    assert_int_equal(off_pages_find_growth(&pages, 8, 2), 16);
    assert_int_equal(off_pages_find_growth(&pages, 9, 2), 15);
    assert_int_equal(off_pages_find_growth(&pages, CHUNKS * SIZE, CHUNKS), OFF_NO_PAGE);
}

static void a_view_has_the_free_chunks_between_the_two_best_ends(void **state) {
    (void)state;
    lay_out("..## .... #... .#.# #### ....");
    assert_int_equal(off_pages_capacity(&pages), 13);
    assert_false(off_pages_stitch(&pages, 14, 0, &stitch));
    assert_true(off_pages_stitch(&pages, 13, 0, &stitch));
    assert_int_equal(stitch.count, 4);
    assert_int_equal(stitch.skipped_pages, 1);
    assert_memory_equal(stitched, ((int32_t[]){2, 5, 1, 0}), 4 * sizeof *stitched);
}

static void a_chunk_is_never_both_ends_of_a_view(void **state) {
    (void)state;
    lay_out(".#..");
    assert_int_equal(off_pages_capacity(&pages), 2);
    assert_false(off_pages_stitch(&pages, 3, 0, &stitch));
}

static void a_view_serves_again_only_while_what_it_shows_is_free(void **state) {
    (void)state;
    lay_out(".... #### ....");
    assert_true(off_pages_stitch(&pages, 8, 0, &stitch));
    int32_t first = make_view();
    off_pages_take(&pages, first, 8);
    assert_int_equal(off_pages_find_hole(&pages, 1), OFF_NO_PAGE);
    assert_int_equal(off_pages_give(&pages, first + 1), 0);
    assert_int_equal(off_pages_give(&pages, first), 8);
    assert_int_equal(off_pages_find_in_views(&pages, 8), first);
    off_pages_take(&pages, 3, 1);
    assert_int_equal(off_pages_find_in_views(&pages, 8), OFF_NO_PAGE);
}

static void no_block_runs_from_one_view_into_the_next(void **state) {
    (void)state;
    lay_out(".... #### ....");
    assert_true(off_pages_stitch(&pages, 8, 0, &stitch));
    make_view();
    make_view();
    assert_int_equal(off_pages_find_in_views(&pages, 9), OFF_NO_PAGE);
}

static void a_view_is_extended_from_the_free_chunks_at_its_end(void **state) {
    (void)state;
    lay_out(".... #### .... #### .... #### ....");
    assert_true(off_pages_stitch(&pages, 12, 0, &stitch));
    int32_t first = make_view();
    off_pages_take(&pages, 4 * SIZE, 1);
    assert_false(off_pages_extend(&pages, 13, &stitch));
    assert_true(off_pages_extend(&pages, 12, &stitch));
    assert_int_equal(stitch.count, 2);
    assert_memory_equal(stitched, ((int32_t[]){6, 0}), 2 * sizeof *stitched);
    assert_int_equal(off_pages_show(&pages, &stitch), first + 2 * SIZE);

    off_pages_give(&pages, 4 * SIZE); /* The view is now 6 4 2 6 0. */
    assert_int_equal(off_pages_find_in_views(&pages, 12), first);
    assert_int_equal(off_pages_find_in_views(&pages, 13), OFF_NO_PAGE);
}

static void a_view_has_room_to_grow_as_long_as_the_longest(void **state) {
    (void)state;
    lay_out(".... #### .... #### .... #### ....");
    int32_t firsts[3], counts[] = {16, 8, 4};
    for (int i = 0; i < 3; i++) {
        assert_true(off_pages_stitch(&pages, counts[i], 0, &stitch));
        firsts[i] = make_view();
    }
    off_pages_take(&pages, 0, 1);
    assert_true(off_pages_extend(&pages, 12, &stitch));
    assert_int_equal(stitch.count, 1);
    assert_int_equal(off_pages_show(&pages, &stitch), firsts[1]);
    assert_int_equal(off_pages_find_in_views(&pages, 13), OFF_NO_PAGE);
}

static int32_t place(int32_t count, int32_t new_chunks) {
    int32_t first = off_pages_find_mapped(&pages, count);
    if (first != OFF_NO_PAGE)
        return first;
    if ((first = off_pages_find_growth(&pages, count, new_chunks)) != OFF_NO_PAGE) {
        for (int32_t chunk = first / SIZE; chunk * SIZE < first + count; chunk++)
            if (!pages.chunks[chunk].present)
                off_pages_set_present(&pages, chunk, true);
        return first;
    }
    if (off_pages_extend(&pages, count, &stitch))
        return off_pages_show(&pages, &stitch);
    bool fits = count <= off_pages_capacity(&pages) + new_chunks * SIZE;
    assert_int_equal(off_pages_stitch(&pages, count, new_chunks, &stitch), fits);
    return fits ? make_view() : OFF_NO_PAGE;
}

static void trim(void) {
    for (int32_t slot = CHUNKS; slot < SLOTS; slot++)
        if (!pages.slots[slot].blocks)
            off_pages_hide(&pages, slot);
    for (int32_t chunk = 0; chunk < CHUNKS; chunk++)
        if (off_pages_chunk_is_free(&pages, chunk))
            off_pages_set_present(&pages, chunk, false);
}

static void set_used(bool *used, int32_t first, int32_t count, bool value) {
    for (int32_t page = first; page < first + count; page++) {
        int32_t behind = off_pages_behind(&pages, page);
        assert_in_range(behind, 0, CHUNKS * SIZE - 1);
        assert_true(pages.chunks[behind / SIZE].present && used[behind] != value);
        used[behind] = value;
    }
}

static void random_blocks_never_share_a_page_or_exceed_the_budget(void **state) {
    (void)state;
    int in_views = 0;
    for (unsigned seed = 0; seed < 200; seed++) {
        unsigned random = seed;
        int32_t budget = 4 + rand_r(&random) % 9, firsts[10], counts[10] = {0};
        bool used[CHUNKS * SIZE] = {false};
        lay_out("");
        for (int round = 0; round < 300; round++) {
            int b = rand_r(&random) % 10;
            int32_t count = 1 + rand_r(&random) % (b < 5 ? 3 : 14);
            if (counts[b]) {
                set_used(used, firsts[b], counts[b], false);
                assert_int_equal(off_pages_give(&pages, firsts[b]), counts[b]);
                counts[b] = 0;
            } else if ((firsts[b] = place(count, budget - pages.present_count)) != OFF_NO_PAGE) {
                set_used(used, firsts[b], counts[b] = count, true);
                off_pages_take(&pages, firsts[b], count);
                in_views += firsts[b] >= CHUNKS * SIZE;
            }
            if (rand_r(&random) % 40 == 0)
                trim();
            assert_in_range(pages.present_count, 0, budget);
            for (int32_t page = 0; page < CHUNKS * SIZE; page++)
                assert_int_equal(off_pages_is_free(&pages, page), pages.chunks[page / SIZE].present && !used[page]);
        }
    }
    assert_true(in_views > 1000);
}

#define CASE(name) cmocka_unit_test_teardown(name, close_pages)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(a_block_takes_the_smallest_hole_that_fits),
        CASE(a_hole_may_span_words_and_reach_the_last_page),
        CASE(a_block_leaves_whole_chunks_whole),
        CASE(a_block_of_whole_chunks_starts_at_a_border),
        CASE(growth_continues_a_free_end_and_fills_gaps_first),
        CASE(a_view_has_the_free_chunks_between_the_two_best_ends),
        CASE(a_chunk_is_never_both_ends_of_a_view),
        CASE(a_view_serves_again_only_while_what_it_shows_is_free),
        CASE(no_block_runs_from_one_view_into_the_next),
        CASE(a_view_is_extended_from_the_free_chunks_at_its_end),
        CASE(a_view_has_room_to_grow_as_long_as_the_longest),
        CASE(random_blocks_never_share_a_page_or_exceed_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
