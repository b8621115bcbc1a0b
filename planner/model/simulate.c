/* Two clocks, the device's and the host's, and one first-in first-out lane for each tier and direction. Every copy is
 * ordered after the compute issued before it, so the lanes follow the device's clock. */
#include "planner/model/simulate.h"

#include "planner/model/host_cost.h"

#include <math.h>

typedef struct copy {
    int32_t action, buffer;
    double issued_s, started_s;
    double left_s;     /* with the link to itself */
    double steal_rate; /* compute lost for each of those seconds */
    double worker_s;   /* for an early update on the host, which starts once it has landed */
} copy;

typedef struct lane {
    copy *ring;
    int32_t head, count;
    double duplex_pace;
} lane;

struct off_simulator {
    const off_problem *problem;
    const off_script *script;
    double slowdown;
    double tick_host_s, action_host_s, early_host_s, map_s_per_byte;
    lane lanes[OFF_TIERS][OFF_DIRECTIONS];
    int32_t ring_size;
    bool *in_flight;  /* for each buffer */
    double *landed_s; /* for each buffer, when its latest copy ended, and any early update that followed */
    double device_s, host_s, worker_s, lap_start_s;
    double stall_s, busy_s; /* in this lap; the second is the host's */
    double stolen_s;        /* what copies have taken from compute and it has yet to make up */
    off_timeline timeline;
    off_observer observer;
    void *context;
};

off_simulator *off_simulator_new(const off_problem *problem, off_pool *pool) {
    off_simulator *s;
    if (!OFF_TAKE(pool, s, 1))
        return NULL;
    s->problem = problem;
    s->ring_size = problem->profile->step.buffer_count + 1;
    for (int tier = 0; tier < OFF_TIERS; tier++)
        for (int direction = 0; direction < OFF_DIRECTIONS; direction++) {
            s->lanes[tier][direction].duplex_pace = off_duplex_pace(&problem->profile->links[tier], direction);
            OFF_TAKE(pool, s->lanes[tier][direction].ring, s->ring_size);
        }
    OFF_TAKE(pool, s->in_flight, s->ring_size);
    OFF_TAKE(pool, s->landed_s, s->ring_size);
    OFF_TAKE(pool, s->timeline.arrival_s, problem->tick_count);
    OFF_TAKE(pool, s->timeline.freed_s, problem->tick_count);
    OFF_TAKE(pool, s->timeline.resume_s, problem->tick_count);
    OFF_TAKE(pool, s->timeline.copy_s, problem->most_actions);
    OFF_TAKE(pool, s->timeline.landed_s, problem->most_actions);
    return s;
}

const off_timeline *off_simulator_timeline(const off_simulator *simulator) {
    return &simulator->timeline;
}

void off_simulator_observe(off_simulator *simulator, off_observer observer, void *context) {
    simulator->observer = observer;
    simulator->context = context;
}

static void tell(const off_simulator *s, int32_t tick, int32_t action, double start_s, double end_s) {
    if (s->observer)
        s->observer(s->context, tick, action, start_s, end_s);
}

static void land(off_simulator *s, lane *l, double now_s) {
    const copy *done = &l->ring[l->head];
    s->in_flight[done->buffer] = false;
    s->landed_s[done->buffer] = now_s;
    if (done->worker_s > 0)
        s->landed_s[done->buffer] = s->worker_s = fmax(s->worker_s, now_s) + done->worker_s;
    s->timeline.copy_s[done->action] = now_s - done->started_s;
    s->timeline.landed_s[done->action] = now_s - done->issued_s;
    tell(s, -1, done->action, done->started_s, now_s);
    l->head = l->head + 1 == s->ring_size ? 0 : l->head + 1;
    if (--l->count)
        l->ring[l->head].started_s = now_s;
}

/* Runs a tier's two lanes until a copy lands, or for `most_s`. Returns the time taken and adds up the compute lost. */
static double run_lanes(off_simulator *s, lane *pair, double now_s, double most_s, double *stolen_s) {
    double pace[OFF_DIRECTIONS], needs_s[OFF_DIRECTIONS], taken_s = most_s;
    for (int d = 0; d < OFF_DIRECTIONS; d++) {
        pace[d] = pair[!d].count ? pair[d].duplex_pace : 1;
        needs_s[d] = pair[d].count ? pair[d].ring[pair[d].head].left_s / pace[d] : INFINITY;
        taken_s = needs_s[d] < taken_s ? needs_s[d] : taken_s;
    }
    for (int d = 0; d < OFF_DIRECTIONS; d++) {
        if (!pair[d].count)
            continue;
        copy *head = &pair[d].ring[pair[d].head];
        head->left_s -= taken_s * pace[d];
        *stolen_s += taken_s * pace[d] * head->steal_rate;
        if (!(needs_s[d] > taken_s))
            land(s, &pair[d], now_s + taken_s);
    }
    return taken_s;
}

static double run_tier(off_simulator *s, int tier, double seconds) {
    lane *pair = s->lanes[tier];
    double stolen_s = 0;
    for (double left_s = seconds; left_s > 0 && pair[OFF_OUT].count + pair[OFF_IN].count;)
        left_s -= run_lanes(s, pair, s->device_s + (seconds - left_s), left_s, &stolen_s);
    return stolen_s;
}

