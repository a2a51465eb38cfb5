"""What is particular to `generate`: scans between its steps, and calls that cannot be repeated."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, jit, nn

from .._core.report import warn
from .dynamo import keep_out_of_graphs
from .memory import version_of

if TYPE_CHECKING:
    from .guard import Guard


class Steps:
    """The forwards inside one call of `generate`, under `every_step`."""

    def __init__(self, guard: "Guard") -> None:
        self._guard, self._thread = guard, threading.get_ident()
        self._forward: Any = None
        self._module: object = None
        """Whose step is running. The forwards inside that one are part of it."""
        self._count = 0
        self._calls = keep_out_of_graphs(self.begin), keep_out_of_graphs(self.finish)

    def begin(self, module: object, *_: object) -> None:
        """Scans, unless this forward is part of a step or belongs to another thread."""
        if self._module is None and threading.get_ident() == self._thread:
            self._forward = self._guard._scan_ahead()
            self._module, self._count = module, self._count + 1
            # So that the entry points inside it do not break a compiled graph.
            self._guard._thread.steps = None

    def finish(self, module: object, *_: object) -> None:
        """Raises unless the step's answer can be trusted."""
        if self._module is module and threading.get_ident() == self._thread:
            forward, self._forward, self._module = self._forward, None, None
            self._guard._thread.steps = self._calls
            if forward is not None:
                self._guard._finish(forward)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Makes a step of each forward of the model, and of each module in it that generates.

        PEFT and models with several parts hand `generate` on to such a module.
        """
        model, thread = self._guard._model.attached().module, self._guard._thread
        begin, finish = self._calls
        with ExitStack() as stack:
            for module in filter(_generates, model.modules()):
                if module is not model:
                    stack.enter_context(module.register_forward_pre_hook(begin))
                    stack.enter_context(module.register_forward_hook(finish, always_call=True))
            stack.callback(setattr, thread, "steps", None)
            # An interrupt skips torch's hooks.
            stack.callback(lambda: self.finish(self._module))
            thread.steps = self._calls
            yield

    def check(self) -> None:
        """Warns, after `generate`, if it had no steps."""
        if not self._count:
            warn("every_step has no effect: generate() called no forward of the model")


def _generates(module: nn.Module) -> bool:
    return hasattr(type(module), "generate") and not isinstance(module, jit.ScriptModule)


class Arguments:
    """The arguments of one call, which `recheck` may want to make again."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._values = list(_flatten((args, kwargs), depth=5))
        self._versions = [(t, version_of(t)) for t in self._values if isinstance(t, Tensor)]

    def used_up(self) -> str | None:
        """Why a second call would not start where the first did, if it would not."""
        for value in self._values:
            kind = type(value)
            if hasattr(kind, "put"):
                if not isinstance(value, Tensor) and not hasattr(kind, "__array__"):
                    return f"its {kind.__name__} has been given output already"
            elif any("Cache" in base.__name__ for base in kind.__mro__):
                return f"it has written to the {kind.__name__} that it was given"
            elif isinstance(value, Iterator):
                return f"it has read from the {kind.__name__} that it was given"
        if any(version_of(tensor) != version for tensor, version in self._versions):
            return "it has written to a tensor that it was given"
        return None


def _flatten(value: object, depth: int) -> Iterator[object]:
    yield value
    if depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten(item, depth - 1)
