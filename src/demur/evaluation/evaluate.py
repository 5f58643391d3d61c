"""`evaluate`: accuracy, false-alarm rate and out-of-distribution (OOD) detection metrics on labeled test data."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date
from typing import Any, Unpack

import numpy as np

from demur import metrics
from demur.data.classes import NO_FINDING, Classes
from demur.data.patients import count_patients, group_by_patient
from demur.data.sources import Inputs, LabeledData, load_labeled_data, load_ood_inputs
from demur.data.tables import normalize_column_name
from demur.errors import DemurError
from demur.evaluation.findings import compute_finding_metrics, compute_rate
from demur.evaluation.report import format_summary, render_evaluation_report
from demur.evaluation.run import NOVEL_SET_NAME, EvaluationRun, SampleSet, run_evaluation
from demur.guard import Guard, get_predictor
from demur.io.records import get_label_names
from demur.options import FilePath, Names, ScoringKeywords, check_keywords
from demur.stats import intervals
from demur.utils import distributed
from demur.utils.outputs import check_output_path, write_json, write_text

_COVERAGE_GRID = np.linspace(1, 0.05, 20)
# Metrics are stratified by these columns when `by` is not given. None of them identifies a patient.
_DEFAULT_SUBGROUP_COLUMNS = (
    "site", "hospital", "center", "centre", "sex", "gender", "device", "scanner", "manufacturer", "localization",
)  # fmt: skip


class Evaluation(dict[str, Any]):
    """The metrics, as the dictionary that `--json` writes. Rates lie in [0, 1], and confidence intervals are 95%."""

    def __init__(self, run: EvaluationRun) -> None:
        super().__init__(
            guard=run.guard.id,
            date=date.today().isoformat(),
            settings=_get_settings(run),
            outcomes=_count_outcomes(run),
            **_compute_id_metrics(run),
            errors=run.error_count,
            unknown={name: _compute_ood_set_metrics(run, ood_set) for name, ood_set in run.ood_sets.items()},
            per_novel_class=_compute_novel_class_metrics(run),
        )
        self.run = run

    def __str__(self) -> str:
        return format_summary(self)

    @check_keywords
    def save_json(self, path: FilePath) -> None:
        """Write the metrics as JSON.

        Args:
            path: The file to write.
        """
        if distributed.is_main_process():
            write_json(check_output_path(path), self)

    @check_keywords
    def save_report(
        self, path: FilePath, *, images: bool = True, paths: bool = True, title: str = "Guard evaluation"
    ) -> None:
        """Write a self-contained HTML report. Without `images` and `paths`, nothing in it identifies a patient.

        Args:
            path: The file to write.
            images: Whether to show example images.
            paths: Whether to show file names.
            title: The report's heading.
        """
        if distributed.is_main_process():
            write_text(check_output_path(path), render_evaluation_report(self, self.run, images, paths, title))


@check_keywords
def evaluate(
    guard: Guard,
    data: LabeledData,
    unknown: Mapping[str, Inputs] | None = None,
    *,
    by: Names = None,
    split: str = "test",
    per: str = "image",
    **keywords: Unpack[ScoringKeywords],
) -> Evaluation:
    """Return the accuracy, false-alarm rate and out-of-distribution (OOD) detection metrics on test images.

    For a multi-label guard, `per_finding` has each finding's AUROC, sensitivity and specificity, and an image is
    correct only if its findings are exactly the true ones.

    Args:
        guard: The guard to evaluate.
        data: Labeled images. Those of classes that the guard lacks form the OOD set `novel`.
        unknown: Further OOD sets, by name.
        by: Table columns or DICOM tags to stratify false alarms by. Default: a table's site, sex and device.
        split: The split to use, of data that has splits.
    """
    predictor, classes = get_predictor(guard), guard.state.classifier.classes
    table_options = predictor.build_table_options(keywords)
    source = load_labeled_data(data, table_options, classes.dataset_class_names).select_split(split)
    source = replace(source, items=classes.interpret_items(source.items))
    ood_sources = {
        name: load_ood_inputs(inputs, predictor.build_table_options({})).select_split(split)
        for name, inputs in (unknown or {}).items()
    }
    labels = {item.label for item in source.listed_items}
    if labels and not any(map(classes.contains_label, labels)):
        first_labels = ", ".join(sorted(map(str, labels))[:12])
        raise DemurError(f"none of the labels ({first_labels}) is a class of the guard ({classes})")
    return Evaluation(run_evaluation(guard, predictor.create_job(source, keywords, per, by), source, ood_sources))


def _get_settings(run: EvaluationRun) -> dict[str, Any]:
    """Return the settings that the run used, which may override the guard's."""
    policy = run.job.policy
    return policy.settings.to_metadata(policy.classes) | {"per": policy.per, "precision": run.job.backend.precision_key}


