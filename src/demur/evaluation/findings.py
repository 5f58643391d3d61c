"""The metrics of a multi-label guard for each finding, as a binary classifier at the finding's threshold."""

from typing import Any

import numpy as np

from demur import metrics
from demur.decision.labeling import Labeler
from demur.evaluation.run import SampleSet
from demur.stats import intervals


def compute_rate(name: str, mask: np.ndarray, patient_ids: np.ndarray) -> dict[str, Any]:
    """Return the mean of `mask` as `name` and its patient-level interval as `name_interval`; both None if empty."""
    if not len(mask):
        return {name: None, f"{name}_interval": None}
    interval = intervals.compute_proportion_interval(mask, patient_ids)
    return {name: float(mask.mean()), f"{name}_interval": list(interval)}


def compute_finding_metrics(id_set: SampleSet, labeler: Labeler) -> dict[str, Any]:
    """Return `per_finding`, and `balanced_accuracy`: the mean of the findings' sensitivities and specificities.

    That mean omits a finding with no positive or no negative image, unless there is no other.
    """
    probabilities = np.array([decision.prediction.probabilities for decision in id_set.decisions])
    scores, is_present = labeler.select_finding_probabilities(probabilities), id_set.true_findings
    is_correct = labeler.predict_findings(probabilities) == is_present
    per_finding = {
        name: {"threshold": threshold, **_compute_binary_metrics(id_set, *columns)}
        for (name, threshold), *columns in zip(
            labeler.thresholds.items(), is_present.T, scores.T, is_correct.T, strict=True
        )
    }
    has_both = is_present.any(0) & ~is_present.all(0)
    is_included = has_both if has_both.any() else ~has_both
    strata = (2 * np.arange(len(per_finding)) + is_present)[:, is_included].ravel()
    hits, patient_ids = is_correct[:, is_included].ravel(), np.repeat(id_set.patient_ids, is_included.sum())
    return {
        "per_finding": per_finding,
        "balanced_accuracy": float(np.mean([hits[strata == stratum].mean() for stratum in np.unique(strata)])),
        "balanced_accuracy_interval": list(intervals.compute_balanced_accuracy_interval(strata, hits, patient_ids)),
    }


def _compute_binary_metrics(
    id_set: SampleSet, is_present: np.ndarray, scores: np.ndarray, is_correct: np.ndarray
) -> dict[str, Any]:
    """Return one finding's metrics from its (N,) columns. A metric that has no images to measure is None."""
    patient_ids, is_accepted = id_set.patient_ids, ~id_set.get_deferral_mask()
    result: dict[str, Any] = {"positives": int(is_present.sum()), "negatives": int(np.sum(~is_present))}
    result |= {"auroc": None, "auroc_interval": None}
    if result["positives"] and result["negatives"]:
        # Ranks, since saturated probabilities of exactly 0 and 1 would be mistaken for labels.
        ranks = np.unique(scores, return_inverse=True)[1]
        score_sets = ranks[~is_present], ranks[is_present]
        interval = intervals.compute_auroc_interval(*score_sets, patient_ids[~is_present], patient_ids[is_present])
        result |= {"auroc": metrics.auroc(*score_sets), "auroc_interval": list(interval)}
    masks = {"sensitivity": is_present, "specificity": ~is_present}
    masks |= {f"{name}_when_accepted": mask & is_accepted for name, mask in masks.items()}
    for name, mask in masks.items():
        result |= compute_rate(name, is_correct[mask], patient_ids[mask])
    return result
