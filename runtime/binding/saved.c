/* _native.Saved: what autograd holds in place of a tensor that it saves for backward. It keeps the tensor, with its
 * shape and strides; only the storage moves. */
#include "runtime/binding/objects.h"

static TAILQ_HEAD(, off_saved) living = TAILQ_HEAD_INITIALIZER(living);

off_saved *off_saved_new(PyObject *tensor, PyObject *label, bool is_alias) {
    off_saved *self = (off_saved *)PyType_GenericAlloc(off_types.saved, 0);
    if (!self)
        return NULL;
    TAILQ_INSERT_TAIL(&living, self, of_all);
    self->label = Py_NewRef(label);
    self->version = off_integer(PyObject_GetAttr(tensor, off_words._version));
    if (!PyErr_Occurred())
        self->tensor = is_alias ? OFF_CALL(tensor, detach, NULL) : Py_NewRef(tensor);
    if (self->tensor && is_alias)
        self->attributes = PyObject_GenericGetDict(tensor, NULL);
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return self;
}

void off_saved_attach(off_saved *saved, off_block *buffer) {
    if (!buffer || saved->buffer)
        return;
    saved->buffer = (off_block *)Py_NewRef((PyObject *)buffer);
    if (saved->attributes) {
        LIST_INSERT_HEAD(&buffer->savers, saved, of_buffer);
        buffer->saver_count++;
    }
}

static bool count_kept(const off_ledger *ledger, PyObject *key, long change) {
    PyObject *before = PyDict_GetItem(ledger->kept, key);
    long count = (before ? PyLong_AsLong(before) : 0) + change;
    PyObject *after = count > 0 ? PyLong_FromLong(count) : NULL;
    int result = after ? PyDict_SetItem(ledger->kept, key, after) : before ? PyDict_DelItem(ledger->kept, key) : 0;
    Py_XDECREF(after);
    return result == 0;
}

bool off_saved_keep(off_saved *saved, off_ledger *ledger, PyObject *key) {
    if (!count_kept(ledger, key, 1))
        return false;
    saved->keeper = (off_ledger *)Py_NewRef((PyObject *)ledger);
    saved->key = Py_NewRef(key);
    saved->born = ledger->clock;
    return true;
}

static void stop_keeping(off_saved *self) {
    if (self->keeper && self->keeper->kept)
        count_kept(self->keeper, self->key, -1);
    Py_CLEAR(self->keeper);
    Py_CLEAR(self->key);
}

/* Whatever runs Python code may end some of them, so they are listed before anything is done with them. */
static PyObject *list_living(const off_ledger *keeper, const PyObject *attributes) {
    PyObject *list = PyList_New(0);
    for (off_saved *saved = TAILQ_FIRST(&living); list && saved; saved = TAILQ_NEXT(saved, of_all))
        if (keeper ? saved->keeper == keeper : saved->attributes == attributes)
            list = off_python_appended(list, Py_NewRef((PyObject *)saved));
    return list;
}

PyObject *off_saved_take_kept(off_ledger *ledger, PyObject *unused) {
    (void)unused;
    PyObject *list = list_living(ledger, NULL);
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++)
        stop_keeping((off_saved *)PyList_GetItem(list, i));
    return list;
}

static void deallocate(off_saved *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    TAILQ_REMOVE(&living, self, of_all);
    stop_keeping(self);
    if (self->buffer && self->attributes) {
        LIST_REMOVE(self, of_buffer);
        if (!--self->buffer->saver_count && self->buffer->kind == OFFRT_ACTIVATION)
            off_block_doubt(self->buffer);
    }
    PyObject *references[] = {self->tensor, self->label, self->attributes, self->replacement, (PyObject *)self->buffer};
    PyObject_Free(self);
    for (size_t i = 0; i < OFF_COUNT(references); i++)
        Py_XDECREF(references[i]);
    Py_DECREF((PyObject *)type);
    PyErr_Restore(raised[0], raised[1], raised[2]);
}

