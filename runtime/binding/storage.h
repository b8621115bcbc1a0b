/* PyTorch's storages as they lie in memory. _torch/probe.py verifies this layout before anything uses it. */
#ifndef OFF_STORAGE_H
#define OFF_STORAGE_H

#include "runtime/binding/binding.h"

/* c10::DataPtr without its device. */
typedef struct off_data_pointer {
    void *data;
    void (*deleter)(void *);
    void *context; /* the deleter's argument: `data`, unless the memory is foreign or marked copy-on-write */
} off_data_pointer;

/* The start of c10::StorageImpl. Its address is the storage's key. */
typedef struct off_storage {
    void (**virtual_table)(struct off_storage *);
    uint64_t reference_counts; /* the strong ones in the lower half */
    off_data_pointer pointer;
    uint16_t device; /* its type, and above that its index */
    int64_t size_bytes;
    uint64_t flags;
    union {
        void *allocator; /* at first */
        struct {
            void (*materialize)(struct off_storage *); /* NULL unless it is marked copy-on-write */
            void *later_allocator;
        }; /* in later versions, such as 2.13 */
    };
} off_storage;

/* The start of c10::TensorImpl. */
typedef struct off_tensor_start {
    void *virtual_table;
    uint64_t reference_counts;
    off_storage *storage;
} off_tensor_start;

static inline bool off_is_marked(const off_storage *storage) {
    return storage->pointer.data != storage->pointer.context;
}

static inline bool off_is_on_cpu(uint16_t device) {
    return (device & UINT8_MAX) == 0;
}

/* How many tensors share a storage that has a Python object. */
static inline long off_tensor_count(const off_storage *storage) {
    return (long)(uint32_t)storage->reference_counts - 1;
}

/* NULL for anything but a tensor that has one. */
off_storage *off_storage_under(PyObject *object);

/* Each frees the storage's memory. It then points at memory that it does not own, or has the donor's. */
void off_repoint(off_storage *target, void *address, int64_t size_bytes);
void off_transplant(off_storage *target, off_storage *donor, int skew_bytes);

/* marks.c. These take a torch.UntypedStorage, and give NULL or false with an exception raised. */
off_storage *off_storage_of(PyObject *storage);
bool off_watch(PyObject *storage, PyObject *note);
bool off_unwatch(PyObject *storage);
bool off_unwatch_to_move(PyObject *storage); /* No write is to follow, and it has no twin. */
PyObject *off_note_of(PyObject *storage);
bool off_has_our_mark(PyObject *storage);
/* The other way round. */
PyObject *off_storage_object(off_storage *storage);
/* Marks one that Python has never seen, unless it is marked already. Needs no GIL, and raises nothing. */
bool off_mark_new(off_storage *storage);
/* A borrowed reference to an entry of an object's own dictionary, or NULL with no exception. */
PyObject *off_own_attribute(PyObject *object, PyObject *name);

/* clearing.c. Once the first has succeeded, the others have our function clear marks: that of one storage, in versions
 * where it holds a pointer to that, and otherwise all that the `latest` libraries to be loaded meet. */
bool off_find_clearing(void);
void off_take_over_clearing(off_storage *target);
void off_take_over_callers(long long latest);
/* Swaps two storages' pointers, with what clears their marks. */
void off_trade_pointers(off_storage *a, off_storage *b);

#endif
