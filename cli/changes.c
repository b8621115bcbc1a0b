#include "cli/changes.h"

#include "base/numbers.h"
#include "cli/paths.h"
#include "cli/quote.h"

#include <dirent.h>
#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#define WALK_S 0.5
#define MOST_ENTRIES 10000 /* of one folder */
#define LEVELS 64
#define MOST_NAMED 20 /* of each kind of change */

/* Outputs are mostly in small folders near the top, and data sets and environments in large ones. So an entry's level
 * adds up the logarithms of the sizes of the folders above it, and the walk takes the lowest levels first. */
typedef struct walk {
    cli_snapshot *snapshot;
    off_names paths;
    OFF_ARRAY(int) levels; /* by the number of the path */
    off_names folders;     /* by device and inode, since links are followed */
} walk;

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Whether it was new. */
static bool add_name(walk *w, off_names *names, const char *text) {
    size_t count = names->texts.count;
    w->snapshot->partial |= off_names_add(names, text) < 0;
    return names->texts.count > count;
}

static void enqueue(walk *w, const char *path) {
    if (!OFF_PUSH(w->levels, 0))
        w->snapshot->partial = true;
    else if (!add_name(w, &w->paths, path))
        w->levels.count--;
}

static void enqueue_root(walk *w, const char *path) {
    cli_path real;
    if (realpath(path, real.text))
        enqueue(w, real.text);
}

static bool is_worth_listing(walk *w, const char *path, const struct stat *facts) {
    char key[48];
    snprintf(key, sizeof key, "%llx:%llx", (unsigned long long)facts->st_dev, (unsigned long long)facts->st_ino);
    struct statfs system;
    return strcmp(cli_base_name(path), "__pycache__") != 0 && add_name(w, &w->folders, key) &&
           statfs(path, &system) == 0 && system.f_type != PROC_SUPER_MAGIC && system.f_type != SYSFS_MAGIC;
}

static void list_folder(walk *w, const char *path, int level) {
    size_t first = w->levels.count;
    DIR *folder = opendir(path);
    const struct dirent *entry = NULL;
    while (folder && (entry = readdir(folder)) && w->levels.count - first < MOST_ENTRIES) {
        cli_path inner;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            snprintf(inner.text, sizeof inner.text, "%s/%s", path[1] ? path : "", entry->d_name) < PATH_MAX)
            enqueue(w, inner.text);
    }
    w->snapshot->partial |= entry != NULL;
    if (folder)
        closedir(folder);
    for (size_t count = w->levels.count - first; count > 1; count /= 2)
        level++;
    for (size_t e = first; e < w->levels.count; e++)
        w->levels.items[e] = (int)off_min(level, LEVELS - 1);
}

static bool is_our_output(const struct stat *facts) {
    struct stat stream;
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (fstat(fd, &stream) == 0 && stream.st_dev == facts->st_dev && stream.st_ino == facts->st_ino)
            return true;
    return false;
}

static void visit(walk *w, const char *path, int level) {
    cli_snapshot *snapshot = w->snapshot;
    struct stat facts;
    if (stat(path, &facts) != 0)
        return;
    if (S_ISDIR(facts.st_mode) && is_worth_listing(w, path, &facts))
        list_folder(w, path, level);
    if (!S_ISREG(facts.st_mode))
        return;
    if (!OFF_PUSH(snapshot->states, (cli_file_state){facts.st_ino, facts.st_size, nanoseconds(facts.st_ctim)}))
        snapshot->partial = true;
    else if (!add_name(w, &snapshot->paths, path))
        snapshot->states.count--;
}

/* Whether it got through them all in time. */
static bool visit_all(walk *w) {
    int64_t start_ns = off_now_ns();
    for (int level = 0; level < LEVELS; level++)
        for (size_t e = 0; e < w->levels.count; e++) {
            if (w->levels.items[e] != level)
                continue;
            if (off_seconds(off_now_ns() - start_ns) > WALK_S)
                return false;
            visit(w, w->paths.texts.items[e], level);
        }
    return true;
}

