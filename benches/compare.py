"""Measures Bitmend beside the alternatives on a ResNet: time, memory, and the flips restored.

scripts/bench-python compare [--device cuda] [--batch 8] [--json] [--plot FILE.svg]
"""

import argparse
import contextlib
import copy
import json
import logging
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain

import torch
import torchvision
from alternatives import DEFENCES, Defence, bits, tensors
from torch import Tensor, nn

import bitmend
from bitmend import _native

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
WARM_UP = 3


def timed(work: Callable[[], object], device: torch.device) -> float:
    """Milliseconds, from an idle device to an idle device."""
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return 1e3 * (time.perf_counter() - start)


def load(name: str, pretrained: bool) -> nn.Module:
    model = torchvision.models.get_model(name).eval()
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
        model.load_state_dict(load_file(weights))
    return model


def twin(model: nn.Module) -> nn.Module:
    """New modules over the same tensors, so that every variant reads the very same memory."""
    return copy.deepcopy(model, {id(t): t for t in chain(model.parameters(), model.buffers())})


def replayer(model: nn.Module, images: Tensor, after: Callable[[], object]) -> Callable[[], object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP):
            model(images)
    with torch.cuda.graph(graph, stream=stream):
        model(images)
    return lambda: (graph.replay(), after())


def restores(defence: Defence, model: nn.Module, flips: int) -> float:
    """The share of single flips, uniform over all bits, after which the tensor is as it was."""
    weights = {name: bits(tensor.view(-1)) for name, tensor in tensors(model).items()}
    ends = list(accumulate(tensor.nbytes for tensor in weights.values()))
    chance, restored = random.Random(0), 0
    for name in chance.choices(list(weights), cum_weights=ends, k=flips):
        weight, kept = weights[name], weights[name].clone()
        width = 8 * weight.element_size()
        bit = chance.randrange(width)
        weight[chance.randrange(len(weight))] ^= -(1 << bit) if bit == width - 1 else 1 << bit
        with contextlib.suppress(bitmend.IntegrityError):
            defence.check_one(name) if defence.check_one else defence.check()
        restored += torch.equal(weight, kept)
        weight.copy_(kept)
    return restored / flips


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet50", help="a ResNet that timm has weights for")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=TYPES, default="f32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--flips", type=int, default=1000, help="for the share restored")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs where possible")
    parser.add_argument("--without", nargs="+", choices=DEFENCES, default=[], metavar="VARIANT")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", metavar="FILE.svg", help="write a plot, replacing this file")
    args = parser.parse_args()
    if min(args.batch, args.rounds) < 1 or args.flips < 0:
        parser.error("--batch and --rounds must be at least 1, and --flips at least 0")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if args.graphs and args.device.type != "cuda":
        parser.error("--graphs needs --device cuda")
    if args.plot and not args.plot.endswith(".svg"):
        parser.error("the plot is an SVG file; end its name with .svg")
    return args


@torch.no_grad()
def main() -> None:
    args = arguments()
    logging.getLogger("bitmend").disabled = True
    plain = load(args.model, not args.random_weights).to(args.device, TYPES[args.dtype])
    images = torch.randn(args.batch, 3, 224, 224).to(args.device, TYPES[args.dtype])
    kept = {name: tensor.clone() for name, tensor in tensors(plain).items()}
    reader = twin(plain)
    bare_read = bitmend.protect(reader)._core.bare_read

    # Each has a forward, and something to time straight after it.
    unguarded = replayer(plain, images, lambda: None) if args.graphs else partial(plain, images)
    turns, defences = [("unguarded", unguarded, bare_read)], {}
    for name, make in (entry for key, entry in DEFENCES.items() if key not in args.without):
        print(f"preparing {name}", file=sys.stderr)
        defence = make(model := twin(plain))
        if args.graphs and defence.after_replay is None:
            print("  left out: a graph cannot hold its branch", file=sys.stderr)
            continue
        graph = args.graphs and replayer(model, images, defence.after_replay)
        turns.append((name, graph or partial(model, images), defence.check))
        defences[name] = defence, model

    times: dict[str, list[list[float]]] = {name: [] for name, *_ in turns}
    order = random.Random(0)
    for number in range(-WARM_UP, args.rounds):
        print(f"{args.rounds - number} rounds to go \r", end="", file=sys.stderr)
        for name, *works in order.sample(turns, len(turns)):
            times[name].append([timed(work, args.device) for work in works])
    print(file=sys.stderr)

    baseline, reads = zip(*times["unguarded"][WARM_UP:], strict=True)
    variants = []
    for name, (defence, _) in defences.items():
        forwards, scans = zip(*times[name][WARM_UP:], strict=True)
        variants.append(
            {
                "name": name,
                "forward": forwards,
                "unguarded": baseline,
                "scan": scans,
                "bare_read": reads,
                "weight_bytes": sum(tensor.nbytes for tensor in kept.values()),
                "scanned_bytes": defence.scanned_bytes,
                "extra_bytes": defence.extra_bytes,
                "restores": restores(defence, plain, args.flips) if args.flips else None,
            }
        )
    changed = [name for name, now in tensors(plain).items() if not torch.equal(now, kept[name])]
    assert not changed, f"a variant rewrote clean weights: {changed}"

    model_name = f"{args.model} {args.dtype}{', CUDA graphs' * args.graphs}"
    samples = {"model": model_name, "batch": args.batch, "device": str(args.device)}
    _native.show_overhead(json.dumps(samples | {"variants": variants}), args.json, args.plot)


if __name__ == "__main__":
    main()
