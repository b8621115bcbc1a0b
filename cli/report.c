#include "base/size.h"
#include "cli/commands.h"
#include "cli/rollup.h"
#include "planner/model/pool.h"
#include "report/ranks.h"
#include "report/subject.h"
#include "report/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODULE_ROWS 20
#define NAME_COLUMNS 46

static void print_header(const off_profile *profile) {
    const off_step *step = &profile->step;
    printf("Command  %s\n", off_plain(profile->command).text);
    printf("Device   %s (%s), %s free; %s\n", off_device_names[step->device], off_plain(profile->device_name).text,
           off_size(profile->device_free_bytes).text, off_plain(profile->framework).text);
    printf("Clock    %s; timed steps: %d\n", off_plain(profile->clock).text, profile->timed_steps);
    printf("Step     %d ticks, %d buffers\n", step->tick_count, step->buffer_count);
    if (step->inference)
        printf("Calls    %d, with no backward pass; the step below has each different one once\n", step->call_count);
}

static void print_share(const char *name, int64_t bytes, const off_peak *peak) {
    printf("  %-22s%10s %5.0f%%", name, off_size(bytes).text, off_percent((double)bytes, (double)peak->step_bytes));
}

static void print_kinds(const off_profile *profile, const off_peak *peak) {
    const off_step *step = &profile->step;
    const off_tick *tick = &step->ticks[peak->tick];
    printf("\nPeak with nothing offloaded: %s, at tick %d (%s: %s%s%s)\n", off_size(peak->step_bytes).text, peak->tick,
           off_phase_names[profile->intervals[peak->tick].phase], off_tick_kind_names[tick->kind],
           *tick->label ? " " : "", off_plain(tick->label).text);
    printf("  %-22s%10s %6s %18s\n", "kind", "at peak", "share", "most at any tick");
    for (int k = 0; k < OFF_BUFFER_KINDS; k++) {
        print_share(off_part_names[k], peak->kind_bytes[k], peak);
        printf(" %18s\n", off_size(peak->kind_most_bytes[k]).text);
    }
    print_share("temporaries", tick->unmanaged_bytes, peak);
    putchar('\n');
    print_share(step->device == OFF_DEVICE_CUDA ? "CUDA context" : "Python and libraries", step->base_bytes, peak);
    putchar('\n');
    print_share("allocator slack", step->slack_bytes, peak);
    putchar('\n');
    if (peak->run_bytes > peak->step_bytes)
        printf("  The set-up before the first step needs more: %s\n", off_size(peak->run_bytes).text);
}

static void print_group(const cli_group *group, int depth) {
    char name[2 * sizeof(off_text) + 32] = "all", count[16] = "";
    if (group->member_count > 1)
        snprintf(count, sizeof count, "%d ", group->member_count);
    if (group->first && *group->first->name)
        snprintf(name, sizeof name, "%s (%s%s)", off_plain(*count ? group->pattern : group->first->name).text, count,
                 off_plain(group->first->class_name).text);
    else if (group->first)
        snprintf(name, sizeof name, "%s", off_plain(group->first->class_name).text);
    /* The rows above show how a long name starts. */
    int room = NAME_COLUMNS - depth, excess = (int)strlen(name) - room;
    printf("  %*s%s%-*s", depth, "", excess > 0 ? "..." : "", excess > 0 ? 0 : room,
           excess > 0 ? name + excess + 3 : name);
    printf(" %10s", off_size(group->total_bytes).text);
    for (int k = 0; k < OFF_BUFFER_KINDS; k++)
        printf(" %10s", group->kind_bytes[k] ? off_size(group->kind_bytes[k]).text : "-");
    printf(" %9s\n", off_duration(group->compute_s).text);
}

