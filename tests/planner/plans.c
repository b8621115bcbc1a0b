#include "tests/planner/plans.h"

#include "tests/testing.h"

off_plan must_plan(const off_profile *profile, off_planner_options options) {
    off_plan plan;
    offrt_error err;
    assert_ok(off_planner_generate(profile, &options, &plan, NULL, &err), err);
    assert_ok(off_planner_check(&plan, profile, &err), err);
    return plan;
}

void must_refuse(const off_profile *profile, off_planner_options options, offrt_status status, bool wrong_call,
                 const char *cause) {
    off_plan plan;
    offrt_error err = {0};
    bool blamed_call = !wrong_call;
    offrt_status result = off_planner_generate(profile, &options, &plan, &blamed_call, &err);
    assert_contains(err.message, cause);
    assert_int_equal(result, status);
    assert_int_equal(blamed_call, wrong_call);
    assert_null(plan.step.ticks);
}

int64_t suggested_bytes(const off_profile *profile, off_planner_options options) {
    off_plan plan;
    offrt_error err;
    char limit[32];
    assert_int_equal(off_planner_generate(profile, &options, &plan, NULL, &err), OFFRT_OVER_LIMIT);
    const char *advice = strstr(err.message, "(--limit ");
    if (!advice || sscanf(advice, "(--limit %31[^,]", limit) != 1)
        fail_msg("\"%s\" suggests no limit", err.message);
    options.limit = limit;
    plan = must_plan(profile, options);
    int64_t limit_bytes = plan.limit_bytes;
    off_plan_free(&plan);
    return limit_bytes;
}

int64_t bytes_acted_on(const off_plan *plan, off_action_kind action, int buffer_kind) {
    int64_t bytes = 0;
    for (int32_t a = 0; a < plan->first_action[plan->step.tick_count]; a++) {
        const off_buffer *buffer = &plan->step.buffers[plan->actions[a].buffer];
        if (plan->actions[a].kind == action && (buffer_kind == ANY_KIND || (int)buffer->kind == buffer_kind))
            bytes += buffer->size_bytes;
    }
    return bytes;
}

int32_t find_buffer(const off_step *step, offrt_buffer_kind kind, const char *name) {
    for (int32_t b = 0; b < step->buffer_count; b++)
        if (step->buffers[b].kind == kind && strcmp(step->buffers[b].name, name) == 0)
            return b;
    fail_msg("no buffer '%s'", name);
    return 0;
}

off_profile tiny_profile(void) {
    off_profile profile = transformer_profile((transformer){OFF_DEVICE_CPU, 4, 512, 2048, 1024, 1, 1e11, false, false});
    profile.step.base_bytes = profile.step.setup_bytes = 0;
    return profile;
}

char *printed_by(offrt_status (*print)(const off_plan *, FILE *, offrt_error *), const off_plan *plan) {
    char *text;
    size_t size_bytes;
    offrt_error err;
    FILE *out = open_memstream(&text, &size_bytes);
    assert_ok(print(plan, out, &err), err);
    fclose(out);
    return text;
}
