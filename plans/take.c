#include "plans/take.h"

#include "base/size.h"
#include "base/step.h"

#include <string.h>

/* A profile's longest text, 4 MiB, with every byte escaped; and what the planner adds to it. */
#define MOST_TEXT_BYTES (25 << 20)

/* Formatters that hold every number as a double may write 4096.0 or 1e6. */
static bool is_whole(const json_t *value, int64_t *out) {
    double real = json_real_value(value);
    *out = json_is_real(value) && real >= 0 && real <= 0x1p53 ? (int64_t)real : json_integer_value(value);
    return json_is_integer(value) || (json_is_real(value) && (double)*out == real);
}

offrt_status off_to_integer(off_scanner *s, off_extent value, const char *what, int64_t low, int64_t high,
                            int64_t *out) {
    json_t *number;
    OFF_TRY(off_scan_decode(s, value, OFF_SMALL_VALUE_BYTES, &number));
    bool whole = is_whole(number, out);
    json_decref(number);
    if (!whole || *out < low || *out > high)
        return off_scan_fail(s, "'%s' must be a whole number from %lld to %lld", what, (long long)low, (long long)high);
    return OFFRT_OK;
}

offrt_status off_to_name(off_scanner *s, off_extent value, const char *what, const char *const *names, int count,
                         int *out) {
    json_t *name;
    OFF_TRY(off_scan_decode(s, value, OFF_SMALL_VALUE_BYTES, &name));
    const char *text = json_string_value(name), *instead = value.first == '"' ? "(a long string)" : "(not a string)";
    *out = off_name_index(names, count, text);
    offrt_status status =
        *out < 0 ? off_scan_fail(s, "'%.100s' is no known %s", text ? text : instead, what) : OFFRT_OK;
    json_decref(name);
    return status;
}

offrt_status off_to_text(off_scanner *s, off_extent value, const char *what, char **out) {
    json_t *text;
    OFF_TRY(off_scan_decode(s, value, value.first == '"' ? MOST_TEXT_BYTES : 0, &text));
    if (!text)
        return off_scan_fail(s, "'%s' must be a string of at most %s", what, off_size(MOST_TEXT_BYTES).text);
    *out = strdup(json_string_value(text));
    json_decref(text);
    return *out ? OFFRT_OK : off_no_memory(s->err);
}

offrt_status off_to_object(off_scanner *s, off_extent value, const char *what, off_outline *out) {
    s->mark = value.at;
    return value.first == '{' ? off_outline_object(s, value.at, out) : off_scan_fail(s, "'%s' must be an object", what);
}

offrt_status off_to_tuple(off_scanner *s, off_extent value, const char *form, int32_t count, off_extent *items) {
    s->mark = value.at;
    if (value.count != count)
        return off_scan_fail(s, "%s", form);
    off_extent item = {0};
    for (int32_t i = 0; i < count; i++) {
        OFF_TRY(off_outline_next(s, value, &item));
        items[i] = item;
    }
    return OFFRT_OK;
}

offrt_status off_take(off_scanner *s, off_outline *object, const char *key, off_extent *out) {
    off_member *member = off_outline_find(object, key);
    s->mark = member ? member->value.at : object->at;
    if (!member)
        return off_scan_fail(s, "the key '%s' is missing", key);
    member->taken = true;
    *out = member->value;
    return OFFRT_OK;
}

offrt_status off_take_integer(off_scanner *s, off_outline *object, const char *key, int64_t low, int64_t high,
                              int64_t *out) {
    off_extent value;
    OFF_TRY(off_take(s, object, key, &value));
    return off_to_integer(s, value, key, low, high, out);
}

offrt_status off_take_index(off_scanner *s, off_outline *object, const char *key, int32_t low, int32_t high,
                            int32_t *out) {
    int64_t value;
    OFF_TRY(off_take_integer(s, object, key, low, high, &value));
    *out = (int32_t)value;
    return OFFRT_OK;
}

static offrt_status take_small(off_scanner *s, off_outline *object, const char *key, json_t **out) {
    off_extent value;
    OFF_TRY(off_take(s, object, key, &value));
    return off_scan_decode(s, value, OFF_SMALL_VALUE_BYTES, out);
}

offrt_status off_take_seconds(off_scanner *s, off_outline *object, const char *key, double *out) {
    json_t *number;
    OFF_TRY(take_small(s, object, key, &number));
    *out = json_is_number(number) ? json_number_value(number) : -1;
    json_decref(number);
    return *out < 0 ? off_scan_fail(s, "'%s' must be a number of seconds", key) : OFFRT_OK;
}

offrt_status off_take_flag(off_scanner *s, off_outline *object, const char *key, bool *out) {
    json_t *flag;
    OFF_TRY(take_small(s, object, key, &flag));
    bool valid = json_is_boolean(flag);
    *out = json_is_true(flag);
    json_decref(flag);
    return valid ? OFFRT_OK : off_scan_fail(s, "'%s' must be true or false", key);
}

offrt_status off_take_name(off_scanner *s, off_outline *object, const char *key, const char *const *names, int count,
                           int *out) {
    off_extent value;
    OFF_TRY(off_take(s, object, key, &value));
    return off_to_name(s, value, key, names, count, out);
}

offrt_status off_take_text(off_scanner *s, off_outline *object, const char *key, char **out) {
    off_extent value;
    OFF_TRY(off_take(s, object, key, &value));
    return off_to_text(s, value, key, out);
}

offrt_status off_take_object(off_scanner *s, off_outline *object, const char *key, off_outline *out) {
    off_extent value;
    OFF_TRY(off_take(s, object, key, &value));
    return off_to_object(s, value, key, out);
}

offrt_status off_take_list(off_scanner *s, off_outline *object, const char *key, int32_t least, int32_t most,
                           off_extent *out) {
    OFF_TRY(off_take(s, object, key, out));
    if (out->first != '[' || out->count < least || out->count > most)
        return off_scan_fail(s, "'%s' must be a list of %d to %d items", key, least, most);
    return OFFRT_OK;
}

offrt_status off_no_other_keys(off_scanner *s, const off_outline *object) {
    for (const off_member *member = object->members; member < object->members + object->count; member++)
        if (!member->taken) {
            s->mark = member->value.at;
            return off_scan_fail(s, "the key '%s' is unknown", member->key);
        }
    return OFFRT_OK;
}
