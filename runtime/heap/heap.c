#include "runtime/heap/heap.h"

#include "base/numbers.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (2 * OFF_MIB)
#define LEAST_PAGE_BYTES 4096
/* Each huge page that has moved may be a mapping of its own, and a process may have 65,530 of those. */
#define MOST_RECYCLED_BYTES (64 * OFF_GIB)

typedef struct block {
    char *address;
    int64_t size_bytes;
    TAILQ_ENTRY(block) link; /* while cached */
} block;

static struct {
    pthread_mutex_t lock;
    void *allocated;                /* a search tree of blocks by address */
    TAILQ_HEAD(cache, block) cache; /* most recently freed first */
    int64_t cached_bytes, highest_bytes;
    int64_t target_bytes, least_base_bytes;
    off_heap_usage usage;
    int statm; /* /proc/self/statm, or -1 */
} heap = {.lock = PTHREAD_MUTEX_INITIALIZER, .cache = TAILQ_HEAD_INITIALIZER(heap.cache), .statm = -1};

static void lock(void) {
    pthread_mutex_lock(&heap.lock);
}

static void unlock(void) {
    pthread_mutex_unlock(&heap.lock);
}

/* A forked data loader has no share in the limit, so it caches nothing. */
static void unlock_in_child(void) {
    heap.target_bytes = 1;
    heap.statm = -1; /* It describes the parent. */
    unlock();
}

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(lock, unlock, unlock_in_child);
}

static int by_address(const void *left, const void *right) {
    const block *a = left, *b = right;
    return (a->address > b->address) - (a->address < b->address);
}

static void uncache(block *cached) {
    TAILQ_REMOVE(&heap.cache, cached, link);
    heap.cached_bytes -= cached->size_bytes;
}

/* The first bytes of a cached block have been unmapped or moved. */
static void shorten(block *cached, int64_t bytes) {
    cached->address += bytes;
    cached->size_bytes -= bytes;
    heap.cached_bytes -= bytes;
    if (cached->size_bytes == 0) {
        uncache(cached);
        free(cached);
    }
}

/* By how much the cache must shrink before `wanted_bytes` more are mapped. */
static int64_t surplus_bytes(int64_t wanted_bytes) {
    int64_t room_bytes = heap.target_bytes && heap.least_base_bytes ? INT64_MAX : heap.highest_bytes;
    if (heap.target_bytes)
        room_bytes = off_min(room_bytes, heap.target_bytes - off_max(heap.least_base_bytes, heap.usage.base_bytes));
    return off_min(heap.cached_bytes, heap.usage.allocated_bytes + heap.cached_bytes + wanted_bytes - room_bytes);
}

/* Unmaps at least this much of the cache, oldest first. */
static void shrink(int64_t bytes) {
    while (bytes > 0) {
        block *oldest = TAILQ_LAST(&heap.cache, cache);
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a block leaves the list before it is freed
        int64_t part_bytes = off_min(oldest->size_bytes, off_round_up(bytes, HUGE_PAGE_BYTES));
        munmap(oldest->address, (size_t)part_bytes);
        shorten(oldest, part_bytes);
        bytes -= part_bytes;
    }
}

static void trim(int64_t wanted_bytes) {
    shrink(surplus_bytes(wanted_bytes));
}

