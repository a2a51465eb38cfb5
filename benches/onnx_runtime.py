"""A guarded ONNX Runtime session beside a plain one: time, memory and start-up.

scripts/bench-python onnx
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx_models

FOLDER = Path(__file__).parents[1] / "target/onnx"
# Longer than the engine's threads spin after a run, so that no session slows the next.
PAUSE_S = 0.1


def load(kind: str, name: str) -> Any:
    """A session with default options. `spinning` is a guarded one whose threads never rest."""
    path = onnx_models.model(name, FOLDER)
    if kind == "plain":
        import onnxruntime

        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    import bitmend.onnx as ort

    options = ort.SessionOptions()
    if kind == "spinning":
        options.add_session_config_entry("session.force_spinning_stop", "0")
    return ort.InferenceSession(path, options)


def milliseconds(work: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    work(*args)
    return (time.perf_counter() - start) * 1e3


def interval(values: list[float]) -> str:
    """The median, and its 95% interval by the sign test."""
    ordered, count = sorted(values), len(values)
    rank = max(0, math.floor((count - 1.96 * math.sqrt(count)) / 2) - 1)
    return f"{statistics.median(values):+.2f} ({ordered[rank]:+.2f} to {ordered[-1 - rank]:+.2f})"


def times(name: str, batch: int, rounds: int) -> None:
    """Each time is taken straight after a run of the same session, as under load."""
    sessions = {kind: load(kind, name) for kind in ("plain", "guarded", "spinning")}
    feed = onnx_models.inputs(name, batch)
    answers = {session.run(None, feed)[0].tobytes() for session in sessions.values()}
    assert len(answers) == 1, "the guarded output differs from the plain one"
    runs: dict[str, list[float]] = {kind: [] for kind in sessions}
    scans: dict[str, list[float]] = {kind: [] for kind in sessions}
    reads = []
    for number in range(rounds):
        for kind in list(sessions)[:: 1 if number % 2 else -1]:
            session = sessions[kind]
            time.sleep(PAUSE_S)
            session.run(None, feed)
            runs[kind].append(milliseconds(session.run, None, feed))
            if kind != "plain":
                scans[kind].append(session.guard.stats.last_scan_time * 1e3)
            if kind == "guarded":
                reads.append(milliseconds(session.guard._core.bare_read))
    read, plain = statistics.median(reads), runs["plain"]
    added = [(ours - theirs) / read for ours, theirs in zip(runs["guarded"], plain, strict=True)]
    medians = [statistics.median(runs[kind]) for kind in sessions]
    ratios = [statistics.median(scans[kind]) / read for kind in ("guarded", "spinning")]
    row(name, batch, *(f"{x:.2f}" for x in [*medians, read, *ratios]), interval(added))


def footprint(kind: str, name: str, batch: int) -> dict[str, float]:
    """In a process of its own: the seconds to import and load, and the megabytes after ten runs."""
    start = time.perf_counter()
    session = load(kind, name)
    seconds = time.perf_counter() - start
    for _ in range(10):
        session.run(None, onnx_models.inputs(name, batch))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    steady, peak = (int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
    return {"steady": steady, "peak": peak, "start": seconds}


def memory(name: str, batch: int) -> None:
    command = [sys.executable, __file__, "--model", name, "--batch", str(batch), "--footprint"]
    plain, ours = (json.loads(subprocess.check_output([*command, k])) for k in ("plain", "guarded"))
    sizes = [f"{side[key]:.0f}" for key in ("steady", "peak") for side in (plain, ours)]
    ratio = f"{ours['steady'] / plain['steady']:.2f}"
    row(name, batch, *sizes[:2], ratio, *sizes[2:], f"{plain['start']:.2f}", f"{ours['start']:.2f}")


def row(name: str, *cells: object) -> None:
    print(f"{name:14}" + "".join(f" {cell:>9}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs="+", choices=onnx_models.NAMES, default=onnx_models.NAMES)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--footprint", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.footprint:
        print(json.dumps(footprint(args.footprint, args.model[0], args.batch[0])))
        return
    # Exporting a model imports torch, which a deployment would not have.
    subprocess.run([sys.executable, onnx_models.__file__, FOLDER], check=True, stdout=sys.stderr)
    cases = [(name, batch) for name in args.model for batch in args.batch]

    print("Medians in ms; then in bare reads: the scan, the scan beside spinning threads, and all")
    print("that a guarded run adds to a plain one (target: at most 1.25), with its 95% interval")
    row("", "batch", "plain", "guarded", "spinning", "read", "scan", "spinning", "added")
    for case in cases:
        times(*case, args.rounds)
    print("\nThe process's resident MB (target: at most 1.10 times), its peak, and start-up in s")
    row("", "batch", "plain", "guarded", "ratio", "peak", "guarded", "start", "guarded")
    for case in cases:
        memory(*case)


if __name__ == "__main__":
    main()
