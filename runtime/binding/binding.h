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
    X(_buffers) X(after_accumulation)                                                                                  \
    X(__call__) X(__enter__) X(__exit__) X(_cdata) X(_modules) X(_offplan_addressed) X(_offplan_exports)               \
    X(_offplan_note) X(_offplan_stays) X(_parameters) X(_post_accumulate_grad_hooks) X(_sequence_nr) X(_version)       \
    X(acquire) X(allocate) X(allocate_if_room) X(around_tick) X(before_moves) X(before_tick) X(data_ptr) X(detach)     \
    X(discard) X(drop) X(end_call) X(end_visit) X(grad) X(grad_fn) X(guard_kept) X(hold) X(inspect) X(is_leaf) X(join) \
    X(leave_home) X(matches) X(memory) X(move) X(on_entry) X(on_gradient) X(on_resume) X(on_save) X(on_unpack) X(part) \
    X(pinned) X(recompute) X(release) X(rename) X(requires_grad) X(resizable) X(sample) X(scratch) X(untyped_storage)  \
    X(warn) X(watch_saved_tensors) X(weights_of) X(will_write)
/* PyTorch's classes and functions, which _torch/probe.py hands over by these names. */
#define OFF_TORCH(X)                                                                                                   \
    X(Parameter) X(Tensor) X(current_node) X(local) X(refuse_modified) X(set_compiler) X(storage_at) \
    X(top_saved_tensor_hooks)       \
    X(unseen)
/* clang-format on */
#define OFF_WORD(word) PyObject *word;
extern struct off_words { OFF_WORDS(OFF_WORD) PyObject *nothing; } off_words;
extern struct off_torch { OFF_TORCH(OFF_WORD) } off_torch;
#undef OFF_WORD

/* About this thread. Only after `learn_torch`. */
bool off_in_backward(void);
bool off_is_tracing(void);
long long off_forward_node(void);
/* Whether an observer of ours is its one dispatch mode. */
bool off_has_only_observer(void);
/* While it is above zero, this thread's lineage takes no notice of operator calls. */
extern _Thread_local int off_hidden_calls;

/* An exception stays raised after these two. */
/* Drops an autograd node, and gives a number for it that is negative, and so is no forward node's. */
long long off_node_number(PyObject *node, long long for_none);
/* That of the node whose gradient is being computed, or -1. */
long long off_backward_node(void);

/* The current GPU and its current stream. Only after off_find_streams, which gives false with an exception raised. */
bool off_find_streams(void);
bool off_current_stream(int *gpu, void **stream);
void *off_stream_of(int gpu);

/* The entry of a built-in type's table, given the type and a name. NULL if it has none, or with an exception raised. */
PyMethodDef *off_method_named(PyObject *arguments);
/* Set just before a call of an intercepted method that its listener is not to hear of. */
extern bool off_asks_for_itself;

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

/* How many calls into a runtime have ended. The script runs only between them. */
extern unsigned long long off_engine_calls;

/* The result of a call into the runtime: None, or NULL with a callback's exception or offplan.Error raised. */
PyObject *off_python_result(off_python_client *client, offrt_status status, const offrt_error *err);

/* Fills in the parts of a profile that only Python knows. False with an exception raised. */
bool off_python_describe(PyObject *description, off_profile *profile);

/* A malloc'ed copy of each str in a list. On failure false, with an exception raised; the caller frees either way. */
bool off_python_strings(PyObject *list, char ***strings, int32_t *count);

/* Appends a new reference to a list. On failure drops the list too, and returns NULL. */
PyObject *off_python_appended(PyObject *list, PyObject *item);

/* Fills in a finished profile's candidates for updates on the host and for early ones. False with an exception raised.
 */
bool off_python_candidates(PyObject *both, off_profile *profile);

/* The runtime of a _native.Engine, and its client if `client` is not NULL. NULL, with an exception raised, if it is
 * closed. */
offrt *off_engine_runtime(PyObject *object, off_python_client **client);

/* While it is set, this thread's requests of PyTorch's CUDA allocator fail instead of shedding or going over. */
void off_reserve_set_optional(bool is_optional);

extern PyObject *off_python_error;
extern PyType_Spec off_engine_spec, off_block_spec, off_ledger_spec, off_lineage_spec, off_pacer_spec, off_saved_spec;
extern PyMethodDef off_copy_functions[], off_writer_functions[], off_dispatch_functions[], off_far_functions[],
    off_lineage_functions[], off_number_functions[], off_gate_functions[], off_host_functions[],
    off_host_early_functions[], off_inference_functions[], off_intercept_functions[], off_mark_functions[],
    off_rank_functions[], off_reserve_functions[], off_saved_functions[], off_sleep_functions[],
    off_storage_functions[], off_torch_functions[], off_upload_functions[], off_window_functions[];

#endif
