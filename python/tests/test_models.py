"""Real, trained models from torchvision, timm and transformers."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import bitmend
from support import bits, differences, flip, snapshot, tensors

pytestmark = pytest.mark.models


def torchvision_resnet50():
    model = pytest.importorskip("torchvision.models").resnet50()
    # torchvision's layers have the same names as timm's.
    model.load_state_dict(load(timm_resnet50).state_dict())
    return model


def timm_resnet50():
    return pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)


def dinov2():
    return pytest.importorskip("transformers").AutoModel.from_pretrained("facebook/dinov2-small")


def distilgpt2():
    models = pytest.importorskip("transformers").AutoModelForCausalLM
    return models.from_pretrained("distilbert/distilgpt2")


@functools.cache
def load(make):
    return make().eval().requires_grad_(False)


PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])


def answer(model, dtype):
    if hasattr(model, "lm_head"):
        return model(PROMPT).logits
    # Small, because a CPU is slow in half precision.
    images = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    output = model(images.to(dtype))
    return getattr(output, "last_hidden_state", output)


def flip_at_random(model, large=500):
    """Flips any bit of one element in each tensor, and of more all over. Returns the elements."""
    random, all_tensors = np.random.default_rng(1), tensors(model)
    sizes = np.array([tensor.numel() for tensor in all_tensors.values()])
    counts = 1 + random.multinomial(large, sizes / sizes.sum())
    hit = set()
    for (name, tensor), count in zip(all_tensors.items(), counts, strict=True):
        for index in set(random.integers(tensor.numel(), size=count).tolist()):
            flip(tensor, index, int(random.integers(8 * tensor.element_size())))
            hit.add((name, index))
    return hit


@pytest.mark.filterwarnings("error:bitmend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [torchvision_resnet50, timm_resnet50, dinov2, distilgpt2])
def test_clean_weights_are_untouched_and_damage_is_undone_bit_for_bit(make, dtype):
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this torch cannot run f16 on a CPU")
    model, events = copy.deepcopy(load(make)).to(dtype), []
    kept, expected = snapshot(model), answer(model, dtype)
    assert expected.isfinite().all()
    with bitmend.protect(model, on_event=events.append) as guard:
        assert guard.scan().clean and not differences(model, kept)
        assert guard.coverage.protected_bytes == sum(array.nbytes for array in kept.values())

        hit = flip_at_random(model)
        assert torch.equal(answer(model, dtype), expected)
        assert not differences(model, kept)
        assert sorted((event.tensor, event.index) for event in events) == sorted(hit)

        largest = max(model.parameters(), key=torch.numel)
        bits(largest).reshape(-1).view(np.uint8)[12345 : 12345 + 65536] = 0
        assert guard.scan().repaired > 0 and not differences(model, kept)


@pytest.mark.parametrize("make", [timm_resnet50, dinov2, distilgpt2])
def test_zscore_leaves_legitimate_outliers_alone(make):
    model = load(make)
    kept, largest = snapshot(model), max(model.parameters(), key=torch.numel)
    with bitmend.protect(model, policy="zscore") as guard:
        assert guard.scan().clean
        flip(largest, 1234)
        assert guard.scan().approximate == 1
    assert not differences(model, kept)


def test_int8_weights():
    model = nn.Identity()
    for name, weight in load(timm_resnet50).named_parameters():
        if weight.dim() > 1:
            scale = weight.abs().max() / 127
            model.register_buffer(name.replace(".", "_"), (weight / scale).round().to(torch.int8))
    kept, guard = snapshot(model), bitmend.protect(model)
    assert guard.scan().clean and {tensor.dtype for tensor in guard.coverage.tensors} == {"i8"}
    hit = flip_at_random(model)
    assert {(event.tensor, event.index) for event in guard.scan().events} == hit
    assert not differences(model, kept)


def test_generate_is_one_call():
    model = load(distilgpt2)
    options = {"max_new_tokens": 4, "pad_token_id": 0, "attention_mask": torch.ones_like(PROMPT)}
    expected = model.generate(PROMPT, **options)
    with bitmend.protect(model) as guard:
        flip(model.transformer.wte.weight, 318 * 768)
        assert torch.equal(model.generate(PROMPT, **options), expected)
    assert (guard.stats.scans, guard.stats.repaired) == (2, 1)


def test_timms_forward_features_is_guarded():
    model, images = load(timm_resnet50), torch.randn(1, 3, 64, 64)
    expected = model.forward_features(images)
    with bitmend.protect(model) as guard:
        flip(model.bn1.weight, 5)
        assert torch.equal(model.forward_features(images), expected)
    assert (guard.stats.scans, guard.stats.repaired) == (2, 1)
