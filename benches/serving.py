"""What the check of every answer costs a ResNet-50 that serves from Python.

scripts/bench-python serving [--beside FOLDER]
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torchvision.models import resnet50

import bitmend

Work = Callable[[], object]
Row = tuple[str, float, float | None]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def added(guarded: Work, plain: Work, pairs: int, before: Work = lambda: None) -> float:
    """The median of the seconds that one takes more than the other, as they take turns."""
    return statistics.median(
        (before(), seconds(guarded))[1] - (before(), seconds(plain))[1] for _ in range(pairs)
    )


def scans(guard: bitmend.Guard, work: Work, calls: int) -> float:
    before = guard.stats.scans
    work()
    return (guard.stats.scans - before) / calls


class Waiting(nn.Module):
    """Has ResNet-50's weights, and a forward that only waits."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = resnet50()

    def forward(self, pause: float, cache: object = None) -> None:
        if pause:
            time.sleep(pause)


class Cache:
    """A key-value cache, as far as the guard can tell."""


def hollow() -> nn.Module:
    """A ResNet-50 whose layers compute nothing, so that only the calls between them are timed."""
    model, kinds = resnet50().eval(), dict[type, type]()
    for layer in (module for module in model.modules() if not any(module.children())):
        kind = type(layer)
        layer.__class__ = kinds.setdefault(kind, type("Hollow", (kind,), {"forward": _same}))
    return model


def _same(_layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return x


def sharing(rounds: int) -> list[Row]:
    model, images = resnet50().eval(), torch.randn(1, 3, 224, 224)
    with bitmend.protect(model) as guard:
        model(images), model(images)
        busy = scans(guard, lambda: [model(images) for _ in range(rounds)], rounds)

    waiting = Waiting().eval()
    guard, calls = bitmend.protect(waiting), 32 * rounds
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(waiting, [0.02] * 64))
        start = time.perf_counter()
        shared = scans(guard, lambda: list(pool.map(waiting, [0.02] * calls)), calls)
        rate = calls / (time.perf_counter() - start)

    scan = statistics.median(seconds(guard.scan) for _ in range(rounds))
    isolated = added(lambda: waiting(0), lambda: None, rounds, before=lambda: time.sleep(0.1))
    token = added(lambda: waiting(0, Cache()), lambda: None, rounds)
    return [
        ("scans for a forward, back to back", busy, 1.1),
        ("scans for each of 32 callers that wait 20 ms", shared, 0.25),
        ("  their forwards a second, of at most 1,600", rate, None),
        ("one scan, ms", 1e3 * scan, None),
        ("an isolated request, ms", 1e3 * isolated, None),
        ("  in scans", isolated / scan, None),
        ("a token with a cache, ms", 1e3 * token, None),
        ("  in scans", token / scan, None),
    ]


def work_for_parent() -> None:
    """Answers each line of input with one sample of each figure."""
    model, images, nothing = resnet50().eval(), torch.randn(1, 3, 224, 224), torch.zeros(1, 1)
    plain, empty, plain_empty = copy.deepcopy(model), hollow(), hollow()
    bitmend.protect(model)
    # All that a guarded call does, but with the smallest scan that there is.
    bitmend.protect(empty, scan_fraction=1e-9)
    for _ in sys.stdin:
        times = []
        for one in (plain, model):
            one(images), one(images)
            times.append(statistics.median(seconds(lambda m=one: m(images)) for _ in range(3)))
        # Other work on the machine only ever adds to so short a time.
        pairs = [
            [seconds(lambda m=m: m(nothing)) for m in (empty, plain_empty)] for _ in range(200)
        ]
        fixed = min(guarded for guarded, _ in pairs) - min(plain for _, plain in pairs)
        print(json.dumps([times[1] / times[0], 1e6 * fixed]), flush=True)


@contextmanager
def worker(package: str | None) -> Iterator[Callable[[], Any]]:
    """A process with this build of the package, or with the one in that folder."""
    environment = os.environ | ({"PYTHONPATH": package} if package else {})
    command = [sys.executable, __file__, "--worker"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def sample() -> Any:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield sample


def builds(beside: str | None, rounds: int) -> list[Row]:
    """The builds take turns, so that both meet the same machine."""
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(path)) for path in dict.fromkeys([None, beside])]
        samples = [[sample() for sample in workers] for _ in range(rounds + 1)][1:]
    medians = [
        list(map(statistics.median, zip(*taken, strict=True)))
        for taken in zip(*samples, strict=True)
    ]
    ratio, fixed = medians[0]
    rows: list[Row] = [
        ("a clean forward, guarded over plain", ratio, None),
        ("all ways in and traces, without the scan, µs", fixed, None),
    ]
    for other_ratio, other_fixed in medians[1:]:
        rows.insert(1, ("  the other build", other_ratio, None))
        rows += [("  the other build", other_fixed, None), ("  added", fixed - other_fixed, 30)]
    return rows


def measure(beside: str | None, rounds: int) -> Iterator[Row]:
    yield from sharing(rounds)
    yield from builds(beside, rounds)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--beside", metavar="FOLDER", help="holds another build of the package")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work_for_parent()
    if args.beside and not os.path.isdir(os.path.join(args.beside, "bitmend")):
        parser.error(f"{args.beside} has no package `bitmend`")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; medians")
    print(f"{'':48}{'measured':>10}{'target':>10}")
    for name, measured, target in measure(args.beside, args.rounds):
        verdict = f"{target:10.2f}  {'met' if measured <= target else 'MISSED'}" if target else ""
        print(f"{name:48}{measured:10.2f}{verdict}", flush=True)


if __name__ == "__main__":
    main()
