/* Tells a listener of what `Tensor.clone` and `torch.zeros_like` make. As in intercept.c, they stay the same objects.
 */
#include "runtime/binding/gate.h"
#include "runtime/binding/objects.h"

static PyCFunctionWithKeywords their_method, their_function;
static PyObject *listener;

static PyObject *told(PyObject *source, PyObject *result) {
    PyObject *function = result && source ? Py_XNewRef(listener) : NULL;
    if (function && !off_succeeded(PyObject_CallFunctionObjArgs(function, source, result, NULL)))
        Py_CLEAR(result);
    Py_XDECREF(function);
    return result;
}

static PyObject *our_method(PyObject *self, PyObject *arguments, PyObject *keywords) {
    return told(self, their_method(self, arguments, keywords));
}

static PyObject *our_function(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *source = PyTuple_Size(arguments) > 0 ? PyTuple_GetItem(arguments, 0) : NULL;
    return told(source, their_function(self, arguments, keywords));
}

static PyObject *intercept_copies(PyObject *module, PyObject *arguments) {
    (void)module;
    PyMethodDef *method = off_method_named(arguments);
    bool fits = method && (method->ml_flags & ~METH_STATIC) == (METH_VARARGS | METH_KEYWORDS);
    PyCFunctionWithKeywords *theirs = fits && method->ml_flags & METH_STATIC ? &their_function : &their_method;
    if (fits && !*theirs) {
        *theirs = (PyCFunctionWithKeywords)(void (*)(void))method->ml_meth;
        method->ml_meth = (PyCFunction)(void (*)(void))(theirs == &their_method ? our_method : our_function);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fits);
}

static PyObject *listen_to_copies(PyObject *module, PyObject *function) {
    (void)module;
    off_put(&listener, function == Py_None ? NULL : Py_NewRef(function));
    return Py_NewRef(Py_None);
}

PyMethodDef off_copy_functions[] = {
    {"intercept_copies", intercept_copies, METH_VARARGS, NULL},
    {"listen_to_copies", listen_to_copies, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
