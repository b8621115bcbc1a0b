#include "runtime/binding/gate.h"

#include "base/numbers.h"
#include "runtime/binding/objects.h"
#include "runtime/heap/redirect.h"

#include <pthread.h>
#include <stdatomic.h>

#define POLL_NS 50000
#define SPARE_LIBRARIES 4 /* that another thread may load while they are counted */
#define NS_PER_S 1e9
/* The two halves of a call may come through different small functions. A call within it is much deeper. */
#define FRAME_SLACK_BYTES 128
/* For a thread to leave. One that outlasts it is not waited for again until it has. */
#define CLOSING_PATIENCE_S 1.0
/* For the gate to open. Whoever has closed it may be running a finaliser that needs a lock of the waiting thread's. */
#define PASSING_PATIENCE_S 60.0

typedef struct visitor {
    atomic_bool inside;
    uintptr_t entered_at; /* on its stack */
    atomic_bool stuck, vacant;
    bool waits_for_lock;
    int backward_depth, holds;
    struct visitor *next;
} visitor;

/* The list only grows. Like `closer`, it changes under the GIL. */
static visitor *_Atomic visitors, *_Atomic closer;
static _Thread_local visitor *own;
static pthread_key_t departures;
static bool backward_has_threads; /* of its own, as on a GPU, for which its caller only waits */

static void depart(void *leaving) {
    ((visitor *)leaving)->inside = false;
    ((visitor *)leaving)->vacant = true;
    own = NULL;
}

static visitor *this_thread(void) {
    static visitor without_memory = {.stuck = true};
    if (own)
        return own;
    for (own = visitors; own && !own->vacant;)
        own = own->next;
    if (!own && (own = calloc(1, sizeof *own))) {
        own->next = visitors;
        visitors = own;
    }
    if (!own)
        return &without_memory;
    own->vacant = own->stuck = own->waits_for_lock = false;
    own->backward_depth = own->holds = 0;
    pthread_setspecific(departures, own);
    return own;
}

static void forget_others(void) {
    for (visitor *other = visitors; other; other = other->next)
        if (other != own) {
            other->inside = false;
            other->vacant = true;
        }
    closer = closer == own ? own : NULL;
}

/* Sleeps without the GIL. False once the deadline has passed. */
static bool pause_until(int64_t deadline_ns) {
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
    PyEval_RestoreThread(thread);
    return off_now_ns() < deadline_ns;
}

static int64_t after(double seconds) {
    return off_now_ns() + (int64_t)(seconds * NS_PER_S);
}

/* One that is inside already goes on, since the closer is waiting for it. */
static bool is_held_up(const visitor *self) {
    return closer && closer != self && !self->inside;
}

void off_gate_pass(void) {
    const visitor *self = this_thread();
    for (int64_t deadline_ns = is_held_up(self) ? after(PASSING_PATIENCE_S) : 0; is_held_up(self);)
        if (!pause_until(deadline_ns))
            break;
}

/* A kernel that calls back into Python gives the GIL up again when that returns, and the callback may run further
 * kernels. Only the place on the stack tells the outermost call's end from theirs.
 *
 * Autograd's threads give the GIL up for good as they start, with no Python code running. They work only while someone
 * is inside, in a backward pass. */
static PyThreadState *enter(void) {
    off_gate_pass();
    visitor *self = this_thread();
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    if (self->inside ? here > self->entered_at : PyEval_GetGlobals() != NULL) {
        self->stuck = self->stuck && self->inside;
        self->entered_at = here;
        self->inside = true;
    }
    return PyEval_SaveThread();
}

static void leave(PyThreadState *thread) {
    if (own && own->inside && (uintptr_t)__builtin_frame_address(0) + FRAME_SLACK_BYTES >= own->entered_at)
        own->inside = false;
    PyEval_RestoreThread(thread);
}

bool off_gate_enter(void) {
    off_gate_pass();
    visitor *self = this_thread();
    if (self->inside)
        return false;
    self->stuck = false;
    self->entered_at = UINTPTR_MAX; /* So every call of PyTorch's is one within. */
    self->inside = true;
    return true;
}

