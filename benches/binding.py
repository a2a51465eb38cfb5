"""What Python and the binding add to a ResNet-50 forward, and the speed of a scan from Python.

scripts/bench-python
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torchvision.models import resnet50

import bitmend
from bitmend import _native


def microseconds(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    before()
    start = time.perf_counter_ns()
    work()
    return (time.perf_counter_ns() - start) / 1e3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=31)
    rounds = range(parser.parse_args().rounds)

    model, images = resnet50().eval(), torch.randn(1, 3, 224, 224)
    forward = model.forward
    model.nothing = lambda: None
    guard = bitmend.protect(model, methods="nothing", recheck=False)

    def evict() -> None:
        """Leaves the caches and torch's threads as a scan finds them in service."""
        forward(images)

    pairs = [(guard._core.bare_read, model.nothing) for _ in rounds]
    timings = [[microseconds(work, evict) for work in pair] for pair in pairs]
    read, scan = map(statistics.median, zip(*timings, strict=True))
    size = guard.coverage.protected_bytes

    # All that a guarded call does, for all 320 tensors, but with a scan of just one tile.
    bitmend.protect(model, methods="nothing", policy="zscore", scan_fraction=1e-9)
    warm = statistics.median(microseconds(model.nothing) for _ in range(100 * len(rounds)))
    cold = statistics.median(microseconds(model.nothing, evict) for _ in rounds)
    assert guard.stats.scans == 101 * len(rounds)

    threads = _native.scan_threads()
    print(f"torch {torch.__version__}, scan threads: {threads}; medians")
    print(f"guarded call {scan / 1e3:.2f} ms ({size / scan / 1e3:.1f} GB/s),", end=" ")
    print(f"bare read in Rust {read / 1e3:.2f} ms")
    print(f"Python and binding with cold caches: {cold:.0f} µs\n")
    print(f"{'':32}{'measured':>10}{'target':>10}{'ratio':>8}")
    for name, measured, target in [
        ("Python and binding, warm, µs", warm, 100),
        ("guarded call / bare read", scan / read, 1.25),
    ]:
        verdict = "met" if measured <= target else "MISSED"
        print(f"{name:32}{measured:10.2f}{target:10.2f}{measured / target:8.2f}  {verdict}")


if __name__ == "__main__":
    main()
