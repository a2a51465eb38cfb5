"""Measures the checkpoint commands against their targets. `scripts/bench-checkpoints` runs it."""

import argparse
import filecmp
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

HEAP_TARGET = 256e6
TYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FLIPS, TRIALS = 400, 3


def download(repository: str) -> str:
    return hf_hub_download(repository, "model.safetensors")


def bitmend(*args: object, codes: tuple[int, ...] = (0,)) -> dict:
    done = subprocess.run([BITMEND, "--json", *map(str, args)], capture_output=True, check=False)
    assert done.returncode in codes, done.stderr.decode()
    return json.loads(done.stdout)


class Cost(NamedTuple):
    """Processor time is user and system, on all threads. The heap is the peak anonymous memory."""

    processor: float
    wall: float
    heap: int


def measure(*command: object, codes: tuple[int, ...] = (0,)) -> Cost:
    def processor_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, start, peak = processor_seconds(), time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")
        peak = max(peak, 1024 * int(status[1].split()[0]) if len(status) > 1 else 0)
        time.sleep(0.002)
    assert process.returncode in codes, command
    return Cost(processor_seconds() - before, time.perf_counter() - start, peak)


def median_time(*command: object) -> float:
    return statistics.median(measure(*command).wall for _ in range(5))


def report(what: str, value: float, unit: str, target: float, *, at_least: bool = False) -> None:
    verdict = "met" if (value >= target if at_least else value <= target) else "MISSED"
    ratio = f"{value / target:.2f} of the target, {'>=' if at_least else '<='} {target:g}"
    print(f"{what:<58}{value:8.2f} {unit:<5} {ratio}: {verdict}", flush=True)


def write_large(path: Path, gigabytes: int) -> None:
    """A bf16 model of that size: one tensor with a quarter of the bytes, and many of 20 MB."""
    block = (0.02 * torch.randn(10_000_000)).bfloat16().view(torch.uint8).numpy().tobytes()
    blocks = [12 * gigabytes] + [1] * (38 * gigabytes)
    header, offset = {}, 0
    for number, count in enumerate(blocks):
        end = offset + count * len(block)
        shape = [(end - offset) // 2]
        header[f"w{number}"] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(sum(blocks)):
            file.write(block)
        os.fsync(file)


def speed(folder: Path) -> None:
    model = shutil.copy(download("timm/resnet50.a1_in1k"), folder / "resnet50")
    size = bitmend("seal", model)["seal_bytes"]
    report("ResNet-50: seal size", 100 * size / model.stat().st_size, "%", 1.5)
    report("ResNet-50: audit", median_time(BITMEND, "audit", model), "s", 0.5)
    verify = median_time(BITMEND, "verify", model)
    report("ResNet-50: verify", model.stat().st_size / verify / 1e9, "GB/s", 2, at_least=True)


def scatter_flips(path: Path, count: int) -> None:
    content = bytearray(path.read_bytes())
    for bit in random.Random(0).sample(range(8 * len(content)), count):
        content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def compare(folder: Path) -> None:
    """Beside b3sum and par2 on a bf16 model: processor time, and what 100 flips leave."""
    # par2's idle threads would spin, and that would count against it.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, out = shutil.copy(source, folder / "model"), folder / "out"
    commands = [[BITMEND, "seal", model, "--force"], [BITMEND, "verify", model], ["b3sum", model]]
    rounds = [[measure(*command).processor for command in commands] for _ in range(15)]
    seal, verify, b3sum = map(statistics.median, zip(*rounds, strict=True))

    def row(tool: str, make: float, check: float, size: int, repair: str) -> None:
        share = size / model.stat().st_size
        print(f"| {tool} | {make:.2f} s | {check:.2f} s | {share:.2%} | {repair} |", flush=True)

    def repaired(result: Path, *command: object) -> str:
        scatter_flips(model, 100)
        seconds = measure(*command, codes=(0, 1, 2)).processor
        whole = result.exists() and filecmp.cmp(source, result, shallow=False)
        shutil.copy(source, model)
        return f"all, in {seconds:.2f} s" if whole else "nothing"

    print("| | Making | Checking | Check data | Repairs, of 100 flips |")
    repair = repaired(out, BITMEND, "verify", model, "--repair", "-o", out)
    row("bitmend", seal, verify, Path(f"{model}.bitmend").stat().st_size, repair)
    row("b3sum", b3sum, b3sum, 32, "nothing")
    for number, options in enumerate([["-r1"], ["-b10000", "-c100"]]):
        index = folder / f"set{number}.par2"
        make = measure("par2", "create", "-qq", "-n1", *options, index, model).processor
        check = measure("par2", "verify", "-qq", index).processor
        size = sum(path.stat().st_size for path in folder.glob(f"set{number}.*"))
        repair = repaired(model, "par2", "repair", "-qq", index)
        row(f"par2 {' '.join(options)}", make, check, size, repair)
    report("seal / b3sum", statistics.median(seal / b3 for seal, _, b3 in rounds), "times", 2.5)


def growth(what: str, costs: Callable[[int], dict[str, Cost]]) -> None:
    """Compares the commands on an input with the same on one of four times its size."""
    small, large = costs(1), costs(4)
    for name, cost in large.items():
        ratio = cost.processor / small[name].processor
        report(f"{what}: {name}, {cost.processor:.2f} s, over a quarter's", ratio, "times", 5)
        report(f"{what}: {name}, heap", cost.heap / 1e6, "MB", HEAP_TARGET / 1e6)


def typical(*args: object) -> Cost:
    return statistics.median_low(measure(BITMEND, *args) for _ in range(3))


def scale(folder: Path) -> None:
    model, bad, out = folder / "large", folder / "bad", folder / "out"
    repair = ["verify", bad, "--seal", f"{model}.bitmend", "--repair", "-o", out]

    def costs(gigabytes: int) -> dict[str, Cost]:
        write_large(model, gigabytes)
        results = {
            "audit": typical("audit", model),
            "seal": typical("seal", model, "--force"),
            "verify": typical("verify", model),
            "inject": measure(BITMEND, "inject", model, "--fault", "ber=1e-7", "-o", bad),
            "verify --repair": measure(BITMEND, *repair),
        }
        assert filecmp.cmp(model, out, shallow=False)
        for path in (bad, out, Path(f"{bad}.faults.json")):
            path.unlink()
        return results

    growth("4 GB", costs)


def files(folder: Path) -> None:
    def costs(quarters: int) -> dict[str, Cost]:
        many, out = folder / f"many{quarters}", folder / f"out{quarters}"
        paths = [many / str(number % 100) / f"{number}.dat" for number in range(2500 * quarters)]
        sizes = random.Random(0)
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sizes.randbytes(sizes.randrange(100, 100_000)))
        results = {
            "seal --all": typical("seal", "--all", many, "--force"),
            "verify": typical("verify", many),
        }
        for path in paths[::100]:
            scatter_flips(path, 1)
        results["verify --repair"] = measure(BITMEND, "verify", many, "--repair", "-o", out)
        measure(BITMEND, "verify", out, "--seal", many / "all.bitmend")
        return results

    growth("10,000 files", costs)


