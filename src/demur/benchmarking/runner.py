"""`benchmark`: running a protocol's experiments one at a time, and resuming after an interruption."""

import json
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np
import torch
from torch import Tensor

from demur.benchmarking.caching import FINGERPRINT_LENGTH, ExperimentFingerprinter, PooledFeatureCache
from demur.benchmarking.datasets import DatasetCatalog
from demur.benchmarking.protocol import Experiment, build_fit_options, needs_training, read_protocol
from demur.benchmarking.results import ExperimentResult, write_submission, write_summary
from demur.calibration.feature_store import ExtractorRunner
from demur.data.decoding import DecodedImages, decode_frames, iter_batches
from demur.data.sources import DataSource
from demur.data.splits import SplitMode
from demur.detectors.base import compute_energy
from demur.detectors.detector_set import DetectorSession
from demur.detectors.fitting import FitSpec, fit_untuned, make_tuning_data
from demur.detectors.perturbation import GridSearchDetector
from demur.detectors.registry import DETECTORS
from demur.errors import DemurError, format_option
from demur.evaluation.evaluate import compute_separation_metrics, evaluate
from demur.evaluation.run import NOVEL_SET_NAME, EvaluationRun, SampleSet
from demur.fitting.assemble import extract_features
from demur.fitting.fit import fit_backbone
from demur.fitting.options import FitOptions
from demur.fitting.prepare import load_training_data, prepare_data
from demur.guard import Guard
from demur.io.preprocessing import Preprocessing
from demur.io.records import Item
from demur.metrics import auroc, balanced_accuracy
from demur.models.registry import open_extractor
from demur.models.runtime import TorchRuntime
from demur.models.torch.extractor import TorchExtractor
from demur.options import FilePath, Names, RuntimeKeywords, build_options, check_keywords, parse_names
from demur.training.recipes import TrainingObjective
from demur.training.train import build_training_options, open_tta_extractor, train_network
from demur.utils import distributed
from demur.utils.console import logger, track_progress
from demur.utils.outputs import lock_output, make_directory, write_json

_CURVE_BATCH_SIZE = 128
_QUANTILES = np.linspace(0, 1, 200)


@check_keywords
def benchmark(
    protocol: FilePath,
    *,
    data: FilePath | None = None,
    output: FilePath | None = None,
    only: Names = None,
    epochs: int | None = None,
    download: bool = True,
    **runtime: Unpack[RuntimeKeywords],
) -> dict[str, Any]:
    """Run a protocol, write `results.json`, `results.md` and `report.html`, and return the results.

    A finished run is reused, unless its settings, its data, its weights or demur have changed.

    Args:
        protocol: A TOML file, or the name of a built-in protocol.
        data: The directory of datasets. Default: $DEMUR_DATA, else data.
        output: The output directory. Default: results/PROTOCOL.
        only: Execute only the runs with these tasks, backbones, recipes or seeds.
        epochs: Override the protocol's number of training epochs.
        download: Download missing datasets that have a URL.
    """
    spec = read_protocol(os.fspath(protocol))
    build_options(TorchRuntime, runtime)  # invalid options fail before any download
    experiments = list(spec.iter_experiments())
    for index, experiment in enumerate(experiments):
        if epochs and needs_training(experiment.recipe):
            experiments[index] = replace(experiment, options=experiment.options | {"epochs": epochs})
    selected = _select_experiments(experiments, parse_names(only))
    catalog = DatasetCatalog(spec, Path(data or os.environ.get("DEMUR_DATA") or "data"))
    catalog.ensure_available([experiment.task for experiment in selected], download)
    directory = make_directory(output or Path("results") / spec.name)
    with lock_output(directory / "results.json"):
        runner = ExperimentRunner(catalog, make_directory(directory / "runs"), runtime)
        for number, experiment in enumerate(selected, 1):
            if runner.load_result(experiment) is None:
                logger.info("Run %d of %d: %s", number, len(selected), experiment.name)
                runner.execute(experiment)
        results = [result for experiment in experiments if (result := runner.load_result(experiment))]
        return write_summary(spec, results, len(experiments), directory) if distributed.is_main_process() else {}


def _select_experiments(experiments: list[Experiment], names: list[str]) -> list[Experiment]:
    """Return the experiments that match `names`, combined by OR within one attribute and by AND across attributes."""
    attributes = [(run.task.name, run.backbone, run.recipe, str(run.seed), run.label) for run in experiments]
    filters = [set(column) & set(names) for column in zip(*attributes, strict=True)]
    if invalid := set(names) - set().union(*filters):
        raise DemurError(f"{format_option('only', min(invalid))} matches no task, backbone, recipe or seed")
    return [
        experiment
        for experiment, values in zip(experiments, attributes, strict=True)
        if all(value in allowed or not allowed for value, allowed in zip(values, filters, strict=True))
    ]


