#include "runtime/binding/far.h"

#include "runtime/binding/dispatch.h"
#include "runtime/binding/gate.h"
#include "runtime/binding/objects.h"
#include "runtime/devices/origin.h"
#include "runtime/heap/redirect.h"

#include <pthread.h>
#include <stdatomic.h>

/* A signal handler may raise within any of the lender's methods, each of which can be called again. */
#define ATTEMPTS 4
#define DESCRIBE_TENSOR "_ZN5torch8profiler4impl21RawTensorMetadataBaseC2ERKN2at6TensorE"
#define SET_ARGUMENTS 5 /* of `set_`: the tensor, the storage, and a layout */

_Thread_local bool off_is_moving;

static PyObject *lender;
static void (*fail)(const char *function, const char *file, uint32_t line, const char *message); /* It throws. */
static uint64_t seal_flags, write_check_flag;
static uint16_t kernel_key;
static uint64_t kernel_keys;
static atomic_bool in_use;

/* One thread at a time has loans. A storage on loan looks like any other, so the rest wait before each operator. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned turn_changes; /* odd while it is taken */
static _Thread_local int turn_depth;
static _Thread_local bool has_entered;

/* The storage that the lender is copying for, until something reaches it. In the turn only a signal handler can. */
static _Thread_local const off_storage *undisturbed;

static void note_access(const off_storage *storage) {
    if (storage == undisturbed)
        undisturbed = NULL;
}

void off_unseal(off_storage *storage) {
    if (off_is_far(storage))
        storage->flags &= ~(seal_flags & ~write_check_flag);
}

void off_seal(off_storage *storage) {
    if (off_is_far(storage))
        storage->flags |= seal_flags;
}

bool off_can_lend(void) {
    return lender;
}

/* Needs the GIL, which whoever has the turn may be waiting for. Within the gate, no tick moves a buffer meanwhile. */
static void take_turn(void) {
    if (turn_depth++)
        return;
    has_entered = off_gate_enter();
    if (pthread_mutex_trylock(&turn) != 0) {
        PyThreadState *thread = PyEval_SaveThread();
        pthread_mutex_lock(&turn);
        PyEval_RestoreThread(thread);
    }
    turn_changes++;
}

static void end_turn(void) {
    if (--turn_depth)
        return;
    turn_changes++;
    pthread_mutex_unlock(&turn);
    if (has_entered)
        off_gate_leave();
}

/* A loader's workers call operators too. */
static void end_others_turn(void) {
    if (turn_depth)
        return;
    pthread_mutex_init(&turn, NULL);
    turn_changes = 0;
}

/* Whether what this thread has seen of a storage since it read `changes` may be another's loan. */
static bool is_in_doubt(unsigned changes) {
    atomic_thread_fence(memory_order_acquire);
    return !turn_depth && (changes % 2 || changes != turn_changes);
}

/* Adds each to `list`, if there is one. */
static bool find_far(const off_values *values, PyObject *list) {
    bool found = false;
    for (const off_value *value = values->begin; value < values->end; value++) {
        off_value_kind kind = off_kind_of(value);
        off_storage *storage = kind == OFF_VALUE_TENSOR ? ((off_tensor_start *)value->object)->storage : NULL;
        found |= kind == OFF_VALUE_LIST && find_far(off_items_of(value), list);
        note_access(storage);
        if (!storage || !off_is_far(storage))
            continue;
        found = true;
        PyObject *object = list && !PyErr_Occurred() ? off_storage_object(storage) : NULL;
        if (object)
            PyList_Append(list, object);
        Py_XDECREF(object);
    }
    return found;
}

typedef struct borrower {
    PyObject *loans;     /* a list that the lender fills; NULL once the turn has ended */
    PyObject *interrupt; /* what a signal handler has raised meanwhile */
    offrt_error failure;
} borrower;

static int raise_again(void *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)exception), exception);
    Py_DECREF((PyObject *)exception);
    return -1;
}

/* Whether the lender's call is over. No exception of Python's can cross the dispatcher from here. */
static bool is_settled(borrower *self, PyObject *result, int attempt) {
    if (off_succeeded(result))
        return true;
    PyObject *type, *exception, *trace;
    PyErr_Fetch(&type, &exception, &trace);
    PyErr_NormalizeException(&type, &exception, &trace);
    bool is_final = attempt == ATTEMPTS || off_is_true(PyObject_CallMethod(lender, "is_own", "O", type));
    PyErr_Clear();
    PyObject *text = is_final ? PyObject_Str(exception) : NULL;
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (is_final && !self->failure.status)
        off_describe(&self->failure, OFFRT_CLIENT, "%s", message ? message : "a weight cannot be brought to the GPU");
    else if (!is_final)
        off_put(&self->interrupt, Py_NewRef(exception));
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(exception);
    Py_XDECREF(trace);
    PyErr_Clear();
    return is_final;
}

