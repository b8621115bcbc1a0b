/* Puts a heap of ours beneath PyTorch's CUDA allocator, whose reserve it then bounds.
 *
 * That allocator stays in charge of blocks, streams and statistics. Its calls of cudaMalloc and cudaFree come here, so
 * that emptying its cache costs no wait. reserve.py has it release its lock for the first, so a request that the heap
 * has no place for can empty the cache, and if that is not enough, ask Python to shed. */
#include "runtime/binding/storage.h"

#include "base/numbers.h"
#include "base/size.h"
#include "runtime/heap/cuda_heap.h"
#include "runtime/heap/redirect.h"

#include <pthread.h>
#include <stdatomic.h>

#define ALLOCATOR_LIBRARY "libc10_cuda.so"
#define CUDA_LIBRARY "libtorch_cuda.so"
#define SIBLING "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
#define ALLOCATE_SLOT 2 /* among c10::Allocator's virtual functions, after the two destructors */
#define MOST_VIRTUAL_FUNCTIONS 32
#define MOST_GPUS 64
#define NO_GPU (-1)
#define SHARED_SEGMENT_BYTES (20 * OFF_MIB) /* PyTorch cuts no larger one up */

/* Of the CUDA runtime. */
enum { SUCCESS = 0, OUT_OF_MEMORY = 2, ALREADY_ENABLED = 704, PORTABLE_AND_MAPPED = 3 };

typedef struct pool_id {
    unsigned long long words[2];
} pool_id;

typedef struct allocator {
    void (**virtual_table)(struct allocator *, pool_id);
} allocator;

/* c10::DataPtr, which is returned through memory, as this is. */
typedef struct data_pointer {
    off_data_pointer pointer;
    uint16_t device;
} data_pointer;

static struct {
    data_pointer (*allocate)(allocator *self, size_t size_bytes);
    allocator **allocator;
    size_t empty_cache; /* among its virtual functions */
    int (*cudaMalloc)(void **block, size_t size_bytes);
    int (*cudaFree)(void *block);
    int (*cudaHostAlloc)(void **block, size_t size_bytes, unsigned flags);
    int (*cudaFreeHost)(void *block);
    int (*cudaGetLastError)(void);
    int (*cudaStreamIsCapturing)(void *stream, int *status);
    int (*cudaDeviceEnablePeerAccess)(int gpu, unsigned flags);
} theirs;

/* Host memory that stands in for a segment. */
typedef struct loan {
    void *block;
    int64_t size_bytes;
} loan;

/* Frees take the lock inside PyTorch's, so nothing of PyTorch's or Python's is called under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static off_cuda_heap *heaps[MOST_GPUS]; /* never closed, since tensors may outlive any session */
static atomic_int served = NO_GPU;
static int64_t budget_bytes, lent_bytes, loan_count;
static _Atomic int64_t flush_count;
static OFF_ARRAY(loan) loans;
static PyObject *make_room; /* under the GIL */

static _Thread_local bool asking, bypassed, optional;

/* Whether the heap serves this thread now. Memory for a graph is left to the runtime, which knows how to capture. */
static bool is_served(int *gpu, void **stream) {
    int current, capturing = 0;
    *gpu = served;
    return *gpu != NO_GPU && !bypassed && off_current_stream(&current, stream) && current == *gpu &&
           theirs.cudaStreamIsCapturing(*stream, &capturing) == SUCCESS && !capturing;
}

static bool borrow(void **block, size_t size_bytes) {
    if (theirs.cudaHostAlloc(block, size_bytes, PORTABLE_AND_MAPPED) != SUCCESS) {
        theirs.cudaGetLastError();
        return false;
    }
    if (!OFF_PUSH(loans, (loan){*block, (int64_t)size_bytes})) {
        theirs.cudaFreeHost(*block);
        return false;
    }
    lent_bytes += (int64_t)size_bytes;
    loan_count++;
    return true;
}

/* Goes over the budget, by no more than it must. */
static offrt_status overdraw(off_cuda_heap *heap, int64_t size_bytes, void *stream, void **block) {
    off_cuda_heap_usage usage = off_cuda_heap_measure(heap);
    int64_t lack_bytes = off_round_up(off_cuda_heap_lack(heap, size_bytes, 0), usage.chunk_bytes);
    return off_cuda_heap_allocate(heap, size_bytes, usage.held_bytes + lack_bytes, stream, block, NULL);
}

