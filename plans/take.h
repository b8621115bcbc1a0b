/* Typed values of a plan file. Each off_take_ function ticks its key off, so that whatever is left over is unknown. */
#ifndef OFF_TAKE_H
#define OFF_TAKE_H

#include "plans/outline.h"

#include <stdint.h>

/* `what` names the value in a message. */
offrt_status off_to_integer(off_scanner *s, off_extent value, const char *what, int64_t low, int64_t high,
                            int64_t *out);
offrt_status off_to_name(off_scanner *s, off_extent value, const char *what, const char *const *names, int count,
                         int *out);
offrt_status off_to_text(off_scanner *s, off_extent value, const char *what, char **out); /* from malloc */
offrt_status off_to_object(off_scanner *s, off_extent value, const char *what, off_outline *out);

/* The items of a list of exactly `count`. `form` is the message for anything else. */
offrt_status off_to_tuple(off_scanner *s, off_extent value, const char *form, int32_t count, off_extent *items);

offrt_status off_take(off_scanner *s, off_outline *object, const char *key, off_extent *out);
offrt_status off_take_integer(off_scanner *s, off_outline *object, const char *key, int64_t low, int64_t high,
                              int64_t *out);
offrt_status off_take_index(off_scanner *s, off_outline *object, const char *key, int32_t low, int32_t high,
                            int32_t *out);
offrt_status off_take_seconds(off_scanner *s, off_outline *object, const char *key, double *out);
offrt_status off_take_flag(off_scanner *s, off_outline *object, const char *key, bool *out);
offrt_status off_take_name(off_scanner *s, off_outline *object, const char *key, const char *const *names, int count,
                           int *out);
offrt_status off_take_text(off_scanner *s, off_outline *object, const char *key, char **out);
offrt_status off_take_object(off_scanner *s, off_outline *object, const char *key, off_outline *out);
offrt_status off_take_list(off_scanner *s, off_outline *object, const char *key, int32_t least, int32_t most,
                           off_extent *out);

/* Fails if a key has not been taken. */
offrt_status off_no_other_keys(off_scanner *s, const off_outline *object);

#endif
