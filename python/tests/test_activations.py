"""Faults in activations, against PyTorchFI and against hooks that NumPy flips bits in."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import bitmend
from bitmend._campaign import activations as _activations
from forms import library
from support import bits, differences, flip, snapshot


@pytest.fixture
def drawn(monkeypatch):
    """The flips of each forward that had any."""
    seen, striking = [], _activations.Layers.striking

    def spy(self, flips, size, clamp):
        seen.extend([list(flips)] if flips else [])
        return striking(self, flips, size, clamp)

    monkeypatch.setattr(_activations.Layers, "striking", spy)
    return seen


def run(model, x, fault, policies="off", **options):
    """The records, and the output of each faulty forward."""
    outputs = []

    def compare(clean, faulty):
        outputs.append(faulty)
        return clean.argmax(1) == faulty.argmax(1)

    def same_as_clean(output):
        return np.array_equal(bits(output), bits(outputs[0]))

    result = bitmend.campaign(model, [x], fault, policies, compare=compare, **options)
    # The first two calls check that the clean model agrees with itself.
    assert same_as_clean(outputs[1])
    return result, outputs[2:]


def by_hand(model, x, flips, ranges=None):
    def strike(name):
        def hook(_, __, output):
            output = output.clone()
            for one in flips:
                if one.layer == name:
                    flip(output[one.row], one.element, one.bit)
            return output if ranges is None else clamped(output, *ranges[name])

        return hook

    hooks = [layer.register_forward_hook(strike(name)) for name, layer in model.named_children()]
    with torch.no_grad():
        output = model(x)
    for hook in hooks:
        hook.remove()
    return output


def clamped(output, low, high):
    return torch.where(output.isnan(), 0, output).clamp(low, high)


def test_the_same_sites_and_values_give_pytorchfis_outputs(drawn):
    core = library("pytorchfi.core")
    model, x = library("torchvision.models").resnet18().eval(), torch.randn(4, 3, 32, 32)
    kinds = [nn.Conv2d, nn.Linear]
    layers = {name: m for name, m in model.named_modules() if type(m) in kinds}
    clean = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, y, name=name: clean.update({name: y.clone()}))
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        unstruck = model(x)
    for hook in hooks:
        hook.remove()

    chosen = "layers=*conv*|*downsample.0|fc"
    faults = [f"activations=1,bits=23-31,{chosen}", "activations=1,bits=30,layers=fc"]
    result, ours = run(model, x, faults, trials=6)
    assert result.manifest["coverage"]["activations"]["chosen"] == len(layers) == 21

    injector = core.fault_injection(model, len(x), [3, 32, 32], kinds, use_cuda=False)
    for flips, output in zip(drawn, ours, strict=True):
        assert [one.row for one in flips] == [0, 1, 2, 3]
        sites, values = [], []
        for one in flips:
            part = clean[one.layer][one.row].clone()
            flip(part, one.element, one.bit)
            place = [int(at) for at in np.unravel_index(one.element, part.shape)]
            # PyTorchFI numbers layers in the order in which they run.
            sites.append([list(clean).index(one.layer), *place, None, None][:4])
            values.append(part.reshape(-1)[one.element].item())
        columns = zip(["layer_num", "dim1", "dim2", "dim3"], zip(*sites, strict=True), strict=True)
        struck = injector.declare_neuron_fi(
            batch=[0, 1, 2, 3], value=values, **{key: list(column) for key, column in columns}
        )
        with torch.no_grad():
            torch.testing.assert_close(output, struck(x), rtol=0, atol=0, equal_nan=True)
    assert sum(not torch.equal(output, unstruck) for output in ours) > len(ours) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_input_gets_its_own_flips_and_is_judged_alone(net, drawn, dtype):
    net, x = net.to(dtype), torch.randn(6, 3, 8, 8, dtype=dtype)
    result, outputs = run(net, x, "activations=3,bits=exponent", trials=8)
    clean = net(x).argmax(1)
    for record, flips, output in zip(result.records, drawn, outputs, strict=True):
        assert [one.row for one in flips] == sorted([*range(6)] * 3)
        assert np.array_equal(bits(output), bits(by_hand(net, x, flips)))
        assert record["changed"] == (output.argmax(1) != clean).sum()
        assert (record["flips"], record["activation_flips"]) == (0, 18)
    assert any(0 < record["changed"] < 6 for record in result.records)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


def test_sites_depend_on_the_seed_and_not_on_the_batches(net):
    x = torch.randn(6, 3, 8, 8)

    def sites(batches, seed=0):
        result = bitmend.campaign(net, batches, "activations=1", "off", trials=5, seed=seed)
        return [[site[:2] for site in record["activation_sites"]] for record in result.records]

    assert sites([x]) == sites(x.split(4)) == sites(x.split(1)) != sites([x], seed=1)


def test_exact_misses_them_and_the_results_say_so(net):
    x = torch.randn(8, 3, 8, 8)
    result = bitmend.campaign(net, [x], "activations=1,bits=30", ["off", "exact"], trials=10)
    off, exact = result.results
    assert exact["silent"] == off["silent"] > 0 == exact["corrected"]
    assert exact["silent_per_image"] == off["silent_per_image"]
    assert "`exact` cannot see a fault in an activation" in str(result)


def test_a_trial_can_strike_weights_and_activations_together(net, drawn):
    x, kept = torch.randn(6, 3, 8, 8), snapshot(net)
    fault = "flips=20,bits=27,activations=1,bits=30"
    result, outputs = run(net, x, fault, ["off", "exact"], trials=4)
    assert not differences(net, kept)
    for record, flips, output in zip(result.records, drawn, outputs, strict=True):
        assert {one.bit for one in flips} == {30} and record["outcome"] != "corrected"
        repaired = by_hand(net, x, flips)
        with bitmend.inject(net, "flips=20,bits=27", record["seed"]):
            damaged = by_hand(net, x, flips)
        assert not np.array_equal(bits(repaired), bits(damaged))
        expected = damaged if record["policy"] == "off" else repaired
        assert np.array_equal(bits(output), bits(expected))


def test_clamping_holds_each_layer_to_its_clean_range(net, drawn):
    x, ranges = torch.randn(8, 3, 8, 8), {}
    hooks = [
        layer.register_forward_hook(lambda _, __, y, name=name: ranges.update({name: y.aminmax()}))
        for name, layer in net.named_children()
    ]
    with torch.no_grad():
        net(x)
    for hook in hooks:
        hook.remove()
    fault = "activations=1,bits=30,layers=conv"
    result, outputs = run(net, x, fault, ["off", "clamp-activations"], trials=10)
    for flips, output in list(zip(drawn, outputs, strict=True))[1::2]:
        assert torch.equal(output, by_hand(net, x, flips, ranges))
    off, clamp = (row["silent_per_image"]["value"] for row in result.results)
    assert clamp < off


def test_layers_each_ranks_the_layers(net, tmp_path):
    x, fault = torch.randn(8, 3, 8, 8), "activations=1,bits=30,layers=each"
    result = bitmend.campaign(net, [x], fault, "off", trials=10, output=tmp_path)
    names = [row["fault"].rpartition("=")[2] for row in result.results]
    assert names == ["conv", "bn", "fc"] and "layers, by their outputs" in str(result)
    layers = json.loads((tmp_path / "manifest.json").read_text())["coverage"]["activations"]
    assert (layers["bytes_per_input"], layers["share"]) == (4 * (2 * 8 * 6 * 6 + 256), 1)


class Tokens(nn.Module):
    """Its layer sees a row for each token, and none for each input."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 5)

    def forward(self, x):
        return self.mix(x.reshape(-1, 4)).reshape(len(x), -1)


