/* What PyTorch calls thousands of times in a step: a tensor is saved or unpacked, a module's call begins or ends. */
#include "runtime/binding/pacer.h"
#include "runtime/heap/heap.h"

typedef PyObject *hook(off_pacer *self, PyObject *const *arguments);

/* Within compiled code torch.compile would take the Python that a hook calls for the script's. */
static PyObject *uncompiled(hook *function, off_pacer *self, PyObject *const *arguments) {
    PyObject *compiler = PyObject_CallFunctionObjArgs(off_torch.set_compiler, Py_None, NULL);
    PyObject *result = compiler ? function(self, arguments) : NULL;
    if (compiler && compiler != Py_None) {
        PyObject *raised[3];
        PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
        off_succeeded(PyObject_CallFunctionObjArgs(off_torch.set_compiler, compiler, NULL));
        PyErr_Restore(raised[0], raised[1], raised[2]);
    }
    Py_XDECREF(compiler);
    return result;
}

/* An operation saves or unpacks its tensors one by one before it computes, so each stays for the others. */
static bool add_operand(off_pacer *self, long long node, off_block *buffer) {
    if (PyErr_Occurred())
        return false;
    if (node != self->node)
        off_put(&self->operands, PyList_New(0));
    self->node = node;
    return self->operands && (!buffer || PyList_Append(self->operands, (PyObject *)buffer) == 0);
}

static bool tick_with(off_pacer *self, int kind, PyObject *label, PyObject *uses) {
    bool done = uses && off_pacer_tick(self, kind, label, uses, 0);
    Py_XDECREF(uses);
    return done;
}

/* `fresh_bytes` is the storage's size if it could become a new activation. One that the plan never moves is only kept,
 * and gets a buffer if the guard comes to need it. */
static bool save(off_pacer *self, off_saved *saved, PyObject *tensor, PyObject *key, int64_t fresh_bytes) {
    off_ledger *ledger = off_pacer_ledger(self);
    off_block *known = off_ledger_find(ledger, key);
    bool is_kept = fresh_bytes && !known && PyDict_GetItem(ledger->kept, key);
    bool is_new = fresh_bytes && !is_kept && (!known || PyList_Size(ledger->deaths));
    bool quiet = off_pacer_passes_quietly(self, OFFRT_TICK_SAVE, saved->label, known, is_new ? fresh_bytes : 0);
    if (PyErr_Occurred() || ((is_kept || (is_new && quiet)) && !off_saved_keep(saved, ledger, key)))
        return false;
    PyObject *before = Py_NewRef((known = off_ledger_find(ledger, key)) ? (PyObject *)known : Py_None);
    PyObject *buffer = is_new && !quiet ? off_pacer_adopt(self, tensor, OFFRT_ACTIVATION, Py_None) : Py_NewRef(before);
    if (buffer && buffer != Py_None)
        off_saved_attach(saved, (off_block *)buffer);
    bool done = buffer && ((quiet && !saved->buffer) || add_operand(self, off_forward_node(), saved->buffer)) &&
                off_pacer_tell(self, off_words.on_save, tensor, buffer == before ? Py_None : buffer);
    Py_XDECREF(buffer);
    Py_DECREF(before);
    return done &&
           (quiet || tick_with(self, OFFRT_TICK_SAVE, saved->label, PySequence_Concat(self->owned, self->operands)));
}

/* An output refers to the node that saves it, so keeping it as it is would make a cycle that nothing collects. An alias
 * of a large leaf lets the count of its storage's tensors show whether the script still holds it. */
