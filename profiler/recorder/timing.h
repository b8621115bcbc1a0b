/* The compute time of each interval: the host's clock on the CPU, and CUPTI's records or a stopwatch on a GPU. */
#ifndef OFF_TIMING_H
#define OFF_TIMING_H

#include "profiler/gpu/collector.h"
#include "profiler/recorder/leads.h"
#include "profiler/recorder/trace.h"
#include "runtime/devices/device.h"

typedef struct off_timing {
    off_device *device;
    off_collector *collector;
    off_collector_summary summary;
    offrt_error refusal; /* why there is no collector */

    off_leads leads;
    off_lead trial_lead;
    off_lead *lead; /* of the lap under way; NULL if there is none */
    int64_t ended_laps;
    bool skips; /* the host may be ahead of the GPU */
    char clock[sizeof(offrt_error) + 100];
} off_timing;

/* Timing is slow on a GPU. An untimed interval of a late pass gets the times of an earlier one. */
typedef enum off_care {
    OFF_TIMED,
    OFF_TIMED_IF_SLOW, /* if the host took long at that place before, as it does when it waits */
    OFF_UNTIMED
} off_care;

void off_timing_start(off_timing *timing, off_device *device, bool script_profiles);

/* An interval shares its time with no other, and with no transfer that has been finished. */
offrt_status off_timing_begin(off_timing *timing, off_traced_tick *tick, off_care care, offrt_error *err);
offrt_status off_timing_begin_trial(off_timing *timing, off_traced_tick *trial, offrt_error *err);
offrt_status off_timing_end(off_timing *timing, off_traced_tick *tick, offrt_error *err);

/* Waits for a GPU, and fills in the times that the step lacks. */
offrt_status off_timing_collect(off_timing *timing, off_traced_step *step, offrt_error *err);

/* Stops tracing, and says in `clock` where the times came from. It can be started again. */
void off_timing_stop(off_timing *timing);

void off_timing_close(off_timing *timing);

#endif