def _count_outcomes(run: EvaluationRun) -> dict[str, Any]:
    """Return each outcome as a fraction of its own set, because the ratio of ID to OOD test images is arbitrary."""

    def count_masks(sample_set: SampleSet, **masks: np.ndarray) -> dict[str, Any]:
        counts = {}
        for name, mask in masks.items():
            interval = list(intervals.compute_proportion_interval(mask, sample_set.patient_ids))
            counts[name] = {
                "count": int(mask.sum()),
                "of": len(mask),
                "share": float(mask.mean()),
                "interval": interval,
            }
        return counts

    ood_counts = {}
    for name, ood_set in run.ood_sets.items():
        deferred = ood_set.get_deferral_mask()
        ood_counts[name] = count_masks(ood_set, accepted=~deferred, deferred=deferred)
    correct, deferred = run.id_set.is_correct, run.id_set.get_deferral_mask()
    id_masks = {"accepted_right": ~deferred & correct, "accepted_wrong": ~deferred & ~correct, "deferred": deferred}
    return {"known": count_masks(run.id_set, **id_masks), "unknown": ood_counts}


def _compute_id_metrics(run: EvaluationRun) -> dict[str, Any]:
    id_set, settings, patient_ids = run.id_set, run.job.policy.settings, run.id_set.patient_ids
    is_correct, is_accepted = id_set.is_correct, ~id_set.get_deferral_mask()
    p_values = id_set.get_p_values()
    is_false_alarm = p_values <= settings.false_alarm  # excludes deferrals for low confidence
    confidences = np.array([decision.confidence for decision in id_set.decisions])

    def compute_subgroup_metrics(masks: Iterable[tuple[str, np.ndarray]]) -> dict[str, Any]:
        return {
            name: {
                "images": int(mask.sum()),
                "accuracy": float(is_correct[mask].mean()),
                **compute_rate("false_alarms", is_false_alarm[mask], patient_ids[mask]),
                "deferred": float(np.mean(~is_accepted[mask])),
            }
            for name, mask in masks
            if mask.any()
        }

    def compute_accuracy_curve(sort_keys: np.ndarray) -> list[list[float]]:
        ranked = is_correct[np.argsort(sort_keys, kind="stable")]
        return [
            [round(float(coverage), 2), float(ranked[: max(1, round(coverage * len(ranked)))].mean())]
            for coverage in _COVERAGE_GRID
        ]

    if id_set.classes.multi_label:
        class_masks = zip(id_set.classes.findings, id_set.true_findings.T, strict=True)
        per_class = compute_subgroup_metrics([*class_masks, (NO_FINDING, ~id_set.true_findings.any(1))])
        label_metrics = compute_finding_metrics(id_set, run.job.policy.labeler)
    else:
        per_class = compute_subgroup_metrics(_iter_value_masks(id_set.true_labels))
        balanced_interval = intervals.compute_balanced_accuracy_interval(id_set.true_labels, is_correct, patient_ids)
        label_metrics = {
            "balanced_accuracy": float(np.mean([class_metrics["accuracy"] for class_metrics in per_class.values()])),
            "balanced_accuracy_interval": list(balanced_interval),
        }
    return {
        "detectors": run.guard.detectors,
        "false_alarm_rate": settings.false_alarm,
        "max_error": settings.max_error,
        "images": len(id_set),
        "known_errors": id_set.error_count,
        "patients": count_patients(patient_ids),
        **label_metrics,
        "accuracy": float(is_correct.mean()),
        "accuracy_when_accepted": float(is_correct[is_accepted].mean()) if is_accepted.any() else None,
        **compute_rate("error_when_accepted", ~is_correct[is_accepted], patient_ids[is_accepted]),
        "augrc": metrics.augrc(confidences, ~is_correct),
        **compute_rate("false_alarms", is_false_alarm, patient_ids),
        "mean_p_value": float(p_values.mean()),
        "per_class": per_class,
        "per_column": {
            name: compute_subgroup_metrics(_iter_value_masks(np.array([value or "(empty)" for value in values])))
            for name, values in _get_subgroup_columns(run).items()
        },
        "accuracy_by_share_accepted": compute_accuracy_curve(id_set.scores),
        "accuracy_by_share_surest": compute_accuracy_curve(-confidences),
    }


