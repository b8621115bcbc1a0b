/* Changes which memory a PyTorch storage points at, for all the tensors that share it.
 *
 * PyTorch has no call for this before 2.12, and the later one leaves a storage without an allocator, on which writes
 * cannot be watched. So the pointer is replaced in place. */
#include "runtime/binding/storage.h"

#include "base/numbers.h"
#include "runtime/binding/far.h"
#include "runtime/devices/origin.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGES_AT_ONCE 1024

static void delete_nothing(void *context) {
    (void)context;
}

static void replace(off_storage *target, off_data_pointer pointer) {
    off_data_pointer old = target->pointer;
    off_unseal(target);
    target->pointer = pointer;
    off_seal(target);
    if (old.context)
        old.deleter(old.context);
}

static off_storage *storage_with(PyObject *key) {
    off_storage *target = PyLong_AsVoidPtr(key);
    if (!target && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "no storage");
    return target;
}

void off_repoint(off_storage *target, void *address, int64_t size_bytes) {
    replace(target, (off_data_pointer){address, delete_nothing, address});
    target->size_bytes = size_bytes;
}

static PyObject *peek(PyObject *module, PyObject *key) {
    (void)module;
    const off_storage *target = storage_with(key);
    if (!target)
        return NULL;
    return Py_BuildValue("KKL", (unsigned long long)(uintptr_t)target->pointer.data,
                         (unsigned long long)(uintptr_t)target->pointer.context, (long long)target->size_bytes);
}

static PyObject *repoint(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long key, address;
    long long size_bytes;
    if (!PyArg_ParseTuple(arguments, "KKL", &key, &address, &size_bytes))
        return NULL;
    off_repoint((off_storage *)(uintptr_t)key, (void *)(uintptr_t)address, size_bytes);
    return Py_BuildValue("");
}

/* The deleter of the CPU allocator, the only one whose blocks are ever skewed. */
static void (*delete_aligned)(void *);

static void delete_skewed(void *context) {
    delete_aligned((char *)context - (uintptr_t)context % OFF_CPU_ALIGNMENT);
}

void off_transplant(off_storage *target, off_storage *donor, int skew_bytes) {
    off_data_pointer pointer = donor->pointer;
    if (!pointer.data) /* This call repeats one that was interrupted. */
        return;
    if (skew_bytes) {
        delete_aligned = pointer.deleter;
        pointer =
            (off_data_pointer){(char *)pointer.data + skew_bytes, delete_skewed, (char *)pointer.data + skew_bytes};
    }
    replace(target, pointer);
    donor->pointer = (off_data_pointer){NULL, delete_nothing, NULL};
}

static PyObject *transplant(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long key, donor_key;
    int skew_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "KK|i", &key, &donor_key, &skew_bytes))
        return NULL;
    off_transplant((off_storage *)(uintptr_t)key, (off_storage *)(uintptr_t)donor_key, skew_bytes);
    return Py_BuildValue("");
}

/* Drops the mapping's pages as it goes, so that the data is never resident twice. */
static PyObject *absorb(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long key, donor_key;
    if (!PyArg_ParseTuple(arguments, "KK", &key, &donor_key))
        return NULL;
    off_storage *target = (off_storage *)(uintptr_t)key, *donor = (off_storage *)(uintptr_t)donor_key;
    int64_t begin = (int64_t)(uintptr_t)target->pointer.data, end = begin + target->size_bytes;
    int skew_bytes = (int)(begin % OFF_CPU_ALIGNMENT);
    bool filled = off_origin_fill(donor->pointer.data, (char *)(begin - skew_bytes), skew_bytes + target->size_bytes);
    for (int64_t from = begin, to; from < end; from = to) {
        to = off_min(off_round_up(from + 1, 2 * OFF_MIB), end);
        if (!filled)
            memcpy((char *)donor->pointer.data + skew_bytes + (from - begin), (void *)from, (size_t)(to - from));
        int64_t first_page = off_round_up(from, getpagesize()), end_page = to - to % getpagesize();
        if (first_page < end_page)
            madvise((void *)first_page, (size_t)(end_page - first_page), MADV_DONTNEED);
    }
    off_transplant(target, donor, skew_bytes);
    /* A write needs an allocator to part a storage from its twin. */
    if (donor->allocator)
        target->allocator = donor->allocator;
    else
        target->later_allocator = donor->later_allocator;
    return Py_BuildValue("");
}

