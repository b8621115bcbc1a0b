/* The sweep's chart, in a page or in a file of its own. */
#include "base/size.h"
#include "report/sections.h"

#include <math.h>

typedef struct plot {
    const off_sweep *sweep;
    off_axis x, y;
    FILE *out;
} plot;

/* `subject` may be NULL. */
static plot plot_of(const off_sweep *sweep, const off_subject *subject, FILE *out) {
    double least_s = sweep->plain_step_s, most_s = (1 + 4 * OFF_COSTLESS_SHARE) * least_s;
    double least_bytes = (double)sweep->points[0].limit_bytes, most_bytes = (double)sweep->plain_peak_bytes;
    for (const off_sweep_point *point = sweep->points; point < sweep->points + sweep->count; point++) {
        least_s = fmin(least_s, point->lower_bound_s);
        most_s = fmax(most_s, point->step_s);
    }
    if (subject) {
        double predicted_s = subject->plan->predicted_step_s;
        double measured_s =
            subject->measured && subject->measured->step_s > 0 ? subject->measured->step_s : predicted_s;
        least_s = fmin(least_s, fmin(predicted_s, measured_s));
        most_s = fmax(most_s, fmax(predicted_s, measured_s));
        least_bytes = fmin(least_bytes, (double)subject->plan->limit_bytes);
    }
    double margin_s = (most_s - least_s) / 8, margin_bytes = (most_bytes - least_bytes) / 30;
    return (plot){sweep, off_axis_of_bytes(fmax(least_bytes - margin_bytes, 0), most_bytes + margin_bytes),
                  off_axis_of_seconds(fmax(least_s - margin_s, 0), most_s + 2 * margin_s), out};
}

static void print_line(const plot *p, const char *class_name, double from_bytes, double from_s, double to_bytes,
                       double to_s) {
    fprintf(p->out, "<line class=\"%s\" x1=\"%.2f%%\" y1=\"%.2f%%\" x2=\"%.2f%%\" y2=\"%.2f%%\"/>\n", class_name,
            off_chart_x(&p->x, from_bytes), off_chart_y(&p->y, from_s), off_chart_x(&p->x, to_bytes),
            off_chart_y(&p->y, to_s));
}

static void print_dot(const plot *p, const char *class_name, double radius, int64_t limit_bytes, double step_s) {
    fprintf(p->out, "<circle class=\"%s\" cx=\"%.2f%%\" cy=\"%.2f%%\" r=\"%g\"><title>%s at %s</title></circle>\n",
            class_name, off_chart_x(&p->x, fmin((double)limit_bytes, (double)p->sweep->plain_peak_bytes)),
            off_chart_y(&p->y, step_s), radius, off_duration(step_s).text, off_size_up(limit_bytes).text);
}

/* The two marks have a row each, as they may be close. */
static void print_mark(const plot *p, int point) {
    int64_t limit_bytes = p->sweep->points[point].limit_bytes;
    double x = off_chart_x(&p->x, (double)limit_bytes);
    print_line(p, "mark", (double)limit_bytes, p->y.low, (double)limit_bytes, p->y.high);
    fprintf(p->out, "<text class=\"label\" x=\"%.2f%%\" dx=\"%d\" y=\"%d\" text-anchor=\"%s\">%s: %s</text>\n", x,
            x > 50 ? -5 : 5, point ? 29 : 13, x > 50 ? "end" : "start", off_sweep_mark(p->sweep, point),
            off_size_up(limit_bytes).text);
}

static void print_plot(const plot *p) {
    const off_sweep *sweep = p->sweep;
    const off_sweep_point *end = sweep->points + sweep->count;
    off_chart_x_grid(&p->x, true, p->out);
    off_chart_y_grid(&p->y, p->out);
    print_line(p, "plain", p->x.low, sweep->plain_step_s, p->x.high, sweep->plain_step_s);
    for (const off_sweep_point *to = sweep->points + 1, *from = to - 1; to < end; from = to++) {
        print_line(p, "bound", (double)from->limit_bytes, from->lower_bound_s, (double)to->limit_bytes,
                   to->lower_bound_s);
        print_line(p, "step", (double)from->limit_bytes, from->step_s, (double)to->limit_bytes, to->step_s);
    }
    if (sweep->costless > 0)
        print_mark(p, sweep->costless);
    print_mark(p, 0);
    for (const off_sweep_point *point = sweep->points; point < end; point++)
        print_dot(p, "step", 3, point->limit_bytes, point->step_s);
}

