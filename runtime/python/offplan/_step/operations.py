"""Ticks for what a script does to weights, gradients and state outside its modules: clipping, unscaling, a moving
average, an update written by hand or by an unknown optimizer.

Such code can touch the whole model between two other ticks. So, from the end of a backward pass or an update to the
next module call, a function mode gives each parameter's operations a tick of their own. A planned run pays for the mode
only where its plan has such ticks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offplan import _native, _torch
from offplan._memory.buffers import ACTIVATION, GRADIENT, Buffer
from offplan._step import norms
from offplan._step.features import OPERATION, Call, Feature
from offplan._step.keepsakes import Keepsakes
from offplan._step.ticks import Ticker, owner
from offplan._torch import compiling, is_dense, leaves, parallel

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


def are_regular(tensors: Sequence[Any], likes: Sequence[Any]) -> bool:
    if any(type(tensor) not in _torch.PLAIN_TYPES for tensor in (*tensors, *likes)):
        if not all(map(parallel.are_aligned, zip(tensors, likes, strict=True))):
            return False
        tensors, likes = list(map(_torch.local, tensors)), list(map(_torch.local, likes))
    form = torch.strided, tensors[0].dtype, tensors[0].device
    return all(
        type(tensor) in _torch.PLAIN_TYPES
        and (tensor.layout, tensor.dtype, tensor.device) == form
        and (tensor is like or (tensor.shape, tensor.stride()) == (like.shape, like.stride()))
        and (tensor.numel() or not tensor.is_cuda)
        and is_dense(tensor)
        for tensor, like in zip(tensors, likes, strict=True)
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
            if parallel.is_distributed(argument) and not parallel.is_replicated(argument):
                return False
        elif len(argument) != len(first) or (isinstance(argument[0], Tensor) and not are_regular(argument, first)):
            return False
    return True


def is_scaling(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call multiplies a tensor, or a list of them, by one real number in place, unseen by autograd."""
    if getattr(func, "__name__", "") not in ("mul_", "_foreach_mul_") or kwargs or len(args) != 2:
        return False
    factor = args[1]
    is_number = type(factor) is float or (
        isinstance(factor, Tensor) and not factor.dim() and factor.is_floating_point()
    )
    tensors = [value for value in leaves(args) if isinstance(value, Tensor)]
    return is_number and all(_torch.is_regular(tensor) and not tensor.requires_grad for tensor in tensors)


class OnThread(threading.local):
    installed = False  # Each thread has its own stack of modes.