PyObject *off_saved_checked(const off_saved *saved) {
    long long version = off_integer(PyObject_GetAttr(saved->tensor, off_words._version));
    if (PyErr_Occurred())
        return NULL;
    if (version != saved->version)
        return PyObject_CallFunction(off_torch.refuse_modified, "OL", saved->tensor, saved->version);
    bool is_replaced = saved->replacement && off_backward_node() != saved->producer;
    return PyErr_Occurred() ? NULL : Py_NewRef(is_replaced ? saved->replacement : saved->tensor);
}

/* Autograd keeps a node's inputs themselves, and only the data of its outputs. */
static bool follow_new_data(PyObject *tensor, const PyObject *attributes) {
    PyObject *savers = list_living(NULL, attributes);
    PyObject *replacement = savers && PyList_Size(savers) ? OFF_CALL(tensor, detach, NULL) : NULL;
    long long producer = replacement ? off_node_number(PyObject_GetAttr(tensor, off_words.grad_fn), 0) : 0;
    for (Py_ssize_t i = 0; replacement && !PyErr_Occurred() && i < PyList_Size(savers); i++) {
        off_saved *saved = (off_saved *)PyList_GetItem(savers, i);
        saved->producer = producer;
        off_put(&saved->replacement, Py_NewRef(replacement));
    }
    Py_XDECREF(replacement);
    Py_XDECREF(savers);
    return !PyErr_Occurred();
}

static setter their_set_data;

/* An alias knows its original by the dictionary of attributes that it shares with it. */
static int set_data(PyObject *tensor, PyObject *value, void *closure) {
    int result = their_set_data(tensor, value, closure);
    if (result < 0 || TAILQ_EMPTY(&living))
        return result;
    PyObject *attributes = PyObject_GenericGetDict(tensor, NULL);
    bool followed = attributes && (Py_REFCNT(attributes) <= 2 || follow_new_data(tensor, attributes));
    Py_XDECREF(attributes);
    return followed ? 0 : -1;
}

static PyObject *intercept_new_data(PyObject *module, PyObject *arguments) {
    (void)module;
    PyTypeObject *type;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O!s", &PyType_Type, &type, &name))
        return NULL;
    PyGetSetDef *entry = PyType_GetSlot(type, Py_tp_getset);
    while (entry && entry->name && strcmp(entry->name, name) != 0)
        entry++;
    bool found = entry && entry->name && entry->set;
    if (found && entry->set != set_data) {
        their_set_data = entry->set;
        entry->set = set_data;
    }
    return PyBool_FromLong(found);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)type, (void)keywords;
    PyObject *tensor;
    return PyArg_ParseTuple(arguments, "O", &tensor) ? (PyObject *)off_saved_new(tensor, off_words.nothing, true)
                                                     : NULL;
}

static PyObject *attach(off_saved *self, PyObject *buffer) {
    if (!PyObject_TypeCheck(buffer, off_types.block))
        return PyErr_Format(PyExc_TypeError, "a buffer is needed");
    off_saved_attach(self, (off_block *)buffer);
    return Py_NewRef(Py_None);
}

static PyMemberDef members[] = {
    OFF_FIELD(off_saved, "tensor", T_OBJECT, tensor),
    OFF_FIELD(off_saved, "attributes", T_OBJECT, attributes),
    OFF_FIELD(off_saved, "born", T_LONGLONG, born),
    OFF_FIELD(off_saved, "computed", T_BOOL, computed),
    OFF_FIELD(off_saved, "buffer", T_OBJECT, buffer),
    OFF_FIELD(off_saved, "is_compiled", T_BOOL, is_compiled),
    {0},
};

static PyMethodDef methods[] = {{"attach", (PyCFunction)attach, METH_O, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)create},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {Py_tp_dealloc, (void *)deallocate},
    {0, NULL},
};

PyType_Spec off_saved_spec = {"offplan._native.Saved", sizeof(off_saved), 0, Py_TPFLAGS_DEFAULT, slots};

PyMethodDef off_saved_functions[] = {
    {"intercept_new_data", intercept_new_data, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
