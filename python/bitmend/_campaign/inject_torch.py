"""The memory of a PyTorch model, as `bitmend.inject` needs it."""

import torch
from torch import nn

from .._core.report import warn
from .._torch.inventory import TensorInventory
from .._torch.memory import ordinals, synchronize
from .._torch.options import Options
from .._torch.wrappers import unwrap


class Tensors:
    """Holds the memory of all parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        inventory = TensorInventory(unwrap(model)[0], Options())
        self._held = inventory.tensors
        self.regions = [held.region for held in self._held.values()]
        synchronize(inventory.devices)
        packed = [name for name in inventory.out_of_reach if name.endswith("_packed_params")]
        if packed:
            warn(f"inject cannot strike packed weights such as {packed[0]!r}; a campaign can")

    def unchanged(self) -> set[str]:
        """The tensors that have been neither reloaded nor moved since."""
        synchronize(ordinals(self._held.values()))
        return {name for name, h in self._held.items() if h.is_there() and not h.is_written()}

    def written(self) -> None:
        """Waits for the injector's writes, and drops what torch has derived from the old values."""
        synchronize(ordinals(self._held.values()))
        torch.clear_autocast_cache()
