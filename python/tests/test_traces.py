"""A forward that a flip has spoilt is run again if it left no trace, and raises if it did."""

import collections
import functools
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bitmend
from support import Struck, differences, flip, script, snapshot, strike

X = torch.linspace(1, 2, 8)


class Slotted:
    __slots__ = ("count", "log")

    def __init__(self):
        self.count, self.log = 0, []


class Model(nn.Module):
    """Does `effect(self, *arguments)` in each forward."""

    def __init__(self, effect=lambda *_: None):
        super().__init__()
        self.first, self.second, self.effect = Struck(), nn.Linear(8, 8), effect
        self.count, self.cache, self.log = 0, {"last": None}, []
        self.helper, self.seen = SimpleNamespace(inner=SimpleNamespace(count=0)), set()
        self.window, self.array = collections.deque([0], maxlen=1), np.zeros(4)
        self.loose, self.slotted = torch.zeros(4), Slotted()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("excluded", torch.zeros(4000))
        self.register_buffer("excluded_later", None)

    def forward(self, x, *arguments):
        self.effect(self, *arguments)
        return self.second(self.first(x))


def protect(model, **options):
    return bitmend.protect(model.eval(), exclude="excluded*", **options)


def spoilt(model, *arguments):
    """Calls the model, with a flip during the call. Returns the answer or error, and the runs."""
    runs = Struck.runs
    strike(model.second.weight)
    try:
        return model(*arguments), Struck.runs - runs
    except bitmend.IntegrityError as error:
        assert error.retryable
        return error, Struck.runs - runs


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_call_without_a_trace_is_run_again(mode):
    model = Model()
    with mode():
        given = X.clone(), [1, "two", {"three": torch.ones(3)}], np.ones(4), None, torch.int8
        clean, kept = model(*given), snapshot(model)
        assert not torch.equal(spoilt(model, *given)[0], clean)
        flip(model.second.weight)
        protect(model)
        answer, runs = spoilt(model, *given)
    assert torch.equal(answer, clean) and runs == 2 and not differences(model, kept)


def test_without_the_check_the_answer_is_wrong():
    clean = (model := Model())(X)
    protect(model, recheck=False)
    assert not torch.equal(spoilt(model, X)[0], clean)
    assert torch.equal(model(X), clean)


def backward(model):
    model.second(X).sum().backward()


STATE = {
    "slot": lambda m: setattr(m.slotted, "count", m.slotted.count + 1),
    "in a slot": lambda m: m.slotted.log.append(1),
    "attribute": lambda m: setattr(m, "count", m.count + 1),
    "new_attribute": lambda m: setattr(m, f"made{len(vars(m))}", 1),
    "of_a_child": lambda m: setattr(m.second, "in_features", m.second.in_features + 1),
    "list": lambda m: m.log.append(None),
    "dict": lambda m: m.cache.update(last=object()),
    "set": lambda m: m.seen.add(len(m.seen)),
    "deque": lambda m: m.window.append(m.window[0] + 1),
    "helper": lambda m: setattr(m.helper.inner, "count", m.helper.inner.count + 1),
    "array": lambda m: np.add(m.array, 1, out=m.array),
    "tensor": lambda m: m.loose.add_(1),
    "tensor_through_data": lambda m: m.loose.data.add_(1),
    "buffer": lambda m: m.total.add_(1),
    "buffer_through_data": lambda m: m.total.data.add_(torch.arange(3.1, 7)),
    "replaced_buffer": lambda m: setattr(m, "total", m.total + 1),
    "excluded_buffer": lambda m: m.excluded.add_(1),
    "replaced_excluded_buffer": lambda m: setattr(m, "excluded_later", torch.ones(4)),
    "random_numbers": lambda m: torch.rand(1),
    "gradients": backward,
}


@pytest.mark.parametrize("effect", STATE.values(), ids=STATE)
@pytest.mark.parametrize("earlier", [0, 1, 5])
def test_a_model_with_state_is_never_advanced_twice(effect, earlier):
    protect(model := Model(effect))
    for _ in range(earlier):
        model(X)
    error, runs = spoilt(model, X)
    assert isinstance(error, bitmend.IntegrityError) and runs == 1


def test_state_that_appears_late_or_is_reset_from_outside_is_seen():
    protect(model := Model(lambda m, *given: given and setattr(m, "count", 1)))
    for _ in range(3):
        model(X)
    for _ in range(2):
        model.count = 0
        error, runs = spoilt(model, X, "advance")
        assert "changed an attribute" in str(error) and runs == 1


