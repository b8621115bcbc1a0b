"""Turns what PyTorch tells us about forward and backward passes into ticks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from offplan import _native
from offplan._features.recompute.tape import Tape
from offplan._memory import mapped as _mapped
from offplan._memory.buffers import ACTIVATION, GRADIENT, PARAMETER, Buffer, Registry
from offplan._memory.devices import Device
from offplan._step.kept import Kept
from offplan._step.models import Models, prefix_of
from offplan._step.operations import Operations
from offplan._step.saved import Saved, is_trainable_leaf, is_weight
from offplan._step.turn import Turn, is_trained_by_call
from offplan._torch import tensors as _private

if TYPE_CHECKING:
    from offplan._features.sleep.pause import Pause

# offrt_tick_kind.
FORWARD, ENTER, EXIT, SAVE, UNPACK, ACCUMULATE, GRADIENT_READY, UPDATE, STEP, OPERATION = range(10)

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


def parameters_at(module: nn.Module) -> Iterable[Tensor]:
    """What a call of the module is taken to use before its next part reports."""
    return module.parameters() if _private.is_compiled(module) else _private.own_parameters(module)


class Ticker:
    """Ticks come from the thread that trains and from autograd's, which take turns."""

    def __init__(
        self, engine: _native.Engine, device: Device, before_pass: Callable[[], None], tape: type[Tape]
    ) -> None:
        self.engine, self.device, self.before_pass = engine, device, before_pass
        self.buffers, self.models, self.operations = Registry(engine, device), Models(), Operations(self)
        self.tape, self.kept = tape(self), Kept(self.buffers)
        self.report: Callable[..., None] = engine.tick  # A rank puts its own here.
        self.place_in_plan: Callable[[nn.Module, str], str] | None = None  # May rename a module as its call begins.
        self.lock = threading.RLock()
        self.attached = True
        self.inside = False  # The engine is running, and with it perhaps a signal handler or a finaliser.
        self.capturing = False
        self.restored = False  # The weights have come back to stay.
        self.pause: Pause | None = None  # While the script has put something to sleep.
        self.deferred: list[Callable[[], None]] = []  # What was asked for while it could not be done.
        self.unpacked: list[Saved] | None = None
        self.stack: list[str] = []
        self.turn = Turn(self.lock, self.stack, self.buffers)
        self.owned: list[Buffer] = []  # What the module just entered, or the operation under way, uses.
        self.operands: list[Buffer] = []  # What the current autograd node has saved or unpacked so far.
        self.node = 0
        self.hooks: list[RemovableHandle] = []
        self.silent = {kind: engine.silent_labels(kind) for kind in (ENTER, EXIT, ACCUMULATE)}

    def attends(self) -> bool:
        if not self.attached or self.inside or self.capturing or self.pause is not None or _private.is_tracing():
            return False
        return threading.get_ident() == self.turn.ident or _private.in_backward()

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        """The way into the engine for everything that may move a buffer."""
        if not self.attached or self.capturing:
            return
        with self.lock:
            if self.inside:
                return
            try:
                self.inside = True
                self.device.before_tick(self.engine)
                with _private.unseen():
                    if self.buffers.deaths:
                        self.buffers.bury()
                    function(*arguments)
            except Exception:
                # The script may now copy its weights to save them, which must not fail in turn.
                self.operations.watching = False
                raise
            finally:
                self.inside = False
                self.buffers.visited.clear()
                while self.deferred:
                    self.deferred.pop()()

    def tick(self, kind: int, label: str, uses: Sequence[Buffer] = (), input_bytes: int = 0) -> None:
        if self.pause is not None:
            self.pause.end()
        if kind not in (SAVE, UNPACK):
            self.owned, self.operands = list(uses) if kind in (FORWARD, ENTER, OPERATION) else [], []
        self.buffers.clock += 1
        self.call(self.report, kind, label, uses, input_bytes)
        if self.kept.by_key and self.engine.wants() & _native.WANTS_EVERY_TICK:
            self.call(self.guard_kept)

    def make_room_in_operation(self, lack: int) -> int:
        """Comes from an allocation, on any thread. Returns how much more could go at the next tick."""
        if not self.lock.acquire(blocking=False):  # Its holder may be waiting for this thread.
            return lack
        try:
            if lack > 0 and self.attends():
                self.call(self.engine.relieve, lack)
            return self.engine.idle_bytes() if self.attached and not self.restored else 0
        finally:
            self.lock.release()

    def guard_kept(self) -> None:
        self.kept.adopt_all()
        self.engine.guard_unseen()

    def passes_quietly(self, kind: int, label: str, buffer: Buffer | None, fresh_bytes: int) -> bool:
        """Stands in for a save or an unpack that concerns nothing which moves."""
        if self.buffers.deaths or self.capturing or self.pause is not None or (buffer is not None and buffer.away):
            return False
        with self.lock:
            if self.inside or not self.attached or not self.engine.pass_quietly(kind, label, fresh_bytes):
                return False
            if self.device.gpu >= 0:
                self.device.before_tick(self.engine)
        self.buffers.clock += 1
        return True

    def passes_over(self, kind: int, label: str) -> bool:
        """Stands in for a tick that the plan has no use for, while the run needs no guard."""
        if label not in self.silent[kind] or self.engine.wants() & _native.WANTS_EVERY_TICK:
            return False
        self.owned, self.operands = [], []
        self.buffers.clock += 1
        return True

    def operation(self, label: str, uses: Sequence[Buffer]) -> None:
        self.tick(OPERATION, label, uses)

    def slices(self, tensors: Sequence[Tensor]) -> Iterator[slice]:
        """Cuts a list into runs that are handled one at a time. Small tensors go with their neighbours."""
        sizes = [0 if buffer is None else buffer.size for buffer in map(self.buffers.find, tensors)]
        on_gpu = min(max([GPU_SLICE_BYTES, *sizes]), 4 * GPU_SLICE_BYTES)
        most = on_gpu if self.device.gpu >= 0 else CPU_SLICE_BYTES
        start = total = 0
        for index, size in enumerate(sizes):
            if size and total and total + size > most:
                yield slice(start, index)
                start, total = index, 0
            total += size
        yield slice(start, len(sizes))

    def adopt(self, tensor: object, kind: int, name: str | None = None) -> Buffer | None:
        if not self.attached or self.capturing:
            return None
        with self.lock:
            return None if self.inside else self.buffers.adopt(tensor, kind, name)

    def adopt_parameter(self, parameter: Tensor, name: str | None = None) -> list[Buffer]:
        buffer = self.buffers.find(parameter)
        if buffer is None or buffer.name is None or self.buffers.deaths:
            buffer = self.adopt(parameter, PARAMETER, name)
        if buffer is None:
            inner = _private.inner_tensors(parameter).items()
            return list(filter(None, (self.adopt(part, PARAMETER, name and name + path) for path, part in inner)))
        hooked = buffer.name is None or _private.has_gradient_hook(parameter, self.gradient_ready)
        # FSDP would call a shard's hooks on a stream of its own.
        if not hooked and is_trainable_leaf(parameter) and _private.local(parameter) is parameter:
            if buffer.name not in self.silent[ACCUMULATE]:
                self.hooks.append(parameter.register_hook(unserializable_hook(partial(self.accumulate, buffer.name))))
            self.hooks.append(parameter.register_post_accumulate_grad_hook(self.gradient_ready))
        return [buffer]

    def adopt_parameters(self, parameters: Iterable[Tensor]) -> list[Buffer]:
        """Catches up with whatever the script has added or replaced."""
        buffers: list[Buffer] = []
        for parameter in parameters:
            if not _private.is_small(parameter):
                buffers += self.adopt_parameter(parameter)
        for buffer in buffers:
            if buffer.name is None:
                self.name_parameters()
                break
        return buffers

    def name_parameters(self) -> None:
        for name, parameter in self.models.parameters():
            self.adopt_parameter(parameter, name)

    def follow_new_names(self, former: Container[str]) -> None:
        """The roots that had these names have others now. Gradients and state get their names at the next update."""
        self.remove_hooks()
        self.buffers.forget_names(former)
        self.name_parameters()

    def take_in(self, tensors: Iterable[object], kind: int, keep: Iterable[object] = ()) -> None:
        """Adopts tensors between ticks, and makes room for more."""
        if [tensor for tensor in tensors if not self.buffers.find(tensor) and self.adopt(tensor, kind)]:
            self.call(self.engine.make_room, self.buffers.find_all(keep))
            if self.device.gpu < 0:
                _mapped.release_read_pages()

    def enter(self, module: nn.Module, inputs: object) -> Callable[[], None] | None:
        """Returns what to call when the module's call ends."""
        if not self.attached or self.capturing or _private.is_tracing():
            return None
        if (self.stack and threading.get_ident() == self.turn.ident) or _private.in_backward():
            return self.begin_call(module, inputs)
        with self.lock:  # Or another thread could take the turn before this call is on the stack.
            if self.gets_turn(module):
                return self.begin_call(module, inputs)
            self.operations.withdraw()
            return self.turn.visit(module.parameters())  # It may use those of its parts without calling them.

    def gets_turn(self, module: nn.Module) -> bool:
        if self.turn.earned and self.turn.is_mine():
            return True
        if is_trained_by_call(module):
            return self.turn.claim(module.parameters(), may_wait=not self.is_under_way(module))
        return self.turn.is_mine()

    def is_under_way(self, module: nn.Module) -> bool:
        """Whether the model that it belongs to is being called. That call may have handed it to a worker thread."""
        name = self.models.name_of(module)
        return bool(self.stack) and name is not None and prefix_of(name) == prefix_of(self.stack[0])

    def claim_for_backward(self) -> None:
        """No module call may have shown that this thread trains, as when it tunes a frozen model's input."""
        with self.lock:
            if not self.turn.earned and not self.turn.is_visiting():
                self.turn.claim((), may_wait=True)

    def begin_call(self, module: nn.Module, inputs: object) -> Callable[[], None] | None:
        if self.pause is not None and self.pause.admits(module):
            return None
        name = self.models.name_of(module)
        if self.inside or (name is None and (name := self.add_root(module)) is None):
            return None
        outermost = not self.stack and not _private.in_backward()
        trains = outermost and torch.is_grad_enabled()
        if trains:
            self.before_pass()
        if outermost:
            self.operations.close()
            name = name if self.place_in_plan is None else self.place_in_plan(module, name)
        self.watch_saved_tensors()
        if outermost or not self.passes_over(ENTER, name):
            with _private.unseen():
                uses = self.adopt_parameters(parameters_at(module))
            self.tick(FORWARD if trains else ENTER, name, uses, size_of(inputs) if outermost else 0)
        if outermost:
            self.tape.begin_pass(module, trains)
        if self.tape.installed:
            self.tape.entering(module)
        self.stack.append(name)
        return partial(self.leave, name, len(self.stack) - 1)

    def leave(self, name: str, depth: int) -> None:
        if depth:
            del self.stack[depth:]
            if not self.passes_over(EXIT, name):
                self.tick(EXIT, name)
            return
        with self.lock:
            self.stack.clear()
            self.turn.call_ended.notify()
            self.tape.end_pass()
            self.tick(EXIT, name)

    def add_root(self, module: nn.Module) -> str | None:
        name = self.models.add_root(module)
        if name is not None:
            self.name_parameters()
        return name

    def watch_saved_tensors(self) -> None:
        _private.ensure_saved_tensor_hooks(self.pack, self.unpack)

    def _operands(self, node: int, buffer: Buffer | None) -> list[Buffer]:
        """An operation saves or unpacks its tensors one by one before it computes, so each stays for the others."""
        if node != self.node:
            self.node, self.operands = node, []
        if buffer is not None:
            self.operands.append(buffer)
        return self.operands

    def pack(self, tensor: Tensor) -> Saved:
        key, weight = _private.storage_key(tensor), is_weight(tensor)
        buffer = known = self.buffers.find_key(key) if key in self.buffers.by_key else None
        if not self.attends():
            return Saved(tensor, known, "", weight)
        size = _native.peek(key)[2] if key and not weight and (known is None or self.buffers.deaths) else 0
        is_kept = size >= _native.MIN_BYTES and known is None and key in self.kept.by_key and self.kept.holds(key)
        is_new = size >= _native.MIN_BYTES and not is_kept
        label = self.stack[-1] if self.stack else ""
        quiet = self.passes_quietly(SAVE, label, known, size if is_new else 0)
        if is_new and not quiet:
            buffer = self.adopt(tensor, ACTIVATION)
        saved = Saved(tensor, buffer, label, weight)
        if is_kept or (is_new and quiet):
            self.kept.add(key, saved)
        if buffer is not None or not quiet:
            self._operands(_private.forward_node(), buffer)
        if self.tape.installed:
            self.tape.saving(tensor, None if buffer is known else buffer)
        if not quiet:
            self.tick(SAVE, label, self.owned + self.operands)
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        if saved.buffer is not None:
            self.tape.unpacking(saved.buffer)
        if not self.passes_quietly(UNPACK, saved.label, saved.buffer, 0):
            self.tick(UNPACK, saved.label, self._operands(_private.backward_node(), saved.buffer))
        elif saved.buffer is not None:
            self._operands(_private.backward_node(), saved.buffer)
        if saved.buffer is not None and saved.buffer.recipe is not None:
            saved.buffer.recompute()  # The engine has done so unless it was out of reach, or the buffer never left.
        if self.unpacked is not None:
            self.unpacked.append(saved)
        return saved.checked()

    def unpack_all(self, fetch: Callable[[], tuple[Tensor | None, ...]]) -> tuple[Tensor | None, ...]:
        """A custom function's `saved_tensors`. Without hooks those are the very objects that it saved."""
        unpacked: list[Saved] = []
        outer, self.unpacked = self.unpacked, unpacked
        try:
            tensors = fetch()
        finally:
            self.unpacked = outer
        if len(unpacked) != sum(tensor is not None for tensor in tensors):  # Other hooks have packed them.
            return tensors
        holders = iter(unpacked)
        return tuple(None if tensor is None else next(holders).as_saved(tensor) for tensor in tensors)

    def accumulate(self, name: str | None, _: Tensor) -> None:
        gradient = self.buffers.by_name.get((GRADIENT, name or ""))
        self.tick(ACCUMULATE, name or "", () if gradient is None else (gradient,))

    def gradient_ready(self, parameter: Tensor) -> None:
        buffer = self.buffers.find(parameter)
        if buffer is not None and buffer.name is not None:
            buffer.other_user = None
            gradient = self.adopt(parameter.grad, GRADIENT, buffer.name)
            self.tick(GRADIENT_READY, buffer.name, () if gradient is None else (gradient,))
            if gradient is not None:
                self.operations.norms.gradient_ready(parameter, gradient)

    def detach(self) -> None:
        self.attached = False
        self.operations.close()
        self.tape.close()
        _private.withdraw_saved_tensor_hooks(self.pack)
        self.remove_hooks()

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


for _hook in (Ticker.pack, Ticker.unpack, Ticker.leave, Ticker.accumulate, Ticker.gradient_ready):
    _private.never_compile(_hook)
