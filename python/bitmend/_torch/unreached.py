"""Weights that can be seen but not guarded: what they are, how large, and what works instead."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from . import forms as _forms

PACKED = (
    "holds packed quantized weights, whose memory torch does not expose; quantize with torchao "
    "instead, or export to ONNX and use bitmend.onnx.InferenceSession"
)
OFFLOADED = (
    "is offloaded, so that it is in memory only while its layer runs; load the model without "
    "offloading, or check its files with `bitmend verify`"
)
LOOSE = "is neither a parameter nor a buffer"
SCRATCH = "is named like something that forwards write to"
TRACED = "is a constant that tracing put into the graph"
ADVICE = {
    LOOSE: "; register it as a buffer, or exclude it if it is no weight",
    SCRATCH: "; exclude it if it is no weight",
    TRACED: "; register it as a buffer before tracing, or use torch.jit.freeze",
}
"""For what is reported only if it is large."""
_OWN_MEMORY = "; give its weights to bitmend.protect_buffers if it lets you supply their memory"
PACKAGE = (
    "is an AOTInductor package whose constants cannot be reached in this version of torch; give "
    "it your own with load_constants(user_managed=True), and those to bitmend.protect_buffers"
)
MAYBE_WRITTEN = (
    "is a constant that the compiled code may write to; if it is a weight, export it as a parameter"
)
FOLDED = "is computed when the package is loaded; compile without use_runtime_constant_folding"

_ENGINES = {
    "coremltools": "MLModel",
    "ctranslate2": "Encoder Generator Translator Whisper",
    "executorch": "ExecuTorchModule Method Program",
    "llama_cpp": "Llama",
    "onnxruntime": "InferenceSession",
    "openvino": "CompiledModel InferRequest",
    "tensorrt": "ICudaEngine IExecutionContext",
    "tensorrt_bindings": "ICudaEngine IExecutionContext",
    "torch": "AOTIModelPackageLoader AOTIModelContainerRunnerCpu AOTIModelContainerRunnerCuda",
}
_MOST_ENTRIES = 1024
_PLAIN = {bool, int, float, str, type(None), FunctionType}
_packed_sizes: "weakref.WeakKeyDictionary[nn.Module, dict[str, int | None]]" = (
    weakref.WeakKeyDictionary()
)


def engine(value: object) -> str | None:
    """Why this is out of reach, if it is another engine's model."""
    kind: type = type(value)
    reason = _engine_of(kind)
    # A session of `bitmend.onnx` has a guard of its own.
    return None if reason and hasattr(getattr(value, "_sess", value), "guard") else reason


@functools.lru_cache(maxsize=256)
def _engine_of(derived: type) -> str | None:
    for kind in derived.__mro__:
        library = str(kind.__module__).partition(".")[0]
        if kind.__name__ in _ENGINES.get(library, "").split():
            advice = {
                "onnxruntime": "; use bitmend.onnx.InferenceSession instead",
                "torch": "; hold what torch._inductor.aoti_load_package returns instead",
            }.get(library, _OWN_MEMORY)
            return f"is {library}'s {kind.__name__}, which keeps its own weights{advice}"
    return None


def native_object(module: nn.Module, key: str, value: Any) -> tuple[str, int | None] | None:
    """The reason and the bytes for an object of a C++ class, if its kind has weights."""
    kind = value._type().qualified_name()
    if "Engine" in kind:
        return f"is a {kind.rpartition('classes.')[2]}, which keeps its own weights", None
    if not any(word in kind for word in ("Packed", "CellParams", "OpContext")):
        return None
    # Only unpacking tells the size, and that makes a copy.
    sizes = _packed_sizes.setdefault(module, {})
    if key not in sizes:
        sizes[key] = _unpacked_size(value)
    if "OpContext" in kind:
        return "holds prepacked weights; protect the model as it was before that", sizes[key]
    return PACKED, sizes[key]


def _unpacked_size(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return size_of(value)
    if isinstance(value, torch.ScriptObject):
        try:
            return _unpacked_size(value.__getstate__())
        except (RuntimeError, AttributeError):
            return None
    sizes = [_unpacked_size(item) for item in value] if isinstance(value, (list, tuple)) else []
    return None if None in sizes else sum(filter(None, sizes))


def size_of(tensor: Tensor) -> int:
    """The bytes that a tensor's values take, as far as that can be known."""
    if parts := _forms.leaves(tensor):
        return sum(map(size_of, parts.values()))
    if tensor.layout == torch.sparse_coo:
        return tensor._values().nbytes + tensor._indices().nbytes
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values().nbytes + tensor.col_indices().nbytes
    return tensor.numel() * tensor.element_size()


def is_offloaded(owners: tuple[nn.Module, ...]) -> bool:
    """Whether accelerate fetches the weights of the last of these modules for each forward."""
    hooks = [vars(owner).get("_hf_hook") for owner in owners]
    hooks += [inner for hook in hooks for inner in getattr(hook, "hooks", ())]
    return any(getattr(hook, "offload", False) for hook in hooks)


def contents(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, object]]:
    """An attribute, or what it holds if it is a container or a helper object."""
    if type(value) in _PLAIN or _forms.is_proxy(value):
        return
    items: Iterable[tuple[object, object]]
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        yield name, value
        fields = {} if engine(value) else _forms.held_by(value) or {}
        # A helper's module is more likely the one that it serves than a part of this one.
        items = [item for item in list(fields.items()) if not issubclass(type(item[1]), nn.Module)]
    for key, item in list(islice(items, _MOST_ENTRIES if depth else 0)):
        if type(item) not in _PLAIN:
            yield from contents(f"{name}.{key}", item, depth - 1)
