"""The real models that the ONNX benchmark and proof use, made once into a folder.

python benches/onnx_models.py FOLDER
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAMES = ("resnet50", "resnet50-int8", "minilm")


def inputs(name: str, batch: int, seed: int = 0) -> dict[str, NDArray[np.generic]]:
    """Random images, or random sentences of 128 tokens."""
    random = np.random.default_rng(seed)
    if name != "minilm":
        return {"images": random.standard_normal((batch, 3, 224, 224), dtype=np.float32)}
    tokens = random.integers(1000, 30000, (batch, 128))
    ones = np.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": ones - 1}


def model(name: str, folder: Path) -> Path:
    """The model's file, which is made if the folder lacks it."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished.onnx")
        {"resnet50": _export, "resnet50-int8": _quantize, "minilm": _download}[name](unfinished)
        unfinished.rename(path)
    return path


def _export(path: Path) -> None:
    import timm
    import torch

    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    torch.onnx.export(
        resnet,
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
    )


def _quantize(path: Path) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = (inputs("resnet50", 1, seed) for seed in range(4))

        def get_next(self) -> dict[str, NDArray[np.generic]] | None:
            return next(self.batches, None)

    quantization.quantize_static(
        model("resnet50", path.parent),
        path,
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )


def _download(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


if __name__ == "__main__":
    for name in NAMES:
        print(model(name, Path(sys.argv[1])))
