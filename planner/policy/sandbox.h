/* A Lua state that cannot reach files or processes, behaves the same on every run, and has caps on what it uses. */
#ifndef OFF_SANDBOX_H
#define OFF_SANDBOX_H

#include "base/error.h"
#include "planner/policy/watchdog.h"

#include <lauxlib.h>
#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

/* A file under lua/, compiled in. */
typedef struct off_lua_source {
    const char *name; /* such as "policies/auto.lua"; NULL ends the table */
    const unsigned char *text;
    size_t size_bytes;
} off_lua_source;

extern const off_lua_source off_lua_sources[];

/* Must not move while it is open. */
typedef struct off_sandbox {
    lua_State *lua;
    const char *script; /* the policy's chunk name less its "@": errors are reported at a line of it */
    int64_t used_bytes, most_bytes;
    int64_t instructions_left;
    off_watchdog watchdog; /* pause it during work that has a bound of its own */
    struct off_sandbox_block *blocks;
    uint64_t allocations;
    int refused_line;                                 /* of the policy, when it was last refused memory; 0 if unknown */
    void (*message)(void *context, const char *line); /* for `print`; may be NULL */
    void *context;
} off_sandbox;

/* Set `script`, `message` and `context` first. Close it whatever the result. */
offrt_status off_sandbox_open(off_sandbox *sandbox, offrt_error *err);
void off_sandbox_close(off_sandbox *sandbox);

/* Raises the caps in proportion to a profile of this many ticks, buffers and gaps. */
void off_sandbox_allow(off_sandbox *sandbox, int64_t items);

/* Calls `function` with `argument` as a light userdata. A Lua error becomes a message with its file and line.
 * After a failure the sandbox can only be closed. */
offrt_status off_sandbox_call(off_sandbox *sandbox, lua_CFunction function, void *argument, offrt_error *err);

/* Pushes a compiled-in file as a function, or returns false if there is none of that name. May raise an error. */
bool off_sandbox_load(lua_State *lua, const char *name);

#endif
