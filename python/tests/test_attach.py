"""The ways into a model, and the ways to copy it."""

import copy
import inspect
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import bitmend
from support import Net, cloned_state, differences, flip, python, ruin, script, snapshot, tensors


def test_protecting_again_gives_the_same_guard_and_blesses_nothing(net, x):
    kept, guard, events = snapshot(net), bitmend.protect(net), []
    entries = dict(vars(net))
    flip(net.fc.weight)
    for _ in range(20):
        assert bitmend.protect(net, on_event=lambda event: events.append(event)) is guard
    net(x)
    assert (guard.stats.scans, len(events)) == (2, 1)
    assert not differences(net, kept) and vars(net) == entries


def test_protecting_again_with_other_options_repairs_first(net, x):
    kept, guard = snapshot(net), bitmend.protect(net)
    flip(net.fc.weight, bit=0)
    assert bitmend.protect(net, policy="zscore") is guard
    assert not differences(net, kept)
    flip(net.fc.weight)
    net(x)
    assert guard.stats == bitmend.Stats(scans=2, repaired=0, approximate=1, unrecoverable=0)


@pytest.mark.parametrize("on_failure", ["error", "approximate"])
def test_protecting_again_does_not_seal_damage(net, on_failure):
    bitmend.protect(net, on_failure=on_failure)
    ruin(net.fc.weight)
    with pytest.raises(bitmend.IntegrityError):
        bitmend.protect(net, threshold=500)


def test_guards_do_not_nest(net, x):
    inner = bitmend.protect(net.fc)
    with pytest.raises(ValueError, match=r"'fc.weight' is guarded already, as part of a Linear"):
        bitmend.protect(net)
    outer = bitmend.protect(net, exclude="fc.*")
    with pytest.raises(ValueError, match="as part of a Net"):
        bitmend.protect(net.conv)
    net(x)
    assert inner.stats.scans == outer.stats.scans == 2


def test_the_users_hooks_fire_once(net, x):
    calls = []

    def note(label):
        return lambda module, *_: calls.append(label) if module is net else None

    net.register_forward_pre_hook(note("pre"))
    guard = bitmend.protect(net)
    net.register_forward_hook(note("post"))
    registry = nn.modules.module
    with (
        registry.register_module_forward_pre_hook(note("global pre")),
        registry.register_module_forward_hook(note("global post")),
    ):
        net(x)
    assert calls == ["global pre", "pre", "global post", "post"]
    assert guard.stats.scans == 2


@pytest.mark.parametrize("name", ["__call__", "forward", "generate", "forward_features", "embed"])
def test_each_way_in_scans_before_and_after(net, x, name):
    kept, signature = snapshot(net), inspect.signature(getattr(net, name))
    guard = bitmend.protect(net)
    flip(net.conv.weight)
    getattr(net, name)(x=x)
    assert guard.stats.scans == 2 and not differences(net, kept)
    assert inspect.signature(getattr(net, name)) == signature


def test_what_the_docs_say_cannot_be_guarded_is_not(net, x):
    early, features = net.fc.forward, net.forward_features(x)
    guard = bitmend.protect(net)
    early(features), features @ net.fc.weight.T, torch.fx.symbolic_trace(net.fc)(features)
    assert guard.stats.scans == 0


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def parametrized(model):
    parametrizations.weight_norm(model.conv)
    nn.utils.parametrize.register_parametrization(model.fc, "bias", nn.Identity())
    return model.fc


COPIES = {
    "deepcopy": (lambda m: m, copy.deepcopy),
    "pickle": (lambda m: m, lambda m: pickle.loads(pickle.dumps(m))),
    "torch.save": (lambda m: m, through_a_file),
    "in_a_parent": (lambda m: m, lambda m: copy.deepcopy(nn.Sequential(m))[0]),
    "wrapper": (nn.DataParallel, copy.deepcopy),
    "fx_deepcopy": (torch.fx.symbolic_trace, copy.deepcopy),
    "fx_pickle": (torch.fx.symbolic_trace, through_a_file),
    "scripted": (script, copy.deepcopy),
    "parametrized": (parametrized, copy.deepcopy),
}


