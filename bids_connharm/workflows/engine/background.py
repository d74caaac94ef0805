"""Repeat a small task while a run or a node does its work."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def repeating(task: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call ``task`` from a thread at this interval, and once more at the end."""
    finished = threading.Event()

    def repeat() -> None:
        is_last = False
        while not is_last:
            is_last = finished.wait(seconds)
            task()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
