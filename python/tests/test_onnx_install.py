"""`bitmend.onnx.install`, and sessions that cannot be guarded. It is for good, so each test of it
has a process of its own."""

import importlib.util
import textwrap
import warnings

import pytest

import bitmend
import bitmend.onnx as ort
from bitmend import _native
from bitmend._onnx import create
from onnx_support import FEED, FLOAT, model, node, plain, repairs, same
from support import python


def test_it_reaches_classes_that_were_imported_or_derived_before(path):
    program = """
        import sys
        from onnxruntime import InferenceSession
        from onnx_support import FEED, noise, repairs
        import bitmend.onnx

        class Derived(InferenceSession):
            pass

        feed, earlier, events = {"x": noise(2, 3, 8, 8)}, InferenceSession(sys.argv[1]), []
        bitmend.onnx.install(policy="zscore")
        bitmend.onnx.install(on_event=events.append)
        assert not hasattr(earlier, "guard")
        for kind in (InferenceSession, Derived, bitmend.onnx.InferenceSession):
            session = kind(sys.argv[1])
            assert type(session) is kind and repairs(session, feed, earlier.run(None, feed))
        earlier.io_binding()
        print(len(events))
    """
    assert python(program, path) == "60\n"


def test_bad_options_are_refused_at_once(path):
    for options, cause in [
        ({"policy": "careful"}, "careful"),
        ({"min_coverage": 2}, "min_coverage"),
        ({"methods": ["run"]}, "methods"),
        ({"backup": path}, "every model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            ort.install(**options)
    assert not hasattr(plain(path), "guard")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"backup": True, "scrub_rate": 1e6}, {"policy": "zscore"}])
def test_a_model_without_weights_runs(options):
    ports = {"x": (FLOAT, None)}, {"y": (FLOAT, None)}
    proto = model([node("Softmax", ["x"], ["y"])], *ports, {}).SerializeToString()
    session = ort.InferenceSession(proto, min_coverage=1, **options)
    with session.guard.updating():
        pass
    assert same(session.run(None, FEED), plain(proto).run(None, FEED))
    assert session.guard.scan().clean and session.guard.health.state == "ok"


@pytest.fixture
def other_provider(monkeypatch):
    """The only other provider that the CPU build has, taken for one that holds weights."""
    if "AzureExecutionProvider" not in ort.get_available_providers():
        pytest.skip("this ONNX Runtime has no second provider")
    monkeypatch.setattr(create, "IN_REACH", {"CPUExecutionProvider"})
    return ["AzureExecutionProvider", "CPUExecutionProvider"]


def test_a_session_on_another_provider_runs_and_says_so_once(path, clean, other_provider, capsys):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        session = ort.InferenceSession(path, providers=other_provider)
        assert same(session.run(None, FEED), clean) and session.guard.scan().clean
    assert ["runs on AzureExecutionProvider" in str(w.message) for w in warned] == [True]
    assert session.get_providers() == other_provider and session.guard.coverage.share == 0
    assert session.guard.health.state == "degraded"
    with pytest.raises(ValueError, match="runs on Azure"):
        bitmend.inject(session, "flips=1")
    with pytest.raises(ValueError, match="min_coverage"):
        ort.InferenceSession(path, providers=other_provider, min_coverage=0.01)
    assert "Falling back" not in capsys.readouterr().out
    replaced = session.guard
    session.set_providers(["CPUExecutionProvider"])
    assert repairs(session, FEED, clean) and "detached" in replaced.health.reason


