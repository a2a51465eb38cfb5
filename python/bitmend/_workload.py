"""A PyTorch model and its batches, as the core's campaign engine wants them."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from . import _batches, _process
from ._batches import Batch, Compare, Defence
from ._census import Census, unwrap
from ._memory import synchronize
from ._options import Options
from ._report import IntegrityError, warn

_NO_CLASS = -1


def read_batches(batches: Iterable[Any]) -> list[Batch]:
    return _batches.read(batches, Tensor, lambda tree: tree_flatten(tree)[0])


def subject(model: nn.Module) -> nn.Module:
    """What a job holds of the model, if a campaign can run on it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    modules = set(model.modules())
    if any(not modules.isdisjoint(guarded.modules()) for _, guarded in _process.guards()):
        raise ValueError("the model is protected; call guard.detach(), and the campaign guards it")
    if any(getattr(module, "training", False) for module in modules):
        raise ValueError("the model is in training mode; call model.eval() first")
    return model


def _copy(tree: Any, device: torch.device) -> Any:
    return tree_map(lambda x: x.to(device, copy=True) if isinstance(x, Tensor) else x, tree)


def _classes(output: Any, size: int) -> Tensor:
    """Each input's top classes: one, or one for each position. NaN scores have none.

    With more axes there is no telling which holds the classes.
    """
    scores = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        scores = output.get("logits")
    if not (isinstance(scores, Tensor) and scores.dim() in (2, 3) and len(scores) == size):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(output).__name__
        raise TypeError(f"the output ({found}) is not [inputs, classes]; pass compare=")
    if scores.shape[-1] < 2:
        raise TypeError("the output has one score for each input, so no top class; pass compare=")
    classes = scores.argmax(-1).masked_fill(scores.isnan().any(-1), _NO_CLASS)
    return classes.reshape(size, -1).cpu()


class Workload:
    """Holds the model's memory for as long as the engine points at it."""

    def __init__(
        self,
        model: nn.Module,
        batches: list[Batch],
        compare: Compare | None,
        defences: Mapping[str, Defence],
    ) -> None:
        self._model, self._batches = model, batches
        self._compare, self._defences = compare, defences
        self._census = Census(unwrap(model)[0], Options())
        self.regions = self._census.regions()
        for name, reason in list(self._census.out_of_reach.items())[:1]:
            warn(f"faults will not strike {name!r}: it {reason}")
        self._device = next(iter(self._census.tensors.values())).tensor.device
        self._labels = [self._read_labels(batch, n) for n, batch in enumerate(batches)]
        self._clean: list[Any] = []
        synchronize(self._census.devices)

    def _read_labels(self, batch: Batch, number: int) -> Tensor | None:
        if batch.labels is None or self._compare is not None:
            return None
        labels = torch.as_tensor(batch.labels).cpu()
        if labels.numel() != batch.size or labels.is_floating_point():
            raise ValueError(f"batch {number} needs one class number for each of its inputs")
        return labels.reshape(-1, 1)

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for batch, labels in zip(self._batches, self._labels, strict=True):
            digest.update(repr(list(batch.kwargs)).encode())
            for leaf in tree_flatten((batch.args, batch.kwargs, labels))[0]:
                _hash(leaf, digest.update)
        tensors = self._census.tensors.items()
        return {
            "model": type(unwrap(self._model)[0]).__name__,
            "inputs": sum(batch.size for batch in self._batches),
            # torch's losses ignore a label of -100, and so does this.
            "labelled": sum(int((x >= 0).sum()) for x in self._labels if x is not None),
            "data_hash": digest.hexdigest(),
            "settings": {"compare": _batches.name_of(self._compare)},
            "layers": [name for name, held in tensors if held.tensor.dim() > 1],
            "defences": list(self._defences),
        }

    def baseline(self) -> int:
        """Keeps the clean answers, and returns how many are right."""
        self._clean = self.answer()
        if self._changed(self._clean[0], self._answer(self._batches[0]), self._batches[0].size):
            raise ValueError(_batches.UNSTEADY)
        self.check_in_place()
        return self.score(self._clean)[1]

    def answer(self) -> list[Any]:
        return [self._answer(batch) for batch in self._batches]

    def _answer(self, batch: Batch) -> Any:
        torch.clear_autocast_cache()
        # Copies, since a forward may write to its inputs, or reuse the memory of its output.
        args, kwargs = _copy((batch.args, batch.kwargs), self._device)
        with torch.no_grad():
            output = self._model(*args, **kwargs)
        return _copy(output, self._device) if self._compare else _classes(output, batch.size)

    def score(self, answers: list[Any]) -> tuple[int, int]:
        """How many inputs have a changed answer, and how many the right one."""
        changed = correct = 0
        for batch, labels, clean, answer in zip(
            self._batches, self._labels, self._clean, answers, strict=True
        ):
            changed += self._changed(clean, answer, batch.size)
            if labels is not None:
                if answer.shape != labels.shape:
                    raise ValueError("labels need an output of shape [inputs, classes]")
                correct += int(((answer == labels) & (labels >= 0)).sum())
        return changed, correct

    def _changed(self, clean: Any, answer: Any, size: int) -> int:
        if self._compare is None:
            return int((clean != answer).any(1).sum()) if clean.shape == answer.shape else size
        verdict = self._compare(clean, answer)
        agree = torch.as_tensor(0.0 if verdict is None else verdict)
        if agree.dtype != torch.bool or agree.shape[:1] not in ((), (size,)):
            raise TypeError("compare must return True or False, or one of them for each input")
        return size - int(agree.reshape(size, -1).all(1).sum() if agree.dim() else size * agree)

    def defend(self, name: str) -> bool:
        try:
            with torch.no_grad():
                self._defences[name](self._model)
        except IntegrityError:
            return False
        finally:
            self.check_in_place()
        return True

    def check_in_place(self) -> None:
        """The engine compares and restores the memory that the weights had at the start."""
        synchronize(self._census.devices)
        if self._census.is_current():
            return
        now = Census(unwrap(self._model)[0], Options())
        held = self._census.tensors
        moved = [n for n in held if n not in now.tensors or now.tensors[n].region != held[n].region]
        for name in moved:
            held[name].tensor.data = held[name].memory
        if moved:
            raise RuntimeError(
                f"{moved[0]!r} was replaced or moved during the campaign, and may be left damaged; "
                "change weights in place, as with weight.copy_(repaired)"
            )

    def is_there(self) -> bool:
        """False once a storage itself has moved, so that the old memory is gone."""
        return all(held.is_there() for held in self._census.tensors.values())


def _hash(leaf: object, update: Callable[[bytes], None]) -> None:
    if isinstance(leaf, Tensor):
        update(f"{leaf.dtype}{list(leaf.shape)}".encode())
        leaf = leaf.detach().to_dense().cpu().resolve_conj().contiguous()
        update(ctypes.string_at(leaf.data_ptr(), leaf.numel() * leaf.element_size()))
    elif isinstance(leaf, (str, int, float, bool, type(None))):
        update(repr(leaf).encode())
