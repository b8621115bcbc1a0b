"""The table of every place at which offplan changes PyTorch, or a library on top of it.

Each place belongs to a part. All of a part is checked before any of it is changed, so a version that differs is refused
with the name of what is missing, and only by the scripts that use that part. Kernels in the dispatcher are no patches:
`operators` registers those.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import CodeType
from typing import Any, NamedTuple

import torch

from offplan import _native
from offplan._torch import parallel
from offplan._torch.modes import never_compile

Function = Callable[..., Any]
Wrapping = Callable[[Function], Function]
Target = tuple[Any, str]

CORE, GPU, COLLECTIVES, FUNCTIONAL = "training", "a GPU", "collectives", "functional collectives"
DDP, FSDP, CHECKPOINTS = "DistributedDataParallel", "FSDP2", "distributed checkpoints"
TRITON, TRANSFORMERS, CHECKPOINTING = "Triton", "transformers", "torch.utils.checkpoint"
DYNAMO, INDUCTOR = "torch.compile", "Inductor"


class Place(NamedTuple):
    """A path is `module:attribute`, with `?` before one that some versions lack, or a function that finds targets."""

    part: str
    paths: tuple[str | Callable[[], Iterable[Target]], ...]


TABLE: list[Place] = []


def _place(part: str, *paths: str | Callable[[], Iterable[Target]]) -> Place:
    TABLE.append(Place(part, paths))
    return TABLE[-1]


_GROUPS = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_GENERATOR = "torch.utils.checkpoint:_checkpoint_without_reentrant_generator"
_SHARDS = "torch.distributed.fsdp._fully_shard._fsdp_param"

CALL_MODULE = _place(CORE, "torch.nn:Module.__call__")
CONVERT_MODULE = _place(CORE, "torch.nn:Module._apply")
FILL_OPTIMIZER = _place(CORE, "torch.optim:Optimizer.add_param_group", "torch.optim:Optimizer.load_state_dict")
LOAD_OPTIMIZER = _place(CORE, "torch.optim:Optimizer.load_state_dict")
DIFFERENTIATE = _place(CORE, "torch.autograd:backward", "torch.autograd:grad")
FORBID_SAVED_TENSOR_HOOKS = _place(CORE, "torch._C:_autograd._saved_tensors_hooks_disable")
FIND_SCRIPTS_HOOKS = _place(CORE, "?torch.utils.checkpoint:_current_user_saved_tensors_hooks")
SAVED_TENSORS = _place(CORE, "torch.autograd.function:BackwardCFunction.saved_tensors")
CLEAR_CASTS = _place(CORE, "torch:clear_autocast_cache")
ENTER_AUTOCAST = _place(CORE, "torch:autocast_increment_nesting")
BEGIN_CAPTURE = _place(CORE, "torch.cuda:CUDAGraph.capture_begin")
END_CAPTURE = _place(CORE, "torch.cuda:CUDAGraph.capture_end")
LOOK_UP_OPERATOR = _place(CORE, "torch._ops:_get_packet")
# These are changed for good.
WRITE_ARCHIVE = _place(CORE, "torch.serialization:_open_zipfile_writer_file.__init__")
TO_NUMPY = _place(CORE, "torch:Tensor.numpy")
TO_DLPACK = _place(CORE, "torch:Tensor.__dlpack__", "torch:to_dlpack", "torch.utils.dlpack:to_dlpack")
TO_CUDA_ARRAY = _place(CORE, "torch:Tensor.__cuda_array_interface__")
RECORD_STREAM = _place(CORE, "torch:Tensor.record_stream")
# So are these, inside their built-in types.
TAKE_ADDRESS = _place(
    CORE, "torch._C:TensorBase.data_ptr", "?torch._C:TensorBase.const_data_ptr", "torch._C:StorageBase.data_ptr"
)
ASSIGN_DATA = _place(CORE, "torch._C:TensorBase.data")
RUN_BACKWARD = _place(CORE, "torch._C:_ImperativeEngine.run_backward")
COPY = _place(CORE, "torch._C:TensorBase.clone", "torch._C:_VariableFunctionsClass.zeros_like")
RANDOM_STATE = _place(CORE, *(f"torch:Generator.{name}" for name in ("get_state", "set_state", "manual_seed", "seed")))

CHECKPOINT_REENTRANT = _place(CHECKPOINTING, "torch.utils.checkpoint:CheckpointFunction.forward")
CHECKPOINT = _place(CHECKPOINTING, lambda: _find(f"?{_GENERATOR}_impl") or _find(_GENERATOR))

MAKE_COMPILER = _place(DYNAMO, "?torch._dynamo.eval_frame:OptimizeContext.__init__")
LOAD_GENERATED = _place(INDUCTOR, "?torch._inductor.codecache:_reload_python_module")

SET_ALLOCATOR = _place(GPU, "torch._C:_accelerator_setAllocatorSettings")
EMPTY_CACHE = _place(GPU, "torch._C:_cuda_emptyCache", "?torch._C:_accelerator_emptyCache")
MEMORY_STATS = _place(GPU, "torch._C:_cuda_memoryStats", "?torch._C:_accelerator_getDeviceStats")
RESET_PEAKS = _place(GPU, "torch._C:_cuda_resetPeakMemoryStats", "?torch._C:_accelerator_resetPeakStats")
ALLOCATE_RAW = _place(GPU, "torch._C:_cuda_cudaCachingAllocator_raw_alloc")
SHARE_WITH_PROCESS = _place(GPU, "torch:UntypedStorage._share_cuda_")
SET_STREAM = _place(GPU, "torch._C:_cuda_setStream", "?torch._C:_accelerator_setStream")
RESIZE_STORAGE = _place(GPU, "torch._C:StorageBase.resize_")
USE_STORAGE = _place(GPU, *(f"torch:UntypedStorage.{name}" for name in ("copy_", "fill_", "_write_file")))
TO_HOST = _place(GPU, "torch._C:TensorBase.cpu", "torch._C:TensorBase.to")

LAUNCH_COLLECTIVE = _place(COLLECTIVES, parallel.collectives)
START_BATCH = _place(COLLECTIVES, *(f"{group}.{parallel.START_BATCH}" for group in parallel.GROUP_CLASSES))
END_BATCH = _place(COLLECTIVES, *(f"{group}.{parallel.END_BATCH}" for group in parallel.GROUP_CLASSES))
AWAIT_WORK = _place(COLLECTIVES, "torch.distributed:Work.wait")
LAUNCH_FUNCTIONAL = _place(FUNCTIONAL, functools.partial(parallel.functional_operators, waits=False))
AWAIT_FUNCTIONAL = _place(FUNCTIONAL, functools.partial(parallel.functional_operators, waits=True))

REPLICATE = _place(DDP, "torch.nn.parallel:DistributedDataParallel.__init__")
AFTER_REPLICA_FORWARD = _place(DDP, "torch.nn.parallel:DistributedDataParallel._post_forward")

SHARD = _place(FSDP, f"{_SHARDS}:FSDPParam.__init__")
SWITCH_TO_GATHERED = _place(FSDP, f"{_SHARDS}:FSDPParam.to_unsharded")
GATHER = _place(FSDP, f"{_GROUPS}:FSDPParamGroup.unshard")
AWAIT_GATHERING = _place(FSDP, f"{_GROUPS}:FSDPParamGroup.wait_for_unshard")
REDUCE = _place(FSDP, f"{_GROUPS}:FSDPParamGroup.post_backward")
END_BACKWARD = _place(FSDP, f"{_GROUPS}:FSDPParamGroup.finalize_backward")

CREATE_STATE = _place(CHECKPOINTS, "torch.distributed.checkpoint.state_dict:_init_optim_state")
LAUNCH_TRITON = _place(TRITON, "?triton.runtime.jit:JITFunction.run")
LOAD_FILE = _place("safetensors", "?safetensors.torch:load_file")
RESERVE_FOR_MODEL = _place(TRANSFORMERS, "?transformers.modeling_utils:caching_allocator_warmup")

# The attributes of objects that a part reads. They exist only on instances, so the code that sets them is searched.
READS = {
    DDP: {"torch.nn.parallel.distributed": "_module_parameters gradient_as_bucket_view"},
    FSDP: {
        _SHARDS: "_module_info param_name sharded_param _sharded_param_data all_gather_outputs "
        "_unsharded_inner_tensors _unsharded_param unsharded_accumulated_grad",
        _GROUPS: "fsdp_params modules _all_gather_result is_unsharded mesh_info reduce_grads device_handle comm_ctx "
        "all_gather_copy_in_stream _post_reduce_event",
    },
}


def mismatch(part: str, reason: str) -> _native.Error:
    return _native.Error(
        f"offplan {_native.VERSION} does not support {part} under PyTorch {torch.__version__}: {reason}; "
        "it needs PyTorch 2.10 or later, and a very new one may need a newer offplan"
    )


def _find(path: str) -> list[Target]:
    module, _, attributes = path.removeprefix("?").partition(":")
    *owners, name = attributes.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        getattr(owner, name)
    except (ImportError, AttributeError):
        if path.startswith("?"):
            return []
        raise LookupError(f"it has no {module}.{attributes}") from None
    return [(owner, name)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _check(part: str) -> dict[Place, list[Target]]:
    try:
        found = {
            place: [target for path in place.paths for target in (_find(path) if isinstance(path, str) else path())]
            for place in TABLE
            if place.part == part
        }
        for module, names in READS.get(part, {}).items():
            loader: Any = importlib.import_module(module).__loader__
            if missing := set(names.split()).difference(_names_in(loader.get_code(module))):
                raise LookupError(f"{module} has no {min(missing)}")
    except (LookupError, AttributeError) as error:
        raise mismatch(part, str(error)) from None
    return found


def intercept(place: Place, function: Callable[..., bool], *arguments: object) -> None:
    """Has one of the extension's functions change a built-in type."""
    for owner, name in _check(place.part)[place]:
        if not function(owner, name, *arguments):
            raise mismatch(place.part, f"{owner.__name__}.{name} is of another kind")


