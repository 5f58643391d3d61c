"""A benchmark's output files: means and standard deviations over seeds, and ISIC 2019 submissions."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from demur.benchmarking.protocol import BenchmarkProtocol
from demur.data.sources import DataSource
from demur.errors import DemurError
from demur.inference.job import ScoringJob
from demur.io.records import Item, normalize_name
from demur.reports.rendering import plot_score_histograms, render_page
from demur.utils.console import TextTable, format_markdown_table
from demur.utils.outputs import write_csv, write_json, write_text

_METRIC_TITLES = {
    "auroc": "AUROC",
    "tnr_at_95_tpr": "TNR at 95% TPR",
    "aupr_known": "AUPR known",
    "aupr_unknown": "AUPR unknown",
}
_GROUP_KEYS = ("task", "backbone", "recipe")
_ISIC_DIAGNOSES = ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC")
type ExperimentResult = dict[str, Any]


def write_summary(
    protocol: BenchmarkProtocol, results: list[ExperimentResult], planned_count: int, directory: Path
) -> dict[str, Any]:
    """Write results.json, results.md and report.html, and return the JSON content with the AUROC tables added."""
    summary = list(_aggregate_seeds(results))
    tables = [*_iter_metric_tables(summary), *_iter_curve_tables(results)]
    published = [
        (f"Published, not measured here: {table.title}", [list(map(str, row)) for row in table.rows])
        for table in protocol.published
    ]
    note = f"{len(results)} of {planned_count} runs. Figures are percent: the mean ± the standard deviation over seeds."
    content = {"protocol": protocol.name, "planned_runs": planned_count, "summary": summary, "runs": results}
    write_json(directory / "results.json", content)
    sections = [f"# {protocol.name}", protocol.description.strip(), note]
    sections += [f"## {title}\n\n{format_markdown_table(rows)}" for title, rows in published + tables]
    write_text(directory / "results.md", "\n\n".join(sections) + "\n")
    plots = _plot_histograms(results)
    html = render_page(
        "benchmark.html", protocol=protocol, note=note, tables=tables, published=published, histograms=plots
    )
    write_text(directory / "report.html", html)
    auroc_tables = [(title, rows) for title, rows in tables if title.endswith("AUROC")]
    return content | {"folder": str(directory), "tables": auroc_tables}


def write_submission(job: ScoringJob, items: list[Item], path: Path) -> None:
    """Write an ISIC 2019 submission: class probabilities, and as UNK the OOD score min-max scaled over `items`."""
    decisions = list(job.iter_decisions(DataSource(items)))
    if failures := [decision for decision in decisions if decision.outcome == "error"]:
        raise DemurError(f"a submission must cover every image; {failures[0].origin.path}: {failures[0].reason}")
    scores = np.array([decision.prediction.score for decision in decisions])
    scaled_scores = (scores - scores.min()) / (np.ptp(scores) or 1)
    classes = [normalize_name(name).upper() for name in job.policy.classes.names]
    rows = (
        dict.fromkeys(_ISIC_DIAGNOSES, 0.0)
        | dict(zip(classes, decision.prediction.probabilities, strict=True))
        | {"image": Path(decision.origin.path).stem, "UNK": score}
        for decision, score in zip(decisions, scaled_scores.tolist(), strict=True)
    )
    write_csv(path, ["image", *_ISIC_DIAGNOSES, "UNK"], rows)


def _compute_mean_std(values: list[float]) -> dict[str, float]:
    return {"mean": float(np.mean(values)), "std": float(np.std(values, ddof=1)) if len(values) > 1 else 0.0}


def _add_group_means(values: dict[str, float]) -> dict[str, float]:
    """Return the values by OOD set, preceded by the mean of each group of sets that are named `group/name`."""
    groups = defaultdict(list)
    for name, value in values.items():
        if "/" in name:
            groups[name.partition("/")[0]].append(value)
    return {name: float(np.mean(members)) for name, members in (groups | values).items()}


def _aggregate_seeds(results: list[ExperimentResult]) -> Iterator[dict[str, Any]]:
    """Yield the summary entry of each task, backbone, recipe and detector."""
    groups = defaultdict(list)
    for result in results:
        groups[tuple(result[key] for key in _GROUP_KEYS)].append(result)
    for group_key, members in groups.items():
        evaluations = [result["evaluation"] for result in members]
        seed_sets = [evaluation["unknown"] for evaluation in evaluations]  # the OOD sets of each seed
        entry = dict(zip(_GROUP_KEYS, group_key, strict=True)) | {"seeds": [result["seed"] for result in members]}
        for metric in ("balanced_accuracy", "false_alarms"):
            entry[metric] = _compute_mean_std([evaluation[metric] for evaluation in evaluations])
        entry["balanced_accuracy_on"] = {
            name: _compute_mean_std([ood_sets[name]["balanced_accuracy"] for ood_sets in seed_sets])
            for name, ood_set in seed_sets[0].items()
            if "balanced_accuracy" in ood_set
        }
        for detector in next(iter(seed_sets[0].values()), evaluations[0])["detectors"]:
            by_set: dict[str, dict[str, Any]] = defaultdict(dict)
            for metric in _METRIC_TITLES:
                by_seed = [
                    _add_group_means({name: ood_set["detectors"][detector][metric] for name, ood_set in sets.items()})
                    for sets in seed_sets
                ]
                for name in by_seed[0]:
                    by_set[name][metric] = _compute_mean_std([values[name] for values in by_seed])
            yield entry | {"detector": detector, "decides": detector == members[0]["deciding"], "unknown": dict(by_set)}


def _iter_metric_tables(summary: list[dict[str, Any]]) -> Iterator[tuple[str, TextTable]]:
    """Yield a title and a table for each task and metric."""
    for task in dict.fromkeys(entry["task"] for entry in summary):
        entries = [entry for entry in summary if entry["task"] == task]
        set_names, shifted_names = list(entries[0]["unknown"]), list(entries[0]["balanced_accuracy_on"])
        for metric, title in _METRIC_TITLES.items():
            rows = [["Backbone", "Recipe", "Detector", "Seeds", *set_names]]
            if metric == "auroc":
                rows[0] += ["Balanced accuracy", *(f"on {name}" for name in shifted_names), "False alarms"]
            for entry in entries:
                values = [entry["unknown"][name][metric] for name in set_names]
                if metric == "auroc":
                    values += [entry["balanced_accuracy"], *entry["balanced_accuracy_on"].values()]
                    values.append(entry["false_alarms"] if entry["decides"] else None)
                cells = [_format_mean_std(value, len(entry["seeds"])) if value else "" for value in values]
                rows.append([entry["backbone"], entry["recipe"], entry["detector"], str(len(entry["seeds"])), *cells])
            yield f"{task}: {title}", rows


def _iter_curve_tables(results: list[ExperimentResult]) -> Iterator[tuple[str, TextTable]]:
    """Yield each task's AUROC during training, with a row per recipe and OOD set or group, and a column per epoch."""
    curves: dict[str, dict[tuple[str, ...], dict[str, list[float]]]] = defaultdict(dict)
    for result in results:
        for epoch, aurocs in result["curve"].items():
            for name, auroc in _add_group_means(aurocs).items():
                if "/" not in name:
                    row_key = result["backbone"], result["recipe"], name
                    curves[result["task"]].setdefault(row_key, defaultdict(list))[epoch].append(auroc)
    for task, task_curves in curves.items():
        epochs = sorted({epoch for curve in task_curves.values() for epoch in curve}, key=int)
        rows = [["Backbone", "Recipe", "Set", *epochs]]
        for key, curve in task_curves.items():
            cells = {epoch: _format_mean_std(_compute_mean_std(values), len(values)) for epoch, values in curve.items()}
            rows.append([*key, *(cells.get(epoch, "") for epoch in epochs)])
        yield f"{task}: the energy's AUROC after each epoch", rows


def _format_mean_std(value: dict[str, float], seed_count: int) -> str:
    return f"{100 * value['mean']:.1f}" + (f" ± {100 * value['std']:.1f}" if seed_count > 1 else "")


def _plot_histograms(results: list[ExperimentResult]) -> dict[str, list[tuple[str, str]]]:
    """Return, for each task and backbone, each recipe's name and the score histogram of its first seed."""
    plots: dict[str, dict[str, str]] = defaultdict(dict)
    for result in results:
        by_recipe = plots[f"{result['task']}, {result['backbone']}"]
        if result["recipe"] not in by_recipe:
            groups: dict[str, list[float]] = defaultdict(list)
            for name, quantiles in result["score_quantiles"].items():
                groups[name.partition("/")[0]] += quantiles
            series = [(name, np.array(scores)) for name, scores in groups.items()]
            by_recipe[result["recipe"]] = plot_score_histograms(series, f"{result['deciding']} score")
    return {title: list(by_recipe.items()) for title, by_recipe in plots.items()}
