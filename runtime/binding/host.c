/* What updates on the host need from C. */
#include "runtime/binding/binding.h"

#include "runtime/core/host_access.h"
#include "runtime/host/update.h"

static off_operands operands_at(const unsigned long long addresses[5]) {
    return (off_operands){.weights = (void *)(uintptr_t)addresses[0],
                          .gradients = (void *)(uintptr_t)addresses[1],
                          .masters = (float *)(uintptr_t)addresses[2],
                          .first_moments = (float *)(uintptr_t)addresses[3],
                          .second_moments = (float *)(uintptr_t)addresses[4]};
}

static PyObject *host_update(PyObject *module, PyObject *arguments, PyObject *keywords) {
    (void)module;
    static char *names[] = {"",         "",       "",     "",      "lr",  "weight_decay", "decoupled_weight_decay",
                            "maximize", "scale",  "step", "betas", "eps", "momentum",     "dampening",
                            "nesterov", "before", NULL};
    off_update_rule rule = {.gradient_scale = 1, .step = 1};
    unsigned long long addresses[5], old[5] = {0};
    int method, weight_dtype, gradient_dtype, thread_count, decoupled = 0, maximize = 0, nesterov = 0;
    long long count, step = 1;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "i(Lii)(KKKKK)i|$ddppdL(dd)dddp(KKKKK)", names, &method, &count, &weight_dtype,
            &gradient_dtype, &addresses[0], &addresses[1], &addresses[2], &addresses[3], &addresses[4], &thread_count,
            &rule.lr, &rule.weight_decay, &decoupled, &maximize, &rule.gradient_scale, &step, &rule.beta1, &rule.beta2,
            &rule.eps, &rule.momentum, &rule.dampening, &nesterov, &old[0], &old[1], &old[2], &old[3], &old[4]))
        return NULL;
    rule.method = method;
    rule.step = step;
    rule.decoupled_weight_decay = decoupled;
    rule.maximize = maximize;
    rule.nesterov = nesterov;
    off_operands operands = operands_at(addresses), before = operands_at(old);
    operands.count = count;
    operands.weight_dtype = weight_dtype;
    operands.gradient_dtype = gradient_dtype;
    operands.before = before.weights ? &before : NULL;
    offrt_error err;
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status = off_host_update(&rule, &operands, off_best_variant(), thread_count, &err);
    PyEval_RestoreThread(thread);
    return off_python_result(NULL, status, &err);
}

static PyObject *host_variant(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(off_variant_names[off_best_variant()]);
}

static PyObject *host_calibrate(PyObject *module, PyObject *arguments) {
    (void)module;
    int thread_count;
    if (!PyArg_ParseTuple(arguments, "i", &thread_count))
        return NULL;
    double bytes_per_s;
    offrt_error err;
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status = off_host_calibrate(thread_count, &bytes_per_s, &err);
    PyEval_RestoreThread(thread);
    return status == OFFRT_OK ? PyFloat_FromDouble(bytes_per_s) : off_python_result(NULL, status, &err);
}

static PyObject *host_plan(PyObject *module, PyObject *engine) {
    (void)module;
    const offrt *rt = off_engine_runtime(engine, NULL);
    PyObject *names = rt ? PyList_New(0) : NULL;
    for (int32_t b = 0; names && b < rt->plan.step.buffer_count; b++) {
        const off_buffer *buffer = &rt->plan.step.buffers[b];
        if (!buffer->updated_on_host || buffer->kind != OFFRT_PARAMETER)
            continue;
        PyObject *name = PyUnicode_FromString(buffer->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names ? Py_BuildValue("Ns", names, off_master_names[rt->plan.master]) : NULL;
}

static PyObject *host_reach(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *engine;
    unsigned long long handle;
    int64_t fence;
    off_python_client *client;
    offrt *rt =
        PyArg_ParseTuple(arguments, "OKL", &engine, &handle, &fence) ? off_engine_runtime(engine, &client) : NULL;
    if (!rt)
        return NULL;
    void *address = NULL;
    offrt_error err;
    PyThreadState *thread = PyEval_SaveThread();
    offrt_status status =
        handle ? off_host_reach(rt, (offrt_buffer *)(uintptr_t)handle, &fence, &address, &err) : OFFRT_OK;
    PyEval_RestoreThread(thread);
    PyObject *none = off_python_result(client, status, &err);
    Py_XDECREF(none);
    return none ? Py_BuildValue("NL", PyLong_FromVoidPtr(address), (long long)fence) : NULL;
}

static PyObject *is_idle(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *engine;
    unsigned long long handle;
    const offrt *rt = PyArg_ParseTuple(arguments, "OK", &engine, &handle) ? off_engine_runtime(engine, NULL) : NULL;
    const offrt_buffer *buffer = rt ? (const offrt_buffer *)(uintptr_t)handle : NULL;
    return rt ? PyBool_FromLong(buffer && buffer->used_until < rt->clock) : NULL;
}

static PyObject *next_operation(PyObject *module, PyObject *engine) {
    (void)module;
    const offrt *rt = off_engine_runtime(engine, NULL);
    return rt ? Py_BuildValue("z", off_next_operation(rt)) : NULL;
}

PyMethodDef off_host_functions[] = {
    {"host_update", (PyCFunction)(void (*)(void))host_update, METH_VARARGS | METH_KEYWORDS, NULL},
    {"host_variant", host_variant, METH_NOARGS, NULL},
    {"host_calibrate", host_calibrate, METH_VARARGS, NULL},
    {"host_plan", host_plan, METH_O, NULL},
    {"host_reach", host_reach, METH_VARARGS, NULL},
    {"is_idle", is_idle, METH_VARARGS, NULL},
    {"next_operation", next_operation, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
