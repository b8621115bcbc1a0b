"""Serves the accesses that no tick has foreseen, to a GPU's storage whose home no kernel can reach.

Such a storage is *far* (runtime/binding/far.h). An operator gets a block on loan for its call, and what it has changed
goes back to the home. Whoever may go on using the address gets the block for good. That ends the buffer, and the next
tick that meets the storage starts another.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory import exports
from offplan._memory.addresses import PASSING_USERS, REASON
from offplan._memory.buffers import Buffer
from offplan._memory.registry import Registry
from offplan._torch import operators, patches, seals

PIECE_BYTES = 8 << 20
PINNED_BLOCK = "_offplan_pinned"
SEALED = (
    "offplan has put this weight or gradient where the GPU cannot reach it, and code outside PyTorch's dispatcher has "
    "asked for its address at a point that the plan does not foresee; make that call within the module that owns the "
    "weight or as a custom operator, or generate a plan whose --host-limit lets every weight be pinned"
)
# These only compare addresses, for all of a model's weights in a row.
_COMPARING = """
    accelerate diffusers huggingface_hub lightning lightning_fabric peft pytorch_lightning safetensors transformers trl
    torch._tensor torch.distributed.checkpoint torch.distributed.fsdp torch.nn.modules.rnn
    torch.serialization torch.storage
"""
COMPARING_USERS = tuple(f"{name}." for name in _COMPARING.split())


def is_far(storage: UntypedStorage) -> bool:
    return bool(_torch.address_of(storage) & _native.FAR_BIT)


def buffer_of(storage: UntypedStorage) -> Buffer | None:
    found = (registry.find_key(_torch.key_of(storage)) for registry in list(Registry.living))
    return next((buffer for buffer in found if buffer is not None), None)


def has_twin(buffer: Buffer | None) -> bool:
    """Whether a recipe needs the values at its home. A far storage that is no buffer's is such a twin itself."""
    return buffer is None or buffer.snapshot() is not None


