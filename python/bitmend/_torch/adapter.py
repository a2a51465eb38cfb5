"""A torch model as the core's engine."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.engine import Listing, NotNow, Weight
from . import process as _process
from .inventory import TensorInventory, is_being_exported
from .options import Options

if TYPE_CHECKING:
    from .attach import Attachment

_retired: list[Tensor] = []
"""Stuck memory, held so that nothing uses it again."""


class Exporting(NotNow):
    """An exporter has put its stand-ins in place of the model's tensors."""


class ModelRef:
    """Where a guard's model is. It keeps the model alive no more than the guard does."""

    def __init__(self, attachment: "weakref.ref[Attachment]") -> None:
        self.attachment = attachment
        self.behind_stand_ins = False
        """Whether to list the sealed tensors while an exporter has the model."""

    def attached(self) -> "Attachment":
        attachment = self.attachment()
        if attachment is None:
            raise RuntimeError("the guard has outlived its model; make a new one with protect()")
        return attachment


class Adapter:
    """Lists the tensors that one set of options selects."""

    def __init__(self, model: ModelRef, options: Options) -> None:
        self._model, self._options, self._is_new = model, options, True

    def weights(self) -> Listing:
        attachment = self._model.attached()
        stepped, inventory = attachment.stepped, attachment.latest()
        if inventory is None or not is_being_exported(attachment.module):
            if inventory is None or self._is_new:
                inventory = TensorInventory(attachment.module, self._options)
            else:
                inventory = inventory.renewed(attachment.module)
        elif not self._model.behind_stand_ins or not inventory.is_intact():
            raise Exporting
        if self._is_new:
            self._is_new = False
            inventory.require_tensors()
            _process.refuse_nesting(attachment.module, inventory)
        weights = [
            Weight(
                held.region,
                held.identity,
                held.writes,
                attachment.steps.get(id((*held.wrappers, held.tensor)[0]), 0),
                inventory.own_writes[name],
                name not in inventory.unsaved,
            )
            for name, held in inventory.tensors.items()
        ]
        missed = {
            name: (why, inventory.sizes.get(name)) for name, why in inventory.out_of_reach.items()
        }
        hold = KeepAlive(attachment, inventory, stepped)
        attachment.inventories[id(hold)] = inventory
        return Listing(weights, inventory.left_out, missed, inventory.refusal(), hold)

    def stream(self, ordinal: int) -> int | None:
        return torch._C._cuda_getCurrentRawStream(ordinal)

    def relocate(self, name: str) -> bool:
        attachment = self._model.attached()
        inventory = TensorInventory(attachment.module, self._options, attachment.latest())
        old = inventory.tensors[name].memory.untyped_storage()
        sharing = [
            held
            for held in inventory.tensors.values()
            if held.memory.untyped_storage()._cdata == old._cdata
        ]
        # Other processes would go on with the old memory, and no longer see this one's updates.
        if any(held.memory.is_quantized or held.owner for held in sharing) or (
            old.device.type == "cpu" and old.is_shared()
        ):
            return False
        new = old.clone()
        for held in sharing:
            memory = held.memory
            with torch.inference_mode(memory.is_inference()):
                place = int(memory.storage_offset()), memory.shape, memory.stride()
                held.tensor.data = memory.new_empty(0).set_(new, *place)
            _retired.append(memory)
        return True


class KeepAlive:
    """The core's hold on an inventory, which the attachment owns while this lives."""

    def __init__(self, attachment: "Attachment", inventory: TensorInventory, stepped: int) -> None:
        self._attachment, self._inventory = weakref.ref(attachment), weakref.ref(inventory)
        self._stepped = stepped

    def __del__(self) -> None:
        if attachment := self._attachment():
            attachment.inventories.pop(id(self), None)

    def is_current(self) -> bool:
        attachment, inventory = self._attachment(), self._inventory()
        if attachment is None or inventory is None:
            return False
        return attachment.stepped == self._stepped and inventory.is_current()

    def freed(self) -> list[str]:
        inventory = self._inventory()
        if inventory is None:
            return ["(model)"]
        return [name for name, held in inventory.tensors.items() if not held.is_there()]

    def restore(self, name: str) -> bool:
        attachment, inventory = self._attachment(), self._inventory()
        if attachment is None or inventory is None:
            return False
        # The core has just listed the model again.
        now, old = (
            (attachment.latest() or inventory).tensors.get(name),
            inventory.tensors[name].memory,
        )
        if now is None or now.owner or now.memory.shape != old.shape:
            return False
        now.tensor.data = old
        return True
