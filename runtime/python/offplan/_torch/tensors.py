"""Every use of PyTorch's private interfaces, and the probe that checks them at the start."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from types import CellType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._functorch import pyfunctorch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from offplan import _native

_C: Any = torch._C
_pyfunctorch: Any = pyfunctorch
_VMAP_MODE = _C._parse_dispatch_key("VmapMode")
PLAIN_TYPES = (Tensor, nn.Parameter)

FunctionMode = torch.overrides.TorchFunctionMode
DispatchMode = TorchDispatchMode
current_dispatch_mode: Callable[[], object] = _get_current_dispatch_mode
foreach_norm: Callable[..., Any] = torch._foreach_norm
is_tracing: Callable[[], bool] = _C._is_tracing
version: Callable[[Tensor], int] = attrgetter("_version")
# Changes with each operation that autograd records on this thread.
forward_node: Callable[[], int] = _C._autograd._get_sequence_nr
set_forward_node = _native.set_forward_node
# Hides our own calls from the script's and our function modes and subclasses.
unseen: Callable[[], AbstractContextManager[object]] = _C.DisableTorchFunction
key_of: Callable[[UntypedStorage], int] = attrgetter("_cdata")
storage_key, tensor_count, is_watched = _native.storage_key, _native.tensor_count, _native.is_watched
watch, twin, has_our_mark, note_of = _native.watch, _native.twin, _native.has_our_mark, _native.note_of


def local(value: Any) -> Any:
    """This rank's part of a distributed tensor. Anything else is its own."""
    plain = type(value) in PLAIN_TYPES or not isinstance(value, Tensor)
    return value if plain else getattr(value, "_local_tensor", value)


def local_keys(values: Iterable[Any]) -> list[int]:
    """The storage key of each value's local part."""
    return [storage_key(value if type(value) in PLAIN_TYPES else local(value)) for value in values]


def is_small(tensor: Tensor) -> bool:
    """Too small to move, with no tensors inside that could."""
    return (
        type(tensor) in PLAIN_TYPES and (key := storage_key(tensor)) != 0 and _native.peek(key)[2] < _native.MIN_BYTES
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, dtype and layout are all there is to its values."""
    return (
        type(tensor) in PLAIN_TYPES
        and storage_key(tensor) != 0
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def view(storage: UntypedStorage, like: Tensor | None = None) -> Tensor:
    """A tensor over a storage, made out of sight of the script's modes."""
    with out_of_modes():
        if like is None:
            return over(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
        return over(storage, like.dtype, like.storage_offset(), like.shape, like.stride())


@functools.cache
def _empty(dtype: torch.dtype, where: torch.device) -> Any:
    """Its `data` is a new tensor, at a third of the cost of another."""
    with _out_of_all_modes():
        return torch.empty(0, dtype=dtype, device=where)


def over(storage: UntypedStorage, dtype: torch.dtype, offset: Any, shape: Any, strides: Any) -> Tensor:
    result: Tensor = _empty(dtype, storage.device).data.set_(storage, offset, shape, strides)
    return result


def unwatch(storage: UntypedStorage) -> None:
    storage.data_ptr()


def unwatch_tensor(tensor: Tensor) -> None:
    key = storage_key(tensor)
    if key and is_watched(key):
        with unseen():
            unwatch(tensor.untyped_storage())


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    values = module._parameters.values()
    return [value for value in values if type(value) is nn.Parameter or isinstance(value, nn.Parameter)]


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a subclass such as a quantised weight wraps, by their paths. A distributed tensor stands
    for its local part instead."""
    if type(tensor) in PLAIN_TYPES or type(tensor).__module__.startswith("torch.distributed"):
        return {}
    found = {}
    for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
        part = getattr(tensor, name)
        if isinstance(part, Tensor):
            found.update({f"/{name}{path}": inner for path, inner in (inner_tensors(part) or {"": part}).items()})
    return found


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of the module runs compiled code, in which its parts do not report."""
    forward = vars(module).get("forward") or getattr(type(module), "forward", None)
    return (
        module._compiled_call_impl is not None
        or "_c" in vars(module)  # TorchScript
        or "_orig_mod" in module._modules
        or hasattr(forward, "_torchdynamo_orig_callable")
    )


@contextmanager
def _out_of_all_modes() -> Iterator[None]:
    with ExitStack() as guards:
        guards.enter_context(unseen())
        if current_dispatch_mode() is not None:
            guards.enter_context(_C._DisableTorchDispatch())
        if torch.is_inference_mode_enabled():
            guards.enter_context(torch.inference_mode(False))
        if _C._are_functorch_transforms_active():
            guards.enter_context(_pyfunctorch.temporarily_clear_interpreter_stack())
        guards.enter_context(_C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_VMAP_MODE)))
        yield


