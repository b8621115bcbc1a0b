#include "plans/outline.h"

#include <string.h>

off_member *off_outline_find(off_outline *object, const char *key) {
    for (off_member *member = object->members; member < object->members + object->count; member++)
        if (strcmp(member->key, key) == 0)
            return member;
    return NULL;
}

static offrt_status add_member(off_scanner *scanner, off_outline *object) {
    off_extent place;
    json_t *key;
    OFF_TRY(off_scan_key(scanner, &place));
    scanner->mark = place.at;
    if (object->count == OFF_MOST_KEYS)
        return off_scan_fail(scanner, "an object has more than %d keys", OFF_MOST_KEYS);
    OFF_TRY(off_scan_decode(scanner, place, OFF_SMALL_VALUE_BYTES, &key));
    if (!key)
        return off_scan_fail(scanner, "a key is longer than %d bytes", OFF_SMALL_VALUE_BYTES);
    off_member *member = &object->members[object->count];
    *member = (off_member){0};
    strncpy(member->key, json_string_value(key), sizeof member->key - 1);
    json_decref(key);
    if (off_outline_find(object, member->key))
        return off_scan_fail(scanner, "the key '%s' appears twice", member->key);
    object->count++;
    return off_scan_value(scanner, &member->value);
}

offrt_status off_outline_object(off_scanner *scanner, size_t at, off_outline *out) {
    out->at = scanner->at = at;
    out->count = 0;
    OFF_TRY(off_scan_expect(scanner, '{'));
    if (off_scan_accept(scanner, '}'))
        return OFFRT_OK;
    do
        OFF_TRY(add_member(scanner, out));
    while (off_scan_accept(scanner, ','));
    return off_scan_expect(scanner, '}');
}

offrt_status off_outline_next(off_scanner *scanner, off_extent list, off_extent *item) {
    scanner->at = item->end ? item->end : list.at;
    OFF_TRY(off_scan_expect(scanner, item->end ? ',' : '['));
    OFF_TRY(off_scan_value(scanner, item));
    scanner->mark = item->at;
    return OFFRT_OK;
}
