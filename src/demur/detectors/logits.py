"""Detectors that score the logits, directly or after activation shaping of the penultimate features."""

import numpy as np
import torch
from torch import Tensor

from demur.detectors.base import Detector, FeatureBatch, compute_energy, compute_msp_score
from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.models.heads import CLASSIFIER_FEATURES
from demur.stats.accumulators import Statistics

_CLIP_QUANTILE, _CLIP_SAMPLE_SIZE = 0.9, 2000
_PRUNED_FRACTION = 0.65


class Energy(Detector):
    """The energy score (Liu et al., 2020): -logsumexp(z) of the (N, C) logits z."""

    def forward(self, features: Features) -> Tensor:
        return compute_energy(features["logits"])


class MaxSoftmax(Detector):
    """Maximum softmax probability (Hendrycks and Gimpel, 2017): 1 - max(softmax(z)) of the (N, C) logits z."""

    requires_softmax = True

    def forward(self, features: Features) -> Tensor:
        return compute_msp_score(features["logits"])


class MaxLogit(Detector):
    """MaxLogit (Hendrycks et al., 2022): -max(z) of the (N, C) logits z."""

    def forward(self, features: Features) -> Tensor:
        return -features["logits"].amax(1)


class Entropy(Detector):
    """The predictive entropy in nats: -Σ p log p of the (N, C) softmax probabilities p."""

    requires_softmax = True

    def forward(self, features: Features) -> Tensor:
        log_probabilities = features["logits"].log_softmax(1)
        return -(log_probabilities.exp() * log_probabilities).sum(1)


def _get_classifier_features(features: Features) -> Tensor:
    """Return the classifier's (N, D) input. On a backbone's features, activation shaping can be worse than chance."""
    return features[CLASSIFIER_FEATURES if CLASSIFIER_FEATURES in features else "features"]


class _ShapedEnergy(Detector):
    """-logsumexp(W g(h) + b) of the (N, D) features h, where g is `transform` and W and b are the classifier's."""

    required_features = (CLASSIFIER_FEATURES,)
    requires_linear_head = True
    weight: Tensor
    bias: Tensor

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        assert head is not None
        self.register_buffers(weight=head.weight, bias=head.bias)

    def transform(self, activations: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Features) -> Tensor:
        return compute_energy(self.transform(_get_classifier_features(features)) @ self.weight.T + self.bias)


class ReAct(_ShapedEnergy):
    """ReAct (Sun et al., 2021): the energy of min(h, c), for (N, D) features h whose 90th ID percentile is c."""

    fitting_features = (CLASSIFIER_FEATURES,)
    clip_threshold: Tensor

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        return {"sample": batch.sample_rows(_CLIP_SAMPLE_SIZE, _get_classifier_features(batch.features))}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        super().fit(statistics, head)
        threshold = np.quantile(statistics["sample"].rows.numpy(), _CLIP_QUANTILE)
        self.register_buffers(clip_threshold=torch.tensor(threshold))

    def transform(self, activations: Tensor) -> Tensor:
        return torch.minimum(activations, self.clip_threshold)


def _prune_activations(activations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, D) activations with the lowest 65% at zero, and the (N, 1) factor exp(Σ all / Σ unpruned)."""
    width = int(activations.shape[1])  # a tensor while a graph is being traced
    top = activations.topk(max(1, width - round(width * _PRUNED_FRACTION)))
    top_sum = top.values.sum(1, keepdim=True)
    ratio = activations.sum(1, keepdim=True) / torch.where(top_sum.abs() > 1e-12, top_sum, 1.0)
    return torch.zeros_like(activations).scatter(1, top.indices, top.values), ratio.clamp(max=20).exp()


class ActivationShaping(_ShapedEnergy):
    """ASH-S (Djurisic et al., 2023): the energy of h' exp(Σh / Σh'), for the top 35% h' of the (N, D) features h."""

    def transform(self, activations: Tensor) -> Tensor:
        return torch.mul(*_prune_activations(activations))


class Scale(_ShapedEnergy):
    """SCALE (Xu et al., 2024): the energy of h exp(Σh / Σh'), for the top 35% h' of the (N, D) features h."""

    def transform(self, activations: Tensor) -> Tensor:
        return activations * _prune_activations(activations)[1]
