"""`bitmend.inject`: the core's fault injector, on a model's own memory."""

import operator
import secrets
from functools import cached_property

import torch
from torch import nn

from . import _native
from ._census import Census, unwrap
from ._memory import ordinals, synchronize
from ._options import Options
from ._report import Change


class Injection:
    """What `inject` changed. As a context manager, it undoes that on exit.

    It holds the memory of the model's tensors until it is undone or dropped.
    """

    def __init__(self, model: nn.Module, fault: str, seed: int) -> None:
        self.seed = seed
        """The same fault, seed and model give the same damage."""
        census = Census(model, Options())
        self._held = census.tensors
        regions = [held.region for held in self._held.values()]
        synchronize(census.devices)
        self._core = _native.Injection(regions, fault, seed)
        self._written()

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        """The elements that changed. A stuck or wiped bit that was so already is no change."""
        return self._core.changes()

    @property
    def flipped_bits(self) -> int:
        """The number of bits that changed."""
        return self._core.flipped_bits()

    def undo(self) -> None:
        """Gives the changed elements their old bits, but for tensors reloaded or moved since."""
        synchronize(ordinals(self._held.values()))
        held = self._held.items()
        self._core.undo({name for name, h in held if h.is_there() and not h.is_written()})
        self._written()
        self._held = {}

    def _written(self) -> None:
        synchronize(ordinals(self._held.values()))
        torch.clear_autocast_cache()

    def __enter__(self) -> "Injection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<bitmend.Injection: {self.flipped_bits} bits, seed {self.seed}>"


def inject(model: nn.Module, fault: str, seed: int | None = None) -> Injection:
    """Damages a model's parameters and buffers in place, as hardware would: torch records nothing.

    Args:
        model: Any module, protected or not.
        fault: `flips=N`, `ber=1e-6`, `at=conv1.weight[17]`, `burst=BYTES`, `wipe=BYTES` or
            `pages=N`, with qualifiers after commas: `bits=30`, `bits=sign|exponent|mantissa`,
            `tensors=layer1.*`, `stuck=0|1`.
        seed: From 0 to 2**64 - 1. By default one is drawn, and kept in the result.
    """
    if not isinstance(fault, str):
        raise TypeError(f"fault takes a string such as 'ber=1e-6', not {type(fault).__name__}")
    seed = secrets.randbits(32) if seed is None else operator.index(seed)
    if not 0 <= seed < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return Injection(unwrap(model)[0], fault, seed)
