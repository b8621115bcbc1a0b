/* Plays a list of actions against the profile's compute times and links. */
#ifndef OFF_SIMULATE_H
#define OFF_SIMULATE_H

#include "planner/model/problem.h"

/* A plan's tiers and actions. */
typedef struct off_script {
    const int8_t *tiers;
    off_action *actions;
    int32_t *first_action; /* NULL for a plain run, which has no plan at all */
} off_script;

typedef struct off_conditions {
    int laps;       /* steps to play; the first half only fills the queues */
    int32_t rounds; /* rounds of the repeat to play; the last one stands for the rest */
    double
        slowdown; /* 1 plays the measured links; 2 halves the disk's speed, and takes less from the steadier host's */
} off_conditions;

typedef struct off_timing {
    double step_s, stall_s;
    double host_s; /* for which the host is busy */
} off_timing;

/* When things happened in the latest lap, counted from its start. Meaningful with one round of the repeat. */
typedef struct off_timeline {
    double period_s;
    double *arrival_s; /* for each tick: compute reaches it */
    double *freed_s;   /* its releases are done */
    double *resume_s;  /* its waits and recomputes are done too */
    double *copy_s;    /* for each store, fetch and recompute: how long the link or the device worked on it */
    double *landed_s;  /* and when it ended, counted from the arrival at its tick */
} off_timeline;

typedef struct off_simulator off_simulator;

/* NULL, or unusable, if the pool has failed. */
off_simulator *off_simulator_new(const off_problem *problem, off_pool *pool);

off_timing off_simulate(off_simulator *simulator, const off_script *script, off_conditions conditions);

/* Hears of everything in every lap and round, on the device's clock. An `action` of -1 is compute reaching `tick`. A
 * store or fetch is told when it lands, with its time on the link and a `tick` of -1; any other action when it is done,
 * with the time for which it held compute up. */
typedef void (*off_observer)(void *context, int32_t tick, int32_t action, double start_s, double end_s);
void off_simulator_observe(off_simulator *simulator, off_observer observer, void *context);

const off_timeline *off_simulator_timeline(const off_simulator *simulator);

/* One of a timeline's times at a position that may lie in an earlier or a later step. */
static inline double off_time_at(const double *times_s, double period_s, int32_t tick_count, int32_t position) {
    double shift_s = 0;
    for (; position < 0; position += tick_count)
        shift_s -= period_s;
    for (; position >= tick_count; position -= tick_count)
        shift_s += period_s;
    return times_s[position] + shift_s;
}

/* The share of its speed that a direction keeps while the other is busy. */
static inline double off_duplex_pace(const off_link *link, off_direction direction) {
    double duplex = link->duplex_bytes_per_s[direction], alone = link->bytes_per_s[direction];
    return duplex > 0 && duplex < alone ? duplex / alone : 1;
}

/* How much longer a tier's copies take under a slowdown. */
static inline double off_tier_slowdown(off_tier tier, double slowdown) {
    return tier == OFF_TIER_DISK || slowdown < 1 ? slowdown : 1 + (slowdown - 1) / 4;
}

#endif
