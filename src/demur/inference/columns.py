"""Decisions as the rows of a CSV file, a DataFrame or JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from demur.data.sources import DataSource
from demur.data.tables import normalize_column_name
from demur.decision.records import Decision
from demur.errors import DemurError, format_option
from demur.io.reader import is_slide

if TYPE_CHECKING:
    import pandas as pd

BASE_COLUMNS = ("path", "frame", "decision", "label", "confidence", "score", "p_value", "reason")
_CORNER_COLUMNS, _SCORE_PREFIX = ("x", "y"), "score_"


@dataclass(frozen=True)
class OutputColumns:
    """The columns of a job's rows. `kept` maps an output column to the table column or DICOM keyword that fills it."""

    detectors: Sequence[str]
    kept: Mapping[str, str]
    probability_classes: Sequence[str]
    with_candidates: bool
    with_frames: bool
    with_corners: bool
    with_series: bool

    @classmethod
    def from_options(
        cls,
        detectors: Sequence[str],
        source: DataSource,
        keep: Sequence[str],
        per: str,
        probability_classes: Sequence[str],
        candidates: bool,
    ) -> Self:
        with_corners = any(map(is_slide, source.listed_items))
        columns = cls(detectors, {}, probability_classes, candidates, per != "image", with_corners, per == "series")
        reserved_names = (*columns.names, "frames")
        kept = {
            f"kept_{name}" if name in reserved_names or name.startswith(_SCORE_PREFIX) else name: source_name
            for name, source_name in _resolve_kept_names(keep, source).items()
        }
        return replace(columns, kept=kept)

    @cached_property
    def _score_columns(self) -> list[str]:
        return [_SCORE_PREFIX + name for name in self.detectors]

    @cached_property
    def _probability_columns(self) -> list[str]:
        return [f"probability_{name}" for name in self.probability_classes]

    @cached_property
    def names(self) -> list[str]:
        optional = {"candidates": self.with_candidates, "frames": self.with_frames}
        optional |= dict.fromkeys(_CORNER_COLUMNS, self.with_corners) | {"series": self.with_series}
        enabled = [name for name, is_enabled in optional.items() if is_enabled]
        return [*BASE_COLUMNS, *self._score_columns, *self._probability_columns, *enabled, *self.kept]

    def to_row(self, decision: Decision) -> dict[str, Any]:
        """Return every column of one decision, with None where it has no value."""
        origin, prediction = decision.origin, decision.scored_frame.prediction
        row: dict[str, Any] = dict.fromkeys(self.names)
        row.update(path=origin.path, frame=origin.frame_index, decision=decision.outcome, reason=decision.reason)
        row.update(label=decision.label, p_value=decision.p_value)
        row.update(zip(self.kept, origin.kept_values, strict=True))
        if prediction is not None and decision.outcome != "error":
            row.update(confidence=decision.confidence, score=prediction.score)
            finite_scores = (score if math.isfinite(score) else None for score in prediction.scores)
            row.update(zip(self._score_columns, finite_scores, strict=True))
            row.update(zip(self._probability_columns, prediction.probabilities, strict=False))
            if self.with_candidates:
                row["candidates"] = "|".join(decision.candidates)
        if self.with_frames:
            row["frames"] = decision.scored_frame.frame_count
        if self.with_series:
            row["series"] = origin.group_keys.series_uid
        if self.with_corners and origin.tile_corner:
            row.update(zip(_CORNER_COLUMNS, origin.tile_corner, strict=True))
        return row

    def to_data_frame(self, decisions: Iterable[Decision]) -> "pd.DataFrame":
        """Return one row per decision, with NaN for missing numbers."""
        import pandas as pd

        columns: dict[str, Any] = {name: [] for name in self.names}
        for row in map(self.to_row, decisions):
            for name, values in columns.items():
                values.append(row[name])
        for name in ("confidence", "score", "p_value", *self._score_columns, *self._probability_columns):
            columns[name] = np.array(columns[name], float)
        return pd.DataFrame(columns)


def _resolve_kept_names(keep: Sequence[str], source: DataSource) -> dict[str, str]:
    """Return the table column or DICOM keyword that each name in `keep` refers to."""
    if not keep:
        return {}
    from pydicom.datadict import keyword_dict

    table_columns = {name for item in source.listed_items for name in item.columns}
    available = {normalize_column_name(name): name for name in (*keyword_dict, *sorted(table_columns))}
    if missing := [name for name in keep if normalize_column_name(name) not in available]:
        raise DemurError(
            f"{format_option('keep', missing[0])} is neither a column of the table nor a DICOM keyword like PatientID"
        )
    return {name: available[normalize_column_name(name)] for name in keep}
