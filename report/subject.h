/* What a page or a trace is about: a plan, a profile or both, perhaps with a run, and what follows from them. */
#ifndef OFF_REPORT_SUBJECT_H
#define OFF_REPORT_SUBJECT_H

#include "planner/rewrite/fold.h"
#include "planner/rewrite/host_split.h"
#include "report/measured.h"

/* The parts of a footprint: the kinds of buffer, and these. */
enum { OFF_TEMPORARIES = OFF_BUFFER_KINDS, OFF_BASE, OFF_PARTS };

extern const char *const off_part_names[OFF_PARTS];

/* What compute is doing: the phases, and this. */
enum { OFF_HOST_UPDATE = OFF_PHASES, OFF_TASKS };

const char *off_task_name(int task);

/* The step with the plan, or without it. The two have different ticks and buffers where the plan folds a repeat or
 * updates on the host. */
typedef struct off_side {
    const off_step *step;
    const off_profile *profile; /* of that step; may be NULL */
    off_course course;
    /* For each interval: */
    uint8_t *tasks;
    int64_t *bytes[OFF_PARTS], *total_bytes;
    int64_t *unmoved_bytes; /* the total if nothing left the device */
} off_side;

typedef struct off_subject {
    const off_plan *plan;         /* may be NULL */
    const off_measured *measured; /* may be NULL; its ticks and buffers are those of `after` */
    off_side before, after;       /* no `after` without a plan */
    off_split split;
    off_folded folded;
    off_pool pool;
} off_subject;

/* Borrows its arguments, which have been checked against each other. Plan or profile may be NULL. The subject points
 * into itself, so it cannot be copied. Free it whatever the result. */
offrt_status off_subject_init(off_subject *subject, const off_plan *plan, const off_profile *profile,
                              const off_measured *measured, offrt_error *err);
void off_subject_free(off_subject *subject);

/* The bytes that each kind of action handles in one step. */
void off_sum_actions(const off_plan *plan, int64_t bytes[OFF_ACTION_KINDS]);

#endif
