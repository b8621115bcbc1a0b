/* Makes a misspelt field an error, through lua/fields.lua. These functions may raise errors. */
#ifndef OFF_POLICY_FIELDS_H
#define OFF_POLICY_FIELDS_H

#include "planner/policy/sandbox.h"

/* Pushes what that file returns. */
void off_fields_push(lua_State *lua);

/* Gives the table on top of the stack the metatable of one of that file's kinds, such as "buffer". */
void off_fields_seal(lua_State *lua, const char *kind);

/* Requires an argument to be absent, or a table with no keys but these. Returns whether it is there. */
bool off_fields_check(lua_State *lua, int argument, const char *what, const char *const *names, int count);

#endif
