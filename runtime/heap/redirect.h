/* Redirects one loaded library's calls to a function of another, and nobody else's. */
#ifndef OFF_REDIRECT_H
#define OFF_REDIRECT_H

#include <stdbool.h>

/* Rewrites the entries for `symbol` in the offset table of the library whose file name starts with `library`. True if
 * there were some and all were rewritten. Unlike LD_PRELOAD it works in a running process and does not pass to others.
 */
bool off_redirect(const char *library, const char *symbol, void (*replacement)(void));

/* The same in those of the `latest` libraries to be loaded that are linked against that one. Unless those are all
 * there are, it is no failure if none has the symbol. */
bool off_redirect_users(const char *library, long long latest, const char *symbol, void (*replacement)(void));
/* How many have been loaded so far. */
long long off_library_loads(void);

/* Rewrites one function pointer among that library's relocated constants, such as an entry of a virtual table. */
bool off_redirect_entry(const char *library, void (**entry)(void), void (*replacement)(void));

#endif
