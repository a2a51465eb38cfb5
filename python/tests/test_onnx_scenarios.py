"""The table of scenarios, on an ONNX Runtime session.

The engine never writes to a weight or moves one, so the rows about that are left out. So are the
writes that nothing records, except under `repair`: a session takes those for faults.
"""

import re
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import bitmend.onnx as ort
from onnx_support import FLOAT, model, node, save, unguarded, weights
from test_scenarios import COUNTS, LINES, Run

ROWS = [
    line
    for line in LINES
    if not re.search(r"\b(record|move|own|reloads?|adds|strike|refuse|mask)\b", line)
    and ("hide" not in line or "on_update=repair" in line)
]


class Model:
    """A session that returns its weights, and the memory that it reads them from."""

    own = stuck = None

    def __init__(self, path, options):
        self.session = ort.InferenceSession(path, **options)
        self.memory = weights(self.session._sess.memory)

    def read(self):
        return {name: self.memory[name].copy() for name in COUNTS}

    def __call__(self):
        session, feed = self.session, {"one": np.ones(1, np.float32)}
        if not self.stuck:
            return dict(zip(COUNTS, session.run(None, feed), strict=True))
        # No code of ours runs between a session's scan and its end, so the two are called apart.
        forward, (name, value) = session.guard._core.begin("possible"), self.stuck
        self.memory[name].view(np.uint32)[COUNTS[name] // 2] = value
        outputs = unguarded(session, feed)
        session.guard._core.finish(forward, "used_up")
        return dict(zip(COUNTS, outputs, strict=True))


class SessionRun(Run):
    def protect(self, options, folder):
        proto = model(
            [node("Mul", [name, "one"], [f"{name}.y"]) for name in COUNTS],
            {"one": (FLOAT, [1])},
            {f"{name}.y": (FLOAT, [count]) for name, count in COUNTS.items()},
            self.first,
        )
        path = save(proto, folder / "m.onnx")
        if options.get("backup") == "file":
            options["backup"] = path
        options.setdefault("backup", False)
        self.model = Model(path, options)
        self.guard = self.model.session.guard

    def bits(self, name):
        return self.model.memory[name].view(np.uint32)

    def write(self, how, what, name):
        other, one = self.weights(name), COUNTS[name] // 8
        change = {
            "load": lambda old: other,
            "restore": lambda old: self.first[name],
            "add": lambda old: old + np.float32(0.001),
            "one": lambda old: np.concatenate([old[:one], other[:1], old[one + 1 :]]),
            "same": np.copy,
        }[what]
        with self.guard.updating() if how == "declare" else nullcontext():
            self.model.memory[name][:] = change(self.model.memory[name])
        self.written[name] = change(self.written[name])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("line", ROWS)
def test_a_session_passes(line, tmp_path):
    SessionRun.play(line, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="pages are swapped only on Linux")
def test_a_tensor_smaller_than_a_page_is_retired_and_the_engine_reads_the_new_page(tmp_path):
    steps = "stick small, retry, unstick, serve, flip small, serve, ok"
    assert SessionRun.play(f"retire=true: {steps}", tmp_path).guard.stats.retired == 1
