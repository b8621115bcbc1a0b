/* Replays a plan tick by tick. It shares no logic with the planner, and is kept simple enough to trust. */
#include "base/numbers.h"
#include "base/size.h"
#include "plans/plan.h"

#include <stdlib.h>

typedef enum place { RESIDENT, STORING, AWAY, FETCHING, DROPPED, DEAD } place;

typedef struct buffer_state {
    place now, before_repeat;
    bool stale;  /* the home, if there is one, lacks the latest write */
    bool homed;  /* its home takes room now */
    bool in_use; /* in the current interval */
    bool writing;
    bool has_transfers;
} buffer_state;

/* In the order in which they happen around one tick's actions. */
typedef enum event_kind { BIRTH, EARLY_UPDATE, READ_STARTS, WRITE_STARTS, HOST_UPDATE, USE_ENDS, DEATH } event_kind;

typedef struct event {
    int32_t tick;
    event_kind kind;
    int32_t buffer;
} event;

typedef struct replay {
    const off_plan *plan;
    buffer_state *buffers;
    event *events;
    size_t event_count;
    /* The first lap only finds the state in which a step begins. The second is verified. */
    bool verifying;
    int32_t tick;
    int64_t device_bytes, peak_bytes;
    int64_t home_bytes[OFF_TIERS], most_home_bytes[OFF_TIERS];
    offrt_error *err;
} replay;

static offrt_status require(const replay *r, bool holds, int32_t b, const char *fault) {
    if (holds || !r->verifying)
        return OFFRT_OK;
    const off_buffer *buffer = &r->plan->step.buffers[b];
    const off_tick *tick = &r->plan->step.ticks[r->tick];
    return off_fail(r->err, OFFRT_INVALID, "tick %d (%s '%.200s'): buffer %d (%s '%.200s') %s", r->tick,
                    off_tick_kind_names[tick->kind], tick->label, b, off_buffer_kind_names[buffer->kind], buffer->name,
                    fault);
}

static bool is_usable(place where) {
    return where == RESIDENT || where == STORING;
}

static bool has_block(place where) {
    return is_usable(where) || where == FETCHING;
}

static void move(replay *r, int32_t b, place to) {
    r->device_bytes += (has_block(to) - has_block(r->buffers[b].now)) * r->plan->step.buffers[b].size_bytes;
    r->buffers[b].now = to;
}

static void set_homed(replay *r, int32_t b, bool homed) {
    int tier = (int)r->plan->tiers[b];
    if (r->buffers[b].homed == homed)
        return;
    r->buffers[b].homed = homed;
    r->home_bytes[tier] += (homed ? 1 : -1) * off_home_bytes(&r->plan->step.buffers[b], (off_tier)tier);
    r->most_home_bytes[tier] = off_max(r->most_home_bytes[tier], r->home_bytes[tier]);
}

static bool has_home_for_its_life(const off_plan *plan, int32_t b) {
    const off_buffer *buffer = &plan->step.buffers[b];
    return plan->shares_homes && buffer->kind == OFFRT_GRADIENT && off_shares_home(buffer);
}

static offrt_status check_footprint(replay *r, int64_t unmanaged_bytes) {
    const off_step *step = &r->plan->step;
    int64_t footprint = step->base_bytes + step->slack_bytes + unmanaged_bytes + r->device_bytes;
    if (!r->verifying)
        return OFFRT_OK;
    r->peak_bytes = off_max(r->peak_bytes, footprint);
    if (footprint <= r->plan->limit_bytes)
        return OFFRT_OK;
    return off_fail(r->err, OFFRT_OVER_LIMIT, "tick %d (%s '%.200s') needs %s, which is %s over the limit", r->tick,
                    off_tick_kind_names[step->ticks[r->tick].kind], step->ticks[r->tick].label,
                    off_size(footprint).text, off_size(footprint - r->plan->limit_bytes).text);
}

/* What the allocator holds besides buffers while a tick's actions run: its interval has not grown yet. */
static int64_t unmanaged_at_tick(const replay *r) {
    const off_tick *tick = &r->plan->step.ticks[r->tick];
    return off_max(0, tick->unmanaged_bytes - tick->growth_bytes);
}

/* Whether the recipe's due tick is the start of the next use. */
static bool in_served_gap(const off_buffer *buffer, int32_t tick) {
    int32_t due = buffer->born + buffer->recipe.due_ticks;
    for (int32_t u = 0; u < buffer->use_count; u++)
        if (buffer->uses[u].last >= tick)
            return tick > buffer->born && buffer->uses[u].first == due;
    return false;
}

