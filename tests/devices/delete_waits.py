"""Deletes each ordering call of the CUDA device in turn, and requires test_cuda to notice every deletion.

Usage: delete_waits.py SOURCE_ROOT CUDA_INCLUDE COMPILER LINK_INPUT...
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

DRIVER_CALLS = ("cuEventRecord", "cuStreamWaitEvent", "cuEventSynchronize", "cuStreamSynchronize")

# The name of the macro or function to replace: a call of the driver, or of one of the backend's own functions that
# wait. Definitions do not match, since their first parameter has a type.
ORDERING_CALL = re.compile(
    rf"\bOFF_CUDA(?=\([^()]*\b(?:{'|'.join(DRIVER_CALLS)})\b)|\b(?:(?:off_)?order_\w+|off_disk_wait)(?=\([^ ,]+,)"
)


class Variant(NamedTuple):
    place: str
    source: str


def deletions(path: Path) -> Iterator[Variant]:
    text = path.read_text()
    for call in ORDERING_CALL.finditer(text):
        number = text.count("\n", 0, call.start())
        place = f"{path.name}:{number + 1}: {text.splitlines()[number].strip()}"
        yield Variant(place, f"{text[: call.start()]}DELETED{text[call.end() :]}")


def suite_passes(variant: Variant, compile_command: list[str], link_inputs: list[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        source, program = Path(folder, "variant.c"), Path(folder, "test_cuda").absolute()
        source.write_text(variant.source)
        # Coming first, the variant keeps the linker from taking the original out of the library.
        subprocess.run([*compile_command, source, *link_inputs, "-o", program], check=True)
        stop_at_first_failure = {**os.environ, "CMOCKA_TEST_ABORT": "1"}
        return subprocess.run([program], env=stop_at_first_failure, capture_output=True, check=False).returncode == 0


def main(root: str, cuda_include: str, compiler: str, *link_inputs: str) -> None:
    # The stopwatch orders nothing that a result depends on.
    paths = sorted(path for path in Path(root, "runtime/devices").glob("cuda*.c") if path.name != "cuda_stopwatch.c")
    variants = [variant for path in paths for variant in deletions(path)]
    for name in DRIVER_CALLS:
        found = sum(name in variant.place for variant in variants)
        if found == 0 or found != sum(path.read_text().count(name) for path in paths):
            sys.exit(f"recognised {found} calls of {name}, which is none or not all: update ORDERING_CALL")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    command = [compiler, "-w", "-D_GNU_SOURCE", "-DDELETED(...)=OFFRT_OK"]
    command += [f"-I{folder}" for folder in (root, f"{root}/runtime/include", cuda_include)]
    if not suite_passes(Variant("nowhere", Path(root, "runtime/devices/cuda.c").read_text()), command, [*link_inputs]):
        sys.exit("the suite fails with nothing deleted")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passes = list(pool.map(lambda variant: suite_passes(variant, command, [*link_inputs]), variants))
    for variant, passed in zip(variants, passes, strict=True):
        print("MISSED " if passed else "noticed", variant.place)
    if any(passes):
        sys.exit(f"the suite passes without {sum(passes)} of {len(variants)} ordering calls")


if __name__ == "__main__":
    main(*sys.argv[1:])
