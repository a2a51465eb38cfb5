"""Models on NVIDIA GPUs. These tests need only torch, NumPy and pytest."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from support import INTEGERS, Net, cloned_state, differences, snapshot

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
    # Freeing an earlier test's captured guard waits for the device, which would ruin a capture.
    gc.collect()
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
