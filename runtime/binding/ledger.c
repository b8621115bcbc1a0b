/* _native.Ledger: finds the buffer behind a tensor, and keeps the engine's list of buffers up to date. */
#include "runtime/binding/engine.h"
#include "runtime/binding/objects.h"
#include "runtime/heap/heap.h"

/* A dead storage's key is reused. */
off_block *off_ledger_find(const off_ledger *ledger, PyObject *key) {
    off_block *buffer = (off_block *)PyDict_GetItem(ledger->by_key, key);
    return buffer && off_block_is_alive(buffer) ? buffer : NULL;
}

static PyObject *or_none(off_block *buffer) {
    return Py_NewRef(buffer ? (PyObject *)buffer : Py_None);
}

static PyObject *find_key(off_ledger *self, PyObject *key) {
    return or_none(off_ledger_find(self, key));
}

/* This rank's part of a distributed tensor. Anything else is its own. */
static PyObject *local_part(PyObject *value) {
    bool plain = (PyObject *)Py_TYPE(value) == off_torch.Tensor || (PyObject *)Py_TYPE(value) == off_torch.Parameter;
    return plain || !PyObject_TypeCheck(value, (PyTypeObject *)off_torch.Tensor)
               ? Py_NewRef(value)
               : PyObject_CallFunctionObjArgs(off_torch.local, value, NULL);
}

static PyObject *find_under(off_ledger *self, PyObject *tensor) {
    off_storage *storage = off_storage_under(tensor);
    PyObject *key = storage ? PyLong_FromVoidPtr(storage) : Py_NewRef(Py_None);
    PyObject *buffer = key ? find_key(self, key) : NULL;
    Py_XDECREF(key);
    return buffer;
}

PyObject *off_ledger_buffer_of(off_ledger *self, PyObject *value) {
    PyObject *tensor = local_part(value), *buffer = tensor ? find_under(self, tensor) : NULL;
    Py_XDECREF(tensor);
    return buffer;
}

static PyObject *find_all(off_ledger *self, PyObject *values) {
    PyObject *iterator = PyObject_GetIter(values), *list = iterator ? PyList_New(0) : NULL, *value;
    while (list && (value = PyIter_Next(iterator))) {
        PyObject *buffer = off_ledger_buffer_of(self, value);
        Py_DECREF(value);
        if (buffer == Py_None)
            Py_DECREF(buffer);
        else
            list = off_python_appended(list, buffer);
    }
    Py_XDECREF(iterator);
    if (PyErr_Occurred())
        Py_CLEAR(list);
    return list;
}

static PyObject *add(off_ledger *self, PyObject *buffer) {
    if (!PyObject_TypeCheck(buffer, off_types.block))
        return PyErr_Format(PyExc_TypeError, "a buffer is needed");
    off_block *block = (off_block *)buffer;
    PyObject *key = PyLong_FromUnsignedLongLong(block->key);
    bool added = key && off_engine_add((engine *)self->engine, block) && PyDict_SetItem(self->by_key, key, buffer) == 0;
    Py_XDECREF(key);
    return added ? Py_NewRef(Py_None) : NULL;
}

/* False leaves the verdict to Python. */
static bool is_ordinary(const off_storage *target, PyObject *storage) {
    return !off_own_attribute(storage, off_words._offplan_stays) &&
           (!off_is_marked(target) || off_has_our_mark(storage)) && off_is_true(OFF_CALL(storage, resizable, NULL));
}

static PyObject *new_buffer(off_ledger *self, PyObject *tensor, const off_storage *target, int kind) {
    bool here = kind != OFFRT_STATE && target->device == self->device && target->pointer.data;
    PyObject *storage = here ? OFF_CALL(tensor, untyped_storage, NULL) : NULL;
    PyObject *buffer = storage && is_ordinary(target, storage)
                           ? PyObject_CallFunction(self->buffer_type, "OiO", self, kind, storage)
                       : PyErr_Occurred() ? NULL
                                          : PyObject_CallMethod((PyObject *)self, "new_buffer", "Oi", tensor, kind);
    Py_XDECREF(storage);
    if (!buffer || buffer == Py_None)
        return buffer;
    /* Not the data set, which the script holds for good. */
    if (kind == OFFRT_ACTIVATION && !off_is_true(PyObject_GetAttr(tensor, off_words.is_leaf)))
        ((off_block *)buffer)->idle_from = self->clock + self->idle_ticks;
    if (PyErr_Occurred() || !off_succeeded(add(self, buffer)))
        Py_CLEAR(buffer);
    return buffer;
}

PyObject *off_ledger_adopt(off_ledger *ledger, PyObject *tensor, int kind, PyObject *name) {
    tensor = !off_ledger_bury(ledger) ? NULL : kind == OFFRT_ACTIVATION ? Py_NewRef(tensor) : local_part(tensor);
    PyObject *buffer = tensor ? find_under(ledger, tensor) : NULL;
    const off_storage *target = buffer == Py_None ? off_storage_under(tensor) : NULL;
    if (target && target->size_bytes >= OFF_HEAP_MIN_BYTES)
        off_put(&buffer, new_buffer(ledger, tensor, target, kind));
    Py_XDECREF(tensor);
    const off_block *block = off_is_set(buffer) && name != Py_None ? (off_block *)buffer : NULL;
    if (block && block->kind == kind && !off_is_set(block->name) &&
        !off_succeeded(OFF_CALL(ledger, rename, buffer, name, NULL)))
        Py_CLEAR(buffer);
    return buffer;
}

