"""ResNet-50 serves from Python while top exponent bits flip at random moments.

scripts/bench-python soak
"""

import argparse
import logging
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import nn

import bitmend


def soak(
    model: nn.Module,
    x: torch.Tensor,
    threads: int,
    flips: int,
    interval: float,
    seed: int,
    **options: Any,
) -> Counter[str]:
    """Counts the answers. Each flip comes about `interval` seconds after an answer."""
    chance, stop, answered = random.Random(seed), threading.Event(), threading.Event()
    # NumPy writes them, so that nothing tells the guard.
    weights = [p.detach().numpy().reshape(-1).view(np.uint32) for p in model.parameters()]
    with torch.no_grad():
        clean = model(x)

    @torch.no_grad()
    def serve() -> Counter[str]:
        counts: Counter[str] = Counter()
        try:
            while not stop.is_set():
                try:
                    counts["right" if torch.equal(model(x), clean) else "wrong"] += 1
                    answered.set()
                except bitmend.IntegrityError as error:
                    if not error.retryable:
                        raise
                    counts["retryable"] += 1
        finally:
            stop.set()
            answered.set()
        return counts

    with bitmend.protect(model, **options) as guard, ThreadPoolExecutor(threads) as pool:
        servers = [pool.submit(serve) for _ in range(threads)]
        try:
            for _ in range(flips):
                answered.clear()
                if stop.is_set() or not answered.wait():
                    break
                time.sleep(chance.uniform(0, 2 * interval))
                (words,) = chance.choices(weights, [len(words) for words in weights])
                words[chance.randrange(len(words))] ^= np.uint32(1 << 30)
        finally:
            stop.set()
        counts = sum((server.result() for server in servers), Counter())
        guard.scan()
        counts["repaired"], counts["scans"] = guard.stats.repaired, guard.stats.scans
    return counts


def main() -> None:
    from torchvision.models import resnet50

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--flips", type=int, default=100)
    parser.add_argument("--interval", type=float, default=0.2, help="mean seconds, at one thread")
    parser.add_argument("--size", type=int, default=64, help="of the image")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    model, images = resnet50().eval(), torch.randn(1, 3, args.size, args.size)

    columns, is_sound = ("right", "wrong", "retryable", "repaired", "scans"), True
    print(f"{args.flips} flips\n{'threads':>8}{'recheck':>9}", *(f"{name:>10}" for name in columns))
    for threads in args.threads:
        interval = args.interval * threads**0.5
        for recheck in (None, False):
            counts = soak(model, images, threads, args.flips, interval, args.seed, recheck=recheck)
            label = "default" if recheck is None else "False"
            print(f"{threads:8}{label:>9}", *(f"{counts[name]:10}" for name in columns), flush=True)
            is_sound &= recheck is False or not counts["wrong"]
    if not is_sound:
        raise SystemExit("a wrong answer under default options")


if __name__ == "__main__":
    main()
