"""Puts a guard's entries on a model, its submodules and its wrappers, and takes them off again."""

import inspect
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from .aoti import Runner
from .call import Method, Target
from .copies import Copies
from .entry import ALWAYS_GUARDED, entry_point, module_call, public_methods, with_graph_start
from .forwards import ForwardGuard, refuse_torchscript
from .inventory import TensorInventory
from .loading import load_checked
from .model import GuardedModel
from .shadows import Shadows

_UNWRAPPERS = ("merge_and_unload", "unload")
"""PEFT's ways to take the model out of its wrapper."""
_NO_ENTRY = object()

_by_module: "weakref.WeakValueDictionary[int, Attachment]" = weakref.WeakValueDictionary()
"""A module has the entries of one guard at most, even if two guarded models share it."""


class Attachment(Target):
    """A guard's entries on one module. The module owns this, through those entries."""

    def __init__(self, guard: ForwardGuard, model: GuardedModel, module: nn.Module) -> None:
        super().__init__(guard, model, module)
        self.shadows = Shadows(module)
        self._direct: list[Any] = [_NO_ENTRY, None]

    def attach(self) -> None:
        """Adds whichever entries are missing."""
        module, shadows = self.module, self.shadows
        if _by_module.get(id(module)) is not self:
            if other := _by_module.get(id(module)):
                other.detach()
            _by_module[id(module)] = self
        self._guard_forward()
        shadows.add("_call_impl", lambda o: module_call(self, o, self._direct, self._guard_forward))
        Copies(self, shadows).attach()
        if self.is_wrapper:
            return
        names = [*public_methods(module), *({"_old_forward"} & vars(module).keys())]
        if not self.part:
            self.always_guarded = methods = self.guard._settings.methods
            names += [*ALWAYS_GUARDED[1:], *methods]
        for name in names:
            shadows.renew(name, partial(self._entry, name))
        if "__prepare_scriptable__" not in shadows:
            shadows.put("__prepare_scriptable__", lambda: refuse_torchscript("scripted"))

    def detach(self) -> None:
        self.part = None
        self.shadows.remove()
        self.state.reset()
        self._direct[:] = _NO_ENTRY, None
        if _by_module.get(id(self.module)) is self:
            del _by_module[id(self.module)]

    def _guard_forward(self) -> None:
        """Also after another library has replaced it, or has put one of the entries back."""
        has_none = inspect.getattr_static(self.module, "forward") is nn.Module.forward
        if self.part is not None and not has_none:
            self.shadows.renew("forward", partial(self._entry, "forward"))

    def _entry(self, name: str, original: Method) -> Method:
        run = with_graph_start(self, original)
        entry = entry_point(self, name, original, run)
        if name == "forward":
            self._direct[:] = entry, run
        return entry

    def declare_updates(self, prefix: str = "") -> None:
        """Of the model, or of a wrapper that adds `prefix` to its names."""
        self.shadows.add("load_state_dict", partial(self._load_state_dict, prefix))
        if not self.is_wrapper:
            # `.to()`, `.half()`, `.cuda()`, `.share_memory()` and the like all come through here.
            self.shadows.add("_apply", partial(_as_update, self, []))
            for name in _UNWRAPPERS if hasattr(self.module, "peft_config") else ():
                self.shadows.add(name, self._unwrap)

    def _load_state_dict(self, prefix: str, original: Method) -> Method:
        def load(state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            call = partial(original, state_dict, *args, **kwargs)
            if self.part is None:
                return call()
            # torch has the better error for anything else.
            given = state_dict if isinstance(state_dict, Mapping) else {}
            keys = [key.removeprefix(prefix) for key in given if isinstance(key, str)]
            assign = bool(kwargs.get("assign", args[1:2] == (True,)))
            return load_checked(self.guard, call, keys, state_dict if assign else {})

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


def _as_update(target: Target, loads: list[str] | None, original: Method) -> Method:
    def update(*args: Any, **kwargs: Any) -> Any:
        with target.guard._updating(loads):
            return original(*args, **kwargs)

    return update


class AttachedModel(GuardedModel):
    """A guarded model with the attachments of all its modules."""

    guard: ForwardGuard

    def __init__(self, module: nn.Module, guard: ForwardGuard) -> None:
        super().__init__(module, guard)
        self.wrappers: weakref.WeakSet[Attachment] = weakref.WeakSet()
        self._attachments = {id(module): Attachment(guard, self, module)}
        """Those of the model and of its submodules, by the `id` of each."""
        self._packages: dict[int, Shadows] = {}
        self._attached_for: object = None

    @property
    def root(self) -> Attachment:
        return self._attachments[id(self.module)]

    def attach_root(self) -> None:
        self.root.declare_updates()
        self.root.attach()

    def attach_wrapper(self, module: nn.Module, prefix: str) -> None:
        wrapper = next((known for known in self.wrappers if known.module is module), None)
        if wrapper is None:
            wrapper = Attachment(self.guard, self, module)
            wrapper.is_wrapper = True
            self.wrappers.add(wrapper)
        wrapper.attach()
        wrapper.declare_updates(prefix)

    def attach_parts(self) -> None:
        """Follows the latest inventory: each submodule that has guarded tensors gets entries."""
        listings, inventory = self.listings, self.latest()
        if inventory is not None and inventory.places is not self._attached_for:
            self._attach_submodules(inventory)
            self._attach_packages(inventory)
            for attachment in (*self.wrappers, *self._attachments.values()):
                attachment.state.reset()
            self._attached_for = inventory.places
        self.followed_listings = listings

    def attach_lost_parts(self) -> None:
        """Takes back the submodules that it shared with a model whose guard is gone."""
        if any(attachment.part is None for attachment in self._attachments.values()):
            self._attached_for = None
            self.attach_parts()

    def _attach_submodules(self, inventory: TensorInventory) -> None:
        prefixes = {n[: at + 1] for n in inventory.tensors for at, c in enumerate(n) if c == "."}
        wanted: dict[int, tuple[str, nn.Module]] = {}
        for prefix, (*_, module) in inventory.places:
            if prefix in prefixes:
                wanted.setdefault(id(module), (prefix, module))
        for key in self._attachments.keys() - wanted.keys() - {id(self.module)}:
            self._attachments.pop(key).detach()
        for key, (prefix, module) in wanted.items():
            present = _by_module.get(key)
            if present is not None and not present.part:
                # It is the model of another guard, or a wrapper of one.
                continue
            if present is None or present.model is not self:
                self._attachments[key] = Attachment(self.guard, self, module)
            self._attachments[key].part = prefix
            self._attachments[key].attach()

    def _attach_packages(self, inventory: TensorInventory) -> None:
        for key in self._packages.keys() - set(map(id, inventory.packages)):
            self._packages.pop(key).remove()
        for package in inventory.packages:
            shadows = self._packages.setdefault(id(package), Shadows(package))
            shadows.add("load_constants", partial(_as_update, self.root, None))
        if isinstance(self.module, Runner):
            self.module.install()

    def move_to(self, module: nn.Module) -> None:
        """Makes one of the submodules the model, and what was the model a wrapper of it."""
        old = self.module
        name = {part: name for name, part in old.named_modules()}.get(module)
        if name:
            for key in {id(old), id(module)} & self._attachments.keys():
                self._attachments.pop(key).detach()
            self._attachments[id(module)] = Attachment(self.guard, self, module)
            self.module, self._attached_for = module, None
            self.attach_root()
            self.attach_wrapper(old, f"{name}.")

    def detach(self) -> None:
        for attachment in (*self.wrappers, *self._attachments.values()):
            attachment.detach()
        for shadows in self._packages.values():
            shadows.remove()
        self._attachments, self._packages, self._attached_for = {}, {}, None
        self.forget_tensors()
        if isinstance(self.module, Runner):
            self.module.uninstall()
