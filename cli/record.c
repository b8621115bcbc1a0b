#include "base/numbers.h"
#include "base/size.h"
#include "cli/advice.h"
#include "cli/changes.h"
#include "cli/child.h"
#include "cli/commands.h"
#include "cli/drafts.h"
#include "cli/quote.h"
#include "cli/trail.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEFAULT_STEPS 3
#define MAX_STEPS 1000
#define UNTIMED_STEPS 2 /* warm-up and discovery */

typedef struct recording {
    const char *path;         /* as the user gave it */
    cli_path target;          /* past any link */
    cli_path draft;           /* beside the target; the script writes here */
    int steps, calls;         /* calls is 0 unless it was given */
    int trail_fd, meeting_fd; /* see cli_launch_recording */
    bool run_on;
    int wait_status; /* the command's */
} recording;

cli_exit cli_parse_count(const char *flag, const char *text, int most, int *count) {
    char *rest = NULL;
    long value = text ? strtol(text, &rest, 10) : *count;
    if (text && (*rest || value < 1 || value > most))
        return cli_wrong_call("%s takes a whole number from 1 to %d, not '%s'", flag, most, text);
    *count = (int)value;
    return CLI_OK;
}

static cli_exit choose_paths(recording *r, char *const *script) {
    CLI_TRY(cli_check_output(r->path, NULL, script));
    struct stat existing;
    if (stat(r->path, &existing) == 0 && !S_ISREG(existing.st_mode))
        return cli_fail("cannot write %s: a profile needs a regular file; choose another path", r->path);
    if (!realpath(r->path, r->target.text))
        CLI_TRY(cli_absolute(r->path, &r->target));
    /* The process id alone would not do: containers that share a folder repeat it. */
    int folder_length = (int)(cli_base_name(r->target.text) - r->target.text);
    return cli_path_format(&r->draft, "%.*s.offprof-%d-%llx.db", folder_length, r->target.text, (int)getpid(),
                           (long long)off_now_ns());
}

static cli_exit explain_absence(const recording *r, const cli_child *child) {
    int status = child->wait_status;
    if (WIFSIGNALED(status))
        return cli_fail("no profile: the script died of signal %d (%s)%s", WTERMSIG(status),
                        strsignal(WTERMSIG(status)),
                        WTERMSIG(status) == SIGKILL ? "; if memory ran out, free some or use a smaller batch" : "");
    if (WEXITSTATUS(status) != 0)
        return cli_fail("no profile: the script failed with exit status %d; see its messages above",
                        WEXITSTATUS(status));
    if (cli_trail_find(r->trail_fd, "training"))
        return cli_fail("no profile: the script ended too early; let it train for at least %d steps (%d untimed, then "
                        "up to %d timed), and see any message above",
                        UNTIMED_STEPS + 1, UNTIMED_STEPS, r->steps);
    if (cli_trail_find(r->trail_fd, "torch"))
        return cli_fail("no profile: the script never trained or called a model; give a command that does, and "
                        "for inference on the CPU of a machine with a GPU, set CUDA_VISIBLE_DEVICES=");
    if (cli_trail_find(r->trail_fd, "python"))
        return cli_fail("no profile: the script never imported torch; give a command that trains a PyTorch model");
    return cli_fail("no profile: the command started no Python that loaded offplan; a wrapper must keep PYTHONPATH "
                    "(extend it: PYTHONPATH=src:$PYTHONPATH) and must not give Python -I, -E or -S");
}

static cli_exit keep_draft(const recording *r, const cli_child *child, off_profile *out) {
    offrt_error err;
    if (child->interruption)
        return cli_fail("no profile: the recording was interrupted%s",
                        access(r->target.text, F_OK) == 0 ? "; the older one is kept" : "");
    CLI_TRY(cli_drafts_merge(&r->draft));
    if (access(r->draft.text, F_OK) != 0)
        return explain_absence(r, child);
    if (off_profile_read(r->draft.text, out, &err) != OFFRT_OK)
        return cli_fail("no profile: the recording is unusable: %s", err.message);
    if (out->step.inference && !r->calls && child->wait_status != 0) {
        off_profile_free(out); /* It may have been about to train. */
        return explain_absence(r, child);
    }
    if (rename(r->draft.text, r->target.text) != 0) {
        cli_say("cannot write %s: %s; choose another path", r->path, strerror(errno));
        off_profile_free(out);
        return CLI_FAILED;
    }
    if (child->wait_status != 0)
        cli_say("the command failed, but the recording was complete by then");
    return CLI_OK;
}

