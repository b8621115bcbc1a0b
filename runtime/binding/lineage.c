/* _native.Lineage: numbers the results of operator calls by the calls that made them. A call is spelt out, with the
 * numbers of its inputs, and equal spellings get equal numbers. Whatever cannot be spelt out runs unnumbered. */
#include "runtime/binding/dispatch.h"
#include "runtime/binding/numbers.h"
#include "runtime/binding/objects.h"

#define CONTENT_BYTES 16 /* A CPU tensor this small, such as a number passed as one, is spelt by its bytes. */
#define MOST_SPELLING_BYTES 16384
#define MOST_INPUTS 64
#define RESULT_BITS 8
#define MOST_CALLS (1 << (32 - RESULT_BITS))
#define RULE_CELLS 8192

/* As in _torch/lineage.py. */
typedef enum manner { OPAQUE, TRANSPARENT, PURE, RANDOM } manner;

typedef struct rule {
    const off_operator *operator;
    int manner, is_costly, argument_count, result_count;
    int flag; /* An argument, or -1. While it is zero the operator draws nothing, and reads the `ignored` ones too. */
    unsigned long long written, ignored;
} rule;

typedef struct lineage {
    PyObject ob_base;
    PyObject *raised[3]; /* by the first of its methods that failed */
    off_names spellings;
    off_number first;
    /* Of the call that is being spelt, or is under way. */
    char spelling[MOST_SPELLING_BYTES];
    size_t length;
    off_storage *inputs[MOST_INPUTS];
    int input_count;
    uint64_t written_inputs;
    unsigned long long costly_call;
} lineage;

static _Thread_local lineage *current;
_Thread_local int off_hidden_calls;

static PyGILState_STATE enter_python(void) {
    off_hidden_calls++;
    return PyGILState_Ensure();
}

/* No exception can pass through the dispatcher from here, so the lineage keeps it. */
static void leave_python(lineage *self, PyGILState_STATE state) {
    if (!self->raised[0])
        PyErr_Fetch(&self->raised[0], &self->raised[1], &self->raised[2]);
    PyErr_Clear();
    PyGILState_Release(state);
    off_hidden_calls--;
}

static rule *cell_for(const off_operator *operator) {
    static rule rules[RULE_CELLS];
    for (size_t at = ((uintptr_t) operator* 0x9E3779B97F4A7C15U) >> 32;; at++) {
        const off_operator *held = __atomic_load_n(&rules[at % RULE_CELLS].operator, __ATOMIC_ACQUIRE);
        if (!held || held == operator)
            return &rules[at % RULE_CELLS];
    }
}

/* Only built-in operators have rules. They are few, and last as long as the process. */
static rule rule_for(lineage *self, const off_operator *operator) {
    const rule *cell = cell_for(operator);
    rule found = {0};
    if (__atomic_load_n(&cell->operator, __ATOMIC_ACQUIRE) == operator)
        return *cell;
    if (strncmp(operator->name.characters, "aten::", strlen("aten::")) != 0)
        return found;
    PyGILState_STATE state = enter_python();
    PyObject *answer = PyObject_CallMethod((PyObject *)self, "rule_for",
                                           "ss", operator->name.characters, operator->overload.characters);
    if (answer && PyArg_ParseTuple(answer, "ipiiiKK", &found.manner, &found.is_costly, &found.argument_count,
                                   &found.result_count, &found.flag, &found.written, &found.ignored)) {
        rule *empty = cell_for(operator);
        if (!empty->operator) {
            *empty = found;
            __atomic_store_n(&empty->operator, operator, __ATOMIC_RELEASE);
        }
    }
    Py_XDECREF(answer);
    leave_python(self, state);
    return found;
}

/* Seven bits to a byte, none of which is zero. */
static bool spell(lineage *self, uint64_t word) {
    if (self->length + 12 > MOST_SPELLING_BYTES)
        return false;
    for (; word; word >>= 7)
        self->spelling[self->length++] = (char)(word | 0x80);
    self->spelling[self->length++] = ',';
    return true;
}

