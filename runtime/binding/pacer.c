/* The way into the engine. Ticks come from the thread that trains and from autograd's, which take turns. */
#include "runtime/binding/pacer.h"

#include "runtime/binding/gate.h"

typedef bool work(off_pacer *self, void *argument);

typedef struct tick {
    int kind;
    PyObject *label, *uses;
    long long input_bytes;
} tick;

void off_call_anyway(PyObject *object, PyObject *method, PyObject *argument) {
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    off_succeeded(PyObject_CallMethodObjArgs(object, method, argument, argument, argument, NULL));
    if (raised[0])
        PyErr_Restore(raised[0], raised[1], raised[2]);
}

static bool lock(const off_pacer *self) {
    if (off_is_true(OFF_CALL(self->lock, acquire, Py_False, NULL)))
        return true;
    off_gate_note_waiting(true);
    bool locked = !PyErr_Occurred() && off_succeeded(OFF_CALL(self->lock, acquire, NULL));
    off_gate_note_waiting(false);
    return locked;
}

static bool unlock(const off_pacer *self) {
    off_call_anyway(self->lock, off_words.release, NULL);
    return !PyErr_Occurred();
}

static bool is_on_known_stream(const off_pacer *self) {
    return self->gpu < 0 || (self->knows_stream && off_stream_of(self->gpu) == self->stream);
}

static bool follow_stream(off_pacer *self) {
    if (is_on_known_stream(self))
        return true;
    self->stream = off_stream_of(self->gpu);
    self->knows_stream = (char)off_succeeded(OFF_CALL(self->device, before_tick, off_pacer_engine(self), NULL));
    return self->knows_stream;
}

static void run_deferred(const off_pacer *self) {
    for (Py_ssize_t count; (count = PyList_Size(self->deferred)) > 0;) {
        PyObject *function = Py_NewRef(PyList_GetItem(self->deferred, count - 1));
        PyList_SetSlice(self->deferred, count - 1, count, NULL);
        off_call_anyway(function, off_words.__call__, NULL);
        Py_DECREF(function);
    }
}

static void run_inside(off_pacer *self, work *function, void *argument) {
    off_ledger *ledger = off_pacer_ledger(self);
    self->inside = true;
    off_hidden_calls++;
    off_gate_hold();
    if (follow_stream(self) && off_succeeded(OFF_CALL(self->unseen, __enter__, NULL))) {
        if (off_ledger_bury(ledger))
            function(self, argument);
        off_call_anyway(self->unseen, off_words.__exit__, Py_None);
    }
    self->failures += PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception);
    off_gate_release();
    off_hidden_calls--;
    self->inside = false;
    PyList_SetSlice(ledger->visited, 0, PY_SSIZE_T_MAX, NULL);
    run_deferred(self);
}

static bool guarded(off_pacer *self, work *function, void *argument) {
    if (!self->attached || self->capturing)
        return true;
    if (!lock(self))
        return false;
    if (!self->inside && self->attached)
        run_inside(self, function, argument);
    return unlock(self);
}

bool off_pacer_tell(const off_pacer *self, PyObject *event, PyObject *first, PyObject *second) {
    PyObject *listeners = PyObject_GetAttr(self->features, event);
    for (Py_ssize_t i = 0; listeners && !PyErr_Occurred() && i < PyTuple_Size(listeners); i++)
        off_succeeded(PyObject_CallFunctionObjArgs(PyTuple_GetItem(listeners, i), first, second, NULL));
    Py_XDECREF(listeners);
    return !PyErr_Occurred();
}

static bool run_python(off_pacer *self, void *arguments) {
    PyObject *rest = off_pacer_tell(self, off_words.before_moves, NULL, NULL)
                         ? PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX)
                         : NULL;
    PyObject *function = rest ? PyTuple_GetItem(arguments, 0) : NULL;
    bool done = function && off_succeeded(PyObject_CallObject(function, rest));
    Py_XDECREF(rest);
    return done;
}

static PyObject *call(off_pacer *self, PyObject *arguments) {
    return guarded(self, run_python, arguments) ? Py_NewRef(Py_None) : NULL;
}

