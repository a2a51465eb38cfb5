"""Quantized, sharded and frozen models, and the truth about what cannot be guarded."""

import copy
import io
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import bitmend
import forms
from forms import library, memory_of, prove, raw, same, scatter
from support import flip, freeze, python, save_script, script, trace

pytestmark = pytest.mark.filterwarnings("error:bitmend")

QUANTIZERS = [
    *(forms.torchao, forms.torchao_dynamic, forms.quanto, forms.quanto_float8),
    *(forms.bnb8, forms.bnb4, forms.bnb4_nested),
]
X = torch.linspace(-1, 1, 1024).reshape(2, 512)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 32)).eval()


def names(guard):
    return {tensor.name for tensor in guard.coverage.tensors}


@pytest.mark.parametrize("quantize", QUANTIZERS)
def test_each_part_of_a_quantized_weight_is_guarded(quantize):
    model = quantize(mlp())
    model(X)
    memory = memory_of(model[0])
    damages = {name: partial(scatter, tensor) for name, tensor in memory.items()}
    coverage = prove(model, lambda: model(X), damages)
    assert coverage.share == 1
    assert {f"0.{name}" for name in memory} <= {tensor.name for tensor in coverage.tensors}


@pytest.mark.parametrize("quantize", QUANTIZERS)
def test_inject_reaches_all_that_the_guard_does(quantize):
    model = quantize(mlp())
    clean, guard = model(X), bitmend.protect(model)
    for name in names(guard):
        assert bitmend.inject(model, f"at={name}[0],bits=0").flipped_bits == 1
        assert guard.scan().repaired == 1
    assert same(model(X), clean)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("quantize", [forms.bnb8, forms.bnb4, forms.quanto])
def test_a_first_forward_may_rearrange_the_weights_in_any_thread(quantize, mode):
    model = quantize(copy.deepcopy(original := mlp()))
    clean = quantize(original)(X)
    guard = bitmend.protect(model)
    with ThreadPoolExecutor(1) as pool:
        serve = mode()(model.__call__)
        for scale in (1, 1, 20):
            pool.submit(serve, scale * X).result()
        for tensor in memory_of(model[0]).values():
            scatter(tensor)
        assert same(pool.submit(serve, X).result(), clean)
    assert guard.stats.repaired and guard.health.state == "ok"


@pytest.mark.parametrize("quantize", [forms.torchao, forms.quanto, forms.bnb8, forms.bnb4])
def test_saving_copying_and_moving_are_no_faults(quantize):
    model, guard = (model := quantize(mlp())), bitmend.protect(model)
    twin = quantize(mlp())
    model(X)
    model.state_dict()
    clean = model.to("cpu")(X)
    assert guard.stats.repaired == 0
    guard.detach()
    assert vars(model).keys() == vars(twin).keys() and same(model(X), clean)


@pytest.mark.parametrize("quantize", [forms.torchao, forms.quanto, forms.bnb8])
def test_a_quantized_state_dict_is_an_update(quantize):
    model, other = quantize(mlp()), quantize(mlp())
    guard = bitmend.protect(model)
    model.load_state_dict(copy.deepcopy(other.state_dict()))
    assert same(model(X), other(X)) and guard.stats.repaired == 0
    scatter(list(memory_of(model[0]).values())[-1])
    assert same(model(X), other(X))


@pytest.mark.parametrize("on_update", ["error", "reseal"])
@pytest.mark.parametrize("write", ["wrapper", "leaf", "new leaf", "hidden"])
def test_a_write_to_a_quantized_weight_is_never_undone(write, on_update):
    model, other = forms.torchao(mlp()), forms.torchao(mlp())
    guard, weight = bitmend.protect(model, on_update=on_update), model[0].weight
    if write == "wrapper":
        weight.copy_(other[0].weight)
    elif write == "leaf":
        weight.scale[3] *= 2
    elif write == "new leaf":
        weight.scale = weight.scale * 2
    else:
        weight.data.copy_(other[0].weight)
    written = {name: raw(tensor).tobytes() for name, tensor in memory_of(model[0]).items()}
    if on_update == "error":
        with pytest.raises(bitmend.WeightsChanged, match=r"0\.weight\."):
            model(X)
        guard.accept()
    model(X)
    assert written == {name: raw(t).tobytes() for name, t in memory_of(model[0]).items()}


