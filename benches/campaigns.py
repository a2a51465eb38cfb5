"""Trials per second of `bitmend campaign` beside PyTorchFI's, on single flips in ResNet-50.

scripts/bench-python campaigns --data FOLDER_OF_PHOTOS
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from PIL import Image
from pytorchfi.core import fault_injection
from torch import Tensor, nn

BATCH = 8
LAYERS = (nn.Conv2d, nn.Linear)


def weights(model: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in model.modules() if isinstance(layer, LAYERS)]


def flip(weight: Tensor, index: tuple[int | None, ...]) -> Tensor:
    bit = random.randrange(32)
    mask = -(1 << 31) if bit == 31 else 1 << bit
    return (weight[index].view(torch.int32) ^ mask).view(torch.float32)


class PyTorchFI:
    """Its usual loop: a damaged copy of the model for each trial, and all images through it."""

    def __init__(self, files: list[Path]) -> None:
        model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
        self.batches = images.split(BATCH)
        self.clean = self.classes(model)
        self.injector = fault_injection(model, BATCH, [3, 224, 224], list(LAYERS), use_cuda=False)
        self.weights = weights(model)

    def classes(self, model: nn.Module) -> Tensor:
        return torch.cat([model(batch).argmax(1) for batch in self.batches])

    def trial(self) -> bool:
        sizes = [weight.numel() for weight in self.weights]
        [layer] = random.choices(range(len(sizes)), sizes)
        index = [[random.randrange(size)] for size in self.weights[layer].shape]
        k, dim1, dim2, dim3 = [*index, [None], [None]][:4]
        damaged = self.injector.declare_weight_fi(
            function=flip, layer_num=[layer], k=k, dim1=dim1, dim2=dim2, dim3=dim3
        )
        assert not torch.equal(weights(damaged)[layer], self.weights[layer])
        return torch.equal(self.classes(damaged), self.clean)


def campaign(program: str, data: Path, policy: str, trials: int, seed: int) -> float:
    """The seconds that the whole command takes, start-up and the clean pass included."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--policy", policy, "--trials", str(trials), "--seed", str(seed), "-o", folder]
        command = [program, "campaign", "--json", "--data", data, "--fault", "flips=1", *options]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, check=True)
        seconds = time.perf_counter() - start
    assert json.loads(done.stdout)["results"][0]["trials"] == trials
    return seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", help="the bitmend command, built with libtorch")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--trials", type=int, default=100, help="of each campaign, in each round")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    files = [
        f for f in sorted(args.data.iterdir()) if f.suffix.lower() in (".jpg", ".jpeg", ".png")
    ]
    files = files[: args.images]
    random.seed(0)
    theirs = PyTorchFI(files)
    theirs.trial()

    # PyTorchFI's trials all cost the same, so fewer of them give its rate.
    counts = {"PyTorchFI": max(1, args.trials // 10), "off": args.trials, "exact": args.trials}
    seconds = dict.fromkeys(counts, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file.name).symlink_to(file.resolve())
        for seed in range(args.rounds):
            print(f"round {seed + 1} of {args.rounds}", file=sys.stderr)
            start = time.perf_counter()
            for _ in range(counts["PyTorchFI"]):
                theirs.trial()
            seconds["PyTorchFI"] += time.perf_counter() - start
            for policy in ("off", "exact"):
                seconds[policy] += campaign(args.program, Path(folder), policy, args.trials, seed)

    rates = {name: args.rounds * counts[name] / seconds[name] for name in counts}
    print(f"ResNet-50, {len(files)} images; trials a second")
    print(f"{'PyTorchFI':24}{rates['PyTorchFI']:8.2f}")
    for policy, target in [("off", 2), ("exact", 10)]:
        ratio = rates[policy] / rates["PyTorchFI"]
        verdict = f"target {target}: {'met' if ratio >= target else 'MISSED'}"
        print(f"{'bitmend, policy ' + policy:24}{rates[policy]:8.2f}{ratio:8.1f} times, {verdict}")


if __name__ == "__main__":
    main()
