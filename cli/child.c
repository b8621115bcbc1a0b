#include "cli/child.h"

#include "base/array.h"
#include "base/numbers.h"
#include "cli/family.h"
#include "cli/terminal.h"
#include "cli/trail.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_NS 20000000
/* Less than this within the patience is a log or a progress bar, and no checkpoint. */
#define QUIET_BYTES (64 * OFF_KIB)
/* For the processes that outlive the command's first. After a signal they may be saving their work. */
#define GRACE_S 2
#define INTERRUPTED_GRACE_S 30

typedef struct watch {
    cli_child *child;
    cli_family family;
    cli_terminal terminal;
    int trail_fd;
    int forwarded; /* the last interruption that only the command's first process has had */
    int64_t quiet_ns,
        quiet_from_bytes; /* when the present spell of patience began, or 0, and what was written by then */
} watch;

static void hold_signals(cli_child *child) {
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigemptyset(&child->held);
    sigaddset(&child->held, SIGCHLD);
    for (size_t s = 0; s < OFF_COUNT(forwarded); s++) {
        struct sigaction action;
        if (sigaction(forwarded[s], NULL, &action) == 0 && action.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&child->held, forwarded[s]);
    }
    sigprocmask(SIG_BLOCK, &child->held, &child->old_mask);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &child->old_child_action);
}

static void restore_signals(const cli_child *child) {
    sigaction(SIGCHLD, &child->old_child_action, NULL);
    sigprocmask(SIG_SETMASK, &child->old_mask, NULL);
}

/* Waits a moment. Returns the signal that came, or 0. */
static int await_signal(cli_child *child, bool *from_keyboard) {
    siginfo_t info;
    int number = sigtimedwait(&child->held, &info, &(struct timespec){.tv_nsec = POLL_NS});
    if (number < 0 || number == SIGCHLD)
        return 0;
    *from_keyboard = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
    if (number != SIGUSR1 && number != SIGUSR2)
        child->interruption = number;
    return number;
}

/* A process that is still busy may be writing a checkpoint, which must not be torn however long it takes. Or it may be
 * waiting for good, for a request or for a rank that has stopped. */
static bool has_run_out(watch *w, double patience_s) {
    int64_t now_ns = off_now_ns();
    if (w->quiet_ns && off_seconds(now_ns - w->quiet_ns) < patience_s)
        return false;
    int64_t written_bytes = cli_family_written_bytes(&w->family), growth_bytes = written_bytes - w->quiet_from_bytes;
    bool quiet = w->quiet_ns && growth_bytes >= 0 && growth_bytes < QUIET_BYTES;
    w->quiet_ns = now_ns;
    w->quiet_from_bytes = written_bytes;
    return quiet;
}

static bool is_time_to_stop(watch *w) {
    double patience_s;
    return cli_trail_asks_to_stop(w->trail_fd, &patience_s) &&
           (!cli_trail_is_busy(w->trail_fd) || has_run_out(w, patience_s));
}

/* Returns whether the command's first process has ended by itself. */
static bool wait_and_forward(watch *w) {
    cli_child *child = w->child;
    while (waitpid(child->pid, &child->wait_status, WNOHANG) == 0) {
        if (is_time_to_stop(w))
            return false;
        bool from_keyboard = false;
        int number = await_signal(child, &from_keyboard);
        /* The terminal sends Ctrl-C to the whole group, and a second one would cut the script's clean-up short. */
        if (number && !from_keyboard) {
            kill(child->pid, number);
            w->forwarded = number == child->interruption ? number : w->forwarded;
        }
    }
    return true;
}

/* Another signal cuts it short. */
static void wait_for_orphans(watch *w) {
    if (w->forwarded)
        cli_family_signal_orphans(&w->family, w->forwarded);
    int64_t start_ns = off_now_ns();
    bool said = false, from_keyboard;
    while (cli_family_is_alive(&w->family) && !await_signal(w->child, &from_keyboard) && !is_time_to_stop(w)) {
        double waited_s = off_seconds(off_now_ns() - start_ns);
        if (waited_s < GRACE_S)
            continue;
        if (waited_s > (w->child->interruption ? INTERRUPTED_GRACE_S : 0) && !cli_trail_is_busy(w->trail_fd))
            break;
        if (!said)
            cli_say("waiting for the command's last processes; Ctrl-C kills them");
        said = true;
    }
}

static void see_through(watch *w, bool run_on) {
    if (wait_and_forward(w)) {
        if (run_on && !w->child->interruption)
            return;
        wait_for_orphans(w);
    }
    cli_family_kill(&w->family);
    cli_terminal_restore(&w->terminal);
}

cli_exit cli_child_run(cli_child *child, const cli_launch *launch, char *const *script, int trail_fd, bool run_on) {
    *child = (cli_child){0};
    hold_signals(child);
    watch w = {.child = child, .trail_fd = trail_fd, .terminal = cli_terminal_save()};
    cli_family_open(&w.family);
    child->pid = fork();
    if (child->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM); /* SIGKILL is the one that we cannot pass on. */
        restore_signals(child);
        _exit((int)cli_launch_exec(launch, script));
    }
    cli_exit status = child->pid > 0 ? CLI_OK : cli_fail("cannot start %s: %s", *script, strerror(errno));
    if (status == CLI_OK)
        see_through(&w, run_on);
    cli_family_close(&w.family);
    return status;
}

void cli_child_release(const cli_child *child) {
    restore_signals(child);
    if (child->interruption) {
        raise(child->interruption);
        _exit(CLI_FAILED); /* Our caller had the signal blocked. */
    }
}
