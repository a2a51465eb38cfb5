"""Fills the fuzzers' corpus, from a folder of small PyTorch checkpoints and by hand."""

import json
import sys
import zipfile
from pathlib import Path

samples, corpus = map(Path, sys.argv[1:])


def seed(target: str, name: str, content: bytes) -> None:
    (corpus / target).mkdir(parents=True, exist_ok=True)
    (corpus / target / name).write_bytes(content)


for path in filter(zipfile.is_zipfile, samples.iterdir()):
    if path.stat().st_size <= 8192:
        seed("checkpoint", path.name, path.read_bytes())
    archive = zipfile.ZipFile(path)
    pickle = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    seed("pickle", path.name, pickle[:8192])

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
