#include "runtime/devices/leases.h"
#include "runtime/devices/origin_state.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define COPY_BYTES OFF_MIB
#define PAGES_AT_ONCE 512
#define NOT_MOVED (-1)

struct off_origin {
    off_source_file *file;
    int64_t file_offset, size_bytes;

    char *mapping, *address; /* NULL until it is open */
    int64_t mapping_bytes;
    off_spill *spill;
    pid_t owner; /* A forked child must leave the spill file alone. */
    LIST_ENTRY(off_origin) link;

    pthread_rwlock_t moving; /* Reads share it. */
    int64_t spill_offset;    /* of the mapping's start, or NOT_MOVED */
    atomic_bool is_spent;
    uint64_t sums[]; /* by grain */
};

/* The list changes under both. The first is for the leases too, and is held for as long as a file is being left. */
static pthread_mutex_t leasing = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, off_origin) open_origins;
static atomic_int open_count;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void give_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* The leases are the parent's. */
static void give_lock_in_child(void) {
    for (const off_origin *origin = LIST_FIRST(&open_origins); origin; origin = LIST_NEXT(origin, link))
        origin->file->is_leased = origin->file->is_wanted = false;
    pthread_mutex_init(&leasing, NULL);
    give_lock();
}

__attribute__((constructor)) static void mind_forks(void) {
    pthread_atfork(take_lock, give_lock, give_lock_in_child);
}

static void end_lease(off_source_file *file) {
    if (file->is_leased)
        off_lease_give_up(file->fd);
    file->is_leased = file->is_wanted = false;
}

/* One that cannot move gives an error at its next read, if the writer has changed it by then. */
static void leave_wanted_files(void) {
    off_origin *origin;
    pthread_mutex_lock(&leasing);
    LIST_FOREACH(origin, &open_origins, link) {
        origin->file->is_wanted |= origin->file->is_leased && off_lease_is_wanted(origin->file->fd);
    }
    LIST_FOREACH(origin, &open_origins, link) {
        if (origin->file->is_wanted && !origin->is_spent)
            off_origin_move_to_spill(origin->address, NULL);
    }
    LIST_FOREACH(origin, &open_origins, link) {
        if (origin->file->is_wanted)
            end_lease(origin->file);
    }
    pthread_mutex_unlock(&leasing);
}

offrt_status off_origins_leave(const char *path, offrt_error *err) {
    struct stat wanted;
    if (!open_count || stat(path, &wanted) != 0)
        return OFFRT_OK;
    offrt_status status = OFFRT_OK;
    off_source_file *file = NULL;
    const off_origin *origin;
    pthread_mutex_lock(&leasing);
    LIST_FOREACH(origin, &open_origins, link) {
        if (status == OFFRT_OK && origin->file->device == wanted.st_dev && origin->file->inode == wanted.st_ino) {
            file = origin->file;
            status = off_origin_move_to_spill(origin->address, err);
        }
    }
    if (file && status == OFFRT_OK)
        end_lease(file);
    pthread_mutex_unlock(&leasing);
    return status;
}

bool off_origins_exist(void) {
    return open_count;
}

off_origin *off_origin_new(off_source_file *file, int64_t file_offset, int64_t size_bytes) {
    off_origin *origin =
        calloc(1, sizeof *origin + (size_t)(size_bytes / OFF_ORIGIN_GRAIN_BYTES + 1) * sizeof *origin->sums);
    if (origin) {
        origin->file = file;
        origin->file_offset = file_offset;
        origin->size_bytes = size_bytes;
        origin->spill_offset = NOT_MOVED;
        pthread_rwlock_init(&origin->moving, NULL);
    }
    return origin;
}

void off_origin_free(off_origin *origin) {
    if (!origin)
        return;
    if (origin->mapping) {
        pthread_mutex_lock(&leasing);
        take_lock();
        LIST_REMOVE(origin, link);
        open_count--;
        give_lock();
        if (--origin->file->open_origins == 0)
            end_lease(origin->file);
        pthread_mutex_unlock(&leasing);
        if (origin->spill_offset != NOT_MOVED)
            off_spill_close_window(origin->mapping, false);
        munmap(origin->mapping, (size_t)origin->mapping_bytes);
    }
    off_source_file_release(origin->file);
    pthread_rwlock_destroy(&origin->moving);
    free(origin);
}

