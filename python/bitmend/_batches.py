"""What the campaigns of all engines share: their batches, and how answers are compared."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Compare = Callable[[Any, Any], Any]
"""Given the clean output and a faulty one, tells whether they agree: as a whole, or by input."""

Defence = Callable[[Any], object]
"""Repairs a model's weights in place, or raises `IntegrityError`."""

UNSTEADY = (
    "the clean model's output does not agree with itself from one call to the next, "
    "so faults cannot be told from chance"
)


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    size: int


def read(
    batches: Iterable[Any], tensor: type[Any], leaves: Callable[[Any], Iterable[Any]]
) -> list[Batch]:
    """Takes all batches once, so that a loader's shuffling and decoding are not repeated.

    `leaves` lists what lies in a batch's `(args, kwargs)`, and `tensor` is the engine's type.
    """
    found = []
    for number, item in enumerate([batches] if isinstance(batches, (tensor, Mapping)) else batches):
        args, kwargs, labels = _parts(item, number)
        sizes = [len(x) for x in leaves((args, kwargs)) if isinstance(x, tensor) and x.ndim]
        if not sizes:
            raise TypeError(f"batch {number} holds no tensor with a row for each input")
        if sizes[0]:
            found.append(Batch(args, kwargs, labels, sizes[0]))
    if not found:
        raise ValueError("batches is empty")
    return found


def _parts(item: Any, number: int) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    inputs, labels = item, None
    if isinstance(item, (tuple, list)):
        if len(item) not in (1, 2):
            raise ValueError(f"batch {number} has {len(item)} parts; use (inputs, labels)")
        inputs, labels = (*item, None)[:2]
    if isinstance(inputs, Mapping):
        return (), dict(inputs), labels
    return tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}, labels


def name_of(compare: Compare | None) -> str:
    """What the manifest records of `compare`."""
    return str(getattr(compare, "__qualname__", type(compare).__qualname__)) if compare else "top-1"
