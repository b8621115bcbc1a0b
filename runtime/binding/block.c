/* _native.Block: the part of a Python buffer that the runtime calls on in every move. Python is asked only about what
 * is rare. Each method may be called again after an interrupt, to the same effect. */
#include "runtime/binding/far.h"
#include "runtime/binding/gate.h"
#include "runtime/binding/numbers.h"
#include "runtime/binding/objects.h"
#include "runtime/devices/origin.h"

/* The target of a weak reference, or None. */
static PyObject *target_of(PyObject *reference) {
    return Py_NewRef(off_is_set(reference) ? PyWeakref_GetObject(reference) : Py_None);
}

static off_storage *storage_at(const off_block *self) {
    return (off_storage *)(uintptr_t)self->key;
}

static off_ledger *ledger_of(const off_block *self) {
    return (off_ledger *)self->registry;
}

bool off_block_is_alive(const off_block *block) {
    return block->storage && PyWeakref_GetObject(block->storage) != Py_None;
}

/* The script may have resized or shared the storage, or parted it from its twin. */
static bool is_as_known(const off_block *self) {
    return off_block_is_alive(self) && (self->on_loan || ((uintptr_t)storage_at(self)->pointer.data == self->address &&
                                                          storage_at(self)->size_bytes == self->size_bytes));
}

bool off_block_is_over(const off_block *block) {
    return !is_as_known(block) || (block->kind == OFFRT_ACTIVATION && !block->saver_count && !block->away);
}

bool off_block_doubt(off_block *block) {
    const off_ledger *ledger = ledger_of(block);
    return !block->handle || !ledger || !ledger->deaths || PyList_Append(ledger->deaths, (PyObject *)block) == 0;
}

