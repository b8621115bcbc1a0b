#include "cli/launch.h"

#include "cli/python.h"
#include "cli/quote.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The programs live in the package's bin/, beside _boot/. */
static cli_exit find_boot(cli_path *boot) {
    cli_path package, module;
    if (!realpath("/proc/self/exe", package.text))
        return cli_fail("cannot find this program's own file: %s; mount /proc", strerror(errno));
    for (int level = 0; level < 2 && strchr(package.text, '/'); level++)
        *strrchr(package.text, '/') = '\0';
    CLI_TRY(cli_path_format(boot, "%s/_boot", package.text));
    CLI_TRY(cli_path_format(&module, "%s/sitecustomize.py", boot->text));
    if (access(module.text, R_OK) != 0)
        return cli_fail("cannot read %s: %s; this program works only inside its Python package, so link to it instead "
                        "of copying it, or install offplan again",
                        module.text, strerror(errno));
    if (strchr(boot->text, ':'))
        return cli_fail("%s cannot go on PYTHONPATH, because it holds a colon; install offplan elsewhere", boot->text);
    return CLI_OK;
}

static cli_exit make_search_path(cli_launch *launch) {
    cli_path boot;
    CLI_TRY(find_boot(&boot));
    const char *old = getenv("PYTHONPATH");
    bool extend = old && *old; /* An empty entry would add the working folder. */
    if (asprintf(&launch->search_path, "%s%s%s", boot.text, extend ? ":" : "", extend ? old : "") >= 0)
        return CLI_OK;
    launch->search_path = NULL;
    return cli_fail("out of memory");
}

/* Not Jansson, which takes only UTF-8. Other bytes pass as they are: Python decodes its environment as it decodes file
 * names, so any path comes back the same. */