static PyObject *pack(off_pacer *self, PyObject *const *arguments) {
    PyObject *tensor = arguments[0];
    off_storage *target = off_storage_under(tensor);
    int64_t size_bytes = target && target->size_bytes >= OFF_HEAP_MIN_BYTES ? target->size_bytes : 0;
    bool is_leaf = off_is_true(PyObject_GetAttr(tensor, off_words.is_leaf));
    bool as_it_is = is_leaf && (!size_bytes || off_is_true(PyObject_GetAttr(tensor, off_words.requires_grad)) ||
                                (!PyErr_Occurred() && PyObject_IsInstance(tensor, off_torch.Parameter) == 1));
    bool attends = !PyErr_Occurred() && off_pacer_attends(self);
    Py_ssize_t depth = attends ? PyList_Size(self->stack) : 0;
    PyObject *key = PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(target);
    off_saved *saved =
        key ? off_saved_new(tensor, depth ? PyList_GetItem(self->stack, depth - 1) : off_words.nothing, !as_it_is)
            : NULL;
    if (saved) {
        saved->computed = (char)!is_leaf;
        saved->is_compiled = (char)(attends && off_forward_node() == self->compiled_node);
        off_block *known = off_ledger_find(off_pacer_ledger(self), key);
        if (!attends || (saved->is_compiled && (known || as_it_is || !size_bytes)))
            off_saved_attach(saved, known);
        else if (!save(self, saved, tensor, key, as_it_is ? 0 : size_bytes))
            Py_CLEAR(saved);
        if (saved && saved->is_compiled && saved->buffer && saved->buffer->kind == OFFRT_ACTIVATION)
            saved->buffer->exposed = true;
    }
    Py_XDECREF(key);
    return (PyObject *)saved;
}

static bool report_unpack(off_pacer *self, const off_saved *saved) {
    off_block *buffer = saved->buffer;
    if (saved->is_compiled &&
        (!buffer || buffer->kind != OFFRT_ACTIVATION || (buffer->exposed && !off_is_set(buffer->recipe))))
        return true;
    if (buffer && !off_pacer_tell(self, off_words.on_unpack, (PyObject *)buffer, NULL))
        return false;
    bool quiet = off_pacer_passes_quietly(self, OFFRT_TICK_UNPACK, saved->label, buffer, 0);
    if (PyErr_Occurred() || ((buffer || !quiet) && !add_operand(self, off_backward_node(), buffer)))
        return false;
    return quiet || tick_with(self, OFFRT_TICK_UNPACK, saved->label, Py_NewRef(self->operands));
}

static PyObject *unpack(off_pacer *self, PyObject *const *arguments) {
    PyObject *object = arguments[0];
    if (!PyObject_TypeCheck(object, off_types.saved))
        return PyErr_Format(PyExc_TypeError, "only what `pack` has returned can be unpacked");
    const off_saved *saved = (off_saved *)object;
    if (!report_unpack(self, saved))
        return NULL;
    /* The engine has spent the recipe unless it was out of reach, or the buffer never left. */
    bool has_recipe = saved->buffer && off_is_set(saved->buffer->recipe);
    if (has_recipe && !off_succeeded(OFF_CALL(saved->buffer, recompute, NULL)))
        return NULL;
    return off_is_set(self->unpacked) && PyList_Append(self->unpacked, object) < 0 ? NULL : off_saved_checked(saved);
}

PyObject *off_hook_pack(off_pacer *self, PyObject *tensor) {
    return uncompiled(pack, self, &tensor);
}

PyObject *off_hook_unpack(off_pacer *self, PyObject *saved) {
    return uncompiled(unpack, self, &saved);
}

static bool report_gradient(off_pacer *self, PyObject *parameter, PyObject *name) {
    PyObject *tensor = PyObject_GetAttr(parameter, off_words.grad);
    PyObject *gradient = tensor ? off_pacer_adopt(self, tensor, OFFRT_GRADIENT, name) : NULL;
    Py_XDECREF(tensor);
    bool done = gradient && tick_with(self, OFFRT_TICK_GRADIENT, name, PyTuple_Pack(gradient != Py_None, gradient)) &&
                (gradient == Py_None || off_pacer_tell(self, off_words.on_gradient, parameter, gradient)) &&
                off_pacer_tell(self, off_words.after_accumulation, parameter, NULL);
    Py_XDECREF(gradient);
    return done;
}

