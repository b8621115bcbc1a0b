/* The cap on time, cut down from its ten seconds. */
#include "base/array.h"
#include "planner/policy/sandbox.h"
#include "tests/testing.h"

#include <sys/time.h>

static int run_source(lua_State *lua) {
    const char *source = lua_touserdata(lua, 1);
    if (luaL_loadbuffer(lua, source, strlen(source), "@mine.lua") != LUA_OK)
        return lua_error(lua);
    lua_call(lua, 0, 0);
    return 0;
}

static void assert_stopped(const char *source, const char *message) {
#ifdef __SANITIZE_THREAD__
    skip(); /* It holds a signal back until the next call into the C library, which a runaway never makes. */
#endif
    off_sandbox sandbox = {.script = "mine.lua"};
    offrt_error err;
    assert_ok(off_sandbox_open(&sandbox, &err), err);
    sandbox.watchdog.periods_left = 5;
    assert_int_equal(off_sandbox_call(&sandbox, run_source, (void *)source, &err), OFFRT_INVALID);
    assert_contains(err.message, message);
    off_sandbox_close(&sandbox);
}

static void one_endless_library_call_is_stopped_at_its_line(void **state) {
    (void)state;
    static const char *const sources[] = {
        "\npcall(string.find, ('a'):rep(100), ('a*'):rep(30) .. 'b')",
        "local half = ('a'):rep(1 << 10):rep(1 << 11)\nlocal _ = (half .. half):find(half .. 'b', 1, true)",
        "\ntable.move({}, 1, 1 << 60, 2)",
        "\ntable.insert(setmetatable({}, {__len = function() return 1 << 60 end}), 1, 0)",
        "\nlocal _ = string.rep('', 1 << 60)",
    };
    for (size_t i = 0; i < OFF_COUNT(sources); i++)
        assert_stopped(sources[i], "mine.lua:2: the policy has run too long in one library call");
}

static void many_slow_calls_are_stopped_at_their_line(void **state) {
    (void)state;
    assert_stopped("local text = ('a'):rep(1 << 20)\nwhile true do pcall(string.upper, text) end",
                   "mine.lua:2: the policy has run too long");
}

static void the_timer_and_its_signal_are_left_as_they_were(void **state) {
    (void)state;
    sigset_t blocked, mask;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGPROF);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGPROF, SIG_IGN);
    assert_stopped("table.move({}, 1, 1 << 60, 2)", "too long");
    struct itimerval timer;
    getitimer(ITIMER_PROF, &timer);
    assert_false(timerisset(&timer.it_value));
    assert_true(signal(SIGPROF, SIG_DFL) == SIG_IGN);
    sigprocmask(SIG_UNBLOCK, &blocked, &mask);
    assert_true(sigismember(&mask, SIGPROF));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_endless_library_call_is_stopped_at_its_line),
        cmocka_unit_test(many_slow_calls_are_stopped_at_their_line),
        cmocka_unit_test(the_timer_and_its_signal_are_left_as_they_were),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
