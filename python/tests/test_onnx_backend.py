"""Every model of ONNX's own backend tests that a plain session runs, in a guarded one."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import bitmend.onnx as ort
from onnx_support import onnx, options_with, plain

loader = pytest.importorskip("onnx.backend.test.loader")
DATA = Path(loader.DATA_DIR)
RANDOM = ("bernoulli", "training_dropout", "random", "multinomial")
"""The models whose outputs differ from one plain session to the next."""
if ort.__version__.startswith("1.23."):
    # Its plain sessions give NaN or garbage for these.
    RANDOM += ("attention_3d_gqa",)


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def operators():
    """Each as it is, and with its inputs after the first as weights."""
    for case in loader.load_model_tests(kind="node"):
        inputs = [array(value) for value in case.data_sets[0][0]]
        inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]
        yield case.name, case.model, inputs
        if len(inputs) > 1 and all(isinstance(x, np.ndarray) for x in inputs[1:]):
            frozen = onnx.ModelProto.FromString(case.model.SerializeToString())
            for port, x in zip(frozen.graph.input[1:], inputs[1:], strict=False):
                frozen.graph.initializer.append(onnx.numpy_helper.from_array(x, port.name))
            if frozen.ir_version >= 4:
                del frozen.graph.input[1:]
            yield f"{case.name} with weights", frozen, inputs[:1]


def stored():
    for path in sorted(DATA.glob("*/*/model.onnx")):
        files = sorted(path.parent.glob("test_data_set_0/input_*.pb"))
        yield path.parent.name, onnx.load(path), [array(onnx.load_tensor(file)) for file in files]


def light():
    for path in sorted(DATA.glob("light/*.onnx")):
        yield path.stem, onnx.load(path), [np.ones((1, 3, 224, 224), np.float32)]


def exactly(value):
    if isinstance(value, list):
        return [exactly(item) for item in value]
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    return value


def behaviour(session, inputs):
    ports = [
        [(p.name, p.type) for p in side] for side in (session.get_inputs(), session.get_outputs())
    ]
    feed = {name: x for (name, _), x in zip(ports[0], inputs, strict=True)}
    return ports, exactly(session.run(None, feed))


@pytest.mark.slow
@pytest.mark.parametrize("models", [operators, stored, light])
def test_a_guarded_session_gives_the_same_outputs(models):
    options, count, failures = options_with(log_severity_level=4, intra_op_num_threads=1), 0, {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, proto, inputs in models():
            try:
                expected = behaviour(plain(proto.SerializeToString(), options), inputs)
            except Exception:
                continue
            count += 1
            try:
                session = ort.InferenceSession(proto.SerializeToString(), options)
                skipped = session.guard.coverage.skipped
                assert all("inside its operator" in why for why in skipped.values()), skipped
                found = behaviour(session, inputs)
                assert found == expected or any(word in name for word in RANDOM), "other outputs"
            except Exception as error:
                failures[name] = str(error)[:300]
    print(f"{count} models ran")
    assert count > 0 and not failures, failures
