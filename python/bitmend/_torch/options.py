"""The options of `protect`, and which tensors they select."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import jit, nn

from .._core.settings import Settings, is_text, require

Selector = str | type[nn.Module]
"""A pattern for a tensor's whole name, or a type of module whose tensors are meant."""


@dataclass(frozen=True)
class Options(Settings):
    """The settings, and what only a torch model has."""

    include: tuple[Selector, ...] = ()
    exclude: tuple[Selector, ...] = ()
    methods: tuple[str, ...] = field(default=(), compare=False)
    every_step: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require("every_step", self.every_step, "True or False", lambda e: isinstance(e, bool))
        for name in self.methods:
            require("methods", name, "names of methods", is_text)
        for option in ("include", "exclude"):
            for selector in getattr(self, option):
                require(option, selector, "name patterns or module types", _is_selector)

    def leaves_out(self, names: Sequence[str], owners: Sequence[nn.Module]) -> str | None:
        """Why a tensor is left out, if it is, given all its names and all modules above it."""

        def matches(selector: Selector) -> bool:
            if isinstance(selector, str):
                # As in the core, only `*` and `?` are special.
                return any(fnmatchcase(name, selector.replace("[", "[[]")) for name in names)
            return any(is_a(owner, selector) for owner in owners)

        for selector in filter(matches, self.exclude):
            return f"excluded by `{selector if isinstance(selector, str) else selector.__name__}`"
        if self.include and not any(map(matches, self.include)):
            return "matches nothing in `include`"
        return None


def is_a(module: nn.Module, kind: type[nn.Module]) -> bool:
    """`isinstance`, but also for a scripted module, which keeps only the name of its class."""
    if isinstance(module, kind):
        return True
    return isinstance(module, jit.ScriptModule) and module.original_name in _names_under(kind)


def several(value: Any) -> tuple[Any, ...]:
    """An option that takes none, one or many, as a tuple."""
    if value is None:
        return ()
    one = isinstance(value, (str, nn.Module)) or not isinstance(value, Iterable)
    return (value,) if one else tuple(value)


def _names_under(kind: type) -> set[str]:
    return {kind.__name__}.union(*map(_names_under, kind.__subclasses__()))


def _is_selector(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, type) and issubclass(value, nn.Module))
