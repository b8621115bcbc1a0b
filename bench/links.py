"""A run against the calibrated link: how long its copies must take, and how fast they were."""

import contextlib
import itertools
import json
import sqlite3
from pathlib import Path
from typing import Any

DIRECTIONS = {"store": "out", "fetch": "in"}


def calibrated(profile: Path, tier: str) -> dict[str, dict[bool, float]]:
    """Bytes a second in each direction, keyed by whether the other one is busy too. Empty if there is no such tier."""
    with contextlib.closing(sqlite3.connect(profile)) as database:
        rows = database.execute("SELECT direction, bytes_per_s, duplex_bytes_per_s FROM links WHERE tier = ?", (tier,))
        return {direction: {False: alone, True: duplex} for direction, alone, duplex in rows}


def least_s(plan: dict[str, Any], profile: Path) -> float:
    """The time of a step's copies in the direction that takes longer, given the figures of `offplan generate --json`.

    All that leaves a GPU crosses the link to the host, even on its way to the disk. The CPU device has only the disk.
    """
    speeds = calibrated(profile, "host" if plan["device"] == "cuda" else "disk")
    moved = {"out": plan["stored_bytes"], "in": plan["fetched_bytes"]}
    return max((size / speeds[direction][False] for direction, size in moved.items() if size), default=0.0)


def busy_s(copies: list[list[Any]]) -> dict[str, dict[bool, float]]:
    """For each direction, how long it was busy, keyed by whether the other one was too."""
    edges = sorted(
        (at_ns, change, kind) for kind, _, *times in copies for at_ns, change in zip(times, (1, -1), strict=True)
    )
    active, totals = dict.fromkeys(DIRECTIONS, 0), {kind: {False: 0.0, True: 0.0} for kind in DIRECTIONS}
    for (at_ns, change, kind), (next_ns, *_) in itertools.pairwise(edges):
        active[kind] += change
        for each in filter(active.get, DIRECTIONS):
            totals[each][all(active.values())] += (next_ns - at_ns) / 1e9
    return totals


def shares(spans: list[list[Any]], plan: Path, profile: Path) -> list[float]:
    """For each direction in use, the bytes moved over what the link could have moved while it was busy.

    `spans` are those of the timeline in a run's statistics.
    """
    copies = [span[:4] for span in spans if span[0] in DIRECTIONS and span[1] >= 0 and span[4] == "host"]
    if not copies:
        return []
    sizes = [buffer["size_bytes"] for buffer in json.loads(plan.read_text())["buffers"]]
    speeds, results = calibrated(profile, "host"), []
    for kind, times_s in busy_s(copies).items():
        if possible := sum(speeds[DIRECTIONS[kind]][shared] * time_s for shared, time_s in times_s.items()):
            results.append(sum(sizes[buffer] for each, buffer, *_ in copies if each == kind) / possible)
    return results
