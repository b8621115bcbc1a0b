/* The profile as a policy sees it: plain Lua tables, in which ticks count from 1. These functions may raise errors. */
#ifndef OFF_VIEW_H
#define OFF_VIEW_H

#include "planner/policy/sandbox.h"
#include "planner/search/search.h"

/* Pushes the profile. Its long lists are built when first read, so the problem must outlive the state's use. */
void off_view_push(lua_State *lua, const off_problem *problem, off_goal goal);

/* Pushes a table of a plan's predictions. */
void off_view_push_figures(lua_State *lua, const off_plan *figures);

/* Finds what the table at `index` stands for: a buffer (and *gap is -1) or a gap (and *buffer is -1). */
void off_view_identify(lua_State *lua, int index, int32_t *buffer, int32_t *gap);

#endif
