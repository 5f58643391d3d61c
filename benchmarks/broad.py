"""The broad benchmark: leave-classes-out OOD detection on single images, on batches, and after reviews."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.broad_embeddings import measure_embedding_guard, measure_pytorch_ood
from benchmarks.broad_task import BroadTask, ScoredImages
from benchmarks.common import DataDirectory, Metrics, average_metrics, print_table
from demur.benchmarking.datasets import DatasetCatalog
from demur.benchmarking.protocol import read_protocol
from demur.benchmarking.runner import ExperimentRunner
from demur.data.sources import DataSource
from demur.detectors.fusion import FusionComponents
from demur.discovery.search import JointScores, score_jointly, select_discoveries
from demur.errors import check_choice
from demur.guard import get_predictor, get_replay_dataset
from demur.metrics import auroc, balanced_accuracy
from demur.utils.console import format_percent

DEFAULT_PROTOCOL = Path(__file__).with_name("protocols") / "broad.toml"
WEIGHT_FACTORS = (0, 0.5, 1, 1.5, 2)
ID_IMAGES_PER_BATCH, BATCH_COUNT, FALSE_DISCOVERY_RATE = 100, 8, 0.1
LABEL_SHIFT_CONCENTRATION = 0.3  # of a Dirichlet prior, under which one or two classes dominate most batches
REVIEW_ROUNDS = 10
# Each review round refits the guard, so the rounds run on one task per dataset.
REVIEW_ROUND_TASKS = ("blood basophil+monocyte", "skin mel", "colon tumor", "fundus cataract")
# The (section, metric) pairs that are also shown for each task.
TASK_METRICS = (
    ("single", "novel AUROC"),
    ("single", "novel deferred"),
    ("discover", "15 novel: AUROC"),
    ("learn", "20 examples: AUROC"),
)


def _compute_components(task: BroadTask) -> list[FusionComponents]:
    """Return the components of `fusion` for the ID test images and for the novel ones."""
    state = task.guard.state
    return [
        state.detectors["fusion"].compute_components(
            state.classifier.heads({"pooled_features": images.pooled_features})
        )
        for images in (task.id_images, task.novel_images)
    ]


def measure_single_images(task: BroadTask) -> Metrics:
    """Return the detection metrics for independent images, and an ablation of each component of `fusion`."""
    id_scores, is_false_alarm = task.id_images.rescore(task.guard)
    predicted = [task.guard.classes[prediction.predicted_class] for prediction in task.id_images.predictions]
    metrics = {
        "false alarms": is_false_alarm.mean(),
        "balanced accuracy": balanced_accuracy(task.id_images.labels, predicted),
    }
    for name, images in {"novel": task.novel_images, **task.shifted_images}.items():
        scores, is_deferred = images.rescore(task.guard)
        metrics |= {f"{name} AUROC": auroc(id_scores, scores), f"{name} deferred": is_deferred.mean()}
    novel_scores = task.novel_images.rescore(task.guard)[0]
    metrics["novel deferred at exactly 5%"] = np.mean(novel_scores > np.quantile(id_scores, 0.95))
    fusion, component_sets = task.guard.state.detectors["fusion"], _compute_components(task)
    for name in FusionComponents._fields:
        neutral_value = -torch.inf if name == "acquisition_score" else 0
        ablated = (
            components._replace(**{name: torch.full_like(components.acquisition_score, neutral_value)})
            for components in component_sets
        )
        metrics[f"novel AUROC without {name}"] = auroc(*map(fusion.combine_components, ablated))
    return {name: float(value) for name, value in metrics.items()}


def measure_weight_grid(task: BroadTask) -> Metrics:
    """Return the novel-class AUROC with two of `fusion`'s weights at multiples of their defaults, for seed 0."""
    if task.experiment.seed:
        return {}
    fusion, component_sets, metrics = task.guard.state.detectors["fusion"], _compute_components(task), {}
    for prototype_factor, norm_factor in product(WEIGHT_FACTORS, repeat=2):
        weighted = (
            components._replace(
                prototype_score=prototype_factor * components.prototype_score,
                whitened_norm_score=norm_factor * components.whitened_norm_score,
            )
            for components in component_sets
        )
        metrics[f"{prototype_factor}, {norm_factor}"] = auroc(*map(fusion.combine_components, weighted))
    return metrics


