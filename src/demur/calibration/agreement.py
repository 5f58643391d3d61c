"""How often int8 changes the decisions and labels of float32, estimated from a sample that is scored in both.

Few images of a small sample change, so their count says little. Instead, each sampled image's change of score is
applied to every calibration image in turn, and both precisions' policies decide. Logits change more where they are
larger, so an image takes its change of logits from the sampled images of the most similar confidence.

OOD images lie near the threshold far more often than ID images do, and none is available. They are simulated in the
worst position: as the calibration images, shifted until their median score is the threshold.
"""

from itertools import cycle
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from demur.data.classes import NO_SINGLE_CLASS
from demur.decision.policy import Policy
from demur.decision.records import ScoreBatch

MAX_CHANGE_RATE = 0.03
# Where classes overlap, any noise swaps labels between near ties, which makes as many of them right as wrong.
MAX_LABEL_CHANGES_PER_ERROR = 1 / 3
OOD_FRACTION = 0.25
_SIGNIFICANCE = 0.05
_MAX_ROWS, _MAX_SAMPLED_ROWS = 2048, 256
_NEIGHBOR_COUNT = 8
_MIN_PROBABILITY, _MIN_COMPLEMENT = 1e-30, 1e-7


class RateEstimate(NamedTuple):
    """An estimated rate with its one-sided 95% bounds."""

    rate: float
    low: float
    high: float


class Int8Agreement(NamedTuple):
    """The differences between int8 and float32 on held-out images.

    Attributes:
        decisions: The rate of changed decisions among images of which `OOD_FRACTION` are OOD.
        id_decision_rate: The same among ID images alone.
        labels: The rate of changed labels among ID images.
        error_rate: The rate of wrong labels among all labeled calibration images, or 0 if there are none.
        sample_size: The number of images that were scored in both precisions.
        lost_count: How many of those only float32 classifies correctly.
        gained_count: How many only int8 classifies correctly.
    """

    decisions: RateEstimate
    id_decision_rate: float
    labels: RateEstimate
    error_rate: float
    sample_size: int
    lost_count: int
    gained_count: int

    @property
    def loses_accuracy(self) -> bool:
        """Whether int8 is significantly less accurate, by McNemar's exact one-sided test."""
        from scipy.special import bdtr

        return self.lost_count > 0 and bdtr(self.gained_count, self.gained_count + self.lost_count, 0.5) < _SIGNIFICANCE

    @property
    def is_sufficient(self) -> bool:
        """Whether int8 is close enough to float32 to be the default."""
        max_label_rate = max(MAX_CHANGE_RATE, MAX_LABEL_CHANGES_PER_ERROR * self.error_rate)
        return self.decisions.high <= MAX_CHANGE_RATE and self.labels.high <= max_label_rate and not self.loses_accuracy

    def to_history(self) -> dict[str, Any]:
        """Return the entry `int8_agreement` of a guard's history. The keys are stored keys."""
        return {
            "changed_decisions": round(self.decisions.rate, 4),
            "changed_decisions_bound": round(self.decisions.high, 4),
            "changed_known_decisions": round(self.id_decision_rate, 4),
            "changed_labels": round(self.labels.rate, 4),
            "changed_labels_bound": round(self.labels.high, 4),
            "images": self.sample_size,
            "correct_only_in_fp32": self.lost_count,
            "correct_only_in_int8": self.gained_count,
        }


def format_agreement(entry: dict[str, Any]) -> str:
    """Return a description of the result of `Int8Agreement.to_history`."""
    return (
        "int8 changes about {changed_decisions:.1%} of float32's decisions (at most {changed_decisions_bound:.1%}) and "
        "{changed_labels:.1%} of its labels (at most {changed_labels_bound:.1%}); of {images} images scored in both, "
        "{correct_only_in_fp32} are correct only in float32 and {correct_only_in_int8} only in int8"
    ).format(**entry)


