"""The criteria for deferral: a low conformal p-value, and a confidence too low for the bound on the error rate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from demur.data.classes import Classes
from demur.data.patients import count_patients
from demur.decision.calibration_table import CalibrationUnits
from demur.decision.conformal import ConformalPValues, count_required_patients
from demur.decision.labeling import FindingThresholds, parse_finding_thresholds, resolve_finding_thresholds
from demur.decision.records import FramePrediction, ScoreBatch
from demur.errors import DemurError, format_command, format_option
from demur.options import select_fields
from demur.stats.intervals import compute_proportion_interval

ERROR_BOUND_RISK = 0.1
"""The probability, over calibration sets, that the error rate exceeds `max_error`."""
# In descending order: log-spaced near 1, for a model that is nearly always confident, and then in steps of 0.01.
_THRESHOLDS = np.r_[1 - np.logspace(-7, -2, 20, endpoint=False), np.arange(99, -1, -1) / 100].astype(np.float32)
# The coverages at which a sequence of tests starts, and the fraction of the risk that each gets. The last is for a
# model whose confidence is uninformative.
_START_COVERAGES, _START_RISK_FRACTIONS = np.array([0.1, 0.2, 0.35, 1.0]), (0.3, 0.3, 0.3, 0.1)
_START_ERROR_RATIO = 0.3  # a sequence starts once it has the power to pass at this multiple of `max_error`


@dataclass(frozen=True)
class PolicySettings:
    """The decision settings, which a guard stores and a scoring job may override. See `PolicyKeywords`."""

    false_alarm: float = 0.05
    max_error: float = 1.0
    per_class: bool = False
    finding_thresholds: FindingThresholds = ()  # or any value that `parse_finding_thresholds` takes

    def __post_init__(self) -> None:
        object.__setattr__(self, "finding_thresholds", parse_finding_thresholds(self.finding_thresholds))
        count_required_patients(self.false_alarm)
        if not 0 < self.max_error <= 1:
            option = format_option("max_error")
            raise DemurError(f"{option} is {self.max_error}; expected a rate such as 0.05 for 5%, or 1 for no bound")

    def override(self, keywords: Mapping[str, object]) -> Self:
        """Return these settings with those in `keywords`. A finding that they do not name keeps its threshold."""
        fields = select_fields(type(self), keywords)
        thresholds = self.finding_thresholds + parse_finding_thresholds(fields.pop("finding_thresholds", ()))
        return replace(self, **fields, finding_thresholds=thresholds)

    def to_metadata(self, classes: Classes) -> dict[str, Any]:
        """Return the settings as JSON. `finding_thresholds` has every finding's, or is absent if none was set."""
        metadata = asdict(self)
        if thresholds := metadata.pop("finding_thresholds"):
            metadata["finding_thresholds"] = resolve_finding_thresholds(thresholds, classes)
        return metadata


@dataclass(frozen=True)
class CriterionContext:
    """What a criterion is calibrated from. `calibration_units` are those that pass all earlier criteria."""

    settings: PolicySettings
    calibration_units: CalibrationUnits
    conformal: ConformalPValues
    classes: Classes


class Criterion(ABC):
    """A test that an image must pass to be accepted."""

    @classmethod
    @abstractmethod
    def from_context(cls, context: CriterionContext) -> Self | None:
        """Return the criterion, or None if the settings disable it. Raise if the calibration cannot support them."""

    @abstractmethod
    def compute_pass_mask(self, batch: ScoreBatch) -> Any:
        """Return (N,) booleans, false for NaN. Use only operations that arrays and tensors share, for ONNX export."""

    @abstractmethod
    def format_reason(self, prediction: FramePrediction) -> str:
        """Return the `reason` of an image that fails the criterion."""


@dataclass(frozen=True)
class OODCriterion(Criterion):
    """Defers if the conformal p-value is at most the false-alarm rate, that is, if the score exceeds `threshold`."""

    conformal: ConformalPValues
    threshold: float

    @classmethod
    def from_context(cls, context: CriterionContext) -> Self:
        rate, count = context.settings.false_alarm, count_patients(context.calibration_units.independent_groups)
        if count < (required_count := count_required_patients(rate)):
            raise DemurError(
                f"a false-alarm rate of {rate:g} needs {required_count} independent calibration patients or scans, but "
                f"the guard has {count}, so its lowest rate is 1/{count + 1}; run {format_command('calibrate')} on more"
            )
        return cls(context.conformal, context.conformal.compute_threshold(rate))

    def compute_pass_mask(self, batch: ScoreBatch) -> Any:
        return self.conformal.apply_class_offsets(batch) <= self.threshold

    def format_reason(self, prediction: FramePrediction) -> str:
        return prediction.ood_reason


