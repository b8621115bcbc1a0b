"""Training functions for the mock GPU whose update the host may run. Most return values that must be close to the plain
run's, and notes."""

import copy
import io
import os
import sys
import threading
from typing import NamedTuple
from unittest import mock

import torch
from gpu_scripts import refuse_pinning
from offplan._features.host import memory
from offplan._session.session import Session
from torch import nn

WIDTH, BATCH, LAYERS, STEPS = 192, 8, 4, 4
ADAM = {"lr": 1e-2, "eps": 1e-3}  # A smaller eps would magnify the last bits of gradients near zero.


class Result(NamedTuple):
    values: list
    notes: dict


class Normalised(torch.optim.Optimizer):
    """Needs all gradients at once, and counts its calls."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        norm = sum(p.grad.square().sum() for group in self.param_groups for p in group["params"]).sqrt()
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["average"] = torch.zeros_like(p)
                state["average"].to(p.device).lerp_(p.grad, 1 / group["calls"])
                p.sub_(state["average"] / norm, alpha=group["lr"])


class Training:
    def __init__(self, make=torch.optim.AdamW, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.values, self.notes, self.dtype = [], {}, dtype
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
        self.model = nn.Sequential(*blocks).to("cuda", dtype)
        self.weights = [block[0].weight for block in self.model]
        parameters = list(self.model.parameters())
        options = {**ADAM, **options} if issubclass(make, torch.optim.Adam) else options
        self.optimizer = make([{"params": parameters[:3]}, {"params": parameters[3:], "lr": 3e-3}], **options)

    def loss(self):
        return self.model(torch.randn(BATCH, WIDTH, dtype=self.dtype, device="cuda")).square().sum()

    def step(self):
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        states = (self.optimizer.state.get(p, {}) for p in self.model.parameters())
        return [value for state in states for _, value in sorted(state.items())]

    def note_state(self):
        self.notes.setdefault("on_host", []).append(sum(value.is_cpu for value in self.state() if value.dim() == 2))

    def keep(self, *tensors):
        self.values += [tensor.detach().to("cpu", torch.float64, copy=True).numpy() for tensor in tensors]

    def run(self, step=None, steps=STEPS):
        for number in range(steps):
            self.step() if step is None else step(number)
            self.note_state()
        self.keep(*self.model.parameters(), *self.state())
        return Result(self.values, self.notes)


def ordinary(**options):
    return Training(**options).run()


def twice():
    first, second = Training(), Training()
    first.run()
    values, notes = second.run()
    return Result(values + first.run().values, notes)


def clipping(bounds=(1, 1e6, 1, 1e6), **options):
    """A bound of 1 bites."""
    t = Training(**options)

    def step(number):
        t.loss().backward()
        t.keep(nn.utils.clip_grad_norm_(t.model.parameters(), bounds[number]))
        t.optimizer.step()
        t.optimizer.zero_grad()

    return t.run(step, len(bounds))


def look(t, weight, state):
    t.keep(weight, weight.grad, *state.values())


def fork(t, weight, state):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def change_rate(t, weight, state):
    t.optimizer.param_groups[1]["lr"] /= 2


def change_weight(t, weight, state):
    weight.data[3] = 1


def change_gradient(t, weight, state):
    weight.grad.data.mul_(2)


def change_moment(t, weight, state):
    state["exp_avg"].data.zero_()


def replace_moment(t, weight, state):
    state["exp_avg"] = state["exp_avg"] * 2


def change_count(t, weight, state):
    state["step"].data.add_(5)


def change_through_numpy(t, weight, state):
    state["exp_avg_sq"].numpy()[:] = 1


CHANGES = [
    look,
    fork,
    change_rate,
    change_weight,
    change_gradient,
    change_moment,
    replace_moment,
    change_count,
    change_through_numpy,
]


def changed(change):
    """Once, between backward and the step. A view of another moment must follow every update."""
    t, views = Training(), []

    def step(number):
        t.loss().backward()
        if number == STEPS - 1:
            change(t, t.weights[-1], t.optimizer.state[t.weights[-1]])
        t.optimizer.step()
        t.optimizer.zero_grad()
        views.append(t.optimizer.state[t.weights[1]]["exp_avg"][2:])
        t.keep(views[0])

    return t.run(step)


def busy_loop():
    """A scheduler, accumulation, clipping, a parameter without a gradient, and an evaluation."""
    t = Training(weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(t.optimizer, 0.02, total_steps=8)

    def step(number):
        for _ in range(1 + number % 2):
            t.loss().backward()
        t.keep(nn.utils.clip_grad_norm_(t.model.parameters(), 1), t.weights[0].grad)
        if number in (0, 2):
            t.weights[number].grad = None
        t.optimizer.step()
        scheduler.step()
        t.optimizer.zero_grad(set_to_none=number != 1)
        with torch.no_grad():
            t.keep(t.loss())

    return t.run(step)


def loss_scaling(**options):
    """The scale overflows in the second step. A fused optimizer is left to unscale, and to skip that step."""
    t, scaler = Training(**options), torch.amp.GradScaler("cuda", 1000)

    def step(number):
        scaler.scale(t.loss() * (float("inf") if number == 1 else 1)).backward()
        scaler.step(t.optimizer)
        scaler.update()
        if number != 1:
            t.keep(t.weights[0].grad)
        t.optimizer.zero_grad()

    return t.run(step)


def with_closure():
    t = Training(Normalised)

    def step(_):
        t.optimizer.zero_grad()
        t.optimizer.step(lambda: t.loss().backward())

    return t.run(step)


def refused_pinning():
    """Weights and gradients then cannot go home."""
    refuse_pinning()
    return ordinary()


def stale_graph():
    t = Training()
    loss = t.loss()
    loss.backward(retain_graph=True)
    t.optimizer.step()
    try:
        loss.backward()
    except RuntimeError as error:
        return str(error)
    return None


def saved(t):
    file = io.BytesIO()
    torch.save((t.model.state_dict(), t.optimizer.state_dict()), file)
    return file.getvalue()


def load(t, checkpoint):
    weights, state = torch.load(io.BytesIO(checkpoint))
    t.model.load_state_dict(weights)
    t.optimizer.load_state_dict(state)
    torch.manual_seed(1)


def checkpoint(**options):
    t = Training(**options)
    t.run(steps=2)
    return saved(t)


def resumed(checkpoint, after_steps=0, **options):
    t = Training(**options)
    for _ in range(after_steps):
        t.step()
    load(t, checkpoint)
    return t.run(steps=2)


def snapshots():
    """Asks for the state on the CPU and keeps it, and then moves it back as `optimizer_to` helpers do."""
    t, kept = Training(), []

    def step(_):
        for state in t.optimizer.state.values():
            value = state["exp_avg"]
            if value.dim() == 2:
                kept.append(value.cpu())
                state["exp_avg_sq"] = state["exp_avg_sq"].to("cuda")
        t.step()

    t.run(step)
    t.keep(*kept)
    return Result(t.values, t.notes)


def closed(**options):
    t = Training(**options)

    def step(number):
        if number == 2 and Session.current:
            Session.current.close()
        t.step()

    result = t.run(step)
    return result._replace(notes={**t.notes, "dtypes": {value.dtype for value in t.state() if value.dim()}})


def closed_within_a_step(**options):
    """As a signal handler might, while the host is at work on a home."""
    t, home_of = Training(**options), memory.home_of

    def close_meanwhile(*args):
        home = home_of(*args)
        Session.current.close()
        return home

    def step(number):
        with mock.patch.object(memory, "home_of", close_meanwhile if number == 2 else home_of):
            t.step()

    return t.run(step)


def stepped_on_another_thread():
    t = Training()

    def step(number):
        t.loss().backward()
        if number == 2:
            helper = threading.Thread(target=t.optimizer.step)
            helper.start()
            helper.join()
        else:
            t.optimizer.step()
        t.optimizer.zero_grad()

    return t.run(step)


def with_edits(**options):
    """In bfloat16, where small steps add up only in a master. Also gives what float32 makes of the same gradients."""
    t = Training(dtype=torch.bfloat16, **options)
    history = [copy.deepcopy(t.model.state_dict())]

    def step(number):
        t.loss().backward()
        history.append([p.grad.clone() for p in t.model.parameters()])
        t.optimizer.step()
        t.optimizer.zero_grad()
        if number == 1:
            edit(t)

    t.run(step)
    return [weight.detach().float().cpu().numpy() for weight in t.weights], pickled(history)


def edit(t):
    t.weights[0].data[::2] = 0.5
    t.model[1][0].load_state_dict({"weight": torch.full((WIDTH, WIDTH), 0.25)}, strict=False)
    t.weights[2].data = torch.full_like(t.weights[2], -0.25)


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def replayed_in_float32(history, **options):
    start, *gradients = torch.load(io.BytesIO(history))
    t = Training(**options)
    t.model.load_state_dict(start)
    for number, step in enumerate(gradients):
        for parameter, gradient in zip(t.model.parameters(), step, strict=True):
            parameter.grad = gradient.float()
        t.optimizer.step()
        if number == 1:
            edit(t)
    return [weight.detach().bfloat16().float().cpu().numpy() for weight in t.weights]


def interrupted(**options):
    """Ctrl-C strikes at one line after another of the host's code. Returns how often, and what was amiss after it."""
    t, faults = Training(**options), []
    t.step()
    for strikes, line in enumerate(range(1, 10**6, 41)):
        torch.set_grad_enabled(True)  # Ctrl-C can keep `no_grad` from ending, in a plain run too.
        t.loss().backward()
        before = [weight.detach().clone() for weight in t.weights]
        if not interrupt_at(line, t.optimizer.step):
            return strikes, faults
        for weight, old in zip(t.weights, before, strict=True):
            if weight.is_cpu or weight.grad.is_cpu or not (weight - old).abs().max() < 0.1:
                faults.append(line)
        if sum(len(group["params"]) for group in t.optimizer.param_groups) != 2 * LAYERS:
            faults.append(line)
        t.optimizer.zero_grad()
    return None


def interrupt_at(line, function):
    def trace(frame, event, _):
        nonlocal line
        if "/offplan/_features/host/" not in frame.f_code.co_filename:
            return None
        line -= event == "line"
        if line == 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False
