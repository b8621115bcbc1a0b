"""PyTorch's private interfaces to its table of operators."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from offplan import _native
from offplan._torch import patches
from offplan._torch.modes import never_compile

_C: Any = torch._C
_ops: Any = torch._ops
_NUMBERS = frozenset({bool, int, float, complex})
BACKEND_SELECT = "BackendSelect"
_AFTER_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_around: list[Callable[..., Any]] = []
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def count() -> int:
    return len(_C._dispatch_get_all_op_names())


def _new_operator(full_name: str, overload: str) -> Any:
    """One of our own, since looking it up in `torch.ops` would be seen by whoever lists a namespace."""
    namespace, name = full_name.split("::")
    function, overloads = _C._jit_get_operation(full_name)
    function.__module__ = f"torch._ops.{namespace}"
    return getattr(_ops.OpOverloadPacket(full_name, name, function, overloads), overload or "default")


built_in_operator = functools.cache(_new_operator)


def _operator(schema: Any) -> Any:
    """A custom one can be defined anew."""
    find = built_in_operator if schema.name.startswith("aten::") else _new_operator
    return find(schema.name, schema.overload_name)


def mutating(name: str | None, built_in: bool) -> Iterator[tuple[Any, list[int | str]]]:
    """The operators, of one name or of any, that declare writes, with the positions or keywords of those arguments."""
    for schema in _C._jit_get_all_schemas() if name is None else _C._jit_get_schemas_for_operator(name):
        if not schema.is_mutable or (schema.name.startswith("aten::") and not built_in):
            continue
        if _C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")):  # Not only TorchScript's.
            written = ((at, argument) for at, argument in enumerate(schema.arguments) if argument.is_write)
            yield _operator(schema), [argument.name if argument.kwarg_only else at for at, argument in written]


def attention() -> Iterator[Any]:
    """The built-in operators that have attention kernels for CUDA, and write to none of their arguments. Whole
    layers are left out: they choose their kernels by more than their arguments' values."""
    for name in _C._dispatch_get_all_op_names():
        if (
            name.startswith("aten::_")
            and "attention" in name
            and _C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        ):
            schema = _C._get_schema(*name.partition(".")[::2])
            if not schema.is_mutable and "multi_head" not in name:
                yield _operator(schema)


def on_lookup(function: Callable[[str], None]) -> None:
    """Tells of each name as `torch.ops` first finds it, which comes before any call of it from Python."""
    lock = threading.RLock()

    def wrapping(get_packet: Callable[..., Any]) -> Callable[..., Any]:
        def look_up(name: str, *args: Any, **kwargs: Any) -> Any:
            if not name.startswith("aten::"):
                with lock:
                    function(name)
            return get_packet(name, *args, **kwargs)

        return look_up

    patches.for_good.apply({patches.LOOK_UP_OPERATOR: wrapping})


def around_kernels(function: Callable[[Any, Callable[[], Any], tuple[Any, ...]], Any]) -> None:
    """A kernel at `BACKEND_SELECT` hides the extension's. Once a storage has been far, this gets the operator, the call
    to make, and its arguments."""
    _around[:] = [function]


def register(operator: Any, key: str, wrapping: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Puts a kernel before what runs at that dispatch key now. It is for good: the dispatcher cannot be changed back
    while other threads use it."""
    ours = wrapping(_what_follows(operator, key))

    def last_before_device(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _native.any_far():
            return ours(keys, *args, **kwargs)
        return _around[0](operator, lambda: ours(keys, *args, **kwargs), (args, list(kwargs.values())))

    kernel = last_before_device if key == BACKEND_SELECT else ours
    never_compile(kernel)
    _library(operator.namespace).impl(operator, kernel, key, with_keyset=True, allow_override=True)


@functools.cache
def register_once(name: str, key: str, wrapping: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    register(built_in_operator(name, ""), key, wrapping)


def log_softmax_backward(gradient: torch.Tensor, output: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    torch._log_softmax_backward_data(gradient, output, -1, gradient.dtype, out=out)
    return out


def lazy_clone() -> Any:
    return _operator(_C._get_schema("aten::_lazy_clone", ""))


def fused_sgd(*args: Any, **kwargs: Any) -> None:
    torch.ops.aten._fused_sgd_(*args, **kwargs)


def multiply_list(tensors: list[torch.Tensor], factor: float) -> None:
    torch.ops.aten._foreach_mul_(tensors, factor)


def is_composite(operator: Any) -> bool:
    """Whether one kernel serves all devices, and autograd too."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    return has(operator.name(), "CompositeImplicitAutograd") and not has(operator.name(), "CUDA")


def keys_before_kernels(operator: Any) -> list[str]:
    """A composite kernel runs in autograd's place, unless autograd is left out."""
    return [BACKEND_SELECT, *(("AutogradCPU", "AutogradCUDA") if is_composite(operator) else ())]


def _as_tensors(operator: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    """A number that C++ has passed as a tensor reaches Python as the number."""
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        is_wrapped = isinstance(value, int | float | complex) and isinstance(argument.type, _C.TensorType)
        dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
        yield torch.tensor(value, dtype=dtype, device="cpu") if is_wrapped else value


def _what_follows(operator: Any, key: str) -> Callable[..., Any]:
    """What runs at that dispatch key now, as a function of the key set and the arguments."""
    if key != BACKEND_SELECT or _C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        present: Callable[..., Any] = torch.library.get_kernel(operator, key).call_boxed
        return present
    tensors = [at for at, argument in enumerate(operator._schema.arguments) if isinstance(argument.type, _C.TensorType)]

    def proceed(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        for at in tensors:
            if at < len(args) and type(args[at]) in _NUMBERS:
                args = tuple(_as_tensors(operator, args))
        return operator._handle.redispatch_boxed(keys & _AFTER_BACKEND_SELECT, *args, **kwargs)

    return proceed
