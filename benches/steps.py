"""What `every_step` adds to each token of SmolLM2-135M, and how late it finds a flip.

scripts/bench-python steps
"""

import argparse
import logging
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import bitmend

PROMPT = torch.tensor([[504, 3575, 282, 4649, 314]])
FRACTIONS = {"1": 1.0, "1/64": 1 / 64}
TARGET = 0.02


def generate(model: Any, tokens: int) -> None:
    model.generate(PROMPT, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)


@contextmanager
def marks(model: Any) -> Iterator[list[float]]:
    """The processor time at four points of each step. The guard works between the first two and
    between the last two."""
    times: list[float] = []
    hooks = [model.register_forward_pre_hook, model.model.register_forward_pre_hook]
    hooks += [model.lm_head.register_forward_hook, model.register_forward_hook]
    with ExitStack() as stack:
        for register in hooks:
            stack.enter_context(register(lambda *_: times.append(time.process_time())))
        yield times


def time_tokens(model: Any, tokens: int) -> tuple[float, float]:
    """The mean seconds for a token, and for the part of it that is outside the layers."""
    with marks(model) as times:
        generate(model, tokens + 2)
    # The first step reads the prompt.
    steps = [times[at : at + 4] for at in range(4, len(times), 4)]
    whole = statistics.mean(after[0] - step[0] for step, after in pairwise(steps))
    return whole, statistics.mean(b - a + d - c for a, b, c, d in steps[:-1])


def delays(model: Any, fraction: float, flips: int) -> list[int]:
    """How many steps each flip took to be found. There is one at a time, at a random moment."""
    found: list[int] = []
    rng, step, struck, due = random.Random(0), 0, 0, 1

    class Done(Exception):
        pass

    def after_step(*_: object) -> None:
        nonlocal step, struck
        step += 1
        if len(found) == flips:
            raise Done
        if step == due:
            bitmend.inject(model, "flips=1,bits=0", seed=step)
            struck = step

    def on_event(_: bitmend.Event) -> None:
        nonlocal due
        found.append(step + 1 - struck)
        due = step + rng.randint(2, 9)

    guard = bitmend.protect(model, every_step=True, scan_fraction=fraction, on_event=on_event)
    # A call in which a flip was found ends with an IntegrityError.
    with guard, model.register_forward_hook(after_step), suppress(Done, bitmend.IntegrityError):
        generate(model, 80 * flips)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flips", type=int, default=8)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    logging.getLogger("bitmend").setLevel(logging.ERROR)
    torch.set_num_threads(options.threads)
    name, dtype = "HuggingFaceTB/SmolLM2-135M-Instruct", getattr(torch, options.dtype)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    generate(model, 4)

    # 64 tokens are one whole rotation. The cases take turns, so that all meet the same machine.
    samples: dict[str, list[tuple[float, float]]] = {case: [] for case in ("off", *FRACTIONS)}
    for _ in range(options.rounds):
        for case, taken in samples.items():
            settings: dict[str, Any] = {"every_step": True, "scan_fraction": FRACTIONS.get(case)}
            with nullcontext() if case == "off" else bitmend.protect(model, **settings):
                taken.append(time_tokens(model, 64))

    plain, around = map(statistics.median, zip(*samples["off"], strict=True))
    print(f"torch {torch.__version__}, {options.dtype}, {options.threads} thread(s)")
    print(f"processor time, medians of {options.rounds} rounds")
    print(f"unguarded: {1e3 * plain:.1f} ms a token")
    print(
        "scan_fraction  guard, ms  of a token  whole token / unguarded    delay: mean, max, bound"
    )
    for case, fraction in FRACTIONS.items():
        cost = statistics.median(outside for _, outside in samples[case]) - around
        ratios = sorted(
            on[0] / off[0] for on, off in zip(samples[case], samples["off"], strict=True)
        )
        spread = f"{statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
        late = delays(model, fraction, options.flips)
        delay = f"{statistics.mean(late):.0f}, {max(late)}, {round(1 / fraction)} tokens"
        print(f"{case:13}{1e3 * cost:11.2f}{cost / plain:12.1%}  {spread:27}{delay}")
    print(f"target at 1/64: {TARGET:.0%}, {'met' if cost / plain <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
