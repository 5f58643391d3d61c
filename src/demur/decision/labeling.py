"""Labels from probabilities: the most probable class, or a multi-label model's findings above their thresholds."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from demur.data.classes import Classes
from demur.errors import DemurError, find_closest_match, format_option

DEFAULT_FINDING_THRESHOLD = 0.5
ALL_FINDINGS = "*"

type FindingThresholds = tuple[tuple[str, float], ...]
"""(finding, threshold) pairs, of which later ones take precedence. The name `ALL_FINDINGS` matches every finding."""


def parse_finding_thresholds(value: Any) -> FindingThresholds:
    """Return the pairs of a number, a mapping, a sequence of pairs, or a string such as `0.4,Edema=0.2`."""
    try:
        if isinstance(value, str):
            pairs: Any = [entry.rpartition("=")[::2] for entry in value.split(",")]
        elif isinstance(value, Mapping):
            pairs = value.items()
        else:
            pairs = value if isinstance(value, tuple | list) else [(ALL_FINDINGS, value)]
        thresholds = tuple((str(name).strip() or ALL_FINDINGS, float(threshold)) for name, threshold in pairs)
    except (TypeError, ValueError):
        thresholds = ((ALL_FINDINGS, np.nan),)
    has_unnamed_list = isinstance(value, str) and any(name == ALL_FINDINGS for name, _ in thresholds[1:])
    if has_unnamed_list or not all(0 < threshold < 1 for _, threshold in thresholds):
        raise DemurError(
            f"{format_option('finding_thresholds')} is {value!r}; expected probabilities between 0 and 1: one for all "
            "findings, such as 0.3, or named ones, such as Edema=0.2,Effusion=0.4"
        )
    return thresholds


def resolve_finding_thresholds(thresholds: FindingThresholds, classes: Classes) -> dict[str, float]:
    """Return the threshold of each of the `classes.findings`, in logit order."""
    option = format_option("finding_thresholds")
    if thresholds and not classes.multi_label:
        raise DemurError(f"{option} is for a multi-label model, but this one predicts one class for each image")
    resolved = dict.fromkeys(classes.findings, DEFAULT_FINDING_THRESHOLD)
    for name, threshold in thresholds:
        findings = classes.findings if name == ALL_FINDINGS else classes.resolve_findings(name)
        if not findings:
            raise DemurError(
                f"{option} names {name!r}, which is not among the model's findings ({', '.join(classes.findings)}); "
                f"did you mean {find_closest_match(name, classes.findings)!r}?"
            )
        resolved.update(dict.fromkeys(findings, threshold))
    return resolved


class Labeler:
    """Maps (N, C) probabilities to labels and confidences. `thresholds` is empty unless the model is multi-label."""

    def __init__(self, classes: Classes, thresholds: FindingThresholds = ()) -> None:
        self.classes, self.thresholds = classes, resolve_finding_thresholds(thresholds, classes)

    def select_finding_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the (N, findings) columns of `probabilities`."""
        return probabilities[:, [self.classes.names.index(name) for name in self.thresholds]]

    def predict_findings(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the (N, findings) mask of the probabilities above their thresholds."""
        return self.select_finding_probabilities(probabilities) > np.array(list(self.thresholds.values()))

    def predict_labels(self, probabilities: np.ndarray) -> list[str]:
        """Return the N values of the column `label`."""
        if not self.classes.multi_label:
            return [self.classes.names[index] for index in probabilities.argmax(1)]
        masks = self.predict_findings(probabilities).tolist()
        return [self.classes.format_label(tuple(compress(self.thresholds, mask))) for mask in masks]

    def compute_confidences(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the (N,) probabilities of the labels. For a multi-label model, that of the least certain finding:
        the minimum of p over the reported findings and of 1 - p over the others."""
        if not self.classes.multi_label:
            return probabilities.max(1)
        present = self.select_finding_probabilities(probabilities).astype(np.float64)
        return np.where(self.predict_findings(probabilities), present, 1 - present).min(1)