static PyObject *ask_for_loans(const borrower *self, off_call call) {
    const off_operator *entry = *call.operator;
    PyObject *storages = self->loans ? PyList_New(0) : PyErr_NoMemory();
    if (storages)
        find_far(call.stack, storages);
    PyObject *result = PyErr_Occurred() ? NULL
                                        : PyObject_CallMethod(lender, "lend", "ssOO", entry->name.characters,
                                                              entry->overload.characters, storages, self->loans);
    Py_XDECREF(storages);
    return result;
}

static void give_back(borrower *self) {
    if (!self->loans)
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *raised[3]; /* by a kernel in Python, if that is why the call unwinds */
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    off_hidden_calls++;
    for (int attempt = 1; PyList_Size(self->loans) > 0 && attempt <= ATTEMPTS; attempt++)
        if (is_settled(self, PyObject_CallMethod(lender, "take_back", "O", self->loans), attempt))
            break;
    off_hidden_calls--;
    Py_CLEAR(self->loans);
    end_turn();
    if (self->interrupt)
        Py_AddPendingCall(raise_again, self->interrupt);
    PyErr_Restore(raised[0], raised[1], raised[2]);
    PyGILState_Release(gil);
}

static void borrow(borrower *self, off_call call) {
    PyGILState_STATE gil = PyGILState_Ensure();
    take_turn();
    self->loans = PyList_New(0);
    off_hidden_calls++;
    for (int attempt = 1; !is_settled(self, ask_for_loans(self, call), attempt);)
        attempt++;
    off_hidden_calls--;
    if (!self->loans)
        end_turn();
    else if (self->failure.status || PyList_Size(self->loans) == 0)
        give_back(self);
    PyGILState_Release(gil);
}

static void call_with_loans(off_call call) {
    __attribute__((cleanup(give_back))) borrower self = {0};
    borrow(&self, call);
    if (!self.failure.status)
        off_pass_on(call);
    give_back(&self);
    if (self.failure.status)
        fail(__func__, __FILE__, __LINE__, self.failure.message);
}

/* Every `set_` comes to this one, which asks for its storage's pointer and only sees that there is one. */
static off_storage *storage_being_set(off_call call) {
    const off_operator *entry = *call.operator;
    bool is_set = entry->name.length == strlen("aten::set_") && strcmp(entry->name.characters, "aten::set_") == 0 &&
                  strcmp(entry->overload.characters, "source_Storage_storage_offset") == 0;
    return is_set ? call.stack->end[-SET_ARGUMENTS + 1].object : NULL;
}

static void seal_again(off_storage **storage) {
    if (!*storage)
        return;
    off_seal(*storage);
    end_turn();
}

/* For a caller that only looks at the pointer. Gives NULL if there was no need. */
static off_storage *unseal_for_now(off_storage *storage) {
    unsigned changes = turn_changes;
    if (!storage || !(off_is_far(storage) || is_in_doubt(changes)))
        return NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    take_turn();
    PyGILState_Release(gil);
    off_unseal(storage);
    return storage;
}

static void (*describe_for_profiler)(void *description, off_tensor_start *const *tensor);

/* PyTorch's profiler notes the addresses of weights, where an exception would end the process. */
static void describe_unsealed(void *description, off_tensor_start *const *tensor) {
    __attribute__((cleanup(seal_again), unused)) off_storage *unsealed = unseal_for_now((*tensor)->storage);
    describe_for_profiler(description, tensor);
}

static void before_device(void *functor, const off_operator *const *operator, uint64_t keys, off_values *stack) {
    (void)functor;
    off_call call = {operator, keys & ~kernel_keys, stack};
    __attribute__((cleanup(seal_again), unused)) off_storage *unsealed = unseal_for_now(storage_being_set(call));
    unsigned changes = turn_changes;
    if (find_far(stack, NULL) || is_in_doubt(changes))
        call_with_loans(call);
    else
        off_pass_on(call);
}

/* The kernel costs every operator call some time, so it waits until it is needed. The gate is closed then. */
void off_begin_lending(void) {
    if (in_use)
        return;
    in_use = true;
    pthread_atfork(NULL, NULL, end_others_turn);
    off_replace_fallback(kernel_key, before_device);
    off_redirect("libtorch_cpu.so", DESCRIBE_TENSOR, (void (*)(void))describe_unsealed);
}

bool off_explain_seal(const off_storage *storage) {
    return off_succeeded(PyObject_CallMethod(lender, "explain_seal", "K", (unsigned long long)(uintptr_t)storage));
}

/* Calls one of the lender's methods if the storage is far, and otherwise gives None. */
static PyObject *tell_if_far(const char *method, PyObject *owner, const off_storage *storage) {
    note_access(storage);
    if (!storage || !(off_is_far(storage) || is_in_doubt(turn_changes)))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    take_turn();
    PyObject *result = off_is_far(storage) ? PyObject_CallMethod(lender, method, "O", owner) : Py_NewRef(Py_None);
    end_turn();
    return result;
}

PyObject *off_far_address(PyObject *owner) {
    if (!in_use)
        return Py_NewRef(Py_None);
    bool is_tensor = PyObject_TypeCheck(owner, (PyTypeObject *)off_torch.Tensor);
    return tell_if_far("give_address", owner, is_tensor ? off_storage_under(owner) : off_storage_of(owner));
}

