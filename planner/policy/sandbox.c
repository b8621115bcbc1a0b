#include "planner/policy/sandbox.h"

#include "base/array.h"
#include "base/numbers.h"
#include "base/size.h"

#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BASE_BYTES (128 * OFF_MIB)
#define BYTES_PER_ITEM 2048
#define BASE_INSTRUCTIONS 100000000
#define INSTRUCTIONS_PER_ITEM 2000
#define HOOK_INSTRUCTIONS 10000
/* The count of instructions is the same on every machine, but cannot see into a library call. The clock backs it up,
 * with some ten times what the instructions take. It can end planning, and never changes a plan. */
#define BASE_SECONDS 10
#define ITEMS_PER_SECOND 5000
#define MOST_STACK_BYTES (32 * OFF_MIB) /* Lua's million slots, with room to spare */

#define TOO_LONG "the policy has run too long"

/* Precedes every block. The list frees a state that was cut short, which lua_close could not be trusted with. */
typedef struct off_sandbox_block {
    _Alignas(max_align_t) struct off_sandbox_block *next;
    struct off_sandbox_block **link; /* what points to this one */
    uint64_t serial;                 /* orders tables by their creation, which their addresses would not */
} header;

/* The innermost call that is in the policy's own file. Reads the state without changing it. */
static bool find_policy_frame(const off_sandbox *sandbox, lua_Debug *frame) {
    for (int level = 0; lua_getstack(sandbox->lua, level, frame) && lua_getinfo(sandbox->lua, "Sl", frame); level++)
        if (frame->currentline >= 0 && strcmp(frame->source + 1, sandbox->script) == 0)
            return true;
    return false;
}

static int policy_line(const off_sandbox *sandbox) {
    lua_Debug frame;
    return find_policy_frame(sandbox, &frame) ? frame.currentline : 0;
}

static void release(header *block) {
    *block->link = block->next;
    if (block->next)
        block->next->link = block->link;
    free(block);
}

static header *resize(off_sandbox *sandbox, header *old, size_t size_bytes) {
    header *block = realloc(old, sizeof *block + size_bytes);
    if (!block)
        return NULL;
    if (!old)
        *block = (header){sandbox->blocks, &sandbox->blocks, sandbox->allocations++};
    *block->link = block;
    if (block->next)
        block->next->link = &block->next;
    return block;
}

static void *allocate(void *self, void *data, size_t old_bytes, size_t new_bytes) {
    off_sandbox *sandbox = self;
    header *old = data ? (header *)data - 1 : NULL, *block = NULL;
    int64_t held_bytes = old ? (int64_t)old_bytes : 0; /* Without a block, old_bytes is a type. */
    if (new_bytes > (size_t)(sandbox->most_bytes - sandbox->used_bytes + held_bytes)) {
        /* Lua calls no message handler for this error. Its stack cannot be read while that is what is growing. */
        sandbox->refused_line = !old || new_bytes > MOST_STACK_BYTES ? policy_line(sandbox) : 0;
        return NULL;
    }
    sandbox->watchdog.shielded = true;
    if (new_bytes)
        block = resize(sandbox, old, new_bytes);
    else if (old)
        release(old);
    sandbox->watchdog.shielded = false;
    if (block || !new_bytes)
        sandbox->used_bytes += (int64_t)new_bytes - held_bytes;
    return block ? block + 1 : NULL;
}

static off_sandbox *sandbox_of(lua_State *lua) {
    void *self;
    lua_getallocf(lua, &self);
    return self;
}

static int table_serial(lua_State *lua) {
    luaL_checktype(lua, 1, LUA_TTABLE);
    lua_pushinteger(lua, (lua_Integer)((const header *)lua_topointer(lua, 1) - 1)->serial);
    return 1;
}

static void stop(lua_State *lua, lua_Debug *where) {
    (void)where;
    lua_pushliteral(lua, TOO_LONG "; look for a loop that never ends");
    lua_error(lua);
}

/* Fails whatever Lua does from now on, so that pcall cannot carry on. Safe in a signal handler. */
static void stop_soon(void *self) {
    lua_sethook(((off_sandbox *)self)->lua, stop, LUA_MASKCOUNT | LUA_MASKCALL | LUA_MASKRET, 1);
}

static void count_instructions(lua_State *lua, lua_Debug *where) {
    (void)where;
    off_sandbox *sandbox = sandbox_of(lua);
    if ((sandbox->instructions_left -= HOOK_INSTRUCTIONS) <= 0)
        stop_soon(sandbox);
}

static int print(lua_State *lua) {
    int count = lua_gettop(lua);
    luaL_Buffer line;
    luaL_buffinit(lua, &line);
    for (int i = 1; i <= count; i++) {
        luaL_addstring(&line, i > 1 ? "\t" : "");
        lua_getglobal(lua, "tostring");
        lua_pushvalue(lua, i);
        lua_call(lua, 1, 1);
        luaL_checkstring(lua, -1);
        luaL_addvalue(&line);
    }
    luaL_pushresult(&line);
    off_sandbox *sandbox = sandbox_of(lua);
    sandbox->watchdog.shielded = true;
    if (sandbox->message)
        sandbox->message(sandbox->context, lua_tostring(lua, -1));
    sandbox->watchdog.shielded = false;
    return 0;
}

bool off_sandbox_load(lua_State *lua, const char *name) {
    const off_lua_source *source = off_lua_sources;
    while (source->name && strcmp(source->name, name) != 0)
        source++;
    if (!source->name)
        return false;
    const char *chunk_name = lua_pushfstring(lua, "@%s", name);
    if (luaL_loadbufferx(lua, (const char *)source->text, source->size_bytes, chunk_name, "t") != LUA_OK)
        lua_error(lua);
    lua_remove(lua, -2);
    return true;
}

