/* For each module, what happens to its tensors and why. */
#include "base/size.h"
#include "report/fates.h"
#include "report/sections.h"

#include <string.h>

#define MOST_RUNS 8

static const char *const fate_names[OFF_FATES] = {"kept", "moved", "recomputed", "updated on the host"};
static const char *const fate_classes[OFF_FATES] = {"kept", "moved", "recomputed", "hosted"};

static void print_times(off_range range_s, FILE *out) {
    off_text least = off_duration(range_s.least), most = off_duration(range_s.most);
    if (strcmp(least.text, most.text) != 0)
        fprintf(out, "%s to ", least.text);
    fputs(most.text, out);
}

static void print_gap(const off_fate_row *row, bool timed, FILE *out) {
    if (!timed) {
        fputs(" Idle for ", out);
        if (row->idle.least < row->idle.most)
            fprintf(out, "%.0f to ", row->idle.least);
        fprintf(out, "%.0f tick%s.", row->idle.most, row->idle.most == 1 ? "" : "s");
        return;
    }
    fputs(" Idle for ", out);
    print_times(row->idle, out);
    fputs("; a copy out and back takes ", out);
    print_times(row->trip_s, out);
    fputc('.', out);
}

static void print_recipes(const off_fate_row *row, bool any_recipes, FILE *out) {
    if (!row->recipe_count) {
        fputs(any_recipes && row->kind == OFFRT_ACTIVATION ? " No recipe." : "", out);
        return;
    }
    bool is_result =
        row->reason == OFF_KEPT_RESULT || row->reason == OFF_MOVED_RESULT || row->reason == OFF_RECOMPUTED_BY_SCRIPT;
    fputs(is_result                            ? " The call takes "
          : row->reason == OFF_RECOMPUTED_IDLE ? " A recipe takes "
                                               : " A recipe would take ",
          out);
    print_times(row->recipe_s, out);
    if (row->recipe_count < row->count)
        fprintf(out, ", for the %d with one", row->recipe_count);
    fputc('.', out);
}

static const char *verdict_of(const off_fate_row *row, bool timed) {
    static const char *const verdicts[OFF_REASONS] = {
        [OFF_KEPT_SMALL] = "Too small to move.",
        [OFF_KEPT_BUSY] = "In use all its life.",
        [OFF_KEPT_NO_RELIEF] = "Idle only where everything fits anyway.",
        [OFF_KEPT_SHORT_GAP] = "The gap is shorter than the copies.",
        [OFF_KEPT_ROOM] = "The limit is met without it.",
        [OFF_KEPT_RESULT] = "Reused: the script's checkpoint need not compute it again.",
        [OFF_MOVED_RESULT] = "Reused: the script's checkpoint need not compute it again.",
        [OFF_RECOMPUTED_BY_SCRIPT] = "Left to the script's checkpoint, as in a plain run.",
        [OFF_MOVED_UNUSED] = "The step never uses it, so it stays away.",
        [OFF_MOVED_STALLS] = "Compute waits for the copies.",
        [OFF_MOVED_IDLE] = "Compute never waits for it.",
        [OFF_RECOMPUTED_IDLE] = "Takes no link time.",
        [OFF_UPDATED_ON_HOST] = "The gradient goes out and new weights come back, so no state crosses the link."};
    if (row->reason == OFF_MOVED_STALLS && row->idle.least > row->trip_s.most)
        return "Compute waits: the copies queue for the link or for memory.";
    if (row->reason == OFF_MOVED_IDLE && !timed)
        return "Away between uses.";
    if (row->reason == OFF_RECOMPUTED_IDLE && (row->tiers[OFF_TIER_HOST] || row->tiers[OFF_TIER_DISK]))
        return "Dropped for one gap; some are moved in another.";
    if (row->reason == OFF_RECOMPUTED_IDLE && row->recipe_s.most < row->trip_s.least)
        return "Quicker than the copies.";
    return verdicts[row->reason];
}

static void print_why(const off_fate_row *row, bool timed, bool any_recipes, FILE *out) {
    fprintf(out, "<b>%s</b>", verdict_of(row, timed));
    if (row->reason <= OFF_KEPT_NO_RELIEF || row->reason == OFF_MOVED_UNUSED)
        return;
    if (row->reason != OFF_UPDATED_ON_HOST) {
        print_gap(row, timed, out);
        print_recipes(row, any_recipes, out);
    } else if (timed) {
        fputs(" Its slice of the update takes the host ", out);
        print_times(row->host_s, out);
        fputc('.', out);
    }
    if (off_fate_of(row->reason) != OFF_KEPT && row->reason != OFF_MOVED_IDLE && row->stall_s > 0)
        fprintf(out, " Stalls: %s in all.", off_duration(row->stall_s).text);
}

/* ", where * is 0-7, 9", for the modules that the pattern's star stands for. */
static void print_numbers(const off_fate_row *row, const char *pattern, FILE *out) {
    bool several = pattern && strchr(pattern, '*') != strrchr(pattern, '*');
    const char *opening = several ? ", where the first * is " : ", where * is ";
    const off_ranked *next = row->numbers, *end = next + row->count;
    for (int run = 0; next < end && next->key >= 0; run++) {
        if (run == MOST_RUNS) {
            fputs(" and more", out);
            return;
        }
        double first = next->key, last = first;
        for (; next < end && next->key <= last + 1; next++)
            last = next->key;
        fprintf(out, "%s%.0f", run ? ", " : opening, first);
        if (last > first)
            fprintf(out, "&#8211;%.0f", last);
    }
}

