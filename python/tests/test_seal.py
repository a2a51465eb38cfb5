"""`protect(model, seal=...)`: what was loaded is checked against what was shipped."""

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

import bitmend
from bitmend import _native
from support import Net, differences, flip, ruin, snapshot


def sealed(path):
    assert _native.main(["bitmend", "seal", str(path)]) == 0
    return path.with_name(path.name + ".bitmend")


@pytest.fixture
def seal(net, tmp_path):
    save_model(net, tmp_path / "net.safetensors")
    return sealed(tmp_path / "net.safetensors")


@pytest.mark.parametrize("saved", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("loaded", [torch.contiguous_format, torch.channels_last])
def test_damage_from_before_protect_is_repaired_in_any_layout(net, tmp_path, saved, loaded):
    kept, events = snapshot(net), []
    state = nn.DataParallel(net.to(memory_format=saved)).state_dict()
    torch.save({"state_dict": state, "epoch": 9}, tmp_path / "last.pt")
    seal = sealed(tmp_path / "last.pt")
    net.to(memory_format=loaded)
    flip(net.conv.weight, 100, bit=0)
    flip(net.bn.num_batches_tracked[None], bit=3)
    net.fc.weight.data.view(-1)[1000:17_384] = 0

    guard = bitmend.protect(net, seal=seal, on_event=events.append)

    assert differences(net, kept) == []
    assert guard.stats.repaired == len(events) == 2 + 16_384
    assert (events[0].tensor, events[0].index) == ("conv.weight", 100)
    assert guard.scan().clean


def test_a_seal_of_another_model_or_dtype_is_refused(net, seal):
    for model, cause in [
        (Net(), "another model: the names and shapes fit"),
        (nn.Linear(3, 3), "another model"),
        (net.half(), "another dtype: conv.weight is f16"),
    ]:
        kept = snapshot(model)
        with pytest.raises(ValueError, match=cause):
            bitmend.protect(model, seal=str(seal))
        assert differences(model, kept) == []
        assert "forward" not in vars(model)
    with pytest.raises(OSError, match="not a seal"):
        bitmend.protect(net, seal=seal.with_suffix(""))
    with pytest.raises(TypeError, match="seal takes a path"):
        bitmend.protect(net, seal=True)


def test_damage_beyond_repair_names_the_tensor(tmp_path):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    save_model(model, tmp_path / "model")
    ruin(model[2].weight)
    with pytest.raises(bitmend.IntegrityError, match=r"2\.weight"):
        bitmend.protect(model, seal=sealed(tmp_path / "model"))


def test_tied_weights_and_unsaved_buffers_need_not_be_in_the_file(tmp_path):
    def language_model():
        model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))
        model[1].weight = model[0].weight
        model[0].register_buffer("positions", torch.arange(9), persistent=False)
        return model

    save_model(language_model(), tmp_path / "model")
    model = language_model()
    load_model(model, tmp_path / "model")
    kept = snapshot(model)
    flip(model[1].weight, 17)
    guard = bitmend.protect(model, seal=sealed(tmp_path / "model"))
    assert (differences(model, kept), guard.stats.repaired) == ([], 1)
    assert "0.positions" in [tensor.name for tensor in guard.coverage.tensors]


def test_an_update_is_not_checked_until_protect_is_called_again(net, seal, x):
    kept = snapshot(net)
    guard = bitmend.protect(net, seal=seal)
    with guard.updating():
        flip(net.fc.bias, 3, bit=0)
    net(x)
    assert differences(net, kept) == ["fc.bias"]
    assert bitmend.protect(net, seal=seal) is guard
    assert differences(net, kept) == []
