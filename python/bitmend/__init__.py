"""Bitmend keeps a deployed PyTorch model's weights intact.

guard = bitmend.protect(model)
logits = model(images)  # scanned, and repaired if need be, first
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._buffers import protect_buffers
from ._native import __version__
from ._report import (
    Change,
    Coverage,
    Damage,
    Event,
    Health,
    IntegrityError,
    Report,
    Stats,
    TensorCoverage,
    WeightsChanged,
)

__all__ = [
    "Campaign",
    "Change",
    "Coverage",
    "Damage",
    "Event",
    "Guard",
    "Health",
    "Injection",
    "IntegrityError",
    "Report",
    "Stats",
    "TensorCoverage",
    "WeightsChanged",
    "__version__",
    "campaign",
    "inject",
    "protect",
    "protect_buffers",
]

# These need torch, which takes seconds to import and which the `bitmend` command does without.
_LAZY = {
    "Campaign": "_campaign",
    "campaign": "_campaign",
    "Guard": "_guard",
    "Injection": "_inject",
    "inject": "_inject",
    "protect": "_protect",
}

if TYPE_CHECKING:
    from ._campaign import Campaign, campaign
    from ._guard import Guard
    from ._inject import Injection, inject
    from ._protect import protect
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'bitmend' has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
