"""Healing from a checkpoint or from the guard's own copy, and reloads under a seal."""

import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import bitmend
from bitmend import _native
from support import Net, bits, cloned_state, differences, flip, python, snapshot, tensors

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about files")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def file(net, tmp_path):
    save_file(net.state_dict(), path := tmp_path / "m.safetensors")
    return path


def overwrite(model, byte=None):
    random = np.random.default_rng(0)
    for tensor in tensors(model).values():
        view = bits(tensor)
        noise = (
            random.integers(0, 256, view.nbytes, np.uint8)
            if byte is None
            else np.full(view.nbytes, byte, np.uint8)
        )
        view[...] = noise.view(view.dtype).reshape(view.shape)


def assert_heals(model, call, damage=overwrite):
    kept, wanted = snapshot(model), call()
    damage(model)
    assert differences(model, kept)
    assert torch.equal(call(), wanted) and not differences(model, kept)


def lines(caplog, kind):
    return [record.message for record in caplog.records if getattr(record, "kind", "") == kind]


def rot(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4] = b"\xff\x00\xff\x00"
    path.write_bytes(data)


@pytest.mark.parametrize("saved_as", ["safetensors", "pt", "channels_last.pt"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_renamed_tied_and_converted_model_heals(
    net, x, saved_as, dtype, layout, tmp_path, caplog
):
    path = tmp_path / f"m.{saved_as}"
    if "channels_last" in saved_as:
        net.to(memory_format=torch.channels_last)
    state = {f"net/{len(name)}/{name[::-1]}": value for name, value in net.state_dict().items()}
    (save_file if saved_as == "safetensors" else torch.save)(state, path)
    net.to(dtype, memory_format=layout)
    net.tied = net.fc.weight
    guard = bitmend.protect(net, backup=path)
    assert not caplog.records
    assert_heals(net, lambda: net(x.to(dtype)))
    assert "backup" in {event.tier for _, event in guard.history} and guard.health.state == "ok"


def test_what_the_file_cannot_supply_is_named_at_once(net, x, file, caplog):
    net.conv.weight.mul_(2)
    net.register_buffer("table", torch.randn(9), persistent=False)
    guard = bitmend.protect(net, backup=file)
    (line,) = lines(caplog, "backup")
    assert "2 tensors: conv.weight, table" in line
    assert guard.health.state == "degraded" and "conv.weight" in guard.health.reason
    assert_heals(net, lambda: net(x), lambda model: overwrite(model.fc))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (rot, "other values"),
        (lambda path: save_file(Net().state_dict(), path), "other values"),
        (lambda path: save_file({"other": torch.ones(3)}, path), "has no fc"),
        (lambda path: os.truncate(path, 100_000), "m.safetensors"),
        (os.unlink, "No such file"),
    ],
)
def test_a_spoilt_file_is_an_error_and_never_a_wrong_write(net, x, file, spoil, said):
    kept, guard = snapshot(net), bitmend.protect(net, backup=file)
    # More than the parity could add to what the file supplies.
    spoil(file)
    if spoil is rot:
        data = bytearray(file.read_bytes())
        data[20_000::4096] = bytes(len(data[20_000::4096]))
        file.write_bytes(data)
    bits(net.fc.weight)[...] = 0x41414141
    with pytest.raises(bitmend.IntegrityError, match=f"the backup cannot supply it .*{said}"):
        net(x)
    now = bits(net.fc.weight)
    assert ((now == 0x41414141) | (now == kept["fc.weight"])).all()
    assert guard.health.state == "failed"


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"backup": "nowhere.safetensors"}, OSError, "nowhere"),
        ({"backup": __file__}, OSError, "test_backup"),
        ({"backup": 1}, TypeError, "backup"),
        ({"backup": True, "policy": "zscore"}, ValueError, "exact"),
        ({"retire": "yes"}, TypeError, "retire"),
    ],
)
def test_bad_options_are_refused(net, options, error, said):
    with pytest.raises(error, match=said):
        bitmend.protect(net, **options)
    assert "forward" not in vars(net)


@linux_only
def test_the_own_copy_has_no_name_and_follows_updates(net, x, tmp_path, monkeypatch):
    def open_files():
        links = (path.resolve() for path in Path("/proc/self/fd").iterdir())
        return [link for link in links if tmp_path in link.parents]

    monkeypatch.setenv("BITMEND_BACKUP_DIR", str(tmp_path))
    with bitmend.protect(net, backup=True):
        assert len(open_files()) == 1 and not list(tmp_path.iterdir())
        for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float32):
            net.to(dtype).load_state_dict(Net().state_dict())
            assert_heals(net, lambda: net(x.to(dtype)))  # noqa: B023
    assert not open_files()


