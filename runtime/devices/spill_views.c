/* Further views of the spill files: windows at addresses of the caller's choice, and what a forked child sees. */
#include "base/numbers.h"
#include "base/size.h"
#include "runtime/devices/spill_folder.h"
#include "runtime/devices/spill_state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* A process may have 65,530 mappings. */
#define MOST_WINDOWS 16384
/* The most that a copy has in the page cache. */
#define PIECE_BYTES (32 * OFF_MIB)

static LIST_HEAD(, off_spill) spills;
static pthread_mutex_t spills_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int window_count;
static atomic_bool has_copies;

static void lock_all(void) {
    pthread_mutex_lock(&spills_lock);
    for (off_spill *spill = LIST_FIRST(&spills); spill; spill = LIST_NEXT(spill, link))
        pthread_mutex_lock(&spill->lock);
}

static void unlock_all(void) {
    for (off_spill *spill = LIST_FIRST(&spills); spill; spill = LIST_NEXT(spill, link))
        pthread_mutex_unlock(&spill->lock);
    pthread_mutex_unlock(&spills_lock);
}

static void forget_copy(off_spill *spill) {
    if (spill->copy_fd >= 0)
        close(spill->copy_fd);
    spill->copy_fd = -1;
    spill->copy_failed = false;
}

void off_spill_list(off_spill *spill) {
    pthread_mutex_lock(&spills_lock);
    LIST_INSERT_HEAD(&spills, spill, link);
    pthread_mutex_unlock(&spills_lock);
}

void off_spill_unlist(off_spill *spill) {
    pthread_mutex_lock(&spills_lock);
    LIST_REMOVE(spill, link);
    pthread_mutex_unlock(&spills_lock);
    forget_copy(spill);
}

/* Under all the locks. NULL if no mapping has the address. */
static off_spill_mapping *find(const char *address, off_spill **owner) {
    for (off_spill *spill = LIST_FIRST(&spills); spill; spill = LIST_NEXT(spill, link))
        for (size_t i = 0; i < spill->mappings.count; i++) {
            off_spill_mapping *part = &spill->mappings.items[i];
            if ((uintptr_t)address - (uintptr_t)part->address < part->size_bytes) {
                *owner = spill;
                return part;
            }
        }
    return NULL;
}

char *off_spill_open_window(const char *home, int64_t size_bytes, char *at) {
    off_spill *spill;
    off_spill_mapping window = {MAP_FAILED, (size_t)off_round_up(size_bytes, getpagesize()), 0, true};
    lock_all();
    const off_spill_mapping *part = find(home, &spill);
    window.file_offset = part ? part->file_offset + (home - part->address) : 0;
    errno = part ? ENOMEM : EFAULT;
    if (part && OFF_PUSH(spill->mappings, window)) {
        window.address = mmap(at, window.size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0),
                              spill->fd, window.file_offset);
        spill->mappings.items[spill->mappings.count - 1] = window;
        spill->mappings.count -= window.address == MAP_FAILED;
        if (window.address != MAP_FAILED && spill->pending_stores > 0)
            madvise(window.address, window.size_bytes, MADV_RANDOM);
    }
    window_count += window.address != MAP_FAILED;
    unlock_all();
    return window.address == MAP_FAILED ? NULL : window.address;
}

void off_spill_close_window(char *window, bool unmaps) {
    off_spill *spill;
    lock_all();
    off_spill_mapping *part = find(window, &spill);
    if (part && part->is_window) {
        if (unmaps)
            munmap(part->address, part->size_bytes);
        *part = spill->mappings.items[--spill->mappings.count];
        window_count--;
    }
    unlock_all();
}

void off_spill_unmap_range(char *address, int64_t size_bytes) {
    size_t skew_bytes = (uintptr_t)address % (size_t)getpagesize();
    lock_all();
    if (find(address, &(off_spill *){NULL}))
        madvise(address - skew_bytes, skew_bytes + (size_t)size_bytes, MADV_DONTNEED);
    unlock_all();
}

bool off_spill_is_window(const char *address) {
    lock_all();
    const off_spill_mapping *part = find(address, &(off_spill *){NULL});
    bool is_window = part && part->is_window;
    unlock_all();
    return is_window;
}

