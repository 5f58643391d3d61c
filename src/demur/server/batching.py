"""Dynamic batching of concurrent requests' frames, and the single decision that `POST /verdict` gives for a file."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from demur.data.decoding import drop_skipped_frames
from demur.decision.policy import Policy
from demur.decision.records import Decision, FramePrediction, Outcome, ScoredFrame
from demur.errors import DemurError
from demur.inference.job import ScoringJob
from demur.io.reader import read_frames
from demur.io.records import Frame, Item
from demur.reports.rendering import encode_image
from demur.saliency import render_saliency_map
from demur.utils.outputs import encode_data_uri

MAX_FRAMES, MAX_HEAT_MAPS = 10_000, 64

type _PendingBatch = tuple[list[Frame], Future[list[ScoredFrame]]]


class TooManyFramesError(DemurError):
    """A request exceeds `MAX_FRAMES` or `MAX_HEAT_MAPS`."""


class FrameImages(NamedTuple):
    """A frame and its saliency map, as PNG data URIs."""

    image: str | None = None
    heat_map: str | None = None


class FrameBatcher:
    """Merges the frames of concurrent requests into full batches. It is thread-safe; the model runs in one thread."""

    def __init__(self, job: ScoringJob, tags: Collection[str] = ()) -> None:
        self.job, self.tags = job, tags
        self._model_executor = ThreadPoolExecutor(1, "demur-model")
        self._queue: deque[_PendingBatch] = deque()
        self._decoder_slots = threading.Semaphore(max(1, job.worker_count))

    def score_uploads(self, uploads: list[Item], max_frames: int) -> Iterator[tuple[Frame, ScoredFrame]]:
        """Decode and score `uploads` lazily, and yield each frame with its scores."""
        preprocessing, frame_count = self.job.backend.preprocessing, 0
        readers = (read_frames(upload, preprocessing, position, self.tags) for position, upload in enumerate(uploads))
        frames = drop_skipped_frames(frame for reader in readers for frame in reader)
        while True:
            with self._decoder_slots:  # bounds memory: a decoded image can be far larger than its upload
                batch = list(islice(frames, self.job.batch_size))
            if not batch:
                return
            if (frame_count := frame_count + len(batch)) > max_frames:
                raise TooManyFramesError(f"a request may hold {MAX_FRAMES:,} frames, or {MAX_HEAT_MAPS} with heat_maps")
            future: Future[list[ScoredFrame]] = Future()
            self._queue.append((batch, future))
            self._model_executor.submit(self._score_queued_frames)
            yield from zip(batch, future.result(), strict=True)

    def render_images(self, frame: Frame, scored: ScoredFrame) -> FrameImages:
        """Return the frame as the model sees it, and its saliency map if the backend has them."""
        if frame.pixels is None or scored.prediction is None or self.job.backend.preprocessing.form == "vector":
            return FrameImages()
        return self._model_executor.submit(self._render_images, frame.pixels, scored.prediction).result()

    def _render_images(self, pixels: np.ndarray, prediction: FramePrediction) -> FrameImages:
        images = [self.job.backend.preprocessing.to_display_image(pixels)]
        if self.job.backend.supports_saliency:
            images.append(render_saliency_map(self.job, pixels, prediction))
        return FrameImages(*(encode_data_uri(encode_image(image), "png") for image in images))

    def _score_queued_frames(self) -> None:
        batches: list[_PendingBatch] = []
        while self._queue and sum(len(frames) for frames, _ in batches) < self.job.batch_size:
            batches.append(self._queue.popleft())
        try:
            scored = iter(self.job.score_batch([frame for frames, _ in batches for frame in frames]))
        except Exception as error:  # propagated to each request that waits for the batch
            for _, future in batches:
                future.set_exception(error)
            return
        for frames, future in batches:
            future.set_result(list(islice(scored, len(frames))))


class Verdict(BaseModel):
    """The decision on a file. `frame` counts from 1. `deferred_frames` counts those deferred individually."""

    decision: Outcome
    reason: str
    label: str | None
    confidence: float | None
    p_value: float | None
    frame: int
    frames: int
    deferred_frames: int
    image: str | None
    heat_map: str | None


def decide_file(
    frames: Iterable[tuple[Frame, ScoredFrame]], batcher: FrameBatcher, file_policy: Policy | None
) -> Verdict:
    """Return the decision of `file_policy`, or the frames' merged decisions if no calibration file is as long."""
    frame_decisions: list[Decision] = []
    worst: tuple[Frame, Decision] | None = None
    for frame, scored in frames:
        frame_decisions += batcher.job.decide([scored])
        if worst is None or frame_decisions[-1].severity > worst[1].severity:
            worst = frame, frame_decisions[-1]
    assert worst is not None
    frame, decision = worst[0], batcher.job.policy.merge_decisions(frame_decisions)
    if file_policy and len(frame_decisions) > 1:
        (file_decision,) = file_policy.decide(entry.scored_frame for entry in frame_decisions)
        decision = decision if file_decision.outcome == "error" else file_decision
    images = batcher.render_images(frame, worst[1].scored_frame) if decision.outcome != "error" else FrameImages()
    return Verdict(
        decision=decision.outcome,
        reason=decision.reason,
        label=decision.label,
        confidence=decision.confidence,
        p_value=decision.p_value,
        frame=frame.index + 1,
        frames=len(frame_decisions),
        deferred_frames=sum(entry.outcome == "defer" for entry in frame_decisions),
        **images._asdict(),
    )
