"""How `offprof record` ends a command, and what it says of the files."""

import os
import re
from pathlib import Path

import pytest

RECORD = ("offprof", "record", "--")

UNTIDY = """
import atexit, ctypes, multiprocessing, os, signal, subprocess, torch
from multiprocessing import shared_memory
atexit.register(open, "exit handler", "w")
signal.signal(signal.SIGTERM, lambda *_: open("signal handler", "w"))
memory, lock = shared_memory.SharedMemory(create=True, size=1), multiprocessing.get_context("spawn").Lock()
reader, writer = os.pipe()
if (worker := os.fork()) == 0:
    os.close(writer)
    os.read(reader, 1)
    open("worker saw its parent die", "w")
    os._exit(0)
open(f"/dev/shm/torch_{worker}_1_0", "w")
daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True).strip()
for name in (memory.name, f"sem.{lock._semlock.name[1:]}", f"torch_{worker}_1_0"):
    assert os.path.exists(f"/dev/shm/{name}")
    print(f"/dev/shm/{name}")
ctypes.CDLL(None).printf(b"/proc/%d\\n/proc/%d\\n/proc/%d\\n", os.getpid(), worker, int(daemon))
try:
    torch.train()
finally:
    open("finally", "w")
"""

# Rank 0 is at rest while rank 1 is still at work.
RANKS = """
import os, sys, time, torch
torch.record()
open(f"recorded{sys.argv[1]}", "w")
if sys.argv[1] == "0":
    while not os.path.exists("recorded1"):
        time.sleep(0.01)
    torch.launcher.rest(0.5)
with open("checkpoint", "wb", buffering=0) as file:
    for _ in range(30):
        file.write(bytes(1 << 17))
        time.sleep(0.04)
time.sleep(600)
"""


def changes(result):
    return re.findall(r"^offprof: the script (\w+ed .*)", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("wrapper", ["exec {}", "{} && touch next", "{} | cat; touch next"])
def test_nothing_of_the_command_runs_on_or_is_left(shell, wrapper):
    shell.write("train.py", UNTIDY)
    before = shell.files()
    result = shell.run(*RECORD, "sh", "-c", wrapper.format("python train.py"), env={"PYTHONUNBUFFERED": ""})
    assert shell.files() == before | {"train.db"}
    assert [os.path.exists(path) for path in result.stdout.split()] == [False] * 6
    assert not changes(result) and "failed" not in result.stderr


def test_a_script_that_ends_by_itself_closes_its_files_and_ends_the_command(shell):
    code = "import atexit, time, torch; atexit.register(time.sleep, 0.2); atexit.register(torch.launcher.leave, 60)"
    shell.write("train.py", f"{code}; torch.record(); log = open('log', 'w'); log.write('whole')")
    shell.run(*RECORD, "sh", "-c", "python train.py; touch next")
    assert (shell.folder / "log").read_text() == "whole"
    assert "next" not in shell.files()


def test_a_rank_is_waited_for_while_it_writes_and_no_longer(shell):
    shell.write("rank.py", RANKS)
    shell.run(*RECORD, "sh", "-c", "python rank.py 0 & python rank.py 1")
    assert (shell.folder / "checkpoint").stat().st_size == 30 << 17


def test_a_failed_command_leaves_no_process_either(shell):
    result = shell.run(*RECORD, "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!; exit 1", status=1)
    assert not Path("/proc", result.stdout.strip()).exists()


def test_a_child_from_before_the_command_is_not_killed(shell):
    result = shell.run("bash", "-c", "exec offprof record -- python train.py 2> >(cat)")
    assert "next: offplan generate" in result.stdout


def test_changed_files_are_named(shell, tmp_path):
    for name in ("model.pt", "runs/old.pt", "kept.pt"):
        shell.write(name, "old")
    (tmp_path / "scratch").mkdir()
    (shell.folder / "linked").symlink_to(tmp_path / "scratch")
    (shell.folder / "loop").symlink_to(shell.folder)
    work = f"echo new >model.pt; rm runs/old.pt; mkdir {tmp_path}/out; touch 'runs/a b' linked/c {tmp_path}/out/d"
    shell.write("work.sh", f"{work}; python train.py")
    with open(shell.folder / "output", "w") as output:
        result = shell.run(*RECORD, "sh", "work.sh", f"--out={tmp_path}/out", stdout=output)
    created = ["created 'runs/a b'", "created linked/c", f"created {tmp_path}/out/d"]
    assert sorted(changes(result)) == sorted(["changed model.pt", "removed runs/old.pt", *created])
    assert "not searched" not in result.stderr


def test_a_huge_folder_is_cut_short_and_hides_no_other(shell):
    sample = shell.write("data/sample", "")
    for number in range(10001):
        os.link(sample, f"{sample}{number}")
    result = shell.run(*RECORD, "sh", "-c", "mkdir -p a/b/c; (cd a/b/c; touch $(seq 10 39)); python train.py")
    assert changes(result) == [*(f"changed a/b/c/{number}" for number in range(10, 30)), "changed 10 more"]
    assert "not searched in full" in result.stderr
