#include "planner/policy/view.h"

#include "planner/model/grains.h"
#include "planner/policy/fields.h"

/* In the registry: maps a buffer's table to its index, and a gap's to its index's complement. */
#define IDENTITIES "offplan.identities"

static void set_integer(lua_State *lua, const char *key, int64_t value) {
    lua_pushinteger(lua, value);
    lua_setfield(lua, -2, key);
}

static void set_number(lua_State *lua, const char *key, double value) {
    lua_pushnumber(lua, value);
    lua_setfield(lua, -2, key);
}

static void set_boolean(lua_State *lua, const char *key, bool value) {
    lua_pushboolean(lua, value);
    lua_setfield(lua, -2, key);
}

static void set_text(lua_State *lua, const char *key, const char *value) {
    lua_pushstring(lua, value);
    lua_setfield(lua, -2, key);
}

/* Stack slots of the lists while they are built, above the arguments of __index. */
enum { PROFILE = 1, KEY, MODULES, TICKS, BUFFERS, RESULTS, BY_NUMBER, KNOWN };

/* Index -1 finds nil. */
static void set_module(lua_State *lua, const char *key, int32_t module) {
    lua_rawgeti(lua, MODULES, module + 1);
    lua_setfield(lua, -2, key);
}

static void remember(lua_State *lua, int32_t identity) {
    lua_pushvalue(lua, -1);
    lua_pushinteger(lua, identity);
    lua_rawset(lua, KNOWN);
}

static void list_modules(lua_State *lua, const off_profile *profile) {
    for (int32_t m = 0; m < profile->module_count; m++) {
        const off_module *module = &profile->modules[m];
        int depth = module->parent >= 0;
        for (const char *c = module->name; *c; c++)
            depth += *c == '.';
        lua_createtable(lua, 0, 4);
        set_text(lua, "name", module->name);
        set_text(lua, "class_name", module->class_name);
        set_integer(lua, "depth", depth);
        set_module(lua, "parent", module->parent);
        off_fields_seal(lua, "module");
        lua_rawseti(lua, MODULES, m + 1);
    }
}

static void list_ticks(lua_State *lua, const off_problem *problem) {
    for (int32_t t = 0; t < problem->tick_count; t++) {
        const off_interval *interval = &problem->profile->intervals[t];
        lua_createtable(lua, 0, 6);
        set_text(lua, "kind", off_tick_kind_names[problem->profile->step.ticks[t].kind]);
        set_text(lua, "label", problem->profile->step.ticks[t].label);
        set_text(lua, "phase", off_phase_names[interval->phase]);
        set_number(lua, "compute_s", interval->compute_s);
        set_integer(lua, "plain_bytes", problem->plain_bytes[t]);
        set_module(lua, "module", interval->module);
        off_fields_seal(lua, "tick");
        lua_rawseti(lua, TICKS, t + 1);
    }
}

/* The buffer's table is on top of the stack. */
static void set_gaps(lua_State *lua, const off_problem *problem, int32_t b, const double *times_s) {
    int32_t ticks = problem->tick_count;
    lua_createtable(lua, problem->first_gap[b + 1] - problem->first_gap[b], 0);
    for (int32_t g = problem->first_gap[b]; g < problem->first_gap[b + 1]; g++) {
        const off_gap *gap = &problem->gaps[g];
        if (gap->settles)
            continue;
        lua_createtable(lua, 0, 5);
        remember(lua, ~g);
        lua_pushvalue(lua, -3);
        lua_setfield(lua, -2, "buffer");
        set_integer(lua, "first", gap->first + 1);
        set_integer(lua, "length", gap->length);
        set_number(lua, "idle_s",
                   off_time_at(times_s, times_s[ticks], ticks, gap->first + gap->length) - times_s[gap->first]);
        if (gap->fetched)
            set_integer(lua, "next_use", off_wrap(gap->first + gap->length, ticks) + 1);
        off_fields_seal(lua, "gap");
        lua_rawseti(lua, -2, (lua_Integer)lua_rawlen(lua, -2) + 1);
    }
    off_fields_seal(lua, "list");
    lua_setfield(lua, -2, "gaps");
}