PyObject *off_ask_unsealed(PyCFunction data_ptr, PyObject *storage) {
    off_storage *target = in_use ? off_storage_of(storage) : NULL;
    if (!target)
        return PyErr_Occurred() ? NULL : data_ptr(storage, NULL);
    if (off_is_marked(target) && !off_is_moving && !off_succeeded(tell_if_far("before_unmarking", storage, target)))
        return NULL;
    off_unseal(target);
    PyObject *address = data_ptr(storage, NULL);
    off_seal(target);
    return address;
}

static PyObject *set_lender(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *object;
    unsigned long long keys, plain, marked, sealed;
    if (!PyArg_ParseTuple(arguments, "OHK(KKK)", &object, &kernel_key, &keys, &plain, &marked, &sealed) ||
        !off_torch_function("libc10.so", "_ZN3c106detail14torchCheckFailEPKcS2_jS2_", (void *)&fail))
        return NULL;
    if (!off_torch_function("libtorch_cpu.so", DESCRIBE_TENSOR, (void *)&describe_for_profiler)) {
        PyErr_Clear();
        return Py_NewRef(Py_False);
    }
    uint64_t plain_flags = ((off_storage *)(uintptr_t)plain)->flags;
    write_check_flag = ((off_storage *)(uintptr_t)marked)->flags & ~plain_flags;
    seal_flags = ((off_storage *)(uintptr_t)sealed)->flags & ~plain_flags;
    kernel_keys = keys;
    if ((seal_flags & write_check_flag) && (seal_flags & ~write_check_flag))
        off_put(&lender, Py_NewRef(object));
    return PyBool_FromLong(lender != NULL);
}

static PyObject *any_far(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(in_use);
}

static PyObject *may_be_far(PyObject *module, PyObject *key) {
    (void)module;
    const off_storage *storage = PyLong_AsVoidPtr(key);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(storage && (off_is_far(storage) || is_in_doubt(turn_changes)));
}

static PyObject *in_turn(PyObject *module, PyObject *function) {
    (void)module;
    take_turn();
    PyObject *result = PyObject_CallNoArgs(function);
    end_turn();
    return result;
}

static PyObject *bring_near(PyObject *module, PyObject *storage) {
    (void)module;
    return tell_if_far("bring_near", storage, in_use ? off_storage_of(storage) : NULL);
}

static PyObject *prepare_trade(PyObject *module, PyObject *key) {
    (void)module;
    undisturbed = PyLong_AsVoidPtr(key);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Refuses if the first storage has been reached since `prepare_trade`. No handler can run between check and trade. */
static PyObject *trade_memory(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long keys[2];
    if (!PyArg_ParseTuple(arguments, "KK", &keys[0], &keys[1]))
        return NULL;
    off_storage *a = (off_storage *)(uintptr_t)keys[0], *b = (off_storage *)(uintptr_t)keys[1];
    if (a != undisturbed)
        return Py_NewRef(Py_False);
    undisturbed = NULL;
    off_unseal(a);
    off_unseal(b);
    off_trade_pointers(a, b);
    a->flags |= write_check_flag; /* for a mark */
    b->flags |= write_check_flag;
    off_seal(a);
    off_seal(b);
    return Py_NewRef(Py_True);
}

static offrt_status read_home(char *target, char *home, int64_t size_bytes, offrt_error *err) {
    if (off_origin_holds(home))
        return off_origin_copy(home, size_bytes, target, err);
    memcpy(target, home, (size_t)size_bytes);
    off_spill_unmap_range(home, size_bytes);
    return OFFRT_OK;
}

static offrt_status write_home(char *home, const char *source, int64_t size_bytes, offrt_error *err) {
    OFF_TRY(off_origin_move_to_spill(home, err));
    memcpy(home, source, (size_t)size_bytes);
    off_spill_unmap_range(home, size_bytes);
    return OFFRT_OK;
}

static PyObject *copy_far(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long target, source;
    long long size_bytes;
    if (!PyArg_ParseTuple(arguments, "KKL", &target, &source, &size_bytes))
        return NULL;
    char *to = (char *)(uintptr_t)(target & ~OFF_FAR_BIT), *from = (char *)(uintptr_t)(source & ~OFF_FAR_BIT);
    PyThreadState *thread = PyEval_SaveThread();
    offrt_error err;
    offrt_status status =
        target & OFF_FAR_BIT ? write_home(to, from, size_bytes, &err) : read_home(to, from, size_bytes, &err);
    PyEval_RestoreThread(thread);
    return off_python_result(NULL, status, &err);
}

PyMethodDef off_far_functions[] = {
    {"set_lender", set_lender, METH_VARARGS, NULL},
    {"any_far", any_far, METH_NOARGS, NULL},
    {"may_be_far", may_be_far, METH_O, NULL},
    {"in_turn", in_turn, METH_O, NULL},
    {"bring_near", bring_near, METH_O, NULL},
    {"trade_memory", trade_memory, METH_VARARGS, NULL},
    {"copy_far", copy_far, METH_VARARGS, NULL},
    {"prepare_trade", prepare_trade, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
