"""A guard's final decisions on stored features: its own heads, detector, pixel check and policy, without its model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.calibration.feature_store import can_rescore, select_primary_detector
from demur.comparison.records import GuardVersion
from demur.decision.policy import Policy
from demur.decision.records import PRIMARY_DETECTOR, Decision, FrameOrigin, FramePrediction, ScoredFrame
from demur.detectors.base import APPEARANCE_REASON, Detector
from demur.detectors.detector_set import DetectorSession
from demur.detectors.outliers import count_pixel_statistics
from demur.inference.backend import PIXEL_STATISTICS, BatchOutputs
from demur.io.records import GroupKeys
from demur.models.extractor import ExtractorSession
from demur.models.features import Features
from demur.models.runtime import use_ieee_float32
from demur.options import ScoringKeywords
from demur.serialization.guard_state import GuardState
from demur.serialization.memory import FeatureSample

STORED_SCORES = "detector_scores"
_BATCH_SIZE = 512
_CPU = torch.device("cpu")
_NO_ORIGIN = FrameOrigin("", 0, 0, GroupKeys("", (), b""))


class _StoredScoreDetector(Detector):
    """Replaces a primary detector whose inputs are too large to store, and which `learn` therefore never refits."""

    required_features = (STORED_SCORES,)

    def forward(self, features: Features) -> Tensor:
        return features[STORED_SCORES][:, 0]


class _GuardScorer:
    """Scores stored features in torch. Like an exported file's backend, it reads the `feature_names`."""

    def __init__(self, state: GuardState) -> None:
        detector_set, self.pixel_check = select_primary_detector(state.detector_set), state.pixel_check
        self.reasons = (*detector_set.reasons, APPEARANCE_REASON)
        if not can_rescore(detector_set):
            (primary,) = detector_set.detectors.values()
            self.reasons = primary.reasons[:1] + self.reasons[len(primary.reasons) :]  # a stored score has one reason
            detector_set = replace(detector_set, detectors={STORED_SCORES: _StoredScoreDetector(primary.model_spec)})
        self.feature_names = detector_set.required_features.union([PIXEL_STATISTICS] if self.pixel_check else [])
        self.session = DetectorSession(detector_set, ExtractorSession(), _CPU)

    def predict_from_features(self, features: dict[str, np.ndarray]) -> BatchOutputs:
        tensors = {name: torch.from_numpy(values) for name, values in features.items()}
        with torch.inference_mode(False), torch.no_grad(), use_ieee_float32(_CPU):
            scores, probabilities, reason_indices = (output.numpy() for output in self.session(tensors))
            is_pixel_outlier = np.zeros(len(scores), bool)
            if self.pixel_check is not None:
                is_pixel_outlier = self.pixel_check(tensors[PIXEL_STATISTICS]).numpy()
        reason_indices = np.where(is_pixel_outlier, len(self.reasons) - 1, reason_indices)
        return BatchOutputs(scores, probabilities, reason_indices, is_pixel_outlier)


class Replayer:
    """Decides on stored features as `version` decides on their images, under the scoring options in `keywords`.

    Attributes:
        precision_key: The precision in which `score` would run with these options.
        scorer: An exported file's backend, or its equivalent for a guard.
    """

    def __init__(self, version: GuardVersion, keywords: ScoringKeywords) -> None:
        predictor = version.predictor
        self.config, self.settings = predictor.config, predictor.build_policy_settings(keywords)
        self._statistic_count = count_pixel_statistics(predictor.preprocessing)
        self.scorer: Any
        if version.is_exported:
            self.scorer = predictor.create_job(keywords=keywords).backend
            self.precision_key = self.scorer.precision_key
        else:
            self.scorer = _GuardScorer(predictor.state)
            self.precision_key = predictor.resolve_precision_key(predictor.build_runtime(keywords))

    def get_policy(self, precision_key: str | None = None) -> Policy:
        return self.config.get_policy(precision_key or self.precision_key, self.settings)

    def find_complete_rows(self, sample: FeatureSample) -> Tensor:
        """Return the (N,) mask of the rows that hold all that the scorer reads, apart from pixel statistics."""
        is_complete = torch.ones(sample.size, dtype=torch.bool)
        for name in self.scorer.feature_names - {"pooled_features", PIXEL_STATISTICS}:
            is_complete &= sample.has_values(name)
        return is_complete

    def decide(self, sample: FeatureSample, precision_key: str) -> list[Decision]:
        """Return the decision on each complete row of `sample`, against the calibration table of `precision_key`."""
        return decide_predictions(self.get_policy(precision_key), self._iter_predictions(sample))

    def _iter_predictions(self, sample: FeatureSample) -> Iterator[FramePrediction]:
        if not sample.pixel_statistics.shape[1]:  # NaN passes a pixel check
            sample = sample._replace(pixel_statistics=torch.full((sample.size, self._statistic_count), torch.nan))
        for start in range(0, sample.size, _BATCH_SIZE):
            batch = {name: getattr(sample, name)[start : start + _BATCH_SIZE] for name in self.scorer.feature_names}
            outputs = self.scorer.predict_from_features({name: values.numpy() for name, values in batch.items()})
            for scores, probabilities, reason_index, is_outlier in zip(*(c.tolist() for c in outputs[:4]), strict=True):
                reason = self.scorer.reasons[reason_index]
                yield FramePrediction((scores[PRIMARY_DETECTOR],), tuple(probabilities), reason, is_outlier)


def decide_predictions(policy: Policy, predictions: Iterable[FramePrediction]) -> list[Decision]:
    """Return the final decision on each of the predictions, as single images."""
    return list(policy.decide(ScoredFrame(_NO_ORIGIN, prediction) for prediction in predictions))
