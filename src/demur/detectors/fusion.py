"""The default detector, which fuses four scores of the pooled features. docs/methods.md describes it."""

from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demur.detectors.base import APPEARANCE_REASON, NO_CLASS_REASON, Detector, FeatureBatch, TuningData
from demur.models.classifier import ClassifierHeads, ModelSpec, Pipeline
from demur.models.extractor import LinearHead
from demur.models.features import POOLING_NAMES, Features
from demur.stats.accumulators import Moments, Statistics
from demur.stats.clustering import compute_prototypes
from demur.stats.modules import LowRankMahalanobisDistance, Standardizer

_PROTOTYPE_WEIGHT, _PROTOTYPE_SAMPLE_SIZE = 0.5, 6000
_MIN_NORM_WEIGHT, _MAX_NORM_WEIGHT = 0.25, 0.8
_NORM_PSEUDO_COUNT = 10  # shrinks each class's mean log norm towards that of all classes
_ACQUISITION_WEIGHT, _ACQUISITION_SHRINKAGE = 3, 0.005
# With a rank near the number of images, the distance falls so fast as images are added that the folds misjudge it.
_ACQUISITION_IMAGES_PER_RANK = 4
# The offset aligns these two quantiles of ID images: of the weighted acquisition score, and of the content score.
_ACQUISITION_QUANTILE, _CONTENT_QUANTILE = 0.995, 0.95
_MIN_ACQUISITION_ONSET = NormalDist().inv_cdf(_ACQUISITION_QUANTILE)
_UNWEIGHTED_POOLINGS = slice(POOLING_NAMES.index("max_pool"))  # the mean and log_std; or an embedding's only row


class FusionComponents(NamedTuple):
    """The four (N,) scores, as z-scores among held-out ID images."""

    class_distance_score: Tensor  # high for an image that is not clearly of one class
    prototype_score: Tensor  # minus the cosine similarity to the nearest prototype
    whitened_norm_score: Tensor  # the log norm after whitening, minus its mean in the predicted class
    acquisition_score: Tensor  # the log Mahalanobis distance in the first layer, which reflects the imaging device


