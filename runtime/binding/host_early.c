/* What updates on the host need if they run during backward. */
#include "runtime/binding/numbers.h"

#include "runtime/core/host_access.h"

typedef struct request {
    offrt *rt;
    off_python_client *client;
    offrt_buffer *buffer; /* NULL if it has been removed */
    off_home *spare;
} request;

/* An engine, a handle, and perhaps a bytearray that holds a home, or is empty. */
static bool read_request(PyObject *arguments, request *out) {
    PyObject *engine, *spare = NULL;
    unsigned long long handle;
    if (!PyArg_ParseTuple(arguments, "OK|Y", &engine, &handle, &spare))
        return false;
    bool is_new = spare && PyByteArray_Size(spare) != sizeof(off_home);
    if (is_new && PyByteArray_Resize(spare, sizeof(off_home)) < 0)
        return false;
    out->spare = spare ? (off_home *)PyByteArray_AsString(spare) : NULL;
    if (is_new)
        *out->spare = (off_home){0};
    out->buffer = (offrt_buffer *)(uintptr_t)handle;
    return (out->rt = off_engine_runtime(engine, &out->client));
}

static PyObject *host_is_due(PyObject *module, PyObject *arguments) {
    (void)module;
    request r;
    return read_request(arguments, &r) ? PyBool_FromLong(r.buffer && off_host_is_due(r.rt, r.buffer)) : NULL;
}

static PyObject *current_home(PyObject *module, PyObject *arguments) {
    (void)module;
    request r;
    return read_request(arguments, &r) ? PyLong_FromVoidPtr(r.buffer ? off_current_home(r.buffer) : NULL) : NULL;
}

static PyObject *take_spare(PyObject *module, PyObject *arguments) {
    (void)module;
    request r;
    offrt_error err;
    if (!read_request(arguments, &r))
        return NULL;
    if (!r.buffer || !r.spare)
        return PyLong_FromLong(0);
    offrt_status status = off_find_second_home(r.rt, r.buffer, r.spare, &err);
    return status ? off_python_result(r.client, status, &err) : PyLong_FromVoidPtr(r.spare->region.address);
}

static PyObject *give_spare(PyObject *module, PyObject *arguments) {
    (void)module;
    request r;
    if (!read_request(arguments, &r))
        return NULL;
    if (r.spare && r.spare->size_bytes)
        off_homes_give(&r.rt->homes[OFF_TIER_HOST], r.spare);
    return Py_NewRef(Py_None);
}

static PyObject *change_home(PyObject *module, PyObject *arguments) {
    (void)module;
    request r;
    if (!read_request(arguments, &r))
        return NULL;
    if (!r.buffer || r.buffer->residency != OFF_AWAY || !r.spare || r.spare->size_bytes != r.buffer->home.size_bytes)
        return PyErr_Format(PyExc_ValueError, "the buffer is not away at a home like this one");
    PyThreadState *thread = PyEval_SaveThread();
    off_change_home(r.rt, r.buffer, r.spare);
    PyEval_RestoreThread(thread);
    return off_python_result(r.client, OFFRT_OK, NULL);
}

static PyObject *post_sign(PyObject *module, PyObject *engine) {
    (void)module;
    const offrt *rt = off_engine_runtime(engine, NULL);
    off_sign *sign = NULL;
    offrt_error err;
    offrt_status status = rt ? rt->device->ops->post_sign(rt->device, &sign, &err) : OFFRT_OK;
    if (!rt || status)
        return rt ? off_python_result(NULL, status, &err) : NULL;
    return Py_BuildValue("NN", PyLong_FromVoidPtr(rt->device), PyLong_FromVoidPtr(sign));
}

static PyObject *await_sign(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long addresses[2];
    if (!PyArg_ParseTuple(arguments, "(KK)", &addresses[0], &addresses[1]))
        return NULL;
    off_device *device = (off_device *)(uintptr_t)addresses[0];
    offrt_error err;
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status = device->ops->await_sign(device, (off_sign *)(uintptr_t)addresses[1], &err);
    PyEval_RestoreThread(thread);
    return off_python_result(NULL, status, &err);
}

static PyObject *swap_storages(PyObject *module, PyObject *pairs) {
    (void)module;
    PyObject *a, *b;
    Py_ssize_t count = PyList_Size(pairs);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "OO", &a, &b) || !off_storage_of(a) || !off_storage_of(b))
            return NULL;
        if (!off_number_of(off_storage_of(a)) || off_storage_of(a)->size_bytes != off_storage_of(b)->size_bytes)
            return Py_NewRef(Py_False);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "OO", &a, &b) || !off_unwatch(a) || !off_unwatch(b))
            return NULL;
        off_data_pointer kept = off_storage_of(a)->pointer;
        off_storage_of(a)->pointer = off_storage_of(b)->pointer;
        off_storage_of(b)->pointer = kept;
    }
    return count < 0 ? NULL : Py_NewRef(Py_True);
}

PyMethodDef off_host_early_functions[] = {
    {"host_is_due", host_is_due, METH_VARARGS, NULL},
    {"current_home", current_home, METH_VARARGS, NULL},
    {"post_sign", post_sign, METH_O, NULL},
    {"await_sign", await_sign, METH_VARARGS, NULL},
    {"swap_storages", swap_storages, METH_O, NULL},
    {"take_spare", take_spare, METH_VARARGS, NULL},
    {"give_spare", give_spare, METH_VARARGS, NULL},
    {"change_home", change_home, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
