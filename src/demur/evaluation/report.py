"""An evaluation's metrics as a terminal summary and as a self-contained HTML report, which share their tables."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from demur.calibration.summary import ERROR_BOUND_SCOPE
from demur.data.classes import NO_FINDING, join_findings
from demur.evaluation.run import EvaluationRun, SampleSet, ScoredSample
from demur.inference.job import ScoringJob
from demur.io.reader import read_frames
from demur.io.records import Label
from demur.reports import rendering
from demur.reports.names import shorten_paths
from demur.reports.settings import build_settings_table
from demur.saliency import LEGEND_LABELS, format_legend_gradient, render_saliency_map
from demur.utils.console import TextTable, format_percent, format_rate, format_text_table
from demur.utils.outputs import encode_data_uri

_SAMPLES_PER_GALLERY = 6
_SALIENCY_LONG_SIDE = 224
_FINDINGS_NOTE = "Elsewhere, an image counts as right only if no finding is missed and none is added."

type _Metrics = Mapping[str, Any]


class _OutcomeRow(NamedTuple):
    title: str
    css_class: Literal["good", "bad", "deferred"]
    counts: _Metrics

    @property
    def count_text(self) -> str:
        lower, upper = (round(self.counts["of"] * bound) for bound in self.counts["interval"])
        return f"{self.counts['count']} ({lower}–{upper})"

    @property
    def percent_text(self) -> str:
        return format_rate(self.counts["share"], self.counts["interval"])


class _Gallery(NamedTuple):
    title: str
    note: str
    samples: list[ScoredSample]
    with_saliency: bool = True


def format_summary(metrics: _Metrics) -> str:
    """Return the text that `demur evaluate` prints."""
    outcome_rows = [
        ["" if index else set_title, row.title, row.count_text, row.percent_text]
        for set_title, rows in _build_outcome_rows(metrics).items()
        for index, row in enumerate(rows)
    ]
    paragraphs = [
        f"Guard {metrics['guard']}, {_format_run_settings(metrics['settings'])}. Brackets hold 95% intervals.",
        format_text_table([["Of", "What happens", "Images", "Rate"], *outcome_rows], 2),
        f"{_format_selective_risk(metrics)}\n"
        f"AUGRC: {_format_prose_metric(metrics, 'augrc')}\n"
        f"Balanced accuracy: {_format_prose_metric(metrics, 'balanced_accuracy')}\n"
        f"{_format_false_alarms(metrics)}",
        f"{format_text_table(_build_finding_table(metrics))}\n{_FINDINGS_NOTE}" if "per_finding" in metrics else "",
        *map(format_text_table, _build_subgroup_tables(metrics)),
        format_text_table(_build_detection_table(metrics), 2) if metrics["unknown"] else "",
        format_text_table(_build_novel_class_table(metrics), 2) if metrics["per_novel_class"] else "",
        _format_error_counts(metrics),
    ]
    return "\n\n".join(filter(None, paragraphs))


def render_evaluation_report(
    metrics: _Metrics, run: EvaluationRun, show_images: bool, show_paths: bool, title: str
) -> str:
    """Return the report as HTML, with its charts and example images embedded as data URIs."""
    backend = run.job.backend
    show_images = show_images and backend.preprocessing.form != "vector"
    accuracy_curves = {
        "most confident first": metrics["accuracy_by_share_surest"],
        "most familiar first": metrics["accuracy_by_share_accepted"],
    }
    coverage = 1 - metrics["outcomes"]["known"]["deferred"]["share"]
    sample_sets = run.id_set, *run.ood_sets.values()
    names_by_path = shorten_paths(decision.origin.path for samples in sample_sets for decision in samples.decisions)
    return rendering.render_page(
        "evaluation.html",
        metrics=metrics,
        title=title,
        data_name=run.data_name if show_paths else "",
        format_metric=_format_prose_metric,
        format_label=_format_label,
        false_alarms_text=_format_false_alarms(metrics),
        finding_table=_build_finding_table(metrics) if "per_finding" in metrics else None,
        findings_note=_FINDINGS_NOTE,
        error_counts_text=_format_error_counts(metrics),
        selective_risk_text=_format_selective_risk(metrics),
        outcome_rows=_build_outcome_rows(metrics),
        subgroup_tables=_build_subgroup_tables(metrics),
        detection_table=_build_detection_table(metrics),
        novel_class_table=_build_novel_class_table(metrics),
        settings_table=[
            *build_settings_table(run.guard.info() | metrics["settings"]),
            ["One decision for each", metrics["settings"]["per"]],
        ],
        primary_detector=run.guard.detectors[run.job.policy.detector_index],
        detector_charts={name: _plot_detector(run, index) for index, name in enumerate(run.guard.detectors)},
        accuracy_chart=rendering.plot_accuracy_curves(accuracy_curves, coverage, metrics["accuracy_when_accepted"]),
        galleries=[gallery for gallery in _iter_galleries(run) if gallery.samples and (show_images or show_paths)],
        encode_images=partial(_encode_sample_images, run.job) if show_images else lambda *_: [],
        format_name=lambda sample: _format_sample_name(sample, names_by_path) if show_paths else "",
        legend_gradient=format_legend_gradient() if show_images and backend.supports_saliency else None,
        legend_labels=LEGEND_LABELS,
    )


def _format_metric(metrics: _Metrics, name: str) -> str:
    """Return the metric `name`, with its confidence interval if it has one, for a column that is headed (%)."""
    return format_percent(metrics[name], metrics.get(f"{name}_interval"))


def _format_prose_metric(metrics: _Metrics, name: str) -> str:
    value, interval = metrics[name], metrics.get(f"{name}_interval")
    return format_rate(value, interval) if interval or value is None else f"{value:.1%}"


def _add_percent_units(*titles: str) -> list[str]:
    return [f"{title} (%)" for title in titles]


def _format_label(label: Label) -> str:
    return join_findings(label) or NO_FINDING


def _format_run_settings(settings: _Metrics) -> str:
    return f"in {settings['precision']}, with one decision for each {settings['per']}"


def _format_false_alarms(metrics: _Metrics) -> str:
    scope = " in each class" if metrics["settings"]["per_class"] else ""
    set_rate = format_rate(metrics["false_alarm_rate"])
    return f"False alarms: {_format_prose_metric(metrics, 'false_alarms')}, at a set rate of {set_rate}{scope}"


def _format_selective_risk(metrics: _Metrics) -> str:
    text = f"Wrong among the accepted known images: {_format_prose_metric(metrics, 'error_when_accepted')}"
    if metrics["max_error"] == 1:
        return f"{text}, with no bound set"
    return f"{text}, at a bound of {format_rate(metrics['max_error'])} {ERROR_BOUND_SCOPE}"


def _format_error_counts(metrics: _Metrics) -> str:
    """Return a sentence that counts each set's images that could not be scored, or "" if there are none."""
    counts = {"known": metrics["known_errors"]}
    counts |= {f"of the set {name}": set_metrics["errors"] for name, set_metrics in metrics["unknown"].items()}
    counts["in no set"] = metrics["errors"] - sum(counts.values())
    text = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"Images that could not be scored, and are in no figure: {text}." if text else ""


