"""`bitmend.onnx.InferenceSession` beside ONNX Runtime's own."""

import copy
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bitmend
import bitmend.onnx as ort
from onnx_support import (
    FLOAT,
    INT64,
    classifier,
    memory,
    model,
    node,
    noise,
    onnx,
    onnxruntime,
    plain,
    same,
    save,
    unguarded,
)
from support import python

FEED = {"x": noise(2, 3, 8, 8)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(classifier(), tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.fixture(scope="module")
def clean(path):
    return plain(path).run(None, FEED)


@pytest.fixture
def session(path):
    return ort.InferenceSession(path)


def test_it_describes_and_answers_as_onnx_runtime_does(session, path):
    theirs = plain(path)
    for ports in ("get_inputs", "get_outputs"):
        ours, expected = getattr(session, ports)(), getattr(theirs, ports)()
        assert [(p.name, p.type, p.shape) for p in ours] == [
            (p.name, p.type, p.shape) for p in expected
        ]
    images = noise(5, 3, 16, 16)
    for x in [images, images[::2, :, 1:8, 7:0:-1], images[:1, :, :2, :2].tolist()]:
        for names in [None, [], ["features"], ["features", "logits"]]:
            assert same(session.run(names, {"x": x}), theirs.run(names, {"x": x}))
    assert same(session.run(None, {"x": images.astype(">f4")}), theirs.run(None, {"x": images}))
    assert session.get_providers() == theirs.get_providers()


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "e", "d"])
def test_each_type_passes_through_and_outputs_are_the_callers_own(dtype):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    proto = model(
        [node("Identity", ["x"], ["y"])],
        {"x": (kind, None)},
        {"y": (kind, None), "x": (kind, None), "w": (FLOAT, [64])},
        {"w": noise(64)},
    ).SerializeToString()
    session = ort.InferenceSession(proto)
    assert session.get_inputs()[0].type == plain(proto).get_inputs()[0].type
    for x in [np.arange(6).reshape(2, 3).astype(dtype), np.ones((), dtype), np.ones((0, 2), dtype)]:
        before = x.copy()
        outputs = session.run(None, {"x": x})
        assert same(outputs, [x, x, noise(64)])
        for output in outputs:
            output[...] = 0
        assert same([x], [before]) and session.guard.scan().clean


def test_an_output_outlives_its_session(path, clean):
    outputs = ort.InferenceSession(path).run(None, FEED)
    gc.collect()
    ort.InferenceSession(path).run(None, {"x": noise(2, 3, 8, 8, seed=1)})
    assert same(outputs, clean)


def test_models_come_as_bytes_with_external_data_or_in_the_engines_format(path, clean, tmp_path):
    external = tmp_path / "it's é.onnx"
    save(classifier(), external, save_as_external_data=True, location="weights.bin")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    plain(path, options)
    own_format = tmp_path / "model.ort"
    sources = [path.read_bytes(), str(external), own_format, own_format.read_bytes()]
    sessions = [ort.InferenceSession(source) for source in sources]
    (tmp_path / "weights.bin").write_bytes(b"")
    for session in sessions:
        bitmend.inject(session, "flips=20,bits=30", seed=0)
        assert not same(unguarded(session, FEED), clean)
        assert same(session.run(None, FEED), clean)


def test_an_initializer_that_is_also_an_input_is_guarded_and_can_be_overridden():
    ports = {"x": (FLOAT, [1, 64]), "w": (FLOAT, [64, 64])}
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    proto = model(nodes, ports, {"y": (FLOAT, None)}, {"w": noise(64, 64)}).SerializeToString()
    session, x = ort.InferenceSession(proto), noise(1, 64)
    assert [port.name for port in session.get_inputs()] == ["x"]
    for feed in [{"x": x}, {"x": x, "w": noise(64, 64, seed=1)}]:
        bitmend.inject(session, "flips=3,bits=30")
        assert same(session.run(None, feed), plain(proto).run(None, feed))
    assert session.guard.stats.repaired == 6


