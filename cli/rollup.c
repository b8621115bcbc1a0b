#include "cli/rollup.h"

#include "report/text.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* The class keeps the different layers of a Sequential apart. */
static int compare_groups(const void *left, const void *right) {
    const cli_group *a = left, *b = right;
    int order = a->parent != b->parent ? a->parent - b->parent : strcmp(a->pattern, b->pattern);
    return order ? order : strcmp(a->first->class_name, b->first->class_name);
}

static void keep(void *group) {
    (void)group;
}

/* group_of[m + 1] is module m's group, so that "no module" falls in group 0. */
static bool gather(const off_profile *profile, cli_rollup *rollup, int32_t *group_of) {
    void *tree = NULL;
    bool ok = true;
    for (int32_t m = 0; ok && m < profile->module_count; m++) {
        const off_module *module = &profile->modules[m];
        cli_group *candidate = &rollup->groups[rollup->count];
        *candidate = (cli_group){off_name_pattern(module->name, strlen(module->name), NULL), module,
                                 .parent = group_of[module->parent + 1]};
        cli_group **found = candidate->pattern ? tsearch(candidate, &tree, compare_groups) : NULL;
        if ((ok = found != NULL)) {
            (*found)->member_count++;
            group_of[m + 1] = (int32_t)(*found - rollup->groups);
        }
        if (ok && *found == candidate)
            rollup->count++;
        else
            free(candidate->pattern);
    }
    tdestroy(tree, keep);
    return ok;
}

static void add_up(const off_profile *profile, int32_t tick, cli_rollup *rollup, const int32_t *group_of) {
    const off_step *step = &profile->step;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        cli_group *group = &rollup->groups[group_of[profile->buffer_modules[b] + 1]];
        if (off_buffer_alive(step, buffer, tick) &&
            (tick == buffer->born || tick > buffer->born + off_plain_absence(buffer) || !buffer->recipe.by_script)) {
            group->kind_bytes[buffer->kind] += buffer->size_bytes;
            group->total_bytes += buffer->size_bytes;
        }
    }
    for (int32_t t = 0; t < step->tick_count; t++)
        rollup->groups[group_of[profile->intervals[t].module + 1]].compute_s += profile->intervals[t].compute_s;
    for (const cli_group *group = &rollup->groups[rollup->count - 1]; group > rollup->groups; group--) {
        cli_group *parent = &rollup->groups[group->parent];
        for (int k = 0; k < OFF_BUFFER_KINDS; k++)
            parent->kind_bytes[k] += group->kind_bytes[k];
        parent->total_bytes += group->total_bytes;
        parent->compute_s += group->compute_s;
    }
}

bool cli_rollup_make(const off_profile *profile, int32_t tick, cli_rollup *out) {
    size_t most = (size_t)profile->module_count + 1;
    *out = (cli_rollup){calloc(most, sizeof *out->groups), 1};
    int32_t *group_of = calloc(most, sizeof *group_of);
    bool ok = out->groups && group_of && gather(profile, out, group_of);
    if (ok)
        add_up(profile, tick, out, group_of);
    free(group_of);
    return ok;
}

void cli_rollup_free(cli_rollup *rollup) {
    for (int32_t g = 0; rollup->groups && g < rollup->count; g++)
        free(rollup->groups[g].pattern);
    free(rollup->groups);
}
