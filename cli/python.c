#include "cli/python.h"

#include <stdio.h>
#include <string.h>

#define MAX_FIRST_LINE_WORDS 16

/* The words after a program's "#!", ending in NULL. */
typedef struct first_line {
    char text[PATH_MAX];
    char *words[MAX_FIRST_LINE_WORDS + 1];
} first_line;

static void read_first_line(const char *program, first_line *line) {
    cli_path path;
    FILE *file = cli_find_program(program, &path) ? fopen(path.text, "re") : NULL;
    memset(line, 0, sizeof *line);
    if (!file)
        return;
    char *rest = line->text + 2;
    if (fgets(line->text, sizeof line->text, file) && strncmp(line->text, "#!", 2) == 0)
        for (int w = 0; w < MAX_FIRST_LINE_WORDS; w++)
            line->words[w] = strtok_r(rest, " \t\r\n", &rest);
    fclose(file);
}

/* python, python3, python3.13t and so on. */
static bool is_python(const char *word) {
    const char *name = cli_base_name(word);
    return strncmp(name, "python", 6) == 0 && name[6 + strspn(name + 6, "0123456789.dt")] == '\0';
}

/* Looks past wrappers such as env, nice and `uv run`, but not into a script's own arguments. */
static char *const *find_interpreter(char *const *words) {
    for (; *words; words++) {
        const char *extension = strrchr(*words, '.');
        if (is_python(*words))
            return words;
        if (extension && (strcmp(extension, ".py") == 0 || strcmp(extension, ".sh") == 0))
            break;
    }
    return NULL;
}

/* The first of -I, -E and -S among the interpreter's own options, or 0. */
static char isolating_option(char *const *interpreter) {
    for (char *const *word = interpreter + 1; *word && **word == '-'; word++) {
        if ((*word)[1] == '-' || (*word)[1] == '\0') {
            if (strcmp(*word, "--check-hash-based-pycs") != 0 || !*++word)
                break;
            continue;
        }
        const char *letter = *word + strcspn(*word, "IESWXcm");
        if (*letter == 'I' || *letter == 'E' || *letter == 'S')
            return *letter;
        if (*letter == 'c' || *letter == 'm')
            break;
        if (*letter && !letter[1] && !*++word) /* -W and -X take the next word */
            break;
    }
    return 0;
}

static bool replaces_search_path(char *const *script) {
    if (strcmp(cli_base_name(*script), "env") != 0)
        return false;
    for (script++; *script && (**script == '-' || strchr(*script, '=')); script++)
        if (strncmp(*script, "PYTHONPATH=", 11) == 0 || strcmp(*script, "-i") == 0)
            return true;
    return false;
}

cli_exit cli_check_python(char *const *script) {
    if (replaces_search_path(script))
        return cli_wrong_call("env would replace PYTHONPATH, through which offplan is loaded; put env before %s",
                              cli_program);
    char *const *interpreter = find_interpreter(script);
    if (interpreter && isolating_option(interpreter))
        return cli_wrong_call("python -%c keeps offplan from being loaded through PYTHONPATH; leave that option out",
                              isolating_option(interpreter));
    first_line line;
    read_first_line(*script, &line);
    interpreter = find_interpreter(line.words);
    if (interpreter && isolating_option(interpreter))
        return cli_wrong_call("%s starts with python -%c, which keeps offplan from being loaded through PYTHONPATH; "
                              "give the interpreter yourself, as in `%s SCRIPT`",
                              *script, isolating_option(interpreter), *interpreter);
    return CLI_OK;
}