/* Moves the device's clock on, and returns what the copies meanwhile would take from compute. */
static double pass_time(off_simulator *s, double seconds) {
    double stolen_s = run_tier(s, OFF_TIER_HOST, seconds) + run_tier(s, OFF_TIER_DISK, seconds);
    s->device_s += seconds;
    return stolen_s;
}

static void start_copy(off_simulator *s, int32_t tick, int32_t action, off_direction direction, double issued_s) {
    int32_t b = s->script->actions[action].buffer;
    off_tier tier = (off_tier)s->script->tiers[b];
    const off_link *link = &s->problem->profile->links[tier];
    const off_buffer *buffer = &s->problem->profile->step.buffers[b];
    int64_t bytes = buffer->size_bytes;
    bool is_complete = direction == OFF_OUT && tick > buffer->host_early_tick && tick <= buffer->host_tick;
    double seconds = off_copy_s(link, direction, bytes) * off_tier_slowdown(tier, s->slowdown);
    lane *l = &s->lanes[tier][direction];
    l->ring[off_wrap(l->head + l->count++, s->ring_size)] =
        (copy){action,
               b,
               issued_s,
               s->device_s,
               seconds,
               (double)bytes * link->compute_s_per_byte[direction] / seconds,
               is_complete ? buffer->host_early_s : 0};
    s->in_flight[b] = true;
}

static void finish_copy(off_simulator *s, int32_t b) {
    int tier = (int)s->script->tiers[b];
    double stall_s = 0, harmless_s = 0; /* Copies take nothing from compute that is waiting for them. */
    while (s->in_flight[b])
        stall_s += run_lanes(s, s->lanes[tier], s->device_s + stall_s, INFINITY, &harmless_s);
    run_tier(s, !tier, stall_s);
    s->device_s += stall_s;
    s->stall_s += stall_s;
    if (tier == OFF_TIER_DISK && s->landed_s[b] > s->host_s)
        s->host_s = s->landed_s[b];
}

static void spend_host(off_simulator *s, double seconds) {
    s->host_s += seconds;
    s->busy_s += seconds;
    if (seconds > 0 && s->host_s > s->device_s)
        pass_time(s, s->host_s - s->device_s);
}

static void compute(off_simulator *s, const off_interval *interval) {
    if (interval->syncs)
        s->host_s = s->device_s;
    s->host_s += interval->host_s + s->tick_host_s;
    s->busy_s += interval->host_s + s->tick_host_s;
    double seconds = interval->compute_s + s->stolen_s;
    s->stolen_s = pass_time(s, seconds);
    if (s->stolen_s > 0) /* Making up for lost time loses a little more, which the next interval makes up for. */
        s->stolen_s = pass_time(s, s->stolen_s);
    if (s->host_s > s->device_s)
        pass_time(s, s->host_s - s->device_s);
    if (interval->syncs)
        s->host_s = s->device_s;
}

static void recompute(off_simulator *s, int32_t action, double arrival_s) {
    const off_step *step = &s->problem->profile->step;
    const off_recipe *recipe = &step->buffers[s->script->actions[action].buffer].recipe;
    double began_s = s->device_s;
    compute(s, &(off_interval){.compute_s = recipe->compute_s, .host_s = recipe->host_s});
    s->timeline.copy_s[action] = s->device_s - began_s;
    s->timeline.landed_s[action] = s->device_s - arrival_s;
}

/* The host cannot work on a home until the copy to it has landed, nor commit an update that is under way. */
static void await_homes(off_simulator *s, int32_t tick) {
    const off_problem *problem = s->problem;
    for (int32_t i = problem->first_update[tick]; i < problem->first_update[tick + 1]; i++)
        s->host_s = s->landed_s[problem->updates[i]] > s->host_s ? s->landed_s[problem->updates[i]] : s->host_s;
    if (s->host_s > s->device_s && problem->first_update[tick] < problem->first_update[tick + 1])
        pass_time(s, s->host_s - s->device_s);
}

static int32_t first_action(const off_script *script, int32_t tick) {
    return script->first_action ? script->first_action[tick] : 0;
}

