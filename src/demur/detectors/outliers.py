"""Detection of gross outliers: from pixel statistics, which protects a weak model, and among the training features."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from demur.data.classes import NO_SINGLE_CLASS
from demur.io.preprocessing import Preprocessing
from demur.models.extractor import Normalizer
from demur.stats.accumulators import Moments
from demur.stats.modules import FittedModule, LowRankMahalanobisDistance

_MIN_IMAGE_SIDE, _SUBSAMPLED_SIDE = 4, 56
_BRIGHTNESS_UNIT = 64  # in pixel values, so that brightness has about the scale of the logarithmic statistics
_MIN_STATISTIC_STD = 0.1  # however similar the ID images are
# A pixel outlier exceeds this multiple of the largest ID distance, and at least this many standard deviations.
_THRESHOLD_MARGIN, _MIN_THRESHOLD = 1.5, 8.0
_MIN_MARGIN = 1.01

OUTLIER_SAMPLE_SIZE, MIN_OUTLIER_SAMPLE_SIZE = 1000, 40
OUTLIER_THRESHOLD = 1
_INLIER_QUANTILE = 0.85
_NEIGHBOR_FRACTION = 0.1  # so that up to this fraction of outliers cannot mask one another
# A feature outlier's two distances exceed these multiples of the median, and in logarithms of the 90th percentile.
_MEDIAN_FACTORS, _TAIL_FACTOR = torch.tensor([2.5, 1.5]), 2.5
_MIN_SUBTYPE_SIZE, _MAX_SUBTYPE_COMPARISONS = 5, 4000


def has_pixel_check(preprocessing: Preprocessing) -> bool:
    return preprocessing.form == "volume" or min(preprocessing.size) >= _MIN_IMAGE_SIDE


def count_pixel_statistics(preprocessing: Preprocessing) -> int:
    """Return the number of columns of `compute_pixel_statistics`."""
    return 5 * preprocessing.channels if preprocessing.form == "volume" else preprocessing.channels + 5


def _compute_voxel_statistics(volumes: Tensor) -> Tensor:
    """Return (N, 5 channels): each channel's log std, and its mean and three mean gradients relative to that std."""
    std, mean = torch.std_mean(volumes, (1, 2, 3), correction=0)
    std = std + 1e-12
    gradients = [volumes.diff(dim=axis).abs().mean((1, 2, 3)).nan_to_num(0) / std + 0.01 for axis in (1, 2, 3)]
    return torch.cat([std.log(), (mean / std).asinh(), *(gradient.log() for gradient in gradients)], 1)