static bool run_tick(off_pacer *self, void *argument) {
    const tick *at = argument;
    const char *label = PyUnicode_AsUTF8AndSize(at->label, NULL);
    if (!label || !off_engine_tick(off_pacer_engine(self), at->kind, label, at->uses, at->input_bytes))
        return false;
    bool needs_kept =
        PyDict_Size(off_pacer_ledger(self)->kept) && (off_engine_wants(off_pacer_engine(self)) & OFF_WANTS_EVERY_TICK);
    return !needs_kept || off_succeeded(OFF_CALL(self, guard_kept, NULL));
}

static bool begin_interval(off_pacer *self, PyObject *owned) {
    off_put(&self->owned, owned ? PySequence_List(owned) : PyList_New(0));
    off_put(&self->operands, PyList_New(0));
    return self->owned && self->operands;
}

static bool report(off_pacer *self, tick at) {
    bool owns = at.kind == OFFRT_TICK_FORWARD || at.kind == OFFRT_TICK_ENTER || at.kind == OFFRT_TICK_OPERATION;
    if (at.kind != OFFRT_TICK_SAVE && at.kind != OFFRT_TICK_UNPACK && !begin_interval(self, owns ? at.uses : NULL))
        return false;
    off_pacer_ledger(self)->clock++;
    return guarded(self, run_tick, &at);
}

bool off_pacer_tick(off_pacer *self, int kind, PyObject *label, PyObject *uses, int64_t input_bytes) {
    if (self->paused && !off_pacer_tell(self, off_words.on_resume, NULL, NULL))
        return false;
    if (!off_is_true(PyObject_GetAttr(self->features, off_words.around_tick)))
        return !PyErr_Occurred() && report(self, (tick){kind, label, uses, input_bytes});
    return off_succeeded(PyObject_CallMethod((PyObject *)self, "tick_through_features", "iONL", kind, label,
                                             uses ? Py_NewRef(uses) : PyTuple_New(0), (long long)input_bytes));
}

static bool read_tick(PyObject *arguments, tick *at) {
    *at = (tick){0};
    return PyArg_ParseTuple(arguments, "iU|OL", &at->kind, &at->label, &at->uses, &at->input_bytes);
}

