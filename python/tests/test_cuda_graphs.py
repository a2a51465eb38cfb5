"""Guarded models in CUDA graphs."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bitmend
from cuda_support import bits, flip, ruin, wipe
from support import Net, differences, snapshot

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.real_gpu


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def net():
    return Net().eval().cuda()


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8).cuda()


def capture(model, x, warm_up=True):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if warm_up:
            model(x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    graph.replay()
    return graph, output


def test_a_captured_graph_repairs_on_replay(net, x):
    events = []
    guard = bitmend.protect(net, on_event=events.append)
    graph, output = capture(net, x)
    expected = output.clone()
    assert guard.poll().clean
    for index in range(3):
        flip(net.fc.weight, index)
        graph.replay()
        assert guard.poll().repaired == 1 and torch.equal(output, expected)
    assert [event.index for event in events] == [0, 1, 2]


def test_poll_refuses_a_replay_that_ran_on_damage(net, x):
    guard = bitmend.protect(net)
    graph, output = capture(net, x)
    expected = output.clone()
    wipe(net.fc.weight)
    graph.replay()
    with pytest.raises(bitmend.IntegrityError) as caught:
        guard.poll()
    assert caught.value.retryable
    graph.replay()
    guard.poll()
    assert torch.equal(output, expected)


def test_a_captured_graph_follows_a_reseal_and_outlives_the_guard(net, x):
    guard = bitmend.protect(net)
    graph, _ = capture(net, x)
    net.load_state_dict(Net().state_dict())
    kept = snapshot(net)
    flip(net.fc.weight)
    graph.replay()
    assert guard.poll().repaired == 1 and not differences(net, kept)

    guard.detach()
    flip(net.fc.weight)
    graph.replay()
    assert differences(net, kept) == ["fc.weight"]


def test_poll_refuses_every_replay_once_a_buffer_has_moved(net, x):
    guard = bitmend.protect(net)
    graph, output = capture(net, x)
    expected, old = output.clone(), net.bn.running_mean
    with guard.updating():
        net.bn.running_mean = old.clone()
    assert torch.equal(net(x), expected) and guard.poll().clean
    flip(net.fc.bias)
    for _ in range(2):
        graph.replay()
        with pytest.raises(bitmend.IntegrityError, match=r"(?i)capture"):
            guard.poll()
        assert not torch.equal(output, expected)
    assert torch.equal(net(x), expected)
    graph, output = capture(net, x)
    assert guard.poll().clean and torch.equal(output, expected)


class Growing(Net):
    """An eager forward on a larger batch replaces a buffer, as a rotary embedding's cache does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2, 1))

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = self.table.new_zeros(len(x), 1)
        return super().forward(x) + self.table[: len(x)]


def test_no_replay_is_accepted_unscanned_after_a_forward_has_replaced_a_buffer(x):
    model = Growing().eval().cuda()
    guard = bitmend.protect(model)
    graph, output = capture(model, x)
    expected, _kept_for_the_graph = output.clone(), model.table
    model(torch.cat([x, x]))
    flip(model.fc.bias)
    graph.replay()
    assert not torch.equal(output, expected)
    with pytest.raises(bitmend.IntegrityError):
        guard.poll()


class Caching(Net):
    """Adds to a static cache in each forward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 256))

    def forward(self, x):
        output = super().forward(x)
        self.cache.add_(1)
        return output


@pytest.mark.parametrize("recheck", [None, False])
@pytest.mark.parametrize("warm_up", [False, True])
def test_a_cache_that_replays_write_to_is_never_repaired(x, warm_up, recheck):
    model = Caching().eval().cuda()
    expected = model(x)
    guard = bitmend.protect(model, **{} if recheck is None else {"recheck": recheck})
    graph, output = capture(model, x, warm_up)
    count = model.cache.clone()
    assert guard.poll().clean
    for repairs in range(1, 4):
        flip(model.fc.bias)
        graph.replay()
        assert guard.poll().repaired == 1 and torch.equal(output, expected)
        assert torch.equal(model(x), expected) and guard.scan().clean
        assert torch.equal(model.cache, count + 2 * repairs) and guard.stats.repaired == repairs


def repair_in_an_update(net, x, guard):
    flip(net.fc.weight)
    with guard.updating():
        pass


def fail_a_forward(net, x, guard):
    wipe(net.fc.weight)
    accepted(lambda: net(x))


def repair_in_a_scan(net, x, guard):
    flip(net.fc.weight)
    guard.scan()


@pytest.mark.parametrize("before", [repair_in_an_update, fail_a_forward, repair_in_a_scan])
def test_a_capture_survives_a_repair_just_before_it(net, x, before):
    expected, guard = net(x), bitmend.protect(net)
    before(net, x, guard)
    assert guard.stats.repaired > 0
    graph, output = capture(net, x, warm_up=False)
    flip(net.fc.bias)
    graph.replay()
    assert guard.poll().repaired == 1 and torch.equal(output, expected)


def test_a_capture_survives_a_repair_by_the_scrubber_in_the_middle_of_it(net, x):
    expected, guard = net(x), bitmend.protect(net, scrub_rate=1e8)
    graph = torch.cuda.CUDAGraph()

    def strike():
        with torch.cuda.stream(side):
            word.bitwise_xor_(1 << 30)

    side, word = torch.cuda.Stream(), bits(net.fc.bias)[:1]
    with ThreadPoolExecutor(1) as pool:
        # torch's first use of a thread or a kernel may wait for the device.
        pool.submit(word.bitwise_xor_, 0).result()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            pool.submit(strike).result()
            deadline = time.monotonic() + 60
            while not guard.stats.repaired and time.monotonic() < deadline:
                time.sleep(0.01)
            output = net(x)
    assert guard.stats.repaired == 1
    graph.replay()
    assert guard.poll().clean and torch.equal(output, expected)
    guard.detach()


def sleeping_stream(seconds=1.0):
    """A stream that is busy for at least about that long."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(2e9 * seconds))
    return stream


