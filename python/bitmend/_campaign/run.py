"""`bitmend.campaign`."""

import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from .. import _native
from .._core.report import warn
from .batches import Defence
from .compare import NAMES, Compare
from .job import Crew, Job, Request, engine_of

if TYPE_CHECKING:
    from torch import nn

    from ..onnx import InferenceSession


@dataclass(frozen=True)
class Campaign:
    """The results of a campaign. Printing it shows their table."""

    results: list[dict[str, Any]]
    """One for each fault and policy: `fault`, `policy`, `trials`, the count of each outcome, and
    the rates with their intervals."""
    records: list[dict[str, Any]] = field(repr=False)
    """One for each trial and policy, as in `trials.jsonl`."""
    manifest: dict[str, Any] = field(repr=False)
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table


@contextmanager
def _here(job: Job) -> Iterator[Crew]:
    trials = job.start()
    yield Crew([trials.manifest()], lambda numbers: map(trials.run, numbers))


def campaign(
    model: "nn.Module | InferenceSession",
    batches: Iterable[Any],
    faults: str | Iterable[str],
    policies: str | Iterable[str] = ("off", "zscore", "exact"),
    *,
    trials: int | None = None,
    margin: float | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    compare: Compare | None = None,
    defences: Mapping[str, Defence] | None = None,
    threshold: float = 1000.0,
    on_failure: Literal["error", "approximate"] = "error",
    check_data: bool = False,
    backup: str | PathLike[str] | bool | None = None,
    output: str | PathLike[str] | None = None,
    shard: tuple[int, int] | None = None,
    ray_workers: int | None = None,
) -> Campaign:
    """Measures how often faults change a model's answers, under each policy.

    Faults are injected in place, and the weights end as they began, even after Ctrl-C.

    Args:
        model: A module in evaluation mode that is not protected, on the CPU or on CUDA. Or a
            `bitmend.onnx.InferenceSession`, whose model is then loaded once more, unguarded.
        batches: Each is a tensor, a tuple of arguments, a detector's list of images, or a dict of
            keyword arguments such as a tokenizer's; or `(inputs, labels)` with any of those as
            `inputs`. They are read once and kept.
        faults: As for `inject`, or `worst=N`, or `activations=N`, or sweeps: `ber=1e-9..1e-4`,
            `bits=0..31`, `tensors=each`, `layers=each`.
        policies: Any of `off`, `zscore`, `exact`, `clamp`, `secded` and `clamp-activations`.
        trials: For each fault. The default is 100.
        margin: Instead of `trials`, runs enough to know any rate to within this.
        confidence: Of the intervals, and of `margin`.
        seed: A trial's faults depend on nothing but this and the trial's number.
        compare: What counts as the same answer: "top-1", "boxes" (the default for torchvision's
            detectors) or "tokens", which calls `generate`. Or a function of a batch's clean output
            and its faulty one that returns True if they agree, or one such verdict for each input.
        defences: Policies of your own, by name. Each is called with the damaged model, and either
            repairs its weights in place or raises `IntegrityError`. For a session it is called
            with the weights, as a dict of flat NumPy arrays.
        threshold: As for `protect`.
        on_failure: As for `protect`.
        check_data: Lets faults strike the guard's own check data too.
        backup: As for `protect`; it serves policy `exact`.
        output: A folder for the results, which `bitmend report` reads. A campaign that was cut
            short resumes there.
        shard: `(i, n)` runs only the ith of n shares of the trials, counted from 0 or from 1.
        ray_workers: Runs the trials on this many Ray actors, each with a copy of the model. Call
            `ray.init()` first.
    """
    engine = engine_of(model)
    subject = engine.subject(model)
    if trials is not None and margin is not None:
        raise ValueError("give trials or margin, not both")
    defences = dict(defences or {})
    compare = compare or engine.default_compare(model)
    if not callable(compare) and compare not in NAMES:
        kind = ValueError if isinstance(compare, str) else TypeError
        raise kind(f"'compare' must be a function or one of {', '.join(NAMES)}, not {compare!r}")
    for name, function in defences.items():
        if not callable(function):
            raise TypeError(f"{name!r} must be a function, not {type(function).__name__}")
    names = _texts("policies", policies)
    plan = {
        "faults": _texts("faults", faults),
        "policies": names + [name for name in _texts("defences", defences) if name not in names],
        "trials": _count("trials", 100 if trials is None else trials),
        "seed": _count("seed", seed),
        "confidence": float(confidence),
        "threshold": float(threshold),
        "on_failure": on_failure,
        "check_data": bool(check_data),
        "backup": "true" if backup is True else os.path.abspath(backup) if backup else None,
    }
    request = Request(json.dumps(plan, allow_nan=False), margin, shard, list(defences), output)
    request = request._replace(format=_native.check_request(request))
    job = Job(subject, engine.read_batches(batches, model, compare), compare, defences, request)

    with _crew(job, ray_workers) as crew:
        manifest = json.loads(crew.manifests[0])
        for text in manifest["warnings"]:
            warn(text)
        store = _native.Results(crew.manifests, request)
        try:
            for records in crew.run(store.pending):
                store.append(records)
        finally:
            store.close()
    results, records, table = store.summary()
    return Campaign(json.loads(results), json.loads(records), manifest, table)


def _crew(job: Job, ray_workers: int | None) -> AbstractContextManager[Crew]:
    if ray_workers is None:
        return _here(job)
    if _count("ray_workers", ray_workers) == 0:
        raise ValueError("ray_workers must be 1 or more")
    from .ray import on_ray

    return on_ray(job, ray_workers)


def _texts(option: str, value: Any) -> list[str]:
    one = isinstance(value, str) or not isinstance(value, Iterable)
    texts = [] if value is None else [value] if one else list(value)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{option} takes names or text, not {type(text).__name__}")
    return texts


def _count(option: str, value: int) -> int:
    if not 0 <= (count := operator.index(value)) < 2**64:
        raise ValueError(f"{option} must be from 0 to 2**64 - 1, not {count}")
    return count
