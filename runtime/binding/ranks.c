/* The functions that only a rank of a data-parallel job needs. */
#include "runtime/binding/engine.h"

#include "runtime/core/ranks.h"

static PyObject *follow_busiest_rank(PyObject *module, PyObject *object) {
    (void)module;
    offrt *rt = off_engine_runtime(object, NULL);
    if (rt)
        off_follow_busiest_rank(rt);
    return rt ? Py_NewRef(Py_None) : NULL;
}

static PyObject *bring_in(PyObject *module, PyObject *arguments) {
    (void)module;
    engine *self;
    PyObject *buffers;
    long long room_bytes;
    if (!PyArg_ParseTuple(arguments, "OOL", &self, &buffers, &room_bytes) || !off_engine_read_buffers(self, buffers))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_bring_in(self->rt, self->buffers.items, self->buffers.count, room_bytes, &err));
    off_engine_mind_homes(self);
    return off_python_result(&self->client, status, &err);
}

static PyObject *share_host(PyObject *module, PyObject *arguments) {
    (void)module;
    engine *self;
    int local_ranks;
    if (!PyArg_ParseTuple(arguments, "Oi", &self, &local_ranks) || !off_engine_is_open(self))
        return NULL;
    off_share_host(self->rt, local_ranks);
    return Py_BuildValue("");
}

PyMethodDef off_rank_functions[] = {
    {"bring_in", bring_in, METH_VARARGS, NULL},
    {"follow_busiest_rank", follow_busiest_rank, METH_O, NULL},
    {"share_host", share_host, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
