/* A GPU's storage whose home no kernel can reach is far. It points at the home's address with a bit set that no real
 * address has, and is sealed: PyTorch raises an error instead of handing that pointer out. Before an operator gets
 * one, Python's lender puts a block under it for the call. */
#ifndef OFF_FAR_H
#define OFF_FAR_H

#include "runtime/binding/storage.h"

#define OFF_FAR_BIT ((uintptr_t)1 << 62)

static inline bool off_is_far(const off_storage *storage) {
    return ((uintptr_t)storage->pointer.data & OFF_FAR_BIT) && !off_is_on_cpu(storage->device);
}

/* These enclose whatever asks for a storage's pointer or changes it, and do nothing unless it is far. */
void off_unseal(off_storage *storage);
void off_seal(off_storage *storage);

/* Whether there is a lender, so that weights and gradients may go far. */
bool off_can_lend(void);

/* The rest needs the GIL. */

/* These come before and after a storage goes far. False with an exception raised. */
void off_begin_lending(void);
bool off_explain_seal(const off_storage *storage);
/* Comes before the script's `data_ptr` of a tensor or a storage. Gives the answer, or None once PyTorch can. */
PyObject *off_far_address(PyObject *owner);
/* Calls a storage's `data_ptr` for ourselves, which clears its mark. */
PyObject *off_ask_unsealed(PyCFunction data_ptr, PyObject *storage);

/* Set while this thread changes a storage's memory, when asking for its pointer is no access. */
extern _Thread_local bool off_is_moving;

#endif
