"""Threads, fork, and running for a long time."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bitmend
from support import Net, differences, flip, python, snapshot

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_threads_get_right_answers_and_each_fault_is_repaired_once(net, x):
    threads, rounds, events = 4, 25, []
    expected, kept = net(x), snapshot(net)
    guard = bitmend.protect(net, on_event=events.append)

    def damage():
        for index in range(0, net.fc.weight.numel(), 5000):
            flip(net.fc.weight, index)

    barrier = threading.Barrier(threads, action=damage, timeout=60)

    def serve(_):
        right = 0
        for _ in range(rounds):
            barrier.wait()
            right += torch.equal(net(x), expected)
        return right

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(serve, range(threads))) == [rounds] * threads
    assert rounds <= guard.stats.scans <= 4 * threads * rounds
    assert guard.stats.repaired == len(events) == 15 * rounds
    assert not differences(net, kept)


def test_one_thread_inside_a_forward_does_not_excuse_another(net, x):
    guard = bitmend.protect(net)

    def call_from_another_thread(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(net, x).result(60)

    handle = net.fc.register_forward_hook(call_from_another_thread)
    net(x)
    assert guard.stats.scans == 4


def test_a_forward_waits_for_another_threads_update(net, x):
    guard = bitmend.protect(net)
    with ThreadPoolExecutor(1) as pool:
        with guard.updating():
            net.fc.weight.data.zero_()
            answer = pool.submit(net, x)
            time.sleep(0.1)
            net.fc.bias.data.fill_(2)
        assert (answer.result(60) == 2).all()


def test_threads_that_protect_at_once_get_one_guard():
    model = Net().eval()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(bitmend.protect, [model] * 8))) == 1


def test_a_scan_releases_the_gil():
    guard, ticks, stop = bitmend.protect(_model := nn.Linear(2048, 2048)), [], threading.Event()

    def tick():
        while not stop.wait(1e-4):
            ticks.append(1)

    ticker, interval = threading.Thread(target=tick), sys.getswitchinterval()
    ticker.start()
    # Now the ticker runs only when this thread gives up the GIL of its own accord.
    sys.setswitchinterval(1000)
    try:
        time.sleep(0.05)
        before = len(ticks)
        for _ in range(200):
            guard._core.scan(True)
        during = len(ticks) - before
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        ticker.join()
    assert during > 0


@linux_only
def test_the_guard_works_in_a_forked_child():
    python("""
        import os, signal, threading, traceback
        import bitmend, torch
        from support import differences, flip, snapshot

        torch.set_num_threads(2)
        model, x = torch.nn.Linear(1024, 1024), torch.ones(1024)
        kept, guard = snapshot(model), bitmend.protect(model)
        model(x)

        def in_child(work):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                try:
                    work()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def repair():
            for index in range(0, 1024 * 1024, 100_000):
                flip(model.weight, index)
            assert guard.scan().repaired == 11 and not differences(model, kept)
            guard.reseal()
            # torch's own operators need this after a fork; the guard did not.
            torch.set_num_threads(1)
            flip(model.bias)
            model(x)
            assert not differences(model, kept)

        in_child(repair)

        # While other threads are inside scans, and hold the locks.
        stop = threading.Event()
        def serve():
            while not stop.is_set():
                model(x), guard.stats
        servers = [threading.Thread(target=serve, daemon=True) for _ in range(2)]
        for server in servers:
            server.start()
        for _ in range(10):
            in_child(repair)
        stop.set()
        for server in servers:
            server.join()

        # While another thread is inside an update, which in the child never ends.
        entered, leave = threading.Event(), threading.Event()
        def update():
            with guard.updating():
                entered.set(), leave.wait()
        def refuse_then_repair():
            try:
                model(x)
            except RuntimeError as error:
                assert "load them again" in str(error)
            else:
                raise AssertionError("ran on weights in mid-update")
            guard.reseal()
            repair()
        threading.Thread(target=update, daemon=True).start()
        entered.wait()
        in_child(refuse_then_repair)
        leave.set()

        # In the workers of a data loader.
        class Features(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                flip(model.weight, index)
                return model(x).detach()
        expected = model(x)
        loader = torch.utils.data.DataLoader(
            Features(), num_workers=2, multiprocessing_context="fork", timeout=30
        )
        assert all(torch.allclose(batch[0], expected, atol=1e-5) for batch in loader)
    """)


def test_handing_the_model_to_a_worker_leaves_it_guarded(net, x):
    clean, guard = net(x).detach(), bitmend.protect(net)
    flip(net.fc.weight, 1)
    worker = torch.multiprocessing.get_context("spawn").Process(target=work, args=(net, x, clean))
    with pytest.warns(UserWarning, match="not guarded"):
        worker.start()
    assert net.fc.weight.is_shared() and torch.equal(net(x), clean)
    worker.join()
    flip(net.fc.weight, 2)
    assert worker.exitcode == 0 and torch.equal(net(x), clean)
    assert guard.stats.repaired == 2 and guard.health.state == "ok"


def work(model, x, clean):
    assert "forward" not in vars(model) and torch.allclose(model(x), clean, atol=1e-5)


@linux_only
def test_memory_stays_flat():
    python("""
        import gc, pathlib, sys
        import bitmend, torch
        from support import flip

        def growth(work, times):
            def used():
                gc.collect()
                pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
                return pages * 4096, sys.getallocatedblocks()
            for i in range(times // 10):
                work(i)
            before = used()
            for i in range(times):
                work(i)
            return [now - then for now, then in zip(used(), before)]

        model, x = torch.nn.Linear(8, 8), torch.ones(8)
        guard = bitmend.protect(model, on_event=lambda event: None)

        def forward(i):
            if i % 100 == 0:
                flip(model.weight, i % 64)
            model(x)

        # The smallest possible leak, 16 bytes a forward, would come to 480 kB.
        resident, objects = growth(forward, 30_000)
        assert resident < 256 << 10 and objects < 200, (resident, objects)
        assert guard.stats.scans >= 33_000 and guard.stats.repaired == 330

        def protect_again(i):
            bitmend.protect(model)
            if i % 2:
                bitmend.protect(model).detach()

        resident, objects = growth(protect_again, 400)
        assert resident < 4 << 20 and objects < 200, (resident, objects)
    """)


@linux_only
def test_scans_borrow_torchs_threads():
    # In this process, an ONNX session may have started the guard's own.
    python("""
        import pathlib, torch, bitmend
        from bitmend import _native
        assert _native.scan_threads() == f"{torch.get_num_threads()} (torch's OpenMP team)"
        bitmend.protect(model := torch.nn.Linear(1024, 1024)).scan()
        names = [c.read_text() for c in pathlib.Path("/proc/self/task").glob("*/comm")]
        assert not any(name.startswith("bitmend-scan") for name in names)
    """)