def test_a_model_that_has_settled_is_run_again():
    model = Model(lambda m: m.count < 5 and setattr(m, "count", m.count + 1))
    protect(model)
    clean = [model(X) for _ in range(10)][-1]
    assert torch.equal(spoilt(model, X)[0], clean)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda m: f(m), functools.partial])
def test_a_callback_that_the_model_holds_is_called_once(wrap):
    calls = []
    protect(model := Model(wrap(calls.append)))
    assert spoilt(model, X)[1] == len(calls) == 1


def test_what_cannot_be_watched_is_a_trace():
    model = Model(lambda m: next(m.ticket))
    model.ticket = itertools.count()
    protect(model)
    assert "holds a count" in str(spoilt(model, X)[0]) and next(model.ticket) == 1


class Stepping(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x


def test_a_scripted_modules_state_is_a_trace():
    model = Model(lambda m: m.scripted(X))
    model.scripted = script(nn.Linear(8, 8))
    with protect(model):
        assert spoilt(model, X)[1] == 2
    model.scripted = script(Stepping())
    protect(model)
    assert spoilt(model, X)[1] == model.scripted.steps == 1


HOOKS = {
    "forward": lambda m, hook: m.second.register_forward_hook(hook),
    "pre": lambda m, hook: m.second.register_forward_pre_hook(hook),
    "global": lambda m, hook: nn.modules.module.register_module_forward_hook(hook),
    "global_pre": lambda m, hook: nn.modules.module.register_module_forward_pre_hook(hook),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_hook_fires_once_and_sees_no_flip_from_idle_time(register):
    model, seen = Model(), []
    clean, kept = model(X), model.second.weight.clone()
    protect(model)
    model(X), model(X)

    def hook(module, *_):
        if module is model.second:
            seen.append(torch.equal(module.weight, kept))

    with register(model, hook):
        flip(model.second.weight, 1)
        assert torch.equal(model(X), clean) and seen == [True]
        assert "hooks would fire twice" in str(spoilt(model, X)[0]) and len(seen) == 2
    assert torch.equal([model(X), spoilt(model, X)[0]][1], clean)


def test_the_models_own_hooks_are_outside_the_forward():
    model, outputs = Model(), []
    clean = model(X)
    model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    protect(model)
    assert spoilt(model, X)[1] == 2 and len(outputs) == 1 and torch.equal(outputs[0], clean)


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(4)


ARGUMENTS = {
    "tensor": (lambda: torch.ones(4), lambda t: t.add_(1)),
    "inference_tensor": (made_in_inference_mode, lambda t: t.add_(1)),
    "nested": (lambda: {"state": (torch.ones(4),)}, lambda d: d["state"][0].add_(1)),
    "array": (lambda: np.ones(4), lambda a: a.fill(2)),
    "list": (list, lambda items: items.append(1)),
    "dict": (lambda: {"past": None}, lambda d: d.update(past=1)),
}


@pytest.mark.parametrize(("make", "change"), ARGUMENTS.values(), ids=ARGUMENTS)
@pytest.mark.parametrize("recheck", [None, True])
def test_a_changed_argument_is_used_up(make, change, recheck):
    protect(model := Model(lambda _, argument: change(argument)), recheck=recheck)
    with torch.inference_mode(make is made_in_inference_mode):
        error, runs = spoilt(model, X, make())
    assert "that it was given" in str(error) and runs == 1


def test_recheck_is_the_users_word_that_a_trace_does_no_harm():
    clean = (model := Model())(X)
    protect(model)
    assert "SimpleNamespace" in str(spoilt(model, X, SimpleNamespace())[0])
    protect(model, recheck=True)
    assert torch.equal(spoilt(model, X, SimpleNamespace())[0], clean)


def test_only_a_call_without_a_trace_reuses_a_scan():
    guard = protect(model := Model())

    def scans(*arguments, pause=0):
        time.sleep(pause)
        before = guard.stats.scans
        model(X, *arguments)
        return guard.stats.scans - before

    assert scans() == 2
    # A busy machine may hold up any one call until the last scan is too old.
    assert min(scans() for _ in range(20)) == 1
    assert scans(pause=0.1) == scans(iter([])) == 2
