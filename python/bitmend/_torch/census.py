"""A model's tensors at one moment: which are guarded, and why the rest are not."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch._C import DisableTorchFunction
from torch.nn.modules.batchnorm import _NormBase

from .. import _native
from .._core.engine import OwnWrites, Region
from . import aoti as _aoti
from . import fields as _fields
from . import forms as _forms
from . import unreached as _unreached
from .memory import FLOATS, Held, ordinals, out_of_reach, plain_view, version_of
from .options import Options, is_a

_SLIGHT = 0.01
"""What may be no weight at all counts against the coverage only if it is more than this share."""


@dataclass(frozen=True)
class _Found:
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


class Census:
    """Holds the selected tensors of a model, and their memory."""

    def __init__(self, model: nn.Module, options: Options, earlier: "Census | None" = None) -> None:
        """`earlier` is the one that is sealed, if this is to be compared with it."""
        self.tensors: dict[str, Held] = {}
        self.left_out: dict[str, str] = {}
        """What the options leave out, and what is not likely to be a weight."""
        self.out_of_reach: dict[str, str] = {}
        """Weights that the options select, but that cannot be guarded."""
        self.names: dict[int, list[str]] = defaultdict(list)
        """The names of each tensor, by its `id`. Tied tensors have several."""
        self.unsaved: list[str] = []
        """The tensors that a checkpoint may not have, or not under this name."""
        self.own_writes: dict[str, OwnWrites] = {}
        """Whether a forward is likely to write to each tensor, or must not."""
        self.sizes: dict[str, int] = {}
        """The bytes of what is not guarded, where that is not on purpose and they are known."""
        self.parts: dict[str, list[str]] = defaultdict(list)
        """The tensors that make up each quantized or sharded one."""
        self.packages: list[Any] = []
        """The AOTInductor packages in the model."""
        self.converts_to_save = False
        """A layer may rewrite its weights when it is asked for its state dict."""
        self._options = options
        self._norms: dict[str, nn.Module] = {}
        self._state: dict[str, _Found] = {}
        self._attributes: dict[str, list[tuple[str, object]]] = {}
        self._scratch: list[tuple[str, Tensor, tuple[nn.Module, ...]]] = []
        self._doubtful: dict[str, tuple[str, int]] = {}
        self._tables: list[_forms.Table] = []
        self._probes: list[_Probe] = []
        self._checks: list[Callable[[], bool]] = []

        modules = list(_walk(model, "", ()))
        with DisableTorchFunction():
            found = [one for place in modules for one in self._find(*place)]
            if earlier is not None:
                found += self._keep_state(earlier, dict(modules))
            self._sort(found)
            for prefix, owners in modules:
                self._note_module(prefix, owners)
            while self._scratch:
                name, leaf, owners = self._scratch.pop()
                self._note_loose(name, [leaf], owners, _unreached.SCRATCH)
            self._weigh_doubtful()
            self._watch = self._make_watch(modules)
        self.devices = ordinals(self.tensors.values())

    def regions(self) -> list[Region]:
        """What to seal. Having nothing is an error."""
        if self.tensors:
            return [held.region for held in self.tensors.values()]
        for name, reason in chain(self.out_of_reach.items(), self.left_out.items()):
            raise ValueError(f"nothing to guard: all is skipped ({name!r} {reason})")
        raise ValueError("nothing to guard: the model has no parameters or buffers")

    def is_current(self) -> bool:
        """The quick test. False may be a false alarm."""
        # A torch function mode, such as a default device, would be called twice for each tensor.
        with DisableTorchFunction():
            if not self._watch.unchanged():
                return False
            if self._probes and not all(get(name) is held for get, name, held in self._probes):
                return False
            return not self._checks or all(check() for check in self._checks)

    def is_intact(self) -> bool:
        """Whether its tensors are unmoved and unwritten, wherever the model's are."""
        return all(held.is_there() and not held.is_written() for held in self.tensors.values())

    def refusal(self) -> str | None:
        """Why no forward may run, if it would itself rewrite BatchNorm's statistics."""
        for name, norm in self._norms.items():
            if norm.training:
                return (
                    f"{name!r} would be rewritten by this forward, because its layer is in "
                    "training mode; call model.eval() first, or train inside guard.updating()"
                )
        return None

    def _find(self, prefix: str, owners: tuple[nn.Module, ...]) -> Iterator[_Found]:
        """All that one module computes from, without its children."""
        module = owners[-1]
        own = dict(_own_tensors(module))
        state = _forms.State(module, own)
        self._tables += state.tables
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
            one = _Found(prefix + key, tensor, owners, own_writes=writes, saved=key not in unsaved)
            yield from self._open(one)
        for key, tensor in state.tensors.items():
            weight = key.partition(".")[0]
            part_of = tuple(
                prefix + k for k in own if k == weight or (weight not in own and k == "weight")
            )
            one = _Found(prefix + key, tensor, owners, part_of, own_writes="expected")
            self._state[one.name] = one
            yield from self._open(one)
        if isinstance(module, jit.ScriptModule) and _forms.is_frozen(module):
            for key, value in _forms.constants(module).items():
                if isinstance(value, Tensor):
                    yield _Found(prefix + key, value, owners, (prefix[:-1],), memory_owner=module)
        self._attributes[prefix] = list(_attributes(prefix, module))
        if isinstance(module, jit.ScriptModule):
            for key, value in _forms.preserved(module).items():
                if isinstance(value, Tensor):
                    yield _Found(prefix + key, value, owners, own_writes="expected")
                else:
                    self._attributes[prefix].append((prefix + key, value))
        if packages := _packages(self._attributes[prefix]):
            self._checks.append(lambda: _packages(_attributes(prefix, module)) == packages)
        for name, package in packages.items():
            is_model = isinstance(module, _aoti.Runner)
            yield from self._find_constants("" if is_model else name, package, owners)

    def _open(self, found: _Found) -> Iterator[_Found]:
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
        self.names[id(tensor)].append(found.name)
        for key, leaf in leaves.items():
            if _forms.SCRATCH.search(key):
                self._scratch.append((f"{found.name}.{key}", leaf, found.owners))
                continue
            self._probes.append((partial(_get, tensor), key, leaf))
            wrappers = (*found.wrappers, tensor)
            yield from self._open(part(name=f"{found.name}.{key}", tensor=leaf, wrappers=wrappers))

    def _find_constants(
        self, name: str, package: Any, owners: tuple[nn.Module, ...]
    ) -> Iterator[_Found]:
        self.packages.append(package)
        constants = _aoti.Constants(package)
        if not constants.uses:
            if constants.loader.get_constant_fqns():
                self._miss(name or "(model)", owners, _unreached.PACKAGE, None)
            return
        self._checks.append(constants.is_current)
        for key, use in constants.uses.items():
            full, tensor = f"{name}.{key}" if name else key, constants.tensors.get(key)
            if tensor is None:
                reason = _unreached.FOLDED if "_FOLDED_CONST_" in key else "has not been loaded"
                self._miss(full, owners, reason, None, name)
            elif use == "written":
                self.left_out[full] = "is rewritten by the compiled code"
            elif use == "unknown":
                self._miss(full, owners, _unreached.MAYBE_WRITTEN, _unreached.size_of(tensor), name)
            else:
                yield _Found(full, tensor, owners, (name,), memory_owner=constants.loader)

    def _keep_state(self, earlier: "Census", now: dict[str, tuple[nn.Module, ...]]) -> list[_Found]:
        """The state that a layer has let go of, as it may in its first forward.

        A tensor that leaves is an update, which nobody could have declared. So it stays sealed
        until the next one that is declared.
        """
        modules = {id(owners[-1]) for owners in now.values()}
        kept = [one for name, one in earlier._state.items() if name not in self._state]
        kept = [one for one in kept if id(one.owners[-1]) in modules]
        self._state |= {one.name: one for one in kept}
        return [part for one in kept for part in self._open(one)]

    def _sort(self, found: list[_Found]) -> None:
        labels: dict[int, list[str]] = defaultdict(list)
        above: dict[int, list[nn.Module]] = defaultdict(list)
        for one in found:
            self.names[id(one.tensor)].append(one.name)
            labels[id(one.tensor)] += (one.name, *filter(None, one.part_of))
            above[id(one.tensor)] += one.owners
        observed = {id(one.tensor) for one in found if _is_observed(one.tensor, one.owners)}
        for one in found:
            name, tensor = one.name, one.tensor
            if reason := self._options.leaves_out(labels[id(tensor)], above[id(tensor)]):
                self.left_out[name] = reason
            elif id(tensor) in observed:
                self.left_out[name] = "is rewritten by each forward while its observer is on"
            elif nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name!r} is not initialised yet; run one forward first")
            elif reason := out_of_reach(tensor if one.memory_owner is None else plain_view(tensor)):
                is_offloaded = tensor.is_meta and _unreached.is_offloaded(one.owners)
                self.out_of_reach[name] = _unreached.OFFLOADED if is_offloaded else reason
                is_first = name == self.names[id(tensor)][0]
                self.sizes[name] = _unreached.size_of(tensor) if is_first else 0
            elif self._options.policy == "zscore" and tensor.dtype not in FLOATS:
                reason = f"is {tensor.dtype}, which policy `zscore` does not cover"
                is_first = name == self.names[id(tensor)][0]
                self._doubtful[name] = reason, _unreached.size_of(tensor) if is_first else 0
            else:
                self.tensors[name] = Held(name, tensor, one.wrappers, one.memory_owner)
                self.own_writes[name] = one.own_writes
                self.unsaved += [] if one.saved else [name]
                for whole in one.part_of:
                    self.parts[whole].append(name)

    def _miss(
        self, name: str, owners: tuple[nn.Module, ...], reason: str, size: int | None, *whole: str
    ) -> None:
        if unwanted := self._options.leaves_out([name, *whole], owners):
            self.left_out[name] = unwanted
            return
        self.out_of_reach[name] = reason
        if size is not None:
            self.sizes[name] = size

    def _note_module(self, prefix: str, owners: tuple[nn.Module, ...]) -> None:
        """Notes what else a module holds, and whether it is a norm."""
        module = owners[-1]
        others = [(name, value, _unreached.LOOSE) for name, value in self._attributes.pop(prefix)]
        if isinstance(module, jit.ScriptModule):
            constants = _forms.constants(module).items()
            others += [(prefix + key, value, _unreached.TRACED) for key, value in constants]
        for name, value, reason in others:
            if isinstance(value, torch.ScriptObject):
                if found := _unreached.native_object(module, name, value):
                    self._miss(name, owners, *found)
            elif isinstance(value, Tensor):
                # Pruning and weight norm compute it again in each forward.
                is_derived = any(name + end in self.tensors for end in ("_orig", "_v"))
                self._note_loose(name, [value], owners, reason, is_derived)
            elif isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
                self._note_array(name, value, owners)
            elif isinstance(value, nn.Module):
                self._note_loose(name, [*value.parameters(), *value.buffers()], owners, reason)
            elif why := not isinstance(module, _aoti.Runner) and _unreached.engine(value):
                self._miss(name, owners, why, None)
        if is_a(module, _NormBase) and getattr(module, "track_running_stats", True):
            for key, _ in module._buffers.items():
                if prefix + key in self.tensors:
                    self._norms[prefix + key] = module
                    break

    def _note_loose(
        self,
        name: str,
        tensors: list[Tensor],
        owners: tuple[nn.Module, ...],
        reason: str,
        is_derived: bool = False,
    ) -> None:
        tensors = [t for t in tensors if id(t) not in self.names and not nn.parameter.is_lazy(t)]
        if not tensors:
            return
        if unwanted := self._options.leaves_out([name], owners):
            self.left_out[name] = unwanted
            return
        size = 0
        for tensor in () if is_derived else tensors:
            is_activation = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            if not is_activation and (memory := _memory_of(tensor)) not in self._counted:
                self._counted.add(memory)
                size += _unreached.size_of(tensor)
        self._doubtful[name] = reason, size

    def _note_array(self, name: str, array: Any, owners: tuple[nn.Module, ...]) -> None:
        if unwanted := self._options.leaves_out([name], owners):
            self.left_out[name] = unwanted
        elif array.dtype.kind in "iuf" and array.ctypes.data not in self._counted:
            self._counted.add(array.ctypes.data)
            self._doubtful[name] = _unreached.LOOSE, array.nbytes

    @cached_property
    def _counted(self) -> set[int]:
        """The memory that is in the coverage already."""
        return {_memory_of(held.memory) for held in self.tensors.values()}

    def _weigh_doubtful(self) -> None:
        """A few counters and masks are no cause for a warning; most of a model's bytes are."""
        guarded = sum(
            held.memory.numel() * held.memory.element_size() for held in self.tensors.values()
        )
        is_slight = sum(size for _, size in self._doubtful.values()) <= _SLIGHT * guarded
        for name, (reason, size) in self._doubtful.items():
            if is_slight or not size:
                self.left_out[name] = reason
            else:
                advice = _unreached.ADVICE.get(reason, "; use policy `exact`")
                self.out_of_reach[name], self.sizes[name] = reason + advice, size

    def _make_watch(self, modules: list["_Place"]) -> _native.Watch:
        tables, probes = self._tables, self._probes
        for prefix, owners in modules:
            module = owners[-1]
            table: Any
            for table in (module._parameters, module._buffers, module._modules):
                if isinstance(table, dict):
                    # A tensor that is left out may be replaced on every forward, at no cost.
                    free = [prefix + key in self.left_out for key in dict.keys(table)]
                    entries = zip(free, dict.values(table), strict=True)
                    tables.append((table, [None if f else (entry,) for f, entry in entries]))
            if isinstance(module, jit.ScriptModule):
                # Its tables live in C++, and never grow.
                guarded = (
                    item for item in _own_tensors(module) if prefix + item[0] in self.tensors
                )
                probes += [(module._c.getattr, key, tensor) for key, tensor in guarded]
                children = getattr(module._modules, "_python_modules", {})
                tables.append((children, [(child,) for child in dict.values(children)]))
        norms = []
        for norm in self._norms.values():
            if isinstance(norm, jit.ScriptModule):
                probes.append((norm._c.getattr, "training", False))
            else:
                norms.append(vars(norm))
        words, stamps = [], []
        for held in {id(held.tensor): held for held in self.tensors.values()}.values():
            if found := _fields.words(held):
                words += found
            else:
                address, strides = held.region.address, held.memory.stride()
                stamps.append((held.tensor, address, held.version, strides))
        for wrapper in {id(w): w for held in self.tensors.values() for w in held.wrappers}.values():
            version = version_of(wrapper)
            if found := _fields.version_words(wrapper, version):
                words += found
            else:
                self._checks.append(partial(_has_version, wrapper, version))
        return _native.Watch(tables, words, stamps, norms)


