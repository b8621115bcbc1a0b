#include "runtime/heap/redirect.h"

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_TABLE_ENTRY(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_TABLE_ENTRY(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_TABLE_ENTRY(type) false
#endif

typedef struct request {
    const char *library, *symbol;
    void (*replacement)(void);
    uintptr_t entry; /* if there is no symbol */
    bool in_users;
    long long skipped; /* libraries at the start of the list */
    int rewritten, failed;
} request;

typedef struct image {
    uintptr_t base;
    uintptr_t read_only_begin, read_only_end; /* the pages that the loader protects after relocating */
    uintptr_t dynamic[DT_NUM];
    const ElfW(Dyn) * entries;
} image;

/* glibc relocates the addresses in the dynamic section, and other loaders do not. */
static uintptr_t relocated(const image *library, uintptr_t address) {
    return address + (address < library->base ? library->base : 0);
}

static uintptr_t address_in(const image *library, int tag) {
    return relocated(library, library->dynamic[tag]);
}

static bool rewrite(const image *library, uintptr_t entry, void (*replacement)(void)) {
    size_t page_bytes = (size_t)getpagesize();
    void *page = (void *)(entry / page_bytes * page_bytes);
    bool read_only = entry >= library->read_only_begin && entry < library->read_only_end;
    if (read_only && mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0)
        return false;
    __atomic_store_n((void (**)(void))entry, replacement, __ATOMIC_SEQ_CST);
    if (read_only)
        mprotect(page, page_bytes, PROT_READ);
    return true;
}

static void scan(const image *library, int table_tag, int size_tag, request *wanted) {
    const ElfW(Rela) *relocations = (const void *)address_in(library, table_tag);
    const ElfW(Sym) *symbols = (const void *)address_in(library, DT_SYMTAB);
    const char *names = (const char *)address_in(library, DT_STRTAB);
    for (size_t r = 0; r < library->dynamic[size_tag] / sizeof *relocations; r++) {
        if (!IS_TABLE_ENTRY(ELF64_R_TYPE(relocations[r].r_info)) ||
            strcmp(names + symbols[ELF64_R_SYM(relocations[r].r_info)].st_name, wanted->symbol) != 0)
            continue;
        if (rewrite(library, library->base + relocations[r].r_offset, wanted->replacement))
            wanted->rewritten++;
        else
            wanted->failed++;
    }
}

static bool is_named(const char *name, const request *wanted) {
    return strncmp(name, wanted->library, strlen(wanted->library)) == 0;
}

/* Its imports come first among its symbols, before those in the hash table. Looking there spares reading, and so paging
 * in, all the relocations of a large library. */
static bool may_import(const image *library, const char *symbol) {
    const ElfW(Sym) *symbols = (const void *)address_in(library, DT_SYMTAB);
    for (const ElfW(Dyn) *entry = library->entries; entry->d_tag; entry++) {
        if (entry->d_tag != DT_GNU_HASH)
            continue;
        const uint32_t *header = (const void *)relocated(library, entry->d_un.d_ptr);
        for (uint32_t s = 1; s < header[1]; s++)
            if (strcmp((char *)address_in(library, DT_STRTAB) + symbols[s].st_name, symbol) == 0)
                return true;
        return false;
    }
    return true;
}

static bool is_user(const image *library, const request *wanted) {
    for (const ElfW(Dyn) *entry = library->entries; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_NEEDED && is_named((char *)address_in(library, DT_STRTAB) + entry->d_un.d_val, wanted))
            return may_import(library, wanted->symbol);
    return false;
}

static int visit(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    request *wanted = data;
    if (wanted->skipped-- > 0)
        return 0;
    const char *slash = strrchr(info->dlpi_name, '/');
    if (!wanted->in_users && !is_named(slash ? slash + 1 : info->dlpi_name, wanted))
        return 0;
    image library = {.base = info->dlpi_addr};
    uintptr_t page_bytes = (uintptr_t)getpagesize();
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        uintptr_t start = library.base + header->p_vaddr;
        if (header->p_type == PT_GNU_RELRO) {
            library.read_only_begin = start / page_bytes * page_bytes;
            library.read_only_end = (start + header->p_memsz) / page_bytes * page_bytes;
        }
        if (header->p_type == PT_DYNAMIC)
            library.entries = (const void *)start;
    }
    for (const ElfW(Dyn) *entry = library.entries; entry && entry->d_tag; entry++)
        if (entry->d_tag > 0 && entry->d_tag < DT_NUM)
            library.dynamic[entry->d_tag] = entry->d_un.d_val;
    if (wanted->in_users && !is_user(&library, wanted))
        return 0;
    if (wanted->symbol) {
        scan(&library, DT_RELA, DT_RELASZ, wanted);
        scan(&library, DT_JMPREL, DT_PLTRELSZ, wanted);
    } else if (wanted->entry >= library.read_only_begin && wanted->entry < library.read_only_end) {
        wanted->rewritten = rewrite(&library, wanted->entry, wanted->replacement);
    }
    return !wanted->in_users;
}

bool off_redirect(const char *library, const char *symbol, void (*replacement)(void)) {
    request wanted = {.library = library, .symbol = symbol, .replacement = replacement};
    dl_iterate_phdr(visit, &wanted);
    return wanted.rewritten && !wanted.failed;
}

static int count_library(struct dl_phdr_info *info, size_t size, void *data) {
    (void)info, (void)size;
    ((request *)data)->skipped++;
    return 0;
}

bool off_redirect_users(const char *library, long long latest, const char *symbol, void (*replacement)(void)) {
    request wanted = {
        .library = library, .symbol = symbol, .replacement = replacement, .in_users = true, .skipped = -latest};
    dl_iterate_phdr(count_library, &wanted);
    bool sees_all = wanted.skipped <= 0;
    dl_iterate_phdr(visit, &wanted);
    return (wanted.rewritten || !sees_all) && !wanted.failed;
}

static int read_loads(struct dl_phdr_info *info, size_t size, void *loads) {
    (void)size;
    *(long long *)loads = (long long)info->dlpi_adds;
    return 1;
}

long long off_library_loads(void) {
    long long loads = 0;
    dl_iterate_phdr(read_loads, &loads);
    return loads;
}

bool off_redirect_entry(const char *library, void (**entry)(void), void (*replacement)(void)) {
    request wanted = {.library = library, .entry = (uintptr_t)entry, .replacement = replacement};
    dl_iterate_phdr(visit, &wanted);
    return wanted.rewritten;
}
