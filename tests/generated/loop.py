"""Runs the script that a scenario describes."""

import contextlib
import warnings

import torch
from actions import Mishap
from harness import DEVICE, digest, placed
from models import batch
from networks import Network
from scenarios import STEPS
from torch import nn
from updates import UPDATES

FAILED = "failed"
CLIPPINGS = {
    None: lambda _: None,
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5),
    "foreach norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True),
    "value": lambda parameters: parameters and nn.utils.clip_grad_value_(parameters, 0.001),
}


@contextlib.contextmanager
def in_order():
    """A hook in backward may run on a side stream, and its action touches what the default stream works on."""
    if DEVICE == "cpu" or (current := torch.cuda.current_stream()) == torch.cuda.default_stream():
        yield
        return
    current.wait_stream(torch.cuda.default_stream())
    try:
        yield
    finally:
        torch.cuda.default_stream().wait_stream(current)


class Loop:
    def __init__(self, scenario):
        torch.manual_seed(scenario.seed)
        self.scenario = scenario
        self.model = placed(Network(scenario))
        self.optimizers = UPDATES[scenario.update](list(self.model.parameters()))
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=4, enabled=scenario.scaling and bool(self.optimizers))
        self.length, self.passes = scenario.length, scenario.passes
        self.step, self.moment = 0, ""
        self.activations, self.kept, self.seen = [], {}, []
        self.later = []  # What is to be done at the end of a step, after that step's number.

    def see(self, *values):
        self.seen.append((f"step {self.step}, {self.moment}", digest(values)))

    def reach(self, moment, place=None):
        """Within a pass, each event has its own block."""
        self.moment = moment
        for event in self.scenario.events:
            here = place in (None, event.number % len(self.model.route))
            if event.moment == moment and self.step in event.steps and here:
                with torch.no_grad(), in_order():
                    event.action(self, event)

    def after_block(self, place, x):
        if any(event.target == "activations" for event in self.scenario.events):
            self.activations.append(x)
        if x.requires_grad:
            x.register_hook(lambda _: self.reach("in backward", place))
        self.reach("in forward", place)

    def run_pass(self, number):
        self.activations = []
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.scenario.autocast):
            loss = self.model(batch(STEPS * number + self.step, self.length), self.after_block)
        self.reach("after forward")
        self.scaler.scale(loss).backward()
        self.see(loss)

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        trained = [p for p in self.model.parameters() if p.grad is not None]
        self.see(CLIPPINGS[self.scenario.clipping](trained))
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in () if self.optimizers else trained:
            parameter.data -= 0.01 * parameter.grad

    def run_step(self):
        self.reach("before the step")
        for number in range(self.passes):
            self.run_pass(number)
        self.reach("after backward")
        self.update()
        self.reach("after the update")
        self.model.zero_grad(set_to_none=not self.scenario.keeps_gradients)
        self.reach("after the step")

    def finish_until(self, step):
        due, self.later = [work for at, work in self.later if at <= step], [e for e in self.later if e[0] > step]
        for work in due:
            work()

    def run(self):
        for self.step in range(STEPS):
            try:
                self.run_step()
            except Mishap:
                self.seen.append((f"step {self.step}", FAILED, "a mishap"))
            except RuntimeError as error:  # Autograd must refuse exactly what it refuses in a plain run.
                if "modified by an inplace operation" not in str(error) and "modified inplace" not in str(error):
                    raise
                self.seen.append((f"step {self.step}", FAILED, "a saved tensor was modified"))
            finally:
                self.finish_until(self.step)
        self.finish_until(STEPS)
        self.moment = "at the end"
        self.see(self.model, self.optimizers, [p.grad for p in self.model.parameters()])
        return self.seen


def train(scenario):
    """Returns what the script saw, with the moment of each."""
    warnings.simplefilter("ignore")
    return Loop(scenario).run()
