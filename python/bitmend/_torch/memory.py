"""One tensor as the core sees it: a region of memory, held so that it cannot be freed."""

import copy
import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.engine import Region
from .aliases import AliasCounters, unrecorded
from .forms import is_wrapper

FLOATS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_DTYPES = FLOATS | {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.qint8: "i8",
    torch.qint32: "i32",
}


def out_of_reach(tensor: Tensor) -> str | None:
    """Why a tensor is not plain memory that the core can scan, if it is not."""
    if is_wrapper(tensor):
        return (
            f"is a {type(tensor).__name__}, which keeps its values elsewhere; give that class a "
            "__tensor_flatten__ method that names them"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        return f"has layout {layout}; only dense tensors can be guarded"
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        return f"is {tensor.dtype}, which packs several elements into a byte"
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        return f"is on {tensor.device}, and only the CPU and NVIDIA GPUs are supported"
    if not _fits_its_storage(tensor):
        return "has no memory of its own, or has had it freed"
    return None


def _fits_its_storage(tensor: Tensor) -> bool:
    try:
        size = tensor.untyped_storage().nbytes()
    except RuntimeError:  # The wrappers of torch.func have no storage.
        return False
    steps = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = (int(tensor.storage_offset()) + steps + 1) * tensor.element_size()
    return tensor.numel() == 0 or end <= size


def version_of(tensor: Tensor) -> int | None:
    try:
        return tensor._version
    except RuntimeError:  # Tensors made under inference_mode count no writes.
        return None


def plain_view(tensor: Tensor) -> Tensor:
    """The memory of an MKL-DNN tensor, in that library's order. Any other tensor as it is."""
    if not tensor.is_mkldnn or not hasattr(torch.ops.mkldnn, "_nbytes") or not tensor.numel():
        return tensor
    memory = ctypes.c_char * torch.ops.mkldnn._nbytes(tensor)
    address = torch.ops.mkldnn.data_ptr(tensor)
    return torch.frombuffer(memory.from_address(address), dtype=tensor.dtype)


class Held:
    """A tensor, and the memory that it had when this was made."""

    def __init__(
        self, name: str, tensor: Tensor, wrappers: tuple[Tensor, ...] = (), owner: object = None
    ) -> None:
        self.identity = id(tensor)
        self.wrappers = wrappers
        """The tensors that keep their values in this one, outermost first."""
        self.owner = None if owner is None else (owner, tensor)
        """What has a reference of its own to the memory, so that the tensor cannot be moved."""
        self.tensor = tensor = plain_view(tensor)
        # `.to()` swaps the storage beneath the tensor itself; this alias keeps the old one alive.
        self.memory = unrecorded(tensor)
        self.aliases = [AliasCounters.of(one) for one in (tensor, *wrappers)]
        self._count()
        axes = tuple(zip(tensor.shape, tensor.stride(), strict=True))
        width = tensor.element_size()
        if width > 8:
            axes = (*((n, stride * width // 8) for n, stride in axes), (width // 8, 1))
        dtype = _DTYPES.get(tensor.dtype, f"u{8 * min(width, 8)}")
        ordinal = tensor.device.index if tensor.is_cuda else None
        self.region = Region(name, tensor.data_ptr(), axes, dtype, ordinal)

    def is_there(self) -> bool:
        """False once the storage itself has moved, as `resize_` and `share_memory_` make it."""
        return self.memory.data_ptr() == self.region.address and _fits_its_storage(self.memory)

    def recounted(self) -> "Held":
        """The same memory, with the writes that have been recorded since."""
        if self._count_alias_writes()[0] == self._alias_versions and not self.is_written():
            return self
        new = copy.copy(self)
        new._count()
        return new

    def _count(self) -> None:
        self.version = version_of(self.tensor)
        self.counters = [(wrapper, version_of(wrapper)) for wrapper in self.wrappers]
        """The other tensors on which torch records writes to this memory, with their versions."""
        self.writes = _total(self.version, *(version for _, version in self.counters))
        self._alias_versions, aliases = self._count_alias_writes()
        self.alias_writes = sum(self._alias_versions)
        self.counters += aliases

    def _count_alias_writes(self) -> tuple[list[int], list[tuple[Tensor, int]]]:
        """All counts of writes through `.data`, and those of them that a watch can read."""
        own = self.aliases[0].versions()
        return [version for _, version in own] + [a.wrapper_writes for a in self.aliases[1:]], own

    def is_written(self) -> bool:
        """Whether torch has recorded a write since."""
        return _total(*map(version_of, (self.tensor, *self.wrappers))) != self.writes


def _total(*versions: int | None) -> int | None:
    """torch records a write through a wrapper on the wrapper alone."""
    counts = [version for version in versions if version is not None]
    return sum(counts) if counts else None


def memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return id(tensor) if out_of_reach(tensor) else tensor.untyped_storage().data_ptr()


def ordinals(held: Iterable[Held]) -> list[int]:
    """The CUDA devices that hold these tensors."""
    return sorted({h.region.ordinal for h in held if h.region.ordinal is not None})


def synchronize(devices: Iterable[int]) -> None:
    """Waits for all streams: a seal or an injection must come after every write in flight."""
    for ordinal in devices:
        torch.cuda.synchronize(ordinal)
