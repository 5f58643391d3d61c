"""The counts and rates of a comparison, as JSON values. Their keys are stored in the history of a guard."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from demur.comparison.records import ComparedSet, DecisionPair
from demur.data.classes import NO_FINDING, Classes, split_findings
from demur.data.patients import count_patients
from demur.io.records import MASK_LABEL, Label, get_label_names
from demur.stats.intervals import compute_proportion_interval

type ClassesPair = tuple[Classes, Classes]


def compute_overall_metrics(sets: Sequence[ComparedSet], classes: ClassesPair) -> dict[str, Any]:
    """Return the metrics of all sets together. Accuracy counts the labelled images of the `known` sets."""
    pairs = [pair for compared in sets for pair in compared.pairs]
    patients = np.concatenate([np.zeros(0, int), *(compared.patients for compared in sets)])
    is_known = np.array([compared.kind == "known" for compared in sets for _ in compared.pairs], bool)
    return _compute_metrics(pairs, patients, is_known, classes) | _count_transitions(pairs)


def compute_set_metrics(compared: ComparedSet, classes: ClassesPair) -> dict[str, Any]:
    """Return the metrics of one set, with those of each true class; or, without labels, of each old label."""
    pairs, patients, is_known = (
        compared.pairs,
        compared.patients,
        np.full(len(compared.pairs), compared.kind == "known"),
    )
    uses_old_labels = compared.kind != "unknown" and all(pair.item.label in (None, MASK_LABEL) for pair in pairs)
    rows_by_class = defaultdict[str, list[int]](list)
    for row, pair in enumerate(pairs):
        label = _split_label(pair.old.label, classes[0]) if uses_old_labels else pair.item.label
        for name in _get_class_names(label, classes):
            rows_by_class[name].append(row)
    return {
        "kind": compared.kind,
        "in_sample": compared.is_in_sample,
        **_compute_metrics(pairs, patients, is_known, classes),
        **_count_transitions(pairs),
        "classes_by": "old_label" if uses_old_labels else "true_label",
        "classes": {
            name: _compute_metrics([pairs[row] for row in rows], patients[rows], is_known[rows], classes)
            for name, rows in sorted(rows_by_class.items())
        },
    }


def compute_max_differences(sets: Sequence[ComparedSet], old_id_scores: np.ndarray) -> dict[str, float]:
    """Return the largest differences of `probability`, `score` and `p_value` between two guards of the same classes.

    A score's is relative to its distance from the median of the old guard's (N,) calibration scores, plus their std.
    """
    pairs = [
        pair[:2] for compared in sets for pair in compared.pairs if "error" not in (pair.old.outcome, pair.new.outcome)
    ]
    if not pairs:
        return dict.fromkeys(("probability", "score", "p_value"), 0.0)
    old, new = (
        np.array(
            [(decision.prediction.score, decision.p_value, *decision.prediction.probabilities) for decision in side]
        )
        for side in zip(*pairs, strict=True)
    )
    differences, scale = np.abs(new - old), np.abs(old[:, 0] - np.median(old_id_scores)) + old_id_scores.std() + 1e-12
    return {
        "probability": float(differences[:, 2:].max()),
        "score": float((differences[:, 0] / scale).max()),
        "p_value": float(differences[:, 1].max()),
    }


def _split_label(label: str | None, classes: Classes) -> Label:
    """Return a decision's label as a class name, or as the findings of a multi-label guard."""
    return split_findings(label) if classes.multi_label and label is not None else label


def _get_class_names(label: Label, classes: ClassesPair) -> list[str]:
    """Return the names in `label` as the guards spell them. A multi-label image counts for each of its findings."""
    if label is None:
        return []
    names = []
    for name in get_label_names(label):
        if resolved := classes[1].resolve_label(name) or classes[0].resolve_label(name):
            names += resolved
        elif not any(side.contains_label(name) for side in classes):
            names.append(name)
    return list(dict.fromkeys(names)) or [NO_FINDING]


def _is_correct(predicted: str | None, label: Label, classes: Classes) -> bool:
    """Return whether `predicted` is the true class or, for a multi-label guard, exactly the true findings."""
    if predicted is None or not classes.contains_label(label):
        return False
    if classes.multi_label:
        return predicted == classes.format_label(label)
    return predicted in classes.resolve_label(label)


def _compute_metrics(
    pairs: Sequence[DecisionPair], patients: np.ndarray, is_known: np.ndarray, classes: ClassesPair
) -> dict[str, Any]:
    def compute_rate(flags: Sequence[bool] | np.ndarray, among: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        selected = np.asarray(flags, bool)[among]
        if not len(selected):
            return {"count": 0, "of": 0, "rate": None, "interval": None}
        interval = list(compute_proportion_interval(selected, patients[among]))
        return {"count": int(selected.sum()), "of": len(selected), "rate": float(selected.mean()), "interval": interval}

    old, new = np.array([(pair.old.outcome, pair.new.outcome) for pair in pairs], str).reshape(-1, 2).T
    has_label = is_known & np.array([pair.item.label is not None for pair in pairs], bool)
    old_correct, new_correct = (
        np.array([_is_correct(pair.old.label, pair.item.label, classes[0]) for pair in pairs], bool),
        np.array([_is_correct(pair.new.label, pair.item.label, classes[1]) for pair in pairs], bool),
    )
    metrics = {
        "images": len(pairs),
        "patients": count_patients(patients),
        "changed_decisions": compute_rate(old != new),
        "changed_labels": compute_rate([pair.has_changed_label for pair in pairs]),
        "newly_accepted": compute_rate(new == "accept", old == "defer"),
        "newly_deferred": compute_rate(new == "defer", old == "accept"),
        "newly_correct": compute_rate(new_correct, has_label & ~old_correct & (old != "error") & (new != "error")),
        "newly_wrong": compute_rate(~new_correct, has_label & old_correct & (new != "error")),
    }
    for side, outcomes, is_correct in (("old", old, old_correct), ("new", new, new_correct)):
        metrics |= {
            f"{side}_errors": int(np.sum(outcomes == "error")),
            f"{side}_deferred": compute_rate(outcomes == "defer", outcomes != "error"),
            f"{side}_accuracy": compute_rate(is_correct, has_label & (outcomes != "error")),
            f"{side}_error_when_accepted": compute_rate(~is_correct, has_label & (outcomes == "accept")),
        }
    return metrics


def _count_transitions(pairs: Sequence[DecisionPair]) -> dict[str, Any]:
    """Return the number of images for each change of the decision and of the label, the most frequent first."""
    counters: dict[str, Counter[Any]] = {
        "decision_changes": Counter(
            (pair.old.outcome, pair.new.outcome) for pair in pairs if pair.has_changed_decision
        ),
        "label_changes": Counter((pair.old.label, pair.new.label) for pair in pairs if pair.has_changed_label),
    }
    return {
        key: [{"old": old, "new": new, "count": count} for (old, new), count in counter.most_common()]
        for key, counter in counters.items()
    }
