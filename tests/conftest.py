import os
import sys
import tempfile
import zlib
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parent / name) for name in ("python", "drygpu")]  # Other folders use their helpers.
pytest.register_assert_rewrite("harness")

# Some imports ask whether CUDA is available. Once the driver has answered, no fork can use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

FORCED_STRIDE = 4  # With --quick, one in so many of the tests that are marked `forced` is.


def pytest_configure(config):
    config.addinivalue_line("markers", "forced: also tries its script with checkpoints, and every move forced on")


def pytest_addoption(parser):
    parser.addoption("--seeds", metavar="N[-M]", help="the random scripts and programs to try, instead of a few")
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked slow")
    parser.addoption(
        "--share",
        metavar="K/N",
        default="1/1",
        help="the Kth of every N tests that are marked any_device or any_version",
    )


def pytest_collection_modifyitems(config, items):
    """On the mock GPU only the tests that are meant for it run."""
    import mock_gpu

    marks = {item: {mark.name for mark in item.iter_markers()} for item in items}
    if mock_gpu.PRESENT:
        meant = [item for item in items if marks[item] & {"cuda", "any_device"} and "cpu_only" not in marks[item]]
    else:
        meant = list(items)
        for item in items:
            if "cuda" in marks[item]:
                item.add_marker(pytest.mark.skip("needs the mock GPU: run `make test-cuda`"))
    divided = [item for item in meant if marks[item] & {"any_device", "any_version"} and "cpu_only" not in marks[item]]
    first, stride = map(int, config.getoption("share").split("/"))
    suited = set(meant).difference(divided).union(divided[first - 1 :: stride])
    suited -= {item for item in items if "slow" in marks[item] and config.getoption("quick")}
    config.hook.pytest_deselected(items=[item for item in items if item not in suited])
    items[:] = [item for item in items if item in suited]


@pytest.fixture(scope="session")
def build():
    if "OFFPLAN_BUILD" not in os.environ:
        pytest.fail("set OFFPLAN_BUILD to a build folder, or run `make test`", pytrace=False)
    return Path(os.environ["OFFPLAN_BUILD"]).resolve()


@pytest.fixture
def stages(request):
    from harness import Stages

    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        made = Stages(name)
        is_spared = request.config.getoption("quick") and zlib.crc32(request.node.name.encode()) % FORCED_STRIDE
        made.forces = request.node.get_closest_marker("forced") is not None and not is_spared
        yield made


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:  # A spill file needs a disk, which /tmp may not be.
        yield Path(name)
