"""Detectors that compare the penultimate features with those of the training images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from demur.detectors.base import Detector, FeatureBatch, compute_energy, get_head_logits
from demur.models.classifier import ModelSpec
from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.stats.accumulators import Moments, Statistics
from demur.stats.modules import MahalanobisDistance

KNN_BANK_SIZE, _KNN_K = 10_000, 50
_VIM_SAMPLE_SIZE = 10_000


class Mahalanobis(Detector):
    """Mahalanobis (Lee et al., 2018): min over classes c of (h - μ_c)ᵀ Σ⁻¹ (h - μ_c), for (N, D) features h."""

    required_features = fitting_features = ("features",)
    supports_cross_fitting = False

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__(model_spec)
        self.class_distance = MahalanobisDistance()

    def get_rows(self, features: Features) -> Tensor:
        return features["features"]

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        return {"moments": Moments.from_rows(self.get_rows(batch.features), batch.labels, self.model_spec.class_count)}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        moments = statistics["moments"]
        self.class_distance.fit(moments.nonempty_class_means, moments.compute_within_class_covariance())

    def forward(self, features: Features) -> Tensor:
        return self.class_distance(self.get_rows(features)).amin(1)


class NormalizedMahalanobis(Mahalanobis):
    """Mahalanobis++ (Müller and Hein, 2025): the Mahalanobis score of h / ‖h‖, for (N, D) features h."""

    def get_rows(self, features: Features) -> Tensor:
        return F.normalize(features["features"])


class RelativeMahalanobis(Mahalanobis):
    """Relative Mahalanobis (Ren et al., 2021): the Mahalanobis score of (N, D) features h, minus
    (h - μ₀)ᵀ Σ₀⁻¹ (h - μ₀) under one background Gaussian of all classes."""

    def __init__(self, model_spec: ModelSpec) -> None:
        super().__init__(model_spec)
        self.background = MahalanobisDistance()

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        super().fit(statistics, head)
        self.background.fit(statistics["moments"].mean[None], statistics["moments"].compute_covariance())

    def forward(self, features: Features) -> Tensor:
        return super().forward(features) - self.background(features["features"])[:, 0]


class NearestNeighbor(Detector):
    """Deep k-NN (Sun et al., 2022): ‖u - u_k‖, for (N, D) L2-normalized features u whose k-th nearest neighbor in a
    bank of at most 10,000 training images is u_k. k is 50, or half of a bank of under 100."""

    required_features = fitting_features = ("features",)
    feature_bank: Tensor

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        return {"sample": batch.sample_rows(KNN_BANK_SIZE, F.normalize(batch.features["features"]))}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        self.register_buffers(feature_bank=statistics["sample"].rows)

    def forward(self, features: Features) -> Tensor:
        rows, k = F.normalize(features["features"]), min(_KNN_K, (len(self.feature_bank) + 1) // 2)
        neighbor_indices = (rows @ self.feature_bank.T).topk(k).indices[:, -1]
        return (rows - self.feature_bank[neighbor_indices]).norm(dim=1)


class Residual(Detector):
    """Residual (Wang et al., 2022): ‖Rᵀ(h - o)‖, for (N, D) features h. All logits are 0 at the origin o, and R is a
    basis of the orthogonal complement of the training features' principal subspace."""

    required_features = fitting_features = ("features", "logits")
    requires_linear_head, supports_cross_fitting = True, False
    origin: Tensor
    residual_basis: Tensor

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        return {"moments": Moments.from_rows(batch.features["features"])}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        assert head is not None
        moments = statistics["moments"]
        origin = -torch.linalg.pinv(head.weight.double(), rtol=1e-6) @ head.bias.double()
        offset, width = moments.mean - origin, len(origin)
        eigenvectors = torch.linalg.eigh(moments.compute_covariance() + offset.outer(offset)).eigenvectors
        # The paper's dimension, but at most half the image count: with more, all training residuals could be 0.
        rank = max(1, min(1000 if width >= 2048 else 512 if width >= 768 else width // 2, int(moments.count) // 2))
        self.register_buffers(origin=origin, residual_basis=eigenvectors[:, : width - rank])

    def compute_residual_norms(self, rows: Tensor) -> Tensor:
        return ((rows - self.origin) @ self.residual_basis).norm(dim=1)

    def forward(self, features: Features) -> Tensor:
        return self.compute_residual_norms(features["features"])


class VirtualLogit(Residual):
    """ViM (Wang et al., 2022): α r - logsumexp(z), for (N,) residual norms r and (N, C) logits z. The factor α scales
    the mean residual of the training images to their mean maximum logit."""

    scale: Tensor

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        max_logits = Moments.from_rows(get_head_logits(batch.features).amax(1, keepdim=True))
        sample = batch.sample_rows(_VIM_SAMPLE_SIZE, batch.features["features"])
        return {**super().compute_statistics(batch), "sample": sample, "max_logits": max_logits}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        super().fit(statistics, head)
        mean_residual = self.compute_residual_norms(statistics["sample"].rows).mean()
        # Without abs(), a negative mean logit would invert the score.
        self.register_buffers(scale=statistics["max_logits"].mean[0].abs() / mean_residual.clamp(min=1e-6))

    def forward(self, features: Features) -> Tensor:
        return self.scale * super().forward(features) + compute_energy(get_head_logits(features))


class HopfieldEnergy(Detector):
    """Simplified Hopfield energy (Zhang et al., 2023): -hᵀ m_c, for (N, D) features h with the predicted class c. The
    pattern m_c is the mean of the training features that are correctly classified as c."""

    required_features = fitting_features = ("features", "logits")
    patterns: Tensor

    def compute_statistics(self, batch: FeatureBatch) -> Statistics:
        error_class = self.model_spec.class_count  # collects the misclassified images; `fit` drops it
        labels = batch.labels.where(get_head_logits(batch.features).argmax(1) == batch.labels, error_class)
        return {"moments": Moments.from_rows(batch.features["features"], labels, error_class + 1, diagonal=True)}

    def fit(self, statistics: Statistics, head: LinearHead | None) -> None:
        self.register_buffers(patterns=statistics["moments"].class_means[:-1])

    def forward(self, features: Features) -> Tensor:
        return -(features["features"] * self.patterns[get_head_logits(features).argmax(1)]).sum(1)
