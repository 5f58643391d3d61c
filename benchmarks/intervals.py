"""Coverage and width of the 95% confidence intervals of `evaluate`, by simulation.

Each image has a standard normal latent value, part of which is shared within its patient. Outcomes and scores are
functions of that value, so the true metrics are known.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from demur.metrics import auroc
from demur.stats.intervals import (
    Interval,
    compute_auroc_interval,
    compute_balanced_accuracy_interval,
    compute_proportion_interval,
)
from demur.utils.console import format_markdown_table, format_percent

MAX_PATIENTS = 200


class Cohort(NamedTuple):
    """A population whose patients have one image ("single"), 10 ("equal") or a log-normal count ("unequal")."""

    size_distribution: str
    correlation: float

    def sample_patients(self, rng: Generator, patient_count: int) -> np.ndarray:
        """Return the (N,) patient index of each image."""
        unequal_counts = np.ceil(rng.lognormal(1.5, 1.2, patient_count)).astype(int)
        image_counts = {"single": 1, "equal": 10, "unequal": unequal_counts}[self.size_distribution]
        return np.arange(patient_count).repeat(image_counts)

    def sample_latents(self, rng: Generator, patients: np.ndarray) -> np.ndarray:
        """Return (N,) standard normal values with `correlation` within a patient."""
        patient_effects, noise = rng.normal(size=patients.max() + 1)[patients], rng.normal(size=len(patients))
        return self.correlation**0.5 * patient_effects + (1 - self.correlation) ** 0.5 * noise

    def sample_outcomes(
        self, rng: Generator, patients: np.ndarray, rates: np.ndarray | float, copy_outcomes: bool
    ) -> np.ndarray:
        """Return (N,) Bernoulli outcomes. With `copy_outcomes`, they have `correlation` rather than their latents."""
        if not copy_outcomes:
            return self.sample_latents(rng, patients) < ndtri(rates)
        patient_values, image_values = rng.random(patients.max() + 1)[patients], rng.random(len(patients))
        return np.where(rng.random(len(patients)) < self.correlation**0.5, patient_values, image_values) < rates


class Replicate(NamedTuple):
    """The outcome of one simulated study."""

    true_value: float
    estimate: float
    interval: Interval


class Scenario(NamedTuple):
    """A simulation with all its parameters bound but the generator."""

    patient_count: int
    simulate: partial[Replicate]


class Coverage(NamedTuple):
    """An interval's coverage and mean width; `empirical_width` spans the central 95% of the estimation errors."""

    coverage: float
    width: float
    empirical_width: float


def simulate_proportion(
    rng: Generator, cohort: Cohort, patient_count: int, true_value: float, copy_outcomes: bool
) -> Replicate:
    """Simulate one estimate of a proportion."""
    patients = cohort.sample_patients(rng, patient_count)
    outcomes = cohort.sample_outcomes(rng, patients, true_value, copy_outcomes)
    return Replicate(true_value, outcomes.mean(), compute_proportion_interval(outcomes, patients))


def simulate_balanced_accuracy(
    rng: Generator, cohort: Cohort, patient_count: int, recalls: tuple[float, ...], mix_classes: bool
) -> Replicate:
    """Simulate classes that halve in frequency. With `mix_classes`, a patient has images of several classes."""
    patients, frequencies = cohort.sample_patients(rng, patient_count), 0.5 ** np.arange(len(recalls))
    labels = rng.choice(len(recalls), len(patients), p=frequencies / frequencies.sum())
    labels = labels if mix_classes else labels[patients]
    is_correct = cohort.sample_outcomes(rng, patients, np.array(recalls)[labels], copy_outcomes=False)
    classes = np.unique(labels)
    estimate = np.mean([is_correct[labels == label].mean() for label in classes])
    interval = compute_balanced_accuracy_interval(labels, is_correct, patients)
    return Replicate(np.array(recalls)[classes].mean(), estimate, interval)


