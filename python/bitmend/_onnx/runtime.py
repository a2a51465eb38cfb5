"""ONNX Runtime's Python module, imported with its reports of usage switched off."""

import os

# The engine reads this as it loads, which is before its own switch can be called.
if not os.environ.get("ORT_DISABLE_TELEMETRY"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

try:
    import onnxruntime
    from onnxruntime.capi import _pybind_state as extension
except ModuleNotFoundError as error:
    raise ImportError("bitmend.onnx needs ONNX Runtime; install bitmend[onnx]") from error

__all__ = ["extension", "onnxruntime"]

if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23):
    raise ImportError(
        f"ONNX Runtime is version {onnxruntime.__version__}, which is too old for bitmend.onnx; "
        'run `pip install "onnxruntime>=1.23"`'
    )
