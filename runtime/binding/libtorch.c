/* What the binding needs of PyTorch's libraries and Python does not offer. It is linked against none of them. */
#include "runtime/binding/binding.h"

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

static int copy_on_current_stream(void *to, const void *from, size_t size_bytes, int kind) {
    (void)kind;
    int gpu, result = theirs.cudaGetDevice(&gpu);
    void *stream = NULL;
    if (result == 0)
        theirs.aoti_torch_get_current_cuda_stream(gpu, &stream);
    return result ? result : theirs.cudaMemcpyAsync(to, from, size_bytes, COPY_OF_ANY_KIND, stream);
}

/* The allocator's only cudaMemcpy is the one that parts a twin. Recent versions have none. */
static PyObject *part_twins_in_order(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
#define FIND(name) off_torch_function("libtorch_cuda.so", #name, (void *)&theirs.name)
    if (!(FIND(cudaGetDevice) && FIND(cudaMemcpyAsync) && FIND(aoti_torch_get_current_cuda_stream)))
        return NULL;
#undef FIND
    off_redirect("libc10_cuda.so", "cudaMemcpy", (void (*)(void))copy_on_current_stream);
    return Py_BuildValue("");
}

PyMethodDef off_torch_functions[] = {
    {"set_forward_node", set_forward_node, METH_O, NULL},
    {"part_twins_in_order", part_twins_in_order, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
