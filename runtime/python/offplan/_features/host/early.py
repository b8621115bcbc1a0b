"""Runs the host's kernels during backward, on a thread of their own, as each gradient lands at its home.

They write only to spares. `step` commits those if all inputs are still the same, and otherwise runs the kernel again.
"""

from __future__ import annotations

import contextlib
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from offplan import _native, _torch
from offplan._features.host import kernels, memory
from offplan._features.host.memory import Fence
from offplan._features.host.state import HostState, Lodging
from offplan._memory.buffers import PINNED, Buffer
from offplan._step.features import Update
from offplan._step.forecast import Forecast, Inputs, Job, Score, jobs_of
from offplan._step.optimizers import state_of
from offplan._step.ticks import Ticker

MASTER = "master"


class Draft:
    def __init__(self, job: Job, inputs: object, lodging: Lodging, moments: dict[str, Tensor]) -> None:
        self.job, self.inputs, self.lodging, self.master, self.moments = job, inputs, lodging, lodging.master, moments
        # The script may write to the moments or free them while the kernel reads.
        self.twins = [_torch.twin(moment.untyped_storage()) for moment in moments.values()]
        self.home = bytearray()  # For the new weights.
        self.is_wanted, self.process = True, os.getpid()
        self.future: Future[None] | None = None

    def spare(self, key: str) -> Tensor:
        parameter, spare = self.job.parameter, self.lodging.spares.get(key)
        if spare is None or not kernels.same_layout(spare, parameter):
            spare = self.lodging.spares[key] = memory.empty(parameter, torch.float32)
        return spare

    def kernel(self, method: int, homes: list[int], new_home: int) -> partial[None]:
        """It touches no tensor, so that no tick ever waits for its thread."""
        (_, optimizer, _, _), group, parameter = self.job
        assert parameter.grad is not None
        master = None if self.master is None else self.spare(MASTER)
        new = kernels.addresses_of(None, None, master, *map(self.spare, self.moments))
        old = kernels.addresses_of(None, None, self.master, *self.moments.values())
        rule = kernels.rule_for(Fence(), method, group, state_of(optimizer, parameter))
        form, addresses = kernels.form_of(parameter, parameter.grad), (new_home, homes[1], *new[2:])
        threads = torch.get_num_threads() - 1  # Backward needs a core too.
        return partial(_native.host_update, method, form, addresses, threads, before=(*homes, *old[2:]), **rule)

    def run(self, sign: tuple[int, int], kernel: partial[None]) -> None:
        _native.await_sign(sign)
        if self.is_wanted:
            kernel()

    def join(self) -> bool:
        """A forked child has no thread to wait for."""
        future = self.future if self.process == os.getpid() else None
        has_run = future is not None and future.exception() is None and self.is_wanted
        self.twins.clear()
        return has_run

    def commit(self, engine: _native.Engine, weights: Buffer) -> bool:
        """The moments change their memory, so every alias of theirs follows."""
        if weights.snapshot() is not None or weights.inspect() & PINNED:
            return False
        if not _native.host_reach(engine, weights.handle, sys.maxsize)[0]:
            return False
        spares = self.lodging.spares
        pairs = [(moment.untyped_storage(), spares[key].untyped_storage()) for key, moment in self.moments.items()]
        if self.lodging.master is not self.master or not _native.swap_storages(pairs):
            return False
        _native.change_home(engine, weights.handle, self.home)
        _torch.unwatch(self.job.parameter.untyped_storage())  # Whoever watches the storage must see a write.
        if self.master is not None:
            self.lodging.master, spares[MASTER] = spares[MASTER], self.master
        return True


