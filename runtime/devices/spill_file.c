/* Coherence. Before a direct read or write the kernel writes out the range's dirty pages, and around a direct write it
 * unmaps and drops the range's pages. That is enough as long as no unit of the page cache spans two homes. If one did,
 * and the script wrote to one home while the other was being stored, the unit would be read with the old contents of
 * both, could not be dropped, and would later be written over the store. Read-ahead makes such units (large folios), so
 * it is off while a store is pending. Where even a page or a block is larger than OFF_HOME_ALIGN, I/O is buffered. */
#include "runtime/devices/spill_file.h"

#include "base/array.h"
#include "base/numbers.h"
#include "base/size.h"
#include "runtime/devices/spill_folder.h"
#include "runtime/devices/spill_state.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

offrt_status off_spill_open(const char *folder, off_spill **out, offrt_error *err) {
    off_spill *spill = calloc(1, sizeof *spill);
    if (!spill)
        return off_no_memory(err);
    spill->fd = spill->copy_fd = -1;
    pthread_mutex_init(&spill->lock, NULL);
    /* Chosen now, because the script may change its working folder or environment. */
    spill->unusable.status = off_spill_folder_choose(folder, spill->folder, &spill->unusable);
    off_spill_list(spill);
    *out = spill;
    return OFFRT_OK;
}

void off_spill_close(off_spill *spill) {
    off_spill_unlist(spill);
    for (size_t i = 0; i < spill->mappings.count; i++)
        munmap(spill->mappings.items[i].address, spill->mappings.items[i].size_bytes);
    if (spill->fd >= 0)
        close(spill->fd);
    pthread_mutex_destroy(&spill->lock);
    free(spill->mappings.items);
    free(spill);
}

int64_t off_spill_free_bytes(const off_spill *spill) {
    struct statfs system;
    if (spill->unusable.status != OFFRT_OK || statfs(spill->folder, &system) != 0)
        return 0;
    return (int64_t)system.f_bavail * system.f_frsize;
}

static void use_buffered_io(off_spill *spill) {
    /* In this order, so that a write that turns out buffered always sees the flag afterwards. */
    spill->direct = false;
    fcntl(spill->fd, F_SETFL, 0);
    posix_fadvise(spill->fd, 0, 0, POSIX_FADV_RANDOM); /* read-ahead would cache what we do not drop */
}

static offrt_status create_file(off_spill *spill, offrt_error *err) {
    if (spill->unusable.status != OFFRT_OK)
        return off_fail(err, spill->unusable.status, "%s", spill->unusable.message);
    OFF_TRY(off_spill_folder_create_file(spill->folder, &spill->fd, err));
    struct statfs system = {0};
    fstatfs(spill->fd, &system);
    spill->stacked = system.f_type == OVERLAYFS_SUPER_MAGIC;
    spill->direct = sysconf(_SC_PAGESIZE) <= OFF_HOME_ALIGN && system.f_bsize <= OFF_HOME_ALIGN &&
                    fcntl(spill->fd, F_SETFL, O_DIRECT) == 0;
    if (!spill->direct)
        use_buffered_io(spill);
    return OFFRT_OK;
}

/* Writes out a range's dirty pages and drops the unmapped ones. A size of 0 means up to the end. */
static int flush_and_drop(off_spill *spill, int64_t offset, int64_t size_bytes) {
    const unsigned wait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    int result;
    do {
        /* fdatasync is the second choice: it also commits the journal and flushes the drive's cache. */
        result = spill->stacked ? -1 : sync_file_range(spill->fd, offset, size_bytes, wait);
        if (result != 0 && (spill->stacked || errno == ENOSYS || errno == EINVAL || errno == EOPNOTSUPP))
            result = fdatasync(spill->fd);
    } while (result != 0 && errno == EINTR);
    /* Pages that could not be written are marked clean all the same, and are then the only good copy. */
    if (result != 0)
        spill->lost_errno = errno;
    int lost_errno = spill->lost_errno;
    if (!lost_errno)
        posix_fadvise(spill->fd, offset, size_bytes, POSIX_FADV_DONTNEED);
    return lost_errno;
}

/* Returns an errno value, like the other int functions here. */
static int end_move(off_spill *spill, int64_t offset, int64_t size_bytes) {
    return spill->direct ? spill->lost_errno : flush_and_drop(spill, offset, size_bytes);
}