static offrt_status map(off_origin *origin, off_spill *spill, offrt_error *err) {
    int64_t skew_bytes = origin->file_offset % getpagesize();
    origin->mapping_bytes = off_round_up(skew_bytes + origin->size_bytes, getpagesize());
    char *mapping = mmap(NULL, (size_t)origin->mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                         origin->file->fd, origin->file_offset - skew_bytes);
    if (mapping == MAP_FAILED)
        return off_fail(err, OFFRT_IO, "cannot map %.500s: %s", origin->file->path, strerror(errno));
    off_source_file *file = origin->file;
    off_lease lease = file->is_leased ? OFF_LEASED : off_lease_take(file->fd, leave_wanted_files);
    if (lease == OFF_BEING_WRITTEN) {
        munmap(mapping, (size_t)origin->mapping_bytes);
        return off_fail(err, OFFRT_IO, "%.500s is open for writing", file->path);
    }
    file->is_leased = lease == OFF_LEASED;
    file->open_origins++;
    origin->mapping = mapping;
    origin->address = mapping + skew_bytes;
    origin->spill = spill;
    origin->owner = getpid();
    take_lock();
    LIST_INSERT_HEAD(&open_origins, origin, link);
    open_count++;
    give_lock();
    return OFFRT_OK;
}

offrt_status off_origin_open(off_origin *origin, off_spill *spill, off_region *out, offrt_error *err) {
    pthread_mutex_lock(&leasing);
    offrt_status status = origin->mapping ? OFFRT_OK : map(origin, spill, err);
    pthread_mutex_unlock(&leasing);
    *out = (off_region){.tier = OFF_TIER_DISK, .address = origin->address, .origin = origin};
    return status;
}

bool off_origin_is_spent(const off_origin *origin) {
    return origin->is_spent;
}

/* One to one in the sum and in the word, so no change to a single word goes unnoticed. */
static uint64_t mix(uint64_t sum, uint64_t word) {
    sum += word * 0xC2B2AE3D27D4EB4FU;
    return (sum << 31 | sum >> 33) * 0x9E3779B185EBCA87U;
}

static uint64_t word_at(const char *data, size_t size_bytes) {
    uint64_t word = 0;
    memcpy(&word, data, size_bytes);
    return word;
}

/* It catches accidents and edits; it is no signature. Four sums keep the multiplier busy. */
static uint64_t checksum(const char *data, int64_t size_bytes) {
    uint64_t a = 1, b = 2, c = 3, d = 4;
    const char *end = data + size_bytes;
    for (; end - data >= 32; data += 32) {
        a = mix(a, word_at(data, 8));
        b = mix(b, word_at(data + 8, 8));
        c = mix(c, word_at(data + 16, 8));
        d = mix(d, word_at(data + 24, 8));
    }
    for (int64_t done = 0; done < end - data; done += 8)
        a = mix(a, word_at(data + done, (size_t)off_min(8, end - data - done)));
    return mix(mix(mix(mix(0, a), b), c), d);
}

static offrt_status changed(const off_origin *origin, offrt_status status, offrt_error *err) {
    return off_fail(
        err, status,
        "%.500s has changed since weights were loaded from it, and they had no other copy; write a new file "
        "and rename it instead, or load the weights without mmap",
        origin->file->path);
}

offrt_status off_origin_compare(const off_origin *origin, int64_t offset, int64_t size_bytes, const char *data,
                                offrt_error *err) {
    for (int64_t done = 0; done < size_bytes; done += OFF_ORIGIN_GRAIN_BYTES)
        if (origin->sums[(offset + done) / OFF_ORIGIN_GRAIN_BYTES] !=
            checksum(data + done, off_min(OFF_ORIGIN_GRAIN_BYTES, size_bytes - done)))
            return changed(origin, OFFRT_MISMATCH, err);
    return OFFRT_OK;
}

