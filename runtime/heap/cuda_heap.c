#include "runtime/heap/cuda_heap.h"

#include "base/array.h"
#include "base/numbers.h"
#include "base/size.h"
#include "runtime/devices/cuda_driver.h"
#include "runtime/heap/heap_pages.h"

#include <stdlib.h>

#define PAGE_BYTES (2 * OFF_MIB)
/* Larger chunks take fewer calls to stitch, and leave more unusable at the ends of each hole. */
#define CHUNKS_WANTED 512
#define MOST_CHUNK_BYTES (16 * OFF_MIB)
/* Addresses for views, in sizes of the card, or fewer if the driver has not so many. When they run out, all idle views
 * are unmapped at once. */
#define VIEW_CARDS 16
#define NO_USER 0

#define VIRTUAL_FUNCTIONS(X)                                                                                           \
    X(cuCtxSynchronize, 2000)                                                                                          \
    X(cuDeviceGetAttribute, 2000)                                                                                      \
    X(cuMemGetAllocationGranularity, 10020)                                                                            \
    X(cuMemAddressReserve, 10020)                                                                                      \
    X(cuMemAddressFree, 10020)                                                                                         \
    X(cuMemCreate, 10020)                                                                                              \
    X(cuMemRelease, 10020)                                                                                             \
    X(cuMemMap, 10020)                                                                                                 \
    X(cuMemUnmap, 10020)                                                                                               \
    X(cuMemSetAccess, 10020)

#define CALL(heap, err, name, ...) off_cuda_check(&(heap)->cuda, (heap)->call_##name(__VA_ARGS__), #name, (err))

/* A stream for which blocks have been allocated. */
typedef struct user {
    CUstream stream;
    CUevent freed;       /* follows its work on the blocks that it has freed */
    bool unrecorded;     /* but not on the latest ones */
    int64_t followed_by; /* the latest allocation that has been ordered after it */
} user;

struct off_cuda_heap {
    off_cuda cuda;
#define MEMBER(name, version) PFN_##name##_v##version call_##name;
    VIRTUAL_FUNCTIONS(MEMBER)
#undef MEMBER
    CUmemAllocationProp kind;
    OFF_ARRAY(CUmemAccessDesc) readers;
    CUdeviceptr base;
    off_pages pages;
    CUmemGenericAllocationHandle *handles; /* by chunk */
    int32_t *stitched;                     /* scratch space */
    uint64_t *own_free;                    /* likewise */
    uint16_t *user_of; /* by page of the chunks: 1 for the first user, if it has the page or had it last */
    OFF_ARRAY(user) users;
    int64_t allocation_count;
    off_cuda_heap_usage usage;
};

static CUdeviceptr slot_address(const off_cuda_heap *heap, int32_t slot) {
    return heap->base + (CUdeviceptr)slot * (CUdeviceptr)heap->usage.chunk_bytes;
}

static size_t slot_bytes(const off_cuda_heap *heap, int32_t count) {
    return (size_t)count * (size_t)heap->usage.chunk_bytes;
}

static int32_t pages_for(int64_t size_bytes) {
    return (int32_t)(off_round_up(off_min(off_max(size_bytes, 1), (int64_t)INT32_MAX / 2 * PAGE_BYTES), PAGE_BYTES) /
                     PAGE_BYTES);
}

static int32_t chunks_allowed(const off_cuda_heap *heap, int64_t budget_bytes) {
    int64_t most = off_min(budget_bytes / heap->usage.chunk_bytes, heap->pages.chunk_count);
    return (int32_t)off_max(most - heap->pages.present_count, 0);
}

static offrt_status open_slots(const off_cuda_heap *heap, int32_t first, int32_t count, offrt_error *err) {
    return CALL(heap, err, cuMemSetAccess, slot_address(heap, first), slot_bytes(heap, count), heap->readers.items,
                heap->readers.count);
}

