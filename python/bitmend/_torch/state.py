"""Everything in a model, besides its guarded tensors, that a call could change or be seen by."""

import enum
import functools
import gc
import logging
import pathlib
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, jit, nn

from .. import _native
from . import aoti as _aoti
from . import forms as _forms
from .fingerprints import is_array, tracker
from .inventory import TensorInventory

IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo),
    *(enum.Enum, pathlib.PurePath, re.Pattern),
)
_NO_STATE = (
    *IMMUTABLE,
    *(type, types.ModuleType, logging.Logger, torch.fx.Graph),
    *(type(threading.Lock()), type(threading.RLock())),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.ScriptMethod),
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TABLES = ("_parameters", "_buffers", "_modules")
_UNWATCHED = _forms.MODULE_FIELDS - {"training", *_HOOKS, *_TABLES}
_MOST_VALUES = 100_000
_MOST_SKIPPED_CALLS = 256


class StateSnapshot:
    """The attributes, unguarded tensors and hooks of a module and of all that it leads to."""

    def __init__(self, root: nn.Module, inventory: TensorInventory, part: str) -> None:
        self.doubt: str | None = None
        """Why a call may leave a trace that this does not see, if it may."""
        self.reaches_out = False
        """It holds modules or guarded tensors that are not beneath it."""
        self.has_own_hooks = any(vars(root).get(name) for name in _HOOKS)
        self.has_inner_hooks = False
        self._dicts: list[tuple[dict[Any, Any], set[str] | None]] = []
        self._lists: list[list[Any]] = []
        self._values: list[tuple[Callable[[], object], object]] = []
        self._root, self._inventory, self._part = id(root), inventory, part
        self.parameters = [module._parameters for module in root.modules()]
        self._beneath = {id(module) for module in root.modules()}
        seen: dict[int, object] = {}
        pending: list[object] = [root]
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
            if len(seen) + len(pending) > _MOST_VALUES:
                self.doubt, self.reaches_out = "the model holds too much to be watched", True
                self._dicts, self._lists, self._values, pending = [], [], [], []
        self._native = _native.StateWatch(self._dicts, self._lists)
        del self._inventory, self._beneath, self._dicts, self._lists

    def unchanged(self) -> bool:
        if not self._native.unchanged():
            return False
        return not self._values or all(read() == value for read, value in self._values)

    def _visit(self, value: Any) -> list[Any]:
        """Watches one object, and returns those that it holds."""
        kind = type(value)
        if issubclass(kind, _NO_STATE):
            return []
        if issubclass(kind, weakref.ref):
            return [value()]
        if _forms.is_proxy(value):
            self.reaches_out = True
        elif isinstance(value, nn.Module):
            return self._visit_module(value)
        elif isinstance(value, Tensor) or is_array(value):
            self._visit_tensor(value)
            return []
        elif isinstance(value, (dict, list, tuple, set, deque)):
            return self._visit_container(value)
        elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            return [value.__self__]
        elif isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.FunctionType):
            return self._visit_closure(value)
        elif _aoti.is_package(value):
            if set(_aoti.Constants(value).uses.values()) == {"read"}:
                return []
        elif isinstance(value, torch.ScriptObject):
            if "Packed" in value._type().qualified_name():
                return []
        elif not isinstance(value, Iterator) and (fields := self._visit_fields(value)) is not None:
            return fields
        self.doubt = f"the model holds a {kind.__name__}, which it may have changed"
        return []

    def _visit_fields(self, value: Any) -> list[Any] | None:
        """What an object holds in its dictionary and its slots, or None if it may hold more."""
        has_slots = ["__slots__" in vars(base) for base in type(value).__mro__[:-1]]
        fields = getattr(value, "__dict__", None)
        if fields is None and not all(has_slots):
            return None
        if not any(has_slots):
            return [fields] if isinstance(fields, dict) else []
        self._watch_items(lambda: gc.get_referents(value))
        return gc.get_referents(value)

    def _visit_closure(self, function: types.FunctionType) -> list[Any]:
        """A callback may hand output on, and a function may call modules from anywhere."""
        cells = function.__closure__ or ()
        held = gc.get_referents(*cells)
        if function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "bitmend"):
            return [
                value for value in held if issubclass(type(value), (nn.Module, types.MethodType))
            ]
        if cells:
            self._watch_items(lambda: gc.get_referents(*cells))
        return held

    def _watch_items(self, read: Callable[[], Iterable[object]]) -> None:
        # The items are held, so that no other object gets one of their ids.
        items = list(read())
        self._lists.append(items)
        self._values.append((lambda: list(map(id, read())), list(map(id, items))))

    def _visit_container(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            self._dicts.append((value, None))
            return list(dict.values(value))
        if isinstance(value, list):
            self._lists.append(value)
        elif not isinstance(value, tuple):
            self._watch_items(lambda: value)
        return list(value)

    def _visit_tensor(self, tensor: Any) -> None:
        if id(tensor) in self._inventory.identities:
            names = self._inventory.names[id(tensor)]
            self.reaches_out |= not any(name.startswith(self._part) for name in names)
            return
        read = tracker(tensor, self._inventory.compare_limit)
        if (found := read()) is None:
            self.doubt = "the model holds a tensor that keeps no record of writes"
        else:
            self._values.append((read, found))

    def _visit_module(self, module: nn.Module) -> list[Any]:
        self.reaches_out |= id(module) not in self._beneath
        fields = dict(vars(module))
        if isinstance(module, jit.ScriptModule):
            return self._visit_scripted(module)
        if isinstance(module, _aoti.Runner):
            return [module.package]
        unwatched = {key for key, value in fields.items() if key in _UNWATCHED or _is_entry(value)}
        if "_orig_mod" in module._modules:
            # What torch.compile keeps there is not the model's.
            unwatched = fields.keys() - {*_HOOKS, *_TABLES}
        self._dicts.append((vars(module), unwatched))
        held = []
        for name in _HOOKS:
            self._dicts.append((fields[name], None))
            self.has_inner_hooks |= bool(fields[name]) and id(module) != self._root
        for name in _TABLES:
            # The core follows the guarded tensors.
            table = dict(fields[name].items())
            guarded = {key for key in table if id(table[key]) in self._inventory.identities}
            if isinstance(fields[name], dict):
                self._dicts.append((fields[name], guarded))
            held += [value for key, value in table.items() if key not in guarded]
        attributes = fields.keys() - unwatched - _forms.MODULE_FIELDS
        return held + [fields[key] for key in attributes]

    def _visit_scripted(self, module: jit.ScriptModule) -> list[Any]:
        """Its attributes live in C++, but its graphs say whether they are assigned to."""
        attributes = _forms.attributes(module) | _forms.preserved(module)
        writes = ["prim::SetAttr"]
        if any(isinstance(value, (list, dict)) for value in attributes.values()):
            writes += ["aten::append", "aten::_set_item", "aten::pop"]
        graphs = [module._c._get_method(name).graph for name in module._c._method_names()]
        if any(graph.findAllNodes(kind) for graph in graphs for kind in writes):
            self.doubt = "a scripted module assigns to its attributes"
        for hooks in (vars(module).get(name, {}) for name in _HOOKS):
            self._dicts.append((hooks, None))
            self.has_inner_hooks |= bool(hooks) and id(module) != self._root
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        return [*attributes.values(), *own, *module.children()]


def _is_entry(value: object) -> bool:
    """The guard's own functions lead only to the module that holds them."""
    return type(value) is types.FunctionType and value.__globals__.get("__package__") == __package__


class StateWatch:
    """Keeps a snapshot of one module from call to call, since taking one is slow."""

    def __init__(self) -> None:
        self.reaches_out = True
        self._snapshot: StateSnapshot | None = None
        self._misses = 0

    def before_call(
        self, module: nn.Module, inventory: TensorInventory, part: str
    ) -> StateSnapshot | None:
        """A current snapshot. A module that keeps changing gets a new one ever more rarely."""
        snapshot = self._snapshot
        if snapshot is not None and snapshot.unchanged():
            self._misses = 0
            return snapshot
        self._misses = misses = self._misses + 1
        is_due = misses & (misses - 1) == 0 or misses % _MOST_SKIPPED_CALLS == 0
        self._snapshot = snapshot = StateSnapshot(module, inventory, part) if is_due else None
        if snapshot is not None:
            self.reaches_out = snapshot.reaches_out
        return snapshot

    def reset(self) -> None:
        """After an update, the snapshot would keep the old tensors alive."""
        self._snapshot, self._misses = None, 0
