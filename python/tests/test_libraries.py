"""What peft, accelerate, transformers and torch itself do to a protected model."""

import copy
import io
import logging
import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import bitmend
from support import bits, differences, flip, python, snapshot

X = torch.linspace(-1, 1, 1024).reshape(2, 512)
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def layers():
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 8)).eval()


def lora(model, targets=("0", "2")):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def assert_guarded(model, call):
    """A flip changes the weights, and the next call puts them back."""
    kept, wanted = snapshot(model), call()
    flip(max(model.parameters(), key=torch.numel), 1)
    assert differences(model, kept)
    assert torch.equal(call(), wanted) and not differences(model, kept)


def assert_kept_or_refused(model, guard, wanted, on_update):
    written = snapshot(model)
    if on_update == "error":
        with pytest.raises(bitmend.WeightsChanged):
            model(X)
        assert not differences(model, written)
        guard.accept()
    assert torch.allclose(model(X), wanted, atol=1e-4) and not differences(model, written)
    assert_guarded(model, lambda: model(X))


each_mode = pytest.mark.parametrize("on_update", ["error", "reseal"])


@each_mode
def test_a_merged_adapter_is_not_undone(on_update):
    model = lora(layers())
    wanted, guard = model(X), bitmend.protect(model, on_update=on_update)
    model.merge_adapter()
    assert_kept_or_refused(model, guard, wanted, on_update)


@each_mode
def test_a_swapped_adapter_is_the_one_that_serves(on_update, tmp_path):
    hotswap = pytest.importorskip("peft.utils.hotswap")
    base = layers()
    model, other = lora(copy.deepcopy(base)), lora(copy.deepcopy(base))
    other.save_pretrained(tmp_path)
    assert not torch.allclose(model(X), other(X), atol=1e-4)
    guard = bitmend.protect(model, on_update=on_update)
    hotswap.hotswap_adapter(model, str(tmp_path), "default", torch_device="cpu")
    assert_kept_or_refused(model, guard, other(X), on_update)


@each_mode
def test_an_average_kept_through_data_is_not_undone(on_update):
    model, other = layers(), layers()
    twin, guard = copy.deepcopy(model), bitmend.protect(model, on_update=on_update)
    for target in (model, twin):
        for mine, theirs in zip(target.parameters(), other.parameters(), strict=True):
            mine.data.copy_(0.999 * mine + 0.001 * theirs)
    assert_kept_or_refused(model, guard, twin(X), on_update)


def test_the_guard_goes_with_the_model_that_is_unloaded():
    wrapper = lora(layers())
    wanted, guard = wrapper(X), bitmend.protect(wrapper)
    model = wrapper.merge_and_unload()
    del wrapper
    assert torch.allclose(model(X), wanted, atol=1e-4)
    assert_guarded(model, lambda: model(X))
    assert bitmend.protect(model) is guard and guard.coverage.tensors[0].name == "0.weight"


@pytest.mark.parametrize("declared", [False, True])
def test_an_adapter_does_not_bless_the_ruined_layer_beneath_it(declared):
    model = layers()
    guard = bitmend.protect(model, on_update="reseal")
    bits(model[0].weight)[64:192] = 0x41414141
    with pytest.raises(bitmend.IntegrityError):
        model(X)
    if declared:
        with guard.updating():
            lora(model).merge_adapter()
    else:
        lora(model)
    with pytest.raises(bitmend.IntegrityError, match=r"0\.base_layer\.weight"):
        model(X)


@pytest.mark.parametrize("hooked_first", [False, True])
def test_the_guard_outlasts_accelerates_hooks(hooked_first):
    hooks, model = pytest.importorskip("accelerate.hooks"), layers()
    if hooked_first:
        hooks.add_hook_to_module(model, hooks.ModelHook())
    guard = bitmend.protect(model)
    for _ in range(2):
        hooks.add_hook_to_module(model, hooks.ModelHook())
        assert_guarded(model, lambda: model(X))
        hooks.remove_hook_from_module(model)
        assert_guarded(model, lambda: model.forward(X))
        assert_guarded(model, lambda: model(X))
    guard.detach()
    scans = guard.stats.scans
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))
    assert guard.stats.scans == scans


def test_a_forward_that_is_replaced_outright_is_guarded_again():
    """As `torch.cuda.make_graphed_callables` replaces it."""
    model = layers()
    bitmend.protect(model)
    model.forward = lambda x: model[2](model[0](x))
    assert_guarded(model, lambda: model(X))


def phi3():
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    sizes = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    return transformers.Phi3ForCausalLM(
        transformers.Phi3Config(**TINY, **sizes, rope_parameters=rope)
    )