static void list_buffers(lua_State *lua, const off_problem *problem) {
    const off_profile *profile = problem->profile;
    double *times_s = lua_newuserdatauv(lua, ((size_t)problem->tick_count + 1) * sizeof *times_s, 0);
    times_s[0] = 0;
    for (int32_t t = 0; t < problem->tick_count; t++)
        times_s[t + 1] = times_s[t] + profile->intervals[t].compute_s;
    for (int32_t b = 0; b < profile->step.buffer_count; b++) {
        const off_buffer *buffer = &profile->step.buffers[b];
        bool written = false;
        for (int32_t u = 0; u < buffer->use_count; u++)
            written |= buffer->uses[u].writes;
        lua_createtable(lua, 0, 7);
        remember(lua, b);
        set_text(lua, "kind", off_buffer_kind_names[buffer->kind]);
        set_text(lua, "name", buffer->name);
        set_integer(lua, "size_bytes", buffer->size_bytes);
        set_module(lua, "module", profile->buffer_modules[b]);
        set_boolean(lua, "written", written);
        if (buffer->born >= 0)
            set_integer(lua, "born", buffer->born + 1);
        set_gaps(lua, problem, b, times_s);
        off_fields_seal(lua, "buffer");
        int list = off_is_result(problem, b) ? RESULTS : BUFFERS;
        lua_pushvalue(lua, -1);
        lua_rawseti(lua, list, (lua_Integer)lua_rawlen(lua, list) + 1);
        lua_rawseti(lua, BY_NUMBER, b + 1);
    }
}

/* The buffer's table is on top of the stack. */
static void set_recipe(lua_State *lua, const off_problem *problem, int32_t b) {
    const off_buffer *buffer = &problem->profile->step.buffers[b];
    const off_recipe *recipe = &buffer->recipe;
    lua_createtable(lua, 0, 5);
    set_boolean(lua, "cheap", problem->grains[b] & OFF_CHEAP);
    set_boolean(lua, "inner", problem->grains[b] & OFF_INNER);
    set_integer(lua, "scratch_bytes", recipe->scratch_bytes);
    set_number(lua, "compute_s", recipe->compute_s);
    lua_getfield(lua, -2, "gaps");
    lua_rawgeti(lua, -1, problem->recipe_gaps[b] - problem->first_gap[b] + 1);
    lua_setfield(lua, -3, "gap");
    lua_pop(lua, 1);
    lua_createtable(lua, recipe->source_count, 0);
    for (int32_t s = 0; s < recipe->source_count; s++) {
        lua_rawgeti(lua, BY_NUMBER, recipe->sources[s] + 1);
        lua_rawseti(lua, -2, s + 1);
    }
    off_fields_seal(lua, "list");
    lua_setfield(lua, -2, "sources");
    off_fields_seal(lua, "recipe");
    lua_setfield(lua, -2, "recipe");
}

static void list_recipes(lua_State *lua, const off_problem *problem) {
    for (int32_t b = 0; b < problem->profile->step.buffer_count; b++) {
        if (problem->recipe_gaps[b] < 0)
            continue;
        lua_rawgeti(lua, BY_NUMBER, b + 1);
        set_recipe(lua, problem, b);
        lua_pop(lua, 1);
    }
}

/* The profile's __index, which leaves other keys to the check for misspellings. The search needs none of these lists,
 * and a large profile's take long to build. */
