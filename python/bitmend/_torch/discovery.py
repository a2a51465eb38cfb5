"""Walks a model and finds every tensor that it computes from, in whatever form."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, jit, nn
from torch.nn.modules.batchnorm import _NormBase

from .._core.engine import OwnWrites
from . import aoti as _aoti
from . import forms as _forms
from . import unreached as _unreached
from .options import is_a
from .skipped import Skipped

Place = tuple[str, tuple[nn.Module, ...]]
"""The prefix of a module's names, and the modules from the root down to it."""

Probe = tuple[Callable[[str], object], str, object]
"""A getter, an attribute, and the object that it should be."""


@dataclass(frozen=True)
class Found:
    """A tensor that the model computes from."""

    name: str
    tensor: Tensor
    owners: tuple[nn.Module, ...]
    part_of: tuple[str, ...] = ()
    """The names of the parameter, the buffer or the package that it belongs to."""
    wrappers: tuple[Tensor, ...] = ()
    memory_owner: object = None
    own_writes: OwnWrites = "possible"
    saved: bool = False


class Discovery:
    """What one walk over a model has found, and how to tell that it is still so."""

    def __init__(self, places: list[Place], skipped: Skipped, earlier: "Discovery | None") -> None:
        self.wrapper_names: dict[int, list[str]] = defaultdict(list)
        """The names of each tensor that keeps its values in others, by its `id`."""
        self.packages: list[Any] = []
        """The AOTInductor packages in the model."""
        self.converts_to_save = False
        """A layer may rewrite its weights when it is asked for its state dict."""
        self.attributes: dict[str, list[tuple[str, object]]] = {}
        """What else each module holds, by its prefix."""
        self.scratch: list[tuple[str, Tensor, tuple[nn.Module, ...]]] = []
        """The leaves of wrappers that forwards may write to."""
        self.tables: list[_forms.Table] = []
        self.probes: list[Probe] = []
        self.checks: list[Callable[[], bool]] = []
        self._skipped = skipped
        self._state: dict[str, Found] = {}
        self.tensors = [one for place in places for one in self._find(*place)]
        if earlier is not None:
            self.tensors += self._keep_state(earlier, places)

    def _find(self, prefix: str, owners: tuple[nn.Module, ...]) -> Iterator[Found]:
        """All that one module computes from, without its children."""
        module = owners[-1]
        own = dict(own_tensors(module))
        state = _forms.State(module, own)
        self.tables += state.tables
        if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
            self.converts_to_save |= any(map(_forms.is_special_parameter, own.values()))
        unsaved = vars(module).get("_non_persistent_buffers_set", ())
        for key, tensor in own.items():
            writes: OwnWrites = "possible"
            if key in module._buffers:
                writes = "never" if is_a(module, _NormBase) else "expected"
            elif state.tensors or (key == "weight" and vars(module).get("max_norm") is not None):
                # A quantized layer may convert its weights to suit its first input.
                writes = "expected"
            one = Found(prefix + key, tensor, owners, own_writes=writes, saved=key not in unsaved)
            yield from self._open(one)
        for key, tensor in state.tensors.items():
            weight = key.partition(".")[0]
            part_of = tuple(
                prefix + k for k in own if k == weight or (weight not in own and k == "weight")
            )
            one = Found(prefix + key, tensor, owners, part_of, own_writes="expected")
            self._state[one.name] = one
            yield from self._open(one)
        if isinstance(module, jit.ScriptModule) and _forms.is_frozen(module):
            for key, value in _forms.constants(module).items():
                if isinstance(value, Tensor):
                    yield Found(prefix + key, value, owners, (prefix[:-1],), memory_owner=module)
        self.attributes[prefix] = list(attributes(prefix, module))
        if isinstance(module, jit.ScriptModule):
            for key, value in _forms.preserved(module).items():
                if isinstance(value, Tensor):
                    yield Found(prefix + key, value, owners, own_writes="expected")
                else:
                    self.attributes[prefix].append((prefix + key, value))
        if packages := _packages(self.attributes[prefix]):
            self.checks.append(lambda: _packages(attributes(prefix, module)) == packages)
        for name, package in packages.items():
            is_model = isinstance(module, _aoti.Runner)
            yield from self._find_constants("" if is_model else name, package, owners)

    def _open(self, found: Found) -> Iterator[Found]:
        """A plain tensor, or the leaves of a wrapper."""
        tensor = found.tensor
        if nn.parameter.is_lazy(tensor):
            yield found
            return
        leaves = _forms.leaves(tensor)
        part = partial(replace, found, part_of=(*found.part_of, found.name), saved=False)
        if not leaves:
            yield found
            for key, scales in _forms.channel_scales(tensor).items():
                yield part(name=f"{found.name}.{key}", tensor=scales, memory_owner=tensor)
            return
        self.wrapper_names[id(tensor)].append(found.name)
        for key, leaf in leaves.items():
            if _forms.SCRATCH.search(key):
                self.scratch.append((f"{found.name}.{key}", leaf, found.owners))
                continue
            self.probes.append((partial(_get, tensor), key, leaf))
            wrappers = (*found.wrappers, tensor)
            yield from self._open(part(name=f"{found.name}.{key}", tensor=leaf, wrappers=wrappers))

    def _find_constants(
        self, name: str, package: Any, owners: tuple[nn.Module, ...]
    ) -> Iterator[Found]:
        self.packages.append(package)
        constants = _aoti.Constants(package)
        if not constants.uses:
            if constants.loader.get_constant_fqns():
                self._skipped.miss(name or "(model)", owners, _unreached.PACKAGE, None)
            return
        self.checks.append(constants.is_current)
        for key, use in constants.uses.items():
            full, tensor = f"{name}.{key}" if name else key, constants.tensors.get(key)
            if tensor is None:
                reason = _unreached.FOLDED if "_FOLDED_CONST_" in key else "has not been loaded"
                self._skipped.miss(full, owners, reason, None, name)
            elif use == "written":
                self._skipped.left_out[full] = "is rewritten by the compiled code"
            elif use == "unknown":
                self._skipped.miss(
                    full, owners, _unreached.MAYBE_WRITTEN, _unreached.size_of(tensor), name
                )
            else:
                yield Found(full, tensor, owners, (name,), memory_owner=constants.loader)

    def _keep_state(self, earlier: "Discovery", places: list[Place]) -> list[Found]:
        """The state that a layer has let go of, as it may in its first forward.

        A tensor that leaves is an update, which nobody could have declared. So it stays sealed
        until the next one that is declared.
        """
        modules = {id(owners[-1]) for _, owners in places}
        kept = [one for name, one in earlier._state.items() if name not in self._state]
        kept = [one for one in kept if id(one.owners[-1]) in modules]
        self._state |= {one.name: one for one in kept}
        return [part for one in kept for part in self._open(one)]


def walk(module: nn.Module, prefix: str = "", above: tuple[nn.Module, ...] = ()) -> Iterator[Place]:
    """Each module under each of its names, parents first."""
    owners = (*above, module)
    yield prefix, owners
    for key, child in module._modules.items():
        if child is not None and not any(child is owner for owner in owners):
            yield from walk(child, f"{prefix}{key}.", owners)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield key, tensor


def attributes(prefix: str, module: nn.Module) -> Iterator[tuple[str, object]]:
    """What a module holds besides its parameters, buffers and children."""
    table = _forms.attributes(module) if isinstance(module, jit.ScriptModule) else vars(module)
    for key, value in list(table.items()):
        if key not in _forms.MODULE_FIELDS:
            yield from _unreached.contents(prefix + key, value)


def _packages(attributes: Iterable[tuple[str, object]]) -> dict[str, Any]:
    return {name: value for name, value in attributes if _aoti.is_package(value)}


def _get(tensor: Tensor, key: str) -> object:
    return getattr(tensor, key, None)
