"""Keeps the marks of what attention, Triton and bitsandbytes only read, and tells of kernels that no mode sees.

They ask for writable pointers to everything, which would count as writes and part twins. So they get other tensors on
the same memory, which carry no mark.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offplan import _native, _torch
from offplan._memory import ttir
from offplan._torch import operators, patches
from offplan._torch.imports import Imports

_written: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()  # By compiled Triton kernel.

QUANTISED = (
    "dequantize_4bit",
    "dequantize_blockwise",
    "gemm_4bit",
    "gemv_4bit",
    "int8_linear_matmul",
    "int8_scaled_mm",
)

# Each gets the arguments of a Triton kernel that is about to be launched.
listeners: list[Callable[[list[Any]], None]] = []


def is_marked(value: object) -> bool:
    key = _torch.storage_key(value)
    return key != 0 and _torch.is_watched(key) and isinstance(value, Tensor) and _torch.has_plain_values(value)


def unmarked(values: Sequence[Any]) -> list[Any]:
    """Good only until the tensors next move. Those that are one object, or share a storage, still do."""
    storages: dict[int, UntypedStorage] = {}
    aliases: dict[int, Tensor] = {}
    for value in filter(is_marked, values):
        key = _torch.storage_key(value)
        if key not in storages:
            address, _, size = _native.peek(key)
            storages[key] = UntypedStorage(0, device=value.device)
            _native.repoint(_torch.key_of(storages[key]), address, size)
        aliases[id(value)] = _torch.view(storages[key], like=value)
    return [aliases.get(id(value), value) for value in values]


def attending(proceed: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if not any(map(_torch.is_watched, filter(None, map(_torch.storage_key, args)))):
            return proceed(keys, *args, **kwargs)
        with _torch.unseen():
            given = unmarked(args)
            results = proceed(keys, *given, **kwargs)
            originals = {_torch.storage_key(new): old for new, old in zip(given, args, strict=True) if new is not old}

            def lasting(result: Any) -> Any:
                original = originals.get(_torch.storage_key(result))
                return result if original is None else _torch.view(original.untyped_storage(), like=result)

            return tuple(map(lasting, results)) if isinstance(results, tuple) else lasting(results)

    return kernel


def written_by(kernel: Any) -> list[bool]:
    """For each pointer that it takes. Empty if that is not known, as while it compiles on another thread."""
    code = getattr(kernel, "asm", {}).get("ttir")
    if code is None:
        return []
    if kernel not in _written:
        _written[kernel] = ttir.written_pointers(code)
    return _written[kernel]


def is_ordinary(function: Any) -> bool:
    """Whether it can be given its arguments by name, twice over. A hook would see them, and might write to them."""
    kinds = (parameter.kind for parameter in function.signature.parameters.values())
    return not function.pre_run_hooks and all(kind == inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def launching(run: Callable[..., Any]) -> Callable[..., Any]:
    """`JITFunction.run`. A warm-up finds the compiled kernel and launches nothing."""

    def launch(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        for listener in () if torch.compiler.is_compiling() or warmup else listeners:
            listener([*args, *kwargs.values()])
        if torch.compiler.is_compiling() or warmup or not any(map(is_marked, (*args, *kwargs.values()))):
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)
        given = {**dict(zip(function.arg_names, args, strict=False)), **kwargs}
        with _torch.unseen():
            pairs = zip(given.items(), unmarked(list(given.values())), strict=True)
            aliases = {name: alias for (name, value), alias in pairs if alias is not value}
        if not is_ordinary(function) or len(given) != len(args) + len(kwargs):  # Triton refuses the second.
            return run(function, *args, grid=grid, warmup=False, **kwargs)
        written = written_by(run(function, grid=grid, warmup=True, **(given | aliases)))
        pointers = [name for name in function.arg_names if isinstance(given.get(name), Tensor)]
        if len(pointers) == len(written):
            read = [name for name, is_written in zip(pointers, written, strict=True) if not is_written]
            shared = {_torch.storage_key(given[name]) for name in pointers if name not in read}
            # Asking for the address of a twin moves it, which an alias would not follow.
            given |= {n: aliases[n] for n in read if n in aliases and _torch.storage_key(given[n]) not in shared}
        return run(function, grid=grid, warmup=False, **given)

    return launch


@functools.cache
def spare_marks() -> None:
    for operator in operators.attention():
        operators.register(operator, operators.BACKEND_SELECT, attending)
    Imports({"triton.runtime.jit": lambda: patches.for_good.apply({patches.LAUNCH_TRITON: launching})})


def spare_in_bitsandbytes() -> None:
    for name in QUANTISED:
        if hasattr(torch.ops.bitsandbytes, name):
            operators.register(getattr(torch.ops.bitsandbytes, name).default, operators.BACKEND_SELECT, attending)


@functools.cache
def spare_quantised_weights() -> None:
    """bitsandbytes hands them to its kernels by their addresses."""
    Imports({"bitsandbytes": spare_in_bitsandbytes})
