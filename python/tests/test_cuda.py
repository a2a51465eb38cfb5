"""Models on NVIDIA GPUs. These tests need only torch, NumPy and pytest; one needs Ray."""

import contextlib
import gc
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from support import INTEGERS, Net, cloned_state, differences, python, snapshot

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPUS < 1, reason="needs an NVIDIA GPU")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two NVIDIA GPUs")


def bits(tensor):
    """A flat view through which torch, not Bitmend, writes faults, and records nothing."""
    return tensor.data.view(-1).view(INTEGERS[tensor.element_size()])


def flip(tensor, index=0):
    bits(tensor)[index] ^= 1 << (8 * tensor.element_size() - 2)


def ruin(tensor):
    bits(tensor).bitwise_xor_(torch.randint_like(bits(tensor), 1, 8))


def wipe(tensor):
    """More than a tile's code can mend, so that the parity is needed."""
    bits(tensor)[1000:9000] = 0


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def net():
    return Net().eval().cuda()


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, device="cuda")


@pytest.mark.parametrize("policy", ["exact", "zscore"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_flip_is_repaired_before_the_forward(net, x, dtype, policy):
    net, x, events = net.to(dtype), x.to(dtype), []
    expected, kept = net(x), snapshot(net)
    guard = bitmend.protect(net, policy=policy, on_event=events.append)
    assert torch.equal(net(x), expected) and not events
    flip(net.fc.weight, 17)
    assert torch.equal(net(x), expected) and not differences(net, kept)
    assert [(event.tensor, event.index) for event in events] == [("fc.weight", 17)]
    assert guard.scan().clean


def test_median_and_mad_are_torchs(net):
    net.conv.half()
    net.bn.bfloat16()
    covered = {tensor.name: tensor for tensor in bitmend.protect(net).coverage.tensors}
    for name, weight in net.named_parameters():
        median = weight.median()
        assert covered[name].median == median.item()
        assert covered[name].mad == (weight - median).abs().median().item()


def test_a_forward_that_ran_on_a_wiped_run_is_retryable(net, x):
    expected, _ = net(x), bitmend.protect(net)
    wipe(net.fc.weight)
    with pytest.raises(bitmend.IntegrityError) as caught:
        net(x)
    assert caught.value.retryable and torch.equal(net(x), expected)


def test_the_guards_error_wins_over_the_forwards(net, x):
    expected, state, _ = net(x), cloned_state(net), bitmend.protect(net)
    ruin(net.fc.weight)
    for images in (x[:, :1], x):
        with pytest.raises(bitmend.IntegrityError) as caught:
            net(images)
        assert not caught.value.retryable
    net.load_state_dict(state)
    assert torch.equal(net(x), expected)


def test_the_scan_is_queued_on_the_current_stream(net, x):
    expected, guard = net(x), bitmend.protect(net)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A scan on any other stream would come before this flip.
        torch.cuda._sleep(200_000_000)
        flip(net.fc.weight)
        assert torch.equal(net(x), expected)
    assert guard.stats.repaired == 1


def test_threads_on_their_own_streams(net, x):
    expected, guard = net(x), bitmend.protect(net)
    flip(net.fc.weight)
    torch.cuda.synchronize()

    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return all(torch.allclose(net(x), expected, atol=1e-3) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(4)))
    assert (guard.stats.scans, guard.stats.repaired) == (200, 1)


def test_the_guard_follows_a_model_between_devices():
    model = Net().eval()
    kept, guard = snapshot(model), bitmend.protect(model)
    for device in ("cuda", "cpu", "cuda"):
        flip(model.conv.weight)
        model.to(device)
        flip(model.fc.weight)
        model(torch.ones(1, 3, 8, 8, device=device))
    assert guard.stats.repaired == 6 and not differences(model, kept)


def test_a_fused_step_is_an_update(net, x):
    bitmend.protect(net)
    net.fc.bias.grad = torch.ones_like(net.fc.bias)
    torch.optim.Adam([net.fc.bias], fused=True).step()
    with pytest.raises(bitmend.WeightsChanged, match=r"fc\.bias"):
        net(x)


def test_inject(net, x):
    expected, kept = net(x), snapshot(net)
    with bitmend.inject(net, "flips=20", seed=1) as injection:
        assert set(differences(net, kept)) == {change.tensor for change in injection.changes}
    assert not differences(net, kept)
    guard = bitmend.protect(net)
    injection = bitmend.inject(net, "ber=1e-5", seed=1)
    assert torch.equal(net(x), expected) and guard.stats.repaired == len(injection.changes)


def test_no_cast_of_a_damaged_weight_outlives_the_repair(net, x):
    bitmend.protect(net)
    with torch.autocast("cuda", torch.float16):
        expected = net(x)
        torch.clear_autocast_cache()
        flip(net.conv.weight)
        net.conv(x)
        assert torch.equal(net(x), expected)


def test_torch_compile(net, x):
    guard, run = bitmend.protect(net), torch.compile(net, backend="aot_eager")
    expected = run(x)
    flip(net.fc.weight)
    assert torch.equal(run(x), expected) and guard.stats.repaired == 1


def capture(model, x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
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


def test_an_eager_forward_beside_a_replay_is_never_accepted_on_damage(net, x):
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


def test_a_scan_does_not_wait_for_another_streams_backlog(net, x):
    guard = bitmend.protect(net)
    streams = [torch.cuda.Stream() for _ in range(2)]

    def serve(stream, cycles):
        with torch.cuda.stream(stream), torch.no_grad():
            torch.cuda._sleep(cycles)
            return net(x)

    with ThreadPoolExecutor(1) as pool:
        # torch's own first use of a thread or a stream may wait for the device.
        pool.submit(serve, streams[0], 0).result(), serve(streams[1], 0)
        behind = pool.submit(serve, streams[0], 4_000_000_000)
        while guard.stats.scans < 3 and not behind.done():
            time.sleep(0.01)
        serve(streams[1], 0)
        assert not behind.done()
        behind.result()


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


def test_the_parity_works_when_torchs_cache_holds_the_whole_device(net, x):
    kept, guard = snapshot(net), bitmend.protect(net)
    wipe(net.fc.weight)
    held, size = [], 1 << 36
    try:
        while size >= 1 << 19:
            try:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                size //= 2
        report = guard.scan()
    finally:
        held.clear()
        torch.cuda.empty_cache()
    assert report.repaired > 7000 and not differences(net, kept)


def test_the_parity_rebuilds_several_tiles_and_a_large_injection_is_undone(net):
    kept = snapshot(net)
    with bitmend.inject(net, "ber=0.1", seed=1) as injection:
        assert len(injection.changes) > 65_536
        weight = bits(net.fc.weight).cpu().numpy().view("u4")
        changes = [change for change in injection.changes if change.tensor == "fc.weight"]
        assert all(weight[change.index] == change.new_bits for change in changes)
    assert not differences(net, kept)
    guard = bitmend.protect(net)
    bits(net.fc.weight)[100:16_484] = 0
    assert guard.scan().repaired == 16_384 and not differences(net, kept)


def test_the_toolkits_stub_is_passed_over(tmp_path, monkeypatch):
    stub = "int cuInit(unsigned flags) { return 34; }"
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so"]
    subprocess.run(build, input=stub, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    program = """
        import bitmend, support
        print(bitmend.protect(model := support.Net().eval().cuda()).scan().clean)
    """
    assert python(program) == "True\n"


def test_memory_of_another_context_is_refused():
    program = """
        import ctypes
        from support import seal_region

        cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(400)) == 0
        try:
            seal_region(address.value, 100, ordinal=0)
        except ValueError as error:
            print(error)
    """
    assert "primary context" in python(program)


@two_gpus
def test_ray_runs_a_model_from_the_second_gpu(net, x, local_ray):
    arguments = net.to("cuda:1"), [x.to("cuda:1")], "flips=3", "exact"
    here = bitmend.campaign(*arguments, trials=2)
    there = bitmend.campaign(*arguments, trials=2, ray_workers=1)
    assert [r["outcome"] for r in there.records] == [r["outcome"] for r in here.records]


class Split(nn.Module):
    def __init__(self, devices):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, device=device) for device in devices)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.to(layer.weight.device))
        return x


