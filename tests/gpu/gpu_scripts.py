"""Training scripts for the mock GPU. They never wait for the device unless that is their point."""

import contextlib
import io
from unittest import mock

import mock_gpu
import torch
from torch import nn

WIDTH, BATCH, LAYERS, STEPS = 256, 256, 4, 5


def random_batch():
    return torch.randn(BATCH, WIDTH, device="cuda")


@contextlib.contextmanager
def on_stream(stream):
    """Computes on another stream, with the waits before and after that a correct script has."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def alternating_streams():
    side = torch.cuda.Stream()
    return lambda step: on_stream(side) if step % 2 else contextlib.nullcontext()


class Training:
    def __init__(self, see, **options):
        self.see, self.losses = see, []
        with torch.device("cuda"):
            blocks = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS)]
        self.model = nn.Sequential(*blocks)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, **options)

    def step(self):
        loss = self.model(random_batch()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())

    def state(self):
        return [value for state in self.optimizer.state.values() for value in state.values() if value.dim() == 2]

    def at_peak(self, hook):
        """Early in each backward pass, where the smallest plan has the state away."""
        self.model[-1][1].bias.register_hook(hook)

    def note(self, name, value):
        self.see.notes.setdefault(name, []).append(value)

    def run(self, between=lambda: None, around=lambda step: contextlib.nullcontext()):
        for step in range(STEPS):
            with around(step):
                self.step()
            for name in ("host_syncs", "pinned_bytes"):
                self.note(name, mock_gpu.count(name))
            self.note("counts", mock_gpu.stats())
            between()
        self.see(self.losses, list(self.model.parameters()), self.state())


def ordinary(see):
    Training(see).run()


def fused(see):
    Training(see, fused=True).run()


def checkpoints(see):
    """Reads the optimizer's state between steps and at their peaks, and keeps it on the CPU, where some is already."""
    training, kept = Training(see), []

    def save(*_):
        training.note("state_on_host", sum(value.is_cpu for value in training.state()))
        file = io.BytesIO()
        torch.save(training.optimizer.state_dict(), file)
        file.seek(0)
        see([state["exp_avg"] for state in torch.load(file)["state"].values()])
        kept.extend(value.detach().cpu() for value in training.state())

    training.at_peak(save)
    training.run(save)
    see(kept)


def kept_views_of_state(see):
    """Takes views of the state at the peak of a late step, and writes through them after every step from then on."""
    training, views = Training(see), []

    def take(*_):
        if len(training.losses) == STEPS - 2:
            see.notes["views_on_host"] = sum(value.is_cpu for value in training.state())
            views.extend(value[1:] for value in training.state())

    def damp():
        for view in views:
            view.mul_(0.5)

    training.at_peak(take)
    training.run(damp)


def unplanned_accesses(see):
    training, norms = Training(see), []

    def meddle(*_):
        weights = [parameter.data for parameter in training.model.parameters()]
        norms.extend(weight.norm() for weight in weights)
        torch._foreach_mul_(weights[::3], 0.99)
        for value in (*weights[1::3], *weights[2::3], *training.state()):
            value.mul_(0.5)

    for block in training.model:  # Within a step too, when tensors are on their way in.
        block[0].register_forward_pre_hook(meddle)
        block[1].bias.register_hook(meddle)
    training.run(meddle)
    see(torch.stack(norms))


def evaluation(see):
    training, results = Training(see), []
    training.run(torch.no_grad()(lambda: results.append(training.model(random_batch()))))
    see(results)


def second_stream(see):
    Training(see).run(around=alternating_streams())


def replaced_on_a_second_stream(see):
    """Weights are made and freed on one stream, so the script needs no record_stream. Fetching them gives
    them blocks of the other stream, though."""
    side = torch.cuda.Stream()

    def replace(linear, _inputs):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            linear.weight.data = linear.weight.data * 0.99
        [torch.ones_like(linear.weight) for _ in range(4)]  # One of these gets the block that was freed.
        torch.cuda.current_stream().wait_stream(side)

    with on_stream(side):
        training = Training(see)
    for block in training.model:
        block[1].register_forward_pre_hook(replace)
    training.run()


def kept_activations(see):
    """Reads saved tensors long after they were made, when the runtime takes them for idle."""
    training, kept = Training(see), []
    for block in training.model:
        block[1].register_forward_hook(lambda _module, _inputs, output: kept.append(output))

    def read(*_):
        see([output.detach().clone() for output in kept])

    training.model.register_forward_hook(read)
    with mock.patch("offplan._memory.registry.IDLE_TICKS", 2):
        training.run(lambda: (read(), kept.clear()))


def refuse_pinning():
    mock_gpu.fail("cuMemHostRegister", mock_gpu.OUT_OF_MEMORY, times=-1)


def refused_pinning(see):
    refuse_pinning()
    ordinary(see)


def ignored_waits(by_compute, by_copies, see):
    training = Training(see)
    mock_gpu.ignore_waits(by_compute, by_copies)
    training.run()


def another_profiler(see):
    subscribed = 7  # OFF_TEST_FAULT_SUBSCRIBED
    mock_gpu.cupti().off_test_cupti_inject(subscribed, 1)
    ordinary(see)


def taken_over(see):
    """Another profiler starts once the recording is under way."""
    Training(see).run(lambda: mock_gpu.cupti().off_test_cupti_take_over(False))