def _iter_value_masks(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    return ((value, values == value) for value in np.unique(values).tolist())


def _get_subgroup_columns(run: EvaluationRun) -> dict[str, list[str]]:
    """Return each ID sample's value in the columns of `by`, or else in the table's default subgroup columns."""
    samples = run.id_set.samples
    if requested_names := run.job.columns.kept:
        rows = [sample.decision.origin.kept_values for sample in samples]
        return {name: [row[index] for row in rows] for index, name in enumerate(requested_names)}
    names = [name for name in samples[0].item.columns if normalize_column_name(name) in _DEFAULT_SUBGROUP_COLUMNS]
    return {name: [sample.item.columns.get(name, "") for sample in samples] for name in names}


def compute_separation_metrics(id_scores: np.ndarray, ood_scores: np.ndarray) -> dict[str, float]:
    """Return the AUROC, the AUPR with each side as the positive class, and the TNR at 95% TPR."""
    return {
        "auroc": metrics.auroc(id_scores, ood_scores),
        "aupr_known": metrics.aupr_known(id_scores, ood_scores),
        "aupr_unknown": metrics.aupr_unknown(id_scores, ood_scores),
        "tnr_at_95_tpr": metrics.tnr_at_tpr(id_scores, ood_scores),
    }


def _compute_detector_metrics(run: EvaluationRun, ood_set: SampleSet, detector_index: int) -> dict[str, Any]:
    id_scores = run.id_set.compute_ranking_scores(detector_index, run.job.policy.per)
    ood_scores = ood_set.compute_ranking_scores(detector_index, run.job.policy.per)
    # Both sets are grouped at once, so that a patient who is in both has one id.
    patient_ids = np.split(group_by_patient(run.id_set.group_keys + ood_set.group_keys), [len(run.id_set)])
    return {
        **compute_separation_metrics(id_scores, ood_scores),
        "auroc_interval": list(intervals.compute_auroc_interval(id_scores, ood_scores, *patient_ids)),
        **compute_rate("deferred", ood_set.get_deferral_mask(detector_index), ood_set.patient_ids),
    }


def _compute_ood_set_metrics(run: EvaluationRun, ood_set: SampleSet) -> dict[str, Any]:
    detectors = enumerate(run.guard.detectors)
    return {
        "images": len(ood_set),
        "patients": count_patients(ood_set.patient_ids),
        "errors": ood_set.error_count,
        "detectors": {name: _compute_detector_metrics(run, ood_set, index) for index, name in detectors},
    }


def _compute_novel_class_metrics(run: EvaluationRun) -> dict[str, Any]:
    novel_set = run.ood_sets.get(NOVEL_SET_NAME)
    if novel_set is None or novel_set.source_name:  # the user's own OOD set may have this name
        return {}
    labels = [" + ".join(get_label_names(sample.item.label)) for sample in novel_set.samples]
    classes = Classes.from_labels(labels)
    class_indices, per_class = classes.encode(labels), {}
    for class_index, name in enumerate(classes.names):
        class_set = novel_set.select(class_indices == class_index)
        accepted_labels = Counter(decision.label for decision in class_set.decisions if decision.outcome == "accept")
        per_class[name] = {
            "images": len(class_set),
            **_compute_detector_metrics(run, class_set, run.job.policy.detector_index),
            "accepted_as": accepted_labels.most_common(1)[0][0] if accepted_labels else None,
        }
    return per_class