class Fusion(Detector):
    """logaddexp(content, 3 acquisition + offset) of the (N, poolings, channels) pooled features, so that either term
    suffices for a high score. content = class distance + prototype / 2 + w whitened norm; see `FusionComponents`."""

    required_features = ("pooled_features", "class_distances", "class_cosines", "principal_direction", "whitened_norm")
    fitting_features = ("pooled_features", "principal_direction")
    reasons = (NO_CLASS_REASON, APPEARANCE_REASON)
    prototypes: Tensor
    class_mean_log_norms: Tensor
    whitened_norm_weight: Tensor
    acquisition_offset: Tensor

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__(model_spec)
        self.layer_channels = model_spec.layer_channels["pooled_features"]
        self.acquisition_distance = LowRankMahalanobisDistance()
        self.class_distance_standardizer, self.component_standardizer = Standardizer(), Standardizer()

    def _get_first_layer(self, features: Features) -> Tensor:
        return features["pooled_features"][:, _UNWEIGHTED_POOLINGS, : self.layer_channels[0]].flatten(1)

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        sample = batch.sample_rows(_PROTOTYPE_SAMPLE_SIZE, batch.features["principal_direction"])
        return {"sample": sample, "first_layer": Moments.from_rows(self._get_first_layer(batch.features))}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        self.register_buffers(prototypes=compute_prototypes(statistics["sample"].rows, statistics["sample"].labels))
        self.acquisition_distance.fit(statistics["first_layer"], _ACQUISITION_SHRINKAGE, _ACQUISITION_IMAGES_PER_RANK)

    def measure(self, features: Features, pipeline: Pipeline | None = None) -> Features:
        cosines = features["class_cosines"]
        best, second = F.pad(cosines, (0, 1), value=-1.0).topk(2, 1).values.unbind(1)
        distance = (features["class_distances"].amin(1) + 1e-6).sqrt()
        return {
            "class_distance": torch.stack([-best, second - best, distance], 1),
            "prototype": -(features["principal_direction"] @ self.prototypes.T).amax(1),
            "log_norm": features["whitened_norm"].log(),
            "acquisition": (self.acquisition_distance(self._get_first_layer(features)) + 1e-6).log(),
            "predicted": cosines.argmax(1),
        }

    def tune(self, tuning: TuningData) -> None:
        measurements = tuning.id_measurements
        predicted, log_norms = measurements["predicted"], measurements["log_norm"]
        one_hot = F.one_hot(predicted, self.model_spec.class_count).float()
        sums = log_norms @ one_hot + _NORM_PSEUDO_COUNT * log_norms.mean()
        self.register_buffers(class_mean_log_norms=sums / (one_hot.sum(0) + _NORM_PSEUDO_COUNT))
        self.register_buffers(whitened_norm_weight=_compute_norm_weight(predicted, measurements["labels"]))
        self.class_distance_standardizer.fit(measurements["class_distance"])
        self.component_standardizer.fit(raw_components := self._stack_components(measurements))
        components = FusionComponents(*self.component_standardizer(raw_components).unbind(1))
        content_quantile = self._compute_content_score(components).quantile(_CONTENT_QUANTILE)
        # "lower" never gives the maximum, or a new image could exceed the onset where no ID image does.
        onset = components.acquisition_score.quantile(_ACQUISITION_QUANTILE, interpolation="lower")
        offset = content_quantile - _ACQUISITION_WEIGHT * onset.clamp(min=_MIN_ACQUISITION_ONSET)
        self.register_buffers(acquisition_offset=offset)

    def _stack_components(self, measurements: Features) -> Tensor:
        """Return the (N, 4) components before standardization."""
        class_distance = self.class_distance_standardizer(measurements["class_distance"]).sum(1)
        whitened_norm = measurements["log_norm"] - self.class_mean_log_norms[measurements["predicted"]]
        return torch.stack([class_distance, measurements["prototype"], whitened_norm, measurements["acquisition"]], 1)

    def compute_components(self, features: Features) -> FusionComponents:
        return FusionComponents(*self.component_standardizer(self._stack_components(self.measure(features))).unbind(1))

    def _compute_content_score(self, components: FusionComponents) -> Tensor:
        class_distance, prototype, whitened_norm, _ = components
        return class_distance + _PROTOTYPE_WEIGHT * prototype + self.whitened_norm_weight * whitened_norm

    def combine_components(self, components: FusionComponents) -> Tensor:
        acquisition = _ACQUISITION_WEIGHT * components.acquisition_score + self.acquisition_offset
        return torch.stack([self._compute_content_score(components), acquisition]).logsumexp(0)

    def forward(self, features: Features) -> Tensor:
        return self.combine_components(self.compute_components(features))

    def score_with_reasons(self, features: Features, pipeline: Pipeline) -> tuple[Tensor, Tensor]:
        class_distance, _, whitened_norm, acquisition = components = self.compute_components(features)
        return self.combine_components(components), (whitened_norm.maximum(acquisition) > class_distance).long()

    def compute_saliency_target(self, extractor_features: Features, heads: ClassifierHeads) -> Tensor:
        """Return the whitened norm of the unweighted poolings, to which every spatial position contributes equally,
        in the deeper two thirds of the layers. All other features are set to their ID mean."""
        assert heads.lda is not None
        pooled_features = extractor_features["pooled_features"]
        mask = torch.zeros_like(pooled_features[0], dtype=torch.bool)
        mask[_UNWEIGHTED_POOLINGS, sum(self.layer_channels[: len(self.layer_channels) // 3]) :] = True
        return heads.lda(pooled_features.where(mask, heads.lda.origin.view_as(mask))).norm


def _compute_norm_weight(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return 2 √(error rate), clamped: the more the ID classes overlap, the less informative the class distance is."""
    if len(predicted.unique()) < 2:  # the class distance is uninformative, so the whitened norm takes its weight too
        return torch.tensor(1 + _MAX_NORM_WEIGHT)
    is_labeled = labels >= 0
    error_rate = (predicted != labels)[is_labeled].sum() / is_labeled.sum().clamp(min=1)
    return (2 * error_rate.sqrt()).clamp(_MIN_NORM_WEIGHT, _MAX_NORM_WEIGHT)