static PyObject *tick_method(off_pacer *self, PyObject *arguments) {
    tick at;
    bool done = read_tick(arguments, &at) && off_pacer_tick(self, at.kind, at.label, at.uses, at.input_bytes);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *report_method(off_pacer *self, PyObject *arguments) {
    tick at;
    return read_tick(arguments, &at) && report(self, at) ? Py_NewRef(Py_None) : NULL;
}

bool off_pacer_attends(const off_pacer *self) {
    return self->attached && !self->inside && !self->capturing && !self->paused && !off_is_tracing() &&
           (PyThread_get_thread_ident() == off_pacer_ledger(self)->thread || off_in_backward());
}

static PyObject *attends(off_pacer *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(off_pacer_attends(self));
}

bool off_pacer_passes_over(off_pacer *self, int kind, PyObject *label) {
    PyObject *labels = PyList_GetItem(self->silent, kind);
    if (!labels || PySet_Contains(labels, label) != 1 ||
        (off_engine_wants(off_pacer_engine(self)) & OFF_WANTS_EVERY_TICK))
        return false;
    off_pacer_ledger(self)->clock++;
    return begin_interval(self, NULL);
}

static PyObject *passes_over(off_pacer *self, PyObject *arguments) {
    tick at;
    bool answer = read_tick(arguments, &at) && off_pacer_passes_over(self, at.kind, at.label);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(answer);
}

/* It keeps the GIL throughout, and so needs no lock while no other call is under way. */
bool off_pacer_passes_quietly(off_pacer *self, int kind, PyObject *label, const off_block *buffer,
                              int64_t fresh_bytes) {
    off_ledger *ledger = off_pacer_ledger(self);
    bool may_pass = self->attached && !self->inside && !self->capturing && !self->paused && !(buffer && buffer->away) &&
                    !off_pacer_engine(self)->busy && !PyList_Size(ledger->deaths) && is_on_known_stream(self);
    const char *text = may_pass ? PyUnicode_AsUTF8AndSize(label, NULL) : NULL;
    bool quiet =
        text && off_schedule_pass_quietly(off_pacer_engine(self)->rt, (offrt_tick_kind)kind, text, fresh_bytes);
    ledger->clock += quiet;
    return quiet;
}

PyObject *off_pacer_adopt(off_pacer *self, PyObject *tensor, int kind, PyObject *name) {
    if (!lock(self))
        return NULL;
    bool in_reach = self->attached && !self->inside && !self->capturing;
    PyObject *buffer = in_reach ? off_ledger_adopt(off_pacer_ledger(self), tensor, kind, name) : Py_NewRef(Py_None);
    if (!unlock(self))
        Py_CLEAR(buffer);
    return buffer;
}

static PyObject *adopt(off_pacer *self, PyObject *arguments) {
    PyObject *tensor, *name = Py_None;
    int kind;
    return PyArg_ParseTuple(arguments, "Oi|O", &tensor, &kind, &name) ? off_pacer_adopt(self, tensor, kind, name)
                                                                      : NULL;
}

static int initialize(off_pacer *self, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *given[5];
    if (!PyArg_ParseTuple(arguments, "O!OOOO!i", off_types.ledger, &given[0], &given[1], &given[2], &given[3],
                          &PyDict_Type, &given[4], &self->gpu) ||
        (self->gpu >= 0 && !off_find_streams()))
        return -1;
    PyObject **fields[] = {&self->buffers, &self->device, &self->features, &self->lock, &self->names};
    for (size_t i = 0; i < OFF_COUNT(fields); i++)
        off_put(fields[i], Py_NewRef(given[i]));
    off_put(&self->stack, PyList_New(0));
    off_put(&self->deferred, PyList_New(0));
    off_put(&self->silent, PyList_New(0));
    self->attached = true;
    self->compiled_node = -1;
    if (!PyErr_Occurred() && begin_interval(self, NULL))
        off_put(&self->unseen, PyObject_CallNoArgs(off_torch.unseen));
    return PyErr_Occurred() ? -1 : 0;
}

OFF_COLLECTED(off_pacer)

#define FIELD(name, type) OFF_FIELD(off_pacer, #name, type, name)

static PyMemberDef members[] = {
    FIELD(buffers, T_OBJECT),
    FIELD(device, T_OBJECT),
    FIELD(features, T_OBJECT),
    FIELD(lock, T_OBJECT),
    FIELD(silent, T_OBJECT),
    FIELD(stack, T_OBJECT),
    FIELD(deferred, T_OBJECT),
    FIELD(unpacked, T_OBJECT),
    FIELD(owned, T_OBJECT),
    FIELD(output, T_OBJECT),
    FIELD(failures, T_INT),
    FIELD(attached, T_BOOL),
    FIELD(inside, T_BOOL),
    FIELD(capturing, T_BOOL),
    FIELD(paused, T_BOOL),
    FIELD(compiled_node, T_LONGLONG),
    {0},
};

static PyMethodDef methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"attends", (PyCFunction)attends, METH_NOARGS, NULL},
    {"call", (PyCFunction)call, METH_VARARGS, NULL},
    {"tick", (PyCFunction)tick_method, METH_VARARGS, NULL},
    {"report", (PyCFunction)report_method, METH_VARARGS, NULL},
    {"passes_over", (PyCFunction)passes_over, METH_VARARGS, NULL},
    {"adopt", (PyCFunction)adopt, METH_VARARGS, NULL},
    {"gradient_ready", (PyCFunction)off_hook_gradient_ready, METH_O, NULL},
    {"pack", (PyCFunction)off_hook_pack, METH_O, NULL},
    {"unpack", (PyCFunction)off_hook_unpack, METH_O, NULL},
    {"enter", (PyCFunction)(void (*)(void))off_hook_enter, METH_FASTCALL, NULL},
    {"descend", (PyCFunction)off_hook_descend, METH_VARARGS, NULL},
    {"note_output", (PyCFunction)off_hook_note_output, METH_O, NULL},
    {"leave", (PyCFunction)off_hook_leave, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_init, (void *)initialize},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {Py_tp_traverse, (void *)traverse},
    {Py_tp_clear, (void *)clear},
    {Py_tp_dealloc, (void *)deallocate},
    {0, NULL},
};

PyType_Spec off_pacer_spec = {"offplan._native.Pacer", sizeof(off_pacer), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
