"""The rate of `bitmend campaign` beside PyTorchFI's, on single flips in ResNet-50.

scripts/bench-python campaigns --data FOLDER_OF_PHOTOS
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path

import timm
import torch
from PIL import Image
from pytorchfi.core import fault_injection
from torch import Tensor, nn

BATCH = 8
LAYERS = (nn.Conv2d, nn.Linear)
# The same layers, by name. PyTorchFI strikes no others.
ACTIVATIONS = "activations=1,layers=*conv*|*downsample.0|fc"


def weights(model: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in model.modules() if isinstance(layer, LAYERS)]


def flip(weight: Tensor, index: tuple[int | None, ...]) -> Tensor:
    bit = random.randrange(32)
    mask = -(1 << 31) if bit == 31 else 1 << bit
    return (weight[index].view(torch.int32) ^ mask).view(torch.float32)


def random_site(shapes: list[list[int]]) -> list[int | None]:
    """A layer's number and four indices, uniform over all elements."""
    [layer] = random.choices(range(len(shapes)), [prod(shape) for shape in shapes])
    return [layer, *map(random.randrange, shapes[layer]), None, None, None][:5]


class PyTorchFI:
    """Its usual loop: a damaged copy of the model for each injection, and images through it."""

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

    def weight_trial(self) -> bool:
        layer, k, dim1, dim2, dim3 = random_site([list(w.shape) for w in self.weights])
        damaged = self.injector.declare_weight_fi(
            function=flip, layer_num=[layer], k=[k], dim1=[dim1], dim2=[dim2], dim3=[dim3]
        )
        assert not torch.equal(weights(damaged)[layer], self.weights[layer])
        return torch.equal(self.classes(damaged), self.clean)

    def activation_trial(self) -> bool:
        """Each image of a batch gets a fault of its own."""
        shapes = [shape[1:] for shape in self.injector.get_output_size()]
        classes = []
        for batch in self.batches:
            rows = list(range(len(batch)))
            layers, dim1, dim2, dim3, _ = zip(*(random_site(shapes) for _ in rows), strict=True)
            values = [random.uniform(-1, 1) for _ in rows]
            struck = self.injector.declare_neuron_fi(
                batch=rows, layer_num=layers, dim1=dim1, dim2=dim2, dim3=dim3, value=values
            )
            classes.append(struck(batch).argmax(1))
        return torch.equal(torch.cat(classes), self.clean)


def repeat(trial: Callable[[], bool], trials: int, _seed: int) -> None:
    for _ in range(trials):
        trial()


def campaign(program: str, data: str, fault: str, policy: str, trials: int, seed: int) -> None:
    """The whole command, start-up and the clean pass included."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--policy", policy, "--trials", str(trials), "--seed", str(seed), "-o", folder]
        command = [program, "campaign", "--json", "--data", data, "--fault", fault, *options]
        done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout)["results"][0]["trials"] == trials


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", help="the bitmend command, built with libtorch")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--trials", type=int, default=50, help="of each campaign, in each round")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    files = [
        f for f in sorted(args.data.iterdir()) if f.suffix.lower() in (".jpg", ".jpeg", ".png")
    ]
    files = files[: args.images]
    random.seed(0)
    theirs = PyTorchFI(files)
    theirs.weight_trial()

    # PyTorchFI's trials all cost the same, so fewer of them give its rate.
    few, many, seconds = max(1, args.trials // 10), args.trials, Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file.name).symlink_to(file.resolve())
        ours = partial(campaign, args.program, folder)
        runs = {
            ("weights", "PyTorchFI"): (partial(repeat, theirs.weight_trial), few),
            ("weights", "off"): (partial(ours, "flips=1", "off"), many),
            ("weights", "exact"): (partial(ours, "flips=1", "exact"), many),
            ("activations", "PyTorchFI"): (partial(repeat, theirs.activation_trial), few),
            ("activations", "off"): (partial(ours, ACTIVATIONS, "off"), many),
        }
        for seed in range(args.rounds):
            print(f"round {seed + 1} of {args.rounds}", file=sys.stderr)
            for name, (run, trials) in runs.items():
                start = time.perf_counter()
                run(trials, seed)
                seconds[name] += time.perf_counter() - start

    rates = {name: args.rounds * trials / seconds[name] for name, (_, trials) in runs.items()}
    targets = {("weights", "off"): 2, ("weights", "exact"): 10, ("activations", "off"): 2}
    print(f"ResNet-50, {len(files)} images; injections a second")
    for (struck, who), rate in rates.items():
        line = f"{struck:13}{who:11}{rate * (len(files) if struck == 'activations' else 1):8.2f}"
        if target := targets.get((struck, who)):
            ratio = rate / rates[struck, "PyTorchFI"]
            line += f"{ratio:8.1f} times, target {target}: {'met' if ratio >= target else 'MISSED'}"
        print(line)


if __name__ == "__main__":
    main()
