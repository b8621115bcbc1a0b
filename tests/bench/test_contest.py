"""bench/compare.py, with made-up runs in place of real ones."""

import json
import sqlite3
import sys
from pathlib import Path
from xml.etree import ElementTree

import compare
import links
import pytest
import runs
import standings

GIB = 1 << 30
PEERS = {(): (40, 1.0), ("--checkpoint",): (30, 1.3), ("--peer", "fsdp2"): (15, 4.0)}


def write_links(profile: Path) -> None:
    database = sqlite3.connect(profile)
    database.executescript(
        "CREATE TABLE links (tier, direction, bytes_per_s, duplex_bytes_per_s);"
        "INSERT INTO links VALUES ('host', 'out', 20, 10), ('host', 'in', 16, 8), ('disk', 'out', 2, 1), "
        "('disk', 'in', 4, 1)"
    )
    database.close()


class MadeUp(runs.Stages):
    """Every run takes 100 s of the budget, and one that does not fit is stopped."""

    def __init__(self, folder, device, seconds):
        self.folder, self.device, self.seconds = folder, device, seconds
        folder.mkdir(exist_ok=True)

    def left_s(self):
        return self.seconds

    def figures(self, peak_bytes, step_s):
        self.seconds -= 100
        if self.seconds < 0:
            raise runs.Stopped("stopped after 50 s")
        sizes = {"peak_bytes": peak_bytes, "needed_bytes": peak_bytes, "host_peak_bytes": GIB, "tokens": 4096}
        return {"device_name": "<A&B>", "step_s": step_s, "losses": [2.0], "weights": "same", **sizes}

    def train(self, workload, steps, *flags):
        if flags not in PEERS:
            raise runs.Failure("exit status 1: OutOfMemoryError: | no room")
        return self.figures(PEERS[flags][0] * GIB, PEERS[flags][1])

    def record(self, workload, timed_steps):
        write_links(self.profile(workload))

    def train_planned(self, workload, steps, limit, *options):
        limit = 16 * GIB if limit == "16GiB" else limit
        step_s = 1.4 if options else 3.0
        plan = {"limit_bytes": limit, "predicted_step_s": 1.4, "lower_bound_s": 1.3, "compute_s": 1.0}
        plan |= {"device": self.device, "stored_bytes": 10, "fetched_bytes": 8 if options else 40}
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
        "llama-3b: faster than every peer at its own peak": "missed",
        "llama-3b at 4096 tokens: 1.5 times as fast as the best peer that fits in 16 GiB": "missed",
        "transfers reach 90% of the calibrated link": "not measured",
        "the step is at most 10% over its prediction": "missed",
        "the prediction is within 10% of the lower bound": "met",
    }
    lines = [" ".join(line.split()) for line in (tmp_path / "compare.md").read_text().splitlines()]
    assert "| offplan at 16GiB | 3.000 s | 1.000 s | 2.500 s | 2.500 s (link) | 1.20 |" in lines
    assert "| offplan --host-update at 16GiB | 1.400 s | 1.000 s | 0.500 s | 1.000 s (compute) | 1.40 |" in lines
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


def test_a_skipped_peer_runs_once_it_is_installed(contest, monkeypatch: pytest.MonkeyPatch) -> None:
    words = ["--device", "cuda", "--workloads", "gpt", "--limits", "--peers", "deepspeed"]
    assert sum("fault" in entry for entry in contest(*words)[1]["workloads"]["gpt"]) == 3
    monkeypatch.setattr(compare, "PACKAGES", ())
    monkeypatch.setitem(PEERS, ("--peer", "deepspeed"), (15, 4.0))
    assert statuses(contest(*words)[1])["gpt: faster than deepspeed at its own peak"] == "met"


def test_skipping_is_no_progress_so_a_run_that_is_too_long_still_fails(contest) -> None:
    words = ["--device", "cuda", "--workloads", "gpt", "--limits", "--peers", "deepspeed"]
    contest(*words)
    _, results = contest(*words, "fsdp2", "--seconds", "50")
    faults = {entry["name"]: entry.get("fault") for entry in results["workloads"]["gpt"]}
    assert faults["fsdp2"] == "failed: stopped after 50 s"