/* Gives how much more Python could shed later. No exception can be raised from here; Ctrl-C is raised again later. */
static int64_t ask_for_room(int64_t lack_bytes) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    asking = true;
    PyObject *result = PyObject_CallFunction(make_room, "L", (long long)lack_bytes);
    asking = false;
    int64_t idle_bytes = result ? PyLong_AsLongLong(result) : 0;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt();
    else if (PyErr_Occurred())
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    PyErr_Restore(raised[0], raised[1], raised[2]);
    PyGILState_Release(gil);
    return idle_bytes;
}

static void empty_cache(void) {
    flush_count++;
    (*theirs.allocator)->virtual_table[theirs.empty_cache](*theirs.allocator, (pool_id){{0, 0}});
}

typedef struct request {
    off_cuda_heap *heap;
    int64_t size_bytes, lack_bytes;
    void *stream, **block;
} request;

/* Stitching can wait until the cache has given back what it holds. */
static offrt_status take_if_easy(const request *r) {
    pthread_mutex_lock(&lock);
    bool can_grow = off_cuda_heap_measure(r->heap).held_bytes + r->size_bytes <= budget_bytes;
    offrt_status status = off_cuda_heap_allocate(r->heap, r->size_bytes, can_grow ? budget_bytes : OFF_MAP_NOTHING,
                                                 r->stream, r->block, NULL);
    pthread_mutex_unlock(&lock);
    return status;
}

static offrt_status take(request *r) {
    pthread_mutex_lock(&lock);
    offrt_status status = off_cuda_heap_allocate(r->heap, r->size_bytes, budget_bytes, r->stream, r->block, NULL);
    r->lack_bytes =
        status == OFFRT_NO_MEMORY ? off_max(off_cuda_heap_lack(r->heap, r->size_bytes, budget_bytes), 1) : 0;
    pthread_mutex_unlock(&lock);
    return status;
}

/* Host memory is borrowed only while the plan holds what could have made room. Otherwise the script needs more than the
 * limit, and gets it or PyTorch's own error. */
static offrt_status insist(request *r) {
    int64_t idle_bytes = asking || !Py_IsInitialized() ? 0 : ask_for_room(r->lack_bytes);
    empty_cache();
    offrt_status status = take(r);
    if (status != OFFRT_NO_MEMORY)
        return status;
    pthread_mutex_lock(&lock);
    bool borrowed = r->lack_bytes <= idle_bytes && borrow(r->block, (size_t)r->size_bytes);
    status = borrowed ? OFFRT_OK : overdraw(r->heap, r->size_bytes, r->stream, r->block);
    pthread_mutex_unlock(&lock);
    return status;
}

static int serve(void **block, size_t size_bytes) {
    int gpu;
    request r = {.size_bytes = (int64_t)size_bytes, .block = block};
    if (size_bytes > OFF_MAX_BYTES || !is_served(&gpu, &r.stream))
        return theirs.cudaMalloc(block, size_bytes);
    r.heap = heaps[gpu];
    offrt_status status = take_if_easy(&r);
    if (status == OFFRT_NO_MEMORY) {
        empty_cache();
        status = take(&r);
    }
    if (status == OFFRT_NO_MEMORY && !optional)
        status = insist(&r);
    if (status == OFFRT_OK || status == OFFRT_NO_MEMORY)
        return status == OFFRT_OK ? SUCCESS : OUT_OF_MEMORY;
    return theirs.cudaMalloc(block, size_bytes); /* The runtime reports a broken context in its own words. */
}

/* The cache gives out blocks of up to 20 MiB more than was asked for, which adds up to a gibibyte when weights or
 * gradients take over the blocks of activations. Such a block goes back to the heap instead. */
static data_pointer allocate(allocator *self, size_t size_bytes) {
    data_pointer block = theirs.allocate(self, size_bytes);
    int gpu = served;
    void *stream;
    if (gpu == NO_GPU || size_bytes <= SHARED_SEGMENT_BYTES || block.pointer.context != block.pointer.data)
        return block;
    pthread_mutex_lock(&lock);
    int64_t spare_bytes = off_cuda_heap_size_of(heaps[gpu], block.pointer.data) - (int64_t)size_bytes;
    pthread_mutex_unlock(&lock);
    if (spare_bytes <= off_max(2 * OFF_MIB, (int64_t)size_bytes / 32) || spare_bytes > SHARED_SEGMENT_BYTES ||
        !is_served(&gpu, &stream))
        return block;
    block.pointer.deleter(block.pointer.context);
    empty_cache();
    return theirs.allocate(self, size_bytes);
}

