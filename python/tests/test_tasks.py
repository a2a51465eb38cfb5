"""Tasks that share a thread: one never runs unguarded inside another's update or forward."""

import asyncio

import pytest
import torch

import bitmend
from forms import library
from support import flip, python

ANOTHER_TASK = "updated by another task"


def test_trio(net, x):
    trio = library("trio")
    guard, errors = bitmend.protect(net), []

    async def update(started):
        with guard.updating():
            net(x)
            started.set()
            await trio.testing.wait_all_tasks_blocked()

    async def serve(started):
        await started.wait()
        with pytest.raises(RuntimeError, match=ANOTHER_TASK) as caught:
            net(x)
        errors.append(caught)

    async def main():
        started = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(update, started)
            nursery.start_soon(serve, started)
        net(x)

    library("trio.testing")
    trio.run(main)
    assert errors


def test_an_event_loop_that_an_update_starts_is_part_of_it(net, x):
    async def calibrate():
        return net(x)

    library("greenlet")
    with bitmend.protect(net).updating():
        asyncio.run(calibrate())


def test_a_suspended_coroutine_excuses_no_other_task(net, x):
    async def predict(x):
        await asyncio.sleep(0)
        return net.conv(x)

    async def meanwhile():
        flip(net.fc.weight)
        return net(x)

    async def main():
        return await asyncio.gather(net.predict(x), meanwhile(), return_exceptions=True)

    net.predict, clean = predict, net(x)
    bitmend.protect(net, methods="predict")
    spoilt, answer = asyncio.run(main())
    assert torch.equal(answer, clean) and spoilt.retryable


@pytest.mark.parametrize("patched", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gevent(patched):
    # In its own process, since it changes what a task is for all that come after.
    if not python("import importlib.util as u; print(u.find_spec('gevent') or '', end='')"):
        pytest.skip("needs gevent")
    python(
        f"""
        import gevent, gevent.monkey, greenlet
        if {patched}:
            gevent.monkey.patch_all()
        import torch, bitmend
        from support import Net, flip

        class Pausing(Net):
            def forward(self, x, pause=False):
                if pause:
                    gevent.sleep(0.01)
                return super().forward(x)

        def attempt(call):
            try:
                return call()
            except RuntimeError as error:
                return error

        net, x = Pausing().eval(), torch.ones(1, 3, 8, 8)
        clean, guard = net(x), bitmend.protect(net)

        def update():
            with guard.updating():
                net(x)
                return gevent.spawn(attempt, lambda: net(x)).get()

        for refusal in (update(), gevent.spawn(update).get()):
            assert "{ANOTHER_TASK}" in str(refusal), refusal

        switches = []
        greenlet.settrace(tracer := lambda *_: switches.append(None))
        paused = gevent.spawn(attempt, lambda: net(x, pause=True))
        gevent.sleep(0)
        flip(net.fc.weight)
        assert torch.equal(net(x), clean) and guard.stats.repaired == 1
        assert torch.equal(paused.get(), clean)
        assert greenlet.gettrace() is tracer and len(switches) >= 4
        """
    )
