"""Tells which engine a model belongs to, without importing any."""

import sys

NO_TORCH = "this needs PyTorch: install bitmend[torch]. For ONNX Runtime, use bitmend.onnx"


def is_onnx(model: object) -> bool:
    """True for a session of `bitmend.onnx` or its recipe, and False if torch has to judge it."""
    onnx = sys.modules.get("bitmend.onnx")
    if onnx and isinstance(model, (onnx.InferenceSession, onnx.Recipe)):
        return True
    # Nothing is a module before torch has been imported.
    if not sys.modules.get("torch") or type(model).__module__.startswith("onnxruntime."):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise TypeError(f"expected a torch.nn.Module or a bitmend.onnx.InferenceSession, not {kind}")
    return False
