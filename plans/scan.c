#include "plans/scan.h"

#include "base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Beyond this a line number alone does not lead to the place: a formatter may put a whole plan on one line. */
#define PLAIN_COLUMNS 120
#define MOST_DEPTH 32

static offrt_status cannot_read(const off_scanner *scanner, int problem) {
    return off_fail(scanner->err, OFFRT_IO, "cannot read %s: %s; check the path, or %s", scanner->path,
                    strerror(problem), scanner->remedy);
}

/* A pipe can be read only once, so a copy takes its place. Returns 0 or an errno value. */
static int spool(off_scanner *scanner) {
    int source = scanner->fd;
    scanner->fd = memfd_create("offplan-input", MFD_CLOEXEC);
    int problem = scanner->fd < 0 ? errno : 0;
    for (ssize_t got = 1; got && !problem && scanner->size_bytes <= OFF_MAX_PLAN_BYTES;) {
        got = TEMP_FAILURE_RETRY(read(source, scanner->window, sizeof scanner->window));
        if (got < 0)
            problem = errno;
        else if (write(scanner->fd, scanner->window, (size_t)got) != got)
            problem = ENOMEM;
        else
            scanner->size_bytes += (size_t)got;
    }
    close(source);
    return problem;
}

offrt_status off_scan_open(off_scanner *scanner) {
    struct stat about;
    scanner->fd = open(scanner->path, O_RDONLY | O_CLOEXEC);
    if (scanner->fd < 0 || fstat(scanner->fd, &about) != 0)
        return cannot_read(scanner, errno);
    scanner->size_bytes = S_ISREG(about.st_mode) ? (size_t)about.st_size : 0;
    int problem = S_ISREG(about.st_mode) ? 0 : spool(scanner);
    if (problem)
        return cannot_read(scanner, problem);
    if (scanner->size_bytes > OFF_MAX_PLAN_BYTES)
        return off_fail(scanner->err, OFFRT_INVALID, "%s is over %s, which no file of offplan's is; check the path",
                        scanner->path, off_size(OFF_MAX_PLAN_BYTES).text);
    if (off_scan_byte(scanner, 0) == 0xEF && off_scan_byte(scanner, 1) == 0xBB && off_scan_byte(scanner, 2) == 0xBF)
        scanner->at = 3;
    return scanner->read_errno ? cannot_read(scanner, scanner->read_errno) : OFFRT_OK;
}

void off_scan_close(off_scanner *scanner) {
    if (scanner->fd >= 0)
        close(scanner->fd);
    scanner->fd = -1;
}

/* A quarter of the window lies behind `at`, since a value is read again after it has been passed over. */
static bool slide(off_scanner *scanner, size_t at) {
    if (at >= scanner->size_bytes)
        return false;
    scanner->window_at = at > sizeof scanner->window / 4 ? at - sizeof scanner->window / 4 : 0;
    ssize_t got =
        TEMP_FAILURE_RETRY(pread(scanner->fd, scanner->window, sizeof scanner->window, (off_t)scanner->window_at));
    scanner->read_errno = got < 0 ? errno : scanner->read_errno;
    scanner->window_bytes = got < 0 ? 0 : (size_t)got;
    return at - scanner->window_at < scanner->window_bytes;
}

int off_scan_byte(off_scanner *scanner, size_t at) {
    bool visible = at - scanner->window_at < scanner->window_bytes;
    return visible || slide(scanner, at) ? scanner->window[at - scanner->window_at] : EOF;
}

int off_scan_peek(off_scanner *scanner) {
    for (;; scanner->at++) {
        int next = off_scan_byte(scanner, scanner->at);
        if (next != ' ' && next != '\t' && next != '\r' && next != '\n')
            return next;
    }
}

bool off_scan_accept(off_scanner *scanner, char expected) {
    bool found = off_scan_peek(scanner) == expected;
    scanner->at += found;
    return found;
}

static offrt_status lacks(off_scanner *scanner, const char *expected) {
    scanner->mark = scanner->at;
    if (off_scan_byte(scanner, scanner->at) == EOF)
        return off_scan_fail(scanner, "the file is truncated");
    return off_scan_fail(scanner, "this is not valid JSON: %s expected", expected);
}

