"""The binding's side of CUDA, as far as it can be tested without a GPU.

A stand-in for the core shows what the binding asks of it. test_cuda.py has the real thing.
"""

import threading
from types import SimpleNamespace

import pytest
import torch

import bitmend
from bitmend import _native
from bitmend._memory import Region
from bitmend._options import Options


class Core:
    """As the core behaves for a GPU: `begin` only queues the scan, and `finish` has the verdict."""

    def __init__(self, calls):
        self.calls, self.verdict = calls, None

    def begin(self, streams):
        self.calls.append(streams)
        return SimpleNamespace(writes=None)

    def finish(self, pending):
        self.calls.append("finish")
        if self.verdict:
            raise self.verdict

    def take_news(self):
        return [], ()


@pytest.fixture
def core(net, monkeypatch):
    guard, calls = bitmend.protect(net), []
    monkeypatch.setattr(guard, "_core", Core(calls))
    guard._attachment().census.devices = [0, 3]

    def stream(ordinal):
        return threading.get_ident() + ordinal

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream, raising=False)
    net.conv.register_forward_pre_hook(lambda *_: calls.append("forward"))
    return guard._core


def test_each_device_gets_the_calling_threads_stream_and_the_wait_comes_last(net, x, core):
    other = threading.Thread(target=net, args=[x])
    other.start()
    other.join()
    net(x)
    assert core.calls == [
        call
        for thread in (other.ident, threading.get_ident())
        for call in ([(0, thread), (3, thread + 3)], "forward", "finish")
    ]


def test_a_late_verdict_replaces_the_answer_or_the_forwards_own_error(net, x, core):
    core.verdict = bitmend.IntegrityError("ran on damage", retryable=True)
    with pytest.raises(bitmend.IntegrityError):
        net(x)
    with pytest.raises(bitmend.IntegrityError) as caught:
        net(x[:, :1])
    assert "channels" in str(caught.value.__context__)


def test_autocast_casts_again_while_the_verdict_is_unknown(net, x, core):
    with torch.autocast("cpu", torch.bfloat16):
        assert net(x).any()
        net.fc.weight.data.zero_(), net.fc.bias.data.zero_()
        assert not net(x).any()


def test_a_device_that_is_not_there_is_an_error_and_never_the_cpu():
    memory = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"(?i)cuda"):
        _native.Guard([Region("w", memory.data_ptr(), ((4, 1),), "f32", 99)], Options(), [])
