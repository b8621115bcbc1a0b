#include "cli/terminal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHOW_CURSOR "\033[?25h" /* Progress bars hide it. */

cli_terminal cli_terminal_save(void) {
    cli_terminal terminal = {.fd = STDERR_FILENO};
    while (terminal.fd >= 0 && (tcgetpgrp(terminal.fd) != getpgrp() || tcgetattr(terminal.fd, &terminal.modes) != 0))
        terminal.fd--;
    return terminal;
}

void cli_terminal_restore(const cli_terminal *terminal) {
    if (terminal->fd < 0 || tcgetpgrp(terminal->fd) != getpgrp())
        return;
    tcsetattr(terminal->fd, TCSANOW, &terminal->modes);
    const char *kind = getenv("TERM");
    if (terminal->fd != STDIN_FILENO && kind && strcmp(kind, "dumb") != 0)
        dprintf(terminal->fd, SHOW_CURSOR);
}
