"""Threads serve while bits flip at random moments. benches/soak.py does the same for ResNet-50."""

import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

_spec = importlib.util.spec_from_file_location(
    "soak", Path(__file__).parents[2] / "benches/soak.py"
)
soak = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(soak)

FLIPS = 8


def run(threads, **options):
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.Tanh())))
    return soak.soak(model.eval(), torch.randn(64, 128), threads, FLIPS, 0.002, seed=0, **options)


@pytest.mark.parametrize("threads", [1, 64])
def test_no_answer_is_wrong_unless_the_check_is_off(threads):
    counts = run(threads)
    assert counts["wrong"] == 0 and counts["right"] >= FLIPS and counts["repaired"] == FLIPS
    # Whether a flip lands in a forward is up to the scheduler.
    assert any(run(threads, recheck=False)["wrong"] for _ in range(50))
