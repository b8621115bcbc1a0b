/* Guesses which blocks have come from files. A wrong guess costs one comparison. */
#include "base/array.h"
#include "runtime/devices/origin_state.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_NOTES 16384
#define MOST_FILES 256 /* Each takes one of the script's descriptors. */

typedef struct note {
    const void *block;
    int64_t size_bytes, file_offset;
    off_source_file *file;
} note;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static OFF_ARRAY(note) notes;
static atomic_bool has_notes;
static LIST_HEAD(, off_source_file) files;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void give_lock(void) {
    has_notes = notes.count;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void mind_forks(void) {
    pthread_atfork(take_lock, give_lock, give_lock);
}

bool off_read_pagemap(const void *address, size_t count, uint64_t *entries) {
    int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    off_t at = (off_t)((uintptr_t)address / (uintptr_t)getpagesize() * sizeof *entries);
    bool whole = pread(fd, entries, count * sizeof *entries, at) == (ssize_t)(count * sizeof *entries);
    close(fd);
    return whole;
}

static void release(off_source_file *file) {
    if (--file->users > 0)
        return;
    LIST_REMOVE(file, link);
    close(file->fd);
    free(file);
}

void off_source_file_release(off_source_file *file) {
    take_lock();
    release(file);
    give_lock();
}

/* The path of a file that has been deleted ends in a remark, and so names nothing. */
static off_source_file *use_file(const char *path) {
    struct stat status;
    if (strncmp(path, "/dev/", strlen("/dev/")) == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return NULL;
    int count = 0;
    off_source_file *file;
    LIST_FOREACH(file, &files, link) {
        if (file->device == status.st_dev && file->inode == status.st_ino) {
            file->users++;
            return file;
        }
        count++;
    }
    int fd = count < MOST_FILES ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    file = fd >= 0 ? malloc(sizeof *file + strlen(path) + 1) : NULL;
    if (!file) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    fcntl(fd, F_SETFL, O_DIRECT); /* where the file system allows it */
    *file = (off_source_file){.fd = fd, .device = status.st_dev, .inode = status.st_ino, .users = 1};
    memcpy(file->path, path, strlen(path) + 1);
    LIST_INSERT_HEAD(&files, file, link);
    return file;
}

/* Asking about one page first spares most copies the reading of all mappings. */
static bool is_in_file(const char *source) {
    uint64_t entry;
    (void)*(const volatile char *)source;
    return off_read_pagemap(source, 1, &entry) && (entry & OFF_PAGE_OF_FILE);
}

/* A line is: first-end permissions offset device inode path. */
static void find_mapping(const char *source, note *out) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL, *rest;
    size_t capacity = 0;
    while (maps && getline(&line, &capacity, maps) > 0) {
        uintptr_t first = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        if ((uintptr_t)source - first >= end - first)
            continue;
        char *offset = strchr(rest + 1, ' '), *path = strchr(rest, '/');
        if (offset && path) {
            path[strcspn(path, "\n")] = 0;
            out->file_offset = (int64_t)(strtoull(offset, NULL, 16) + ((uintptr_t)source - first));
            out->file = use_file(path);
        }
        break;
    }
    free(line);
    if (maps)
        fclose(maps);
}

static note *note_on(const void *block) {
    for (size_t i = notes.count; i-- > 0;)
        if (notes.items[i].block == block)
            return &notes.items[i];
    return NULL;
}

static note take_out(note *found) {
    note taken = *found;
    *found = notes.items[--notes.count];
    return taken;
}

/* In place of any earlier one on its block. */
static void keep(note fresh) {
    note *stale = note_on(fresh.block);
    if (stale)
        release(take_out(stale).file);
    if (fresh.file && (notes.count == MOST_NOTES || !OFF_PUSH(notes, fresh)))
        release(fresh.file);
}

void off_note_read(const void *block, int64_t size_bytes, const char *path, int64_t file_offset) {
    take_lock();
    keep((note){block, size_bytes, file_offset, use_file(path)});
    give_lock();
}

void off_note_copy(const void *block, const void *source, int64_t size_bytes, bool from_host) {
    bool is_mapped = from_host && is_in_file(source);
    if (!is_mapped && !has_notes)
        return;
    take_lock();
    note fresh = {.block = block, .size_bytes = size_bytes}, *earlier = from_host ? NULL : note_on(source);
    if (is_mapped) {
        find_mapping(source, &fresh);
    } else if (earlier && earlier->size_bytes == size_bytes) {
        fresh.file_offset = earlier->file_offset;
        (fresh.file = earlier->file)->users++;
    }
    keep(fresh);
    give_lock();
}

off_origin *off_origin_claim(const void *block, int64_t size_bytes) {
    if (!has_notes)
        return NULL;
    take_lock();
    note *found = note_on(block), taken = found ? take_out(found) : (note){0};
    off_origin *origin =
        taken.file && taken.size_bytes == size_bytes ? off_origin_new(taken.file, taken.file_offset, size_bytes) : NULL;
    if (taken.file && !origin)
        release(taken.file);
    give_lock();
    return origin;
}

void off_forget_copy_notes(void) {
    take_lock();
    while (notes.count)
        release(notes.items[--notes.count].file);
    give_lock();
}
