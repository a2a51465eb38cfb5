"""Tells which engine a model belongs to, without importing any."""

import sys


def is_onnx(model: object) -> bool:
    """True for a guarded ONNX Runtime session or its recipe, and False if torch has to judge it."""
    if create := sys.modules.get("bitmend._onnx.create"):
        native = getattr(model, "_sess", None)
        if isinstance(model, create.Recipe) or isinstance(native, create.NativeSession):
            return True
        if guard := getattr(model, "_bitmend_guard", None) if native else None:
            raise ValueError(f"the session {' '.join(guard.coverage.skipped.values())}")
    # Nothing is a module before torch has been imported.
    if not sys.modules.get("torch") or type(model).__module__.startswith("onnxruntime."):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"expected a torch.nn.Module or a bitmend.onnx.InferenceSession, not {kind}"
        )
    return False
