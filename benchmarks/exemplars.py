"""What `learn --unknown` of one held-out class gains for that class, and costs the other held-out classes."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

import demur
from benchmarks.broad_task import BroadTask
from benchmarks.common import DataDirectory, Metrics, average_metrics, get_work_directory, print_table
from demur.benchmarking.datasets import DatasetCatalog
from demur.benchmarking.protocol import read_protocol
from demur.benchmarking.runner import ExperimentRunner
from demur.data.sources import DataSource
from demur.serialization.migrations.exemplars_v2 import ExemplarScorerV2
from demur.utils.console import format_percent

DEFAULT_PROTOCOL = Path(__file__).with_name("protocols") / "exemplars.toml"
EXEMPLAR_COUNT = 20


def _compute_deferral_rates(task: BroadTask, guard: demur.Guard) -> dict[str | None, float]:
    """Return the deferral rate of each held-out class, and under None that of the ID images."""
    is_deferred, labels = task.novel_images.rescore(guard)[1], task.novel_images.labels
    rates = {label: float(is_deferred[labels == label].mean()) for label in np.unique(labels)}
    return rates | {None: float(task.id_images.rescore(guard)[1].mean())}


def _measure_pairs(task: BroadTask) -> Iterator[tuple[str, str, Metrics]]:
    """Yield the metrics of each learned class with each other class. "One test" is the scorer of guard format 2."""
    rng, classes = task.create_rng(), task.experiment.task.hold_out
    before = _compute_deferral_rates(task, task.guard)
    for label in classes:
        exemplars = DataSource(task.sample_exemplars(label, EXEMPLAR_COUNT, rng)[0])
        after = _compute_deferral_rates(task, task.guard.learn(unknown=exemplars))
        with patch("demur.incremental.update.ExemplarScorer", ExemplarScorerV2):
            one_test = _compute_deferral_rates(task, task.guard.learn(unknown=exemplars))
        for other in (name for name in classes if name != label):
            metrics = {"Learned: before": before[label], "after": after[label], "after, one test": one_test[label]}
            metrics |= {"Other: before": before[other], "kept": after[other] / before[other]}
            metrics |= {"kept, one test": one_test[other] / before[other], "False alarms": after[None]}
            yield label, other, metrics


def run_exemplars(data: DataDirectory, protocol: Path = DEFAULT_PROTOCOL) -> None:
    """Learn 20 training images of each held-out class in turn, and count the deferred test images of all of them."""
    runner = ExperimentRunner(DatasetCatalog(read_protocol(protocol), data), get_work_directory(), {})
    results = defaultdict(list)
    for experiment in runner.catalog.protocol.iter_experiments():
        for label, other, metrics in _measure_pairs(BroadTask(runner, experiment)):
            results[experiment.backbone, label, other].append(metrics)
    rows = []
    for key, by_seed in results.items():
        means = average_metrics(by_seed) | {"Lowest kept": min(metrics["kept"] for metrics in by_seed)}
        rows.append([*key, *map(format_percent, means.values())])
    print_table("Deferred images in percent, as means of the seeds", [["Backbone", "Learned", "Other", *means], *rows])
