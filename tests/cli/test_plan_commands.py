import json
import os
import re
import shutil
import signal

import pytest


@pytest.mark.parametrize(("profile", "plan"), [("a.b/run.db", "a.b/run.plan"), ("a.b/run", "a.b/run.plan")])
def test_generate_puts_the_plan_beside_the_profile(shell, samples, profile, plan):
    (shell.folder / "a.b").mkdir()
    shutil.copy(samples / "cpu.db", shell.folder / profile)
    result = shell.run("offplan", "generate", profile, "--limit", "300MiB")
    assert result.stdout == ""
    assert f"next: offplan run {plan} -- python train.py" in result.stderr
    assert "is valid" in shell.run("offplan", "check", plan, profile).stderr
    assert "300 MiB" in shell.run("offplan", "show", plan).stdout


def test_share_is_of_the_peak_that_the_profiler_reports(shell, samples):
    figures = shell.json("offplan", "generate", samples / "cuda.db", "--limit=50%", "--json", "-o", "a.plan")
    assert figures["predicted_peak_bytes"] <= figures["limit_bytes"] == 447 << 19
    assert figures["predicted_step_s"] >= figures["lower_bound_s"] >= figures["plain_step_s"] > 0


def test_policy_and_settings_reach_the_planner(shell, samples):
    words = [samples / "cpu.db", "--policy", "layers", "--set", "colour=red", "-o", "a.plan"]
    assert "colour" in shell.run("offplan", "generate", *words, status=2).stderr


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_host_limit_is_not_ignored_silently(shell, samples, device):
    result = shell.run("offplan", "generate", samples / f"{device}.db", "--host-limit", "1G", "-o", "a.plan")
    assert ("has no effect" in result.stderr) == (device == "cpu")


def test_impossible_limit_keeps_the_old_plan(shell, samples, plan):
    old = (shell.folder / plan).read_bytes()
    shell.run("offplan", "generate", samples / "cpu.db", "--limit", "1MiB", "-o", plan, status=1)
    assert (shell.folder / plan).read_bytes() == old


def test_smallest_limit_is_explained_and_works_as_printed(shell, samples):
    shutil.copy(samples / "varied.db", shell.folder / "a.db")
    refusal = shell.run("offplan", "generate", "a.db", "--limit", "1MiB", status=1).stderr
    least = shell.run("offplan", "generate", "a.db", "--limit", "min").stderr
    why = refusal[refusal.index("\nIt is set by ") :]
    assert "\nTo lower it, " in why
    assert why in least
    sweep = shell.run("offplan", "sweep", "a.db", "--points", "1").stdout
    printed = re.findall(r"(?:--limit|limit is|one is) ([\d.]+ ?[KMG]iB)", refusal + least + sweep)
    assert len(printed) == 5
    for limit in set(printed):
        shell.run("offplan", "generate", "a.db", "--limit", limit)


def test_show_reads_a_plan_from_a_pipe(shell, plan):
    piped = shell.run("offplan", "show", "/dev/stdin", input=(shell.folder / plan).read_text())
    assert piped.stdout == shell.run("offplan", "show", plan).stdout


def test_generate_spares_its_profile(shell, samples):
    shutil.copy(samples / "cpu.db", shell.folder / "a.db")
    assert "would destroy" in shell.run("offplan", "generate", "a.db", "-o", "./a.db", status=2).stderr


def test_check_refuses_another_profile(shell, samples, plan):
    assert "does not fit" in shell.run("offplan", "check", plan, samples / "cuda.db", status=1).stderr


def test_show_fails_on_a_plan_that_fails_its_check(shell, plan):
    shell.write("over.plan", json.dumps({**json.loads((shell.folder / plan).read_text()), "limit_bytes": 1 << 20}))
    result = shell.run("offplan", "show", "over.plan", status=1)
    assert "the limit is 1.00 MiB" in result.stdout
    assert "over.plan is not a valid plan: tick 0" in result.stderr


def test_show_prints_a_plans_text_as_one_line_of_whole_characters(shell, plan):
    shell.write(
        "odd.plan", json.dumps({**json.loads((shell.folder / plan).read_text()), "policy": "\x1b\na" + "é" * 50})
    )
    assert shell.run("offplan", "show", "odd.plan").stdout.splitlines()[0] == "Policy            a" + "é" * 38


def test_run_refuses_a_plan_that_can_be_read_only_once(shell):
    os.mkfifo(shell.folder / "pipe")
    assert "save it to a file" in shell.run("offplan", "run", "pipe", "--", "python", "train.py", status=1).stderr


def test_run_settings(shell, plan):
    defaults = {"mode": "run", "plan": str(shell.folder / plan), "spill_dir": None, "stats": None, "strict": False}
    assert shell.json("offplan", "run", plan, "--", "python", "train.py") == defaults
    options = ["--strict", "--stats", "s.json", "--spill-dir", "torch"]
    given = {"strict": True, "stats": str(shell.folder / "s.json"), "spill_dir": str(shell.folder / "torch")}
    assert shell.json("offplan", "run", plan, *options, "--", "python", "train.py") == {**defaults, **given}


def test_run_becomes_the_script(shell, plan):
    code = "import os, sys; print(os.getpid()); sys.stderr.write('own'); sys.exit(7)"
    process = shell.start("offplan", "run", plan, "--", "python", "-c", code)
    assert process.communicate(timeout=60) == (f"{process.pid}\n", "own")
    assert process.returncode == 7
    shell.run("offplan", "run", plan, "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("missing.plan", 1, "missing.plan"),
        ("over.plan", 1, "over.plan is not a valid plan"),
        ("train.plan --stats missing/s.json", 1, "cannot write missing/s.json"),
        ("train.plan --stats train.plan", 2, "would destroy"),
        ("train.plan --spill-dir train.py", 1, "cannot spill to train.py"),
    ],
)
def test_run_checks_before_it_starts_the_script(shell, plan, words, status, message):
    shell.write("over.plan", json.dumps({**json.loads((shell.folder / plan).read_text()), "limit_bytes": 1 << 20}))
    result = shell.run("offplan", "run", *words.split(), "--", "python", "train.py", status=status)
    assert message in result.stderr
    assert result.stdout == ""
