/* What origin.c and origin_notes.c share. */
#ifndef OFF_ORIGIN_STATE_H
#define OFF_ORIGIN_STATE_H

#include "runtime/devices/origin.h"

#include <sys/queue.h>
#include <sys/types.h>

typedef struct off_source_file {
    int fd;
    dev_t device;
    ino_t inode;
    int users;
    int open_origins;          /* this and the next two are origin.c's */
    bool is_leased, is_wanted; /* by a writer */
    LIST_ENTRY(off_source_file) link;
    char path[];
} off_source_file;

void off_source_file_release(off_source_file *file);

/* Takes over one use of the file. NULL if memory ran out. */
off_origin *off_origin_new(off_source_file *file, int64_t file_offset, int64_t size_bytes);

/* Bits of an entry in /proc/self/pagemap. */
#define OFF_PAGE_PRESENT (1ULL << 63)
#define OFF_PAGE_SWAPPED (1ULL << 62)
#define OFF_PAGE_OF_FILE (1ULL << 61)

/* The entries of so many pages, from the one that holds the address. */
bool off_read_pagemap(const void *address, size_t count, uint64_t *entries);

#endif
