/* The functions of runtime/core/early.h, and the exchange that commits an early update. */
#include "runtime/core/early.h"

#include "runtime/binding/engine.h"
#include "runtime/binding/far.h"
#include "runtime/binding/numbers.h"
#include "runtime/binding/objects.h"

#define SWAP(type, a, b)                                                                                               \
    do {                                                                                                               \
        type kept = (a);                                                                                               \
        (a) = (b);                                                                                                     \
        (b) = kept;                                                                                                    \
    } while (0)

PyObject *off_engine_early_now(engine *self, PyObject *unused) {
    (void)unused;
    PyObject *list = off_engine_is_open(self) ? PyList_New(0) : NULL;
    int32_t at = 0;
    for (const offrt_buffer *buffer; list && (buffer = off_next_early(self->rt, &at));)
        list = off_python_appended(list, Py_NewRef((PyObject *)buffer->tag));
    return list;
}

static bool read_blocks(const engine *self, PyObject *arguments, off_block **first, off_block **second) {
    if (!PyArg_ParseTuple(arguments, "O!O!", off_types.block, first, off_types.block, second) ||
        !off_engine_is_open(self))
        return false;
    return ((*first)->handle && (*second)->handle) || PyErr_Format(PyExc_ValueError, "a buffer has been removed");
}

PyObject *off_engine_step_aside(engine *self, PyObject *argument) {
    offrt_buffer *buffer = PyLong_AsVoidPtr(argument);
    offrt_error err;
    offrt_status status = OFFRT_OK;
    if (PyErr_Occurred() || !off_engine_is_open(self))
        return NULL;
    if (buffer)
        WITHOUT_GIL(status = off_step_aside(self->rt, buffer, &err));
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_pass_place(engine *self, PyObject *arguments) {
    off_block *from, *to;
    if (!read_blocks(self, arguments, &from, &to))
        return NULL;
    off_pass_place(self->rt, from->handle, to->handle);
    return Py_NewRef(Py_None);
}

static off_storage *storage_at(const off_block *block) {
    return (off_storage *)(uintptr_t)block->key;
}

static bool swap_memory(off_block *a, off_block *b) {
    PyObject *storages[] = {PyWeakref_GetObject(a->storage), PyWeakref_GetObject(b->storage)};
    b->written = (char)(b->written || !off_is_marked(storage_at(b)));
    if (!off_unwatch_to_move(storages[0]) || !off_unwatch_to_move(storages[1]))
        return false;
    bool were_held[] = {off_is_set(a->held), off_is_set(b->held)};
    off_unseal(storage_at(a)); /* The stand-in is never far. */
    SWAP(off_data_pointer, storage_at(a)->pointer, storage_at(b)->pointer);
    SWAP(void *, a->handle->tag, b->handle->tag);
    SWAP(offrt_buffer *, a->handle, b->handle);
    SWAP(PyObject *, a->block, b->block);
    SWAP(unsigned long long, a->address, b->address);
    SWAP(char, a->away, b->away);
    SWAP(char, a->written, b->written);
    off_put(&a->held, were_held[1] ? Py_NewRef(storages[0]) : NULL);
    off_put(&b->held, were_held[0] ? Py_NewRef(storages[1]) : NULL);
    return off_watch(storages[0], Py_None) && off_watch(storages[1], Py_None);
}

/* No line of Python runs meanwhile, so no signal handler or thread finds it half done, or writes after the check. */
PyObject *off_engine_exchange(engine *self, PyObject *pairs) {
    off_block *a, *b;
    Py_ssize_t count = PyList_Size(pairs);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!read_blocks(self, PyList_GetItem(pairs, i), &a, &b))
            return NULL;
        if (off_block_is_over(a) || off_block_is_over(b) || a->size_bytes != b->size_bytes ||
            !off_number_of(storage_at(a)))
            return Py_NewRef(Py_False);
    }
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_blocks(self, PyList_GetItem(pairs, i), &a, &b) || !swap_memory(a, b))
            return NULL;
    return count < 0 ? NULL : Py_NewRef(Py_True);
}
