/* Has weights leave a file before this process opens it for writing. A lease does that for any process, but not on
 * every file, nor for long enough, and it cannot refuse the writer if the weights have nowhere to go. */
#include "runtime/binding/objects.h"
#include "runtime/devices/origin.h"

#include <dlfcn.h>
#include <fcntl.h>

/* Anything but a path, such as a descriptor, is passed over. */
static PyObject *leave_file(PyObject *module, PyObject *name) {
    (void)module;
    PyObject *path;
    if (!PyUnicode_FSConverter(name, (void *)&path)) {
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }
    offrt_error cause;
    const char *text = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status = off_origins_leave(text, &cause);
    PyEval_RestoreThread(thread);
    if (status)
        PyErr_Format(off_python_error, "%s holds the only copy of some weights, so it was left alone: %s", text,
                     cause.message);
    Py_DECREF(path);
    return status ? NULL : Py_NewRef(Py_None);
}

/* A hook in Python would slow down every `id`. */
static int audit(const char *event, PyObject *arguments, void *unused) {
    (void)unused;
    if (!off_origins_exist())
        return 0;
    bool writes = strcmp(event, "os.truncate") == 0 || (strcmp(event, "open") == 0 && PyTuple_Size(arguments) == 3 &&
                                                        PyLong_Check(PyTuple_GetItem(arguments, 2)) &&
                                                        PyLong_AsLong(PyTuple_GetItem(arguments, 2)) & O_ACCMODE);
    return !writes || off_succeeded(leave_file(NULL, PyTuple_GetItem(arguments, 0))) ? 0 : -1;
}

static PyObject *watch_writers(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    int (*add_hook)(int (*)(const char *, PyObject *, void *), void *);
    void *found = dlsym(RTLD_DEFAULT, "PySys_AddAuditHook"); /* It is outside the stable ABI. */
    memcpy((void *)&add_hook, (void *)&found, sizeof found);
    return found && add_hook(audit, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef off_writer_functions[] = {
    {"leave_file", leave_file, METH_O, NULL},
    {"watch_writers", watch_writers, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
