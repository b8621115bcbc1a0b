#include "cli/family.h"

#include "base/numbers.h"
#include "cli/message.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define JANITOR_PATIENCE_S 5
#define POLL_US 10000

typedef struct proc_file {
    char text[1024];
    size_t length; /* 0 if the process has gone */
} proc_file;

static proc_file read_proc(pid_t pid, const char *name) {
    proc_file file = {0};
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        file.length = (size_t)off_max(read(fd, file.text, sizeof file.text - 1), 0);
        close(fd);
    }
    return file;
}

/* -1 if there is no such line. */
static int64_t read_figure(pid_t pid, const char *name, const char *key) {
    proc_file file = read_proc(pid, name);
    const char *line = strstr(file.text, key);
    return line ? strtoll(line + strlen(key), NULL, 10) : -1;
}

static pid_t parent_of(pid_t pid) {
    return (pid_t)read_figure(pid, "status", "\nPPid:");
}

static bool has(const cli_pids *pids, pid_t pid) {
    for (size_t p = 0; p < pids->count; p++)
        if (pids->items[p] == pid)
            return true;
    return false;
}

/* Lists parents before their children, and sends each the signal, which may be 0, as it finds it. */
static cli_pids gather(const cli_family *family, int number) {
    cli_pids members = {0};
    for (size_t known = SIZE_MAX; known != members.count;) {
        known = members.count;
        DIR *all = opendir("/proc");
        for (const struct dirent *entry; all && (entry = readdir(all));) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid <= 0 || has(&members, pid) || has(&family->outsiders, pid))
                continue;
            pid_t parent = parent_of(pid);
            if ((parent == getpid() || has(&members, parent)) && OFF_PUSH(members, pid))
                kill(pid, number);
        }
        if (all)
            closedir(all);
    }
    return members;
}

void cli_family_open(cli_family *family) {
    *family = (cli_family){0};
    family->outsiders = gather(family, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

bool cli_family_is_alive(const cli_family *family) {
    while (waitpid(-1, NULL, WNOHANG) > 0) {
    }
    cli_pids members = gather(family, 0);
    free(members.items);
    return members.count;
}

void cli_family_signal_orphans(const cli_family *family, int number) {
    cli_pids members = gather(family, 0);
    for (size_t m = members.count; m-- > 0;)
        if (parent_of(members.items[m]) == getpid())
            kill(members.items[m], number);
    free(members.items);
}

int64_t cli_family_written_bytes(const cli_family *family) {
    cli_pids members = gather(family, 0);
    int64_t total_bytes = 0;
    for (size_t m = 0; m < members.count; m++)
        total_bytes += off_max(read_figure(members.items[m], "io", "wchar:"), 0);
    free(members.items);
    return total_bytes;
}

/* These exist to remove the semaphores and shared memory of a script that was killed, and then end by themselves. */
static bool is_janitor(pid_t pid) {
    static const char *const marks[] = {".resource_tracker import main", "/torch_shm_manager"};
    proc_file command = read_proc(pid, "cmdline");
    for (size_t m = 0; m < OFF_COUNT(marks); m++)
        if (memmem(command.text, command.length, marks[m], strlen(marks[m])))
            return true;
    return false;
}

/* No janitor knows of a batch that a loader's worker was just creating, or of OpenMP's note of its process. */
static void remove_shared_memory(const cli_pids *dead) {
    static const char *const starts[] = {"torch_", "__KMP_REGISTERED_LIB_"};
    DIR *folder = opendir("/dev/shm");
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        for (size_t s = 0; s < OFF_COUNT(starts); s++) {
            size_t length = strlen(starts[s]);
            char *rest = NULL;
            if (strncmp(entry->d_name, starts[s], length) == 0 &&
                has(dead, (pid_t)strtol(entry->d_name + length, &rest, 10)) && *rest == '_')
                unlinkat(dirfd(folder), entry->d_name, 0);
        }
    if (folder)
        closedir(folder);
}

/* All are stopped before any dies, or they would react to each other's deaths. Returns whether any was reaped. */
static bool kill_round(const cli_family *family, bool spares_janitors) {
    cli_pids members = gather(family, SIGSTOP), dead = {0};
    for (size_t m = 0; m < members.count; m++) {
        pid_t pid = members.items[m];
        if (spares_janitors && is_janitor(pid))
            kill(pid, SIGCONT);
        else if (kill(pid, SIGKILL) == 0 && !OFF_PUSH(dead, pid))
            waitpid(pid, NULL, 0);
    }
    bool reaped = false;
    for (size_t d = 0; d < dead.count; d++) /* By its turn, each has become our child. */
        reaped |= waitpid(dead.items[d], NULL, 0) > 0;
    remove_shared_memory(&dead);
    free(members.items);
    free(dead.items);
    return reaped;
}

void cli_family_kill(const cli_family *family) {
    while (kill_round(family, true)) { /* One may have been forking as it was stopped. */
    }
    int64_t start_ns = off_now_ns();
    while (cli_family_is_alive(family) && off_seconds(off_now_ns() - start_ns) < JANITOR_PATIENCE_S)
        usleep(POLL_US);
    while (kill_round(family, false)) {
    }
    cli_pids survivors = gather(family, 0);
    for (size_t s = 0; s < survivors.count; s++)
        if (kill(survivors.items[s], 0) != 0 && errno == EPERM)
            cli_say("cannot end process %d, which the command started as another user; end it as that user",
                    (int)survivors.items[s]);
    free(survivors.items);
}

void cli_family_close(cli_family *family) {
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    free(family->outsiders.items);
}