/* The command of `sh -c` is one word, and `--out=DIR` has a path in it. */
static void enqueue_word(walk *w, const char *word) {
    enqueue_root(w, word);
    char *parts = strdup(word), *rest = NULL;
    for (char *part = parts ? strtok_r(parts, " =;", &rest) : NULL; part; part = strtok_r(NULL, " =;", &rest))
        if (strcmp(part, "/") != 0) /* A division, in `python -c`. */
            enqueue_root(w, part);
    free(parts);
}

void cli_snapshot_take(cli_snapshot *out, char *const *script) {
    *out = (cli_snapshot){0};
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    out->taken_ns = nanoseconds(now);
    walk w = {.snapshot = out};
    enqueue_root(&w, ".");
    for (; *script; script++)
        enqueue_word(&w, *script);
    bool whole = visit_all(&w);
    out->partial |= !whole;
    off_names_free(&w.paths);
    off_names_free(&w.folders);
    free(w.levels.items);
}

typedef enum change { CHANGED, REMOVED, CREATED, UNCHANGED } change;
typedef OFF_ARRAY(const char *) path_list;

static change change_of(const cli_snapshot *before, const char *path, cli_file_state now) {
    int32_t known = off_names_find(&before->paths, path);
    if (known < 0)
        return !before->partial ? CREATED : now.changed_ns >= before->taken_ns ? CHANGED : UNCHANGED;
    cli_file_state then = before->states.items[known];
    bool same = then.inode == now.inode && then.size_bytes == now.size_bytes && then.changed_ns == now.changed_ns;
    return same ? UNCHANGED : CHANGED;
}

static int by_text(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static void say_list(const char *verb, path_list *list) {
    cli_path here;
    size_t length = getcwd(here.text, sizeof here.text) ? strlen(here.text) : 0;
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, by_text);
    for (size_t p = 0; p < list->count && p < MOST_NAMED; p++) {
        const char *path = list->items[p];
        bool within = length && strncmp(path, here.text, length) == 0 && path[length] == '/';
        cli_say("the script %s %s", verb, cli_quote(within ? path + length + 1 : path).text);
    }
    if (list->count > MOST_NAMED)
        cli_say("the script %s %zu more", verb, list->count - MOST_NAMED);
}

void cli_say_changes(const cli_snapshot *before, char *const *script, const char *draft) {
    static const char *const verbs[UNCHANGED] = {"changed", "removed", "created"};
    path_list lists[UNCHANGED] = {0};
    cli_snapshot after;
    struct stat facts;
    cli_snapshot_take(&after, script);
    for (size_t f = 0; f < after.states.count; f++) {
        const char *path = after.paths.texts.items[f];
        change kind = change_of(before, path, after.states.items[f]);
        if (kind != UNCHANGED && strncmp(path, draft, strlen(draft)) != 0 &&
            !(stat(path, &facts) == 0 && is_our_output(&facts)))
            after.partial |= !OFF_PUSH(lists[kind], path);
    }
    for (size_t f = 0; f < before->states.count; f++) {
        const char *path = before->paths.texts.items[f];
        if (off_names_find(&after.paths, path) < 0 && stat(path, &facts) != 0 && errno == ENOENT)
            after.partial |= !OFF_PUSH(lists[REMOVED], path);
    }
    for (int kind = 0; kind < UNCHANGED; kind++) {
        say_list(verbs[kind], &lists[kind]);
        free(lists[kind].items);
    }
    if (after.partial)
        cli_say("the largest folders were not searched in full for files that the script changed");
    cli_snapshot_free(&after);
}

void cli_snapshot_free(cli_snapshot *snapshot) {
    off_names_free(&snapshot->paths);
    free(snapshot->states.items);
}
