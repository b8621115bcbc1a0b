/* The extension module, and its functions that need no engine. */
#include "runtime/binding/far.h"
#include "runtime/binding/objects.h"

#include "base/file.h"
#include "base/numbers.h"
#include "base/size.h"
#include "runtime/heap/heap.h"
#include "runtime/heap/redirect.h"

#include <malloc.h>

PyObject *off_python_error;

static PyObject *read_plan(PyObject *module, PyObject *path) {
    (void)module;
    off_plan plan;
    offrt_error err;
    const char *name = PyBytes_AsString(path);
    if (!name)
        return NULL;
    offrt_status status = off_plan_read(name, &plan, &err);
    if (status != OFFRT_OK)
        return off_python_result(NULL, status, &err);
    PyObject *facts = Py_BuildValue("sLLLL", off_device_names[plan.step.device], (long long)plan.limit_bytes,
                                    (long long)off_plan_peak_bytes(&plan), (long long)plan.step.base_bytes,
                                    (long long)plan.step.slack_bytes);
    off_plan_free(&plan);
    return facts;
}

static PyObject *write_file(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path, *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "ys#", &path, &text, &length))
        return NULL;
    offrt_error err;
    return off_python_result(NULL, off_write_file(path, text, (size_t)length, &err), &err);
}

static PyObject *format_size(PyObject *module, PyObject *bytes) {
    (void)module;
    long long value = PyLong_AsLongLong(bytes);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(off_size(value).text);
}

static PyObject *parse_size(PyObject *module, PyObject *argument) {
    (void)module;
    const char *text = PyUnicode_AsUTF8AndSize(argument, NULL);
    int64_t bytes;
    offrt_error err;
    offrt_status status = text ? off_parse_size(text, &bytes, &err) : OFFRT_INVALID;
    return !text ? NULL : status == OFFRT_OK ? PyLong_FromLongLong(bytes) : off_python_result(NULL, status, &err);
}

static PyObject *mapped_page(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *engine;
    long long size_bytes;
    offrt *rt = PyArg_ParseTuple(arguments, "OL", &engine, &size_bytes) ? off_engine_runtime(engine, NULL) : NULL;
    if (!rt)
        return NULL;
    off_region region;
    offrt_error err;
    offrt_status status = rt->device->ops->grow(rt->device, OFF_TIER_HOST, size_bytes, &region, &err);
    return status == OFFRT_OK ? PyLong_FromVoidPtr(region.device_address) : off_python_result(NULL, status, &err);
}

static PyObject *heap_install(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    /* In this order, so that the real free never sees a block of the heap. */
    if (off_redirect("libc10.so", "free", (void (*)(void))off_heap_free))
        off_redirect("libc10.so", "posix_memalign", (void (*)(void))off_heap_memalign);
    return Py_BuildValue("");
}

static PyObject *heap_do_without(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    mallopt(M_MMAP_THRESHOLD, OFF_HEAP_MIN_BYTES);
    return Py_BuildValue("");
}

static PyObject *heap_set_target(PyObject *module, PyObject *arguments) {
    (void)module;
    long long target_bytes, base_bytes;
    if (!PyArg_ParseTuple(arguments, "LL", &target_bytes, &base_bytes))
        return NULL;
    off_heap_set_target(target_bytes, base_bytes);
    return Py_BuildValue("");
}

static PyObject *heap_release(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    off_heap_release();
    malloc_trim(0);
    return Py_BuildValue("");
}

static PyObject *heap_usage(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    off_heap_usage usage = off_heap_measure();
    return Py_BuildValue("LLL", (long long)usage.allocated_bytes, (long long)usage.base_bytes,
                         (long long)off_resident_peak_bytes());
}

static PyObject *heap_sample(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    off_heap_usage usage = off_heap_measure();
    off_heap_reset_peaks();
    return Py_BuildValue("LLL", (long long)usage.allocated_bytes, (long long)usage.peak_allocated_bytes,
                         (long long)usage.peak_base_bytes);
}

static PyMethodDef functions[] = {
    {"read_plan", read_plan, METH_O, NULL},
    {"parse_size", parse_size, METH_O, NULL},
    {"write_file", write_file, METH_VARARGS, NULL},
    {"format_size", format_size, METH_O, NULL},
    {"mapped_page", mapped_page, METH_VARARGS, NULL},
    {"heap_install", heap_install, METH_NOARGS, NULL},
    {"heap_do_without", heap_do_without, METH_NOARGS, NULL},
    {"heap_set_target", heap_set_target, METH_VARARGS, NULL},
    {"heap_release", heap_release, METH_NOARGS, NULL},
    {"heap_usage", heap_usage, METH_NOARGS, NULL},
    {"heap_sample", heap_sample, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "offplan._native", .m_size = -1,
                                 .m_methods = functions};

static bool add_constants(PyObject *module) {
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"MIN_BYTES", OFF_HEAP_MIN_BYTES},
        {"CPU_ALIGNMENT", OFF_CPU_ALIGNMENT},
        {"WANTS_OPERATIONS", OFF_WANTS_OPERATIONS},
        {"WANTS_TAPE", OFF_WANTS_TAPE},
        {"WANTS_CALLS", OFF_WANTS_CALLS},
        {"WANTS_RECIPE", OFF_WANTS_RECIPE},
        {"WANTS_RESULT", OFF_WANTS_RESULT},
        {"WANTS_PROOF", OFF_WANTS_PROOF},
        {"FAR_BIT", (long)OFF_FAR_BIT},
    };
    for (size_t i = 0; i < OFF_COUNT(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    return true;
}

static bool add_functions(PyObject *module) {
    PyMethodDef *tables[] = {
        off_dispatch_functions, off_lineage_functions,    off_number_functions,    off_gate_functions,
        off_host_functions,     off_host_early_functions, off_inference_functions, off_intercept_functions,
        off_mark_functions,     off_rank_functions,       off_reserve_functions,   off_saved_functions,
        off_sleep_functions,    off_storage_functions,    off_torch_functions,     off_window_functions,
        off_far_functions,      off_upload_functions,     off_copy_functions,      off_writer_functions};
    for (size_t i = 0; i < OFF_COUNT(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return false;
    return true;
}

struct off_words off_words;

static bool make_words(void) {
#define MAKE(word) (off_words.word = PyUnicode_InternFromString(#word)) &&
    return OFF_WORDS(MAKE)(off_words.nothing = PyUnicode_FromString(""));
#undef MAKE
}

struct off_types off_types;

/* The module keeps it alive. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added ? (PyTypeObject *)type : NULL;
}

static bool add_types(PyObject *module) {
    off_types.block = add_type(module, &off_block_spec);
    off_types.saved = off_types.block ? add_type(module, &off_saved_spec) : NULL;
    off_types.ledger = off_types.saved ? add_type(module, &off_ledger_spec) : NULL;
    return off_types.ledger && add_type(module, &off_engine_spec) && add_type(module, &off_pacer_spec) &&
           add_type(module, &off_lineage_spec);
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && make_words())
        off_python_error = PyErr_NewExceptionWithDoc(
            "offplan.Error", "Offloading failed. The message names the cause; every tensor still holds its data.",
            PyExc_RuntimeError, NULL);
    if (!off_python_error || !add_types(module) || PyModule_AddObjectRef(module, "Error", off_python_error) < 0 ||
        !add_functions(module) || !add_constants(module) ||
        PyModule_AddStringConstant(module, "VERSION", OFF_VERSION) < 0)
        Py_CLEAR(module);
    return module;
}
