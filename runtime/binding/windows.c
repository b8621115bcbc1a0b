/* Moves a CPU buffer whose address the script may have kept. The address stays, and the pages behind it are exchanged:
 * the heap's while it is on the device, and a second mapping of its home, a window, while it is away. */
#include "runtime/binding/objects.h"
#include "runtime/devices/origin.h"
#include "runtime/heap/heap.h"

static char *aligned(void *address) {
    return (char *)address - (uintptr_t)address % OFF_CPU_ALIGNMENT;
}

static off_storage *storage_of(const off_block *block) {
    return (off_storage *)(uintptr_t)block->key;
}

static void delete_window(void *context) {
    off_spill_close_window(aligned(context), true);
}

static void delete_block(void *context) {
    if (off_heap_holds(aligned(context)))
        off_heap_free(aligned(context));
}

bool off_window_is_possible(const off_block *block) {
    char *address = aligned((void *)(uintptr_t)block->address);
    return block->away ? off_spill_is_window(address) && !off_origin_holds(address)
                       : off_heap_holds(address) && off_spill_has_room_for_window();
}

bool off_window_open(off_block *block, char *home, char *at) {
    char *window = off_spill_open_window(home, block->skew_bytes + block->size_bytes, at);
    if (!window) {
        block->address = at ? 0 : block->address; /* The runtime takes it for gone, so its buffer must end. */
        return PyErr_Format(off_python_error, "cannot map the spill file: %s; raise vm.max_map_count", strerror(errno));
    }
    off_heap_disown(at);
    storage_of(block)->pointer =
        (off_data_pointer){window + block->skew_bytes, delete_window, window + block->skew_bytes};
    return true;
}

void off_window_close(off_block *block, off_storage *donor) {
    char *window = aligned((void *)(uintptr_t)block->address);
    off_spill_close_window(window, false);
    if (off_heap_relocate(donor->pointer.data, block->skew_bytes + block->size_bytes, window))
        donor->pointer.data = donor->pointer.context = NULL;
    storage_of(block)->pointer.deleter = delete_block;
    if (block->handle && block->handle->block)
        block->handle->block = window;
}

static PyObject *copy_for_child(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long address;
    long long size_bytes;
    if (!PyArg_ParseTuple(arguments, "KL", &address, &size_bytes))
        return NULL;
    offrt_error err;
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status = off_spill_copy_for_child((char *)(uintptr_t)address, size_bytes, &err);
    PyEval_RestoreThread(thread);
    return off_python_result(NULL, status, &err);
}

static PyObject *forget_copies(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    off_spill_forget_copies();
    return Py_NewRef(Py_None);
}

static PyObject *engine_calls(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromUnsignedLongLong(off_engine_calls);
}

PyMethodDef off_window_functions[] = {
    {"copy_for_child", copy_for_child, METH_VARARGS, NULL},
    {"forget_copies", forget_copies, METH_NOARGS, NULL},
    {"engine_calls", engine_calls, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
