"""`bitmend.onnx.InferenceSession` beside ONNX Runtime's own."""

import copy
import gc
import pickle
import sys
import threading
import weakref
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
    options_with,
    plain,
    repairs,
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
        # An old engine hands an input back as it is.
        outputs[0][...] = outputs[2][...] = 0
        assert same([x], [before]) and session.guard.scan().clean


def test_an_output_outlives_its_session(path, clean):
    outputs = ort.InferenceSession(path).run(None, FEED)
    gc.collect()
    ort.InferenceSession(path).run(None, {"x": noise(2, 3, 8, 8, seed=1)})
    assert same(outputs, clean)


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


def test_damage_beyond_repair_gives_no_answer_until_it_is_undone(path, clean):
    session = ort.InferenceSession(path, backup=False)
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


def test_it_is_the_engines_class_and_the_module_offers_all_of_the_engines(tmp_path):
    proto = classifier()
    onnx.helper.set_model_props(proto, {"names": "cat,dog"})
    path = str(save(proto, tmp_path / "model.onnx"))
    session = ort.InferenceSession(path)
    assert isinstance(session, onnxruntime.InferenceSession) and session._model_path == path
    assert session.get_modelmeta().custom_metadata_map["names"] == "cat,dog"
    names = {}
    exec("from bitmend.onnx import *", names)
    assert names.keys() >= {name for name in dir(onnxruntime) if not name.startswith("_")}
    assert (
        names["InferenceSession"] is ort.InferenceSession and ort.OrtValue is onnxruntime.OrtValue
    )
    assert ort.__version__ == onnxruntime.__version__


def test_ports_may_be_strings_sequences_and_maps():
    nodes = [
        node("Gather", ["words", "i"], ["word"]),
        node("SequenceConstruct", ["w", "w"], ["sequence"]),
        node("Mul", ["x", "w"], ["p"]),
        node("ZipMap", ["p"], ["map"], domain="ai.onnx.ml", classlabels_int64s=range(8)),
    ]
    inputs = {"words": (onnx.TensorProto.STRING, [2]), "i": (INT64, [1]), "x": (FLOAT, [1, 8])}
    proto = model(nodes, inputs, {}, {"w": noise(1, 8)})
    for name in ("word", "sequence", "map"):
        proto.graph.output.add().name = name
    feed = {"words": np.array(["cat", "dog"]), "i": np.array([1]), "x": noise(1, 8, seed=1)}
    session, clean = (
        ort.InferenceSession(proto.SerializeToString()),
        plain(proto.SerializeToString()),
    )
    bitmend.inject(session, "flips=1,bits=30,tensors=w")
    assert repr(unguarded(session, feed)) != repr(clean.run(None, feed))
    assert repr(session.run(None, feed)) == repr(clean.run(None, feed))


def test_session_options_apply_and_are_left_as_they_were(path, tmp_path):
    def configure(name):
        options = options_with(
            ("session.disable_prepacking", "1"),
            intra_op_num_threads=1,
            execution_mode=ort.ExecutionMode.ORT_PARALLEL,
            graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
            enable_cpu_mem_arena=False,
            enable_profiling=True,
            profile_file_prefix=str(tmp_path / name),
        )
        options.add_free_dimension_override_by_name("batch", 2)
        return options

    options = configure("ours")
    session = ort.InferenceSession(path, options, [("CPUExecutionProvider", {})])
    assert session.get_inputs()[0].shape == [2, 3, "side", "side"]
    assert not any(":" in name for name in memory(session))
    assert repairs(session, FEED, plain(path, configure("theirs")).run(None, FEED))
    assert [session.end_profiling()] == [str(file) for file in tmp_path.glob("ours*")]
    for seen in (options, session.get_session_options()):
        assert seen.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        assert seen.enable_profiling
        with pytest.raises(RuntimeError):
            seen.get_session_config_entry("session.use_env_allocators")
        assert same(plain(path, seen).run(None, FEED), session.run(None, FEED))


def test_the_optimised_model_is_saved_where_it_is_asked_for(path, clean, tmp_path):
    saved = tmp_path / "optimised.onnx"
    options = options_with(optimized_model_filepath=str(saved), log_severity_level=3)
    assert repairs(ort.InferenceSession(path, options), FEED, clean)
    assert same(plain(saved).run(None, FEED), clean)


@pytest.mark.parametrize("name", ["fc.weight", "fc.bias"])
def test_weights_that_are_given_in_the_options_are_served(path, clean, name):
    values = noise(400, 128, seed=5) if name == "fc.weight" else noise(400, seed=5)
    value, options = ort.OrtValue.ortvalue_from_numpy(values), ort.SessionOptions()
    options.add_initializer(name, value)
    expected = plain(path, options).run(None, FEED)
    with pytest.warns(UserWarning, match="add_initializer"):
        session = ort.InferenceSession(path, options)
    assert not same(expected, clean) and repairs(session, FEED, expected)
    assert "fc.weight:packed" in memory(session)
    assert list(session.guard.coverage.skipped) == [name] and session.guard.coverage.share < 1
    # A heal would load the model again, with a pointer to a value that may be gone.
    bitmend.inject(session, "ber=0.01")
    with pytest.raises(bitmend.IntegrityError):
        session.run(None, FEED)


