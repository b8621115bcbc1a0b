#include "profiler/recorder/room.h"

#include "base/numbers.h"

#include <math.h>

void off_room_begin_round(off_room *room) {
    room->round++;
    room->scale = 1;
}

/* Attention's scores grow with the square of the input. */
int64_t off_room_for(off_room *room, const off_traced_tick *tick, int64_t slack_bytes) {
    size_t index = (size_t)tick->label * OFF_TICK_KINDS + tick->kind;
    while (room->sightings.count <= index)
        if (!OFF_PUSH(room->sightings, (off_sighting){0}))
            return 0;
    off_sighting *seen = &room->sightings.items[index];
    if (seen->input_bytes && tick->input_bytes > seen->input_bytes)
        room->scale = fmax(room->scale, pow((double)tick->input_bytes / (double)seen->input_bytes, 2));
    *seen = (off_sighting){seen->round ? seen->round : room->round, off_max(seen->input_bytes, tick->input_bytes)};
    double free_bytes = fmax((double)room->growth_bytes * room->scale, (double)room->final_bytes);
    double room_bytes = (double)(room->limit_bytes - slack_bytes) - free_bytes;
    return seen->round < room->round && room_bytes > 0 ? (int64_t)room_bytes : 0;
}
