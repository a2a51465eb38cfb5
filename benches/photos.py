"""Classifies photos with a trained ResNet-50 while bits flip in its weights, as JSON on stdout.

python benches/photos.py model.safetensors photos/

Each batch gets flips with no guard, and then with one: before the forward, in the middle of it,
and on a GPU before the replay of a graph. It fails if any guarded answer is wrong.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import PIL.Image
import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import bitmend

FLIPS = 20


class Model(nn.Module):
    """ResNet-50, with a fault in its last stage that torch does not record."""

    def __init__(self, weights: Path, device: torch.device) -> None:
        super().__init__()
        self.net = torchvision.models.resnet50()
        self.net.load_state_dict(load_file(weights))
        self.eval().to(device)
        weight = self.net.layer4[0].conv1.weight.detach()
        words = from_dlpack(to_dlpack(weight)).view(-1).view(torch.int32)

        def flip(seed: int) -> None:
            words[seed :: len(words) // FLIPS + 1] ^= 1 << 30

        def flip_if_due(*_: object) -> None:
            if self.due:
                flip(self.due.pop())

        self.flip = flip
        self.due: list[int] = []
        """The seed of flips that are to strike in the middle of the next forward."""
        self.net.layer3.register_forward_hook(flip_if_due)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


def capture(model: Model, images: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(images)
    return graph, logits


@torch.no_grad()
def count(model: Model, batches: list[Tensor]) -> Counter[str]:
    counts: Counter[str] = Counter()
    expected = [model(images) for images in batches]

    def judge(name: str, run: Callable[[Tensor], Tensor], seed: int) -> None:
        try:
            logits = run(batches[seed])
        except bitmend.IntegrityError as error:
            if not error.retryable:
                raise
            counts[f"retried_{name}"] += 1
            logits = run(batches[seed])
        is_right = torch.isclose(logits, expected[seed], rtol=1e-2, atol=1e-2).all(1)
        counts[f"wrong_{name}"] += int((~is_right).sum())

    for seed in range(len(batches)):
        model.flip(seed)
        judge("unguarded", model, seed)
        model.flip(seed)
    with bitmend.protect(model) as guard:
        # Other weights each time, since a cell that fails again is taken for a stuck one.
        for seed in range(len(batches)):
            model.flip(seed)
            judge("before", model, seed)
            model.due.append(len(batches) + seed)
            judge("during", model, seed)
        if batches[0].is_cuda:
            static = batches[0].clone()
            graph, logits = capture(model, static)

            def replay(images: Tensor) -> Tensor:
                static.copy_(images)
                graph.replay()
                guard.poll()
                return logits

            for seed in range(len(batches)):
                model.flip(2 * len(batches) + seed)
                judge("replayed", replay, seed)
        counts["repaired"] = guard.stats.repaired
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--batches", type=int, default=25, help="at most")
    args = parser.parse_args()
    files = sorted(
        f for f in args.photos.iterdir() if f.suffix.lower() in {".jpg", ".jpeg", ".png"}
    )
    files = files[: args.batch * min(args.batches, len(files) // args.batch)]
    if not files:
        parser.error(f"{args.photos} has fewer than {args.batch} photos")
    prepare = torchvision.models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    images = torch.stack([prepare(PIL.Image.open(file).convert("RGB")) for file in files])
    counts = count(Model(args.weights, args.device), list(images.to(args.device).split(args.batch)))
    print(json.dumps({"device": args.device.type, "photos": len(files), **counts}, indent=2))
    if not counts.pop("wrong_unguarded"):
        sys.exit("the flips changed no unguarded answer, so this shows nothing")
    if any(number for name, number in counts.items() if name.startswith("wrong")):
        sys.exit("a guarded answer was wrong")


if __name__ == "__main__":
    main()
