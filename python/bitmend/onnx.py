"""ONNX Runtime, with its weights guarded. It needs `bitmend[onnx]`, and no torch.

import bitmend.onnx as ort

session = ort.InferenceSession("resnet50.onnx")
(logits,) = session.run(None, {"images": images})  # scanned, and repaired if need be, first
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from os import PathLike, fsdecode
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._core.base import BaseGuard
from ._core.settings import Settings, is_text, require
from ._onnx.engine import NodeArg, Ports, Recipe
from ._onnx.options import (
    CPU,
    ExecutionMode,
    GraphOptimizationLevel,
    SessionOptions,
    check_providers,
    for_core,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "get_available_providers",
]


def get_available_providers() -> list[str]:
    """The providers that can be guarded."""
    return [CPU]


class InferenceSession:
    """Takes the place of ONNX Runtime's. Any number of threads may call `run` at once."""

    def __init__(
        self,
        path_or_bytes: str | PathLike[str] | bytes,
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        """Loads the model, and seals the memory that the engine computes from.

        Args:
            path_or_bytes: An ONNX model.
            sess_options: A `SessionOptions`.
            providers: Only `CPUExecutionProvider` is taken.
            provider_options: None is taken.
            include: Guards only the weights whose whole name matches one of these patterns.
            exclude: Leaves these out. `guard.coverage.tensors` shows the names.
            options: The guard's other options, as for `bitmend.protect`. `seal` is checked against
                the model's files, and a path in `backup` names an ONNX model.
        """
        check_providers(providers, provider_options)
        for name in sorted(options.keys() - {option.name for option in fields(Settings)}):
            raise TypeError(f"a guarded session has no option {name!r}; leave it out")
        settings = Settings(**options)
        patterns = _patterns("include", include), _patterns("exclude", exclude)
        if isinstance(path_or_bytes, (str, PathLike)):
            model: Path | bytes = Path(fsdecode(path_or_bytes)).absolute()
        elif isinstance(path_or_bytes, bytes):
            model = path_or_bytes
        else:
            raise TypeError(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        self._recipe = Recipe(model, for_core(sess_options))
        with self._recipe.arguments() as arguments:
            self._engine, core = _native.OnnxEngine.guarded(*arguments, settings, *patterns)
        self._ports = Ports(self._engine)
        self._guard = BaseGuard(core, settings)
        self._guard._start()

    @property
    def guard(self) -> BaseGuard:
        """The guard, as `bitmend.protect` returns one. Once it is detached, runs are unguarded."""
        return self._guard

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> "list[NDArray[Any]]":
        """Scans and repairs the weights, then computes the named outputs, or all of them."""
        if run_options is not None:
            raise ValueError("a guarded session takes no run_options; leave them out")
        guard = self._guard
        if guard._scrubber.forked:
            guard._scrubber.start()
        try:
            return self._ports.run(output_names, input_feed, guard._core)
        finally:
            guard._announce()

    def get_inputs(self) -> list[NodeArg]:
        """What `run` has to be given."""
        return list(self._ports.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """What `run` can give."""
        return list(self._ports.outputs)

    def get_providers(self) -> list[str]:
        """The providers in use."""
        return [CPU]

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be copied or pickled; make another from the model")


def _patterns(option: str, value: Any) -> list[str]:
    one = isinstance(value, str) or not isinstance(value, Iterable)
    patterns = [] if value is None else [value] if one else list(value)
    for pattern in patterns:
        require(option, pattern, "name patterns", is_text)
    return patterns
