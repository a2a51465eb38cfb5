"""Entries in one module's `__dict__` that shadow methods of its class.

Unlike a hook, an entry also catches `model.forward(x)` and `generate`; unlike a subclass, it leaves
`type(model)` alone.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from .call import Method

_ABSENT = object()


class Shadows:
    """One guard's entries on one module."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._entries: dict[str, tuple[Method, object]] = {}
        """Each with what the module had under its name."""
        self._all: weakref.WeakSet[Method] = weakref.WeakSet()
        """Every entry that is alive, wherever other libraries have put it since."""

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def is_entry(self, value: object) -> bool:
        return type(value) is FunctionType and value in self._all

    def add(self, name: str, make: Callable[[Method], Method]) -> None:
        """Shadows a method with what `make` gives for it, unless there is none or that is done."""
        if name not in self._entries:
            self.renew(name, make)

    def renew(self, name: str, make: Callable[[Method], Method]) -> None:
        """The same, and again if another library has replaced the entry."""
        # A scripted module caches a method when it is first looked up, which detaching must undo.
        previous = vars(self._module).get(name, _ABSENT)
        if not self.is_entry(previous) and has_method(self._module, name):
            original = getattr(self._module, name)
            # `generate` reads the signature of `forward`. The original's attributes stay behind:
            # torch.compile would follow them to the unguarded function.
            self.put(name, functools.update_wrapper(make(original), original, updated=()), previous)

    def put(self, name: str, entry: Method, previous: object = _ABSENT) -> None:
        self._all.add(entry)
        self._entries[name] = entry, previous
        vars(self._module)[name] = entry

    def strip(self, state: dict[str, Any], carry: Method = lambda previous: previous) -> None:
        """Takes the entries out of the module's `__dict__`, or out of a copy of it."""
        for name, (entry, previous) in self._entries.items():
            if state.get(name) is entry:
                if previous is _ABSENT:
                    del state[name]
                else:
                    state[name] = carry(previous)
        for name in [name for name, value in state.items() if self.is_entry(value)]:
            state[name] = carry(state[name].__wrapped__)

    def remove(self) -> None:
        """Restores the module. An entry that others have wrapped since stays, and does nothing."""
        self.strip(vars(self._module))
        self._entries = {}


def has_method(module: nn.Module, name: str) -> bool:
    """Whether `name` is a method that an entry in the instance would shadow."""
    found = getattr(module, name, None)
    shadowable = not isinstance(getattr(type(module), name, None), property)
    return callable(found) and not isinstance(found, nn.Module) and shadowable
