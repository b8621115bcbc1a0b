"""Makes every write that an operator's schema declares clear the mark, whatever its kernel does.

A mark is cleared by a request for a writable pointer. CUDA's list kernels make none, and a custom kernel need not. So a
kernel of ours, just above the device's, makes the request for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from offplan._torch import operators as _private_operators
from offplan._torch import tensors as _private

# These and the pointwise operators are built on an iterator that asks for writable pointers itself, as the self-test
# confirms. They are the most frequent ones, threads without the GIL call them, and Python cannot pass on the numbers
# that stand for tensors among their arguments.
ITERATED = frozenset({"aten::copy_", "aten::fill_", "aten::zero_", "aten::floor_divide", "aten::floor_divide_"})
# Their schemas declare a write, but they change no values.
BOOKKEEPING = frozenset({"aten::record_stream", "aten::set_", "aten::resize_", "aten::_coalesced_", "aten::set_data"})


def assume(tensors: Iterable[object]) -> None:
    """Counts the tensors as written, from now."""
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            _private.unwatch_tensor(tensor)
        elif isinstance(tensor, list | tuple):
            assume(tensor)


class Watch:
    """Stands before one operator's kernels."""

    def __init__(self) -> None:
        self.keys: set[str] = set()  # The dispatch keys at which it is registered.
        self.places: list[int | str] = []  # Of the written arguments: a position, or a keyword.

    def before(self, proceed: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            # Trailing arguments that have their defaults are left out.
            assume(kwargs.get(at) if isinstance(at, str) else args[at : at + 1] for at in self.places)
            return proceed(keys, *args, **kwargs)

        _private.never_compile(kernel)
        return kernel


def needs_watch(operator: Any) -> bool:
    if operator.namespace != "aten":
        return True
    name, tags = operator.name().partition(".")[0], operator.tags
    if torch.Tag.pointwise in tags or torch.Tag.inplace_view in tags or name in ITERATED or name in BOOKKEEPING:
        return False
    return not _private_operators.is_composite(operator)  # Its parts are operators.


class Watcher:
    """One for the process, for good: the dispatcher cannot be changed back while other threads use it."""

    def __init__(self) -> None:
        self.libraries: dict[str, torch.library.Library] = {}
        self.watches: dict[str, Watch] = {}
        self.built_in = False  # The CPU's own kernels all ask for writable pointers, so only a GPU needs this.
        self.known_count = 0
        self.started = False

    def start(self, on_gpu: bool) -> None:
        if not self.started:
            self.started = True
            _private_operators.on_lookup(self.watch_all)
        if on_gpu and not self.built_in:
            self.built_in, self.known_count = True, 0
        self.catch_up()

    def catch_up(self) -> None:
        """Finds the operators that an extension has registered and Python has never looked up."""
        count = _private_operators.count()
        if count != self.known_count:
            self.known_count = count
            self.watch_all(None)

    def watch_all(self, name: str | None) -> None:
        for operator, places in _private_operators.mutating(name, self.built_in):
            if needs_watch(operator):
                self.watch(operator, places)

    def watch(self, operator: Any, places: list[int | str]) -> None:
        watch = self.watches.setdefault(operator.name(), Watch())
        watch.places = places  # A custom operator can be defined anew.
        for key in _private_operators.keys_before_kernels(operator):
            if key not in watch.keys:
                watch.keys.add(key)
                if operator.namespace not in self.libraries:
                    self.libraries[operator.namespace] = torch.library.Library(operator.namespace, "IMPL")
                kernel = watch.before(_private_operators.what_follows(operator, key))
                self.libraries[operator.namespace].impl(operator, kernel, key, with_keyset=True, allow_override=True)


watcher = Watcher()
