"""Runs the trials that activations.rs replays on torchvision's ResNet-18, with no short cut."""

import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file

folder = Path(sys.argv[1])
trials = json.loads((folder / "trials.json").read_text())
images = torch.from_numpy(np.load(folder / "images.npy"))
model, ranges = torchvision.models.resnet18().eval(), {}


def bits(tensor):
    return tensor.numpy().view(np.uint32)


def strike(name, calls, flips, clamp, _, __, output):
    call = calls[name]
    calls[name] += 1
    for flip in flips:
        if (flip["layer"], flip["call"]) == (name, call):
            own = bits(output[flip["input"]])
            own[np.unravel_index(flip["index"], own.shape)] ^= np.uint32(1 << flip["bit"])
    if clamp is None:
        low, high = ranges.get(name, (np.inf, -np.inf))
        ranges[name] = min(low, output.min().item()), max(high, output.max().item())
    elif clamp:
        output.masked_fill_(output.isnan(), 0).clamp_(*ranges[name])


@torch.no_grad()
def classes(changes, flips, clamp):
    model.load_state_dict(load_file(trials["weights"]))
    for change in changes:
        bits(model.state_dict()[change["tensor"]]).flat[change["index"]] = change["new_bits"]
    calls = Counter()
    layers = [(name, layer) for name, layer in model.named_modules() if not [*layer.children()]]
    hooks = [m.register_forward_hook(partial(strike, n, calls, flips, clamp)) for n, m in layers]
    logits = model(images)
    for hook in hooks:
        hook.remove()
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


clean = classes([], [], None)
assert list(ranges) == trials["layers"]
for replay in trials["replays"]:
    for record in replay["results"]:
        changes = [] if record["policy"] == "exact" else replay["changes"]
        clamp = record["policy"] == "clamp-activations"
        changed = (classes(changes, replay["activations"], clamp) != clean).tolist()
        assert record["changed"] == sum(changed), (record, changed)
        if "activation_sites" in record:
            assert [site[2] for site in record["activation_sites"]] == changed, (record, changed)
