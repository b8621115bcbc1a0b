/* The methods of _native.Engine that change the plan in force, or ask about it. */
#include "runtime/binding/engine.h"

PyObject *off_engine_add_plan(engine *self, PyObject *path) {
    const char *name = off_engine_is_open(self) ? PyBytes_AsString(path) : NULL;
    if (!name)
        return NULL;
    offrt_error err;
    offrt_status status;
    int32_t number;
    WITHOUT_GIL(status = off_shelf_add(self->rt, name, &number, &err));
    off_engine_mind_homes(self);
    if (status != OFFRT_OK)
        return off_python_result(NULL, status, &err);
    const off_plan *plan = &self->rt->shelf.items[number].plan;
    return Py_BuildValue("iLLLL", number, (long long)plan->limit_bytes, (long long)off_plan_peak_bytes(plan),
                         (long long)plan->step.base_bytes, (long long)plan->step.slack_bytes);
}

static bool is_shelved(const engine *self, long number) {
    const offrt *rt = self->rt;
    if (PyErr_Occurred() || !off_engine_is_open(self))
        return false;
    return (number >= 0 && (size_t)number < rt->shelf.count && rt->shelf.items[number].plan.step.tick_count) ||
           PyErr_Format(PyExc_ValueError, "there is no plan %ld on the shelf", number);
}

PyObject *off_engine_use_plan(engine *self, PyObject *arguments) {
    int number, visits;
    if (!PyArg_ParseTuple(arguments, "ip", &number, &visits) || !off_engine_is_open(self) ||
        (number != OFF_NO_PLAN && number != self->rt->in_force && !is_shelved(self, number)))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_shelf_use(self->rt, number, visits, &err));
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_remove_plan(engine *self, PyObject *argument) {
    long number = PyLong_AsLong(argument);
    if (!is_shelved(self, number))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_shelf_remove(self->rt, (int32_t)number, &err));
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_expects(engine *self, PyObject *arguments) {
    int kind;
    const char *label;
    if (!PyArg_ParseTuple(arguments, "is", &kind, &label))
        return NULL;
    return PyBool_FromLong(self->rt && off_schedule_expects(self->rt, (offrt_tick_kind)kind, label));
}

PyObject *off_engine_repeat_step(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    self->rt->progress.repeats = true;
    return Py_BuildValue("");
}

PyObject *off_engine_progress(engine *self, PyObject *unused) {
    (void)unused;
    const off_progress *at = off_engine_is_open(self) ? &self->rt->progress : NULL;
    return at ? Py_BuildValue("iN", at->passes, PyBool_FromLong(at->in_backward)) : NULL;
}

PyObject *off_engine_departures(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    long long counts[2] = {0};
    for (int cause = 0; cause < OFF_RECORDED_ANEW; cause++)
        counts[cause > OFF_MORE_MEMORY] += self->rt->stats.departures[cause];
    return Py_BuildValue("LL", counts[0], counts[1]);
}

PyObject *off_engine_count_as_recorded(engine *self, PyObject *unused) {
    (void)unused;
    if (!off_engine_is_open(self))
        return NULL;
    off_note_departure(self->rt, OFF_RECORDED_ANEW, NULL);
    return Py_BuildValue("");
}

PyObject *off_engine_set_plan(engine *self, PyObject *path) {
    const char *name = off_engine_is_open(self) ? PyBytes_AsString(path) : NULL;
    if (!name)
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = offrt_set_plan(self->rt, name, &err));
    off_engine_mind_homes(self);
    return off_python_result(&self->client, status, &err);
}

PyObject *off_engine_has_recipes(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(
        self->rt && (self->rt->schedule.has_recipes || (self->rt->other && self->rt->other->schedule.has_recipes)));
}

PyObject *off_engine_has_fallback(engine *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(self->rt && self->rt->other);
}

PyObject *off_engine_fall_back(engine *self, PyObject *wanted) {
    if (!off_engine_is_open(self))
        return NULL;
    offrt_error err;
    offrt_status status;
    WITHOUT_GIL(status = off_shelf_fall_back(self->rt, wanted == Py_True, &err));
    return off_python_result(&self->client, status, &err);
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

PyObject *off_engine_planned_labels(engine *self, PyObject *kind) {
    return labels_of(self, kind, false);
}

PyObject *off_engine_silent_labels(engine *self, PyObject *kind) {
    return labels_of(self, kind, true);
}

PyObject *off_engine_check_model(engine *self, PyObject *lines) {
    off_step model = {0};
    offrt_error err;
    PyObject *result = NULL;
    if (off_engine_is_open(self) && off_python_strings(lines, &model.model, &model.model_count))
        result = off_python_result(
            NULL, offrt_check_model(self->rt, (const char *const *)model.model, (size_t)model.model_count, &err), &err);
    off_step_free(&model);
    return result;
}

PyObject *off_engine_planned_model(engine *self, PyObject *unused) {
    (void)unused;
    PyObject *lines = off_engine_is_open(self) ? PyList_New(0) : NULL;
    for (int32_t m = 0; lines && m < self->rt->plan.step.model_count; m++)
        lines = off_python_appended(lines, PyUnicode_FromString(self->rt->plan.step.model[m]));
    return lines;
}

PyObject *off_engine_planned_names(engine *self, PyObject *arguments) {
    int wanted, only_used = false;
    bool ready = PyArg_ParseTuple(arguments, "i|p", &wanted, &only_used) && off_engine_is_open(self);
    PyObject *names = ready ? PyList_New(0) : NULL;
    for (int32_t b = 0; names && b < self->rt->plan.step.buffer_count; b++)
        if ((int)self->rt->plan.step.buffers[b].kind == wanted &&
            (!only_used || self->rt->plan.step.buffers[b].use_count))
            names = off_python_appended(names, PyUnicode_FromString(self->rt->plan.step.buffers[b].name));
    return names;
}
