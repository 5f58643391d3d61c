"""95% confidence intervals for images clustered by patient, which keep their coverage on small samples.

The exact binomial (Clopper-Pearson) interval adds one pseudo-count to the sample, a failure for the lower bound and a
success for the upper, and takes a quantile of a beta distribution. Here the pseudo-count is a whole patient, and the
beta distribution gets the between-patient variance; for independent images, this equals the exact interval. The
pseudo-patient represents a subpopulation that a small sample has missed, which a bootstrap cannot draw.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_TAIL_PROBABILITY = 0.025
_SHRINKAGE_PATIENT_COUNT = 5  # up to this many patients, a class's recall is confounded with its patients


class Interval(NamedTuple):
    """The bounds of a two-sided confidence interval."""

    low: float
    high: float


def compute_proportion_interval(flags: ArrayLike, patients: ArrayLike, tail: float = _TAIL_PROBABILITY) -> Interval:
    """Return the interval for the mean of the (N,) `flags`, N >= 1, given each image's patient id."""
    values, clusters = np.asarray(flags, float), _encode_values(patients)
    proportion = values.mean()
    residuals = np.bincount(clusters, values - proportion) / len(values)
    return _compute_interval(proportion, residuals, _compute_effective_size(np.bincount(clusters) / len(values)), tail)


def compute_balanced_accuracy_interval(labels: ArrayLike, is_correct: ArrayLike, patients: ArrayLike) -> Interval:
    """Return the interval for the mean recall over the classes in `labels`. A patient may have several classes."""
    classes, clusters, values = _encode_values(labels), _encode_values(patients), np.asarray(is_correct, float)
    sizes = np.bincount(classes)
    recalls = np.bincount(classes, values) / sizes
    estimate, weights = recalls.mean(), 1 / (len(sizes) * sizes[classes])

    # Differences between classes are not sampling error, to the extent that each has enough patients to show them.
    counts = [_compute_effective_size(np.bincount(clusters[classes == i]) / size) for i, size in enumerate(sizes)]
    reliability = np.maximum(0, 1 - _SHRINKAGE_PATIENT_COUNT / np.array(counts))
    shrunk_recalls = estimate + reliability * (recalls - estimate)
    residuals = np.bincount(clusters, weights * (values - shrunk_recalls[classes]))
    return _compute_interval(estimate, residuals, _compute_effective_size(np.bincount(clusters, weights)))


def compute_auroc_interval(
    id_scores: ArrayLike, ood_scores: ArrayLike, id_patients: ArrayLike, ood_patients: ArrayLike
) -> Interval:
    """Return the interval for the AUROC. A patient who is in both sets must have the same id in both.

    The variance is DeLong's, summed by patient. The pseudo-patient is added to the set with fewer patients.
    """
    id_scores, ood_scores = np.asarray(id_scores), np.asarray(ood_scores)
    clusters = _encode_values(np.concatenate([np.asarray(id_patients), np.asarray(ood_patients)]))
    placements = 1 - _compute_placements(id_scores, ood_scores), _compute_placements(ood_scores, id_scores)
    auroc, patient_count = placements[1].mean(), clusters.max() + 1
    residuals, effective_sizes = np.zeros(patient_count), []
    for values, set_clusters in zip(placements, np.split(clusters, [len(id_scores)]), strict=True):
        residuals += np.bincount(set_clusters, values - auroc, patient_count) / len(values)
        effective_sizes.append(_compute_effective_size(np.bincount(set_clusters) / len(values)))
    return _compute_interval(auroc, residuals, min(effective_sizes))


def _encode_values(values: ArrayLike) -> np.ndarray:
    return np.unique(np.asarray(values), return_inverse=True)[1]


def _compute_placements(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return, for each score, the fraction of `reference` that is lower. Ties count half."""
    ordered = np.sort(reference)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (2 * len(ordered))


def _compute_effective_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size for patient `weights` that sum to 1."""
    return float(1 / (weights @ weights))


def _compute_interval(estimate: float, residuals: np.ndarray, size: float, tail: float = _TAIL_PROBABILITY) -> Interval:
    """Return the interval from each patient's contribution to the error of `estimate` and the effective `size`."""
    from scipy.special import betaincinv

    def compute_bound(pseudo_outcome: float, quantile: float) -> float:
        if estimate == pseudo_outcome:
            return pseudo_outcome
        mean = (size * estimate + pseudo_outcome) / (size + 1)
        observed_squares = size**2 * (residuals @ residuals)
        pseudo_squares = (pseudo_outcome - estimate) ** 2 * size / (size + 1)
        variance = (observed_squares + pseudo_squares) / ((size + 1) * (size + 2))
        concentration = max(1, mean * (1 - mean) / variance - 1)
        return float(betaincinv(concentration * mean, concentration * (1 - mean), quantile))

    # Even with zero variance, the sample may have missed a subpopulation that makes up this fraction of all patients.
    unobserved_fraction = 1 - tail ** (1 / size)
    low = min(compute_bound(0.0, tail), estimate * (1 - unobserved_fraction))
    high = max(compute_bound(1.0, 1 - tail), estimate + (1 - estimate) * unobserved_fraction)
    return Interval(float(low), float(high))
