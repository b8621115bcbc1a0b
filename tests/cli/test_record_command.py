import os
import pty
import select
import signal
import termios

import pytest

RECORD = ("offprof", "record", "--")
# Standard output closes once every process that holds it has ended, so reading it to the end waits for them all.
SLEEPER = "import time, torch; torch.claim(); print('ready', flush=True); [time.sleep(0.1) for _ in range(9000)]"


def test_success(shell, samples):
    before = shell.files()
    result = shell.run(*RECORD, "python", "train.py")
    assert shell.files() == before | {"train.db"}
    assert (shell.folder / "train.db").read_bytes() == (samples / "cpu.db").read_bytes()
    for part in ("cpu (Sample device)", "invented times", "447 MiB", "next: offplan generate train.db --limit 50%"):
        assert part in result.stderr


def test_settings(shell):
    settings = shell.json("offprof", "record", "--steps=7", "--spill-dir", "torch", "--", "python", "train.py")
    assert os.path.dirname(settings.pop("output")) == str(shell.folder)
    assert settings.pop("meeting").startswith("/proc/")
    spill_dir = str(shell.folder / "torch")
    assert settings == {"mode": "record", "steps": 7, "spill_dir": spill_dir, "command": "python train.py"}
    defaults = shell.json(*RECORD, "python", "train.py")
    assert (defaults["steps"], defaults["spill_dir"]) == (3, None)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import torch; torch.train(1); 1 / 0", "failed with exit status 1"),
        ("import torch; torch.train(2)", "ended too early; let it train for at least 3 steps"),
        ("import torch", "never trained"),
        ("pass", "never imported torch"),
        ("import os, torch; open(torch.settings['output'] + '.1.tmp', 'w'); os.kill(os.getpid(), 9)", "signal 9"),
        ("import torch; open(torch.settings['output'], 'w').write('rubbish')", "the recording is unusable"),
    ],
)
def test_failure_keeps_the_old_profile_and_leaves_nothing(shell, code, message):
    old = shell.write("train.db", "an older profile")
    before = shell.files()
    assert message in shell.run(*RECORD, "python", "-c", code, status=1).stderr
    assert old.read_text() == "an older profile"
    assert shell.files() == before


def test_wrapper_that_drops_the_search_path_is_named(shell):
    result = shell.run(*RECORD, "sh", "-c", "PYTHONPATH=. python -c 'import torch'", status=1)
    assert "a wrapper must keep PYTHONPATH" in result.stderr


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--run-on",), 3)])
def test_failure_after_the_recording_keeps_it(shell, options, status):
    script = "python -c 'import torch; torch.record()'; exit 3"
    assert (
        "the command failed" in shell.run("offprof", "record", *options, "--", "sh", "-c", script, status=status).stderr
    )
    assert "train.db" in shell.files()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o missing/a.db -- python", "cannot write missing/a.db: No such file"),
        ("-o torch -- python", "Is a directory"),
        ("-o pipe -- python", "needs a regular file"),
        ("--spill-dir missing -- python", "cannot spill to missing"),
        ("-- pyhton", "cannot run pyhton"),
    ],
)
def test_bad_paths_are_found_before_the_script_starts(shell, words, message):
    os.mkfifo(shell.folder / "pipe")
    result = shell.run("offprof", "record", *words.split(), "train.py", status=1)
    assert message in result.stderr
    assert result.stdout == ""


def test_link_is_written_through(shell, samples):
    target = shell.write("elsewhere/real.db", "old")
    (shell.folder / "train.db").symlink_to(target)
    shell.run(*RECORD, "python", "train.py")
    assert target.read_bytes() == (samples / "cpu.db").read_bytes()


@pytest.mark.parametrize(
    ("number", "wrapper"),
    [(signal.SIGTERM, ()), (signal.SIGHUP, ()), (signal.SIGKILL, ()), (signal.SIGTERM, ("sh", "-c", '"$@"; :', "sh"))],
)
def test_signal_stops_the_script_too(shell, number, wrapper):
    before = shell.files()
    process = shell.start(*RECORD, *wrapper, "python", "-c", SLEEPER)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == -number
    assert shell.files() == before


@pytest.fixture
def terminal():
    """Gives the keyboard, the terminal, and the options that start a command in its foreground."""
    keyboard, terminal = pty.openpty()

    def attach():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    yield keyboard, terminal, {"start_new_session": True, "preexec_fn": attach}
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_c_reaches_the_script_once_and_keeps_the_older_profile(shell, terminal):
    keyboard, _, options = terminal
    old = shell.write("train.db", "an older profile")
    shell.write("train.py", f"try: {SLEEPER}\nfinally: torch.record(); time.sleep(0.2); open('saved', 'w')")
    process = shell.start(*RECORD, "sh", "-c", "python train.py; :", **options)
    assert process.stdout.readline() == "ready\n"
    os.write(keyboard, b"\x03")
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert stderr.splitlines().count("KeyboardInterrupt") == 1
    assert "the recording was interrupted; the older one is kept" in stderr
    assert "the script created saved" in stderr
    assert old.read_text() == "an older profile"


def test_the_terminal_is_put_back(shell, terminal):
    keyboard, terminal, options = terminal
    before = termios.tcgetattr(terminal)
    code = "import torch, tty; tty.setraw(1); print('\\033[?25l'); torch.train()"
    shell.run(*RECORD, "python", "-c", code, stdout=terminal, env={"TERM": "xterm"}, **options)
    assert termios.tcgetattr(terminal) == before
    shown = b""
    while not shown.endswith(b"\033[?25h"):
        assert select.select([keyboard], [], [], 10)[0], shown
        shown += os.read(keyboard, 100)
