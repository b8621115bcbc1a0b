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
    int rewritten, failed;
} request;

typedef struct image {
    uintptr_t base;
    uintptr_t read_only_begin, read_only_end; /* the pages that the loader protects after relocating */
    uintptr_t dynamic[DT_NUM];
} image;

/* glibc relocates the addresses in the dynamic section, and other loaders do not. */
static uintptr_t address_in(const image *library, int tag) {
    return library->dynamic[tag] + (library->dynamic[tag] < library->base ? library->base : 0);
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

static int visit(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    request *wanted = data;
    const char *slash = strrchr(info->dlpi_name, '/');
    if (strncmp(slash ? slash + 1 : info->dlpi_name, wanted->library, strlen(wanted->library)) != 0)
        return 0;
    image library = {.base = info->dlpi_addr};
    uintptr_t page_bytes = (uintptr_t)getpagesize();
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        uintptr_t start = library.base + header->p_vaddr;
        if (header->p_type == PT_GNU_RELRO) {
            library.read_only_begin = start / page_bytes * page_bytes;
            library.read_only_end = (start + header->p_memsz) / page_bytes * page_bytes;
        }
        for (const ElfW(Dyn) *entry = (const void *)start; header->p_type == PT_DYNAMIC && entry->d_tag; entry++)
            if (entry->d_tag > 0 && entry->d_tag < DT_NUM)
                library.dynamic[entry->d_tag] = entry->d_un.d_val;
    }
    if (wanted->symbol) {
        scan(&library, DT_RELA, DT_RELASZ, wanted);
        scan(&library, DT_JMPREL, DT_PLTRELSZ, wanted);
    } else if (wanted->entry >= library.read_only_begin && wanted->entry < library.read_only_end) {
        wanted->rewritten = rewrite(&library, wanted->entry, wanted->replacement);
    }
    return 1;
}

bool off_redirect(const char *library, const char *symbol, void (*replacement)(void)) {
    request wanted = {.library = library, .symbol = symbol, .replacement = replacement};
    dl_iterate_phdr(visit, &wanted);
    return wanted.rewritten && !wanted.failed;
}

bool off_redirect_entry(const char *library, void (**entry)(void), void (*replacement)(void)) {
    request wanted = {.library = library, .entry = (uintptr_t)entry, .replacement = replacement};
    dl_iterate_phdr(visit, &wanted);
    return wanted.rewritten;
}
