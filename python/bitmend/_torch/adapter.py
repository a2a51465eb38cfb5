"""A torch model as the core's engine."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.engine import Listing, Weight
from . import process as _process
from .census import Census, is_being_exported
from .options import Options

if TYPE_CHECKING:
    from .attach import Attachment

_retired: list[Tensor] = []
"""Stuck memory, held so that nothing uses it again."""


class Exporting(Exception):
    """An exporter has put its stand-ins in place of the model's tensors."""


class Home:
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

    def __init__(self, home: Home, options: Options) -> None:
        self._home, self._options, self._is_new = home, options, True

    def weights(self) -> Listing:
        attachment = self._home.attached()
        stepped, census = attachment.stepped, attachment.latest()
        if census is None or not is_being_exported(attachment.module):
            census = Census(attachment.module, self._options, None if self._is_new else census)
        elif not self._home.behind_stand_ins or not census.is_intact():
            raise Exporting
        if self._is_new:
            self._is_new = False
            census.regions()
            _process.refuse_nesting(attachment.module, census)
        unsaved = set(census.unsaved)
        weights = [
            Weight(
                held.region,
                held.identity,
                held.writes,
                attachment.steps.get(id((*held.wrappers, held.tensor)[0]), 0),
                census.own_writes[name],
                name not in unsaved,
            )
            for name, held in census.tensors.items()
        ]
        missed = {name: (why, census.sizes.get(name)) for name, why in census.out_of_reach.items()}
        lease = Lease(attachment, census, stepped)
        attachment.censuses[id(lease)] = census
        return Listing(weights, census.left_out, missed, census.refusal(), lease)

    def stream(self, ordinal: int) -> int | None:
        return torch._C._cuda_getCurrentRawStream(ordinal)

    def relocate(self, name: str) -> bool:
        attachment = self._home.attached()
        census = Census(attachment.module, self._options, attachment.latest())
        old = census.tensors[name].memory.untyped_storage()
        sharing = [
            held
            for held in census.tensors.values()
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


class Lease:
    """The core's hold on a census, which the model's attachment owns for as long as this lives."""

    def __init__(self, attachment: "Attachment", census: Census, stepped: int) -> None:
        self._attachment, self._census = weakref.ref(attachment), weakref.ref(census)
        self._stepped = stepped

    def __del__(self) -> None:
        if attachment := self._attachment():
            attachment.censuses.pop(id(self), None)

    def is_current(self) -> bool:
        attachment, census = self._attachment(), self._census()
        if attachment is None or census is None:
            return False
        return attachment.stepped == self._stepped and census.is_current()

    def freed(self) -> list[str]:
        census = self._census()
        if census is None:
            return ["(model)"]
        return [name for name, held in census.tensors.items() if not held.is_there()]

    def restore(self, name: str) -> bool:
        attachment, census = self._attachment(), self._census()
        if attachment is None or census is None:
            return False
        # The core has just listed the model again.
        now, old = (attachment.latest() or census).tensors.get(name), census.tensors[name].memory
        if now is None or now.owner or now.memory.shape != old.shape:
            return False
        now.tensor.data = old
        return True
