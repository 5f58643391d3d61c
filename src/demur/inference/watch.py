"""Decisions from the user's own forward passes, for `Guard.watch`."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from demur.decision.records import Decision
from demur.detectors.base import concatenate_features
from demur.errors import DemurError, format_option
from demur.inference.backend import PIXELS
from demur.inference.job import ScoringJob
from demur.inference.torch_backend import TorchBackend
from demur.io.records import Frame, Item
from demur.models.features import Features

if TYPE_CHECKING:
    import pandas as pd

_MAX_PENDING_IMAGES = 16
_ITEM = Item("<watched>", None)
_PRECISION_BY_DTYPE = {torch.float32: "fp32", torch.bfloat16: "auto", torch.float16: "auto"}


class WatchSession:
    """Collects the decisions inside a `Guard.watch` block. `create_job` takes a device and a precision."""

    def __init__(self, create_job: Callable[[torch.device, str], ScoringJob]) -> None:
        self._create_job, self._lock = create_job, threading.Lock()
        self._jobs: dict[tuple[torch.device, str], ScoringJob] = {}
        self._decisions: list[Decision] = []
        self._image_count = 0
        self._pending_batches: list[Features] = []
        self._pending_job = self._get_job(torch.device("cpu"), torch.float32)  # validates the options before the loop

    def table(self, *, clear: bool = False) -> "pd.DataFrame":
        """Return the rows of `Guard.score`, one per image that the model has received. `frame` counts them from 0.

        With `clear`, the rows are then discarded, so that the next table holds only later ones.
        """
        with self._lock:
            self._score_pending()
            decisions = self._decisions.copy()
            if clear:
                self._decisions.clear()
        return self._pending_job.columns.to_data_frame(decisions)

    def record_batch(self, images: Tensor, features: Features, dtype: torch.dtype) -> None:
        """Record one call of the model. Small calls are scored together, which costs little more than scoring one."""
        with self._lock:
            job = self._get_job(images.device, dtype)
            if job is not self._pending_job:
                self._score_pending()
            self._pending_job = job
            self._pending_batches.append(features | {PIXELS: images.float().movedim(1, -1)})
            if sum(len(batch[PIXELS]) for batch in self._pending_batches) >= min(job.batch_size, _MAX_PENDING_IMAGES):
                self._score_pending()

    def _score_pending(self) -> None:
        if not self._pending_batches:
            return
        job, features, self._pending_batches = self._pending_job, concatenate_features(self._pending_batches), []
        pixels = features.pop(PIXELS)
        indices = range(self._image_count, self._image_count + len(pixels))
        predictions = job.iter_predictions(cast(TorchBackend, job.backend).predict_from_features(pixels, features))
        frames = (Frame(_ITEM, index, index, None) for index in indices)
        self._decisions += job.decide(map(job.build_scored_frame, frames, predictions))
        self._image_count = indices.stop

    def _get_job(self, device: torch.device, dtype: torch.dtype) -> ScoringJob:
        precision = _PRECISION_BY_DTYPE.get(dtype, "fp32")
        if (device, precision) not in self._jobs:
            job = self._create_job(device, precision)
            if precision == "auto" and not job.backend.precision_key.startswith("bf16"):
                raise DemurError(
                    f"the model ran in {dtype}, which shifts scores, and the guard has no calibration in 16 bits on "
                    f"{device.type}: leave out autocast, or fit the guard on such a device with "
                    + format_option("precision", "auto")
                )
            self._jobs[device, precision] = job
        return self._jobs[device, precision]
