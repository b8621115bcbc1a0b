"""The PyTorch functions that may be run a second time: their results depend only on their arguments, the settings
below and the random state, and they change nothing but the first argument, and that only if they say so."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offplan._torch import generator, settings

ARITHMETIC = """
    abs add addcdiv addcmul clamp clamp_max clamp_min clip cos div divide erf exp expm1 log log1p masked_fill maximum
    minimum mul multiply neg pow reciprocal rsqrt rsub sin sqrt square sub subtract true_divide where tril triu
    __add__ __iadd__ __radd__ __sub__ __isub__ __rsub__ __mul__ __imul__ __rmul__ __truediv__ __itruediv__ __rtruediv__
    __rdiv__ __neg__ __pow__ __rpow__ amax mean sum var
"""
ACTIVATIONS = """
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_softmax mish relu relu6 selu sigmoid silu softmax
    softplus tanh
"""
# In training, batch_norm does not read the running statistics that it changes, and a replay changes copies of them.
LAYERS = """
    __matmul__ addmm baddbmm bmm einsum linear matmul mm
    batch_norm group_norm layer_norm normalize rms_norm adaptive_avg_pool2d avg_pool1d avg_pool2d
    max_pool1d max_pool2d interpolate pixel_shuffle
"""
COPIES = """
    cat clone concat contiguous flatten pad repeat repeat_interleave reshape roll stack to type_as bfloat16 float half
"""


def _named(names: str) -> frozenset[Callable[..., Any]]:
    spellings = [spelling for name in names.split() for spelling in (name, name + "_")]
    found = (getattr(owner, name, None) for owner in (torch, functional, Tensor) for name in spellings)
    return frozenset(function for function in found if callable(function))


RANDOM = _named("dropout dropout1d dropout2d dropout3d scaled_dot_product_attention")
CONVOLUTIONS = _named("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
CONFIGURABLE = _named(LAYERS) | RANDOM | CONVOLUTIONS  # A library may do their work.
FUNCTIONS = _named(ARITHMETIC + ACTIVATIONS + COPIES) | CONFIGURABLE
CASTS = _named("to float")
IN_PLACE = frozenset(
    function
    for function in FUNCTIONS
    if function.__name__.startswith("__i") or (function.__name__.endswith("_") and function.__name__[0] != "_")
)

# A script may change any of these for part of a pass.
GENERAL_SETTINGS = settings.general_settings()
ALL_SETTINGS = GENERAL_SETTINGS + settings.layer_settings()


def draws(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if function is functional.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0))
    return function in RANDOM and bool(kwargs.get("p", True) and kwargs.get("training", True))


def is_tuned(function: Callable[..., Any], where: torch.device) -> bool:
    """cuDNN's benchmark picks an algorithm by timing, and picks again on each thread."""
    return function in CONVOLUTIONS and where.type == "cuda" and torch.backends.cudnn.benchmark


class Conditions:
    """The state of PyTorch in which a call is made."""

    __slots__ = ("autocast", "caches_casts", "random", "settings", "where")

    def __init__(self, where: torch.device, random: bool, configurable: bool, caches_casts: bool = False) -> None:
        """Replays keep their casts out of autocast's cache."""
        self.where, self.caches_casts = where, caches_casts
        self.settings = [get() for get, _ in (ALL_SETTINGS if configurable else GENERAL_SETTINGS)]
        self.autocast = torch.is_autocast_enabled(where.type), torch.get_autocast_dtype(where.type)
        self.random = generator(where).get_state() if random else None

    def is_configurable(self) -> bool:
        return len(self.settings) == len(ALL_SETTINGS)

    def establish(self, present: Conditions | None) -> None:
        """`present` are the conditions now, if they are known."""
        if present is None or present.settings != self.settings:
            for (get, put), value in zip(ALL_SETTINGS, self.settings, strict=False):
                if get() != value:
                    put(value)
        if present is None or (present.autocast, present.caches_casts) != (self.autocast, self.caches_casts):
            torch.set_autocast_enabled(self.where.type, self.autocast[0])
            torch.set_autocast_dtype(self.where.type, self.autocast[1])
            torch.set_autocast_cache_enabled(self.caches_casts)
        if self.random is not None:
            generator(self.where).set_state(self.random)
