"""An I/O binding that knows whether a run would write over its own inputs."""

import math
from typing import Any

import numpy as np

from .runtime import extension

_EVERYWHERE = range(2**64)
_LARGEST_ELEMENT_BYTES = 16


def _memory(value: Any) -> range:
    """The addresses of one of the engine's values."""
    if not value.has_value():
        return range(0)
    if not value.is_tensor():
        return _EVERYWHERE
    return range(value.data_ptr(), value.data_ptr() + value.tensor_size_in_bytes())


class Binding(extension.SessionIOBinding):  # type: ignore[misc]
    """The engine lists a binding's outputs, but not its inputs."""

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self._inputs: dict[str, range] = {}

    def bind_input(self, name: str, *source: Any) -> None:
        super().bind_input(name, *source)
        if len(source) > 1:
            _, kind, shape, start = source
            width = _LARGEST_ELEMENT_BYTES if isinstance(kind, int) else np.dtype(kind).itemsize
            self._inputs[name] = range(start, start + math.prod(shape) * width)
        elif isinstance(array := source[0], np.ndarray) and array.flags.c_contiguous:
            self._inputs[name] = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        else:
            # The engine has copied it.
            self._inputs.pop(name, None)

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        super().bind_ortvalue_input(name, value)
        self._inputs[name] = _memory(value)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._inputs.clear()

    def overwrites_inputs(self) -> bool:
        outputs = [_memory(value) for value in self.get_outputs()]
        return any(
            max(read.start, written.start) < min(read.stop, written.stop)
            for read in self._inputs.values()
            for written in outputs
        )
