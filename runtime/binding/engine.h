/* The parts of _native.Engine that its files share. */
#ifndef OFF_ENGINE_H
#define OFF_ENGINE_H

#include "runtime/binding/binding.h"

typedef struct engine {
    PyObject ob_base;
    offrt *rt;
    off_recorder *recorder;              /* the one at work, or NULL */
    OFF_ARRAY(off_recorder *) recorders; /* by number; NULL once closed */
    off_findings findings;
    off_sweeper *sweeper;
    off_python_client client;
    int busy;                          /* calls that are under way without the GIL */
    OFF_ARRAY(offrt_buffer *) buffers; /* the argument of the call under way */
} engine;

#define WITHOUT_GIL(statement)                                                                                         \
    do {                                                                                                               \
        self->busy++;                                                                                                  \
        PyThreadState *thread = PyEval_SaveThread();                                                                   \
        statement;                                                                                                     \
        PyEval_RestoreThread(thread);                                                                                  \
        self->busy--;                                                                                                  \
    } while (0)

/* A signal handler can close the engine between any two lines of Python. */
bool off_engine_is_open(const engine *self);

/* Reads the handle of each Python buffer in a sequence, which may be NULL. One that has been removed has none. */
bool off_engine_read_buffers(engine *self, PyObject *sequence);

/* Comes after whatever may have made homes on the disk. */
void off_engine_mind_homes(const engine *self);

/* The first three give false with an exception raised. */
struct off_block;
bool off_engine_add(engine *self, struct off_block *block);
bool off_engine_remove(engine *self, struct off_block *block);
bool off_engine_tick(engine *self, int kind, const char *label, PyObject *uses, int64_t input_bytes);
unsigned off_engine_wants(const engine *self);

/* recording.c */
/* Opens a recorder, and gives its number. */
offrt_status off_engine_new_recorder(engine *self, int *number, offrt_error *err);
/* clang-format off */
#define OFF_RECORDING_METHODS(X)                                                                                       \
    X(open_recorder, METH_NOARGS) X(resume_recorder, METH_VARARGS) X(suspend_recorder, METH_NOARGS)                    \
    X(close_recorder, METH_O) X(recorded, METH_O) X(set_room, METH_O) X(is_recording, METH_NOARGS) X(touch, METH_O)    \
    X(begin_trial, METH_VARARGS) X(end_trial, METH_NOARGS) X(confirm_trials, METH_O) X(write_profile, METH_VARARGS) \
    X(hurry, METH_NOARGS) X(note_result, METH_O) X(note_repeat, METH_VARARGS)

/* plans.c */
#define OFF_PLAN_METHODS(X)                                                                                            \
    X(set_plan, METH_O) X(add_plan, METH_O) X(use_plan, METH_VARARGS) X(remove_plan, METH_O) X(expects, METH_VARARGS)  \
    X(repeat_step, METH_NOARGS) X(progress, METH_NOARGS) X(departures, METH_NOARGS) X(count_as_recorded, METH_NOARGS)  \
    X(has_recipes, METH_NOARGS) X(planned_labels, METH_O) X(silent_labels, METH_O) X(check_model, METH_O)              \
    X(planned_model, METH_NOARGS) X(planned_names, METH_VARARGS) X(has_fallback, METH_NOARGS) X(fall_back, METH_O)

/* early.c */
#define OFF_EARLY_METHODS(X)                                                                                           \
    X(early_now, METH_NOARGS) X(step_aside, METH_O) X(pass_place, METH_VARARGS) X(exchange, METH_O)
/* clang-format on */

#define OFF_DECLARE(name, flags) PyObject *off_engine_##name(engine *self, PyObject *arguments);
OFF_RECORDING_METHODS(OFF_DECLARE)
OFF_PLAN_METHODS(OFF_DECLARE)
OFF_EARLY_METHODS(OFF_DECLARE)
#undef OFF_DECLARE

#endif