/* The largest groups, largest first. A parent is never smaller than its child and wins ties, so it is there too. */
static int choose_groups(const cli_rollup *rollup, int32_t chosen[MODULE_ROWS + 1]) {
    const cli_group *groups = rollup->groups;
    int count = 0;
    for (int32_t g = 1; g < rollup->count; g++) {
        if (groups[g].total_bytes <= groups[0].total_bytes / 200)
            continue;
        int place = count;
        for (; place > 0 && groups[chosen[place - 1]].total_bytes < groups[g].total_bytes; place--)
            chosen[place] = chosen[place - 1];
        chosen[place] = g;
        count += count < MODULE_ROWS;
    }
    return count;
}

static void print_below(const cli_rollup *rollup, const int32_t *chosen, int count, int32_t parent, int depth) {
    for (int c = 0; c < count; c++)
        if (rollup->groups[chosen[c]].parent == parent) {
            print_group(&rollup->groups[chosen[c]], depth);
            print_below(rollup, chosen, count, chosen[c], depth + 1);
        }
}

static void print_modules(const cli_rollup *rollup) {
    int32_t chosen[MODULE_ROWS + 1];
    int count = choose_groups(rollup, chosen);
    printf("\nThe largest modules at the peak, each with all below it\n  %-*s %10s", NAME_COLUMNS, "module", "total");
    for (int k = 0; k < OFF_BUFFER_KINDS; k++)
        printf(" %10s", off_buffer_kind_names[k]);
    printf(" %9s\n", "compute");
    if (count == 0 || rollup->groups[chosen[0]].total_bytes < rollup->groups[0].total_bytes)
        print_group(&rollup->groups[0], 0);
    print_below(rollup, chosen, count, 0, 0);
}

static void print_phases(const off_profile *profile) {
    double compute_s[OFF_PHASES] = {0}, host_s[OFF_PHASES] = {0}, total_s = 0;
    int syncs[OFF_PHASES] = {0};
    for (int32_t t = 0; t < profile->step.tick_count; t++) {
        const off_interval *interval = &profile->intervals[t];
        compute_s[interval->phase] += interval->compute_s;
        host_s[interval->phase] += interval->host_s;
        syncs[interval->phase] += interval->syncs;
        total_s += interval->compute_s;
    }
    bool cuda = profile->step.device == OFF_DEVICE_CUDA;
    printf("\nCompute in one step: %s\n", off_duration(total_s).text);
    printf("  %-22s%10s %6s%s\n", "phase", "compute", "share", cuda ? "       host  host waits" : "");
    for (int p = 0; p < OFF_PHASES; p++) {
        printf("  %-22s%10s %5.0f%%", off_phase_names[p], off_duration(compute_s[p]).text,
               off_percent(compute_s[p], total_s));
        if (cuda)
            printf(" %10s %11d", off_duration(host_s[p]).text, syncs[p]);
        putchar('\n');
    }
}

static bool is_saved(const off_buffer *buffer) {
    return buffer->kind == OFFRT_ACTIVATION && !buffer->recipe.by_script;
}

static void print_results(const off_step *step, double step_s) {
    int64_t count = 0, bytes = 0;
    double cost_s = 0;
    for (const off_buffer *buffer = step->buffers; buffer < step->buffers + step->buffer_count; buffer++)
        if (buffer->recipe.by_script) {
            count++;
            bytes += buffer->size_bytes;
            cost_s += buffer->recipe.compute_s;
        }
    if (count)
        printf("\nCheckpoints: the script computes %lld results (%s) again that a plan could reuse, in %.1f%% of the "
               "step\n",
               (long long)count, off_size(bytes).text, off_percent(cost_s, step_s));
}

