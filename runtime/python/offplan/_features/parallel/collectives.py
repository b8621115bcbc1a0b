"""Keeps in place whatever a collective may still be reading or writing, on gloo's threads or on NCCL's streams.

A storage stays from the launch until the script has waited. On a GPU that wait orders the script's stream after the
collective, and every copy follows the script's streams.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._memory import exports
from offplan._step.run import Run
from offplan._torch import leaves, patches
from offplan._torch.patches import Function

CLAIM = "_offplan_claim"


def large_tensors(values: object) -> list[Tensor]:
    tensors = (_torch.local(value) for value in leaves(values) if isinstance(value, Tensor))
    return [t for t in tensors if type(t) in _torch.PLAIN_TYPES and _torch.storage_key(t) and not _torch.is_small(t)]


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those of its storage."""
    return vars(_torch.storage_of(tensor))


class Claim:
    """Storages stay where they are for as long as this lives, even those that become buffers only later."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        for storage in map(_torch.storage_of, tensors):
            exports.pin(storage, self)
            # Otherwise another thread would clear the mark, at any moment, and PyTorch would ignore `record_stream`.
            if _torch.has_our_mark(storage):
                _torch.unwatch(storage)


class Collectives:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.pending: dict[int, tuple[Any, list[Claim]]] = {}  # By the id of the Work, which is None once complete.
        self.batch: list[Claim] | None = None  # Of collectives that will be launched together.
        self.lasting: list[Claim] = []  # Of calls that return no Work, and so never say when they are done.

    def attach(self) -> None:
        own = self.run.patches
        own.apply(
            {
                patches.LAUNCH_COLLECTIVE: self.launching,
                patches.START_BATCH: own.around(None, self.batch_started),
                patches.END_BATCH: self.ending_batch,
                patches.AWAIT_WORK: own.around(None, self.waited),
            }
        )

    def attach_functional(self) -> None:
        own = self.run.patches
        waiting = own.around(None, self.result_waited)
        own.apply({patches.LAUNCH_FUNCTIONAL: self.launching_functional, patches.AWAIT_FUNCTIONAL: waiting})

    def claim(self, args: object, kwargs: dict[str, object]) -> Claim | None:
        tensors = large_tensors((args, list(kwargs.values()))) if self.run.patches.active() else []
        ticker = self.run.ticker
        if not tensors or ticker is None:
            return Claim(tensors) if tensors else None
        with ticker.lock:
            buffers = ticker.buffers.find_all(tensors)
            if ticker.attends() and any(buffer.away for buffer in buffers):
                ticker.call(_native.bring_in, ticker.engine, buffers, 0)
            elif buffers:
                self.note_stream()
            return Claim(tensors)

    def note_stream(self) -> None:
        if self.run.ticker is not None:
            self.run.ticker.follow_stream()

    def launching(self, original: Function) -> Function:
        def launch(*args: Any, **kwargs: Any) -> Any:
            self.let_go_of_completed()
            claim = self.claim(args, kwargs)
            work = original(*args, **kwargs)
            if claim is not None and self.batch is not None:
                self.batch.append(claim)
            elif claim is not None and isinstance(work, torch.distributed.Work):
                self.pending[id(work)] = work, [claim]
            elif claim is not None and work is not None:  # With no result, it has run on the current stream.
                self.lasting.append(claim)
            return work

        return launch

    def batch_started(self, _group: object) -> None:
        self.batch = []

    def ending_batch(self, original: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            claims, self.batch = self.batch, None
            work = original(*args, **kwargs)
            if claims and work is not None:
                self.pending[id(work)] = work, claims
            return work

        return end

    def waited(self, work: object) -> None:
        if id(work) in self.pending:
            self.note_stream()
            self.pending.pop(id(work), None)

    def let_go_of_completed(self) -> None:
        """A Work keeps its tensors alive. The claims remain, so that what moves does not depend on timing."""
        for key, (work, claims) in list(self.pending.items()):
            if work is not None and work.is_completed():
                self.pending[key] = None, claims

    def after_step(self) -> None:
        """For collectives that the script follows by their futures, or not at all."""
        self.let_go_of_completed()
        for key, (work, _) in list(self.pending.items()):
            if work is None:
                self.pending.pop(key, None)

    def launching_functional(self, original: Function) -> Function:
        """These have no Work. They are awaited by their results, which the collective keeps alive."""

        def launch(*args: Any, **kwargs: Any) -> Any:
            claim = self.claim(args, kwargs)
            result = original(*args, **kwargs)
            for tensor in leaves(result) if claim is not None else ():
                if type(tensor) in _torch.PLAIN_TYPES and isinstance(tensor, Tensor):
                    attributes_of(tensor)[CLAIM] = claim
            return result

        return launch

    def result_waited(self, results: object = None) -> None:
        for tensor in leaves(results):
            plain = type(tensor) in _torch.PLAIN_TYPES and _torch.storage_key(tensor)
            if plain and isinstance(tensor, Tensor) and CLAIM in attributes_of(tensor):
                self.note_stream()
                attributes_of(tensor).pop(CLAIM, None)
