"""A service that heals from its checkpoint, and tells Prometheus how its weights are.

pip install torchvision prometheus-client
python examples/recover.py
"""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, StateSetMetricFamily
from prometheus_client.registry import Collector
from torchvision.models import resnet18

import bitmend


class GuardCollector(Collector):
    """Reads a guard's health and totals at each scrape."""

    def __init__(self, guard: bitmend.Guard) -> None:
        self.guard = guard

    def collect(self) -> Iterator[Metric]:
        now, stats = self.guard.health.state, self.guard.stats
        states = {state: state == now for state in ("ok", "degraded", "failed")}
        yield StateSetMetricFamily("bitmend_health", "Whether forwards can be served.", states)
        for name, meaning in [
            ("scans", "Scans of the weights."),
            ("repaired", "Elements restored bit for bit."),
            ("unrecoverable", "Tiles that were beyond repair."),
            ("retired", "Moves out of stuck memory."),
        ]:
            yield CounterMetricFamily(f"bitmend_{name}", meaning, getattr(stats, name))


logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
model = resnet18().eval().requires_grad_(False)
folder = tempfile.TemporaryDirectory()
checkpoint = Path(folder.name, "model.pt")
torch.save(model.state_dict(), checkpoint)

guard = bitmend.protect(model, backup=checkpoint, retire=True, scrub_rate=10e6)
registry = CollectorRegistry()
registry.register(GuardCollector(guard))

images = torch.randn(1, 3, 224, 224)
clean = model(images)
for fault in ["flips=3", "pages=40", "burst=2MiB"]:
    bitmend.inject(model, fault)
    assert torch.equal(model(images), clean)

# prometheus_client.start_http_server(8000, registry=registry) serves this.
print(generate_latest(registry).decode())
guard.detach()
folder.cleanup()
