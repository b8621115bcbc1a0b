/* A trainer under a plan beside a plain one, on the CPU device or on the test driver. */
#ifndef OFF_TEST_PAIR_H
#define OFF_TEST_PAIR_H

#include "tests/runtime/trainer.h"

typedef struct run {
    trainer planned, plain;
    off_plan plan;
    char path[64];
} run;

int on_cpu(void **state);
int with_late_copies(void **state);
int with_random_copies(void **state);
int tear_down(void **state);
void start(run *r, const char *limit, const char *host_limit, bool strict);
void both(run *r, offrt_status (*work)(trainer *), int times);
void assert_same_results(run *r);
void assert_within_limit(const run *r);
void assert_follows_plan(run *r, int steps);
void start_recomputing(run *r);
/* One step joins the plan within its limit, and the next makes the plan's copies and no others. */
void assert_takes_up_plan(run *r);

#define ON(setup, test)                                                                                                \
    { #test " " #setup, test, setup, tear_down, NULL }
#define ON_BOTH(test) ON(on_cpu, test), ON(with_random_copies, test)
#define EVERYWHERE(test) ON(on_cpu, test), ON(with_late_copies, test), ON(with_random_copies, test)

#endif
