"""torch.compile, TorchScript and export, before and after `protect`."""

import contextlib
import io
import time
import warnings

import pytest
import torch
from torch import nn

import bitmend
from support import (
    Net,
    cloned_state,
    differences,
    flip,
    save_script,
    script,
    snapshot,
    strike,
    strike_now,
    trace,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class Recorder:
    """A torch.compile back end that counts graphs, and the calls to them."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


def sequential():
    """Its forward is torch's own, which torch.compile treats differently."""
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))


def needs_one_graph(make):
    if make is Net and torch.__version__ < "2.2":
        pytest.skip("this torch breaks the graph where forward calls another guarded method")


def check_each_call_is_guarded(run, model, guard, x, calls=3):
    kept, repaired = snapshot(model), guard.stats.repaired
    expected = run(x)
    for index in range(calls):
        flip(next(model.parameters()), index)
        # As after idle time. A forward that reuses a scan would be run twice.
        time.sleep(0.051)
        assert torch.equal(run(x), expected)
    assert guard.stats.repaired == repaired + calls and not differences(model, kept)


@pytest.mark.parametrize("make", [Net, sequential])
@pytest.mark.parametrize("order", ["after", "before", "before_and_run", "wrapper", "function"])
def test_compiled_models_are_guarded_and_stay_compiled(x, make, order):
    model, backend = make().eval(), Recorder()
    if order == "after":
        guard = bitmend.protect(model)
    run = torch.compile((lambda x: model(x)) if order == "function" else model, backend=backend)
    if order in ("before_and_run", "wrapper"):
        run(x)
    if order != "after":
        guard = bitmend.protect(run if order == "wrapper" else model)

    check_each_call_is_guarded(run, model, guard, x)
    needs_one_graph(make)
    graphs, calls = backend.graphs, backend.calls
    check_each_call_is_guarded(run, model, guard, x, calls=9)
    assert (backend.graphs, backend.calls) == (graphs, calls + 10)


@pytest.mark.parametrize("make", [Net, sequential])
@pytest.mark.parametrize("how", ["module", "method", "in_place"])
def test_fullgraph_after_protect_is_guarded(x, make, how):
    needs_one_graph(make)
    model, backend = make().eval(), Recorder()
    if how == "in_place" and not hasattr(model, "compile"):
        pytest.skip("this torch has no Module.compile")
    guard = bitmend.protect(model)
    if how == "in_place":
        model.compile(backend=backend, fullgraph=True)
        run = model
    else:
        target = model if how == "module" else model.forward
        run = torch.compile(target, backend=backend, fullgraph=True)
    check_each_call_is_guarded(run, model, guard, x)
    assert (backend.graphs, backend.calls) == (1, 4)


@pytest.mark.parametrize("make", [Net, sequential])
def test_fullgraph_before_protect_is_guarded_through_the_wrapper(x, make):
    needs_one_graph(make)
    model, backend = make().eval(), Recorder()
    run = torch.compile(model, backend=backend, fullgraph=True)
    check_each_call_is_guarded(run, model, bitmend.protect(run), x)
    assert (backend.graphs, backend.calls) == (1, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

    def mix(self, x):
        return self.layers(x)

    def forward(self, x):
        return x + self.mix(x)


@pytest.mark.parametrize("first", ["protect", "compile"])
@pytest.mark.parametrize("how", ["in_place", "wrapped"])
def test_blocks_that_are_compiled_one_by_one_still_share_a_graph(first, how):
    model, backend, x = nn.Sequential(*(Block() for _ in range(3))), Recorder(), torch.ones(8)
    with bitmend.protect(model).updating() if first == "protect" else contextlib.nullcontext():
        for index, block in enumerate(model):
            if how == "wrapped":
                model[index] = torch.compile(block, backend=backend, fullgraph=True)
            else:
                block.compile(backend=backend, fullgraph=True)
    guard = bitmend.protect(model)
    with torch.no_grad():
        check_each_call_is_guarded(model, model, guard, x)
        assert (backend.graphs, backend.calls) == (1, 12)
        check_each_call_is_guarded(model[0], model, guard, x)
    assert (backend.graphs, backend.calls) == (1, 16)


@pytest.mark.parametrize("part", [lambda block: block, lambda block: block.layers])
def test_a_submodule_that_is_compiled_whole_is_guarded(part):
    model, backend = nn.Sequential(Block(), Block()), Recorder()
    guard = bitmend.protect(model)
    run = torch.compile(part(model[0]), backend=backend, fullgraph=True)
    check_each_call_is_guarded(run, model, guard, torch.ones(8))
    assert (backend.graphs, backend.calls) == (1, 4)


def test_a_compiled_forward_is_run_again_without_being_compiled_again(net, x):
    backend, clean = Recorder(), net(x)

    def strike_first(graph, inputs):
        run = backend(graph, inputs)
        return lambda *args: (strike_now(), run(*args))[1]

    bitmend.protect(net)
    run = torch.compile(net, backend=strike_first, fullgraph=True)
    run(x)
    strike(net.fc.weight)
    assert torch.equal(run(x), clean) and (backend.graphs, backend.calls) == (1, 3)


def test_fullgraph_around_a_protected_model_is_a_clear_error(net, x):
    bitmend.protect(net)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"(?i)bitmend.*scan"):
        torch.compile(lambda x: net(x) + 1, backend="eager", fullgraph=True)(x)