static offrt_status add_chunk(off_cuda_heap *heap, int32_t chunk, offrt_error *err) {
    if (heap->pages.chunks[chunk].present)
        return OFFRT_OK;
    OFF_TRY(CALL(heap, err, cuMemCreate, &heap->handles[chunk], slot_bytes(heap, 1), &heap->kind, 0));
    offrt_status status =
        CALL(heap, err, cuMemMap, slot_address(heap, chunk), slot_bytes(heap, 1), 0, heap->handles[chunk], 0);
    if (status == OFFRT_OK && (status = open_slots(heap, chunk, 1, err)) != OFFRT_OK)
        heap->call_cuMemUnmap(slot_address(heap, chunk), slot_bytes(heap, 1));
    if (status != OFFRT_OK) {
        heap->call_cuMemRelease(heap->handles[chunk]);
        return status;
    }
    off_pages_set_present(&heap->pages, chunk, true);
    heap->usage.held_bytes += heap->usage.chunk_bytes;
    return OFFRT_OK;
}

static bool is_idle(const off_cuda_heap *heap, int32_t slot) {
    const off_slot_use *use = &heap->pages.slots[slot];
    bool in_view = slot >= heap->pages.chunk_count;
    return use->chunk != OFF_NO_CHUNK && (in_view ? !use->blocks : off_pages_chunk_is_free(&heap->pages, slot));
}

static void forget_slot(off_cuda_heap *heap, int32_t slot) {
    if (slot >= heap->pages.chunk_count) {
        off_pages_hide(&heap->pages, slot);
        return;
    }
    heap->call_cuMemRelease(heap->handles[slot]);
    off_pages_set_present(&heap->pages, slot, false);
    heap->usage.held_bytes -= heap->usage.chunk_bytes;
}

/* No stream need be asked about a free page afterwards, which matters if the script has destroyed one. */
static offrt_status wait_for_device(off_cuda_heap *heap, offrt_error *err) {
    OFF_TRY(CALL(heap, err, cuCtxSynchronize, ));
    for (int32_t page = 0; page < heap->pages.chunk_end * heap->pages.chunk_pages; page++)
        if (off_pages_is_free(&heap->pages, page))
            heap->user_of[page] = NO_USER;
    return OFFRT_OK;
}

/* `waited` says that the device has finished with every block that is free. */
static offrt_status unmap_idle(off_cuda_heap *heap, int32_t begin, int32_t end, bool *waited, offrt_error *err) {
    for (int32_t first = begin, after; first < end; first = after + 1) {
        for (after = first; after < end && is_idle(heap, after);)
            after++;
        if (after == first)
            continue;
        if (!*waited)
            OFF_TRY(wait_for_device(heap, err));
        *waited = true;
        OFF_TRY(CALL(heap, err, cuMemUnmap, slot_address(heap, first), slot_bytes(heap, after - first)));
        for (int32_t slot = first; slot < after; slot++)
            forget_slot(heap, slot);
    }
    return OFFRT_OK;
}

static offrt_status no_room(offrt_error *err) {
    return off_fail(err, OFFRT_NO_MEMORY, "the GPU's heap has no room");
}

static offrt_status map_view(off_cuda_heap *heap, const off_stitch *stitch, int32_t *first_page, offrt_error *err) {
    int32_t mapped = 0;
    offrt_status status = OFFRT_OK;
    for (; status == OFFRT_OK && mapped < stitch->count; mapped += status == OFFRT_OK)
        status = CALL(heap, err, cuMemMap, slot_address(heap, stitch->slot + mapped), slot_bytes(heap, 1), 0,
                      heap->handles[stitch->chunks[mapped]], 0);
    if (status != OFFRT_OK || (status = open_slots(heap, stitch->slot, mapped, err)) != OFFRT_OK) {
        if (mapped)
            heap->call_cuMemUnmap(slot_address(heap, stitch->slot), slot_bytes(heap, mapped));
        return status;
    }
    *first_page = off_pages_show(&heap->pages, stitch);
    heap->usage.stitch_count++;
    return OFFRT_OK;
}

