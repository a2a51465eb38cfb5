"""Puts a guard on one module object, and takes it off again.

Everything is an entry in the instance's `__dict__` that shadows a method of its class. Unlike a
hook, that also catches `model.forward(x)` and `generate`; unlike a subclass, it leaves
`type(model)` alone. The entries are closures over the module, so each way of copying it is
shadowed too, to leave them out of the copy.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .._core.report import IntegrityError, WeightsChanged, warn
from .aoti import Runner
from .dynamo import keep_out_of_graphs, run_eagerly
from .entry import Method, entry_point, refuse_torchscript
from .inventory import TensorInventory

if TYPE_CHECKING:
    from .guard import Guard

# accelerate keeps the real forward under the last name, and puts it back from there.
ENTRY_POINTS = ("forward", "generate", "forward_features", "_old_forward")
UNWRAPPERS = ("merge_and_unload", "unload")
"""PEFT's ways to take the model out of its wrapper."""
_ABSENT = object()


class Attachment:
    """A guard's entries on one module: the model, or a wrapper that adds `prefix` to its names.

    The module owns this, through those entries, and this owns all that leads back to the module.
    The guard refers to it weakly, so that keeping a guard does not keep its model alive.
    """

    def __init__(self, guard: "Guard", module: nn.Module, prefix: str = "") -> None:
        self.guard, self.module, self.prefix = guard, module, prefix
        self.inventories: dict[int, TensorInventory] = {}
        """On the model, each inventory that the core holds, by the `id` of its `KeepAlive`."""
        self.steps: dict[int, int] = {}
        """How often an optimizer has stepped each tensor, by its `id`."""
        self.stepped = 0
        self._entries: dict[str, tuple[Method, object]] = {}
        self._forwards: weakref.WeakKeyDictionary[Method, None] = weakref.WeakKeyDictionary()
        """All entries that scan, wherever other libraries have put them since."""
        self._packages: list[Attachment] = []
        self._last_replica: Callable[[], nn.Module | None] = lambda: None

    def attach(self, methods: Iterable[str] = ()) -> None:
        """Adds whichever entries are missing."""
        self._shadow("load_state_dict", self._load_state_dict)
        self._shadow("__reduce_ex__", self._reduce_ex)
        self._shadow("_call_impl", self._call_impl)
        self._shadow("save_pretrained", self._save)
        for name in ("forward",) if self.prefix else (*ENTRY_POINTS, *methods):
            self._guard_method(name)
        if self.prefix:
            return
        for name in UNWRAPPERS if hasattr(self.module, "peft_config") else ():
            self._shadow(name, self._unwrap)
        self.attach_forms()
        self._shadow("_apply", self._apply)
        self._shadow("__deepcopy__", self._deepcopy)
        self._shadow("_replicate_for_data_parallel", self._replicate)
        if "__prepare_scriptable__" not in self._entries:
            self._put("__prepare_scriptable__", lambda: refuse_torchscript("scripted"))

    def detach(self) -> None:
        """Restores the module. An entry that others have wrapped since stays, and does nothing."""
        self._restore(vars(self.module))
        self._entries = {}
        while self._packages:
            self._packages.pop().detach()
        if isinstance(self.module, Runner):
            self.module.uninstall()

    def latest(self) -> TensorInventory | None:
        """The tensors as sealed, unless an update is in progress."""
        return next(reversed(list(self.inventories.values())), None)

    def note_step(self, parameters: list[Tensor]) -> None:
        """A fused optimizer writes without torch counting it."""
        if inventory := self.latest():
            for key in (id(p) for p in parameters if id(p) in inventory.names):
                self.steps[key] = self.steps.get(key, 0) + 1
                self.stepped += 1

    def attach_forms(self) -> None:
        """Declares the updates that some forms of model have their own methods for."""
        inventory = self.latest()
        if inventory is None or not self._entries:
            return
        if inventory.converts_to_save:
            self._shadow("state_dict", self._state_dict)
        for gone in [known for known in self._packages if known.module not in inventory.packages]:
            self._packages.remove(gone)
            gone.detach()
        for package in inventory.packages:
            if not any(known.module is package for known in self._packages):
                self._packages.append(entries := Attachment(self.guard, package))
                entries._shadow("load_constants", self._load_constants)
        if isinstance(self.module, Runner):
            self.module.install()

    def _state_dict(self, original: Method) -> Method:
        def state_dict(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                # An update that nobody declared is the next forward's to refuse.
                with suppress(WeightsChanged):
                    stack.enter_context(self.guard._updating(loads=[]))
                return original(*args, **kwargs)

        return state_dict

    def _load_constants(self, original: Method) -> Method:
        def load(*args: Any, **kwargs: Any) -> Any:
            with self.guard._updating(loads=None):
                return original(*args, **kwargs)

        return load

    def _guard_method(self, name: str) -> None:
        """Puts a scan ahead of a method, and again if another library has replaced it since."""
        found = vars(self.module).get(name)
        if self._is_forward(found):
            return
        self._entries.pop(name, None)
        self._shadow(name, lambda original: entry_point(self.guard, name, original))
        if name in self._entries:
            self._forwards[self._entries[name][0]] = None

    def _is_forward(self, value: object) -> bool:
        return type(value) is FunctionType and value in self._forwards

    def _shadow(self, name: str, make: Callable[[Method], Method]) -> None:
        # A scripted module caches a method when it is first looked up, which detaching must undo.
        previous = vars(self.module).get(name, _ABSENT)
        if name not in self._entries and has_method(self.module, name):
            original = getattr(self.module, name)
            # `generate` reads the signature of `forward`. The original's attributes stay behind:
            # torch.compile would follow them to the unguarded function.
            entry = functools.update_wrapper(make(original), original, updated=())
            self._put(name, entry)
            self._entries[name] = entry, previous

    def _put(self, name: str, entry: Method) -> None:
        self._entries[name] = entry, vars(self.module).get(name, _ABSENT)
        vars(self.module)[name] = entry

    def _restore(self, state: dict[str, Any], carry: Method = lambda previous: previous) -> None:
        for name, (entry, previous) in self._entries.items():
            if state.get(name) is entry:
                if previous is _ABSENT:
                    del state[name]
                else:
                    state[name] = carry(previous)
        for name in (name for name in ENTRY_POINTS if self._is_forward(state.get(name))):
            state[name] = carry(state[name].__wrapped__)

    def _call_impl(self, original: Method) -> Method:
        """Calling the module comes through here, whatever has become of `forward`."""
        thread, state = self.guard._thread, vars(self.module)
        return_to_forward = keep_out_of_graphs(self._guard_method)

        @run_eagerly
        def call(*args: Any, **kwargs: Any) -> Any:
            if not thread.inside and self._entries and not self._is_forward(state.get("forward")):
                return_to_forward("forward")
            return original(*args, **kwargs)

        return call

    def _apply(self, original: Method) -> Method:
        """`.to()`, `.half()`, `.cuda()`, `.share_memory()` and the like all come through here."""

        def apply(*args: Any, **kwargs: Any) -> Any:
            with self.guard._updating(loads=[]):
                return original(*args, **kwargs)

        return apply

    def _load_state_dict(self, original: Method) -> Method:
        def load(state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            # torch has the better error for anything else.
            loading = state_dict if isinstance(state_dict, Mapping) else {}
            names = [key.removeprefix(self.prefix) for key in loading if isinstance(key, str)]
            with self.guard._updating(self.guard._with_tied(names)):
                return original(state_dict, *args, **kwargs)

        return load

    def _unwrap(self, original: Method) -> Method:
        """The guard goes with the model that these return."""

        def unwrap(*args: Any, **kwargs: Any) -> Any:
            with self.guard._updating(loads=None):
                model = original(*args, **kwargs)
                if isinstance(model, nn.Module):
                    self.guard._move_to(model)
                return model

        return unwrap

    def _save(self, original: Method) -> Method:
        def save(*args: Any, **kwargs: Any) -> Any:
            self.guard._before_copy()
            return original(*args, **kwargs)

        return save

    def _reduce_ex(self, original: Method) -> Method:
        """`pickle`, `torch.save`, `copy` and most `deepcopy` calls come through here."""

        def reduce_ex(protocol: int) -> Any:
            self.guard._before_copy()
            parts = self._plain(original(protocol))
            self._warn_of_copy()
            return parts

        return reduce_ex

    def _plain(self, part: Any) -> Any:
        """A class may put its `__dict__` anywhere in what it reduces to."""
        if type(part) is tuple:
            return tuple(map(self._plain, part))
        if type(part) is dict:
            self._restore(part := dict(part))
        return part

    def _deepcopy(self, original: Method) -> Method:
        """For classes that copy themselves: scripted, traced by torch.fx, or parametrized."""

        def deepcopy(memo: dict[int, Any]) -> Any:
            self.guard._before_copy()
            twin: nn.Module = original(memo)
            self._restore(vars(twin), lambda previous: copy.deepcopy(previous, memo))
            self._warn_of_copy()
            return twin

        return deepcopy

    def _warn_of_copy(self) -> None:
        if self._entries and not self.prefix:
            warn("this copy of a protected model is not guarded; call protect() on it as well")

    def _replicate(self, original: Method) -> Method:
        """DataParallel over several devices calls replicas, and never the model itself."""

        def replicate() -> Any:
            # Replicas are made in a row and only then given their tensors; one scan serves all.
            last = self._last_replica()
            if last is None or not _is_bare(last, self.module):
                self._scan_for_replicas()
            replica: nn.Module = original()
            self._restore(vars(replica))
            self._last_replica = weakref.ref(replica)
            return replica

        return replicate

    def _scan_for_replicas(self) -> None:
        guard = self.guard
        before = guard.stats
        if (scan := guard._begin()) is not None:
            guard._finish(scan)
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


def has_method(module: nn.Module, name: str) -> bool:
    """Whether `name` is a method that an entry in the instance would shadow."""
    found = getattr(module, name, None)
    shadowable = not isinstance(getattr(type(module), name, None), property)
    return callable(found) and not isinstance(found, nn.Module) and shadowable
