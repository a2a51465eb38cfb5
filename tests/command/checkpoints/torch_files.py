"""Writes small checkpoints with torch into a folder, and torch's own view of them as JSON."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
from torch import nn


class Payload:
    """Makes a folder if it is ever unpickled."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, (str(folder / "executed"),)


def statistics(tensor: torch.Tensor) -> dict[str, object]:
    if tensor.dtype not in FLOATS or not tensor.numel():
        return {"median": None, "mad": None}
    values = tensor.detach().flatten()
    median = values.median()
    return {"median": median.item(), "mad": (values - median).abs().median().item()}


def save(name: str, saved: object, tensors: dict[str, torch.Tensor], **options: int) -> None:
    torch.save(saved, folder / name, **options)
    expected[name] = {key: statistics(tensor) for key, tensor in tensors.items()}


FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
folder = Path(sys.argv[1])
expected: dict[str, object] = {}
torch.manual_seed(0)

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
state = model.state_dict()
save("plain.pt", state, state)
save("protocol5.pth", state, state, pickle_protocol=5)
save("module.pt", model, state)
moments = {"state": {0: {"exp_avg": torch.randn(5)}}}
run = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": state, "optimizer": moments}
save("training.bin", run, {**state, "optimizer.state.0.exp_avg": moments["state"][0]["exp_avg"]})
save("payload.pt", {"w": state["0.bias"], "hook": Payload()}, {"w": state["0.bias"]})
torch.jit.script(model).save(str(folder / "script.pt"))
expected["script.pt"] = expected["plain.pt"]
save("legacy.pt", state, state, _use_new_zipfile_serialization=False)
program = torch.export.export(model.eval(), (torch.zeros(1, 3, 5, 5),))
torch.export.save(program, folder / "exported.pt2")
expected["exported.pt2"] = expected["plain.pt"]

others = (torch.int8, torch.int64, torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex128)
types = {str(dtype): (9 * torch.rand(7, 3)).to(dtype) for dtype in FLOATS + others}
types |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
types["parameter"] = nn.Parameter(torch.randn(4))
for dtype in (torch.qint8, torch.quint4x2, torch.quint2x4):
    types[str(dtype)] = torch.quantize_per_tensor(torch.rand(7, 3), 0.1, 0, dtype)
for dtype in (torch.bits8, torch.bits16, torch.bits1x8, torch.bits2x4, torch.bits4x2):
    types[str(dtype)] = torch.arange(12, dtype=torch.uint8).view(dtype)
save("types.pt", types, types)

base, tied = torch.randn(200, 300), torch.randn(50, 40)
views = {
    "channels_last": torch.randn(32, 16, 9, 9).contiguous(memory_format=torch.channels_last),
    "transposed": torch.randn(300, 200).t(),
    "left": base[:, :100],
    "row": base[7],
    "tied": tied,
    "tied_too": tied,
    "expanded": torch.randn(60).expand(3, 60),
}
save("views.pt", views, views)
save("legacy_views.pt", views, views, _use_new_zipfile_serialization=False)
for name, view in views.items():
    (folder / f"{name}.raw").write_bytes(view.contiguous().numpy().tobytes())

many = {f"encoder.layers.{i}.attention.output.dense.weight": torch.randn(40) for i in range(3000)}
torch.save(many, folder / "many.pt")
torch.save({"w": torch.zeros(1).expand(1 << 40)}, folder / "expanding.pt")

weights = torch.randn(64, 48).t()
weights[5, 7] = 1e36
torch.save({"w": weights}, folder / "saved_damaged.pt")

(folder / "expected.json").write_text(json.dumps(expected))