static offrt_status make_view(off_cuda_heap *heap, off_stitch *stitch, int32_t *first_page, offrt_error *err) {
    off_pages *pages = &heap->pages;
    for (int32_t i = 0; i < stitch->count; i++)
        OFF_TRY(add_chunk(heap, stitch->chunks[i], err));
    if (!off_pages_find_slots(pages, stitch)) {
        OFF_TRY(unmap_idle(heap, pages->chunk_count, pages->slot_end, &(bool){false}, err));
        if (!off_pages_find_slots(pages, stitch))
            return no_room(err);
    }
    return map_view(heap, stitch, first_page, err);
}

/* What the card has free, in chunks. */
static int32_t chunks_left(const off_cuda_heap *heap) {
    size_t free_bytes = 0, total_bytes;
    heap->cuda.call_cuMemGetInfo(&free_bytes, &total_bytes);
    return (int32_t)((int64_t)free_bytes / heap->usage.chunk_bytes);
}

/* A hole that no other stream has had last, and so takes no wait. */
static int32_t find_own_hole(const off_cuda_heap *heap, int32_t count, uint16_t self) {
    off_pages own = heap->pages;
    own.free_bits = heap->own_free;
    for (int32_t i = 0; i < off_pages_words(&own, own.chunk_end); i++) {
        own.free_bits[i] = 0;
        for (uint64_t rest = heap->pages.free_bits[i]; rest; rest &= rest - 1) {
            uint16_t last = heap->user_of[i * OFF_WORD_PAGES + __builtin_ctzll(rest)];
            own.free_bits[i] |= last == self || last == NO_USER ? rest & -rest : 0;
        }
    }
    return off_pages_find_hole(&own, count);
}

/* A place that is mapped already. */
static int32_t find_place(const off_cuda_heap *heap, int32_t count, uint16_t self) {
    int32_t first = heap->users.count > 1 ? find_own_hole(heap, count, self) : OFF_NO_PAGE;
    return first == OFF_NO_PAGE ? off_pages_find_mapped(&heap->pages, count) : first;
}

static offrt_status make_place(off_cuda_heap *heap, int32_t count, int32_t new_chunks, int32_t *first,
                               offrt_error *err) {
    off_pages *pages = &heap->pages;
    if ((*first = off_pages_find_growth(pages, count, new_chunks)) != OFF_NO_PAGE) {
        for (int32_t chunk = *first / pages->chunk_pages; chunk * pages->chunk_pages < *first + count; chunk++)
            OFF_TRY(add_chunk(heap, chunk, err));
        return OFFRT_OK;
    }
    off_stitch stitch = {.chunks = heap->stitched};
    if (off_pages_extend(pages, count, &stitch))
        return map_view(heap, &stitch, first, err);
    return off_pages_stitch(pages, count, new_chunks, &stitch) ? make_view(heap, &stitch, first, err) : no_room(err);
}

static offrt_status place(off_cuda_heap *heap, int32_t count, int64_t budget_bytes, uint16_t self, int32_t *first,
                          offrt_error *err) {
    if ((*first = find_place(heap, count, self)) != OFF_NO_PAGE)
        return OFFRT_OK;
    if (budget_bytes == OFF_MAP_NOTHING)
        return no_room(err);
    int32_t new_chunks = chunks_allowed(heap, budget_bytes);
    if (new_chunks)
        new_chunks = (int32_t)off_min(new_chunks, chunks_left(heap));
    offrt_status status = make_place(heap, count, new_chunks, first, err);
    if (status != OFFRT_NO_MEMORY || !new_chunks)
        return status;
    /* The card gave less than it had said. */
    return (*first = find_place(heap, count, self)) != OFF_NO_PAGE ? OFFRT_OK : make_place(heap, count, 0, first, err);
}

static offrt_status record_frees(const off_cuda_heap *heap, user *freer, offrt_error *err) {
    OFF_TRY(off_cuda_ensure_event(&heap->cuda, &freer->freed, CU_EVENT_DISABLE_TIMING, err));
    OFF_TRY(OFF_CUDA(&heap->cuda, err, cuEventRecord, freer->freed, freer->stream));
    freer->unrecorded = false;
    return OFFRT_OK;
}

