/* A table by the storages' addresses. It outlives them, so every new mark clears its storage's entry, and the whole is
 * emptied after each step. */
#include "runtime/binding/numbers.h"

#include <pthread.h>

#define LEAST_CELLS 1024

typedef struct entry {
    const off_storage *storage;
    off_data_pointer pointer;
    off_number number;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *cells;
static size_t cell_count;
static _Atomic size_t entry_count;

static entry *cell_for(entry *table, size_t count, const off_storage *storage) {
    size_t at = (size_t)(((uintptr_t)storage * 0x9E3779B97F4A7C15U) >> 32);
    while (table[at & (count - 1)].storage && table[at & (count - 1)].storage != storage)
        at++;
    return &table[at & (count - 1)];
}

static bool make_room(void) {
    if (cells && 2 * (entry_count + 1) <= cell_count)
        return true;
    size_t count = cell_count ? 2 * cell_count : LEAST_CELLS;
    entry *table = calloc(count, sizeof *table);
    if (!table)
        return false;
    for (size_t i = 0; cells && i < cell_count; i++)
        if (cells[i].storage)
            *cell_for(table, count, cells[i].storage) = cells[i];
    free(cells);
    cells = table;
    cell_count = count;
    return true;
}

off_number off_number_of(const off_storage *storage) {
    if (!entry_count || !off_is_marked(storage))
        return 0;
    pthread_mutex_lock(&lock);
    entry found = *cell_for(cells, cell_count, storage);
    pthread_mutex_unlock(&lock);
    return memcmp(&found.pointer, &storage->pointer, sizeof found.pointer) == 0 ? found.number : 0;
}

void off_set_number(const off_storage *storage, off_number number) {
    if (!number && !entry_count)
        return;
    pthread_mutex_lock(&lock);
    entry *cell = cells ? cell_for(cells, cell_count, storage) : NULL;
    if (!cell || !cell->storage) {
        cell = number && make_room() ? cell_for(cells, cell_count, storage) : NULL;
        entry_count += cell != NULL;
    }
    if (cell)
        *cell = (entry){storage, storage->pointer, number};
    pthread_mutex_unlock(&lock);
}

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void give_lock(void) {
    pthread_mutex_unlock(&lock);
}

static void mind_forks(void) {
    pthread_atfork(take_lock, give_lock, give_lock);
}

off_number off_new_numbers(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Atomic uint32_t serial;
    pthread_once(&once, mind_forks);
    return (off_number)++serial << 32;
}

static PyObject *forget_numbers(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    take_lock();
    if (entry_count)
        memset(cells, 0, cell_count * sizeof *cells);
    entry_count = 0;
    give_lock();
    return Py_NewRef(Py_None);
}

static PyObject *number_of(PyObject *module, PyObject *storage) {
    (void)module;
    const off_storage *target = off_storage_of(storage);
    return target ? PyLong_FromUnsignedLongLong(off_number_of(target)) : NULL;
}

static PyObject *set_number(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *storage;
    unsigned long long number = off_new_numbers();
    if (!PyArg_ParseTuple(arguments, "O|K", &storage, &number) || (number && !off_watch(storage, Py_None)))
        return NULL;
    const off_storage *target = off_storage_of(storage);
    if (target)
        off_set_number(target, number);
    return target ? PyLong_FromUnsignedLongLong(off_number_of(target)) : NULL;
}

PyMethodDef off_number_functions[] = {
    {"forget_numbers", forget_numbers, METH_NOARGS, NULL},
    {"number_of", number_of, METH_O, NULL},
    {"set_number", set_number, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
