/* Where the blocks of a GPU's heap go. It calls no driver.
 *
 * Memory comes in chunks, each of several pages, and the heap's addresses are slots, each of which can show one chunk.
 * The first slots show the chunks in order. Later ones hold views: chunks from anywhere, stitched together for a block
 * that no hole could take. A view outlives its block, and serves again whenever the pages that it shows are free. If
 * only its last ones are, it can be extended into the empty slots after it. */
#ifndef OFF_HEAP_PAGES_H
#define OFF_HEAP_PAGES_H

#include <stdbool.h>
#include <stdint.h>

#define OFF_NO_PAGE (-1)
#define OFF_NO_CHUNK (-1)
#define OFF_WORD_PAGES 64

typedef struct off_chunk {
    bool present;
    int16_t free_head, free_tail; /* how many pages are free at either end */
} off_chunk;

typedef struct off_slot_use {
    int32_t chunk;  /* or OFF_NO_CHUNK */
    int32_t blocks; /* that lie in it */
    int32_t floor;  /* none of them starts in a lower slot, which may show the same chunk */
} off_slot_use;

typedef struct off_pages {
    int32_t chunk_pages, chunk_count, slot_count;
    off_chunk *chunks;
    off_slot_use *slots;
    uint64_t *free_bits;                        /* by page of the chunks */
    int32_t *lengths;                           /* by page of the slots: of the block that starts there */
    int32_t present_count, chunk_end, slot_end; /* nothing from the last two on has ever been used */
    int32_t next_slot;    /* where the search for empty slots starts; the latest views lie just below */
    int32_t longest_view; /* in slots */
} off_pages;

/* A view to be made or extended, and where its block starts. */
typedef struct off_stitch {
    int32_t *chunks;       /* the caller's, with room for every chunk; some may be absent yet */
    int32_t count, slot;   /* they go into the slots from this one on */
    int32_t kept_slots;    /* before those, which the block begins with */
    int32_t skipped_pages; /* of its first slot */
} off_stitch;

bool off_pages_open(off_pages *pages, int32_t chunk_pages, int32_t chunk_count, int32_t slot_count);
void off_pages_close(off_pages *pages);

/* A chunk arrives free, and leaves only when it is free and no view shows it. */
void off_pages_set_present(off_pages *pages, int32_t chunk, bool present);
/* Notes that a view's chunks are in their slots, and gives the first page of its block. */
int32_t off_pages_show(off_pages *pages, const off_stitch *stitch);
void off_pages_hide(off_pages *pages, int32_t slot);

/* These four give the first page of a place for `count` pages, or OFF_NO_PAGE. */

/* The end of a hole among the first slots that leaves the most chunks whole, and of those the smallest. */
int32_t off_pages_find_hole(const off_pages *pages, int32_t count);
/* The lowest place there that lacks at most `new_chunks` chunks. */
int32_t off_pages_find_growth(const off_pages *pages, int32_t count, int32_t new_chunks);
/* Among the latest views only, so that the search does not grow with the run. */
int32_t off_pages_find_in_views(const off_pages *pages, int32_t count);
/* In a hole, or else in a view. */
int32_t off_pages_find_mapped(const off_pages *pages, int32_t count);

/* How many pages one block could have, in a new view and with no new chunk. */
int32_t off_pages_capacity(const off_pages *pages);
/* Extends the view with the most free chunks at its end. False if there is none, or too few other chunks are free. */
bool off_pages_extend(off_pages *pages, int32_t count, off_stitch *out);
/* Chooses the chunks of a new view. False if more than `new_chunks` would have to be added. */
bool off_pages_stitch(const off_pages *pages, int32_t count, int32_t new_chunks, off_stitch *out);
/* Chooses its slots. False if the addresses have run out. */
bool off_pages_find_slots(off_pages *pages, off_stitch *stitch);

void off_pages_take(off_pages *pages, int32_t first, int32_t count);
/* Returns the length of the block, or 0 if none starts there. */
int32_t off_pages_give(off_pages *pages, int32_t first);

/* The page of the chunks that a page of the slots shows. */
static inline int32_t off_pages_behind(const off_pages *pages, int32_t page) {
    return pages->slots[page / pages->chunk_pages].chunk * pages->chunk_pages + page % pages->chunk_pages;
}

static inline bool off_pages_is_free(const off_pages *pages, int32_t page) {
    return pages->free_bits[page / OFF_WORD_PAGES] >> page % OFF_WORD_PAGES & 1;
}

/* The length of `free_bits` for so many chunks. At least its last bit stays clear. */
static inline int32_t off_pages_words(const off_pages *pages, int32_t chunks) {
    return chunks * pages->chunk_pages / OFF_WORD_PAGES + 1;
}

static inline bool off_pages_chunk_is_free(const off_pages *pages, int32_t chunk) {
    return pages->chunks[chunk].free_head == pages->chunk_pages;
}

#endif
