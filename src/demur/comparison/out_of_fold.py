"""Both guards' decisions on the old guard's calibration scores, which come from fits that had not seen the images.

Fitted images score low, so their own decisions hide how a threshold moved. These scores show it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from demur.comparison.fingerprints import compute_scorer_id
from demur.comparison.records import ComparedSet, DecisionPair, GuardVersion, decode_labels
from demur.comparison.replay import Replayer, decide_predictions
from demur.decision.calibration_table import CalibrationTable
from demur.decision.records import PRIMARY_DETECTOR, Decision, FramePrediction
from demur.detectors.outliers import PixelCheck
from demur.io.records import Item


def compare_calibration_tables(versions: Sequence[GuardVersion], replayers: Sequence[Replayer]) -> ComparedSet | None:
    """Return the decisions on the old table's rows, or None if the new guard's scores of those images are unknown."""
    old, new = versions
    old_table, new_table = (replayer.get_policy().table for replayer in replayers)
    if old.is_exported or new.is_exported or not (aligned := _align_rows(old, new, old_table, new_table)):
        return None
    old_rows, new_table, new_rows = aligned
    old_check, new_check = (version.predictor.state.pixel_check for version in versions)
    statistics = old.memory.calibration_sample.pixel_statistics[old_rows] if old.memory else torch.zeros(0)
    # A guard's calibration images pass its own pixel check, and so any check that extends it.
    knows_pixel_check = statistics.numel() or new_check is None or (old_check and new_check.extends(old_check))
    needs_probabilities = any(replayer.settings.max_error < 1 or replayer.settings.per_class for replayer in replayers)
    if not (len(old_rows) and knows_pixel_check) or (old_table.probabilities is None and needs_probabilities):
        return None
    old_decisions = _decide_rows(replayers[0], old_table, old_rows, old_check, statistics)
    new_decisions = _decide_rows(replayers[1], new_table, new_rows, new_check, statistics)
    label_indices = [-1] * len(new_rows) if new_table.labels is None else new_table.labels[new_rows].tolist()
    items = [Item("", None, label=label) for label in decode_labels(label_indices, new.predictor.config.classes)]
    pairs = list(map(DecisionPair, old_decisions, new_decisions, items))
    return ComparedSet("out-of-fold", "known", pairs, old_table.patient[old_rows])


def _align_rows(
    old: GuardVersion, new: GuardVersion, old_table: CalibrationTable, new_table: CalibrationTable
) -> tuple[np.ndarray, CalibrationTable, np.ndarray] | None:
    """Return rows of `old_table`, a table with the new guard's outputs for the same images, and their rows in that."""
    old_state, new_state = old.predictor.state, new.predictor.state
    rows = np.arange(old.memory.calibration_sample.size if old.memory else len(old_table))
    if compute_scorer_id(old_state) == compute_scorer_id(new_state):
        return rows, old_table, rows
    if old.memory is None:
        return None
    sample = old.memory.calibration_sample
    if new.memory and bool(new.memory.calibration.size) == bool(old.memory.calibration.size):
        new_digests = new.memory.calibration_sample.digests
        _, old_rows, new_rows = np.intersect1d(sample.digests, new_digests, return_indices=True)
        if len(old_rows):
            return old_rows, new_table, new_rows
    scorer = new_state.exemplar_scorer
    if not scorer or len({compute_scorer_id(state, with_exemplars=False) for state in (old_state, new_state)}) > 1:
        return None
    # `calibrate` refitted only the exemplar scorer. The old table's last column holds the scores before that scorer.
    base_scores = torch.from_numpy(old_table.scores[rows, -1 if old_state.exemplar_scorer else PRIMARY_DETECTOR])
    with torch.no_grad():
        scores, _ = scorer(base_scores, new_state.detector_set.lda.compute_embeddings(sample.pooled_features))
    return rows, replace(old_table, scores=scores.numpy()[:, None]), rows


def _decide_rows(
    replayer: Replayer, table: CalibrationTable, rows: np.ndarray, check: PixelCheck | None, statistics: torch.Tensor
) -> list[Decision]:
    """Return the decisions on the N `rows` of `table`, whose pixel `statistics` are (N, D), or empty if unknown."""
    policy = replayer.get_policy()
    # A table of format 1 has no probabilities.
    probabilities = np.zeros((len(table), len(policy.classes))) if table.probabilities is None else table.probabilities
    is_outlier = check(statistics).tolist() if check and statistics.numel() else [False] * len(rows)
    columns = zip(table.scores[rows, PRIMARY_DETECTOR].tolist(), probabilities[rows].tolist(), is_outlier, strict=True)
    return decide_predictions(policy, (FramePrediction((score,), tuple(row), "", flag) for score, row, flag in columns))
