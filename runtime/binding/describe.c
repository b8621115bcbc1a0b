/* Copies what Python knows about a recording into C. */
#include "runtime/binding/binding.h"

/* Names and commands are the user's, and need not be valid UTF-8. */
static bool copy_text(PyObject *text, char **out) {
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
    if (!bytes)
        return false;
    *out = strdup(PyBytes_AsString(bytes));
    Py_DECREF(bytes);
    return *out || PyErr_NoMemory();
}

static void *allocate_for(PyObject *list, size_t item_bytes, int32_t *count) {
    Py_ssize_t length = PyList_Size(list);
    void *items = length < 0 ? NULL : calloc((size_t)length + 1, item_bytes);
    *count = items ? (int32_t)length : 0;
    return items || length < 0 ? items : PyErr_NoMemory();
}

PyObject *off_python_appended(PyObject *list, PyObject *item) {
    if (!item || PyList_Append(list, item) < 0)
        Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

bool off_python_strings(PyObject *list, char ***strings, int32_t *count) {
    bool ok = (*strings = allocate_for(list, sizeof **strings, count));
    for (int32_t i = 0; ok && i < *count; i++)
        ok = copy_text(PyList_GetItem(list, i), &(*strings)[i]);
    return ok;
}

static bool copy_modules(PyObject *list, off_profile *profile) {
    bool ok = (profile->modules = allocate_for(list, sizeof *profile->modules, &profile->module_count));
    for (int32_t m = 0; ok && m < profile->module_count; m++) {
        off_module *module = &profile->modules[m];
        PyObject *name, *class_name;
        ok = PyArg_ParseTuple(PyList_GetItem(list, m), "UUi", &name, &class_name, &module->parent) &&
             copy_text(name, &module->name) && copy_text(class_name, &module->class_name);
    }
    return ok;
}

bool off_python_describe(PyObject *description, off_profile *profile) {
    PyObject *modules, *model, *command, *framework;
    return PyArg_ParseTuple(description, "OOUUd", &modules, &model, &command, &framework, &profile->step.python_s) &&
           copy_modules(modules, profile) &&
           off_python_strings(model, &profile->step.model, &profile->step.model_count) &&
           copy_text(command, &profile->command) && copy_text(framework, &profile->framework);
}
