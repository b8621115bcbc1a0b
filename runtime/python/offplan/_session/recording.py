"""A session that records a few steps, writes the profile and stops the script."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from offplan import _native, _torch
from offplan._features.early.survey import EarlySurvey
from offplan._features.host.survey import Survey
from offplan._features.inference.recorder import CallRecorder
from offplan._features.parallel.company import PATIENCE_S, Company, local_count
from offplan._features.recompute.trials import TrialTape
from offplan._memory import devices
from offplan._memory.devices import Device
from offplan._session import kit
from offplan._session.launcher import Launcher
from offplan._session.onward import run_on
from offplan._session.session import Session
from offplan._session.stopping import Stop
from offplan._step.ticks import Ticker
from offplan._step.uses import Uses
from offplan._torch import ranks
from offplan._torch.ranks import Rank

UNTIMED_STEPS = ("warming up", "finding what each operation uses")
CALLS_BEFORE_HINT = 32
# How long the rest of a job gets to end once one rank has, and a server to make another call.
GRACE_S = 5


def say(message: str) -> None:
    devices.say(message, speaker="offprof")


def say_for_node(message: str) -> None:
    """What every rank would say alike."""
    if (rank := ranks.current()) is None or rank.speaks_for_node():
        say(message)


class RecordingSession(Session):
    calls: CallRecorder  # Like the surveys, it comes with the ticker.
    survey: Survey
    early: EarlySurvey
    most_calls: int | None = None  # The user has said that this is inference, and when to stop it.
    meeting: str | None = None  # The file by which the launcher's ranks know of each other.
    launcher = Launcher(None)
    runs_on = False  # The script is not to be stopped.
    stop: Stop | None = None

    def __init__(
        self, output: str, steps: int, spill_dir: str | None, command: str, claim: Callable[[bool], None]
    ) -> None:
        self.output, self.spill_dir, self.command = output, spill_dir, command
        self.total_steps = len(UNTIMED_STEPS) + steps
        self.signature: list[str] = []
        self.discovery: Uses | None = None
        self.written = False
        self.company: Company | None = None
        self.step_began, self.step_s = time.monotonic(), 0.0
        super().__init__(None if devices.gpu_may_be_used() else "cpu", None, claim)

    def open_engine(self, device: Device) -> _native.Engine:
        engine = device.open_engine(None, self.spill_dir, False, _torch.profiler_is_running())
        say_for_node(
            f"recording {self.total_steps} steps on {device.where}, with everything offloaded; they will be slow"
        )
        return engine

    def opened(self, ticker: Ticker) -> None:
        self.calls, self.survey = CallRecorder(self, self.counted), Survey(ticker.buffers)
        self.early = EarlySurvey(self.operations)
        surveys = [*([self.survey] if ticker.device.gpu >= 0 else ()), self.early]
        self.features.add(TrialTape(ticker), *kit.for_recording(self, ticker), self.calls, *surveys)
        super().opened(ticker)

    def join_job(self, ticker: Ticker, rank: Rank) -> None:
        self.company = Company(self.meeting, rank)
        self.output += f".rank{rank.number}"  # The launcher merges them.
        _native.share_host(ticker.engine, local_count(rank))

    def identify(self, ticker: Ticker, describe: Callable[[], list[str]]) -> None:
        self.signature = describe()

    def wrong_device(self, found: str) -> str:
        return f"the recording began on {self.device_type}, but the model is on {found}; use the CPU or one CUDA GPU"

    def after_step(self, ticker: Ticker) -> None:
        if self.written:
            return
        now = time.monotonic()
        self.step_began, self.step_s = now, now - self.step_began
        purpose = UNTIMED_STEPS[self.steps - 1] if self.steps <= len(UNTIMED_STEPS) else "timed"
        say_for_node(f"step {self.steps} of {self.total_steps} ({purpose}): {self.step_s:.1f} s")
        self.stop_discovery()
        if self.company is not None:
            self.company.count()
        if self.steps == 1 and Uses.is_possible():
            self.discovery = Uses(ticker, ticker.engine.touch).__enter__()
        if self.steps == self.total_steps:
            self.write(ticker)
            self.go_on(ticker)

    def counted(self, calls: int) -> None:
        if self.most_calls is None and calls == CALLS_BEFORE_HINT:
            say(f"{calls} calls and no backward pass; if the script does not train, `--calls N` stops it sooner")
        if self.most_calls is not None and calls >= self.most_calls and not self.written:
            self.write_calls()
            self.go_on(self.calls.ticker)
            if self.stop is not None:  # A server may never make another call.
                self.launcher.ask_to_stop(GRACE_S if self.company is None else self.stop.patience_s)

    def go_on(self, ticker: Ticker) -> None:
        fate = "runs on to its end" if self.runs_on else "will be stopped before its next step or call"
        say_for_node(f"the recording is complete; the script {fate}")
        if self.runs_on:
            self.features.remove(self.calls, self.survey, self.early)
            try:
                with ticker.lock:
                    run_on(self, ticker, self.output)
            except (_native.Error, OSError) as error:
                say(f"it has no plan, so tensors move only as they are needed, which is slow: {error}")

    def conclude(self, ticker: Ticker) -> None:
        """Nothing that the command does from here on replaces the profile."""
        self.launcher.note_recording()
        if not self.runs_on:
            ranks_here = 1 if self.company is None else self.company.count()
            self.stop = Stop(self, ticker, self.launcher, ranks_here, PATIENCE_S + self.step_s)
            self.features.add(self.stop)

    def write_calls(self) -> None:
        """An evaluation that follows the training, in a process of its own, must not replace its profile."""
        self.written, self.signature = True, self.calls.lines
        if not os.path.exists(self.output):
            count = self.calls.calls.total()
            say(f"the script made {count} calls and no backward pass, so this is a profile of inference")
            self.write(self.calls.ticker)

    def stop_discovery(self) -> None:
        if self.discovery is not None:
            self.discovery.leave()
            self.discovery = None

    def write(self, ticker: Ticker) -> None:
        self.written = True
        say_for_node("measuring the links")
        description = kit.describe(ticker, self.signature, self.command)
        candidates = self.survey.candidates(), self.early.candidates()
        rank = None if self.company is None else self.describe_rank(self.company)
        with ticker.lock:
            ticker.engine.write_profile(os.fsencode(self.output), description, candidates, rank)
        if self.steps or self.most_calls:  # Any other inference may be followed by training, in another process.
            self.conclude(ticker)
        if self.company is not None:  # A launcher kills the other ranks if one ends badly, as gloo's may.
            self.company.meet(PATIENCE_S)

    def describe_rank(self, company: Company) -> tuple[int, int, int, int, int, Callable[[], None]]:
        company.meet(PATIENCE_S + self.step_s)
        if company.missed:
            say("another rank of this node did not finish recording in time, so the links are measured without it")
        return company.describe(*self.held_by_job())

    def at_exit(self) -> None:
        super().at_exit()
        if self.stop is not None:
            self.stop.at_exit()

    def finish(self, ticker: Ticker) -> None:
        self.stop_discovery()
        crashed = hasattr(sys, "last_value")
        if self.written or (crashed and self.company is not None):  # The other ranks are waiting for this one's end.
            return
        infers = self.calls.infers and self.calls.calls
        ended = f"the script ended after {self.steps} of {self.total_steps} steps"
        if infers and crashed:
            say("the script was stopped before any backward pass; to record a part of inference, use `--calls N`")
        elif infers:
            self.write_calls()
        elif self.steps <= len(UNTIMED_STEPS):
            say(f"the script ended after {self.steps} steps, and a recording needs {len(UNTIMED_STEPS) + 1} or more")
        elif isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            say_for_node(f"the script was interrupted after {self.steps} of {self.total_steps} steps")
        elif self.ends_alone():
            say(f"{ended}, without the other ranks; unless it failed, record fewer with `--steps`")
        else:
            say(f"{ended}; using those")
            self.write(ticker)

    def ends_alone(self) -> bool:
        """A rank's failure that ends in `sys.exit` shows only in that the others go on."""
        if self.company is not None:
            self.company.meet(GRACE_S)
        return self.company is not None and self.company.missed
