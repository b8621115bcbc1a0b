/* _native.Engine: a runtime that runs a plan or, with a recorder, records. The caller keeps calls from overlapping.
 * Whatever can wait for a copy runs without the GIL. */
#include "runtime/binding/engine.h"

#include "runtime/binding/far.h"
#include "runtime/binding/objects.h"
#include "runtime/devices/spill_file.h"

void off_engine_mind_homes(const engine *self) {
    if (self->rt->homes[OFF_TIER_DISK].size_bytes || self->rt->origin_bytes) {
        off_sweeper_alert(self->sweeper);
        off_spill_forget_copies();
    }
}

static offrt_status open_parts(engine *self, const offrt_options *options, bool script_profiles, offrt_error *err) {
    bool cuda = options->gpu >= 0;
    if (options->plan_path) {
        OFF_TRY(offrt_open(options, &self->rt, err));
    } else {
        OFF_TRY(off_runtime_open_frugal(options, cuda ? OFF_DEVICE_CUDA : OFF_DEVICE_CPU, &self->rt, err));
        OFF_TRY(off_engine_new_recorder(self, &(int){0}, err));
        OFF_TRY(off_recorder_resume(self->recorder = *self->recorders.items, script_profiles, err));
    }
    self->rt->witness = off_python_witness;
    if (!cuda)
        OFF_TRY(off_sweeper_start(self->rt->device, &self->sweeper, err));
    off_engine_mind_homes(self);
    return OFFRT_OK;
}

static void close_parts(engine *self) {
    off_sweeper_stop(self->sweeper);
    while (self->recorders.count)
        off_recorder_close(self->recorders.items[--self->recorders.count]);
    free(self->recorders.items);
    memset(&self->recorders, 0, sizeof self->recorders);
    offrt_close(self->rt);
    self->sweeper = NULL;
    self->recorder = NULL;
    self->rt = NULL;
}

/* An engine that is never closed is never freed: tensors may point into its homes until the process ends. */
static int engine_init(engine *self, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    offrt_options options = {.struct_size = sizeof options};
    int strict, script_profiles;
    if (!PyArg_ParseTuple(arguments, "Oiz#z#pp", &self->client.device, &options.gpu, &options.plan_path,
                          &(Py_ssize_t){0}, &options.spill_dir, &(Py_ssize_t){0}, &strict, &script_profiles))
        return -1;
    options.strict = strict;
    options.catches_accesses = off_can_lend();
    off_python_client_attach(&self->client, &options);
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = open_parts(self, &options, script_profiles, &err));
    if (status != OFFRT_OK) {
        close_parts(self);
        off_python_result(NULL, status, &err);
        return -1;
    }
    Py_INCREF(self->client.device);
    Py_INCREF((PyObject *)self);
    return 0;
}

bool off_engine_is_open(const engine *self) {
    return self->rt || PyErr_Format(off_python_error, "the runtime has been closed");
}

offrt *off_engine_runtime(PyObject *object, off_python_client **client) {
    engine *self = (engine *)object;
    if (client)
        *client = &self->client;
    return off_engine_is_open(self) ? self->rt : NULL;
}

bool off_engine_read_buffers(engine *self, PyObject *sequence) {
    if (!off_engine_is_open(self))
        return false;
    self->buffers.count = 0;
    for (Py_ssize_t i = 0, count = sequence ? PySequence_Size(sequence) : 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        if (item && !PyObject_TypeCheck(item, off_types.block))
            PyErr_SetString(PyExc_TypeError, "buffers are needed");
        else if (item && ((off_block *)item)->handle && !OFF_PUSH(self->buffers, ((off_block *)item)->handle))
            PyErr_NoMemory();
        Py_XDECREF(item);
    }
    return !PyErr_Occurred();
}

bool off_engine_add(engine *self, off_block *block) {
    if (!off_engine_is_open(self))
        return false;
    offrt_error err;
    offrt_status status = offrt_add(self->rt, block->kind, (char *)(uintptr_t)block->address - block->skew_bytes,
                                    block->skew_bytes + block->size_bytes, block, &block->handle, &err);
    if (status == OFFRT_OK)
        Py_INCREF((PyObject *)block);
    return off_succeeded(off_python_result(NULL, status, &err));
}

