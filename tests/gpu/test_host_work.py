"""The host does no work that the plan has no use for. These count calls; the benchmarks measure time."""

import gc
from collections import Counter
from unittest import mock

import offplan
import pytest
import torch
from harness import Stages, assert_on_plan, fix_times
from models import Net, train
from offplan._memory import buffers
from offplan._step import norms, updates

pytestmark = [pytest.mark.cuda, pytest.mark.any_version]

LAYERS = 6


def counting(see):
    """Notes the calls in the last step."""
    calls = Counter()

    def counted(owner, name):
        function = getattr(owner, name)

        def call(*args):
            calls[name] += 1
            return function(*args)

        return mock.patch.object(owner, name, call)

    def clip(_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def note(_):
        see.notes["calls"] = calls.copy()
        calls.clear()

    model = Net(LAYERS)
    with counted(updates, "step_on"), counted(norms, "circumstances"), counted(buffers.Buffer, "pinned"):
        train(see, model, before=clip, after=note)


@pytest.fixture(scope="module")
def runs(build, folder):
    """The counts depend on the plan, so that is made from fixed times."""
    stages = Stages(folder)
    stages.record(counting)
    fix_times(build, stages.profile)
    stages.generate("min")
    plain, tight = stages.execute(counting), stages.run(counting)
    assert plain.seen
    assert tight.seen == plain.seen
    assert sum(tight.stats["stored_bytes"].values()) > 0, "nothing was offloaded"
    stages.generate("100%")
    roomy = stages.run(counting)
    assert_on_plan(roomy)
    assert roomy.seen == tight.seen
    return stages, tight, roomy


def test_slices_share_calls_where_there_is_room(runs):
    _, tight, roomy = runs
    assert tight.notes["calls"]["step_on"] >= LAYERS
    assert roomy.notes["calls"]["step_on"] <= 2


def test_no_norm_is_taken_early_of_a_gradient_that_stays(runs):
    _, tight, roomy = runs
    assert tight.notes["calls"]["circumstances"] > 0 == roomy.notes["calls"]["circumstances"]


def test_moves_of_ordinary_tensors_ask_python_nothing(runs):
    _, tight, _ = runs
    assert tight.stats["fetched_bytes"]["state"] > 0
    assert tight.notes["calls"]["pinned"] < LAYERS


def test_full_collections_are_rarer_only_while_a_gpu_is_open(runs):
    stages, _, _ = runs

    def script(_):
        young, middle, old = gc.get_threshold()
        with offplan.load(stages.plan):
            Net(LAYERS).cuda()
            assert gc.get_threshold() == (young, middle, 30 * old)
        assert gc.get_threshold() == (young, middle, old)

    stages.execute(script)
