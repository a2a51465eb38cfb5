"""Tells which engine a model belongs to, without importing any."""

import sys


def is_onnx(model: object) -> bool:
    """True for a session of `bitmend.onnx` or its recipe, and False if torch has to judge it."""
    onnx = sys.modules.get("bitmend._onnx.engine")
    if onnx and isinstance(getattr(model, "_recipe", model), onnx.Recipe):
        return True
    # Nothing is a module before torch has been imported.
    if not sys.modules.get("torch") or type(model).__module__.startswith("onnxruntime."):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"expected a torch.nn.Module or a bitmend.onnx.InferenceSession, not {kind}"
        )
    return False
