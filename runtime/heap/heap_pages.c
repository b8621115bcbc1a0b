#include "runtime/heap/heap_pages.h"

#include "base/numbers.h"

#include <stdlib.h>

/* How far back views are searched, in sizes of the heap. Older ones hardly ever have all their chunks free again. */
#define SEARCHED_HEAPS 4

bool off_pages_open(off_pages *pages, int32_t chunk_pages, int32_t chunk_count, int32_t slot_count) {
    *pages = (off_pages){.chunk_pages = chunk_pages,
                         .chunk_count = chunk_count,
                         .slot_count = slot_count,
                         .chunks = calloc((size_t)chunk_count, sizeof *pages->chunks),
                         .slots = calloc((size_t)slot_count, sizeof *pages->slots),
                         .next_slot = chunk_count,
                         .lengths = calloc((size_t)slot_count * (size_t)chunk_pages, sizeof *pages->lengths)};
    pages->free_bits = calloc((size_t)off_pages_words(pages, chunk_count), sizeof *pages->free_bits);
    for (int32_t slot = 0; pages->slots && slot < slot_count; slot++)
        pages->slots[slot].chunk = OFF_NO_CHUNK;
    return pages->chunks && pages->slots && pages->free_bits && pages->lengths;
}

void off_pages_close(off_pages *pages) {
    free(pages->chunks);
    free(pages->slots);
    free(pages->free_bits);
    free(pages->lengths);
    *pages = (off_pages){0};
}

static void set_free(off_pages *pages, int32_t chunk, int32_t first, int32_t count, bool is_free) {
    int32_t size = pages->chunk_pages, start = chunk * size, head = 0, tail = 0;
    for (int32_t page = start + first; page < start + first + count; page++) {
        uint64_t *word = &pages->free_bits[page / OFF_WORD_PAGES], bit = UINT64_C(1) << page % OFF_WORD_PAGES;
        *word = is_free ? *word | bit : *word & ~bit;
    }
    while (head < size && off_pages_is_free(pages, start + head))
        head++;
    while (tail < size && off_pages_is_free(pages, start + size - 1 - tail))
        tail++;
    pages->chunks[chunk].free_head = (int16_t)head;
    pages->chunks[chunk].free_tail = (int16_t)tail;
}

void off_pages_set_present(off_pages *pages, int32_t chunk, bool present) {
    pages->present_count += present - pages->chunks[chunk].present;
    pages->chunks[chunk].present = present;
    pages->slots[chunk].chunk = present ? chunk : OFF_NO_CHUNK;
    pages->chunk_end = (int32_t)off_max(pages->chunk_end, chunk + 1);
    set_free(pages, chunk, 0, pages->chunk_pages, present);
}

/* A view gets room to double, unless it would then be longer than any has had to be. */
int32_t off_pages_show(off_pages *pages, const off_stitch *stitch) {
    int32_t first = stitch->slot - stitch->kept_slots, end = stitch->slot + stitch->count, length = end - first;
    for (int32_t i = 0; i < stitch->count; i++)
        pages->slots[stitch->slot + i] = (off_slot_use){.chunk = stitch->chunks[i], .floor = first};
    pages->slot_end = (int32_t)off_max(pages->slot_end, end);
    pages->longest_view = (int32_t)off_max(pages->longest_view, length);
    int64_t room = off_min(length + 1, pages->longest_view - length);
    pages->next_slot = (int32_t)off_min(off_max(pages->next_slot, end + room), pages->slot_count - 1);
    return first * pages->chunk_pages + stitch->skipped_pages;
}

void off_pages_hide(off_pages *pages, int32_t slot) {
    pages->slots[slot].chunk = OFF_NO_CHUNK;
    pages->next_slot = (int32_t)off_min(pages->next_slot, slot);
}

static int32_t whole_chunks(const off_pages *pages, int32_t first, int32_t end) {
    return (int32_t)off_max(0, end / pages->chunk_pages - (first + pages->chunk_pages - 1) / pages->chunk_pages);
}

/* A block of whole chunks that lies across their borders would give back one fewer than it has. */
static int32_t aligned_start(const off_pages *pages, int32_t first, int32_t count) {
    return count % pages->chunk_pages ? first : (int32_t)off_round_up(first, pages->chunk_pages);
}

typedef struct choice {
    int32_t first, hole_length, broken_chunks;
} choice;