static PyObject *gradient_ready(off_pacer *self, PyObject *const *arguments) {
    PyObject *buffer = off_ledger_buffer_of(off_pacer_ledger(self), arguments[0]);
    PyObject *name = off_is_set(buffer) ? Py_XNewRef(((off_block *)buffer)->name) : NULL;
    bool done = buffer && (!off_is_set(name) || report_gradient(self, arguments[0], name));
    Py_XDECREF(name);
    Py_XDECREF(buffer);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyObject *off_hook_gradient_ready(off_pacer *self, PyObject *parameter) {
    return uncompiled(gradient_ready, self, &parameter);
}

static bool has_our_hook(const off_pacer *self, PyObject *parameter) {
    PyObject *hooks = PyObject_GetAttr(parameter, off_words._post_accumulate_grad_hooks), *one;
    bool found = false;
    for (Py_ssize_t at = 0; off_is_set(hooks) && !found && PyDict_Next(hooks, &at, NULL, &one);)
        found = PyCFunction_Check(one) && PyCFunction_GetSelf(one) == (const PyObject *)self;
    Py_XDECREF(hooks);
    return found;
}

/* False if Python has something to catch up with. */
static bool add_known_weight(off_pacer *self, PyObject *parameter, PyObject *type, PyObject *list) {
    const off_storage *target = (PyObject *)Py_TYPE(parameter) == type ? off_storage_under(parameter) : NULL;
    if (!target || target->size_bytes < OFF_HEAP_MIN_BYTES)
        return target || parameter == Py_None;
    PyObject *buffer = off_ledger_buffer_of(off_pacer_ledger(self), parameter);
    bool known = off_is_set(buffer) && off_is_set(((off_block *)buffer)->name) &&
                 !off_block_is_over((off_block *)buffer) &&
                 (has_our_hook(self, parameter) ||
                  (!PyErr_Occurred() && !off_is_true(PyObject_GetAttr(parameter, off_words.requires_grad)))) &&
                 !PyErr_Occurred() && PyList_Append(list, buffer) == 0;
    Py_XDECREF(buffer);
    return known;
}

/* Most calls are of a module that has no parts, and whose weights are as they were. */
static PyObject *weights_of(off_pacer *self, PyObject *module) {
    PyObject *parts = off_own_attribute(module, off_words._modules), *parameter;
    PyObject *parameters = off_own_attribute(module, off_words._parameters);
    PyObject *buffers = off_own_attribute(module, off_words._buffers);
    bool known = parts && PyDict_Check(parts) && !PyDict_Size(parts) && parameters && PyDict_Check(parameters) &&
                 buffers && PyDict_Check(buffers);
    PyObject *unseen = known ? PyObject_CallNoArgs(off_torch.unseen) : NULL;
    PyObject *list = unseen && off_succeeded(OFF_CALL(unseen, __enter__, NULL)) ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; list && known && PyDict_Next(parameters, &at, NULL, &parameter);)
        known = add_known_weight(self, parameter, off_torch.Parameter, list);
    for (Py_ssize_t at = 0; list && known && PyDict_Next(buffers, &at, NULL, &parameter);)
        known = add_known_weight(self, parameter, off_torch.Tensor, list);
    if (unseen)
        off_call_anyway(unseen, off_words.__exit__, Py_None);
    Py_XDECREF(unseen);
    if (!known || PyErr_Occurred())
        Py_CLEAR(list);
    return list || PyErr_Occurred() ? list : OFF_CALL(self, weights_of, module, NULL);
}

static bool watch_saved_tensors(off_pacer *self) {
    PyObject *hooks = PyObject_CallFunctionObjArgs(off_torch.top_saved_tensor_hooks, Py_True, NULL);
    bool missing = hooks == Py_None;
    return off_succeeded(hooks) && (!missing || off_succeeded(OFF_CALL(self, watch_saved_tensors, NULL)));
}

