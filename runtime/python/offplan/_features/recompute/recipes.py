"""Dropping an activation, and making it again from what its sources held when it was saved."""

from __future__ import annotations

import weakref

from torch import UntypedStorage

from offplan import _native, _torch
from offplan._features.recompute.calls import Formula
from offplan._memory.buffers import Buffer


class Snapshot:
    """Keeps a buffer's present values, at no cost unless the script writes to it: the storage then has a copy-on-write
    twin, so PyTorch gives the writer new memory and leaves the old to us."""

    def __init__(self, buffer: Buffer) -> None:
        storage = buffer.storage()
        assert storage is not None
        with _torch.unseen():
            self.buffer, self.saved = buffer, _native.Saved(_torch.view(storage))
        self.twin: UntypedStorage | None = None
        if buffer.address:  # It is not dropped.
            self.join()
        self.saved.attach(buffer)
        buffer.snapshot_reference = weakref.ref(self)

    def part(self) -> None:
        """Comes before the buffer's memory is replaced."""
        self.twin = None

    def join(self) -> None:
        self.twin = _torch.twin(self.saved.tensor.untyped_storage())

    def leave_home(self) -> None:
        """The script has written to the buffer while it was away, and its home is about to be reused."""
        if self.twin is not None:
            self.twin = _torch.view(self.twin).clone().untyped_storage()

    def read(self) -> UntypedStorage:
        self.buffer.recompute()  # The engine has seen to this, unless it is out of reach, as in a forked child.
        return self.saved.tensor.untyped_storage() if self.twin is None else self.twin


class Recipe:
    def __init__(self, formula: Formula, snapshots: list[Snapshot]) -> None:
        self.formula, self.snapshots = formula, snapshots
        self.vacancy: UntypedStorage | None = None  # What the activation's tensors are on while it is dropped.
        self.number = 0  # By which a checkpoint knows its values.

    def may_drop(self, buffer: Buffer) -> bool:
        storage, tensors = self.formula.target.holder(), [holder.tensor for holder in buffer.holders()]
        return (
            storage is not None
            and _torch.tensor_count(buffer.key) == len(tensors)
            and not buffer.pinned(storage)
            and all(map(_torch.is_plain, tensors))
        )

    def drop(self, buffer: Buffer) -> bool:
        """The tensors change to a storage without memory. The old one dies in the ordinary way, so whoever has somehow
        kept it can still read it."""
        if self.vacancy is None:
            if not self.may_drop(buffer):
                return False
            vacancy = UntypedStorage(0, device=buffer.registry.device.where)
            _native.repoint(_torch.key_of(vacancy), 0, buffer.size)
            self.vacancy, self.number = vacancy, _native.number_of(buffer.holders()[0].tensor.untyped_storage())
        self.formula.target.storage, self.formula.target.dropped = weakref.ref(self.vacancy), True
        with _torch.unseen():
            for holder in buffer.holders():
                holder.tensor.data = _torch.view(self.vacancy, like=holder.tensor)
        if (snapshot := buffer.snapshot()) is not None:
            snapshot.part()
        visited = buffer.registry.visited
        visited[:] = [storage for storage in visited if _torch.key_of(storage) != buffer.key]
        buffer.switch_to(self.vacancy)
        return True

    def fill(self, buffer: Buffer) -> None:
        if self.vacancy is None:
            return
        key = _torch.key_of(self.vacancy)
        if not _native.peek(key)[0]:
            result = self.formula.evaluate([snapshot.read() for snapshot in self.snapshots], buffer.size)
            buffer.registry.device.share(self.vacancy)
            _native.transplant(key, _torch.key_of(result))
        buffer.follow(self.vacancy)
        if (snapshot := buffer.snapshot()) is not None:
            _torch.watch(self.vacancy)
            snapshot.join()
        _native.set_number(self.vacancy, self.number)
        buffer.written = True