/* A callback written in Python would swallow Ctrl-C, and in a backward pass would be the likeliest place for it. */
static PyObject *storage_died(off_block *self, PyObject *reference) {
    (void)reference;
    return off_block_doubt(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *follow(off_block *self, PyObject *storage) {
    static PyMethodDef notice = {"storage_died", (PyCFunction)storage_died, METH_O, NULL};
    const off_storage *target = off_storage_of(storage);
    PyObject *callback = target ? PyCFunction_NewEx(&notice, (PyObject *)self, NULL) : NULL;
    PyObject *reference = callback ? PyWeakref_NewRef(storage, callback) : NULL;
    Py_XDECREF(callback);
    if (!reference)
        return NULL;
    self->key = (uintptr_t)target;
    self->address = (uintptr_t)target->pointer.data;
    self->size_bytes = target->size_bytes;
    self->skew_bytes = (int)(self->address % OFF_CPU_ALIGNMENT);
    off_put(&self->storage, reference);
    return Py_NewRef(Py_None);
}

static int initialize(off_block *self, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *registry, *storage;
    if (!PyArg_ParseTuple(arguments, "O!iO", off_types.ledger, &registry, &self->kind, &storage))
        return -1;
    off_put(&self->registry, Py_NewRef(registry));
    self->idle_from = INT64_MAX;
    return off_succeeded(follow(self, storage)) ? 0 : -1;
}

static long foreign_tensors(const off_block *self) {
    return off_tensor_count(storage_at(self)) - self->saver_count;
}

static bool is_exposed_activation(const off_block *self) {
    return self->kind == OFFRT_ACTIVATION && foreign_tensors(self) > 0;
}

static bool is_addressed(PyObject *storage) {
    return off_own_attribute(storage, off_words._offplan_addressed);
}

/* A write through a kept address leaves the mark alone, so there one is assumed whenever the script has run. */
static bool note_writes_of(off_block *self, PyObject *storage) {
    if (!is_as_known(self)) {
        off_block_doubt(self);
        return false;
    }
    self->written = (char)(self->written || !off_is_marked(storage_at(self)) ||
                           (self->marked_in != off_engine_calls && is_addressed(storage)));
    return true;
}

static void forget_writes(off_block *self) {
    self->written = false;
    self->marked_in = off_engine_calls;
}

static PyObject *note_writes(off_block *self, PyObject *unused) {
    (void)unused;
    PyObject *storage = target_of(self->storage);
    bool alive = note_writes_of(self, storage);
    Py_DECREF(storage);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(alive);
}

static PyObject *is_over(off_block *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(off_block_is_over(self));
}

static bool is_not_its_tensors_alone(const off_block *self) {
    return off_is_set(self->tensor) && (off_storage_under(PyWeakref_GetObject(self->tensor)) != storage_at(self) ||
                                        off_tensor_count(storage_at(self)) > 1);
}

static bool is_pinned(off_block *self, PyObject *storage) {
    if (self->on_loan || (is_addressed(storage) && !off_window_is_possible(self)))
        return true;
    bool may_be = is_not_its_tensors_alone(self) || ledger_of(self)->addresses_fixed ||
                  foreign_tensors(self) - (self->kind != OFFRT_ACTIVATION) > self->own_aliases ||
                  off_own_attribute(storage, off_words._offplan_exports);
    return may_be && off_is_true(OFF_CALL(self, pinned, storage, NULL));
}

/* The writes come last, since the script's other threads and its signal handlers can run during the rest. */
static long flags_of(off_block *self, PyObject *storage) {
    bool alone = off_gate_close(is_as_known(self) && (self->kind != OFFRT_ACTIVATION || is_exposed_activation(self)));
    bool pinned =
        is_as_known(self) && PyList_Append(ledger_of(self)->visited, storage) == 0 && is_pinned(self, storage);
    if (PyErr_Occurred() || !note_writes_of(self, storage))
        return OFFRT_WRITTEN | OFFRT_PINNED | (storage == Py_None ? OFF_DEAD : 0);
    return (self->written ? OFFRT_WRITTEN : 0) | (pinned || !alone ? OFFRT_PINNED : 0) |
           (self->exposed || is_exposed_activation(self) ? OFFRT_EXPOSED : 0) |
           (is_addressed(storage) ? OFF_ADDRESSED : 0);
}

static PyObject *inspect(off_block *self, PyObject *unused) {
    (void)unused;
    PyObject *storage = target_of(self->storage);
    long flags = flags_of(self, storage);
    Py_DECREF(storage);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(flags);
}

static PyObject *hold(off_block *self, PyObject *unused) {
    (void)unused;
    off_put(&self->held, target_of(self->storage));
    Py_CLEAR(self->recipe);
    if (off_is_set(self->held) && !off_watch(self->held, Py_None))
        return NULL;
    forget_writes(self);
    return Py_NewRef(Py_None);
}

static PyObject *will_write(off_block *self, PyObject *unused) {
    (void)unused;
    PyObject *storage = target_of(self->storage);
    bool done = self->away || storage == Py_None || off_unwatch(storage);
    Py_DECREF(storage);
    return done ? Py_NewRef(Py_None) : NULL;
}

static bool tell(PyObject *snapshot, PyObject *method) {
    return snapshot == Py_None || off_succeeded(PyObject_CallMethodObjArgs(snapshot, method, NULL));
}

/* `donor` is NULL on the way home. */
static bool exchange_memory(off_block *self, PyObject *storage, off_storage *donor, char *address) {
    if (is_addressed(storage) && self->away != (donor != NULL))
        return true; /* This call repeats one that was interrupted. */
    if (is_addressed(storage) && off_window_is_possible(self) && (donor || !off_origin_holds(address))) {
        if (!donor)
            return off_window_open(self, address, (char *)(uintptr_t)self->address - self->skew_bytes);
        off_window_close(self, donor);
    } else if (donor) {
        off_transplant(storage_at(self), donor, self->skew_bytes);
    } else {
        off_repoint(storage_at(self), address + self->skew_bytes, self->size_bytes);
    }
    return true;
}

/* The storage is bare of its mark and its twin while its memory changes. */
static bool relocate(off_block *self, PyObject *storage, char *address, int place, bool opens_window) {
    bool arrives = off_is_set(self->block) && place == OFFRT_ON_DEVICE;
    off_storage *donor = arrives ? off_storage_of(self->block) : NULL;
    PyObject *note = arrives && !donor ? NULL : off_note_of(storage), *snapshot = target_of(self->snapshot);
    off_number number = off_number_of(storage_at(self));
    if ((uintptr_t)address & OFF_FAR_BIT)
        off_begin_lending();
    /* Parting it from a twin first would copy what is about to be freed. */
    bool only_repoints = !donor && !opens_window && !is_addressed(storage);
    bool moved =
        note && tell(snapshot, off_words.part) && (only_repoints || off_unwatch_to_move(storage)) &&
        (opens_window ? off_window_open(self, address, NULL) : exchange_memory(self, storage, donor, address)) &&
        (!only_repoints || off_unwatch_to_move(storage));
    if (moved) {
        self->address = (uintptr_t)storage_at(self)->pointer.data;
        self->away = (char)(place != OFFRT_ON_DEVICE);
        self->move_count++;
        self->left_exposed = (char)(self->left_exposed || is_exposed_activation(self));
        bool watched = place == OFFRT_ON_DEVICE || note != Py_None || snapshot != Py_None || number ||
                       off_origin_holds(storage_at(self)->pointer.data);
        moved = (!watched || off_watch(storage, note)) && tell(snapshot, off_words.join);
        off_set_number(storage_at(self), moved ? number : 0);
        moved = moved && (!off_is_far(storage_at(self)) || off_explain_seal(storage_at(self)));
    }
    Py_DECREF(snapshot);
    Py_XDECREF(note);
    return moved;
}

static PyObject *move(off_block *self, PyObject *arguments) {
    unsigned long long address;
    int place;
    PyObject *storage = PyArg_ParseTuple(arguments, "Ki", &address, &place) ? target_of(self->storage) : NULL;
    if (!storage || storage == Py_None)
        return storage;
    if (place == OFFRT_HOST_ONLY && (self->kind == OFFRT_PARAMETER || self->kind == OFFRT_GRADIENT))
        address |= OFF_FAR_BIT;
    bool moved = !self->address || relocate(self, storage, (char *)(uintptr_t)address, place, false);
    Py_DECREF(storage);
    if (moved)
        forget_writes(self);
    return moved ? Py_NewRef(Py_None) : NULL;
}

static PyObject *open_window(off_block *self, PyObject *unused) {
    (void)unused;
    PyObject *storage = target_of(self->storage);
    bool lacks_one = self->away && is_as_known(self) && !off_window_is_possible(self) &&
                     off_is_on_cpu(ledger_of(self)->device) && !off_origin_holds(storage_at(self)->pointer.data);
    if (lacks_one && !relocate(self, storage, (char *)(uintptr_t)self->address - self->skew_bytes, OFFRT_AT_HOME, true))
        PyErr_Clear(); /* It stays at its home instead. */
    Py_DECREF(storage);
    return PyBool_FromLong(off_window_is_possible(self));
}

static PyObject *drop(off_block *self, PyObject *unused) {
    (void)unused;
    Py_CLEAR(self->held);
    Py_CLEAR(self->block);
    return Py_NewRef(Py_None);
}

static PyObject *storage(off_block *self, PyObject *unused) {
    (void)unused;
    return target_of(self->storage);
}

static PyObject *snapshot(off_block *self, PyObject *unused) {
    (void)unused;
    return target_of(self->snapshot);
}

static PyObject *holders(off_block *self, PyObject *unused) {
    (void)unused;
    PyObject *list = PyList_New(0);
    for (off_saved *saver = LIST_FIRST(&self->savers); list && saver; saver = LIST_NEXT(saver, of_buffer))
        list = off_python_appended(list, Py_NewRef((PyObject *)saver));
    return list;
}

OFF_COLLECTED(off_block)

#define FIELD(name, type, field) OFF_FIELD(off_block, name, type, field)

static PyMemberDef members[] = {
    FIELD("registry", T_OBJECT, registry),
    FIELD("name", T_OBJECT, name),
    FIELD("snapshot_reference", T_OBJECT, snapshot),
    FIELD("recipe", T_OBJECT, recipe),
    FIELD("held", T_OBJECT, held),
    FIELD("block", T_OBJECT, block),
    FIELD("tensor", T_OBJECT, tensor),
    FIELD("handle", T_ULONGLONG, handle),
    FIELD("key", T_ULONGLONG, key),
    FIELD("address", T_ULONGLONG, address),
    FIELD("size", T_LONGLONG, size_bytes),
    FIELD("idle_from", T_LONGLONG, idle_from),
    FIELD("kind", T_INT, kind),
    FIELD("skew", T_INT, skew_bytes),
    FIELD("moves", T_INT, move_count),
    FIELD("own_aliases", T_INT, own_aliases),
    FIELD("saver_count", T_INT, saver_count),
    FIELD("written", T_BOOL, written),
    FIELD("away", T_BOOL, away),
    FIELD("exposed", T_BOOL, exposed),
    FIELD("left_exposed", T_BOOL, left_exposed),
    FIELD("on_loan", T_BOOL, on_loan),
    {0},
};

static PyMethodDef methods[] = {
    {"follow", (PyCFunction)follow, METH_O, NULL},
    {"storage", (PyCFunction)storage, METH_NOARGS, NULL},
    {"snapshot", (PyCFunction)snapshot, METH_NOARGS, NULL},
    {"holders", (PyCFunction)holders, METH_NOARGS, NULL},
    {"note_writes", (PyCFunction)note_writes, METH_NOARGS, NULL},
    {"is_over", (PyCFunction)is_over, METH_NOARGS, NULL},
    {"open_window", (PyCFunction)open_window, METH_NOARGS, NULL},
    {"inspect", (PyCFunction)inspect, METH_NOARGS, NULL},
    {"hold", (PyCFunction)hold, METH_NOARGS, NULL},
    {"will_write", (PyCFunction)will_write, METH_NOARGS, NULL},
    {"move", (PyCFunction)move, METH_VARARGS, NULL},
    {"drop", (PyCFunction)drop, METH_NOARGS, NULL},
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

PyType_Spec off_block_spec = {"offplan._native.Block", sizeof(off_block), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
