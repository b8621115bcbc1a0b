/* SQLite is handed bytes, never the path: it would take some names for URIs, and replay journals found beside them. */
#include "profiler/store/image.h"

#include "base/size.h"
#include "profiler/store/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Places in SQLite's file header. */
enum {
    AT_PAGE_SIZE = 16,
    AT_WRITE_FORMAT = 18,
    AT_READ_FORMAT = 19,
    AT_PAGE_COUNT = 28,
    AT_USER_VERSION = 60,
    AT_APPLICATION_ID = 68,
    HEADER_BYTES = 100
};

static const char magic[] = "SQLite format 3";

static int64_t big_endian(const unsigned char *bytes, int count) {
    int64_t value = 0;
    for (int i = 0; i < count; i++)
        value = value << 8 | bytes[i];
    return value;
}

static offrt_status unreadable(const char *path, const char *cause, offrt_error *err) {
    return off_fail(err, OFFRT_IO, "cannot read the profile %s: %s; give a file that `offprof record` wrote", path,
                    cause);
}

static offrt_status read_start(int fd, const char *path, unsigned char *data, int64_t size_bytes, offrt_error *err) {
    for (int64_t done = 0; done < size_bytes;) {
        ssize_t got = pread(fd, data + done, (size_t)(size_bytes - done), done);
        if (got > 0)
            done += got;
        else if (got == 0 || errno != EINTR)
            return unreadable(path, got == 0 ? "it shrank while it was being read" : strerror(errno), err);
    }
    return OFFRT_OK;
}

static offrt_status check_version(const char *path, const unsigned char *header, offrt_error *err) {
    if (big_endian(header + AT_APPLICATION_ID, 4) != OFF_APPLICATION_ID)
        return off_fail(err, OFFRT_INVALID,
                        "%s is not a profile: it is another program's SQLite database; give a file that "
                        "`offprof record` wrote",
                        path);
    long long version = big_endian(header + AT_USER_VERSION, 4);
    if (version < 1 || version > OFF_PROFILE_VERSION)
        return off_fail(err, OFFRT_INVALID, "%s has format version %lld, and this offplan reads up to version %d; %s%s",
                        path, version, OFF_PROFILE_VERSION, version > OFF_PROFILE_VERSION ? "upgrade offplan, or " : "",
                        OFF_RECORD_AGAIN);
    return OFFRT_OK;
}

static offrt_status check_header(int fd, const char *path, int64_t size_bytes, offrt_error *err) {
    unsigned char header[HEADER_BYTES] = {0};
    OFF_TRY(read_start(fd, path, header, size_bytes < HEADER_BYTES ? size_bytes : HEADER_BYTES, err));
    if (memcmp(header, magic, sizeof magic) != 0)
        return off_fail(err, OFFRT_INVALID, "%s is not a profile: it %s; give a file that `offprof record` wrote", path,
                        size_bytes == 0    ? "is empty"
                        : header[0] == '{' ? "looks like a plan or other JSON"
                                           : "is not an SQLite database");
    if (size_bytes >= HEADER_BYTES)
        OFF_TRY(check_version(path, header, err));
    int64_t page_bytes = big_endian(header + AT_PAGE_SIZE, 2);
    int64_t whole_bytes = big_endian(header + AT_PAGE_COUNT, 4) * (page_bytes == 1 ? 65536 : page_bytes);
    if (size_bytes < HEADER_BYTES || size_bytes < whole_bytes)
        return off_fail(err, OFFRT_INVALID, "%s is cut short at byte %lld; copy it again, or %s", path,
                        (long long)size_bytes, OFF_RECORD_AGAIN);
    if (size_bytes > OFF_MAX_PROFILE_BYTES)
        return off_fail(err, OFFRT_INVALID, "%s takes %s, and no profile exceeds %s; %s", path,
                        off_size(size_bytes).text, off_size(OFF_MAX_PROFILE_BYTES).text, OFF_RECORD_AGAIN);
    return OFFRT_OK;
}

static offrt_status load(int fd, const char *path, unsigned char **data, int64_t *size_bytes, offrt_error *err) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return unreadable(path, strerror(errno), err);
    if (!S_ISREG(file.st_mode))
        return unreadable(path, S_ISDIR(file.st_mode) ? "it is a folder" : "it is not a regular file", err);
    *size_bytes = file.st_size;
    OFF_TRY(check_header(fd, path, *size_bytes, err));
    /* SQLite's manual asks for spare bytes after an image that may be malformed. */
    *data = sqlite3_malloc64((sqlite3_uint64)*size_bytes + HEADER_BYTES);
    if (!*data)
        return off_no_memory(err);
    memset(*data + *size_bytes, 0, HEADER_BYTES);
    return read_start(fd, path, *data, *size_bytes, err);
}

/* Whatever the file defines must stay data: none of its views, triggers or virtual tables may run. */
static void distrust(sqlite3 *db) {
    sqlite3_db_config(db, SQLITE_DBCONFIG_DEFENSIVE, 1, NULL);
    sqlite3_db_config(db, SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0, NULL);
    sqlite3_db_config(db, SQLITE_DBCONFIG_ENABLE_VIEW, 0, NULL);
    sqlite3_db_config(db, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, NULL);
    sqlite3_drop_modules(db, NULL);
    sqlite3_limit(db, SQLITE_LIMIT_LENGTH, OFF_MAX_TEXT_BYTES);
    sqlite3_exec(db, "PRAGMA cell_size_check = ON", NULL, NULL, NULL);
}

offrt_status off_image_open(const char *path, sqlite3 **db, int64_t *size_bytes, offrt_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe without a writer must not block. */
    if (fd < 0)
        return unreadable(path, strerror(errno), err);
    unsigned char *data = NULL;
    offrt_status status = load(fd, path, &data, size_bytes, err);
    close(fd);
    if (status != OFFRT_OK) {
        sqlite3_free(data);
        return status;
    }
    data[AT_WRITE_FORMAT] = data[AT_READ_FORMAT] = 1; /* Some viewers switch a file to WAL, which an image cannot be. */
    int code = sqlite3_open(":memory:", db);
    if (code == SQLITE_OK)
        code = sqlite3_deserialize(*db, "main", data, *size_bytes, *size_bytes,
                                   SQLITE_DESERIALIZE_FREEONCLOSE | SQLITE_DESERIALIZE_READONLY);
    else
        sqlite3_free(data);
    if (code != SQLITE_OK) {
        sqlite3_close(*db);
        return unreadable(path, sqlite3_errstr(code), err);
    }
    distrust(*db);
    return OFFRT_OK;
}
