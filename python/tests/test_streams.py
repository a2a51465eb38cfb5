"""The binding's side of CUDA, as far as it can be tested without a GPU.

Stand-ins show what the core and the package ask of each other. test_cuda.py has the real thing.
"""

import threading
from types import SimpleNamespace

import pytest
import torch

import bitmend
from bitmend._torch.adapter import Adapter
from support import seal_region


class Core:
    """As the core behaves for a GPU: `begin` only queues the scan, and `finish` has the verdict."""

    def __init__(self, calls):
        self.calls, self.verdict = calls, None

    def begin(self):
        self.calls.append("begin")
        return SimpleNamespace(epoch=None)

    def finish(self, pending):
        self.calls.append("finish")
        if self.verdict:
            raise self.verdict

    def may_retry(self, tries):
        return False

    def take_news(self, with_events):
        return None


@pytest.fixture
def core(net, monkeypatch):
    guard, calls = bitmend.protect(net), []
    monkeypatch.setattr(guard, "_core", Core(calls))
    net.conv.register_forward_pre_hook(lambda *_: calls.append("forward"))
    return guard._core


def test_the_wait_comes_after_the_forward(net, x, core):
    net(x)
    assert core.calls == ["begin", "forward", "finish"]


def test_each_device_gets_the_calling_threads_stream(net, monkeypatch):
    def stream(ordinal):
        return threading.get_ident() + ordinal

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream, raising=False)
    guard = bitmend.protect(net)
    adapter, found = Adapter(guard._model, guard._settings), []
    other = threading.Thread(target=lambda: found.append(adapter.stream(3)))
    other.start()
    other.join()
    assert [adapter.stream(0), *found] == [threading.get_ident(), other.ident + 3]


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
        seal_region(memory.data_ptr(), 4, ordinal=99)
