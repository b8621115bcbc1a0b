/* The bridge between a policy and the search. A Lua error jumps past C frames, so nothing here owns memory across a
 * call into Lua. */
#include "planner/policy/policy.h"

#include "base/size.h"
#include "planner/policy/fields.h"
#include "planner/policy/view.h"
#include "planner/rewrite/casts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_SEARCHES 64
#define MOST_SIMULATIONS 4096
#define BUILT_IN_FOLDER "policies/"

/* Keys in the registry. */
#define PLAN_FUNCTION "offplan.plan"
#define OPTIONS "offplan.options"
#define LABEL "offplan.label"
#define PROFILE "offplan.profile"

struct off_policy {
    off_sandbox sandbox;
    const char *const *settings;
    size_t setting_count;
    const char *name, *label;
    bool from_file, wrong_call;
    char built_in_path[128];
    /* While it plans. */
    off_problem *problem;
    off_solver *solver;
    off_goal goal;
    bool solved; /* `status`, `fault` and the search's result are those of the decisions as they stand */
    offrt_status status;
    offrt_error fault;
    int searches, simulations;
};

static off_policy *planning(lua_State *lua) {
    off_policy *policy = lua_touserdata(lua, lua_upvalueindex(1));
    if (!policy->problem)
        luaL_error(lua, "there is no profile yet; call this from the policy's plan function");
    return policy;
}

typedef struct details {
    int tier;
    int32_t ahead;
    bool recompute;
} details;

/* Pushes a field of the table that is an argument, and says whether it is there. */
static bool push_field(lua_State *lua, int argument, const char *name) {
    lua_pushstring(lua, name);
    return lua_rawget(lua, argument) != LUA_TNIL;
}

/* True by default. */
static bool read_flag(lua_State *lua, int argument, const char *name) {
    if (!push_field(lua, argument, name))
        return true;
    luaL_argcheck(lua, lua_isboolean(lua, -1), argument, lua_pushfstring(lua, "%s must be true or false", name));
    return lua_toboolean(lua, -1);
}

static details read_details(lua_State *lua, const off_problem *problem, int32_t b) {
    details d = {OFF_NO_TIER, OFF_ANY_DISTANCE, true};
    if (!off_fields_check(lua, 2, "`how`", (const char *const[]){"ahead", "recompute", "tier"}, 3))
        return d;
    d.recompute = read_flag(lua, 2, "recompute");
    if (push_field(lua, 2, "ahead")) {
        int whole;
        lua_Integer ahead = lua_tointegerx(lua, -1, &whole);
        luaL_argcheck(lua, whole && ahead >= 0, 2, "ahead must be a whole number of ticks, 0 or more");
        d.ahead = (int32_t)off_min(ahead, problem->tick_count);
    }
    if (push_field(lua, 2, "tier")) {
        d.tier = off_name_index(off_tier_names, OFF_TIERS, lua_tostring(lua, -1));
        luaL_argcheck(lua, d.tier >= 0, 2, "tier must be 'host' or 'disk'");
    }
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    if (d.tier != OFF_NO_TIER && !off_has_tier(problem->profile, (off_tier)d.tier))
        luaL_error(lua, "%s '%s' cannot go to the %s tier of this %s device", off_buffer_kind_names[buffer->kind],
                   buffer->name, off_tier_names[d.tier], off_device_names[problem->profile->step.device]);
    return d;
}

static void set_rule(off_gap *gap, off_rule rule, details d) {
    if (gap->forced)
        return;
    gap->ahead = d.ahead;
    gap->copies_only = !d.recompute;
    gap->rule = gap->fetched && d.ahead >= gap->length ? OFF_STAY : rule;
}