static void print_table(const off_sweep *sweep, FILE *out) {
    fputs("<details class=\"more\"><summary>The figures</summary><div class=\"wide\"><table class=\"figures\">\n"
          "<tr><th>Limit</th><th>Share</th><th>Step</th><th>Lower bound</th><th>Stalls</th><th>Out</th><th>In</th>"
          "<th>Recomputed</th><th></th></tr>\n",
          out);
    for (int p = sweep->count - 1; p >= 0; p--) {
        const off_sweep_point *point = &sweep->points[p];
        fprintf(out, "<tr><td>%s</td><td>%.0f%%</td>", off_size_up(point->limit_bytes).text,
                off_percent((double)point->limit_bytes, (double)sweep->plain_peak_bytes));
        const double times_s[] = {point->step_s, point->lower_bound_s, point->stall_s};
        const off_action_kind kinds[] = {OFF_STORE, OFF_FETCH, OFF_RECOMPUTE};
        for (size_t t = 0; t < OFF_COUNT(times_s); t++)
            fprintf(out, "<td>%s</td>", off_duration(times_s[t]).text);
        for (size_t k = 0; k < OFF_COUNT(kinds); k++)
            fprintf(out, "<td>%s</td>", off_size(point->action_bytes[kinds[k]]).text);
        fprintf(out, "<td>%s</td></tr>\n", off_sweep_mark(sweep, p));
    }
    fputs("</table></div></details>\n", out);
}

void off_print_sweep(const off_page *page, FILE *out) {
    const off_plan *plan = page->subject->plan;
    const off_measured *measured = page->subject->measured;
    bool timed = measured && measured->step_s > 0;
    plot p = plot_of(page->sweep, page->subject, out);
    fputs("<h2>Step time against limit</h2>\n<p class=\"legend\">", out);
    off_print_key("step line", "predicted", out);
    off_print_key("bound line", "lower bound", out);
    off_print_key("plain line", "plain step", out);
    off_print_key("chosen dot", "this plan", out);
    if (timed)
        off_print_key("measured dot", "measured", out);
    fputs("</p>\n<div class=\"plot sweep\"><svg role=\"img\" aria-label=\"Step time against limit\">\n", out);
    print_plot(&p);
    print_dot(&p, "chosen", 7, plan->limit_bytes, plan->predicted_step_s);
    if (timed)
        print_dot(&p, "measured", 4, plan->limit_bytes, measured->step_s);
    fprintf(out, "</svg></div>\n<p class=\"quiet\">Policy <code>%s</code>; ", off_html(page->sweep->policy).text);
    off_sweep_print_links(page->sweep, out);
    fprintf(out, ". A limit costs nothing if its step is at most %g%% longer than the plain one%s.</p>\n",
            100 * OFF_COSTLESS_SHARE, page->sweep->costless < 0 ? ", which none is" : "");
    print_table(page->sweep, out);
}

static bool print_file(const void *what, FILE *out) {
    static const char *const keys[][2] = {{"step", "predicted"}, {"bound", "lower bound"}, {"plain", "plain step"}};
    plot p = plot_of(what, NULL, out);
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"440\" viewBox=\"0 0 760 440\">\n"
            "<title>Step time against limit: %s</title>\n<style>\n%s</style>\n"
            "<rect class=\"paper\" width=\"100%%\" height=\"100%%\"/>\n"
            "<text class=\"heading\" x=\"70\" y=\"28\">Step time against limit</text>\n",
            off_html(p.sweep->profile->command).text, off_chart_css);
    for (int k = 0, x = 400; k < (int)OFF_COUNT(keys); k++, x += 115)
        fprintf(out, "<line class=\"%s\" x1=\"%d\" x2=\"%d\" y1=\"24\" y2=\"24\"/><text x=\"%d\" y=\"28\">%s</text>\n",
                keys[k][0], x, x + 22, x + 28, keys[k][1]);
    fputs("<svg x=\"70\" y=\"44\" width=\"660\" height=\"340\" overflow=\"visible\">\n", out);
    print_plot(&p);
    fprintf(out, "</svg>\n<text x=\"70\" y=\"426\">Policy %s; ", off_html(p.sweep->policy).text);
    off_sweep_print_links(p.sweep, out);
    fputs("</text>\n</svg>\n", out);
    return true;
}

offrt_status off_sweep_write_svg(const off_sweep *sweep, const char *path, offrt_error *err) {
    return off_print_to_file(path, print_file, sweep, err);
}