def fills_storage(tensor: Any) -> bool:
    return bool(_torch.is_regular(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes)


class EarlyKernels:
    def __init__(self, ticker: Ticker, state: HostState) -> None:
        self.ticker, self.state = ticker, state
        self.forecast, self.score = Forecast(ticker), Score()
        self.waiting: list[Job] = []  # For the store of their gradients to start.
        self.drafts: dict[int, Draft] = {}  # By the parameter's identity.
        self.worker = ThreadPoolExecutor(1, "offplan")

    def on_gradient(self, parameter: Tensor, gradient: Buffer) -> None:
        ticker = self.ticker
        if self.forecast.known and not self.score.rest and ticker.attends():
            self.start()
            if _native.host_is_due(ticker.engine, gradient.handle):
                self.score.due += 1
                self.waiting += filter(None, [self.forecast.job_for(ticker.buffers.find(parameter))])

    def start(self) -> None:
        def run() -> None:
            inputs = Inputs(self.ticker)
            self.waiting = [job for job in self.waiting if not self.tries(job, inputs)]

        if self.waiting:
            self.ticker.call(run)

    def home_of(self, tensor: Tensor | None) -> int:
        buffer = self.ticker.buffers.find(tensor)
        if buffer is None or not buffer.note_writes() or (buffer.written and not buffer.away):
            return 0
        address = _native.current_home(self.ticker.engine, buffer.handle)
        return address and address + buffer.skew

    def tries(self, job: Job, inputs: Inputs) -> bool:
        """False if it is too soon."""
        (_, optimizer, _, _), group, parameter = job
        if not self.home_of(parameter.grad):
            return False
        known, lodging = inputs.of(job), self.state.lodgings.get(optimizer, {}).get(parameter)
        homes = [self.home_of(parameter), self.home_of(parameter.grad)]
        if known is None or lodging is None or not all(homes) or id(parameter) in self.drafts:
            return True
        if not all(map(fills_storage, (parameter, parameter.grad))) or not kernels.has_kernel(optimizer, *job[1:]):
            return True
        method, state = kernels.METHODS[type(optimizer)], state_of(optimizer, parameter)
        moments = {key: state.get(key) for key in kernels.moments_for(method, group)}
        arrays = [*moments.values(), *([lodging.master] if parameter.dtype != torch.float32 else ())]
        would_wait = any(
            isinstance(value, Tensor) and value.is_cuda
            for value in _torch.leaves([*map(group.get, optimizer.defaults), *state.values()])
        )
        if would_wait or not all(kernels.is_fit(array, parameter) and fills_storage(array) for array in arrays):
            return True
        draft = self.drafts[id(parameter)] = Draft(job, known, lodging, cast(dict[str, Tensor], moments))
        engine, weights = self.ticker.engine, self.ticker.buffers.find_all([parameter])[0]
        if new_home := _native.take_spare(engine, weights.handle, draft.home):
            kernel = draft.kernel(method, homes, new_home + weights.skew)
            with contextlib.suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                draft.future = self.worker.submit(draft.run, _native.post_sign(engine), kernel)
        return True

    def jobs_at(self, update: Update) -> dict[Buffer, Job]:
        self.forecast.learn(update)
        return jobs_of(update, self.ticker) if self.drafts or self.waiting else {}

    def commits(self, parameter: Tensor, jobs: dict[Buffer, Job], lodging: Lodging) -> bool:
        self.start()
        draft, weights, done = self.drafts.get(id(parameter)), self.ticker.buffers.find(parameter), self.score.done
        if draft is None or weights is None or weights not in jobs:
            return False

        def commit() -> None:
            if has_run and draft.lodging is lodging and Inputs(self.ticker).of(jobs[weights]) == draft.inputs:
                self.score.done += draft.commit(self.ticker.engine, weights)
            _native.give_spare(self.ticker.engine, 0, draft.home)
            self.drafts.pop(id(parameter), None)

        has_run = draft.join()
        self.ticker.call(commit)
        if self.score.done > done:
            torch.autograd.graph.increment_version(parameter)
            if kernels.METHODS[type(draft.job.update.optimizer)] == kernels.ADAM:
                state_of(draft.job.update.optimizer, parameter)["step"].add_(1)
        return self.score.done > done

    def discard(self) -> None:
        """On return the thread is idle."""
        for draft in self.drafts.values():
            draft.is_wanted = False
        for draft in self.drafts.values():
            draft.join()
            self.ticker.call(_native.give_spare, self.ticker.engine, 0, draft.home)
        self.drafts, self.waiting = {}, []
        self.forecast.forget_jobs()
