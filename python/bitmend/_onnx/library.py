"""Where ONNX Runtime's shared library is. The command needs this too, and does without NumPy."""

import importlib.util
import os


def find() -> str | None:
    """ORT_DYLIB_PATH, or else the folder of this Python's `onnxruntime`, which is not imported."""
    if named := os.environ.get("ORT_DYLIB_PATH"):
        return named
    spec = importlib.util.find_spec("onnxruntime")
    return next(iter(spec.submodule_search_locations or []), None) if spec else None
