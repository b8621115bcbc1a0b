"""A GPU on which a mechanism fails is refused before anything moves."""

import pytest
import torch
from harness import Stages
from models import Net, batch, train
from offplan import _native, _torch
from offplan._memory import writes

pytestmark = pytest.mark.cuda


def blind_to_list_kernels():
    writes.needs_watch = lambda _: False


def deaf_to_repointing():
    _native.transplant = lambda *_: None


def without_marks():
    _torch.watch = lambda _: None


def with_twins_that_never_part():
    _torch.twin = lambda storage: storage


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (blind_to_list_kernels, "a repointed tensor does not count as written after a list kernel"),
        (deaf_to_repointing, "a repointed tensor reads wrong values"),
        (without_marks, "a repointed tensor counts as written before"),
        (with_twins_that_never_part, "a copy-on-write copy does not keep its values"),
    ],
)
def test_a_failing_mechanism_is_named(folder, spoil, fault):
    def script(see):
        spoil()
        train(see, Net().cuda(), data=lambda step: batch(step).cuda())

    stages = Stages(folder)
    refusal = stages.record(script, fails=True)
    assert f"offloading would give wrong results on {name_of_gpu(stages)}" in refusal.error
    assert fault in refusal.error
    assert not refusal.seen and not stages.profile.exists()


def name_of_gpu(stages):
    return stages.execute(lambda see: see.notes.update(name=torch.cuda.get_device_name())).notes["name"]
