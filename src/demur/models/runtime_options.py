"""The runtime options, and the batch sizes and thread counts that follow from them. Nothing here imports torch."""

import math
import os
import shutil
from dataclasses import dataclass, replace
from typing import Any, Self

from demur.errors import DemurError, check_choice, format_option
from demur.io.preprocessing import Preprocessing
from demur.utils.distributed import count_cores

PRECISIONS = ("auto", "fp32", "int8")
_GPU_TOOLS = ("nvidia-smi", "rocm-smi")
_IMAGES_PER_THREAD, _VECTORS_PER_BATCH = 8, 1024


@dataclass(frozen=True)
class RuntimeOptions:
    """The values of `RuntimeKeywords`. None selects the best value for this machine."""

    device: Any = None
    batch_size: int | None = None
    workers: int | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice(format_option("precision"), self.precision, PRECISIONS)
        if self.batch_size is not None and self.batch_size < 1:
            raise DemurError(f"{format_option('batch_size')} must be at least 1, got {self.batch_size}")
        if self.workers is not None and not 0 <= self.workers <= 256:
            raise DemurError(f"{format_option('workers')} must be between 0 and 256, got {self.workers}")

    @property
    def is_cpu(self) -> bool:
        return True

    @property
    def is_certainly_cpu(self) -> bool:
        """Whether the model is certain to run on the CPU. Only torch can confirm that a GPU is usable."""
        if self.device not in (None, "auto"):
            return str(self.device) == "cpu"
        return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(map(shutil.which, _GPU_TOOLS))

    @property
    def allows_reduced_precision(self) -> bool:
        return self.precision in ("auto", "int8")

    @property
    def selects_int8(self) -> bool:
        """Whether an extractor that has an int8 graph runs it."""
        return self.allows_reduced_precision and self.is_certainly_cpu

    def with_default_precision(self, default: str) -> Self:
        return replace(self, precision=self.precision or default)

    def get_model_thread_count(self) -> int:
        """Return the number of threads that torch would use."""
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, int(limit)) if limit.isdecimal() else count_cores()

    def get_image_batch_size(self, size: tuple[int, int], per_image: bool = False) -> int:
        """Return a batch size whose feature maps fit a CPU's cache; with `per_image`, one that fills every thread."""
        size_at_224, maximum = (16, 64) if self.is_cpu else (128, 2048)
        minimum = _IMAGES_PER_THREAD * self.get_model_thread_count() if per_image else 1
        return self.batch_size or max(minimum, min(maximum, size_at_224 * 224 * 224 // math.prod(size)))

    def get_batch_size(self, preprocessing: Preprocessing, per_image: bool) -> int:
        """Return the batch size for any input. It is 1 for volumes, which are large and differ in size."""
        if preprocessing.form == "vector":
            return self.batch_size or _VECTORS_PER_BATCH
        return self.get_image_batch_size(preprocessing.size, per_image) if preprocessing.is_image else 1

    def get_worker_count(self) -> int:
        """Return the number of decoding threads."""
        if self.workers is not None:
            return self.workers
        cores_per_process = count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return max(1, min(12, cores_per_process))