def test_a_run_whose_loss_is_not_finite_has_failed(contest, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(MadeUp, "train", lambda self, *_: self.figures(GIB, 1.0) | {"losses": [2.0, float("nan")]})
    _, results = contest("--device", "cpu", "--limits", "--peers")
    assert results["workloads"]["gpt"][0]["fault"] == "failed: its loss is not finite"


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
    write_links(profile)
    spans = [["store", 0, 0, 2e9, "host"], ["fetch", 1, 1e9, 2e9, "host"], ["fetch", 0, 0, 9e9, "disk"]]
    assert links.shares([*spans, ["recompute", 0, 0, 1e9]], plan, profile) == [1.0, 0.5]


@pytest.mark.parametrize(
    ("device", "stored", "fetched", "expected_s"),
    [("cuda", 100, 16, 5), ("cuda", 20, 64, 4), ("cuda", 100, 96, 6), ("cuda", 0, 0, 0), ("cpu", 100, 16, 50)],
)
def test_link_time_is_that_of_the_direction_that_takes_longer(
    tmp_path: Path, device: str, stored: int, fetched: int, expected_s: float
) -> None:
    write_links(tmp_path / "a.db")
    plan = {"device": device, "stored_bytes": stored, "fetched_bytes": fetched}
    assert links.least_s(plan, tmp_path / "a.db") == expected_s


def test_without_a_compute_time_no_limit_is_made_up() -> None:
    entry = {"name": "ours", "step_s": 3.0, "link_s": 2.0, "compute_s": None, "machine_limit_s": None}
    assert standings.limit_row(entry) == ["ours", "3.000 s", "not given", "2.000 s", "", ""]


def peer(name: str, **figures: object) -> runs.Figures:
    entry = {"kind": "peer", "name": name, "setting": name, "host_update": False}
    return entry | {"step_s": 3.0, "peak_bytes": 16 * GIB, "needed_bytes": 16 * GIB, "tokens": 4096} | figures


def ours(step_s: float, setting: str = "16GiB", **figures: object) -> runs.Figures:
    return peer("ours", kind="offplan", setting=setting, step_s=step_s, limit_bytes=16 * GIB) | figures


@pytest.mark.parametrize(
    ("entries", "status", "words"),
    [
        ([peer("b", step_s=9), ours(2)], "met", "1.50 times as fast as a"),
        ([peer("b", step_s=2.9), ours(2)], "missed", "1.45 times as fast as b"),
        ([peer("b", step_s=1, needed_bytes=16 * GIB + 1), ours(2)], "met", "as fast as a"),
        ([peer("b", step_s=1, peak_bytes=17 * GIB), ours(2)], "missed", "as fast as b"),
        ([peer("b"), ours(2), ours(1, host_update=True)], "met", "; with --host-update: 3.00 times"),
        ([peer("b"), ours(3), ours(2, host_update=True)], "missed", "ONLY --host-update MEETS IT: 1.50 times"),
        ([peer("b"), ours(3), ours(2.5, host_update=True)], "missed", "; with --host-update: 1.20 times"),
        ([peer("b"), ours(1, fault="failed: x"), ours(2, host_update=True)], "missed", "plan failed; ONLY"),
        ([peer("b"), ours(1, host_update=True)], "not measured", "has not run at that limit; with --host-update"),
        ([peer("b"), ours(1, peak_bytes=16 * GIB + 1)], "missed", "over the limit"),
        ([ours(1)], "not measured", "no figures for b"),
        ([ours(3)], "missed", "no figures for b"),
        ([peer("b", fault="failed: ImportError: x"), ours(1)], "not measured", "no figures for b"),
        ([peer("b", fault="failed: torch.OutOfMemoryError: x"), ours(1)], "met", "as fast as a"),
        ([peer("b", tokens=8192), ours(1)], "not measured", "another number of tokens"),
    ],
)
def test_the_lead_at_16_gib_is_the_default_plans_over_the_best_of_all_peers(
    entries: list[runs.Figures], status: str, words: str
) -> None:
    verdict = standings.lead_at_16_gib([peer("a"), *entries], ("a", "b"))
    assert verdict["status"] == status
    assert words in verdict["evidence"]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([peer("b"), ours(2.9, "b")], ["met", "met", "met"]),
        ([peer("b"), ours(3, "b")], ["met", "missed", "missed"]),
        ([peer("b"), ours(4, "b"), ours(1, "b", host_update=True)], ["met", "missed", "missed"]),
        ([peer("b")], ["met", "not measured", "not measured"]),
        ([peer("b", fault="skipped: b is not installed")], ["met", "not measured"]),
        ([], ["met", "not measured"]),
    ],
)
def test_it_takes_the_default_plan_and_every_peer_to_be_faster_than_every_peer(
    entries: list[runs.Figures], expected: list[str]
) -> None:
    verdicts = standings.against_peers("gpt", [peer("a"), ours(1, "a"), *entries], ("a", "b"))
    assert [each["status"] for each in verdicts] == expected