def test_external_weights_that_are_given_in_the_options_are_guarded(clean, tmp_path):
    how = {"save_as_external_data": True, "location": "weights.bin"}
    path, values = save(classifier(), tmp_path / "model.onnx", **how), noise(400, seed=5)
    options = ort.SessionOptions()
    options.add_external_initializers(["fc.bias"], [ort.OrtValue.ortvalue_from_numpy(values)])
    expected = plain(path, options).run(None, FEED)
    session = ort.InferenceSession(path, options, min_coverage=1)
    assert not same(expected, clean)
    assert repairs(session, FEED, expected, "flips=3,bits=30,tensors=fc.bias")


def test_providers_fall_back_and_can_be_set_again(path, clean):
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {"use_arena": "1"})]
    if providers[0] in ort.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider") as warned:
        session = ort.InferenceSession(path, providers=providers, min_coverage=1)
    assert len(warned) == 1 and repairs(session, FEED, clean)
    session.set_providers(["CPUExecutionProvider"])
    assert repairs(session, FEED, clean) and session.guard.stats.repaired == 20


class Picklable(ort.InferenceSession):
    """As libraries write them."""

    def __getstate__(self):
        return self._model_path

    def __setstate__(self, path):
        self.__init__(path)


def test_copies_and_pickles_are_as_a_plain_sessions(session, path, clean):
    for one in (session, plain(path)):
        for how in (pickle.dumps, copy.deepcopy):
            with pytest.raises(TypeError, match="cannot pickle"):
                how(one)
    assert repairs(copy.copy(session), FEED, clean)
    assert repairs(pickle.loads(pickle.dumps(Picklable(path))), FEED, clean)


def test_a_session_goes_without_the_garbage_collector_and_its_guard_may_stay(path):
    session = ort.InferenceSession(path)
    native, guard = weakref.ref(session._sess), session.guard
    del session
    assert native() is None and guard.scan().clean


def failure(call):
    with pytest.raises(Exception) as error:
        call()
    return error.type, str(error.value)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, FEED | {"y": FEED["x"]}),
        (["logit"], FEED),
        (None, FEED["x"]),
        (None, {"x": FEED["x"].astype(np.float64)}),
        (None, {"x": FEED["x"][0]}),
        (None, {"x": "text"}),
    ],
)
def test_a_bad_call_raises_the_engines_error_and_does_no_harm(session, path, clean, names, feed):
    assert failure(lambda: session.run(names, feed)) == failure(
        lambda: plain(path).run(names, feed)
    )
    assert same(session.run(None, FEED), clean)


def test_a_bad_model_or_argument_raises_the_engines_error(path, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:9999])
    (tmp_path / "empty.onnx").touch()
    save(classifier(), tmp_path / "lone.onnx", save_as_external_data=True, location="gone.bin")
    (tmp_path / "gone.bin").unlink()
    files = [(tmp_path / f"{name}.onnx",) for name in ("absent", "cut", "empty", "lone")]
    for arguments in [*files, (b"",), (3,), (path, "options")]:
        ours, theirs = (
            failure(lambda kind=kind, arguments=arguments: kind(*arguments))
            for kind in (ort.InferenceSession, onnxruntime.InferenceSession)
        )
        assert ours[0] == theirs[0] and ours[1][:60] == theirs[1][:60]


def test_a_bad_option_of_the_guard_is_an_error_and_no_reason_to_fall_back(path, capsys):
    with pytest.raises(ValueError, match="careful"):
        ort.InferenceSession(path, policy="careful")
    with pytest.raises(ValueError, match="nothing to guard"):
        ort.InferenceSession(path, include="typo")
    assert capsys.readouterr().out == ""
    with pytest.warns(UserWarning, match="'backups' is no option"):
        ort.InferenceSession(path, backups=True)


def test_a_run_that_needs_too_much_memory_is_an_error():
    nodes = [node("Expand", ["w", "shape"], ["y"])]
    proto = model(nodes, {"shape": (INT64, [2])}, {"y": (FLOAT, None)}, {"w": noise(64)})
    session = ort.InferenceSession(proto.SerializeToString())
    with pytest.raises(Exception, match="alloc"):
        session.run(None, {"shape": np.array([2**48, 64])})
    assert same(session.run(None, {"shape": np.array([1, 64])}), [noise(64)[None]])


def test_a_torch_module_that_holds_a_guarded_session_is_not_told_to_guard_it(session, net):
    net.held = session
    assert bitmend.protect(net, min_coverage=1).coverage.skipped == {}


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
        print(isinstance(session.guard, bitmend.Guard))
        try:
            bitmend.protect(session)
        except ImportError as error:
            print(error)
    """
    counts, facts, error = python(program, path).splitlines()
    assert (counts, facts) == ("3 2", "True") and "bitmend[torch]" in error