class ExperimentRunner:
    """Fits and evaluates experiments, and keeps their results and checkpoints in `directory`."""

    def __init__(self, catalog: DatasetCatalog, directory: Path, runtime: RuntimeKeywords) -> None:
        self.catalog, self.directory, self.runtime = catalog, directory, runtime
        self.cache, self.fingerprinter = PooledFeatureCache(), ExperimentFingerprinter(catalog, runtime)

    def get_file_stem(self, experiment: Experiment) -> str:
        """Return the stem of the experiment's files. It ends in the fingerprint, so no stale file ever matches."""
        return f"{_sanitize_name(experiment.name)}_{self.fingerprinter.compute_fingerprint(experiment)}"

    def load_result(self, experiment: Experiment) -> ExperimentResult | None:
        """Return the saved result in every process, or None if there is no up-to-date one."""
        return distributed.gather_objects(self._read_result(experiment) if distributed.is_main_process() else None)[0]

    def _read_result(self, experiment: Experiment) -> ExperimentResult | None:
        if not any(self.directory.glob(f"{_sanitize_name(experiment.name)}_{'?' * FINGERPRINT_LENGTH}.json")):
            return None  # without hashing the data
        try:
            path = self.directory / f"{self.get_file_stem(experiment)}.json"
        except DemurError as error:
            logger.warning("Ignoring the saved result of %s, whose inputs cannot be read: %s", experiment.name, error)
            return None
        if not path.exists():
            logger.info("Ignoring the saved result of %s: settings, data, weights or demur changed", experiment.name)
            return None
        return json.loads(path.read_text())

    def build_guard(self, experiment: Experiment, data: DataSource, stem: str) -> Guard:
        """Return the experiment's fitted or trained guard. Training resumes from the checkpoint named by `stem`."""
        task, backbone, recipe = experiment.task, experiment.backbone, experiment.recipe
        weights, epochs, learning_rate = map(experiment.options.get, ("weights", "epochs", "learning_rate"))
        options = build_fit_options(experiment, self.runtime)
        with options.use_seed():
            source = load_training_data(data, options)
            request = options.build_model_request(backbone, weights, source, is_backbone=True)
            if recipe == "fit":
                return fit_backbone(self.cache.wrap(open_extractor(request)), source, options, {"command": "fit"})
            if not needs_training(recipe):
                history = {"command": "train", "recipe": recipe}
                return fit_backbone(self.cache.wrap(open_tta_extractor(request)), source, options, history)
            training = build_training_options(backbone, weights, epochs, learning_rate)
            outliers = callback = None
            if recipe == "outlier-exposure":
                outliers = DataSource(self.catalog.load_unlabeled(str(task.outliers)))
            if experiment.curve_every and distributed.is_main_process():
                preprocessing = TorchExtractor.resolve_backbone(request)[1]
                test_sets = self.catalog.load_test_sets(task, preprocessing)
                curve_path, worker_count = self.directory / f"{stem}.curve.json", options.runtime.get_worker_count()
                callback = AurocCurveCallback(
                    curve_path, experiment.curve_every, test_sets, preprocessing, worker_count
                )
            path = self.directory / f"{stem}.demur" if self.catalog.protocol.checkpoints else None
            return train_network(request, source, recipe, training, outliers, options, path, bool(path), callback)

    def execute(self, experiment: Experiment) -> None:
        """Fit and evaluate the experiment's guard, and save the result as JSON."""
        stem = distributed.gather_objects(self.get_file_stem(experiment) if distributed.is_main_process() else "")[0]
        task, options = experiment.task, build_fit_options(experiment, self.runtime)
        data, start = DataSource(self.catalog.load_task_items(task)), time.monotonic()
        guard = self.build_guard(experiment, data, stem)
        seconds = time.monotonic() - start
        ood_sources = self.catalog.load_ood_sets(task, guard.state.classifier.extractor.preprocessing)
        evaluation = evaluate(guard, data, ood_sources, **self.runtime)
        run = evaluation.run
        for detector in experiment.unbiased:
            for name, metrics in evaluate_unbiased(detector, run, data, options).items():
                evaluation["unknown"][name]["detectors"][f"{detector} (unbiased)"] = metrics
        for name in task.accuracy_on:
            predicted = [str(decision.label) for decision in run.ood_sets[name].decisions]
            accuracy = balanced_accuracy(run.ood_sets[name].true_labels, predicted)
            evaluation["unknown"][name]["balanced_accuracy"] = accuracy
        if task.submission:
            items = self.catalog.load_unlabeled(task.submission)
            write_submission(run.job, items, self.directory / f"{stem}.submission.csv")
        scores = {name: samples.scores for name, samples in {"known": run.id_set, **run.ood_sets}.items()}
        result = {
            "task": task.name,
            "backbone": experiment.backbone,
            "recipe": f"{experiment.recipe} {experiment.label}".strip(),
            "seed": experiment.seed,
            "seconds": seconds,
            "history": dict(guard.state.history),
            "deciding": guard.detectors[run.job.policy.detector_index],
            "evaluation": dict(evaluation),
            "curve": _read_curve(self.directory / f"{stem}.curve.json"),
            "score_quantiles": {name: np.quantile(values, _QUANTILES).tolist() for name, values in scores.items()},
        }
        if distributed.is_main_process():
            write_json(self.directory / f"{stem}.json", result)


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name)


