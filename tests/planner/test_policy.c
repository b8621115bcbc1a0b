#include "base/array.h"
#include "tests/planner/files.h"
#include "tests/planner/plans.h"
#include "tests/testing.h"

#include <stdlib.h>

static off_profile profile;
static char printed[1000];

static int set_up(void **state) {
    profile = tiny_profile();
    return enter_scratch(state);
}

static int tear_down(void **state) {
    off_profile_free(&profile);
    return leave_scratch(state);
}

static void collect(void *context, const char *line) {
    (void)context;
    snprintf(printed + strlen(printed), sizeof printed - strlen(printed), "%s\n", line);
}

/* A policy whose plan function has this body, from line 2 on. */
static off_planner_options with_body(const char *body) {
    char text[2000];
    snprintf(text, sizeof text, "return {plan = function(profile)\n%s\nend}", body);
    write_text("mine.lua", text);
    printed[0] = '\0';
    return OPTIONS(.policy = "mine.lua", .message = collect);
}

static void assert_prints(const char *body, const char *expected) {
    off_plan plan = must_plan(&profile, with_body(body));
    assert_string_equal(printed, expected);
    off_plan_free(&plan);
}

static int64_t bytes_of(offrt_buffer_kind kind, const char *prefix) {
    int64_t bytes = 0;
    for (const off_buffer *b = profile.step.buffers; b < profile.step.buffers + profile.step.buffer_count; b++)
        bytes += b->kind == kind && strncmp(b->name, prefix, strlen(prefix)) == 0 ? b->size_bytes : 0;
    return bytes;
}

static bool moves(const off_plan *plan, offrt_buffer_kind kind, const char *name) {
    return plan->tiers[find_buffer(&plan->step, kind, name)] != OFF_NO_TIER;
}

static void activations_keeps_the_last_ones_within_its_budget(void **state) {
    (void)state;
    off_plan plan = must_plan(&profile, OPTIONS(.policy = "activations", SET("budget=40MiB")));
    int64_t stored_bytes = bytes_acted_on(&plan, OFF_STORE, ANY_KIND);
    assert_int_equal(bytes_acted_on(&plan, OFF_STORE, OFFRT_ACTIVATION), stored_bytes);
    assert_in_range(bytes_of(OFFRT_ACTIVATION, "") - stored_bytes, 32 * OFF_MIB, 40 * OFF_MIB);
    assert_true(moves(&plan, OFFRT_ACTIVATION, "embed.saved0"));
    assert_false(moves(&plan, OFFRT_ACTIVATION, "head.saved1"));
    assert_true(plan.predicted_peak_bytes < plan.plain_peak_bytes - 50 * OFF_MIB);
    assert_string_equal(plan.policy, "activations budget=40MiB");
    must_refuse(&profile, OPTIONS(.policy = "activations", SET("budget=-1")), OFFRT_INVALID, false, "negative");
    off_plan_free(&plan);
}

static void optimizer_moves_state_and_if_asked_gradients(void **state) {
    (void)state;
    off_plan plan = must_plan(&profile, OPTIONS(.policy = "optimizer"));
    off_plan both = must_plan(&profile, OPTIONS(.policy = "optimizer", SET("gradients=True", "min_size=2MiB")));
    assert_int_equal(bytes_acted_on(&plan, OFF_STORE, ANY_KIND), bytes_of(OFFRT_STATE, ""));
    assert_true(moves(&both, OFFRT_GRADIENT, "blocks.1.up.weight"));
    assert_false(moves(&both, OFFRT_STATE, "blocks.1.out.moment0"));
    off_plan_free(&plan);
    off_plan_free(&both);
}

static void a_recipe_that_misses_the_limit_is_refused_with_its_peak(void **state) {
    (void)state;
    off_plan least = must_plan(&profile, OPTIONS(.policy = "optimizer", .limit = "min"));
    assert_in_range(suggested_bytes(&profile, OPTIONS(.policy = "optimizer", .limit = "30%")),
                    least.predicted_peak_bytes, least.predicted_peak_bytes + OFF_MIB);
    must_refuse(&profile, OPTIONS(.policy = "optimizer", .limit = "30%"), OFFRT_OVER_LIMIT, false,
                "kept by the policy");
    off_plan_free(&least);
}