static int decide(lua_State *lua, off_rule rule) {
    off_policy *policy = planning(lua);
    off_problem *problem = policy->problem;
    int32_t b, g;
    off_view_identify(lua, 1, &b, &g);
    int32_t first = g < 0 ? problem->first_gap[b] : g, end = g < 0 ? problem->first_gap[b + 1] : g + 1;
    b = g < 0 ? b : problem->gaps[g].buffer;
    details d = read_details(lua, problem, b);
    if ((g < 0 || d.tier != OFF_NO_TIER) && !problem->profile->step.buffers[b].updated_on_host &&
        !problem->profile->step.buffers[b].early_tick)
        problem->tier_rules[b] = (int8_t)d.tier;
    for (off_gap *gap = problem->gaps + first; gap < problem->gaps + end; gap++) {
        set_rule(gap, rule, d);
        if (gap->twin >= 0)
            set_rule(&problem->gaps[gap->twin], rule, d);
    }
    policy->solved = false;
    return 0;
}

static int keep(lua_State *lua) {
    return decide(lua, OFF_STAY);
}

static int offload(lua_State *lua) {
    return decide(lua, OFF_GO);
}

static int allow(lua_State *lua) {
    return decide(lua, OFF_OPEN);
}

static int recompute(lua_State *lua) {
    off_policy *policy = planning(lua);
    off_problem *problem = policy->problem;
    int32_t b, g;
    off_view_identify(lua, 1, &b, &g);
    b = g < 0 ? b : problem->gaps[g].buffer;
    off_fields_check(lua, 2, "the second argument of offplan.recompute", NULL, 0);
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    if (problem->recipe_gaps[b] < 0 || (g >= 0 && g != problem->recipe_gaps[b]))
        return luaL_error(lua, "%s '%s' has no recipe%s; look at its field `recipe` first",
                          off_buffer_kind_names[buffer->kind], buffer->name, g < 0 ? "" : " for this gap");
    set_rule(&problem->gaps[problem->recipe_gaps[b]], OFF_REDO, (details){OFF_NO_TIER, OFF_ANY_DISTANCE, true});
    policy->solved = false;
    return 0;
}

static int cast(lua_State *lua) {
    off_problem *problem = planning(lua)->problem;
    int32_t b, g;
    off_view_identify(lua, 1, &b, &g);
    b = g < 0 ? b : problem->gaps[g].buffer;
    int dtype = off_name_index(off_cast_names, OFF_CASTS, luaL_checkstring(lua, 2));
    if (dtype < 0)
        return luaL_error(lua, "cannot cast to '%s'; choose bfloat16, float16, float8_e4m3fn, float8_e5m2 or none",
                          lua_tostring(lua, 2));
    if (!problem->casts)
        return luaL_error(lua, "weights are cast only for inference, and this profile is of training");
    bool narrows = dtype != OFF_NO_CAST && off_cast_bytes((off_cast)dtype) < problem->float_sizes[b];
    problem->casts[b] = narrows ? (off_cast)dtype : OFF_NO_CAST;
    lua_pushboolean(lua, narrows);
    return 1;
}

static void solve(off_policy *policy) {
    if (!policy->solved)
        policy->status = off_solve(policy->solver, policy->goal, &policy->fault);
    policy->solved = true;
}

static int evaluate(lua_State *lua, bool open_may_go, bool may_recompute, bool may_reuse) {
    off_policy *policy = planning(lua);
    off_problem *problem = policy->problem;
    if (open_may_go ? ++policy->searches > MOST_SEARCHES : ++policy->simulations > MOST_SIMULATIONS)
        return luaL_error(lua, "a policy may search %d times and simulate %d times", MOST_SEARCHES, MOST_SIMULATIONS);
    policy->solved &= policy->goal.open_may_go == open_may_go && problem->keeps_activations != may_recompute &&
                      problem->drops_results != may_reuse;
    problem->keeps_activations = !may_recompute;
    problem->drops_results = !may_reuse;
    policy->goal.may_recompute = may_recompute || may_reuse;
    policy->goal.open_may_go = open_may_go;
    off_plan figures = {0};
    policy->sandbox.watchdog.paused = true;
    solve(policy);
    if (!policy->status)
        off_solver_predict(policy->solver, &figures);
    policy->sandbox.watchdog.paused = false;
    if (policy->status) {
        lua_pushnil(lua);
        lua_pushstring(lua, policy->fault.message);
        return 2;
    }
    off_view_push_figures(lua, &figures);
    return 1;
}

