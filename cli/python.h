/* What a command line shows of the Python that it will start. */
#ifndef CLI_PYTHON_H
#define CLI_PYTHON_H

#include "cli/paths.h"

/* Refuses a command that would keep Python from loading our start-up module. */
cli_exit cli_check_python(char *const *script);

#endif
