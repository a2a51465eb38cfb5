"""Entries for the ways to copy a module or its weights: each repairs first, and copies no entry."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from .._core.report import IntegrityError, WeightsChanged, warn
from .call import Call, Method, Target, WayIn, run_guarded
from .shadows import Shadows


class Copies:
    """Makes those entries for one module."""

    def __init__(self, target: Target, shadows: Shadows) -> None:
        self._target, self._shadows, self._guard = target, shadows, target.guard
        self._last_replica: Callable[[], nn.Module | None] = lambda: None

    def attach(self) -> None:
        self._shadows.add("__reduce_ex__", self._reduce_ex)
        if not self._target.is_wrapper:
            self._shadows.add("state_dict", self._state_dict)
            self._shadows.add("_replicate_for_data_parallel", self._replicate)
            if hasattr(type(self._target.module), "__deepcopy__"):
                self._shadows.add("__deepcopy__", self._deepcopy)

    def _state_dict(self, original: Method) -> Method:
        guard, thread = self._guard, self._guard._thread

        def state_dict(*args: Any, **kwargs: Any) -> Any:
            if thread.saving or thread.inside or self._target.part is None:
                return original(*args, **kwargs)
            guard._before_copy()
            inventory = self._target.model.latest()
            try:
                thread.saving = True
                if inventory and inventory.converts_to_save:
                    # An update that nobody declared is the next forward's to refuse.
                    with suppress(WeightsChanged), guard._updating(loads=[]):
                        return original(*args, **kwargs)
                return original(*args, **kwargs)
            finally:
                thread.saving = False

        return state_dict

    def _start_copy(self) -> Iterator[None] | None:
        """Repairs, unless a parent that is being copied has. Its children are taken to be part
        of this copy for as long as the result, an empty iterator, is alive."""
        target, thread = self._target, self._guard._thread
        if target.part is None or (target.part and thread.copying() is not None):
            return None
        self._guard._before_copy()
        if not target.is_wrapper:
            warn("this copy of a protected model is not guarded; call protect() on it as well")
        token: Iterator[None] = (None for _ in ())
        thread.copying = weakref.ref(token)
        return token

    def _reduce_ex(self, original: Method) -> Method:
        """`pickle`, `torch.save`, `copy` and most `deepcopy` calls come through here."""

        def reduce_ex(protocol: int) -> Any:
            token = self._start_copy()
            parts = self._plain(original(protocol))
            if token is None or type(parts) is not tuple or any(parts[3:4]):
                return parts
            # The fourth part is items to append. Whoever copies holds it until the state is done.
            return (*(*parts, None)[:3], token, *parts[4:])

        return reduce_ex

    def _plain(self, part: Any) -> Any:
        """A class may put its `__dict__` anywhere in what it reduces to."""
        if type(part) is tuple:
            return tuple(map(self._plain, part))
        if type(part) is dict:
            self._shadows.strip(part := dict(part))
        return part

    def _deepcopy(self, original: Method) -> Method:
        """For classes that copy themselves: scripted, traced by torch.fx, or parametrized."""

        def deepcopy(memo: dict[int, Any]) -> Any:
            _token = self._start_copy()
            twin: nn.Module = original(memo)
            self._shadows.strip(vars(twin), lambda previous: copy.deepcopy(previous, memo))
            return twin

        return deepcopy

    def _replicate(self, original: Method) -> Method:
        """DataParallel over several devices calls replicas, and never the model itself."""

        def replicate() -> Any:
            # Replicas are made in a row and only then given their tensors; one scan serves all.
            last, target = self._last_replica(), self._target
            if target.part == "" and (last is None or not _is_bare(last, target.module)):
                self._scan_for_replicas()
            replica: nn.Module = original()
            self._shadows.strip(vars(replica))
            self._last_replica = weakref.ref(replica)
            return replica

        return replicate

    def _scan_for_replicas(self) -> None:
        guard = self._guard
        if guard._thread.inside:
            return
        before = guard.stats
        run_guarded(Call(WayIn(self._target, is_forward=True), None), lambda: None, (), {})
        after = guard.stats
        if (before.repaired, before.approximate) != (after.repaired, after.approximate):
            raise IntegrityError(
                "DataParallel copied the weights before they were repaired; call it again. "
                "Pass the DataParallel wrapper to protect() to have them repaired first",
                retryable=True,
            )


def _is_bare(replica: nn.Module, model: nn.Module) -> bool:
    own = getattr(replica, "_former_parameters", None)
    same = all(replica._buffers[key] is buffer for key, buffer in model._buffers.items())
    return not own and same and replica._modules == model._modules