class Operations(_torch.FunctionMode, Feature):
    def __init__(self, ticker: Ticker) -> None:
        self.ticker = ticker
        self.here = OnThread()
        self.watching = False
        self.failures = 0  # The ticker's when it opened. After another the script may copy its weights to save them.
        self.calls = 0  # Of the script's, however they were split.
        self.operands: list[Buffer] = []
        self.norms, self.keepsakes = norms.Norms(), Keepsakes(ticker)
        self.on_leaving: Callable[[list[Buffer]], None] | None = None  # Gets the operands that are done with.
        self.given: set[Buffer] = set()  # To the optimizer that is at work. Whatever it does to them is a write.
        self.unchanged: set[Buffer] = set()  # Those of them that no operation has had yet.

    def gives_turn(self, module: nn.Module) -> None:
        if not self.ticker.turn.is_mine():
            self.withdraw()

    def before_call(self, call: Call) -> None:
        self.close()

    def on_gradient(self, parameter: Tensor, buffer: Buffer) -> None:
        self.norms.gradient_ready(parameter, buffer)

    def on_step_end(self) -> None:
        self.norms.passes.clear()

    def begin_update(self, given: Iterable[Buffer], on_leaving: Callable[[list[Buffer]], None]) -> None:
        """For an optimizer that is called once."""
        self.given, self.on_leaving = set(given), on_leaving
        self.unchanged = set(self.given)
        self.open()

    def end_update(self) -> None:
        self.on_leaving, self.given = None, set()
        while self.unchanged:  # No operation has shown when they were written.
            self.unchanged.pop().will_write()
        self.close()

    def possible(self) -> bool:
        """Compiled code would be compiled again for the mode. Above a mode of the script's own, a `with` block would
        pop ours in its place. And what backward pushes, it takes with it when it returns."""
        alone = self.here.installed or not _torch.function_mode_count()
        return alone and not compiling.is_under_way() and not _torch.in_backward()

    def wanted(self) -> bool:
        return bool(self.ticker.engine.wants() & _native.WANTS_OPERATIONS)

    def open(self) -> None:
        self.watching = self.ticker.attends() and self.wanted() and self.possible()
        self.operands, self.failures = [], self.ticker.failures
        if self.watching and not self.here.installed:
            self.__enter__()
            self.here.installed = True

    def close(self) -> None:
        self.watching = False
        self.withdraw()

    def withdraw(self) -> None:
        self.here.installed = self.here.installed and not _torch.remove_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.watching:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in METADATA or self.failures != self.ticker.failures or not self.ticker.attends():
            return func(*args, **kwargs)
        self.calls += 1
        if (name.endswith("_") and not name.endswith("__")) or (name.startswith("__i") and name != "__index__"):
            self.keepsakes.adopt(_torch.unwrapped(leaves(args[:1])))
        if name.startswith(FOREACH) and can_split(args, kwargs):
            return self.in_parts(func, args, kwargs)
        if func is not norms.OF_LISTS and (taken := self.norms_of(func, args[:1], args[1:], kwargs)):
            return taken[0]
        return self.perform(func, args, kwargs)

    def perform(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        taken = self.ticker.features.tell(Feature.performs, func, args, kwargs)
        return self.on_device(func, args, kwargs) if taken is None else taken.value

    def on_device(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.announce((args, list(kwargs.values())))
        return func(*args, **kwargs)

    def norms_of(self, func: Any, tensors: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Empty unless the script asks for the norms of gradients. Their tick uses only those not yet taken."""
        if func not in norms.FUNCTIONS or self.on_leaving is not None:
            return []
        request, buffers = norms.Request(func, tuple(args), kwargs), list(map(self.ticker.buffers.find, tensors))
        gradients = {
            i: buffer for i, buffer in enumerate(buffers) if buffer and buffer.kind == GRADIENT and buffer.name
        }
        if not gradients or not request.is_simple():
            return []
        taken = {i: self.norms.claim(tensors[i], buffer, request) for i, buffer in gradients.items()}
        missing = [tensor for i, tensor in enumerate(tensors) if taken.get(i) is None]
        self.operands = []
        self.ticker.tick(OPERATION, owner(gradients[min(gradients)]), self.ticker.buffers.find_all(missing))
        self.watching = self.wanted()
        fresh = iter(request.of(missing) if missing else ())
        return [next(fresh) if (norm := taken.get(i)) is None else norm for i in range(len(tensors))]

    def in_parts(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        results: list[Tensor] = []
        for part in self.ticker.slices(args[0], self.on_leaving is not None):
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
        found = self.ticker.buffers.find_all(_torch.unwrapped(leaves(arguments)))
        self.keepsakes.name(found)
        named = [buffer for buffer in found if buffer.kind != ACTIVATION and buffer.name is not None]
        known = named if self.on_leaving is not None else list(filter(self.ticker.is_known, named))
        if any(buffer not in self.operands for buffer in known):
            owners = set(map(owner, named))
            self.operands = [*named, *(buffer for buffer in self.operands if owner(buffer) in owners)]
            self.operands = list(dict.fromkeys(self.operands))
            self.ticker.tick(OPERATION, owner(known[0]), [buffer for buffer in self.operands if buffer not in unneeded])
            self.watching = self.wanted()
        for buffer in self.given.intersection(named):
            buffer.will_write()
            self.unchanged.discard(buffer)
