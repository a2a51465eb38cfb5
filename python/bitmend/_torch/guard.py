"""The guard of a torch model: ties the core's protocol to the model's methods."""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from .. import _native
from .._core.base import BaseGuard
from .._core.report import Coverage, Report, warn
from . import process as _process
from .adapter import Adapter, Exporting, ModelRef
from .attach import Attachment
from .dynamo import frozen_copies
from .entry import refuse_torchscript
from .options import Options


class _Thread(threading.local):
    """One thread's view of one guard."""

    def __init__(self) -> None:
        self.inside = False
        """In a guarded call, where entry points do not scan."""
        self.steps: tuple[Callable[[object], None], Callable[[object], None]] | None = None
        """In `generate` under `every_step`, what to call before and after each forward."""
        self.epoch: int | None = None
        """The state of the weights that autocast's cache dates from."""
        # Gives OpenMP this thread's share of torch.set_num_threads(), as torch's first op would.
        torch.get_num_threads()


class Guard(BaseGuard):
    """Keeps one model's weights as they were sealed. `bitmend.protect` makes it.

    As a context manager, it detaches on exit.
    """

    _settings: Options

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._thread = _Thread()
        self._wrappers: weakref.WeakSet[Attachment] = weakref.WeakSet()
        attachment = Attachment(self, model)
        self._model = ModelRef(self._refer_to(attachment))
        super().__init__(_native.Guard(Adapter(self._model, options), options), options)
        attachment.attach(options.methods)
        _process.enrol(self)

    def scan(self, repair: bool = True) -> Report:
        """Does now what a forward does first.

        Damage that cannot be repaired raises `IntegrityError`. With `repair=False` nothing is
        written, and all damage is in the report, whatever `scan_fraction` is.
        """
        if not self._detached and (attachment := self._attachment()):
            # Another library may have replaced a method.
            attachment.attach(self._settings.methods)
        report = super().scan(repair)
        if not report.clean:
            torch.clear_autocast_cache()
        return report

    @property
    def coverage(self) -> Coverage:
        """What is guarded and what is not. It is empty once detached."""
        coverage = self._core.coverage()
        if not coverage.tensors:
            return coverage
        frozen = frozen_copies(wrapper.module for wrapper in self._wrappers)
        # In the model's own order.
        inventory = (attachment := self._attachment()) and attachment.latest()
        listed = inventory.left_out | inventory.out_of_reach if inventory else {}
        return replace(coverage, skipped=listed | coverage.skipped | frozen)

    def detach(self) -> None:
        """Restores the model to what it was before `protect`. The totals remain."""
        try:
            super().detach()
        finally:
            for attachment in filter(None, [self._attachment(), *self._wrappers]):
                attachment.detach()
            _process.withdraw(self)

    def _attachment(self) -> Attachment | None:
        return self._model.attachment()

    def _owner(self) -> object:
        return self._model.attachment()

    def _after_update(self) -> None:
        # The update may have quantized the model, or given it another package.
        if attachment := self._attachment():
            attachment.attach_forms()

    def _refer_to(self, attachment: Attachment) -> "weakref.ref[Attachment]":
        guard = weakref.ref(self)
        return weakref.ref(attachment, lambda _: _release(guard()))

    def _configure(self, options: Options, wrappers: Mapping[nn.Module, str]) -> None:
        """The rest of `protect`, and all of it for a model that has this guard already."""
        self._require_weights()
        attachment = self._model.attached()
        # The weights may have been updated since they were last checked against this seal.
        if options != self._settings or (options.seal and options is not self._settings):
            self._call(self._core.reconfigure, Adapter(self._model, options), options)
        self._settings = options
        attachment.attach(options.methods)
        known = {wrapper.module: wrapper for wrapper in self._wrappers}
        for module, prefix in wrappers.items():
            wrapper = known.get(module) or Attachment(self, module, prefix)
            self._wrappers.add(wrapper)
            wrapper.attach()
        self._start()
        inventory = attachment.latest()
        if options.seal and inventory and inventory.parts:
            part = next(iter(inventory.parts.values()))[0]
            warn(
                f"{part!r} and its like are not checked against the seal, because files keep them "
                "in another form; check the file with `bitmend verify` before loading it"
            )

    def _move_to(self, model: nn.Module) -> None:
        """During an update, makes a part of the model the model, and what it was a wrapper."""
        old = self._attachment()
        parts = {part: name for name, part in old.module.named_modules()} if old else {}
        if old is None or self._detached or not parts.get(model):
            return
        new = Attachment(self, model)
        new.steps, old.prefix = old.steps, f"{parts[model]}."
        new.attach(self._settings.methods)
        self._model.attachment = self._refer_to(new)
        self._wrappers.add(old)

    def _with_tied(self, names: list[str]) -> list[str]:
        """These tensors and their parts, each under all its names."""
        attachment = self._attachment()
        inventory = attachment and attachment.latest()
        if not inventory:
            return names
        names = [*names, *(part for name in names for part in inventory.parts.get(name, ()))]
        held = filter(None, map(inventory.tensors.get, names))
        return [*names, *(name for one in held for name in inventory.names[one.identity])]

    def _before_copy(self) -> None:
        """A flip that is waiting for the next scan must not go into a copy."""
        if not self._detached and not self._thread.inside and self._attachment():
            with suppress(Exporting):
                self._call(self._core.before_copy)

    def _begin(self) -> _native.Forward | None:
        """Starts the scan ahead of a forward, unless this call needs none."""
        return None if self._thread.inside else self._scan_ahead()

    def _scan_ahead(self) -> _native.Forward | None:
        thread, held = self._thread, self._model.attachment()
        if self._detached or held is None:
            return None
        if torch._C._get_tracing_state():
            refuse_torchscript("traced")
        if self._scrubber.forked:
            self._scrubber.start()
        try:
            forward = self._core.begin("possible")
        except Exporting:
            self._note_export()
            return None
        except BaseException:
            self._announce()
            raise
        # Autocast reuses its casts of the weights until its block ends. Whether a scan on a GPU
        # repairs anything is known only after the forward, too late to drop them.
        if forward is not None and (forward.epoch is None or forward.epoch != thread.epoch):
            torch.clear_autocast_cache()
            thread.epoch = forward.epoch
        return forward

    def _finish(self, forward: _native.Forward) -> None:
        _held = self._model.attachment()
        try:
            self._core.finish(forward, "used_up")
        finally:
            self._announce()

    def _note_export(self) -> None:
        self._model.behind_stand_ins = True
        try:
            self._before_copy()
        finally:
            self._model.behind_stand_ins = False
        warn("this exported copy of a protected model is not guarded")


def _release(guard: Guard | None) -> None:
    """Frees the check data of a guard whose model is gone."""
    if guard is not None and hasattr(guard, "_core"):
        guard._core.detach()
