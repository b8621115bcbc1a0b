"""Installs the project in each way that it offers, and uses it outside the checkout."""

import os
import re
import signal
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

NO_TOOLKIT = {"CUDA_HOME": "/nonexistent"}

TRAIN = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(6):
    loss = model(torch.randn(512, 1024)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item().hex())
"""

CONSUMER = """
cmake_minimum_required(VERSION 3.16)
project(consumer C)
find_package(offrt 0.1 REQUIRED)
add_executable(consumer main.c)
target_link_libraries(consumer PRIVATE offrt::offrt)
"""

MAIN = """
#include <offrt.h>
#include <stdio.h>

int main(void) {
    offrt *runtime;
    offrt_error err;
    offrt_options options = {.struct_size = 1};
    if (offrt_open(&options, &runtime, &err) == OFFRT_OK)
        return 1;
    puts(err.message);
    return 0;
}
"""


def install(shell, *requirement):
    """Installs into a new environment without PyTorch, and gives the package's folder."""
    shell.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    shell.run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", *requirement, env=NO_TOOLKIT)
    shell.env["PATH"] = f"{shell.folder / 'venv/bin'}:{shell.env['PATH']}"
    (package,) = shell.folder.glob("venv/lib/python*/site-packages/offplan")
    return package


def assert_trains_the_same(shell):
    shell.write("train.py", TRAIN)
    script = (sys.executable, "train.py")
    shell.run("offprof", "record", "--steps", "1", "--", *script)
    assert "parameters" in shell.run("offprof", "report", "train.db").stdout
    shell.run("offplan", "generate", "train.db", "--limit", "min")
    planned = shell.run("offplan", "run", "train.plan", "--stats", "stats.json", "--", *script)
    assert planned.stdout == shell.run(*script).stdout
    assert "stats.json" in shell.files()


@pytest.fixture(scope="module")
def wheel(new_shell, root):
    shell = new_shell()
    shell.run("make", "-C", root, "wheel", f"DIST={shell.folder}", env=NO_TOOLKIT)
    (wheel,) = shell.folder.glob("*.whl")
    return wheel


def test_wheel_holds_the_product_and_its_notices_only(wheel):
    assert "-cp310-abi3-manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name for name in archive.namelist()}
    assert {"LICENSE", "THIRD-PARTY-NOTICES", "sitecustomize.py", "_native.abi3.so"} <= names
    # A library that is not in THIRD-PARTY-NOTICES, or a stand-in from the tests, must not slip in.
    carried = {re.match(r"lib[a-z]+", name)[0] for name in names if re.match(r"lib.*\.so", name)}
    assert carried == {"libjansson", "liblua", "libsqlite"}


def test_wheel_works_offline_with_its_own_libraries(new_shell, wheel):
    shell = new_shell()
    package = install(shell, "--no-index", wheel)
    for binary in ("bin/offprof", "bin/offplan", "_native.abi3.so"):
        needed = re.findall(r"NEEDED.*\[(.*)\]", shell.run("readelf", "-d", package / binary).stdout)
        found = dict(re.findall(r"(\S+) => (\S+)", shell.run("ldd", package / binary).stdout))
        carried = [name for name in needed if not re.match(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux", name)]
        assert carried
        assert {Path(found[name]).resolve().parent for name in carried} == {package.parent / "offplan.libs"}
    assert_trains_the_same(shell)

    status = shell.run("offplan", "run", "train.plan", "--", "grep", "SigIgn", "/proc/self/status").stdout
    assert int(status.split()[1], 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1) == 0


@pytest.mark.slow
def test_install_from_a_git_url(new_shell, root):
    if not (root / ".git").exists():
        pytest.skip("not a git checkout")
    shell = new_shell()
    package = install(shell, f"git+{root.as_uri()}")
    assert b"libcuda.so.1" in (package / "_native.abi3.so").read_bytes()
    assert_trains_the_same(shell)


def test_missing_libraries_are_named_with_the_remedy(new_shell, root):
    hidden = ["-DCMAKE_FIND_ROOT_PATH=/nonexistent", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    result = new_shell().run("cmake", "-S", root, "-B", "build", *hidden, status=1)
    assert "apt-get install liblua5.4-dev libsqlite3-dev libjansson-dev" in result.stderr


def test_c_library_builds_without_a_toolkit(new_shell, root):
    shell = new_shell(Path(sys.executable).parent)
    configured = shell.run("cmake", "-S", root, "-B", "build", "-G", "Ninja", env=NO_TOOLKIT)
    assert f"CUDA headers: {shell.folder}" in configured.stdout
    shell.run("cmake", "--build", "build", "--target", "offrt", "off_collector")


def test_cmake_package(new_shell, root, build):
    shell = new_shell()
    shell.run("cmake", "--install", build, "--prefix", "first")
    prefix = (shell.folder / "first").rename(shell.folder / "moved")
    installed = {path.name for path in prefix.rglob("*") if not path.is_dir()}
    assert set(os.listdir(root / "runtime/include")) <= installed
    assert all(name.startswith(("offrt", "liboffrt.so")) for name in installed)

    shell.write("CMakeLists.txt", CONSUMER)
    shell.write("main.c", MAIN)
    shell.run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    shell.run("cmake", "--build", "build")
    assert "struct_size" in shell.run("build/consumer").stdout
