"""The metrics to expect of a guard, estimated from its held-out or out-of-fold calibration images."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from demur.data.patients import count_patients
from demur.decision.calibration_table import CalibrationUnits
from demur.decision.criteria import ERROR_BOUND_RISK, LearnThenTest
from demur.decision.policy import Policy
from demur.errors import DemurError, format_command, format_option
from demur.serialization.guard_state import GuardState
from demur.stats.intervals import compute_proportion_interval
from demur.utils.console import format_percent, format_rate, format_text_table

METRIC_TITLES = {"accuracy": "Accuracy", "accepted": "Accepted", "error_when_accepted": "Wrong among those"}
ERROR_BOUND_SCOPE = "for known images in the calibration's class mix"
_COMMON_MAX_ERRORS = (0.2, 0.1, 0.05, 0.02, 0.01)
_MIN_CLASS_IMAGES, _MIN_CLASS_IMAGES_IF_INACCURATE = 10, 100


class CalibrationSummary(dict[str, Any]):
    """Rates from 0 to 1, with 95% intervals. Metrics that need labels are absent if the calibration has none."""

    def __init__(self, policy: Policy, fitted_counts: Mapping[str, int]) -> None:
        """`fitted_counts` holds each class's number of training images, if demur built the classifier."""
        units, classes, max_error = policy.calibration_units, policy.classes, policy.settings.max_error
        super().__init__(images=len(units.labels), patients=count_patients(units.patients), max_error=max_error)
        if classes.multi_label and policy.table.probabilities is not None:  # a guard of format 1 stores none
            self["finding_thresholds"] = dict(policy.labeler.thresholds)
            reported_rates = policy.labeler.predict_findings(units.probabilities).mean(0).tolist()
            self["reported"] = dict(zip(classes.findings, reported_rates, strict=True))
        if not units.has_labels(classes):
            self["accepted"] = float(np.mean(policy.compute_accept_mask(units.score_batch)))
            return
        units = units.select_labeled(classes, "")
        is_correct = units.probabilities.argmax(1) == units.labels
        is_accepted = policy.compute_accept_mask(units.score_batch)
        self._add_rate("accuracy", is_correct, units.patients)
        self._add_rate("accepted", is_accepted, units.patients)
        self._add_rate("error_when_accepted", ~is_correct[is_accepted], units.patients[is_accepted])
        self["classes"] = {
            name: _compute_class_metrics(units, units.labels == index, is_correct, is_accepted)
            for index, name in enumerate(classes.names)
        }
        self["too_small"] = [
            name for name, count in fitted_counts.items() if _is_too_small(count, self["classes"][name]["accuracy"])
        ]
        if len(classes) > 1:
            self.update(_evaluate_error_bounds(policy, units, is_correct))

    @classmethod
    def from_state(cls, state: GuardState) -> Self:
        policy = Policy(next(iter(state.calibration.values())), state.classifier.classes, state.settings)
        return cls(policy, state.history.get("images_by_class", {}))

    def _add_rate(self, name: str, flags: np.ndarray, patients: np.ndarray) -> None:
        self[name], self[f"{name}_interval"] = float(flags.mean()), list(compute_proportion_interval(flags, patients))

    def __str__(self) -> str:
        heading = f"On {self['images']} known images of {self['patients']} patients, held out or out-of-fold:"
        if "accuracy" not in self:
            accepted = format_percent(self["accepted"])
            details = self._format_findings() if "reported" in self else " With no labels, accuracy is not known."
            return f"{heading} {accepted}% accepted.{details}"
        rows = [
            [f"{title} (%)", format_percent(self[name], self[f"{name}_interval"])]
            for name, title in METRIC_TITLES.items()
        ]
        sections = [f"{heading}\n{format_text_table(rows, 2)}", self._format_classes()]
        return "\n\n".join(sections + ([self._format_error_bounds()] if "with_max_error" in self else []))

    def _format_findings(self) -> str:
        rows = [
            [name, f"{threshold:g}", format_percent(self["reported"][name])]
            for name, threshold in self["finding_thresholds"].items()
        ]
        table = format_text_table([["Finding", "Threshold", "Reported (%)"], *rows])
        return f"\n\n{table}\n{format_command('evaluate')} measures each finding's sensitivity and specificity."

    def _format_classes(self) -> str:
        rows = [
            [name, str(metrics["patients"]), format_percent(metrics["accuracy"]), format_percent(metrics["deferred"])]
            for name, metrics in self["classes"].items()
        ]
        table = format_text_table([["Class", "Patients", "Accuracy (%)", "Deferred (%)"], *rows])
        if not self["too_small"]:
            return table
        advice = f"Add images, or use {format_option('hold_out')}."
        return f"{table}\nToo small to be learned: {', '.join(self['too_small'])}. {advice}"

    def _format_error_bounds(self) -> str:
        rows = [
            [f"{bound['max_error']:g}", format_percent(bound["accepted"]), format_percent(bound["error"])]
            for bound in self["with_max_error"]
        ]
        lowest_bound = self["lowest_max_error"]
        return (
            format_text_table([[format_option("max_error"), "Accepted (%)", "Wrong among those (%)"], *rows])
            + f"\nThe lowest that these images support is {lowest_bound:g} ({format_rate(lowest_bound)})."
            + f"\nA bound holds with {1 - ERROR_BOUND_RISK:.0%} confidence, {ERROR_BOUND_SCOPE}."
        )


def _compute_class_metrics(
    units: CalibrationUnits, in_class: np.ndarray, is_correct: np.ndarray, is_accepted: np.ndarray
) -> dict[str, Any]:
    image_count, patient_count = int(in_class.sum()), count_patients(units.patients[in_class])
    accuracy, deferred = (
        float(flags[in_class].mean()) if image_count else None for flags in (is_correct, ~is_accepted)
    )
    return {"images": image_count, "patients": patient_count, "accuracy": accuracy, "deferred": deferred}


def _is_too_small(image_count: int, accuracy: float | None) -> bool:
    is_inaccurate = accuracy is not None and accuracy < 0.5
    return image_count < (_MIN_CLASS_IMAGES_IF_INACCURATE if is_inaccurate else _MIN_CLASS_IMAGES)


def _evaluate_error_bounds(policy: Policy, units: CalibrationUnits, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the acceptance and error rates under some common values of `max_error`, the lowest, and the guard's."""

    def compute_accept_mask(max_error: float) -> np.ndarray:
        settings = replace(policy.settings, max_error=max_error)
        return Policy(policy.table, policy.classes, settings).compute_accept_mask(units.score_batch)

    lowest_bound, rows = LearnThenTest(units.select(compute_accept_mask(1))).find_min_error_bound(), []
    for max_error in sorted({lowest_bound, policy.settings.max_error, *_COMMON_MAX_ERRORS} - {1}, reverse=True):
        with suppress(DemurError):  # the calibration cannot support this bound
            is_accepted = compute_accept_mask(max_error)
            error_rate = float(np.mean(~is_correct[is_accepted]))
            rows.append({"max_error": max_error, "accepted": float(is_accepted.mean()), "error": error_rate})
    return {"with_max_error": rows, "lowest_max_error": lowest_bound}