def _build_outcome_rows(metrics: _Metrics) -> dict[str, list[_OutcomeRow]]:
    id_counts = metrics["outcomes"]["known"]
    rows_by_set = {
        f"{metrics['images']} known images": [
            _OutcomeRow("accepted and right", "good", id_counts["accepted_right"]),
            _OutcomeRow("accepted and wrong", "bad", id_counts["accepted_wrong"]),
            _OutcomeRow("deferred", "deferred", id_counts["deferred"]),
        ]
    }
    for name, ood_counts in metrics["outcomes"]["unknown"].items():
        rows_by_set[f"{ood_counts['accepted']['of']} unknown images: {name}"] = [
            _OutcomeRow("accepted though unknown", "bad", ood_counts["accepted"]),
            _OutcomeRow("deferred", "deferred", ood_counts["deferred"]),
        ]
    return rows_by_set


def _build_subgroup_tables(metrics: _Metrics) -> list[TextTable]:
    """Return the per-class table, followed by one table for each subgroup column."""
    return [
        [[title, "Images", *_add_percent_units("Accuracy", "False alarms")]]
        + [
            [value, str(subgroup["images"]), *(_format_metric(subgroup, key) for key in ("accuracy", "false_alarms"))]
            for value, subgroup in subgroups.items()
        ]
        for title, subgroups in [("Class", metrics["per_class"]), *metrics["per_column"].items()]
    ]


def _build_finding_table(metrics: _Metrics) -> TextTable:
    keys = ("auroc", "sensitivity", "specificity", "sensitivity_when_accepted")
    titles = _add_percent_units("AUROC", "Sensitivity", "Specificity", "Sensitivity if accepted")
    return [["Finding", "Threshold", "Positives", *titles]] + [
        [name, f"{finding['threshold']:g}", str(finding["positives"]), *(_format_metric(finding, key) for key in keys)]
        for name, finding in metrics["per_finding"].items()
    ]


