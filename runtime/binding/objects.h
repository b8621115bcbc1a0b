/* The extension's types that work together at every tick: Block, Saved, Ledger and Pacer. _native.pyi documents them.
 * Unless it says otherwise, a function that returns NULL or false has raised an exception. */
#ifndef OFF_OBJECTS_H
#define OFF_OBJECTS_H

#include "runtime/binding/storage.h"

#include <structmember.h>

#define OFF_FIELD(object, name, type, field)                                                                           \
    { name, type, offsetof(object, field), 0, NULL }

/* Defines traverse, clear and deallocate for a type whose references are all in its array `references`. */
#define OFF_COLLECTED(object)                                                                                          \
    static int traverse(object *self, visitproc visit, void *arg) { /* NOLINT(bugprone-macro-parentheses) */           \
        Py_VISIT(Py_TYPE((PyObject *)self));                                                                           \
        for (size_t i = 0; i < OFF_COUNT(self->references); i++)                                                       \
            Py_VISIT(self->references[i]);                                                                             \
        return 0;                                                                                                      \
    }                                                                                                                  \
    static int clear(object *self) { /* NOLINT(bugprone-macro-parentheses) */                                          \
        for (size_t i = 0; i < OFF_COUNT(self->references); i++)                                                       \
            Py_CLEAR(self->references[i]);                                                                             \
        return 0;                                                                                                      \
    }                                                                                                                  \
    static void deallocate(object *self) { /* NOLINT(bugprone-macro-parentheses) */                                    \
        PyTypeObject *type = Py_TYPE((PyObject *)self);                                                                \
        PyObject_GC_UnTrack(self);                                                                                     \
        clear(self);                                                                                                   \
        PyObject_GC_Del(self);                                                                                         \
        Py_DECREF((PyObject *)type);                                                                                   \
    }

typedef struct off_ledger {
    PyObject ob_base;
    union {
        struct {
            PyObject *engine, *buffer_type;
            PyObject *by_key, *deaths, *visited;
            PyObject *kept; /* how many Saved objects keep each storage that has no buffer, by its key */
        };
        PyObject *references[6];
    };
    long long clock;
    unsigned long thread;
    int idle_ticks;
    unsigned short device; /* as in off_storage */
    char addresses_fixed;
} off_ledger;

typedef struct off_block {
    PyObject ob_base;
    union { /* NULL reads as None */
        struct {
            PyObject *registry, *name, *recipe, *held, *block;
            PyObject *storage, *snapshot, *tensor; /* weak references */
        };
        PyObject *references[8];
    };
    offrt_buffer *handle;
    LIST_HEAD(, off_saved) savers;
    unsigned long long key, address, marked_in;
    long long size_bytes, idle_from;
    int kind, skew_bytes, move_count, own_aliases, saver_count;
    char written, away, exposed, left_exposed, on_loan;
} off_block;

typedef struct off_saved {
    PyObject ob_base;
    PyObject *tensor, *label;
    PyObject *attributes;  /* of the tensor that `tensor` is an alias of; NULL if it is that tensor itself */
    PyObject *replacement; /* what the script has since assigned to that tensor's `.data` */
    long long producer;    /* the autograd node that made it, for which the old data still counts */
    off_block *buffer;
    off_ledger *keeper; /* while it counts towards `kept` there, under `key` */
    PyObject *key;
    long long version, born;
    char computed;
    char is_compiled; /* compiled code will say when it needs the tensor */
    LIST_ENTRY(off_saved) of_buffer;
    TAILQ_ENTRY(off_saved) of_all;
} off_saved;

extern struct off_types { PyTypeObject *block, *saved, *ledger; } off_types;

static inline bool off_is_set(const PyObject *field) {
    return field && field != Py_None;
}

/* Drops a result, and says whether there was one. */
static inline bool off_succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

/* Drops a result, and says whether it was true. An exception stays raised. */
static inline bool off_is_true(PyObject *result) {
    bool answer = result && PyObject_IsTrue(result) == 1;
    Py_XDECREF(result);
    return answer;
}

/* Drops a result, and gives its value. -1 with an exception raised. */
static inline long long off_integer(PyObject *result) {
    long long value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return value;
}

/* Takes over the reference. */
static inline void off_put(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = value;
    Py_XDECREF(old);
}

#define OFF_CALL(object, method, ...) PyObject_CallMethodObjArgs((PyObject *)(object), off_words.method, __VA_ARGS__)

/* block.c */

bool off_block_is_alive(const off_block *block);
bool off_block_is_over(const off_block *block);
/* Has the ledger look at it at the next tick. */
bool off_block_doubt(off_block *block);

/* saved.c */

/* `is_alias` makes it hold a detached alias instead of the tensor itself. */
off_saved *off_saved_new(PyObject *tensor, PyObject *label, bool is_alias);
void off_saved_attach(off_saved *saved, off_block *buffer);
bool off_saved_keep(off_saved *saved, off_ledger *ledger, PyObject *key);
/* What backward is to get, after the check that autograd leaves to whoever hooks saved tensors. */
PyObject *off_saved_checked(const off_saved *saved);
/* A list of those that a ledger keeps, oldest first, which it then no longer does. */
PyObject *off_saved_take_kept(off_ledger *ledger, PyObject *unused);

/* ledger.c */

/* A borrowed reference, or NULL with no exception. */
off_block *off_ledger_find(const off_ledger *ledger, PyObject *key);
/* Each gives the tensor's buffer, or None. `name` may be None. */
PyObject *off_ledger_buffer_of(off_ledger *self, PyObject *value);
PyObject *off_ledger_adopt(off_ledger *ledger, PyObject *tensor, int kind, PyObject *name);
bool off_ledger_bury(off_ledger *ledger);

/* windows.c */

/* Whether a CPU buffer can leave or come back under the address that it has. */
bool off_window_is_possible(const off_block *block);
/* Puts the home behind `at`, which is the block's address or NULL for a new one. */
bool off_window_open(off_block *block, char *home, char *at);
/* Puts the donor's memory in the home's place. */
void off_window_close(off_block *block, off_storage *donor);

#endif