def test_a_model_may_be_quantized_in_an_update():
    model, guard = (model := mlp()), bitmend.protect(model)
    with guard.updating():
        forms.torchao(model)
    clean = model(X)
    scatter(model[0].weight.qdata)
    assert same(model(X), clean)


@pytest.mark.parametrize("convert", [forms.torchao, forms.quanto, forms.bnb8, forms.bnb4])
def test_a_backup_heals_all_of_a_quantized_model(convert):
    def ruined(backup):
        model = convert(mlp())
        guard = bitmend.protect(model, backup=backup)
        clean = model(X)
        for tensor in memory_of(model[0]).values():
            raw(tensor)[:] = 0x41
        return same(model(X), clean) and guard.health.state == "ok"

    with pytest.raises(bitmend.IntegrityError):
        ruined(backup=False)
    assert ruined(backup=True)


def test_a_seal_need_not_have_the_parts_of_a_quantized_weight(tmp_path):
    model, path = forms.torchao(mlp()), tmp_path / "m.safetensors"
    save_file({name: p.data for name, p in model.named_parameters() if "bias" in name}, path)
    python("import bitmend, sys; bitmend._native.main(['bitmend', 'seal', sys.argv[1]])", path)
    coverage, text = warning_of(model, seal=f"{path}.bitmend")
    assert coverage.share == 1 and "'0.weight.qdata' and its like are not checked" in text


@pytest.mark.parametrize("quantize", [forms.torchao, forms.bnb4])
def test_a_pattern_for_a_weight_selects_its_parts(quantize):
    model = quantize(mlp())
    guard = bitmend.protect(model, exclude="0.weight")
    assert {name for name in names(guard) if name.startswith("0.")} == {"0.bias"}
    assert guard.coverage.share == 1
    assert all(name.startswith("2.") for name in names(bitmend.protect(model, include="2.weight")))


