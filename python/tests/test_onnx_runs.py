"""Every way to run a session is guarded, against faults before a run and during one."""

import queue
import threading
import time

import numpy as np
import pytest

import bitmend
import bitmend.onnx as ort
from onnx_support import FLOAT, memory, model, node, noise, options_with, plain, same, unguarded

LAYERS, X = 4, noise(64, 256)
MODEL = model(
    [node("MatMul", [f"h{n}", f"w{n}"], [f"h{n + 1}"]) for n in range(LAYERS)],
    {"h0": (FLOAT, X.shape)},
    {f"h{LAYERS}": (FLOAT, X.shape)},
    {f"w{n}": noise(256, 256, seed=n, scale=1 / 16) for n in range(LAYERS)},
).SerializeToString()
OUTPUT, FEED = f"h{LAYERS}", {"h0": X}
CLEAN = plain(MODEL).run(None, FEED)


def new_session(**options):
    # `run_async` needs a thread to run on.
    return ort.InferenceSession(MODEL, options_with(intra_op_num_threads=2), **options)


def by_values(session, options=None):
    feed = {"h0": ort.OrtValue.ortvalue_from_numpy(X)}
    return [value.numpy() for value in session.run_with_ort_values(None, feed, options)]


def by_vectors(session, options=None):
    feeds, fetches = (ort.capi._pybind_state.OrtValueVector() for _ in range(2))
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(X)._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    options = options or ort.RunOptions()
    session.run_with_ortvaluevector(options, ["h0"], feeds, [OUTPUT], fetches, [cpu])
    return [fetches[0].numpy().copy()]


def by_binding(session, options=None, binding=None):
    binding = binding or session.io_binding()
    binding.bind_cpu_input("h0", X)
    binding.bind_output(OUTPUT)
    session.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()


def by_foreign_binding(session, options=None):
    return by_binding(session, options, ort.IOBinding(session))


def in_place(session, options=None):
    binding, x = session.io_binding(), X.copy()
    binding.bind_input("h0", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output(OUTPUT, ort.OrtValue.ortvalue_from_numpy(x))
    session.run_with_iobinding(binding, options)
    return [x]


def by_callback(session, options=None):
    answers = queue.Queue()
    session.run_async(None, FEED, lambda *answer: answers.put(answer), "mine", options)
    outputs, data, error = answers.get(timeout=300)
    assert data == "mine" and bool(outputs) != bool(error)
    if error:
        raise RuntimeError(error)
    return outputs


def by_run(session, options=None):
    return session.run(None, FEED, options)


REPEATABLE = [by_run, by_values, by_binding, by_callback]
OTHERS = [by_vectors, by_foreign_binding, in_place]


@pytest.mark.parametrize("run", REPEATABLE + OTHERS)
def test_a_fault_before_a_run_is_repaired_or_refused(run):
    session = new_session()
    bitmend.inject(session, "flips=5,bits=30", seed=0)
    assert not same(unguarded(session, FEED), CLEAN)
    assert same(run(session), CLEAN) and session.guard.stats.repaired == 5
    bitmend.inject(session, "ber=0.01", seed=0)
    with pytest.raises(bitmend.IntegrityError):
        run(session)


def strike_after_the_scan(session, monkeypatch, count=5):
    """The next run finds sound weights, and then computes from damaged ones."""
    guard, core = session.guard, session.guard._core

    class Striking:
        def __getattr__(self, name):
            return getattr(core, name)

        def begin(self, *call):
            forward = core.begin(*call)
            monkeypatch.setattr(guard, "_core", core)
            # Unlike `inject`, this tells the guard nothing.
            memory(session)["w1:packed"][3 : 4 * count : 4] ^= 0x40
            assert not same(unguarded(session, FEED), CLEAN)
            return forward

    monkeypatch.setattr(guard, "_core", Striking())


@pytest.mark.parametrize("run", REPEATABLE)
def test_a_run_that_a_fault_has_struck_is_repeated(run, monkeypatch):
    session = new_session()
    strike_after_the_scan(session, monkeypatch)
    assert same(run(session), CLEAN) and session.guard.stats.repaired == 5


@pytest.mark.parametrize("run", OTHERS)
def test_one_that_may_have_changed_its_inputs_is_refused(run, monkeypatch):
    session = new_session()
    strike_after_the_scan(session, monkeypatch)
    with pytest.raises(bitmend.IntegrityError) as error:
        run(session)
    assert error.value.retryable and same(run(session), CLEAN)


def test_a_callback_is_told_of_damage_beyond_repair(monkeypatch):
    session = new_session()
    strike_after_the_scan(session, monkeypatch, count=256 * 256)
    with pytest.raises(RuntimeError, match="IntegrityError"):
        by_callback(session)


@pytest.mark.parametrize("run", [by_run, by_binding, by_callback])
def test_run_options_apply(run):
    session, options = new_session(), ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert same(run(session, options), CLEAN) and same(run(session, options), CLEAN)
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        run(session, options)


def wrong_answers(session, flips):
    """Serves without pause while another thread flips top exponent bits, one at a time."""
    random, blocks = np.random.default_rng(0), list(memory(session).values())

    def strike():
        for count in range(flips):
            time.sleep(random.uniform(0, 0.003))
            block = blocks[random.integers(len(blocks))]
            block[4 * random.integers(len(block) // 4) + 3] ^= 0x40
            while session.guard.stats.repaired <= count and not stop.is_set():
                time.sleep(0.001)

    striker, stop, wrong = threading.Thread(target=strike), threading.Event(), 0
    striker.start()
    try:
        while striker.is_alive():
            try:
                wrong += not same(session.run(None, FEED), CLEAN)
            except bitmend.IntegrityError as error:
                assert error.retryable
    finally:
        stop.set()
        striker.join()
    return wrong


def test_flips_at_random_moments_give_no_wrong_answer():
    assert any(wrong_answers(new_session(recheck=False), 30) for _ in range(20))
    session = new_session()
    assert wrong_answers(session, 100) == 0 and session.guard.stats.repaired == 100