/* The label of the first tick at which the parameter is fetched. */
static const char *fetched_at(const off_plan *plan, const char *name) {
    int32_t b = find_buffer(&plan->step, OFFRT_PARAMETER, name);
    for (int32_t t = 0; t < plan->step.tick_count; t++)
        for (int32_t a = plan->first_action[t]; a < plan->first_action[t + 1]; a++)
            if (plan->actions[a].kind == OFF_FETCH && plan->actions[a].buffer == b)
                return plan->step.ticks[t].label;
    return "never";
}

static void layers_fetches_a_fixed_number_of_layers_ahead(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"prefetch=0", "blocks.3.qkv"}, {"prefetch=1", "blocks.2.qkv"}, {"prefetch=2", "blocks.1.qkv"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        off_plan plan = must_plan(&profile, OPTIONS(.policy = "layers", SET(cases[i][0])));
        assert_string_equal(fetched_at(&plan, "blocks.3.down.weight"), cases[i][1]);
        assert_int_equal(plan.tier_bytes[OFF_TIER_DISK], bytes_of(OFFRT_PARAMETER, "blocks."));
        off_plan_free(&plan);
    }
}

static void layers_are_chosen_by_pattern_depth_ignore_list_and_cap(void **state) {
    (void)state;
    static const struct {
        const char *settings[2];
        int64_t mebibytes;
    } cases[] = {{{"modules=blocks.*.up, head", "prefetch=1"}, 20},
                 {{"depth=2", "ignore=blocks.0,blocks.*.out"}, 33},
                 {{"depth=3", "host_cap=13MiB"}, 12}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++) {
        off_plan plan =
            must_plan(&profile, OPTIONS(.policy = "layers", .settings = cases[i].settings, .setting_count = 2));
        assert_int_equal(plan.tier_bytes[OFF_TIER_DISK], cases[i].mebibytes * OFF_MIB);
        off_plan_free(&plan);
    }
    must_refuse(&profile, OPTIONS(.policy = "layers", SET("ignore=blokcs.*")), OFFRT_INVALID, false,
                "no module's name or class matches 'blokcs.*'");
}

static void the_example_keeps_modules_resident_and_is_in_the_manual(void **state) {
    (void)state;
    const char *path = OFF_SOURCE_DIR "/lua/examples/resident.lua";
    off_plan plan = must_plan(&profile, OPTIONS(.policy = path, .limit = "min", SET("modules=embed,blocks.0")));
    assert_false(moves(&plan, OFFRT_STATE, "embed.moment0"));
    assert_false(moves(&plan, OFFRT_PARAMETER, "blocks.0.up.weight"));
    assert_true(moves(&plan, OFFRT_PARAMETER, "blocks.1.up.weight"));
    char *example = read_text(path), *manual = read_text(OFF_SOURCE_DIR "/docs/policies.md");
    assert_contains(manual, example);
    free(example);
    free(manual);
    off_plan_free(&plan);
}

static void a_policy_reads_the_profile(void **state) {
    (void)state;
    assert_prints("local b = profile.buffers[2]; local gap = b.gaps[2]; local use = profile.ticks[gap.next_use]\n"
                  "print(b.kind, b.name, b.size_bytes, b.written, b.module.parent.name, b.module.depth, #b.gaps)\n"
                  "print(gap.buffer == b, gap.first, gap.next_use - gap.length, use.kind, use.module == b.module)\n"
                  "print(profile.device, profile.links.host, profile.links.disk.in_bytes_per_s, gap.idle_s > 0.5)",
                  "parameter\tblocks.0.qkv.weight\t3145728\ttrue\tblocks.0\t3\t3\n"
                  "true\t8\t8\tunpack\ttrue\n"
                  "cpu\tnil\t2000000000.0\ttrue\n");
}

static void a_policy_can_weigh_alternatives(void **state) {
    (void)state;
    off_planner_options options =
        with_body("local nothing, why = offplan.simulate(); print(nothing, why:match('this policy reaches'))\n"
                  "for _, b in ipairs(profile.buffers) do offplan.offload(b, {ahead = 0}) end\n"
                  "local on_demand = offplan.simulate()\n"
                  "for _, b in ipairs(profile.buffers) do offplan.allow(b) end\n"
                  "local searched = offplan.search()\n"
                  "print(searched.step_s < on_demand.step_s, searched.peak_bytes <= profile.limit_bytes)");
    options.limit = "70%";
    off_plan plan = must_plan(&profile, options), automatic = must_plan(&profile, OPTIONS(.limit = "70%"));
    assert_string_equal(printed, "nil\tthis policy reaches\ntrue\ttrue\n");
    assert_true(plan.predicted_step_s == automatic.predicted_step_s);
    off_plan_free(&plan);
    off_plan_free(&automatic);
}

