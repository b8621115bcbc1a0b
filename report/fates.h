/* What a plan does with each module's buffers, and the facts that bear on it. */
#ifndef OFF_REPORT_FATES_H
#define OFF_REPORT_FATES_H

#include "base/names.h"
#include "report/subject.h"

/* Smaller groups than these are merged into one, so that a page stays small. */
#define OFF_MOST_GROUPS 120

typedef enum off_fate { OFF_KEPT, OFF_MOVED, OFF_RECOMPUTED, OFF_ON_HOST, OFF_FATES } off_fate;

/* The first that applies, among those of the buffer's fate. */
typedef enum off_reason {
    OFF_KEPT_SMALL,      /* too small to move */
    OFF_KEPT_BUSY,       /* never idle */
    OFF_KEPT_NO_RELIEF,  /* not idle in any interval that would be over the limit */
    OFF_KEPT_SHORT_GAP,  /* idle for less than a copy out and back */
    OFF_KEPT_ROOM,       /* others make the room */
    OFF_KEPT_RESULT,     /* of a call within a checkpoint, which the script then need not repeat */
    OFF_MOVED_RESULT,    /* likewise */
    OFF_MOVED_UNUSED,    /* the step never touches it */
    OFF_MOVED_STALLS,    /* compute waits for its copies */
    OFF_MOVED_IDLE,      /* it does not, or there are no times to tell */
    OFF_RECOMPUTED_IDLE, /* whether or not it also moves */
    OFF_RECOMPUTED_BY_SCRIPT,
    OFF_UPDATED_ON_HOST,
    OFF_REASONS
} off_reason;

off_fate off_fate_of(off_reason reason);

typedef struct off_range {
    double least, most;
} off_range;

/* The buffers of one group and kind that share a reason. */
typedef struct off_fate_row {
    int32_t group;
    offrt_buffer_kind kind;
    off_reason reason;
    int32_t count, recipe_count;
    int64_t bytes;
    bool tiers[OFF_TIERS];
    off_range idle;     /* each one's longest gap, in seconds of plain compute or, without a profile, in ticks */
    off_range trip_s;   /* a copy out and one back, with the link to itself */
    off_range recipe_s; /* of those that have a recipe */
    off_range host_s;   /* the update on the host that each one is part of */
    double stall_s;
    const off_ranked *numbers; /* `count` of them: each key is the first number in a module's name, or -1. Rising. */
} off_fate_row;

/* Modules of one class whose names differ only in their numbers. */
typedef struct off_fate_group {
    const char *pattern;    /* "blocks.*.mlp"; "" is the model; NULL, all the smaller groups */
    const char *class_name; /* "" if unknown */
    int64_t bytes[OFF_FATES], total_bytes;
} off_fate_group;

typedef struct off_fates {
    OFF_ARRAY(off_fate_group) groups;
    OFF_ARRAY(off_fate_row) rows; /* by group, kind and reason */
    off_names patterns, keys;
    off_pool pool;
} off_fates;

/* The subject has a plan. False if memory ran out. Free the result either way. */
bool off_fates_find(const off_subject *subject, off_fates *out);
void off_fates_free(off_fates *fates);

#endif
