#include "base/size.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static const char *skip_spaces(const char *text) {
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* Digits with at most one point, whatever the locale. NULL if there is no digit. */
static const char *read_number(const char *text, long double *value) {
    long double divisor = 1;
    bool digits = false, point = false;
    for (*value = 0; isdigit((unsigned char)*text) || (*text == '.' && !point); text++) {
        if (*text == '.') {
            point = true;
            continue;
        }
        digits = true;
        *value = *value * 10 + (*text - '0');
        divisor *= point ? 10 : 1;
    }
    *value /= divisor;
    return digits ? text : NULL;
}

static const char *read_unit(const char *text, long double *factor) {
    static const char prefixes[] = "kmgt";
    const char *prefix = *text ? strchr(prefixes, tolower((unsigned char)*text)) : NULL;
    *factor = 1;
    if (!prefix)
        return text + (tolower((unsigned char)*text) == 'b');
    text++;
    bool decimal = tolower((unsigned char)*text) == 'b';
    for (const char *power = prefixes; power <= prefix; power++)
        *factor *= decimal ? 1000 : 1024;
    if (strncasecmp(text, "ib", 2) == 0)
        return text + 2;
    return text + (decimal || tolower((unsigned char)*text) == 'i');
}

offrt_status off_parse_size(const char *text, int64_t *bytes, offrt_error *err) {
    long double value, factor = 1;
    const char *rest = read_number(skip_spaces(text), &value);
    if (rest)
        rest = skip_spaces(read_unit(skip_spaces(rest), &factor));
    if (!rest || *rest)
        return off_fail(err, OFFRT_INVALID, "'%.100s' is not a size; write bytes, or a size such as 20GiB or 1.5G",
                        text);
    /* Whoever writes 0.5 or 1.000 means a share, gigabytes or a thousand, and not one byte. */
    if (factor == 1 && strchr(text, '.'))
        return off_fail(err, OFFRT_INVALID,
                        "'%.100s' has a point and no unit; write whole bytes, or a size such as 1.5G", text);
    if (!(value * factor <= (long double)OFF_MAX_BYTES))
        return off_fail(err, OFFRT_INVALID, "'%.100s' is too large; sizes go up to %s", text,
                        off_size(OFF_MAX_BYTES).text);
    *bytes = (int64_t)(value * factor + 0.5L);
    return OFFRT_OK;
}

off_size_text off_size(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; (value >= 1024 || value <= -1024) && unit < 4; unit++)
        value /= 1024;
    off_size_text out;
    int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    snprintf(out.text, sizeof out.text, "%.*f %s", decimals, value, units[unit]);
    return out;
}

off_size_text off_size_up(int64_t bytes) {
    int64_t unit = 1;
    while (bytes / unit >= 1024 && unit < (int64_t)1 << 40)
        unit *= 1024;
    int64_t parts = unit == 1 || bytes >= 100 * unit ? 1 : bytes >= 10 * unit ? 10 : 100;
    /* The fewest of the last digit that reach `bytes`, once they are rounded to a whole byte as the parser does. */
    int64_t count = ((2 * bytes - 1) * parts + 2 * unit - 1) / (2 * unit);
    return off_size((count * unit + parts / 2) / parts);
}