def _read_curve(path: Path) -> dict[str, dict[str, float]]:
    return dict(json.loads(path.read_text())) if path.exists() else {}


@dataclass
class AurocCurveCallback:
    """Adds the energy score's AUROC on each OOD set to `path` every `interval` epochs, so the curve survives a resume.

    The curve is only reported; it plays no part in model selection.
    """

    path: Path
    interval: int
    test_sets: dict[str, list[Item]]
    preprocessing: Preprocessing
    worker_count: int

    def __call__(self, epoch: int, objective: TrainingObjective) -> None:
        if epoch % self.interval == 0:
            scores = {name: self._compute_energies(items, objective) for name, items in self.test_sets.items()}
            aurocs = {name: auroc(scores["known"], scores[name]) for name in scores if name != "known"}
            write_json(self.path, _read_curve(self.path) | {str(epoch): aurocs})

    @torch.no_grad()
    def _compute_energies(self, items: list[Item], objective: TrainingObjective) -> np.ndarray:
        frames = decode_frames(enumerate(items), self.preprocessing, self.worker_count)
        batches = iter_batches((frame.pixels for frame in frames if frame.pixels is not None), _CURVE_BATCH_SIZE)
        inputs = (objective.normalizer(torch.from_numpy(np.stack(batch))) for batch in batches)
        return compute_energy(torch.cat(list(map(objective.compute_logits, inputs)))).cpu().numpy()


@torch.no_grad()
def evaluate_unbiased(
    name: str, run: EvaluationRun, data: DataSource, options: FitOptions
) -> dict[str, dict[str, float]]:
    """Return each OOD set's metrics for a detector that needs tuning, averaged over tuning on each other set.

    Novel classes are never used for tuning.
    """
    state, extractor = run.guard.state, run.guard.state.classifier.extractor
    spec = FitSpec(state.classifier.model_spec, {name: DETECTORS[name]}, extractor.get_linear_head())
    mode = SplitMode.TO_BE_TRAINED if "epochs" in state.history else SplitMode.CROSS_FIT  # as the guard was split
    prepared = prepare_data(load_training_data(data, options), extractor.preprocessing, options, split_mode=mode)
    precision = "fp32" if extractor.int8_graph else state.precision  # int8 has no gradients
    runner = ExtractorRunner(extractor, spec.required_features, replace(options.runtime, precision=precision))
    features, splits = extract_features(runner, spec, prepared)
    fit_result = fit_untuned(spec, features, splits)
    detector = cast(GridSearchDetector, fit_result.detector_set.detectors[name])
    id_tuning_grid = make_tuning_data(name, fit_result, features, None).id_measurements["candidates"]
    session = DetectorSession(fit_result.detector_set, features.session, features.device)

    def compute_grid(sample_set: SampleSet) -> Tensor:
        images, grids = DecodedImages(extractor.preprocessing, run.job.worker_count), []
        unique_items = {id(sample.item): sample.item for sample in sample_set.samples}
        indices = images.add(list(unique_items.values()), require_labels=False)
        for batch in track_progress(iter_batches(indices, run.job.batch_size), f"Searching {name}", len(indices), len):
            inputs = session.pipeline.extractor_session.prepare_inputs(torch.from_numpy(images.read_pixels(batch)))
            grids.append(session.detectors[0].compute_grid_scores({"images": inputs}, session.pipeline).cpu())
        return torch.cat(grids)

    id_grid, ood_grids = compute_grid(run.id_set), {key: compute_grid(samples) for key, samples in run.ood_sets.items()}
    results: dict[str, list[dict[str, float]]] = {key: [] for key in ood_grids}
    for tuning_key in (key for key in ood_grids if key != NOVEL_SET_NAME):
        rows = np.random.default_rng(0).permutation(len(ood_grids[tuning_key]))[: detector.max_tuning_images].tolist()
        score = detector.select_hyperparameters(id_tuning_grid, ood_grids[tuning_key][rows])
        for key in ood_grids.keys() - {tuning_key}:
            results[key].append(compute_separation_metrics(score(id_grid).numpy(), score(ood_grids[key]).numpy()))
    return {
        key: {metric: float(np.mean([tuning[metric] for tuning in tunings])) for metric in tunings[0]}
        for key, tunings in results.items()
    }
