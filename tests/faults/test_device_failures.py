"""A device that runs out of memory, and a driver that fails. tests/gpu has the refusal to pin memory."""

import itertools

import mock_gpu
import pytest
import torch
from offplan._memory import devices
from survivor import Fault, Survivor

STEPS = 12


class Full(Fault):
    """In every other step the allocations of fetches start to fail, each time later."""

    lingers = False

    def arm(self, step):
        owner = devices.Device
        allocate, count = owner.allocate, itertools.count()

        def fail_late(*arguments):
            if step % 2 and next(count) >= 2 * step - 2:
                raise torch.OutOfMemoryError("the device is out of memory")
            return allocate(*arguments)

        owner.allocate = fail_late
        self.undo = lambda: setattr(owner, "allocate", allocate)

    def disarm(self):
        self.undo()


class FailingDriver(Fault):
    def __init__(self, function):
        self.function = function

    def arm(self, step):
        mock_gpu.fail(self.function, mock_gpu.UNKNOWN_ERROR, skip=step - 1, times=-1 if step % 2 else 0)

    def disarm(self):
        mock_gpu.fail(self.function, 0, times=0)


@pytest.mark.any_device
def test_a_script_can_go_on_after_running_out_of_memory(rigs):
    failures = rigs("transfers").survives(Full(), STEPS).result.failures
    assert {failure.kind for failure in failures} == {"OutOfMemoryError"}


@pytest.mark.cuda
@pytest.mark.parametrize("function", ["cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuEventRecord", "cuStreamWaitEvent"])
def test_a_script_can_go_on_after_a_driver_error(rigs, function):
    failures = rigs("transfers").survives(FailingDriver(function), STEPS).result.failures
    assert failures
    for failure in failures:
        assert failure.kind == "Error"
        assert function in failure.message


def lose_the_context():
    survivor, messages = Survivor(), []
    survivor.step(0)
    mock_gpu.fail("cuMemcpyHtoDAsync", mock_gpu.ILLEGAL_ADDRESS, skip=1)
    for step in range(1, 4):
        try:
            survivor.step(step)
        except RuntimeError as error:
            messages.append(str(error))
    return messages


@pytest.mark.cuda
@pytest.mark.parametrize("plan", ["transfers", "little host memory"])
def test_a_lost_context_is_named_in_every_later_step(rigs, plan):
    messages = rigs(plan).run(lose_the_context).result
    assert len(messages) == 3  # In the step of the loss, PyTorch's own kernels may be the first to fail.
    assert all("ILLEGAL_ADDRESS" in message or "illegal memory access" in message for message in messages[1:]), messages
