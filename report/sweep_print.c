/* A sweep for a terminal, and for programs. */
#include "base/size.h"
#include "report/sweep.h"
#include "report/text.h"

#include <math.h>
#include <string.h>

#define CHART_ROWS 8
#define CHART_COLUMNS 64

void off_sweep_print_links(const off_sweep *sweep, FILE *out) {
    const char *separator = "";
    for (int tier = 0; tier < OFF_TIERS; tier++) {
        const double *bytes_per_s = sweep->profile->links[tier].bytes_per_s;
        if (!(bytes_per_s[OFF_OUT] > 0))
            continue;
        fprintf(out, "%s%s %.3g GB/s out and %.3g in", separator, off_tier_names[tier], bytes_per_s[OFF_OUT] / 1e9,
                bytes_per_s[OFF_IN] / 1e9);
        if (tier == OFF_TIER_HOST)
            fprintf(out, ", for at most %s", off_size(sweep->host_limit_bytes).text);
        separator = "; ";
    }
}

static void print_setting(const off_sweep *sweep, FILE *out) {
    fprintf(out, "Policy  %s\nPlain   a peak of %s and a step of %s on %s\nLinks   ", off_plain(sweep->policy).text,
            off_size(sweep->plain_peak_bytes).text, off_duration(sweep->plain_step_s).text,
            off_device_names[sweep->profile->step.device]);
    off_sweep_print_links(sweep, out);
    fputc('\n', out);
}

static void print_table(const off_sweep *sweep, FILE *out) {
    fprintf(out, "\n%9s %6s %9s %7s %12s %9s %9s %11s\n", "Limit", "Share", "Step", "Slower", "Lower bound", "Out",
            "In", "Recomputed");
    for (int p = sweep->count - 1; p >= 0; p--) {
        const off_sweep_point *point = &sweep->points[p];
        const char *mark = off_sweep_mark(sweep, p);
        fprintf(out, "%9s %5.0f%% %9s %6.1f%% %12s %9s %9s %11s%s%s\n", off_size_up(point->limit_bytes).text,
                off_percent((double)point->limit_bytes, (double)sweep->plain_peak_bytes),
                off_duration(point->step_s).text, off_percent(point->step_s - sweep->plain_step_s, sweep->plain_step_s),
                off_duration(point->lower_bound_s).text, off_size(point->action_bytes[OFF_STORE]).text,
                off_size(point->action_bytes[OFF_FETCH]).text, off_size(point->action_bytes[OFF_RECOMPUTE]).text,
                *mark ? "  <- " : "", mark);
    }
}

static int column_of(const off_sweep *sweep, int point) {
    double least = (double)sweep->points[0].limit_bytes, most = (double)sweep->points[sweep->count - 1].limit_bytes;
    return (int)lround(off_percent((double)sweep->points[point].limit_bytes - least, most - least) / 100 *
                       (CHART_COLUMNS - 1));
}

/* Each column has the plan of the nearest limit below it, which is the best known to fit there. */
static void print_chart_row(const off_sweep *sweep, double level_s, FILE *out) {
    for (int column = 0, p = 0; column < CHART_COLUMNS; column++) {
        while (column && p + 1 < sweep->count && column_of(sweep, p + 1) <= column)
            p++;
        fputc(sweep->points[p].lower_bound_s >= level_s ? '#' : sweep->points[p].step_s >= level_s ? '+' : ' ', out);
    }
}

