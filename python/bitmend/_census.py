"""A model's tensors at one moment: which are guarded, and why the rest are not."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch._C import DisableTorchFunction
from torch.nn.modules.batchnorm import _NormBase

from . import _fields, _native
from ._engine import OwnWrites, Region
from ._memory import FLOATS, Held, ordinals, out_of_reach
from ._options import Options, is_a


class Census:
    """Holds the selected tensors of a model, and their memory."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.tensors: dict[str, Held] = {}
        self.left_out: dict[str, str] = {}
        """What the options leave out, and what is neither a parameter nor a buffer."""
        self.out_of_reach: dict[str, str] = {}
        """Weights that the options select, but that cannot be guarded."""
        self.names: dict[int, list[str]] = defaultdict(list)
        """The names of each tensor, by its `id`. Tied tensors have several."""
        self.unsaved: list[str] = []
        """Buffers that `state_dict()` leaves out."""
        self.own_writes: dict[str, OwnWrites] = {}
        """The tensors that a forward is likely to write to, or must not."""
        self.sizes: dict[str, int] = {}
        """The bytes of what is not guarded, where that is not on purpose and they are known."""
        self._norms: dict[str, nn.Module] = {}

        modules = list(_walk(model, "", ()))
        with DisableTorchFunction():
            self._sort_tensors(modules, options)
        for prefix, owners in modules:
            self._note_module(prefix, owners, options)
        self.devices = ordinals(self.tensors.values())
        self._watch, self._probes = self._make_watch(modules)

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
        return not self._probes or all(get(name) is held for get, name, held in self._probes)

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

    def _sort_tensors(self, modules: list["_Place"], options: Options) -> None:
        found: dict[str, Tensor] = {}
        above: dict[int, list[nn.Module]] = defaultdict(list)
        observed: set[int] = set()
        for prefix, owners in modules:
            if _is_observing(owners):
                observed.update(id(buffer) for buffer in owners[-1]._buffers.values())
            for key, tensor in _own_tensors(owners[-1]):
                found[prefix + key] = tensor
                self.names[id(tensor)].append(prefix + key)
                above[id(tensor)] += owners
        for name, tensor in found.items():
            if reason := options.leaves_out(self.names[id(tensor)], above[id(tensor)]):
                self.left_out[name] = reason
            elif id(tensor) in observed:
                self.left_out[name] = "is rewritten by each forward while its observer is on"
            elif nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name!r} is not initialised yet; run one forward first")
            elif reason := out_of_reach(tensor):
                self.out_of_reach[name] = reason
                if not tensor.is_nested:
                    self.sizes[name] = tensor.numel() * tensor.element_size()
            elif options.policy == "zscore" and tensor.dtype not in FLOATS:
                self.left_out[name] = f"is {tensor.dtype}, which policy `zscore` does not cover"
            else:
                self.tensors[name] = Held(name, tensor)

    def _note_module(self, prefix: str, owners: tuple[nn.Module, ...], options: Options) -> None:
        """Notes what a module holds besides parameters and buffers, and whether it is a norm."""
        module = owners[-1]
        self.unsaved += [
            prefix + key for key in vars(module).get("_non_persistent_buffers_set", ())
        ]
        is_norm = is_a(module, _NormBase)
        self.own_writes |= {
            prefix + key: "never" if is_norm else "expected" for key, _ in module._buffers.items()
        }
        if vars(module).get("max_norm") is not None:
            self.own_writes[prefix + "weight"] = "expected"
        hidden = {}
        packed = "holds packed quantized weights, whose memory torch does not expose"
        for key, value in vars(module).items():
            if (
                isinstance(value, torch.ScriptObject)
                and "packed" in key + type(module).__name__.lower()
            ):
                hidden[prefix + key] = packed
            elif isinstance(value, Tensor) and id(value) not in self.names:
                self.left_out[prefix + key] = "is neither a parameter nor a buffer"
        if isinstance(module, jit.ScriptModule):
            # Freezing drops every attribute, even this one.
            if not module._c.hasattr("training"):
                hidden[prefix[:-1] or "(model)"] = "is frozen, so its weights are graph constants"
            elif module._c.hasattr("_packed_params") and "_packed_params" not in module._modules:
                hidden[prefix + "_packed_params"] = packed
        for name, reason in hidden.items():
            unwanted = options.leaves_out([name], owners)
            (self.left_out if unwanted else self.out_of_reach)[name] = unwanted or reason
        if is_norm and getattr(module, "track_running_stats", True):
            for key, _ in module._buffers.items():
                if prefix + key in self.tensors:
                    self._norms[prefix + key] = module
                    break

    def _make_watch(self, modules: list["_Place"]) -> tuple[_native.Watch, list["_Probe"]]:
        tables: list[tuple[dict[str, Any], list[tuple[object] | None]]] = []
        probes: list[_Probe] = []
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
        unique = {id(held.tensor): held for held in self.tensors.values()}.values()
        words, stamps = [], []
        with DisableTorchFunction():
            for held in unique:
                if found := _fields.words(held):
                    words += found
                else:
                    stamps.append(
                        (held.tensor, held.region.address, held.version, held.memory.stride())
                    )
        return _native.Watch(tables, words, stamps, norms), probes


_Place = tuple[str, tuple[nn.Module, ...]]
"""The prefix of a module's names, and the modules from the root down to it."""

_Probe = tuple[Callable[[str], object], str, object]
"""A scripted module's getter, an attribute, and the object that it should be."""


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


def _is_observing(owners: tuple[nn.Module, ...]) -> bool:
    """Whether the last of these modules gathers statistics for quantization, which it does in
    evaluation mode too."""
    quantization = sys.modules.get("torch.ao.quantization")
    if quantization is None:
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


def unwrap(model: nn.Module) -> tuple[nn.Module, dict[nn.Module, str]]:
    """The model inside torch's own wrappers, and each wrapper with the prefix that it adds."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        key = "module"
    elif "_orig_mod" in model._modules:
        key = "_orig_mod"
    else:
        return model, {}
    inner, wrappers = unwrap(getattr(model, key))
    return inner, {model: f"{key}.{next(iter(wrappers.values()), '')}", **wrappers}