static bool spell_bytes(lineage *self, const char *bytes, size_t count) {
    bool fits = spell(self, count);
    for (size_t at = 0; fits && at < count; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, count - at < sizeof word ? count - at : sizeof word);
        fits = spell(self, word);
    }
    return fits;
}

static bool is_spelt_by_content(const off_storage *storage) {
    return !storage->size_bytes || (off_is_on_cpu(storage->device) && storage->size_bytes <= CONTENT_BYTES);
}

/* Has Python mark a storage that others may know of, unless it could change without a trace. */
static bool vouch_for(lineage *self, off_storage *storage) {
    PyGILState_STATE state = enter_python();
    PyObject *object = off_storage_object(storage);
    bool vouched = object && off_is_true(PyObject_CallMethod((PyObject *)self, "vouch_for", "O", object));
    Py_XDECREF(object);
    leave_python(self, state);
    return vouched;
}

static bool spell_storage(lineage *self, off_storage *storage) {
    if (is_spelt_by_content(storage))
        return spell(self, 0) && spell_bytes(self, storage->pointer.data, (size_t)storage->size_bytes);
    off_number number = off_number_of(storage);
    if (!number && vouch_for(self, storage))
        off_set_number(storage, number = off_new_numbers());
    return number && spell(self, number);
}

static bool spell_tensor(lineage *self, const off_value *value, bool is_written) {
    off_tensor tensor;
    if (!off_read_tensor(value, &tensor) || self->input_count == MOST_INPUTS)
        return false;
    if (!tensor.storage)
        return spell(self, 0);
    self->written_inputs |= (uint64_t)is_written << self->input_count;
    self->inputs[self->input_count++] = tensor.storage;
    bool fits = spell(self, (uint64_t)tensor.dimensions + 1) && spell(self, (uint64_t)tensor.dtype) &&
                spell(self, (uint64_t)tensor.offset) && spell(self, tensor.storage->device);
    for (int64_t d = 0; fits && d < tensor.dimensions; d++)
        fits = spell(self, (uint64_t)tensor.sizes[d]) && spell(self, (uint64_t)tensor.strides[d]);
    return fits && spell_storage(self, tensor.storage);
}

static bool spell_item(lineage *self, const off_value *value, bool is_written) {
    off_value_kind kind = off_kind_of(value);
    return spell(self, value->tag) &&
           (kind == OFF_VALUE_PLAIN    ? spell(self, value->bits)
            : kind == OFF_VALUE_TENSOR ? spell_tensor(self, value, is_written)
                                       : kind == OFF_VALUE_TEXT && spell_bytes(self, off_text_of(value)->characters,
                                                                               off_text_of(value)->length));
}

static bool spell_argument(lineage *self, const off_value *value, bool is_written) {
    if (off_kind_of(value) != OFF_VALUE_LIST)
        return spell_item(self, value, is_written);
    const off_values *items = off_items_of(value);
    bool fits = spell(self, value->tag) && spell(self, (uint64_t)(items->end - items->begin));
    for (const off_value *item = items->begin; fits && item < items->end; item++)
        fits = spell_item(self, item, is_written);
    return fits;
}

static bool spell_generators(lineage *self) {
    PyGILState_STATE state = enter_python();
    PyObject *states = PyObject_CallMethod((PyObject *)self, "random_states", NULL);
    bool fits = states;
    for (Py_ssize_t i = 0; fits && i < PyList_Size(states); i++) {
        const off_storage *bytes = off_storage_under(PyList_GetItem(states, i));
        fits = bytes && spell_bytes(self, bytes->pointer.data, (size_t)bytes->size_bytes);
    }
    Py_XDECREF(states);
    leave_python(self, state);
    return fits;
}