/* Reads whole pages, of which `needed_bytes` must be there. What direct I/O refuses is kept out of the page cache. */
static offrt_status read_file(const off_origin *origin, int64_t offset, int64_t needed_bytes, char *buffer,
                              offrt_error *err) {
    int fd = origin->file->fd;
    int64_t size_bytes = off_round_up(needed_bytes, OFF_HOME_ALIGN);
    bool retried = false;
    for (int64_t done = 0; done < needed_bytes;) {
        ssize_t count = pread(fd, buffer + done, (size_t)(size_bytes - done), offset + done);
        if (count > 0) {
            done += count;
        } else if (count == 0) {
            return changed(origin, OFFRT_IO, err);
        } else if (errno == EINVAL && !retried) {
            fcntl(fd, F_SETFL, 0);
            retried = true;
        } else if (errno != EINTR) {
            return off_fail(err, OFFRT_IO, "cannot read weights back from %.500s: %s; check that disk",
                            origin->file->path, strerror(errno));
        }
    }
    if (!(fcntl(fd, F_GETFL) & O_DIRECT))
        posix_fadvise(fd, offset, size_bytes, POSIX_FADV_DONTNEED);
    return OFFRT_OK;
}

/* A write that came unannounced has given the mapping pages of its own, and the kernel knows which. */
static offrt_status add_own_pages(off_origin *origin, int64_t offset, int64_t size_bytes, char *data,
                                  offrt_error *err) {
    const char *first = origin->address + offset, *end = first + size_bytes;
    int64_t page_bytes = getpagesize();
    uint64_t entries[PAGES_AT_ONCE];
    for (const char *page = first - (uintptr_t)first % (uintptr_t)page_bytes; page < end;) {
        size_t count = (size_t)off_min(PAGES_AT_ONCE, (end - page + page_bytes - 1) / page_bytes);
        if (!off_read_pagemap(page, count, entries))
            return off_fail(err, OFFRT_IO, "cannot read /proc/self/pagemap: %s; raise ulimit -n", strerror(errno));
        for (size_t i = 0; i < count; i++, page += page_bytes) {
            if (!(entries[i] & (OFF_PAGE_PRESENT | OFF_PAGE_SWAPPED)) || (entries[i] & OFF_PAGE_OF_FILE))
                continue;
            const char *from = page > first ? page : first;
            memcpy(data + (from - first), from, (size_t)off_min(page + page_bytes - from, end - from));
            origin->is_spent = true;
        }
    }
    return OFFRT_OK;
}

static offrt_status read_locked(off_origin *origin, int64_t offset, int64_t size_bytes, bool learns, char *buffer,
                                char **data, offrt_error *err) {
    int64_t skew_bytes = (origin->file_offset + offset) % OFF_HOME_ALIGN;
    *data = buffer + skew_bytes;
    if (origin->spill_offset != NOT_MOVED)
        return off_spill_move(origin->spill, OFF_IN, buffer,
                              origin->spill_offset + (origin->address - origin->mapping) + offset - skew_bytes,
                              off_round_up(skew_bytes + size_bytes, OFF_HOME_ALIGN), err);
    OFF_TRY(read_file(origin, origin->file_offset + offset - skew_bytes, skew_bytes + size_bytes, buffer, err));
    for (int64_t done = 0; learns && done < size_bytes; done += OFF_ORIGIN_GRAIN_BYTES)
        origin->sums[(offset + done) / OFF_ORIGIN_GRAIN_BYTES] =
            checksum(*data + done, off_min(OFF_ORIGIN_GRAIN_BYTES, size_bytes - done));
    if (!learns && off_origin_compare(origin, offset, size_bytes, *data, NULL) != OFFRT_OK)
        return changed(origin, OFFRT_IO, err);
    return add_own_pages(origin, offset, size_bytes, *data, err);
}

offrt_status off_origin_read(off_origin *origin, int64_t offset, int64_t size_bytes, bool learns, char *buffer,
                             char **data, offrt_error *err) {
    pthread_rwlock_rdlock(&origin->moving);
    offrt_status status = read_locked(origin, offset, size_bytes, learns, buffer, data, err);
    pthread_rwlock_unlock(&origin->moving);
    return status == OFFRT_OK && learns && origin->is_spent ? changed(origin, OFFRT_MISMATCH, err) : status;
}

