/* Marks storages copy-on-write, with or without a second owner. _native.pyi says what that is for. */
#include "runtime/binding/far.h"
#include "runtime/binding/numbers.h"

#define CPU_LABEL 0xFF00      /* c10::Device: type 0, index -1 */
#define DELETING_DESTRUCTOR 1 /* among a storage's virtual functions */

/* c10::intrusive_ptr<StorageImpl>, and so c10::Storage. C++ passes it through memory, as C does with this much. */
typedef struct owner {
    off_storage *storage;
    void *unused[3];
} owner;

static owner (*lazy_clone)(off_storage *storage);
static PyObject *(*wrap_storage)(owner *moved);
static void (*mark_deleter)(void *);

/* Recent versions copy a GPU's storage instead of marking it, if it is mapped or from another stream. So it passes for
 * the CPU's meanwhile. */
static off_storage *share(off_storage *target) {
    if (!off_is_marked(target))
        off_set_number(target, 0);
    uint16_t device = target->device;
    off_unseal(target);
    target->device = CPU_LABEL;
    off_storage *copy = lazy_clone(target).storage;
    target->device = device;
    off_seal(target);
    if (!copy)
        return NULL;
    copy->device = device;
    off_seal(copy);
    off_set_number(copy, 0);
    off_take_over_clearing(target);
    off_take_over_clearing(copy);
    return copy;
}

static bool discard(off_storage *copy) {
    if (copy) {
        copy->reference_counts = 0;
        copy->virtual_table[DELETING_DESTRUCTOR](copy);
    }
    return copy;
}

/* Asking for its address first clears what a resize has left of a mark, and raises in Python where PyTorch forbids
 * access. */
static off_storage *clone(PyObject *storage, off_storage *target) {
    if (!lazy_clone && !(off_find_clearing() &&
                         off_torch_function("libc10.so", "_ZN3c104impl3cow18lazy_clone_storageERNS_11StorageImplE",
                                            (void *)&lazy_clone)))
        return NULL;
    if (!off_is_marked(target) && !off_unwatch(storage))
        return NULL;
    off_storage *copy = share(target);
    if (copy)
        mark_deleter = copy->pointer.deleter;
    else
        PyErr_SetString(off_python_error, "PyTorch cannot mark this storage copy-on-write");
    return copy;
}

bool off_mark_new(off_storage *storage) {
    return mark_deleter &&
           (off_is_marked(storage) ? storage->pointer.deleter == mark_deleter : discard(share(storage)));
}

PyObject *off_storage_object(off_storage *storage) {
    return PyObject_CallFunction(off_torch.storage_at, "K", (unsigned long long)(uintptr_t)storage);
}

off_storage *off_storage_of(PyObject *storage) {
    PyObject *key = PyObject_GetAttr(storage, off_words._cdata);
    off_storage *target = key ? PyLong_AsVoidPtr(key) : NULL;
    Py_XDECREF(key);
    return target;
}

PyObject *off_own_attribute(PyObject *object, PyObject *name) {
    PyObject *entries = PyObject_GenericGetDict(object, NULL);
    PyObject *entry = entries ? PyDict_GetItem(entries, name) : NULL;
    if (!entries)
        PyErr_Clear();
    Py_XDECREF(entries);
    return entry;
}

bool off_watch(PyObject *storage, PyObject *note) {
    off_storage *target = off_storage_of(storage);
    if (!target)
        return false;
    if (off_is_marked(target) && note == Py_None)
        return true;
    PyObject *entry = Py_BuildValue("KO", (unsigned long long)(uintptr_t)target->pointer.data, note);
    bool noted = entry && PyObject_SetAttr(storage, off_words._offplan_note, entry) == 0;
    Py_XDECREF(entry);
    if (!noted || off_is_marked(target))
        return noted;
    return discard(clone(storage, target));
}

/* Through Python, since parting a storage from its twin allocates, and may raise. */
bool off_unwatch(PyObject *storage) {
    off_asks_for_itself = true;
    PyObject *address = PyObject_CallMethodObjArgs(storage, off_words.data_ptr, NULL);
    off_asks_for_itself = false;
    Py_XDECREF(address);
    return address;
}

bool off_unwatch_to_move(PyObject *storage) {
    off_is_moving = true;
    bool done = off_unwatch(storage);
    off_is_moving = false;
    return done;
}

/* The address and the note, borrowed, if the storage has a mark of ours. */
static PyObject *our_mark(PyObject *storage) {
    const off_storage *target = off_storage_of(storage);
    PyObject *entry = target && off_is_marked(target) ? off_own_attribute(storage, off_words._offplan_note) : NULL;
    return entry && PyLong_AsVoidPtr(PyTuple_GetItem(entry, 0)) == target->pointer.data ? entry : NULL;
}

bool off_has_our_mark(PyObject *storage) {
    const off_storage *target = off_storage_of(storage);
    return target && off_is_marked(target) && target->pointer.deleter == mark_deleter;
}

PyObject *off_note_of(PyObject *storage) {
    PyObject *entry = our_mark(storage);
    return PyErr_Occurred() ? NULL : Py_NewRef(entry ? PyTuple_GetItem(entry, 1) : Py_None);
}

static PyObject *watch(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *storage, *note = Py_None;
    return PyArg_UnpackTuple(arguments, "watch", 1, 2, &storage, &note) && off_watch(storage, note) ? Py_NewRef(Py_None)
                                                                                                    : NULL;
}

static PyObject *unwatch(PyObject *module, PyObject *storage) {
    (void)module;
    return off_unwatch(storage) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *twin(PyObject *module, PyObject *storage) {
    (void)module;
    off_storage *target = off_storage_of(storage);
    if (!target || (!wrap_storage && !off_torch_function("libtorch_python.so", "_Z15THPStorage_WrapN3c107StorageE",
                                                         (void *)&wrap_storage)))
        return NULL;
    owner copy = {.storage = clone(storage, target)};
    return copy.storage ? wrap_storage(&copy) : NULL;
}

static PyObject *has_our_mark(PyObject *module, PyObject *storage) {
    (void)module;
    bool found = off_has_our_mark(storage);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(found);
}

static PyObject *note_of(PyObject *module, PyObject *storage) {
    (void)module;
    return off_note_of(storage);
}

PyMethodDef off_mark_functions[] = {
    {"watch", watch, METH_VARARGS, NULL},         {"unwatch", unwatch, METH_O, NULL}, {"twin", twin, METH_O, NULL},
    {"has_our_mark", has_our_mark, METH_O, NULL}, {"note_of", note_of, METH_O, NULL}, {NULL, NULL, 0, NULL},
};