static cli_exit run_script(recording *r, const cli_call *call, off_profile *out) {
    cli_launch launch;
    CLI_TRY(cli_launch_recording(&launch, r->draft.text, r->steps, r->calls, r->run_on, call->options[CLI_SPILL_DIR],
                                 call->script, r->trail_fd, r->meeting_fd));
    cli_snapshot before;
    cli_snapshot_take(&before, call->script);
    cli_child child;
    cli_exit status = cli_child_run(&child, &launch, call->script, r->trail_fd, r->run_on);
    r->wait_status = child.wait_status;
    cli_say_changes(&before, call->script, r->draft.text);
    cli_snapshot_free(&before);
    if (status == CLI_OK)
        status = keep_draft(r, &child, out);
    cli_drafts_remove(&r->draft);
    cli_launch_free(&launch);
    cli_child_release(&child);
    return status;
}

static void summarise_ranks(const off_profile *profile) {
    if (profile->rank_count < profile->ranks->world_size)
        cli_say("this node has %d of the job's %d ranks; a plan made from them serves the others too",
                profile->rank_count, profile->ranks->world_size);
    for (int32_t r = 0; r < profile->rank_count; r++)
        if (profile->ranks[r].departs)
            cli_say("rank %d takes another way through the step than the others; it will leave the plan there, which "
                    "is exact but slower",
                    profile->ranks[r].rank);
}

static void summarise(const off_profile *profile) {
    off_peak peak;
    cli_say("recorded %d %s%s on %s (%s); clock: %s", profile->timed_steps, profile->step.inference ? "call" : "step",
            profile->timed_steps == 1 ? "" : "s", off_device_names[profile->step.device], profile->device_name,
            profile->clock);
    if (off_profile_peak(profile, &peak, NULL) == OFFRT_OK)
        cli_say("with nothing offloaded, the peak is %s%s", off_size(peak.run_bytes).text,
                profile->rank_count ? " for each rank" : "");
    if (profile->rank_count)
        summarise_ranks(profile);
}

static cli_exit make_recording(recording *r, const cli_call *call, off_profile *out) {
    r->steps = DEFAULT_STEPS;
    CLI_TRY(cli_parse_count("--steps", call->options[CLI_STEPS], MAX_STEPS, &r->steps));
    CLI_TRY(cli_parse_count("--calls", call->options[CLI_CALLS], OFF_MAX_CALLS, &r->calls));
    CLI_TRY(cli_check_script(call->script));
    CLI_TRY(cli_check_spill_dir(call->options[CLI_SPILL_DIR]));
    CLI_TRY(choose_paths(r, call->script));
    r->trail_fd = memfd_create("offprof", MFD_CLOEXEC);
    if (r->trail_fd < 0)
        return cli_fail("cannot start %s: %s", *call->script, strerror(errno));
    r->meeting_fd = memfd_create("offprof-meeting", MFD_CLOEXEC);
    cli_exit status =
        r->meeting_fd < 0 ? cli_fail("cannot start %s: %s", *call->script, strerror(errno)) : run_script(r, call, out);
    close(r->trail_fd);
    if (r->meeting_fd >= 0)
        close(r->meeting_fd);
    if (status == CLI_OK)
        summarise(out);
    return status;
}

static void advise(const char *path, const off_profile *profile) {
    offrt_error err;
    const char *limit = cli_advise_limit(profile, &err);
    if (limit)
        cli_say("wrote %s; next: offplan generate %s --limit %s", path, cli_quote(path).text, limit);
    else
        cli_say("wrote %s, but no plan can be made of it: %s", path, err.message);
}

static cli_exit record(const cli_call *call) {
    recording r = {.path = call->options[CLI_OUTPUT] ? call->options[CLI_OUTPUT] : "train.db",
                   .run_on = call->options[CLI_RUN_ON] != NULL};
    off_profile profile;
    CLI_TRY(make_recording(&r, call, &profile));
    advise(r.path, &profile);
    off_profile_free(&profile);
    if (r.run_on && r.wait_status != 0) /* As a shell reports it. */
        exit(WIFEXITED(r.wait_status) ? WEXITSTATUS(r.wait_status) : 128 + WTERMSIG(r.wait_status));
    return CLI_OK;
}

const cli_command cli_record_command = {
    .name = "record",
    .summary = "Record the first steps of a training script, then stop it",
    .details =
        "The steps really run, side effects included. The whole command is then killed between two steps, so no\n"
        "`finally` block or exit handler runs. A script with no backward pass runs to its end, and gives a profile of\n"
        "inference.\n",
    .takes_script = true,
    .options = {{CLI_OUTPUT, "-o", "FILE.db", "where the profile goes; default: train.db"},
                {CLI_STEPS, "--steps", "N", "steps to time, after one of warm-up and one of discovery; default: 3"},
                CLI_CALLS_OPTION,
                {CLI_RUN_ON, "--run-on", NULL, "let the command run on to its end, and exit with its status"},
                CLI_SPILL_OPTION},
    .run = record,
};