def dynamic_rope():
    transformers = pytest.importorskip("transformers")
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    config = transformers.LlamaConfig(**TINY, max_position_embeddings=16, rope_parameters=rope)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("make", [phi3, dynamic_rope, lambda: nn.Embedding(64, 32, max_norm=1.0)])
@pytest.mark.parametrize("options", [{}, {"recheck": True, "backup": True}, {"policy": "zscore"}])
def test_a_model_that_writes_to_itself_serves_like_its_twin(make, options, caplog):
    model = make().eval()
    twin, guard = copy.deepcopy(model), bitmend.protect(model, **options)
    with caplog.at_level(logging.WARNING, "bitmend"):
        for count in (4, 4, 24, 30, 4):
            tokens = torch.arange(3, 3 + count)[None]
            assert torch.equal(model(tokens)[0], twin(tokens)[0])
    assert guard.stats.repaired == guard.stats.approximate == 0
    assert caplog.text.count("the guard follows that") == 1
    if "policy" not in options:
        assert_guarded(model, lambda: model(tokens)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prepare", ["prepare", "prepare_qat"])
def test_quantization_observers_are_left_to_observe(prepare):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(512, 8)).train()
    usual = {"prepare": "get_default_qconfig", "prepare_qat": "get_default_qat_qconfig"}[prepare]
    model.qconfig = getattr(quantization, usual)("x86")
    model, twin = (getattr(quantization, prepare)(model).eval() for _ in range(2))
    guard = bitmend.protect(model)
    assert all(torch.equal(model(X * scale), twin(X * scale)) for scale in (1, 3, 2))
    assert guard.stats.repaired == 0 and not differences(model, snapshot(twin))


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def pickled(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()


@pytest.mark.filterwarnings("ignore:bitmend")
@pytest.mark.parametrize("write", [saved, pickled, lambda m, _: copy.deepcopy(m).state_dict()])
def test_a_waiting_flip_is_not_copied(write, tmp_path):
    model = dynamic_rope().eval()
    kept = model.lm_head.weight.clone()
    bitmend.protect(model)
    flip(model.lm_head.weight)
    assert not torch.equal(model.lm_head.weight, kept)
    assert torch.equal(write(model, tmp_path)["lm_head.weight"], kept)


def test_a_waiting_flip_is_not_exported_and_lost_weights_are_not_copied():
    model = layers()
    wanted = model(X)
    bitmend.protect(model)
    flip(model[2].weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.equal(torch.export.export(model, (X,), strict=False).module()(X), wanted)
    bits(model[0].weight)[64:192] = 0x41414141
    with pytest.raises(bitmend.IntegrityError):
        copy.deepcopy(model)


def test_collectives_and_ddp_and_the_first_protect_imports_no_compiler(tmp_path):
    python(
        """
        import os, sys, torch, bitmend
        from torch import distributed as dist, nn
        from support import Net, differences, snapshot

        torch.set_num_threads(1)
        bitmend.protect(warm := Net().eval()), warm(torch.ones(1, 3, 8, 8))
        assert "torch._dynamo" not in sys.modules
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        child = os.fork()
        rank = int(child == 0)
        dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
        nets = [(torch.manual_seed(seed), Net().eval())[1] for seed in (0, rank)]
        source, net, x = *nets, torch.ones(1, 3, 8, 8)
        guard = bitmend.protect(net, on_update="reseal")
        for tensor in net.state_dict().values():
            dist.broadcast(tensor.data, 0)
        assert torch.equal(net(x), source(x)) and not differences(net, snapshot(source))

        ddp = nn.parallel.DistributedDataParallel(net)
        for protected in (net, ddp):
            guard = bitmend.protect(protected)
            assert all(torch.equal(ddp(x), source(x)) for _ in range(3))
        assert guard.stats.repaired == 0
        dist.barrier()
        if child == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        tmp_path,
    )


def test_a_transposed_tensor_is_noticed_and_probing_can_be_turned_off(monkeypatch):
    program = """
        import sys, torch, bitmend
        from bitmend._torch import fields as _fields
        model, x = torch.nn.Linear(8, 8), torch.ones(8)
        bitmend.protect(model)
        model.weight.data = model.weight.data.t()
        try:
            model(x)
        except bitmend.WeightsChanged as error:
            print(_fields.OFFSETS is None, error)
    """
    monkeypatch.setenv("BITMEND_PROBE_TORCH", "0")
    assert python(program).startswith("True weight has moved")
    model = nn.Linear(8, 8)
    bitmend.protect(model)
    model.weight.data = model.weight.data.t()
    with pytest.raises(bitmend.WeightsChanged, match="weight has moved"):
        model(torch.ones(8))
