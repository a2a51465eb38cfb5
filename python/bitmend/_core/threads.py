"""What the core asks about Python's threads and tasks."""

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_harmless: set[int] = set()
"""The package's own threads, which write to no model."""


def task() -> int:
    """A number for the asyncio task that this thread is running, or 0."""
    asyncio = sys.modules.get("asyncio")
    # The module may be in the middle of its import.
    loop = hasattr(asyncio, "current_task") and asyncio and asyncio._get_running_loop()
    running = loop and asyncio and asyncio.current_task(loop)
    return id(running) if running else 0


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
