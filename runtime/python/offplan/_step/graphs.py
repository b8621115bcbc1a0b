"""CUDA graphs. A graph replays the addresses that it saw, and does not say which those were."""

from __future__ import annotations

from offplan._memory.devices import say
from offplan._step.features import Feature
from offplan._step.ticks import Ticker


def before_capture(ticker: Ticker | None) -> None:
    if ticker is None:
        return
    if ticker.paused:
        ticker.features.tell(Feature.on_capture, True)
    elif not ticker.buffers.addresses_fixed:
        ticker.restore()
        ticker.buffers.addresses_fixed = True
        say(
            "the script captures a CUDA graph, so from here on parameters, gradients and optimizer state stay in "
            "place, and only activations outside the graph move"
        )
    ticker.call(ticker.engine.drain)
    ticker.capturing = True


def after_capture(ticker: Ticker | None) -> None:
    if ticker is not None:
        ticker.capturing = False
        ticker.features.tell(Feature.on_capture, False)