static int move_all(off_spill *spill, off_direction direction, char *data, int64_t offset, int64_t size_bytes) {
    bool retried = false;
    for (int64_t done = 0; done < size_bytes;) {
        ssize_t count = direction == OFF_OUT ? pwrite(spill->fd, data + done, size_bytes - done, offset + done)
                                             : pread(spill->fd, data + done, size_bytes - done, offset + done);
        if (count > 0) {
            /* After a short count, go back to a boundary that direct I/O accepts, if that is still progress. */
            done += count >= OFF_HOME_ALIGN && spill->direct ? count / OFF_HOME_ALIGN * OFF_HOME_ALIGN : count;
        } else if (count == 0) {
            return EIO;
        } else if (errno == EINVAL && !retried) { /* some file systems accept O_DIRECT and then refuse to do it */
            use_buffered_io(spill);
            retried = true;
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return end_move(spill, offset, size_bytes);
}

static offrt_status report_move(const off_spill *spill, off_direction direction, int error, offrt_error *err) {
    if (!error)
        return OFFRT_OK;
    return off_fail(err, OFFRT_IO, "cannot %s the spill file in %s: %s; %s, or choose another with --spill-dir",
                    direction == OFF_OUT || spill->lost_errno ? "write" : "read", spill->folder, strerror(error),
                    error == ENOSPC || error == EDQUOT ? "free some space on that disk" : "check that disk");
}

offrt_status off_spill_move(off_spill *spill, off_direction direction, char *data, int64_t file_offset,
                            int64_t size_bytes, offrt_error *err) {
    return report_move(spill, direction, move_all(spill, direction, data, file_offset, size_bytes), err);
}

offrt_status off_spill_move_parts(off_spill *spill, off_direction direction, const struct iovec *parts, int count,
                                  int64_t file_offset, offrt_error *err) {
    int64_t size_bytes = 0;
    for (int i = 0; i < count; i++)
        size_bytes += (int64_t)parts[i].iov_len;
    ssize_t moved = direction == OFF_OUT ? pwritev(spill->fd, parts, count, file_offset)
                                         : preadv(spill->fd, parts, count, file_offset);
    return report_move(spill, direction, moved == size_bytes ? end_move(spill, file_offset, size_bytes) : EIO, err);
}

static int write_zeros(off_spill *spill, int64_t offset, int64_t size_bytes) {
    const int64_t piece_bytes = 16 * OFF_MIB; /* never touched, so never resident */
    char *zeros = mmap(NULL, piece_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (zeros == MAP_FAILED)
        return errno;
    int error = 0;
    for (int64_t done = 0; done < size_bytes && !error; done += piece_bytes)
        error = move_all(spill, OFF_OUT, zeros, offset + done, off_min(piece_bytes, size_bytes - done));
    munmap(zeros, piece_bytes);
    return error;
}

/* A hole would turn a full disk into a SIGBUS under the mapping. */
static int preallocate(off_spill *spill, int64_t offset, int64_t size_bytes) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && (rlim_t)(offset + size_bytes) > limit.rlim_cur)
        return EFBIG; /* trying would raise SIGXFSZ */
    int error;
    do
        error = fallocate(spill->fd, 0, offset, size_bytes) == 0 ? 0 : errno;
    while (error == EINTR);
    return error == EOPNOTSUPP || error == ENOSYS ? write_zeros(spill, offset, size_bytes) : error;
}

static int extend(off_spill *spill, int64_t size_bytes, off_region *out) {
    size_bytes = off_round_up(size_bytes, sysconf(_SC_PAGESIZE));
    int error = preallocate(spill, spill->size_bytes, size_bytes);
    if (error)
        return error;
    char *address = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, spill->fd, spill->size_bytes);
    if (address == MAP_FAILED)
        return errno;
    if (!OFF_PUSH(spill->mappings, (off_spill_mapping){address, size_bytes, spill->size_bytes, false})) {
        munmap(address, size_bytes);
        return ENOMEM;
    }
    if (spill->pending_stores > 0)
        madvise(address, size_bytes, MADV_RANDOM);
    *out = (off_region){.tier = OFF_TIER_DISK, .address = address, .file_offset = spill->size_bytes};
    spill->size_bytes += size_bytes;
    return 0;
}

static offrt_status grow_locked(off_spill *spill, int64_t size_bytes, off_region *out, offrt_error *err) {
    if (spill->fd < 0)
        OFF_TRY(create_file(spill, err));
    int error = extend(spill, size_bytes, out);
    if (!error)
        return OFFRT_OK;
    /* A failed preallocation keeps what it got, which would leave the disk full for the script's checkpoints. */
    while (ftruncate(spill->fd, spill->size_bytes) != 0 && errno == EINTR)
        continue;
    return off_fail(err, OFFRT_IO,
                    "cannot add %s to the %s spill file in %s, where %s is free: %s; make room, or choose another disk "
                    "with --spill-dir",
                    off_size(size_bytes).text, off_size(spill->size_bytes).text, spill->folder,
                    off_size(off_spill_free_bytes(spill)).text, strerror(error));
}

offrt_status off_spill_grow(off_spill *spill, int64_t size_bytes, off_region *out, offrt_error *err) {
    pthread_mutex_lock(&spill->lock);
    offrt_status status = grow_locked(spill, size_bytes, out, err);
    pthread_mutex_unlock(&spill->lock);
    return status;
}

static void advise_mappings(const off_spill *spill, int advice) {
    for (size_t i = 0; i < spill->mappings.count; i++)
        madvise(spill->mappings.items[i].address, spill->mappings.items[i].size_bytes, advice);
}

void off_spill_begin_store(off_spill *spill) {
    pthread_mutex_lock(&spill->lock);
    if (spill->pending_stores++ == 0)
        advise_mappings(spill, MADV_RANDOM);
    pthread_mutex_unlock(&spill->lock);
}

void off_spill_end_store(off_spill *spill) {
    pthread_mutex_lock(&spill->lock);
    if (--spill->pending_stores == 0)
        advise_mappings(spill, MADV_NORMAL);
    pthread_mutex_unlock(&spill->lock);
}

bool off_spill_unmap_pages(off_spill *spill) {
    pthread_mutex_lock(&spill->lock);
    bool exists = spill->mappings.count > 0;
    advise_mappings(spill, MADV_DONTNEED); /* on a shared mapping this only unmaps: changes stay in the page cache */
    pthread_mutex_unlock(&spill->lock);
    return exists;
}

void off_spill_drop_pages(off_spill *spill) {
    if (off_spill_unmap_pages(spill))
        flush_and_drop(spill, 0, 0); /* the next transfer reports a failure */
}