def estimate_agreement(int8: Policy, fp32: Policy, sampled_rows: np.ndarray) -> Int8Agreement:
    """Return the agreement of two policies whose tables hold the same images, measured only at `sampled_rows`."""
    units = int8.calibration_units
    rows = units.select(np.arange(min(len(units.scores), _MAX_ROWS)))  # the table is in random order
    old, new = units.select(sampled_rows), fp32.calibration_units.select(sampled_rows)
    neighbors = _find_neighbors(*(int8.labeler.compute_confidences(side.probabilities) for side in (rows, old)))
    multi_label, int8_labels = int8.classes.multi_label, _predict_labels(int8, rows.probabilities)
    probabilities = [
        _apply_logit_changes(rows.probabilities, old.probabilities[indices], new.probabilities[indices], multi_label)
        for indices in neighbors
    ]
    label_changes = np.array([_predict_labels(fp32, values) != int8_labels for values in probabilities], float)

    def simulate_decision_changes(offset: float) -> np.ndarray:
        scores, shifts = rows.scores + offset, (new.scores - old.scores)[:_MAX_SAMPLED_ROWS]
        masks = [
            fp32.compute_accept_mask(ScoreBatch(scores + shift, values))
            for shift, values in zip(shifts, cycle(probabilities))
        ]
        return np.not_equal(masks, int8.compute_accept_mask(ScoreBatch(scores, rows.probabilities))).astype(float)

    id_changes = simulate_decision_changes(0)
    ood_changes = simulate_decision_changes(
        int8.threshold - np.median(int8.conformal.apply_class_offsets(rows.score_batch))
    )
    # The changes that were observed are a lower limit, whatever the simulation gives.
    has_new_decision = int8.compute_accept_mask(old.score_batch) != fp32.compute_accept_mask(new.score_batch)
    has_new_label = _predict_labels(int8, old.probabilities) != _predict_labels(fp32, new.probabilities)
    id_changes += max(0, has_new_decision.sum() / len(units.scores) - id_changes.mean())
    label_changes += max(0, has_new_label.sum() / len(units.scores) - label_changes.mean())
    decision_changes = (1 - OOD_FRACTION) * id_changes + OOD_FRACTION * ood_changes
    # A sampled image's contribution is proportional to its noise's magnitude, whose variance is 1 - 2/π of its square.
    label_contributions = np.bincount(neighbors.ravel(), label_changes.ravel()) / label_changes.size
    is_labeled = old.labels != NO_SINGLE_CLASS
    int8_correct, fp32_correct = ((side.probabilities.argmax(1) == side.labels)[is_labeled] for side in (old, new))
    is_wrong = (units.probabilities.argmax(1) != units.labels)[units.labels != NO_SINGLE_CLASS]
    return Int8Agreement(
        decisions=_estimate_rate(decision_changes, decision_changes.mean(1).var() / len(decision_changes)),
        id_decision_rate=float(id_changes.mean()),
        labels=_estimate_rate(label_changes, (1 - 2 / np.pi) * np.square(label_contributions).sum()),
        error_rate=float(is_wrong.mean()) if units.has_labels(int8.classes) else 0.0,
        sample_size=len(sampled_rows),
        lost_count=int((fp32_correct & ~int8_correct).sum()),
        gained_count=int((int8_correct & ~fp32_correct).sum()),
    )


def _find_neighbors(values: np.ndarray, sampled_values: np.ndarray) -> np.ndarray:
    """Return (K, N) indices of the K `sampled_values` that surround each of the (N,) `values`."""
    order, count = np.argsort(sampled_values, kind="stable"), min(_NEIGHBOR_COUNT, len(sampled_values))
    starts = (sampled_values[order].searchsorted(values) - count // 2).clip(0, len(order) - count)
    return order[starts + np.arange(count)[:, None]]


def _predict_labels(policy: Policy, probabilities: np.ndarray) -> np.ndarray:
    return np.array(policy.labeler.predict_labels(probabilities))


def _apply_logit_changes(probabilities: np.ndarray, old: np.ndarray, new: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return (N, C) `probabilities` after the changes of logits that take the (N, C) `old` to `new`, row by row.

    For a softmax, the change of the k-th most probable class in `old` is applied to the k-th in `probabilities`.
    """
    old, new = old.astype(float), new.astype(float)
    factors = np.maximum(new, _MIN_PROBABILITY) / np.maximum(old, _MIN_PROBABILITY)
    if multi_label:
        present = probabilities * factors * np.maximum(1 - old, _MIN_COMPLEMENT) / np.maximum(1 - new, _MIN_COMPLEMENT)
        return np.asarray(present / (present + (1 - probabilities)), np.float32)
    factors_by_rank = np.take_along_axis(factors, old.argsort(1), 1)
    weights = probabilities * np.take_along_axis(factors_by_rank, probabilities.argsort(1).argsort(1), 1)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _estimate_rate(changes: np.ndarray, noise_variance: float) -> RateEstimate:
    """Return the mean of the (draws, calibration images) matrix, with its bounds.

    To `noise_variance`, from the sample of changes, it adds the variance from the sample of calibration images and that
    of one more changed image, so that a few images without a change prove nothing.
    """
    row_count = changes.shape[1]
    variance = noise_variance + changes.mean(0).var() / row_count + 1 / row_count**2
    rate, margin = float(changes.mean()), NormalDist().inv_cdf(1 - _SIGNIFICANCE) * float(np.sqrt(variance))
    return RateEstimate(rate, max(0.0, rate - margin), min(1.0, rate + margin))
