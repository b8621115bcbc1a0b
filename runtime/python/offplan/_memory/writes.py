"""Makes every write that an operator's schema declares clear the mark, whatever its kernel does.

A mark is cleared by a request for a writable pointer. CUDA's list kernels make none, and a custom kernel need not. So a
kernel of ours, just above the device's, makes the request for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from offplan import _torch
from offplan._torch import operators

# These and the pointwise operators are built on an iterator that asks for writable pointers itself, as the self-test
# confirms. They are the most frequent ones, threads without the GIL call them, and Python cannot pass on the numbers
# that stand for tensors among their arguments.
ITERATED = frozenset({"aten::copy_", "aten::fill_", "aten::zero_", "aten::floor_divide", "aten::floor_divide_"})
# Their schemas declare a write, but they change no values.
BOOKKEEPING = frozenset({"aten::record_stream", "aten::set_", "aten::resize_", "aten::_coalesced_", "aten::set_data"})


def assume(tensors: Iterable[Any]) -> None:
    """Counts the tensors as written, from now."""
    for tensor in tensors:
        if key := _torch.storage_key(tensor):
            if _torch.is_watched(key):
                _torch.unwatch(_torch.storage_of(tensor))
        elif isinstance(tensor, (list, tuple)):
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

        return kernel


def cloning_at_once(proceed: Callable[..., Any]) -> Callable[..., Any]:
    """The script's own copy-on-write copy would renew a mark that a write has cleared, or share a home."""

    def kernel(keys: torch.DispatchKeySet, tensor: Tensor) -> Any:
        clone = proceed(keys, tensor)
        assume((clone, tensor))
        return clone

    return kernel


def needs_watch(operator: Any) -> bool:
    if operator.namespace != "aten":
        return True
    name, tags = operator.name().partition(".")[0], operator.tags
    if torch.Tag.pointwise in tags or torch.Tag.inplace_view in tags or name in ITERATED or name in BOOKKEEPING:
        return False
    return not operators.is_composite(operator)  # Its parts are operators.


class Watcher:
    """One for the process, for good."""

    def __init__(self) -> None:
        self.watches: dict[str, Watch] = {}
        self.built_in = False  # The CPU's own kernels all ask for writable pointers, so only a GPU needs this.
        self.known_count = 0
        self.started = False

    def start(self, on_gpu: bool) -> None:
        if not self.started:
            self.started = True
            operators.on_lookup(self.watch_all)
            operators.register(operators.lazy_clone(), operators.BACKEND_SELECT, cloning_at_once)
        if on_gpu and not self.built_in:
            self.built_in, self.known_count = True, 0
        self.catch_up()

    def catch_up(self) -> None:
        """Finds the operators that an extension has registered and Python has never looked up."""
        count = operators.count()
        if count != self.known_count:
            self.known_count = count
            self.watch_all(None)

    def watch_all(self, name: str | None) -> None:
        for operator, places in operators.mutating(name, self.built_in):
            if needs_watch(operator):
                self.watch(operator, places)

    def watch(self, operator: Any, places: list[int | str]) -> None:
        watch = self.watches.setdefault(operator.name(), Watch())
        watch.places = places  # A custom operator can be defined anew.
        for key in operators.keys_before_kernels(operator):
            if key not in watch.keys:
                watch.keys.add(key)
                operators.register(operator, key, watch.before)


watcher = Watcher()
