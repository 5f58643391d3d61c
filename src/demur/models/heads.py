"""Classifier heads that are fitted on frozen features. docs/methods.md describes the same steps."""

import warnings
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from demur.models.extractor import LinearHead
from demur.models.features import Features
from demur.stats.accumulators import BottomKSample, Moments, Statistics
from demur.stats.modules import FittedModule, compute_eigenpairs, compute_squared_distances

SHRINKAGE = 0.5
COVARIANCE_SAMPLE_SIZE, LOGISTIC_SAMPLE_SIZE = 2048, 4096
PRINCIPAL_AXIS_COUNT, APPEARANCE_AXIS_COUNT, CLASSIFIER_AXIS_COUNT = 256, 192, 64
MAX_SPAN_FRACTION, APPEARANCE_WEIGHT = 0.02, 1 / 3
_MIN_MEAN_VARIANCE = 1e-3
_MIN_SCALE_FRACTION = 0.25  # of a feature's standard deviation over all classes
_ROWS_PER_BLOCK = 256
_TEMPERATURE_GRID = torch.logspace(0, 3, 61)
_ABSENT_CLASS_LOGIT = -20.0

CLASSIFIER_FEATURES, LOGISTIC_LOGITS = "classifier_features", "logistic_logits"
COSINE_CLASSIFIER_OUTPUTS = frozenset({CLASSIFIER_FEATURES, "logits"})  # and `features`, if the model has none
LDA_FEATURES = frozenset(
    {"class_distances", "center_distance", "class_cosines", "principal_direction", "whitened_norm"}
)


class WhitenedFeatures(NamedTuple):
    """Whitened coordinates in the span of the class means and along the principal axes, and the (N,) full norm."""

    span_coordinates: Tensor
    principal_coordinates: Tensor
    norm: Tensor


def _compute_lower_gram(rows: Tensor) -> Tensor:
    """Return the (N, N) Gram matrix on and below the diagonal, which is all that `compute_eigenpairs` reads."""
    gram = rows.new_zeros(len(rows), len(rows))
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        end = start + _ROWS_PER_BLOCK
        gram[start:end, :end] = rows[start:end] @ rows[:end].T
    return gram


class _ShrunkCovariance(NamedTuple):
    """The within-class covariance C, shrunk to (1 − s)·C + floor·I, where the floor is s times C's mean variance.

    There are far more features than images, so C is never formed. Its eigenvectors vᵢ, largest eigenvalue first, are
    the columns of residualsᵀ·coefficients. The inverse is (I − Σ dampingᵢ·vᵢ·vᵢᵀ) / floor.
    """

    residuals: Tensor
    coefficients: Tensor
    damping: Tensor
    floor: Tensor

    @classmethod
    def from_residuals(cls, residuals: Tensor) -> Self:
        image_count, feature_count = residuals.shape
        # The Gram matrix has the same non-zero eigenvalues as C.
        variances, eigenvectors = compute_eigenpairs(_compute_lower_gram(residuals) / image_count)
        variances, eigenvectors = variances.flip(0).clamp(min=1e-6), eigenvectors.flip(1)
        floor = SHRINKAGE * (variances.sum() / feature_count).clamp(min=_MIN_MEAN_VARIANCE)
        shrunk = (1 - SHRINKAGE) * variances
        return cls(residuals, eigenvectors / (image_count * variances).sqrt(), shrunk / (shrunk + floor), floor)

    def compute_principal_axes(self, count: int) -> Tensor:
        return self.residuals.T @ self.coefficients[:, :count]

    def compute_span_directions(self, means: Tensor, rank: int) -> Tensor:
        """Return (D, rank) directions that give orthonormal coordinates in the span of the whitened `means`."""
        damped = means @ self.residuals.T @ self.coefficients * self.damping
        solved = (means - damped @ self.coefficients.T @ self.residuals) / self.floor  # `means` times the inverse
        eigenvalues, eigenvectors = torch.linalg.eigh((solved @ means.T).double())
        return solved.T @ (eigenvectors[:, -rank:] * eigenvalues[-rank:].clamp(min=1e-9).rsqrt()).float()


