/* Watches PyTorch's copies to a GPU while a model is loaded, to learn which blocks have come from files. */
#include "runtime/binding/binding.h"
#include "runtime/devices/origin.h"
#include "runtime/heap/heap.h"
#include "runtime/heap/redirect.h"

#include <stdatomic.h>

enum { HOST_TO_DEVICE = 1, DEVICE_TO_DEVICE = 3 }; /* cudaMemcpyKind */

static int (*their_copy)(void *to, const void *from, size_t size_bytes, int kind, void *stream);
static atomic_bool is_watching;

static int copy(void *to, const void *from, size_t size_bytes, int kind, void *stream) {
    int result = their_copy(to, from, size_bytes, kind, stream);
    if (is_watching && result == 0 && size_bytes >= OFF_HEAP_MIN_BYTES &&
        (kind == HOST_TO_DEVICE || kind == DEVICE_TO_DEVICE))
        off_note_copy(to, from, (int64_t)size_bytes, kind == HOST_TO_DEVICE);
    return result;
}

static PyObject *watch_uploads(PyObject *module, PyObject *wanted) {
    (void)module;
    is_watching = wanted == Py_True;
    if (!is_watching)
        off_forget_copy_notes();
    else if (!their_copy && off_torch_function("libtorch_cuda.so", "cudaMemcpyAsync", (void *)&their_copy))
        off_redirect("libtorch_cuda.so", "cudaMemcpyAsync", (void (*)(void))copy);
    PyErr_Clear(); /* This build has no CUDA. */
    return Py_NewRef(Py_None);
}

static PyObject *note_upload(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long block;
    long long size_bytes, file_offset;
    const char *path;
    if (!PyArg_ParseTuple(arguments, "KLyL", &block, &size_bytes, &path, &file_offset))
        return NULL;
    if (is_watching)
        off_note_read((void *)(uintptr_t)block, size_bytes, path, file_offset);
    return Py_NewRef(Py_None);
}

PyMethodDef off_upload_functions[] = {
    {"watch_uploads", watch_uploads, METH_O, NULL},
    {"note_upload", note_upload, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
