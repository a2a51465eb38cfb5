"""The adapter for ONNX Runtime."""
