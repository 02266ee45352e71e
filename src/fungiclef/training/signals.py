"""Graceful stopping on a signal or at a time limit."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fungiclef.errors import Paused

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

type StopPredicate = Callable[[], bool]


@contextmanager
def watch_stop_requests(start_time: float, max_minutes: float | None) -> Iterator[StopPredicate]:
    """Yield a predicate that is True after SIGINT, SIGTERM or the time limit. A second Ctrl-C stops immediately.

    Args:
        start_time: The `time.monotonic()` value that the time limit counts from.
        max_minutes: The time limit, or None for no limit.

    Raises:
        Paused: On leaving the block, if a signal arrived after the last check. The next fold or stage must not start.
    """
    signal_name: str | None = None
    deadline = start_time + 60 * (max_minutes or math.inf)
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main_thread}

    def handle_signal(number: int, _frame: object) -> None:
        nonlocal signal_name
        signal_name = signal.Signals(number).name
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield lambda: signal_name is not None or time.monotonic() > deadline
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if signal_name:
        raise Paused(f"Stopped by {signal_name}.")
