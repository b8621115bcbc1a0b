/* Comes before methods of PyTorch's built-in types. The function is replaced in the type's own table, so the method
 * stays the same object, however the script has reached it, and torch.compile and function modes still know it. */
#include "runtime/binding/far.h"
#include "runtime/binding/gate.h"
#include "runtime/binding/objects.h"

#define SLOTS 12

/* C has no closures, so each method gets a function of its own. */
static struct slot {
    const PyMethodDef *method;
    PyCFunction theirs;
    PyObject *listener; /* NULL: the method only waits at the gate */
} slots[SLOTS];

bool off_asks_for_itself;

static PyObject *intercepted(const struct slot *slot, PyObject *self, PyObject *argument) {
    if (!slot->listener) {
        off_gate_pass();
        return slot->theirs(self, argument);
    }
    if (off_asks_for_itself) {
        off_asks_for_itself = false;
        return off_ask_unsealed(slot->theirs, self);
    }
    bool gives_address = slot->method->ml_flags == METH_NOARGS;
    PyObject *answer = gives_address ? off_far_address(self) : Py_NewRef(Py_None);
    if (answer != Py_None)
        return answer;
    Py_DECREF(answer);
    return off_succeeded(PyObject_CallFunctionObjArgs(slot->listener, self, NULL)) ? slot->theirs(self, argument)
                                                                                   : NULL;
}

#define EACH_SLOT(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define DEFINE(i)                                                                                                      \
    static PyObject *ours_##i(PyObject *self, PyObject *argument) {                                                    \
        return intercepted(&slots[i], self, argument);                                                                 \
    }
#define NAME(i) ours_##i,
EACH_SLOT(DEFINE)
static const PyCFunction ours[SLOTS] = {EACH_SLOT(NAME)};

PyMethodDef *off_method_named(PyObject *arguments) {
    PyTypeObject *type;
    const char *name;
    PyObject *ignored;
    if (!PyArg_ParseTuple(arguments, "O!s|O", &PyType_Type, &type, &name, &ignored))
        return NULL;
    PyMethodDef *method = PyType_GetSlot(type, Py_tp_methods);
    while (method && method->ml_name && strcmp(method->ml_name, name) != 0)
        method++;
    return method && method->ml_name ? method : NULL;
}

static PyObject *intercept(PyObject *module, PyObject *arguments) {
    (void)module;
    PyMethodDef *method = off_method_named(arguments);
    size_t i = 0;
    while (i < SLOTS && slots[i].method && slots[i].method != method)
        i++;
    bool fits = method && i < SLOTS && !(method->ml_flags & ~(METH_NOARGS | METH_O | METH_VARARGS));
    if (fits && !slots[i].method) {
        PyObject *listener = PyTuple_Size(arguments) > 2 ? Py_NewRef(PyTuple_GetItem(arguments, 2)) : NULL;
        slots[i] = (struct slot){method, method->ml_meth, listener};
        method->ml_meth = ours[i];
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fits);
}

PyMethodDef off_intercept_functions[] = {
    {"intercept", intercept, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
