"""What the sessions that keep a limit have in common: statistics, and closing."""

from __future__ import annotations

import json
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from offplan import _native
from offplan._features.parallel import company
from offplan._memory import devices
from offplan._memory.devices import Budget
from offplan._session.session import Session
from offplan._step.ticks import Ticker


def summary(stats: dict[str, Any]) -> str:
    size = _native.format_size
    measured = stats["measured_step_s"]
    time = "" if measured is None else f"; step {measured:.3g} s (predicted {stats['predicted_step_s']:.3g})"
    causes = ", ".join(f"{count} for {cause}" for cause, count in stats["steps_off_plan_by_cause"].items())
    return (
        f"peak {size(stats['measured_peak_bytes'])} (predicted {size(stats['predicted_peak_bytes'])}, "
        f"limit {size(stats['limit_bytes'])}){time}; {stats['steps_off_plan']} of {stats['steps']} steps left the plan"
        + (f" ({causes})" if causes else "")
    )


class LimitedSession(Session):
    def __init__(
        self, device_type: str | None, budget: Budget | None, claim: Callable[[bool], None], stats_path: str | None
    ) -> None:
        self.stats_path = stats_path
        self.reports = False  # It ends with a line of figures.
        self.final_stats: dict[str, Any] | None = None
        self.closings: list[Callable[[], None]] | None = None  # While it is a list, they wait there.
        super().__init__(device_type, budget, claim)

    @abstractmethod
    def switch(self, plan: str) -> None: ...

    def stats(self) -> dict[str, Any]:
        if self.final_stats is not None:
            return self.final_stats
        if self.ticker is None:
            raise _native.Error("there are no statistics before a model is on the plan's device")
        with self.ticker.lock:
            engine = json.loads(self.ticker.engine.stats())
        job = {} if self.rank is None else {"rank": self.rank.number, "world_size": self.rank.world_size}
        ours = {**self.ticker.tally, **self.ticker.device.stats()}
        return {**job, **engine, **ours, "left_in_place_bytes": dict(self.left_in_place)}

    def finish(self, ticker: Ticker) -> None:
        stats = self.stats()
        if self.reports and stats["steps"] and stats["predicted_peak_bytes"]:
            devices.say(summary(stats))
        if self.stats_path is not None:
            lines = (f"  {json.dumps(key)}: {json.dumps(stats[key])}" for key in stats)
            path = company.path_for(self.stats_path, self.rank)
            _native.write_file(os.fsencode(path), "{\n" + ",\n".join(lines) + "\n}\n")

    @contextmanager
    def staying_open(self) -> Iterator[None]:
        """If a signal handler closes it meanwhile, that takes effect at the next tick."""
        self.closings = []
        try:
            yield
        finally:
            closings, self.closings = self.closings, None
            if closings and self.ticker is not None:
                self.ticker.deferred.append(self.close)

    def close(self) -> None:
        """If the tensors cannot come back, the plan stays in force and the error says why."""
        if Session.current is not self:
            return
        ticker = self.ticker
        if ticker is None:
            return self.detach()
        with ticker.lock:
            if self.closings is not None:
                return self.closings.append(self.close)
            if ticker.inside or ticker.capturing:  # Say from a signal handler. The tensors are valid meanwhile.
                return None if self.close in ticker.deferred else ticker.deferred.append(self.close)
            self.finish(ticker)
            stats = self.stats()
            ticker.restore()
            self.detach()
            self.final_stats = stats
            ticker.buffers.close()
            ticker.device.close()
        return None
