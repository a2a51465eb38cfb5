"""What the campaigns of all engines share: batches, as users give them and as models take them."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Defence = Callable[[Any], object]
"""Repairs a model's weights in place, or raises `IntegrityError`."""


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    size: int


class Signature(NamedTuple):
    """What a model takes by position."""

    least: int = 1
    most: int = sys.maxsize
    list_of_images: bool = False


def read(
    batches: Iterable[Any],
    tensor: type[Any],
    leaves: Callable[[Any], Iterable[Any]],
    signature: Signature,
) -> list[Batch]:
    """Takes all batches once, so that a loader's shuffling and decoding are not repeated.

    `leaves` lists what lies in a batch's `(args, kwargs)`, and `tensor` is the engine's type.
    """
    is_pair = isinstance(batches, tuple) and [*map(is_labels, batches)] == [False, True]
    is_one, found = is_pair or isinstance(batches, (tensor, Mapping)), []
    for number, item in enumerate([batches] if is_one else batches):
        args, kwargs, labels = _parts(item, signature)
        sizes = [len(x) for x in leaves((args, kwargs)) if isinstance(x, tensor) and x.ndim]
        if not sizes:
            raise TypeError(
                f"batch {number} holds no {tensor.__name__} with a row for each input; convert "
                "other arrays, and give a tokenizer return_tensors="
            )
        if sizes[0]:
            found.append(Batch(args, kwargs, labels, sizes[0]))
    if not found:
        raise ValueError("batches is empty")
    return found


def _parts(item: Any, signature: Signature) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    def is_images(value: Any) -> bool:
        return signature.list_of_images and all(getattr(x, "ndim", 0) == 3 for x in value)

    inputs, labels = item, None
    if isinstance(item, (tuple, list)) and item and not is_images(item):
        *first, last = item
        if not first:
            inputs = last
        elif len(item) == 2:
            if signature.least < 2 or isinstance(first[0], (tuple, list, Mapping)):
                inputs, labels = item
        elif len(item) > signature.least and is_labels(last):
            inputs, labels = first, last
    if isinstance(inputs, Mapping):
        return (), dict(inputs), labels
    if not isinstance(inputs, (tuple, list)) or len(inputs) > signature.most:
        return (inputs,), {}, labels
    return (list(inputs),) if is_images(inputs) else tuple(inputs), {}, labels


def is_labels(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 1 and "int" in str(value.dtype)
