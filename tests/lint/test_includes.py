import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/check_includes.py"


def check(folder, source, include, header):
    for name, text in ((header, ""), (source, f"#include <stdio.h>\n#include {include}\n")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = subprocess.run([sys.executable, SCRIPT, source], cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("planner/search/a.c", "planner/model/b.h"),
        ("runtime/core/a.c", "runtime/heap/b.h"),
        ("profiler/recorder/a.c", "profiler/gpu/b.h"),
        ("tests/planner/a.c", "planner/search/b.h"),
    ],
)
def test_an_include_from_above_passes(tmp_path, source, header):
    assert check(tmp_path, source, f'"{header}"', header) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "header"),
    [
        ("planner/search/a.h", '"planner/planner.h"', "planner/planner.h"),
        ("planner/model/a.c", '"../bound/b.h"', "planner/bound/b.h"),
        ("runtime/devices/a.c", "<runtime/core/b.h>", "runtime/core/b.h"),
        ("runtime/core/a.c", '"planner/planner.h"', "planner/planner.h"),
        ("cli/a.c", '"planner/search/b.h"', "planner/search/b.h"),
        ("base/a.c", '"tests/b.h"', "tests/b.h"),
    ],
)
def test_a_wrong_include_fails_with_its_line(tmp_path, source, include, header):
    status, message = check(tmp_path, source, include, header)
    assert status == 1
    assert message.startswith(f"{source}:2: ") and f"may not include {header}" in message


def test_a_new_folder_needs_a_row(tmp_path):
    status, message = check(tmp_path, "extras/a.c", '"base/b.h"', "base/b.h")
    assert status == 1 and "has no row" in message