/* With larger pages, a home does not start on one. */
bool off_spill_has_room_for_window(void) {
    return window_count < MOST_WINDOWS && getpagesize() <= OFF_HOME_ALIGN;
}

/* Returns an errno value. File systems that can share blocks copy nothing. */
static int copy_range(const off_spill *spill, int64_t offset, int64_t size_bytes) {
    const unsigned written = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    for (off_t from = offset, to = offset, end = offset + size_bytes; from < end;) {
        off_t start = from;
        ssize_t count =
            copy_file_range(spill->fd, &from, spill->copy_fd, &to, (size_t)off_min(PIECE_BYTES, end - from), 0);
        if (count == 0 || (count < 0 && errno != EINTR) ||
            (count > 0 && sync_file_range(spill->copy_fd, start, count, written) != 0))
            return count ? errno : EIO;
        posix_fadvise(spill->copy_fd, start, from - start, POSIX_FADV_DONTNEED);
    }
    return 0;
}

static offrt_status copy_for_child(off_spill *spill, int64_t offset, int64_t size_bytes, offrt_error *err) {
    if (spill->copy_fd < 0)
        OFF_TRY(off_spill_folder_create_file(spill->folder, &spill->copy_fd, err));
    int64_t first = offset - offset % OFF_HOME_ALIGN, end = off_round_up(offset + size_bytes, OFF_HOME_ALIGN);
    struct rlimit limit;
    bool allowed = getrlimit(RLIMIT_FSIZE, &limit) != 0 || (rlim_t)spill->size_bytes <= limit.rlim_cur;
    int error = !allowed                                            ? EFBIG /* trying would raise SIGXFSZ */
                : ftruncate(spill->copy_fd, spill->size_bytes) != 0 ? errno
                                                                    : copy_range(spill, first, end - first);
    return error ? off_fail(err, OFFRT_IO, "cannot copy the spill file in %s: %s", spill->folder, strerror(error))
                 : OFFRT_OK;
}

offrt_status off_spill_copy_for_child(const char *address, int64_t size_bytes, offrt_error *err) {
    off_spill *spill;
    offrt_status status = OFFRT_OK;
    lock_all();
    const off_spill_mapping *part = find(address, &spill);
    if (part) {
        status = copy_for_child(spill, part->file_offset + (address - part->address), size_bytes, err);
        if (status != OFFRT_OK)
            forget_copy(spill);
        spill->copy_failed |= status != OFFRT_OK;
        has_copies = true;
    }
    unlock_all();
    return status;
}

void off_spill_forget_copies(void) {
    if (!has_copies)
        return;
    lock_all();
    for (off_spill *spill = LIST_FIRST(&spills); spill; spill = LIST_NEXT(spill, link))
        forget_copy(spill);
    has_copies = false;
    unlock_all();
}

/* What a child writes to a tensor must not reach its parent. Where the system will not commit memory for that, the
 * child may only read. */
static void make_private(const off_spill *spill) {
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    off_t copied_bytes = spill->copy_fd < 0 ? 0 : lseek(spill->copy_fd, 0, SEEK_END);
    for (size_t i = 0; i < spill->mappings.count; i++) {
        off_spill_mapping part = spill->mappings.items[i];
        int fd = part.file_offset < copied_bytes ? spill->copy_fd : spill->fd; /* Weights may have left a file since. */
        if (spill->copy_failed)
            mprotect(part.address, part.size_bytes, PROT_NONE);
        else if (mmap(part.address, part.size_bytes, PROT_READ | PROT_WRITE, flags, fd, part.file_offset) == MAP_FAILED)
            (void)mmap(part.address, part.size_bytes, PROT_READ, flags, fd, part.file_offset);
    }
}

/* The parent's files are none of the child's business from then on, nor of its own children's. */
static void unlock_all_in_child(void) {
    for (off_spill *spill = LIST_FIRST(&spills); spill; spill = LIST_NEXT(spill, link)) {
        make_private(spill);
        forget_copy(spill);
        spill->mappings.count = 0;
    }
    unlock_all();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_all, unlock_all, unlock_all_in_child);
}
