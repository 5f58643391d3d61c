"""Risk control with `max_error`, class-conditional thresholds and prediction sets, compared with MAPIE."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import demur
from benchmarks.common import Metrics, TinyModel, average_metrics, open_cached_backbone, print_table
from benchmarks.simulation import CLASSES, simulate_calibration_table
from demur.data.sources import DataSource, load_labeled_data
from demur.data.tables import TableOptions
from demur.decision.calibration_table import CalibrationUnits
from demur.decision.criteria import LearnThenTest, PolicySettings
from demur.decision.policy import Policy
from demur.fitting.fit import fit_backbone
from demur.fitting.options import FitOptions
from demur.guard import get_predictor
from demur.utils.console import format_percent

MAX_ERRORS = {"skin": 0.1, "colon": 0.05, "fundus": 0.1}
SIMULATED_MAX_ERROR = 0.06
# Patient counts and images per patient; None draws log-normal counts from 1 to 50.
COHORTS = ((100, 1), (400, 1), (2000, 1), (60, 20), (250, 20), (300, None))


def run_error_bound(
    data: Annotated[Path | None, typer.Argument(help="Also compare with MAPIE on the real images in DATA.")] = None,
    repeats: int = 1000,
    population_size: int = 2_000_000,
    seed_count: int = 3,
    tiny_model: TinyModel = False,
) -> None:
    """Simulate how often the bound on the error among accepted images is violated."""
    _simulate_violations(repeats, population_size)
    if data:
        _compare_with_mapie(data, seed_count, tiny_model)


def _select_accepted_units(policy: Policy) -> CalibrationUnits:
    return policy.calibration_units.select(policy.compute_accept_mask(policy.calibration_units.score_batch))


def _simulate_violations(repeats: int, population_size: int) -> None:
    """Print the violation rate for each cohort. The true error is taken from `population_size` new images."""
    rng = np.random.default_rng(0)
    population = simulate_calibration_table(population_size, 1, rng).aggregate("image", 0, len(CLASSES))
    confidences, is_wrong = population.probabilities.max(1), population.probabilities.argmax(1) != population.labels
    rows = [["Patients", "Images per patient", "Bound supported", "Bound violated"]]
    for patient_count, fixed_count in COHORTS:
        supported_count = violation_count = 0
        for _ in range(repeats):
            image_counts = fixed_count or 1 + rng.lognormal(1, 1, patient_count).clip(max=49).astype(int)
            policy = Policy(simulate_calibration_table(patient_count, image_counts, rng), CLASSES, PolicySettings())
            threshold = LearnThenTest(_select_accepted_units(policy)).find_threshold(SIMULATED_MAX_ERROR)
            if threshold is not None:
                is_accepted = (population.scores <= policy.threshold) & (confidences >= threshold)
                error_count = np.count_nonzero(is_wrong & is_accepted)
                supported_count += 1
                violation_count += error_count > SIMULATED_MAX_ERROR * np.count_nonzero(is_accepted)
        rates = supported_count / repeats, violation_count / repeats
        rows.append([str(patient_count), str(fixed_count or "1 to 50"), *map(format_percent, rates)])
    print_table(f"Percent of {repeats} simulated calibrations, at max_error={SIMULATED_MAX_ERROR}", rows)


def _find_mapie_threshold(guard: demur.Guard, max_error: float, method: str) -> float:
    """Return the lowest confidence that MAPIE accepts, calibrated on the images that pass the guard's OOD test."""
    from mapie.risk_control import BinaryClassificationController

    units = _select_accepted_units(get_predictor(guard).create_job().policy)
    controller = BinaryClassificationController(
        lambda confidences: np.column_stack([1 - confidences, confidences]),
        "precision",
        1 - max_error,
        confidence_level=0.9,
        fwer_method=method,
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(units.probabilities.max(1), units.probabilities.argmax(1) == units.labels)
    return min(controller.valid_predict_params, default=np.inf)


def _measure_guard(guard: demur.Guard, test: DataSource, max_error: float) -> Metrics:
    labels = np.array([item.label for item in test.listed_items])
    unbounded, bounded = guard.score(test, candidates=True), guard.score(test, max_error=max_error)
    passes_ood_test, is_accepted = (table["decision"] == "accept" for table in (unbounded, bounded))
    is_wrong, prediction_sets = unbounded["label"] != labels, unbounded["candidates"].str.split("|")
    is_deferred_per_class = guard.score(test, per_class=True)["decision"] == "defer"
    metrics = {
        "Error among accepted, no bound": is_wrong[passes_ood_test].mean(),
        "Accepted under the bound": is_accepted.mean(),
        "Error among those": is_wrong[is_accepted].mean(),
    }
    for method in ("bonferroni_holm", "fixed_sequence"):
        is_confident = unbounded["confidence"] >= _find_mapie_threshold(guard, max_error, method)
        metrics[f"MAPIE accepts, {method}"] = np.mean(passes_ood_test & is_confident)
    return metrics | {
        "Highest deferral rate of a class": (~passes_ood_test).groupby(labels).mean().max(),
        "The same with per_class": is_deferred_per_class.groupby(labels).mean().max(),
        "Prediction set coverage": np.mean([label in row for label, row in zip(labels, prediction_sets, strict=True)]),
    }


def _compare_with_mapie(data: Path, seed_count: int, tiny_model: bool) -> None:
    backbone, columns = open_cached_backbone(tiny_model), {}
    for name, max_error in MAX_ERRORS.items():
        train, test = (load_labeled_data(data / name / f"{split}.csv", TableOptions()) for split in ("train", "test"))
        results = []
        for seed in range(seed_count):
            options = replace(FitOptions.from_keywords({"seed": seed}), calibrate_all_precisions=False)
            guard = fit_backbone(backbone, train, options, {"command": "fit"})
            id_test = DataSource([item for item in test.listed_items if item.label in guard.classes])
            results.append(_measure_guard(guard, id_test, max_error))
        columns[f"{name} at {max_error:g}"] = average_metrics(results)
    rows = [[metric, *(format_percent(column[metric]) for column in columns.values())] for metric in results[0]]
    print_table("Percent of ID test images", [["", *columns], *rows])
