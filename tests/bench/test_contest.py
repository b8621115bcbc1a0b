"""bench/compare.py, with made-up runs in place of real ones."""

import json
import sqlite3
import sys
from xml.etree import ElementTree

import compare
import links
import pytest
import runs

GIB = 1 << 30
PEERS = {(): (40, 1.0), ("--checkpoint",): (30, 1.3), ("--peer", "fsdp2"): (15, 4.0)}


class MadeUp(runs.Stages):
    """Every run takes 100 s of the budget, and one that does not fit is stopped."""

    def __init__(self, folder, device, seconds):
        self.folder, self.seconds = folder, seconds
        folder.mkdir(exist_ok=True)

    def left_s(self):
        return self.seconds

    def figures(self, peak_bytes, step_s):
        self.seconds -= 100
        if self.seconds < 0:
            raise runs.Stopped("stopped after 50 s")
        sizes = {"peak_bytes": peak_bytes, "host_peak_bytes": GIB, "tokens": 64}
        return {"device_name": "<A&B>", "step_s": step_s, "losses": [2.0], "weights": "same", **sizes}

    def train(self, workload, steps, *flags):
        if flags not in PEERS:
            raise runs.Failure("exit status 1: OutOfMemoryError: | no room")
        return self.figures(PEERS[flags][0] * GIB, PEERS[flags][1])

    def record(self, workload, timed_steps):
        self.profile(workload).touch()

    def train_planned(self, workload, steps, limit, *options):
        limit = 16 * GIB if limit == "16GiB" else limit
        step_s = 1.4 if options else 3.0
        plan = {"limit_bytes": limit, "predicted_step_s": 1.4, "lower_bound_s": 1.3}
        more = {"plan": plan, "plan_file": "", "stats": {"disk_bytes": 0}}
        return self.figures(limit, step_s) | more


@pytest.fixture
def contest(monkeypatch, tmp_path):
    monkeypatch.setattr(runs, "Stages", MadeUp)
    monkeypatch.setattr(compare, "PACKAGES", ("deepspeed",))
    monkeypatch.setattr(compare.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["compare.py", "-o", str(tmp_path), *words])
        status = compare.main()
        return status, json.loads((tmp_path / "compare.json").read_text())

    return call


def statuses(results):
    return {each["target"]: each["status"] for each in results["targets"]}


def test_pieces_add_up_to_the_whole_contest_on_a_gpu(contest, tmp_path):
    words = ["--device", "cuda", "--workloads", "llama-3b", "--limits", "16GiB"]
    words += ["--peers", "checkpoint", "fsdp2", "save_on_cpu", "deepspeed"]
    assert [contest(*words)[0] for _ in range(3)] == [compare.UNFINISHED, compare.UNFINISHED, 1]
    _, results = contest("--report")
    entries = {entry["name"]: entry for entry in results["workloads"]["llama-3b"]}
    assert entries["offplan --host-update at the peak of fsdp2"]["limit_bytes"] == 15 * GIB
    assert entries["deepspeed"]["fault"] == "skipped: deepspeed is not installed"
    assert "OutOfMemoryError" in entries["save_on_cpu"]["fault"]
    assert entries["offplan at the peak of save_on_cpu"]["fault"] == "skipped: save_on_cpu has no peak"
    assert statuses(results) == {
        "llama-3b: faster than checkpoint at its own peak": "missed",
        "llama-3b: faster than fsdp2 at its own peak": "met",
        "llama-3b: 1.5 times as fast as the best peer that fits in 16 GiB": "met",
        "transfers reach 90% of the calibrated link": "not measured",
        "the step is at most 10% over its prediction": "missed",
        "the prediction is within 10% of the lower bound": "met",
    }
    picture = ElementTree.parse(tmp_path / "llama-3b.svg")
    assert "llama-3b on <A&B>" in [text.text for text in picture.iterfind("{*}text")]
    assert len(picture.findall("{*}circle")) == 9 + 5  # The runs, and the legend.


def test_on_the_cpu_shares_are_of_the_measured_peak_and_rounds_alternate(contest, capsys):
    _, results = contest("--device", "cpu")
    order = [line.split(", ")[1] for line in capsys.readouterr().err.splitlines()]
    assert order[:3] == ["plain", "offplan at 50%", "offplan at 35%"]
    assert order[5:] == order[4::-1]
    assert [entry.get("limit_bytes") for entry in results["workloads"]["gpt"]][2:] == [14 * GIB, 20 * GIB, 30 * GIB]
    assert statuses(results)["gpt: at 50% of the plain peak, at most 1.1 times the plain step"] == "missed"
    assert statuses(results)["gpt: offplan's results are the plain run's"] == "met"


def test_a_run_that_no_piece_can_hold_fails_instead_of_blocking_the_rest(contest):
    words = ["--device", "cpu", "--limits", "--peers", "--rounds", "1", "--seconds", "50"]
    status, results = contest(*words)
    assert status != compare.UNFINISHED
    assert results["workloads"]["gpt"][0]["fault"] == "failed: stopped after 50 s"


def test_foreign_and_mixed_results_are_refused(contest, tmp_path):
    contest("--device", "cpu", "--limits", "--peers")
    with pytest.raises(runs.Failure, match="one kind of device"):
        contest("--device", "cuda", "--workloads", "lora", "--limits", "--peers")
    (tmp_path / "runs/notes.json").write_text("[")
    with pytest.raises(runs.Failure, match=r"notes\.json is not the result of a run"):
        contest("--report")


def test_a_link_is_judged_by_its_duplex_speed_while_both_directions_are_busy(tmp_path):
    plan, profile = tmp_path / "a.plan", tmp_path / "a.db"
    plan.write_text(json.dumps({"buffers": [{"size_bytes": 30}, {"size_bytes": 4}]}))
    database = sqlite3.connect(profile)
    database.executescript(
        "CREATE TABLE links (tier, direction, bytes_per_s, duplex_bytes_per_s);"
        "INSERT INTO links VALUES ('host', 'out', 20, 10), ('host', 'in', 16, 8), ('disk', 'in', 1, 1)"
    )
    database.close()
    spans = [["store", 0, 0, 2e9, "host"], ["fetch", 1, 1e9, 2e9, "host"], ["fetch", 0, 0, 9e9, "disk"]]
    assert links.shares([*spans, ["recompute", 0, 0, 1e9]], plan, profile) == [1.0, 0.5]
