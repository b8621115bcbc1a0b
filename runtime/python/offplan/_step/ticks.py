"""Turns what PyTorch tells us about forward and backward passes into ticks. The base, in the extension, does whatever
happens at every tick, and calls the methods here for the rest."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from offplan import _native, _torch
from offplan._memory import addresses, mapped
from offplan._memory.buffers import GRADIENT, PARAMETER, Buffer
from offplan._memory.devices import say
from offplan._memory.lender import lender
from offplan._memory.registry import Registry
from offplan._step.features import (
    ACCUMULATE,
    ENTER,
    EXIT,
    FORWARD,
    KINDS,
    Call,
    Feature,
    Features,
    Report,
)
from offplan._step.models import Models, is_trainable, is_trained_by_call, prefix_of
from offplan._step.roster import Roster
from offplan._step.turn import Turn
from offplan._torch import compiling

# A slice holds tensors up to this size, or a single larger one. A GPU needs enough work to hide its launches, so its
# slices are up to four times larger where the largest tensor needs that room anyway.
CPU_SLICE_BYTES = 1 << 20
GPU_SLICE_BYTES = 32 << 20


def size_of(inputs: object, depth: int = 4) -> int:
    """The bytes of the tensors in a module's arguments."""
    if isinstance(inputs, Tensor):
        return inputs.numel() * inputs.element_size()
    parts = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else ()
    return sum(size_of(part, depth - 1) for part in parts) if depth else 0


def owner(buffer: Buffer) -> str:
    """The name of the parameter that a buffer is, or belongs to."""
    return (buffer.name or "").partition(":")[0]


def parameters_at(module: nn.Module) -> Iterable[Tensor]:
    """What a call of the module is taken to use before its next part reports."""
    return _torch.weights(module) if _torch.is_compiled(module) else _torch.own_weights(module)


def as_saved(saved: _native.Saved, unpacked: Tensor) -> Tensor:
    """Autograd wraps what a hook returns in a new tensor, which lacks the attributes that the script had set."""
    if saved.attributes is None:
        return saved.tensor if _torch.storage_key(unpacked) == _torch.storage_key(saved.tensor) else unpacked
    vars(unpacked).update(saved.attributes)
    return unpacked


