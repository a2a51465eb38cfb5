"""The thread behind `scrub_rate`.

It is Python's and not the core's, because each step must first see that no tensor has moved.
"""

import atexit
import logging
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from . import _native

if TYPE_CHECKING:
    from ._guard import Guard

_T = TypeVar("_T")

_all: "weakref.WeakSet[Scrubber]" = weakref.WeakSet()


class Scrubber:
    """One guard's thread. It keeps neither the guard nor the model alive, and ends with either."""

    def __init__(self, guard: "Guard") -> None:
        self._guard = weakref.ref(guard)
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self.forked = False
        """The parent process had the thread. The child starts its own at its first forward, so
        that a data loader's workers do not."""

    def start(self) -> None:
        """Starts the thread, or one that keeps to new options."""
        self.forked = False
        self._stop.set()
        self._stop = stop = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(stop, self._thread), name="bitmend-scrub", daemon=True
        )
        _all.add(self)
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread, and waits for its step."""
        self._stop.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def after_fork(self) -> None:
        self.forked |= self._thread is not None and not self._stop.is_set()
        self._thread, self._stop = None, threading.Event()

    def _run(self, stop: threading.Event, predecessor: threading.Thread | None) -> None:
        if predecessor is not None:
            predecessor.join()
        pause = 0.0
        while not stop.wait(pause):
            step = self._call(_native.Guard.scrub_step, stop)
            damaged, pause = step or (False, _native.SCRUB_GRACE)
            if damaged and not stop.wait(_native.SCRUB_GRACE):
                self._call(_native.Guard.scrub_repair, stop)

    def _call(self, step: Callable[[_native.Guard], _T], stop: threading.Event) -> _T | None:
        guard = self._guard()
        if guard is None or guard._attachment() is None or guard._options.scrub_rate is None:
            stop.set()
            return None
        try:
            return guard._scrub(step)
        except Exception:
            # The user's `on_event` must not end the scrubbing.
            logging.getLogger("bitmend").exception("an event handler failed in the scrubber")
            return None


@atexit.register
def _stop_all() -> None:
    """The interpreter frees tensors as it exits, whatever a daemon thread is doing."""
    for scrubber in list(_all):
        scrubber.stop()
