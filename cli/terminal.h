/* A script that is killed cannot put the terminal back as it found it, so we do. */
#ifndef CLI_TERMINAL_H
#define CLI_TERMINAL_H

#include <termios.h>

typedef struct cli_terminal {
    int fd; /* -1 unless we are in a terminal's foreground */
    struct termios modes;
} cli_terminal;

cli_terminal cli_terminal_save(void);
void cli_terminal_restore(const cli_terminal *terminal);

#endif