def test_a_flip_is_repaired_and_its_event_names_the_initializer(path, clean):
    events = []
    session = ort.InferenceSession(path, on_event=events.append)
    name = next(name for name in memory(session) if name.startswith("conv2.weight"))
    index = memory(session)[name].view(np.float32).argmax()
    memory(session)[name][4 * index + 3] ^= 0x40
    assert not same(unguarded(session, FEED), clean)
    assert same(session.run(None, FEED), clean)
    assert [(e.tensor, e.index, e.tier) for e in events] == [(name, index, "code")]


def test_damage_beyond_repair_gives_no_answer_until_it_is_undone(session, clean):
    with bitmend.inject(session, "ber=0.01", seed=0):
        for _ in range(2):
            with pytest.raises(bitmend.IntegrityError, match="beyond repair"):
                session.run(None, FEED)
    assert same(session.run(None, FEED), clean)


def test_threads_share_sessions_and_make_their_own(path, clean):
    shared = ort.InferenceSession(path, recheck=True)
    bitmend.inject(shared, "flips=30,bits=30", seed=0)

    def serve(seed):
        own = ort.InferenceSession(path)
        bitmend.inject(own, "flips=5,bits=30", seed)
        right = all(same(s.run(None, FEED), clean) for s in [shared, own] * 10)
        return right, own.guard.stats.repaired, own.guard.coverage.protected_bytes

    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(serve, range(8)))
    assert results == {(True, 5, shared.guard.coverage.protected_bytes)}
    assert shared.guard.stats.repaired == 30