static PyObject *engine_name(engine *self, PyObject *arguments) {
    unsigned long long handle;
    const char *name;
    if (!off_engine_is_open(self) || !PyArg_ParseTuple(arguments, "Ks", &handle, &name))
        return NULL;
    offrt_buffer *buffer = (offrt_buffer *)(uintptr_t)handle;
    offrt_error err;
    offrt_status status = self->recorder ? off_recorder_name(self->recorder, buffer, name, &err)
                                         : offrt_name(self->rt, buffer, name, &err);
    return off_python_result(NULL, status, &err);
}

bool off_engine_remove(engine *self, off_block *block) {
    offrt_buffer *buffer = block->handle;
    if (!buffer || !off_engine_is_open(self))
        return !buffer;
    block->handle = NULL;
    if (self->recorder)
        off_recorder_forget(self->recorder, buffer);
    if (buffer->transfer)
        WITHOUT_GIL(offrt_remove(self->rt, buffer));
    else
        offrt_remove(self->rt, buffer);
    Py_DECREF((PyObject *)block);
    return off_succeeded(off_python_result(&self->client, OFFRT_OK, NULL));
}

static offrt_status tick(engine *self, offrt_tick_kind kind, const char *label, offrt_error *err) {
    if (self->recorder)
        return off_recorder_tick(self->recorder, kind, label, self->buffers.items, self->buffers.count, err);
    return offrt_tick(self->rt, kind, label, self->buffers.items, self->buffers.count, err);
}

bool off_engine_tick(engine *self, int kind, const char *label, PyObject *uses, int64_t input_bytes) {
    if (!off_engine_read_buffers(self, uses))
        return false;
    offrt_set_input(self->rt, input_bytes);
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = tick(self, kind, label, &err));
    off_engine_mind_homes(self);
    return off_succeeded(off_python_result(&self->client, status, &err));
}

static PyObject *engine_may_overlap(engine *self, PyObject *arguments) {
    int kind, open_ticks;
    const char *label;
    if (!PyArg_ParseTuple(arguments, "isi", &kind, &label, &open_ticks))
        return NULL;
    return PyBool_FromLong(self->rt && off_schedule_may_overlap(self->rt, (offrt_tick_kind)kind, label, open_ticks));
}

static PyObject *engine_guard_unseen(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_schedule_guard_unseen(self->rt, &err));
    off_engine_mind_homes(self);
    return off_python_result(&self->client, status, &err);
}

unsigned off_engine_wants(const engine *self) {
    return self->recorder ? off_recorder_wants(self->recorder) : self->rt ? off_schedule_wants(self->rt) : 0;
}

static PyObject *engine_wants(engine *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromUnsignedLong(off_engine_wants(self));
}

static PyObject *engine_saves_in_backward(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(self->rt && (self->recorder || self->rt->schedule.saves_in_backward));
}

static PyObject *engine_set_recipe(engine *self, PyObject *sources) {
    if (!off_engine_read_buffers(self, sources))
        return NULL;
    offrt_error err;
    offrt_status status = offrt_set_recipe(self->rt, self->rt->fresh, self->buffers.items, self->buffers.count, &err);
    return off_python_result(NULL, status, &err);
}

static PyObject *engine_set_stream(engine *self, PyObject *stream) {
    void *handle = PyLong_AsVoidPtr(stream);
    offrt_error err;
    return PyErr_Occurred() || !off_engine_is_open(self)
               ? NULL
               : off_python_result(NULL, offrt_set_stream(self->rt, handle, &err), &err);
}

static PyObject *engine_make_room(engine *self, PyObject *keep) {
    if (!off_engine_read_buffers(self, keep))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = offrt_make_room(self->rt, self->buffers.items, self->buffers.count, &err));
    off_engine_mind_homes(self);
    return off_python_result(&self->client, status, &err);
}

static PyObject *engine_relieve(engine *self, PyObject *lack) {
    int64_t lack_bytes = PyLong_AsLongLong(lack);
    if (PyErr_Occurred() || !off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_guard_relieve(self->rt, lack_bytes, &err));
    return off_python_result(&self->client, status, &err);
}

static PyObject *engine_idle_bytes(engine *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromLongLong(self->rt ? off_guard_idle_bytes(self->rt) : 0);
}

