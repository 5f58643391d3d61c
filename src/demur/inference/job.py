"""A scoring job: input items to decoded frames, to scored frames, to decisions."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from demur.data.decoding import ITEMS_PER_SHARD, decode_frames, iter_batches
from demur.data.sources import DataSource
from demur.decision.policy import Policy
from demur.decision.records import Decision, FrameOrigin, FramePrediction, ScoredFrame
from demur.inference.backend import Backend, BatchOutputs
from demur.inference.columns import OutputColumns
from demur.io.records import Frame, Item
from demur.utils import distributed
from demur.utils.console import track_progress


def track_frames(frames: Iterable[ScoredFrame], item_count: int | None, description: str) -> Iterator[ScoredFrame]:
    """Yield `frames` under a progress bar that advances once per input item."""
    last_position = None

    def count_new_items(frame: ScoredFrame) -> int:
        nonlocal last_position
        is_new, last_position = frame.origin.position != last_position, frame.origin.position
        return int(is_new)

    return track_progress(frames, description, item_count, count_new_items)


@dataclass(frozen=True)
class ScoringJob:
    """A backend and a policy with validated options. `Predictor.create_job` makes one."""

    guard_id: str
    backend: Backend
    policy: Policy
    columns: OutputColumns
    ignore_groups: bool
    batch_size: int
    worker_count: int

    def iter_decisions(self, source: DataSource, description: str = "Scoring") -> Iterator[Decision]:
        """Yield the final decision on each unit of `source`, under a progress bar."""
        return self.decide(track_frames(self.score_items(source.items), source.item_count, description))

    def decide(self, frames: Iterable[ScoredFrame]) -> Iterator[Decision]:
        return self.policy.decide(frames, self.batch_size)

    def score_items(self, items: Iterable[Item], start: int = 0) -> Iterator[ScoredFrame]:
        """Yield the scored frames of the items from index `start` on.

        Under `torchrun`, each process scores its own shards of items, and yields all frames in input order.
        """
        indexed_items = ((position, item) for position, item in enumerate(items) if position >= start)
        shard_size = self.batch_size * math.ceil(ITEMS_PER_SHARD / self.batch_size)
        return distributed.map_sharded(
            indexed_items, self._score_shard, lambda frame: frame.origin.position, shard_size
        )

    def iter_batches(self, indexed_items: Iterable[tuple[int, Item]]) -> Iterator[list[Frame]]:
        """Yield batches of the decoded frames of (position, item) pairs."""
        keep_tags = list(self.columns.kept.values())
        frames = decode_frames(indexed_items, self.backend.preprocessing, self.worker_count, keep_tags)
        return iter_batches(frames, self.batch_size)

    def _score_shard(self, indexed_items: Iterable[tuple[int, Item]]) -> Iterator[ScoredFrame]:
        for batch in self.iter_batches(indexed_items):
            yield from self.score_batch(batch)

    def score_batch(self, batch: Sequence[Frame]) -> list[ScoredFrame]:
        """Return one scored frame per frame of `batch`. A frame that was not decoded keeps its error."""
        predictions: dict[int, FramePrediction] = {}
        decoded = {index: frame.pixels for index, frame in enumerate(batch) if frame.pixels is not None}
        # Images, preprocessed tensors and volumes of different sizes cannot be stacked together.
        for layout in {(pixels.dtype, pixels.shape) for pixels in decoded.values()}:
            group = {index: pixels for index, pixels in decoded.items() if (pixels.dtype, pixels.shape) == layout}
            outputs = self.backend.predict(np.stack(list(group.values())))
            predictions.update(zip(group, self.iter_predictions(outputs), strict=True))
        return [self.build_scored_frame(frame, predictions.get(index)) for index, frame in enumerate(batch)]

    def iter_predictions(self, outputs: BatchOutputs) -> Iterator[FramePrediction]:
        """Yield one prediction per row of `outputs`."""
        *columns, pooled_features = outputs
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for index, (scores, probabilities, reason_index, is_pixel_outlier) in enumerate(rows):
            reason, features = self.backend.reasons[reason_index], None
            if pooled_features is not None:
                features = pooled_features[index]
            yield FramePrediction(tuple(scores), tuple(probabilities), reason, is_pixel_outlier, features)

    def build_scored_frame(self, frame: Frame, prediction: FramePrediction | None) -> ScoredFrame:
        """Return the record of `frame`, without its pixels. A non-finite prediction becomes an error."""
        # CRC-32 identifies duplicates well enough to count patients, and is cheap enough for every frame.
        checksum = 0 if frame.pixels is None else zlib.crc32(np.ascontiguousarray(frame.pixels).data)
        kept_names = self.columns.kept.values()
        origin = FrameOrigin(
            path=frame.item.name,
            frame_index=frame.index,
            position=frame.position,
            group_keys=frame.get_group_keys(checksum.to_bytes(4), self.ignore_groups),
            tile_corner=frame.tile_corner,
            kept_values=tuple(frame.item.columns.get(name, frame.tags.get(name, "")) for name in kept_names),
            slice_position=frame.slice_position,
        )
        if prediction is not None and not math.isfinite(prediction.score + sum(prediction.probabilities)):
            return ScoredFrame(origin, None, "the model's activations are NaN or infinite for this image")
        return ScoredFrame(origin, prediction, frame.error)
