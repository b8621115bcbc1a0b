#include "planner/policy/fields.h"

#include "base/step.h"

#define FIELDS "offplan.fields" /* in the registry */

void off_fields_push(lua_State *lua) {
    if (lua_getfield(lua, LUA_REGISTRYINDEX, FIELDS) != LUA_TNIL)
        return;
    lua_pop(lua, 1);
    off_sandbox_load(lua, "fields.lua");
    lua_call(lua, 0, 1);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, LUA_REGISTRYINDEX, FIELDS);
}

void off_fields_seal(lua_State *lua, const char *kind) {
    off_fields_push(lua);
    lua_getfield(lua, -1, kind);
    lua_setmetatable(lua, -3);
    lua_pop(lua, 1);
}

bool off_fields_check(lua_State *lua, int argument, const char *what, const char *const *names, int count) {
    if (lua_isnoneornil(lua, argument))
        return false;
    luaL_checktype(lua, argument, LUA_TTABLE);
    for (lua_pushnil(lua); lua_next(lua, argument); lua_pop(lua, 1)) {
        int key = lua_absindex(lua, -2);
        if (lua_type(lua, key) == LUA_TSTRING && off_name_index(names, count, lua_tostring(lua, key)) >= 0)
            continue;
        off_fields_push(lua);
        lua_getfield(lua, -1, "refuse");
        lua_pushstring(lua, what);
        lua_pushvalue(lua, key);
        lua_createtable(lua, count, 0);
        for (int i = 0; i < count; i++) {
            lua_pushstring(lua, names[i]);
            lua_rawseti(lua, -2, i + 1);
        }
        lua_call(lua, 3, 0);
    }
    return true;
}
