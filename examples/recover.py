"""A service's loop: log what the guard repairs, and reload the weights when it cannot.

pip install torchvision
python examples/recover.py
"""

import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torchvision.models import resnet18

import bitmend

logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
model = resnet18().eval().requires_grad_(False)
folder = tempfile.TemporaryDirectory()
checkpoint = Path(folder.name, "model.pt")
torch.save(model.state_dict(), checkpoint)

guard = bitmend.protect(model, recheck=True, scrub_rate=10e6)


def answer(images: Tensor) -> Tensor:
    try:
        return model(images)
    except bitmend.IntegrityError as error:
        if not error.retryable:
            model.load_state_dict(torch.load(checkpoint, weights_only=True))
        return model(images)


images = torch.randn(1, 3, 224, 224)
clean = answer(images)
for fault in ["flips=3", "burst=1MiB"]:
    bitmend.inject(model, fault)
    assert torch.equal(answer(images), clean)
print(guard.stats)
folder.cleanup()
