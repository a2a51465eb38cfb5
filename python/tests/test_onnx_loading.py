"""What making a guarded session needs, and what it leaves alone."""

import os
import subprocess
import sys

import numpy as np
import pytest

import bitmend.onnx as ort
from onnx_support import (
    FEED,
    FLOAT,
    INT64,
    classifier,
    model,
    node,
    noise,
    onnx,
    options_with,
    plain,
    repairs,
    save,
)
from support import python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it holds only on Linux")


def test_models_come_as_bytes_with_external_data_or_in_the_engines_format(path, clean, tmp_path):
    external, own_format = tmp_path / "it's é.onnx", tmp_path / "model.ort"
    save(classifier(), external, save_as_external_data=True, location="weights.bin")
    plain(path, options_with(optimized_model_filepath=str(own_format), log_severity_level=3))
    sources = [path.read_bytes(), str(external), own_format, own_format.read_bytes()]
    sessions = [ort.InferenceSession(source, min_coverage=1) for source in sources]
    (tmp_path / "weights.bin").write_bytes(b"")
    assert all(repairs(session, FEED, clean) for session in sessions)


def test_an_old_model_with_equal_constants_runs():
    weights = {"w": noise(64, 64), "s": np.array([-1, 64]), "t": np.array([-1, 64])}
    nodes = [
        node("Reshape", ["x", "s"], ["a"]),
        node("MatMul", ["a", "w"], ["b"]),
        node("Reshape", ["b", "t"], ["y"]),
    ]
    inputs = {"x": (FLOAT, ["n", 64]), "w": (FLOAT, [64, 64]), "s": (INT64, [2]), "t": (INT64, [2])}
    proto = model(nodes, inputs, {"y": (FLOAT, None)}, weights)
    proto.ir_version, proto.opset_import[0].version = 3, 9
    session, feed = ort.InferenceSession(proto.SerializeToString()), {"x": noise(2, 64)}
    assert [port.name for port in session.get_inputs()] == ["x"]
    clean = plain(proto.SerializeToString()).run(None, feed)
    assert repairs(session, feed, clean, "flips=9,bits=30,tensors=w*")