static void a_policy_can_choose_tiers(void **state) {
    (void)state;
    off_profile gpu = transformer_profile((transformer){OFF_DEVICE_CUDA, 1, 1024, 4096, 2048, 1, 1e13, false, false});
    off_planner_options options = with_body("for _, b in ipairs(profile.buffers) do\n"
                                            "  if b.kind == 'state' then offplan.allow(b, {tier = 'disk'}) end\n"
                                            "end offplan.search()");
    options.limit = "min";
    off_plan plan = must_plan(&gpu, options);
    assert_int_equal(plan.tier_bytes[OFF_TIER_DISK], bytes_acted_on(&plan, OFF_STORE, OFFRT_STATE));
    assert_true(plan.tier_bytes[OFF_TIER_DISK] > 0);
    gpu.links[OFF_TIER_DISK] = (off_link){0};
    must_refuse(&gpu, with_body("offplan.offload(profile.buffers[1], {tier = 'disk'})"), OFFRT_INVALID, false,
                "mine.lua:2: parameter 'embed.weight' cannot go to the disk tier");
    must_refuse(&gpu, OPTIONS(.policy = "layers", .host_limit = "1MiB"), OFFRT_OVER_LIMIT, false, "no tier has room");
    off_plan_free(&plan);
    off_profile_free(&gpu);
}

static void unknown_policies_keys_and_values_are_wrong_calls(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"fastest", "a=1",
         "no policy 'fastest'; choose auto, activations, layers, optimizer, recompute, or a FILE.lua"},
        {"absent.lua", "a=1", "cannot open absent.lua"},
        {"auto", "budget=1", "the policy auto has no option 'budget'; its options are cast, early, recompute, reuse"},
        {"activations", "buget=1", "its options are budget, min_size"},
        {"activations", "budget", "--set takes KEY=VALUE"},
        {"activations", "budget=much", "--set budget takes a whole number or a size"},
        {"layers", "prefetch=1.5", "--set prefetch takes a whole number"},
        {"optimizer", "gradients=os.exit()", "--set gradients takes true or false"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++)
        must_refuse(&profile, OPTIONS(.policy = cases[i][0], SET(cases[i][1])), OFFRT_INVALID, true, cases[i][2]);
}

static void errors_give_the_file_and_line(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"if then", "mine.lua:2: unexpected symbol"},
        {"\nlocal x = profile.links.host.more", "mine.lua:3: attempt to index"},
        {"io.open('x')", "(global 'io'); a policy cannot reach files"},
        {"print(\u201cquoted\u201d)", "mine.lua:2: unexpected symbol near '<\\226>'; save the file as UTF-8"},
        {"error({})", "mine.lua:2: the policy raised an error that is not text"},
        {"offplan.keep({})", "mine.lua:2: bad argument #1 to 'keep' (one of the profile's buffers or gaps"},
        {"offplan.offload(profile.buffers[1], {ahead = -1})", "ahead must be a whole number"},
        {"offplan.size('big')", "mine.lua:2: 'big' is not a size"},
        {"table.sort({1, 'a'})", "mine.lua:2: "},
        {"for _ in pairs(nil) do end", "mine.lua:2: bad argument #1 to 'pairs'"},
        {"local function f() return 1 + f() end f()", "stack overflow"},
        {"for _ = 1, 100 do offplan.search() end", "mine.lua:2: a policy may search 64 times"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++)
        must_refuse(&profile, with_body(cases[i][0]), OFFRT_INVALID, false, cases[i][1]);
    write_text("mine.lua", "return 1");
    must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false,
                "mine.lua: a policy must return a table");
    write_text("mine.lua", "offplan.search()");
    must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false, "mine.lua:1: there is no profile yet");
}

