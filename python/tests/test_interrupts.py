"""Ctrl-C at any moment comes out as it is, and leaves the model serving."""

import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from support import cloned_state, flip

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
X = torch.ones(256)


class Counting(nn.Sequential):
    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


def update(model, guard, _state):
    with guard.updating():
        model.calls.add_(1)


WORK = {
    "forward": lambda model, *_: model(X),
    "submodule": lambda model, *_: model[1](X),
    "to": lambda model, *_: model.to("cpu"),
    "updating": update,
    "load": lambda model, _, state: model.load_state_dict(state),
    "reseal": lambda _, guard, __: guard.reseal(),
    "state_dict": lambda model, *_: model.state_dict(),
}


@pytest.fixture
def _timer_interrupts():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    # An interrupt inside torch's own `no_grad` can leave it on.
    torch.set_grad_enabled(True)


@pytest.mark.usefixtures("_timer_interrupts")
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
@pytest.mark.parametrize("times", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_an_interrupt_at_a_random_moment(work, times, monkeypatch):
    model = Counting(*(nn.Linear(256, 256) for _ in range(3))).eval().requires_grad_(False)
    model.register_buffer("calls", torch.zeros(4))
    clean, state, guard = model(X), cloned_state(model), bitmend.protect(model)
    chance, start = random.Random(0), time.perf_counter()
    work(model, guard, state)
    longest, caught = 2 * (time.perf_counter() - start), []
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: pytest.fail(str(lost)))
    for turn in range(times):
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, longest))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                work(model, guard, state)
            time.sleep(5)
            pytest.fail("the interrupt was swallowed")
        except KeyboardInterrupt as interrupt:
            # As an interactive session keeps it, with all its frames.
            caught = [interrupt]
        assert guard.health.state != "failed", (caught, guard.health)
        flip(model[1].weight, turn)
        assert torch.equal(model.state_dict()["1.weight"], state["1.weight"])
        flip(model[2].weight, turn)
        assert torch.equal(model(X), clean) and not torch._C._len_torch_function_stack()
        pool = ThreadPoolExecutor(1)
        pool.submit(update, model, guard, state).result(timeout=60)
        pool.shutdown()
