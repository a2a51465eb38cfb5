"""`protect(model, seal=...)`: what was loaded is checked against what was shipped."""

import pytest
import torch
from safetensors.torch import load_model, save_file, save_model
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


TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}


def save_pretrained(model, folder):
    # A new model has many equal tensors of zeros and ones, which a trained one has not.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    assert _native.main(["bitmend", "seal", "--all", str(folder)]) == 0


def test_a_repaired_folder_loads_and_its_renamed_tensors_are_found(tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(**TINY, num_attention_heads=4, image_size=32)
    folder, out = tmp_path / "vit", tmp_path / "out"
    save_pretrained(transformers.ViTForImageClassification(config), folder)
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace('layers": 2', 'layers": 0'))
    assert transformers.AutoConfig.from_pretrained(folder).num_hidden_layers == 0

    assert _native.main(["bitmend", "verify", str(folder)]) == 1
    assert _native.main(["bitmend", "verify", str(folder), "--repair", "-o", str(out)]) == 0
    model = transformers.ViTForImageClassification.from_pretrained(out)
    assert model.config.num_hidden_layers == 2

    kept = snapshot(model)
    for parameter in model.parameters():
        flip(parameter, 1)
    assert bitmend.protect(model, seal=folder).stats.repaired == len(kept)
    assert differences(model, kept) == []
    assert "unchecked" not in caplog.text


def test_experts_that_the_loader_fuses_are_named_as_unchecked(tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        **TINY, vocab_size=64, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4
    )
    save_pretrained(transformers.MixtralForCausalLM(config), tmp_path)
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path)
    fused = [name for name, parameter in model.named_parameters() if parameter.dim() == 3]
    if not fused:
        pytest.skip("this transformers does not fuse experts")
    kept = snapshot(model)
    flip(model.lm_head.weight, 5)

    assert bitmend.protect(model, seal=tmp_path).stats.repaired == 1
    assert differences(model, kept) == []
    (warning,) = (record for record in caplog.records if "unchecked" in record.message)
    assert warning.levelname == "WARNING"
    assert all(name in warning.message for name in fused)


def test_a_new_head_is_lacking_and_not_ruined_and_a_second_seal_is_no_new_file(tmp_path):
    body, folder = torch.nn.Linear(64, 64), tmp_path
    sealed = torch.nn.ModuleDict({"body": body, "old": torch.nn.Linear(32, 32, bias=False)})
    save_file(sealed.state_dict(), folder / "model.safetensors")
    for command in (["seal", "--all"], ["seal"], ["verify"]):
        assert _native.main(["bitmend", *command, str(folder)]) == 0
    model = torch.nn.ModuleDict({"body": body, "new": torch.nn.Linear(32, 32, bias=False)})
    with pytest.raises(ValueError, match=r"new\.weight; `exclude`"):
        bitmend.protect(model, seal=folder)
