/* Generating plans in tests, and questions about them. */
#ifndef OFF_TEST_PLANS_H
#define OFF_TEST_PLANS_H

#include "planner/planner.h"
#include "tests/planner/profiles.h"

#define ANY_KIND (-1)
#define OPTIONS(...) ((off_planner_options){__VA_ARGS__})
#define SET(...)                                                                                                       \
    .settings = (const char *[]){__VA_ARGS__}, .setting_count = sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)

/* Fails the test unless there is a plan, and it passes the check against its profile. */
off_plan must_plan(const off_profile *profile, off_planner_options options);

/* Fails the test unless generation fails in this way. */
void must_refuse(const off_profile *profile, off_planner_options options, offrt_status status, bool wrong_call,
                 const char *cause);

/* Fails the test unless the limit is refused, and the one that the message suggests has a plan. Returns that one. */
int64_t suggested_bytes(const off_profile *profile, off_planner_options options);

/* The sizes of the buffers of one kind, summed over the plan's actions of one kind. */
int64_t bytes_acted_on(const off_plan *plan, off_action_kind action, int buffer_kind);

int32_t find_buffer(const off_step *step, offrt_buffer_kind kind, const char *name);

/* What one of the printers writes for a plan. Free it. */
char *printed_by(offrt_status (*print)(const off_plan *, FILE *, offrt_error *), const off_plan *plan);

/* A transformer that plans quickly: four layers on a CPU. */
off_profile tiny_profile(void);

#endif