static void run_ticks(off_simulator *s, int32_t first, int32_t end) {
    const off_script *script = s->script;
    for (int32_t t = first; t < end; t++) {
        double arrival_s = s->device_s, freed_s = arrival_s;
        tell(s, t, -1, arrival_s, arrival_s);
        for (int32_t a = first_action(script, t); a < first_action(script, t + 1); a++) {
            off_action action = script->actions[a];
            const off_step *step = &s->problem->profile->step;
            if (action.kind != OFF_RECOMPUTE)
                spend_host(s, action.kind == OFF_DROP ? off_noting_host_s(step, &step->buffers[action.buffer].recipe)
                                                      : s->action_host_s);
            double began_s = s->device_s;
            if (action.kind == OFF_STORE || action.kind == OFF_FETCH)
                start_copy(s, t, a, action.kind == OFF_STORE ? OFF_OUT : OFF_IN, arrival_s);
            else if (action.kind == OFF_RECOMPUTE)
                recompute(s, a, arrival_s);
            else if (action.kind != OFF_DROP)
                finish_copy(s, action.buffer);
            if (action.kind != OFF_STORE && action.kind != OFF_FETCH)
                tell(s, t, a, began_s, s->device_s);
            freed_s = action.kind == OFF_RELEASE ? s->device_s : freed_s;
        }
        s->timeline.arrival_s[t] = arrival_s - s->lap_start_s;
        s->timeline.freed_s[t] = freed_s - s->lap_start_s;
        s->timeline.resume_s[t] = s->device_s - s->lap_start_s;
        await_homes(s, t);
        spend_host(s, s->problem->early_counts[t] * s->early_host_s);
        int64_t growth_bytes = s->problem->profile->step.ticks[t].growth_bytes;
        if (growth_bytes >= OFF_MAPPED_GROWTH_BYTES)
            spend_host(s, (double)growth_bytes * s->map_s_per_byte);
        compute(s, &(script->first_action ? s->problem->profile->intervals : s->problem->plain_intervals)[t]);
    }
}

static off_timing plus(off_timing sum, double times, off_timing more) {
    return (off_timing){sum.step_s + times * more.step_s, sum.stall_s + times * more.stall_s,
                        sum.host_s + times * more.host_s};
}

/* Returns the last round that is played. */
static off_timing run_repeat(off_simulator *s, off_repeat repeat, int32_t rounds) {
    off_timing round = {0};
    for (int32_t r = 0; r < rounds; r++) {
        off_timing before = {s->device_s, s->stall_s, s->busy_s};
        run_ticks(s, repeat.first, repeat.end);
        round = plus((off_timing){s->device_s, s->stall_s, s->busy_s}, -1, before);
    }
    return round;
}

static off_timing run_lap(off_simulator *s, int32_t rounds) {
    const off_repeats *repeats = &s->problem->repeats;
    off_timing unplayed = {0};
    /* The driver's queue is finite, so the host is never more than a step ahead. */
    s->host_s = s->host_s > s->lap_start_s ? s->host_s : s->lap_start_s;
    s->lap_start_s = s->device_s;
    s->stall_s = s->busy_s = 0;
    int32_t done = 0;
    for (int32_t r = 0; r < repeats->count; done = repeats->items[r++].end) {
        run_ticks(s, done, repeats->items[r].first);
        int32_t played = (int32_t)off_min(rounds, repeats->items[r].count);
        unplayed = plus(unplayed, repeats->items[r].count - played, run_repeat(s, repeats->items[r], played));
    }
    run_ticks(s, done, s->problem->tick_count);
    s->timeline.period_s = s->device_s - s->lap_start_s;
    return plus(unplayed, 1, (off_timing){s->timeline.period_s, s->stall_s, s->busy_s});
}

static void reset(off_simulator *s) {
    for (int tier = 0; tier < OFF_TIERS; tier++)
        for (int direction = 0; direction < OFF_DIRECTIONS; direction++)
            s->lanes[tier][direction].head = s->lanes[tier][direction].count = 0;
    for (int32_t b = 0; b < s->ring_size; b++) {
        s->in_flight[b] = false;
        s->landed_s[b] = 0;
    }
    s->device_s = s->host_s = s->worker_s = s->lap_start_s = s->stolen_s = 0;
}

/* A plan that does nothing costs the host nothing, unless it follows the calls within checkpoints. */
static void set_host_costs(off_simulator *s) {
    bool recomputes = s->problem->recomputes, acts = recomputes || (s->script->first_action && s->problem->has_results);
    for (int32_t a = 0; a < first_action(s->script, s->problem->tick_count) && !recomputes; a++) {
        off_action action = s->script->actions[a];
        recomputes = action.kind == OFF_RECOMPUTE && !off_is_result(s->problem, action.buffer);
        acts = true;
    }
    double charged = off_host_cost_s(&s->problem->profile->step, acts);
    s->tick_host_s = charged * (OFF_TICK_HOST_S + (recomputes ? OFF_TAPE_HOST_S : 0));
    s->early_host_s = charged * OFF_EARLY_HOST_S;
    s->action_host_s = charged * OFF_ACTION_HOST_S;
    s->map_s_per_byte = charged * OFF_MAP_S_PER_GIB / OFF_GIB;
}

off_timing off_simulate(off_simulator *simulator, const off_script *script, off_conditions conditions) {
    simulator->script = script;
    simulator->slowdown = conditions.slowdown;
    set_host_costs(simulator);
    reset(simulator);
    off_timing sum = {0};
    int warm_laps = conditions.laps / 2, timed_laps = conditions.laps - warm_laps;
    for (int lap = 0; lap < conditions.laps; lap++) {
        off_timing timing = run_lap(simulator, conditions.rounds);
        if (lap >= warm_laps)
            sum = plus(sum, 1, timing);
    }
    return (off_timing){sum.step_s / timed_laps, sum.stall_s / timed_laps, sum.host_s / timed_laps};
}
