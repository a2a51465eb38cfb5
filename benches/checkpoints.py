"""Measures the checkpoint commands against their targets. `scripts/bench-checkpoints` runs it."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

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


def measure(*command: object) -> tuple[float, int]:
    """The seconds that a command takes, and its peak anonymous memory, which holds its heap."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")
        peak = max(peak, 1024 * int(status[1].split()[0]) if len(status) > 1 else 0)
        time.sleep(0.002)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak


def median_time(*command: object) -> float:
    return statistics.median(measure(*command)[0] for _ in range(5))


def report(what: str, value: float, unit: str, target: float, *, at_least: bool = False) -> None:
    verdict = "met" if (value >= target if at_least else value <= target) else "MISSED"
    ratio = f"{value / target:.2f} of the target, {'>=' if at_least else '<='} {target:g}"
    print(f"{what:<46}{value:8.2f} {unit:<5} {ratio}: {verdict}", flush=True)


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
    ratio = median_time("sha256sum", model) / verify
    report("ResNet-50: sha256sum / verify", ratio, "times", 1, at_least=True)


def scale(folder: Path) -> None:
    model, bad, out = folder / "large", folder / "bad", folder / "out"
    commands = {
        "audit": ["audit", model],
        "seal": ["seal", model, "--force"],
        "verify": ["verify", model],
        "inject": ["inject", model, "--fault", "ber=1e-7", "-o", bad],
        "verify --repair": ["verify", bad, "--seal", f"{model}.bitmend", "--repair", "-o", out],
    }
    results = {}
    for gigabytes in (1, 4):
        write_large(model, gigabytes)
        results[gigabytes] = {}
        for name, args in commands.items():
            # Those that write nothing are short, and one run of them is easily disturbed.
            runs = [measure(BITMEND, *args) for _ in range(5 if name in ("audit", "verify") else 1)]
            results[gigabytes][name] = statistics.median_low(runs)
        subprocess.run(["cmp", model, out], check=True)
        bad.unlink()
        out.unlink()
        Path(f"{bad}.faults.json").unlink()
    for name, (seconds, heap) in results[4].items():
        growth = seconds / results[1][name][0]
        report(f"4 GB: {name}, {seconds:.1f} s, over 1 GB's time", growth, "times", 5)
        report(f"4 GB: {name}, heap", heap / 1e6, "MB", HEAP_TARGET / 1e6)
    verify = results[4]["verify"][0]
    report("4 GB: verify", 4 / verify, "GB/s", 2, at_least=True)
    report(
        "4 GB: sha256sum / verify",
        measure("sha256sum", model)[0] / verify,
        "times",
        1,
        at_least=True,
    )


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


PARTS = {"speed": speed, "scale": scale, "recall": recall}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("program")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys():
    parser.error(f"unknown part {unknown.pop()}")
BITMEND = arguments.program
for part in arguments.parts or PARTS:
    # Beside the program, since the usual folder for such files may live in memory.
    with tempfile.TemporaryDirectory(dir=Path(BITMEND).parent) as scratch:
        PARTS[part](Path(scratch))