/* The caller has a storage that points there, which keeps the origin alive. */
static off_origin *origin_at(const void *address) {
    if (!open_count)
        return NULL;
    off_origin *origin;
    take_lock();
    LIST_FOREACH(origin, &open_origins, link) {
        if ((uintptr_t)address - (uintptr_t)origin->mapping < (uintptr_t)origin->mapping_bytes)
            break;
    }
    give_lock();
    return origin;
}

bool off_origin_holds(const void *address) {
    return origin_at(address);
}

static offrt_status copy_locked(off_origin *origin, int64_t offset, int64_t size_bytes, bool learns, char *target,
                                offrt_error *err) {
    char *buffer = aligned_alloc(OFF_HOME_ALIGN, COPY_BYTES + OFF_ORIGIN_MARGIN_BYTES), *data;
    offrt_status status = buffer ? OFFRT_OK : off_no_memory(err);
    for (int64_t done = 0; status == OFFRT_OK && done < size_bytes; done += COPY_BYTES) {
        int64_t piece_bytes = off_min(COPY_BYTES, size_bytes - done);
        if ((status = read_locked(origin, offset + done, piece_bytes, learns, buffer, &data, err)) == OFFRT_OK)
            memcpy(target + done, data, (size_t)piece_bytes);
        off_spill_unmap_range(target + done, piece_bytes);
    }
    free(buffer);
    return status;
}

offrt_status off_origin_copy(const char *address, int64_t size_bytes, char *target, offrt_error *err) {
    off_origin *origin = origin_at(address);
    if (!origin)
        return OFFRT_OK;
    pthread_rwlock_rdlock(&origin->moving);
    offrt_status status = copy_locked(origin, address - origin->address, size_bytes, false, target, err);
    pthread_rwlock_unlock(&origin->moving);
    return status;
}

bool off_origin_fill(char *block, char *source, int64_t size_bytes) {
    off_note_copy(block, source, size_bytes, true);
    off_origin *origin = off_origin_claim(block, size_bytes);
    if (!origin)
        return false;
    origin->address = source; /* for the pages that the script has written to */
    bool filled = copy_locked(origin, 0, size_bytes, true, block, NULL) == OFFRT_OK;
    if (filled && !origin->is_spent)
        off_note_read(block, size_bytes, origin->file->path, origin->file_offset);
    off_origin_free(origin);
    return filled;
}

static offrt_status move_locked(off_origin *origin, offrt_error *err) {
    off_region region;
    OFF_TRY(off_spill_grow(origin->spill, origin->mapping_bytes, &region, err));
    OFF_TRY(
        copy_locked(origin, 0, origin->size_bytes, false, region.address + (origin->address - origin->mapping), err));
    if (!off_spill_open_window(region.address, origin->mapping_bytes, origin->mapping))
        return off_fail(err, OFFRT_NO_MEMORY, "cannot map the spill file: %s; raise vm.max_map_count", strerror(errno));
    origin->spill_offset = region.file_offset;
    return OFFRT_OK;
}

offrt_status off_origin_move_to_spill(const void *address, offrt_error *err) {
    off_origin *origin = origin_at(address);
    if (!origin || origin->owner != getpid())
        return OFFRT_OK;
    pthread_rwlock_wrlock(&origin->moving);
    offrt_status status = origin->spill_offset == NOT_MOVED ? move_locked(origin, err) : OFFRT_OK;
    origin->is_spent = true;
    pthread_rwlock_unlock(&origin->moving);
    return status;
}

/* Unlike unmapping, this can lose no write. */
void off_origins_page_out(const off_spill *spill) {
    if (!open_count)
        return;
    const off_origin *origin;
    take_lock();
    LIST_FOREACH(origin, &open_origins, link) {
        if (origin->spill == spill && !origin->is_spent)
            madvise(origin->mapping, (size_t)origin->mapping_bytes, MADV_PAGEOUT);
    }
    give_lock();
}
