/* The Python extension offplan._native. _native.pyi documents what it offers. */
#ifndef OFF_BINDING_H
#define OFF_BINDING_H

#include <Python.h>

#include "profiler/recorder/recorder.h"
#include "runtime/core/runtime.h"
#include "runtime/heap/sweeper.h"

/* Of PyTorch's CPU blocks. Kernels are chosen by an address modulo this, so a move must keep it. */
#define OFF_CPU_ALIGNMENT 64

/* Names of attributes, made once. */
/* clang-format off */
#define OFF_WORDS(X)                                                                                                   \
    X(_cdata) X(_offplan_exports) X(_offplan_note) X(addresses_fixed) X(allocate) X(allocate_if_room)                  \
    X(contended) X(data_ptr) X(declare_over) X(discard) X(drop) X(handle) X(hold) X(inspect) X(join)                 \
    X(matches) X(memory) X(move) X(must_stay) X(part) X(recompute) X(sample) X(scratch) X(visited)                 \
    X(visits) X(warn) X(will_write)
/* clang-format on */
#define OFF_WORD(word) PyObject *word;
extern struct off_words { OFF_WORDS(OFF_WORD) } off_words;
#undef OFF_WORD

/* Stores the address of a function or a variable, as the loader would find it for one of PyTorch's libraries: whatever
 * is preloaded or global comes first. False with an exception raised. */
bool off_torch_function(const char *library, const char *name, void *variable);

/* The `user` of a runtime whose tags are Python objects. */
typedef struct off_python_client {
    PyObject *device;
    PyObject *raised[3]; /* the first exception that a callback raised, kept until the runtime returns */
} off_python_client;

/* Fills in the callbacks. They take the GIL themselves. */
void off_python_client_attach(off_python_client *client, offrt_options *options);
extern const off_witness off_python_witness;
void off_python_sample(void *user, off_memory_sample *out);

/* The result of a call into the runtime: None, or NULL with a callback's exception or offplan.Error raised. */
PyObject *off_python_result(off_python_client *client, offrt_status status, const offrt_error *err);

/* Fills in the parts of a profile that only Python knows. False with an exception raised. */
bool off_python_describe(PyObject *description, off_profile *profile);

/* A malloc'ed copy of each str in a list. On failure false, with an exception raised; the caller frees either way. */
bool off_python_strings(PyObject *list, char ***strings, int32_t *count);

/* Appends a new reference to a list. On failure drops the list too, and returns NULL. */
PyObject *off_python_appended(PyObject *list, PyObject *item);

/* Fills in a finished profile's candidates for updates on the host. False with an exception raised. */
bool off_python_candidates(PyObject *by_name, off_profile *profile);

/* The runtime of a _native.Engine, and its client if `client` is not NULL. NULL, with an exception raised, if it is
 * closed. */
offrt *off_engine_runtime(PyObject *object, off_python_client **client);

/* While it is set, this thread's requests of PyTorch's CUDA allocator fail instead of shedding or going over. */
void off_reserve_set_optional(bool is_optional);

extern PyObject *off_python_error;
extern PyType_Spec off_engine_spec, off_block_spec;
extern PyMethodDef off_mark_functions[];
extern PyMethodDef off_torch_functions[];
extern PyMethodDef off_storage_functions[];
extern PyMethodDef off_host_functions[];
extern PyMethodDef off_inference_functions[];
extern PyMethodDef off_rank_functions[];
extern PyMethodDef off_reserve_functions[];
extern PyMethodDef off_sleep_functions[];

#endif
