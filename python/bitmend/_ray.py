"""Runs a campaign's trials on Ray. Only the driver writes results, so the workers need no shared
file system."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ._campaign import Crew, Job

try:
    import ray
except ImportError as error:
    raise ImportError("ray_workers needs Ray; install bitmend[ray]") from error


class _Worker:
    def start(self, job: Job, threads: int) -> str:
        torch.set_num_threads(threads)
        # Ray may hand out weights that lie in its shared, read-only store.
        self._trials = job._replace(model=copy.deepcopy(job.model)).start()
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
        on_gpu = any(tensor.is_cuda for tensor in job.model.parameters())
        cluster: dict[str, float] = ray.cluster_resources()
        # Ray would wait for ever to place them.
        kind = "GPU" if on_gpu else "CPU"
        if workers > cluster.get(kind, 0):
            count = int(cluster.get(kind, 0))
            raise ValueError(f"ray_workers is {workers}, but Ray has only {count} {kind}s")
        threads = max(1, min(torch.get_num_threads(), int(cluster.get("CPU", 1)) // workers))
        remote: Any = ray.remote(_Worker)
        worker = remote.options(num_cpus=1, num_gpus=int(on_gpu))
        actors += [worker.remote() for _ in range(workers)]
        shared = ray.put(job._replace(request=job.request._replace(folder=None)))
        manifests = ray.get([actor.start.remote(shared, threads) for actor in actors])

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