_Place = tuple[str, tuple[nn.Module, ...]]
"""The prefix of a module's names, and the modules from the root down to it."""

_Probe = tuple[Callable[[str], object], str, object]
"""A getter, an attribute, and the object that it should be."""


def _walk(module: nn.Module, prefix: str, above: tuple[nn.Module, ...]) -> Iterator[_Place]:
    owners = (*above, module)
    yield prefix, owners
    for key, child in module._modules.items():
        if child is not None and not any(child is owner for owner in owners):
            yield from _walk(child, f"{prefix}{key}.", owners)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield key, tensor


def _attributes(prefix: str, module: nn.Module) -> Iterator[tuple[str, object]]:
    """What a module holds besides its parameters, buffers and children."""
    table = _forms.attributes(module) if isinstance(module, jit.ScriptModule) else vars(module)
    for key, value in list(table.items()):
        if key not in _forms.MODULE_FIELDS:
            yield from _unreached.contents(prefix + key, value)


def _packages(attributes: Iterable[tuple[str, object]]) -> dict[str, Any]:
    return {name: value for name, value in attributes if _aoti.is_package(value)}


def _get(tensor: Tensor, key: str) -> object:
    return getattr(tensor, key, None)


def _has_version(tensor: Tensor, version: int | None) -> bool:
    return version_of(tensor) == version


