"""The options of `protect`, and which tensors they select."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

from torch import jit, nn

from ._report import Event

Selector = str | type[nn.Module]
"""A pattern for a tensor's whole name, or a type of module whose tensors are meant."""


@dataclass(frozen=True)
class Options:
    """The core checks the words and the threshold. Equal options can share one seal."""

    policy: str = "exact"
    threshold: float = 1000.0
    statistics: str = "sealed"
    on_failure: str = "error"
    on_update: str = "error"
    include: tuple[Selector, ...] = ()
    exclude: tuple[Selector, ...] = ()
    seal: str | PathLike[str] | None = None
    scan_fraction: float = 1.0
    recheck: bool = False
    scrub_rate: float | None = None
    methods: tuple[str, ...] = field(default=(), compare=False)
    on_event: Callable[[Event], object] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for option in ("policy", "statistics", "on_failure", "on_update"):
            _require(option, getattr(self, option), "a string", _is_text)
        _require("threshold", self.threshold, "a number", _is_number)
        _require("scan_fraction", self.scan_fraction, "a number", _is_number)
        _require("scrub_rate", self.scrub_rate, "a number", lambda r: r is None or _is_number(r))
        _require("recheck", self.recheck, "True or False", lambda r: isinstance(r, bool))
        _require("on_event", self.on_event, "a function", lambda f: f is None or callable(f))
        _require("seal", self.seal, "a path", lambda p: p is None or isinstance(p, (str, PathLike)))
        for name in self.methods:
            _require("methods", name, "names of methods", _is_text)
        for option in ("include", "exclude"):
            for selector in getattr(self, option):
                _require(option, selector, "name patterns or module types", _is_selector)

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


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__")


def _is_selector(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, type) and issubclass(value, nn.Module))


def _require(option: str, value: object, wanted: str, test: Callable[[Any], bool]) -> None:
    if not test(value):
        raise TypeError(f"{option} takes {wanted}, not {type(value).__name__}")