/* Large blocks start on a huge page: faulting one in costs a fraction of 512 small ones. */
static char *map_pages(int64_t size_bytes) {
    int64_t spare_bytes = size_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *start =
        mmap(NULL, (size_t)(size_bytes + spare_bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!spare_bytes)
        return start;
    int64_t lead_bytes = off_round_up((int64_t)(uintptr_t)start, HUGE_PAGE_BYTES) - (int64_t)(uintptr_t)start;
    if (lead_bytes)
        munmap(start, (size_t)lead_bytes);
    munmap(start + lead_bytes + size_bytes, (size_t)(spare_bytes - lead_bytes));
    madvise(start + lead_bytes, (size_t)size_bytes, MADV_HUGEPAGE);
    return start + lead_bytes;
}

/* Replaces `size_bytes` of a new block with the first pages of a cached one, and fresh pages where those run out. Older
 * kernels move only what lies in one mapping: a huge page, or all that follows a block's last one. */
static bool move_pages(block *cached, char *to, int64_t size_bytes) {
    int64_t moved_bytes = off_min(cached->size_bytes, size_bytes);
    if (mremap(cached->address, (size_t)moved_bytes, (size_t)size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to) {
        shorten(cached, moved_bytes);
        return true;
    }
    /* The call may have unmapped its destination before it failed. */
    char *again =
        mmap(to, (size_t)size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    if (again != MAP_FAILED && again != to)
        munmap(again, (size_t)size_bytes);
    return false;
}

static block *oldest_large(void) {
    block *cached = TAILQ_LAST(&heap.cache, cache);
    while (cached && cached->size_bytes < HUGE_PAGE_BYTES) // NOLINT(clang-analyzer-unix.Malloc)
        cached = TAILQ_PREV(cached, cache, link);
    return cached;
}

/* The smallest that has `size_bytes`, or else the largest. */
static block *closest_small(int64_t size_bytes) {
    block *best = NULL, *cached;
    TAILQ_FOREACH(cached, &heap.cache, link) {
        if (cached->size_bytes >= HUGE_PAGE_BYTES) // NOLINT(clang-analyzer-unix.Malloc)
            continue;
        bool enough = best && best->size_bytes >= size_bytes;
        if (!best || (enough ? cached->size_bytes >= size_bytes && cached->size_bytes <= best->size_bytes
                             : cached->size_bytes > best->size_bytes))
            best = cached;
    }
    return best;
}

/* Makes a cached block of a large one's first huge page. */
static block *split_off_page(block *large) {
    block *page = large->size_bytes > HUGE_PAGE_BYTES ? malloc(sizeof *page) : large;
    if (page && page != large) {
        *page = (block){.address = large->address, .size_bytes = HUGE_PAGE_BYTES};
        TAILQ_INSERT_TAIL(&heap.cache, page, link);
        heap.cached_bytes += HUGE_PAGE_BYTES;
        shorten(large, HUGE_PAGE_BYTES);
    }
    return page;
}

/* Small pages are the dearest to fault in, so a huge one is cut up if need be. */
static block *donor_of_tail(int64_t size_bytes) {
    block *small = closest_small(size_bytes), *large = oldest_large();
    return !large || (small && small->size_bytes >= size_bytes) ? small : split_off_page(large);
}

/* Gives a new block the pages that the cache would have to give up for it. Moving one is many times cheaper than
 * having the kernel clear and fault in another. */
static void recycle(char *address, int64_t size_bytes) {
    int64_t tail_bytes = size_bytes % HUGE_PAGE_BYTES;
    char *tail = address + (size_bytes - tail_bytes);
    if (heap.usage.allocated_bytes + heap.cached_bytes + size_bytes > MOST_RECYCLED_BYTES)
        return;
    block *donor = tail_bytes && surplus_bytes(size_bytes) > 0 ? donor_of_tail(tail_bytes) : NULL;
    if (donor)
        move_pages(donor, tail, tail_bytes);
    for (; address < tail && surplus_bytes(size_bytes) > 0 && (donor = oldest_large()); address += HUGE_PAGE_BYTES)
        if (!move_pages(donor, address, HUGE_PAGE_BYTES))
            return;
}

/* Training asks for the same few sizes over and over, and an exact match costs no system call. */
static block *obtain(int64_t size_bytes) {
    block *found;
    TAILQ_FOREACH(found, &heap.cache, link) {
        if (found->size_bytes == size_bytes) {
            uncache(found);
            return found;
        }
    }
    found = malloc(sizeof *found);
    if (found && (found->address = map_pages(size_bytes))) {
        found->size_bytes = size_bytes;
        recycle(found->address, size_bytes);
        trim(size_bytes);
        return found;
    }
    free(found);
    shrink(heap.cached_bytes); /* malloc tries next, and may need the address space. */
    return NULL;
}

int off_heap_memalign(void **out, size_t alignment, size_t size_bytes) {
    if (size_bytes < OFF_HEAP_MIN_BYTES || size_bytes > INT64_MAX / 2 || alignment > LEAST_PAGE_BYTES)
        return posix_memalign(out, alignment, size_bytes);
    lock();
    block *fresh = obtain(off_round_up((int64_t)size_bytes, getpagesize()));
    if (fresh && !tsearch(fresh, &heap.allocated, by_address)) {
        munmap(fresh->address, (size_t)fresh->size_bytes);
        free(fresh);
        fresh = NULL;
    }
    if (fresh) {
        *out = fresh->address;
        heap.usage.allocated_bytes += fresh->size_bytes;
        heap.usage.peak_allocated_bytes = off_max(heap.usage.peak_allocated_bytes, heap.usage.allocated_bytes);
        heap.highest_bytes = off_max(heap.highest_bytes, heap.usage.allocated_bytes);
    }
    unlock();
    return fresh ? 0 : posix_memalign(out, alignment, size_bytes);
}

/* Takes it out of those that are allocated. NULL if it is none of them. */
static block *withdraw(void *address) {
    block *const *node = tfind(&(block){.address = address}, &heap.allocated, by_address);
    block *found = node ? *node : NULL;
    if (found) {
        tdelete(found, &heap.allocated, by_address);
        heap.usage.allocated_bytes -= found->size_bytes;
    }
    return found;
}

static bool take_back(void *address) {
    lock();
    block *freed = withdraw(address);
    if (freed) {
        heap.cached_bytes += freed->size_bytes;
        TAILQ_INSERT_HEAD(&heap.cache, freed, link);
        trim(0);
    }
    unlock();
    return freed;
}

bool off_heap_holds(void *address) {
    lock();
    bool found = tfind(&(block){.address = address}, &heap.allocated, by_address);
    unlock();
    return found;
}

void off_heap_disown(void *address) {
    lock();
    free(withdraw(address));
    unlock();
}

/* A huge page at a time, as in move_pages. Each is replaced at once, so a reader never finds a gap. */
bool off_heap_relocate(void *address, int64_t size_bytes, void *to) {
    lock();
    block *ours = withdraw(address), *moved = ours ? ours : malloc(sizeof *moved);
    int64_t mapped_bytes = off_round_up(size_bytes, getpagesize());
    for (int64_t done = 0; done < mapped_bytes; done += HUGE_PAGE_BYTES) {
        size_t size = (size_t)off_min(HUGE_PAGE_BYTES, mapped_bytes - done);
        char *from = (char *)address + done, *target = (char *)to + done;
        if (ours && mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target)
            continue;
        if (mmap(target, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == target)
            memcpy(target, from, (size_t)off_min((int64_t)size, size_bytes - done));
        if (ours)
            munmap(from, size);
    }
    if (moved)
        *moved = (block){.address = to, .size_bytes = mapped_bytes};
    if (moved && tsearch(moved, &heap.allocated, by_address))
        heap.usage.allocated_bytes += mapped_bytes;
    else
        free(moved);
    unlock();
    return ours;
}

void off_heap_free(void *address) {
    if (address && ((uintptr_t)address % LEAST_PAGE_BYTES || !take_back(address)))
        free(address);
}

void off_heap_set_target(int64_t target_bytes, int64_t base_bytes) {
    lock();
    heap.target_bytes = target_bytes;
    heap.least_base_bytes = base_bytes;
    trim(0);
    unlock();
}

void off_heap_release(void) {
    lock();
    shrink(heap.cached_bytes);
    heap.highest_bytes = heap.usage.allocated_bytes;
    unlock();
}

off_heap_usage off_heap_measure(void) {
    char text[128], *field;
    lock();
    if (heap.statm < 0)
        heap.statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    ssize_t length = pread(heap.statm, text, sizeof text - 1, 0);
    if (length > 0) {
        text[length] = '\0';
        strtoll(text, &field, 10);
        int64_t resident_bytes = strtoll(field, &field, 10) * getpagesize();
        heap.usage.mapped_bytes = strtoll(field, NULL, 10) * getpagesize();
        /* Too low while blocks are still untouched, which is why the peak and the recorded base matter. */
        heap.usage.base_bytes = off_max(resident_bytes - heap.usage.allocated_bytes - heap.cached_bytes, 0);
        heap.usage.peak_base_bytes = off_max(heap.usage.peak_base_bytes, heap.usage.base_bytes);
        trim(0);
    }
    off_heap_usage usage = heap.usage;
    unlock();
    return usage;
}

void off_heap_reset_peaks(void) {
    lock();
    heap.usage.peak_allocated_bytes = heap.usage.allocated_bytes;
    heap.usage.peak_base_bytes = 0;
    unlock();
}

int64_t off_resident_peak_bytes(void) {
    char text[8192];
    int status = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    if (status < 0)
        return 0;
    ssize_t length = read(status, text, sizeof text - 1);
    close(status);
    text[length > 0 ? length : 0] = '\0';
    const char *line = strstr(text, "VmHWM:");
    return line ? strtoll(line + strlen("VmHWM:"), NULL, 10) * OFF_KIB : 0;
}
