"""What `_native.Lineage` needs of PyTorch: a kernel before every operator, and what each operator does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from offplan import _native
from offplan._torch import modes, operators, patches

_C: Any = torch._C

OPAQUE, TRANSPARENT, PURE, RANDOM = range(4)
COSTLY = """
    mm addmm bmm baddbmm _grouped_mm convolution _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""
_OWN = "TESTING_ONLY_GenericMode"  # PyTorch keeps it for kernels such as ours, and it comes before autocast.
_BELOW_AUTOGRAD = "Negative"
_PLAIN = "CPU CUDA AutogradCPU AutogradCUDA ADInplaceOrView BackendSelect AutocastCPU AutocastCUDA"
_libraries: list[object] = []


class Rule(NamedTuple):
    """As in runtime/binding/lineage.c."""

    manner: int
    is_costly: bool = False
    argument_count: int = 0
    result_count: int = 0
    flag: int = -1
    written: int = 0
    ignored: int = 0


def _keys(names: str) -> int:
    sets = (_C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr() for name in names.split())
    return int(functools.reduce(int.__or__, sets))


def _costly() -> Iterator[Any]:
    return (
        operators.built_in_operator(f"aten::{name}", "") for name in COSTLY.split() if hasattr(torch.ops.aten, name)
    )


@functools.cache
def learn_calls() -> bool:
    """Shows the extension a call of an operator. False if it cannot read that."""
    with modes.out_of_all_modes():
        sample = torch.empty(3, device="cpu")
        own, passing = (int(_C._parse_dispatch_key(name)) for name in (_OWN, "PreDispatch"))
        sets = (_OWN, _PLAIN, "AutocastCPU AutocastCUDA", "Python PythonTLSSnapshot", _BELOW_AUTOGRAD)
        _native.install_kernel(own, passing, _C._dispatch_keys(sample).raw_repr(), tuple(map(_keys, sets)))
        _libraries.append(library := torch.library.Library("offplan", "DEF"))
        library.define("sample(Tensor a, int[] b, str c, int? d, int e, float f, bool g, Device h) -> ()")
        with _C._IncludeDispatchKeyGuard(_C._parse_dispatch_key(_OWN)):
            torch.ops.offplan.sample(sample, [5, 7], "text", None, 11, 0.5, True, sample.device)
    return _native.kernel_is_ready()


@functools.cache
def install(wrapping: Callable[[Any, Callable[..., Any]], Callable[..., Any]]) -> None:
    """For good. `wrapping` gets each costly operator and what runs it, and gives the kernel for its numbered calls."""
    if not learn_calls():
        raise patches.mismatch(patches.CHECKPOINTING, "its operators' arguments are laid out differently")
    for operator in _costly():
        operators.register(operator, _BELOW_AUTOGRAD, functools.partial(wrapping, operator))


def observe(on: bool) -> None:
    """Whether this thread's calls go through the extension."""
    _C._dispatch_tls_set_dispatch_key_included(_C._parse_dispatch_key(_OWN), on)


def is_observing() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(_C._parse_dispatch_key(_OWN)))


@functools.cache
def rule_for(name: str, overload: str) -> Rule:
    if not _C._jit_get_schemas_for_operator(name):
        return Rule(OPAQUE)
    operator = operators.built_in_operator(name, overload)
    arguments, tags = operator._schema.arguments, operator.tags
    is_composite = _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    if is_composite or operator.is_view or torch.Tag.inplace_view in tags:
        return Rule(TRANSPARENT)
    written = [at for at, argument in enumerate(arguments) if argument.is_write]
    writes_lists = any(isinstance(arguments[at].type, _C.ListType) for at in written)
    asks_for_grad_mode = "rnn" in name  # And rounds differently without it.
    if writes_lists or asks_for_grad_mode or torch.Tag.nondeterministic_bitwise in tags or len(arguments) > 64:
        return Rule(OPAQUE)
    names = [argument.name for argument in arguments]
    # In training, a batch norm's results do not depend on the statistics that it keeps.
    running = [names.index(part) for part in ("running_mean", "running_var") if part in names and "training" in names]
    flag = "training" if running else "dropout_p"
    return Rule(
        RANDOM if torch.Tag.nondeterministic_seeded in tags else PURE,
        operator in list(_costly()),
        len(arguments),
        len(operator._schema.returns),
        names.index(flag) if flag in names else -1,
        sum(1 << at for at in written),
        sum(1 << at for at in running),
    )


def rule_of(operator: Any) -> Rule:
    return rule_for(operator._schema.name, operator._schema.overload_name)
