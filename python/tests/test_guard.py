"""`protect`, its options, and what the guard reports."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import bitmend
from support import Net, bits, cloned_state, differences, flip, ruin, snapshot, tensors


def names(guard):
    return [tensor.name for tensor in guard.coverage.tensors]


def test_a_flip_is_repaired_before_the_forward(net, x):
    expected, kept, events = net(x), snapshot(net), []
    guard = bitmend.protect(net, on_event=events.append)
    flip(net.conv.weight, 17)
    found = int(bits(net.conv.weight).flat[17])

    assert torch.equal(net(x), expected)
    assert not differences(net, kept)
    assert guard.stats == bitmend.Stats(scans=2, repaired=1, approximate=0, unrecoverable=0)
    (event,) = events
    assert (event.tensor, event.index, event.tier) == ("conv.weight", 17, "code")
    assert (event.old_bits, event.new_bits) == (found, kept["conv.weight"].flat[17])
    assert event.z > 1e30


def test_every_parameter_and_buffer_is_covered(net):
    kept, guard = snapshot(net), bitmend.protect(net)
    for tensor in tensors(net).values():
        flip(tensor, tensor.numel() - 1, bit=0)
    report = guard.scan()
    assert (report.clean, report.repaired) == (False, len(kept))
    assert {event.tensor for event in report.events} == kept.keys()
    assert not differences(net, kept)
    assert guard.scan().clean


def test_a_scan_without_repair_writes_nothing(net):
    guard = bitmend.protect(net)
    flip(net.fc.bias, 3)
    damaged = snapshot(net)
    report = guard.scan(repair=False)
    assert [(e.tensor, e.index, e.tier) for e in report.events] == [("fc.bias", 3, None)]
    assert not differences(net, damaged)


def test_a_wiped_run_is_rebuilt_from_parity(net):
    kept, guard = snapshot(net), bitmend.protect(net)
    bits(net.fc.weight).flat[1001 : 1001 + 16384] = 0
    assert "parity" in {event.tier for event in guard.scan().events}
    assert not differences(net, kept)


def test_damage_beyond_repair_fails_every_forward_until_reloaded(net, x):
    expected, state, ran = net(x), cloned_state(net), []
    guard = bitmend.protect(net)
    net.fc.register_forward_hook(lambda *_: ran.append(1))
    ruin(net.fc.weight)
    damaged = snapshot(net)
    for call in (lambda: net(x), lambda: net(x), guard.scan, guard.poll):
        with pytest.raises(bitmend.IntegrityError, match=r"fc\.weight.*updating\(\)") as caught:
            call()
        assert caught.value.damaged == (bitmend.Damage("fc.weight", 0, 4 * 256 * 288),)
        assert not caught.value.retryable
    assert not ran and not differences(net, damaged)
    assert guard.stats.unrecoverable == 18

    net.load_state_dict(state)
    assert torch.equal(net(x), expected) and guard.poll().clean


def test_on_failure_approximate_goes_on_and_says_so(net, x):
    expected, guard = net(x), bitmend.protect(net, on_failure="approximate")
    ruin(net.fc.weight)
    flip(net.fc.weight, 1001)
    assert torch.allclose(net(x), expected, atol=1e-4)
    assert guard.scan().approximate == guard.stats.approximate == net.fc.weight.numel()


def test_zscore_repairs_outliers_and_is_blind_to_the_mantissa(net):
    kept, guard = snapshot(net), bitmend.protect(net, policy="zscore")
    flip(net.fc.weight, 9)
    flip(net.conv.weight, 0, bit=3)
    report = guard.scan()
    assert (report.repaired, report.approximate, report.events[0].tier) == (0, 1, "exponent")
    assert differences(net, kept) == ["conv.weight"]
    assert "zscore" in guard.coverage.skipped["bn.num_batches_tracked"]


@pytest.mark.parametrize(("threshold", "rewritten"), [(1000, 0), (50, 1)])
def test_the_threshold_decides_what_is_an_outlier(net, threshold, rewritten):
    guard = bitmend.protect(net, policy="zscore", threshold=threshold)
    net.fc.weight.detach().numpy()[0, 0] = 5.0
    assert guard.scan().approximate == rewritten


@pytest.mark.parametrize(("statistics", "rewritten"), [("sealed", 0), ("live", 1)])
def test_only_live_statistics_rewrite_a_sealed_outlier(net, statistics, rewritten):
    net.fc.weight.data[0, 0] = 5.0
    guard = bitmend.protect(net, policy="zscore", threshold=50, statistics=statistics)
    assert guard.scan().approximate == rewritten


def test_coverage_agrees_with_torch(net):
    net.scale = torch.ones(3)
    coverage = bitmend.protect(net).coverage
    all_tensors = tensors(net)
    assert coverage.protected_bytes == sum(t.nbytes for t in all_tensors.values())
    limit = 0.015 * coverage.protected_bytes + 128 * 1024 + 256 * len(all_tensors)
    assert 0 < coverage.overhead_bytes <= limit
    assert coverage.skipped == {"scale": "is neither a parameter nor a buffer"}
    for covered in coverage.tensors:
        tensor = all_tensors.pop(covered.name)
        assert covered.count == tensor.numel()
        if tensor.is_floating_point():
            assert covered.median == tensor.median().item()
            assert covered.mad == (tensor - tensor.median()).abs().median().item()
        else:
            assert (covered.dtype, covered.median, covered.mad) == ("i64", None, None)
    assert not all_tensors


def test_sealing_warns_of_a_weight_that_looks_flipped(net):
    flip(net.fc.weight, 7)
    with pytest.warns(UserWarning, match="'fc.weight' may be damaged") as caught:
        guard = bitmend.protect(net)
    assert caught[0].filename == __file__
    assert list(guard.coverage.suspects) == ["fc.weight"]


@pytest.mark.parametrize(
    ("options", "covered"),
    [
        ({"include": "conv.weight"}, ["conv.weight"]),
        ({"include": nn.Conv2d, "exclude": "*.bias"}, ["conv.weight"]),
        ({"include": [nn.Conv2d, "f?.b*"]}, ["conv.weight", "conv.bias", "fc.bias"]),
        ({"exclude": (nn.BatchNorm2d, nn.Linear)}, ["conv.weight", "conv.bias"]),
    ],
)
def test_include_and_exclude(net, x, options, covered):
    kept, guard = snapshot(net), bitmend.protect(net, **options)
    assert names(guard) == covered
    assert guard.coverage.skipped.keys() == kept.keys() - covered
    for tensor in tensors(net).values():
        flip(tensor, bit=0)
    net(x)
    assert set(differences(net, kept)) == kept.keys() - covered


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("state_calls", torch.zeros(()))
        self.register_buffer("state_last", None)

    def forward(self, x):
        self.state_calls += 1
        self.state_last = x.clone()
        self.register_buffer(f"state_{int(self.state_calls)}", x.clone())
        return super().forward(x)


def test_buffers_that_change_by_design_are_followed_or_excluded():
    model, x = Counting(), torch.ones(4)
    with bitmend.protect(model) as guard:
        model(x)
        flip(model.state_1)
        assert guard.scan().repaired == 1 and torch.equal(model.state_1, x)
    guard = bitmend.protect(model, exclude="state_*")
    for _ in range(3):
        flip(model.weight)
        model(x)
    assert (model.state_calls, guard.stats.repaired) == (4, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": "best"}, ValueError, "unknown policy `best`; use exact or zscore"),
        ({"policy": None}, TypeError, "policy takes a string"),
        ({"on_update": "keep"}, ValueError, "use error or reseal or repair"),
        ({"on_failure": "\x1b[2J"}, ValueError, r"`\\u\{1b\}\[2J`"),
        ({"threshold": float("nan")}, ValueError, "positive, finite"),
        ({"threshold": "5"}, TypeError, "threshold takes a number"),
        ({"statistics": "live"}, ValueError, "needs policy `zscore`"),
        ({"include": 3}, TypeError, "name patterns or module types"),
        ({"exclude": nn.ReLU()}, TypeError, "name patterns or module types"),
        ({"include": "cnov.*"}, ValueError, "nothing to guard.*`include`"),
        ({"on_event": "log"}, TypeError, "on_event takes a function"),
        ({"methods": "predict"}, ValueError, "Net has no method 'predict'"),
        ({"methods": "fc"}, ValueError, "Net has no method 'fc'"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(net, x, options, error, message):
    before = dict(vars(net))
    with pytest.raises(error, match=message):
        bitmend.protect(net, **options)
    assert vars(net) == before

    guard = bitmend.protect(net)
    with pytest.raises(error, match=message):
        bitmend.protect(net, **options)
    flip(net.fc.weight)
    net(x)
    assert guard.stats.repaired == 1


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Net().state_dict(), TypeError, "expected a torch.nn.Module, not OrderedDict"),
        (nn.ReLU, ValueError, "no parameters or buffers"),
        (lambda: nn.Linear(2, 2, device="meta"), ValueError, "nothing to guard.*on meta"),
        (lambda: nn.LazyLinear(2), ValueError, "run one forward first"),
    ],
)
def test_what_cannot_be_protected_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        bitmend.protect(make())


def test_errors_cross_processes():
    sent = bitmend.IntegrityError("bad", (bitmend.Damage("w", 0, 4),), True)
    got = pickle.loads(pickle.dumps(sent))
    assert (str(got), got.damaged, got.retryable) == ("bad", sent.damaged, True)
    assert pickle.loads(pickle.dumps(bitmend.WeightsChanged("bad", "w"))).tensor == "w"


def test_events_arrive_even_if_the_scan_fails(net, x):
    events = []
    bitmend.protect(net, on_event=events.append)
    flip(net.conv.bias, 2)
    ruin(net.fc.weight)
    with pytest.raises(bitmend.IntegrityError):
        net(x)
    assert [(event.tensor, event.index) for event in events] == [("conv.bias", 2)]


def test_a_handler_may_use_the_guard_and_may_raise(net, x):
    def handler(event):
        assert guard.scan().clean
        raise KeyError(event.tensor)

    guard = bitmend.protect(net, on_event=handler)
    for repaired in (1, 2):
        flip(net.fc.bias)
        with pytest.raises(KeyError, match=r"fc\.bias"):
            net(x)
        assert guard.stats.repaired == repaired


def test_a_failed_forward_leaves_the_guard_on(net, x):
    guard = bitmend.protect(net)
    with pytest.raises(RuntimeError, match="channels"):
        net(x[:, :1])
    assert guard.stats.scans == 2
    flip(net.fc.bias)
    net(x)
    assert guard.stats.repaired == 1


def test_detaching_restores_the_model_exactly(net, x):
    own = net.forward = lambda x: Net.forward(net, x) + 1
    before = [(module, list(vars(module).items())) for module in net.modules()]
    with bitmend.protect(net, methods="embed") as guard:
        assert torch.equal(net(x), own(x))
        stale = net.forward
    assert type(net) is Net
    assert all(list(vars(module).items()) == held for module, held in before)

    flip(net.fc.bias, bit=0)
    damaged, scans = snapshot(net), guard.stats.scans
    net(x), stale(x), guard.detach()
    assert not differences(net, damaged) and guard.stats.scans == scans
    assert not guard.coverage.tensors and "detached" in repr(guard)
    for call in (guard.scan, guard.poll, guard.reseal, guard.updating):
        with pytest.raises(RuntimeError, match="detached"):
            call()


@pytest.mark.parametrize("keep_guard", [False, True])
def test_a_dropped_model_is_freed(x, keep_guard):
    model, memory = Net().eval(), np.ones(256, np.float32)
    model.fc.bias.data = torch.from_numpy(memory)
    model.fc.parent = [model]
    guard = bitmend.protect(model)
    model(x)
    gone = [weakref.ref(model), weakref.ref(memory)]
    if not keep_guard:
        gone.append(weakref.ref(guard))
        del guard
    del model, memory
    gc.collect()
    assert [ref() for ref in gone] == [None] * len(gone)
    if keep_guard:
        assert (guard.stats.scans, guard.coverage.overhead_bytes) == (2, 0)
        with pytest.raises(RuntimeError, match="outlived its model"):
            guard.scan()


def test_a_detached_model_is_freed_without_the_collector(x):
    model = Net().eval()
    with bitmend.protect(model):
        model(x)
    gone = weakref.ref(model)
    del model
    assert gone() is None


def test_the_guard_need_not_be_kept(net, x):
    kept = snapshot(net)
    bitmend.protect(net)
    gc.collect()
    flip(net.fc.weight)
    net(x)
    assert not differences(net, kept)
