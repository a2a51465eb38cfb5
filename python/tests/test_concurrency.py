"""Updates beside threads, tasks, generators and other processes."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from support import differences, flip, python, snapshot


class Stepper(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.requires_grad_(False)

    def steps(self, x):
        while True:
            x = (yield super().forward(x)) or x

    async def later(self, x):
        await asyncio.sleep(0.01)
        return super().forward(x)

    async def stream(self, x):
        for _ in range(2):
            yield super().forward(x)


def test_each_step_of_a_generator_or_a_coroutine_is_scanned():
    model, x = Stepper(), torch.ones(8)
    wanted, guard = model(x), bitmend.protect(model, methods=["steps", "later", "stream"])
    steps = model.steps(x)
    for _ in range(2):
        flip(model.weight)
        assert torch.equal(next(steps), wanted)
    with pytest.raises(KeyError):
        steps.throw(KeyError())

    async def main():
        waiting, stream = model.later(x), model.stream(x)
        flip(model.weight)
        assert torch.equal(await waiting, wanted)
        flip(model.weight)
        async for answer in stream:
            assert torch.equal(answer, wanted)
            flip(model.weight)

    asyncio.run(main())
    assert guard.stats.repaired == 6


def test_tasks_that_would_wait_for_their_own_thread_raise():
    model, x = Stepper(), torch.ones(8)
    guard = bitmend.protect(model, methods="later")

    async def update():
        with guard.updating():
            model(x)
            await asyncio.sleep(0.02)

    async def serve():
        return await model.later(x)

    async def main(*jobs):
        return await asyncio.gather(*jobs, return_exceptions=True)

    done, refused = asyncio.run(main(update(), serve()))
    assert done is None and "another task" in str(refused)
    answer, refused = asyncio.run(main(serve(), update()))
    assert torch.equal(answer, model(x)) and "another task" in str(refused)


def test_health_answers_during_an_update_and_protect_waits_for_a_recheck(net, x):
    halfway, go, answers = threading.Event(), threading.Event(), []
    wanted, guard = net(x), bitmend.protect(net, recheck=True)
    with guard.updating():
        asker = threading.Thread(target=lambda: answers.append(guard.health.state))
        asker.start()
        asker.join()

    def strike(*_):
        if not halfway.is_set():
            flip(net.fc.weight)
            halfway.set()
            go.wait(0.2)

    net.conv.register_forward_hook(strike)
    server = threading.Thread(target=lambda: answers.append(net(x)))
    server.start()
    halfway.wait()
    bitmend.protect(net, recheck=True, threshold=500)
    go.set()
    server.join()
    assert answers[0] == "ok" and torch.equal(answers[1], wanted)


def test_another_threads_write_during_a_forward_is_refused_but_a_habit_is_followed(net, x):
    """With several threads, one write cannot be told from the forward's own. The next can."""
    guard, idle = bitmend.protect(net), threading.Event()
    threading.Thread(target=idle.wait, daemon=True).start()
    try:
        hook = net.conv.register_forward_hook(lambda *_: (net.fc.bias.detach().add_(1), None)[1])
        net(x)
        hook.remove()
        written = snapshot(net)
        for _ in range(2):
            with pytest.raises(bitmend.WeightsChanged, match=r"fc\.bias"):
                net(x)
        assert not differences(net, written)
        guard.reseal()
        net.conv.register_forward_hook(lambda *_: (net.fc.bias.detach().add_(1), None)[1])
        for _ in range(4):
            net(x)
        assert guard.stats.repaired == 0
    finally:
        idle.set()


def test_overlapping_forwards_that_each_write_to_a_parameter_are_followed(net, x):
    both, guard = threading.Barrier(2, timeout=60), bitmend.protect(net)

    def write(*_):
        both.wait(), net.fc.bias.detach().add_(1), both.wait()

    with net.conv.register_forward_hook(write), ThreadPoolExecutor(2) as pool:
        list(pool.map(net, [x, x]))
    written = snapshot(net)
    net(x), net(x)
    assert not differences(net, written) and guard.health.state == "ok"


def test_a_thread_that_writes_without_pause_starves_no_forward_and_loses_no_write(net, x):
    stop, count, start = threading.Event(), 0, net.fc.bias.detach().zero_()
    kept, guard = snapshot(net), bitmend.protect(net, on_update="reseal")

    def write():
        nonlocal count
        while not stop.is_set() and count < 1 << 23:
            start.add_(1)
            count += 1

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(3):
            net(x)
        assert writer.is_alive()
    finally:
        stop.set()
        writer.join()
    guard.scan()
    assert (net.fc.bias == count).all() and differences(net, kept) == ["fc.bias"]


def test_workers_share_one_memory_through_faults_and_a_reload():
    python("""
        import logging, multiprocessing, time, torch, bitmend
        from support import Net, bits

        logging.disable(logging.ERROR)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        net, other, x = Net().eval().share_memory(), Net().eval(), torch.ones(1, 3, 8, 8)
        context, wanted = multiprocessing.get_context("fork"), [net(x), other(x)]
        start = context.Barrier(4, timeout=60)
        bitmend.protect(net, on_update="reseal")

        def serve():
            for turn in range(41):
                start.wait()
                assert torch.equal(net(x), wanted[turn == 40])
                start.wait()

        workers = [context.Process(target=serve) for _ in range(3)]
        [worker.start() for worker in workers]
        for turn in range(41):
            if turn < 40:
                bits(net.fc.weight)[turn : turn + 50] = 0
            else:
                net.load_state_dict(other.state_dict())
            start.wait(), start.wait()
        assert [(worker.join(), worker.exitcode)[1] for worker in workers] == [0, 0, 0]
    """)
