"""A guarded ONNX Runtime session beside a plain one: time, memory and start-up.

scripts/bench-python onnx [--part time small start]
"""

import argparse
import importlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx_models

FOLDER = Path(__file__).parents[1] / "target/onnx"
# Longer than the engine's threads spin after a run, so that no session slows the next.
PAUSE_S = 0.1


def load(kind: str, name: str, threads: int = 0) -> Any:
    """A session with default options. `spinning` is a guarded one whose threads never rest."""
    ort = importlib.import_module("onnxruntime" if kind == "plain" else "bitmend.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if kind == "spinning":
        options.add_session_config_entry("session.force_spinning_stop", "0")
    return ort.InferenceSession(onnx_models.model(name, FOLDER), options)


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


def processor_time(name: str, rounds: int) -> None:
    """Runs follow each other without pause, on one thread, as Silero VAD's own package has it."""
    plain, guarded = (load(kind, name, threads=1) for kind in ("plain", "guarded"))
    feed = onnx_models.inputs(name, 1)

    def microseconds(work: Callable[..., object], *args: object) -> float:
        work(*args)
        start = time.process_time()
        for _ in range(100):
            work(*args)
        return (time.process_time() - start) * 1e4

    works = [(plain.run, None, feed), (guarded.run, None, feed), (guarded.guard._core.bare_read,)]
    samples = [[microseconds(*work) for work in works] for _ in range(rounds)]
    medians = (f"{statistics.median(column):.0f}" for column in zip(*samples, strict=True))
    added = interval([(ours - theirs) / read for theirs, ours, read in samples])
    row(name, len(guarded.guard.coverage.tensors), *medians, added)


def resident(process: object, key: str) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[key].split()[0]) * 1024 / 1e6


def footprint(kind: str, name: str) -> dict[str, float]:
    """In a process of its own: the seconds to make a session, and the megabytes after ten runs."""
    importlib.import_module("onnxruntime" if kind == "plain" else "bitmend.onnx")
    start = time.perf_counter()
    session = load(kind, name)
    seconds = time.perf_counter() - start
    for _ in range(10):
        session.run(None, onnx_models.inputs(name, 1))
    return {
        "start": seconds,
        "peak": resident("self", "VmHWM"),
        "steady": resident("self", "VmRSS"),
    }


def watched_footprint(kind: str, name: str) -> dict[str, float]:
    """The same, with the files that a process keeps in memory, which its own peak leaves out."""
    command = [sys.executable, __file__, "--footprint", kind, name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        peak = 0.0
        while child.poll() is None:
            with suppress(OSError, KeyError):
                files = Path(f"/proc/{child.pid}/fd").iterdir()
                held = [file.stat() for file in files if os.readlink(file).startswith("/memfd:")]
                blocks = sum({file.st_ino: file.st_blocks for file in held}.values())
                peak = max(peak, resident(child.pid, "VmRSS") + blocks * 512 / 1e6)
            time.sleep(0.005)
        figures = json.load(child.stdout)
    return figures | {"peak": max(peak, figures["peak"])}


def start_up(name: str) -> None:
    pairs = [[watched_footprint(kind, name) for kind in ("plain", "guarded")] for _ in range(5)]
    cells = []
    for key, digits in [("start", 2), ("peak", 0), ("steady", 0)]:
        plain, ours = (statistics.median(pair[side][key] for pair in pairs) for side in (0, 1))
        cells += [f"{plain:.{digits}f}", f"{ours:.{digits}f}", f"{ours / plain:.2f}"]
    row(name, *cells)


def row(name: str, *cells: object) -> None:
    print(f"{name:15}" + "".join(f" {cell:>9}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {
        "time": onnx_models.NAMES,
        "small": onnx_models.SMALL,
        "start": onnx_models.NAMES + onnx_models.LARGE,
    }
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", nargs="+", choices=parts["start"] + parts["small"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--footprint", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.footprint:
        print(json.dumps(footprint(*args.footprint)))
        return
    for part in args.part:
        names = [name for name in parts[part] if name in (args.model or parts[part])]
        if not names:
            continue
        # Exporting a model imports torch, which a deployment would not have.
        command = [sys.executable, onnx_models.__file__, FOLDER, *names]
        subprocess.run(command, check=True, stdout=sys.stderr)
        if part == "time":
            print("Medians in ms; then in bare reads: the scan, the scan beside spinning threads,")
            print("and all that a guarded run adds (target: at most 1.25), with its 95% interval")
            row("", "batch", "plain", "guarded", "spinning", "read", "scan", "spinning", "added")
            for name, batch in itertools.product(names, args.batch):
                times(name, batch, args.rounds)
        elif part == "small":
            print("Processor time in µs, and what a guarded run adds in reads (target: at most 3)")
            row("", "blocks", "plain", "guarded", "read", "added")
            for name in names:
                processor_time(name, args.rounds)
        else:
            print("Seconds to make a session (target: at most 3 times a plain one's), the")
            print("process's peak in MB (at most 2 times), and its MB after ten runs (1.10 times)")
            row(
                "",
                *(
                    cell
                    for key in ("start", "peak", "steady")
                    for cell in (key, "guarded", "ratio")
                ),
            )
            for name in names:
                start_up(name)
        print()


if __name__ == "__main__":
    main()
