"""Metrics for out-of-distribution (OOD) detection and selective classification, each in [0, 1].

`known` holds the scores of in-distribution (ID) images and `unknown` those of OOD images. Higher means more OOD.
"""

import numpy as np
from numpy.typing import ArrayLike

from demur.errors import DemurError


def _validate_scores(name: str, scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores).astype(np.float64).ravel()
    if (nan_count := np.isnan(values).sum()) or not len(values):
        raise DemurError(f"{name} has {len(values)} scores, {nan_count} of them NaN; expected at least one, and no NaN")
    return values


def _validate_score_sets(known: ArrayLike, unknown: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return both sets as (N,) float64 arrays. Raises DemurError for scikit-learn's arguments, (y_true, y_score)."""
    id_scores, ood_scores = _validate_scores("known", known), _validate_scores("unknown", unknown)
    is_binary = set(np.unique(id_scores)[:3]) in ({0, 1}, {-1, 1})
    if is_binary and len(id_scores) == len(ood_scores) and (ood_scores != ood_scores.round()).any():
        raise DemurError(
            "known holds binary labels, as in (y_true, y_score); expected the scores of the in-distribution images and "
            "those of the out-of-distribution ones, such as (y_score[y_true != 1], y_score[y_true == 1])"
        )
    return id_scores, ood_scores


def auroc(known: ArrayLike, unknown: ArrayLike) -> float:
    """Return the area under the ROC curve: the probability that an OOD score exceeds an ID score. Ties count half."""
    id_scores, ood_scores = _validate_score_sets(known, unknown)
    id_scores = np.sort(id_scores)
    doubled_ranks = np.searchsorted(id_scores, ood_scores, "left") + np.searchsorted(id_scores, ood_scores, "right")
    return float(doubled_ranks.mean() / (2 * len(id_scores)))


def tnr_at_tpr(known: ArrayLike, unknown: ArrayLike, tpr: float = 0.95) -> float:
    """Return the fraction of OOD scores above the lowest threshold that accepts at least `tpr` of the ID scores."""
    id_scores, ood_scores = _validate_score_sets(known, unknown)
    return float(np.mean(ood_scores > np.quantile(id_scores, tpr, method="inverted_cdf")))


def aupr_unknown(known: ArrayLike, unknown: ArrayLike) -> float:
    """Return the average precision with OOD images as the positive class (AUPR-Out)."""
    from sklearn.metrics import average_precision_score

    id_scores, ood_scores = _validate_score_sets(known, unknown)
    ranks = np.unique(np.r_[id_scores, ood_scores], return_inverse=True)[1]  # scikit-learn rejects infinite scores
    return float(average_precision_score(np.arange(len(ranks)) >= len(id_scores), ranks))


def aupr_known(known: ArrayLike, unknown: ArrayLike) -> float:
    """Return the average precision with ID images as the positive class (AUPR-In)."""
    id_scores, ood_scores = _validate_score_sets(known, unknown)
    return aupr_unknown(known=-ood_scores, unknown=-id_scores)


def balanced_accuracy(labels: ArrayLike, predicted: ArrayLike) -> float:
    """Return the mean recall over the classes in `labels`."""
    true_labels = np.asarray(labels)
    is_correct = true_labels == np.asarray(predicted)
    return float(np.mean([is_correct[true_labels == label].mean() for label in np.unique(true_labels)]))


def augrc(confidences: ArrayLike, wrong: ArrayLike) -> float:
    """Return the area under the generalized risk-coverage curve (Traub et al., 2024), in [0, 0.5]; lower is better.

    It is the fraction of all images that are accepted and misclassified, averaged over all coverages.
    """
    scores, is_wrong = np.asarray(confidences, np.float64), np.asarray(wrong, bool)
    error_rate = float(is_wrong.mean())
    failure_auroc = auroc(scores[is_wrong], scores[~is_wrong]) if 0 < error_rate < 1 else 1.0
    return (1 - failure_auroc) * error_rate * (1 - error_rate) + error_rate**2 / 2
