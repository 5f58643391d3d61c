"""Process groups under `torchrun`. Outside `use_process_group`, each collective operation returns its input."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import groupby
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_RUN_ID_VARIABLE = "TORCHELASTIC_RUN_ID"
_is_enabled = ContextVar("is_process_group_enabled", default=False)


@contextmanager
def use_process_group() -> Iterator[None]:
    """Within this block, shard each demur call across the processes of `torchrun`, and write outputs from rank 0.

    Every process must make the same calls with the same inputs. Outside the block, each process works alone on its
    own inputs, as it must inside your own distributed job.
    """
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def is_launched_by_torchrun() -> bool:
    """Return whether torchrun started this very process. A worker's own subprocess only inherits its variables."""
    if _RUN_ID_VARIABLE not in os.environ:
        return False
    import psutil

    return _RUN_ID_VARIABLE not in psutil.Process(os.getppid()).environ()


def _get_backend() -> ModuleType | None:
    """Return `torch.distributed` if sharding is enabled and this process belongs to a process group."""
    return _initialize_backend() if _is_enabled.get() else None


@cache
def _initialize_backend() -> ModuleType | None:
    is_torchrun = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not is_torchrun and "torch" not in sys.modules:
        return None
    import torch
    import torch.distributed as dist

    if is_torchrun and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=6))
        atexit.register(dist.destroy_process_group)
    return dist if dist.is_available() and dist.is_initialized() else None


def count_cores() -> int:
    """Return the number of CPU cores available to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_rank() -> int:
    return dist.get_rank() if (dist := _get_backend()) else 0


def get_world_size() -> int:
    return dist.get_world_size() if (dist := _get_backend()) else 1


def is_main_process() -> bool:
    """Return whether this is rank 0, the process that writes outputs and logs."""
    return get_rank() == 0


def reduce_sum(tensor: "Tensor") -> "Tensor":
    """Sum `tensor` over all processes, in place, and return it."""
    if dist := _get_backend():
        dist.all_reduce(tensor)
    return tensor


def gather_objects[T](value: T) -> list[T]:
    """Return every process's `value`, in rank order."""
    if not (dist := _get_backend()):
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def map_sharded[T, R](
    indexed_values: Iterable[tuple[int, T]],
    function: Callable[[Iterable[tuple[int, T]]], Iterable[R]],
    get_index: Callable[[R], int],
    shard_size: int,
) -> Iterator[R]:
    """Apply `function` to (index, value) pairs and yield all results, in input order, in every process.

    Shards of `shard_size` pairs are assigned to the processes round-robin. `get_index` maps a result to its input.
    """
    rank, world_size = get_rank(), get_world_size()
    if world_size == 1:
        yield from function(indexed_values)
        return
    local_results = function(pair for pair in indexed_values if pair[0] // shard_size % world_size == rank)
    by_round = groupby(local_results, lambda result: get_index(result) // shard_size // world_size)
    shards = ((round_index, list(results)) for round_index, results in by_round)
    pending = next(shards, None)
    # A shard can have no results, so the processes first agree on the next round.
    while rounds := [index for index in gather_objects(pending and pending[0]) if index is not None]:
        ready: list[R] = []
        if pending and pending[0] == min(rounds):
            ready, pending = pending[1], next(shards, None)
        for results in gather_objects(ready):
            yield from results