@linux_only
def test_a_folder_in_memory_is_warned_of_and_a_full_disk_is_an_error(net, monkeypatch, caplog):
    monkeypatch.setenv("BITMEND_BACKUP_DIR", "/dev/shm")
    bitmend.protect(net, backup=True)
    assert "in memory" in lines(caplog, "backup")[0]
    monkeypatch.delenv("BITMEND_BACKUP_DIR")
    said = python("""
        import resource, bitmend
        from support import Net
        net = Net().eval()
        guard = bitmend.protect(net, backup=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        net.double()
        print(guard.health)
        try:
            bitmend.protect(Net().eval(), backup=True)
        except OSError as error:
            print(error)
    """)
    assert "degraded" in said and said.count("cannot write the backup") == 2


@pytest.fixture
def seal(file):
    assert _native.main(["bitmend", "seal", str(file)]) == 0
    return f"{file}.bitmend"


@pytest.mark.parametrize("assign", [False, True])
def test_a_reload_of_a_rotten_checkpoint_is_repaired(net, x, file, seal, assign):
    kept, guard = snapshot(net), bitmend.protect(net, seal=seal)
    bits(net.fc.weight)[...] = 0x41414141
    with pytest.raises(bitmend.IntegrityError):
        net(x)
    rot(file)
    rotten = {name: value.clone() for name, value in load_file(file).items()}
    flip(rotten["conv.weight"], 5, bit=22)
    assert not np.array_equal(bits(rotten["fc.weight"]), kept["fc.weight"])
    net.load_state_dict(rotten, assign=assign)
    assert not differences(net, kept) and guard.scan().clean


def test_a_reload_that_is_rotten_beyond_repair_raises(net, x, seal):
    state = cloned_state(net)
    bitmend.protect(net, seal=seal)
    bits(state["fc.weight"])[20:220] = 0
    for call in (lambda: net.load_state_dict(state), lambda: net(x)):
        with pytest.raises(bitmend.IntegrityError):
            call()


@pytest.mark.parametrize("changed", ["", "fc.bias"])
def test_another_checkpoint_loads_and_the_seal_is_said_not_to_apply(net, x, seal, changed, caplog):
    bitmend.protect(net, seal=seal)
    net.load_state_dict(cloned_state(net))
    assert not caplog.records
    other = Net().eval()
    other.load_state_dict(
        {k: v for k, v in net.state_dict().items() if not k.startswith(changed)}, False
    )
    net.load_state_dict(other.state_dict())
    assert torch.equal(net(x), other(x)) and not differences(net, snapshot(other))
    assert "no longer applies" in lines(caplog, "seal")[0]


def test_rows_that_were_trained_again_are_no_rot_but_a_flip_beside_them_is(net, seal):
    state = cloned_state(net)
    bitmend.protect(net, seal=seal)
    state["fc.weight"][101] = state["fc.weight"][7]
    wanted = {name: bits(value).copy() for name, value in state.items()}
    flip(state["conv.weight"])
    net.load_state_dict(state)
    assert not differences(net, wanted)


def test_the_file_serves_again_after_a_rollback(net, file):
    state, guard = cloned_state(net), bitmend.protect(net, backup=file)
    net.load_state_dict(state | {"fc.bias": torch.randn(256)})
    assert guard.health.state == "degraded"
    net.load_state_dict(state)
    assert guard.health.state == "ok"


def resnet50():
    model = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)
    return model, "timm/resnet50.a1_in1k", torch.randn(1, 3, 64, 64)


def smollm2():
    name, models = "HuggingFaceTB/SmolLM2-135M", pytest.importorskip("transformers")
    return models.AutoModelForCausalLM.from_pretrained(name), name, torch.tensor([[504, 3575, 282]])


@pytest.mark.models
@pytest.mark.parametrize("load", [resnet50, smollm2])
def test_real_models_come_back_bit_for_bit(load, caplog):
    model, name, inputs = load()
    path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    caplog.set_level(logging.CRITICAL, "bitmend")
    # The loader maps the file, which must not be written through.
    for tensor in model.eval().parameters():
        tensor.data = tensor.data.clone()
    # No checkpoint holds SmolLM2's two rotary tables, which are small enough for the parity.
    with bitmend.protect(model, backup=path):
        for damage in (
            lambda model: bitmend.inject(model, "pages=40", 0),
            lambda model: bitmend.inject(model, "burst=2MiB", 0),
            overwrite,
        ):
            assert_heals(model, lambda: model(inputs)[0], damage)