static int open_libraries(lua_State *lua) {
    static const luaL_Reg libraries[] = {{LUA_GNAME, luaopen_base},
                                         {LUA_TABLIBNAME, luaopen_table},
                                         {LUA_STRLIBNAME, luaopen_string},
                                         {LUA_MATHLIBNAME, luaopen_math},
                                         {LUA_UTF8LIBNAME, luaopen_utf8}};
    for (size_t i = 0; i < OFF_COUNT(libraries); i++)
        luaL_requiref(lua, libraries[i].name, libraries[i].func, 1);
    lua_register(lua, "print", print);
    off_sandbox_load(lua, "sandbox.lua");
    lua_pushcfunction(lua, table_serial);
    lua_call(lua, 1, 0);
    return 0;
}

/* Puts the policy's own file and line before a message that lacks them, such as one raised in a library. */
static int locate_error(lua_State *lua) {
    const off_sandbox *sandbox = sandbox_of(lua);
    const char *message = lua_isstring(lua, 1) ? lua_tostring(lua, 1) : "the policy raised an error that is not text";
    lua_Debug frame;
    if (find_policy_frame(sandbox, &frame)) {
        if (strncmp(message, frame.short_src, strlen(frame.short_src)) != 0)
            lua_pushfstring(lua, "%s:%d: %s", sandbox->script, frame.currentline, message);
    } else if (!strstr(message, ".lua:") && !strstr(message, sandbox->script)) {
        lua_pushfstring(lua, "%s: %s", sandbox->script, message);
    }
    return 1;
}

/* Lua's own messages name no remedy. */
static const char *remedy_for(const char *message) {
    static const char no_files[] = "; a policy cannot reach files or other code, so pass it values with --set";
    static const char *const remedies[][2] = {
        {"near '<\\", "; save the file as UTF-8, with plain quotes and spaces"},
        {"load a binary chunk", "; give the policy's source instead"},
        {"(global 'io')", no_files},
        {"(global 'os')", no_files},
        {"(global 'require')", no_files},
        {"(global 'dofile')", no_files},
        {"(global 'load", no_files},
    };
    for (size_t i = 0; i < OFF_COUNT(remedies); i++)
        if (strstr(message, remedies[i][0]))
            return remedies[i][1];
    return "";
}

typedef struct line_text {
    char text[16];
} line_text;

static line_text at_line(int line) {
    line_text out = {""};
    if (line)
        snprintf(out.text, sizeof out.text, ":%d", line);
    return out;
}

typedef struct protected_call {
    lua_State *lua;
    int result;
} protected_call;

static void call_protected(void *self) {
    protected_call *call = self;
    call->result = lua_pcall(call->lua, 1, 0, 1);
}

offrt_status off_sandbox_call(off_sandbox *sandbox, lua_CFunction function, void *argument, offrt_error *err) {
    lua_State *lua = sandbox->lua;
    lua_settop(lua, 0);
    lua_pushcfunction(lua, locate_error);
    lua_pushcfunction(lua, function);
    lua_pushlightuserdata(lua, argument);
    protected_call call = {.lua = lua};
    /* Any call, return or instruction after the warning raises an error. So a state that has to be cut short has been
     * in one library call since then, and its list of calls is whole. */
    if (!off_watchdog_run(&sandbox->watchdog, call_protected, &call))
        return off_fail(err, OFFRT_INVALID,
                        "%s%s: " TOO_LONG " in one library call; look for a pattern that backtracks, or a huge count",
                        sandbox->script, at_line(policy_line(sandbox)).text);
    if (call.result == LUA_OK)
        return OFFRT_OK;
    if (call.result == LUA_ERRMEM)
        return off_fail(err, OFFRT_NO_MEMORY, "%s%s: the policy needs more than its %s of memory; keep less",
                        sandbox->script, at_line(sandbox->refused_line).text, off_size(sandbox->most_bytes).text);
    const char *message = lua_type(lua, -1) == LUA_TSTRING ? lua_tostring(lua, -1) : "Lua failed";
    return off_fail(err, OFFRT_INVALID, "%s%s", message, remedy_for(message));
}

offrt_status off_sandbox_open(off_sandbox *sandbox, offrt_error *err) {
    sandbox->most_bytes = BASE_BYTES;
    sandbox->instructions_left = BASE_INSTRUCTIONS;
    sandbox->watchdog = (off_watchdog){
        .periods_left = BASE_SECONDS * OFF_WATCHDOG_PERIODS_PER_S, .warn = stop_soon, .context = sandbox};
    sandbox->lua = lua_newstate(allocate, sandbox);
    if (!sandbox->lua)
        return off_no_memory(err);
    lua_sethook(sandbox->lua, count_instructions, LUA_MASKCOUNT, HOOK_INSTRUCTIONS);
    return off_sandbox_call(sandbox, open_libraries, NULL, err);
}

void off_sandbox_allow(off_sandbox *sandbox, int64_t items) {
    sandbox->most_bytes += items * BYTES_PER_ITEM;
    sandbox->instructions_left += items * INSTRUCTIONS_PER_ITEM;
    sandbox->watchdog.periods_left += (int)(items * OFF_WATCHDOG_PERIODS_PER_S / ITEMS_PER_SECOND);
}

void off_sandbox_close(off_sandbox *sandbox) {
    for (header *block = sandbox->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    sandbox->blocks = NULL;
    sandbox->lua = NULL;
}
