"""Runs `offplan generate`, and keeps track of the limit.

The planner is a program of its own, so its memory, its timer and a policy's faults stay out of the script's process.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from typing import Any

from offplan import _native
from offplan._memory.devices import say

PROGRAM = os.path.join(os.path.dirname(_native.__file__), "bin", "offplan")
RECORDED_CALLS = 8
# Of the device's free memory, a recording takes this much where no limit was given.
USABLE_SHARE = 0.8


@dataclass
class Options:
    """Those of `offplan auto`. Paths are absolute, except in `flags`."""

    limit: str | None = None
    host_limit: str | None = None
    flags: list[str] = field(default_factory=list)  # The other options of `generate`, as words.
    folder: str | None = None  # Where they were given.
    calls: int = RECORDED_CALLS
    spill_dir: str | None = None
    stats: str | None = None
    strict: bool = False
    json: bool = False
    plan: str | None = None
    profile: str | None = None
    command: str = ""
    meeting: str | None = None


class RefusedError(_native.Error):
    pass


def run(words: list[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    """Out of the terminal's reach, since a script may handle Ctrl-C and go on."""
    done = subprocess.run(
        [PROGRAM, *words],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        start_new_session=True,
    )
    if done.returncode or not done.stdout:  # There is no status where the script ignores SIGCHLD.
        raise RefusedError(done.stderr.strip().replace("offplan: ", "") or f"the planner ended with {done.returncode}")
    return done


class Planner:
    def __init__(self, options: Options) -> None:
        self.options, text = options, (options.limit or "").strip().lower()
        self.is_least = text == "min"
        self.share = float(text[:-1]) / 100 if text.endswith("%") else 0
        # The others become a size with the first plan for training.
        self.limit = _native.parse_size(text) if text and not (self.is_least or self.share) else 0
        self.said: set[str] = set()

    def room(self, plain_bytes: int, usable_bytes: int) -> int:
        """What a recording may use. `plain_bytes` is the peak so far, had nothing been offloaded."""
        if self.limit or self.is_least:
            return self.limit
        return int(self.share * plain_bytes if self.share else USABLE_SHARE * usable_bytes)

    def generate(self, profile: str, plan: str, limit: int | str | None, plainly: bool) -> dict[str, Any]:
        words = ["generate", profile, "--json", "-o", plan, *([] if plainly else self.options.flags)]
        words += [f"--limit={limit}"] if limit else []
        words += [f"--host-limit={self.options.host_limit}"] if self.options.host_limit else []
        done = run(words, self.options.folder)
        figures: dict[str, Any] = json.loads(done.stdout)
        notes = re.findall(r"^offplan: (.*(?:\n .*)*)", done.stderr, re.MULTILINE)
        return {**figures, "notes": notes[:-1]}  # The last names the next command.

    def within_limit(self, profile: str, plan: str, plainly: bool) -> dict[str, Any]:
        """`plainly` leaves out the policy, for calls between the steps that it was written for."""
        return self.generate(profile, plan, self.limit or self.options.limit, plainly)

    def at_any_limit(self, profile: str, plan: str, plainly: bool, reached: int) -> dict[str, Any]:
        """Raises the limit if it must. The recording has `reached` a peak, below which no limit is worth keeping."""
        try:
            figures, complaint = self.within_limit(profile, plan, plainly), None
        except RefusedError as refusal:
            figures, complaint = self.generate(profile, plan, "min", plainly), str(refusal)
        if figures["limit_bytes"] < reached:
            peaked = f"memory has peaked at {_native.format_size(reached)} during the recording, over the limit"
            figures, complaint = self.generate(profile, plan, reached, plainly), complaint or peaked
        if complaint is not None and figures["limit_bytes"] <= self.limit:
            say(f"the plan is for a lower limit than it need be, since the planner failed at first: {complaint}")
        # A share is of the training's peak, which is not known before that has been recorded.
        elif complaint is not None and not self.is_least and (self.limit or not plainly):
            if self.options.strict:
                raise _native.Error(complaint)
            say(complaint)
            say("going on at the lowest limit that can be kept")
            figures["notes"] = []
        self.limit = self.limit and max(self.limit, figures["limit_bytes"])
        return figures

    def pass_on_notes(self, figures: dict[str, Any]) -> None:
        for note in figures.pop("notes"):
            if note not in self.said:
                self.said.add(note)
                say(note)