def _memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return id(tensor) if out_of_reach(tensor) else tensor.untyped_storage().data_ptr()


def _is_observed(tensor: Tensor, owners: tuple[nn.Module, ...]) -> bool:
    """Whether this is a statistic that the last of these modules gathers for quantization, which
    it does in evaluation mode too."""
    quantization = sys.modules.get("torch.ao.quantization")
    if quantization is None or isinstance(tensor, nn.Parameter):
        return False
    for owner in owners[-2:]:
        if isinstance(owner, quantization.FakeQuantizeBase):
            switch = owner._buffers.get("observer_enabled")
            return switch is not None and out_of_reach(switch) is None and bool(switch.any())
    return isinstance(owners[-1], quantization.ObserverBase)


def is_being_exported(model: nn.Module) -> bool:
    """Whether an exporter has put its stand-ins in place of the model's tensors."""
    tensors = chain(model.parameters(), model.buffers())
    return any(type(t).__name__ in ("FakeTensor", "FunctionalTensor") for t in tensors)


def _module_of(model: Any) -> nn.Module:
    """The module that runs a package or a pipeline."""
    if isinstance(model, nn.Module):
        return model
    if _aoti.is_package(model):
        return _aoti.Runner.of(model)
    kind, held = type(model).__name__, getattr(model, "__dict__", {})
    modules = {key: value for key, value in held.items() if isinstance(value, nn.Module)}
    if list(modules) == ["model"]:
        return modules["model"]
    if modules:
        choices = ", ".join(f".{key}" for key in modules)
        raise TypeError(f"a {kind} is not a torch.nn.Module; pass each of its modules: {choices}")
    advice = f", which {why.partition(', which ')[2]}" if (why := _unreached.engine(model)) else ""
    raise TypeError(f"expected a torch.nn.Module, not {kind}{advice}")


def unwrap(given: object) -> tuple[nn.Module, dict[nn.Module, str]]:
    """The model inside torch's own wrappers, and each wrapper with the prefix that it adds."""
    model = _module_of(given)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        key = "module"
    elif "_orig_mod" in model._modules:
        key = "_orig_mod"
    else:
        return model, {}
    inner, wrappers = unwrap(getattr(model, key))
    return inner, {model: f"{key}.{next(iter(wrappers.values()), '')}", **wrappers}
