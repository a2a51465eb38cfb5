"""Writes a folder for each config, with a model that measures how far its input is from the one
that timm or Transformers makes. The model's class k means that the worst pixel is k levels off."""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from timm.data import create_transform, resolve_data_config
from transformers import AutoImageProcessor

CLASSES = 256
MEAN, STD = [0.5, 0.4, 0.6], [0.25, 0.2, 0.3]
TIMM = {
    "center": {"input_size": [3, 32, 32], "crop_pct": 0.9},
    "center-tall": {"input_size": [3, 48, 31], "crop_pct": 0.875, "interpolation": "bilinear"},
    "center-padded": {"input_size": [3, 32, 32], "crop_pct": 1.15},
    "squash": {"input_size": [3, 32, 45], "crop_pct": 0.9, "crop_mode": "squash"},
    "border": {"input_size": [3, 32, 32], "crop_pct": 1.0, "crop_mode": "border"},
    "border-wide": {"input_size": [3, 30, 41], "crop_pct": 0.9, "crop_mode": "border"},
}
TRANSFORMERS = {
    "Bit": {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 29}},
    "CLIP": {"size": 26, "crop_size": 33, "do_center_crop": True},
    "DeiT": {"size": 39, "crop_size": 32, "do_rescale": False},
    "Beit": {"size": {"height": 30, "width": 40}, "crop_size": 20, "do_center_crop": False},
    "Siglip": {"size": {"height": 30, "width": 30}, "rescale_factor": 1 / 127.5},
    "MobileNetV2": {"size": 36, "crop_size": 32, "do_normalize": False},
    "Levit": {"size": 32, "crop_size": 32},
    "PoolFormer": {"size": 30, "crop_size": 32, "crop_pct": 0.8},
    "ConvNext": {"size": 384, "crop_pct": 0.875},
    # Like google/vit-base-patch16-224, this one names no class, and its model's type decides.
    "vit": {"size": 32},
}


class Distance(torch.nn.Module):
    def __init__(self, expected, level):
        super().__init__()
        self.expected = torch.nn.Parameter(expected)
        self.level = torch.nn.Parameter(level)
        self.classes = torch.nn.Parameter(torch.arange(CLASSES).float()[None])

    def forward(self, x):
        worst = ((x - self.expected).abs() / self.level).flatten(1).amax(1).min()
        return -(self.classes - worst).abs()


def save_onnx(model, sides, path):
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        distance (float[1, 3, {sides}] x) => (float[1, {CLASSES}] y) {{
            difference = Sub(x, expected)
            size = Abs(difference)
            levels = Div(size, level)
            each = ReduceMax<axes = [1, 2, 3], keepdims = 0>(levels)
            worst = ReduceMin(each)
            offsets = Sub(classes, worst)
            distances = Abs(offsets)
            y = Neg(distances)
        }}""")
    for name, tensor in model.state_dict().items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    onnx.save(graph, path)


def save(folder, transform):
    expected = torch.stack([transform(image) for image in images])
    black, white = (transform(Image.new("RGB", (64, 64), colour)) for colour in ["black", "white"])
    model = Distance(expected, (white - black).amax((1, 2), keepdim=True) / 255)
    torch.jit.trace(model, expected[:1]).save(folder / "model.pt")
    # A model's file may fix the size, or leave it to the config.
    sides = "{}, {}".format(*expected.shape[2:]) if "-" in folder.name else "height, width"
    save_onnx(model, sides, folder / "model.onnx")


def write(file, config):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(config))


root = Path(sys.argv[1])
(root / "library").write_text(os.path.dirname(onnxruntime.__file__))
# Coarse noise, in which a shift by one pixel is tens of levels.
noise = np.random.default_rng(0).integers(50, 200, (4, 14, 14, 3), np.uint8)
sizes = [(97, 61), (53, 88), (150, 47), (23, 20)]
images = [Image.fromarray(pixels).resize(size) for pixels, size in zip(noise, sizes, strict=True)]
for number, image in enumerate(images):
    image.save(root / f"{number}.png")

for name, settings in TIMM.items():
    folder, config = root / "models" / name, settings | {"mean": MEAN, "std": STD}
    write(folder / "config.json", {"pretrained_cfg": config})
    save(folder, create_transform(**resolve_data_config(pretrained_cfg=config)))

for name, settings in TRANSFORMERS.items():
    folder, config = root / "models" / name, settings | {"image_mean": MEAN, "image_std": STD}
    if name.islower():
        write(folder / "config.json", {"model_type": name})
    else:
        config["image_processor_type"] = f"{name}ImageProcessor"
    write(folder / "preprocessor_config.json", config)
    processor = AutoImageProcessor.from_pretrained(folder)
    save(folder, lambda image, run=processor: run(image, return_tensors="pt").pixel_values[0])