static offrt_status run_drop(replay *r, int32_t b) {
    const off_buffer *buffer = &r->plan->step.buffers[b];
    OFF_TRY(require(r, off_has_recipe(buffer), b, "is dropped although it has no recipe"));
    OFF_TRY(require(r, r->buffers[b].now == RESIDENT, b, "is dropped while it is away or in flight"));
    OFF_TRY(require(r, !r->buffers[b].in_use, b, "is dropped while in use"));
    OFF_TRY(require(r, in_served_gap(buffer, r->tick), b, "is dropped outside the gap that its recipe serves"));
    move(r, b, DROPPED);
    return OFFRT_OK;
}

static offrt_status run_recompute(replay *r, int32_t b) {
    const off_recipe *recipe = &r->plan->step.buffers[b].recipe;
    OFF_TRY(require(r, r->buffers[b].now == DROPPED, b, "is recomputed although it was not dropped"));
    OFF_TRY(require(r, !recipe->by_script || r->tick == r->plan->step.buffers[b].born + recipe->due_ticks, b,
                    "is recomputed before the script does that"));
    for (int32_t s = 0; s < recipe->source_count; s++)
        OFF_TRY(require(r, is_usable(r->buffers[recipe->sources[s]].now), recipe->sources[s],
                        "is read by a recipe while it is away, dropped or being fetched"));
    r->buffers[b].stale = true;
    move(r, b, RESIDENT);
    return check_footprint(r, unmanaged_at_tick(r) + recipe->scratch_bytes);
}

static offrt_status run_action(replay *r, off_action action) {
    int32_t b = action.buffer;
    buffer_state *state = &r->buffers[b];
    OFF_TRY(require(r, state->now != DEAD, b, "has an action while it is dead"));
    if (state->now == DEAD)
        return OFFRT_OK;
    switch (action.kind) {
    case OFF_STORE:
        OFF_TRY(require(r, state->now == RESIDENT, b, "is stored while it is away or in flight"));
        OFF_TRY(require(r, !state->writing, b, "is stored before its write has ended"));
        OFF_TRY(require(r, state->stale, b, "is stored although it has not changed"));
        state->stale = false;
        set_homed(r, b, true);
        move(r, b, STORING);
        return OFFRT_OK;
    case OFF_RELEASE:
        OFF_TRY(require(r, is_usable(state->now), b, "is released while it is away or being fetched"));
        OFF_TRY(require(r, !state->in_use, b, "is released while in use"));
        OFF_TRY(require(r, !state->stale, b, "is released although its home is stale"));
        move(r, b, AWAY);
        return OFFRT_OK;
    case OFF_FETCH:
        OFF_TRY(require(r, state->now != DROPPED, b, "is fetched although it was dropped"));
        OFF_TRY(require(r, state->now == AWAY, b, "is fetched although it is not away"));
        move(r, b, FETCHING);
        return check_footprint(r, unmanaged_at_tick(r));
    case OFF_DROP:
        return run_drop(r, b);
    case OFF_RECOMPUTE:
        return run_recompute(r, b);
    default:
        OFF_TRY(require(r,
                        state->now == FETCHING ||
                            (state->now == STORING && r->tick && r->tick == r->plan->step.buffers[b].early_tick),
                        b, "is waited for without a fetch"));
        move(r, b, RESIDENT);
        return OFFRT_OK;
    }
}

static offrt_status run_event(replay *r, const event *e) {
    int32_t b = e->buffer;
    buffer_state *state = &r->buffers[b];
    switch (e->kind) {
    case BIRTH:
        move(r, b, RESIDENT);
        state->stale = state->in_use = state->writing = true;
        if (has_home_for_its_life(r->plan, b))
            set_homed(r, b, r->plan->tiers[b] != OFF_NO_TIER);
        return OFFRT_OK;
    case READ_STARTS:
    case WRITE_STARTS:
        state->in_use = true;
        state->writing = e->kind == WRITE_STARTS;
        state->stale |= state->writing;
        OFF_TRY(require(r, state->now != AWAY, b, "is used while it is away"));
        OFF_TRY(require(r, state->now != DROPPED, b, "is used before it is recomputed"));
        OFF_TRY(require(r, state->now != FETCHING, b, "is used before its fetch is waited for"));
        return require(r, state->now != STORING || !state->writing, b, "is written while it is being stored");
    case EARLY_UPDATE:
        return require(r, !state->stale, b, "is updated early although its home is stale");
    case HOST_UPDATE:
        return require(r, state->now == AWAY, b, "is updated on the host while it is not away");
    case USE_ENDS:
        state->in_use = state->writing = false;
        return OFFRT_OK;
    default:
        OFF_TRY(require(r, state->now == RESIDENT || state->now == AWAY, b, "dies with a transfer in flight"));
        move(r, b, DEAD);
        if (r->plan->step.buffers[b].kind == OFFRT_ACTIVATION || has_home_for_its_life(r->plan, b))
            set_homed(r, b, false);
        return OFFRT_OK;
    }
}

