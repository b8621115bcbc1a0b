"""Keeps in place whatever a collective may still be reading or writing, on gloo's threads or on NCCL's streams.

A storage stays from the launch until the script has waited. On a GPU that wait orders the script's stream after the
collective, and every copy follows the script's streams.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offplan import _native
from offplan._memory import exports as _exports
from offplan._step.operations import leaves
from offplan._torch import parallel as _private_parallel
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._step.hooks import Function, Hooks

CLAIM = "_offplan_claim"


def large_tensors(values: object) -> list[Tensor]:
    tensors = (_private.local(value) for value in leaves(values) if isinstance(value, Tensor))
    return [
        t for t in tensors if type(t) in _private.PLAIN_TYPES and _private.storage_key(t) and not _private.is_small(t)
    ]


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those of its storage."""
    with _private.unseen():
        return vars(tensor.untyped_storage())


class Claim:
    """Storages stay where they are for as long as this lives, even those that become buffers only later."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            with _private.unseen():
                storage = tensor.untyped_storage()
            _exports.pin(storage, self)
            # Otherwise another thread would clear the mark, at any moment, and PyTorch would ignore `record_stream`.
            if _private.has_our_mark(storage):
                _private.unwatch(storage)


class Collectives:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.pending: dict[int, tuple[Any, list[Claim]]] = {}  # By the id of the Work, which is None once complete.
        self.batch: list[Claim] | None = None  # Of collectives that will be launched together.
        for owner in _private_parallel.group_classes():
            for name in _private_parallel.collectives_of(owner):
                hooks.wrap(owner, name, self.launching)
            if _private_parallel.END_BATCH in vars(owner):
                hooks.wrap(owner, _private_parallel.START_BATCH, hooks.around(None, self.batch_started))
                hooks.wrap(owner, _private_parallel.END_BATCH, self.ending_batch)
        hooks.wrap(torch.distributed.Work, "wait", hooks.around(None, self.waited))

    def attach_functional(self, _module: object) -> None:
        for name, operator in _private_parallel.functional_operators():
            if name.startswith("wait_tensor"):
                self.hooks.wrap(operator, _private_parallel.OPERATOR_BODY, self.hooks.around(None, self.result_waited))
            elif not name.startswith("_"):
                self.hooks.wrap(operator, _private_parallel.OPERATOR_BODY, self.launching_functional)

    def claim(self, args: object, kwargs: dict[str, object]) -> Claim | None:
        tensors = large_tensors((args, list(kwargs.values()))) if self.hooks.active() else []
        ticker = self.hooks.session.ticker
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
        """Makes the current stream one of those that copies follow."""
        ticker = self.hooks.session.ticker
        if ticker is not None and ticker.device.gpu >= 0:
            ticker.call(lambda: None)

    def launching(self, original: Function) -> Function:
        def launch(*args: Any, **kwargs: Any) -> Any:
            self.let_go_of_completed()
            claim = self.claim(args, kwargs)
            work = original(*args, **kwargs)
            if claim is not None and self.batch is not None:
                self.batch.append(claim)
            elif claim is not None and work is not None:  # Without a Work, it has run on the current stream.
                self.pending[id(work)] = work, [claim]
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
                if type(tensor) in _private.PLAIN_TYPES and isinstance(tensor, Tensor):
                    attributes_of(tensor)[CLAIM] = claim
            return result

        return launch

    def result_waited(self, results: object = None) -> None:
        for tensor in leaves(results):
            plain = type(tensor) in _private.PLAIN_TYPES and _private.storage_key(tensor)
            if plain and isinstance(tensor, Tensor) and CLAIM in attributes_of(tensor):
                self.note_stream()
                attributes_of(tensor).pop(CLAIM, None)