def test_outputs_without_a_row_for_each_input_are_struck_one_input_at_a_time(drawn):
    result = bitmend.campaign(Tokens().eval(), [torch.randn(3, 2, 4)], "activations=10", "off")
    assert result.manifest["coverage"]["activations"]["bytes_per_input"] == 4 * 2 * 5
    assert {one.element for flips in drawn for one in flips} == set(range(10))
    assert len(drawn) == 3 * len(result.records)


def test_one_inputs_error_does_not_hide_anothers_wrong_answer(net):
    def check(_, __, logits):
        if logits[0].abs().max() > 1e6:
            raise ArithmeticError("the first input's scores overflow")

    net.register_forward_hook(check)
    fault = "activations=1,bits=30,layers=fc"
    records = bitmend.campaign(net, [torch.randn(8, 3, 8, 8)], fault, "off", trials=10).records
    failed = [record for record in records if record["error"]]
    assert failed and all("ArithmeticError" in record["error"] for record in failed)
    assert any(record["outcome"] == "silent" for record in failed)


def test_what_cannot_be_struck_is_refused(net, x):
    for model, fault, cause in [
        (net, "activations=1,layers=nothing", "no layer matches"),
        (net, "activations=1,tensors=fc.weight", "for faults in weights"),
        (net, "activations=100000", "have only"),
        (nn.Sequential(torch.compile(net, backend="eager")).eval(), "activations=1", "is compiled"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bitmend.campaign(model, [x], fault, "off", trials=1)