@linux
def test_no_folder_is_written_to_and_no_file_stays_open(path, clean, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    monkeypatch.setenv("TMPDIR", str(gone))
    gone.rmdir()
    before = len(os.listdir("/proc/self/fd"))
    sessions = [ort.InferenceSession(source) for source in (path.read_bytes(), path)]
    assert all(repairs(session, FEED, clean) for session in sessions)
    assert repairs(sessions[1], FEED, clean, "ber=0.01")
    assert len(os.listdir("/proc/self/fd")) <= before and os.listdir(tmp_path) == [path.name]


@linux
@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_is_cut_short_meanwhile_is_an_error_and_no_crash(external, tmp_path):
    # The engine maps external data, and reads that of a convolution in order to reorder it.
    nodes = [node("Conv", [f"x{n}", f"w{n}"], [f"x{n + 1}"], pads=[1] * 4) for n in range(8)]
    weights = {f"w{n}": noise(256, 256, 3, 3, seed=n, scale=0.02) for n in range(8)}
    proto = model(nodes, {"x0": (FLOAT, [1, 256, 2, 2])}, {"x8": (FLOAT, None)}, weights)
    path = save(proto, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    program = """
        import os, sys, threading, time, warnings
        from pathlib import Path
        import numpy as np
        import bitmend.onnx as ort

        warnings.simplefilter("error")
        path, data = map(Path, sys.argv[1:])
        whole, feed = data.read_bytes(), {"x0": np.ones((1, 256, 2, 2), np.float32)}
        start = time.perf_counter()
        clean = ort.InferenceSession(path).run(None, feed)[0]
        seconds, errors = time.perf_counter() - start, 0
        for delay in np.linspace(0, seconds / 2, 12):
            data.write_bytes(whole)
            (cutter := threading.Timer(delay, os.truncate, [data, 5000])).start()
            try:
                session = ort.InferenceSession(path)
            except Exception:
                errors += 1
            else:
                assert (session.run(None, feed)[0] == clean).all()
            cutter.join()
        print(errors)
    """
    assert int(python(program, path, tmp_path / "m.data" if external else path)) > 0


def test_the_programs_shared_allocator_stays_and_serves_guarded_sessions_too():
    nodes = [node("Expand", ["w", "shape"], ["y"])]
    proto = model(nodes, {"shape": (INT64, [2])}, {"y": (FLOAT, None)}, {"w": noise(64)})
    program = """
        import sys
        import numpy as np
        import bitmend.onnx as ort, onnxruntime

        arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        cpu = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(cpu, ort.OrtArenaCfg(4 << 20, -1, -1, -1))
        for module, shares in [(ort, 0), (onnxruntime, 1), (ort, 1), (onnxruntime, 1), (ort, 0)]:
            options = ort.SessionOptions()
            options.add_session_config_entry("session.use_env_allocators", str(shares))
            session = module.InferenceSession(bytes.fromhex(sys.argv[1]), options)
            session.run(None, {"shape": np.array([2, 64])})
            try:
                session.run(None, {"shape": np.array([1 << 16, 64])})
                print("free")
            except Exception:
                print("limited")
    """
    limits = python(program, proto.SerializeToString().hex()).split()
    assert limits == ["free", "limited", "limited", "limited", "free"]


@pytest.mark.slow
def test_a_model_over_2_gib_is_guarded(tmp_path):
    count, side = 9, 8192
    nodes = [node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(count)]
    proto = model(nodes, {"x0": (FLOAT, [1, side])}, {f"x{count}": (FLOAT, None)}, {})
    values = noise(side, side, scale=side**-0.5)
    for n in range(count):
        np.roll(values, n).tofile(tmp_path / f"w{n}")
        tensor = proto.graph.initializer.add(name=f"w{n}", dims=values.shape, data_type=FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"w{n}")
    path, feed = save(proto, tmp_path / "model.onnx"), {"x0": noise(1, side)}
    clean = plain(path).run(None, feed)
    session = ort.InferenceSession(path, min_coverage=1)
    assert session.guard.coverage.protected_bytes > 2**31 and repairs(session, feed, clean)


def command_error(path, library):
    """What the command says, which loads the engine's shared library as a Rust program does."""
    environment = os.environ | {"ORT_DYLIB_PATH": str(library), "ORT_DISABLE_TELEMETRY": ""}
    command = [sys.executable, "-m", "bitmend", "bench", "--model", path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 2
    return done.stdout + done.stderr


def build(source, library):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, check=True)
    return library


@linux
def test_a_missing_wrong_or_old_library_is_an_error_that_says_what_to_do(path, tmp_path):
    source = b"""
        static const char *version(void) { return "1.22.1"; }
        static const void *base[] = {0, version};
        const void *OrtGetApiBase(void) { return base; }
    """
    for library, cause in [
        (tmp_path / "absent.so", "No such file"),
        (tmp_path, "lacks it"),
        ("libm.so.6", "another library"),
        (build(source, tmp_path / "old.so"), "1.22.1, which is too old"),
    ]:
        error = command_error(path, library)
        assert cause in error and "pip install" in error


@linux
def test_telemetry_is_off_before_the_library_loads(path, tmp_path):
    source = b"""
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void tell(void) { puts(getenv("ORT_DISABLE_TELEMETRY")); }
    """
    assert command_error(path, build(source, tmp_path / "double.so")).startswith("1\n")


def test_telemetry_is_off_before_the_module_loads_and_an_old_one_is_refused(tmp_path):
    (tmp_path / "onnxruntime/capi").mkdir(parents=True)
    (tmp_path / "onnxruntime/capi/_pybind_state.py").touch()
    source = "import os; print(os.environ['ORT_DISABLE_TELEMETRY']); __version__ = '1.22.1'"
    (tmp_path / "onnxruntime/__init__.py").write_text(source)
    program = """
        import os, sys
        del os.environ["ORT_DISABLE_TELEMETRY"]
        sys.path.insert(0, sys.argv[1])
        try:
            import bitmend.onnx
        except ImportError as error:
            print(error)
    """
    switch, error = python(program, tmp_path).splitlines()
    assert switch == "1" and "too old" in error and "pip install" in error
