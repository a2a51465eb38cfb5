"""Passes torch's CPU off as cuda:0, for `pytest --emulate-cuda`.

Bitmend then takes its CUDA path, through the real kernels on the driver's test double in
tests/emulator. torch computes on the CPU as ever. So every tensor is on the one device, streams run
their work at once, and nothing here shows how torch's own CUDA code or a real driver behaves.
"""

import contextlib
import ctypes
import subprocess
import threading
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parents[2]
NON_BLOCKING = 1
CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}

_driver, _context, _thread = None, ctypes.c_void_p(), threading.local()


def install():
    """Loads the double under the driver's name, before Bitmend looks for that."""
    global _driver
    name, build = "libcuda.so.1", ROOT / "tests/emulator/build"
    # Away from the repository, it has to be on LD_LIBRARY_PATH.
    if build.exists():
        folder = ROOT / "target/tmp/emulator"
        subprocess.run([build, folder], check=True)
        name = str(folder / name)
    _driver = ctypes.CDLL(name)
    _driver.emulator_use_host_memory()
    assert _driver.cuInit(0) == _driver.cuDevicePrimaryCtxRetain(ctypes.byref(_context), 0) == 0

    torch.Tensor.is_cuda = property(lambda tensor: True)
    torch.Tensor.is_cpu = property(lambda tensor: False)
    # It has an ordinal, as a GPU has, and torch can still make tensors on it.
    torch.Tensor.device = property(lambda tensor: torch.device("cpu", 0))
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
    torch._C._cuda_getCurrentRawStream = lambda ordinal: current_stream().handle.value or 0
    torch.cuda._sleep = lambda cycles: None
    # Its own CUDA code must not try the double.
    torch._C._cuda_getDeviceCount = lambda: 0
    torch.cuda.Stream, torch.cuda.CUDAGraph = Stream, CUDAGraph
    for function in (current_stream, stream, synchronize, graph, is_current_stream_capturing):
        setattr(torch.cuda, function.__name__, function)


def _call(name, *arguments):
    _driver.cuCtxPushCurrent_v2(_context)
    code = getattr(_driver, name)(*arguments)
    _driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    if code:
        raise RuntimeError(f"CUDA error {code} in {name}")


class Stream:
    def __init__(self, is_default=False):
        self.handle = ctypes.c_void_p()
        if not is_default:
            _call("cuStreamCreate", ctypes.byref(self.handle), NON_BLOCKING)

    def wait_stream(self, other):
        """The other's work has been done."""


def current_stream(device=None):
    return getattr(_thread, "stream", None) or Stream(is_default=True)


@contextlib.contextmanager
def stream(new):
    old, _thread.stream = current_stream(), new
    try:
        yield
    finally:
        _thread.stream = old


def synchronize(device=None):
    _call("cuCtxSynchronize")


def is_current_stream_capturing():
    status = ctypes.c_int()
    _call("cuStreamIsCapturing", current_stream().handle, ctypes.byref(status))
    return status.value != 0


class CUDAGraph(TorchDispatchMode):
    """The double holds the nodes that Bitmend adds, and this torch's operations between them."""

    def __init__(self):
        super().__init__()
        self.handle, self.operations, self.nodes = ctypes.c_void_p(), [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        # A capture writes nothing, though torch counts the write.
        writes = operation._schema.is_mutable
        result = kwargs.get("out", args[0]) if writes else operation(*args, **kwargs)
        self.note_nodes()
        self.operations.append((self.nodes, operation, args, kwargs, [] if writes else result))
        return result

    def note_nodes(self):
        self.nodes = _driver.emulator_captured_nodes(current_stream().handle)

    def replay(self):
        def launch(first, end):
            nodes = map(ctypes.c_size_t, (first, end))
            _driver.emulator_launch_nodes(self.handle, handle, *nodes)

        handle, launched = current_stream().handle, 0
        # A replay's writes are not counted.
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for nodes, operation, args, kwargs, outputs in self.operations:
                launch(launched, nodes)
                launched, values = nodes, tree_leaves(operation(*args, **kwargs))
                for output, value in zip(tree_leaves(outputs), values, strict=False):
                    output.copy_(value)
        launch(launched, self.nodes)

    def __del__(self):
        _driver.cuGraphDestroy(self.handle)


@contextlib.contextmanager
def graph(captured, capture_error_mode="global"):
    synchronize()
    side = Stream()
    with stream(side):
        _call("cuStreamBeginCapture_v2", side.handle, CAPTURE_MODES[capture_error_mode])
        try:
            with captured:
                yield
        finally:
            captured.note_nodes()
            _call("cuStreamEndCapture", side.handle, ctypes.byref(captured.handle))