offrt_status off_scan_expect(off_scanner *scanner, char expected) {
    return off_scan_accept(scanner, expected) ? OFFRT_OK : lacks(scanner, (const char[]){'\'', expected, '\'', '\0'});
}

static offrt_status pass_string(off_scanner *scanner) {
    for (bool escaped = false;;) {
        int next = off_scan_byte(scanner, ++scanner->at);
        if (next < ' ')
            return lacks(scanner, "the end of the string");
        if (next == '"' && !escaped)
            break;
        escaped = next == '\\' && !escaped;
    }
    scanner->at++;
    return OFFRT_OK;
}

/* Of a number, true, false or null. */
static bool is_in_word(int c) {
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || c == 'E' || c == '.' || c == '-' || c == '+';
}

static offrt_status pass_word(off_scanner *scanner) {
    size_t start = scanner->at;
    while (is_in_word(off_scan_byte(scanner, scanner->at)))
        scanner->at++;
    return scanner->at > start ? OFFRT_OK : lacks(scanner, "a value");
}

offrt_status off_scan_key(off_scanner *scanner, off_extent *key) {
    if (off_scan_peek(scanner) != '"')
        return lacks(scanner, "a key");
    *key = (off_extent){.at = scanner->at, .first = '"'};
    OFF_TRY(pass_string(scanner));
    key->end = scanner->at;
    return off_scan_expect(scanner, ':');
}

static offrt_status pass_value(off_scanner *scanner, int depth, int32_t *count) {
    int first = off_scan_peek(scanner);
    *count = 0;
    if (first != '[' && first != '{')
        return first == '"' ? pass_string(scanner) : pass_word(scanner);
    scanner->mark = scanner->at++;
    if (depth == MOST_DEPTH)
        return off_scan_fail(scanner, "lists and objects are nested more than %d deep", MOST_DEPTH);
    char last = first == '[' ? ']' : '}';
    if (off_scan_accept(scanner, last))
        return OFFRT_OK;
    do {
        off_extent key;
        int32_t inner_count;
        if (first == '{')
            OFF_TRY(off_scan_key(scanner, &key));
        OFF_TRY(pass_value(scanner, depth + 1, &inner_count));
        *count += first == '[';
    } while (off_scan_accept(scanner, ','));
    return off_scan_expect(scanner, last);
}

offrt_status off_scan_value(off_scanner *scanner, off_extent *value) {
    value->first = off_scan_peek(scanner);
    value->at = scanner->at;
    OFF_TRY(pass_value(scanner, 0, &value->count));
    value->end = scanner->at;
    return OFFRT_OK;
}

typedef struct source {
    off_scanner *scanner;
    size_t at, end;
} source;

static size_t feed(void *buffer, size_t capacity, void *self) {
    source *s = self;
    size_t count = 0;
    for (int next; count < capacity && s->at < s->end && (next = off_scan_byte(s->scanner, s->at)) != EOF; s->at++)
        ((unsigned char *)buffer)[count++] = (unsigned char)next;
    return count;
}

offrt_status off_scan_decode(off_scanner *scanner, off_extent value, size_t most_bytes, json_t **out) {
    scanner->mark = value.at;
    *out = NULL;
    if (value.end - value.at > most_bytes)
        return OFFRT_OK;
    json_error_t fault;
    *out = json_load_callback(feed, &(source){scanner, value.at, value.end}, JSON_DECODE_ANY, &fault);
    return *out ? OFFRT_OK : off_scan_fail(scanner, "this is not valid JSON: %s", fault.text);
}

void off_scan_describe(off_scanner *scanner, const char *format, ...) {
    if (scanner->read_errno) {
        cannot_read(scanner, scanner->read_errno);
        return;
    }
    char cause[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    size_t line = 1, column = 1;
    for (size_t i = 0; i < scanner->mark; i++) {
        bool ends_line = off_scan_byte(scanner, i) == '\n';
        line += ends_line;
        column = ends_line ? 1 : column + 1;
    }
    char place[48];
    snprintf(place, sizeof place, column > PLAIN_COLUMNS ? "%zu:%zu" : "%zu", line, column);
    off_describe(scanner->err, OFFRT_INVALID, "%s:%s: %s; %s", scanner->path, place, cause, scanner->remedy);
}