def test_other_threads_run_during_a_run(session):
    # Python would not take the GIL from this thread before the other has ended.
    interval, go, seen = sys.getswitchinterval(), threading.Lock(), []
    go.acquire()
    other = threading.Thread(target=lambda: seen.append(go.acquire()))
    other.start()
    feed = {"x": noise(4, 3, 64, 64)}
    sys.setswitchinterval(1000)
    try:
        go.release()
        assert any(session.run(None, feed) and seen for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_common_session_options_apply(path):
    def configure(module):
        options = module.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.execution_mode = module.ExecutionMode.ORT_PARALLEL
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_profiling = False
        options.log_severity_level = 3
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_free_dimension_override_by_name("batch", 2)
        return options

    ours = ort.InferenceSession(path, configure(ort), [("CPUExecutionProvider", {})])
    assert ours.get_inputs()[0].shape == [2, 3, "side", "side"]
    with pytest.warns(UserWarning, match="use bitmend.onnx.SessionOptions"):
        converted = ort.InferenceSession(path, configure(onnxruntime))
    for session in (ours, converted):
        assert not any(":" in name for name in memory(session))
        assert same(session.run(None, FEED), plain(path, configure(onnxruntime)).run(None, FEED))


def test_what_cannot_be_guarded_is_refused_by_name(path, session):
    shared, profiled = ort.SessionOptions(), onnxruntime.SessionOptions()
    shared.add_session_config_entry("session.use_env_allocators", "1")
    profiled.enable_profiling = True
    for arguments, name in [
        ({"providers": ["CUDAExecutionProvider", "CPUExecutionProvider"]}, "CUDAExecution"),
        ({"providers": [("CPUExecutionProvider", {"use_arena": "0"})]}, "use_arena"),
        ({"sess_options": shared}, "session.use_env_allocators"),
        ({"sess_options": profiled}, "enable_profiling"),
        ({"sess_options": ort.SessionOptions(intra_op_num_threads=-1)}, "intra_op_num_threads"),
        ({"sess_options": {}}, "sess_options"),
        ({"disabled_optimizers": ["NchwcTransformer"]}, "disabled_optimizers"),
        ({"policy": "careful"}, "careful"),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            ort.InferenceSession(path, **arguments)
    with pytest.raises(AttributeError, match="optimized_model_filepath"):
        shared.optimized_model_filepath = "out.onnx"
    with pytest.raises(AttributeError, match="add_initializer"):
        shared.add_initializer("fc.bias", None)
    with pytest.raises(ValueError, match="run_options"):
        session.run(None, FEED, onnxruntime.RunOptions())
    with pytest.raises(TypeError, match="make another"):
        copy.deepcopy(session)
    with pytest.raises(TypeError, match=r"bitmend\.onnx\.InferenceSession, not onnxruntime"):
        bitmend.inject(plain(path), "flips=1")


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {}, "`x` is missing"),
        (None, FEED | {"y\0": FEED["x"]}, "no `y"),
        (None, FEED | {"y": FEED["x"]}, "y"),
        (["logit"], FEED, "the model gives logits, features"),
        ("logits", FEED, "takes a list"),
        (None, FEED["x"], "takes a dict"),
        (None, {"x": FEED["x"].astype(np.float64)}, "double"),
        (None, {"x": FEED["x"][0]}, "rank"),
        (None, {"x": "text"}, "not str"),
        (None, {"x": None}, "not NoneType"),
    ],
)
def test_a_bad_call_names_its_cause_and_does_no_harm(session, clean, names, feed, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        session.run(names, feed)
    assert same(session.run(None, FEED), clean)


def test_a_run_that_needs_too_much_memory_is_an_error():
    nodes = [node("Expand", ["w", "shape"], ["y"])]
    proto = model(nodes, {"shape": (INT64, [2])}, {"y": (FLOAT, None)}, {"w": noise(64)})
    session = ort.InferenceSession(proto.SerializeToString())
    with pytest.raises(RuntimeError, match="alloc"):
        session.run(None, {"shape": np.array([2**48, 64])})
    assert same(session.run(None, {"shape": np.array([1, 64])}), [noise(64)[None]])


def test_a_bad_model_names_its_cause(path, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:9999])
    (tmp_path / "empty.onnx").touch()
    save(classifier(), tmp_path / "lone.onnx", save_as_external_data=True, location="gone.bin")
    (tmp_path / "gone.bin").unlink()
    huge = onnx.load(tmp_path / "lone.onnx", load_external_data=False)
    huge.graph.initializer[0].external_data[-1].value = str(2**31)
    (tmp_path / "huge.onnx").write_bytes(huge.SerializeToString())
    text = {"x": (onnx.TensorProto.STRING, [1])}
    save(model([], text, text, {}), tmp_path / "text.onnx")
    for name, cause in [
        ("absent.onnx", "No such file"),
        (".", "not a file"),
        ("cut.onnx", "parsing failed"),
        ("empty.onnx", "empty.onnx"),
        ("lone.onnx", "gone.bin"),
        ("huge.onnx", "over 2 GiB"),
        ("text.onnx", "only tensors of plain numbers"),
    ]:
        with pytest.raises((OSError, ValueError), match=cause):
            ort.InferenceSession(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="it builds a shared library")