static offrt_status run_ticks(replay *r, int32_t first, int32_t end) {
    const off_plan *plan = r->plan;
    const event *e = r->events, *last = r->events + r->event_count;
    while (e < last && e->tick < first)
        e++;
    for (r->tick = first; r->tick < end; r->tick++) {
        for (; e < last && e->tick == r->tick && e->kind == BIRTH; e++)
            OFF_TRY(run_event(r, e));
        for (int32_t a = plan->first_action[r->tick]; a < plan->first_action[r->tick + 1]; a++)
            OFF_TRY(run_action(r, plan->actions[a]));
        OFF_TRY(check_footprint(r, plan->step.ticks[r->tick].unmanaged_bytes));
        for (; e < last && e->tick == r->tick; e++)
            OFF_TRY(run_event(r, e));
    }
    return OFFRT_OK;
}

/* A store does not move a buffer. */
static place whereabouts(const replay *r, int32_t b) {
    return r->buffers[b].now == STORING ? RESIDENT : r->buffers[b].now;
}

/* A third round of a repeat would start from the same state as the second, so two stand for any number. */
static offrt_status run_repeat(replay *r, off_repeat repeat) {
    const off_step *step = &r->plan->step;
    for (int32_t b = 0; b < step->buffer_count; b++)
        r->buffers[b].before_repeat = whereabouts(r, b);
    for (int32_t round = 0; round < off_min(repeat.count, 2); round++) {
        OFF_TRY(run_ticks(r, repeat.first, repeat.end));
        for (int32_t b = 0; b < step->buffer_count; b++) {
            const off_buffer *buffer = &step->buffers[b];
            bool born_within = buffer->born >= repeat.first && buffer->born < repeat.end;
            OFF_TRY(require(r, !born_within || buffer->born + buffer->span <= repeat.end, b,
                            "is born within the repeat and outlives it"));
            OFF_TRY(require(r, whereabouts(r, b) == r->buffers[b].before_repeat, b,
                            "is not in the same place before and after the repeat"));
        }
    }
    return OFFRT_OK;
}

static offrt_status run_lap(replay *r) {
    off_repeats repeats = off_plan_repeats(r->plan);
    int32_t done = 0;
    for (int32_t i = 0; i < repeats.count; done = repeats.items[i++].end) {
        OFF_TRY(run_ticks(r, done, repeats.items[i].first));
        OFF_TRY(run_repeat(r, repeats.items[i]));
    }
    return run_ticks(r, done, r->plan->step.tick_count);
}

static int by_time(const void *left, const void *right) {
    const event *a = left, *b = right;
    if (a->tick != b->tick)
        return a->tick - b->tick;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : a->buffer - b->buffer;
}

static bool list_events(replay *r) {
    const off_step *step = &r->plan->step;
    size_t most = 1;
    for (int32_t b = 0; b < step->buffer_count; b++)
        most += 3 + 2 * (size_t)step->buffers[b].use_count;
    event *next = r->events = calloc(most, sizeof *r->events);
    if (!next)
        return false;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        if (buffer->born >= 0) {
            *next++ = (event){buffer->born, BIRTH, b};
            *next++ = (event){(buffer->born + buffer->span - 1) % step->tick_count, DEATH, b};
        }
        if (buffer->early_tick)
            *next++ = (event){buffer->early_tick, EARLY_UPDATE, b};
        if (buffer->updated_on_host)
            *next++ = (event){buffer->host_tick, HOST_UPDATE, b};
        for (int32_t u = 0; u < buffer->use_count; u++) {
            *next++ = (event){buffer->uses[u].first, buffer->uses[u].writes ? WRITE_STARTS : READ_STARTS, b};
            *next++ = (event){buffer->uses[u].last, USE_ENDS, b};
        }
    }
    r->event_count = (size_t)(next - r->events);
    qsort(r->events, r->event_count, sizeof *r->events, by_time);
    return true;
}

static const char *fault_in_tier(const off_plan *plan, int32_t b, bool has_transfers) {
    const off_buffer *buffer = &plan->step.buffers[b];
    if (buffer->updated_on_host && plan->tiers[b] != OFF_TIER_HOST)
        return "is updated on the host, but has no home there";
    if (buffer->early_tick && plan->step.device == OFF_DEVICE_CUDA && plan->tiers[b] != OFF_TIER_HOST)
        return "is updated early, but has no home in the host tier";
    if (buffer->cast && plan->tiers[buffer->cast_of] == OFF_NO_TIER)
        return "is the cast of a buffer that has no home";
    if (plan->tiers[b] == OFF_NO_TIER)
        return has_transfers ? "has transfers but no tier" : NULL;
    if (!has_transfers && buffer->use_count)
        return "has a tier and no transfers, so it is used while it is away";
    if (plan->step.device == OFF_DEVICE_CPU && plan->tiers[b] == OFF_TIER_HOST)
        return "goes to the host tier, which the CPU device lacks";
    return NULL;
}

