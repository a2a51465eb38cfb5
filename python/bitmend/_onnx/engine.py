"""An ONNX Runtime session below its guard: how it is made, and how arrays reach it."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .. import _native
from . import library as _onnx_library

try:
    import numpy as np
    from numpy.typing import NDArray
except ImportError as error:
    raise ImportError("bitmend.onnx needs NumPy; install bitmend[onnx]") from error

# The core's name for each type that NumPy has, with NumPy's and ONNX's.
_TYPES = {
    "f16": ("float16", "float16"),
    "f32": ("float32", "float"),
    "f64": ("float64", "double"),
    "bool": ("bool", "bool"),
    **{f"i{bits}": (f"int{bits}",) * 2 for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (f"uint{bits}",) * 2 for bits in (8, 16, 32, 64)},
}
_DTYPES = {name: np.dtype(numpy) for name, (numpy, _) in _TYPES.items()}


class NodeArg(NamedTuple):
    """One input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """For each axis its size, or the name of a dynamic one, or None."""


class Recipe(NamedTuple):
    """All that is needed to make a session again, here or in another process."""

    model: Path | bytes
    options: dict[str, Any]
    """The core's `onnx::Options`."""

    def having(self, **options: object) -> "Recipe":
        return self._replace(options=self.options | options)

    @contextmanager
    def arguments(self) -> Iterator[tuple[Path, str]]:
        """A file and the options, for the native module."""
        options = json.dumps(self.options | {"library": _onnx_library.find()})
        if isinstance(self.model, Path):
            yield self.model, options
            return
        with tempfile.TemporaryDirectory() as folder:
            # The engine goes by a file's ending. Its own format has this mark.
            path = Path(folder, "model.ort" if self.model[4:8] == b"ORTM" else "model.onnx")
            path.write_bytes(self.model)
            yield path, options


class _Memory:
    """Lends memory to NumPy, and keeps its owner alive for as long as any view of it."""

    def __init__(self, owner: object, address: int, shape: Sequence[int], dtype: str) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": tuple(shape),
            # NumPy lacks bfloat16, so such weights are shown as their bits.
            "typestr": _DTYPES.get(dtype, _DTYPES["u16"]).str,
            "version": 3,
        }


def weights(engine: _native.OnnxEngine) -> dict[str, NDArray[Any]]:
    """The memory that the engine computes from, as flat arrays that can be written to."""
    return {
        name: np.asarray(_Memory(engine, address, [count], dtype))
        for name, address, count, dtype in engine.blocks()
    }


class Ports:
    """A model's inputs and outputs."""

    def __init__(self, engine: _native.OnnxEngine) -> None:
        inputs, outputs = engine.inputs(), engine.outputs()
        for name, dtype, _ in inputs + outputs:
            if dtype not in _TYPES:
                raise ValueError(f"{name!r} is {dtype}, which NumPy lacks; export it as f16 or f32")
        self.inputs, self.outputs = (
            [NodeArg(name, f"tensor({_TYPES[dtype][1]})", shape) for name, dtype, shape in ports]
            for ports in (inputs, outputs)
        )
        self._engine = engine
        self._dtypes = {name: _DTYPES[dtype] for name, dtype, _ in inputs}
        self._names = {dtype: name for name, dtype in _DTYPES.items()}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        guard: _native.Guard | None = None,
    ) -> list[NDArray[Any]]:
        """Runs the engine. No dense array is copied, on the way in or out."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names takes a list, such as [{output_names!r}], or None")
        if not isinstance(input_feed, Mapping):
            raise TypeError(f"input_feed takes a dict of arrays, not {type(input_feed).__name__}")
        arrays = {name: self._array(name, value) for name, value in input_feed.items()}
        described = [
            (name, self._names[x.dtype], x.shape, x.__array_interface__["data"][0], x.nbytes)
            for name, x in arrays.items()
        ]
        outputs = self._engine.run(described, list(output_names or []), guard)
        return [np.asarray(_Memory(y, y.address, y.shape, y.dtype)) for y in outputs]

    def _array(self, name: str, value: Any) -> NDArray[Any]:
        # As in ONNX Runtime, a list takes the input's type, and an array must have it already.
        array = np.asarray(value, self._dtypes.get(name) if isinstance(value, list) else None)
        dtype = array.dtype.newbyteorder("=")
        if dtype not in self._names:
            kind = dtype if isinstance(value, np.ndarray) else type(value).__name__
            raise TypeError(f"input {name!r} takes a NumPy array of numbers, not {kind}")
        return np.require(array, dtype, ["C", "A"])
