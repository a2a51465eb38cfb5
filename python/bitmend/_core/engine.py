"""What an engine that is written in Python tells the core. It mirrors the `Adapter` trait there.

The garbage collector cannot see what the core holds, so an engine and its holds must not lead back
to their guard.
"""

from typing import Literal, NamedTuple, Protocol

OwnWrites = Literal["expected", "possible", "never"]
Trace = Literal["none", "possible", "used_up"]
"""What a call leaves behind. With `possible` it runs again only under `recheck=True`."""


class NotNow(Exception):
    """The weights cannot be listed at this moment, and nothing is wrong with them."""


class Region(NamedTuple):
    """The memory of one tensor."""

    name: str
    address: int
    axes: tuple[tuple[int, int], ...]
    """The size and the stride of each."""
    dtype: str
    ordinal: int | None
    """The CUDA device, or None for the host."""


class Weight(NamedTuple):
    """One tensor, and what its engine has recorded about it."""

    region: Region
    identity: int = 0
    version: int | None = None
    steps: int = 0
    own_writes: OwnWrites = "possible"
    saved: bool = True
    alias_writes: int = 0
    """Changes with each write through an alias that hides it from `version`."""


class Hold(Protocol):
    """Keeps the memory of one listing alive."""

    def is_current(self) -> bool:
        """Whether a new listing would be the same. It is asked twice for each forward."""

    def freed(self) -> list[str]:
        """The tensors whose listed memory is gone all the same."""

    def restore(self, name: str) -> bool:
        """Points a tensor back at its listed memory, if that can be done."""


class Listing(NamedTuple):
    """An engine's weights at one moment."""

    weights: list[Weight]
    left_out: dict[str, str]
    out_of_reach: dict[str, tuple[str, int | None]]
    """Each with the reason, and its bytes if those are known."""
    refusal: str | None
    hold: Hold


class Engine(Protocol):
    """Says where the weights are."""

    def weights(self) -> Listing:
        """The weights as they are now."""

    def stream(self, ordinal: int) -> int | None:
        """The raw CUDA stream on which this thread's forwards run."""

    def relocate(self, name: str) -> bool:
        """Copies a tensor to new memory and never frees the old, if that can be done."""