static void a_misspelt_field_is_an_error_with_the_nearest_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"print(profile.bufers)", "mine.lua:2: the profile has no field 'bufers'; did you mean 'buffers'?"},
        {"profile.limit = 1", "mine.lua:2: the profile has no field 'limit'; did you mean 'limit_bytes'?"},
        {"\nif profile.buffers[1].recipie then end",
         "mine.lua:3: a buffer has no field 'recipie'; did you mean 'recipe'?"},
        {"print(profile.buffers[1].size)", "did you mean 'size_bytes'?"},
        {"profile.buffers[1].tier = 'disk'",
         "mine.lua:2: a buffer has no field 'tier'; its fields are born, gaps, kind, "
         "module, name, recipe, size_bytes, written"},
        {"print(profile.buffers[1].gaps[1].nextuse)", "a gap has no field 'nextuse'; did you mean 'next_use'?"},
        {"print(profile.buffers[1].gaps.length)", "mine.lua:2: this is a list, and has no field 'length'"},
        {"print(profile.ticks.count)", "this is a list"},
        {"print(profile.ticks[1].Phase)", "a tick has no field 'Phase'; did you mean 'phase'?"},
        {"print(profile.modules[1].class)", "a module has no field 'class'; did you mean 'class_name'?"},
        {"print(profile.links.dsik)", "profile.links has no field 'dsik'; did you mean 'disk'?"},
        {"print(profile.links.disk.capacity)", "a link has no field 'capacity'; did you mean 'capacity_bytes'?"},
        {"print(offplan.simulate().steps_s)", "did you mean 'step_s'?"},
        {"print(offplan.under('head').head)", "has modules as its keys, and has no field 'head'"},
        {"offplan.ofload(profile.buffers[1])", "mine.lua:2: offplan has no field 'ofload'; did you mean 'offload'?"},
        {"offplan.allow(profile.buffers[1], {teir = 'disk'})",
         "mine.lua:2: `how` has no field 'teir'; did you mean 'tier'?"},
        {"offplan.offload(profile.buffers[1], {'disk'})", "has no field '1'; its fields are ahead, recompute, tier"},
        {"offplan.search({recompte = false})", "did you mean 'recompute'?"},
        {"offplan.simulate({recompute = false})", "mine.lua:2: the argument of offplan.simulate has no field"},
        {"offplan.recompute(profile.buffers[1], {ahead = 1})", "offplan.recompute has no field 'ahead'; it has none"},
        {"return {offload = profile.buffers}", "mine.lua: `plan` returns the field 'offload', which nothing reads"}};
    for (size_t i = 0; i < OFF_COUNT(cases); i++)
        must_refuse(&profile, with_body(cases[i][0]), OFFRT_INVALID, false, cases[i][1]);
    static const char *const files[][2] = {
        {"return {options = {budget = 0}, plan = function(_, options)\nprint(options.budjet) end}",
         "mine.lua:2: `options` has no field 'budjet'; did you mean 'budget'?"},
        {"return {option = {}, plan = print}",
         "mine.lua: the table that the policy returns has no field 'option'; did you mean 'options'?"},
        {"return {paln = print}", "did you mean 'plan'?"}};
    for (size_t i = 0; i < OFF_COUNT(files); i++) {
        write_text("mine.lua", files[i][0]);
        must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false, files[i][1]);
    }
    off_profile recomputable = llama_profile((llama){1, 256, 512, 256, 512, 256, 256, 1, false}, pcie4_gpu);
    must_refuse(&recomputable,
                with_body("for _, b in ipairs(profile.buffers) do print(b.recipe and b.recipe.chaep) end"),
                OFFRT_INVALID, false, "mine.lua:2: a recipe has no field 'chaep'; did you mean 'cheap'?");
    off_profile_free(&recomputable);
}

static void optional_fields_read_as_nil(void **state) {
    (void)state;
    off_profile sparse = new_profile(OFF_DEVICE_CPU);
    add_tick(&sparse, OFFRT_TICK_FORWARD, 0, 1);
    sparse.intervals[0].module = -1;
    add_buffer(&sparse, OFFRT_PARAMETER, "unused", OFF_MIB, -1);
    finish_profile(&sparse);
    off_planner_options options =
        with_body("local b = profile.buffers[1]\n"
                  "print(profile.limit_bytes, b.module, b.born, b.recipe, b.gaps[1].next_use, b.gaps[2])\n"
                  "print(profile.modules[1].parent, profile.ticks[1].module, profile.links.host)\n"
                  "print(offplan.under({})[b.module], profile.ticks[b.born])\n"
                  "return offplan.search()");
    options.limit = "min";
    off_plan plan = must_plan(&sparse, options);
    assert_string_equal(printed, "nil\tnil\tnil\tnil\tnil\tnil\nnil\tnil\tnil\nnil\tnil\n");
    off_plan_free(&plan);
    off_profile_free(&sparse);
}