def _build_detection_table(metrics: _Metrics) -> TextTable:
    keys = ("auroc", "aupr_known", "aupr_unknown", "tnr_at_95_tpr", "deferred")
    titles = _add_percent_units("AUROC", "AUPR known", "AUPR unknown", "TNR at 95% TPR", "Deferred")
    return [["Unknown set", "Detector", "Images", *titles]] + [
        [set_name, detector, str(set_metrics["images"]), *(_format_metric(detector_metrics, key) for key in keys)]
        for set_name, set_metrics in metrics["unknown"].items()
        for detector, detector_metrics in set_metrics["detectors"].items()
    ]


def _build_novel_class_table(metrics: _Metrics) -> TextTable:
    rows = [["Novel class", "Mostly accepted as", "Images", *_add_percent_units("AUROC", "Deferred")]]
    for name, class_metrics in metrics["per_novel_class"].items():
        rates = (_format_metric(class_metrics, key) for key in ("auroc", "deferred"))
        label = class_metrics["accepted_as"]
        rows.append([name, "–" if label is None else _format_label(label), str(class_metrics["images"]), *rates])
    return rows


def _plot_detector(run: EvaluationRun, detector_index: int) -> tuple[str, str | None]:
    """Return a detector's score histograms and, if there are OOD sets, its ROC curves."""
    policy, label = run.job.policy, f"{run.guard.detectors[detector_index]} score"
    id_scores = run.id_set.get_scores(detector_index)
    ood_scores = {name: ood_set.get_scores(detector_index) for name, ood_set in run.ood_sets.items()}
    threshold = policy.threshold if detector_index == policy.detector_index and not policy.settings.per_class else None
    histograms = rendering.plot_score_histograms([("known", id_scores), *ood_scores.items()], label, threshold)
    return histograms, rendering.plot_roc_curves(id_scores, ood_scores) if ood_scores else None


def _iter_galleries(run: EvaluationRun) -> Iterator[_Gallery]:
    def select_by_score(sample_set: SampleSet, descending: bool = False) -> list[ScoredSample]:
        order = np.argsort(sample_set.scores, kind="stable")[:: -1 if descending else 1]
        return [sample_set.samples[index] for index in order[:_SAMPLES_PER_GALLERY]]

    for name, ood_set in run.ood_sets.items():
        missed = select_by_score(ood_set.select(~ood_set.get_deferral_mask()))
        yield _Gallery(f"Hardest misses: {name}", "Unknown images that were accepted, the most familiar first.", missed)
    id_set, note = run.id_set, "Known images that were misclassified, the most familiar first."
    misclassified = id_set.select(~id_set.is_correct & ~id_set.get_deferral_mask())
    yield _Gallery(
        f"Accepted with the wrong {'findings' if id_set.classes.multi_label else 'class'}",
        note,
        select_by_score(misclassified),
    )
    highest, lowest = select_by_score(id_set, descending=True), select_by_score(id_set)
    yield _Gallery("Least familiar known images", "The likeliest false alarms.", highest)
    yield _Gallery("Most familiar known images", "What the guard takes as typical.", lowest, with_saliency=False)


def _encode_sample_images(job: ScoringJob, sample: ScoredSample, with_saliency: bool) -> list[str]:
    """Return data URIs of the sample's frame and its saliency map, or none if the frame cannot be decoded again."""
    item, preprocessing = sample.item, job.backend.preprocessing
    if item.source is None:
        return []
    frames = read_frames(item, preprocessing)
    frame = next((frame for frame in frames if frame.index == sample.decision.origin.frame_index), None)
    if frame is None or frame.pixels is None:
        return []
    images = [preprocessing.to_display_image(frame.pixels)]
    if with_saliency and job.backend.supports_saliency:
        images.append(render_saliency_map(job, frame.pixels, sample.decision.prediction, _SALIENCY_LONG_SIDE))
    return [encode_data_uri(rendering.encode_image(image, "JPEG"), "jpeg") for image in images]


def _format_sample_name(sample: ScoredSample, names_by_path: Mapping[str, str]) -> str:
    row, origin = sample.item.row, sample.decision.origin
    name = names_by_path[origin.path] + (f" #{row}" if row else "")
    return f"{name}, frame {origin.frame_index - row + 1} of {sample.frame_count}" if sample.frame_count > 1 else name