class Loan:
    """While it lasts, the storage and `other` have each other's memory, and no tick moves the buffer."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self.key, self.size = storage, _torch.key_of(storage), storage.nbytes()
        self.buffer = buffer_of(storage)
        self.other: UntypedStorage | None = None
        self.home, self.block = _torch.address_of(storage), 0

    def alias(self, address: int) -> UntypedStorage:
        block = UntypedStorage(0, device=self.storage.device)
        _native.repoint(_torch.key_of(block), address, self.size)
        return block

    def allocate(self, for_good: bool) -> UntypedStorage:
        """What no tick will move again must not take the plan's room, so it is pinned if it can be."""
        with contextlib.suppress(RuntimeError):
            if for_good:
                owner = vars(self.storage)[PINNED_BLOCK] = torch.empty(
                    self.size, dtype=torch.uint8, device="cpu", pin_memory=True
                )
                return self.alias(_torch.address_of(owner.untyped_storage()))
        try:
            lender.is_allocating = True
            return UntypedStorage(self.size, device=self.storage.device)
        finally:
            lender.is_allocating = False

    def begin(self, for_good: bool) -> None:
        if self.buffer is not None:
            self.buffer.on_loan = True
        other = self.allocate(for_good)
        self.block, self.other = _torch.address_of(other), other
        while True:  # A signal handler may have a loan meanwhile, and even keep its block.
            _native.prepare_trade(self.key)
            if not is_far(self.storage):
                return
            for _, piece, values in self.pieces(other):
                piece.copy_(values)
            if _native.trade_memory(self.key, _torch.key_of(other)):
                return

    def pieces(self, block: UntypedStorage) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each part of the block, between its address in the home and the values that are there."""
        whole, carrier = _torch.view(block), UntypedStorage(min(self.size, PIECE_BYTES), device="cpu")
        for start in range(0, self.size, PIECE_BYTES):
            piece = whole[start : start + PIECE_BYTES]
            _native.copy_far(_torch.address_of(carrier), self.home + start, len(piece))
            yield self.home + start, piece, _torch.view(carrier)[: len(piece)]

    def is_as_lent(self) -> bool:
        address, _, size = _native.peek(self.key)
        return (address, size) == (self.block, self.size)

    def repay(self) -> None:
        """Only a comparison proves that nothing was written. The storage keeps a block that cannot go back."""
        _native.prepare_trade(self.key)
        if self.other is None or not self.is_as_lent():
            return
        written = False
        for address, piece, values in self.pieces(self.alias(self.block)):
            if not torch.equal(piece, values.to(piece.device)):
                if self.buffer is None or has_twin(self.buffer):
                    return
                written = self.buffer.written = True
                values.copy_(piece)
                _native.copy_far(address, _torch.address_of(values.untyped_storage()), len(piece))
        if _native.trade_memory(self.key, _torch.key_of(self.other)) and written:
            _torch.unwatch(self.storage)

    def end(self) -> None:
        self.other = None
        if self.buffer is not None:
            self.buffer.on_loan = False
            if self.is_as_lent() and PINNED_BLOCK in vars(self.storage):  # It goes on as a buffer that stays away.
                exports.leave_in_place(self.storage, REASON)
                self.buffer.follow(self.storage)
            elif self.block and not is_far(self.storage):
                self.buffer.registry.device.share(self.storage)
                self.buffer.note_writes()


class Lender:
    """The extension calls its methods, in the thread's turn. Each may be called again after an interrupt."""

    def __init__(self) -> None:
        self.lent_bytes = 0
        self.is_allocating = False  # Pinned memory may then stand in for the GPU's.

    def is_own(self, kind: type) -> bool:
        """As opposed to an exception that a signal handler has raised."""
        return kind in (RuntimeError, _native.Error, torch.OutOfMemoryError, torch.AcceleratorError)

    def explain_seal(self, key: int) -> None:
        _watch_storage_methods()
        seals.seal(key, SEALED)

    def lend(self, name: str, overload: str, storages: Sequence[UntypedStorage], loans: list[Loan]) -> None:
        """For a call of that operator. One that is not PyTorch's own might keep the address, or use other streams."""
        for storage in storages if storages and seals.touches_values(name, overload) else ():
            if not name.startswith("aten::"):
                self.bring_near(storage)
            elif is_far(storage):
                self.begin(storage, loans)

    def begin(self, storage: UntypedStorage, loans: list[Loan], for_good: bool = False) -> None:
        loans.append(loan := Loan(storage))
        with _torch.out_of_modes():
            loan.begin(for_good)
        self.lent_bytes += loan.size

    def take_back(self, loans: list[Loan]) -> None:
        """After a failure the storages keep their blocks, which is always right."""
        try:
            with _torch.out_of_modes():
                for loan in loans:
                    loan.repay()
        finally:
            for loan in loans:
                loan.end()
            loans.clear()

    def bring_near(self, storage: UntypedStorage, for_good: bool = False) -> None:
        loans: list[Loan] = []
        try:
            if is_far(storage):
                self.begin(storage, loans, for_good)
        finally:
            for loan in loans:
                loan.end()

    def give_address(self, owner: Tensor | UntypedStorage) -> int | None:
        """For `data_ptr`. None leaves the answer to PyTorch."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name.endswith(("give_address", "data_ptr")):
            frame = frame.f_back
        storage = _torch.storage_of(owner) if isinstance(owner, Tensor) else owner
        caller = "" if frame is None else f"{frame.f_globals.get('__name__')}."
        if not caller.startswith(COMPARING_USERS):
            self.bring_near(storage, caller.partition(".")[0] not in PASSING_USERS)
            return None
        with _torch.unseen():
            offset = owner.storage_offset() * owner.element_size() if isinstance(owner, Tensor) else 0
        return _torch.address_of(storage) + int(offset)

    def before_unmarking(self, storage: UntypedStorage) -> None:
        """PyTorch cannot part it from a twin, which takes a copy on the GPU."""
        if has_twin(buffer_of(storage)):
            self.bring_near(storage)

    def around_kernel(self, operator: Any, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        """For a kernel in Python, which takes the place of the extension's."""
        tensors = (value for value in _torch.leaves(arguments) if _native.may_be_far(_torch.storage_key(value)))
        return self.around(operator.name(), call, list(map(_torch.storage_of, tensors)))

    def around_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Of a storage. It asks for pointers before it comes to an operator, if it does."""
        storages = (value for value in (*args, *kwargs.values()) if isinstance(value, UntypedStorage))
        far = [storage for storage in storages if _native.may_be_far(_torch.key_of(storage))]
        return self.around("aten::copy_", lambda: method(*args, **kwargs), far)

    def around(self, operator: str, call: Callable[[], Any], storages: Sequence[UntypedStorage]) -> Any:
        loans: list[Loan] = []
        results: list[Any] = []

        def call_if_lent() -> None:
            try:
                name, _, overload = operator.partition(".")
                self.lend(name, overload, storages, loans)
                results.extend([call()] if loans else ())
            finally:
                self.take_back(loans)

        if storages:
            _native.in_turn(call_if_lent)
        return results[0] if results else call()


lender = Lender()


@functools.cache
def _watch_storage_methods() -> None:
    patches.for_good.apply({patches.USE_STORAGE: patches.for_good.instead(lender.around_method, UntypedStorage)})


@functools.cache
def prepare() -> None:
    """For good. Where this PyTorch does not allow it, weights and gradients need pinned homes."""
    for method in vars(Lender).values():
        if callable(method):
            _torch.never_compile(method)
    if seals.introduce(lender):
        operators.around_kernels(lender.around_kernel)
        patches.intercept(patches.RESIZE_STORAGE, _native.intercept, _native.bring_near)
