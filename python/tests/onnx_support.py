"""Small ONNX models, and plain ONNX Runtime to compare with. Nothing here needs torch."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import pytest

import bitmend
from bitmend._onnx.arrays import weights

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

node = onnx.helper.make_node
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def noise(*shape, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * scale


FEED = {"x": noise(2, 3, 8, 8)}
"""An input for `classifier`."""


def graph(nodes, inputs, outputs, initializers):
    """`inputs` and `outputs` give each name's type and shape."""
    ports = [
        [onnx.helper.make_tensor_value_info(name, *kind) for name, kind in side.items()]
        for side in (inputs, outputs)
    ]
    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in initializers.items()]
    return onnx.helper.make_graph(nodes, "graph", *ports, tensors)


def model(*parts):
    opsets = {"": 17, "com.microsoft": 1, "ai.onnx.ml": 3}
    opsets = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    return onnx.helper.make_model(graph(*parts), opset_imports=opsets, ir_version=8)


def classifier():
    """Two convolutions, which the engine reorders on x86, and a matrix, which it packs."""
    return model(
        [
            node("Conv", ["x", "conv1.weight", "conv1.bias"], ["a"], pads=[1] * 4),
            node("Relu", ["a"], ["b"]),
            node("Conv", ["b", "conv2.weight"], ["c"], pads=[1] * 4),
            node("Relu", ["c"], ["d"]),
            node("GlobalMaxPool", ["d"], ["e"]),
            node("Flatten", ["e"], ["features"]),
            node("Gemm", ["features", "fc.weight", "fc.bias"], ["logits"], transB=1),
        ],
        {"x": (FLOAT, ["batch", 3, "side", "side"])},
        {"logits": (FLOAT, ["batch", 400]), "features": (FLOAT, ["batch", 128])},
        {
            "conv1.weight": noise(64, 3, 3, 3, scale=0.2),
            "conv1.bias": noise(64, scale=0.1),
            "conv2.weight": noise(128, 64, 3, 3, scale=0.05),
            "fc.weight": noise(400, 128, scale=0.1),
            "fc.bias": noise(400, scale=0.1),
        },
    )


def save(model, path, **how):
    onnx.save(model, path, **how)
    return path


def options_with(*entries, **attributes):
    options = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    for entry in entries:
        options.add_session_config_entry(*entry)
    return options


def plain(model, options=None):
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def same(these, those):
    """True if two lists of outputs are equal bit for bit."""
    described = [[(x.dtype, x.shape, x.tobytes()) for x in side] for side in (these, those)]
    return described[0] == described[1]


def memory(session):
    """The bytes of each guarded block."""
    return {name: array.view(np.uint8) for name, array in weights(session._sess.memory).items()}


def unguarded(session, feed):
    names = [port.name for port in session.get_outputs()]
    return onnxruntime.capi._pybind_state.InferenceSession.run(session._sess, names, feed, None)


def repairs(session, feed, clean, fault="flips=20,bits=30"):
    """Whether a fault that changes the unguarded answer leaves the guarded one clean."""
    bitmend.inject(session, fault, seed=0)
    return not same(unguarded(session, feed), clean) and same(session.run(None, feed), clean)


def unread(session, feed, least_bytes=16385):
    """The blocks of at least this size whose damage leaves the unguarded output as it was."""
    clean, names = unguarded(session, feed), []
    blocks = {name: block for name, block in memory(session).items() if len(block) >= least_bytes}
    assert blocks
    for name, block in blocks.items():
        block ^= 0x55
        names += [name] if same(unguarded(session, feed), clean) else []
        block ^= 0x55
    return names
