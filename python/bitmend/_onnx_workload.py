"""An ONNX model and its batches, as the core's campaign engine wants them."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _batches, _native
from ._batches import Batch, Compare, Defence
from ._onnx_engine import Ports, Recipe, weights
from ._report import IntegrityError, warn
from .onnx import InferenceSession

_NO_CLASS = -1


def subject(session: InferenceSession) -> Recipe:
    """Trials get a session of their own, so the caller's can go on serving."""
    # The engine would log each trial in which the damaged model fails.
    return session._recipe.having(log_severity=4)


def read_batches(batches: Iterable[Any]) -> list[Batch]:
    if hasattr(batches, "__array__"):
        batches = [batches]
    found = _batches.read(
        batches, np.ndarray, lambda parts: map(np.asarray, [*parts[0], *parts[1].values()])
    )
    return [
        batch._replace(
            args=tuple(np.asarray(x).copy() for x in batch.args),
            kwargs={name: np.asarray(x).copy() for name, x in batch.kwargs.items()},
            labels=None if batch.labels is None else np.asarray(batch.labels).copy(),
        )
        for batch in found
    ]


def _classes(scores: NDArray[Any], size: int) -> NDArray[Any]:
    """Each input's top classes: one, or one for each position. NaN scores have none."""
    if scores.ndim not in (2, 3) or len(scores) != size or scores.shape[-1] < 2:
        shape = list(scores.shape)
        raise TypeError(f"the first output ({shape}) is not [inputs, classes]; pass compare=")
    return np.where(np.isnan(scores).any(-1), _NO_CLASS, scores.argmax(-1)).reshape(size, -1)


class Workload:
    """An unguarded session, whose weights never move."""

    def __init__(
        self,
        recipe: Recipe,
        batches: list[Batch],
        compare: Compare | None,
        defences: Mapping[str, Defence],
    ) -> None:
        with recipe.arguments() as arguments:
            self._engine = self.regions = _native.OnnxEngine(*arguments)
        self._name = recipe.model.name if isinstance(recipe.model, Path) else "model.onnx"
        self._ports, self._compare, self._defences = Ports(self._engine), compare, defences
        for name, reason in self._engine.out_of_reach()[:1]:
            warn(f"faults will not strike {name!r}: it {reason}")
        self._batches = [self._by_name(batch, n) for n, batch in enumerate(batches)]
        self._clean: list[Any] = []

    def _by_name(self, batch: Batch, number: int) -> Batch:
        names = [port.name for port in self._ports.inputs]
        if batch.args and len(batch.args) != len(names):
            raise ValueError(f"batch {number} has {len(batch.args)} inputs; the model has {names}")
        labels = None if self._compare else batch.labels
        if labels is not None:
            if labels.size != batch.size or labels.dtype.kind not in "iub":
                raise ValueError(f"batch {number} needs one class number for each of its inputs")
            labels = labels.astype(np.int64).reshape(-1, 1)
        feed = batch.kwargs or dict(zip(names, batch.args, strict=True))
        return Batch((), feed, labels, batch.size)

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for batch in self._batches:
            for name, x in [*sorted(batch.kwargs.items()), ("", batch.labels)]:
                if x is not None:
                    digest.update(f"{name!r}{x.dtype}{x.shape}".encode() + x.tobytes())
        labels = [batch.labels for batch in self._batches if batch.labels is not None]
        return {
            "model": self._name,
            "inputs": sum(batch.size for batch in self._batches),
            "labelled": sum(int((x >= 0).sum()) for x in labels),
            "data_hash": digest.hexdigest(),
            "settings": {"compare": _batches.name_of(self._compare)},
            "layers": self._engine.layers(),
            "defences": list(self._defences),
        }

    def baseline(self) -> int:
        """Keeps the clean answers, and returns how many are right."""
        self._clean, first = self.answer(), self._batches[0]
        if self._changed(self._clean[0], self._answer(first), first.size):
            raise ValueError(_batches.UNSTEADY)
        return self.score(self._clean)[1]

    def answer(self) -> list[Any]:
        return [self._answer(batch) for batch in self._batches]

    def _answer(self, batch: Batch) -> Any:
        outputs = self._ports.run(None, batch.kwargs)
        return outputs if self._compare else _classes(outputs[0], batch.size)

    def score(self, answers: list[Any]) -> tuple[int, int]:
        """How many inputs have a changed answer, and how many the right one."""
        changed = correct = 0
        for batch, clean, answer in zip(self._batches, self._clean, answers, strict=True):
            changed += self._changed(clean, answer, batch.size)
            if batch.labels is not None:
                if clean.shape != batch.labels.shape:
                    raise ValueError("labels need an output of shape [inputs, classes]")
                correct += int(((answer[:, :1] == batch.labels) & (batch.labels >= 0)).sum())
        return changed, correct

    def _changed(self, clean: Any, answer: Any, size: int) -> int:
        if self._compare is None:
            return int((clean != answer).any(1).sum()) if clean.shape == answer.shape else size
        agree = np.asarray(self._compare(clean, answer))
        if agree.dtype != np.bool_ or agree.shape[:1] not in ((), (size,)):
            raise TypeError("compare must return True or False, or one of them for each input")
        return size - int(agree.reshape(size, -1).all(1).sum() if agree.ndim else size * agree)

    def defend(self, name: str) -> bool:
        try:
            self._defences[name](weights(self._engine))
        except IntegrityError:
            return False
        return True

    def check_in_place(self) -> None:
        """The engine moves no weight."""

    def is_there(self) -> bool:
        return True
