/* How far ahead of a GPU the host must start each interval to stay ahead, and whether the script waits for the GPU
 * there. Both are learnt from earlier visits to the same place in the script.
 *
 * The GPU catches up with a slow host, and with one that waits for it. A longer lead cures only the first. */
#ifndef OFF_LEADS_H
#define OFF_LEADS_H

#include "base/names.h"
#include "profiler/recorder/trace.h"

typedef struct off_lead {
    double host_s; /* expected of the next visit */
    double bare_s; /* of the latest visit that began on an idle GPU, and so waited for no lead; or 0 */
    double led_s;  /* on the GPU, of the latest visit whose wait came after a lead; or 0 */
    int misses;    /* leads that the GPU has used up, in a row */
    bool visited, was_bare;
} off_lead;

/* A zeroed struct knows no place. */
typedef struct off_leads {
    off_names places;
    OFF_ARRAY(off_lead) by_place;
    off_traced_tick landmark; /* the latest tick that was no save or unpack */
    int32_t ticks_since;
} off_leads;

/* Given each tick in turn, notes and gives its place. That is valid until the next call, and NULL if memory ran out. */
off_lead *off_leads_find(off_leads *leads, off_traced_tick *tick);

/* 0 asks for an idle GPU. */
double off_lead_wanted_s(const off_lead *lead);
void off_lead_learn(off_lead *lead, bool led, bool caught_up, double host_s);
bool off_lead_shows_waits(const off_lead *lead);

/* From a visit that was not timed. */
void off_lead_guess(off_lead *lead, double host_s);

void off_leads_free(off_leads *leads);

#endif