static offrt_status follow(off_cuda_heap *heap, CUstream stream, user *other, offrt_error *err) {
    other->followed_by = heap->allocation_count;
    if (other->unrecorded && record_frees(heap, other, NULL) != OFFRT_OK)
        return wait_for_device(heap, err);
    return OFF_CUDA(&heap->cuda, err, cuStreamWaitEvent, stream, other->freed, 0);
}

/* Orders a user after the others that had these pages last, and after no more. */
static offrt_status take_over(off_cuda_heap *heap, int32_t first, int32_t count, uint16_t self, offrt_error *err) {
    heap->allocation_count++;
    for (int32_t page = first; heap->users.count > 1 && page < first + count; page++) {
        uint16_t last = heap->user_of[off_pages_behind(&heap->pages, page)];
        if (last != NO_USER && last != self && heap->users.items[last - 1].followed_by < heap->allocation_count)
            OFF_TRY(follow(heap, heap->users.items[self - 1].stream, &heap->users.items[last - 1], err));
    }
    for (int32_t page = first; page < first + count; page++)
        heap->user_of[off_pages_behind(&heap->pages, page)] = self;
    return OFFRT_OK;
}

/* NO_USER if there is no memory for another. */
static uint16_t user_for(off_cuda_heap *heap, CUstream stream) {
    for (size_t i = 0; i < heap->users.count; i++)
        if (heap->users.items[i].stream == stream)
            return (uint16_t)(i + 1);
    bool added = heap->users.count < UINT16_MAX && OFF_PUSH(heap->users, (user){.stream = stream});
    return added ? (uint16_t)heap->users.count : NO_USER;
}

static offrt_status allocate(off_cuda_heap *heap, int32_t count, int64_t budget_bytes, CUstream stream, void **block,
                             offrt_error *err) {
    int32_t first;
    uint16_t self = user_for(heap, stream);
    if (self == NO_USER)
        return off_no_memory(err);
    OFF_TRY(place(heap, count, budget_bytes, self, &first, err));
    OFF_TRY(take_over(heap, first, count, self, err));
    off_pages_take(&heap->pages, first, count);
    heap->usage.used_bytes += count * PAGE_BYTES;
    *block = (void *)(uintptr_t)(heap->base + (CUdeviceptr)(first * PAGE_BYTES));
    return OFFRT_OK;
}

offrt_status off_cuda_heap_allocate(off_cuda_heap *heap, int64_t size_bytes, int64_t budget_bytes, void *stream,
                                    void **block, offrt_error *err) {
    OFF_TRY(off_cuda_enter(&heap->cuda, err));
    return off_cuda_leave(&heap->cuda, allocate(heap, pages_for(size_bytes), budget_bytes, stream, block, err));
}

bool off_cuda_heap_holds(const off_cuda_heap *heap, const void *address) {
    return (uintptr_t)address >= heap->base && (uintptr_t)address < slot_address(heap, heap->pages.slot_count);
}

bool off_cuda_heap_free(off_cuda_heap *heap, void *block) {
    if (!off_cuda_heap_holds(heap, block))
        return false;
    int32_t first = (int32_t)((int64_t)((uintptr_t)block - heap->base) / PAGE_BYTES);
    int32_t count = off_pages_give(&heap->pages, first);
    if (count == 0)
        return false;
    heap->usage.used_bytes -= count * PAGE_BYTES;
    user *freer = &heap->users.items[heap->user_of[off_pages_behind(&heap->pages, first)] - 1];
    freer->unrecorded = true;
    /* Later the stream may have much more work, be capturing a graph, or be gone. */
    if (heap->users.count > 1 && off_cuda_enter(&heap->cuda, NULL) == OFFRT_OK)
        off_cuda_leave(&heap->cuda, record_frees(heap, freer, NULL));
    return true;
}