class Ticker(_native.Pacer[Buffer]):
    buffers: Registry
    features: Features

    def __init__(self, buffers: Registry, features: Features, before_pass: Callable[[], None]) -> None:
        self.engine, self.device, self.before_pass = buffers.engine, buffers.device, before_pass
        self.models = Models()
        super().__init__(buffers, self.device, features, buffers.lock, self.models.known, self.device.gpu)
        self.turn = Turn(self.stack, buffers)
        self.roster: Roster | None = None
        self.restored = False  # The weights have come back to stay.
        self.hooks: list[RemovableHandle] = []
        self.hooks_autograd, self.has_hooked_pass = True, False  # The second is about the latest.
        self.inlined = 0  # The identity of a module whose call is part of its compiled wrapper's.
        self.silent = [set() for _ in KINDS]
        self.tally = Counter(reused_bytes=0, early_updates=0, early_updates_missed=0)  # For the statistics.
        self.planned: set[str] | None = None  # The owners of the buffers that the plan in force uses.

    def follow_engine(self) -> None:
        """It has another plan for the same names, or none, and the features for that are in place."""
        self.silent = [set() if self.features.around_tick else self.engine.silent_labels(kind) for kind in KINDS]
        used = (name for kind in (PARAMETER, GRADIENT) for name in self.engine.planned_names(kind, True))
        self.planned = {name.partition(":")[0] for name in used} or None
        self.buffers.repeat_names()

    def follow_plan(self) -> None:
        """The same for a plan from another process, whose names the models must be given first."""
        self.roster = Roster(self.engine, self.models, self.follow_new_names)
        self.follow_engine()
        roots = self.models.living_roots()
        self.models.name_anew({})
        for root in roots.values():
            if self.models.is_root(root):
                self.roster.admit(root, is_trainable(root))
        now = self.models.living_roots()
        self.follow_new_names(
            {prefix_of(prefix) for prefix in {*roots, *now} if roots.get(prefix) is not now.get(prefix)}
        )

    # ---- The engine ----

    def tick_through_features(self, kind: int, label: str, uses: Sequence[Buffer], input_bytes: int) -> None:
        report: Report = self.report
        for around in self.features.around_tick:
            report = partial(around, report)
        report(kind, label, uses, input_bytes)

    def guard_kept(self) -> None:
        self.buffers.adopt_kept()
        self.engine.guard_unseen()

    def make_room_in_operation(self, lack: int) -> int:
        """Comes from an allocation, on any thread. Returns how much more could go at the next tick."""
        if not self.lock.acquire(blocking=False):  # Its holder may be waiting for this thread.
            return lack
        try:
            if lack > 0 and self.attends():
                self.call(self.engine.relieve, lack)
            if lender.is_allocating:
                return lack
            return self.engine.idle_bytes() if self.attached and not self.restored else 0
        finally:
            self.lock.release()

    def follow_stream(self) -> None:
        """Makes the current stream one of those that copies and releases follow."""
        if self.device.gpu >= 0:
            self.call(lambda: None)

    def pause(self) -> None:
        """Nothing ticks until `resume`, which a feature calls at the latest in `on_resume`."""
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def end_pause(self) -> None:
        if self.paused:
            self.features.tell(Feature.on_resume)

    def restore(self) -> None:
        """Brings every tensor back to the device."""
        self.end_pause()
        self.restored = True
        self.features.tell(Feature.on_restore)
        self.call(self.buffers.bring_back)

    # ---- Buffers ----

    def is_known(self, buffer: Buffer) -> bool:
        """Not if it belongs to a model that is new since the recording. That must not change which ticks there are."""
        return self.planned is None or buffer.name is None or owner(buffer) in self.planned

    def slices(self, tensors: Sequence[Tensor], all_count: bool = False) -> Iterator[slice]:
        """Cuts a list into runs that are handled one at a time. Small tensors go with their neighbours."""
        buffers = map(self.buffers.find, tensors)
        sizes = [buffer.size if buffer and (all_count or self.is_known(buffer)) else 0 for buffer in buffers]
        on_gpu = min(max([GPU_SLICE_BYTES, *sizes]), 4 * GPU_SLICE_BYTES)
        most = on_gpu if self.device.gpu >= 0 else CPU_SLICE_BYTES
        start = total = 0
        for index, size in enumerate(sizes):
            if size and total and total + size > most:
                yield slice(start, index)
                start, total = index, 0
            total += size
        yield slice(start, len(sizes))

    def adopt_parameter(self, parameter: Tensor, name: str | None = None) -> list[Buffer]:
        buffer = self.buffers.find(parameter)
        if buffer is None or buffer.name is None or self.buffers.deaths:
            buffer = self.adopt(parameter, PARAMETER, name)
        if buffer is None:
            inner = _torch.inner_tensors(parameter).items()
            return self.adopt_parts(inner, name)
        if not parameter.requires_grad and _torch.local(parameter) is parameter:
            return [buffer, *self.adopt_parts(_torch.attached_tensors(parameter).items(), name)]
        if buffer.name is None or _torch.has_gradient_hook(parameter, self.gradient_ready):
            return [buffer]
        # FSDP would call a shard's hooks on a stream of its own.
        if _torch.is_trainable_leaf(parameter) and _torch.local(parameter) is parameter:
            self.hook_gradient(parameter, buffer.name, self.gradient_ready)
        return [buffer]

    def adopt_parts(self, parts: Iterable[tuple[str, Tensor]], name: str | None) -> list[Buffer]:
        return list(filter(None, (self.adopt(part, PARAMETER, name and name + path) for path, part in parts)))

    def adopt_parameters(self, parameters: Iterable[Tensor]) -> list[Buffer]:
        """Catches up with whatever the script has added or replaced."""
        buffers: list[Buffer] = []
        for parameter in parameters:
            if not _torch.is_small(parameter):
                buffers += self.adopt_parameter(parameter)
        for buffer in buffers:
            if buffer.name is None and buffer.kind == PARAMETER:
                self.name_parameters()
                break
        return buffers

    def name_parameters(self) -> None:
        for name, parameter in self.models.weights():
            self.adopt_parameter(parameter, name)

    def follow_new_names(self, former: Container[str]) -> None:
        """The roots that had these names have others now. Gradients and state get their names at the next update."""
        self.remove_hooks()
        self.buffers.forget_names(lambda name: prefix_of(name) in former)
        self.name_parameters()

    def take_in(self, tensors: Iterable[object], kind: int, keep: Iterable[object] = ()) -> None:
        """Adopts tensors between ticks, and makes room for more."""
        tensors, keep = _torch.unwrapped(tensors), _torch.unwrapped(keep)
        tensors += [
            part for one in tensors if isinstance(one, Tensor) for part in _torch.attached_tensors(one).values()
        ]
        if [tensor for tensor in tensors if not self.buffers.find(tensor) and self.adopt(tensor, kind)]:
            self.call(self.engine.make_room, self.buffers.find_all(keep))
            if self.device.gpu < 0:
                mapped.release_read_pages()

    # ---- Module calls. Those that begin one return what `leave` is to get, or None. ----

    def weights_of(self, module: nn.Module) -> list[Buffer]:
        with _torch.unseen():
            weights = self.adopt_parameters(parameters_at(module))
        return [] if _torch.is_compiled(module) and self.features.tell(Feature.ticks_within, module) else weights

    def ask_for_turn(self, module: nn.Module, inputs: object) -> tuple[str, int] | None:
        with self.lock:  # Or another thread could take the turn before this call is on the stack.
            if self.gets_turn(module):
                return self.begin_call(module, inputs)
            self.turn.visitors.append(threading.get_ident())
            return "", -1

    def end_visit(self) -> None:
        self.turn.visitors.remove(threading.get_ident())
        if not self.turn.is_visiting():
            addresses.end_call()

    def gets_turn(self, module: nn.Module) -> bool:
        verdict = self.features.tell(Feature.gives_turn, module)
        if verdict is not None:
            return verdict
        if (self.turn.earned and self.turn.is_mine()) or not is_trained_by_call(module):
            return self.turn.is_mine()
        return self.turn.claim(may_wait=not self.is_under_way(module))

    def is_under_way(self, module: nn.Module) -> bool:
        """Whether the model that it belongs to is being called. That call may have handed it to a worker thread."""
        name = self.models.name_of(module)
        return bool(self.stack) and name is not None and prefix_of(name) == prefix_of(self.stack[0])

    def claim_for_backward(self) -> None:
        """No module call may have shown that this thread trains, as when it tunes a frozen model's input."""
        with self.lock:
            if not self.turn.earned and not self.turn.is_visiting():
                self.turn.claim(may_wait=True)

    def begin_call(self, module: nn.Module, inputs: object) -> tuple[str, int] | None:
        if self.inside or (self.paused and self.features.tell(Feature.serves, module)):
            return None
        outermost, with_gradients = not self.stack and not _torch.in_backward(), torch.is_grad_enabled()
        if self.models.name_of(module) is None and not self.add_root(module):
            return None
        if not outermost:
            return self.descend(module, self.name_of(module))
        if with_gradients:
            self.make_way_for_compiled_autograd()
            self.has_hooked_pass = self.hooks_autograd
            self.before_pass()
        if self.roster is not None:
            self.roster.place(prefix_of(self.name_of(module)), is_trained_by_call(module))
        call = Call(
            module, self.name_of(module), inputs, with_gradients, FORWARD if with_gradients else ENTER, size_of(inputs)
        )
        self.device.watch_libraries()
        self.features.tell(Feature.ahead_of_call, call)
        self.features.tell(Feature.before_call, call)
        self.watch_saved_tensors()
        self.tick(call.kind, call.name, self.weights_of(module), call.input_bytes)
        self.features.tell(Feature.on_call, call)
        self.stack.append(call.name)
        return call.name, 0

    def end_call(self, name: str) -> None:
        with self.lock:
            self.stack.clear()
            self.turn.call_ended.notify()
            self.features.tell(Feature.on_return)
            self.tick(EXIT, name)
        self.features.tell(Feature.after_call, name)

    def name_of(self, module: nn.Module) -> str:
        return self.models.name_of(module) or ""

    def add_root(self, module: nn.Module) -> bool:
        if not self.models.is_root(module):
            return False
        if self.roster is None:
            self.models.add_root(module, self.models.new_name(module))
        else:
            self.roster.admit(module, is_trained_by_call(module))
        self.name_parameters()
        self.features.tell(Feature.on_root, module, self.name_of(module))
        return True

    # ---- Autograd ----

    def watch_saved_tensors(self) -> None:
        if self.hooks_autograd:
            _torch.ensure_saved_tensor_hooks(self.pack, self.unpack)

    def make_way_for_compiled_autograd(self) -> None:
        """Each hook would break its graph, and other graphs round differently."""
        if self.hooks_autograd and compiling.may_compile_backward():
            self.hooks_autograd = False
            _torch.withdraw_saved_tensor_hooks(self.pack)
            self.remove_hooks()
            say("the script uses compiled autograd, so activations stay in place, and gradients do during backward")

    def before_backward(self, builds_graph: bool) -> None:
        """Autograd would copy the hooks for each node, and take the GIL for that. A module call puts them back."""
        if not (builds_graph or self.stack or self.engine.saves_in_backward()):
            _torch.withdraw_saved_tensor_hooks(self.pack)

    def unpack_all(self, fetch: Callable[[], tuple[Tensor | None, ...]]) -> tuple[Tensor | None, ...]:
        """A custom function's `saved_tensors`. Without hooks those are the very objects that it saved."""
        unpacked: list[_native.Saved] = []
        outer, self.unpacked = self.unpacked, unpacked
        try:
            tensors = fetch()
        finally:
            self.unpacked = outer
        if unpacked and unpacked[0].is_compiled:
            self.features.tell(Feature.on_handover, unpacked)
        if len(unpacked) != sum(tensor is not None for tensor in tensors):  # Other hooks have packed them.
            return tensors
        holders = iter(unpacked)
        return tuple(None if tensor is None else as_saved(next(holders), tensor) for tensor in tensors)

    def accumulate(self, name: str, addend: Tensor) -> None:
        """The addend has a buffer if compiled code made it."""
        gradient, other = self.buffers.by_name.get((GRADIENT, name)), self.buffers.find(addend)
        self.tick(ACCUMULATE, name, list(filter(None, dict.fromkeys((gradient, other)))))

    def hook_gradient(self, parameter: Tensor, name: str, ready: Callable[[Tensor], None]) -> None:
        if not self.hooks_autograd:
            return
        may_change = self.roster is None or self.engine.has_fallback()  # Which plan is in force, at any call.
        if may_change or name not in self.silent[ACCUMULATE]:
            self.hooks.append(parameter.register_hook(unserializable_hook(partial(self.accumulate, name))))
        self.hooks.append(parameter.register_post_accumulate_grad_hook(ready))

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def detach(self) -> None:
        self.attached, self.buffers.thread = False, 0
        _torch.withdraw_saved_tensor_hooks(self.pack)
        self.remove_hooks()


_torch.never_compile(Ticker.accumulate)