static void print_chart(const off_sweep *sweep, FILE *out) {
    double least_s = sweep->plain_step_s, most_s = (1 + 4 * OFF_COSTLESS_SHARE) * sweep->plain_step_s;
    for (int p = 0; p < sweep->count; p++) {
        least_s = fmin(least_s, sweep->points[p].step_s);
        most_s = fmax(most_s, sweep->points[p].step_s);
    }
    double row_s = (most_s - least_s) / (CHART_ROWS - 1);
    fputs("\nStep by limit: # up to the lower bound, + up to the plan\n", out);
    for (int row = CHART_ROWS - 1; row >= 0; row--) {
        fprintf(out, "%9s |", off_duration(least_s + row * row_s).text);
        print_chart_row(sweep, least_s + (row - 0.5) * row_s, out);
        fputs("|\n", out);
    }
    char marks[CHART_COLUMNS + 1] = {0};
    memset(marks, '-', CHART_COLUMNS);
    marks[0] = 'S';
    if (sweep->costless >= 0)
        marks[column_of(sweep, sweep->costless)] = 'N';
    fprintf(out, "%9s +%s+\n%9s  %-*s%*s\n", "", marks, "", CHART_COLUMNS / 2,
            off_size_up(sweep->points[0].limit_bytes).text, CHART_COLUMNS / 2,
            off_size_up(sweep->points[sweep->count - 1].limit_bytes).text);
}

void off_sweep_print(const off_sweep *sweep, FILE *out) {
    print_setting(sweep, out);
    print_table(sweep, out);
    if (sweep->count > 1)
        print_chart(sweep, out);
    fprintf(out, "\nS  The smallest limit is %s: --limit min\n", off_size_up(sweep->points[0].limit_bytes).text);
    if (sweep->costless < 0) {
        fprintf(out, "N  No limit costs nothing: every plan is over %g%% slower\n", 100 * OFF_COSTLESS_SHARE);
        return;
    }
    const off_sweep_point *point = &sweep->points[sweep->costless];
    fprintf(out, "N  The lowest that costs nothing (%g%% at most) is %s: ", 100 * OFF_COSTLESS_SHARE,
            off_size_up(point->limit_bytes).text);
    if (point->percent)
        fprintf(out, "--limit %d%%\n", point->percent);
    else
        fputs("--limit min\n", out);
}

static void print_json_point(const off_sweep_point *point, FILE *out) {
    fprintf(out,
            "{\"limit_bytes\": %lld, \"predicted_peak_bytes\": %lld, \"predicted_step_s\": %.9g, "
            "\"predicted_stall_s\": %.9g, \"lower_bound_s\": %.9g, \"stored_bytes\": %lld, \"fetched_bytes\": %lld, "
            "\"recomputed_bytes\": %lld, \"host_bytes\": %lld, \"disk_bytes\": %lld}",
            (long long)point->limit_bytes, (long long)point->peak_bytes, point->step_s, point->stall_s,
            point->lower_bound_s, (long long)point->action_bytes[OFF_STORE], (long long)point->action_bytes[OFF_FETCH],
            (long long)point->action_bytes[OFF_RECOMPUTE], (long long)point->tier_bytes[OFF_TIER_HOST],
            (long long)point->tier_bytes[OFF_TIER_DISK]);
}

void off_sweep_print_json(const off_sweep *sweep, FILE *out) {
    char costless[24] = "null";
    if (sweep->costless >= 0)
        snprintf(costless, sizeof costless, "%lld", (long long)sweep->points[sweep->costless].limit_bytes);
    fprintf(out,
            "{\n  \"device\": \"%s\",\n  \"policy\": \"%s\",\n  \"host_limit_bytes\": %lld,\n"
            "  \"plain_peak_bytes\": %lld,\n  \"plain_step_s\": %.9g,\n  \"smallest_limit_bytes\": %lld,\n"
            "  \"costless_limit_bytes\": %s,\n  \"points\": [",
            off_device_names[sweep->profile->step.device], off_json(sweep->policy).text,
            (long long)sweep->host_limit_bytes, (long long)sweep->plain_peak_bytes, sweep->plain_step_s,
            (long long)sweep->points[0].limit_bytes, costless);
    for (int p = 0; p < sweep->count; p++) {
        fputs(p ? ",\n    " : "\n    ", out);
        print_json_point(&sweep->points[p], out);
    }
    fputs("\n  ]\n}\n", out);
}