static PyObject *engine_keep_timeline(engine *self, PyObject *unused) {
    (void)unused;
    offrt_error err;
    return off_engine_is_open(self) ? off_python_result(NULL, offrt_keep_timeline(self->rt, &err), &err) : NULL;
}

static PyObject *engine_stats(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    char *text = offrt_stats(self->rt);
    PyObject *none = off_python_result(&self->client, OFFRT_OK, NULL);
    PyObject *result = !none ? NULL : text ? PyUnicode_FromString(text) : PyErr_NoMemory();
    Py_XDECREF(none);
    free(text);
    return result;
}

static PyObject *device_bytes(engine *self, bool free_too) {
    if (!off_engine_is_open(self))
        return NULL;
    off_device_info info;
    offrt_error err;
    offrt_status status = self->rt->device->ops->info(self->rt->device, &info, &err);
    return status == OFFRT_OK ? PyLong_FromLongLong(info.process_bytes + (free_too ? info.free_bytes : 0))
                              : off_python_result(NULL, status, &err);
}

static PyObject *engine_process_bytes(engine *self, PyObject *unused) {
    (void)unused;
    return device_bytes(self, false);
}

static PyObject *engine_usable_bytes(engine *self, PyObject *unused) {
    (void)unused;
    return device_bytes(self, true);
}

static PyObject *engine_set_host_limit(engine *self, PyObject *bytes) {
    int64_t limit_bytes = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred() || !off_engine_is_open(self))
        return NULL;
    self->rt->host_limit_bytes = limit_bytes;
    return Py_BuildValue("");
}

static PyObject *engine_drain(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_runtime_drain(self->rt, &err));
    return off_python_result(&self->client, status, &err);
}

static PyObject *engine_restore(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = offrt_restore(self->rt, &err));
    return off_python_result(&self->client, status == OFFRT_CLIENT ? OFFRT_OK : status, &err);
}

static PyObject *engine_close(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    WITHOUT_GIL(close_parts(self));
    free(self->buffers.items);
    memset(&self->buffers, 0, sizeof self->buffers);
    PyObject *result = off_python_result(&self->client, OFFRT_OK, NULL);
    Py_CLEAR(self->client.device);
    Py_DECREF((PyObject *)self);
    return result;
}

#define ENTRY(name, flags) {#name, (PyCFunction)off_engine_##name, flags, NULL},

static PyMethodDef methods[] = {
    {"name", (PyCFunction)engine_name, METH_VARARGS, NULL},
    {"saves_in_backward", (PyCFunction)engine_saves_in_backward, METH_NOARGS, NULL},
    {"may_overlap", (PyCFunction)engine_may_overlap, METH_VARARGS, NULL},
    {"guard_unseen", (PyCFunction)engine_guard_unseen, METH_NOARGS, NULL},
    {"wants", (PyCFunction)engine_wants, METH_NOARGS, NULL},
    {"set_recipe", (PyCFunction)engine_set_recipe, METH_O, NULL},
    {"set_stream", (PyCFunction)engine_set_stream, METH_O, NULL},
    {"make_room", (PyCFunction)engine_make_room, METH_O, NULL},
    {"relieve", (PyCFunction)engine_relieve, METH_O, NULL},
    {"idle_bytes", (PyCFunction)engine_idle_bytes, METH_NOARGS, NULL},
    {"keep_timeline", (PyCFunction)engine_keep_timeline, METH_NOARGS, NULL},
    {"stats", (PyCFunction)engine_stats, METH_NOARGS, NULL},
    {"process_bytes", (PyCFunction)engine_process_bytes, METH_NOARGS, NULL},
    {"drain", (PyCFunction)engine_drain, METH_NOARGS, NULL},
    {"restore", (PyCFunction)engine_restore, METH_NOARGS, NULL},
    {"close", (PyCFunction)engine_close, METH_NOARGS, NULL},
    {"usable_bytes", (PyCFunction)engine_usable_bytes, METH_NOARGS, NULL},
    {"set_host_limit", (PyCFunction)engine_set_host_limit, METH_O, NULL},
    OFF_RECORDING_METHODS(ENTRY) OFF_PLAN_METHODS(ENTRY) OFF_EARLY_METHODS(ENTRY){NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_init, (void *)engine_init}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec off_engine_spec = {"offplan._native.Engine", sizeof(engine), 0, Py_TPFLAGS_DEFAULT, slots};