class ShrinkageLDA(FittedModule):
    """Linear discriminant analysis: whitens by the within-class covariance, and projects onto the class means' span.

    Means and scales come from all images, and the covariance from a bounded sample. Coordinates in the span are exact.
    The whitened norm uses the first `PRINCIPAL_AXIS_COUNT` axes of the covariance, and treats the rest as isotropic.
    """

    origin: Tensor
    scale: Tensor
    directions: Tensor  # those of the span, then the principal axes
    damping: Tensor
    variance_floor: Tensor
    centers: Tensor  # the class means, in span coordinates
    span_basis: Tensor  # an orthonormal basis of the span, after `_whiten`

    @staticmethod
    def compute_statistics(pooled_features: Tensor, labels: Tensor, positions: Tensor, class_count: int) -> Statistics:
        """Return the mergeable statistics of one batch that `fit` needs."""
        return {
            "moments": Moments.from_rows(pooled_features.flatten(1), labels, class_count, diagonal=True),
            "sample": BottomKSample.from_rows(COVARIANCE_SAMPLE_SIZE, positions, pooled_features, labels),
        }

    def fit(self, statistics: Statistics) -> Self:
        moments, sample = statistics["moments"], statistics["sample"]
        is_present = moments.counts > 0
        # 1. Standardize each feature by the center of the class means and its within-class standard deviation.
        origin = moments.nonempty_class_means.mean(0).float()
        within_class_std = moments.compute_within_class_covariance().clamp(min=0).sqrt()
        scale = within_class_std.maximum(_MIN_SCALE_FRACTION * moments.compute_clamped_std()).float()
        means = (moments.class_means.float() - origin) / scale * is_present[:, None]
        # 2. Estimate the covariance of the images about their class means.
        residuals = (sample.rows.flatten(1) - origin).div_(scale)
        residuals.addmm_(F.one_hot(sample.labels, len(means)).float(), -means)
        covariance = _ShrunkCovariance.from_residuals(residuals)
        # 3. K centered means span K − 1 dimensions, or all D if there are fewer.
        span = covariance.compute_span_directions(means, min(max(1, int(is_present.sum()) - 1), len(origin)))
        self.register_buffers(origin=origin, scale=scale, centers=means @ span)
        self.register_buffers(directions=torch.cat([span, covariance.compute_principal_axes(PRINCIPAL_AXIS_COUNT)], 1))
        self.register_buffers(damping=covariance.damping[:PRINCIPAL_AXIS_COUNT], variance_floor=covariance.floor)
        self.register_buffers(span_basis=torch.linalg.qr(self._whiten(span.T, -1).T).Q)
        return self

    def forward(self, pooled_features: Tensor) -> WhitenedFeatures:
        rows = self._standardize(pooled_features)
        span_coordinates, projections = (rows @ self.directions).split([self.centers.shape[1], len(self.damping)], 1)
        squared_norm = (rows.square().sum(1) - (projections.square() * self.damping).sum(1)) / self.variance_floor
        principal_coordinates = projections * ((1 - self.damping) / self.variance_floor).sqrt()
        return WhitenedFeatures(span_coordinates, principal_coordinates, squared_norm.clamp(min=1e-6).sqrt())

    @property
    def _principal_axes(self) -> Tensor:
        return self.directions[:, self.centers.shape[1] :]

    def _standardize(self, pooled_features: Tensor) -> Tensor:
        return (pooled_features.flatten(1) - self.origin) / self.scale

    def _whiten(self, rows: Tensor, power: int = 1) -> Tensor:
        """Map standardized (N, D) rows to the space in which `forward` measures the norm; `power=-1` maps back."""
        excess = rows @ self._principal_axes * (1 - (1 - self.damping) ** (power / 2))
        return (rows - excess @ self._principal_axes.T) / self.variance_floor ** (power / 2)

    def compute_embeddings(self, pooled_features: Tensor) -> Tensor:
        """Return unit vectors for cosine similarity, in which the main axes have the weight `APPEARANCE_WEIGHT`.

        Each direction of the span is first shrunk to at most about `MAX_SPAN_FRACTION` of an image's squared norm.
        Otherwise, for well-separated classes, the similarity would only show that two images share a class.
        """
        whitened = self._whiten(self._standardize(pooled_features))
        span_scale = (1 + self.centers.square().mean(0) / (MAX_SPAN_FRACTION * len(self.origin))).rsqrt()
        shrunk = whitened - (whitened @ self.span_basis * (1 - span_scale)) @ self.span_basis.T
        appearance = F.normalize(shrunk @ self._principal_axes[:, :APPEARANCE_AXIS_COUNT])
        return torch.cat([(1 - APPEARANCE_WEIGHT) ** 0.5 * F.normalize(shrunk), APPEARANCE_WEIGHT**0.5 * appearance], 1)

    def compute_features(self, whitened: WhitenedFeatures) -> Features:
        """Return the `LDA_FEATURES`."""
        return {
            "class_distances": compute_squared_distances(whitened.span_coordinates, self.centers),
            "center_distance": whitened.span_coordinates.square().sum(1),
            "class_cosines": whitened.span_coordinates @ F.normalize(self.centers).T / whitened.norm[:, None],
            "principal_direction": F.normalize(whitened.principal_coordinates[:, :APPEARANCE_AXIS_COUNT]),
            "whitened_norm": whitened.norm,
        }


