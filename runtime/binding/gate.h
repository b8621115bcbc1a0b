/* Keeps the script's other threads out of PyTorch while buffers move.
 *
 * A kernel works through raw pointers, so its operands must neither move nor be marked under it. It runs beside another
 * thread only after PyTorch, or an extension, has given up the GIL for it. Those libraries' calls for that come here,
 * which shows exactly who is inside, and lets those who would enter wait. Every function needs the GIL. */
#ifndef OFF_GATE_H
#define OFF_GATE_H

#include <stdbool.h>

/* If `is_needed`, closes the gate and waits for the threads that are inside. False if one stays there for long. */
bool off_gate_close(bool is_needed);

/* Opens it, if this thread has closed it and has no hold. */
void off_gate_open(void);

/* These nest. The last release opens it. */
void off_gate_hold(void);
void off_gate_release(void);

/* Returns once no other thread has it closed. */
void off_gate_pass(void);

/* Has this thread count as inside, until it leaves, although it keeps the GIL. False if it is inside already. */
bool off_gate_enter(void);
void off_gate_leave(void);

/* A thread that waits for the ticker's lock is in one of our hooks, where it holds no pointer, and counts as out. */
void off_gate_note_waiting(bool waits);

#endif
