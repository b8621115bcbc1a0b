"""`offplan auto` runs a script once: it records the first steps, plans, and goes on."""

import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import offplan
import pytest
import torch
from harness import DEVICE, MIB, digest, execute
from models import Net, batch, train

pytestmark = pytest.mark.any_device


def wide(see):
    train(see, Net(layers=6, width=512), steps=6)


def fetched(outcome):
    return sum(outcome.stats["fetched_bytes"].values())


def test_limit_holds_from_the_start_and_the_kept_files_serve_the_other_commands(stages):
    plain = stages.execute(wide)
    files = {"plan": str(stages.plan), "profile": str(stages.profile)}
    least = stages.auto(wide, **files)
    limit = stages.between(0.6)
    run = stages.auto(wide, limit, **files)
    for outcome in (least, run):
        assert outcome.seen == plain.seen
        assert [outcome.stats[key] for key in ("steps", "steps_before_plan", "steps_off_plan")] == [6, 3, 0]
        assert outcome.peak <= outcome.stats["limit_bytes"], outcome.messages
    assert run.stats["limit_bytes"] == limit
    assert 0 < fetched(run) < fetched(least)
    assert run.messages.count("recorded step") == 3

    subprocess.run(["offplan", "check", stages.plan, stages.profile], check=True)
    again = stages.run(wide)
    assert again.seen == plain.seen
    assert again.stats["steps_off_plan"] == 0


@pytest.mark.cpu_only
@pytest.mark.parametrize(("table_rows", "kept_mib"), [(1 << 16, 0), (256, 3)], ids=["links", "base"])
def test_a_full_room_gives_way_to_measuring_the_links_and_to_a_growing_base(stages, table_rows, kept_mib):
    """The measurement takes a block as large as the largest buffer."""

    def script(see):
        model, kept, steps = Net(layers=24, width=256), [], []
        model.embed = torch.nn.Embedding(table_rows, 256).requires_grad_(False)
        for block in model.blocks:
            block.register_forward_hook(lambda *_: kept.append(b"x" * (kept_mib * MIB * (len(steps) == 2))))
        train(lambda *_: None, model, after=steps.append, steps=4)

    stages.auto(script, profile=str(stages.profile))
    limit = stages.generate("min")["limit_bytes"] + 8 * MIB
    run = stages.auto(script, limit)
    assert run.peak <= limit < stages.generate("100%")["limit_bytes"], run.messages


def test_recording_uses_the_room_and_finds_the_same_uses(stages):
    def clipped(see):
        model = Net()
        train(see, model, before=lambda _: torch.nn.utils.clip_grad_norm_(model.parameters(), 1), steps=3)

    found = []
    for limit in ("min", "10GiB"):
        run = stages.auto(clipped, limit, profile=str(stages.profile))
        found.append((fetched(run), [stages.query(f"select * from {table}") for table in ("buffers", "uses")]))
    assert found[1][1] == found[0][1]
    assert found[1][0] < 0.6 * found[0][0]


def test_limit_that_is_too_low_is_raised_unless_strict(stages):
    def script(see):
        train(see, Net(), steps=5)

    run = stages.auto(script, "1MiB")
    assert run.seen == stages.execute(script).seen
    assert run.messages.count("going on at the lowest limit") == 1
    assert run.peak <= run.stats["limit_bytes"]
    assert run.stats["steps_off_plan"] == 0
    strict = stages.auto(script, "1MiB", strict=True, fails=True)
    assert "offplan.Error" in strict.error or "_native.Error" in strict.error
    assert len(strict.seen) == 2


