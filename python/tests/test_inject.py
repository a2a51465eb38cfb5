"""`bitmend.inject`, checked against what NumPy sees."""

import numpy as np
import pytest
import torch

import bitmend
from support import Net, cloned_state, differences, snapshot


def seen_by_numpy(model, kept):
    return {
        bitmend.Change(name, int(index), int(kept[name].flat[index]), int(now.flat[index]))
        for name, now in snapshot(model).items()
        for index in np.flatnonzero(now != kept[name])
    }


@pytest.mark.parametrize(
    "fault",
    ["ber=1e-4", "flips=30,bits=exponent", "burst=999", "wipe=5000", "misaddressed=2", "lane=3"],
)
def test_it_reports_what_it_changed_and_undoes_it(net, fault):
    net.to(memory_format=torch.channels_last)
    kept = snapshot(net)
    with bitmend.inject(net, fault, seed=1) as injection:
        changes = seen_by_numpy(net, kept)
        assert changes and set(injection.changes) == changes
        assert injection.flipped_bits == sum((c.old_bits ^ c.new_bits).bit_count() for c in changes)
    assert not differences(net, kept)


def test_the_bit_named_is_the_bit_flipped(net):
    before = net.conv.weight.flatten()[17].item()
    bitmend.inject(net, "at=conv.weight[17],bits=sign")
    assert net.conv.weight.flatten()[17].item() == -before


def test_a_seed_repeats_the_damage(net):
    def changes(seed):
        with bitmend.inject(net, "flips=5", seed) as injection:
            return injection.seed, injection.changes

    drawn, first = changes(None)
    assert changes(drawn)[1] == first != changes(drawn + 1)[1]


def test_a_guard_takes_it_for_a_fault(net, x):
    expected, guard = net(x), bitmend.protect(net)
    with bitmend.inject(net, "ber=1e-5", seed=1) as injection:
        assert torch.equal(net(x), expected)
    assert guard.stats.repaired == len(injection.changes) > 0
    assert guard.scan().clean


def test_undoing_lifts_damage_beyond_repair(net, x):
    expected, _ = net(x), bitmend.protect(net)
    with bitmend.inject(net, "ber=1e-2", seed=1), pytest.raises(bitmend.IntegrityError):
        net(x)
    assert torch.equal(net(x), expected)


def test_undoing_spares_what_was_reloaded_or_moved(net):
    other = Net()
    with bitmend.inject(net, "ber=1e-2", seed=1) as injection:
        net.conv.load_state_dict(cloned_state(other.conv))
        net.fc.weight.share_memory_()
        kept = snapshot(net)
    assert set(differences(net, kept)) == {c.tensor for c in injection.changes} - {
        "conv.weight",
        "conv.bias",
        "fc.weight",
    }
    net.fc.bias.data.zero_()
    injection.undo()
    assert not net.fc.bias.any()


@pytest.mark.parametrize(
    ("fault", "seed", "error", "message"),
    [
        ("ber=lots", 1, ValueError, "ber=lots"),
        ("at=conv.wieght[0]", 1, ValueError, "no tensor has that name"),
        ("at=conv.bias[8]", 1, ValueError, "only 8 elements"),
        (1e-6, 1, TypeError, "takes a string"),
        ("flips=1", -1, ValueError, "seed must be"),
        ("flips=1", 0.5, TypeError, "integer"),
    ],
)
def test_a_bad_fault_changes_nothing(net, fault, seed, error, message):
    kept = snapshot(net)
    with pytest.raises(error, match=message):
        bitmend.inject(net, fault, seed)
    assert not differences(net, kept)
