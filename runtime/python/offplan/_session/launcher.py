"""How a recorded process has `offprof` end the whole command. cli/trail.h is the other half."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import stat
import sys
import termios
import time
from typing import NoReturn

POLL_S = 0.01
DRAIN_POLLS = 100


def deliver_output() -> None:
    """What the script has printed must get past its buffers, and past a `tee` that is about to be killed with it."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # A script can put anything there.
            stream.flush()  # type: ignore[union-attr]
    libc = ctypes.CDLL(None)
    libc.fflush(ctypes.c_void_p.in_dll(libc, "stdout"))
    for _ in range(DRAIN_POLLS):
        unread = any(map(is_unread_pipe, (1, 2)))
        time.sleep(POLL_S)  # Also after the last read, for the reader to pass that on.
        if not unread:
            break


def is_unread_pipe(descriptor: int) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def die() -> NoReturn:
    while True:
        os.kill(os.getpid(), signal.SIGKILL)


class Launcher:
    """It may be out of sight, as from another container, or gone, and its process id another's."""

    def __init__(self, trail: str | None) -> None:
        self.trail = trail
        self.file: int | None = None  # Closing any descriptor of the trail would drop the lock.

    def is_there(self) -> bool:
        try:
            return self.trail is not None and os.readlink(self.trail).startswith("/memfd:offprof")
        except OSError:
            return False

    def has_recording(self) -> bool:
        if self.trail is None or not self.is_there():
            return False
        with open(self.trail, "rb") as trail:
            return b"recorded\n" in trail

    def note_recording(self) -> None:
        """From here the launcher kills nothing until this process is at rest, has ended or has tried its patience."""
        if self.trail is not None and self.is_there():
            self.file = os.open(self.trail, os.O_RDWR | os.O_APPEND)
            fcntl.lockf(self.file, fcntl.LOCK_SH)
            os.write(self.file, b"recorded\n")

    def ask_to_stop(self, patience_s: float) -> None:
        """A process that is not at rest is waited for until the command has written next to nothing for that long."""
        if self.file is not None:
            os.write(self.file, f"stop {patience_s}\n".encode())

    def rest(self, patience_s: float) -> NoReturn:
        """Waits to be killed. Dying sooner would let a wrapper go on, or kill the ranks that are not yet at rest."""
        try:
            deliver_output()
            self.ask_to_stop(patience_s)
            if self.file is not None:
                fcntl.lockf(self.file, fcntl.LOCK_UN)
                while self.is_there():
                    time.sleep(10 * POLL_S)
        finally:  # No exception, not even Ctrl-C, may unwind the script.
            die()

    def leave(self, patience_s: float) -> None:
        """For a process that is ending by itself. It gets to close its files, and its parent must not see it end."""
        if self.trail is not None and self.file is not None and self.is_there():
            deliver_output()
            self.ask_to_stop(patience_s)
            if not self.trail.startswith(f"/proc/{os.getppid()}/"):
                with contextlib.suppress(PermissionError):
                    os.kill(os.getppid(), signal.SIGSTOP)
