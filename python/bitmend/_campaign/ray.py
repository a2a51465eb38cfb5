"""Runs a campaign's trials on Ray. Only the driver writes results, so the workers need no shared
file system."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from .engines import is_onnx
from .job import Crew, Job

try:
    import ray
except ImportError as error:
    raise ImportError("ray_workers needs Ray; install bitmend[ray]") from error


def _gpus(model: Any) -> list[str]:
    """The GPUs that hold the model, such as `cuda:1`, in order."""
    tensors = chain(model.parameters(), model.buffers())
    return [f"cuda:{n}" for n in sorted({t.device.index for t in tensors if t.is_cuda})]


def _pack(job: Job) -> bytes:
    """Ray's own pickling would load each tensor on the GPU with the number that it has here."""
    import torch

    packed = io.BytesIO()
    torch.save(job, packed, pickle_module=ray.cloudpickle, pickle_protocol=4)
    return packed.getvalue()


def _device_on_worker(device: str, gpus: list[str]) -> str:
    """A worker sees only the GPUs that Ray gave it, and counts them from 0."""
    if device in gpus:
        return f"cuda:{gpus.index(device)}"
    # Batches may lie on a GPU that the model does not use. They are copied to it anyway.
    return "cpu" if device.startswith("cuda") else device


def _unpack(packed: bytes, gpus: list[str]) -> Job:
    import torch

    def place(storage: Any, device: str) -> Any:
        return torch.serialization.default_restore_location(
            storage, _device_on_worker(device, gpus)
        )

    job: Job = torch.load(io.BytesIO(packed), map_location=place, weights_only=False)
    return job


class _Worker:
    def start(self, packed: bytes | Job, gpus: list[str], threads: int) -> str:
        if isinstance(packed, Job):
            job = packed
            job.model.options.intra_op_num_threads = threads
        else:
            import torch

            torch.set_num_threads(threads)
            job = _unpack(packed, gpus)
        self._trials = job.start()
        return self._trials.manifest()

    def run(self, trial: int) -> str:
        return self._trials.run(trial)


@contextmanager
def on_ray(job: Job, workers: int) -> Iterator[Crew]:
    """Uses the cluster that the process has joined."""
    if not ray.is_initialized():
        raise RuntimeError("ray_workers needs a cluster; call ray.init() first")
    actors: list[Any] = []
    try:
        job = job._replace(request=job.request._replace(folder=None))
        packed: bytes | Job = job
        if is_onnx(job.model):
            gpus, cores = [], job.model.options.intra_op_num_threads or os.cpu_count() or 1
        else:
            import torch

            packed, gpus, cores = _pack(job), _gpus(job.model), torch.get_num_threads()
        cluster: dict[str, float] = ray.cluster_resources()
        # Ray would wait for ever to place them.
        for kind, each in [("GPU", len(gpus)), ("CPU", 1)]:
            if workers * each > (count := int(cluster.get(kind, 0))):
                needs = f" and each needs {each} {kind}s" if each > 1 else ""
                raise ValueError(
                    f"ray_workers is {workers}{needs}, but Ray has only {count} {kind}s"
                )
        threads = max(1, min(cores, int(cluster.get("CPU", 1)) // workers))
        remote: Any = ray.remote(_Worker)
        worker = remote.options(num_cpus=1, num_gpus=len(gpus))
        actors += [worker.remote() for _ in range(workers)]
        shared = ray.put(packed)
        manifests = ray.get([actor.start.remote(shared, gpus, threads) for actor in actors])

        def run(numbers: Sequence[int]) -> Iterator[str]:
            pool = ray.util.ActorPool(actors)
            for number in numbers:
                if not pool.has_free():
                    yield pool.get_next_unordered()
                pool.submit(lambda actor, trial: actor.run.remote(trial), number)
            while pool.has_next():
                yield pool.get_next_unordered()

        yield Crew(manifests, run)
    finally:
        for actor in actors:
            ray.kill(actor)