def test_a_missing_wrong_or_old_library_is_an_error_that_can_be_put_right(path, tmp_path):
    source = """
        static const char *version(void) { return "1.12.1"; }
        static const void *base[] = {0, version};
        const void *OrtGetApiBase(void) { return base; }
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "old.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    program = """
        import os, sys
        from bitmend.onnx import InferenceSession

        for library in sys.argv[2:]:
            os.environ["ORT_DYLIB_PATH"] = library
            try:
                print(InferenceSession(sys.argv[1]).get_inputs()[0].name)
            except RuntimeError as error:
                print(error)
    """
    libraries = [tmp_path / "absent.so", tmp_path, "libm.so.6", tmp_path / "old.so", ""]
    *errors, last = python(program, path, *libraries).splitlines()
    causes = ["No such file", "lacks it", "another library", "1.12.1, which is too old"]
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error and "pip install" in error
    assert last == "x"


@pytest.mark.skipif(sys.platform != "linux", reason="it builds a shared library")
def test_telemetry_is_off_before_the_library_loads(path, tmp_path):
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void tell(void) { puts(getenv("ORT_DISABLE_TELEMETRY")); }
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "double.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    program = """
        import contextlib, os, sys
        os.environ.update(ORT_DYLIB_PATH=sys.argv[2], ORT_DISABLE_TELEMETRY="")
        from bitmend.onnx import InferenceSession

        with contextlib.suppress(RuntimeError):
            InferenceSession(sys.argv[1])
    """
    assert python(program, path, tmp_path / "double.so") == "1\n"


def test_it_all_works_without_torch(path):
    program = """
        import sys
        sys.modules["torch"] = None
        import numpy as np
        import bitmend
        from bitmend import *

        session = bitmend.onnx.InferenceSession(sys.argv[1])
        x = np.ones((1, 3, 8, 8), np.float32)
        bitmend.inject(session, "flips=3,bits=30")
        session.run(None, {"x": x})
        result = bitmend.campaign(session, x, "flips=1", "exact", trials=2)
        print(session.guard.stats.repaired, result.results[0]["corrected"])
        print(isinstance(session.guard, bitmend.Guard), "onnxruntime" in sys.modules)
        try:
            bitmend.protect(session)
        except ImportError as error:
            print(error)
    """
    counts, facts, error = python(program, path).splitlines()
    assert (counts, facts) == ("3 2", "True False") and "bitmend[torch]" in error


def test_a_campaign_counts_what_plain_onnx_runtime_would_answer(session, path, clean, tmp_path):
    def restore(weights):
        weights["fc.bias"][:] = noise(400, scale=0.1)

    batches = [(FEED["x"], clean[0].argmax(1)), FEED]
    fault, defences = "flips=1,bits=30,tensors=fc.bias", {"restore": restore}
    result = bitmend.campaign(
        session, batches, fault, ["off", "exact"], trials=20, defences=defences, output=tmp_path
    )
    off, exact, restored = result.results
    assert off["silent"] > 0 and off["masked"] > 0
    assert exact["corrected"] == restored["corrected"] == 20 and exact["accuracy"]["value"] == 1
    for record in (record for record in result.records if record["policy"] == "off"):
        proto, bias = classifier(), noise(400, scale=0.1)
        with bitmend.inject(session, fault, record["seed"]) as injection:
            bias.view(np.uint32)[injection.changes[0].index] ^= 1 << 30
        proto.graph.initializer[-1].raw_data = bias.tobytes()
        answers = plain(proto.SerializeToString()).run(None, FEED)[0].argmax(1)
        assert record["changed"] == 2 * (answers != clean[0].argmax(1)).sum()
    assert session.guard.stats.repaired == 0

    by_value = bitmend.campaign(session, FEED, fault, "off", trials=5, compare=same)
    assert by_value.results[0]["silent"] == 5
    for backup, outcome in [(None, "detected"), (path, "corrected")]:
        result = bitmend.campaign(session, FEED, "ber=0.01", "exact", trials=2, backup=backup)
        assert result.results[0][outcome] == 2


@pytest.mark.usefixtures("local_ray")
def test_a_campaign_on_ray_gives_the_same_records(session):
    def records(**how):
        result = bitmend.campaign(session, FEED, "flips=3,bits=30", "off", trials=6, **how)
        return sorted((r["trial"], r["outcome"], r["changed"]) for r in result.records)

    assert records(ray_workers=1) == records()


@pytest.mark.parametrize("fault", ["at={}[0]", "flips=1,tensors={}"])
def test_a_fault_under_the_files_name_is_told_the_name_of_the_engines_copy(path, fault):
    with pytest.raises(ValueError, match=r"one is named fc\.weight:packed"):
        bitmend.inject(ort.InferenceSession(path), fault.format("fc.weight"))