static PyObject *adopt(off_ledger *self, PyObject *arguments) {
    PyObject *tensor, *name = Py_None;
    int kind;
    return PyArg_ParseTuple(arguments, "Oi|O", &tensor, &kind, &name) ? off_ledger_adopt(self, tensor, kind, name)
                                                                      : NULL;
}

static bool remove_block(off_ledger *self, off_block *block) {
    PyObject *key = PyLong_FromUnsignedLongLong(block->key);
    bool unlisted =
        key && (PyDict_GetItem(self->by_key, key) != (PyObject *)block || !PyDict_DelItem(self->by_key, key));
    Py_XDECREF(key);
    PyObject *snapshot = block->away && block->snapshot ? PyWeakref_GetObject(block->snapshot) : Py_None;
    if (!unlisted || (snapshot != Py_None && !off_succeeded(OFF_CALL(snapshot, leave_home, NULL))))
        return false;
    bool removed = off_engine_remove((engine *)self->engine, block);
    Py_CLEAR(block->storage); /* These refer to the buffer in turn. */
    Py_CLEAR(block->recipe);
    return removed;
}

static PyObject *remove_buffer(off_ledger *self, PyObject *buffer) {
    if (!PyObject_TypeCheck(buffer, off_types.block))
        return PyErr_Format(PyExc_TypeError, "a buffer is needed");
    return remove_block(self, (off_block *)buffer) ? Py_NewRef(Py_None) : NULL;
}

bool off_ledger_bury(off_ledger *ledger) {
    while (PyList_Size(ledger->deaths) > 0) {
        off_block *block = (off_block *)Py_NewRef(PyList_GetItem(ledger->deaths, 0));
        bool buried = !block->handle || !off_block_is_over(block) || remove_block(ledger, block);
        buried = buried && PyList_SetSlice(ledger->deaths, 0, 1, NULL) == 0;
        Py_DECREF((PyObject *)block);
        if (!buried)
            return false;
    }
    return true;
}

static PyObject *bury(off_ledger *self, PyObject *unused) {
    (void)unused;
    return off_ledger_bury(self) ? Py_NewRef(Py_None) : NULL;
}

static int initialize(off_ledger *self, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *engine_object, *buffer_type, *sample;
    const off_storage *target =
        PyArg_ParseTuple(arguments, "OOOi", &engine_object, &buffer_type, &sample, &self->idle_ticks)
            ? off_storage_of(sample)
            : NULL;
    if (!target)
        return -1;
    self->device = target->device;
    off_put(&self->engine, Py_NewRef(engine_object));
    off_put(&self->buffer_type, Py_NewRef(buffer_type));
    off_put(&self->by_key, PyDict_New());
    off_put(&self->kept, PyDict_New());
    off_put(&self->deaths, PyList_New(0));
    off_put(&self->visited, PyList_New(0));
    return PyErr_Occurred() ? -1 : 0;
}

OFF_COLLECTED(off_ledger)

static PyMemberDef members[] = {
    OFF_FIELD(off_ledger, "engine", T_OBJECT, engine),
    OFF_FIELD(off_ledger, "by_key", T_OBJECT, by_key),
    OFF_FIELD(off_ledger, "deaths", T_OBJECT, deaths),
    OFF_FIELD(off_ledger, "visited", T_OBJECT, visited),
    OFF_FIELD(off_ledger, "clock", T_LONGLONG, clock),
    OFF_FIELD(off_ledger, "thread", T_ULONG, thread),
    OFF_FIELD(off_ledger, "idle_ticks", T_INT, idle_ticks),
    OFF_FIELD(off_ledger, "addresses_fixed", T_BOOL, addresses_fixed),
    {0},
};

static PyMethodDef methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"find", (PyCFunction)off_ledger_buffer_of, METH_O, NULL},
    {"find_key", (PyCFunction)find_key, METH_O, NULL},
    {"find_all", (PyCFunction)find_all, METH_O, NULL},
    {"adopt", (PyCFunction)adopt, METH_VARARGS, NULL},
    {"add", (PyCFunction)add, METH_O, NULL},
    {"remove", (PyCFunction)remove_buffer, METH_O, NULL},
    {"bury", (PyCFunction)bury, METH_NOARGS, NULL},
    {"take_kept", (PyCFunction)off_saved_take_kept, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_init, (void *)initialize},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {Py_tp_traverse, (void *)traverse},
    {Py_tp_clear, (void *)clear},
    {Py_tp_dealloc, (void *)deallocate},
    {0, NULL},
};

PyType_Spec off_ledger_spec = {"offplan._native.Ledger", sizeof(off_ledger), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
