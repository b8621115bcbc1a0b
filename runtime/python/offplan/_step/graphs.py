"""CUDA graphs. A graph replays the addresses that it saw, and does not say which those were."""

from __future__ import annotations

from typing import TYPE_CHECKING

from offplan._memory import devices as _devices

if TYPE_CHECKING:
    from offplan._step.run import Session


def before_capture(session: Session) -> None:
    ticker = session.ticker
    if ticker is None:
        return
    if ticker.pause is not None:
        ticker.pause.before_capture()
    elif not ticker.buffers.addresses_fixed:
        session.restore(ticker)
        ticker.buffers.addresses_fixed = True
        _devices.say(
            "the script captures a CUDA graph, so from here on parameters, gradients and optimizer state stay in "
            "place, and only activations outside the graph move"
        )
    ticker.call(ticker.engine.drain)
    ticker.capturing = True


def after_capture(session: Session) -> None:
    if session.ticker is not None:
        session.ticker.capturing = False
        if session.ticker.pause is not None:
            session.ticker.pause.after_capture()