def _is_below_modes() -> bool:
    """Whether anything but function modes would take part in an operation."""
    return bool(
        _C._len_torch_dispatch_stack()
        or torch.is_inference_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_VMAP_MODE)
    )


def out_of_modes() -> AbstractContextManager[object]:
    """Takes our own computing out of the script's modes and transforms."""
    return _out_of_all_modes() if _is_below_modes() else unseen()


def is_transformed() -> bool:
    """Whether a mode or a transform would take part in an operation, and might change or count it."""
    mode = current_dispatch_mode() if _C._len_torch_dispatch_stack() else None
    return bool(
        function_mode_count()
        or not (mode is None or getattr(mode, "only_observes", False))
        or _C._are_functorch_transforms_active()
        or torch.is_inference_mode_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def function_mode_count() -> int:
    return int(_C._len_torch_function_stack())


def remove_function_mode(mode: FunctionMode) -> bool:
    """Takes a mode from wherever it is on this thread's stack. It is not there while it handles a call."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _C._push_on_torch_function_stack(other)
    return mode in stack


def has_gradient_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> bool:
    hooks = parameter._post_accumulate_grad_hooks
    return bool(hooks) and hook in hooks.values()  # type: ignore[union-attr]


def gradient_hook_count(parameter: Tensor) -> int:
    return len(parameter._post_accumulate_grad_hooks or ())


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def backward_node() -> int:
    """Identifies the operation whose gradient is being computed. Negative, so that it is no forward node."""
    node = _C._current_autograd_node()
    return -1 if node is None else -2 - int(node._sequence_nr())


def ensure_saved_tensor_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
    """Puts hooks at the bottom of this thread's stack of them, if it is empty. They stay, so that they also see what
    the script computes outside its modules, such as the loss."""
    autograd = _C._autograd
    if autograd._top_saved_tensors_default_hooks(True) is None and autograd._saved_tensors_hooks_is_enabled():
        autograd._push_saved_tensors_default_hooks(pack, unpack)


def withdraw_saved_tensor_hooks(pack: Callable[[Tensor], Any]) -> None:
    top = _C._autograd._top_saved_tensors_default_hooks(True)
    if top is not None and top[0] == pack:
        _C._autograd._pop_saved_tensors_default_hooks()


@contextmanager
def saved_tensor_hook(pack: Callable[[Tensor], None]) -> Iterator[None]:
    """For a graph that backward never runs on. Unlike the public context, it works where hooks are forbidden."""
    autograd = _C._autograd
    forbidden = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    try:
        autograd._push_saved_tensors_default_hooks(pack, pack)
        yield
    finally:
        withdraw_saved_tensor_hooks(pack)
        if forbidden is not None:
            autograd._saved_tensors_hooks_disable(forbidden, False)


def may_cache_casts(device_type: str) -> bool:
    _C.autocast_increment_nesting()
    return _C.autocast_decrement_nesting() > 0 or torch.is_autocast_enabled(device_type)


Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def general_settings() -> list[Setting]:
    """The getters and setters that any kernel may depend on."""
    warn_only = _C._get_deterministic_algorithms_warn_only
    return [
        (torch.is_grad_enabled, _C._set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
        (_C._get_deterministic_algorithms, lambda on: _C._set_deterministic_algorithms(on, warn_only=warn_only())),
    ]


def layer_settings() -> list[Setting]:
    """The others behind `torch.backends`, as far as this version has them."""
    same = """
        cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_deterministic nnpack_enabled
        sdp_priority_order math_sdp_allow_fp16_bf16_reduction cublas_allow_fp16_accumulation blas_preferred_backend
    """
    names = [(name, name) for name in same.split()]
    for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3", "fa4"):
        names.append((f"{kernel}_sdp_enabled", f"sdp_use_{kernel}"))
    pairs = [
        (getattr(_C, f"_get_{get}"), getattr(_C, f"_set_{put}")) for get, put in names if hasattr(_C, f"_get_{get}")
    ]
    for dtype in ("bf16", "fp16"):
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        pairs.append(
            (
                getattr(_C, f"_get_{name}"),
                functools.partial(lambda put, flags: put(*flags), getattr(_C, f"_set_{name}")),
            )
        )
    for place in itertools.product(("cuda", "mkldnn"), ("matmul", "conv")):
        pairs.append(
            (
                functools.partial(_C._get_fp32_precision_getter, *place),
                functools.partial(_C._set_fp32_precision_setter, *place),
            )
        )
    return pairs


# Attributes to wrap: the conversion behind Module.to, and the call with which torch.func forbids saved-tensor hooks.
CONVERT_MODULE = (nn.Module, "_apply")
FORBID_SAVED_TENSOR_HOOKS = (_C._autograd, "_saved_tensors_hooks_disable")


def step_cell(optimizer: torch.optim.Optimizer) -> CellType | None:
    """The variable through which PyTorch's wrapper, between an optimizer's hooks, calls its class's own `step`.
    Replacing its value reaches every reference to the wrapper, such as the one that a scheduler has captured."""
    step: Any = type(optimizer).step
    while step is not None:
        code = getattr(step, "__code__", None)
        if code is not None and "func" in code.co_freevars and "_optimizer_step_pre_hooks" in code.co_names:
            cell: CellType = step.__closure__[code.co_freevars.index("func")]
            return cell
        step = getattr(step, "__wrapped__", None)
    return None


def has_compiled() -> bool:
    """Whether torch.compile has seen any code in this process."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def never_compile(function: Callable[..., Any], callees_too: bool = True) -> None:
    """Keeps torch.compile from taking one of our hooks for a frame of the script."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def profiler_is_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


def raw_stream(gpu: int) -> int:
    handle: int = _C._cuda_getCurrentRawStream(gpu)
    return handle


def _storages_behave() -> bool:
    tensor, donor = torch.ones(8, device="cpu"), torch.zeros(8, device="cpu")
    storage, key = tensor.untyped_storage(), storage_key(tensor)
    address = storage.data_ptr()
    if not key == key_of(storage) == _C._storage_address(tensor):
        return False
    if _native.peek(key) != (address, address, storage.nbytes()) or tensor_count(key) != 1:
        return False
    watch(storage)
    if tensor.sum() != tensor.numel() or _native.peek(key)[1] == address:
        return False
    tensor.data.add_(1)
    if _native.peek(key)[:2] != (address, address):
        return False
    copy = twin(storage)
    tensor.add_(1)
    if view(copy, like=tensor).sum() != 2 * tensor.numel() or tensor_count(key_of(copy)):
        return False
    _native.transplant(key, storage_key(donor))
    alive = weakref.ref(storage)
    del storage
    moved = alive() is not None and tensor.sum() == 0
    del tensor
    return bool(moved) and alive() is None


def _survives_resize() -> bool:
    storage = UntypedStorage(8, device="cpu")
    watch(storage)
    storage.resize_(16)
    try:
        unwatch(storage)
    except RuntimeError:
        return False
    return True


def _learn_tensors() -> None:
    with _out_of_all_modes():
        sample = torch.empty(0, device="cpu")
        _native.learn_tensors(sample, sample._cdata, Tensor.__basicsize__)


_learn_tensors()


def probe() -> None:
    """Raises unless this PyTorch works the way that this module assumes."""
    try:
        with torch.no_grad():
            works = _storages_behave()
            if works and not _survives_resize():
                _native.keep_marks_honest()
            works = works and _survives_resize()
        set_forward_node(forward_node())
        backward_node(), in_backward(), profiler_is_running()
        withdraw_saved_tensor_hooks(Tensor.detach)
        never_compile(probe)
        reason = "its storages are laid out differently"
    except (AttributeError, RuntimeError, TypeError) as error:
        works, reason = False, str(error)
    if not works:
        raise _native.Error(
            f"offplan {_native.VERSION} does not work with PyTorch {torch.__version__}: {reason}; "
            "it needs PyTorch 2.10 or later, and a very new one may need a newer offplan"
        )
