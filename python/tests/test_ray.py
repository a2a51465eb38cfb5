"""What can be tested of Ray without starting it."""

import sys
from unittest.mock import Mock

import pytest
import torch

from bitmend._campaign.job import Job


def test_an_unchecked_version_of_ray_is_not_started(request, monkeypatch):
    ray = Mock(__version__="2.999.0")
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(pytest.fail.Exception, match=r"Ray 2\.999\.0 was not started.*ray=="):
        request.getfixturevalue("local_ray")
    ray.init.assert_not_called()


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (["cuda:1"], {"cuda:1": "cuda:0", "cuda:3": "cpu", "cpu": "cpu"}),
        (["cuda:1", "cuda:3"], {"cuda:1": "cuda:0", "cuda:3": "cuda:1", "cpu": "cpu"}),
    ],
)
def test_a_worker_counts_the_models_gpus_from_zero(net, monkeypatch, gpus, expected):
    pytest.importorskip("ray")
    from bitmend._campaign import ray as _ray

    # torch notes each storage's device when saving, and moves it there when loading.
    devices = {net.conv.weight.data_ptr(): "cuda:1", net.fc.weight.data_ptr(): "cuda:3"}
    loaded = {}

    def restore(storage, device):
        loaded[storage.data_ptr()] = device
        return storage

    monkeypatch.setattr(
        torch.serialization, "location_tag", lambda storage: devices.get(storage.data_ptr(), "cpu")
    )
    monkeypatch.setattr(torch.serialization, "default_restore_location", restore)
    job = _ray._unpack(_ray._pack(Job(net, [], lambda a, b: a == b, {}, None)), gpus)
    copy = job.model
    weights = {"cuda:1": copy.conv.weight, "cuda:3": copy.fc.weight, "cpu": copy.bn.weight}
    assert {was: loaded[weight.data_ptr()] for was, weight in weights.items()} == expected
    assert torch.equal(copy.fc.weight, net.fc.weight) and job.compare(1, 1)
