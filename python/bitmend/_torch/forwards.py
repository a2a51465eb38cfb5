"""The part of a torch guard that a call of the model uses."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from .._core.base import BaseGuard
from .._core.report import warn
from .adapter import Exporting
from .dynamo import keep_out_of_graphs
from .model import ModelRef
from .options import Options

_IS_SHARED_BY_GREENLETS = threading.local.__module__ == "_thread"
"""Once gevent or eventlet has patched `threading`, each greenlet has its own `ThreadState`."""


class ThreadState(threading.local):
    """One thread's view of one guard."""

    def __init__(self) -> None:
        self.inside = False
        """In a guarded call, where entry points do not scan."""
        self.between_steps = False
        """In `generate` under `every_step`, where the next forward scans all the same."""
        self.steps = 0
        self.epoch: int | None = None
        """The state of the weights that autocast's cache dates from."""
        self.saving = False
        """In `state_dict`, which calls that of each child."""
        self.copying: Callable[[], object] = type(None)
        """Gives something for as long as a module and its children are being copied."""
        self._on_switch: Callable[[str, Any], None] | None = None
        self._other_tracer: Callable[[str, Any], None] | None = None
        # Gives OpenMP this thread's share of torch.set_num_threads(), as torch's first op would.
        torch.get_num_threads()

    def enter(self) -> None:
        """Marks this thread as inside a call, until `leave` or until it runs another greenlet."""
        self.inside = True
        greenlet: Any = sys.modules.get("greenlet")
        if hasattr(greenlet, "settrace") and _IS_SHARED_BY_GREENLETS and self._on_switch is None:
            self._other_tracer, self._on_switch = greenlet.gettrace(), self._switched
            greenlet.settrace(self._on_switch)

    def leave(self) -> None:
        self.inside = self.between_steps = False
        if self._on_switch is not None:
            if sys.modules["greenlet"].gettrace() is self._on_switch:
                sys.modules["greenlet"].settrace(self._other_tracer)
            self._on_switch = None

    @keep_out_of_graphs
    def _switched(self, event: str, greenlets: Any) -> None:
        """The next greenlet is not inside. When this one goes on, its submodules scan again."""
        other = self._other_tracer
        sys.modules["greenlet"].settrace(other)
        self.leave()
        if other is not None:
            other(event, greenlets)


class ForwardGuard(BaseGuard):
    """What entry points need of their guard."""

    _settings: Options
    _model: ModelRef
    _thread: ThreadState
    _unchecked_loads: set[tuple[int, int]]
    """The process and thread of each load that may be sealed, and has not passed its check."""

    def _owner(self) -> object:
        return self._model.get()

    def _attach(self) -> None:
        """Gives entries to the modules that have joined the model."""
        raise NotImplementedError

    def _move_to(self, model: torch.nn.Module) -> None:
        """During an update, makes a part of the model the model, and what it was a wrapper."""
        raise NotImplementedError

    def _before_copy(self) -> None:
        """A flip that is waiting for the next scan must not go into a copy."""
        if not self._detached and not self._thread.inside and self._owner():
            self._wait_for_loads()
            with suppress(Exporting):
                self._call(self._core.before_copy)
                health, inventory = self.health, self._model.require().latest()
                # Training mode stops forwards, but not the scan.
                if health.state == "failed" and inventory and not inventory.refusal():
                    warn(f"these weights are copied as they are, unchecked: {health.reason}")

    def _note_export(self) -> None:
        self._model.behind_stand_ins = True
        try:
            self._before_copy()
        finally:
            self._model.behind_stand_ins = False
        warn("this exported copy of a protected model is not guarded")

    def _is_loading_elsewhere(self) -> bool:
        process, thread = this_thread()
        return any(p == process and t != thread for p, t in tuple(self._unchecked_loads))

    def _wait_for_loads(self) -> None:
        while self._is_loading_elsewhere():
            time.sleep(0.001)


def this_thread() -> tuple[int, int]:
    """A child process has none of its parent's other threads."""
    return os.getpid(), threading.get_ident()


def refuse_torchscript(how: str) -> NoReturn:
    """TorchScript would drop the guard without a word."""
    raise RuntimeError(
        f"a protected model cannot be {how}, because the result would not be guarded; "
        "call guard.detach() first, and protect the result"
    )
