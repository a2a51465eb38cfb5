"""The guard of a torch model: ties the core's protocol to the model's methods."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from .. import _native
from .._core.report import Coverage, Report, warn
from . import process as _process
from .adapter import Adapter
from .attach import AttachedModel
from .dynamo import frozen_copies
from .forwards import ForwardGuard, ThreadState
from .model import ModelRef
from .options import Options


class Guard(ForwardGuard):
    """Keeps one model's weights as they were sealed. `bitmend.protect` makes it.

    As a context manager, it detaches on exit.
    """

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._thread, self._unchecked_loads = ThreadState(), set()
        model, guard = AttachedModel(module, self), weakref.ref(self)
        self._model = ModelRef(weakref.ref(model, lambda _: _release(guard())))
        super().__init__(_native.Guard(Adapter(self._model, options), options), options)
        with _process.entries_lock:
            model.attach_root()
            _process.enrol(model)

    def scan(self, repair: bool = True) -> Report:
        """Scans all weights now, and repairs them.

        Damage that cannot be repaired raises `IntegrityError`. With `repair=False` nothing is
        repaired, and all damage is in the report, whatever `scan_fraction` is.
        """
        report = super().scan(repair)
        if not report.clean:
            torch.clear_autocast_cache()
        self._attach()
        return report

    def reseal(self) -> None:
        """Accepts the weights exactly as they are now, damage and all."""
        super().reseal()
        self._attach()

    def accept(self) -> None:
        """Seals the change that `WeightsChanged` named, and repairs flips elsewhere."""
        super().accept()
        self._attach()

    @property
    def coverage(self) -> Coverage:
        """What is guarded and what is not. It is empty once detached."""
        coverage, model = self._core.coverage(), self._attached()
        if not coverage.tensors or model is None:
            return coverage
        frozen = frozen_copies(wrapper.module for wrapper in model.wrappers)
        # In the model's own order.
        inventory = model.latest()
        listed = inventory.left_out | inventory.out_of_reach if inventory else {}
        return replace(coverage, skipped=listed | coverage.skipped | frozen)

    def detach(self) -> None:
        """Restores the model to what it was before `protect`. The totals remain."""
        try:
            super().detach()
        finally:
            with _process.entries_lock:
                if model := self._attached():
                    model.detach()
                _process.forget_unguarded()
                # They get back the submodules that they shared with this model.
                for other in _process.models():
                    if isinstance(other, AttachedModel):
                        other.attach_lost_parts()

    def _attached(self) -> AttachedModel | None:
        return cast(AttachedModel | None, self._model.get())

    def _attach(self) -> None:
        with _process.entries_lock:
            if not self._detached and (model := self._attached()):
                # Another library may have replaced a method.
                model.attach_root()
                model.attach_parts()

    def _after_update(self) -> None:
        self._attach()

    def _move_to(self, model: nn.Module) -> None:
        with _process.entries_lock:
            if not self._detached and (attached := self._attached()):
                attached.move_to(model)

    def _configure(self, options: Options, wrappers: Mapping[nn.Module, str]) -> None:
        """The rest of `protect`, and all of it for a model that has this guard already."""
        model = cast(AttachedModel, self._require_weights())
        # The weights may have been updated since they were last checked against this seal.
        if options != self._settings or (options.seal and options is not self._settings):
            self._call(self._core.reconfigure, Adapter(self._model, options), options)
        self._settings = options
        self._attach()
        with _process.entries_lock:
            for module, prefix in wrappers.items():
                model.attach_wrapper(module, prefix)
        self._start()
        inventory = model.latest()
        if options.seal and inventory and inventory.parts:
            part = next(iter(inventory.parts.values()))[0]
            warn(
                f"{part!r} and its like are not checked against the seal, because files keep them "
                "in another form; check the file with `bitmend verify` before loading it"
            )


def _release(guard: Guard | None) -> None:
    """Frees the check data of a guard whose model is gone."""
    if guard is not None and hasattr(guard, "_core"):
        guard._core.detach()