static offrt_status place_buffers(replay *r) {
    const off_plan *plan = r->plan;
    for (int32_t a = 0; a < plan->first_action[plan->step.tick_count]; a++)
        if (plan->actions[a].kind != OFF_DROP && plan->actions[a].kind != OFF_RECOMPUTE)
            r->buffers[plan->actions[a].buffer].has_transfers = true;
    for (int32_t b = 0; b < plan->step.buffer_count; b++) {
        const off_buffer *buffer = &plan->step.buffers[b];
        const char *fault = fault_in_tier(plan, b, r->buffers[b].has_transfers);
        if (fault)
            return off_fail(r->err, OFFRT_INVALID, "buffer %d (%s '%.200s') %s", b, off_buffer_kind_names[buffer->kind],
                            buffer->name, fault);
        bool has_tier = plan->tiers[b] != OFF_NO_TIER;
        r->buffers[b].now = DEAD;
        if (buffer->born < 0)
            move(r, b, has_tier && !r->buffers[b].has_transfers ? AWAY : RESIDENT);
        if (buffer->kind != OFFRT_ACTIVATION && !has_home_for_its_life(plan, b))
            set_homed(r, b, has_tier);
    }
    return OFFRT_OK;
}

static offrt_status check_totals(const replay *r) {
    const off_plan *plan = r->plan;
    int64_t setup_bytes = plan->step.setup_bytes + plan->step.slack_bytes;
    int64_t peak_bytes = off_max(r->peak_bytes, setup_bytes);
    if (setup_bytes > plan->limit_bytes)
        return off_fail(r->err, OFFRT_OVER_LIMIT, "the script's set-up needs %s, which is over the limit of %s",
                        off_size(setup_bytes).text, off_size(plan->limit_bytes).text);
    if (peak_bytes != plan->predicted_peak_bytes)
        return off_fail(r->err, OFFRT_INVALID, "predicted_peak_bytes is %lld, but the actions give %lld",
                        (long long)plan->predicted_peak_bytes, (long long)peak_bytes);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (r->most_home_bytes[tier] != plan->tier_bytes[tier])
            return off_fail(r->err, OFFRT_INVALID, "%s_bytes is %lld, but the homes take %lld", off_tier_names[tier],
                            (long long)plan->tier_bytes[tier], (long long)r->most_home_bytes[tier]);
    if (plan->tier_bytes[OFF_TIER_HOST] > plan->host_limit_bytes)
        return off_fail(r->err, OFFRT_OVER_LIMIT, "the host tier takes %s, which is over the host limit of %s",
                        off_size(plan->tier_bytes[OFF_TIER_HOST]).text, off_size(plan->host_limit_bytes).text);
    if (plan->host_state_bytes > plan->host_limit_bytes - plan->tier_bytes[OFF_TIER_HOST])
        return off_fail(r->err, OFFRT_OVER_LIMIT,
                        "the host tier and %s of state on the host are over the host limit of %s",
                        off_size(plan->host_state_bytes).text, off_size(plan->host_limit_bytes).text);
    return OFFRT_OK;
}

static offrt_status run_replay(replay *r) {
    OFF_TRY(place_buffers(r));
    OFF_TRY(run_lap(r));
    r->verifying = true;
    OFF_TRY(run_lap(r));
    return check_totals(r);
}

static offrt_status check_alone(const off_plan *plan, offrt_error *err) {
    replay r = {.plan = plan, .err = err, .buffers = calloc((size_t)plan->step.buffer_count + 1, sizeof *r.buffers)};
    offrt_status status = r.buffers && list_events(&r) ? run_replay(&r) : off_no_memory(err);
    free(r.buffers);
    free(r.events);
    return status;
}

offrt_status off_plan_check(const off_plan *plan, offrt_error *err) {
    const off_plan *other = plan->fallback;
    OFF_TRY(check_alone(plan, err));
    if (!other)
        return OFFRT_OK;
    bool alike = other->step.device == plan->step.device && other->step.tick_count == plan->step.tick_count &&
                 !plan->step.inference && !other->step.inference && other->limit_bytes == plan->limit_bytes;
    for (int32_t b = 0; alike && b < other->step.buffer_count; b++)
        alike = !other->step.buffers[b].early_tick;
    if (!alike)
        return off_fail(err, OFFRT_INVALID, "its fallback has early updates, or another device, limit or step");
    offrt_error fault;
    offrt_status status = check_alone(other, &fault);
    return status ? off_fail(err, status, "in its fallback, %.900s", fault.message) : OFFRT_OK;
}
