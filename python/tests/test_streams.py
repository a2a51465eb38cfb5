"""The binding's side of CUDA that needs no driver. test_cuda.py has the rest."""

import threading

import pytest
import torch

import bitmend
from bitmend._torch.adapter import Adapter
from support import seal_region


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


def test_a_device_that_is_not_there_is_an_error_and_never_the_cpu():
    memory = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"(?i)cuda"):
        seal_region(memory.data_ptr(), 4, ordinal=99)
