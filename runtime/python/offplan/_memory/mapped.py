"""Weights that a loader has mapped from a file instead of reading them, as safetensors and `torch.load(mmap=True)` do.

Their pages count as resident once touched, and for good once written. A private mapping is the script's own copy, so
its data can move like any other, and so can that of one which is read-only. One that writes to its file must stay.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

from offplan import _native
from offplan._torch import patches

# A mapping this large that is private and writable holds data, not a library's variables.
LARGE_BYTES = 16 << 20
# Looking for pages to unmap takes time for every page of a file, so it waits until there may be this much to gain.
GROWTH_BYTES = 2 << 20

_absorbed_files: set[bytes] = set()
_least_base_bytes = 0  # Resident outside the heap, since pages were last unmapped.


def _file_mappings(access: bytes = b" rw-p ") -> Iterator[tuple[range, bytes]]:
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if access in line and b"/" in line]
    for line in lines:
        yield range(*(int(bound, 16) for bound in line.split()[0].split(b"-"))), line[line.index(b"/") : -1]


def _read_only_mappings() -> Iterator[tuple[range, bytes]]:
    """Not of shared memory, which is there for another process to write to."""
    return ((mapping, path) for mapping, path in _file_mappings(b" r--") if not path.startswith((b"/dev/", b"/memfd:")))


def is_own_file(address: int, size: int) -> bool:
    """The caller goes on to copy such a weight."""
    for mapping, path in itertools.chain(_file_mappings(), _read_only_mappings()):
        if address in mapping and address + size - 1 in mapping:
            _absorbed_files.add(path)
            return True
    return False


def drop_absorbed_files() -> None:
    """Takes the files whose weights have been copied out of the page cache, where nothing will read them again."""
    while _absorbed_files:
        path = _absorbed_files.pop()
        if os.path.isfile(path):  # It may have been deleted, or be a device.
            with contextlib.suppress(OSError), open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def release_read_pages() -> None:
    """A loader that converts weights leaves the pages that it has read mapped until it is done with the whole file."""
    large = [(mapping, path) for mapping, path in _file_mappings() if len(mapping) >= LARGE_BYTES]
    for mapping, _ in large:
        _native.page_out(mapping.start, len(mapping))
    if large:
        _unmap_the_rest(large)


def _unmap_the_rest(mappings: list[tuple[range, bytes]]) -> None:
    """The kernel pages out nothing that another process has mapped too, as the other ranks of a job have, nor what
    belongs to another user. A library's own threads may write to it at any time."""
    global _least_base_bytes
    base_bytes = _native.heap_usage()[1]
    _least_base_bytes = min(_least_base_bytes, base_bytes)
    if base_bytes < _least_base_bytes + GROWTH_BYTES:
        return
    programs = {path for _, path in _file_mappings(b" r-xp ")}

    def unmap(is_alone: bool) -> None:
        for mapping, path in mappings if is_alone else ():
            if path not in programs:
                _native.unmap_unchanged(mapping.start, len(mapping))

    _native.alone(unmap, False)
    _least_base_bytes = _native.heap_usage()[1]


def _write_archive(begin: Callable[..., None], writer: object, path: object) -> None:
    _native.leave_file(path)
    begin(writer, path)


def watch_writers() -> None:
    """For good. `torch.save` opens its file in C++."""
    _native.watch_writers()
    patches.for_good.apply({patches.WRITE_ARCHIVE: patches.for_good.instead(_write_archive)})