class OwnInt8(nn.Module):
    """Quantized by no library, and with scratch space that it writes to without a record."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (512, 512), dtype=torch.int8))
        self.codes.step = torch.rand(512)
        self.scale, self.helper = torch.rand(512), types.SimpleNamespace(zero=[torch.rand(512)])
        self.sum, self.last_scale = torch.zeros(8), torch.zeros(1)

    def forward(self, x):
        self.sum.data[0] += 1
        self.last_scale.data[0] = x.max()
        return x @ (self.codes * self.codes.step * self.scale - self.helper.zero[0])


def test_scales_are_found_in_any_layer_and_scratch_space_is_left_alone():
    model = OwnInt8()
    scales = {"step": model.codes.step, "scale": model.scale, "zero": model.helper.zero[0]}
    coverage = prove(model, lambda: model(X), {n: partial(scatter, t) for n, t in scales.items()})
    assert coverage.skipped.keys() == {"sum", "last_scale"} and model.sum[0] == 7


class Doubled(torch.Tensor):
    """Twice the values of its leaf. It counts its uses where torch records no write."""

    @staticmethod
    def __new__(cls, half):
        self = torch.Tensor._make_wrapper_subclass(cls, half.shape)
        self.half_, self.count = half, torch.zeros(1)
        return self

    def __tensor_flatten__(self):
        return ["half_", "count"], None

    @classmethod
    def __torch_dispatch__(cls, function, _, args, kwargs=None):
        def values(tensor):
            tensor.count += 1
            return 2 * tensor.half_

        return function(*(values(a) if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def test_any_subclass_is_opened_even_inside_another():
    model = nn.Identity()
    model.register_buffer("w", Doubled(Doubled(leaf := torch.randn(512, 512))))
    coverage = prove(model, lambda: model(X) @ model.w, {"leaf": partial(scatter, leaf)})
    assert [tensor.name for tensor in coverage.tensors] == ["w.half_.half_"]
    assert model.w.count == 3 and "w.count" in coverage.skipped


def test_a_compiled_quantized_model():
    model = forms.torchao(mlp())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    damages = {name: partial(scatter, tensor) for name, tensor in memory_of(model[0]).items()}
    prove(compiled, lambda: compiled(X), damages)


def test_the_scales_of_torchs_own_quantized_tensors():
    model, scales, zeros = nn.Identity(), torch.rand(512).double(), torch.zeros(512).long()
    model.register_buffer("w", torch.quantize_per_channel(X.t(), scales, zeros, 0, torch.qint8))
    damages = {"scales": partial(scatter, model.w.q_per_channel_scales())}
    prove(model, lambda: model(model.w).dequantize(), damages)


def test_the_local_shard_of_a_dtensor():
    parallel = library("torch.distributed.tensor.parallel")
    with forms.one_rank() as mesh:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(mlp(), mesh, plan, src_data_rank=None)
        shard = model[0].weight.to_local()
        assert prove(model, lambda: model(X) + 0, {"shard": partial(scatter, shard)}).share == 1
        guard = bitmend.protect(model)
        model[0].weight.mul_(2)
        with pytest.raises(bitmend.WeightsChanged, match=r"0\.weight\._local_tensor"):
            guard.scan()


def test_a_fully_sharded_model_serves():
    fsdp, model = library("torch.distributed.fsdp"), mlp()
    clean = model(X)
    with forms.one_rank() as mesh:
        for module in (model[0], model[2], model):
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
        guard = bitmend.protect(model)
        assert same(model(X), clean) and guard.coverage.share == 1
        scatter(model[0].weight.to_local())
        assert same(model(X), clean) and guard.stats.repaired


def reloaded(model):
    save_script(forms.frozen(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [forms.frozen, reloaded, forms.optimized, lambda model: nn.Sequential(forms.frozen(model))],
)
def test_each_constant_of_a_frozen_module_is_guarded(net, x, convert):
    model = convert(net)
    for _ in range(3):  # TorchScript optimises the graph again after its first runs.
        clean = model(x)
    with bitmend.protect(model, backup=True) as guard:
        guarded, largest = names(guard), max(guard.coverage.tensors, key=lambda t: t.count)
        assert guard.coverage.protected_bytes >= net.fc.weight.nbytes + net.conv.weight.nbytes
        bitmend.inject(model, f"wipe=250000,tensors={largest.name}")
        assert same(model(x), clean)
    prove(model, lambda: model(x), forms.injections(model, guarded))


def test_a_frozen_module_may_keep_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(512, 8)
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return self.fc(x) + self.calls.add_(1)

    model = freeze(scripted := script(Counting().eval()))
    bitmend.protect(model)
    first = model(X)
    flip(scripted.fc.bias)
    assert torch.allclose(model(X), first + 1)


def warning_of(model, **options):
    with pytest.warns(UserWarning, match="bitmend") as caught:
        guard = bitmend.protect(model, **options)
    (text,) = [str(w.message) for w in caught if "bitmend" in str(w.message)]
    return guard.coverage, text


@pytest.mark.skipif(not hasattr(torch.ao, "quantization"), reason="this torch has none")
@pytest.mark.parametrize("convert", [lambda model: model, script, lambda m: freeze(script(m))])
def test_packed_weights_are_counted_and_a_route_is_named(convert):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = convert(torch.ao.quantization.quantize_dynamic(mlp().append(nn.LayerNorm(32))))
    coverage, text = warning_of(model)
    assert coverage.share == pytest.approx(256 / (256 + 544 * (512 + 4)))
    assert "only 0.0%" in text and "torchao" in text and "bitmend.onnx" in text
    with pytest.raises(ValueError, match=r"min_coverage is 0\.9.*torchao"):
        bitmend.protect(model, min_coverage=0.9)


def test_zscore_does_not_claim_integer_weights():
    coverage, text = warning_of(forms.torchao(mlp()), policy="zscore")
    assert coverage.share < 0.03 and "'0.weight.qdata'" in text and "policy `exact`" in text


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.fc, self.held = nn.Linear(512, 512, bias=False), held

    def forward(self, x):
        return self.fc(x)


@pytest.mark.parametrize(
    "held",
    [
        torch.ones(512, 512),
        {"a": [torch.ones(512, 512)]},
        [nn.Linear(512, 512, bias=False)],
        types.SimpleNamespace(w=torch.ones(512, 512)),
    ],
)
def test_weights_that_were_never_registered_are_counted(held):
    coverage, text = warning_of(model := Holder(held))
    assert coverage.share == 0.5 and "only 50.0%" in text and "register it" in text
    assert bitmend.protect(model, exclude="held*").coverage.share == 1


def test_views_and_derived_weights_are_not_counted():
    model = Holder(None)
    model.held = model.fc.weight.data[:300]
    library("torch.nn.utils.prune").random_unstructured(model.fc, "weight", 0.5)
    assert bitmend.protect(nn.Sequential(model, nn.LSTM(64, 64))).coverage.share == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantize", [lambda model: model, forms.bnb8])
def test_no_attribute_is_an_obstacle(quantize):
    model, loop = quantize(mlp()), []
    loop += [loop, weakref.proxy(nn.ReLU())]
    model[0].odd = types.SimpleNamespace(scale=weakref.proxy(nn.ReLU()), parent=model, loop=loop)
    model[0].more = {(1, 2): torch.eye(2).to_sparse(), None: torch.ones(2, device="meta")}
    model[0].nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    model[0].vocabulary = {str(n): n for n in range(50_000)}
    clean, guard = model(X), bitmend.protect(model)
    assert same(model(X), clean) and guard.coverage.share == 1


def test_a_campaign_strikes_quantized_weights():
    model = forms.torchao(mlp())
    faults, batches = ["flips=8,bits=30,tensors=*.scale"], [(X, model(X).argmax(1))]
    off, exact = bitmend.campaign(model, batches, faults, ["off", "exact"], trials=4).results
    assert off["silent"] > 0 and exact["corrected"] == 4


def test_constants_of_a_trace_are_counted():
    model = Holder(torch.ones(512, 512))
    model.forward = lambda x: model.fc(x) @ model.held
    coverage, text = warning_of(trace(nn.Sequential(model), X))
    assert coverage.share == 0.5 and "tracing" in text


def test_another_engine_is_listed():
    onnx, runtime = library("onnx"), library("onnxruntime")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) {y = Relu(x)}'
    session = runtime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    coverage, text = warning_of(model := Holder([session]))
    assert "unknown share" in text and "bitmend.onnx" in coverage.skipped["held.0"]
    with pytest.raises(ValueError, match=r"'held\.0' is not guarded, and its size is not known"):
        bitmend.protect(model, min_coverage=0.5)
    with pytest.raises(TypeError, match=r"use bitmend\.onnx\.InferenceSession"):
        bitmend.protect(session)


def test_offloaded_weights_are_called_offloaded():
    model = mlp()
    clean = model(X)
    library("accelerate").cpu_offload(model[0], torch.device("cpu"))
    coverage, text = warning_of(model)
    assert "'0.weight' is not guarded: it is offloaded" in text
    assert coverage.share == pytest.approx(32 / 544)
    flip(model[2].bias)
    assert same(model(X), clean) and same(model(X), clean)


def test_a_pipeline_of_several_modules_is_told_apart():
    pipeline = types.SimpleNamespace(unet=mlp(), vae=mlp(), steps=3)
    with pytest.raises(TypeError, match=r"pass each of its modules: \.unet, \.vae"):
        bitmend.protect(pipeline)


def test_the_source_of_a_package_tells_what_it_writes():
    from bitmend._torch.aoti import uses_in

    lines = {
        "summed": ("cpp_fused_0((const float*)(@.data_ptr()), (float*)(buf0.data_ptr()));", "read"),
        "total": ("cpp_fused_1((const float*)(@.data_ptr()), (float*)(@.data_ptr()));", "written"),
        "mixer": ("AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(buf5, buf4, @));", "read"),
        "cache": ("AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(@, buf5, 0));", "written"),
        "aliased": ("auto buf6 = reinterpret_tensor_wrapper(@, 2, sizes, strides, 0L);", "unknown"),
    }
    head, body = "", "void AOTInductorModel::run_impl(\n"
    for index, (name, (line, _)) in enumerate(lines.items()):
        fields = {"name": f'"{name}"', "type": "ConstantType::Buffer", "original_fqn": f'"{name}"'}
        head += "".join(f"constants_info_[{index}].{k} = {v};\n" for k, v in fields.items())
        body += f"auto& {name} = constants_->at({index});\n{line.replace('@', name)}\n"
    assert uses_in(head + body) == {name: use for name, (_, use) in lines.items()}


def test_what_freezing_keeps_in_hidden_children_is_guarded():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(1, 2, 32)
    model = freeze(script(layer))
    wanted = model(x)
    flip(layer.self_attn.in_proj_weight, 70 * 32)
    assert not torch.equal(model(x), wanted)
    flip(layer.self_attn.in_proj_weight, 70 * 32)
    guard = bitmend.protect(model, min_coverage=1)
    flip(layer.self_attn.in_proj_weight, 70 * 32)
    assert torch.equal(model(x), wanted) and guard.stats.repaired == 1


def test_weights_in_a_numpy_array_count_against_the_coverage():
    model = nn.Linear(8, 8)
    model.table, model.view = torch.ones(72).numpy(), model.weight.detach().numpy()
    with pytest.warns(UserWarning, match="table"):
        assert bitmend.protect(model).coverage.share == 0.5
