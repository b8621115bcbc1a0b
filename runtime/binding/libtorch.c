/* What the binding needs of PyTorch's libraries and Python does not offer. It is linked against none of them. */
#include "runtime/binding/objects.h"

#include "runtime/heap/redirect.h"

#include <dlfcn.h>
#include <link.h>

#define AUTOGRAD_LIBRARY "libtorch_cpu.so"
#define COPY_OF_ANY_KIND 4 /* cudaMemcpyDefault */

bool off_torch_function(const char *library, const char *name, void *variable) {
    void *function = dlsym(RTLD_DEFAULT, name), *handle = function ? NULL : dlopen(library, RTLD_NOW | RTLD_NOLOAD);
    if (handle)
        function = dlsym(handle, name);
    memcpy(variable, (void *)&function, sizeof function);
    return function ||
           PyErr_Format(off_python_error, "this build of PyTorch lacks %s; use one of PyTorch's own wheels", name);
}

/* Autograd numbers its nodes with a counter in each thread's storage, which it can only read and advance. */
static struct {
    uint64_t (*peek)(void), (*advance)(void);
    void *library;
    size_t word_count, index;
} counter;

static uint64_t *thread_words(void) {
    void *words = NULL;
    counter.peek(); /* A thread gets its storage on first use. */
    dlinfo(counter.library, RTLD_DI_TLS_DATA, (void *)&words);
    return words;
}

static int measure_thread_storage(struct dl_phdr_info *info, size_t size, void *words) {
    (void)size;
    for (int i = 0; info->dlpi_tls_data == words && i < info->dlpi_phnum; i++)
        if (info->dlpi_phdr[i].p_type == PT_TLS)
            counter.word_count = info->dlpi_phdr[i].p_memsz / sizeof(uint64_t);
    return 0;
}

/* It is the one word that keeps pace with the counter. */
static bool find_counter(void) {
    if (!off_torch_function(AUTOGRAD_LIBRARY, "_ZN2at15sequence_number4peekEv", (void *)&counter.peek) ||
        !off_torch_function(AUTOGRAD_LIBRARY, "_ZN2at15sequence_number17get_and_incrementEv", (void *)&counter.advance))
        return false;
    counter.library = dlopen(AUTOGRAD_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    uint64_t *words = counter.library ? thread_words() : NULL, first = counter.peek();
    dl_iterate_phdr(measure_thread_storage, words);
    for (counter.index = 0; words && counter.index < counter.word_count; counter.index++) {
        uint64_t *word = &words[counter.index];
        if (*word == counter.peek() && counter.advance() + 1 == *word) {
            *word = first;
            return true;
        }
    }
    counter.library = NULL;
    return PyErr_Format(off_python_error, "autograd keeps its counter of nodes elsewhere");
}

static PyObject *set_forward_node(PyObject *module, PyObject *argument) {
    (void)module;
    uint64_t number = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred() || (!counter.library && !find_counter()))
        return NULL;
    thread_words()[counter.index] = number;
    return Py_BuildValue("");
}

static struct {
    int (*cudaGetDevice)(int *gpu);
    int (*cudaMemcpyAsync)(void *to, const void *from, size_t size_bytes, int kind, void *stream);
    int32_t (*aoti_torch_get_current_cuda_stream)(int32_t gpu, void **stream);
} theirs;

bool off_find_streams(void) {
#define FIND(name) off_torch_function("libtorch_cuda.so", #name, (void *)&theirs.name)
    return FIND(cudaGetDevice) && FIND(cudaMemcpyAsync) && FIND(aoti_torch_get_current_cuda_stream);
#undef FIND
}

bool off_current_stream(int *gpu, void **stream) {
    return theirs.cudaGetDevice(gpu) == 0 && theirs.aoti_torch_get_current_cuda_stream(*gpu, stream) == 0;
}

void *off_stream_of(int gpu) {
    void *stream = NULL;
    theirs.aoti_torch_get_current_cuda_stream(gpu, &stream);
    return stream;
}

/* A broken context fails the copy too. */
static int copy_on_current_stream(void *to, const void *from, size_t size_bytes, int kind) {
    (void)kind;
    void *stream = NULL;
    off_current_stream(&(int){0}, &stream);
    return theirs.cudaMemcpyAsync(to, from, size_bytes, COPY_OF_ANY_KIND, stream);
}

/* The allocator's only cudaMemcpy is the one that parts a twin. Recent versions have none. */
static PyObject *part_twins_in_order(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    if (!off_find_streams())
        return NULL;
    off_redirect("libc10_cuda.so", "cudaMemcpy", (void (*)(void))copy_on_current_stream);
    return Py_BuildValue("");
}

/* Under any dispatch mode PyTorch takes other formulas for some operators, such as the gradient of `prod`, and those
 * round differently. So its C++ is told that there is no mode while an observer of ours is the only one. */
#define MODE_IS_ENABLED "_ZN3c104impl21dispatch_mode_enabledEv"

static bool (*mode_is_enabled)(void);
static int64_t (*mode_count)(void);
static _Atomic int observer_count;

bool off_has_only_observer(void) {
    return observer_count && mode_count() == 1;
}

static bool other_mode_is_enabled(void) {
    return mode_is_enabled() && !off_has_only_observer();
}

static PyObject *hide_observers(PyObject *module, PyObject *argument) {
    (void)module;
    static bool redirected;
    long change = PyLong_AsLong(argument);
    if (PyErr_Occurred())
        return NULL;
    if (!redirected && off_torch_function("libc10.so", MODE_IS_ENABLED, (void *)&mode_is_enabled) &&
        off_torch_function("libc10.so", "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", (void *)&mode_count))
        redirected = off_redirect(AUTOGRAD_LIBRARY, MODE_IS_ENABLED, (void (*)(void))other_mode_is_enabled);
    PyErr_Clear();
    observer_count += (int)change;
    return PyBool_FromLong(redirected);
}

struct off_torch off_torch;

static int (*backward_task)(void);
static void *const *(*tracing_state)(void);

static PyObject *learn_torch(PyObject *module, PyObject *by_name) {
    (void)module;
    bool found =
        off_torch_function(AUTOGRAD_LIBRARY, "_ZN5torch8autograd25get_current_graph_task_idEv",
                           (void *)&backward_task) &&
        off_torch_function(AUTOGRAD_LIBRARY, "_ZN5torch3jit6tracer15getTracingStateEv", (void *)&tracing_state) &&
        (counter.library || find_counter());
#define TAKE(name) (off_torch.name = PyMapping_GetItemString(by_name, #name)) &&
    return found && OFF_TORCH(TAKE) true ? Py_NewRef(Py_None) : NULL;
#undef TAKE
}

bool off_in_backward(void) {
    return backward_task() != -1;
}

bool off_is_tracing(void) {
    return *tracing_state();
}

long long off_forward_node(void) {
    return (long long)counter.peek();
}

long long off_node_number(PyObject *node, long long for_none) {
    long long number = !node || node == Py_None ? for_none : -2 - off_integer(OFF_CALL(node, _sequence_nr, NULL));
    Py_XDECREF(node);
    return number;
}

long long off_backward_node(void) {
    return off_node_number(PyObject_CallNoArgs(off_torch.current_node), -1);
}

PyMethodDef off_torch_functions[] = {
    {"learn_torch", learn_torch, METH_O, NULL},
    {"hide_observers", hide_observers, METH_O, NULL},
    {"set_forward_node", set_forward_node, METH_O, NULL},
    {"part_twins_in_order", part_twins_in_order, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
