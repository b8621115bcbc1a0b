/* Whoever gets the planner's notes, each without a final newline. */
#ifndef OFF_LISTENER_H
#define OFF_LISTENER_H

#include <stdarg.h>
#include <stdio.h>

typedef struct off_listener {
    void (*message)(void *context, const char *line); /* may be NULL */
    void *context;
} off_listener;

__attribute__((format(printf, 2, 3))) static inline void off_note(off_listener listener, const char *format, ...) {
    char line[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (listener.message)
        listener.message(listener.context, line);
}

#endif
