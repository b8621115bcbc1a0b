#include "cli/trail.h"

#include "base/numbers.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Every Python that the command starts adds a line or two, so only the latest are read. */
#define TAIL_BYTES 65536

const char *cli_trail_find(int fd, const char *start) {
    static char tail[TAIL_BYTES + 1];
    ssize_t length = pread(fd, tail, TAIL_BYTES, off_max(lseek(fd, 0, SEEK_END) - TAIL_BYTES, 0));
    tail[off_max(length, 0)] = '\0';
    const char *found = NULL;
    for (char *rest = NULL, *line = strtok_r(tail, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        if (strncmp(line, start, strlen(start)) == 0)
            found = line + strlen(start);
    return found;
}

bool cli_trail_asks_to_stop(int fd, double *patience_s) {
    const char *request = cli_trail_find(fd, "stop ");
    *patience_s = request ? strtod(request, NULL) : 0;
    return request;
}

bool cli_trail_is_busy(int fd) {
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}
