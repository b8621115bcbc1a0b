/* The functions that only inference needs. */
#include "runtime/binding/engine.h"

#include "runtime/core/inference.h"

static PyObject *inference_casts(PyObject *module, PyObject *object) {
    (void)module;
    const offrt *rt = off_engine_runtime(object, NULL);
    if (!rt || !rt->plan.step.inference)
        return rt ? Py_BuildValue("") : NULL;
    const off_step *step = &rt->plan.step;
    PyObject *rows = PyList_New(0);
    for (const off_buffer *b = step->buffers; rows && b < step->buffers + step->buffer_count; b++)
        if (b->cast)
            rows = off_python_appended(
                rows, Py_BuildValue("sss", step->buffers[b->cast_of].name, b->name, off_cast_names[b->cast]));
    return rows;
}

static PyObject *casts_in_use(PyObject *module, PyObject *object) {
    (void)module;
    const offrt *rt = off_engine_runtime(object, NULL);
    PyObject *names = rt ? PyList_New(0) : NULL;
    const char *name;
    for (int32_t cursor = 0; names && (name = off_next_cast_in_use(rt, &cursor));)
        names = off_python_appended(names, PyUnicode_FromString(name));
    return names;
}

static PyObject *note_call(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *object;
    long long input_bytes;
    if (!PyArg_ParseTuple(arguments, "OL", &object, &input_bytes) || !off_engine_runtime(object, NULL))
        return NULL;
    off_recorder *recorder = ((engine *)object)->recorder;
    if (recorder)
        off_recorder_note_call(recorder, input_bytes);
    return Py_BuildValue("");
}

PyMethodDef off_inference_functions[] = {
    {"inference_casts", inference_casts, METH_O, NULL},
    {"casts_in_use", casts_in_use, METH_O, NULL},
    {"note_call", note_call, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
