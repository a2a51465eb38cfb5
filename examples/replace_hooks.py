"""Times the usual z-score hook on every conv layer beside the one line that replaces it.

pip install torchvision
python examples/replace_hooks.py [--device cuda] [--batch 8] [--rounds 9]
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn
from torchvision.models import resnet50

import bitmend


def add_hooks(model: nn.Module) -> None:
    """The remedy being replaced, at its best: median and MAD are computed only once."""
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            weight = layer.weight.data
            median = weight.median()
            mad = (weight - median).abs().median()

            def check(
                *_: object,
                weight: torch.Tensor = weight,
                median: torch.Tensor = median,
                mad: torch.Tensor = mad,
            ) -> None:
                outliers = (weight - median).abs() / mad > 1000
                if outliers.any():  # On a GPU this waits for the device, once for each layer.
                    weight.view(torch.int32)[outliers] &= ~(1 << 30)

            layer.register_forward_pre_hook(check)


def milliseconds(model: nn.Module, images: torch.Tensor) -> float:
    start = time.perf_counter()
    model(images).cpu()
    return (time.perf_counter() - start) * 1e3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if min(args.batch, args.rounds) < 1:
        parser.error("--batch and --rounds must be at least 1")

    # The cost does not depend on the values, so random weights will do.
    plain = resnet50().eval().to(args.device)
    hooked, guarded = copy.deepcopy(plain), copy.deepcopy(plain)
    add_hooks(hooked)
    bitmend.protect(guarded)

    images = torch.randn(args.batch, 3, 224, 224, device=args.device)
    clean = plain(images)
    for model in (hooked, guarded):
        model.fc.weight.data.view(torch.int32)[0, 0] ^= 1 << 30
        assert torch.allclose(model(images), clean), "the flip was not repaired"

    models = {"unguarded": plain, "a hook per layer": hooked, "bitmend.protect": guarded}
    rounds = [[milliseconds(m, images) for m in models.values()] for _ in range(args.rounds)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"ResNet-50 on {args.device}, batch {args.batch}, median of {args.rounds}")
    for name, spent in zip(models, times, strict=True):
        print(f"{name:18}{spent:9.2f} ms{spent / times[0] - 1:+9.1%}")


if __name__ == "__main__":
    main()
