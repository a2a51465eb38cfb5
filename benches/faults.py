"""Whether faults that look like updates are repaired, refused as updates, or sealed.

    scripts/bench-python faults

It exits with 1 unless, under default options, no fault is sealed, none is refused but those that
cover nothing but whole tensors, and a backup heals all that is beyond repair.
"""

import argparse
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import nn

import bitmend

PAGE = 4096
Bytes = NDArray[np.uint8]


class Idle(nn.Sequential):
    """Holds a model's weights, and has an empty forward."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x


class Subject:
    """A guarded model, its memory, and a copy to compare that with."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        self.model = Idle(model).eval()
        tensors = chain(model.parameters(), model.buffers())
        # torch records no write through NumPy.
        self.views = [t.detach().reshape(-1).view(torch.uint8).numpy() for t in tensors]
        self.kept = [view.copy() for view in self.views]
        self.starts = [view.ctypes.data for view in self.views]
        self.guard = bitmend.protect(self.model, **options)

    def crowded_pages(self) -> list[int]:
        """The addresses of the pages that hold a tensor of 4 KiB or less."""
        spans = [(s, s + len(v)) for s, v in zip(self.starts, self.views, strict=True)]
        small = [(start, end) for start, end in spans if end - start <= PAGE]
        return sorted({p for start, end in small for p in range(start - start % PAGE, end, PAGE)})

    def other_weights(self, size: int, rng: Generator) -> Bytes:
        large = [kept for kept in self.kept if len(kept) > size]
        source = large[rng.integers(len(large))]
        return source[64 * rng.integers((len(source) - size) // 64 + 1) :][:size]

    def strike(self, start: int, size: int, damage: "Damage", rng: Generator) -> bool:
        """Damages the weights at these addresses. True if only whole tensors have changed."""
        image, parts = np.zeros(size, np.uint8), []
        for address, view in zip(self.starts, self.views, strict=True):
            first, end = max(start, address), min(start + size, address + len(view))
            if first < end:
                part, place = (
                    view[first - address : end - address],
                    slice(first - start, end - start),
                )
                image[place] = part
                parts.append((part, place, len(part) == len(view)))
        damaged = damage(image, self, rng)
        cuts_a_tensor = False
        for part, place, is_whole in parts:
            cuts_a_tensor |= not is_whole and not np.array_equal(part, damaged[place])
            part[:] = damaged[place]
        return not cuts_a_tensor

    def is_intact(self) -> bool:
        return all(map(np.array_equal, self.views, self.kept))

    def _forward(self) -> str:
        try:
            self.model(torch.zeros(1))
        except bitmend.WeightsChanged:
            return "refused"
        except bitmend.IntegrityError:
            return "lost"
        return "repaired" if self.is_intact() else "sealed"

    def outcome(self) -> str:
        """What the next forward makes of the damage. Afterwards the weights are whole again."""
        outcome = self._forward()
        if outcome in ("refused", "lost"):
            # An update of something else must not seal it either.
            with suppress(bitmend.WeightsChanged, bitmend.IntegrityError), self.guard.updating():
                pass
            outcome = "sealed" if self._forward() == "sealed" else outcome
        if outcome != "repaired":
            for view, kept in zip(self.views, self.kept, strict=True):
                view[:] = kept
            self.guard.reseal()
        return outcome


Damage = Callable[[Bytes, Subject, Generator], Bytes]


def replaced(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
    return subject.other_weights(len(image), rng)


def shifted(by: int) -> Damage:
    return lambda image, subject, rng: np.roll(image, by)


def garbled(image: Bytes, mask: int, rng: Generator) -> Bytes:
    """Makes these bits of each 64-bit word random."""
    noise = np.frombuffer(rng.bytes(len(image)), np.uint64) & np.uint64(mask)
    return image ^ noise.view(np.uint8)


def low_mantissa(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
    is_narrow = next(subject.model.parameters()).element_size() == 2
    return garbled(image, 0x0007_0007_0007_0007 if is_narrow else 0x0FFF_0000_0FFF, rng)


def lane(bits: int) -> Damage:
    def damage(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
        return garbled(image, (2**bits - 1) << bits * int(rng.integers(64 // bits)), rng)

    return damage


def random_bytes(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
    return garbled(image, 2**64 - 1, rng)


def stuck_line(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
    return (image.view(np.uint64) | np.uint64(1 << int(rng.integers(64)))).view(np.uint8)


def wiped(image: Bytes, subject: Subject, rng: Generator) -> Bytes:
    return np.zeros_like(image)


# Each strikes so many bytes, at an address that is a multiple of that number.
FAULTS: dict[str, tuple[int, Damage]] = {
    "A page replaced by other weights": (PAGE, replaced),
    "32 KiB replaced by other weights": (8 * PAGE, replaced),
    "A page shifted by 8 bytes": (PAGE, shifted(8)),
    "A page shifted by one byte": (PAGE, shifted(1)),
    "Noise in a page's low mantissas": (PAGE, low_mantissa),
    "One byte lane of a page garbled": (PAGE, lane(8)),
    "One nibble lane of a page garbled": (PAGE, lane(4)),
    "A stuck data line in a page": (PAGE, stuck_line),
    "A random page": (PAGE, random_bytes),
    "A random cache line": (64, random_bytes),
    "A wiped page": (PAGE, wiped),
}


def trials(model: nn.Module, count: int, seed: int, **options: Any) -> Counter[tuple[str, str]]:
    """Counts the outcomes of each fault, on pages that hold a tensor of 4 KiB or less."""
    subject, rng = Subject(model, **options), np.random.default_rng(seed)
    pages, counts = subject.crowded_pages(), Counter[tuple[str, str]]()
    for name, (size, damage) in FAULTS.items():
        done = 0
        while done < count:
            address = int(rng.choice(pages) + rng.integers(PAGE))
            only_whole_tensors = subject.strike(address - address % size, size, damage, rng)
            if subject.is_intact():
                continue
            outcome, done = subject.outcome(), done + 1
            if outcome == "refused" and not only_whole_tensors:
                outcome = "wrongly refused"
            counts[name, outcome] += 1
    subject.guard.detach()
    return counts


def heals(model: nn.Module, count: int, seed: int, pages: int = 200) -> Counter[tuple[str, str]]:
    """Counts the outcomes of faults that only a backup can repair."""
    subject, rng = Subject(model, backup=True), np.random.default_rng(seed)
    counts = Counter[tuple[str, str]]()
    for trial in range(count):
        bitmend.inject(model, f"misaddressed={pages}", seed + trial)
        assert not subject.is_intact()
        counts[f"{pages} misaddressed pages", subject.outcome()] += 1
        # As `lane=I` does, but without listing each of millions of changes.
        for address, view in zip(subject.starts, subject.views, strict=True):
            chip = view[(trial - address) % 8 :: 8]
            chip[:] = np.frombuffer(rng.bytes(len(chip)), np.uint8)
        counts["A dead chip", subject.outcome()] += 1
    subject.guard.detach()
    return counts


def in_int8(model: nn.Module) -> nn.Module:
    """Stores each large weight as int8, with a scale for each output channel."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            weight = layer.weight.detach().flatten(1)
            scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            del layer.weight
            layer.register_buffer("weight", (weight / scale).round().to(torch.int8))
            layer.register_buffer("scale", scale)
    return model


def models() -> Iterator[nn.Module]:
    import timm

    def load(name: str) -> nn.Module:
        return timm.create_model(f"{name}.a1_in1k", pretrained=True)

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        yield load("resnet18").to(dtype)
    yield load("resnet50")
    yield in_int8(load("resnet50"))


def show(title: str, counts: Counter[tuple[str, str]]) -> None:
    outcomes = ("repaired", "lost", "refused", "wrongly refused", "sealed")
    print(f"\n{title:36}" + "".join(f"{outcome:>17}" for outcome in outcomes))
    for name in dict.fromkeys(name for name, _ in counts):
        print(f"{name:36}" + "".join(f"{counts[name, outcome]:17}" for outcome in outcomes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20, help="for each fault and model")
    parser.add_argument("--heals", type=int, default=8, help="the same, with a backup")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    default, reseal, backup = (Counter[tuple[str, str]]() for _ in range(3))
    for model in models():
        default += trials(model, args.trials, args.seed)
        reseal += trials(model, args.trials, args.seed, on_update="reseal")
        backup += heals(model, args.heals, args.seed)
    show("default options", default)
    show('on_update="reseal"', reseal)
    show("backup=True", backup)
    is_safe = not any(outcome in ("wrongly refused", "sealed") for _, outcome in default)
    return 0 if is_safe and all(outcome == "repaired" for _, outcome in backup) else 1


if __name__ == "__main__":
    sys.exit(main())
