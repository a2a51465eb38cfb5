"""What `bitmend.protect` adds to torchvision's ResNet-50 on a GPU, as JSON on stdout.

python benches/cuda.py
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from compare import replayer, timed

import bitmend

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "recheck=False": {"recheck": False},
    "policy=zscore": {"policy": "zscore"},
}


def at_most(measured: float, target: float) -> dict[str, Any]:
    ratio = measured / target
    return {"measured": measured, "target": target, "ratio": ratio, "met": ratio <= 1}


def compare(
    plain: Callable[[], object], guarded: Callable[[], object], device: torch.device, rounds: int
) -> dict[str, Any]:
    """The two take turns, so that drift hits both alike."""
    warm_up = rounds // 10
    times = [(timed(plain, device), timed(guarded, device)) for _ in range(warm_up + rounds)]
    without, under = map(statistics.median, zip(*times[warm_up:], strict=True))
    added = at_most(100 * (under / without - 1), 3)
    return {"plain_ms": without, "guarded_ms": under, "added_percent": added}


@torch.no_grad()
def measure(
    options: dict[str, Any], device: torch.device, batch: int, rounds: int
) -> dict[str, Any]:
    plain = torchvision.models.resnet50().eval().to(device)
    model = copy.deepcopy(plain)
    images = torch.randn(batch, 3, 224, 224, device=device)
    with bitmend.protect(model, **options) as guard:
        seals = [timed(guard.reseal, device) for _ in range(min(rounds, 7))]
        figures = {
            "seal_ms": at_most(statistics.median(seals), 100),
            "eager": compare(lambda: plain(images), lambda: model(images), device, rounds),
        }
        assert guard.stats.scans >= rounds
        if device.type == "cuda":
            bare, scanned = (replayer(m, images, lambda: None) for m in (plain, model))
            figures["graph"] = compare(bare, scanned, device, rounds)
            figures["graph_and_poll"] = compare(
                bare, lambda: (scanned(), guard.poll()), device, rounds
            )
        assert torch.allclose(model(images), plain(images), rtol=1e-3, atol=1e-3)
        assert guard.scan().clean
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    figures = {
        name: measure(options, args.device, args.batch, args.rounds)
        for name, options in VARIANTS.items()
    }
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "cpu"
    print(json.dumps({"device": name, "batch": args.batch, "figures": figures}, indent=2))


if __name__ == "__main__":
    main()