def _cross_validate_weights(grids: dict[str, Metrics]) -> dict[str, Metrics]:
    """Return each dataset's AUROC with the default weights and with those that are best on the other datasets."""
    results = {}
    for dataset, grid in grids.items():
        other_means = average_metrics(other_grid for name, other_grid in grids.items() if name != dataset)
        best_factors = max(other_means, key=other_means.get)
        results[dataset] = {"default weights": grid["1, 1"], "tuned on the other datasets": grid[best_factors]}
    return results


def _sample_images(images: ScoredImages, count: int, rng: np.random.Generator) -> ScoredImages:
    return images[rng.choice(len(images), count, replace=False)]


def _sample_with_label_shift(images: ScoredImages, rng: np.random.Generator) -> ScoredImages:
    """Return a batch with random class proportions, which is smaller if a class has too few images."""
    classes = np.unique(images.labels)
    counts = rng.multinomial(ID_IMAGES_PER_BATCH, rng.dirichlet(np.full(len(classes), LABEL_SHIFT_CONCENTRATION)))
    members = (rng.permutation(np.flatnonzero(images.labels == label)) for label in classes)
    return images[np.concatenate([indices[:count] for indices, count in zip(members, counts, strict=True)])]


def _score_batch(task: BroadTask, batch: ScoredImages) -> JointScores:
    table = get_predictor(task.guard).create_job().policy.table
    return score_jointly(get_replay_dataset(task.guard), table, batch.predictions, batch.patients)


def _measure_mixed_batch(task: BroadTask, novel_count: int, rng: np.random.Generator) -> Metrics:
    batch = _sample_images(task.id_images, ID_IMAGES_PER_BATCH, rng)
    batch += _sample_images(task.novel_images, novel_count, rng)
    is_novel = np.arange(len(batch)) >= ID_IMAGES_PER_BATCH
    joint_scores, p_values, _ = _score_batch(task, batch)
    is_discovery = select_discoveries(p_values, FALSE_DISCOVERY_RATE)
    single_scores = np.array([prediction.score for prediction in batch.predictions])
    metrics = {
        "AUROC": auroc(joint_scores[~is_novel], joint_scores[is_novel]),
        "single-image AUROC": auroc(single_scores[~is_novel], single_scores[is_novel]),
        "discovered": is_discovery[is_novel].mean(),
        "false discoveries": is_discovery[~is_novel].sum() / max(1, is_discovery.sum()),
    }
    return {f"{novel_count} novel: {name}": value for name, value in metrics.items()}


def measure_discovery(task: BroadTask) -> Metrics:
    """Return the metrics of `discover` on batches with 15 or 5 novel images, and on batches of ID images only."""
    rng = task.create_rng()
    results = [_measure_mixed_batch(task, count, rng) for count in (15, 5) for _ in range(BATCH_COUNT)]
    for _ in range(BATCH_COUNT):
        batches = {
            "ID batch: any discovery": _sample_images(task.id_images, ID_IMAGES_PER_BATCH, rng),
            "ID batch with label shift: any discovery": _sample_with_label_shift(task.id_images, rng),
        }
        for name, batch in batches.items():
            results.append({name: select_discoveries(_score_batch(task, batch).p_values, FALSE_DISCOVERY_RATE).any()})
    return average_metrics(results)


def _measure_exemplars(task: BroadTask, label: str, count: int, rng: np.random.Generator) -> Metrics:
    exemplars, test_images = task.sample_exemplars(label, count, rng)
    updated_guard = task.guard.learn(unknown=DataSource(exemplars))
    initial_id_scores = task.id_images.rescore(task.guard)[0]
    id_scores, is_false_alarm = task.id_images.rescore(updated_guard)
    scores, is_deferred = test_images.rescore(updated_guard)
    metrics = {"AUROC": auroc(id_scores, scores), "deferred": is_deferred.mean(), "false alarms": is_false_alarm.mean()}
    other_sets = {"other novel class": task.novel_images[task.novel_images.labels != label], **task.shifted_images}
    for name, images in other_sets.items():
        if images:
            initial_auroc = auroc(initial_id_scores, images.rescore(task.guard)[0])
            metrics[f"change on {name}"] = auroc(id_scores, images.rescore(updated_guard)[0]) - initial_auroc
    return {f"{count} examples: {name}": value for name, value in metrics.items()}


def measure_few_shot(task: BroadTask) -> Metrics:
    """Return the metrics after `learn` has seen 5 or 20 exemplars of one novel class."""
    rng, settings = task.create_rng(), product(task.experiment.task.hold_out, (5, 20))
    return average_metrics(_measure_exemplars(task, label, count, rng) for label, count in settings)