static void put_string(FILE *json, const char *text) {
    fputc('"', json);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        fprintf(json, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputc('"', json);
}

static void put_text(FILE *json, const char *key, const char *text) {
    fprintf(json, ",\"%s\":%s", key, text ? "" : "null");
    if (text)
        put_string(json, text);
}

static cli_exit put_path(FILE *json, const char *key, const char *path) {
    if (!path) {
        fprintf(json, ",\"%s\":null", key);
        return CLI_OK;
    }
    cli_path absolute;
    CLI_TRY(cli_absolute(path, &absolute));
    put_text(json, key, absolute.text);
    return CLI_OK;
}

/* By name, because wrappers close descriptors. Such a file leaves nothing behind however we end. */
static void put_descriptor(FILE *json, const char *key, int fd) {
    fprintf(json, ",\"%s\":\"/proc/%d/fd/%d\"", key, (int)getpid(), fd);
}

static FILE *begin(cli_launch *launch, size_t *length, const char *mode) {
    *launch = (cli_launch){0};
    FILE *json = open_memstream(&launch->settings, length);
    if (json)
        fprintf(json, "{\"mode\":\"%s\"", mode);
    return json;
}

static cli_exit finish(cli_launch *launch, FILE *json, bool failed) {
    fputc('}', json);
    bool lost = ferror(json);
    lost |= fclose(json) != 0;
    cli_exit status = failed ? CLI_FAILED : lost ? cli_fail("out of memory") : make_search_path(launch);
    if (status != CLI_OK)
        cli_launch_free(launch);
    return status;
}

cli_exit cli_launch_recording(cli_launch *out, const char *output, int steps, int calls, bool run_on,
                              const char *spill_dir, char *const *script, int trail_fd, int meeting_fd) {
    size_t length;
    FILE *json = begin(out, &length, "record");
    if (!json)
        return cli_fail("out of memory");
    fprintf(json, ",\"steps\":%d", steps);
    if (calls)
        fprintf(json, ",\"calls\":%d", calls);
    if (run_on)
        fputs(",\"run_on\":true", json);
    put_text(json, "command", cli_quote_all(script).text);
    put_descriptor(json, "trail", trail_fd);
    put_descriptor(json, "meeting", meeting_fd);
    return finish(out, json, put_path(json, "output", output) || put_path(json, "spill_dir", spill_dir));
}

cli_exit cli_launch_run(cli_launch *out, const char *plan, const char *spill_dir, const char *stats, bool strict) {
    size_t length;
    FILE *json = begin(out, &length, "run");
    if (!json)
        return cli_fail("out of memory");
    fprintf(json, ",\"strict\":%s", strict ? "true" : "false");
    return finish(out, json,
                  put_path(json, "plan", plan) || put_path(json, "spill_dir", spill_dir) ||
                      put_path(json, "stats", stats));
}

static void put_flag(FILE *json, int *count, const char *flag, const char *value) {
    if (!value)
        return;
    fprintf(json, "%s\"%s\",", (*count)++ ? "," : "", flag);
    put_string(json, value);
}

/* Those for the planner, other than the limits. */
static void put_flags(FILE *json, const cli_call *call) {
    int count = call->options[CLI_HOST_UPDATE] != NULL;
    fprintf(json, ",\"flags\":[%s", count ? "\"--host-update\"" : "");
    put_flag(json, &count, "--policy", call->options[CLI_POLICY]);
    put_flag(json, &count, "--master-dtype", call->options[CLI_MASTER_DTYPE]);
    for (size_t s = 0; s < call->setting_count; s++)
        put_flag(json, &count, "--set", call->settings[s]);
    fputc(']', json);
}

cli_exit cli_launch_auto(cli_launch *out, const cli_call *call, int calls, int meeting_fd) {
    const char *const *options = call->options;
    size_t length;
    FILE *json = begin(out, &length, "auto");
    if (!json)
        return cli_fail("out of memory");
    fprintf(json, ",\"strict\":%s,\"json\":%s", options[CLI_STRICT] ? "true" : "false",
            options[CLI_JSON] ? "true" : "false");
    if (calls)
        fprintf(json, ",\"calls\":%d", calls);
    put_text(json, "limit", options[CLI_LIMIT]);
    put_text(json, "host_limit", options[CLI_HOST_LIMIT]);
    put_text(json, "command", cli_quote_all(call->script).text);
    put_flags(json, call);
    put_descriptor(json, "meeting", meeting_fd);
    return finish(out, json,
                  put_path(json, "folder", options[CLI_POLICY] ? "." : NULL) ||
                      put_path(json, "plan", options[CLI_OUTPUT]) || put_path(json, "profile", options[CLI_PROFILE]) ||
                      put_path(json, "spill_dir", options[CLI_SPILL_DIR]) ||
                      put_path(json, "stats", options[CLI_STATS]));
}

cli_exit cli_check_script(char *const *script) {
    cli_path program;
    if (cli_find_program(*script, &program))
        return cli_check_python(script);
    const char *extension = strrchr(*script, '.');
    if (extension && strcmp(extension, ".py") == 0)
        return cli_wrong_call("%s is not a program; name the interpreter too: -- python %s", *script,
                              cli_quote(*script).text);
    if (strchr(*script, '=') && access(*script, F_OK) != 0)
        return cli_wrong_call("%s is not a program; set variables before %s, not after --", *script, cli_program);
    return cli_fail("cannot run %s: no such program%s; check its name and permissions", *script,
                    strchr(*script, '/') ? "" : " on PATH");
}

cli_exit cli_launch_exec(const cli_launch *launch, char *const *script) {
    CLI_TRY(cli_flush_output());
    if (setenv("PYTHONPATH", launch->search_path, 1) == 0 && setenv("OFFPLAN_LAUNCH", launch->settings, 1) == 0)
        execvp(*script, script);
    return cli_fail("cannot run %s: %s", *script, strerror(errno));
}

void cli_launch_free(cli_launch *launch) {
    free(launch->search_path);
    free(launch->settings);
    *launch = (cli_launch){0};
}