int64_t off_cuda_heap_size_of(const off_cuda_heap *heap, const void *address) {
    int64_t offset = (int64_t)((uintptr_t)address - heap->base);
    bool starts_page = off_cuda_heap_holds(heap, address) && offset % PAGE_BYTES == 0;
    return starts_page ? heap->pages.lengths[offset / PAGE_BYTES] * PAGE_BYTES : 0;
}

int64_t off_cuda_heap_lack(off_cuda_heap *heap, int64_t size_bytes, int64_t budget_bytes) {
    int64_t lack_bytes = ((int64_t)pages_for(size_bytes) - off_pages_capacity(&heap->pages)) * PAGE_BYTES;
    int64_t new_chunks = chunks_allowed(heap, budget_bytes);
    if (lack_bytes <= 0 || off_pages_find_mapped(&heap->pages, pages_for(size_bytes)) != OFF_NO_PAGE)
        return 0;
    if (new_chunks && off_cuda_enter(&heap->cuda, NULL) == OFFRT_OK) {
        new_chunks = off_min(new_chunks, chunks_left(heap));
        off_cuda_leave(&heap->cuda, OFFRT_OK);
    }
    return off_max(lack_bytes - new_chunks * heap->usage.chunk_bytes, 0);
}

static offrt_status trim(off_cuda_heap *heap, offrt_error *err) {
    bool waited = false;
    OFF_TRY(unmap_idle(heap, heap->pages.chunk_count, heap->pages.slot_end, &waited, err));
    return unmap_idle(heap, 0, heap->pages.chunk_end, &waited, err);
}

offrt_status off_cuda_heap_trim(off_cuda_heap *heap, offrt_error *err) {
    OFF_TRY(off_cuda_enter(&heap->cuda, err));
    return off_cuda_leave(&heap->cuda, trim(heap, err));
}

static offrt_status admit(off_cuda_heap *heap, int ordinal, offrt_error *err) {
    for (size_t i = 0; i < heap->readers.count; i++)
        if (heap->readers.items[i].location.id == ordinal)
            return OFFRT_OK;
    CUmemAccessDesc reader = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (!OFF_PUSH(heap->readers, reader))
        return off_no_memory(err);
    offrt_status status = OFFRT_OK;
    for (int32_t slot = 0; status == OFFRT_OK && slot < heap->pages.slot_count; slot++)
        if (heap->pages.slots[slot].chunk != OFF_NO_CHUNK)
            status = open_slots(heap, slot, 1, err);
    heap->readers.count -= status != OFFRT_OK;
    return status;
}

offrt_status off_cuda_heap_admit(off_cuda_heap *heap, int ordinal, offrt_error *err) {
    OFF_TRY(off_cuda_enter(&heap->cuda, err));
    return off_cuda_leave(&heap->cuda, admit(heap, ordinal, err));
}

off_cuda_heap_usage off_cuda_heap_measure(const off_cuda_heap *heap) {
    return heap->usage;
}

/* A network card reaches memory from cudaMalloc as it is, but this only if it is asked for. */
static offrt_status choose_kind(off_cuda_heap *heap, int ordinal, offrt_error *err) {
    int supported = 0, for_networks = 0;
    OFF_TRY(CALL(heap, err, cuDeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                 heap->cuda.device));
    if (!supported)
        return off_fail(err, OFFRT_DEVICE,
                        "GPU %d has no virtual memory management, without which a limit cannot be kept; use a whole "
                        "GPU instead of a virtual one",
                        ordinal);
    heap->call_cuDeviceGetAttribute(&for_networks, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                                    heap->cuda.device);
    heap->kind = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                                       .allocFlags.gpuDirectRDMACapable = for_networks != 0};
    return OFFRT_OK;
}

/* WSL2 and `ulimit -v` allow far fewer addresses than the GPU has. */
static offrt_status reserve_slots(off_cuda_heap *heap, int32_t chunks, int32_t *slots, offrt_error *err) {
    for (int32_t cards = VIEW_CARDS;; cards /= 2) {
        CUdeviceptr base = 0;
        *slots = chunks * (1 + cards);
        offrt_status status =
            CALL(heap, err, cuMemAddressReserve, &base, slot_bytes(heap, *slots), slot_bytes(heap, 1), 0, 0);
        heap->base = status == OFFRT_OK ? base : 0;
        if (status == OFFRT_OK || cards == 1)
            return status;
    }
}

