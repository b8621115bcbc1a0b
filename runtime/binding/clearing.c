/* Stands in for PyTorch's function that clears a mark at a write, which fails an assertion in two cases that our marks
 * bring about: within a parallel loop, and in later versions, such as 2.13, after the marked memory has been replaced.
 */
#include "runtime/binding/far.h"

#include "runtime/devices/origin.h"
#include "runtime/heap/redirect.h"

#include <pthread.h>

#define FIRST_NAME "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"
#define LATER_NAME "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"

static struct {
    void (*clear)(off_storage *);
    bool (*is_in_loop)(void);
    void (*begin_guard)(bool *guard, bool is_in_loop), (*end_guard)(bool *guard);
} theirs;

static bool is_later_version;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void end_turn(bool *guard) {
    theirs.end_guard(guard);
    pthread_mutex_unlock(&lock);
}

/* The threads of a loop take turns, and the first does the work. That may throw, if it has a twin to copy. */
static void clear_in_turn(off_storage *target) {
    __attribute__((cleanup(end_turn))) bool guard = false;
    pthread_mutex_lock(&lock);
    theirs.begin_guard(&guard, false);
    if (off_is_marked(target))
        theirs.clear(target);
}

/* If a weight cannot leave its origin before a write, that takes RAM instead. */
static void clear(off_storage *target) {
    if (!off_is_moving && off_is_marked(target))
        off_origin_move_to_spill(target->pointer.data, NULL);
    if (theirs.is_in_loop())
        clear_in_turn(target);
    else if (off_is_marked(target))
        theirs.clear(target);
}

bool off_find_clearing(void) {
#define FIND(name, member) off_torch_function("libc10.so", name, (void *)&theirs.member)
    if (theirs.clear)
        return true;
    if (!FIND("_ZN3c1013ParallelGuard10is_enabledEv", is_in_loop) || !FIND("_ZN3c1013ParallelGuardC1Eb", begin_guard) ||
        !FIND("_ZN3c1013ParallelGuardD1Ev", end_guard))
        return false;
    is_later_version = FIND(LATER_NAME, clear);
    PyErr_Clear();
    return is_later_version || FIND(FIRST_NAME, clear);
#undef FIND
}

void off_take_over_clearing(off_storage *target) {
    if (is_later_version && target->materialize == theirs.clear)
        target->materialize = clear;
}

void off_trade_pointers(off_storage *a, off_storage *b) {
    off_storage kept = *a;
    a->pointer = b->pointer;
    b->pointer = kept.pointer;
    if (is_later_version) {
        a->materialize = b->materialize;
        b->materialize = kept.materialize;
    }
}

void off_take_over_callers(long long latest) {
    if (theirs.clear && !is_later_version)
        off_redirect_users("libc10.so", latest, FIRST_NAME, (void (*)(void))clear);
}
