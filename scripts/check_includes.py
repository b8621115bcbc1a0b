#!/usr/bin/env python3
"""usage: check_includes.py FILE...    Run from the repository's root; fails if a C include goes the wrong way."""

import os
import re
import sys
from pathlib import Path

# Each folder, and what it includes besides itself. A row also gets all that those rows may include. It can name only
# rows above it, so there is no cycle. A subfolder without a row belongs to its parent.
LAYERS = {
    "runtime/include": "",
    "base": "runtime/include",
    "plans": "base",
    "profiler/store": "base",
    "runtime/devices": "base",
    "runtime/host": "base",
    "runtime/heap": "runtime/devices",
    "runtime/core": "plans runtime/host runtime/heap",
    "profiler": "profiler/store runtime/core",
    "runtime/binding": "profiler",
    "planner/model": "plans profiler/store",
    "planner/rewrite": "planner/model",
    "planner/bound": "planner/rewrite",
    "planner/search": "planner/bound",
    "planner/policy": "planner/search",
    "planner": "planner/policy",
    "report": "planner",
    "cli": "report runtime/devices",
}
# Only the planner itself sees these.
PRIVATE = {"planner/bound", "planner/search", "planner/policy"}
UNCHECKED = ("bench/", "examples/", "tests/")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def allowed_includes():
    allowed = {}
    for layer, names in LAYERS.items():
        reached = {layer}.union(*(allowed[name] for name in names.split()))
        allowed[layer] = reached if layer.startswith("planner") else reached - PRIVATE
    return allowed


def layer_of(path):
    return next((str(folder) for folder in path.parents if str(folder) in LAYERS), None)


def faults(path, allowed):
    layer = layer_of(path)
    if not layer:
        yield f"{path}: its folder has no row in {Path(__file__).name}; add one"
        return
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            places = (Path(os.path.relpath(folder / match[1])) for folder in (path.parent, Path()))
            header = next(filter(Path.is_file, places), None)
            if header and layer_of(header) not in allowed[layer]:
                yield f"{path}:{number}: {layer} may not include {header}; {Path(__file__).name} has the order"


if __name__ == "__main__":
    allowed = allowed_includes()
    found = [fault for name in sys.argv[1:] if not name.startswith(UNCHECKED) for fault in faults(Path(name), allowed)]
    sys.exit("\n".join(found) or 0)
