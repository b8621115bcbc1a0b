/* _native.Pacer, the base of the ticker. pacer.c is its way into the engine, and hooks.c what PyTorch calls. */
#ifndef OFF_PACER_H
#define OFF_PACER_H

#include "runtime/binding/engine.h"
#include "runtime/binding/objects.h"

typedef struct off_pacer {
    PyObject ob_base;
    union {
        struct {
            PyObject *buffers, *device, *features, *lock;
            PyObject *unseen; /* the context that switches function modes off */
            PyObject *names, *silent, *stack, *deferred, *unpacked;
            PyObject *owned;    /* what the module just entered, or the operation under way, uses */
            PyObject *operands; /* what the autograd node `node` has saved or unpacked so far */
            PyObject *output;   /* a weak reference to the latest tensor that a module has returned */
        };
        PyObject *references[13];
    };
    long long node;
    long long compiled_node; /* the latest whose forward pass was compiled code that ticks */
    int failures, gpu;
    void *stream; /* the one that the engine has been told is current, if it `knows_stream` */
    char knows_stream, attached, inside, capturing, paused;
} off_pacer;

static inline off_ledger *off_pacer_ledger(const off_pacer *self) {
    return (off_ledger *)self->buffers;
}

static inline engine *off_pacer_engine(const off_pacer *self) {
    return (engine *)off_pacer_ledger(self)->engine;
}

bool off_pacer_attends(const off_pacer *self);

/* An exception stays raised after these two. */
/* Stands in for a tick that the plan has no use for, while the run needs no guard. */
bool off_pacer_passes_over(off_pacer *self, int kind, PyObject *label);
/* Stands in for a save or an unpack that concerns nothing which moves. */
bool off_pacer_passes_quietly(off_pacer *self, int kind, PyObject *label, const off_block *buffer, int64_t fresh_bytes);

/* `uses` may be NULL. */
bool off_pacer_tick(off_pacer *self, int kind, PyObject *label, PyObject *uses, int64_t input_bytes);
/* As the ledger does, unless the engine is out of reach. */
PyObject *off_pacer_adopt(off_pacer *self, PyObject *tensor, int kind, PyObject *name);
/* Calls each feature that listens to an event. The arguments end at the first NULL. */
bool off_pacer_tell(const off_pacer *self, PyObject *event, PyObject *first, PyObject *second);

/* Calls a method whether or not an exception is raised, and keeps the first. It gets any argument three times, as the
 * end of a context does. */
void off_call_anyway(PyObject *object, PyObject *method, PyObject *argument);

/* hooks.c */
PyObject *off_hook_pack(off_pacer *self, PyObject *tensor);
PyObject *off_hook_unpack(off_pacer *self, PyObject *saved);
PyObject *off_hook_gradient_ready(off_pacer *self, PyObject *parameter);
PyObject *off_hook_enter(off_pacer *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *off_hook_descend(off_pacer *self, PyObject *arguments);
PyObject *off_hook_note_output(off_pacer *self, PyObject *output);
PyObject *off_hook_leave(off_pacer *self, PyObject *token);

#endif