static int build_lists(lua_State *lua) {
    static const char *const names[] = {"modules", "ticks", "buffers", "results"};
    const off_problem *problem = lua_touserdata(lua, lua_upvalueindex(1));
    luaL_checktype(lua, PROFILE, LUA_TTABLE);
    lua_settop(lua, KEY);
    int wanted =
        lua_type(lua, KEY) == LUA_TSTRING ? off_name_index(names, OFF_COUNT(names), lua_tostring(lua, KEY)) : -1;
    if (wanted < 0) {
        lua_pushvalue(lua, lua_upvalueindex(2));
        lua_insert(lua, PROFILE);
        lua_call(lua, 2, 1);
        return 1;
    }
    for (int list = MODULES; list <= BY_NUMBER; list++)
        lua_newtable(lua);
    luaL_getsubtable(lua, LUA_REGISTRYINDEX, IDENTITIES);
    list_modules(lua, problem->profile);
    list_ticks(lua, problem);
    list_buffers(lua, problem);
    list_recipes(lua, problem);
    for (int list = MODULES; list <= RESULTS; list++) {
        lua_pushvalue(lua, list);
        off_fields_seal(lua, "list");
        lua_setfield(lua, PROFILE, names[list - MODULES]);
    }
    lua_pushvalue(lua, MODULES + wanted);
    return 1;
}

static void set_links(lua_State *lua, const off_problem *problem) {
    lua_newtable(lua);
    for (int tier = 0; tier < OFF_TIERS; tier++) {
        const off_link *link = &problem->profile->links[tier];
        if (!off_has_tier(problem->profile, (off_tier)tier))
            continue;
        lua_newtable(lua);
        set_number(lua, "out_bytes_per_s", link->bytes_per_s[OFF_OUT]);
        set_number(lua, "in_bytes_per_s", link->bytes_per_s[OFF_IN]);
        set_integer(lua, "capacity_bytes", problem->capacity_bytes[tier]);
        off_fields_seal(lua, "link");
        lua_setfield(lua, -2, off_tier_names[tier]);
    }
    off_fields_seal(lua, "links");
    lua_setfield(lua, -2, "links");
}

void off_view_push(lua_State *lua, const off_problem *problem, off_goal goal) {
    lua_newtable(lua);
    set_text(lua, "device", off_device_names[problem->profile->step.device]);
    set_integer(lua, "plain_peak_bytes", problem->plain_peak_bytes);
    if (goal.limit_bytes != OFF_LEAST_LIMIT)
        set_integer(lua, "limit_bytes", goal.limit_bytes);
    set_links(lua, problem);
    off_fields_seal(lua, "profile");
    lua_newtable(lua);
    luaL_getmetafield(lua, -2, "__newindex");
    lua_setfield(lua, -2, "__newindex");
    lua_pushlightuserdata(lua, (void *)problem);
    luaL_getmetafield(lua, -3, "__index");
    lua_pushcclosure(lua, build_lists, 2);
    lua_setfield(lua, -2, "__index");
    lua_setmetatable(lua, -2);
}

void off_view_push_figures(lua_State *lua, const off_plan *figures) {
    lua_newtable(lua);
    set_integer(lua, "peak_bytes", figures->predicted_peak_bytes);
    set_integer(lua, "host_bytes", figures->tier_bytes[OFF_TIER_HOST]);
    set_integer(lua, "disk_bytes", figures->tier_bytes[OFF_TIER_DISK]);
    set_number(lua, "step_s", figures->predicted_step_s);
    set_number(lua, "stall_s", figures->predicted_stall_s);
    set_number(lua, "plain_step_s", figures->plain_step_s);
    off_fields_seal(lua, "figures");
}

void off_view_identify(lua_State *lua, int index, int32_t *buffer, int32_t *gap) {
    luaL_checkany(lua, index);
    luaL_getsubtable(lua, LUA_REGISTRYINDEX, IDENTITIES);
    lua_pushvalue(lua, index);
    luaL_argcheck(lua, lua_rawget(lua, -2) == LUA_TNUMBER, index, "one of the profile's buffers or gaps expected");
    int32_t identity = (int32_t)lua_tointeger(lua, -1);
    lua_pop(lua, 2);
    *buffer = identity >= 0 ? identity : -1;
    *gap = identity >= 0 ? -1 : ~identity;
}
