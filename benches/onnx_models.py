"""The real models that the ONNX benchmark and proof use, made once into a folder.

python benches/onnx_models.py FOLDER [NAME...]
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAMES = ("resnet50", "resnet50-int8", "minilm")
SMALL = ("chain-2mb", "silero-vad")
LARGE = ("chain-1gb", "chain-1gb-apart")
"""The second has its weights as external data."""


def inputs(name: str, batch: int, seed: int = 0) -> dict[str, NDArray[np.generic]]:
    """Random images, random sentences of 128 tokens, or noise."""
    random = np.random.default_rng(seed)
    if name == "silero-vad":
        sound, state = random.standard_normal((batch, 576), np.float32), np.zeros((2, batch, 128))
        return {"input": sound, "state": state.astype(np.float32), "sr": np.array(16000)}
    if name.startswith("chain"):
        return {"x0": random.standard_normal((batch, 90 if name in SMALL else 2048), np.float32)}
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
        makers = {"resnet50": _export, "resnet50-int8": _quantize, "minilm": _download}
        (makers | {"silero-vad": _silero}).get(name, _chain)(unfinished)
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


def _silero(path: Path) -> None:
    package = Path(importlib.util.find_spec("silero_vad").origin).parent
    shutil.copyfile(package / "data/silero_vad.onnx", path)


def _chain(path: Path) -> None:
    """64 square matrices."""
    import onnx
    from onnx import helper

    name, random = path.name.split(".")[0], np.random.default_rng(0)
    side = inputs(name, 1)["x0"].shape[1]
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(64)]
    kind = onnx.TensorProto.FLOAT, ["batch", side]
    ports = [[helper.make_tensor_value_info(port, *kind)] for port in ("x0", "x64")]
    opsets = [helper.make_opsetid("", 17)]
    proto = helper.make_model(helper.make_graph(nodes, name, *ports), opset_imports=opsets)
    proto.ir_version = 8
    for n in range(64):
        values = random.standard_normal((side, side), np.float32) * side**-0.5
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, f"w{n}"))
    onnx.save(proto, path, save_as_external_data=name.endswith("apart"), location=f"{name}.data")


if __name__ == "__main__":
    for name in sys.argv[2:] or NAMES:
        print(model(name, Path(sys.argv[1])))
