"""Estimates of calibration scores that are too costly to compute: under the full model, or for rows not rescored."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

MIN_RESCORED_IMAGES = 64
_MIN_RESCORED_PER_STRATUM = 3
_TOP_FRACTION = 0.15
_SHIFT_STD_AT_MIN_SIZE = 0.25  # in standard deviations of the scores. The sample grows with the square of any excess.
_QUANTILES = np.linspace(0.05, 0.95, 19)
_MAX_SLOPE = 0.5
# The slope is halved at this number of images. From few it is mostly noise, and a noisy threshold raises false alarms.
_SLOPE_SHRINKAGE_IMAGES = 60


class LearningCurve(NamedTuple):
    """The decrease `offsets + slopes * score` from the out-of-fold scores to the full model's, for each detector.

    A model fitted on K−1 folds gives higher OOD scores than the full model, so a threshold set on out-of-fold scores
    is too high: on real data it halves both the false alarms and the detections. Models fitted on K−2 folds show how
    fast scores fall as images are added, and the curve extrapolates one more step.
    """

    offsets: np.ndarray
    slopes: np.ndarray

    @classmethod
    def from_scores(cls, double_fold_scores: np.ndarray, fold_scores: np.ndarray, step_ratio: float) -> Self:
        """Return the curve from the (N, detectors) scores of the same images under K−2 and under K−1 folds."""
        higher = np.quantile(double_fold_scores.astype(float), _QUANTILES, axis=0)
        lower = np.quantile(fold_scores.astype(float), _QUANTILES, axis=0)
        decrease = (higher - lower) * step_ratio
        centered = lower - lower.mean(0)
        slopes = (centered * decrease).sum(0) / np.maximum((centered**2).sum(0), 1e-300)
        slopes = slopes.clip(-_MAX_SLOPE, _MAX_SLOPE) / (1 + (_SLOPE_SHRINKAGE_IMAGES / len(fold_scores)) ** 2)
        return cls(decrease.mean(0) - slopes * lower.mean(0), slopes)

    def extrapolate(self, scores: np.ndarray) -> np.ndarray:
        """Return the full model's (N, detectors) scores. None falls below the minimum, which many images may share."""
        return np.maximum(scores - self.offsets - self.slopes * scores, scores.min(0)).astype(np.float32)


def compute_step_ratio(labels_by_fold: Sequence[np.ndarray]) -> float:
    """Return the decrease in scores from K−1 to K folds, relative to that from K−2 to K−1.

    A score's excess is inversely proportional to the number of images of its class. That gives (K − 2) / K for a class
    in every fold, and (k − 2) / (k − 1) for one that is so small that it lies in only k of them.
    """
    fold_count, labels = len(labels_by_fold), np.concatenate(labels_by_fold)
    spans = np.unique(np.concatenate([np.unique(fold) for fold in labels_by_fold]), return_counts=True)[1]
    ratios = np.minimum((fold_count - 2) / fold_count, (spans - 2).clip(min=0) / (spans - 1).clip(min=1))
    return float(np.average(ratios, weights=np.unique(labels, return_counts=True)[1]))


def sample_by_rank(scores: np.ndarray, size: int) -> np.ndarray:
    """Return about `size` indices into (N,) scores: half over all ranks, half over the top, where thresholds lie."""
    if 2 * size >= len(scores):
        return np.arange(len(scores))
    fractions = np.arange(size // 2) / (size // 2)  # a sample of twice the size contains this one
    ranks = (1 - np.r_[fractions, _TOP_FRACTION * fractions]) * (len(scores) - 1)
    return np.unique(np.argsort(scores, kind="stable")[ranks.astype(int)])


def estimate_sample_size(scores: np.ndarray, shifts: np.ndarray) -> int:
    """Return how many images to rescore for a threshold about as precise as on 1,000, given a sample's `shifts`."""
    robust_std = float(np.ptp(np.quantile(scores, [0.16, 0.84]))) / 2
    relative_shift_std = float(shifts.std()) / max(robust_std, 1e-30)
    doubling_count = math.ceil(2 * math.log2(max(1, relative_shift_std / _SHIFT_STD_AT_MIN_SIZE)))
    return int(min(len(scores), MIN_RESCORED_IMAGES * 2**doubling_count))


def shift_scores(
    scores: np.ndarray, rescored_rows: np.ndarray, new_scores: np.ndarray, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return (N, detectors) `scores` after a change under which `rescored_rows` became `new_scores`.

    Each other score shifts as far as the nearest rescored one, which preserves both the mean and the variance of the
    shifts. With (N,) `strata`, it is the nearest in its own stratum, if enough of that stratum was rescored.
    """
    shifted = scores.copy()
    for column, (old, new) in enumerate(zip(scores[rescored_rows].T, new_scores.T, strict=True)):
        order = np.argsort(old, kind="stable")
        midpoints = (old[order][1:] + old[order][:-1]) / 2
        nearest = order[np.searchsorted(midpoints, scores[:, column])]
        shifted[:, column] += (new - old)[nearest]
    shifted[rescored_rows] = new_scores
    for stratum in [] if strata is None else np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        if (is_member := np.isin(rescored_rows, rows)).sum() >= _MIN_RESCORED_PER_STRATUM:
            shifted[rows] = shift_scores(
                scores[rows], rows.searchsorted(rescored_rows[is_member]), new_scores[is_member]
            )
    return shifted