def simulate_auroc(
    rng: Generator, cohort: Cohort, patient_counts: tuple[int, int], true_value: float, score_model: str
) -> Replicate:
    """Simulate one estimate of an AUROC.

    `score_model` is "normal" (binormal scores), "shared" (the same, with patients in both sets) or "missed" (perfect
    separation, except for some OOD images that follow the ID distribution).
    """
    id_patients, ood_patients = (cohort.sample_patients(rng, count) for count in patient_counts)
    if score_model != "shared":
        ood_patients = ood_patients + patient_counts[0]
    id_scores, latents = np.split(cohort.sample_latents(rng, np.r_[id_patients, ood_patients]), [len(id_patients)])
    if score_model == "missed":
        ood_scores = np.where(latents < ndtri(2 * (1 - true_value)), rng.normal(size=len(latents)), 100)
    else:
        ood_scores = latents + 2**0.5 * ndtri(true_value)
    interval = compute_auroc_interval(id_scores, ood_scores, id_patients, ood_patients)
    return Replicate(true_value, auroc(id_scores, ood_scores), interval)


def measure_coverage(simulate: Callable[[Generator], Replicate], repeats: int) -> Coverage:
    """Return the coverage and widths over `repeats` replicates."""
    rng = np.random.default_rng(0)
    true_values, estimates, intervals = map(np.array, zip(*(simulate(rng) for _ in range(repeats)), strict=True))
    low, high = intervals.T
    empirical_width = np.ptp(np.quantile(estimates - true_values, [0.025, 0.975]))
    return Coverage(np.mean((low <= true_values) & (true_values <= high)), np.mean(high - low), empirical_width)


def _iter_proportion_scenarios(cohort: Cohort) -> Iterator[Scenario]:
    copy_choices = (False, True) if cohort.correlation else (False,)
    for count, rate, copy in product((1, 2, 5, 10, 20, 50, MAX_PATIENTS), (0.005, 0.05, 0.2, 0.5, 0.98), copy_choices):
        parameters = {"patient_count": count, "true_value": rate, "copy_outcomes": copy}
        yield Scenario(count, partial(simulate_proportion, cohort=cohort, **parameters))


def _iter_balanced_accuracy_scenarios(cohort: Cohort) -> Iterator[Scenario]:
    recall_choices = (0.5, 0.5), (0.99, 0.99), (0.98, 0.6), (0.99, 0.9, 0.9, 0.7, 0.3)
    for count, recalls, mix_classes in product((1, 3, 10, 40, MAX_PATIENTS), recall_choices, (False, True)):
        parameters = {"patient_count": count, "recalls": recalls, "mix_classes": mix_classes}
        yield Scenario(count, partial(simulate_balanced_accuracy, cohort=cohort, **parameters))


def _iter_auroc_scenarios(cohort: Cohort) -> Iterator[Scenario]:
    count_choices = (1, 1), (10, 3), (3, 10), (20, 20), (MAX_PATIENTS, 10), (MAX_PATIENTS, MAX_PATIENTS)
    for counts, true_value, score_model in product(count_choices, (0.55, 0.9, 0.99), ("normal", "shared", "missed")):
        parameters = {"patient_counts": counts, "true_value": true_value, "score_model": score_model}
        yield Scenario(min(counts), partial(simulate_auroc, cohort=cohort, **parameters))


def run_intervals(repeats: int = 1000) -> None:
    """Simulate the coverage of the 95% confidence intervals of `evaluate`."""
    cohorts = [Cohort("single", 0), *map(Cohort._make, product(("equal", "unequal"), (0, 0.5, 0.8)))]
    width_columns = ["Mean width", f"Width at {MAX_PATIENTS} patients", "Empirical width there"]
    rows = [["Metric", "Scenarios", "Worst coverage", "Mean coverage", *width_columns]]
    for metric, iter_scenarios in {
        "proportion": _iter_proportion_scenarios,
        "balanced accuracy": _iter_balanced_accuracy_scenarios,
        "AUROC": _iter_auroc_scenarios,
    }.items():
        scenarios = [scenario for cohort in cohorts for scenario in iter_scenarios(cohort)]
        results = [measure_coverage(scenario.simulate, repeats) for scenario in scenarios]
        coverage, width, empirical_width = np.array(results).T
        is_large = np.array([scenario.patient_count == MAX_PATIENTS for scenario in scenarios])
        widths = width.mean(), width[is_large].mean(), empirical_width[is_large].mean()
        rows.append([metric, str(len(scenarios)), *map(format_percent, (coverage.min(), coverage.mean(), *widths))])
        print(f"Worst scenario for {metric}: {scenarios[coverage.argmin()].simulate.keywords}", flush=True)
    print(format_markdown_table(rows))
