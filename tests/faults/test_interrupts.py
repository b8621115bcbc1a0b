"""Ctrl-C inside offplan's own code, its callbacks and finalisers included.

Python runs a signal's handler as a function starts, after a call into C, and at the end of a loop's body. A profile
function is called at the first two, so raising there is the same thing at a moment of the test's choosing.
"""

import os
import random
import sys
from collections import Counter

import offplan
import pytest
from survivor import BETWEEN_KERNELS, Fault

PACKAGE = os.path.dirname(offplan.__file__)
SURVEYED_STEP = 2
CALM_STEPS = 2


def in_operator(frame):
    """On a GPU the package has kernels of its own before PyTorch's list kernels."""
    while frame and frame.f_code.co_name != "last_before_device":
        frame = frame.f_back
    return frame is not None


class Interrupts(Fault):
    """Surveys the places that a step passes. Each of the following steps is interrupted at another of them."""

    def __init__(self, count):
        self.count, self.rng = count, random.Random(0)
        self.passed, self.surveyed = Counter(), Counter()
        self.places, self.target, self.struck = [], None, {}

    def watch(self, frame, event, _argument):
        if event not in ("call", "c_return") or not frame.f_code.co_filename.startswith(PACKAGE):
            return
        if event == "call" and frame.f_code.co_name == "<genexpr>":  # Also reported as one is closed.
            return
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {frame.f_code.co_name} {event}"
        self.passed[place] += 1
        if (place, self.passed[place]) == self.target:
            self.struck[self.step] = place
            raise KeyboardInterrupt(BETWEEN_KERNELS if in_operator(frame) else "")

    def arm(self, step):
        if step == SURVEYED_STEP + 1:
            self.surveyed = self.passed
            self.places = self.rng.sample(sorted(self.passed), min(self.count, len(self.passed)))
        self.step, self.passed, self.target = step, Counter(), None
        if self.places:
            place = self.places.pop()
            self.target = place, self.rng.randint(1, self.surveyed[place])
        if self.target or step == SURVEYED_STEP:
            sys.setprofile(self.watch)

    def disarm(self):
        sys.setprofile(None)

    def notes(self):
        return self.struck, set(self.surveyed)


@pytest.mark.parametrize(
    ("plan", "count"),
    [("transfers", 40), ("recipes", 60), pytest.param("little host memory", 30, marks=pytest.mark.cuda)],
)
def test_every_interrupt_reaches_the_script_which_can_save_and_go_on(rigs, plan, count):
    outcome = rigs(plan).survives(Interrupts(count), SURVEYED_STEP + 1 + count + CALM_STEPS)
    struck, surveyed = outcome.result.notes
    caught = {failure.step: failure.kind for failure in outcome.result.failures}
    assert len(struck) > min(count, len(surveyed)) / 2
    assert [place for step, place in struck.items() if caught.get(step) != "KeyboardInterrupt"] == []
    assert outcome.stats["steps_off_plan"] <= 2 * len(struck)
