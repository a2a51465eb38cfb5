"""Faults of every shape, which the guard must not take for updates."""

import numpy as np
import pytest
import torch
from torch import nn

import bitmend
from support import bits, differences, snapshot, tensors


def words(views, random):
    for view in views:
        chosen = random.choice(min(view.size, 4096), min(view.size, 16), replace=False)
        view[chosen] ^= random.integers(1, np.iinfo(view.dtype).max, len(chosen), view.dtype)


def flips(views, random):
    for view in views:
        chosen = random.choice(view.size, min(view.size, 8), replace=False)
        view[chosen] ^= (1 << random.integers(0, 8 * view.itemsize, len(chosen))).astype(view.dtype)


def line(views, random):
    view = views[random.integers(len(views))]
    view[:4096] ^= view.dtype.type(1 << int(random.integers(2, 8 * view.itemsize - 1)))


def pages(views, random):
    for view in views:
        start = random.integers(max(1, view.nbytes // 4096)) * 4096
        page = view.view(np.uint8)[start : start + 4096]
        page[:] = random.integers(0, 256, len(page), np.uint8)


def everything(views, random):
    for view in views:
        view.view(np.uint8)[:] = random.integers(0, 256, view.nbytes, np.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("damage", [words, flips, line, pages, everything])
@pytest.mark.parametrize("on_update", ["error", "reseal"])
def test_a_fault_in_many_tensors_is_repaired(dtype, damage, on_update):
    model, random = nn.Module(), np.random.default_rng(0)
    for number, count in enumerate(10 * [1, 8, 64, 64, 256, 1000, 20_000]):
        values = torch.randn(count) * (20 if dtype == torch.int8 else 0.05)
        model.register_buffer(f"t{number}", values.to(dtype))
    kept, guard = snapshot(model), bitmend.protect(model, backup=True, on_update=on_update)
    for _ in range(20):
        damage([bits(tensor).reshape(-1) for tensor in tensors(model).values()], random)
        assert differences(model, kept)
        guard.scan()
        assert not differences(model, kept)
