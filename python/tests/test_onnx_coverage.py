"""Coverage is proven: what the guard counts is what the engine computes from.

If a new ONNX Runtime keeps a weight where the guard counts it, but computes from a copy, damage to
that block no longer shows, and these tests fail.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest

import bitmend
from bitmend.onnx import GraphOptimizationLevel, InferenceSession
from onnx_support import (
    FLOAT,
    classifier,
    graph,
    memory,
    model,
    node,
    noise,
    onnx,
    options_with,
    plain,
    same,
    unguarded,
    unread,
)

ROWS = {"x": noise(4, 256)}
BYTES = np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)
SCALE, ZERO = np.float32(0.05), np.uint8(128)


def one(nodes, feed, **initializers):
    """A model from `feed` to `y`, and that feed."""
    kinds = {k: (onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()}
    return model(nodes, kinds, {"y": (FLOAT, None)}, initializers), feed


def contrib(*parts, **attributes):
    return node(*parts, domain="com.microsoft", **attributes)


def branch(name):
    nodes = [node("MatMul", ["x", name], [f"{name}.y"])]
    return graph(nodes, {}, {f"{name}.y": (FLOAT, None)}, {name: noise(256, 64, seed=len(name))})


def branch_over(name, *nodes, **initializers):
    return graph(nodes, {}, {name: (FLOAT, None)}, initializers)


def quantized(operator, feed, weight):
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["xq"]),
        node("DequantizeLinear", ["xq", "scale", "zero"], ["xf"]),
        node("DequantizeLinear", ["w", "scale", "w_zero"], ["wf"]),
        node(operator, ["xf", "wf"], ["yf"]),
        node("QuantizeLinear", ["yf", "y_scale", "zero"], ["yq"]),
        node("DequantizeLinear", ["yq", "y_scale", "zero"], ["y"]),
    ]
    scalars = {"scale": SCALE, "zero": ZERO, "w_zero": np.int8(0), "y_scale": np.float32(2)}
    return one(nodes, feed, w=weight.view(np.int8) // 2, **scalars)


# Each way in which the engine is known to keep a weight.
OPERATORS = {
    "convolutions": (classifier(), {"x": noise(2, 3, 8, 8)}),
    "transposed convolution": one(
        [node("ConvTranspose", ["x", "w"], ["y"])], {"x": noise(1, 32, 4, 4)}, w=noise(32, 32, 3, 3)
    ),
    "depthwise convolution": one(
        [node("Conv", ["x", "w"], ["y"], group=512)],
        {"x": noise(1, 512, 6, 6)},
        w=noise(512, 1, 3, 3),
    ),
    "tied embedding": one(
        [node("Gather", ["w", "x"], ["e"]), node("MatMul", ["e", "w"], ["y"])],
        {"x": np.arange(4)},
        w=noise(128, 128),
    ),
    "shared matrix": one(
        [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "w"], ["y"])],
        ROWS,
        w=noise(256, 256),
    ),
    "equal matrices": one(
        [node("MatMul", ["x", "v"], ["h"]), node("MatMul", ["h", "w"], ["y"])],
        ROWS,
        v=noise(256, 256),
        w=noise(256, 256),
    ),
    "f16 matrix": one(
        [node("MatMul", ["x", "w"], ["h"]), node("Cast", ["h"], ["y"], to=FLOAT)],
        {"x": noise(4, 256).astype(np.float16)},
        w=noise(256, 256).astype(np.float16),
    ),
    "constant node": one(
        [
            node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(noise(256, 64))),
            node("MatMul", ["x", "w"], ["y"]),
        ],
        ROWS,
    ),
    "subgraph": one(
        [node("If", ["c"], ["y"], then_branch=branch("w"), else_branch=branch("other"))],
        ROWS | {"c": np.array(True)},
    ),
    "one name in two branches": one(
        [
            node(
                "If",
                ["c"],
                ["y"],
                then_branch=branch_over("t", node("Mul", ["x", "w"], ["t"]), w=noise(16, 4, 256)),
                else_branch=branch_over("e", node("Add", ["x", "w"], ["e"]), w=noise(2, 4, 256)),
            )
        ],
        ROWS | {"c": np.array(True)},
    ),
    "outer weights in a branch": one(
        [
            node(
                "If",
                ["c"],
                ["y"],
                then_branch=branch_over(
                    "t",
                    node("MatMul", ["x", "a"], ["h"]),
                    node("Tanh", ["h"], ["g"]),
                    node("MatMul", ["g", "b"], ["t"]),
                ),
                else_branch=branch_over("e", node("Neg", ["x"], ["e"])),
            )
        ],
        ROWS | {"c": np.array(True)},
        a=noise(256, 256, scale=0.1),
        b=noise(256, 256, seed=1),
    ),
    **{
        kind: one(
            [node(kind, ["x", "w", "r"], ["y"], hidden_size=128)],
            {"x": noise(3, 1, 64)},
            w=noise(1, gates * 128, 64, scale=0.1),
            r=noise(1, gates * 128, 128, scale=0.1),
        )
        for kind, gates in [("LSTM", 4), ("GRU", 3)]
    },
    "attention": one(
        [contrib("Attention", ["x", "w", "b"], ["y"], num_heads=2)],
        {"x": noise(1, 5, 128)},
        w=noise(128, 384, scale=0.05),
        b=noise(384),
    ),
    "int8 matrix": quantized("MatMul", ROWS, BYTES),
    "int8 convolution": quantized("Conv", {"x": noise(1, 64, 6, 6)}, BYTES.reshape(64, 64, 4, 4)),
    "dynamic int8": one(
        [contrib("DynamicQuantizeMatMul", ["x", "w", "scale"], ["y"])],
        ROWS,
        w=BYTES.view(np.int8),
        scale=SCALE,
    ),
    **{
        f"4 bits, accuracy {level}": one(
            [
                contrib(
                    "MatMulNBits",
                    ["x", "w", "scales"],
                    ["y"],
                    K=256,
                    N=512,
                    bits=4,
                    block_size=32,
                    accuracy_level=level,
                )
            ],
            ROWS,
            w=BYTES.reshape(512, 8, 16),
            scales=noise(512 * 8),
        )
        for level in (0, 4)
    },
}

# What the engine keeps after packing it, and the branch that is not taken.
SPARE = {"subgraph": {"w", "other", "other:packed"}, "4 bits, accuracy 4": {"scales"}}


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_block_is_read_and_no_weight_is_missed(operator, level):
    proto, feed = OPERATORS[operator]
    options = options_with(graph_optimization_level=getattr(GraphOptimizationLevel, level))
    session = InferenceSession(proto.SerializeToString(), options)
    before = {name: block.copy() for name, block in memory(session).items()}
    clean = session.run(None, feed)
    assert all(np.array_equal(block, before[name]) for name, block in memory(session).items())
    assert (session.guard.coverage.share, session.guard.coverage.skipped) == (1, {})
    copies = 2 if operator == "equal matrices" else 1
    assert copies * session.guard.coverage.protected_bytes >= weight_bytes(proto.graph)
    assert set(unread(session, feed, 16384)) <= SPARE.get(operator, set())
    assert same(clean, plain(proto.SerializeToString(), options).run(None, feed))


def weight_bytes(graph):
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(a.t for a in attributes if a.HasField("t"))]
    subgraphs = sum(weight_bytes(a.g) for a in attributes if a.HasField("g"))
    return subgraphs + sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)


def test_weights_inside_an_operator_lower_the_share():
    coefficients = noise(256 * 64).tolist()
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("LinearRegressor", ["h"], ["y"], "head", domain="ai.onnx.ml", targets=64),
    ]
    nodes[1].attribute.append(onnx.helper.make_attribute("coefficients", coefficients))
    proto, _ = one(nodes, ROWS, w=noise(256, 256))
    with pytest.warns(UserWarning, match="head.coefficients"):
        coverage = InferenceSession(proto.SerializeToString()).guard.coverage
    assert coverage.share == pytest.approx(0.8)
    assert list(coverage.skipped) == ["head.coefficients"]
    with pytest.raises(ValueError, match="min_coverage"):
        InferenceSession(proto.SerializeToString(), min_coverage=0.9)
    with pytest.warns(UserWarning, match="head.coefficients") as warned:
        result = bitmend.campaign(
            InferenceSession(proto.SerializeToString()), ROWS, "flips=1", "off"
        )
    assert result.manifest["coverage"]["share"] == pytest.approx(0.8)
    assert "do not hold for the whole model" in str(warned[-1].message)


def test_a_campaign_strikes_each_block_of_an_int8_model():
    proto, feed = OPERATORS["int8 matrix"]
    session = InferenceSession(proto.SerializeToString())
    fault, policies = "ber=0.001,tensors=each", ["off", "exact"]
    result = bitmend.campaign(session, feed, fault, policies, trials=2, compare=same, backup=True)
    assert result.manifest["coverage"]["bytes"] >= BYTES.nbytes
    largest = max(memory(session).items(), key=lambda block: len(block[1]))[0]
    off, exact = (row for row in result.results if row["fault"].endswith(f"={largest}"))
    assert off["silent"] == exact["corrected"] == 2


@pytest.mark.parametrize("operator", ["convolutions", "outer weights in a branch"])
def test_blocks_bear_the_names_of_their_initializers(operator):
    proto, _ = OPERATORS[operator]
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    blocks = memory(InferenceSession(proto.SerializeToString()))
    assert sorted(name.split(":")[0] for name in blocks) == sorted(values)
    for name, block in blocks.items():
        # Reordering and packing move the values, and pad them with zeros.
        found = np.setdiff1d(block.view(np.float32), [0])
        assert np.array_equal(found, np.setdiff1d(values[name.split(":")[0]], [0])), name


def is_spoilt(session, feed, clean):
    try:
        return not same(unguarded(session, feed), clean)
    except Exception:
        # The engine checks some of its small weights, such as shapes and zero points.
        return True


@pytest.mark.models
@pytest.mark.parametrize("name", ["resnet50", "resnet50-int8", "minilm"])
def test_a_real_model(name, pytestconfig):
    pytest.importorskip("timm")
    recipes = runpy.run_path(str(Path(__file__).parents[2] / "benches/onnx_models.py"))
    path = recipes["model"](name, pytestconfig.rootpath / "target/onnx")
    session, feed = InferenceSession(path), recipes["inputs"](name, 1)
    clean = plain(path).run(None, feed)
    assert same(session.run(None, feed), clean)

    coverage = session.guard.coverage
    assert coverage.share >= 0.99
    assert coverage.protected_bytes >= 0.99 * weight_bytes(onnx.load(path).graph)
    assert unread(session, feed) == []

    for fault in ["ber=1e-5", "wipe=65536,tensors=*:packed"]:
        bitmend.inject(session, fault, seed=1)
        assert is_spoilt(session, feed, clean)
        assert same(session.run(None, feed), clean)
        assert session.guard.scan().clean

    # Packing has to give the same bytes each time, or the file could not serve as a backup.
    bitmend.inject(session, "pages=200,tensors=*ed", seed=1)
    assert is_spoilt(session, feed, clean)
    assert same(session.run(None, feed), clean) and session.guard.health.state == "ok"
