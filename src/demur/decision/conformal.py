"""Conformal p-values and prediction sets, for calibration images that are correlated within patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from demur.data.classes import Classes
from demur.data.patients import count_patients
from demur.decision.calibration_table import CalibrationUnits
from demur.decision.records import ScoreBatch
from demur.errors import DemurError, format_list, format_option

_TAIL_FRACTION = 0.2
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 2000) for index in range(2000)])
_OFFSET_ITERATIONS = 4


def count_required_patients(false_alarm: float) -> int:
    """Return the minimum number of independent patients with which a p-value can be as low as `false_alarm`."""
    if not 0 < false_alarm < 1:
        option = format_option("false_alarm")
        raise DemurError(f"{option} is {false_alarm}; expected a rate between 0 and 1, such as 0.05 for 5%")
    return max(1, math.ceil(1 / false_alarm - 1 - 1e-9))


@dataclass(frozen=True, eq=False)
class ConformalPValues:
    """The p-value as a step function: a score above exactly i of the `sorted_scores` has `step_p_values[i]`.

    If there are `class_offsets`, that of the predicted class is first subtracted from the score.
    """

    sorted_scores: np.ndarray
    step_p_values: np.ndarray
    class_offsets: tuple[float, ...] = ()

    @classmethod
    def from_scores(
        cls, id_scores: np.ndarray, patients: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Self:
        """Return p = (1 + n F) / (n + 1), where F is the fraction of the (N,) `id_scores` that are at least as high.

        n is the effective sample size, and F is the larger of the fractions over images and over patients, so that the
        rate holds for both. With one score a patient, p is the split conformal p-value. `weights` weight F and lower n.
        """
        order = np.argsort(id_scores, kind="stable")
        groups = np.arange(len(order)) if patients is None else np.unique(patients, return_inverse=True)[1][order]
        group_sizes = np.bincount(groups)
        weights = np.ones(len(order)) if weights is None else weights[order]
        sample_size = _estimate_sample_size(groups, group_sizes) * (weights.mean() ** 2 / np.square(weights).mean())
        suffix_sums = _compute_suffix_sums(weights), _compute_suffix_sums(weights / group_sizes[groups])
        p_values = (1 + np.maximum(*(sums * (sample_size / sums[0]) for sums in suffix_sums))) / (sample_size + 1)
        p_values[0] = 1
        return cls(id_scores[order], p_values)

    def apply_class_offsets(self, batch: ScoreBatch) -> Any:
        """Return the (N,) scores on the scale of `sorted_scores`, as an array or as a tensor."""
        return _subtract_class_offsets(batch, self.class_offsets)

    def compute_p_values(self, scores: ArrayLike) -> np.ndarray:
        """Return the p-values of `scores` to which the class offsets have been applied."""
        ranks = np.searchsorted(self.sorted_scores, np.asarray(scores, self.sorted_scores.dtype), "left")
        return self.step_p_values[ranks]

    def compute_threshold(self, rate: float) -> float:
        """Return the highest score whose p-value exceeds `rate`. There must be enough patients for that rate."""
        rank = min(len(self.sorted_scores), int(np.count_nonzero(self.step_p_values > rate)))
        return float(self.sorted_scores[rank - 1])


def _subtract_class_offsets(batch: ScoreBatch, offsets: Sequence[float]) -> Any:
    scores = batch.scores
    for index, offset in enumerate(offsets):
        float32_offset = 0 * batch.probabilities[:, index] + offset
        scores = scores - float32_offset * (batch.probabilities.argmax(1) == index)
    return scores


def _compute_suffix_sums(values: np.ndarray) -> np.ndarray:
    """Return the N + 1 sums of `values[i:]`, of which the last is 0."""
    return np.append(np.cumsum(values[::-1])[::-1], 0)


def _estimate_sample_size(groups: np.ndarray, group_sizes: np.ndarray) -> float:
    """Return the effective sample size, between the number of patients and that of scores. `groups` has the patient of
    each score, in ascending order of score.

    What matters is the intraclass correlation of exceeding a high threshold, which few patients cannot show. It is
    estimated as the squared correlation of the normal scores or, if larger, the correlation of being in the top fifth.
    """
    group_count = len(group_sizes)
    if group_count == len(groups):
        return group_count
    weights = 1 / group_sizes[groups]

    def compute_correlation(values: np.ndarray) -> float:
        means = np.bincount(groups, values) / group_sizes
        within = np.square(values - means[groups]).sum() / (len(groups) - group_count)
        total = np.average(np.square(values - means.mean()), weights=weights)
        return float(np.clip(1 - within / total, 0, 1)) if total else 0.0

    survival = _compute_suffix_sums(weights) / group_count
    cdf = 1 - (survival[:-1] + survival[1:]) / 2
    normal_scores = _NORMAL_QUANTILES.take((cdf * len(_NORMAL_QUANTILES)).astype(int), mode="clip")
    is_in_tail = (cdf > 1 - _TAIL_FRACTION).astype(float)
    correlation = max(compute_correlation(normal_scores) ** 2, compute_correlation(is_in_tail))
    return max(group_count, group_count**2 / float(np.sum(correlation + (1 - correlation) / group_sizes)))


def _get_class_masks(units: CalibrationUnits, classes: Classes, option: str, rate: float) -> list[np.ndarray]:
    """Return each class's mask of the labeled `units`, or raise if a class has too few patients for `rate`.

    A class that was learned from reviews uses all units until it has enough patients.
    """
    required_count, masks, problems = count_required_patients(rate), [], []
    for index, name in enumerate(classes.names):
        mask = units.labels == index
        is_learned = index >= len(classes) - classes.learned_count
        if is_learned and count_patients(units.independent_groups[mask]) < required_count:
            mask = np.ones_like(mask)
        if (count := count_patients(units.independent_groups[mask])) < required_count:
            problems.append(f"{name}: {count}")
        masks.append(mask)
    if problems:
        raise DemurError(
            f"{option} at a rate of {rate:g} needs {required_count} independent patients of each class to calibrate "
            f"on. Add patients, or raise {format_option('false_alarm')}; these have fewer:{format_list(problems)}"
        )
    return masks


def _fit_each_mask(scores: np.ndarray, units: CalibrationUnits, masks: list[np.ndarray]) -> list[ConformalPValues]:
    return [ConformalPValues.from_scores(scores[mask], units.independent_groups[mask]) for mask in masks]


def fit_class_conditional(units: CalibrationUnits, classes: Classes, rate: float) -> ConformalPValues:
    """Return p-values that hold `rate` for each true class: the maximum of the class-conditional p-values.

    That alone would apply the threshold of the most variable class to all. So an offset for each predicted class is
    subtracted from the scores first, and is iterated until the classes' thresholds are about equal.
    """
    option = format_option("per_class", True)
    units = units._replace(labels=units.strata).select_labeled(classes, option)
    masks = _get_class_masks(units, classes, option, rate)
    offsets, by_class = np.zeros(len(classes), np.float32), _fit_each_mask(units.scores, units, masks)
    for _ in range(_OFFSET_ITERATIONS):
        offsets += np.array([conformal.compute_threshold(rate) for conformal in by_class], np.float32)
        by_class = _fit_each_mask(_subtract_class_offsets(units.score_batch, offsets.tolist()), units, masks)
    scores = np.sort(np.concatenate([conformal.sorted_scores for conformal in by_class]))
    steps = [conformal.step_p_values[conformal.sorted_scores.searchsorted(scores, "right")] for conformal in by_class]
    return ConformalPValues(scores, np.append(1.0, np.max(steps, 0)), tuple(offsets.tolist()))


@dataclass(frozen=True, eq=False)
class PredictionSets:
    """Conformal prediction sets (Sadinle et al., 2019): the classes whose probability reaches `min_probabilities`."""

    min_probabilities: np.ndarray  # (C,) if class-conditional, otherwise (1,)
    classes: Classes

    @classmethod
    def from_calibration(cls, units: CalibrationUnits, classes: Classes, rate: float, per_class: bool) -> Self:
        """Return sets that miss the true class of a fraction `rate` of ID images, of each class if `per_class`."""
        option = format_option("candidates", True)
        units, required_count = units.select_labeled(classes, option), count_required_patients(rate)
        if (count := count_patients(units.independent_groups)) < required_count:
            raise DemurError(f"{option} needs {required_count} independent labelled calibration patients, not {count}")
        nonconformity = -units.probabilities[np.arange(len(units.labels)), units.labels]
        masks = _get_class_masks(units, classes, option, rate) if per_class else [np.ones(len(units.labels), bool)]
        thresholds = [conformal.compute_threshold(rate) for conformal in _fit_each_mask(nonconformity, units, masks)]
        return cls(-np.array(thresholds), classes)

    def select_classes(self, probabilities: Sequence[float]) -> tuple[str, ...]:
        """Return the names in the prediction set by descending probability. It always has the predicted class."""
        values = np.array(probabilities, np.float32)
        order, is_included = np.argsort(-values, kind="stable"), values >= self.min_probabilities
        return tuple(self.classes.names[index] for index in order if is_included[index] or index == order[0])
