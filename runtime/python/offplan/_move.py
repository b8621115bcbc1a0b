"""What sleep and wake return."""

from __future__ import annotations

from collections.abc import Callable


class Move:
    """A sleep or a wake, which is over unless it was started with `wait=False`.

    `copied_bytes` counts what had to be copied. `left_bytes`, once it is over, counts what could not move.
    """

    def __init__(self) -> None:
        self.copied_bytes = self.left_bytes = 0
        self._steps: list[Callable[[], None]] = []

    def then(self, step: Callable[[], None]) -> None:
        """Leaves work for `wait`."""
        self._steps.append(step)

    def wait(self) -> None:
        """Ends the move. A sleep has then returned the memory, and a wake has brought the tensors back."""
        while self._steps:
            self._steps[0]()
            del self._steps[0]

    def __repr__(self) -> str:
        progress = "under way" if self._steps else f"left_bytes={self.left_bytes}"
        return f"<offplan.Move copied_bytes={self.copied_bytes}, {progress}>"