void off_reserve_set_optional(bool is_optional) {
    optional = is_optional;
}

static bool repay(void *block) {
    for (size_t i = 0; i < loans.count; i++)
        if (loans.items[i].block == block) {
            lent_bytes -= loans.items[i].size_bytes;
            loans.items[i] = loans.items[--loans.count];
            return true;
        }
    return false;
}

static int take_back(void *block) {
    pthread_mutex_lock(&lock);
    int gpu = 0;
    while (gpu < MOST_GPUS && !(heaps[gpu] && off_cuda_heap_free(heaps[gpu], block)))
        gpu++;
    if (gpu < MOST_GPUS && gpu != served)
        off_cuda_heap_trim(heaps[gpu], NULL);
    bool was_lent = gpu == MOST_GPUS && repay(block);
    pthread_mutex_unlock(&lock);
    return gpu < MOST_GPUS ? SUCCESS : was_lent ? theirs.cudaFreeHost(block) : theirs.cudaFree(block);
}

static int enable_peer(int gpu, unsigned flags) {
    int result = theirs.cudaDeviceEnablePeerAccess(gpu, flags), reader;
    pthread_mutex_lock(&lock);
    if ((result == SUCCESS || result == ALREADY_ENABLED) && gpu < MOST_GPUS && heaps[gpu] &&
        off_current_stream(&reader, &(void *){NULL}) && off_cuda_heap_admit(heaps[gpu], reader, NULL) != OFFRT_OK)
        result = OUT_OF_MEMORY;
    pthread_mutex_unlock(&lock);
    return result;
}

static void leave_child_alone(void) {
    served = NO_GPU;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* The allocator's own class is hidden, but that of the pluggable one has its virtual functions in the same order. */
static bool find_empty_cache(void) {
    void *const *table, *function;
    if (!off_torch_function(CUDA_LIBRARY, "_ZTV" SIBLING "E", (void *)&table) ||
        !off_torch_function(CUDA_LIBRARY, "_Z" SIBLING "10emptyCacheESt4pairIyyE", (void *)&function))
        return false;
    table += 2; /* past the offset and the type */
    while (theirs.empty_cache < MOST_VIRTUAL_FUNCTIONS && table[theirs.empty_cache] != function)
        theirs.empty_cache++;
    return theirs.empty_cache < MOST_VIRTUAL_FUNCTIONS;
}

static bool install(void) {
#define FIND(name) off_torch_function(CUDA_LIBRARY, #name, (void *)&theirs.name)
    if (!(FIND(cudaMalloc) && FIND(cudaFree) && FIND(cudaHostAlloc) && FIND(cudaFreeHost) && off_find_streams() &&
          FIND(cudaGetLastError) && FIND(cudaStreamIsCapturing) &&
          off_torch_function(CUDA_LIBRARY, "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
                             (void *)&theirs.allocator) &&
          find_empty_cache()))
        return false;
    if (FIND(cudaDeviceEnablePeerAccess))
        off_redirect(ALLOCATOR_LIBRARY, "cudaDeviceEnablePeerAccess", (void (*)(void))enable_peer);
#undef FIND
    PyErr_Clear();
    pthread_atfork(NULL, NULL, leave_child_alone);
    /* In this order, so that the real cudaFree never sees a block of the heap. */
    if (!off_redirect(ALLOCATOR_LIBRARY, "cudaFree", (void (*)(void))take_back) ||
        !off_redirect(ALLOCATOR_LIBRARY, "cudaMalloc", (void (*)(void))serve))
        return false;
    void (**slot)(void) = (void (**)(void)) & (*theirs.allocator)->virtual_table[ALLOCATE_SLOT];
    theirs.allocate = (data_pointer(*)(allocator *, size_t)) * slot;
    return off_redirect_entry(ALLOCATOR_LIBRARY, slot, (void (*)(void))allocate);
}

static PyObject *reserve_open(PyObject *module, PyObject *arguments) {
    (void)module;
    static bool installed;
    int gpu;
    long long expected_bytes;
    PyObject *shed;
    if (!PyArg_ParseTuple(arguments, "iLO", &gpu, &expected_bytes, &shed))
        return NULL;
    if (gpu < 0 || gpu >= MOST_GPUS || !(installed = installed || install()))
        return PyErr_Format(off_python_error, "offplan cannot keep a limit under this build of PyTorch, whose CUDA "
                                              "allocator it does not recognise; use one of PyTorch's own wheels");
    offrt_error err;
    pthread_mutex_lock(&lock);
    offrt_status status = heaps[gpu] ? OFFRT_OK : off_cuda_heap_open(gpu, expected_bytes, &heaps[gpu], &err);
    budget_bytes = INT64_MAX;
    loan_count = 0;
    flush_count = 0;
    pthread_mutex_unlock(&lock);
    if (status == OFFRT_OK) {
        PyObject *old = make_room;
        make_room = Py_NewRef(shed);
        served = gpu;
        Py_XDECREF(old);
    }
    return off_python_result(NULL, status, &err);
}

static PyObject *reserve_close(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    served = NO_GPU;
    return Py_BuildValue("");
}

static PyObject *reserve_set_budget(PyObject *module, PyObject *bytes) {
    (void)module;
    long long value = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred())
        return NULL;
    pthread_mutex_lock(&lock);
    budget_bytes = value;
    pthread_mutex_unlock(&lock);
    return Py_BuildValue("");
}

