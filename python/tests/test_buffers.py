"""`protect_buffers`, over memory that no torch tensor holds."""

import array
import ctypes
import gc
import mmap
import time
import types
import weakref

import numpy as np
import pytest

import bitmend
from support import python
from test_scenarios import COUNTS, LINES, Run

# Arrays record no writes, and one that takes another's place vouches for all its bits.
NEEDS_MORE = ("own", "reloads", "adds", "flip big, record move big")
NEEDS_MORE += tuple(f"record {what}" for what in ("load", "restore", "add", "one"))


class Engine:
    """Stands where the scenarios have a module."""

    own = stuck = None

    def __init__(self, values):
        self.arrays = {name: array.copy() for name, array in values.items()}
        self.strikes = []

    def read(self):
        return {name: array.copy() for name, array in self.arrays.items()}

    def forward(self):
        while self.strikes:
            self.arrays[self.strikes.pop()].view(np.uint32)[77] ^= 1 << 30
        if self.stuck:
            name, value = self.stuck
            self.arrays[name].view(np.uint32)[COUNTS[name] // 2] = value
        return self.read()

    def __call__(self):
        return self.guard.run(self.forward)


class BufferRun(Run):
    def protect(self, options, folder):
        self.save_backup(options, folder)
        self.model = Engine(self.first)
        self.model.guard = bitmend.protect_buffers(self.model.arrays, **options)
        self.guard = self.model.guard

    def bits(self, name):
        return self.model.arrays[name].view(np.uint32)

    def write(self, how, what, name):
        other, one, arrays = self.weights(name), COUNTS[name] // 8, self.model.arrays

        def change(array):
            if what == "one":
                array[one] = other[0]
            elif what == "mask":
                array[:2] = -1e4, -np.inf
            elif what in ("add", "spoil"):
                array += np.float32(0.001)
            elif what != "move":
                array[:] = {"load": other, "restore": self.first[name]}.get(what, array)
            return array.copy() if what == "move" else array

        with self.declared(how):
            arrays[name] = change(arrays[name])
            if what == "spoil":
                self.fault("flip", name)
        self.written[name] = change(self.written[name].copy())

    def reload(self):
        self.written = {name: self.weights(name) for name in COUNTS}
        with self.guard.updating():
            for name, values in self.model.arrays.items():
                values[:] = self.written[name]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("line", [n for n in LINES if not any(word in n for word in NEEDS_MORE)])
def test_buffers_pass(line, tmp_path):
    BufferRun.play(line, tmp_path)


def test_a_numpy_engine_is_guarded_without_torch():
    python("""
        import sys
        sys.modules["torch"] = None
        import bitmend, numpy as np

        weights = {"w": np.random.default_rng(0).normal(0, 0.1, (300, 300)).astype("f4")}
        answer = lambda: (np.ones(300, "f4") @ weights["w"]).tobytes()
        clean, guard = answer(), bitmend.protect_buffers(weights)
        weights["w"].view("u4")[7, 9] ^= 1 << 30
        assert answer() != clean
        (event,) = guard.scan().events
        assert answer() == clean and (event.tensor, event.index) == ("w", 7 * 300 + 9)
    """)


KINDS = {
    "f16": lambda memory: np.frombuffer(memory, "f2"),
    "f32": lambda memory: memoryview(memory).cast("f"),
    "f64": lambda memory: (ctypes.c_double * 750).from_buffer(memory),
    "i8": lambda memory: np.frombuffer(memory, "i1").reshape(60, 100).T,
    "i32": lambda memory: np.frombuffer(memoryview(memory).toreadonly(), "i4"),
    "u8": lambda memory: memory,
    "u16": lambda memory: np.frombuffer(memory, [("scale", "f2"), ("codes", "u1", 4)]),
    "u32": lambda memory: np.frombuffer(memory, ">f4"),
    "u64": lambda memory: np.frombuffer(memory, "c16"),
    "bf16": lambda memory: np.frombuffer(memory, pytest.importorskip("ml_dtypes").bfloat16),
}


@pytest.mark.filterwarnings("ignore:bitmend")
@pytest.mark.parametrize("dtype", KINDS)
def test_any_buffer_is_repaired(dtype):
    memory = bytearray(np.random.default_rng(0).bytes(6000))
    kept, guard = bytes(memory), bitmend.protect_buffers({"w": KINDS[dtype](memory)})
    assert (guard.coverage.tensors[0].dtype, guard.coverage.protected_bytes) == (dtype, 6000)
    for at in (0, 777, 5999):
        memory[at] ^= 0x41
    assert guard.scan().repaired == 3 and memory == kept


@pytest.mark.parametrize("wrap", [lambda view: view, memoryview])
def test_the_gaps_of_a_view_are_never_written(wrap):
    base = np.arange(20000, dtype="f4").reshape(200, 100)
    guard = bitmend.protect_buffers({"w": wrap(base[5:, 7:18:2])})
    assert guard.coverage.protected_bytes == 195 * 6 * 4
    base[5, 8] = -1
    base.view("u4")[6, 9] ^= 1 << 20
    assert [event.index for event in guard.scan().events] == [7]
    assert (base[5, 8], base[6, 9]) == (-1, 609)


def test_a_buffer_cannot_be_freed_until_the_guard_lets_go():
    buffers = {"map": mmap.mmap(-1, 4096), "array": array.array("f", range(99))}
    with bitmend.protect_buffers(buffers):
        for free in (buffers["map"].close, buffers["array"].pop):
            with pytest.raises(BufferError):
                free()
    buffers["map"].close()


def test_an_array_that_numpy_has_moved_is_not_read():
    buffers = {"w": np.ones(100_000, "f4")}
    guard = bitmend.protect_buffers(buffers)
    buffers["w"].resize(10_000_000, refcheck=False)
    with pytest.raises(bitmend.WeightsChanged, match="w has moved"):
        guard.scan()


def test_the_scrubber_repairs_and_ends_with_its_guard():
    weights = np.linspace(0, 1, 5000, dtype="f4")
    guard, alive = bitmend.protect_buffers({"w": weights}, scrub_rate=1e8), weakref.ref(weights)
    weights.view("u4")[0] ^= 1 << 30
    deadline = time.monotonic() + 60
    while weights[0] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert weights[0] == 0
    del guard, weights
    while alive() is not None and time.monotonic() < deadline:
        gc.collect()
    assert alive() is None


def on_a_gpu(device):
    layout = {"data": (4096, False), "shape": (9,), "typestr": "<f4", "version": 3}
    return types.SimpleNamespace(__cuda_array_interface__=layout, __dlpack_device__=lambda: device)


def test_a_cuda_array_is_described_with_its_device():
    from bitmend._core.buffers import _Held

    assert _Held("w", on_a_gpu((2, 3))).region == ("w", 4096, ((9, 1), (1, 1)), "f32", 3)


@pytest.mark.parametrize(
    ("buffers", "error", "text"),
    [
        ([np.ones(3)], TypeError, "takes a dict of arrays, not list"),
        ({}, ValueError, "nothing to guard"),
        ({"w": np.ones(0)}, ValueError, "nothing to guard"),
        ({1: np.ones(3)}, TypeError, "names that are strings"),
        ({"w": [1.0]}, TypeError, "'w' is a list, not a NumPy array"),
        ({"w": np.float32(1)}, TypeError, "shows only a copy"),
        ({"w": np.array([None])}, TypeError, "'w' holds object"),
        ({"w": np.zeros(2, [("a", [("b", "O")])])}, TypeError, "not numbers or bytes"),
        ({"w": np.ones(3)[::-1]}, ValueError, "negative stride"),
        ({"w": on_a_gpu((10, 0))}, ValueError, "NVIDIA"),
    ],
)
def test_bad_input_is_refused(buffers, error, text):
    with pytest.raises(error, match=text):
        bitmend.protect_buffers(buffers)


def test_a_mapping_that_makes_copies_is_refused(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.ones(3))
    with np.load(tmp_path / "m.npz") as file, pytest.raises(TypeError, match="a new array each"):
        bitmend.protect_buffers(file)


def test_inject_takes_the_mapping():
    arrays = {"w": np.linspace(-1, 1, 1000, dtype=np.float32)}
    kept, guard = arrays["w"].copy(), bitmend.protect_buffers(arrays)
    with bitmend.inject(arrays, "flips=1", 0):
        assert not np.array_equal(arrays["w"], kept)
    assert np.array_equal(arrays["w"], kept)
    bitmend.inject(arrays, "at=w[7],bits=30")
    assert guard.scan().repaired == 1 and np.array_equal(arrays["w"], kept)


@pytest.mark.filterwarnings("ignore:coroutine")
def test_run_refuses_work_that_is_left_for_later():
    async def later():
        pass

    async def stream():
        yield

    guard, steps = bitmend.protect_buffers({"w": np.ones(8, np.float32)}), (n for n in range(2))
    for call in (later, stream, lambda: steps):
        with pytest.raises(TypeError, match="would be unguarded"):
            guard.run(call)
    assert guard.run(lambda: next(steps)) == 0