void off_gate_leave(void) {
    this_thread()->inside = false;
}

void off_gate_note_waiting(bool waits) {
    this_thread()->waits_for_lock = waits;
}

static visitor *other_inside(const visitor *self) {
    for (visitor *other = visitors; other; other = other->next) {
        if (other == self || !other->inside || other->waits_for_lock)
            continue;
        bool waits_for_us = backward_has_threads && other->backward_depth && !self->backward_depth && off_in_backward();
        if (!waits_for_us)
            return other;
    }
    return NULL;
}

static bool close_within(double patience_s, bool forgives) {
    visitor *self = this_thread(), *other;
    int64_t deadline_ns = 0;
    if (!closer)
        closer = self;
    while ((other = closer == self ? other_inside(self) : closer)) {
        deadline_ns = deadline_ns ? deadline_ns : after(patience_s);
        if ((other->stuck && other->inside && !forgives) || !pause_until(deadline_ns)) {
            other->stuck = other->inside;
            return false;
        }
        if (!closer)
            closer = self;
    }
    return true;
}

bool off_gate_close(bool is_needed) {
    return !is_needed || close_within(CLOSING_PATIENCE_S, false);
}

void off_gate_open(void) {
    if (own && closer == own && !own->holds)
        closer = NULL;
}

void off_gate_hold(void) {
    this_thread()->holds++;
}

void off_gate_release(void) {
    this_thread()->holds--;
    off_gate_open();
}

static PyObject *alone(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *function;
    int insists;
    if (!PyArg_ParseTuple(arguments, "Op", &function, &insists))
        return NULL;
    off_gate_hold();
    bool closed = close_within(insists ? PASSING_PATIENCE_S : CLOSING_PATIENCE_S, insists);
    PyObject *result = PyObject_CallFunctionObjArgs(function, closed ? Py_True : Py_False, NULL);
    off_gate_release();
    return result;
}

static PyObject *pass_gate(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    off_gate_pass();
    return Py_NewRef(Py_None);
}

static PyCFunctionWithKeywords their_run_backward;

static PyObject *run_backward(PyObject *autograd, PyObject *arguments, PyObject *keywords) {
    visitor *self = this_thread();
    bool outermost = !self->inside && !off_in_backward();
    self->backward_depth += outermost;
    PyObject *result = their_run_backward(autograd, arguments, keywords);
    self->backward_depth -= outermost;
    return result;
}

static PyObject *intercept_backward(PyObject *module, PyObject *arguments) {
    (void)module;
    PyMethodDef *method = off_method_named(arguments);
    bool fits = method && method->ml_flags == (METH_VARARGS | METH_KEYWORDS);
    if (fits && !their_run_backward) {
        their_run_backward = (PyCFunctionWithKeywords)(void (*)(void))method->ml_meth;
        method->ml_meth = (PyCFunction)(void (*)(void))run_backward;
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fits);
}

static void prepare(void) {
    pthread_key_create(&departures, depart);
    pthread_atfork(NULL, NULL, forget_others);
}

static PyObject *watch_threads(PyObject *module, PyObject *on_gpu) {
    (void)module;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static long long known_loads;
    if (!off_find_clearing())
        return NULL;
    pthread_once(&once, prepare);
    backward_has_threads = on_gpu == Py_True;
    long long loads = off_library_loads(), latest = loads - known_loads + SPARE_LIBRARIES;
    /* In this order, so that no thread is seen to enter and not to leave. */
    bool watched = loads == known_loads ||
                   (off_redirect_users("libc10.so", latest, "PyEval_RestoreThread", (void (*)(void))leave) &&
                    off_redirect_users("libc10.so", latest, "PyEval_SaveThread", (void (*)(void))enter));
    if (loads != known_loads)
        off_take_over_callers(latest);
    known_loads = watched ? loads : 0;
    return PyBool_FromLong(watched);
}

PyMethodDef off_gate_functions[] = {
    {"watch_threads", watch_threads, METH_O, NULL},
    {"intercept_backward", intercept_backward, METH_VARARGS, NULL},
    {"pass_gate", pass_gate, METH_NOARGS, NULL},
    {"alone", alone, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
