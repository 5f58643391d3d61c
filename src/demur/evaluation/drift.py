"""`drift`: a two-sample test of the out-of-distribution (OOD) scores of a batch against the calibration scores."""

import heapq
from typing import Any, Unpack

import numpy as np

from demur.data.patients import count_patients, group_by_patient, sample_one_per_patient
from demur.data.sources import Inputs, load_inputs
from demur.decision.conformal import ConformalPValues
from demur.decision.records import Decision
from demur.errors import DemurError, format_option
from demur.guard import Guard, get_predictor
from demur.inference.columns import OutputColumns
from demur.inference.job import track_frames
from demur.options import Names, ScoringKeywords, check_keywords

_TAIL_FRACTIONS = (0.1, 0.03)
_MAX_EXACT_TEST_SIZE = 8  # the method is explicit because SciPy's default is asymptotic given any tie
_HIGH_DEFERRAL_RATE = 1 / 3
_WORST_FILE_COUNT = 10


@check_keywords
def drift(
    guard: Guard,
    inputs: Inputs,
    *,
    level: float = 0.05,
    per: str = "image",
    keep: Names = None,
    split: str | None = None,
    **keywords: Unpack[ScoringKeywords],
) -> dict[str, Any]:
    """Test a batch for distribution shift from the calibration images, counting each patient once.

    Return `p_value`, `drifted` (`p_value` ≤ `level`; None, with a `reason`, if the test is inconclusive),
    `unfamiliar_share` (the estimated OOD fraction), `deferred_share`, the counts, the `worst` files and the `errors`.

    Args:
        guard: The guard whose calibration scores are the reference.
        inputs: As for `Guard.score`.
        level: The significance level: the probability that a batch with no drift is flagged.
        per: The aggregation unit that `deferred_share` counts: image, file or series.
        keep: DICOM keywords or table columns to report for the worst files.
    """
    if not 0 < level < 1:
        raise DemurError(f"{format_option('level')} is {level}; expected a fraction between 0 and 1, such as 0.05")
    predictor = get_predictor(guard)
    source = load_inputs(inputs, predictor.build_table_options(keywords)).select_split(split)
    job = predictor.create_job(source, keywords, per, keep)
    frames = list(track_frames(job.score_items(source.items), source.item_count, "Scoring"))
    decisions, errors = [], []
    for decision in job.decide(frames):
        if decision.outcome == "error":
            errors.append({"path": decision.origin.path, "reason": decision.reason})
        else:
            decisions.append(decision)
    if not decisions:
        raise DemurError(f"none of the images could be scored; {errors[0]['path']}: {errors[0]['reason']}")
    # The test compares frames with frames, whatever the aggregation unit.
    scores = np.array([frame.prediction.get_effective_score() for frame in frames if frame.prediction])
    patient_ids = group_by_patient([frame.origin.group_keys for frame in frames if frame.prediction])
    id_scores, table = job.policy.id_scores.astype(float), job.policy.table
    reference = sample_one_per_patient(id_scores, table.patient)
    p_value = compute_drift_p_value(reference, sample_one_per_patient(scores, patient_ids))
    deferral_rate = float(np.mean([decision.outcome == "defer" for decision in decisions]))
    id_count, batch_count = table.count_groups("patient"), count_patients(patient_ids)
    false_alarm = job.policy.settings.false_alarm
    reason = _explain_low_power(id_count, batch_count, level, deferral_rate, false_alarm) if p_value > level else None
    return {
        "guard": guard.id,
        "p_value": p_value,
        "drifted": None if reason else p_value <= level,
        "reason": reason,
        "level": level,
        "unfamiliar_share": estimate_ood_fraction(id_scores, scores),
        "deferred_share": deferral_rate,
        "images": len(scores),
        "patients": batch_count,
        "calibration_patients": id_count,
        "worst": _list_worst_files(decisions, job.columns),
        "errors": errors,
    }


def compute_drift_p_value(reference: np.ndarray, batch: np.ndarray) -> float:
    """Return the p-value for the null hypothesis that two sets of independent scores have one distribution.

    It is the Bonferroni-corrected minimum of three rank tests: a two-sided Mann-Whitney U test, and Fisher's exact
    test for an excess of batch scores in the top 10% and top 3%. Two-sample tests allow for a finite `reference`.
    """
    from scipy import stats

    pooled = np.r_[reference, batch]
    method = "exact" if min(len(batch), len(reference)) <= _MAX_EXACT_TEST_SIZE else "asymptotic"
    p_values = [stats.mannwhitneyu(batch, reference, method=method).pvalue if pooled.min() < pooled.max() else 1.0]
    for tail_fraction in _TAIL_FRACTIONS:
        in_tail = pooled >= np.quantile(pooled, 1 - tail_fraction, method="higher")
        p_values.append(stats.hypergeom.sf(in_tail[len(reference) :].sum() - 1, len(pooled), in_tail.sum(), len(batch)))
    return float(min(1, len(p_values) * min(p_values)))


def estimate_ood_fraction(reference: np.ndarray, batch: np.ndarray, cutoff: float = 0.1) -> float:
    """Return the excess fraction of conformal p-values up to `cutoff`. It is biased low: near-OOD scores are missed."""
    expected = np.floor(cutoff * (len(reference) + 1)) / (len(reference) + 1)
    observed = np.mean(ConformalPValues.from_scores(reference).compute_p_values(batch) <= cutoff)
    return float(max(0, (observed - expected) / (1 - expected)))


def _explain_low_power(
    id_count: int, batch_count: int, level: float, deferral_rate: float, false_alarm: float
) -> str | None:
    """Return why a non-significant test on so few patients is inconclusive, or None if it is not."""
    counts = f"{batch_count} independent patients or images in the batch and {id_count} in the calibration"
    if compute_drift_p_value(np.arange(id_count), id_count + np.arange(batch_count)) > level:
        return f"with {counts}, not even a wholly foreign batch could reach the level"
    if deferral_rate >= max(_HIGH_DEFERRAL_RATE, 2 * false_alarm):
        return f"{deferral_rate:.0%} of the batch is deferred, but {counts} are too few to rule out chance"
    return None


def _list_worst_files(decisions: list[Decision], columns: OutputColumns) -> list[dict[str, Any]]:
    def get_score(decision: Decision) -> float:
        return decision.prediction.get_effective_score()

    worst_by_file = {decision.origin.position: decision for decision in sorted(decisions, key=get_score)}
    names = ["path", "frame", "decision", "score", "p_value", "reason"]
    names += ["series", *columns.kept] if columns.with_series else columns.kept
    rows = map(columns.to_row, heapq.nlargest(_WORST_FILE_COUNT, worst_by_file.values(), key=get_score))
    return [{name: row[name] for name in names} for row in rows]