static void print_row(const off_fate_row *row, const char *pattern, bool timed, bool any_recipes, FILE *out) {
    off_fate fate = off_fate_of(row->reason);
    fprintf(out, "<tr><td><i class=\"%s\"></i>%s", fate_classes[fate], fate_names[fate]);
    for (int tier = 0; fate == OFF_MOVED && tier < OFF_TIERS; tier++)
        if (row->tiers[tier])
            fprintf(out, " %s %s", tier && row->tiers[0] ? "or" : "to", off_tier_names[tier]);
    fprintf(out, "</td><td>%s of %s <small>%d tensor%s", off_size(row->bytes).text, off_part_names[row->kind],
            row->count, row->count == 1 ? "" : "s");
    print_numbers(row, pattern, out);
    fputs("</small></td><td>", out);
    print_why(row, timed, any_recipes, out);
    fputs("</td></tr>\n", out);
}

/* The largest group fills the bar, and starts unfolded. */
static void open_group(const off_fate_group *group, const off_fate_group *largest, FILE *out) {
    fprintf(out, "<details class=\"module\"%s><summary><span>", group == largest ? " open=\"\"" : "");
    if (group->pattern && *group->pattern)
        fprintf(out, "<code>%s</code>", off_html(group->pattern).text);
    else
        fputs(group->pattern ? "the model itself" : "all the smaller modules", out);
    fprintf(out, " <small>%s</small></span><span class=\"size\">%s</span><span class=\"bar\">",
            off_html(group->class_name).text, off_size(group->total_bytes).text);
    for (int fate = 0; fate < OFF_FATES; fate++)
        if (group->bytes[fate])
            fprintf(out, "<i class=\"%s\" style=\"width:%.2f%%\" title=\"%s %s\"></i>", fate_classes[fate],
                    off_percent((double)group->bytes[fate], (double)largest->total_bytes),
                    off_size(group->bytes[fate]).text, fate_names[fate]);
    fputs("</span></summary><table>\n", out);
}

static void print_legend(const off_fates *fates, FILE *out) {
    fputs("<h2>What happens to each module's tensors</h2>\n<p class=\"legend\">", out);
    for (int fate = 0; fate < OFF_FATES; fate++) {
        int64_t bytes = 0;
        for (size_t g = 0; g < fates->groups.count; g++)
            bytes += fates->groups.items[g].bytes[fate];
        char name[64];
        snprintf(name, sizeof name, "%s %s", off_size(bytes).text, fate_names[fate]);
        if (bytes)
            off_print_key(fate_classes[fate], name, out);
    }
    fputs("</p>\n", out);
}

static void print_fates(const off_fates *fates, bool timed, FILE *out) {
    const off_fate_row *rows = fates->rows.items;
    size_t count = fates->rows.count;
    const off_fate_group *largest = fates->groups.items;
    bool any_recipes = false;
    print_legend(fates, out);
    for (size_t r = 0; r < count; r++) {
        const off_fate_group *group = &fates->groups.items[rows[r].group];
        largest = group->total_bytes > largest->total_bytes ? group : largest;
        any_recipes |= rows[r].recipe_count > 0;
    }
    for (size_t r = 0; r < count; r++) {
        const off_fate_group *group = &fates->groups.items[rows[r].group];
        if (r == 0 || rows[r - 1].group != rows[r].group)
            open_group(group, largest, out);
        print_row(&rows[r], group->pattern, timed, any_recipes, out);
        if (r + 1 == count || rows[r + 1].group != rows[r].group)
            fputs("</table></details>\n", out);
    }
    fputs(
        "<p class=\"quiet\">Times are for one tensor: its longest gap between two uses, and copies that have the link "
        "to themselves. A recipe is the calls that compute an activation again. A policy may have other reasons.</p>\n",
        out);
}

/* The plan has no buffers for the state that stays on the host. */
static void print_host_state(const off_subject *subject, FILE *out) {
    int64_t bytes = subject->plan->host_state_bytes;
    fprintf(out, "<p>The host also keeps %s of optimizer state and master weights", off_size(bytes).text);
    if (subject->after.profile) {
        const off_link *link = &subject->after.profile->links[OFF_TIER_HOST];
        fprintf(out, ", which would take %s to copy in and back out",
                off_duration(off_copy_s(link, OFF_IN, bytes) + off_copy_s(link, OFF_OUT, bytes)).text);
    } else {
        fputs(", which no chart here includes", out);
    }
    fputs(".</p>\n", out);
}

bool off_print_modules(const off_subject *subject, FILE *out) {
    off_fates fates;
    bool found = off_fates_find(subject, &fates);
    if (found)
        print_fates(&fates, subject->after.profile != NULL, out);
    if (subject->plan->host_state_bytes)
        print_host_state(subject, out);
    off_fates_free(&fates);
    return found;
}