def compute_pixel_statistics(batch: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return (N, channels + 5) statistics of (N, H, W, channels) images: the channel means, the center's relative
    brightness, and the logarithms of the contrast, the mean gradient, the mean chroma and the std of the chroma."""
    if preprocessing.form == "volume":
        return _compute_voxel_statistics(batch)
    stride = max(1, min(preprocessing.size) // _SUBSAMPLED_SIDE)
    images = batch[:, ::stride, ::stride].permute(0, 3, 1, 2)
    pixels = Normalizer(preprocessing).to(batch.device).invert(images) if images.is_floating_point() else images.float()
    gray = pixels.mean(1)
    chroma = pixels - gray.unsqueeze(1)
    top, left = gray.shape[1] // 4, gray.shape[2] // 4
    center = gray[:, top : gray.shape[1] - top, left : gray.shape[2] - left].mean((1, 2)) - gray.mean((1, 2))
    # After the logarithm, the small offsets put a magnitude of zero far from a low one.
    magnitudes = [
        gray.flatten(1).std(1) + 0.01,
        (gray[:, :, 1:] - gray[:, :, :-1]).abs().mean((1, 2)) + 0.01,
        chroma.abs().mean((1, 2, 3)) + 0.01,
        chroma.flatten(2).std(2).mean(1) + 0.3,
    ]
    brightness = torch.cat([pixels.mean((2, 3)), center.unsqueeze(1)], 1) / _BRIGHTNESS_UNIT
    return torch.cat([brightness, torch.stack(magnitudes, 1).log()], 1)


class PixelCheck(FittedModule):
    """Maps (N, D) pixel statistics to an (N,) mask of those whose Mahalanobis distance is far above all ID images'.

    `fit` makes one Gaussian component. `extend` adds one for another site, and the buffers then have a leading axis
    of K components. An outlier is beyond the thresholds of all components.
    """

    origin: Tensor
    whitening_matrix: Tensor
    threshold: Tensor

    def fit(self, id_statistics: Tensor, synthetic_statistics: Tensor) -> Self:
        """Fit the Gaussian. The threshold stays below the synthetic outliers that lie beyond all ID images."""
        ridge = _MIN_STATISTIC_STD**2 * torch.eye(id_statistics.shape[1])
        precision = torch.linalg.inv(id_statistics.double().T.cov(correction=0) + ridge)
        self.register_buffers(origin=id_statistics.mean(0), whitening_matrix=torch.linalg.cholesky(precision))
        max_distance = self.compute_distances(id_statistics).max()
        distances = self.compute_distances(synthetic_statistics)
        midpoints = (max_distance + distances[distances > (_MIN_MARGIN * max_distance).clamp(min=_MIN_THRESHOLD)]) / 2
        threshold = torch.cat([_THRESHOLD_MARGIN * max_distance[None], midpoints]).min()
        self.register_buffers(threshold=threshold.clamp(min=_MIN_THRESHOLD))
        return self

    def extend(self, other: "PixelCheck") -> "PixelCheck":
        """Return a check that passes whatever this one or `other` passes."""
        return self._from_components(*map(torch.cat, zip(self._get_components(), other._get_components(), strict=True)))

    def extends(self, other: "PixelCheck") -> bool:
        """Return whether this check starts with the components of `other`, and so passes their ID images."""
        origins, other_origins = self._get_components()[0], other._get_components()[0]
        return torch.equal(origins[: len(other_origins)], other_origins)

    def covers(self, statistics: Tensor) -> bool:
        """Return whether all (N, D) `statistics` pass the last component by the margin that `fit` would leave them."""
        return bool((_THRESHOLD_MARGIN * self._compute_relative_distances(statistics)[:, -1] <= 1).all())

    def remove_margin(self, synthetic_statistics: Tensor) -> "PixelCheck":
        """Return a check whose last component ends just beyond the ID images that it was fitted on.

        Their largest distance is not stored. It follows from the threshold and the `synthetic_statistics` of `fit`.
        """
        origins, matrices, thresholds = self._get_components()
        relative = self._compute_relative_distances(synthetic_statistics)[:, -1]
        max_distance = max([1 / _THRESHOLD_MARGIN, *(2 - relative[relative > 1]).tolist()])
        last_threshold = thresholds[-1:] * min(1, _MIN_MARGIN * max_distance)
        return self._from_components(origins, matrices, torch.cat([thresholds[:-1], last_threshold]))

    def whiten_statistics(self, statistics: Tensor) -> Tensor:
        """Return the (N, D) whitened statistics, for a check of one component."""
        return (statistics - self.origin) @ self.whitening_matrix

    def compute_distances(self, statistics: Tensor) -> Tensor:
        """Return the (N,) Mahalanobis distances, for a check of one component."""
        return self.whiten_statistics(statistics).norm(dim=1)

    def forward(self, statistics: Tensor) -> Tensor:
        return self._compute_relative_distances(statistics).amin(1) > 1

    @classmethod
    def _from_components(cls, origins: Tensor, matrices: Tensor, thresholds: Tensor) -> Self:
        check = cls()
        check.register_buffers(origin=origins, whitening_matrix=matrices, threshold=thresholds)
        return check

    def _get_components(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (K, D) origins, the (K, D, D) whitening matrices and the (K,) thresholds."""
        size = self.origin.shape[-1]
        return self.origin.reshape(-1, size), self.whitening_matrix.reshape(-1, size, size), self.threshold.reshape(-1)

    def _compute_relative_distances(self, statistics: Tensor) -> Tensor:
        """Return the (N, K) distances to each component, as multiples of its threshold."""
        origins, matrices, thresholds = self._get_components()
        return ((statistics - origins[:, None]) @ matrices).norm(dim=2).T / thresholds


class FeatureOutlierScorer:
    """Finds training images of another modality, say. It is cross-fitted on the (N, channels) means of a sample.

    An outlier is far by both the Mahalanobis distance from the inliers and the Euclidean distance to its k-th nearest
    neighbor. The first alone is misled by channels that are nearly always dead.
    """

    def __init__(self, sample: Tensor, layer_channels: Sequence[int]) -> None:
        std = sample.std(0)
        self.layer_channels, self.scale = list(layer_channels), std + 0.05 * std.mean() + 1e-12
        self.sample = sample / self.scale
        knn_distances = self._compute_knn_distances(self.sample)
        is_inlier = knn_distances <= knn_distances.quantile(_INLIER_QUANTILE)
        self.fold_layers = [self._fit_layers(self.sample[fold::2][is_inlier[fold::2]]) for fold in (0, 1)]
        log_distances = torch.empty(len(sample), 2)
        for fold in (0, 1):
            log_distances[fold::2] = self._compute_log_distances(self.sample[fold::2], 1 - fold)
        self.medians, tails = log_distances.quantile(torch.tensor([0.5, 0.9]), 0)
        self.thresholds = self.medians + torch.maximum(_MEDIAN_FACTORS.log(), _TAIL_FACTOR * (tails - self.medians))
        self.sample_outlier_scores = self._score_distances(log_distances)
        self.is_sample_outlier = self.sample_outlier_scores > OUTLIER_THRESHOLD

    def compute_outlier_scores(self, rows: Tensor) -> Tensor:
        """Return the (N,) scores of rows outside the sample: 0 at the median, over `OUTLIER_THRESHOLD` for outliers."""
        return self._score_distances(self._compute_log_distances(rows / self.scale, 0))

    def _score_distances(self, log_distances: Tensor) -> Tensor:
        return ((log_distances - self.medians) / (self.thresholds - self.medians)).amin(1)

    def _compute_knn_distances(self, rows: Tensor) -> Tensor:
        return torch.cdist(rows, self.sample).kthvalue(1 + int(_NEIGHBOR_FRACTION * len(self.sample))).values

    def _fit_layers(self, rows: Tensor) -> list[LowRankMahalanobisDistance]:
        layer_means = rows.split(self.layer_channels, 1)
        return [LowRankMahalanobisDistance().fit(Moments.from_rows(means)) for means in layer_means]

    def _compute_log_distances(self, rows: Tensor, fold: int) -> Tensor:
        layers = zip(self.fold_layers[fold], rows.split(self.layer_channels, 1), strict=True)
        mahalanobis = torch.stack([(layer(means) + 1e-6).log() / 2 for layer, means in layers]).mean(0)
        return torch.stack([mahalanobis, (self._compute_knn_distances(rows) + 1e-6).log()], 1)

    def find_subtypes(self, outliers: Tensor, labels: Tensor) -> Tensor:
        """Return an (N,) mask of the `outliers` that form a subtype: several similar images, mostly of one class."""
        rows, inliers = outliers / self.scale, self.sample[~self.is_sample_outlier]
        inlier_distances = torch.cdist(rows, inliers).amin(1, keepdim=True)
        is_similar = torch.cdist(rows, rows[:_MAX_SUBTYPE_COMPARISONS]) < inlier_distances
        counts = (is_similar & (labels[:, None] == labels[:_MAX_SUBTYPE_COMPARISONS])).sum(1)
        return (counts >= _MIN_SUBTYPE_SIZE) & (2 * counts > is_similar.sum(1)) & (labels != NO_SINGLE_CLASS)
