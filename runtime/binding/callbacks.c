/* Passes the runtime's callbacks on to methods of Python objects. */
#include "runtime/binding/binding.h"
#include "runtime/binding/gate.h"

#include <stdarg.h>

/* Ctrl-C can strike inside any Python method, and the runtime cannot be left halfway through a move. The methods are
 * idempotent, so one that raises is tried again, and its exception is kept for when the runtime has returned. */
#define ATTEMPTS 4

/* Calls a method, without arguments if there is no format, and reads up to three integers from its result: one, or a
 * tuple. None leaves `results` alone. */
static void call(off_python_client *client, PyObject *object, PyObject *method, long long results[3],
                 const char *format, ...) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = NULL;
    for (int attempt = 0; !result && attempt < ATTEMPTS; attempt++) {
        va_list values;
        va_start(values, format);
        PyObject *arguments = format ? Py_VaBuildValue(format, values) : NULL;
        va_end(values);
        PyObject *function = arguments ? PyObject_GetAttr(object, method) : NULL;
        result = function ? PyObject_CallObject(function, arguments)
                 : format ? NULL
                          : PyObject_CallMethodObjArgs(object, method, NULL);
        Py_XDECREF(function);
        Py_XDECREF(arguments);
        if (result && PyLong_Check(result))
            results[0] = PyLong_AsLongLong(result);
        else if (result && PyTuple_Check(result))
            PyArg_ParseTuple(result, "LL|L", &results[0], &results[1], &results[2]);
        if (PyErr_Occurred() && !client->raised[0])
            PyErr_Fetch(&client->raised[0], &client->raised[1], &client->raised[2]);
        PyErr_Clear();
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

static unsigned inspect(void *user, void *tag) {
    long long flags[3] = {OFFRT_WRITTEN | OFFRT_PINNED};
    call(user, tag, off_words.inspect, flags, NULL);
    return (unsigned)flags[0];
}

static void hold(void *user, void *tag) {
    call(user, tag, off_words.hold, (long long[3]){0}, NULL);
}

static void *allocate(void *user, void *tag) {
    long long address[3] = {0};
    call(user, tag, off_words.allocate, address, NULL);
    return (void *)(uintptr_t)address[0];
}

static void *allocate_if_room(void *user, void *tag) {
    long long address[3] = {0};
    off_reserve_set_optional(true);
    call(user, tag, off_words.allocate_if_room, address, NULL);
    off_reserve_set_optional(false);
    return (void *)(uintptr_t)address[0];
}

static void move(void *user, void *tag, void *address, offrt_place place) {
    call(user, tag, off_words.move, (long long[3]){0}, "(Ki)", (unsigned long long)(uintptr_t)address, (int)place);
}

static void drop(void *user, void *tag) {
    call(user, tag, off_words.drop, (long long[3]){0}, NULL);
}

static bool discard(void *user, void *tag) {
    long long done[3] = {0};
    call(user, tag, off_words.discard, done, NULL);
    return done[0];
}

static void *recompute(void *user, void *tag) {
    long long address[3] = {0};
    call(user, tag, off_words.recompute, address, NULL);
    return (void *)(uintptr_t)address[0];
}

static void will_write(void *user, void *tag) {
    call(user, tag, off_words.will_write, (long long[3]){0}, NULL);
}

static void *scratch(void *user, void *tag, int64_t size_bytes) {
    long long address[3] = {0};
    call(user, tag, off_words.scratch, address, "(L)", (long long)size_bytes);
    return (void *)(uintptr_t)address[0];
}

static bool matches(void *user, void *tag, int64_t offset, int64_t size_bytes) {
    long long same[3] = {0};
    call(user, tag, off_words.matches, same, "(LL)", (long long)offset, (long long)size_bytes);
    return same[0];
}

const off_witness off_python_witness = {
    .allocate_if_room = allocate_if_room, .will_write = will_write, .scratch = scratch, .matches = matches};

static void memory(void *user, int64_t *used_bytes, int64_t *peak_bytes) {
    long long bytes[3] = {0};
    call(user, ((off_python_client *)user)->device, off_words.memory, bytes, NULL);
    *used_bytes = bytes[0];
    *peak_bytes = bytes[1];
}

static void warn(void *user, const char *message) {
    call(user, ((off_python_client *)user)->device, off_words.warn, (long long[3]){0}, "(y)", message);
}

void off_python_sample(void *user, off_memory_sample *out) {
    long long bytes[3] = {0};
    call(user, ((off_python_client *)user)->device, off_words.sample, bytes, NULL);
    *out = (off_memory_sample){bytes[0], bytes[1], bytes[2]};
}

void off_python_client_attach(off_python_client *client, offrt_options *options) {
    options->user = client;
    options->inspect = inspect;
    options->hold = hold;
    options->allocate = allocate;
    options->move = move;
    options->drop = drop;
    options->memory = memory;
    options->warn = warn;
    options->discard = discard;
    options->recompute = recompute;
}

unsigned long long off_engine_calls;

PyObject *off_python_result(off_python_client *client, offrt_status status, const offrt_error *err) {
    if (client) {
        off_engine_calls++;
        off_gate_open();
    }
    if (client && client->raised[0]) {
        PyErr_Restore(client->raised[0], client->raised[1], client->raised[2]);
        memset(client->raised, 0, sizeof client->raised);
        return NULL;
    }
    if (status == OFFRT_OK)
        return Py_BuildValue("");
    return PyErr_Format(off_python_error, "%s", err->message);
}
