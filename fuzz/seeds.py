"""Fills the fuzzers' corpus, from a folder of small checkpoints and by hand."""

import json
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx

samples, corpus = map(Path, sys.argv[1:])


def seed(target: str, name: str, content: bytes) -> None:
    (corpus / target).mkdir(parents=True, exist_ok=True)
    (corpus / target / name).write_bytes(content)


for path in filter(zipfile.is_zipfile, samples.iterdir()):
    if path.stat().st_size <= 8192:
        seed("checkpoint", path.name, path.read_bytes())
    archive = zipfile.ZipFile(path)
    for name in archive.namelist():
        if name.endswith("/data.pkl"):
            seed("pickle", path.name, archive.read(name)[:8192])
        elif name.endswith("_weights_config.json"):
            table = json.loads(archive.read(name))
            table["config"] = dict(list(table["config"].items())[:2])
            seed("exported", path.name, json.dumps(table).encode())

# These three targets put the start of the file before their input.
seed("legacy", "plain", (samples / "legacy.pt").read_bytes()[15:])
for number, path in enumerate(samples.rglob("m.onnx")):
    model = onnx.load(path, load_external_data=False)
    kept = [tensor for tensor in model.graph.initializer if tensor.ByteSize() < 2000]
    del model.graph.initializer[:]
    model.graph.initializer.extend(kept)
    seed("onnx", str(number), model.SerializeToString()[2:])
writer = gguf.GGUFWriter(samples / "small.gguf", "llama")
writer.add_custom_alignment(8)
writer.add_array("nested", [["a", "b"], [1.5]])
writer.add_tensor("plain", np.ones((2, 3), np.float32))
writer.add_tensor("blocks", np.ones((2, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
seed("gguf", "small", (samples / "small.gguf").read_bytes()[8:])

header = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "b": {"dtype": "F4", "shape": [8], "data_offsets": [24, 28]},
}
text = json.dumps(header).encode()
seed("checkpoint", "safetensors", len(text).to_bytes(8, "little") + text + bytes(28))
seed("checkpoint", "index", json.dumps({"weight_map": {"a": "1.safetensors"}}).encode())

# The seal target also reads its input as a count of tiles, an index's table, and verbatim bytes.
table = {
    "files": [{"name": "a", "spans": 2}],
    "spans": [{"len": 3}, {"len": 200, "sum": 5}, {"len": 20000, "sum": 6}],
    "tensors": [{"name": "w", "dtype": "f32", "shape": [5, 10], "strides": [1, 5], "span": 1}],
}
seed("seal", "table", b"\3" + json.dumps(table).encode() + b"\0ab")
for path in (Path(__file__).parent.parent / "tests").rglob("*.bitmend"):
    seed("seal", path.name, path.read_bytes())
