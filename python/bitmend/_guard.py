"""The guard of one model: scans around forwards, and what happens when the weights change.

The core trusts the addresses that it was given. So every call that lets it touch the weights is
made with the lock held, straight after `_settle` has seen that they are where they were sealed.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _native, _process
from ._attach import Attachment, refuse_torchscript
from ._census import Census, is_being_exported
from ._dynamo import frozen_copies
from ._memory import current_streams, synchronize
from ._options import Options
from ._report import Coverage, Event, IntegrityError, Report, Stats, warn
from ._scrub import Scrubber
from ._update import Wounds, supplied

_Scan = tuple[_native.Guard, _native.Pending]
_T = TypeVar("_T")

_log = logging.getLogger("bitmend")


class _Thread(threading.local):
    """One thread's view of one guard."""

    def __init__(self) -> None:
        self.inside = False
        """In a guarded call or an update, where entry points do not scan."""
        self.seen: tuple[int, int | None] | None = None
        """The seal, and the count of writes under it, that autocast's cache dates from."""
        # Gives OpenMP this thread's share of torch.set_num_threads(), as torch's first op would.
        torch.get_num_threads()


class Guard:
    """Keeps one model's weights as they were sealed. `bitmend.protect` makes it.

    As a context manager, it detaches on exit.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._lock = threading.RLock()
        """Held for a scan, and for the whole of an update."""
        self._thread = _Thread()
        self._wounds: Wounds | None = None
        """Set while an update is in progress."""
        self._stepped: set[str] = set()
        self._seals = 0
        self._detached = False
        self._scrubber = Scrubber(self)
        self._wrappers: weakref.WeakSet[Attachment] = weakref.WeakSet()
        attachment = Attachment(self, model)
        guard = weakref.ref(self)
        self._attachment = weakref.ref(attachment, lambda _: _release(guard()))
        self._start(attachment, options)
        _process.enrol(self)

    def scan(self, repair: bool = True) -> Report:
        """Does now what a forward does first.

        Damage that cannot be repaired raises `IntegrityError`. With `repair=False` nothing is
        written, and all damage is in the report, whatever `scan_fraction` is.
        """
        try:
            with self._lock:
                self._settle(may_write=repair)
                report = self._core.scan(repair)
            if not report.clean:
                torch.clear_autocast_cache()
            return report
        finally:
            self._announce(self._core)

    def poll(self) -> Report:
        """Collects what scans in a replayed CUDA graph found. Call it before using the output.

        It starts no scan, and raises `IntegrityError` while known damage remains.
        """
        try:
            with self._lock:
                self._settle()
                return self._core.poll()
        finally:
            self._announce(self._core)

    @property
    def stats(self) -> Stats:
        """The totals so far."""
        return self._core.stats()

    @property
    def history(self) -> tuple[tuple[float, Event], ...]:
        """The last 256 repairs, oldest first, each after its time as `time.time()` gives it."""
        return self._core.history()

    @property
    def coverage(self) -> Coverage:
        """What is guarded and what is not. It is empty once detached."""
        coverage = self._core.coverage()
        if not coverage.tensors:
            return coverage
        frozen = frozen_copies(wrapper.module for wrapper in self._wrappers)
        return replace(coverage, skipped=coverage.skipped | self._skipped | frozen)

    def reseal(self) -> None:
        """Accepts the weights exactly as they are now, damage and all."""
        with self._lock:
            attachment = self._attached()
            if self._wounds is None:
                self._reseal(attachment, Census(attachment.module, self._options))
            else:
                self._wounds.accept()
        self._announce(self._core)

    def updating(self) -> AbstractContextManager[None]:
        """Declares a change to the weights: repairs first, and reseals when the block ends.

        Inside the block this thread's forwards are not guarded, and other threads' forwards wait.
        """
        self._attached()
        return self._updating()

    def detach(self) -> None:
        """Restores the model to what it was before `protect`. The totals remain."""
        with self._lock:
            self._detached = True
            self._core.detach()
            for attachment in filter(None, [self._attachment(), *self._wrappers]):
                attachment.detach()
        self._scrubber.stop()
        _process.withdraw(self)
        # What a replayed graph found since the last poll.
        self._announce(self._core)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> Any:
        raise TypeError("a guard cannot be copied; copy the model, and protect the copy")

    def __repr__(self) -> str:
        coverage = self._core.coverage()
        covers = f"{len(coverage.tensors)} tensors, {coverage.protected_bytes:,} bytes"
        return (
            f"<bitmend.Guard: {self._options.policy}, {covers if coverage.tensors else 'detached'}>"
        )

    # Sealing.

    def _start(self, attachment: Attachment, options: Options) -> None:
        """Seals under new options. If that fails, nothing has changed."""
        census = Census(attachment.module, options)
        _process.refuse_nesting(self, attachment.module, census)
        synchronize(census.devices)
        core = _native.Guard(census.regions(), options, census.unsaved)
        _warn_of_suspects(core)
        for name, reason in census.out_of_reach.items():
            others = len(census.out_of_reach) - 1
            more = f"; see coverage.skipped for {others} more" if others else ""
            warn(f"{name!r} is not guarded: it {reason}{more}")
            break
        self._core, self._options = core, options
        self._sealed(attachment, census)

    def _configure(self, options: Options, wrappers: Mapping[nn.Module, str]) -> None:
        """What `protect` does for a model that has this guard already."""
        with self._lock:
            attachment = self._attached()
            # The weights may have been updated since they were last checked against this seal.
            if options != self._options or (options.seal and options is not self._options):
                # The new seal must not take in damage, or an update that nobody declared.
                self._settle()
                if self._core.repair_all().damaged:
                    raise IntegrityError(
                        "the weights are damaged; reload them, then call protect()"
                    )
                old = self._core
                self._start(attachment, options)
                old.detach()
                self._announce(old)
            self._options = options
            attachment.attach(options.methods)
            known = [wrapper.module for wrapper in self._wrappers]
            for module, prefix in wrappers.items():
                if module not in known:
                    self._wrappers.add(wrapper := Attachment(self, module, prefix))
                    wrapper.attach()
            if options.scrub_rate is not None:
                self._scrubber.start()
        self._announce(self._core)

    def _reseal(self, attachment: Attachment, census: Census) -> None:
        regions = census.regions()
        synchronize(census.devices)
        # Were the seal to fail, the old census would describe what the core has let go of.
        old, attachment.census = attachment.census, None
        self._core.reseal(regions)
        del old
        self._sealed(attachment, census)
        _warn_of_suspects(self._core)

    def _sealed(self, attachment: Attachment, census: Census) -> None:
        attachment.census = census
        self._skipped = census.left_out | census.out_of_reach
        self._stepped.clear()
        self._seals += 1
        attachment.attach(self._options.methods)

    # Forwards.

    def _begin(self) -> _Scan | None:
        """Starts the scan ahead of a forward, unless this call needs none."""
        thread = self._thread
        if thread.inside or self._detached:
            return None
        if torch._C._get_tracing_state():
            refuse_torchscript("traced")
        try:
            with self._lock:
                attachment = self._attachment()
                if attachment is None or self._detached:
                    return None
                census = attachment.census
                if census is None or self._stepped or not census.is_current():
                    if is_being_exported(attachment.module):
                        warn("this exported copy of a protected model is not guarded")
                        return None
                    census = self._settle()
                    census.require_eval()
                core = self._core
                if self._scrubber.forked:
                    self._scrubber.start()
                pending = core.begin(current_streams(census.devices))
        except IntegrityError:
            self._announce(self._core)
            raise
        # Autocast reuses its casts of the weights until its block ends. Whether a scan on a GPU
        # repairs anything is known only after the forward, too late to drop them.
        state = self._seals, pending.writes
        if state != thread.seen or pending.writes is None:
            torch.clear_autocast_cache()
            thread.seen = state
        return core, pending

    def _finish(self, scan: _Scan) -> None:
        core, pending = scan
        try:
            if not self._options.recheck:
                core.finish(pending)
                return
            with self._lock:
                # The second scan touches the weights, which the forward may have updated.
                if not self._detached:
                    self._settle()
                core.finish(pending)
        finally:
            self._announce(core)

    def _announce(self, core: _native.Guard) -> None:
        lines, events = core.take_news()
        for kind, text in lines:
            level = logging.WARNING if kind in ("repair", "seal") else logging.ERROR
            _log.log(level, "%s", text, extra={"kind": kind})
        for event in events:
            if self._options.on_event is not None:
                self._options.on_event(event)

    def _scrub(self, step: Callable[[_native.Guard], _T]) -> _T | None:
        """Calls `step` if the weights are as torch had them when sealed. Any update, declared or
        not, is left to the next forward."""
        if not self._lock.acquire(timeout=_native.SCRUB_GRACE):
            return None
        try:
            attachment = self._attachment()
            census = attachment and attachment.census
            current = census and not self._stepped and census.is_current()
            result = step(self._core) if current else None
        finally:
            self._lock.release()
        self._announce(self._core)
        return result

    # Updates that nobody declared.

    def _attached(self) -> Attachment:
        attachment = self._attachment()
        if attachment is None or self._detached:
            why = "is detached" if self._detached else "has outlived its model"
            raise RuntimeError(f"the guard {why}; make a new one with protect()")
        return attachment

    def _settle(self, may_write: bool = True) -> Census:
        """Applies `on_update` to whatever torch has recorded, and returns what is sealed then."""
        attachment = self._attached()
        sealed = attachment.census
        if sealed is None:
            raise RuntimeError("the weights are being updated; finish updating(), or call reseal()")
        if not self._stepped and sealed.is_current():
            return sealed
        now = Census(attachment.module, self._options)
        changes = self._changes(sealed, now)
        if changes and self._options.on_update == "reseal":
            self._reseal(attachment, now)
            return now
        for name, change in changes.items():
            if self._options.on_update == "error" or not _can_revert(name, sealed, now, may_write):
                raise _native.weights_changed(name, change)
        moved = [
            name for name in changes if now.tensors[name].region != sealed.tensors[name].region
        ]
        for name in moved:
            now.tensors[name].tensor.data = sealed.tensors[name].memory
        attachment.census = Census(attachment.module, self._options) if moved else now
        self._stepped.clear()
        if moved:
            warn(f"{moved[0]!r} {changes[moved[0]]}; on_update='repair' put the sealed values back")
        return attachment.census

    def _changes(self, sealed: Census, now: Census) -> dict[str, str]:
        stepped = (name for name in sealed.tensors if name in self._stepped)
        return sealed.changes(now) | dict.fromkeys(stepped, "has been stepped by an optimizer")

    def _note_step(self, parameters: list[Tensor]) -> None:
        """A fused optimizer writes without torch counting it."""
        attachment = self._attachment()
        if census := attachment and attachment.census:
            names = (name for p in parameters for name in census.names.get(id(p), ()))
            self._stepped.update(name for name in names if name in census.tensors)

    # Declared updates.

    @contextmanager
    def _updating(
        self, loading: Mapping[str, Any] | None = None, prefix: str = ""
    ) -> Iterator[None]:
        """`loading` is the state dict that the update loads, with `prefix` before each name."""
        try:
            with self._lock:
                attachment = self._attachment()
                if attachment is None or self._detached:
                    yield
                    return
                incoming = set()
                if loading:
                    incoming = supplied(Census(attachment.module, self._options), loading, prefix)
                with self._suspended(attachment, incoming) as wounds:
                    yield
                    wounds.accept(incoming)
        finally:
            self._announce(self._core)

    @contextmanager
    def _suspended(self, attachment: Attachment, incoming: set[str]) -> Iterator[Wounds]:
        if self._wounds is not None:
            yield self._wounds
            return
        # There is no census if the last seal failed, as it does after `.to("meta")`.
        census = attachment.census
        if census and not (
            incoming and self._overwrites_changes(attachment.module, census, incoming)
        ):
            census = self._settle()
        update, wounds, inside = self._core.updating(), Wounds(), self._thread.inside
        try:
            if census:
                wounds.note(census, update.damage)
            del census
            # Dropping the census lets `.to()` free the old storages one by one, as usual.
            attachment.census, self._wounds, self._thread.inside = None, wounds, True
            yield wounds
        finally:
            self._wounds, self._thread.inside = None, inside
            # Also after an error: what the block wrote before it failed was written on purpose.
            if not self._detached:
                census = Census(attachment.module, self._options)
                synchronize(census.devices)
                self._core.finish_update(update, wounds.healed(census), census.regions())
                self._sealed(attachment, census)
                _warn_of_suspects(self._core)

    def _overwrites_changes(self, model: nn.Module, sealed: Census, incoming: set[str]) -> bool:
        """Reloading is the way back from an undeclared update, so that update must not block it."""
        if self._options.on_update != "error":
            return False
        changed = self._changes(sealed, Census(model, self._options)).keys()
        return changed <= incoming and all(held.is_there() for held in sealed.tensors.values())

    def _after_fork(self) -> None:
        """Frees the lock if its holder was a thread that the child does not have."""
        self._scrubber.after_fork()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._wounds = threading.RLock(), None


def _can_revert(name: str, sealed: Census, now: Census, may_write: bool) -> bool:
    """Whether a changed tensor is in its sealed memory still, or can be pointed back at it."""
    old, new = sealed.tensors.get(name), now.tensors.get(name)
    if old is None or new is None or not old.is_there():
        return False
    return old.region == new.region or (may_write and old.memory.shape == new.memory.shape)


def _warn_of_suspects(core: _native.Guard) -> None:
    for name, reason in core.coverage().suspects.items():
        warn(f"{name!r} may be damaged already: it {reason}")


def _release(guard: Guard | None) -> None:
    """Frees the check data of a guard whose model is gone."""
    if guard is not None and hasattr(guard, "_core"):
        guard._core.detach()