static void consider_hole(const off_pages *pages, int32_t first, int32_t after, int32_t count, choice *best) {
    int32_t above = whole_chunks(pages, first + count, after), below = whole_chunks(pages, first, after - count);
    int32_t broken = whole_chunks(pages, first, after) - (int32_t)off_max(above, below);
    int32_t start = above >= below ? first : after - count, aligned = aligned_start(pages, first, count);
    if (aligned + count <= after && count % pages->chunk_pages == 0) {
        start = aligned;
        broken = count / pages->chunk_pages;
    }
    if (broken < best->broken_chunks || (broken == best->broken_chunks && after - first < best->hole_length))
        *best = (choice){start, after - first, broken};
}

int32_t off_pages_find_hole(const off_pages *pages, int32_t count) {
    choice best = {OFF_NO_PAGE, INT32_MAX, INT32_MAX};
    uint64_t carry = 0;
    for (int32_t i = 0, first = 0, words = off_pages_words(pages, pages->chunk_end); i < words; i++) {
        uint64_t word = pages->free_bits[i];
        for (uint64_t edges = word ^ (word << 1 | carry); edges; edges &= edges - 1) {
            int32_t bit = __builtin_ctzll(edges), page = i * OFF_WORD_PAGES + bit;
            if (word >> bit & 1)
                first = page;
            else if (page - first >= count)
                consider_hole(pages, first, page, count, &best);
        }
        carry = word >> (OFF_WORD_PAGES - 1);
    }
    return best.first;
}

int32_t off_pages_find_growth(const off_pages *pages, int32_t count, int32_t new_chunks) {
    int32_t size = pages->chunk_pages, first = 0, absent = 0;
    for (int32_t chunk = 0; chunk < pages->chunk_count && new_chunks > 0; chunk++) {
        const off_chunk *at = &pages->chunks[chunk];
        absent += !at->present;
        if (absent <= new_chunks && chunk * size + (at->present ? at->free_head : size) - first >= count)
            return first;
        if (at->present && at->free_head < size) {
            first = aligned_start(pages, (chunk + 1) * size - at->free_tail, count);
            absent = 0;
        } else if (chunk >= pages->chunk_end && absent > new_chunks) {
            break;
        }
    }
    return OFF_NO_PAGE;
}

static int32_t oldest_searched(const off_pages *pages) {
    return (int32_t)off_max(pages->chunk_count, pages->next_slot - (int64_t)SEARCHED_HEAPS * pages->chunk_end);
}

int32_t off_pages_find_in_views(const off_pages *pages, int32_t count) {
    int32_t size = pages->chunk_pages, first = oldest_searched(pages) * size;
    for (int32_t slot = first / size; slot <= pages->next_slot; slot++) {
        const off_slot_use *use = &pages->slots[slot];
        off_chunk at = use->chunk == OFF_NO_CHUNK ? (off_chunk){0} : pages->chunks[use->chunk];
        first = (int32_t)off_max(first, (int64_t)use->floor * size);
        if (slot * size + at.free_head - first >= count)
            return first;
        if (at.free_head < size)
            first = (slot + 1) * size - at.free_tail;
    }
    return OFF_NO_PAGE;
}

int32_t off_pages_find_mapped(const off_pages *pages, int32_t count) {
    int32_t first = off_pages_find_hole(pages, count);
    return first == OFF_NO_PAGE ? off_pages_find_in_views(pages, count) : first;
}

/* The free chunks, and the two others that have most to give at a view's ends. */
typedef struct stock {
    int32_t whole_count;
    int32_t opening, opening_pages, closing, closing_pages;
} stock;

static stock take_stock(const off_pages *pages) {
    stock found = {.opening = OFF_NO_CHUNK, .closing = OFF_NO_CHUNK};
    for (int32_t chunk = 0; chunk < pages->chunk_end; chunk++) {
        if (off_pages_chunk_is_free(pages, chunk)) {
            found.whole_count++;
        } else if (pages->chunks[chunk].free_tail > found.opening_pages) {
            found.opening = chunk;
            found.opening_pages = pages->chunks[chunk].free_tail;
        }
    }
    for (int32_t chunk = 0; chunk < pages->chunk_end; chunk++) {
        int32_t head = pages->chunks[chunk].free_head;
        if (chunk != found.opening && head < pages->chunk_pages && head > found.closing_pages) {
            found.closing = chunk;
            found.closing_pages = head;
        }
    }
    return found;
}

