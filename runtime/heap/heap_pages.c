#include "runtime/heap/heap_pages.h"

#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

bool off_pages_open(off_pages *pages, int32_t chunk_pages, int32_t chunk_count, int32_t slot_count) {
    *pages = (off_pages){.chunk_pages = chunk_pages,
                         .chunk_count = chunk_count,
                         .slot_count = slot_count,
                         .chunks = calloc((size_t)chunk_count, sizeof *pages->chunks),
                         .slots = calloc((size_t)slot_count, sizeof *pages->slots),
                         .is_free = calloc((size_t)chunk_count, (size_t)chunk_pages),
                         .lengths = calloc((size_t)slot_count * (size_t)chunk_pages, sizeof *pages->lengths)};
    for (int32_t slot = 0; pages->slots && slot < slot_count; slot++)
        pages->slots[slot].chunk = OFF_NO_CHUNK;
    return pages->chunks && pages->slots && pages->is_free && pages->lengths;
}

void off_pages_close(off_pages *pages) {
    free(pages->chunks);
    free(pages->slots);
    free(pages->is_free);
    free(pages->lengths);
    *pages = (off_pages){0};
}

static void set_free(off_pages *pages, int32_t chunk, int32_t first, int32_t count, bool is_free) {
    int32_t size = pages->chunk_pages;
    uint8_t *flags = pages->is_free + (size_t)chunk * (size_t)size;
    memset(flags + first, is_free, (size_t)count);
    const uint8_t *first_used = memchr(flags, false, (size_t)size), *last_used = memrchr(flags, false, (size_t)size);
    pages->chunks[chunk].free_head = (int16_t)(first_used ? first_used - flags : size);
    pages->chunks[chunk].free_tail = (int16_t)(last_used ? flags + size - 1 - last_used : size);
}

void off_pages_set_present(off_pages *pages, int32_t chunk, bool present) {
    pages->present_count += present - pages->chunks[chunk].present;
    pages->chunks[chunk].present = present;
    pages->slots[chunk].chunk = present ? chunk : OFF_NO_CHUNK;
    pages->chunk_end = (int32_t)off_max(pages->chunk_end, chunk + 1);
    set_free(pages, chunk, 0, pages->chunk_pages, present);
}

void off_pages_show(off_pages *pages, int32_t slot, int32_t chunk) {
    pages->slots[slot].chunk = chunk;
    pages->slot_end = (int32_t)off_max(pages->slot_end, slot + 1);
}

static int32_t whole_chunks(const off_pages *pages, int32_t first, int32_t end) {
    return (int32_t)off_max(0, end / pages->chunk_pages - (first + pages->chunk_pages - 1) / pages->chunk_pages);
}

int32_t off_pages_find_hole(const off_pages *pages, int32_t count) {
    const uint8_t *start = pages->is_free, *end = start + (size_t)pages->chunk_end * (size_t)pages->chunk_pages;
    int32_t best = OFF_NO_PAGE, best_length = INT32_MAX, least_broken = INT32_MAX;
    for (const uint8_t *at = start; (at = memchr(at, true, (size_t)(end - at)));) {
        const uint8_t *used = memchr(at, false, (size_t)(end - at));
        int32_t first = (int32_t)(at - start), length = (int32_t)((used ? used : end) - at), after = first + length;
        at += length;
        if (length < count)
            continue;
        int32_t above = whole_chunks(pages, first + count, after), below = whole_chunks(pages, first, after - count);
        int32_t broken = whole_chunks(pages, first, after) - (int32_t)off_max(above, below);
        if (broken < least_broken || (broken == least_broken && length < best_length)) {
            best = above >= below ? first : after - count;
            best_length = length;
            least_broken = broken;
        }
    }
    return best;
}

int32_t off_pages_find_growth(const off_pages *pages, int32_t count, int32_t new_chunks) {
    int32_t size = pages->chunk_pages, first = 0, absent = 0;
    for (int32_t chunk = 0; chunk < pages->chunk_count && new_chunks > 0; chunk++) {
        const off_chunk *at = &pages->chunks[chunk];
        absent += !at->present;
        if (absent <= new_chunks && chunk * size + (at->present ? at->free_head : size) - first >= count)
            return first;
        if (at->present && at->free_head < size) {
            first = (chunk + 1) * size - at->free_tail;
            absent = 0;
        } else if (chunk >= pages->chunk_end && absent > new_chunks) {
            break;
        }
    }
    return OFF_NO_PAGE;
}

int32_t off_pages_find_in_views(const off_pages *pages, int32_t count) {
    int32_t size = pages->chunk_pages, first = pages->chunk_count * size;
    for (int32_t slot = pages->chunk_count; slot < pages->slot_end; slot++) {
        int32_t chunk = pages->slots[slot].chunk;
        off_chunk at = chunk == OFF_NO_CHUNK ? (off_chunk){0} : pages->chunks[chunk];
        if (slot * size + at.free_head - first >= count)
            return first;
        if (at.free_head < size)
            first = (slot + 1) * size - at.free_tail;
    }
    return OFF_NO_PAGE;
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

/* Whole chunks are taken from the top, which other blocks fill last, so that the view is likely to serve again. */
bool off_pages_stitch(const off_pages *pages, int32_t count, int32_t new_chunks, off_stitch *out) {
    stock found = take_stock(pages);
    int32_t size = pages->chunk_pages;
    bool needs_ends = found.whole_count * size < count;
    out->count = out->skipped_pages = 0;
    if (needs_ends && found.opening_pages) {
        out->chunks[out->count++] = found.opening;
        out->skipped_pages = size - found.opening_pages;
        count -= found.opening_pages;
    }
    int32_t closing_pages = needs_ends ? found.closing_pages : 0;
    for (int32_t chunk = pages->chunk_end; chunk-- > 0 && count > closing_pages;)
        if (off_pages_chunk_is_free(pages, chunk)) {
            out->chunks[out->count++] = chunk;
            count -= size;
        }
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

/* An empty slot parts each view from the next, or one block could show a chunk twice. */
int32_t off_pages_find_slots(const off_pages *pages, int32_t count) {
    for (int32_t slot = pages->chunk_count, empty = 0; slot < pages->slot_count; slot++) {
        empty = pages->slots[slot].chunk == OFF_NO_CHUNK ? empty + 1 : 0;
        if (empty == count + 2)
            return slot - count;
    }
    return OFF_NO_CHUNK;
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