@pytest.mark.filterwarnings("ignore:.*runs on Azure")
def test_such_a_session_is_never_made_from_a_damaged_file(path, other_provider):
    assert _native.main(["bitmend", "seal", str(path)]) == 0
    options = {"providers": other_provider, "seal": f"{path}.bitmend"}
    ort.InferenceSession(path, **options)
    damaged = bytearray(path.read_bytes())
    damaged[100_000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(OSError, match="verify --repair"):
        ort.InferenceSession(path, **options)


# Each defines `load()`, which returns a function that gives the library's answer.
LIBRARIES = {
    "silero_vad": """
        import silero_vad, torch

        def load():
            vad = silero_vad.load_silero_vad(onnx=True)
            sound = torch.sin(torch.arange(8000) ** 1.3 / 40)
            return lambda: vad.audio_forward(sound, 16000).tolist()
    """,
    "rapidocr": """
        from pathlib import Path
        import numpy as np, rapidocr
        from PIL import Image, ImageDraw

        def load():
            # Given the files of its package, it downloads none.
            folder = Path(rapidocr.__file__).parent / "models"
            parts = {k: next(folder.glob(f"*_{k.lower()}_*")) for k in ("Det", "Cls", "Rec")}
            read = rapidocr.RapidOCR(params={f"{k}.model_path": str(v) for k, v in parts.items()})
            image = Image.new("RGB", (400, 100), "white")
            ImageDraw.Draw(image).text((20, 20), "Bit flips", "black", font_size=48)

            def answer():
                found = read(np.asarray(image))
                return found.txts, found.scores, np.asarray(found.boxes).tolist()

            assert "flips" in "".join(answer()[0])
            return answer
    """,
    "fastembed": """
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        name, folder = "Xenova/all-MiniLM-L6-v2", minilm()
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)

        def load():
            embedder = TextEmbedding(name, folder, specific_model_path=folder)
            return lambda: [row.tolist() for row in embedder.embed(["A bit flips.", "Found."])]
    """,
    "optimum.onnxruntime": """
        import sys
        # It would be imported if it were there, and may want another huggingface_hub.
        sys.modules["diffusers"] = None
        from optimum.onnxruntime import ORTModelForFeatureExtraction as Model
        from transformers import AutoTokenizer

        def load():
            where = {"subfolder": "onnx", "file_name": "model.onnx"}
            ways = [where | {"use_io_binding": binds} for binds in (False, True)]
            models = [Model.from_pretrained(minilm(), **way) for way in ways]
            tokens = AutoTokenizer.from_pretrained(minilm())("A bit flips.", return_tensors="pt")
            return lambda: [model(**tokens).last_hidden_state.tolist() for model in models]
    """,
    "onnxruntime_extensions": """
        import onnxruntime, onnxruntime_extensions
        from onnx_support import FEED, FLOAT, model, node, noise, onnx

        def load():
            nodes = [
                node("MatMul", ["x", "w"], ["h"]),
                node("NegPos", ["h"], ["negative", "positive"], domain="ai.onnx.contrib"),
            ]
            outputs = dict.fromkeys(["negative", "positive"], (FLOAT, None))
            proto = model(nodes, {"x": (FLOAT, None)}, outputs, {"w": noise(64, 64)})
            proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.contrib", 1))
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
            session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
            return lambda: [y.tolist() for y in session.run(None, {"x": noise(1, 64)})]
    """,
}

BEFORE = """
import os
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

def minilm():
    from huggingface_hub import hf_hub_download
    files = ["onnx/model.onnx", "special_tokens_map.json"]
    files += ["tokenizer.json", "tokenizer_config.json", "config.json"]
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in files]
    return os.path.dirname(paths[-1])
"""

AFTER = """
import gc
import bitmend, bitmend.onnx, onnxruntime

clean = load()()
bitmend.onnx.install(min_coverage=0.99)
answer = load()
assert answer() == clean
sessions = [x for x in gc.get_objects() if type(x) is onnxruntime.InferenceSession]
sessions = [session for session in sessions if hasattr(session, "guard")]

tensors = [(session, tensor) for session in sessions for tensor in session.guard.coverage.tensors]

def strike():
    for session, tensor in tensors:
        if tensor.dtype == "f32" and tensor.count > 1000:
            bitmend.inject(session, f"flips=1,bits=30,tensors={tensor.name}", seed=0)

strike()
assert answer() == clean and all(session.guard.stats.repaired for session in sessions)
print(*(session.guard.coverage.share for session in sessions))
for session in sessions:
    session.guard.detach()
strike()
assert answer() != clean
"""


@pytest.mark.parametrize(
    "library",
    ["silero_vad", *(pytest.param(name, marks=pytest.mark.slow) for name in list(LIBRARIES)[1:])],
)
def test_a_real_library_answers_as_before_also_after_flips(library):
    try:
        importlib.util.find_spec(library).origin  # noqa: B018
    except (AttributeError, ImportError):
        pytest.skip(f"{library} is not installed; `scripts/slow-checks onnx-libraries` does that")
    shares = python(BEFORE + textwrap.dedent(LIBRARIES[library]) + AFTER).split()
    assert shares and min(map(float, shares)) >= 0.99