def fit_temperature(cosines: Tensor, labels: Tensor) -> Tensor:
    """Return the logit scale with the best held-out likelihood. Labels are smoothed, as all may be classified right."""
    smoothing = 1 / (len(labels) + 2)
    losses = [F.cross_entropy(cosines * factor, labels, label_smoothing=smoothing) for factor in _TEMPERATURE_GRID]
    return _TEMPERATURE_GRID[torch.stack(losses).argmin()]


class CosineClassifier(FittedModule):
    """Classifies by the whitened cosine to each class mean. A far-OOD image has a large norm, and so a high energy.

    Its features are the positive and negative parts of the leading whitened coordinates over the norm, and the
    remainder of the unit norm. The logits are linear in them, and they replace a model's missing final features.
    """

    weight: Tensor

    def fit(self, lda: ShrinkageLDA, temperature: Tensor) -> Self:
        directions = F.pad(F.normalize(lda.centers), (0, min(CLASSIFIER_AXIS_COUNT, len(lda.damping))))
        self.register_buffers(weight=F.pad(torch.cat([directions, -directions], 1), (0, 1)) * temperature)
        return self

    def get_linear_head(self) -> LinearHead:
        return LinearHead(self.weight.clone(), torch.zeros_like(self.weight[:, 0]))

    def forward(self, whitened: WhitenedFeatures) -> Features:
        coordinates = [whitened.span_coordinates, whitened.principal_coordinates[:, :CLASSIFIER_AXIS_COUNT]]
        cosines = torch.cat(coordinates, 1) / whitened.norm[:, None]
        remainder = (1 - cosines.square().sum(1, keepdim=True)).clamp(min=1e-6).sqrt()
        features = torch.cat([cosines.relu(), (-cosines).relu(), remainder], 1)
        return {"features": features, CLASSIFIER_FEATURES: features, "logits": features @ self.weight.T}


class LogisticHead(FittedModule):
    """A logistic regression on a backbone's features, only for the detectors that are published with a linear head."""

    weight: Tensor
    bias: Tensor

    def fit(self, features: Tensor, labels: Tensor, class_count: int) -> Self:
        """Fit with balanced classes and a standard normal prior. A sole class's logit is the projection on its mean."""
        center, classes = features.mean(0), labels.unique()
        weight, bias = torch.zeros(class_count, len(center)), torch.full((class_count,), _ABSENT_CLASS_LOGIT)
        if len(classes) == 1:
            weight[classes], bias[classes] = F.normalize(center[None]), 0
        else:
            scale = (features - center).square().mean().sqrt().clamp(min=1e-12)
            head = _fit_softmax_regression((features - center) / scale, labels, is_binary=len(classes) == 2)
            weight[classes], bias[classes] = head.weight / scale, head.bias - head.weight @ center / scale
        self.register_buffers(weight=weight, bias=bias)
        return self

    def get_linear_head(self) -> LinearHead:
        return LinearHead(self.weight.clone(), self.bias.clone())

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


def _fit_softmax_regression(rows: Tensor, labels: Tensor, is_binary: bool) -> LinearHead:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    # For two classes scikit-learn fits one logit w. The equivalent softmax weights ±w/2 have half its penalty.
    model = LogisticRegression(alpha=0.5 if is_binary else 1.0, class_weight="balanced")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(rows.numpy(), labels.numpy())
    parameters = [torch.from_numpy(array).float() for array in (model.coef_, model.intercept_)]
    return LinearHead(*(torch.cat([-tensor, tensor]) / 2 if is_binary else tensor for tensor in parameters))
