/* The parts of _native.Engine that its files share. */
#ifndef OFF_ENGINE_H
#define OFF_ENGINE_H

#include "runtime/binding/binding.h"

typedef struct engine {
    PyObject ob_base;
    offrt *rt;
    off_recorder *recorder;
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
PyObject *off_engine_touch(engine *self, PyObject *sequence);
PyObject *off_engine_begin_trial(engine *self, PyObject *arguments);
PyObject *off_engine_end_trial(engine *self, PyObject *unused);
PyObject *off_engine_confirm_trials(engine *self, PyObject *sequence);
PyObject *off_engine_write_profile(engine *self, PyObject *arguments);

#endif