int32_t off_pages_capacity(const off_pages *pages) {
    stock found = take_stock(pages);
    return found.opening_pages + found.whole_count * pages->chunk_pages + found.closing_pages;
}

/* They are taken from the top, which other blocks fill last, so that the view is likely to serve again. Returns how
 * many pages are still wanted. */
static int32_t add_whole_chunks(const off_pages *pages, int32_t count, off_stitch *out) {
    for (int32_t chunk = pages->chunk_end; chunk-- > 0 && count > 0;)
        if (off_pages_chunk_is_free(pages, chunk)) {
            out->chunks[out->count++] = chunk;
            count -= pages->chunk_pages;
        }
    return count;
}

static bool are_empty(const off_pages *pages, int32_t first, int32_t count) {
    for (int32_t slot = first; slot < first + count; slot++)
        if (slot >= pages->slot_count || pages->slots[slot].chunk != OFF_NO_CHUNK)
            return false;
    return true;
}

bool off_pages_extend(off_pages *pages, int32_t count, off_stitch *out) {
    int32_t size = pages->chunk_pages, length = (count + size - 1) / size;
    *out = (off_stitch){.chunks = out->chunks};
    for (int32_t slot = oldest_searched(pages), run = 0; slot <= pages->next_slot; slot++) {
        const off_slot_use *use = &pages->slots[slot];
        if (run > out->kept_slots && run < length && are_empty(pages, slot, length - run + 1)) {
            out->slot = slot;
            out->kept_slots = run;
        }
        bool is_free = use->chunk != OFF_NO_CHUNK && off_pages_chunk_is_free(pages, use->chunk);
        run = is_free ? (int32_t)off_min(run, slot - use->floor) + 1 : 0;
    }
    if (!out->kept_slots)
        return false;
    int32_t first = (out->slot - out->kept_slots) * size, kept_pages = out->kept_slots * size;
    off_pages_take(pages, first, kept_pages); /* So that its chunks are not chosen again. */
    bool enough = add_whole_chunks(pages, count - kept_pages, out) <= 0;
    off_pages_give(pages, first);
    return enough;
}

bool off_pages_stitch(const off_pages *pages, int32_t count, int32_t new_chunks, off_stitch *out) {
    stock found = take_stock(pages);
    int32_t size = pages->chunk_pages;
    bool needs_ends = found.whole_count * size < count;
    *out = (off_stitch){.chunks = out->chunks};
    if (needs_ends && found.opening_pages) {
        out->chunks[out->count++] = found.opening;
        out->skipped_pages = size - found.opening_pages;
        count -= found.opening_pages;
    }
    int32_t closing_pages = needs_ends ? found.closing_pages : 0;
    count = add_whole_chunks(pages, count - closing_pages, out) + closing_pages;
    for (int32_t chunk = 0; chunk < pages->chunk_count && count > closing_pages && new_chunks > 0; chunk++)
        if (!pages->chunks[chunk].present) {
            out->chunks[out->count++] = chunk;
            count -= size;
            new_chunks--;
        }
    if (count > 0 && closing_pages)
        out->chunks[out->count++] = found.closing;
    return count <= closing_pages;
}

/* An empty slot parts each view from the next, or one block could show a chunk twice. After a failure the search
 * starts over. */
bool off_pages_find_slots(off_pages *pages, off_stitch *stitch) {
    for (int32_t slot = pages->next_slot, empty = 0; slot < pages->slot_count; slot++) {
        empty = pages->slots[slot].chunk == OFF_NO_CHUNK ? empty + 1 : 0;
        if (empty == stitch->count + 2) {
            stitch->slot = slot - stitch->count;
            return true;
        }
    }
    pages->next_slot = pages->chunk_count;
    return false;
}

static void set_block(off_pages *pages, int32_t first, int32_t count, bool is_free) {
    int32_t size = pages->chunk_pages;
    for (int32_t page = first, end = first + count, length; page < end; page += length) {
        off_slot_use *slot = &pages->slots[page / size];
        length = (int32_t)off_min(size - page % size, end - page);
        slot->blocks += is_free ? -1 : 1;
        set_free(pages, slot->chunk, page % size, length, is_free);
    }
    pages->lengths[first] = is_free ? 0 : count;
}

void off_pages_take(off_pages *pages, int32_t first, int32_t count) {
    set_block(pages, first, count, false);
}

int32_t off_pages_give(off_pages *pages, int32_t first) {
    int32_t count = pages->lengths[first];
    set_block(pages, first, count, true);
    return count;
}
