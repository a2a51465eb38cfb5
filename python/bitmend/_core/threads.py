"""What the core asks about Python's threads and tasks."""

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_harmless: set[int] = set()
"""The package's own threads, which write to no model."""


def task() -> int:
    """A number for the task of asyncio or trio, or the greenlet, that this thread is running.

    It is 0 for code that is none of them. The core takes all tasks for a part of such code.
    """
    running = _asyncio_task() or _trio_task() or _greenlet()
    return 0 if running is None else id(running)


def _asyncio_task() -> object:
    # Each module may be in the middle of its import.
    asyncio: Any = sys.modules.get("asyncio")
    loop = hasattr(asyncio, "current_task") and asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def _trio_task() -> object:
    trio: Any = sys.modules.get("trio.lowlevel")
    try:
        return trio.current_task() if hasattr(trio, "current_task") else None
    except RuntimeError:
        return None


def _greenlet() -> object:
    greenlet: Any = sys.modules.get("greenlet")
    if not hasattr(greenlet, "getcurrent"):
        return None
    running = greenlet.getcurrent()
    # Their schedulers run other greenlets whenever the main one waits, and not at its request.
    has_scheduler = "gevent" in sys.modules or "eventlet" in sys.modules
    return running if has_scheduler or running.parent is not None else None


def is_alone() -> bool:
    """Whether the program has no thread but its main one."""
    return _thread._count() <= len(_harmless) and _thread.get_ident() not in _harmless


@contextmanager
def harmless() -> Iterator[None]:
    """Leaves this thread out of that count."""
    _harmless.add(_thread.get_ident())
    try:
        yield
    finally:
        _harmless.discard(_thread.get_ident())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_harmless.clear)
