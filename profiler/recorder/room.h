/* How much a recording may leave on the device. Nothing is known of the memory that a tick's interval will take until
 * such a tick has been seen in an earlier pass or call, and until then everything leaves. */
#ifndef OFF_ROOM_H
#define OFF_ROOM_H

#include "profiler/recorder/trace.h"

typedef struct off_sighting {
    int64_t round; /* the first in which it came, from 1 */
    int64_t input_bytes;
} off_sighting;

typedef struct off_room {
    int64_t limit_bytes;               /* 0: there is none, and nothing stays */
    int64_t growth_bytes;              /* the most of any interval */
    int64_t final_bytes;               /* what making the profile will take, after an interval */
    int64_t round;                     /* counts passes, steps and the calls of a script that does not train */
    double scale;                      /* how much more this round may take, going by its inputs */
    OFF_ARRAY(off_sighting) sightings; /* by label and kind */
} off_room;

void off_room_begin_round(off_room *room);

/* The memory in use up to which idle buffers can stay for the interval of this tick. 0 if none can. */
int64_t off_room_for(off_room *room, const off_traced_tick *tick, int64_t slack_bytes);

#endif
