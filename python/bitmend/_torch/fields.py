"""Where torch keeps a tensor's address and version, so that they can be read without a call.

Asking torch costs about 150 ns a question, or 100 µs a forward for ResNet-50, which is more than
its scan on a GPU. The offsets are not assumed: they are found on sample tensors at import. If that
fails, or they miss a change to a sample, or a tensor does not bear them out, torch is asked after
all. So it is too under `BITMEND_PROBE_TORCH=0`.
"""

import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import Held

_INLINE_AXES = 5
"""torch keeps so many sizes, and then as many strides, in the tensor itself."""

Word = tuple[int, int]
"""An address, and the 64 bits that it holds."""


class _Offsets(NamedTuple):
    impl: int
    """In the Python object."""
    storage: int
    start: int
    axes: int
    counter: int
    """These four in the TensorImpl."""
    data: int
    """In the StorageImpl."""
    version: int
    """In the version counter."""


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _version_at(address: int) -> int:
    return ctypes.c_uint32.from_address(address).value


def _find_offsets() -> _Offsets | None:
    def find(base: int, size: int, value: int) -> int:
        return next(offset for offset in range(8, size, 8) if _read(base + offset) == value)

    if os.environ.get("BITMEND_PROBE_TORCH") == "0":
        return None
    with torch.inference_mode(False):
        sample = torch.zeros(8000, device="cpu")[7919:].data
        for _ in range(23):
            sample.add_(1)
        # Both share the storage; only the first shares the version counter.
        sharing, apart = sample.detach(), sample.data
    try:
        impl, storage = sample._cdata, sample.untyped_storage()
        (counter,) = (
            offset
            for offset in range(16, 56, 8)
            if _read(impl + offset)
            == _read(sharing._cdata + offset)
            != _read(apart._cdata + offset)
        )
        shared = _read(impl + counter)
        if shared < 1 << 16 or shared % 8:
            return None
        return _Offsets(
            impl=find(id(sample), Tensor.__mro__[1].__basicsize__, impl),
            storage=find(impl, 56, storage._cdata),
            start=find(impl, 176, 7919),
            # The number of axes comes before the sizes.
            axes=find(impl, 176, len(sample)) - 8,
            counter=counter,
            data=find(storage._cdata, 56, storage.data_ptr()),
            version=next(at for at in (8, 16) if _version_at(shared + at) == sample._version),
        )
    except (AttributeError, StopIteration, ValueError):
        return None


OFFSETS = _find_offsets()


def words(held: Held) -> list[Word] | None:
    """Memory that stays as it is until the tensor is moved or written to, if that is known.

    Each address is valid for as long as `held` lives and the words before it are unchanged.
    """
    if OFFSETS is None or held.memory.dim() > _INLINE_AXES:
        return None
    impl, storage = held.tensor._cdata, held.memory.untyped_storage()
    found = [
        (id(held.tensor) + OFFSETS.impl, impl),
        (impl + OFFSETS.storage, storage._cdata),
        (impl + OFFSETS.start, int(held.memory.storage_offset())),
        (storage._cdata + OFFSETS.data, storage.data_ptr()),
    ]
    axes = impl + OFFSETS.axes
    found.append((axes, held.memory.dim()))
    for axis, (size, stride) in enumerate(
        zip(held.memory.shape, held.memory.stride(), strict=True), 1
    ):
        found += [(axes + 8 * axis, size), (axes + 8 * (axis + _INLINE_AXES), stride)]
    if any(_read(address) != value for address, value in found):
        return None
    counted = version_words(held.tensor, held.version)
    return counted and found + counted[1:]


def version_words(tensor: Tensor, version: int | None) -> list[Word] | None:
    """The part of `words` that stays as it is until the tensor is written to."""
    if OFFSETS is None or _read(id(tensor) + OFFSETS.impl) != tensor._cdata:
        return None
    impl = tensor._cdata
    counter = _read(impl + OFFSETS.counter)
    found = [(id(tensor) + OFFSETS.impl, impl), (impl + OFFSETS.counter, counter)]
    if version is None:
        return found
    address = counter + OFFSETS.version
    if not counter or _version_at(address) != version:
        return None
    return [*found, (address, _read(address))]


def _sees_every_change() -> bool:
    """Whether each way of moving a tensor, or of writing to it, changes one of its `words`."""
    changes: list[Callable[[Tensor], object]] = [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor.untyped_storage().resize_(4096),
        lambda tensor: setattr(tensor, "data", tensor.clone()),
        lambda tensor: setattr(tensor, "data", tensor.as_strided((3, 3), (3, 1), 1)),
        lambda tensor: setattr(tensor, "data", tensor[:2]),
        lambda tensor: setattr(tensor, "data", tensor.t()),
    ]
    for change in changes:
        with torch.inference_mode(False):
            held = Held("sample", torch.zeros(4, 3, device="cpu")[:3].data)
            found = words(held)
            change(held.tensor)
        if not found or all(_read(address) == word for address, word in found):
            return False
    return True


if not _sees_every_change():
    OFFSETS = None