class Patches:
    """Those that are taken back together. Whoever has wrapped one of them in turn still calls it after that."""

    def __init__(self) -> None:
        self.attached = True
        self.undo = ExitStack()

    def close(self) -> None:
        self.attached = False
        self.undo.close()

    def active(self) -> bool:
        return not torch.compiler.is_compiling() and self.attached

    def apply(self, wrappings: Mapping[Place, Wrapping]) -> None:
        """Raises, with nothing changed, unless their parts are whole."""
        checked = {part: _check(part) for part in {place.part for place in wrappings}}
        for place, wrapping in wrappings.items():
            for owner, name in checked[place.part][place]:
                self._wrap(owner, name, wrapping)

    def _wrap(self, owner: object, name: str, wrapping: Wrapping) -> None:
        """Replaces a function, a method or a read-only property."""
        original, inherited = getattr(owner, name), name not in vars(owner)
        function = functools.wraps(original)(wrapping(original)) if callable(original) else wrapping(original.__get__)
        never_compile(function, callees_too=False)
        wrapper = function if callable(original) else property(function)
        setattr(owner, name, wrapper)

        @self.undo.callback
        def unwrap() -> None:
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if inherited else setattr(owner, name, original)

    def around(self, before: Function | None, after: Function | None) -> Wrapping:
        """Tells of a call, with its first argument, before it starts or once it is done."""

        def wrapping(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if before is not None and self.active():
                    before(*args[:1])
                result = original(*args, **kwargs)
                if after is not None and self.active():
                    after(*args[:1])
                return result

            return call

        for function in filter(None, (before, after)):
            never_compile(function)
        return wrapping

    def instead(self, handler: Function, first: type = object) -> Wrapping:
        """Hands `handler` the original and the arguments, if the first of those is of that type."""

        def wrapping(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                taken = self.active() and args and isinstance(args[0], first)
                return handler(original, *args, **kwargs) if taken else original(*args, **kwargs)

            return call

        return wrapping


for_good = Patches()
