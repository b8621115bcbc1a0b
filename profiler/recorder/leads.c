#include "profiler/recorder/leads.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SHORTEST_LEAD_S 0.0005
#define LONGEST_LEAD_S 0.25
#define LONGEST_COLD_S 0.01 /* a first visit may load libraries, which says nothing of later ones */
#define MISSES_OF_A_WAIT 2

off_lead *off_leads_find(off_leads *leads, off_traced_tick *tick) {
    leads->ticks_since++;
    if (tick->kind != OFFRT_TICK_SAVE && tick->kind != OFFRT_TICK_UNPACK) {
        leads->landmark = *tick;
        leads->ticks_since = 0;
    }
    char key[64];
    snprintf(key, sizeof key, "%d %d %d %d", (int)leads->landmark.kind, leads->landmark.label,
             (int)leads->landmark.interval.phase, leads->ticks_since);
    int32_t place = tick->place = off_names_add(&leads->places, key);
    while (place >= (int32_t)leads->by_place.count)
        if (!OFF_PUSH(leads->by_place, (off_lead){0}))
            return NULL;
    return place < 0 ? NULL : &leads->by_place.items[place];
}

/* A wait hides what the host did before it. So every other visit to one goes without a lead. */
double off_lead_wanted_s(const off_lead *lead) {
    double lead_s = SHORTEST_LEAD_S + 2 * lead->host_s;
    return lead_s > LONGEST_LEAD_S || (lead->misses > MISSES_OF_A_WAIT && !lead->was_bare) ? 0 : lead_s;
}

void off_lead_guess(off_lead *lead, double host_s) {
    lead->host_s = lead->visited ? lead->host_s : fmin(host_s, LONGEST_COLD_S);
}

void off_lead_learn(off_lead *lead, bool led, bool caught_up, double host_s) {
    lead->host_s = lead->visited ? host_s : fmin(host_s, LONGEST_COLD_S);
    lead->visited = true;
    lead->was_bare = !led;
    if (led)
        lead->misses = caught_up ? lead->misses + 1 : 0;
    if (!led || !caught_up)
        lead->bare_s = led ? 0 : host_s;
}

bool off_lead_shows_waits(const off_lead *lead) {
    return lead->misses >= MISSES_OF_A_WAIT;
}

void off_leads_free(off_leads *leads) {
    off_names_free(&leads->places);
    free(leads->by_place.items);
    *leads = (off_leads){0};
}