def memory(_: Path) -> None:
    model = download("timm/resnet50.a1_in1k")
    subprocess.run(["cargo", "bench", "--locked", "--bench", "sealing", "--", model], check=True)


def recall(folder: Path) -> None:
    """Prints the share of flips that the audit finds, and in brackets that it undoes exactly."""
    clean, bad = folder / "clean", folder / "damaged"
    print("| Model | dtype | Top exponent bit | Any exponent bit | Any bit | False suspects |")
    for repository in ("timm/resnet50.a1_in1k", "facebook/dinov2-small"):
        tensors = {
            k: t for k, t in load_file(download(repository)).items() if t.is_floating_point()
        }
        for name, dtype in TYPES.items():
            save_file({key: tensor.to(dtype) for key, tensor in tensors.items()}, clean)
            cells, false = [], bitmend("audit", clean, codes=(0, 1))["suspect_count"]
            for bits in (f",bits={8 * dtype.itemsize - 2}", ",bits=exponent", ""):
                flips = found = undone = 0
                for seed in range(TRIALS):
                    fault = ["--fault", f"flips={FLIPS}{bits}", "--seed", seed]
                    changes = bitmend("inject", clean, *fault, "-o", bad, "--force")["changes"]
                    original = {(c["tensor"], c["index"]): c["old_bits"] for c in changes}
                    audit = bitmend("audit", bad, codes=(0, 1))
                    assert audit["suspect_count"] == len(audit["suspects"])
                    repairs = {(s["tensor"], s["index"]): s["new_bits"] for s in audit["suspects"]}
                    flips += len(original)
                    found += len(repairs.keys() & original.keys())
                    undone += len(repairs.items() & original.items())
                    false += len(repairs.keys() - original.keys())
                cells.append(f"{found / flips:.1%} ({undone / flips:.1%})")
            print(f"| {repository} | {name} | {' | '.join(cells)} | {false} |", flush=True)


PARTS = {part.__name__: part for part in (speed, compare, memory, scale, files, recall)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("program")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys():
    parser.error(f"unknown part {unknown.pop()}")
if "compare" in (arguments.parts or PARTS) and not all(map(shutil.which, ["b3sum", "par2"])):
    parser.error("`compare` needs b3sum and par2; Debian has packages of those names")
BITMEND = arguments.program
for part in arguments.parts or PARTS:
    # Beside the program, since the usual folder for such files may live in memory.
    with tempfile.TemporaryDirectory(dir=Path(BITMEND).parent) as scratch:
        PARTS[part](Path(scratch))
