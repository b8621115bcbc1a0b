/* The page's frame and its headline figures. */
#include "base/size.h"
#include "report/ranks.h"
#include "report/sections.h"

#include <math.h>

const char *const off_part_classes[OFF_PARTS] = {"activation", "parameter", "gradient", "state", "temporary", "base"};

off_axis off_time_axis(const off_subject *subject, bool timed) {
    const off_course *courses[] = {&subject->before.course, &subject->after.course, off_measured_course(subject)};
    double high = 0;
    for (size_t c = 0; c < OFF_COUNT(courses); c++)
        if (courses[c] && courses[c]->timed == timed)
            high = fmax(high, courses[c]->step_s);
    return timed ? off_axis_of_seconds(0, high) : off_axis_of_ticks(high);
}

void off_print_key(const char *class_name, const char *name, FILE *out) {
    fprintf(out, "<span><i class=\"%s\"></i>%s</span>", class_name, name);
}

/* The policy forbids whatever the page does not use, in case some text should ever get past the escaping. */
static void print_head(const off_page *page, FILE *out) {
    fprintf(out,
            "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\"/>\n"
            "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"/>\n"
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\"/>\n"
            "<title>%s - offplan</title>\n<style>\n%s%s</style>\n</head>\n",
            off_html(page->title).text, off_chart_css, off_page_css);
}

static void print_header(const off_page *page, FILE *out) {
    const off_plan *plan = page->subject->plan;
    const off_profile *profile = page->subject->after.profile;
    fprintf(out, "<h1>%s <small>at a limit of %s</small></h1>\n<p class=\"quiet\">", off_html(page->title).text,
            off_size_up(plan->limit_bytes).text);
    if (profile)
        fprintf(out, "<code>%s</code> &#183; <bdi>%s</bdi> &#183; <bdi>%s</bdi>", off_html(profile->command).text,
                off_html(profile->device_name).text, off_html(profile->framework).text);
    else
        fputs(off_device_names[plan->step.device], out);
    fprintf(out, " &#183; policy <code>%s</code> &#183; %d buffers, %d ticks</p>\n", off_html(plan->policy).text,
            plan->step.buffer_count, plan->step.tick_count);
    if (page->note)
        fprintf(out, "<p class=\"note\">%s</p>\n", off_html(page->note).text);
    if (!profile)
        fputs(
            "<p class=\"note\">A plan holds no times for its ticks and copies. For the predicted lanes, the sweep and "
            "fuller reasons, give <code>offplan report</code> the profile too.</p>\n",
            out);
    else if (fabs(page->subject->after.course.step_s - plan->predicted_step_s) > 0.03 * plan->predicted_step_s)
        fprintf(out,
                "<p class=\"note\">With this profile's times and links the step takes %s, which the charts show. The "
                "figures just below are the plan's own.</p>\n",
                off_duration(page->subject->after.course.step_s).text);
}

static void open_tile(const char *name, const char *figure, FILE *out) {
    fprintf(out, "<div><h3>%s</h3><b>%s</b>", name, figure);
}

static void print_measured(const char *figure, double measured, double predicted, FILE *out) {
    fprintf(out, "<p class=\"real\">measured %s, %+.0f%%</p>", figure, off_percent(measured - predicted, predicted));
}

static void print_predictions(const off_plan *plan, const off_measured *measured, FILE *out) {
    open_tile("Predicted peak", off_size(plan->predicted_peak_bytes).text, out);
    fprintf(out, "<p>%.0f%% of the plain %s</p>",
            off_percent((double)plan->predicted_peak_bytes, (double)plan->plain_peak_bytes),
            off_size(plan->plain_peak_bytes).text);
    if (measured)
        print_measured(off_size(measured->peak_bytes).text, (double)measured->peak_bytes,
                       (double)plan->predicted_peak_bytes, out);
    fputs("</div>\n", out);
    open_tile("Predicted step", off_duration(plan->predicted_step_s).text, out);
    fprintf(out, "<p>%.2f &#215; the plain %s</p>", off_percent(plan->predicted_step_s, plan->plain_step_s) / 100,
            off_duration(plan->plain_step_s).text);
    if (measured && measured->step_s > 0)
        print_measured(off_duration(measured->step_s).text, measured->step_s, plan->predicted_step_s, out);
    fputs("</div>\n", out);
    open_tile("Lower bound", off_duration(plan->lower_bound_s).text, out);
    fprintf(out, "<p>the plan is %.1f%% above it</p><p>with %s of stalls</p></div>\n",
            fmax(off_percent(plan->predicted_step_s - plan->lower_bound_s, plan->lower_bound_s), 0),
            off_duration(plan->predicted_stall_s).text);
}

static void print_work(const off_subject *subject, FILE *out) {
    const off_plan *plan = subject->plan;
    int64_t bytes[OFF_ACTION_KINDS];
    off_sum_actions(plan, bytes);
    open_tile("Stored each step", off_size(bytes[OFF_STORE]).text, out);
    fprintf(out, "<p>and %s fetched</p>", off_size(bytes[OFF_FETCH]).text);
    for (int tier = 0; tier < OFF_TIERS; tier++)
        if (plan->tier_bytes[tier])
            fprintf(out, "<p>%s of %s</p>",
                    off_size(plan->tier_bytes[tier] + (tier == OFF_TIER_HOST ? plan->host_state_bytes : 0)).text,
                    tier == OFF_TIER_HOST ? "host memory" : "disk");
    fputs("</div>\n", out);
    open_tile("Recomputed each step", off_size(bytes[OFF_RECOMPUTE]).text, out);
    if (bytes[OFF_RECOMPUTE] && subject->after.course.timed)
        fprintf(out, "<p>in %s</p>",
                off_duration(off_course_total_s(&subject->after.course, OFF_RECOMPUTE, OFF_NO_TIER)).text);
    fputs("</div>\n", out);
}

static bool print_page(const void *what, FILE *out) {
    const off_page *page = what;
    const off_subject *subject = page->subject;
    print_head(page, out);
    fputs("<body>\n", out);
    print_header(page, out);
    fputs("<div class=\"tiles\">\n", out);
    print_predictions(subject->plan, subject->measured, out);
    print_work(subject, out);
    fputs("</div>\n", out);
    if (subject->measured && subject->measured->steps_off_plan)
        fprintf(out, "<p class=\"note\">%lld of the run's %lld steps left the plan, and count in its mean.</p>\n",
                (long long)subject->measured->steps_off_plan, (long long)subject->measured->steps);
    off_print_ranks(subject->before.profile, page->ranks, page->rank_count, out);
    off_print_memory(subject, out);
    off_print_lanes(subject, out);
    if (page->sweep)
        off_print_sweep(page, out);
    bool printed = off_print_modules(subject, out);
    fputs("<p class=\"quiet\">Made by offplan " OFF_VERSION
          ". A figure is simulated unless it is called measured.</p>\n"
          "</body>\n</html>\n",
          out);
    return printed;
}

offrt_status off_page_write(const off_page *page, const char *path, offrt_error *err) {
    return off_print_to_file(path, print_page, page, err);
}
