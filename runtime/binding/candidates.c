/* Puts what a recording has found out about the update into its profile. */
#include "runtime/binding/binding.h"

/* The one update tick with this label, or -1. */
static int32_t update_tick(const off_names *labels, const int32_t *ticks, const char *label) {
    int32_t number = off_names_find(labels, label);
    return number < 0 ? -1 : ticks[number];
}

static bool index_updates(const off_step *step, off_names *labels, int32_t *ticks) {
    for (int32_t t = 0; t < step->tick_count; t++) {
        if (step->ticks[t].kind != OFFRT_TICK_UPDATE)
            continue;
        size_t known = labels->texts.count;
        int32_t number = off_names_add(labels, step->ticks[t].label);
        if (number < 0)
            return false;
        ticks[number] = (size_t)number == known ? t : -1;
    }
    return true;
}

static bool read_candidates(PyObject *by_name, const off_step *step, off_candidate **list, int32_t *count) {
    off_names labels = {0};
    int32_t *ticks = calloc((size_t)step->tick_count, sizeof *ticks);
    *list = calloc((size_t)step->buffer_count + 1, sizeof **list);
    bool ok = ticks && *list && index_updates(step, &labels, ticks);
    if (!ok)
        PyErr_NoMemory();
    for (int32_t b = 0; ok && b < step->buffer_count; b++) {
        PyObject *row =
            step->buffers[b].kind == OFFRT_PARAMETER ? PyDict_GetItemString(by_name, step->buffers[b].name) : NULL;
        const char *label;
        int way = 0, value_bytes = 0, clipped;
        double bytes_per_s = 0;
        ok = !row || PyArg_ParseTuple(row, "sp|iid", &label, &clipped, &way, &value_bytes, &bytes_per_s);
        if (!row || !ok)
            continue;
        off_candidate candidate = {b, update_tick(&labels, ticks, label), way, value_bytes, bytes_per_s, clipped};
        if (candidate.tick >= 0)
            (*list)[(*count)++] = candidate;
    }
    free(ticks);
    off_names_free(&labels);
    return ok;
}

bool off_python_candidates(PyObject *both, off_profile *profile) {
    PyObject *host, *early;
    return PyArg_ParseTuple(both, "O!O!", &PyDict_Type, &host, &PyDict_Type, &early) &&
           read_candidates(host, &profile->step, &profile->candidates, &profile->candidate_count) &&
           read_candidates(early, &profile->step, &profile->early_candidates, &profile->early_count);
}