def test_a_failed_or_interrupted_planner_loses_nothing(stages):
    policy = stages.folder / "broken.lua"
    policy.write_text("return {plan = function() error('no luck') end}")

    def script(see):
        train(see, Net(), steps=5)

    def interrupted(see):
        model, run = Net(), subprocess.run

        def run_once(*args, **kwargs):
            patch.stop()
            os.kill(os.getpid(), signal.SIGINT)
            return run(*args, **kwargs)

        optimizer, patch = torch.optim.AdamW(model.parameters()), mock.patch.object(subprocess, "run", run_once)
        patch.start()
        for step in range(5):
            (loss := model(batch(step))).backward()
            try:
                optimizer.step()
            except KeyboardInterrupt:
                see.notes["interrupted"] = step
            optimizer.zero_grad()
            see(loss)
        see(model, optimizer)

    plain = stages.execute(script)
    failed = stages.auto(script, "min", "--policy", str(policy))
    assert failed.seen == plain.seen
    assert failed.messages.count("no plan could be made") == 1 and "no luck" in failed.messages
    resumed = stages.auto(interrupted)
    assert resumed.seen == plain.seen
    assert (resumed.notes["interrupted"], resumed.stats["plans_made"]) == (2, 1)


def test_only_the_first_passes_of_a_step_are_studied(stages):
    def script(see):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            for part in range(7):
                (loss := model(batch(7 * step + part))).backward()
            optimizer.step()
            optimizer.zero_grad()
            see(loss)
        see(model)

    def counted(see):
        from offplan._features.recompute.calls import Formula

        with mock.patch.object(Formula, "evaluate", autospec=True, side_effect=Formula.evaluate) as evaluate:
            script(see)
        see.notes["replays"] = evaluate.call_count

    files = {"plan": str(stages.plan), "profile": str(stages.profile)}
    run = stages.auto(counted, **files)
    assert run.seen == stages.execute(script).seen
    assert run.stats["steps_off_plan"] == 0
    assert '"repeat"' in stages.plan.read_text()
    ((recipes,),) = stages.query("select count(*) from recipes")
    assert recipes % 7 == 0
    assert 0 < run.notes["replays"] < recipes


def resume(path, model):
    saved = torch.load(path) if path.exists() else {"step": 0}
    if path.exists():
        model.load_state_dict(saved["model"])
    return saved["step"]


def rotates_checkpoints(see, model, learn):
    first = resume(Path("004.pt"), model)
    for step in range(first + 1, first + 5):
        learn(step)
        if step % 2 == 0:
            torch.save({"model": model.state_dict(), "step": step}, f"{step:03}.pt")
            for old in sorted(Path().glob("*.pt"))[:-2]:
                old.unlink()


def resumes_from_the_latest(see, model, learn):
    for step in range(resume(Path("ckpt.pt"), model), 4 + 4 * Path("ckpt.pt").exists()):
        learn(step)
        torch.save({"model": model.state_dict(), "step": step + 1}, "ckpt.pt")


def saves_on_the_way_out(see, model, learn):
    done = first = resume(Path("last.pt"), model)
    try:
        while done < first + 4:
            learn(done)
            done += 1
    finally:
        torch.save({"model": model.state_dict(), "step": done}, "last.pt")


@pytest.mark.cpu_only
@pytest.mark.parametrize("story", [rotates_checkpoints, resumes_from_the_latest, saves_on_the_way_out])
def test_a_second_run_in_a_folder_leaves_the_files_of_a_plain_one(stages, story):
    def script_in(name):
        def script(see):
            (stages.folder / name).mkdir(exist_ok=True)
            os.chdir(stages.folder / name)
            model = Net()
            optimizer = torch.optim.AdamW(model.parameters())

            def learn(step):
                (loss := model(batch(step))).backward()
                optimizer.step()
                optimizer.zero_grad()
                see(loss)

            story(see, model, learn)
            see({path.name: digest(torch.load(path)) for path in sorted(Path().iterdir())})

        return script

    for name in ("plain", "auto"):
        execute(script_in(name))
    run = stages.auto(script_in("auto"))
    assert run.seen == execute(script_in("plain")).seen
    assert (run.stats["steps"], run.stats["plans_made"]) == (4, 1)