@pytest.mark.parametrize(("prepare", "duplicate"), COPIES.values(), ids=COPIES)
def test_a_copy_is_plain_and_runs_its_own_weights(net, x, prepare, duplicate):
    if prepare is nn.DataParallel and torch.cuda.is_available():
        pytest.skip("with a GPU, DataParallel moves the model there")
    model = prepare(net)
    x = torch.ones(288) if prepare is parametrized else x
    expected, guard = model(x), bitmend.protect(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twin = duplicate(model)
    assert sum("is not guarded" in str(warning.message) for warning in caught) == 1

    assert torch.equal(twin(x), expected)
    for tensor in twin.parameters():
        tensor.data.zero_()
    assert not twin(x).any()
    twin.half()
    assert guard.stats.scans == 0 and torch.equal(model(x), expected)


def test_a_shallow_copy_is_plain_and_shares_the_guarded_children(net, x):
    before, guard = set(vars(net)), bitmend.protect(net)
    with pytest.warns(UserWarning, match="is not guarded"):
        twin = copy.copy(net)
    flip(net.fc.weight)
    twin(x)
    assert set(vars(twin)) == before and guard.stats.repaired == 1
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(guard)


@pytest.mark.filterwarnings("error")
def test_the_state_dict_is_unchanged(net):
    keys = list(net.state_dict())
    bitmend.protect(net)
    assert list(net.state_dict()) == keys


def test_a_saved_model_loads_without_bitmend(net, x, tmp_path):
    bitmend.protect(net)
    with pytest.warns(UserWarning, match="is not guarded"):
        torch.save((net, x, net(x)), tmp_path / "model.pt")
    python(
        """
        import sys, torch
        sys.modules["bitmend"] = None
        model, x, expected = torch.load(sys.argv[1], weights_only=False)
        assert torch.equal(model(x), expected)
        """,
        tmp_path / "model.pt",
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, test_cuda.py covers this")
@pytest.mark.parametrize("first", ["model", "wrapper"])
def test_a_data_parallel_wrapper_shares_its_models_guard(net, x, first):
    wrapper, state = nn.DataParallel(net), cloned_state(nn.DataParallel(Net()))
    before = dict(vars(wrapper))
    guard = bitmend.protect(net if first == "model" else wrapper)
    assert bitmend.protect(wrapper) is bitmend.protect(net) is guard
    assert {tensor.name for tensor in guard.coverage.tensors} == tensors(net).keys()
    wrapper(x)
    assert guard.stats.scans == 2

    ruin(net.fc.weight)
    wrapper.load_state_dict(state)
    assert wrapper.double()(x.double()).dtype == torch.float64
    guard.detach()
    assert vars(wrapper) == before


@pytest.mark.filterwarnings("ignore:bitmend")
def test_replicas_are_plain_and_one_check_serves_them_all(net, x):
    def replicate():
        """What torch.nn.parallel.replicate does, but for the copies to other devices."""
        replicas = [net._replicate_for_data_parallel() for _ in range(3)]
        for replica in replicas:
            for name, child in net.named_children():
                setattr(replica, name, copy.deepcopy(child))
        return replicas

    before, guard = set(vars(net)), bitmend.protect(net)
    for scans in (2, 4):
        replicas = replicate()
        assert all(set(vars(replica)) == before | {"_is_replica"} for replica in replicas)
        replicas[0](x)
        assert guard.stats.scans == scans

    assert "forward" not in vars(net.fc._replicate_for_data_parallel())
    flip(net.fc.weight)
    with pytest.raises(bitmend.IntegrityError, match="call it again") as caught:
        replicate()
    assert caught.value.retryable and replicate()
