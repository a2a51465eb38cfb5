"""A short run of `benches/faults.py`: faults that look like updates are still taken for faults."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from support import tensors

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benches/faults.py")))


def small_model(form):
    """Its tensors lie end to end from the start of a page, so that a seed repeats each fault."""
    torch.manual_seed(0)
    widths = [(3, 16), (16, 64), (64, 128), (128, 128), (128, 200)]
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(*w, 3), nn.BatchNorm2d(w[1])) for w in widths))
    model(torch.randn(4, 3, 16, 16))
    model = bench.in_int8(model) if form == torch.int8 else model.to(form)
    memory = np.zeros(4 << 20, np.uint8)
    start = -memory.ctypes.data % (8 * bench.PAGE)
    for tensor in tensors(model).values():
        place = torch.from_numpy(memory[start : start + tensor.nbytes])
        tensor.data = place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        start += tensor.nbytes + -tensor.nbytes % 64
    return model


FORMS = pytest.mark.parametrize(
    "form", [torch.float32, torch.bfloat16, torch.float16, torch.int8], ids=str
)


@FORMS
def test_no_fault_is_sealed_and_none_that_cuts_a_tensor_is_refused(form):
    counts = bench.trials(small_model(form), count=4, seed=0)
    assert {outcome for _, outcome in counts} <= {"repaired", "refused"}, counts


@FORMS
def test_a_backup_heals_misaddressed_pages_and_a_dead_chip(form):
    counts = bench.heals(small_model(form), count=2, seed=0, pages=40)
    assert {outcome for _, outcome in counts} == {"repaired"}, counts
