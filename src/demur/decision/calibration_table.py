"""The calibration table: the scores and probabilities of ID images, each from a model that was not fitted on it."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from demur.data.classes import NO_SINGLE_CLASS, Classes
from demur.decision.records import ScoreBatch
from demur.errors import DemurError, format_command

AGGREGATION_UNITS = ("image", "file", "series")
"""The values of `per`: the units that can get one decision."""


class CalibrationUnits(NamedTuple):
    """A calibration table for one detector, aggregated to one row for each image, file or series."""

    scores: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    independent_groups: np.ndarray
    frame_counts: np.ndarray
    strata: np.ndarray

    @property
    def score_batch(self) -> ScoreBatch:
        return ScoreBatch(self.scores, self.probabilities)

    def select(self, mask: np.ndarray) -> "CalibrationUnits":
        return CalibrationUnits(*(column[mask] for column in self))

    def has_labels(self, classes: Classes) -> bool:
        return not classes.multi_label and bool((self.labels != NO_SINGLE_CLASS).any())

    def select_labeled(self, classes: Classes, option: str) -> "CalibrationUnits":
        """Return the units with a true class. If there are none, raise a `DemurError` that names `option`."""
        if classes.multi_label:
            raise DemurError(f"{option} needs one true class for each image, but the model is multi-label")
        if not self.has_labels(classes):
            raise DemurError(
                f"{option} needs the true classes of the calibration images, but the guard has none; "
                f"run {format_command('calibrate')} on labelled images"
            )
        return self.select(self.labels != NO_SINGLE_CLASS)


@dataclass(frozen=True, eq=False)
class CalibrationTable:
    """One row for each of N calibration images, scored in one precision.

    `scores` is (N, detectors); with exemplars, an extra last column has the unadjusted primary score. `probabilities`
    is (N, C). `labels` is -1 for an image with no single class. `file`, `series` and `patient` are (N,) group ids.
    A guard of format 1 has no probabilities or labels, and its `independent` ids count each image separately.

    A row whose probabilities are those of an earlier classifier has the label -1. `strata` then holds the true class of
    every row, for per-class thresholds.
    """

    scores: np.ndarray
    file: np.ndarray
    series: np.ndarray
    patient: np.ndarray
    probabilities: np.ndarray | None = None
    labels: np.ndarray | None = None
    independent: np.ndarray | None = None
    strata: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def to_columns(self) -> dict[str, np.ndarray]:
        """Return the columns that are present. `CalibrationTable(**columns)` restores the table."""
        return {field.name: column for field in fields(self) if (column := getattr(self, field.name)) is not None}

    def drop_rows(self, indices: np.ndarray) -> "CalibrationTable":
        return CalibrationTable(**{name: np.delete(column, indices, 0) for name, column in self.to_columns().items()})

    @property
    def independent_groups(self) -> np.ndarray:
        """The (N,) ids of the groups that the false-alarm rate treats as independent."""
        return self.patient if self.independent is None else self.independent

    def get_strata(self) -> np.ndarray | None:
        """Return the (N,) true classes, including those of rows whose probabilities are out of date."""
        return self.labels if self.strata is None else self.strata

    def get_group_ids(self, per: str) -> np.ndarray:
        """Return (N,) ids that are equal for the rows of one image, file, series or patient."""
        return np.arange(len(self)) if per == "image" else getattr(self, per)

    def count_groups(self, per: str) -> int:
        return len(np.unique(self.get_group_ids(per)))

    def aggregate(self, per: str, detector_index: int, class_count: int) -> CalibrationUnits:
        """Return each unit's maximum score, mean probabilities, and label if all its frames have the same one."""
        unit_ids = np.unique(self.get_group_ids(per), return_inverse=True)[1]
        frame_counts, scores = np.bincount(unit_ids), self.scores[:, detector_index]
        order = np.argsort(-scores, kind="stable")
        first_ranks = np.unique(unit_ids[order], return_index=True)[1]
        max_rows = order[first_ranks]
        sums = np.zeros((len(max_rows), class_count))
        if self.probabilities is not None:
            np.add.at(sums, unit_ids, self.probabilities)

        def aggregate_labels(labels: np.ndarray | None) -> np.ndarray:
            if labels is None:
                return np.full(len(max_rows), NO_SINGLE_CLASS)
            is_mixed = np.bincount(unit_ids, labels != labels[max_rows][unit_ids]) > 0
            return np.where(is_mixed, NO_SINGLE_CLASS, labels[max_rows])

        return CalibrationUnits(
            scores[max_rows],
            (sums / frame_counts[:, None]).astype(np.float32),
            aggregate_labels(self.labels),
            self.patient[max_rows],
            self.independent_groups[max_rows],
            frame_counts,
            aggregate_labels(self.get_strata()),
        )
