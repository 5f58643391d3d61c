"""The `fusion` detector of guards that were fitted in format 1. They keep their scores; no new guard uses it."""

from typing import Any

import torch
from torch import Tensor, nn

from demur.detectors.base import APPEARANCE_REASON, NO_CLASS_REASON, Detector
from demur.models.classifier import ClassifierHeads, ModelSpec, Pipeline
from demur.models.features import POOLING_NAMES, Features
from demur.stats.modules import LowRankMahalanobisDistance, Standardizer

_POOLINGS = ("foreground_log_std", "foreground_mean", "mean", "max_pool")
_COSINE_WEIGHT, _FOREGROUND_MEAN_WEIGHT = 2, 0.5
# The acquisition score counts from this many standard deviations on, and from more if the foreground's weight is low.
_ACQUISITION_WEIGHT, _ACQUISITION_ONSET, _ACQUISITION_ONSET_DELAY = 2, 2, 4


class FusionV1(Detector):
    """The class distance score, plus the weighted foreground score, plus the acquisition score above its onset."""

    required_features = ("pooled_features", "class_distances", "center_distance", "class_cosines")
    reasons = (NO_CLASS_REASON, APPEARANCE_REASON)

    foreground_weight: Tensor

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__(model_spec)
        self.layer_channels = list(model_spec.layer_channels["pooled_features"])
        distance_count = len(_POOLINGS) * len(self.layer_channels)
        self.layer_distances: Any = nn.ModuleList(LowRankMahalanobisDistance() for _ in range(distance_count))
        self.measurement_standardizer, self.component_standardizer = Standardizer(), Standardizer()

    def _compute_measurements(self, features: Features) -> tuple[Tensor, dict[str, Tensor]]:
        """Return standardized (N, 3) class measurements, and (N, layers) log distances for each pooling."""
        pooled = [features["pooled_features"][:, POOLING_NAMES.index(name)] for name in _POOLINGS]
        layers = [layer for values in pooled for layer in values.split(self.layer_channels, 1)]
        nearest = features["class_distances"].amin(1)
        columns = [(nearest + 1e-6).sqrt(), nearest - features["center_distance"], -features["class_cosines"].amax(1)]
        columns += [(distance(rows) + 1e-6).log() for distance, rows in zip(self.layer_distances, layers, strict=True)]
        class_measurements, log_distances = self.measurement_standardizer(torch.stack(columns, 1)).tensor_split([3], 1)
        return class_measurements, dict(zip(_POOLINGS, log_distances.chunk(len(_POOLINGS), 1), strict=True))

    def _compute_reason_scores(self, features: Features) -> Tensor:
        """Return the (N, 2) contributions of the two `reasons`. The score is their sum."""
        class_measurements, log_distances = self._compute_measurements(features)
        distance, relative_distance, negative_cosine = class_measurements.unbind(1)
        means = {name: values.mean(1) for name, values in log_distances.items()}
        components = [
            distance + relative_distance + _COSINE_WEIGHT * negative_cosine,
            means["foreground_log_std"] + _FOREGROUND_MEAN_WEIGHT * means["foreground_mean"],
            means["mean"] + means["max_pool"],
        ]
        class_score, foreground, acquisition = self.component_standardizer(torch.stack(components, 1)).unbind(1)
        onset = _ACQUISITION_ONSET + _ACQUISITION_ONSET_DELAY * (1 - self.foreground_weight).square()
        appearance_score = self.foreground_weight * foreground + _ACQUISITION_WEIGHT * (acquisition - onset).relu()
        return torch.stack([class_score, appearance_score], 1)

    def forward(self, features: Features) -> Tensor:
        return self._compute_reason_scores(features).sum(1)

    def score_with_reasons(self, features: Features, pipeline: Pipeline) -> tuple[Tensor, Tensor]:
        reason_scores = self._compute_reason_scores(features)
        return reason_scores.sum(1), reason_scores.argmax(1)

    def compute_saliency_target(self, features: Features, heads: ClassifierHeads) -> Tensor:
        """Return the (N,) distance of the spatial means in the deeper layers, to which all positions add equally."""
        _, log_distances = self._compute_measurements(heads(features))
        return log_distances["mean"][:, len(self.layer_channels) // 3 :].sum(1)