static PyObject *page_out(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long address, size_bytes;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &size_bytes))
        return NULL;
    madvise((void *)(uintptr_t)address, size_bytes, MADV_PAGEOUT);
    return Py_BuildValue("");
}

/* Pages that the process has written to are no longer the file's, and stay. */
static void unmap_file_pages(int pagemap, uintptr_t first_page, size_t count) {
    const uint64_t present_and_from_file = 1ULL << 63 | 1ULL << 61;
    const size_t page_bytes = (size_t)getpagesize();
    uint64_t entries[PAGES_AT_ONCE];
    if (pread(pagemap, entries, count * sizeof *entries, (off_t)(first_page * sizeof *entries)) !=
        (ssize_t)(count * sizeof *entries))
        return;
    for (size_t from = 0, to; from < count; from = to + 1) {
        for (to = from; to < count && (entries[to] & present_and_from_file) == present_and_from_file;)
            to++;
        if (from < to)
            madvise((void *)((first_page + from) * page_bytes), (to - from) * page_bytes, MADV_DONTNEED);
    }
}

static PyObject *unmap_unchanged(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long address, size_bytes;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &size_bytes))
        return NULL;
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap >= 0) {
        int64_t end_page = (int64_t)(address + size_bytes) / getpagesize();
        for (int64_t page = (int64_t)address / getpagesize(); page < end_page; page += PAGES_AT_ONCE)
            unmap_file_pages(pagemap, (uintptr_t)page, (size_t)off_min(PAGES_AT_ONCE, end_page - page));
        close(pagemap);
    }
    return Py_BuildValue("");
}

static PyTypeObject *tensor_type;
static size_t tensor_word; /* the one of a Python tensor that points at it */

static PyObject *learn_tensors(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *sample;
    unsigned long long address;
    Py_ssize_t size_bytes;
    if (!PyArg_ParseTuple(arguments, "OKn", &sample, &address, &size_bytes))
        return NULL;
    for (size_t word = 0; !tensor_type && word < (size_t)size_bytes / sizeof(void *); word++)
        if (((const uintptr_t *)sample)[word] == address) {
            tensor_type = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(sample));
            tensor_word = word;
        }
    return Py_BuildValue("");
}

off_storage *off_storage_under(PyObject *object) {
    bool is_tensor = tensor_type && PyObject_TypeCheck(object, tensor_type);
    const off_tensor_start *found = is_tensor ? ((off_tensor_start **)object)[tensor_word] : NULL;
    return found ? found->storage : NULL;
}

static PyObject *storage_key(PyObject *module, PyObject *object) {
    (void)module;
    return PyLong_FromVoidPtr(off_storage_under(object));
}

static PyObject *is_watched(PyObject *module, PyObject *key) {
    (void)module;
    const off_storage *target = storage_with(key);
    return target ? PyBool_FromLong(off_is_marked(target)) : NULL;
}

static PyObject *tensor_count(PyObject *module, PyObject *key) {
    (void)module;
    const off_storage *target = storage_with(key);
    return target ? PyLong_FromLong(off_tensor_count(target)) : NULL;
}

PyMethodDef off_storage_functions[] = {
    {"learn_tensors", learn_tensors, METH_VARARGS, NULL},
    {"storage_key", storage_key, METH_O, NULL},
    {"is_watched", is_watched, METH_O, NULL},
    {"tensor_count", tensor_count, METH_O, NULL},
    {"absorb", absorb, METH_VARARGS, NULL},
    {"page_out", page_out, METH_VARARGS, NULL},
    {"unmap_unchanged", unmap_unchanged, METH_VARARGS, NULL},
    {"peek", peek, METH_O, NULL},
    {"repoint", repoint, METH_VARARGS, NULL},
    {"transplant", transplant, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