static double read_early(lua_State *lua) {
    if (!push_field(lua, 1, "early") || lua_isboolean(lua, -1))
        return lua_isnil(lua, -1) || lua_toboolean(lua, -1) ? -1 : 0;
    double share = lua_type(lua, -1) == LUA_TNUMBER ? lua_tonumber(lua, -1) : -1;
    luaL_argcheck(lua, share >= 0 && share <= 1, 1, "early must be true, false or a share from 0 to 1");
    return share;
}

static int search(lua_State *lua) {
    bool given =
        off_fields_check(lua, 1, "the search's `how`", (const char *const[]){"early", "recompute", "reuse"}, 3);
    planning(lua)->goal.early_share = given ? read_early(lua) : -1;
    return evaluate(lua, true, !given || read_flag(lua, 1, "recompute"), !given || read_flag(lua, 1, "reuse"));
}

static int simulate(lua_State *lua) {
    off_fields_check(lua, 1, "the argument of offplan.simulate", NULL, 0);
    planning(lua)->goal.early_share = 0;
    return evaluate(lua, false, false, false);
}

static int parse_size(lua_State *lua) {
    int64_t bytes;
    offrt_error fault;
    if (off_parse_size(luaL_checkstring(lua, 1), &bytes, &fault)) {
        lua_pushnil(lua);
        lua_pushstring(lua, fault.message);
        return 2;
    }
    lua_pushinteger(lua, bytes);
    return 1;
}

static int current_profile(lua_State *lua) {
    planning(lua);
    lua_getfield(lua, LUA_REGISTRYINDEX, PROFILE);
    return 1;
}

/* Leaves on the stack the function that applies the settings. */
static void open_library(lua_State *lua, off_policy *policy) {
    static const luaL_Reg functions[] = {{"keep", keep},           {"offload", offload}, {"allow", allow},
                                         {"recompute", recompute}, {"search", search},   {"simulate", simulate},
                                         {"cast", cast},           {NULL, NULL}};
    lua_newtable(lua);
    lua_pushlightuserdata(lua, policy);
    luaL_setfuncs(lua, functions, 1);
    lua_setglobal(lua, "offplan");
    off_sandbox_load(lua, "library.lua");
    lua_pushcfunction(lua, parse_size);
    lua_pushlightuserdata(lua, policy);
    lua_pushcclosure(lua, current_profile, 1);
    off_fields_push(lua);
    lua_call(lua, 3, 1);
}

static void push_built_in_names(lua_State *lua) {
    luaL_Buffer names;
    luaL_buffinit(lua, &names);
    for (const off_lua_source *source = off_lua_sources; source->name; source++) {
        if (strncmp(source->name, BUILT_IN_FOLDER, strlen(BUILT_IN_FOLDER)) != 0)
            continue;
        const char *name = source->name + strlen(BUILT_IN_FOLDER);
        luaL_addlstring(&names, name, strcspn(name, "."));
        luaL_addstring(&names, ", ");
    }
    luaL_pushresult(&names);
}

/* Pushes the policy's chunk, or else why the call is wrong. */
static bool load_chunk(lua_State *lua, const off_policy *policy) {
    if (policy->from_file) {
        int result = luaL_loadfilex(lua, policy->name, "t");
        if (result == LUA_ERRFILE)
            lua_pushfstring(lua, "--policy: %s; check the path", lua_tostring(lua, -1));
        else if (result != LUA_OK)
            lua_error(lua);
        return result == LUA_OK;
    }
    if (off_sandbox_load(lua, policy->built_in_path))
        return true;
    push_built_in_names(lua);
    lua_pushfstring(lua, "there is no policy '%s'; choose %sor a FILE.lua", policy->name, lua_tostring(lua, -1));
    return false;
}

static int refuse_call(lua_State *lua, off_policy *policy) {
    policy->wrong_call = true;
    off_describe(&policy->fault, OFFRT_INVALID, "%s", lua_tostring(lua, -1));
    return 0;
}

