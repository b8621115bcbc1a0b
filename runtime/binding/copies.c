/* Comes after the methods that copy a tensor. As in intercept.c they stay the same objects, by which subclasses look up
 * their overrides. A listener is told of what `Tensor.clone` and `torch.zeros_like` make, and another may replace what
 * `Tensor.cpu` and `Tensor.to` give when they have not copied. */
#include "runtime/binding/gate.h"
#include "runtime/binding/objects.h"
#include "runtime/binding/storage.h"

static PyCFunctionWithKeywords their_method, their_function, their_cpu, their_to;
static PyObject *listener, *on_same_storage;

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

/* Without arguments it is `cpu`. */
static PyObject *converted(PyObject *self, PyObject *arguments, PyObject *keywords, PyObject *result) {
    const off_storage *storage = result ? off_storage_under(result) : NULL;
    if (!storage || !off_is_on_cpu(storage->device) || storage != off_storage_under(self))
        return result;
    return PyObject_CallFunction(on_same_storage, "NOO", result, arguments, keywords ? keywords : Py_None);
}

static PyObject *our_cpu(PyObject *self, PyObject *arguments, PyObject *keywords) {
    return converted(self, Py_None, NULL, their_cpu(self, arguments, keywords));
}

static PyObject *our_to(PyObject *self, PyObject *arguments, PyObject *keywords) {
    return converted(self, arguments, keywords, their_to(self, arguments, keywords));
}

static PyObject *replace(PyMethodDef *method, PyCFunctionWithKeywords *theirs, PyCFunctionWithKeywords ours) {
    bool fits = method && (method->ml_flags & ~METH_STATIC) == (METH_VARARGS | METH_KEYWORDS);
    if (fits && !*theirs) {
        *theirs = (PyCFunctionWithKeywords)(void (*)(void))method->ml_meth;
        method->ml_meth = (PyCFunction)(void (*)(void))ours;
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fits);
}

static PyObject *intercept_copies(PyObject *module, PyObject *arguments) {
    (void)module;
    PyMethodDef *method = off_method_named(arguments);
    return method && method->ml_flags & METH_STATIC ? replace(method, &their_function, our_function)
                                                    : replace(method, &their_method, our_method);
}

static PyObject *intercept_conversions(PyObject *module, PyObject *arguments) {
    (void)module;
    PyMethodDef *method = off_method_named(arguments);
    PyObject *function = method ? PyTuple_GetItem(arguments, 2) : NULL;
    if (!function)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    off_put(&on_same_storage, Py_NewRef(function));
    return strcmp(method->ml_name, "cpu") == 0 ? replace(method, &their_cpu, our_cpu)
                                               : replace(method, &their_to, our_to);
}

static PyObject *listen_to_copies(PyObject *module, PyObject *function) {
    (void)module;
    off_put(&listener, function == Py_None ? NULL : Py_NewRef(function));
    return Py_NewRef(Py_None);
}

PyMethodDef off_copy_functions[] = {
    {"intercept_copies", intercept_copies, METH_VARARGS, NULL},
    {"intercept_conversions", intercept_conversions, METH_VARARGS, NULL},
    {"listen_to_copies", listen_to_copies, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