def accepted(call):
    """What `call` returns, or None if the guard refuses it."""
    try:
        return call()
    except bitmend.IntegrityError as error:
        assert error.retryable


@real_gpu("streams that lag")
def test_an_eager_forward_beside_a_replay_is_never_accepted_on_damage(net, x):
    # So that a spoilt forward is refused, and not run again.
    net.conv.register_forward_hook(lambda *_: None)
    guard = bitmend.protect(net)
    graph, output = capture(net, x)
    expected, streams, refused = output.clone(), [torch.cuda.Stream() for _ in range(2)], 0
    for lag in range(200):
        wipe(net.fc.weight)
        torch.cuda.synchronize()
        # Both wait for one event, so that they start together, a little apart each time.
        start = sleeping_stream(0.002).record_event()
        with torch.cuda.stream(streams[0]):
            start.wait()
            torch.cuda._sleep(max(lag - 100, 0) * 3000)
            graph.replay()
        with torch.cuda.stream(streams[1]):
            start.wait()
            torch.cuda._sleep(max(100 - lag, 0) * 3000)
            eager = accepted(lambda: net(x))
        polled = accepted(guard.poll)
        torch.cuda.synchronize()
        assert eager is None or torch.allclose(eager, expected, atol=1e-3)
        assert polled is None or torch.equal(output, expected)
        refused += eager is None
    assert refused > 0


@real_gpu("streams that lag")
def test_poll_waits_for_a_replay_on_any_stream_and_for_no_other_work(net, x):
    guard = bitmend.protect(net)
    graph, _ = capture(net, x)
    flip(net.fc.weight, 1), flip(net.fc.weight, 1)
    torch.cuda.synchronize()
    busy = sleeping_stream(2)
    with torch.cuda.stream(sleeping_stream(0.2)):
        flip(net.fc.weight)
        graph.replay()
    assert guard.poll().repaired == 1 and not busy.query()


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_capture_survives_the_scrubber_a_poll_and_the_end_of_a_captured_guard(net, x, mode):
    guard = bitmend.protect(net, scrub_rate=1e8)
    other = Net().eval().cuda()
    bitmend.protect(other)
    earlier, _ = capture(other, x)
    expected, graph = net(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode), ThreadPoolExecutor(1) as pool:
        output = net(x)
        del other
        gc.collect()
        assert guard.poll().clean and pool.submit(guard.poll).result().clean
        # The scrubber takes some steps.
        time.sleep(0.3)
    flip(net.fc.weight)
    graph.replay()
    guard.poll()
    assert torch.equal(output, expected) and guard.stats.repaired == 1
    guard.detach()
    del earlier


@real_gpu("compiler for its tensors")
def test_reduce_overhead_captures_beside_the_scrubber(net, x):
    expected = net(x)
    run = torch.compile(net, mode="reduce-overhead")
    with bitmend.protect(run, scrub_rate=1e8) as guard:
        # It warms up, captures, and then replays.
        for step in range(5):
            flip(net.fc.weight, step)
            assert torch.allclose(run(x), expected, atol=1e-2)
        assert guard.stats.repaired == 5
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert manager is not None and any(manager.get_roots()), "no graph was captured"


@real_gpu("make_graphed_callables")
def test_a_graphed_callable_is_guarded(net, x):
    expected, guard = net(x), bitmend.protect(net)
    with torch.enable_grad():
        assert torch.cuda.make_graphed_callables(net, (x.clone(),)) is net
    flip(net.fc.weight)
    assert torch.allclose(net(x), expected, atol=1e-3) and guard.stats.repaired == 1
    ruin(net.fc.weight)
    with pytest.raises(bitmend.IntegrityError) as caught:
        net(x)
    assert not caught.value.retryable
