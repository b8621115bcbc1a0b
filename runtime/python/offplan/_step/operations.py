"""Ticks for what a script does to weights, gradients and state outside its modules: clipping, unscaling, a moving
average, an update written by hand or by an unknown optimizer.

Such code can touch the whole model between two other ticks. So, from the end of a backward pass or an update to the
next module call, a function mode gives each parameter's operations a tick of their own. A planned run pays for the mode
only where its plan has such ticks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offplan import _native
from offplan._memory.buffers import ACTIVATION, GRADIENT, Buffer
from offplan._step import norms as _norms
from offplan._torch import parallel as _private_parallel
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._step.ticks import Ticker

# Functions that do not read a tensor's values. `data_ptr` must not tick in any case: a later tick could move a tensor
# whose address is already on its way to a kernel.
METADATA_NAMES = """
    __get__ __set__ __delete__ __len__ __hash__ __dir__ __reduce_ex__ backward data_ptr const_data_ptr detach detach_
    dim element_size flatten get_device grad is_complex is_contiguous is_floating_point ndimension nelement numel
    register_hook register_post_accumulate_grad_hook requires_grad_ size storage storage_offset stride t transpose
    untyped_storage view view_as
"""
METADATA = frozenset(METADATA_NAMES.split())
FOREACH = ("_foreach_", "_amp_foreach_")


def leaves(value: object) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        return [value]
    found = []
    for part in value:
        if isinstance(part, (list, tuple)):
            found += leaves(part)
        else:
            found.append(part)
    return found


def owner(buffer: Buffer) -> str:
    """The name of the parameter that a buffer is, or belongs to."""
    return (buffer.name or "").partition(":")[0]


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def are_regular(tensors: Sequence[Any], likes: Sequence[Any]) -> bool:
    if not all(map(_private_parallel.are_aligned, zip(tensors, likes, strict=True))):
        return False
    return all(
        type(tensor) in _private.PLAIN_TYPES
        and (tensor.layout, tensor.dtype, tensor.device) == (torch.strided, tensors[0].dtype, tensors[0].device)
        and (tensor.shape, tensor.stride()) == (like.shape, like.stride())
        and (tensor.numel() or not tensor.is_cuda)
        and is_dense(tensor)
        for tensor, like in zip(map(_private.local, tensors), map(_private.local, likes), strict=True)
    )


def can_split(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A GPU picks one kernel for the whole lists of a foreach call, by its most irregular tensor. Parts of them give
    the same bits only if there is no such tensor. Nor may a call be split that takes a collective."""
    first = args[0] if args else None
    if not isinstance(first, list | tuple) or not first or any(isinstance(v, list | tuple) for v in kwargs.values()):
        return False
    for argument in (*args, *kwargs.values()):
        if not isinstance(argument, list | tuple):
            if isinstance(argument, Tensor) and argument.numel() > 1:  # One scalar for each tensor.
                return False
            if _private_parallel.is_distributed(argument) and not _private_parallel.is_replicated(argument):
                return False
        elif len(argument) != len(first) or (isinstance(argument[0], Tensor) and not are_regular(argument, first)):
            return False
    return True


class OnThread(threading.local):
    installed = False  # Each thread has its own stack of modes.


class Operations(_private.FunctionMode):
    def __init__(self, ticker: Ticker) -> None:
        self.ticker = ticker
        self.here = OnThread()
        self.watching = False
        self.calls = 0  # Of the script's, however they were split.
        self.operands: list[Buffer] = []
        self.norms = _norms.Norms()
        self.on_leaving: Callable[[list[Buffer]], None] | None = None  # Gets the operands that are done with.
        self.given: set[Buffer] = set()  # To the optimizer that is at work. Whatever it does to them is a write.
        self.unchanged: set[Buffer] = set()  # Those of them that no operation has had yet.
        self.perform: Callable[..., Any] = self.on_device  # Updates on the host put their own here.

    def possible(self) -> bool:
        """Compiled code would be compiled again for the mode. Above a mode of the script's own, a `with` block would
        pop ours in its place. And what backward pushes, it takes with it when it returns."""
        alone = self.here.installed or not _private.function_mode_count()
        return alone and not _private.has_compiled() and not _private.in_backward()

    def wanted(self) -> bool:
        return bool(self.ticker.engine.wants() & _native.WANTS_OPERATIONS)

    def open(self) -> None:
        self.watching = self.ticker.attends() and self.wanted() and self.possible()
        self.operands = []
        if self.watching and not self.here.installed:
            self.__enter__()
            self.here.installed = True

    def close(self) -> None:
        self.watching = False
        self.withdraw()

    def withdraw(self) -> None:
        self.here.installed = self.here.installed and not _private.remove_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.watching:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in METADATA or not self.ticker.attends():
            return func(*args, **kwargs)
        self.calls += 1
        if name.startswith(FOREACH) and can_split(args, kwargs):
            return self.in_parts(func, args, kwargs)
        if func is not _norms.OF_LISTS and (norms := self.norms_of(func, args[:1], args[1:], kwargs)):
            return norms[0]
        return self.perform(func, args, kwargs)

    def on_device(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.announce((args, list(kwargs.values())))
        return func(*args, **kwargs)

    def norms_of(self, func: Any, tensors: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Empty unless the script asks for the norms of gradients. Their tick uses only those not yet taken."""
        if func not in _norms.FUNCTIONS or self.on_leaving is not None:
            return []
        request, buffers = _norms.Request(func, tuple(args), kwargs), list(map(self.ticker.buffers.find, tensors))
        gradients = {
            i: buffer for i, buffer in enumerate(buffers) if buffer and buffer.kind == GRADIENT and buffer.name
        }
        if not gradients or not request.is_simple():
            return []
        taken = {i: self.norms.claim(tensors[i], buffer, request) for i, buffer in gradients.items()}
        missing = [tensor for i, tensor in enumerate(tensors) if taken.get(i) is None]
        self.operands = []
        self.ticker.operation(owner(gradients[min(gradients)]), self.ticker.buffers.find_all(missing))
        self.watching = self.wanted()
        fresh = iter(request.of(missing) if missing else ())
        return [next(fresh) if (norm := taken.get(i)) is None else norm for i in range(len(tensors))]

    def in_parts(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        results: list[Tensor] = []
        for part in self.ticker.slices(args[0]):
            arguments = [argument[part] if isinstance(argument, list | tuple) else argument for argument in args]
            result: Any = tuple(self.norms_of(func, arguments[0], arguments[1:], kwargs))
            if not result:
                result = self.perform(func, arguments, kwargs)
            results += result or ()
        return None if result is None else args[0] if result is arguments[0] else type(result)(results)

    def announce(self, arguments: object, unneeded: Sequence[Buffer] = ()) -> None:
        """Operations on one parameter, its gradient and its state share an interval once all three are there."""
        if self.on_leaving is not None:
            self.on_leaving(self.operands)
        found = self.ticker.buffers.find_all(leaves(arguments))
        named = [buffer for buffer in found if buffer.kind != ACTIVATION and buffer.name is not None]
        if any(buffer not in self.operands for buffer in named):
            owners = set(map(owner, named))
            self.operands = [*named, *(buffer for buffer in self.operands if owner(buffer) in owners)]
            self.operands = list(dict.fromkeys(self.operands))
            self.ticker.operation(owner(named[0]), [buffer for buffer in self.operands if buffer not in unneeded])
            self.watching = self.wanted()
        for buffer in self.given.intersection(named):
            buffer.will_write()
            self.unchanged.discard(buffer)
