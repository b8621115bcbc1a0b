import json

import pytest

SCRIPT = ("python", "train.py")


def test_script_runs_once_with_the_options_and_its_own_streams(shell):
    before = shell.files()
    options = ["--limit", "60%", "--host-limit=1GiB", "--policy", "recompute", "--set", "grain=all", "--calls", "5"]
    options += ["-o", "kept.plan", "--profile", "kept.db", "--strict", "--stats", "s.json", "--host-update"]
    settings = json.loads(shell.run("offplan", "auto", *options, "--", *SCRIPT).stdout)
    assert [settings[key] for key in ("mode", "limit", "host_limit", "calls")] == ["auto", "60%", "1GiB", 5]
    assert settings["flags"] == ["--host-update", "--policy", "recompute", "--set", "grain=all"]
    paths = [settings[key] for key in ("plan", "profile", "stats")]
    assert paths == [str(shell.folder / name) for name in ("kept.plan", "kept.db", "s.json")]
    assert settings["strict"]
    assert shell.files() == before

    script = ("python", "-c", "import sys; print(sys.stdin.read()); sys.exit(7)")
    assert shell.run("offplan", "auto", "--", *script, input="data", status=7).stdout == "data\n"


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        (["--profile", "train.py"], 2, "train.py"),
        (["--profile", "missing/kept.db"], 1, "missing"),
        (["--profile", "same", "-o", "same"], 2, "two files"),
        (["--calls", "0"], 2, "--calls"),
    ],
)
def test_a_mistake_shows_before_the_script_starts(shell, options, status, complaint):
    result = shell.run("offplan", "auto", *options, "--", *SCRIPT, status=status)
    assert complaint in result.stderr
    assert not result.stdout