static off_number number_call(lineage *self, const rule *by, off_call call) {
    const off_value *arguments = call.stack->end - by->argument_count;
    bool is_flagged = by->flag < 0 || arguments[by->flag].bits;
    self->length = 0;
    self->input_count = 0;
    self->written_inputs = 0;
    bool fits = spell(self, (uintptr_t)*call.operator);
    for (int a = 0; fits && a < by->argument_count; a++)
        fits = (is_flagged && by->ignored >> a & 1) || spell_argument(self, &arguments[a], by->written >> a & 1);
    if (!fits || (by->manner == RANDOM && is_flagged && !spell_generators(self)))
        return 0;
    self->spelling[self->length] = '\0';
    int32_t index = self->spellings.texts.count < MOST_CALLS ? off_names_add(&self->spellings, self->spelling) : -1;
    return index < 0 ? 0 : self->first + ((off_number)index << RESULT_BITS);
}

/* A result may be an input, or a view of one that no schema tells of. */
static void number_result(lineage *self, const off_value *value, off_number number) {
    off_tensor tensor;
    if (off_kind_of(value) != OFF_VALUE_TENSOR || !off_read_tensor(value, &tensor) || !tensor.storage ||
        is_spelt_by_content(tensor.storage))
        return;
    bool is_new = true, is_written = false;
    for (int i = 0; i < self->input_count; i++) {
        is_new &= self->inputs[i] != tensor.storage;
        is_written |= self->inputs[i] == tensor.storage && self->written_inputs >> i & 1;
    }
    if (is_new ? off_mark_new(tensor.storage) : is_written && vouch_for(self, tensor.storage))
        off_set_number(tensor.storage, number);
}

/* Autocast, like a composite operator, comes back with other calls. Those within any other are hidden: a kernel may go
 * on writing to what such a call has made. After an exception all stay hidden, until the lineage begins anew. */
void off_observe_call(off_call call) {
    lineage *self = current;
    rule by = self && !off_hidden_calls ? rule_for(self, *call.operator) : (rule){.manner = TRANSPARENT};
    if (by.manner == TRANSPARENT || call.keys & off_keys.autocast) {
        off_pass_on(call);
        return;
    }
    uint64_t harmless = off_keys.plain | (call.keys & off_keys.modes && off_has_only_observer() ? off_keys.modes : 0);
    off_number number = by.manner == OPAQUE || call.keys & ~harmless ? 0 : number_call(self, &by, call);
    self->costly_call = by.is_costly ? number : 0;
    call.keys |= self->costly_call ? off_keys.below_autograd : 0;
    off_hidden_calls++;
    off_pass_on(call);
    off_hidden_calls--;
    self->costly_call = 0;
    for (int r = 0; number && r < by.result_count; r++)
        number_result(self, call.stack->end - by.result_count + r, number + (off_number)r);
}

static PyObject *begin(lineage *self, PyObject *unused) {
    (void)unused;
    if (current)
        return PyErr_Format(PyExc_ValueError, "this thread has a lineage already");
    self->first = self->first ? self->first : off_new_numbers();
    current = (lineage *)Py_NewRef((PyObject *)self);
    return Py_NewRef(Py_None);
}

static PyObject *end(lineage *self, PyObject *unused) {
    (void)unused;
    if (current == self) {
        current = NULL;
        off_hidden_calls = 0;
        Py_DECREF((PyObject *)self);
    }
    self->costly_call = 0;
    if (!self->raised[0])
        return Py_NewRef(Py_None);
    PyErr_Restore(self->raised[0], self->raised[1], self->raised[2]);
    memset(self->raised, 0, sizeof self->raised);
    return NULL;
}

static void deallocate(lineage *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    off_names_free(&self->spellings);
    for (size_t i = 0; i < OFF_COUNT(self->raised); i++)
        Py_XDECREF(self->raised[i]);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static PyObject *current_lineage(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return Py_NewRef(current ? (PyObject *)current : Py_None);
}

static PyMemberDef members[] = {OFF_FIELD(lineage, "costly_call", T_ULONGLONG, costly_call), {0}};

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)begin, METH_NOARGS, NULL},
    {"end", (PyCFunction)end, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_members, members}, {Py_tp_methods, methods}, {Py_tp_dealloc, (void *)deallocate}, {0, NULL}};

PyType_Spec off_lineage_spec = {"offplan._native.Lineage", sizeof(lineage), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                                slots};

PyMethodDef off_lineage_functions[] = {
    {"current_lineage", current_lineage, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
