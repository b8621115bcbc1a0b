/* What sleep and wake need from C. Each function takes an engine first. */
#include "runtime/binding/engine.h"

#include "runtime/core/sleep.h"

typedef offrt_status buffer_call(offrt *rt, offrt_buffer *const *buffers, size_t count, offrt_error *err);

/* The engine, with the buffers read into it. NULL with an exception raised. */
static engine *read_arguments(PyObject *arguments) {
    PyObject *self, *buffers;
    bool read = PyArg_ParseTuple(arguments, "OO", &self, &buffers) && off_engine_read_buffers((engine *)self, buffers);
    return read ? (engine *)self : NULL;
}

static int64_t moved_bytes(const offrt *rt) {
    int64_t bytes = 0;
    for (int kind = 0; kind < OFF_BUFFER_KINDS; kind++)
        bytes += rt->stats.moved_bytes[kind][OFF_OUT] + rt->stats.moved_bytes[kind][OFF_IN];
    return bytes;
}

/* Returns the size of the copies that the call has started. */
static PyObject *apply(buffer_call *call, engine *self) {
    if (!self)
        return NULL;
    int64_t before_bytes = moved_bytes(self->rt);
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = call(self->rt, self->buffers.items, self->buffers.count, &err));
    off_engine_mind_homes(self);
    PyObject *none = off_python_result(&self->client, status, &err);
    Py_XDECREF(none);
    return none ? PyLong_FromLongLong(moved_bytes(self->rt) - before_bytes) : NULL;
}

static PyObject *sleep_start(PyObject *module, PyObject *arguments) {
    (void)module;
    engine *self = read_arguments(arguments);
    offrt_error err;
    if (self && self->rt->device->kind == OFF_DEVICE_CPU && !self->sweeper &&
        off_sweeper_start(self->rt->device, &self->sweeper, &err) != OFFRT_OK)
        return off_python_result(NULL, err.status, &err);
    return apply(off_sleep_start, self);
}

static PyObject *sleep_finish(PyObject *module, PyObject *arguments) {
    (void)module;
    return apply(off_sleep_finish, read_arguments(arguments));
}

static PyObject *wake_start(PyObject *module, PyObject *arguments) {
    (void)module;
    return apply(off_wake_start, read_arguments(arguments));
}

static PyObject *wake_finish(PyObject *module, PyObject *arguments) {
    (void)module;
    return apply(off_wake_finish, read_arguments(arguments));
}

static PyObject *pause_serve(PyObject *module, PyObject *arguments) {
    (void)module;
    return apply(off_pause_serve, read_arguments(arguments));
}

static PyObject *pause_end(PyObject *module, PyObject *arguments) {
    (void)module;
    return apply(off_pause_end, read_arguments(arguments));
}

static PyObject *pause_begin(PyObject *module, PyObject *object) {
    (void)module;
    engine *self = (engine *)object;
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status = self->recorder ? off_recorder_pause(self->recorder, &err) : OFFRT_OK;
    off_pause_begin(self->rt);
    return off_python_result(&self->client, status, &err);
}

static PyObject *asleep_bytes(PyObject *module, PyObject *arguments) {
    (void)module;
    const engine *self = read_arguments(arguments);
    int64_t bytes = 0;
    for (size_t i = 0; self && i < self->buffers.count; i++)
        bytes += self->buffers.items[i]->asleep ? self->buffers.items[i]->size_bytes : 0;
    return self ? PyLong_FromLongLong(bytes) : NULL;
}

static offrt_status settle(off_device *device, offrt_error *err) {
    device->ops->drop_pages(device);
    return device->ops->synchronize(device, err);
}

static PyObject *synchronize(PyObject *module, PyObject *object) {
    (void)module;
    engine *self = (engine *)object;
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = settle(self->rt->device, &err));
    return off_python_result(NULL, status, &err);
}

static PyObject *stop_sweeping(PyObject *module, PyObject *object) {
    (void)module;
    engine *self = (engine *)object;
    WITHOUT_GIL(off_sweeper_stop(self->sweeper));
    self->sweeper = NULL;
    return Py_BuildValue("");
}

PyMethodDef off_sleep_functions[] = {
    {"sleep_start", sleep_start, METH_VARARGS, NULL},
    {"sleep_finish", sleep_finish, METH_VARARGS, NULL},
    {"wake_start", wake_start, METH_VARARGS, NULL},
    {"wake_finish", wake_finish, METH_VARARGS, NULL},
    {"pause_begin", pause_begin, METH_O, NULL},
    {"pause_serve", pause_serve, METH_VARARGS, NULL},
    {"pause_end", pause_end, METH_VARARGS, NULL},
    {"asleep_bytes", asleep_bytes, METH_VARARGS, NULL},
    {"synchronize", synchronize, METH_O, NULL},
    {"stop_sweeping", stop_sweeping, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