static int load_policy(lua_State *lua) {
    enum { SELF = 1, APPLY, POLICY };
    off_policy *policy = lua_touserdata(lua, SELF);
    open_library(lua, policy);
    if (!load_chunk(lua, policy))
        return refuse_call(lua, policy);
    lua_call(lua, 0, 1);
    lua_pushvalue(lua, APPLY);
    lua_pushvalue(lua, POLICY);
    /* Without its folder, so that the same policy gives the same plan from anywhere. */
    lua_pushstring(lua, strchr(policy->name, '/') ? strrchr(policy->name, '/') + 1 : policy->name);
    lua_newtable(lua);
    for (size_t i = 0; i < policy->setting_count; i++) {
        lua_pushstring(lua, policy->settings[i]);
        lua_rawseti(lua, -2, (lua_Integer)i + 1);
    }
    lua_call(lua, 3, 3);
    lua_setfield(lua, LUA_REGISTRYINDEX, PLAN_FUNCTION);
    if (lua_isnil(lua, -2))
        return refuse_call(lua, policy);
    policy->label = luaL_checkstring(lua, -1);
    lua_setfield(lua, LUA_REGISTRYINDEX, LABEL);
    lua_setfield(lua, LUA_REGISTRYINDEX, OPTIONS);
    return 0;
}

offrt_status off_policy_open(const char *name, const char *const *settings, size_t setting_count, off_listener listener,
                             off_policy **out, bool *wrong_call, offrt_error *err) {
    off_policy *policy = *out = calloc(1, sizeof *policy);
    if (!policy)
        return off_no_memory(err);
    const char *suffix = strrchr(name, '.');
    policy->settings = settings;
    policy->setting_count = setting_count;
    policy->name = name;
    policy->from_file = strchr(name, '/') || (suffix && strcmp(suffix, ".lua") == 0);
    snprintf(policy->built_in_path, sizeof policy->built_in_path, BUILT_IN_FOLDER "%.100s.lua", name);
    policy->sandbox = (off_sandbox){.script = policy->from_file ? name : policy->built_in_path,
                                    .message = listener.message,
                                    .context = listener.context};
    OFF_TRY(off_sandbox_open(&policy->sandbox, err));
    OFF_TRY(off_sandbox_call(&policy->sandbox, load_policy, policy, err));
    *wrong_call = policy->wrong_call;
    return *wrong_call ? off_fail(err, OFFRT_INVALID, "%s", policy->fault.message) : OFFRT_OK;
}

const char *off_policy_label(const off_policy *policy) {
    return policy->label;
}

double off_policy_early_share(const off_policy *policy) {
    return policy->goal.early_share;
}

bool off_policy_is_built_in(const off_policy *policy) {
    return !policy->from_file;
}

static int call_plan(lua_State *lua) {
    const off_policy *policy = lua_touserdata(lua, 1);
    lua_getfield(lua, LUA_REGISTRYINDEX, PLAN_FUNCTION);
    off_view_push(lua, policy->problem, policy->goal);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, LUA_REGISTRYINDEX, PROFILE);
    lua_getfield(lua, LUA_REGISTRYINDEX, OPTIONS);
    lua_call(lua, 2, 0);
    return 0;
}

offrt_status off_policy_run(off_policy *policy, off_problem *problem, off_solver *solver, off_goal goal,
                            offrt_error *err) {
    if (policy->problem) /* It has had its say on an earlier profile. */
        policy->sandbox.message = NULL;
    policy->problem = problem;
    policy->solver = solver;
    policy->solved = false;
    policy->searches = policy->simulations = 0;
    policy->goal = goal;
    off_sandbox_allow(&policy->sandbox,
                      (int64_t)problem->tick_count + problem->gap_count + problem->profile->step.buffer_count);
    OFF_TRY(off_sandbox_call(&policy->sandbox, call_plan, policy, err));
    solve(policy);
    return policy->status ? off_fail(err, policy->status, "%s", policy->fault.message) : OFFRT_OK;
}

void off_policy_close(off_policy *policy) {
    if (policy)
        off_sandbox_close(&policy->sandbox);
    free(policy);
}
