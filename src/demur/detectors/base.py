"""The base class of detectors, the data that it is fitted on, and scores that several detectors share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from demur.errors import format_option
from demur.models.classifier import ClassifierHeads, ModelSpec, Pipeline
from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.models.heads import LOGISTIC_LOGITS
from demur.stats.accumulators import BottomKSample, Statistics
from demur.stats.modules import FittedModule

APPEARANCE_REASON = "unfamiliar appearance"
NO_CLASS_REASON = "unlike any known class"


@dataclass(frozen=True)
class FeatureBatch:
    """The features of N images, their (N,) labels, and their (N,) positions in the shuffled order of all images."""

    features: Features
    labels: Tensor
    positions: Tensor

    def sample_rows(self, size: int, rows: Tensor) -> BottomKSample:
        return BottomKSample.from_rows(size, self.positions, rows, self.labels)


@dataclass
class TuningData:
    """The output of `Detector.measure`, with `labels`, for held-out ID images and for outliers. Computed lazily."""

    measure_id: Callable[[], Features]
    measure_ood: Callable[[], Features] | None = None

    @cached_property
    def id_measurements(self) -> Features:
        return self.measure_id()

    @cached_property
    def ood_measurements(self) -> Features | None:
        return None if self.measure_ood is None else self.measure_ood()


class Detector(FittedModule):
    """A module that maps the `required_features` of N images to (N,) OOD scores.

    Fitting sums `compute_statistics` of the `fitting_features` over all batches and passes the sum to `fit`. Then
    `tune` receives `measure` of at most `max_tuning_images` held-out images. All four steps are optional. The fitted
    state is in buffers and `forward` is pure tensor code, so saving, moving and ONNX export need no further code.
    """

    required_features: ClassVar[tuple[str, ...]] = ("logits",)
    fitting_features: ClassVar[tuple[str, ...]] = ()
    max_tuning_images: ClassVar[int] = 2000
    reasons: ClassVar[tuple[str, ...]] = (NO_CLASS_REASON,)
    requires_softmax: ClassVar[bool] = False
    requires_linear_head: ClassVar[bool] = False
    requires_outliers: ClassVar[bool] = False
    requires_gradients: ClassVar[bool] = False
    reuses_gradients: ClassVar[bool] = False
    """Whether the detector saves a forward pass if the first pass keeps its autograd graph."""
    supports_cross_fitting: ClassVar[bool] = True
    """Whether out-of-fold scores can calibrate the detector. They cannot if it inverts a full covariance: its scores
    then change by orders of magnitude while the number of images is near the number of features."""

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__()
        self.model_spec = model_spec

    @classmethod
    def find_incompatibility(cls, model_spec: ModelSpec) -> str | None:
        """Return the reason why the detector cannot be used with the model, or None if it can."""
        missing = set(cls.required_features) - model_spec.feature_names
        if cls.requires_softmax and (model_spec.multi_label or model_spec.class_count == 1):
            return "it needs a softmax over two or more classes"
        if cls.requires_gradients and not model_spec.has_gradients:
            return "it needs gradients, which this model type does not provide"
        if cls.requires_linear_head and not model_spec.has_linear_head:
            return f"the logits are not the output of one linear layer; name that layer with {format_option('head')}"
        if "features" in missing:
            return f"no classification head was found; name it with {format_option('head')}"
        return f"it needs the feature {min(missing)!r}, which this model type does not provide" if missing else None

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        return {}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        """Register buffers from the merged statistics of all fitting images."""

    def measure(self, features: Features, pipeline: Pipeline) -> Features:
        return {}

    def tune(self, tuning: TuningData) -> None:
        """Register the buffers that must be estimated on held-out images."""

    def score(self, features: Features, pipeline: Pipeline) -> Tensor:
        """Return the final (N,) scores. Unlike `forward`, an override may run the model again through `pipeline`."""
        return self(features)

    def score_with_reasons(self, features: Features, pipeline: Pipeline) -> tuple[Tensor, Tensor]:
        """Return the (N,) scores and their (N,) indices into `reasons`."""
        scores = self.score(features, pipeline)
        return scores, torch.zeros_like(scores, dtype=torch.long)

    def compute_saliency_target(self, extractor_features: Features, heads: ClassifierHeads) -> Tensor:
        """Return the (N,) differentiable quantity that saliency maps explain."""
        return self(heads(extractor_features))


def concatenate_features(batches: Iterable[Features]) -> Features:
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def get_head_logits(features: Features) -> Tensor:
    """Return the (N, C) logits that are linear in the features. On a backbone, these are not the classifier's."""
    return features.get(LOGISTIC_LOGITS, features["logits"])


def compute_energy(logits: Tensor) -> Tensor:
    return -logits.logsumexp(1)


def compute_msp_score(logits: Tensor) -> Tensor:
    """Return 1 - max(softmax) as the sum of the other probabilities, which does not round to 0 at high confidence."""
    return logits.softmax(1).sort(1).values[:, :-1].sum(1)