def test_a_graph_made_inside_a_guarded_call_is_not_reused_outside(net, x):
    features = torch.compile(lambda x: net.forward_features(x), backend="eager")
    net.predict = lambda x: features(x)
    guard = bitmend.protect(net, methods="predict")
    check_each_call_is_guarded(net.predict, net, guard, x)
    check_each_call_is_guarded(features, net, guard, x)


def test_many_models_do_not_use_up_each_others_graphs(x):
    for width in range(1, 11):
        model, backend = nn.Sequential(nn.Conv2d(3, width, 1)), Recorder()
        bitmend.protect(model)
        torch.compile(model, backend=backend)(x)
        assert backend.calls == 1


def test_errors_come_out_of_a_compiled_model_as_they_are(net, x):
    run = torch.compile(net, backend="eager")
    state, guard = cloned_state(run), bitmend.protect(run)
    run(x)
    with torch.no_grad():
        net.fc.bias.zero_()
    with pytest.raises(bitmend.WeightsChanged):
        run(x)
    run.load_state_dict(state)
    check_each_call_is_guarded(run, net, guard, x)


def test_inductor():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    guard = bitmend.protect(model)
    with torch.no_grad():
        check_each_call_is_guarded(torch.compile(model), model, guard, torch.ones(2, 8))


def test_inductor_freezing_is_named(net):
    from torch._inductor import config

    guard = bitmend.protect(net)
    assert not guard.coverage.skipped
    with config.patch(freezing=True):
        assert "freezing" in guard.coverage.skipped["(compiled graphs)"]
    bitmend.protect(torch.compile(net, options={"freezing": True}))
    assert "freezing" in guard.coverage.skipped["(compiled graphs)"]


def reloaded(model, x):
    file = io.BytesIO()
    save_script(script(model), file)
    file.seek(0)
    return torch.jit.load(file)


SCRIPTS = {"script": lambda m, x: script(m), "trace": trace, "load": reloaded}


@pytest.mark.parametrize("convert", SCRIPTS.values(), ids=SCRIPTS)
def test_scripted_then_protected_is_guarded(net, x, convert):
    model = convert(net, x)
    before = set(vars(model))
    with bitmend.protect(model) as guard:
        assert {tensor.name for tensor in guard.coverage.tensors} == snapshot(net).keys()
        check_each_call_is_guarded(model, model, guard, x)
        model.double().load_state_dict(Net().state_dict())
        check_each_call_is_guarded(model, model, guard, x.double())
        model.bn.running_mean = torch.ones(8, dtype=torch.float64)
        with pytest.raises(bitmend.WeightsChanged, match=r"bn\.running_mean has been replaced"):
            model(x.double())
    assert set(vars(model)) == before


def test_a_scripted_model_knows_its_layers(x):
    model = script(Net())
    guard = bitmend.protect(model, exclude=nn.Linear)
    assert list(guard.coverage.skipped) == ["fc.weight", "fc.bias"]
    with pytest.raises(RuntimeError, match=r"eval\(\)"):
        model(x)
    model.eval()(x)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.Sequential], ids=["itself", "in_a_parent"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_protected_then_scripted_is_a_clear_error(net, x, how, wrap):
    guard = bitmend.protect(net)
    with pytest.raises(RuntimeError, match=r"protected model cannot be.*guard\.detach\(\)"):
        SCRIPTS[how](wrap(net), x)
    check_each_call_is_guarded(net, net, guard, x)
    guard.detach()
    assert torch.equal(SCRIPTS[how](wrap(net), x)(x), net(x))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="export goes through torch.compile here")
@pytest.mark.parametrize("on_update", ["error", "reseal"])
def test_an_exported_copy_is_plain_and_leaves_the_guard_alone(net, x, on_update):
    guard = bitmend.protect(net, on_update=on_update)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exported = torch.export.export(net, (x,)).module()
    assert any("exported copy" in str(warning.message) for warning in caught)
    output = exported(x)
    assert guard.stats.scans == 0 and torch.equal(output, net(x))
    check_each_call_is_guarded(net, net, guard, x)
