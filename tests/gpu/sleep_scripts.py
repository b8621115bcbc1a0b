"""Training scripts that sleep, unless they are the plain run."""

import mock_gpu
import offplan
import torch
from gpu_scripts import Training, alternating_streams, refuse_pinning
from offplan import _native, _torch


def on_device_bytes(training):
    """Of the large weights and their state. `data_ptr` would count as a write."""
    tensors = [*(weight for weight in training.model.parameters() if weight.dim() == 2), *training.state()]
    places = [_native.peek(_torch.storage_key(tensor)) for tensor in tensors]
    return sum(size for address, _, size in places if mock_gpu.is_device_memory(address))


def naps(see, sleeps=True):
    """Reads and writes the weights at every stage of a sleep and a wake."""
    training, sums = Training(see), []
    model, optimizer = training.model, training.optimizer

    def meddle():
        weights = [weight.data for weight in model.parameters()]
        torch._foreach_mul_(weights[:8], 0.99)
        for weight in weights[8:]:
            weight.mul_(0.99)
        sums.extend(weight.sum() for weight in weights)

    def nap():
        for call in (offplan.sleep, offplan.wake):
            move = sleeps and call(model, optimizer, wait=False)
            meddle()
            if sleeps:
                move.wait()
                training.note(call.__name__, on_device_bytes(training))
            meddle()

    nap()
    training.run(nap)
    see(torch.stack(sums))


def quiet_naps(see, sleeps=True):
    """Never waits for a wake, and trains on another stream in every other step."""
    training = Training(see)

    def nap():
        before = mock_gpu.count("host_syncs")
        move = offplan.sleep(training.model, training.optimizer, wait=False)
        training.note("syncs_to_start", mock_gpu.count("host_syncs") - before)
        move.wait()
        training.note("sleep", on_device_bytes(training))
        offplan.wake(training.model, training.optimizer, wait=False)

    training.run(nap if sleeps else lambda: None, alternating_streams())


def refused_pinning(see):
    refuse_pinning()
    quiet_naps(see)
