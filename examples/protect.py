"""Corrupts one weight of a torchvision ResNet-50 by hand, without a guard and then with one.

pip install torchvision safetensors huggingface_hub
python examples/protect.py
"""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet50

import bitmend


def flip(weight: torch.Tensor, index: int) -> None:
    """Flips the highest exponent bit of one value, behind torch's back, as faulty memory does."""
    weight.data.view(-1).view(torch.int32)[index] ^= 1 << 30


def main() -> None:
    model = resnet50().eval().requires_grad_(False)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")))
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    clean = model(images)

    def show(label: str) -> torch.Tensor:
        logits = model(images)
        weight = model.conv1.weight.view(-1)[17]
        print(f"{label:10} conv1.weight[17] = {weight:<10.3g} largest logit = {logits.max():.3g}")
        return logits

    show("clean")
    flip(model.conv1.weight, 17)
    assert not torch.equal(show("unguarded"), clean)
    flip(model.conv1.weight, 17)

    guard = bitmend.protect(model, on_event=print)
    flip(model.conv1.weight, 17)
    assert torch.equal(show("guarded"), clean)
    print(guard.stats)


if __name__ == "__main__":
    main()
