"""The layers of `torch.ao` whose weights are packed where nothing else can reach them.

Faults strike an unpacked copy, and a damaged one is packed anew for one pass.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_FIELD = "_packed_params"


class PackedLayer:
    def __init__(self, name: str, packer: Any, layer: nn.Module, weight: Tensor, bias: Any) -> None:
        self.key = f"{name}.{_FIELD}".lstrip(".")
        """The name under which it is out of a guard's reach."""
        self._packer, self._layer = packer, layer
        self._axis = None
        if weight.qscheme() == torch.per_tensor_affine:
            scales, zeros = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        else:
            self._axis = weight.q_per_channel_axis()
            scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        # These are the types that torch's kernels keep them in.
        self._parts = {
            "weight": weight.int_repr().contiguous(),
            "weight.scales": scales.to(torch.float32, copy=True),
            "weight.zero_points": zeros.to(torch.int32, copy=True),
        }
        if bias is not None:
            self._parts["bias"] = bias.detach().clone()
        if ".dynamic." not in type(layer).__module__:
            self._parts["scale"] = torch.tensor([float(vars(layer)["scale"])])
        prefix = f"{name}.".removesuffix(f"{_FIELD}.").lstrip(".")
        self.tensors = {prefix + key: tensor for key, tensor in self._parts.items()}

    @contextmanager
    def repacked(self) -> Iterator[None]:
        parts, layer = self._parts, vars(self._layer)
        packed, scale = getattr(self._packer, _FIELD), layer["scale"]
        scales, zeros = parts["weight.scales"].double(), parts["weight.zero_points"].long()
        if self._axis is None:
            weight = torch._make_per_tensor_quantized_tensor(
                parts["weight"], float(scales), int(zeros)
            )
        else:
            weight = torch._make_per_channel_quantized_tensor(
                parts["weight"], scales, zeros, self._axis
            )
        try:
            self._packer.set_weight_bias(weight, parts.get("bias"))
            layer["scale"] = float(parts.get("scale", scale))
            yield
        finally:
            setattr(self._packer, _FIELD, packed)
            layer["scale"] = scale

    def is_among(self, damaged: Collection[str]) -> bool:
        return not self.tensors.keys().isdisjoint(damaged)


def packed_layers(model: nn.Module) -> Iterator[PackedLayer]:
    """The int8 convolutions and linear layers. A linear one leaves the packing to a child."""
    modules = dict(model.named_modules())
    for name, packer in modules.items():
        layer = modules[name.rpartition(".")[0]] if name.endswith(_FIELD) else packer
        is_packed = isinstance(vars(packer).get(_FIELD), torch.ScriptObject)
        unpack = getattr(packer, "_weight_bias", None)
        if is_packed and unpack and hasattr(packer, "set_weight_bias") and "scale" in vars(layer):
            weight, bias, *sparse = unpack()
            if weight.dtype == torch.qint8 and not sparse:
                yield PackedLayer(name, packer, layer, weight, bias)