/* The recipes come cheapest first, by time for each byte. A row has as many as fit in a share of the step. */
static void print_recipe_costs(const off_step *step, const off_ranked *recipes, int32_t count, double step_s) {
    static const double shares[] = {0.01, 0.05, 0.1, 0.2};
    int64_t bytes = 0, all_bytes = 0;
    double cost_s = 0;
    size_t next = 0;
    for (int32_t b = 0; b < step->buffer_count; b++)
        all_bytes += is_saved(&step->buffers[b]) ? step->buffers[b].size_bytes : 0;
    printf("  %-22s%10s %6s %10s %12s\n", "activations", "size", "share", "compute", "of the step");
    for (int32_t r = 0; r < count; r++) {
        bytes += step->buffers[recipes[r].item].size_bytes;
        cost_s += step->buffers[recipes[r].item].recipe.compute_s;
        double coming_s = r + 1 < count ? cost_s + step->buffers[recipes[r + 1].item].recipe.compute_s : 0;
        bool due = r + 1 == count;
        for (; next < OFF_COUNT(shares) && coming_s > shares[next] * step_s; next++)
            due = true;
        if (!due)
            continue;
        char name[32];
        snprintf(name, sizeof name, "%s %d", r + 1 < count ? "the cheapest" : "all", r + 1);
        printf("  %-22s%10s %5.0f%% %10s %11.1f%%\n", name, off_size(bytes).text,
               off_percent((double)bytes, (double)all_bytes), off_duration(cost_s).text, off_percent(cost_s, step_s));
    }
}

/* False if memory ran out. */
static bool print_recipes(const off_step *step, double step_s) {
    off_ranked *recipes = calloc((size_t)step->buffer_count + 1, sizeof *recipes);
    int32_t count = 0, activations = 0;
    if (!recipes)
        return false;
    for (int32_t b = 0; b < step->buffer_count; b++) {
        const off_buffer *buffer = &step->buffers[b];
        activations += is_saved(buffer);
        if (is_saved(buffer) && off_has_recipe(buffer))
            recipes[count++] = (off_ranked){buffer->recipe.compute_s / (double)buffer->size_bytes, b};
    }
    off_sort_ranked(recipes, count);
    printf("\nRecomputation: %d of %d activations can be computed again\n", count, activations);
    if (count)
        print_recipe_costs(step, recipes, count, step_s);
    free(recipes);
    return true;
}

static void print_links(const off_profile *profile) {
    printf("\nLinks\n  %-22s%10s %12s %10s %10s\n", "direction", "alone", "both ways", "latency", "free");
    for (int tier = 0; tier < OFF_TIERS; tier++) {
        const off_link *link = &profile->links[tier];
        int64_t free_bytes = tier == OFF_TIER_HOST ? profile->host_free_bytes : profile->disk_free_bytes;
        for (int d = 0; d < OFF_DIRECTIONS && link->bytes_per_s[d] > 0; d++) {
            char name[16];
            snprintf(name, sizeof name, "%s %s", d == OFF_OUT ? "to" : "from", off_tier_names[tier]);
            printf("  %-21s%6.2f GB/s %7.2f GB/s %10s", name, link->bytes_per_s[d] / 1e9,
                   link->duplex_bytes_per_s[d] / 1e9, off_duration(link->latency_s[d]).text);
            printf(d == OFF_OUT ? " %10s\n" : "\n", off_size(free_bytes).text);
        }
    }
}

static cli_exit report(const cli_call *call) {
    off_profile profile;
    offrt_error err;
    if (off_profile_read(call->files[0], &profile, &err) != OFFRT_OK)
        return cli_fail("%s", err.message);
    off_peak peak;
    cli_rollup rollup = {0};
    bool ok = off_profile_peak(&profile, &peak, &err) == OFFRT_OK && cli_rollup_make(&profile, peak.tick, &rollup);
    if (ok) {
        print_header(&profile);
        off_print_ranks_plainly(&profile, stdout);
        print_kinds(&profile, &peak);
        print_modules(&rollup);
        print_phases(&profile);
        ok = print_recipes(&profile.step, rollup.groups[0].compute_s);
        print_results(&profile.step, rollup.groups[0].compute_s);
        print_links(&profile);
    }
    cli_rollup_free(&rollup);
    off_profile_free(&profile);
    return ok ? CLI_OK : cli_fail("out of memory");
}

const cli_command cli_report_command = {
    .name = "report",
    .summary = "Show where a profile's memory and time go",
    .files = {"FILE.db"},
    .run = report,
};