@pytest.mark.parametrize(
    "devices", [("cpu", "cuda:0"), pytest.param(("cuda:1", "cpu", "cuda:0"), marks=two_gpus)]
)
def test_parameters_on_several_devices(devices):
    model, x = Split(devices), torch.ones(2, 64)
    expected, kept, guard = model(x), snapshot(model), bitmend.protect(model)
    for layer in model.layers:
        flip(layer.weight)
    assert torch.equal(model(x), expected) and not differences(model, kept)
    assert (guard.stats.scans, guard.stats.repaired) == (1, len(devices))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("protected", ["wrapper", "model"])
@pytest.mark.parametrize("devices", [[0], pytest.param([0, 1], marks=two_gpus)], ids=str)
def test_data_parallel_scans_the_originals_once(net, x, devices, protected):
    wrapper = nn.DataParallel(net, devices)
    expected = wrapper(x)
    guard = bitmend.protect(wrapper if protected == "wrapper" else net)
    assert torch.equal(wrapper(x), expected) and guard.stats.scans == 1
    flip(net.fc.weight)
    copied_first = protected == "model" and len(devices) > 1
    with pytest.raises(bitmend.IntegrityError) if copied_first else contextlib.nullcontext():
        assert torch.equal(wrapper(x), expected)
    assert torch.equal(wrapper(x), expected)
    assert (guard.stats.scans, guard.stats.repaired) == (3, 1)
