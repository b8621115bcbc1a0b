"""The plan in force is replaced between two steps."""

import itertools

import offplan
import pytest
from harness import Stages, execute
from models import Net, train

pytestmark = pytest.mark.any_device

ORDER = ["roomy", "roomy", "tight", "tight", "tight", "recipes", "recipes", "recipes", "roomy", "roomy", "roomy"]


def moved(stats):
    return sum(stats["fetched_bytes"].values()), stats["recomputed_bytes"]


def test_each_plan_takes_over_and_a_bad_one_does_not(folder):
    stages = Stages(folder)
    stages.record(lambda see: train(see, Net()), steps=1)
    flags = {"roomy": ["10GiB"], "tight": ["min"], "recipes": ["min", "--policy", "recompute", "--set", "grain=all"]}
    for name, options in flags.items():
        stages.generate(*options)
        stages.plan.rename(folder / name)
    (folder / "torn").write_text((folder / "tight").read_text()[:-50])

    def script(see):
        runtime, totals = offplan.load(folder / ORDER[0], spill_dir=folder), [(0, 0)]

        def switch(step):
            totals.append(moved(runtime.stats()))
            with pytest.raises(offplan.Error, match="torn"):
                runtime.switch(folder / "torn")
            if ORDER[step + 1 :][:1] not in ([], [ORDER[step]]):
                runtime.switch(folder / ORDER[step + 1])

        def refuse(*_):
            with pytest.raises(offplan.Error, match="only between two steps"):
                runtime.switch(folder / "tight")

        model = Net()
        model.head.register_forward_hook(refuse)
        train(see, model, after=switch, steps=len(ORDER))
        see.notes["steps"] = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(totals)]
        see.notes["stats"] = runtime.stats()

    run = execute(script)
    assert run.seen == execute(lambda see: train(see, Net(), steps=len(ORDER))).seen
    steps = run.notes["steps"]
    assert steps[1] == steps[10] == (0, 0)
    assert steps[4][0] > 0 == steps[4][1]
    assert steps[7][1] > 0
    assert run.notes["stats"]["steps_off_plan"] == 0
