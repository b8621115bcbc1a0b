/* _native.Engine: a runtime that runs a plan or, with a recorder, records. The caller keeps calls from overlapping.
 * Whatever can wait for a copy runs without the GIL. */
#include "runtime/binding/engine.h"

#include "runtime/binding/objects.h"
#include "runtime/devices/spill_file.h"

void off_engine_mind_homes(const engine *self) {
    if (self->rt->homes[OFF_TIER_DISK].size_bytes) {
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
        OFF_TRY(off_recorder_open(self->rt, off_python_sample, script_profiles, &self->recorder, err));
    }
    self->rt->witness = off_python_witness;
    if (!cuda)
        OFF_TRY(off_sweeper_start(self->rt->device, &self->sweeper, err));
    off_engine_mind_homes(self);
    return OFFRT_OK;
}

static void close_parts(engine *self) {
    off_sweeper_stop(self->sweeper);
    off_recorder_close(self->recorder);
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

static PyObject *engine_set_plan(engine *self, PyObject *path) {
    const char *name = off_engine_is_open(self) ? PyBytes_AsString(path) : NULL;
    if (!name)
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = offrt_set_plan(self->rt, name, &err));
    off_engine_mind_homes(self);
    return off_python_result(&self->client, status, &err);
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

static PyObject *engine_has_recipes(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(self->rt && self->rt->schedule.has_recipes);
}

static PyObject *engine_saves_in_backward(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(self->rt && (self->recorder || self->rt->schedule.saves_in_backward));
}

static PyObject *labels_of(engine *self, PyObject *kind, bool only_silent) {
    long wanted = PyLong_AsLong(kind);
    PyObject *labels = PyErr_Occurred() || !off_engine_is_open(self) ? NULL : PySet_New(NULL);
    for (int32_t t = 0; labels && t < self->rt->plan.step.tick_count; t++) {
        const off_tick *at = &self->rt->plan.step.ticks[t];
        if (at->kind != wanted || (only_silent && !self->rt->schedule.silent[t]))
            continue;
        PyObject *label = PyUnicode_FromString(at->label);
        if (!label || PySet_Add(labels, label) < 0)
            Py_CLEAR(labels);
        Py_XDECREF(label);
    }
    return labels;
}

static PyObject *engine_planned_labels(engine *self, PyObject *kind) {
    return labels_of(self, kind, false);
}

static PyObject *engine_silent_labels(engine *self, PyObject *kind) {
    return labels_of(self, kind, true);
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

static PyObject *engine_check_model(engine *self, PyObject *lines) {
    off_step model = {0};
    offrt_error err;
    PyObject *result = NULL;
    if (off_engine_is_open(self) && off_python_strings(lines, &model.model, &model.model_count))
        result = off_python_result(
            NULL, offrt_check_model(self->rt, (const char *const *)model.model, (size_t)model.model_count, &err), &err);
    off_step_free(&model);
    return result;
}

static PyObject *engine_planned_model(engine *self, PyObject *unused) {
    (void)unused;
    PyObject *lines = off_engine_is_open(self) ? PyList_New(0) : NULL;
    for (int32_t m = 0; lines && m < self->rt->plan.step.model_count; m++)
        lines = off_python_appended(lines, PyUnicode_FromString(self->rt->plan.step.model[m]));
    return lines;
}

static PyObject *engine_planned_names(engine *self, PyObject *kind) {
    long wanted = PyLong_AsLong(kind);
    PyObject *names = PyErr_Occurred() || !off_engine_is_open(self) ? NULL : PyList_New(0);
    for (int32_t b = 0; names && b < self->rt->plan.step.buffer_count; b++)
        if (self->rt->plan.step.buffers[b].kind == wanted)
            names = off_python_appended(names, PyUnicode_FromString(self->rt->plan.step.buffers[b].name));
    return names;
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

static PyObject *engine_process_bytes(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    off_device_info info;
    offrt_error err;
    offrt_status status = self->rt->device->ops->info(self->rt->device, &info, &err);
    return status == OFFRT_OK ? PyLong_FromLongLong(info.process_bytes) : off_python_result(NULL, status, &err);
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

static PyMethodDef methods[] = {
    {"name", (PyCFunction)engine_name, METH_VARARGS, NULL},
    {"set_plan", (PyCFunction)engine_set_plan, METH_O, NULL},
    {"saves_in_backward", (PyCFunction)engine_saves_in_backward, METH_NOARGS, NULL},
    {"has_recipes", (PyCFunction)engine_has_recipes, METH_NOARGS, NULL},
    {"may_overlap", (PyCFunction)engine_may_overlap, METH_VARARGS, NULL},
    {"guard_unseen", (PyCFunction)engine_guard_unseen, METH_NOARGS, NULL},
    {"wants", (PyCFunction)engine_wants, METH_NOARGS, NULL},
    {"silent_labels", (PyCFunction)engine_silent_labels, METH_O, NULL},
    {"set_recipe", (PyCFunction)engine_set_recipe, METH_O, NULL},
    {"begin_trial", (PyCFunction)off_engine_begin_trial, METH_VARARGS, NULL},
    {"end_trial", (PyCFunction)off_engine_end_trial, METH_NOARGS, NULL},
    {"confirm_trials", (PyCFunction)off_engine_confirm_trials, METH_O, NULL},
    {"set_stream", (PyCFunction)engine_set_stream, METH_O, NULL},
    {"make_room", (PyCFunction)engine_make_room, METH_O, NULL},
    {"relieve", (PyCFunction)engine_relieve, METH_O, NULL},
    {"idle_bytes", (PyCFunction)engine_idle_bytes, METH_NOARGS, NULL},
    {"touch", (PyCFunction)off_engine_touch, METH_O, NULL},
    {"check_model", (PyCFunction)engine_check_model, METH_O, NULL},
    {"planned_model", (PyCFunction)engine_planned_model, METH_NOARGS, NULL},
    {"planned_labels", (PyCFunction)engine_planned_labels, METH_O, NULL},
    {"planned_names", (PyCFunction)engine_planned_names, METH_O, NULL},
    {"write_profile", (PyCFunction)off_engine_write_profile, METH_VARARGS, NULL},
    {"keep_timeline", (PyCFunction)engine_keep_timeline, METH_NOARGS, NULL},
    {"stats", (PyCFunction)engine_stats, METH_NOARGS, NULL},
    {"process_bytes", (PyCFunction)engine_process_bytes, METH_NOARGS, NULL},
    {"drain", (PyCFunction)engine_drain, METH_NOARGS, NULL},
    {"restore", (PyCFunction)engine_restore, METH_NOARGS, NULL},
    {"close", (PyCFunction)engine_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_init, (void *)engine_init}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec off_engine_spec = {"offplan._native.Engine", sizeof(engine), 0, Py_TPFLAGS_DEFAULT, slots};
