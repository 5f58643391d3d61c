"""The device and the numerical precision of a model that runs in torch."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from demur.errors import DemurError, format_option
from demur.models.runtime_options import RuntimeOptions
from demur.utils import distributed

_IMPORTING_PROCESS_ID = os.getpid()
_FLOAT32_OPERATORS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def limit_threads_after_fork() -> None:
    """Make torch use one thread in a forked process, as its DataLoader does in workers.

    The thread pool does not survive a fork, and the first parallel operation would deadlock.
    """
    if os.getpid() != _IMPORTING_PROCESS_ID and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def _set_ieee_precision() -> Callable[[], None]:
    """Disable TF32 and bfloat16 in every float32 operator, and return a function that restores torch's settings.

    torch has two interfaces to these settings. Reading the older `cudnn.allow_tf32`, as `torch.export` does, raises
    unless it agrees with the `fp32_precision` of cuDNN's operators, so both are set.
    """
    backends: Any = torch.backends
    operators = [attrgetter(name)(backends) for name in _FLOAT32_OPERATORS]
    precisions = [operator.fp32_precision for operator in operators]
    # Only this snapshot, which torch 2.14 lacks, records that cuDNN's default of TF32 yields to a parent's setting.
    snapshot = backends._get_fp32_precision_state() if hasattr(backends, "_get_fp32_precision_state") else None

    def set_operators_to_ieee() -> None:
        for operator in operators:
            operator.fp32_precision = "ieee"

    set_operators_to_ieee()
    try:
        allowed_tf32 = backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        allowed_tf32 = True
        backends.cudnn.allow_tf32 = False  # this also resets cuDNN's operators
        set_operators_to_ieee()

    def restore_settings() -> None:
        backends.cudnn.allow_tf32 = allowed_tf32
        if snapshot is not None:
            backends._set_fp32_precision_state(snapshot)
            return
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = "none"  # inherits from the parent, as the saved value may have done
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision

    return restore_settings


class _IeeePrecisionScope:
    """Disables TF32 and bfloat16 in float32 products. The settings are global, so the last thread out restores them."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._restore_settings = _set_ieee_precision()
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._restore_settings()


ieee_precision_scope = _IeeePrecisionScope()


@contextmanager
def use_ieee_float32(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32, as calibration did, whatever the caller's TF32 and autocast settings."""
    with ieee_precision_scope, torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
        yield


def get_precision_key(device: torch.device, precision: str) -> str:
    """Return the key of a calibration table. Only bfloat16 rounds differently on a CPU and a GPU."""
    return f"{precision}-{device.type}" if precision == "bf16" else precision


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class TorchRuntime(RuntimeOptions):
    """Runtime options that are resolved against the devices that torch has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_device()
        limit_threads_after_fork()

    def get_device(self) -> torch.device:
        name = "auto" if self.device is None else str(self.device)
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda":
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if name not in devices:
            option = format_option("device", str(self.device))
            raise DemurError(f"{option} is not available; this machine has {', '.join(devices)}")
        if name != "cpu" and distributed.get_world_size() > 1:
            torch.cuda.set_device(name)
        return torch.device(name)

    def resolve_precision(self, has_int8_graph: bool = False) -> str:
        """Return `fp32`, or for `auto` and `int8`: `int8` on a CPU with a graph, else `bf16` if all ranks have it."""
        if has_int8_graph and self.selects_int8:
            return "int8"
        can_use_bfloat16 = self.allows_reduced_precision and supports_bfloat16(self.get_device())
        return "bf16" if all(distributed.gather_objects(can_use_bfloat16)) else "fp32"

    @property
    def is_cpu(self) -> bool:
        return self.get_device().type == "cpu"

    @property
    def is_certainly_cpu(self) -> bool:
        return self.is_cpu

    def get_model_thread_count(self) -> int:
        return torch.get_num_threads()