static offrt_status reserve(off_cuda_heap *heap, int ordinal, int64_t expected_bytes, offrt_error *err) {
    size_t granularity, free_bytes, total_bytes;
    OFF_TRY(choose_kind(heap, ordinal, err));
    OFF_TRY(
        CALL(heap, err, cuMemGetAllocationGranularity, &granularity, &heap->kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    OFF_TRY(OFF_CUDA(&heap->cuda, err, cuMemGetInfo, &free_bytes, &total_bytes));
    int64_t chunk_bytes = off_max(PAGE_BYTES, (int64_t)granularity);
    while (chunk_bytes < MOST_CHUNK_BYTES &&
           chunk_bytes * CHUNKS_WANTED < off_min(expected_bytes, (int64_t)total_bytes))
        chunk_bytes *= 2;
    heap->usage.chunk_bytes = chunk_bytes;
    int32_t chunk_pages = (int32_t)(chunk_bytes / PAGE_BYTES),
            chunks = (int32_t)((int64_t)total_bytes / chunk_bytes) + 1;
    int32_t slots;
    OFF_TRY(reserve_slots(heap, chunks, &slots, err));
    heap->handles = calloc((size_t)chunks, sizeof *heap->handles);
    heap->stitched = calloc((size_t)chunks, sizeof *heap->stitched);
    heap->user_of = calloc((size_t)chunks * (size_t)chunk_pages, sizeof *heap->user_of);
    bool opened = off_pages_open(&heap->pages, chunk_pages, chunks, slots);
    heap->own_free = calloc((size_t)off_pages_words(&heap->pages, chunks), sizeof *heap->own_free);
    if (!opened || !heap->handles || !heap->stitched || !heap->own_free || !heap->user_of)
        return off_no_memory(err);
    return admit(heap, ordinal, err);
}

static offrt_status start(off_cuda_heap *heap, int ordinal, int64_t expected_bytes, offrt_error *err) {
    OFF_TRY(off_cuda_connect(&heap->cuda, ordinal, err));
#define LOOK_UP(name, version) OFF_TRY(off_cuda_look_up(#name, &heap->call_##name, err));
    VIRTUAL_FUNCTIONS(LOOK_UP)
#undef LOOK_UP
    OFF_TRY(off_cuda_enter(&heap->cuda, err));
    return off_cuda_leave(&heap->cuda, reserve(heap, ordinal, expected_bytes, err));
}

offrt_status off_cuda_heap_open(int ordinal, int64_t expected_bytes, off_cuda_heap **out, offrt_error *err) {
    off_cuda_heap *heap = calloc(1, sizeof *heap);
    offrt_status status = heap ? start(heap, ordinal, expected_bytes, err) : off_no_memory(err);
    if (status != OFFRT_OK)
        off_cuda_heap_close(heap);
    *out = status == OFFRT_OK ? heap : NULL;
    return status;
}

void off_cuda_heap_close(off_cuda_heap *heap) {
    if (!heap)
        return;
    if (heap->base && off_cuda_enter(&heap->cuda, NULL) == OFFRT_OK) {
        trim(heap, NULL);
        heap->call_cuMemAddressFree(heap->base, slot_bytes(heap, heap->pages.slot_count));
        for (size_t i = 0; i < heap->users.count; i++)
            off_cuda_destroy_event(&heap->cuda, heap->users.items[i].freed);
        off_cuda_leave(&heap->cuda, OFFRT_OK);
    }
    off_cuda_disconnect(&heap->cuda);
    off_pages_close(&heap->pages);
    free(heap->readers.items);
    free(heap->users.items);
    free(heap->handles);
    free(heap->stitched);
    free(heap->own_free);
    free(heap->user_of);
    free(heap);
}
