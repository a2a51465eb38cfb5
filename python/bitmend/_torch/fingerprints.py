"""Short values that change when a tensor does."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .forms import is_wrapper
from .memory import version_of

_SMALL = 4096


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def fingerprint(value: Any, most_bytes: int) -> object:
    """What to compare to see whether a tensor or an array has been written to, or None.

    That is its version. Where torch keeps none, it is a checksum of up to `most_bytes` on the host.
    """
    if not isinstance(value, Tensor):
        if value.nbytes > most_bytes or value.dtype.hasobject:
            return None
        array = value if value.flags.forc else value.copy()
        return value.shape, _native.checksum(array.ctypes.data, array.nbytes)
    version = version_of(value)
    if version is None and _is_on_the_host(value) and value.nbytes <= most_bytes:
        return value.shape, checksum(value)
    return version


def tracker(value: Any, most_bytes: int) -> Callable[[], object]:
    """Gives the fingerprint of what a model keeps, around every call. That of a small tensor has
    its values too, which finds the writes that torch does not record."""
    is_small = isinstance(value, Tensor) and _is_on_the_host(value) and value.nbytes <= _SMALL
    if not is_small or not value.is_contiguous() or version_of(value) is None:
        return partial(fingerprint, value, most_bytes)
    address, size = value.data_ptr(), value.nbytes

    def read() -> object:
        is_there = value.data_ptr() == address and value.nbytes == size
        return is_there and (value._version, _native.checksum(address, size))

    return read


def _is_on_the_host(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper(tensor)
    if not (is_dense and tensor.is_cpu) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    # Sharded training frees the memory of a tensor and keeps its shape.
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def checksum(tensor: Tensor) -> int:
    """Of a dense tensor's elements, in their logical order. Any flipped bit changes it."""
    dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    if dense.is_cpu:
        return _native.checksum(dense.data_ptr(), dense.nbytes)
    return int(dense.detach().reshape(-1).view(torch.uint8).sum())