class LearnThenTest:
    """Fixed-sequence testing of descending confidence thresholds (Learn-then-Test; Angelopoulos et al., 2021).

    A threshold passes if the upper confidence bound on the error rate of the accepted images is at most `max_error`.
    A test that passes hands its risk to the next and one that fails loses it, so the family-wise error rate is at most
    `ERROR_BOUND_RISK`. There are several starts, since the highest thresholds may accept too few images to pass.
    """

    def __init__(self, units: CalibrationUnits) -> None:
        confidences = units.probabilities.max(1)
        order = np.argsort(-confidences, kind="stable")
        self.is_error, self.patients = (units.probabilities.argmax(1) != units.labels)[order], units.patients[order]
        self.accepted_counts = np.searchsorted(-confidences[order], -_THRESHOLDS, "right")
        start_indices = np.searchsorted(self.accepted_counts, _START_COVERAGES * len(order))
        self.start_risks = ERROR_BOUND_RISK * np.bincount(start_indices, _START_RISK_FRACTIONS, len(_THRESHOLDS))

    def _compute_upper_bound(self, index: int, risk: float, assumed_rate: float | None = None) -> float:
        """Return the bound at threshold `index`, for the observed errors or evenly spaced ones at `assumed_rate`."""
        count = self.accepted_counts[index]
        errors = self.is_error if assumed_rate is None else np.diff(np.floor(assumed_rate * np.arange(count + 1)))
        return compute_proportion_interval(errors[:count], self.patients[:count], risk).high

    def find_threshold(self, max_error: float) -> float | None:
        """Return the lowest confidence threshold that passes, or None if none does."""
        threshold, risk, pending_risk = None, 0.0, 0.0
        for index, candidate in enumerate(_THRESHOLDS):
            pending_risk += self.start_risks[index]
            # Postponing a start until it has enough images is valid, because that does not depend on the labels.
            if pending_risk and (
                index == len(_THRESHOLDS) - 1
                or self._compute_upper_bound(index, pending_risk, _START_ERROR_RATIO * max_error) <= max_error
            ):
                risk, pending_risk = risk + pending_risk, 0.0
            if risk and self._compute_upper_bound(index, risk) <= max_error:
                threshold = float(candidate)
            else:
                risk = 0.0
        return threshold

    def find_min_error_bound(self) -> float:
        """Return the lowest `max_error` that a threshold passes, searched in 5% steps and rounded up to two digits."""
        max_error = self._compute_upper_bound(len(_THRESHOLDS) - 1, ERROR_BOUND_RISK, assumed_rate=0)
        while self.find_threshold(max_error := _round_up(max_error)) is None:
            max_error = min(1.0, max_error * 1.05)
        return max_error


def _round_up(rate: float) -> float:
    decimals = 1 - math.floor(math.log10(rate))
    return math.ceil(rate * 10**decimals - 1e-9) / 10**decimals


@dataclass(frozen=True)
class ConfidenceCriterion(Criterion):
    """Defers if the largest probability is below `threshold`, which bounds the error rate of the accepted images."""

    threshold: float
    classes: Classes

    @classmethod
    def from_context(cls, context: CriterionContext) -> Self | None:
        max_error = context.settings.max_error
        if max_error == 1 or len(context.classes) == 1:
            return None
        tests = LearnThenTest(context.calibration_units.select_labeled(context.classes, format_option("max_error")))
        if (threshold := tests.find_threshold(max_error)) is None:
            raise DemurError(
                f"the calibration images cannot support {format_option('max_error', max_error)}: even at the highest "
                "confidence there are too many errors or too few patients. "
                f"The lowest supported value is {tests.find_min_error_bound():g}"
            )
        return cls(threshold, context.classes)

    def compute_pass_mask(self, batch: ScoreBatch) -> Any:
        return (batch.probabilities >= self.threshold).sum(1) > 0

    def format_reason(self, prediction: FramePrediction) -> str:
        first, second = np.argsort(-np.array(prediction.probabilities), kind="stable")[:2]
        return f"unsure between {self.classes.names[first]} and {self.classes.names[second]}"