static PyObject *descend(off_pacer *self, PyObject *module, PyObject *name) {
    if (!watch_saved_tensors(self))
        return NULL;
    if (!off_pacer_passes_over(self, OFFRT_TICK_ENTER, name) &&
        (PyErr_Occurred() || !tick_with(self, OFFRT_TICK_ENTER, name, weights_of(self, module))))
        return NULL;
    PyObject *token = off_pacer_tell(self, off_words.on_entry, module, NULL)
                          ? Py_BuildValue("On", name, PyList_Size(self->stack))
                          : NULL;
    if (token && PyList_Append(self->stack, name) < 0)
        Py_CLEAR(token);
    return token;
}

PyObject *off_hook_descend(off_pacer *self, PyObject *arguments) {
    PyObject *module, *name;
    return PyArg_ParseTuple(arguments, "OU", &module, &name) ? descend(self, module, name) : NULL;
}

/* NULL, with no exception, for a module that has none. */
static PyObject *name_of(const off_pacer *self, PyObject *module) {
    PyObject *identity = PyLong_FromVoidPtr(module), *entry = identity ? PyDict_GetItem(self->names, identity) : NULL;
    Py_XDECREF(identity);
    return entry && PyWeakref_GetObject(PyTuple_GetItem(entry, 1)) == module ? Py_NewRef(PyTuple_GetItem(entry, 0))
                                                                             : NULL;
}

/* Gets the module, and its positional and keyword arguments. */
static PyObject *enter(off_pacer *self, PyObject *const *arguments) {
    if (!self->attached || self->capturing || off_is_tracing())
        return Py_NewRef(Py_None);
    bool mine = PyList_Size(self->stack) && PyThread_get_thread_ident() == off_pacer_ledger(self)->thread;
    bool nested = mine || off_in_backward();
    PyObject *name = nested && !self->paused && !self->inside ? name_of(self, arguments[0]) : NULL;
    PyObject *token = PyErr_Occurred() ? NULL
                      : name           ? descend(self, arguments[0], name)
                             : PyObject_CallMethod((PyObject *)self, nested ? "begin_call" : "ask_for_turn", "O(OO)",
                                                   arguments[0], arguments[1], arguments[2]);
    Py_XDECREF(name);
    return token;
}

PyObject *off_hook_enter(off_pacer *self, PyObject *const *arguments, Py_ssize_t count) {
    return count == 3 ? uncompiled(enter, self, arguments)
                      : PyErr_Format(PyExc_TypeError, "a module and its arguments are needed");
}

/* A weak reference would keep a parameter from being swapped. */
PyObject *off_hook_note_output(off_pacer *self, PyObject *output) {
    if ((PyObject *)Py_TYPE(output) == off_torch.Tensor && off_pacer_attends(self))
        off_put(&self->output, PyWeakref_NewRef(output, NULL));
    return PyErr_Occurred() ? NULL : Py_NewRef(output);
}

static PyObject *leave(off_pacer *self, PyObject *const *arguments) {
    PyObject *name;
    Py_ssize_t depth;
    if (!PyArg_ParseTuple(arguments[0], "Un", &name, &depth))
        return NULL;
    if (depth <= 0)
        return depth ? OFF_CALL(self, end_visit, NULL) : OFF_CALL(self, end_call, name, NULL);
    bool done = PyList_SetSlice(self->stack, depth, PY_SSIZE_T_MAX, NULL) == 0 &&
                (off_pacer_passes_over(self, OFFRT_TICK_EXIT, name) ||
                 (!PyErr_Occurred() && off_pacer_tick(self, OFFRT_TICK_EXIT, name, NULL, 0)));
    return done ? Py_NewRef(Py_None) : NULL;
}

PyObject *off_hook_leave(off_pacer *self, PyObject *token) {
    return uncompiled(leave, self, &token);
}
