"""The records that the policy takes and returns: scored frames and decisions."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from demur.io.records import GroupKeys, SlicePosition

Outcome = Literal["accept", "defer", "error"]

PRIMARY_DETECTOR = 0
"""The index of the detector whose score decides. The other detectors' scores are only reported."""


def mask_pixel_outliers(scores: Any, is_pixel_outlier: Any) -> Any:
    """Return `scores`, an array or a tensor, with infinity where the pixel check failed."""
    if hasattr(scores, "masked_fill"):
        return scores.masked_fill(is_pixel_outlier, math.inf)
    return np.where(is_pixel_outlier, math.inf, scores)


@dataclass(frozen=True, slots=True)
class FrameOrigin:
    """The source of a frame. `position` is the index of its input, and `kept_values` fill the requested columns."""

    path: str
    frame_index: int
    position: int
    group_keys: GroupKeys
    tile_corner: tuple[int, int] | None = None
    kept_values: tuple[str, ...] = ()
    slice_position: SlicePosition | None = None


@dataclass(frozen=True, slots=True)
class FramePrediction:
    """The model's output for one frame: an OOD score from each detector, and a probability for each class."""

    scores: tuple[float, ...]
    probabilities: tuple[float, ...]
    ood_reason: str  # reported only if the frame is deferred for its score
    is_pixel_outlier: bool = False
    pooled_features: Any = field(default=None, compare=False)  # only if the scoring job requested them

    @property
    def score(self) -> float:
        return self.scores[PRIMARY_DETECTOR]

    def get_effective_score(self, detector_index: int = PRIMARY_DETECTOR) -> float:
        """Return the score that determines the p-value: infinity for a pixel outlier or NaN."""
        score = self.scores[detector_index]
        return float(mask_pixel_outliers(score, self.is_pixel_outlier or math.isnan(score)))

    @property
    def predicted_class(self) -> int:
        """The index of the largest probability. `Labeler` gives the label, which may have several classes or none."""
        return self.probabilities.index(max(self.probabilities))


class ScoreBatch(NamedTuple):
    """The float32 (N,) scores of one detector and (N, C) probabilities: arrays, or tensors during ONNX export."""

    scores: Any
    probabilities: Any


@dataclass(frozen=True, slots=True)
class ScoredFrame:
    """A frame with either a `prediction` or an `error`. After aggregation, it is the highest-scoring of the
    `frame_count` frames of a file or series, and has their `pool_probabilities`."""

    origin: FrameOrigin
    prediction: FramePrediction | None
    error: str = ""
    frame_count: int = 1


@dataclass(frozen=True, slots=True)
class Decision:
    """The outcome for an image, file or series, with a `reason` unless accepted.

    An error has no label, confidence or p-value. A multi-label model's `label` is "" if there is no finding.
    """

    scored_frame: ScoredFrame
    outcome: Outcome
    reason: str
    label: str | None = None
    p_value: float | None = None
    candidates: tuple[str, ...] = ()
    confidence: float | None = None

    @property
    def origin(self) -> FrameOrigin:
        return self.scored_frame.origin

    @property
    def prediction(self) -> FramePrediction:
        """The model's output. It must not be read for an error."""
        assert self.scored_frame.prediction is not None
        return self.scored_frame.prediction

    @property
    def severity(self) -> tuple[float, ...]:
        """A sort key that orders by outcome, with errors last, and then by score."""
        scores = (self.prediction.get_effective_score(), self.prediction.score) if self.scored_frame.prediction else ()
        return get_args(Outcome).index(self.outcome), *scores
