#include "tests/planner/profiles.h"
#include "tests/testing.h"

#include <stdio.h>
#include <stdlib.h>

/* The ticks of a layer, in the forward and in the backward pass. */
enum { ENTERED, SAVED, FORWARD_TICKS };
enum { REPEATED, DIFFERENTIATED, READY, BACKWARD_TICKS };

typedef struct maker {
    off_profile profile;
    uint64_t seed;
    int32_t layers, passes, pass_ticks;
} maker;

/* The same in every pass. */
static double factor(const maker *m, int32_t layer, uint64_t what) {
    uint64_t random = (m->seed * 31 + (uint64_t)layer) * 0x9E3779B97F4A7C15U + what * 0xD1B54A32D192ED03U;
    return m->seed ? (1 + random_below(&random, 200)) / 100.0 : 1;
}

static int32_t forward_tick(const maker *m, int32_t pass, int32_t layer, int32_t which) {
    return pass * m->pass_ticks + layer * FORWARD_TICKS + which;
}

static int32_t backward_tick(const maker *m, int32_t pass, int32_t layer, int32_t which) {
    return (pass + 1) * m->pass_ticks - (layer + 1) * BACKWARD_TICKS + which;
}

static void add_ticks(maker *m) {
    for (int32_t pass = 0; pass < m->passes; pass++) {
        for (int32_t layer = 0; layer < m->layers; layer++) {
            add_tick(&m->profile, layer ? OFFRT_TICK_ENTER : OFFRT_TICK_FORWARD, 0, factor(m, layer, 0));
            add_tick(&m->profile, OFFRT_TICK_SAVE, 0, 0);
        }
        for (int32_t layer = m->layers - 1; layer >= 0; layer--) {
            add_tick(&m->profile, OFFRT_TICK_UNPACK, 0, factor(m, layer, 0));
            add_tick(&m->profile, OFFRT_TICK_UNPACK, 0, factor(m, layer, 1));
            add_tick(&m->profile, OFFRT_TICK_GRADIENT, 0, 0);
        }
    }
    for (int32_t layer = 0; layer < m->layers; layer++)
        add_tick(&m->profile, OFFRT_TICK_UPDATE, 0, 0);
}

static int32_t add_named(maker *m, offrt_buffer_kind kind, int32_t layer, int32_t pass, int32_t born) {
    char name[32];
    snprintf(name, sizeof name,
             kind == OFFRT_ACTIVATION ? "%d#%d"
             : kind == OFFRT_STATE    ? "%d:moment"
                                      : "%d",
             layer, pass);
    return add_buffer(&m->profile, kind, name, (int64_t)(factor(m, layer, 2 + (kind == OFFRT_ACTIVATION)) * OFF_GIB),
                      born);
}

static void add_result(maker *m, int32_t pass, int32_t layer) {
    int32_t born = forward_tick(m, pass, layer, SAVED), due = backward_tick(m, pass, layer, REPEATED);
    if (due - born < 2)
        return;
    int32_t b = add_named(m, OFFRT_ACTIVATION, layer, pass, born);
    add_use(&m->profile, b, born, born, true);
    add_use(&m->profile, b, due, due, false);
    add_recipe(&m->profile, b, NULL, 0, m->profile.intervals[due].compute_s);
    m->profile.step.buffers[b].recipe.by_script = true;
}

static void add_layer(maker *m, int32_t layer) {
    off_profile *profile = &m->profile;
    int32_t update = m->passes * m->pass_ticks + layer, weight = add_named(m, OFFRT_PARAMETER, layer, 0, -1);
    int32_t gradient = add_named(m, OFFRT_GRADIENT, layer, 0, backward_tick(m, 0, layer, READY));
    for (int32_t pass = 0; pass < m->passes; pass++) {
        add_use(profile, weight, forward_tick(m, pass, layer, ENTERED), forward_tick(m, pass, layer, ENTERED), false);
        add_use(profile, weight, backward_tick(m, pass, layer, REPEATED), backward_tick(m, pass, layer, DIFFERENTIATED),
                false);
        add_use(profile, gradient, backward_tick(m, pass, layer, READY), backward_tick(m, pass, layer, READY), true);
        add_result(m, pass, layer);
    }
    add_use(profile, weight, update, update, true);
    add_use(profile, gradient, update, update, false);
    add_use(profile, add_named(m, OFFRT_STATE, layer, 0, -1), update, update, true);
    profile->buffer_modules[weight] = layer + 1;
    profile->early_candidates[profile->early_count++] = (off_candidate){.buffer = weight, .tick = update};
}

off_profile checkpointed_profile(off_device_kind device, int32_t layers, int32_t passes, uint64_t seed) {
    maker m = {new_profile(device), seed, layers, passes, layers * (FORWARD_TICKS + BACKWARD_TICKS)};
    m.profile.early_candidates = calloc((size_t)layers, sizeof *m.profile.early_candidates);
    assert_non_null(m.profile.early_candidates);
    for (int32_t layer = 0; layer < layers; layer++) {
        char name[32];
        snprintf(name, sizeof name, "blocks.%d", layer);
        add_module(&m.profile, 0, name);
    }
    add_ticks(&m);
    for (int32_t layer = 0; layer < layers; layer++)
        add_layer(&m, layer);
    finish_profile(&m.profile);
    return m.profile;
}