static void a_file_saved_on_windows_keeps_its_meaning_and_its_lines(void **state) {
    (void)state;
    write_text("mine.lua", "\xEF\xBB\xBF-- note\r\nreturn {plan = function()\r\n  error([[a\r\nb]])\r\nend}\r\n");
    must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false, "mine.lua:3: a\nb");
    write_text("mine.lua", "\xFF\xFE-");
    must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false, "save the file as UTF-8");
}

static void the_sandbox_has_no_way_out_and_caps_runaways(void **state) {
    (void)state;
    assert_prints("print(io, os, debug, package, require, load, loadfile, dofile, string.dump, collectgarbage)",
                  "nil\tnil\tnil\tnil\tnil\tnil\tnil\tnil\tnil\tnil\n");
    must_refuse(&profile, with_body("while true do pcall(function() while true do end end) end"), OFFRT_INVALID, false,
                "mine.lua:2: the policy has run too long");
    must_refuse(&profile, with_body("local s = 'x' while true do s = s .. s end"), OFFRT_NO_MEMORY, false,
                "mine.lua:2: the policy needs more than");
    must_refuse(&profile, with_body("\nprint(('x'):rep(1 << 30))"), OFFRT_NO_MEMORY, false, "mine.lua:3: the policy");
    must_refuse(&profile, with_body("setmetatable({}, {__gc = print})"), OFFRT_INVALID, false, "mine.lua:2: __gc");
    write_text("mine.lua", "\x1BLuaT");
    must_refuse(&profile, OPTIONS(.policy = "mine.lua"), OFFRT_INVALID, false, "attempt to load a binary chunk");
}

static void nothing_that_a_policy_sees_varies_between_runs(void **state) {
    (void)state;
    assert_prints("local t, seen = {z = 1, a = 1, m = 1, [2] = 1, [-1] = 1, [true] = 1}, ''\n"
                  "for k in pairs(t) do seen = seen .. tostring(k) .. ' ' end\n"
                  "for k in next, t do seen = seen .. tostring(k) .. ' '; t[k] = nil end print(seen)",
                  "-1 2 a m z true -1 2 a m z true \n");
    assert_prints("local set, i, same = {}, 0, true; for _, b in ipairs(profile.buffers) do set[b] = true end\n"
                  "for b in pairs(set) do i = i + 1; same = same and b == profile.buffers[i] end print(same)",
                  "true\n");
    assert_prints("local list, stable = {}, true; for i = 1, 1000 do list[i] = i end\n"
                  "table.sort(list, function(a, b) return a % 7 < b % 7 end)\n"
                  "for i = 2, 1000 do local a, b = list[i - 1], list[i]\n"
                  "  stable = stable and (a % 7 < b % 7 or a % 7 == b % 7 and a < b) end print(stable, #list)",
                  "true\t1000\n");
    assert_prints("local first = math.random(1 << 40); math.randomseed(0); local second = math.random(1 << 40)\n"
                  "math.randomseed(); print(first == second, first == math.random(1 << 40))",
                  "true\ttrue\n");
    assert_prints("print({}, print, tostring({}), ('%s 5%%p'):format({}))", "table\tfunction\ttable\ttable 5%p\n");
    must_refuse(&profile, with_body("print(('%-9p'):format('a'))"), OFFRT_INVALID, false, "mine.lua:2: '%p' would");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(activations_keeps_the_last_ones_within_its_budget),
        cmocka_unit_test(optimizer_moves_state_and_if_asked_gradients),
        cmocka_unit_test(a_recipe_that_misses_the_limit_is_refused_with_its_peak),
        cmocka_unit_test(layers_fetches_a_fixed_number_of_layers_ahead),
        cmocka_unit_test(layers_are_chosen_by_pattern_depth_ignore_list_and_cap),
        cmocka_unit_test(the_example_keeps_modules_resident_and_is_in_the_manual),
        cmocka_unit_test(a_policy_reads_the_profile),
        cmocka_unit_test(a_policy_can_weigh_alternatives),
        cmocka_unit_test(a_policy_can_choose_tiers),
        cmocka_unit_test(unknown_policies_keys_and_values_are_wrong_calls),
        cmocka_unit_test(errors_give_the_file_and_line),
        cmocka_unit_test(a_misspelt_field_is_an_error_with_the_nearest_name),
        cmocka_unit_test(optional_fields_read_as_nil),
        cmocka_unit_test(a_file_saved_on_windows_keeps_its_meaning_and_its_lines),
        cmocka_unit_test(the_sandbox_has_no_way_out_and_caps_runaways),
        cmocka_unit_test(nothing_that_a_policy_sees_varies_between_runs),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
