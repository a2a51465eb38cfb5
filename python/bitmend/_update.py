"""Which damaged tensors an update healed. The others must not be sealed as if they were sound."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ._census import Census
from ._memory import out_of_reach
from ._report import Damage


class Wounds:
    """The damage that went into an update. It keeps copies, so that the old memory can be freed."""

    def __init__(self) -> None:
        self._ranges: list[tuple[Damage, Tensor]] = []
        self._layouts: dict[str, tuple[torch.Size, torch.dtype, tuple[int, ...]]] = {}
        self._accepted: set[str] = set()

    def note(self, census: Census, damaged: Iterable[Damage]) -> None:
        """Remembers what the damaged ranges hold now."""
        for damage in damaged:
            held = census.tensors[damage.tensor]
            self._ranges.append((damage, held.read(damage.offset, damage.len)))
            self._layouts[damage.tensor] = _layout(held.memory)

    def accept(self, names: Iterable[str] | None = None) -> None:
        """Declares these tensors, or all, sound whatever they turn out to hold."""
        self._accepted.update(self._layouts if names is None else names)

    def healed(self, now: Census) -> list[str]:
        """The tensors that are gone, reshaped, or rewritten in each range that was damaged.

        One whose dtype or strides changed was converted, damage and all.
        """
        healed = set(self._layouts)
        for damage, before in self._ranges:
            held, layout = now.tensors.get(damage.tensor), self._layouts[damage.tensor]
            if held is None or held.memory.shape != layout[0]:
                continue
            converted = _layout(held.memory) != layout
            if converted or torch.equal(held.read(damage.offset, damage.len), before):
                healed.discard(damage.tensor)
        return sorted(healed | self._accepted)


def supplied(census: Census, state_dict: Mapping[str, Any], prefix: str) -> set[str]:
    """The tensors to which loading `state_dict` gives new values, with those tied to them."""
    names = set()
    for name, held in census.tensors.items():
        value = state_dict.get(prefix + name)
        # A model's own state_dict() shares its memory, and so its damage.
        if (
            isinstance(value, Tensor)
            and value.shape == held.memory.shape
            and not (out_of_reach(value) is None and value.data_ptr() == held.region.address)
        ):
            names.update(census.names[id(held.tensor)])
    return names


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, tuple[int, ...]]:
    return tensor.shape, tensor.dtype, tensor.stride()
