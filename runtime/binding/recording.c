/* The methods of _native.Engine that only a recording calls. */
#include "runtime/binding/engine.h"

#include "profiler/store/ranks.h"
#include "runtime/binding/objects.h"

offrt_status off_engine_new_recorder(engine *self, int *number, offrt_error *err) {
    *number = (int)self->recorders.count;
    if (!OFF_PUSH(self->recorders, NULL))
        return off_no_memory(err);
    return off_recorder_open(self->rt, off_python_sample, &self->findings, &self->recorders.items[*number], err);
}

/* NULL with an exception raised. */
static off_recorder *recorder_at(const engine *self, long number) {
    if (PyErr_Occurred() || !off_engine_is_open(self))
        return NULL;
    off_recorder *found = number >= 0 && (size_t)number < self->recorders.count ? self->recorders.items[number] : NULL;
    if (!found)
        PyErr_Format(PyExc_ValueError, "there is no recorder %ld", number);
    return found;
}

PyObject *off_engine_open_recorder(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    int number;
    offrt_error err;
    offrt_status status = off_engine_new_recorder(self, &number, &err);
    return status == OFFRT_OK ? PyLong_FromLong(number) : off_python_result(NULL, status, &err);
}

PyObject *off_engine_resume_recorder(engine *self, PyObject *arguments) {
    int number, script_profiles;
    off_recorder *next =
        PyArg_ParseTuple(arguments, "ip", &number, &script_profiles) ? recorder_at(self, number) : NULL;
    if (!next)
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_recorder_resume(next, script_profiles, &err));
    self->recorder = status == OFFRT_OK ? next : self->recorder;
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_suspend_recorder(engine *self, PyObject *unused) {
    (void)unused;
    offrt_error err;
    offrt_status status = OFFRT_OK;
    if (self->recorder)
        WITHOUT_GIL(status = off_recorder_suspend(self->recorder, &err));
    self->recorder = NULL;
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_close_recorder(engine *self, PyObject *argument) {
    long number = PyLong_AsLong(argument);
    off_recorder *recorder = recorder_at(self, number);
    if (!recorder)
        return NULL;
    self->recorders.items[number] = NULL;
    self->recorder = self->recorder == recorder ? NULL : self->recorder;
    WITHOUT_GIL(off_recorder_close(recorder));
    return off_python_result(&self->client, OFFRT_OK, NULL);
}

PyObject *off_engine_recorded(engine *self, PyObject *number) {
    const off_recorder *recorder = recorder_at(self, PyLong_AsLong(number));
    if (!recorder)
        return NULL;
    off_recorded summary = off_recorder_summary(recorder);
    return Py_BuildValue("iLN", summary.steps, (long long)summary.plain_bytes,
                         PyBool_FromLong(off_recorder_can_resume(recorder)));
}

PyObject *off_engine_set_room(engine *self, PyObject *bytes) {
    int64_t limit_bytes = PyLong_AsLongLong(bytes);
    if (self->recorder && !PyErr_Occurred())
        off_recorder_set_room(self->recorder, limit_bytes);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

PyObject *off_engine_hurry(engine *self, PyObject *unused) {
    (void)unused;
    if (self->recorder)
        off_recorder_hurry(self->recorder);
    return Py_BuildValue("");
}

PyObject *off_engine_is_recording(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(self->recorder != NULL);
}

PyObject *off_engine_touch(engine *self, PyObject *sequence) {
    if (!off_engine_read_buffers(self, sequence))
        return NULL;
    for (size_t i = 0; self->recorder && i < self->buffers.count; i++)
        off_recorder_touch(self->recorder, self->buffers.items[i]);
    return Py_BuildValue("");
}

PyObject *off_engine_begin_trial(engine *self, PyObject *arguments) {
    PyObject *sources;
    int lead_ticks;
    if (!PyArg_ParseTuple(arguments, "Oi", &sources, &lead_ticks) || !off_engine_read_buffers(self, sources))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(
        status = off_recorder_begin_trial(self->recorder, self->buffers.items, self->buffers.count, lead_ticks, &err));
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_end_trial(engine *self, PyObject *unused) {
    (void)unused;
    offrt_error err;
    return off_engine_is_open(self)
               ? off_python_result(&self->client, off_recorder_end_trial(self->recorder, &err), &err)
               : NULL;
}

PyObject *off_engine_confirm_trials(engine *self, PyObject *sequence) {
    if (!off_engine_read_buffers(self, sequence))
        return NULL;
    for (size_t i = 0; self->recorder && i < self->buffers.count; i++)
        off_recorder_confirm_trial(self->recorder, self->buffers.items[i]);
    return Py_BuildValue("");
}

PyObject *off_engine_note_result(engine *self, PyObject *size) {
    int64_t size_bytes = PyLong_AsLongLong(size);
    return PyErr_Occurred()
               ? NULL
               : PyLong_FromLong(self->recorder ? off_recorder_note_result(self->recorder, size_bytes) : -1);
}

PyObject *off_engine_note_repeat(engine *self, PyObject *arguments) {
    int number, the_same;
    if (!PyArg_ParseTuple(arguments, "ip", &number, &the_same))
        return NULL;
    if (self->recorder)
        off_recorder_note_repeat(self->recorder, number, the_same);
    return Py_BuildValue("");
}

static void meet(void *callable) {
    PyGILState_STATE state = PyGILState_Ensure();
    /* An exception, such as Ctrl-C, stays raised until the calibration has ended. */
    Py_XDECREF(PyErr_Occurred() ? NULL : PyObject_CallNoArgs(callable));
    PyGILState_Release(state);
}

/* Leaves `rank` zero for None. */
static bool read_rank(PyObject *facts, off_rank *rank, off_company *company) {
    PyObject *callable;
    long long bucket_bytes, gathered_bytes;
    if (facts == Py_None)
        return true;
    if (!PyArg_ParseTuple(facts, "iiiLLO", &rank->rank, &rank->world_size, &rank->local_ranks, &bucket_bytes,
                          &gathered_bytes, &callable))
        return false;
    rank->bucket_bytes = bucket_bytes;
    rank->gathered_bytes = gathered_bytes;
    *company = (off_company){meet, callable, rank->local_ranks - 1};
    return true;
}

static PyObject *write_profile(engine *self, off_profile *profile, PyObject *candidates, off_rank rank,
                               const char *path) {
    offrt_error err;
    if (!off_python_candidates(candidates, profile))
        return NULL;
    offrt_status status = rank.world_size ? off_ranks_describe(profile, rank, &err) : OFFRT_OK;
    if (status == OFFRT_OK)
        WITHOUT_GIL(status = off_profile_write(profile, path, &err));
    return off_python_result(NULL, status, &err);
}

static bool finish(engine *self, off_recorder *recorder, off_profile_request request, off_profile *profile) {
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_recorder_finish(recorder, request, profile, &err));
    self->recorder = self->recorder == recorder ? NULL : self->recorder;
    return !PyErr_Occurred() && off_succeeded(off_python_result(&self->client, status, &err));
}

PyObject *off_engine_write_profile(engine *self, PyObject *arguments) {
    const char *path;
    PyObject *description, *candidates, *facts, *result = NULL;
    int number = 0, may_spare_disk = false;
    long long input_bytes = 0;
    bool parsed = PyArg_ParseTuple(arguments, "yOOO|iLp", &path, &description, &candidates, &facts, &number,
                                   &input_bytes, &may_spare_disk);
    off_recorder *recorder = parsed ? recorder_at(self, number) : NULL;
    off_profile_request request = {.input_bytes = input_bytes, .may_spare_disk = may_spare_disk};
    off_profile profile = {0};
    off_rank rank = {0};
    if (recorder && read_rank(facts, &rank, &request.company) && off_python_describe(description, &profile) &&
        finish(self, recorder, request, &profile))
        result = write_profile(self, &profile, candidates, rank, path);
    off_profile_free(&profile);
    return result;
}