@pytest.mark.parametrize("gradients", [False, True], ids=["no_grad", "careless"])
def test_inference_is_planned_after_a_few_calls_and_again_for_a_new_model(stages, gradients):
    def script(see):
        first, second = Net(width=256), Net(layers=2)
        with torch.set_grad_enabled(gradients):
            for round in range(3):
                for call in range(4):
                    see(first(batch(call, 16)))
                see(second(batch(round, 16)))

    run = stages.auto(script, calls=3, plan=str(stages.plan))
    assert run.seen == stages.execute(script).seen
    assert run.stats["plans_made"] == 2
    assert run.stats["steps_off_plan"] <= 1 < run.stats["steps"]
    assert stages.run(script).seen == run.seen


def test_from_python_with_a_second_call_that_changes_the_limit(stages):
    def script(see):
        with pytest.raises(offplan.Error, match="plenty"):
            offplan.auto(limit="plenty")
        options, totals = {"spill_dir": stages.folder, "settings": {"recompute": False}}, []

        def after(step):
            totals.append(sum(runtime.stats()["fetched_bytes"].values()))
            if step == 5:
                offplan.auto(limit=10240 * MIB, stats=stages.folder / "own.json", **options)

        with offplan.auto(limit="min", **options) as runtime:
            train(see, Net(), after=after, steps=10)
        see.notes.update(totals=totals, stats=runtime.stats())

    run = stages.execute(script)
    assert run.seen == stages.execute(lambda see: train(see, Net(), steps=10)).seen
    totals = run.notes["totals"]
    assert totals[4] < totals[5] and totals[8] == totals[9]
    assert (run.notes["stats"]["plans_made"], run.notes["stats"]["limit_bytes"]) == (2, 10240 * MIB)
    assert (stages.folder / "own.json").exists()


@pytest.mark.skipif(DEVICE != "cuda", reason="PyTorch counts only a GPU's memory")
def test_script_sees_its_own_peak(stages):
    def script(see):
        def after(step):
            if step == 0:
                torch.empty(300 * MIB, dtype=torch.uint8, device=DEVICE)
            if step == 3:
                see.notes["first"] = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()

        train(see, Net(), after=after, steps=5)
        see.notes["second"] = torch.cuda.max_memory_allocated()

    notes = stages.auto(script).notes
    assert notes["second"] < 300 * MIB <= notes["first"]


@pytest.mark.cpu_only
def test_looking_for_uses_changes_no_formula(stages):
    class Products(Net):
        def body(self, x):
            x = super().body(x)
            gates = (x.sigmoid() + 0.5)[:, :24]
            return x * gates.prod(-1, keepdim=True) * gates.cumprod(-1).mean() + torch.linalg.svdvals(x[:8, :8]).sum()

    def script(see):
        train(see, Products(), steps=4)

    assert stages.auto(script).seen == stages.execute(script).seen


def test_gradients_without_updates_get_a_plan(stages):
    def script(see):
        model = Net(layers=1)
        for number in range(72):
            model.zero_grad()
            model(batch(number, 16)).backward()
        see(model.head.weight.grad)

    run = stages.auto(script)
    assert run.seen == stages.execute(script).seen
    assert (run.stats["plans_made"], run.stats["steps_off_plan"]) == (1, 0)


def test_closing_from_a_signal_handler_while_it_plans(stages):
    def script(see):
        runtime, run = offplan.auto(limit="min", spill_dir=stages.folder), subprocess.run
        with mock.patch.object(subprocess, "run", lambda *args, **kwargs: runtime.close() or run(*args, **kwargs)):
            train(see, Net(), steps=5)
        see.notes["steps"] = runtime.stats()["steps"]

    run = stages.execute(script)
    assert run.seen == stages.execute(lambda see: train(see, Net(), steps=5)).seen
    assert run.notes["steps"] == 3