static PyObject *reserve_bypass(PyObject *module, PyObject *flag) {
    (void)module;
    bypassed = flag == Py_True;
    return Py_BuildValue("");
}

/* Calls a function on the heap that is in use, if there is one. */
static PyObject *on_heap(offrt_status (*function)(off_cuda_heap *, int, offrt_error *), int argument) {
    int gpu = served;
    offrt_error err;
    offrt_status status = OFFRT_OK;
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&lock);
    if (gpu != NO_GPU)
        status = function(heaps[gpu], argument, &err);
    pthread_mutex_unlock(&lock);
    PyEval_RestoreThread(thread);
    return off_python_result(NULL, status, &err);
}

static offrt_status trim(off_cuda_heap *heap, int unused, offrt_error *err) {
    (void)unused;
    return off_cuda_heap_trim(heap, err);
}

static PyObject *reserve_trim(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return on_heap(trim, 0);
}

static PyObject *reserve_admit(PyObject *module, PyObject *gpu) {
    (void)module;
    int reader = (int)PyLong_AsLong(gpu);
    return PyErr_Occurred() ? NULL : on_heap(off_cuda_heap_admit, reader);
}

static PyObject *reserve_holds(PyObject *module, PyObject *address) {
    (void)module;
    const void *block = PyLong_AsVoidPtr(address);
    int gpu = served;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(gpu != NO_GPU && off_cuda_heap_holds(heaps[gpu], block));
}

static PyObject *reserve_usage(PyObject *module, PyObject *argument) {
    (void)module;
    long gpu = PyLong_AsLong(argument);
    pthread_mutex_lock(&lock);
    bool exists = gpu >= 0 && gpu < MOST_GPUS && heaps[gpu];
    off_cuda_heap_usage usage = exists ? off_cuda_heap_measure(heaps[gpu]) : (off_cuda_heap_usage){0};
    long long lent = lent_bytes, loaned = loan_count;
    pthread_mutex_unlock(&lock);
    return PyErr_Occurred() ? NULL
                            : Py_BuildValue("LLLLLLL", (long long)usage.chunk_bytes, (long long)usage.held_bytes,
                                            (long long)usage.used_bytes, lent, (long long)flush_count,
                                            (long long)usage.stitch_count, loaned);
}

PyMethodDef off_reserve_functions[] = {
    {"reserve_open", reserve_open, METH_VARARGS, NULL},
    {"reserve_close", reserve_close, METH_NOARGS, NULL},
    {"reserve_set_budget", reserve_set_budget, METH_O, NULL},
    {"reserve_bypass", reserve_bypass, METH_O, NULL},
    {"reserve_trim", reserve_trim, METH_NOARGS, NULL},
    {"reserve_admit", reserve_admit, METH_O, NULL},
    {"reserve_holds", reserve_holds, METH_O, NULL},
    {"reserve_usage", reserve_usage, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