def measure_review_rounds(task: BroadTask) -> Metrics:
    """Return the metrics before and after ten rounds in which every deferred image is reviewed, for seed 0.

    Half of the test patients arrive in the ten batches, and the other half are held out for measurement.
    """
    if task.experiment.task.name not in REVIEW_ROUND_TASKS or task.experiment.seed:
        return {}
    images, guard = task.id_images + task.novel_images, task.guard
    rounds = task.create_rng().permutation(images.patients.max() + 1)[images.patients] % (2 * REVIEW_ROUNDS)
    for round_index in range(REVIEW_ROUNDS):
        batch = images[rounds == round_index]
        deferred = [replace(item, split=None) for item in batch[batch.rescore(guard)[1]].items]
        id_items = [item for item in deferred if item.label in guard.classes]
        novel_items = [item for item in deferred if item.label not in guard.classes]
        if deferred:
            guard = guard.learn(*(DataSource(items) if items else None for items in (id_items, novel_items)))
    is_held_out, metrics = rounds >= REVIEW_ROUNDS, {}
    is_novel = np.isin(images.labels, task.experiment.task.hold_out)[is_held_out]
    for stage, stage_guard in (("before", task.guard), ("after", guard)):
        scores, is_deferred = (values[is_held_out] for values in images.rescore(stage_guard))
        metrics[f"false alarms {stage}"] = float(is_deferred[~is_novel].mean())
        metrics[f"novel AUROC {stage}"] = auroc(scores[~is_novel], scores[is_novel])
    return metrics


SECTIONS: dict[str, Callable[[BroadTask], Metrics]] = {
    "single": measure_single_images,
    "weights": measure_weight_grid,
    "discover": measure_discovery,
    "learn": measure_few_shot,
    "rounds": measure_review_rounds,
    "pytorch-ood": measure_pytorch_ood,
    "embeddings": measure_embedding_guard,
}
type SectionResults = dict[str, Metrics]


def _average_section(results: list[SectionResults], section: str) -> Metrics:
    return average_metrics(result.get(section, {}) for result in results)


def _print_results(by_dataset: dict[str, list[SectionResults]], by_task: dict[str, list[SectionResults]]) -> None:
    """Print each section's means over the tasks and seeds of a dataset, with their macro-average as "broad"."""
    for section in SECTIONS:
        columns = {dataset: _average_section(results, section) for dataset, results in by_dataset.items()}
        if not any(columns.values()):
            continue
        if section == "weights":
            columns = _cross_validate_weights(columns)
        columns["broad"] = average_metrics(columns.values())
        rows = [[name, *(format_percent(column.get(name)) for column in columns.values())] for name in columns["broad"]]
        print_table(f"Section {section}, in percent", [["", *columns], *rows])
    rows = [
        [task, *(format_percent(_average_section(results, section).get(name)) for section, name in TASK_METRICS)]
        for task, results in by_task.items()
    ]
    print_table("By task, in percent", [["Task", *(name for _, name in TASK_METRICS)], *rows])


def run_broad(
    data: DataDirectory,
    output: Annotated[Path, typer.Option(help="Finished sections are saved here and reused.")] = Path("results/broad"),
    seeds: str = "0,1,2",
    only: Annotated[str, typer.Option(help="The sections to measure.")] = ",".join(SECTIONS),
    protocol: Path = DEFAULT_PROTOCOL,
) -> None:
    """Hold out each class or pair of classes in turn, in four imaging modalities."""
    sections = only.split(",")
    for section in sections:
        check_choice("--only", section, SECTIONS)
    output.mkdir(parents=True, exist_ok=True)
    runner = ExperimentRunner(DatasetCatalog(read_protocol(protocol), data), output, {})
    by_dataset, by_task = defaultdict(list), defaultdict(list)
    for experiment in runner.catalog.protocol.iter_experiments():
        if str(experiment.seed) not in seeds.split(","):
            continue
        task, path = BroadTask(runner, experiment), output / f"{experiment.task.name} seed {experiment.seed}.json"
        result = json.loads(path.read_text()) if path.exists() else {}
        result |= {section: SECTIONS[section](task) for section in sections if section not in result}
        path.write_text(json.dumps(result))
        by_dataset[experiment.task.known].append(result)
        by_task[experiment.task.name].append(result)
    _print_results(by_dataset, by_task)
