import os
import sys

import pytest
import torch

from support import Net

# ONNX Runtime otherwise reports its use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# On some processors, importing bitsandbytes (as peft does) would fetch native code from the Hub.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "slow" not in item.config.getoption("markexpr"):
        pytest.skip("takes minutes; run it with -m slow")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def net():
    return Net().eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8)


@pytest.fixture
def local_ray(monkeypatch, tmp_path_factory):
    """A real Ray that keeps to this machine."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the metadata services of three clouds which one it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # It then listens on the loopback address only.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Its workers would otherwise starve on a busy machine.
        "RAY_worker_niceness": "0",
        # They find the tests' model, and the package, where this process does.
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    ray = pytest.importorskip("ray")
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
    yield
    ray.shutdown()
