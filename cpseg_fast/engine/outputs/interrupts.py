"""Signal handling that lets a command finish writing after Ctrl-C or SIGTERM."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

DEBOUNCE_SECONDS = 1.0  # a wrapper process may forward a signal that the terminal also delivered


def raise_on_interrupt() -> AbstractContextManager[None]:
    """Within a block, SIGINT and SIGTERM raise KeyboardInterrupt, at most once in `DEBOUNCE_SECONDS`."""
    last_time = -math.inf

    def raise_debounced() -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= DEBOUNCE_SECONDS:
            last_time = time.monotonic()
            raise KeyboardInterrupt

    return _handle_interrupts(raise_debounced)


def ignore_interrupts() -> AbstractContextManager[None]:
    """Ignore SIGINT and SIGTERM within a short block that must complete."""
    return _handle_interrupts(lambda: None)


@contextmanager
def _handle_interrupts(handler: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, previous)
                    signal.signal(number, lambda *_: handler())
        yield
