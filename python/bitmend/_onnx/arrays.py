"""A session's weights as NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native


class _Block:
    """Lends memory to NumPy, and keeps its owner alive for as long as any view of it."""

    def __init__(self, owner: object, address: int, count: int, dtype: str) -> None:
        self._owner = owner
        # NumPy lacks bfloat16, so such weights are shown as their bits.
        code = {"bool": "?", "bf16": "u2"}.get(dtype) or f"{dtype[0]}{int(dtype[1:]) // 8}"
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (count,),
            "typestr": np.dtype(code).str,
            "version": 3,
        }


def weights(memory: _native.OnnxMemory) -> dict[str, NDArray[Any]]:
    """The memory that the engine computes from, as flat arrays that can be written to."""
    return {
        name: np.asarray(_Block(memory, address, count, dtype))
        for name, address, count, dtype in memory.blocks()
    }
